//! The Abort command (NVMe Base 2.1, section 5.1.1), whose victim may be on another thread.

use super::{Admin, Reply};
use crate::model::{Controller, Message};
use crate::request::Stage;

/// How many a controller works on at once. Further ones abort nothing.
pub(super) const MAX_ABORTS: u8 = 4;
/// The result's bit IANP: Immediate Abort Not Performed (section 5.1.1.2).
pub(crate) const NOT_ABORTED: u64 = 1;

impl Admin<'_> {
    pub(super) fn abort(&mut self, controller: &Controller) -> Reply {
        let [a, b, c, d] = self.slot().command.cdw10.to_bytes();
        let sqid = u16::from_le_bytes([a, b]);
        let cid = u16::from_le_bytes([c, d]);
        let has_room = self.count(&Stage::AwaitingVictim) < MAX_ABORTS.into();
        let queue = controller.state().queues.get(&sqid).map(|queue| queue.at);
        let Some(at) = queue.filter(|_| has_room) else { return Reply::Value(NOT_ABORTED) };
        self.requests[self.id].stage = Stage::AwaitingVictim;
        let message = Message::Abort { queue: at.queue, cid, group: self.group, abort: self.id };
        self.shared.send(at.group, message);
        Reply::Later
    }
}

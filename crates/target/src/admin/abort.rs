//! The Abort command, whose victim may be on another thread.

use std::time::Duration;

use longbus_wire::Status;

use super::Reply;
use crate::group::{Action, Core, Message, Stage};
use crate::model::Controller;
use crate::transport::{QueueId, RequestId};

/// How many a controller works on at once. Further ones abort nothing.
pub(super) const MAX_ABORTS: u8 = 4;
/// How long an Abort waits for a transport to give its victim back.
const PATIENCE: Duration = Duration::from_secs(1);
const NOT_ABORTED: u64 = 1;

impl Core {
    pub(super) fn abort(
        &mut self,
        id: RequestId,
        controller: &Controller,
    ) -> Result<Reply, Status> {
        let slot = &self.slots[id];
        let [a, b, c, d] = slot.command.cdw10.to_bytes();
        let (sqid, cid) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
        let room = self.requests_at(slot.queue, Stage::AwaitingVictim).count() < MAX_ABORTS.into();
        let Some(at) = controller.state().queues.get(&sqid).map(|queue| queue.at).filter(|_| room)
        else {
            return Ok(Reply::Value(NOT_ABORTED));
        };
        self.slots[id].stage = Stage::AwaitingVictim;
        let message = Message::Abort { queue: at.queue, cid, group: self.index, abort: id };
        self.shared.send(at.group, message);
        Ok(Reply::Later)
    }

    /// On the victim's thread. The Abort hears of success once the victim's response is on its way.
    pub(crate) fn abort_victim(
        &mut self,
        queue: QueueId,
        cid: u16,
        group: usize,
        abort: RequestId,
    ) {
        let requests = self.find_queue(queue).map(|queue| &queue.requests[..]).unwrap_or_default();
        let victim = requests.iter().copied().find(|&id| self.slots[id].command.cid == cid);
        let victim = victim.filter(|&id| self.slots[id].aborter.is_none());
        match victim.filter(|&id| self.cancel(id, Status::ABORT_REQUESTED)) {
            Some(id) => {
                self.slots[id].aborter = Some((group, abort));
                self.actions.push_back((queue, Action::Abort(id)));
            }
            None => self.shared.send(group, Message::AbortEnded { abort, aborted: false }),
        }
    }

    pub(crate) fn abort_ended(&mut self, abort: RequestId, aborted: bool) {
        if self.slots.is(abort, Stage::AwaitingVictim) {
            self.slots[abort].completion.result.set(if aborted { 0 } else { NOT_ABORTED });
            self.complete(abort, Ok(()));
        }
    }

    pub(crate) fn expire_aborts(&mut self) {
        let admin_queues = self.queues.iter().filter(|(_, queue)| queue.qid == 0);
        let waiting =
            admin_queues.flat_map(|(_, it)| self.requests_at(it.id, Stage::AwaitingVictim));
        let late = waiting.filter(|&id| self.clock.has_passed(self.slots[id].since, PATIENCE));
        for id in late.collect::<Vec<_>>() {
            self.abort_ended(id, false);
        }
    }
}

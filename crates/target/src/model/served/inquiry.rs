//! What a server tells the others of a shared disk about the hosts that write through them.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use longbus_block::Inquiry;

use super::Served;
use crate::model::Message;

/// How long an inquiry waits for an I/O thread. The other server then asks again.
const GROUP_TIMEOUT: Duration = Duration::from_millis(200);

impl Served {
    pub(super) fn inquire(&self, inquiry: &Arc<Inquiry>) {
        let mut state = self.subsystem.state();
        for host in inquiry.hosts() {
            match state.controllers.values().any(|controller| controller.host_key == host) {
                true => inquiry.report_host(host),
                false => state.absences.note(host),
            }
        }
        drop(state);
        let (reply, replies) = mpsc::channel();
        let message = || Message::Inquire(self.namespace.clone(), inquiry.clone(), reply.clone());
        self.shared.broadcast(message);
        drop(reply);
        // A group that has stopped gives no reply, and may have handed its commands to an heir.
        if !self.shared.groups.iter().all(|_| replies.recv_timeout(GROUP_TIMEOUT) == Ok(false)) {
            inquiry.report_conflict();
        }
    }
}

//! What a server tells the others of a shared disk about the hosts that write through them.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use longbus_block::Inquiry;
use uuid::Uuid;

use super::Served;
use crate::group::Message;

/// How long an inquiry waits for an I/O thread. The other server then asks again.
const GROUP_TIMEOUT: Duration = Duration::from_millis(200);

/// What every server calls a host in [`Op::host`](longbus_block::Op::host). Releases must agree.
pub(crate) fn host_key(host_nqn: &str) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, host_nqn.as_bytes()).as_u64_pair().0
}

/// When other servers were last told that a host has no controller here.
#[derive(Default)]
pub(crate) struct Absences(BTreeMap<u64, Instant>);

impl Absences {
    /// Whether another server may still be writing for that host without asking this one.
    pub fn is_recent(&self, host: u64) -> bool {
        self.0.get(&host).is_some_and(|told| told.elapsed() < Inquiry::ABSENCE_LASTS)
    }
}

impl Served {
    pub(super) fn inquire(&self, inquiry: &Arc<Inquiry>) {
        let mut state = self.subsystem.state();
        state.absences.0.retain(|_, told| told.elapsed() < Inquiry::ABSENCE_LASTS);
        for host in inquiry.hosts() {
            match state.controllers.values().any(|controller| controller.host_key == host) {
                true => inquiry.report_host(host),
                false => _ = state.absences.0.insert(host, Instant::now()),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_the_same_key_in_every_release() {
        assert_eq!(host_key("nqn.2026-12.org.example:host"), 0x2661_8d11_ee72_5513);
    }
}

//! Commands that wait because their namespace's disk is absent or being changed.
//!
//! They hold no buffers, and nothing polls for them. A host resets its controller over a command
//! that takes too long, so they are sent back before that, with a path error that may be retried.
//! Linux's native multipath and SPDK's block device layer then send them again without limit.

use std::time::Duration;

use longbus_wire::Status;

use super::slots::Slot;
use super::{Core, Outcome, Queue, Stage, Step};
use crate::model::{Gate, Need};
use crate::transport::{Leases, Payload, RequestId};

/// Linux times a command out after 30 seconds. Hosts that count their retries last longer the
/// longer each is held.
const LONGEST_HOLD: Duration = Duration::from_secs(19);

impl Core {
    /// Makes a command that has been checked wait if it must, and returns whether it does.
    #[inline]
    pub(super) fn hold(&mut self, id: RequestId, in_capsule: &[u8]) -> bool {
        let gate = self.slots[id].view.map_or(Gate::Open, |key| self.views[key].gate);
        let must_wait = gate != Gate::Open && !self.may_pass(id, gate);
        if must_wait {
            self.slots[id].park(Stage::Held, in_capsule);
        }
        must_wait
    }

    #[cold]
    fn may_pass(&self, id: RequestId, gate: Gate) -> bool {
        let slot = &self.slots[id];
        // A fused pair stays together.
        slot.step == Step::FusedSecond
            && slot.partner.is_some_and(|first| !self.slots.is(first, Stage::Held))
            || slot.step == Step::Reservation && gate == Gate::OnlyReservations
    }

    /// Acts on what the policy of a view's namespace now says. Its grants have been forgotten.
    pub(super) fn follow_gate(&mut self, key: usize) {
        let namespace = self.views[key].namespace.clone();
        let old = std::mem::replace(&mut self.views[key].gate, namespace.gate());
        let policy = namespace.policy();
        let (draining, replaced) = (policy.draining.clone(), policy.replaced);
        drop(policy);
        if old == Gate::Open && draining.is_none() {
            return;
        }
        let mut users = self.users_of(key);
        if replaced || old == Gate::Closed && self.views[key].gate != old {
            users.retain(|&id| self.slots.is(id, Stage::Held));
            users.sort_by_key(|&id| (self.slots[id].arrived_ns, self.slots[id].position));
            users.into_iter().for_each(|id| self.release(id, key));
        } else if let Some(drained) = draining {
            // These have not begun, and might take long to.
            for id in users {
                let slot = &mut self.slots[id];
                let waits = matches!(slot.stage, Stage::Throttled | Stage::AwaitingBuffers);
                if waits && slot.partner.is_none() {
                    slot.stage = Stage::Held;
                }
                // A slow host must not keep the namespace from draining.
                if slot.stage == Stage::Responding && slot.leases == Leases::UnlockedReads {
                    self.revoked.push(id);
                }
            }
            self.views[key].drained.push(drained);
            self.views.draining.push(key);
        }
    }

    /// Checks a held command again, against the namespace that has its number now.
    fn release(&mut self, id: RequestId, key: usize) {
        // It may have failed along with its partner.
        if !self.slots.is(id, Stage::Held) {
            return;
        }
        self.unbind(id);
        let payload = Payload::Transferred(self.slots[id].len, self.slots[id].leases);
        let checked = self.check(id, payload).map(drop);
        match checked.and_then(|()| self.check_move(id, key)) {
            Ok(()) if self.paused => self.slots[id].stage = Stage::Restored,
            Ok(()) => self.unpark(id, Self::admit),
            Err(status) => self.complete(id, Err(status)),
        }
    }

    /// Whether a command that was held on view `from` may go on where it is bound now.
    fn check_move(&self, id: RequestId, from: usize) -> Outcome {
        let slot = &self.slots[id];
        let (old, new) =
            (&self.views[from].namespace, &self.views[slot.view.unwrap_or(from)].namespace);
        if new.uuid != old.uuid {
            return Err(Status::INVALID_NAMESPACE);
        }
        // Other servers could not see it here, and its host may have gone on through one of them.
        let is_stale =
            slot.need == Need::Write && old.is_absent() && new.backend.sharing().is_some();
        if is_stale { Err(Status::INTERNAL_PATH_ERROR) } else { Ok(()) }
    }

    /// Tells those who wait for it that a view has only held commands left.
    #[cold]
    pub(super) fn report_drained(&mut self) {
        self.io.publish();
        for key in std::mem::take(&mut self.views.draining) {
            // A flush of all namespaces is never held, and changes nothing.
            let under_way = |slot: &Slot| {
                slot.view == Some(key) && slot.stage != Stage::Held && slot.step != Step::FlushAll
            };
            if self.slots.in_use().any(|(_, slot)| under_way(slot)) {
                self.views.draining.push(key);
            } else {
                self.views[key].drained.clear();
            }
        }
    }

    /// Sends back the commands that have been held for long enough.
    pub(super) fn send_back_held(&mut self) {
        if self.views.all_open() {
            return;
        }
        let due: Vec<_> = self.queues.iter().flat_map(|(_, queue)| self.due(queue)).collect();
        for id in due {
            if self.slots.is(id, Stage::Held) {
                self.complete(id, Err(Status::INTERNAL_PATH_ERROR));
                // Linux heeds the delay only without native multipath, when it retries five times.
                let controller = self.queue(self.slots[id].queue).controller.as_ref();
                if controller.is_some_and(|of| of.state().retry_delays) {
                    self.slots[id].completion.set_retry_delay(1);
                }
            }
        }
    }

    fn due(&self, queue: &Queue) -> Vec<RequestId> {
        let mut held = queue.requests.clone();
        held.retain(|&id| self.slots.is(id, Stage::Held));
        // A host's namespaces share the places in its queues, so one that fills a queue would stall
        // the rest. Linux shares them out fairly once the others have got in.
        let crowded = held.len() > usize::from(queue.depth) * 3 / 4
            && queue.controller.as_ref().is_some_and(|of| of.has_other_work());
        held.retain(|&id| {
            let slot = &self.slots[id];
            let early = crowded && slot.step != Step::Flush;
            self.clock.has_passed(slot.since, if early { Duration::ZERO } else { LONGEST_HOLD })
        });
        held
    }
}

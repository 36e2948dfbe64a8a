//! What requests may do with a namespace, as that changes under them.
//!
//! While a disk is absent or being changed, its commands are *held*. They have no buffers, and nothing
//! polls for them. A host resets its controller over a command that takes too long, so they are sent
//! back before that, with a path error that may be retried. Linux's native multipath and SPDK's block
//! device layer then send them again without limit.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::{Inquiry, LeaseEnd};
use longbus_wire::Status;
use uuid::Uuid;

use super::Core;
use crate::handles::RequestId;
use crate::model::{Barrier, Gate, Namespace, Need, Outcome};
use crate::payload::{Leases, Payload};
use crate::queue::Queue;
use crate::request::{Slot, Stage, Step, Wait};

/// Linux times a command out after 30 seconds. Hosts that count their retries last longer the
/// longer each is held.
const LONGEST_HOLD: Duration = Duration::from_secs(19);

impl Core {
    /// Binds a request to a namespace of its controller, which stays open for it.
    #[inline]
    pub(super) fn bind(&mut self, id: RequestId, nsid: u32, need: Need) -> Result<usize, Status> {
        let slot = &mut self.requests[id];
        let key =
            self.views.authorize(&mut self.queues[slot.queue], nsid, need, &mut self.warnings)?;
        self.views.bind(slot, key, need);
        Ok(key)
    }

    #[inline(always)]
    pub fn unbind(&mut self, id: RequestId) {
        let slot = &mut self.requests[id];
        self.locks.unlock_all(&mut self.views, slot);
        if let Some(binding) = slot.binding.take() {
            if binding.buffers_in_backend > 0 {
                self.admission.discharge_disk(&mut self.views, &binding);
            }
            self.views.unbind(binding);
        }
    }

    /// Forgets what was known of a namespace, and stops the requests that are no longer allowed.
    /// Those that are in its backend hold `barrier`.
    pub fn refresh(&mut self, namespace: &Arc<Namespace>, barrier: &Barrier) {
        let Some(key) = self.views.find(namespace) else { return };
        self.views.io.publish();
        self.views[key].blocks = namespace.blocks();
        self.queues.iter_mut().for_each(|queue| queue.grants.retain(|grant| grant.view != key));
        let removed = namespace.policy().removed;
        self.stop_users(key, barrier, |core, slot| {
            let rights = core.queues[slot.queue].controller()?.rights(namespace);
            rights.check(slot.binding.as_ref()?.need).err()
        });
        self.follow_gate(key);
        if removed {
            self.forbid_repeats(namespace.nsid);
            self.views.retire(key);
        }
    }

    /// Stops all that `hosts` are doing with a namespace. What is in its backend holds `barrier`.
    pub fn abort_hosts(&mut self, namespace: &Arc<Namespace>, hosts: &[Uuid], barrier: &Barrier) {
        let Some(key) = self.views.find(namespace) else { return };
        self.stop_users(key, barrier, |core, slot| {
            let host = core.queues[slot.queue].controller()?.host();
            hosts.contains(&host).then_some(Status::PREEMPTED_AND_ABORTED)
        });
    }

    /// Returns whether any command could land over what a host writes through another server.
    pub fn find_conflicts(&mut self, namespace: &Arc<Namespace>, inquiry: &Inquiry) -> bool {
        let Some(key) = self.views.find(namespace) else { return false };
        let mut found = false;
        self.stop_users(key, &Barrier::new(|| ()), |core, slot| {
            let host = core.queues[slot.queue].controller()?.host_key;
            let conflicts =
                core.views[key].may_change(slot, |range| inquiry.overlaps(host, &range));
            found |= conflicts;
            // Only the host knows whether it still wants these. If it does, it sends them again.
            (conflicts && inquiry.abort).then_some(Status::INTERNAL_PATH_ERROR)
        });
        found
    }

    /// Stops each user of a view for which `refusal` has a status.
    fn stop_users(
        &mut self,
        key: usize,
        barrier: &Barrier,
        mut refusal: impl FnMut(&Self, &Slot) -> Option<Status>,
    ) {
        for id in self.views.users_of(key, &self.requests) {
            // Stopping one may have closed the queue of the next.
            if let Some(status) = self.requests.find(id).and_then(|slot| refusal(self, slot)) {
                self.stop(id, status, barrier);
            }
        }
    }

    /// Keeps a request from starting another operation.
    fn stop(&mut self, id: RequestId, status: Status, barrier: &Barrier) {
        let between_operations = |slot: &Slot| {
            slot.stage == Stage::Blocked && !slot.has_only_to_flush()
                || slot.stage == Stage::AwaitingOthers && slot.started
        };
        if !self.cancel(id, status) && between_operations(&self.requests[id]) {
            self.complete(id, Err(status));
        }
        let slot = &mut self.requests[id];
        match slot.stage {
            Stage::Responding if slot.memory.lease.is_none() => self.unbind(id),
            // Any other lease is locked until it ends, and so shows no later write.
            Stage::Responding if slot.memory.leases == Leases::UnlockedReads => {
                slot.hold_barrier(barrier);
                self.revoked.push(id);
                self.copy_revoked_leases();
            }
            Stage::Executing { .. } | Stage::Fetching | Stage::Blocked
                if slot.binding.is_some() =>
            {
                slot.failure.get_or_insert(status);
                slot.hold_barrier(barrier);
            }
            _ => {}
        }
    }

    /// A read of a namespace that has gone must not run again, on another that takes its number.
    fn forbid_repeats(&mut self, nsid: u32) {
        let lost = self.requests.iter().filter(|&(id, slot)| {
            let queue = &self.queues[slot.queue];
            slot.stage == Stage::Responding
                && slot.command.nsid == nsid
                && self.requests.is_repeatable(queue, id)
                && queue.controller().is_some_and(|of| of.namespace(nsid).is_none())
        });
        for id in lost.map(|(id, _)| id).collect::<Vec<_>>() {
            self.requests[id].failure = Some(Status::INVALID_NAMESPACE);
        }
    }

    /// Moves revoked reads from their leases to buffers, so that their hosts see no later write.
    pub(super) fn copy_revoked_leases(&mut self) {
        let mut revoked = mem::take(&mut self.revoked);
        revoked.retain(|&id| {
            let is_lent = self.requests.find(id).is_some_and(|slot| slot.memory.lease.is_some());
            is_lent && !self.copy_lease(id)
        });
        self.revoked = revoked;
    }

    /// Returns false if it has to wait for a write.
    fn copy_lease(&mut self, id: RequestId) -> bool {
        let slot = &mut self.requests[id];
        let queue = slot.queue;
        let range = slot.byte_range();
        if !self.locks.lock(&mut self.views, (id, slot), range, false) {
            return false;
        }
        if !self.admission.take(slot, &mut self.queues[queue]) {
            self.locks.unlock(&mut self.views, slot);
            let reason = "it may no longer read, and no buffers are left for its unsent data";
            self.close(queue, Some(&reason));
            return true;
        }
        self.admission.charge_host(slot, &mut self.queues[queue]);
        let lease = slot.memory.lease.as_ref().expect("the caller has looked");
        let mut done = 0;
        for piece in slot.memory.data.slices_mut(0..lease.len()) {
            lease.read_at(done, piece);
            done += piece.len();
        }
        // Nothing is stored when a lease is abandoned, so nothing can have failed.
        let _ = self.end_lease(id, LeaseEnd::Abandon);
        self.unbind(id);
        true
    }

    /// Whether a command that has been checked must be held.
    #[inline]
    pub(super) fn must_hold(&self, id: RequestId) -> bool {
        let slot = &self.requests[id];
        let is_under_way = |first| !self.requests.waits(first, Wait::Disk);
        match (slot.view().map_or(Gate::Open, |key| self.views[key].gate), &slot.plan.step) {
            (Gate::Open, _) | (Gate::OnlyReservations, Step::Reservation) => false,
            // A fused pair stays together.
            (_, Step::FusedSecond) => !slot.partner.is_some_and(is_under_way),
            _ => true,
        }
    }

    /// Acts on what the policy of a view's namespace now says. Its grants have been forgotten.
    fn follow_gate(&mut self, key: usize) {
        let namespace = self.views[key].namespace.clone();
        let old = mem::replace(&mut self.views[key].gate, namespace.gate());
        let policy = namespace.policy();
        let draining = policy.draining.clone();
        let replaced = policy.replaced;
        drop(policy);
        if old == Gate::Open && draining.is_none() {
            return;
        }
        let mut users = self.views.users_of(key, &self.requests);
        if replaced || old == Gate::Closed && self.views[key].gate != old {
            users.retain(|&id| self.requests.waits(id, Wait::Disk));
            users.sort_by_key(|&id| self.requests[id].order());
            users.into_iter().for_each(|id| self.release_held(id, key));
        } else if let Some(drained) = draining {
            for id in users {
                let slot = &mut self.requests[id];
                // These have not begun, and might take long to.
                let waits = matches!(slot.wait(), Some(Wait::RateLimit | Wait::Buffers));
                if waits && slot.partner.is_none() {
                    slot.wait_for(Wait::Disk);
                }
                // A slow host must not keep the namespace from draining.
                if slot.stage == Stage::Responding && slot.memory.leases == Leases::UnlockedReads {
                    self.revoked.push(id);
                }
            }
            self.views.await_drain(key, drained);
        }
    }

    /// Checks a held command again, against the namespace that has its number now.
    fn release_held(&mut self, id: RequestId, key: usize) {
        // It may have failed along with its partner.
        if !self.requests.waits(id, Wait::Disk) {
            return;
        }
        self.unbind(id);
        let memory = &self.requests[id].memory;
        let checked = self.check(id, Payload::Transferred(memory.len, memory.leases)).map(drop);
        match checked.and_then(|()| self.check_move(id, key)) {
            Ok(()) if self.paused => self.requests[id].wait_for(Wait::Resume),
            Ok(()) => self.unpark(id, Self::admit),
            Err(status) => self.complete(id, Err(status)),
        }
    }

    /// Whether a command that was held on view `from` may go on where it is bound now.
    fn check_move(&self, id: RequestId, from: usize) -> Outcome {
        let Some(binding) = &self.requests[id].binding else { return Ok(()) };
        let old = &self.views[from].namespace;
        let new = &self.views[binding.view].namespace;
        if new.uuid != old.uuid {
            return Err(Status::INVALID_NAMESPACE);
        }
        // Other servers could not see it here, and its host may have gone on through one of them.
        let is_stale =
            binding.need == Need::Write && old.is_absent() && new.backend.sharing().is_some();
        if is_stale { Err(Status::INTERNAL_PATH_ERROR) } else { Ok(()) }
    }

    /// Sends back the commands that have been held for long enough.
    pub(super) fn send_back_held(&mut self) {
        if self.views.all_open() {
            return;
        }
        self.send_back_late_fetches();
        let due: Vec<_> = self.queues.iter().flat_map(|queue| self.held_too_long(queue)).collect();
        for id in due {
            if self.requests.waits(id, Wait::Disk) {
                self.complete(id, Err(Status::INTERNAL_PATH_ERROR));
                // Linux heeds the delay only without native multipath, when it retries five times.
                if self.queue_of(id).controller().is_some_and(|of| of.state().retry_delays) {
                    self.requests[id].completion.set_retry_delay(1);
                }
            }
        }
    }

    /// A host that is slow to send a write's data must not keep the namespace from draining.
    fn send_back_late_fetches(&mut self) {
        let late = self.requests.iter().filter(|(_, slot)| {
            slot.stage == Stage::Fetching
                && slot.view().is_some_and(|key| self.views[key].gate == Gate::Closed)
                && self.clock.has_passed(slot.since, Duration::ZERO)
        });
        for id in late.map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel(id, Status::INTERNAL_PATH_ERROR);
        }
    }

    fn held_too_long(&self, queue: &Queue) -> Vec<RequestId> {
        let mut held = queue.requests.clone();
        held.retain(|&id| self.requests.waits(id, Wait::Disk));
        // A host's namespaces share the places in its queues, so one that fills a queue would stall
        // the rest. Linux shares them out fairly once the others have got in.
        let crowded = held.len() > usize::from(queue.depth) * 3 / 4
            && queue.controller().is_some_and(|of| of.has_other_work());
        held.retain(|&id| {
            let slot = &self.requests[id];
            let early = crowded && slot.plan.step != Step::Flush;
            self.clock.has_passed(slot.since, if early { Duration::ZERO } else { LONGEST_HOLD })
        });
        held
    }
}

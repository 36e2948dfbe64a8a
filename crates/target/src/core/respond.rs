//! The end of a request: answered, aborted or set aside, and freed.

use std::mem;
use std::sync::atomic::Ordering;

use longbus_block::LeaseEnd;
use longbus_wire::log::ErrorEntry;
use longbus_wire::{Completion, Direction, Status};

use super::{Action, Core};
use crate::admin::after_flush;
use crate::handles::{QueueId, RequestId};
use crate::model::{Message, Outcome};
use crate::payload::Payload;
use crate::request::{Stage, Step, Wait};

impl Core {
    /// Ends a command, and has its transport respond.
    #[inline]
    pub fn complete(&mut self, id: RequestId, outcome: Outcome) {
        let slot = &self.requests[id];
        let outcome = match slot.plan.step {
            Step::FlushAll => after_flush(self.queue_of(id), &slot.command, outcome),
            _ if slot.partner.is_some() => self.fail_pair(id, outcome),
            _ => outcome,
        };
        let slot = &mut self.requests[id];
        slot.stage = Stage::Responding;
        slot.since = self.clock.now();
        self.actions.push_back((slot.queue, Action::Respond(id)));
        let has_data = slot.direction() == Direction::ControllerToHost;
        if let Err(status) = outcome {
            self.record_failure(id, status);
        }
        if outcome.is_err() || !has_data {
            self.release_memory(id);
        } else {
            let slot = &mut self.requests[id];
            self.admission.charge_host(slot, &mut self.queues[slot.queue]);
        }
    }

    #[cold]
    fn record_failure(&mut self, id: RequestId, status: Status) {
        let slot = &mut self.requests[id];
        slot.completion.set_status(slot.failure.unwrap_or(status));
        // For an I/O command this code means something that lasts.
        if status == Status::CONNECT_CONTROLLER_BUSY && slot.command.fctype().is_some() {
            slot.completion.allow_retry();
        }
        let queue = &self.queues[slot.queue];
        let Some(controller) = &queue.controller else { return };
        let mut entry = ErrorEntry::default();
        entry.sqid = queue.qid.into();
        entry.cid = slot.command.cid;
        entry.status = slot.completion.status_field().into();
        entry.location = u16::MAX.into();
        if slot.command.fctype().is_none() {
            entry.nsid = slot.command.nsid;
            entry.lba.set(if queue.qid == 0 { 0 } else { slot.command.slba() });
        }
        controller.state().log_error(entry);
    }

    /// The response, with the queue's head as it is now.
    #[inline]
    pub fn completion(&mut self, id: RequestId) -> Completion {
        self.tell_aborter(id);
        let slot = &self.requests[id];
        let queue = &self.queues[slot.queue];
        self.accounting.count(slot, queue, &self.views, &self.clock);
        let completion = queue.stamp(slot.completion, &slot.command);
        if slot.memory.lease.is_none() {
            self.unbind(id);
        }
        completion
    }

    #[inline]
    pub fn free(&mut self, id: RequestId) {
        self.tell_aborter(id);
        self.requests.unpair(id);
        self.release_memory(id);
        self.unbind(id);
        let queue = self.requests[id].queue;
        self.requests.remove(&mut self.queues[queue], id);
        self.remove_if_drained(queue);
    }

    #[inline]
    fn tell_aborter(&mut self, id: RequestId) {
        if let Some((group, abort)) = self.requests[id].aborter.take() {
            self.shared.send(group, Message::AbortEnded { abort, aborted: true });
        }
    }

    #[inline(always)]
    fn release_memory(&mut self, id: RequestId) {
        // Nothing is stored when a lease is abandoned, so nothing can have failed.
        let _ = self.end_lease(id, LeaseEnd::Abandon);
        self.admission.release(&mut self.requests[id], &mut self.queues);
    }

    /// Ends a request with `status` if none of it has reached the backend. One that its transport
    /// holds ends when it is given back.
    pub(super) fn cancel(&mut self, id: RequestId, status: Status) -> bool {
        let slot = &mut self.requests[id];
        match slot.stage {
            _ if slot.started => return false,
            Stage::Parked { .. }
            | Stage::AwaitingWrite { .. }
            | Stage::Blocked
            | Stage::AwaitingEvent => self.complete(id, Err(status)),
            Stage::Fetching => {
                slot.failure = Some(status);
                self.unbind(id);
            }
            _ => return false,
        }
        true
    }

    /// Takes the data from reads whose host is not taking it.
    pub fn set_aside(&mut self, queue: QueueId, reads: impl Iterator<Item = RequestId>) {
        self.queues[queue].takes_no_data = true;
        for id in reads {
            assert!(self.requests.is(id, &Stage::Responding));
            assert!(self.requests.is_repeatable(self.queue_of(id), id));
            self.release_memory(id);
            self.unbind(id);
        }
    }

    /// Runs the reads that were set aside again.
    pub fn repeat(&mut self, queue: QueueId, reads: impl Iterator<Item = RequestId>) {
        self.queues[queue].takes_no_data = false;
        // They have had their turn once, and go before those that came later.
        let later = mem::take(&mut self.queues[queue].account.waiting);
        for id in reads {
            if !self.queues[queue].is_open() {
                self.free(id);
                continue;
            }
            let slot = &mut self.requests[id];
            slot.stage = Stage::Received;
            slot.completion = Completion::default();
            slot.started = false;
            slot.arrived_ns = None;
            let payload = Payload::Transferred(slot.memory.len, slot.memory.leases);
            // It has passed any rate limit already.
            match slot.failure.map_or_else(|| self.check(id, payload), Err) {
                Ok(_) if self.must_hold(id) => self.requests.park(id, Wait::Disk, &[]),
                Ok(_) => self.proceed(id, &[]),
                Err(status) => self.complete(id, Err(status)),
            }
        }
        if self.queues.find(queue).is_some() {
            self.queues[queue].account.waiting.extend(later);
            self.admission.wake_host(&mut self.queues[queue]);
        }
    }

    #[inline]
    pub(super) fn remove_if_drained(&mut self, id: QueueId) {
        let queue = &self.queues[id];
        if queue.detached && queue.requests.is_empty() {
            self.shared.groups[self.index].connections.fetch_sub(1, Ordering::Relaxed);
            self.queues.remove(id);
        }
    }
}

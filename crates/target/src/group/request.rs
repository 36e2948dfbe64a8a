//! The life of a request: received, given memory, fetched, executed, answered, freed.

use std::mem;
use std::sync::atomic::Ordering;

use longbus_block::{LeaseEnd, OpKind};
use longbus_wire::log::ErrorEntry;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion, Direction, Status};

use super::slots::COUNTED;
use super::{Action, Core, Message, Stage, Step};
use crate::model::{Barrier, Counters};
use crate::transport::{Leases, Payload, QueueId, RequestId};

/// How a command ended. Its result dwords, if it has any, are in its slot already.
pub(crate) type Outcome = Result<(), Status>;

impl Core {
    #[inline]
    pub fn submit(
        &mut self,
        queue_id: QueueId,
        command: &Command,
        payload: Payload<'_>,
    ) -> Option<RequestId> {
        let queue = &mut self.queues[queue_id.index as usize];
        if !queue.is_open() || self.draining {
            return None;
        }
        if queue.requests.len() >= queue.depth.into() {
            self.close(queue_id, Some(&"it sent more commands than its queue holds"));
            return None;
        }
        queue.advance();
        let fused = command.flags & Command::FLAG_FUSED != 0 || queue.first_half.is_some();
        let id = self.enter(queue_id, command);
        let paired = if fused { self.pair(id) } else { Ok(()) };
        match paired.and_then(|()| self.check(id, payload)) {
            Ok(in_capsule) => self.admit(id, in_capsule),
            Err(status) => self.complete(id, Err(status)),
        }
        Some(id)
    }

    /// Gives a command a slot, and a place in its queue.
    #[inline(always)]
    pub(super) fn enter(&mut self, queue_id: QueueId, command: &Command) -> RequestId {
        let (id, queue) = (self.slots.take(), &mut self.queues[queue_id.index as usize]);
        let slot = &mut self.slots[id];
        (slot.queue, slot.position) = (queue_id, queue.requests.len());
        (slot.command, slot.completion) = (*command, Completion::default());
        (slot.step, slot.durable, slot.started, slot.doom) = (Step::Admin, false, false, None);
        (slot.since, slot.arrived_ns) = (self.clock.now(), self.clock.instant_ns());
        queue.requests.push(id);
        id
    }

    /// Checks a new command, and returns the data that came with it.
    #[inline]
    pub(super) fn check<'a>(
        &mut self,
        id: RequestId,
        payload: Payload<'a>,
    ) -> Result<&'a [u8], Status> {
        let (len, in_capsule, leases) = match payload {
            Payload::Refused(status) => return Err(status),
            Payload::InCapsule(bytes) => {
                (u32::try_from(bytes.len()).unwrap_or(u32::MAX), bytes, Leases::Never)
            }
            Payload::Transferred(len, leases) => (len, &[][..], leases),
        };
        let slot = &mut self.slots[id];
        let direction = slot.command.direction(len);
        (slot.leases, slot.protection) = (leases, None);
        slot.len = if direction == Direction::None { 0 } else { len };
        if slot.len > self.shared.options.max_transfer_bytes {
            return Err(Status::INVALID_FIELD);
        }
        match direction {
            Direction::Both => return Err(Status::INVALID_OPCODE),
            Direction::ControllerToHost if !in_capsule.is_empty() => {
                return Err(Status::SGL_DESCRIPTOR_TYPE_INVALID);
            }
            _ => {}
        }
        let queue = &self.queues[slot.queue.index as usize];
        if !queue.proof.trusted {
            self.check_untrusted(id)?;
        } else if queue.qid != 0 && slot.command.fctype().is_none() {
            self.prepare_io(id)?;
        }
        Ok(in_capsule)
    }

    /// Takes a command that has been checked as far as it can go now.
    #[inline]
    pub(super) fn admit(&mut self, id: RequestId, in_capsule: &[u8]) {
        if !self.hold(id, in_capsule) && !self.throttle(id, in_capsule) {
            self.proceed(id, in_capsule);
        }
    }

    /// Finds memory for a request's data, or runs it if it needs none.
    #[inline]
    pub(super) fn proceed(&mut self, id: RequestId, in_capsule: &[u8]) {
        if self.slots[id].len == 0 && !matches!(self.slots[id].step, Step::Staged(_)) {
            return self.execute(id);
        }
        if self.slots[id].step == Step::FusedSecond && !self.partner_is_ready(id) {
            return self.slots[id].park(Stage::AwaitingPartner, in_capsule);
        }
        let served =
            if in_capsule.is_empty() { self.borrow(id) } else { self.write_now(id, in_capsule) };
        if !served {
            self.find_buffers(id, in_capsule);
        }
    }

    /// Takes a parked request on to `next`, with the data that came in its capsule.
    pub(super) fn unpark(&mut self, id: RequestId, next: fn(&mut Self, RequestId, &[u8])) {
        let slot = &mut self.slots[id];
        let stash = mem::take(&mut slot.stash);
        slot.stage = Stage::Received;
        next(self, id, &stash);
        // Unless it has been parked again, it keeps the room for next time.
        if self.slots[id].stash.is_empty() {
            self.slots[id].stash = stash;
        }
    }

    /// The request has its buffers. `in_capsule` is its data, if that came with it.
    pub(super) fn buffered(&mut self, id: RequestId, in_capsule: &[u8]) {
        let slot = &mut self.slots[id];
        if !in_capsule.is_empty() {
            slot.data.write_at(0, in_capsule);
        } else if slot.command.direction(slot.len) == Direction::HostToController {
            return self.fetch(id);
        }
        self.execute(id);
    }

    pub(super) fn fetch(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        (slot.stage, slot.since) = (Stage::Fetching, self.clock.now());
        self.actions.push_back((slot.queue, Action::Fetch(id)));
    }

    /// The transport has the host's data: in `bytes`, or else in the request's memory.
    pub fn fetched(&mut self, id: RequestId, bytes: Option<&[u8]>) {
        assert!(self.slots.is(id, Stage::Fetching), "no data was asked for");
        if !self.queue(self.slots[id].queue).is_open() {
            return self.free(id);
        }
        let slot = &mut self.slots[id];
        slot.stage = Stage::Received;
        // Data that went into a lease is on the disk already.
        if let Some(status) = slot.doom.filter(|_| slot.lease.is_none()) {
            return self.complete(id, Err(status));
        }
        if let Some(lease) = &slot.lease {
            bytes.inspect(|bytes| lease.write_at(0, bytes));
            let result = self.end_lease(id, LeaseEnd::Commit);
            return self.stepped(id, OpKind::Write, result);
        }
        match bytes {
            Some(bytes) if self.write_now(id, bytes) => {}
            Some(bytes) => self.buffered(id, bytes),
            None => self.execute(id),
        }
    }

    /// Makes a request wait until every clone of the barrier has been dropped.
    pub fn await_others(&mut self, id: RequestId) -> Barrier {
        self.slots[id].stage = Stage::AwaitingOthers;
        let mailbox = self.shared.groups[self.index].mailbox.clone();
        Barrier::new(move || {
            mailbox.send(Message::Resume(id, Ok(())));
        })
    }

    /// Other threads have done what a request waited for.
    pub(super) fn resume(&mut self, id: RequestId, outcome: Outcome) {
        if self.slots.is(id, Stage::AwaitingOthers) {
            self.slots[id].stage = Stage::Received;
            let slot = &self.slots[id];
            if slot.started || slot.step == Step::FlushAll {
                self.execute(id)
            } else {
                self.complete(id, outcome)
            }
        }
    }

    /// Ends a command, and has its transport respond.
    #[inline]
    pub fn complete(&mut self, id: RequestId, outcome: Outcome) {
        let outcome = match self.slots[id].step {
            Step::FlushAll => self.flushed_all(id, outcome),
            _ if self.slots[id].partner.is_some() => self.fail_pair(id, outcome),
            _ => outcome,
        };
        let slot = &mut self.slots[id];
        (slot.stage, slot.since) = (Stage::Responding, self.clock.now());
        self.actions.push_back((slot.queue, Action::Respond(id)));
        let has_data = slot.command.direction(slot.len) == Direction::ControllerToHost;
        if let Err(status) = outcome {
            self.record_failure(id, status);
        }
        if outcome.is_err() || !has_data {
            self.release_memory(id);
        }
    }

    #[cold]
    fn record_failure(&mut self, id: RequestId, status: Status) {
        let slot = &mut self.slots[id];
        slot.completion.set_status(slot.doom.unwrap_or(status));
        // For an I/O command this code means something that lasts.
        if status == Status::CONNECT_CONTROLLER_BUSY && slot.command.fctype().is_some() {
            slot.completion.allow_retry();
        }
        let queue = &self.queues[slot.queue.index as usize];
        let Some(controller) = &queue.controller else { return };
        let mut entry = ErrorEntry::default();
        (entry.sqid, entry.cid) = (queue.qid.into(), slot.command.cid);
        (entry.status, entry.location) = (slot.completion.status_field().into(), u16::MAX.into());
        if slot.command.fctype().is_none() {
            entry.nsid = slot.command.nsid;
            entry.lba.set(if queue.qid == 0 { 0 } else { slot.command.slba() });
        }
        controller.state().log_error(entry);
    }

    /// The response, with the queue's head as it is now.
    #[inline]
    pub(super) fn completion(&mut self, id: RequestId) -> Completion {
        self.tell_aborter(id);
        self.count(id);
        if self.slots[id].lease.is_none() {
            self.unbind(id);
        }
        let slot = &self.slots[id];
        self.queue(slot.queue).stamp(slot.completion, &slot.command)
    }

    /// Adds an I/O command to the counters of its queue and namespace.
    #[inline]
    fn count(&mut self, id: RequestId) {
        let slot = &self.slots[id];
        let queue = &self.queues[slot.queue.index as usize];
        if queue.qid == 0 || slot.command.fctype().is_some() || slot.arrived_ns == COUNTED {
            return;
        }
        self.totals.io_commands += 1;
        let (class, latency_ns) =
            (slot.class(), self.clock.instant_ns().saturating_sub(slot.arrived_ns));
        let record = |counters: &Counters| {
            if !slot.completion.status().is_success() {
                return counters.errors.add(1);
            }
            counters.record(class, 1, slot.len.into(), latency_ns);
            match slot.command.opcode {
                nvm::DATASET_MANAGEMENT if slot.disk_bytes > 0 => {
                    counters.deallocate.record(1, slot.disk_bytes, latency_ns);
                }
                nvm::COPY => counters.copy.record(1, slot.disk_bytes, latency_ns),
                _ => {}
            }
        };
        record(&queue.counters);
        if let Some(key) = slot.view {
            record(&self.views[key].namespace.counters[self.index]);
        }
    }

    #[inline]
    pub fn free(&mut self, id: RequestId) {
        if !self.end_plain_read(id) {
            self.tell_aborter(id);
            self.unpair(id);
            self.release_memory(id);
            self.unbind(id);
        }
        let (queue, position) = (self.slots[id].queue, self.slots[id].position);
        let requests = &mut self.queues[queue.index as usize].requests;
        requests.swap_remove(position);
        if let Some(&moved) = requests.get(position) {
            self.slots[moved].position = position;
        }
        self.slots.give(id);
        self.remove_if_drained(queue);
    }

    #[inline]
    fn tell_aborter(&mut self, id: RequestId) {
        if let Some((group, abort)) = self.slots[id].aborter.take() {
            self.shared.send(group, Message::AbortEnded { abort, aborted: true });
        }
    }

    #[inline]
    pub(super) fn release_memory(&mut self, id: RequestId) {
        // Nothing is stored when a lease is abandoned, so nothing can have failed.
        let _ = self.end_lease(id, LeaseEnd::Abandon);
        self.unlock_blocks(id);
        self.release_buffers(id);
    }

    /// The request's queue has closed while the request may still change the disk.
    pub(super) fn orphan(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        if let Some(view) = slot.view.filter(|_| slot.started && slot.step.changes_disk()) {
            slot.orphan = true;
            self.views[view].namespace.orphans.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Ends a request with `status` if none of it has reached the backend. One that its transport
    /// holds ends when it is given back.
    pub fn cancel(&mut self, id: RequestId, status: Status) -> bool {
        let slot = &mut self.slots[id];
        match slot.stage {
            _ if slot.started => return false,
            Stage::Restored
            | Stage::Held
            | Stage::Throttled
            | Stage::AwaitingPartner
            | Stage::AwaitingBuffers
            | Stage::Blocked
            | Stage::AwaitingEvent => {
                self.complete(id, Err(status));
            }
            Stage::Fetching => {
                slot.doom = Some(status);
                self.unbind(id);
            }
            _ => return false,
        }
        true
    }
}

//! Taking a request through the backend, one operation after another.

use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering;

use longbus_block::{Access, Completion, Error, LeaseEnd, Op, OpKind, Submitted};
use longbus_memory::Buffers;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use super::nvm::range_count;
use super::view::View;
use super::{Core, Outcome, Stage, Step};
use crate::model::{Need, lock};
use crate::options::BUFFER_BYTES;
use crate::transport::{Leases, RequestId};

/// An operation's kind, offset and length.
pub(super) type Work = (OpKind, u64, u64);

pub(super) const FLUSH: Work = (OpKind::Flush, 0, 0);

impl View {
    /// Whether a change to `range` must wait: for those of a closed queue to land, or for a fused
    /// pair other than its own.
    #[inline]
    pub(super) fn is_fenced(&self, range: Range<u64>, own_lock: bool) -> bool {
        let namespace = &*self.namespace;
        namespace.orphans.load(Ordering::Acquire) != 0 || !own_lock && namespace.locks.blocks(range)
    }
}

impl Core {
    /// Runs a request that has its data, until it ends or has to wait.
    pub fn execute(&mut self, id: RequestId) {
        match self.slots[id].step {
            Step::Admin => return self.execute_admin(id),
            Step::FusedFirst => return self.keep_expected(id),
            Step::FusedSecond => return self.lock_range(id),
            Step::Reservation => return self.reserve(id),
            Step::Handler { changes } => return self.call_handler(id, changes),
            _ => {}
        }
        let outcome = loop {
            if matches!(self.slots[id].step, Step::Staged(_)) && self.slots[id].has_had_its_turn() {
                return drop(self.await_others(id));
            }
            let work = match self.next_work(id) {
                Ok(Some(work)) => work,
                ended => break ended.map(drop),
            };
            let Some(completion) = self.start_op(id, work) else { return };
            let result = self.take_back(id, completion);
            if let Some(outcome) = self.advance(id, work.0, result) {
                break outcome;
            }
        };
        self.complete(id, outcome);
    }

    /// Stores a write straight from the transport's memory. Returns false if it cannot now.
    #[inline]
    pub(super) fn write_now(&mut self, id: RequestId, bytes: &[u8]) -> bool {
        let slot = &self.slots[id];
        let Some(key) = slot.view.filter(|_| slot.step == Step::Range(OpKind::Write)) else {
            return false;
        };
        let result = self.store(key, slot.offset_bytes, bytes);
        result.map(|result| self.stepped(id, OpKind::Write, result)).is_some()
    }

    /// Serves a read from the backend's own memory. Returns false if it cannot.
    #[inline]
    pub(super) fn borrow(&mut self, id: RequestId) -> bool {
        let slot = &self.slots[id];
        // Reads that were set aside run again only once the host has taken all others.
        let is_wanted = slot.step == Step::Range(OpKind::Read)
            && slot.leases != Leases::Never
            && !self.is_held_up(id);
        if !is_wanted || !self.lend(id, Access::Read) {
            return false;
        }
        self.stepped(id, OpKind::Read, Ok(()));
        true
    }

    /// Gives a request a lease on its range, locked unless the transport locks it by itself.
    #[inline]
    fn lend(&mut self, id: RequestId, access: Access) -> bool {
        let writes = access == Access::Write;
        let needs_lock = writes || self.slots[id].leases != Leases::UnlockedReads;
        let Some(key) = self.slots[id].view else { return false };
        if needs_lock && !self.try_lock_blocks(id, writes) {
            return false;
        }
        let slot = &mut self.slots[id];
        slot.lease = self.views[key].channel.lend(access, slot.offset_bytes, slot.len as usize);
        if slot.lease.is_none() {
            self.unlock_blocks(id);
            return false;
        }
        slot.started = true;
        true
    }

    /// Lets a write that is being fetched go straight to the backend's memory, if it can now.
    pub(crate) fn fetch_in_place(
        &mut self,
        id: RequestId,
        is_at_hand: impl FnOnce() -> bool,
    ) -> bool {
        let slot = &mut self.slots[id];
        let is_wanted = slot.step == Step::Range(OpKind::Write) && slot.doom.is_none();
        let Some(key) = slot.view.filter(|_| is_wanted && slot.stage == Stage::Fetching) else {
            return false;
        };
        let range = slot.byte_range();
        if slot.lease.is_none()
            && self.queues[slot.queue.index as usize].is_open()
            && is_at_hand()
            && !self.views[key].is_fenced(range.clone(), false)
            && self.lend(id, Access::Write)
        {
            self.slots[id].changing = range;
        }
        self.slots[id].lease.is_some()
    }

    #[inline]
    pub(super) fn end_lease(&mut self, id: RequestId, end: LeaseEnd) -> Result<(), Error> {
        let slot = &mut self.slots[id];
        let (Some(lease), Some(key)) = (slot.lease.take(), slot.view) else { return Ok(()) };
        let result = self.views[key].channel.end_lease(lease, end);
        self.unlock_blocks(id);
        result
    }

    pub(super) fn backend_completed(&mut self, completion: Completion) {
        let (id, kind) = (RequestId::from_tag(completion.op.tag), completion.op.kind);
        let result = self.take_back(id, completion);
        if self.queue(self.slots[id].queue).is_open() {
            self.stepped(id, kind, result);
        } else {
            self.free(id);
        }
    }

    /// Goes on after one operation has ended.
    #[inline]
    pub(super) fn stepped(&mut self, id: RequestId, kind: OpKind, result: Result<(), Error>) {
        match self.advance(id, kind, result) {
            Some(outcome) => self.complete(id, outcome),
            None => self.execute(id),
        }
    }

    /// Makes a request wait until [`retry_blocked`](Self::retry_blocked).
    pub fn block(&mut self, id: RequestId) {
        self.slots[id].stage = Stage::Blocked;
        self.blocked.push_back(id);
    }

    pub(super) fn retry_blocked(&mut self) {
        self.copy_revoked_leases();
        for _ in 0..self.blocked.len() {
            if let Some(id) =
                self.blocked.pop_front().filter(|&id| self.slots.is(id, Stage::Blocked))
            {
                self.slots[id].stage = Stage::Received;
                self.execute(id);
            }
        }
    }

    /// The operation that the request's step calls for, or `None` if nothing is left to do.
    #[inline]
    fn next_work(&mut self, id: RequestId) -> Result<Option<Work>, Status> {
        let slot = &mut self.slots[id];
        slot.doom.filter(|_| !slot.has_only_to_flush()).map_or(Ok(()), Err)?;
        let Some(key) = slot.view else {
            return self.bind_next_cached(id, 0).map(|found| found.then_some(FLUSH));
        };
        let view = &self.views[key];
        Ok(match slot.step {
            Step::Range(kind) => Some((kind, slot.offset_bytes, slot.disk_bytes)),
            Step::Swap => Some((OpKind::CompareAndWrite, slot.offset_bytes, slot.disk_bytes)),
            Step::Staged(phase) => Some(view.next_piece(slot, phase)?),
            Step::Compare(equal) => {
                let len = ((slot.len - equal) as usize).min(BUFFER_BYTES);
                super::staged::resize(&mut slot.scratch, len);
                Some((OpKind::Read, slot.offset_bytes + u64::from(equal), len as u64))
            }
            // Its other attributes are hints.
            Step::Deallocate(_) if slot.command.cdw11.get() & Command::DSM_DEALLOCATE == 0 => None,
            Step::Deallocate(done) => {
                let count = range_count(&slot.command);
                if done == 0 {
                    // One bad range refuses them all.
                    let bytes = |index| view.locate_range(&slot.data, index).map(|(_, len)| len);
                    slot.disk_bytes = (0..count).map(bytes).sum::<Result<_, _>>()?;
                }
                let kind = match view.namespace.info.deallocate_reads_zeros {
                    true => OpKind::Deallocate,
                    // It is only a hint, and a discard would spoil protection information.
                    false if view.namespace.protection.is_some() => return Ok(None),
                    false => OpKind::Discard,
                };
                for index in done..count {
                    let (offset_bytes, len_bytes) = view.locate_range(&slot.data, index)?;
                    if len_bytes > 0 {
                        slot.step = Step::Deallocate(index);
                        return Ok(Some((kind, offset_bytes, len_bytes)));
                    }
                }
                slot.step = Step::Flush;
                slot.durable.then_some(FLUSH)
            }
            _ => Some(FLUSH),
        })
    }

    /// Binds a flush of all namespaces to the next one above `after` that has a cache.
    fn bind_next_cached(&mut self, id: RequestId, after: u32) -> Result<bool, Status> {
        let Some(controller) = self.queue(self.slots[id].queue).controller.clone() else {
            return Ok(false);
        };
        let all = std::iter::successors(controller.namespaces_above(after, 1).pop(), |last| {
            controller.namespaces_above(last.nsid, 1).pop()
        });
        let next = all.into_iter().find(|one| one.info.volatile_cache && !one.info.read_only);
        next.map_or(Ok(false), |next| self.bind(id, next.nsid, Need::Presence).map(|_| true))
    }

    /// Submits an operation, and returns it if it ended at once.
    #[inline]
    fn start_op(&mut self, id: RequestId, (kind, offset, len): Work) -> Option<Completion> {
        let range = offset..offset + len;
        let slot = &mut self.slots[id];
        let key = slot.view?;
        let changes = slot.step.changes_disk() && !range.is_empty();
        slot.changing = if changes { range.clone() } else { 0..0 };
        let may_start = if changes && self.views[key].is_fenced(range.clone(), slot.locked) {
            // What it waits for may need these blocks.
            self.unlock_blocks(id);
            false
        } else {
            self.views[key].is_uncontended() || self.lock_blocks(id, range.clone(), changes)
        };
        let slot = &mut self.slots[id];
        let view = &mut self.views[key];
        let data = slot.buffers_for(kind).map(mem::take).unwrap_or_default();
        let mut op = Op::new(id.to_tag(), kind, offset, len, data);
        let controller = self.queues[slot.queue.index as usize].controller.as_ref();
        op.host = controller.map_or(0, |of| of.host_key);
        let submitted =
            if may_start { view.channel.submit(&mut self.io, op) } else { Submitted::Full(op) };
        if let Submitted::Done(completion) = submitted {
            slot.started = true;
            return Some(completion);
        }
        view.buffers_held += slot.buffers_held - slot.buffers_in_backend;
        slot.buffers_in_backend = slot.buffers_held;
        if let Submitted::Full(op) = submitted {
            slot.restore(op);
            self.block(id);
        } else {
            slot.stage = Stage::Executing;
            slot.started = true;
            if slot.claim.is_none() {
                // It was uncontended, so the lock is granted.
                self.lock_blocks(id, range, changes);
            }
        }
        None
    }

    #[inline]
    fn take_back(&mut self, id: RequestId, completion: Completion) -> Result<(), Error> {
        self.unlock_blocks(id);
        let slot = &mut self.slots[id];
        slot.stage = Stage::Received;
        slot.restore(completion.op);
        completion.result
    }

    /// Moves to the step after an operation. Returns the outcome if that was the last.
    #[inline]
    fn advance(
        &mut self,
        id: RequestId,
        kind: OpKind,
        result: Result<(), Error>,
    ) -> Option<Outcome> {
        let slot = &mut self.slots[id];
        slot.started = true;
        if slot.doom.is_none() {
            slot.barriers.clear();
        }
        let key = slot.view?;
        if slot.step == Step::Swap
            && matches!(result, Ok(()) | Err(Error::Mismatch | Error::NotAtomic))
        {
            return self.swapped(id, result);
        }
        if result == Err(Error::ShutOut) {
            return Some(Err(Status::INTERNAL_PATH_ERROR));
        }
        let namespace = &self.views[key].namespace;
        if let Err(error) = result {
            namespace.counters[self.index].media_errors.add(1);
            if error == Error::Shrunk || namespace.backend.info().fault.is_some() {
                // A message that is waiting already says the same.
                lock(&self.shared.faults).as_ref().inspect(|sender| _ = sender.try_send(()));
            }
            let disk = namespace.info.description.clone();
            self.warn(format_args!("{kind:?} failed on {disk}: {error}"));
            return Some(Err(status_for(kind, error)));
        }
        // A pair that may no longer write fails as a whole.
        if let Some(status) = slot.doom.filter(|_| slot.partner.is_some()) {
            return Some(Err(status));
        }
        match slot.step {
            Step::Range(_) if slot.durable => slot.step = Step::Flush,
            Step::Staged(phase) => return self.advance_staged(id, key, phase),
            Step::FlushFirst if slot.command.opcode == nvm::COMPARE => slot.step = Step::Compare(0),
            Step::FlushFirst => slot.step = Step::Range(OpKind::Read),
            Step::Compare(_) if let Some(first) = slot.partner => return self.compared(id, first),
            Step::Compare(equal) => {
                let len = slot.scratch.len();
                let host = slot.data.slices(equal as usize..equal as usize + len);
                let same = host.eq(slot.scratch.slices(0..len));
                let equal = equal + super::small(len);
                if !same || equal == slot.len {
                    return Some(if same { Ok(()) } else { Err(Status::COMPARE_FAILURE) });
                }
                slot.step = Step::Compare(equal);
            }
            Step::Deallocate(done) => slot.step = Step::Deallocate(done + 1),
            Step::FlushAll => {
                let nsid = namespace.nsid;
                self.unbind(id);
                return match self.bind_next_cached(id, nsid) {
                    Ok(true) => None,
                    ended => Some(ended.map(drop)),
                };
            }
            _ => return Some(Ok(())),
        }
        None
    }
}

impl super::slots::Slot {
    /// Its change has been made, so a status that says otherwise would be false.
    pub(super) fn has_only_to_flush(&self) -> bool {
        self.started && self.step == Step::Flush
    }

    /// The buffers that go to the backend with an operation of this kind.
    #[inline]
    fn buffers_for(&mut self, kind: OpKind) -> Option<&mut Buffers> {
        match (self.step, kind) {
            (Step::Compare(_) | Step::Staged(_), OpKind::Read | OpKind::Write) => {
                Some(&mut self.scratch)
            }
            (_, OpKind::Read | OpKind::Write) => Some(&mut self.data),
            (_, OpKind::CompareAndWrite) => Some(&mut self.scratch),
            _ => None,
        }
    }

    #[inline]
    fn restore(&mut self, op: Op) {
        if let Some(buffers) = self.buffers_for(op.kind) {
            *buffers = op.data;
        }
    }
}

fn status_for(kind: OpKind, error: Error) -> Status {
    match (error, kind) {
        (Error::NoSpace, _) => Status::CAPACITY_EXCEEDED,
        (Error::ReadOnly, _) => Status::NAMESPACE_WRITE_PROTECTED,
        (_, OpKind::Read) => Status::UNRECOVERED_READ_ERROR,
        _ => Status::WRITE_FAULT,
    }
}

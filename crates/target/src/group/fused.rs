//! Fused Compare and Write.
//!
//! The Compare only gathers its data, and gives its buffers back before the Write asks for any, so
//! that a pair never waits for itself. The Write then locks the range against new changes, has
//! every thread finish those that it has begun, compares, and writes. A backend that other servers
//! write to has to do both by itself, and gets them as one operation.

use std::ops::Range;
use std::sync::Arc;

use longbus_block::Error;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use super::staged::Phase;
use super::{Core, Message, Outcome, Stage, Step};
use crate::model::{Barrier, Namespace};
use crate::transport::{QueueId, RequestId};

/// The most blocks of a pair.
pub(crate) const MAX_BLOCKS: u16 = 4;

impl Core {
    /// Matches a new command with the one before it, if either is half of a pair.
    #[cold]
    pub(super) fn pair(&mut self, id: RequestId) -> Outcome {
        let (command, queue) = (self.slots[id].command, self.slots[id].queue);
        let half = command.flags & Command::FLAG_FUSED;
        let offered = self.queue(queue).controller.as_ref().is_some_and(|of| of.subsystem.fused);
        let offered = offered && self.queue(queue).qid != 0;
        if half != Command::FLAG_FUSED_SECOND {
            self.abandon_first_half(queue);
        }
        match half {
            0 => Ok(()),
            _ if !offered => Err(Status::INVALID_FIELD),
            Command::FLAG_FUSED_FIRST => {
                self.queue_mut(queue).first_half = Some(id);
                if command.opcode == nvm::COMPARE { Ok(()) } else { Err(Status::INVALID_FIELD) }
            }
            Command::FLAG_FUSED_SECOND => {
                let first =
                    self.queue_mut(queue).first_half.take().ok_or(Status::FUSED_PARTNER_MISSING)?;
                if !self.is_pending(first) {
                    return Err(Status::FUSED_PARTNER_FAILED);
                }
                let range = |of: &Command| (of.nsid, of.slba(), of.block_count());
                let alike = range(&self.slots[first].command) == range(&command);
                if !alike || command.opcode != nvm::WRITE {
                    self.cancel(first, Status::INVALID_FIELD);
                    return Err(Status::INVALID_FIELD);
                }
                (self.slots[first].partner, self.slots[id].partner) = (Some(id), Some(first));
                Ok(())
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn is_pending(&self, id: RequestId) -> bool {
        self.slots
            .find(id)
            .is_some_and(|slot| slot.stage != Stage::Responding && slot.doom.is_none())
    }

    /// Fails a first half that will get no second.
    pub(super) fn abandon_first_half(&mut self, queue: QueueId) {
        if let Some(first) =
            self.queue_mut(queue).first_half.take().filter(|&id| self.is_pending(id))
        {
            self.cancel(first, Status::FUSED_PARTNER_MISSING);
        }
    }

    /// Whether a second half may go on: its first has its data.
    pub(super) fn partner_is_ready(&self, id: RequestId) -> bool {
        self.slots[id].partner.is_some_and(|first| self.slots.is(first, Stage::AwaitingPartner))
    }

    /// The first half has its data.
    pub(super) fn keep_expected(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        slot.stash.resize(slot.data.len(), 0);
        slot.data.read_at(0, &mut slot.stash);
        slot.stage = Stage::AwaitingPartner;
        let second = slot.partner;
        self.release_buffers(id);
        if let Some(second) = second.filter(|&second| self.slots.is(second, Stage::AwaitingPartner))
        {
            self.unpark(second, Self::proceed);
        }
    }

    /// The second half has its data too.
    pub(super) fn lock_range(&mut self, id: RequestId) {
        let slot = &self.slots[id];
        let (Some(first), Some(key)) = (slot.partner, slot.view) else {
            return self.complete(id, Err(Status::FUSED_PARTNER_FAILED));
        };
        let (namespace, range) = (self.views[key].namespace.clone(), slot.byte_range());
        if namespace.info.compare_and_write_boundary_bytes.is_some() {
            return self.swap(id, first);
        }
        if !namespace.locks.try_lock(range.clone()) {
            return self.block(id);
        }
        self.slots[first].started = true;
        let slot = &mut self.slots[id];
        (slot.locked, slot.started) = (true, true);
        slot.step =
            if slot.protection.is_some() { Step::Staged(Phase::Read) } else { Step::Compare(0) };
        let quiet = self.await_others(id);
        self.shared.broadcast(|| Message::Quiesce(namespace.clone(), range.clone(), quiet.clone()));
    }

    /// Hands the backend the expected data and then the new, in one buffer.
    fn swap(&mut self, id: RequestId, first: RequestId) {
        let mut both = std::mem::take(&mut self.slots[first].stash);
        self.slots[first].started = true;
        let slot = &mut self.slots[id];
        slot.data.slices(0..slot.data.len()).for_each(|piece| both.extend(piece));
        super::staged::resize(&mut slot.scratch, both.len());
        slot.scratch.write_at(0, &both);
        (slot.step, slot.started) = (Step::Swap, true);
        self.slots[first].stash = both;
        self.execute(id);
    }

    /// The backend has compared and written, or found a difference. Returns the outcome, unless a
    /// flush has to follow.
    pub(super) fn swapped(&mut self, id: RequestId, result: Result<(), Error>) -> Option<Outcome> {
        match result {
            Ok(()) => {}
            Err(Error::Mismatch) => return Some(Err(Status::COMPARE_FAILURE)),
            Err(_) => return Some(Err(Status::ATOMIC_WRITE_UNIT_EXCEEDED)),
        }
        self.unpair(id).into_iter().for_each(|first| self.complete(first, Ok(())));
        let slot = &mut self.slots[id];
        slot.step = Step::Flush;
        (!slot.durable).then_some(Ok(()))
    }

    /// Holds `barrier` until the changes to `range` that are under way here have ended.
    pub(super) fn quiesce(
        &mut self,
        namespace: &Arc<Namespace>,
        range: &Range<u64>,
        barrier: &Barrier,
    ) {
        let Some(key) = self.views.find(namespace) else { return };
        self.io.publish();
        for id in self.users_of(key) {
            let slot = &mut self.slots[id];
            let under_way = slot.stage == Stage::Executing
                || slot.stage == Stage::Fetching && slot.lease.is_some();
            let own = slot.changing.clone();
            if under_way && own.start < range.end && range.start < own.end {
                slot.barriers.push(barrier.clone());
            }
        }
    }

    /// The second half has read the disk. Returns the outcome of the comparison if it failed.
    pub(super) fn compared(&mut self, id: RequestId, first: RequestId) -> Option<Outcome> {
        let disk = &self.slots[id].scratch;
        if !disk.slices(0..disk.len()).eq([&self.slots[first].stash[..]]) {
            return Some(Err(Status::COMPARE_FAILURE));
        }
        self.unpair(id);
        self.complete(first, Ok(()));
        self.slots[id].step = Step::Range(longbus_block::OpKind::Write);
        None
    }

    #[inline]
    pub(super) fn unpair(&mut self, id: RequestId) -> Option<RequestId> {
        let partner = self.slots[id].partner.take()?;
        self.slots[partner].partner = None;
        Some(partner)
    }

    /// One half has failed, and so does the other. Returns this one's outcome.
    #[cold]
    pub(super) fn fail_pair(&mut self, id: RequestId, outcome: Outcome) -> Outcome {
        let Some(partner) = self.unpair(id) else { return outcome };
        // What the second half met while comparing belongs to the Compare.
        if self.slots[id].locked || self.slots[id].step == Step::Swap {
            self.complete(partner, outcome);
            return Err(Status::FUSED_PARTNER_FAILED);
        }
        self.cancel(partner, Status::FUSED_PARTNER_FAILED);
        outcome
    }
}

//! Fused Compare and Write (NVMe Base 2.1, section 3.4.2).
//!
//! The Compare only gathers its data, and gives its buffers back before the Write asks for any, so
//! that a pair never waits for itself. The Write then locks the range against new changes, has
//! every thread finish those that it has begun, compares, and writes. A backend that other servers
//! write to has to do both by itself, and gets them as one operation.

use std::ops::Range;
use std::sync::Arc;

use longbus_block::OpKind;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use super::Core;
use crate::handles::{QueueId, RequestId};
use crate::model::{Barrier, Message, Namespace, Outcome};
use crate::request::{Phase, Stage, Step, Wait};

impl Core {
    /// Matches a new command with the one before it, if either is half of a pair.
    #[cold]
    pub(super) fn pair(&mut self, id: RequestId) -> Outcome {
        let command = self.requests[id].command;
        let queue = self.queue_of(id);
        let offered = queue.qid != 0 && queue.controller().is_some_and(|of| of.subsystem.fused);
        let queue = queue.id;
        let half = command.flags & Command::FLAG_FUSED;
        if half != Command::FLAG_FUSED_SECOND {
            self.abandon_first_half(queue);
        }
        match half {
            0 => Ok(()),
            _ if !offered => Err(Status::INVALID_FIELD),
            Command::FLAG_FUSED_FIRST => {
                self.queues[queue].first_half = Some(id);
                if command.opcode == nvm::COMPARE { Ok(()) } else { Err(Status::INVALID_FIELD) }
            }
            Command::FLAG_FUSED_SECOND => {
                let first =
                    self.queues[queue].first_half.take().ok_or(Status::FUSED_PARTNER_MISSING)?;
                if !self.is_pending(first) {
                    return Err(Status::FUSED_PARTNER_FAILED);
                }
                let range = |of: &Command| (of.nsid, of.slba(), of.block_count());
                let alike = range(&self.requests[first].command) == range(&command);
                if !alike || command.opcode != nvm::WRITE {
                    self.cancel(first, Status::INVALID_FIELD);
                    return Err(Status::INVALID_FIELD);
                }
                self.requests[first].partner = Some(id);
                self.requests[id].partner = Some(first);
                Ok(())
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn is_pending(&self, id: RequestId) -> bool {
        let slot = self.requests.find(id);
        slot.is_some_and(|slot| slot.stage != Stage::Responding && slot.failure.is_none())
    }

    /// Fails a first half that will get no second.
    fn abandon_first_half(&mut self, queue: QueueId) {
        let first = self.queues[queue].first_half.take();
        if let Some(first) = first.filter(|&id| self.is_pending(id)) {
            self.cancel(first, Status::FUSED_PARTNER_MISSING);
        }
    }

    pub(super) fn expire_first_halves(&mut self) {
        let timeout = self.shared.options.stall_timeout;
        let late = self.queues.select(|queue| {
            let first = queue.first_half.and_then(|id| self.requests.find(id));
            first.is_some_and(|first| self.clock.has_passed(first.since, timeout))
        });
        late.into_iter().for_each(|queue| self.abandon_first_half(queue));
    }

    /// Whether a second half may go on: its first has its data.
    pub(super) fn has_expected_data(&self, id: RequestId) -> bool {
        let first = self.requests[id].partner.and_then(|first| self.requests.find(first));
        first.is_some_and(|first| matches!(first.stage, Stage::AwaitingWrite { .. }))
    }

    /// The first half has its data.
    pub(super) fn keep_expected(&mut self, id: RequestId) {
        let slot = &mut self.requests[id];
        let mut expected = vec![0; slot.memory.data.len()];
        slot.memory.data.read_at(0, &mut expected);
        slot.stage = Stage::AwaitingWrite { expected };
        let second = slot.partner;
        self.admission.release(slot, &mut self.queues);
        if let Some(second) = second.filter(|&second| self.requests.waits(second, Wait::Compare)) {
            self.unpark(second, Self::proceed);
        }
    }

    /// The second half has its data too.
    pub(super) fn start_pair(&mut self, id: RequestId) {
        let slot = &self.requests[id];
        let (Some(first), Some(key)) = (slot.partner, slot.view()) else {
            return self.complete(id, Err(Status::FUSED_PARTNER_FAILED));
        };
        let namespace = self.views[key].namespace.clone();
        let backend_swaps = namespace.info.compare_and_write_boundary_bytes.is_some();
        let [slot, first] = self.requests.both(id, first);
        if !backend_swaps && !self.locks.try_lock_pair(&self.views, slot) {
            return self.block(id);
        }
        first.started = true;
        slot.started = true;
        if backend_swaps {
            // It gets the expected data and then the new, in one buffer.
            let memory = &mut slot.memory;
            let mut at = first.expected().len();
            memory.resize_scratch(at + memory.data.len());
            memory.scratch.write_at(0, first.expected());
            for piece in memory.data.slices(0..memory.data.len()) {
                memory.scratch.write_at(at, piece);
                at += piece.len();
            }
            slot.plan.step = Step::Swap;
            return self.execute(id);
        }
        slot.plan.step = match slot.plan.protection {
            Some(_) => Step::staged(Phase::Read),
            None => Step::Compare(0),
        };
        let range = slot.byte_range();
        let quiet = self.requests.await_others(id, &self.shared.groups[self.index].mailbox);
        self.shared.broadcast(|| Message::Quiesce(namespace.clone(), range.clone(), quiet.clone()));
    }

    /// Holds `barrier` until the changes to `range` that are under way here have ended.
    pub fn quiesce(&mut self, namespace: &Arc<Namespace>, range: &Range<u64>, barrier: &Barrier) {
        let Some(key) = self.views.find(namespace) else { return };
        self.views.io.publish();
        for id in self.views.users_of(key, &self.requests) {
            let own = self.requests[id].changing();
            if own.start < range.end && range.start < own.end {
                self.requests[id].hold_barrier(barrier);
            }
        }
    }

    /// The second half has read the disk, or the backend has swapped. If the data was as expected, the
    /// Compare ends and the Write goes on alone. Returns the Write's outcome if it is over.
    #[cold]
    pub(super) fn advance_pair(
        &mut self,
        id: RequestId,
        first: RequestId,
        key: usize,
    ) -> Option<Outcome> {
        let [slot, compare] = self.requests.both(id, first);
        let has_swapped = slot.plan.step == Step::Swap;
        let compared = match (slot.failure, slot.plan.step) {
            _ if has_swapped => Ok(()),
            // A pair that may no longer write fails as a whole.
            (Some(status), _) => Err(status),
            (None, Step::Staged(_, cursor)) => {
                let outcome = self.views[key].digest(slot, Some(compare));
                // A pair is never longer than a piece.
                slot.plan.step = Step::Staged(Phase::Write, cursor);
                self.report_guard(id, key, outcome)
            }
            (None, _) => {
                let disk = &slot.memory.scratch;
                let is_equal = disk.slices(0..disk.len()).eq([compare.expected()]);
                slot.plan.step = Step::Range(OpKind::Write);
                is_equal.then_some(()).ok_or(Status::COMPARE_FAILURE)
            }
        };
        if compared.is_err() {
            return Some(compared);
        }
        self.requests.unpair(id);
        self.complete(first, Ok(()));
        if has_swapped { self.views[key].next_step(&mut self.requests[id]) } else { None }
    }

    /// One half has failed, and so does the other. Returns this one's outcome.
    #[cold]
    pub(super) fn fail_pair(&mut self, id: RequestId, outcome: Outcome) -> Outcome {
        let Some(partner) = self.requests.unpair(id) else { return outcome };
        // What the second half met while comparing belongs to the Compare.
        if self.requests[id].has_pair_lock() || self.requests[id].plan.step == Step::Swap {
            self.complete(partner, outcome);
            return Err(Status::FUSED_PARTNER_FAILED);
        }
        self.cancel(partner, Status::FUSED_PARTNER_FAILED);
        outcome
    }
}

//! Taking a request through the backend, one operation after another.

use std::mem;

use longbus_block::{Access, Completion, Error, LeaseEnd, Op, OpKind, Submitted};
use longbus_wire::Status;

use super::Core;
use crate::handles::RequestId;
use crate::model::{Need, Outcome, lock};
use crate::nvm::{FLUSH, Work, has_had_its_turn};
use crate::payload::Leases;
use crate::request::{Phase, Stage, Step};

impl Core {
    /// Runs a request that has its data, until it ends or has to wait.
    pub(super) fn execute(&mut self, id: RequestId) {
        match self.requests[id].plan.step {
            Step::Admin => return self.execute_admin(id),
            Step::FusedFirst => return self.keep_expected(id),
            Step::FusedSecond => return self.start_pair(id),
            Step::Reservation => return self.reserve(id),
            Step::Handler { changes } => return self.call_handler(id, changes),
            _ => {}
        }
        let outcome = loop {
            if has_had_its_turn(&mut self.requests[id].plan.step) {
                let mailbox = &self.shared.groups[self.index].mailbox;
                return drop(self.requests.await_others(id, mailbox));
            }
            let work = match self.next_work(id) {
                Ok(Some(work)) => work,
                ended => break ended.map(drop),
            };
            let Some(completion) = self.start_op(id, work) else { return };
            let result = self.end_op(id, completion);
            if let Some(outcome) = self.advance(id, work.0, result) {
                break outcome;
            }
        };
        self.complete(id, outcome);
    }

    /// Other threads have done what a request waited for.
    pub fn resume(&mut self, id: RequestId, outcome: Outcome) {
        if self.requests.is(id, &Stage::AwaitingOthers) {
            let slot = &mut self.requests[id];
            slot.stage = Stage::Received;
            if slot.started || slot.plan.step == Step::FlushAll {
                self.execute(id);
            } else {
                self.complete(id, outcome);
            }
        }
    }

    /// Stores a write straight from the transport's memory. Returns false if it cannot now.
    #[inline]
    pub(super) fn write_now(&mut self, id: RequestId, bytes: &[u8]) -> bool {
        let slot = &self.requests[id];
        let Some(key) = slot.view().filter(|_| slot.plan.step.is(OpKind::Write)) else {
            return false;
        };
        let result = self.locks.write_now(&mut self.views, key, slot.plan.offset_bytes, bytes);
        result.map(|result| self.stepped(id, OpKind::Write, result)).is_some()
    }

    /// Serves a read from the backend's own memory. Returns false if it cannot.
    #[inline]
    pub(super) fn read_from_lease(&mut self, id: RequestId) -> bool {
        let slot = &self.requests[id];
        // Reads that were set aside run again only once the host has taken all others.
        let is_wanted = slot.plan.step.is(OpKind::Read)
            && slot.memory.leases != Leases::Never
            && !self.queue_of(id).takes_no_data;
        if !is_wanted || !self.lend(id, Access::Read) {
            return false;
        }
        self.stepped(id, OpKind::Read, Ok(()));
        true
    }

    /// Lets a write that is being fetched go straight to the backend's memory, if it can now.
    pub fn fetch_in_place(&mut self, id: RequestId, is_at_hand: impl FnOnce() -> bool) -> bool {
        let slot = &self.requests[id];
        let is_wanted = slot.plan.step.is(OpKind::Write)
            && slot.failure.is_none()
            && slot.stage == Stage::Fetching;
        let Some(key) = slot.view().filter(|_| is_wanted) else { return false };
        slot.memory.lease.is_some()
            || self.queue_of(id).is_open()
                && is_at_hand()
                && !self.views[key].is_fenced(slot.byte_range(), false)
                && self.lend(id, Access::Write)
    }

    /// Gives a request a lease on its range, locked unless the transport locks it by itself.
    #[inline]
    fn lend(&mut self, id: RequestId, access: Access) -> bool {
        let slot = &mut self.requests[id];
        let Some(key) = slot.view() else { return false };
        let writes = access == Access::Write;
        let needs_lock = writes || slot.memory.leases != Leases::UnlockedReads;
        if needs_lock && !self.locks.try_lock(&mut self.views, (id, slot), writes) {
            return false;
        }
        let len = slot.memory.len as usize;
        slot.memory.lease = self.views[key].channel.lend(access, slot.plan.offset_bytes, len);
        if slot.memory.lease.is_none() {
            self.locks.unlock(&mut self.views, slot);
            return false;
        }
        slot.started = true;
        true
    }

    /// Ends a request's lease if it has one, and unlocks its blocks.
    #[inline(always)]
    pub(super) fn end_lease(&mut self, id: RequestId, end: LeaseEnd) -> Result<(), Error> {
        let slot = &mut self.requests[id];
        let result = match (slot.memory.lease.take(), slot.view()) {
            (Some(lease), Some(key)) => self.views[key].channel.end_lease(lease, end),
            _ => Ok(()),
        };
        self.locks.unlock(&mut self.views, slot);
        result
    }

    pub(super) fn backend_completed(&mut self, mut completion: Completion) {
        const REMEDY: &str = "a backend that splits or changes operations must be a `Layer`";
        let id = RequestId::from_tag(completion.op.tag);
        let stage = self.requests.find(id).map(|slot| &slot.stage);
        let Some(&Stage::Executing { submitted: Some((kind, len)), .. }) = stage else {
            return self.warnings.warn(format_args!("an operation completed twice; {REMEDY}"));
        };
        self.completions.outstanding -= 1;
        let moves_data = matches!(kind, OpKind::Read | OpKind::Write);
        if completion.op.len_bytes != len || moves_data && completion.op.kind != kind {
            self.warnings.warn(format_args!("a {kind:?} completed as another; {REMEDY}"));
            completion.op.kind = kind;
            completion.result = Err(Error::INVALID);
        }
        if let Some(view) = self.requests[id].view().map(|key| &mut self.views[key]) {
            view.in_flight -= 1;
            self.blocked.extend(view.refused.drain(..));
        }
        let result = self.end_op(id, completion);
        if self.queue_of(id).is_open() {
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

    /// The operation that the request's step calls for, or `None` if nothing is left to do.
    #[inline]
    fn next_work(&mut self, id: RequestId) -> Result<Option<Work>, Status> {
        let slot = &mut self.requests[id];
        slot.failure.filter(|_| !slot.has_only_to_flush()).map_or(Ok(()), Err)?;
        match slot.view() {
            Some(key) => self.views[key].next_work(slot),
            None => self.bind_next_cached(id, 0).map(|found| found.then_some(FLUSH)),
        }
    }

    /// Binds a flush of all namespaces to the next one above `after` that has a cache.
    fn bind_next_cached(&mut self, id: RequestId, after: u32) -> Result<bool, Status> {
        let Some(controller) = self.queue_of(id).controller.clone() else { return Ok(false) };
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
        let slot = &mut self.requests[id];
        let key = slot.view()?;
        let changes = slot.plan.step.changes_disk() && !range.is_empty();
        let is_uncontended = self.views[key].is_uncontended();
        let may_start = if changes && self.views[key].is_fenced(range.clone(), slot.has_pair_lock())
        {
            // What it waits for may need these blocks.
            self.locks.unlock(&mut self.views, slot);
            false
        } else {
            is_uncontended || self.locks.lock(&mut self.views, (id, slot), range.clone(), changes)
        };
        let data = slot.buffers_for(kind).map(mem::take).unwrap_or_default();
        let mut op = Op::new(id.to_tag(), kind, offset, len, data);
        op.host = self.queues[slot.queue].controller().map_or(0, |of| of.host_key);
        let view = &mut self.views.all[key];
        let submitted = match may_start {
            true => view.channel.submit(&mut self.views.io, op),
            false => Submitted::Full(op),
        };
        if let Submitted::Done(completion) = submitted {
            slot.started = true;
            return Some(completion);
        }
        let counted = &mut slot.binding.as_mut()?.buffers_in_backend;
        self.admission.charge_disk(view, slot.memory.buffers_held - *counted);
        *counted = slot.memory.buffers_held;
        if let Submitted::Full(op) = submitted {
            slot.take_back(op);
            if !may_start || view.in_flight == 0 {
                self.block(id);
                return None;
            }
            slot.stage = Stage::Blocked;
            if view.refused.is_empty() {
                self.full_views.push(key);
            }
            view.refused.push(id);
            return None;
        }
        view.in_flight += 1;
        self.completions.outstanding += 1;
        view.writes_later |= kind == OpKind::Write;
        let changing = if changes { range.clone() } else { 0..0 };
        slot.stage = Stage::Executing { changing, submitted: Some((kind, len)) };
        slot.started = true;
        if is_uncontended {
            // Nothing is in its way, but it is now in the way of others.
            self.locks.lock(&mut self.views, (id, slot), range, changes);
        }
        None
    }

    #[inline]
    fn end_op(&mut self, id: RequestId, completion: Completion) -> Result<(), Error> {
        let slot = &mut self.requests[id];
        self.locks.unlock(&mut self.views, slot);
        slot.stage = Stage::Received;
        slot.take_back(completion.op);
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
        let slot = &mut self.requests[id];
        slot.started = true;
        let binding = slot.binding.as_mut()?;
        let key = binding.view;
        if slot.failure.is_none() {
            binding.barriers.clear();
        }
        if let Err(error) = result {
            return Some(Err(self.report_error(id, key, kind, error)));
        }
        if let Some(first) = slot.partner {
            return self.advance_pair(id, first, key);
        }
        match slot.plan.step {
            Step::FlushAll => {
                let nsid = self.views[key].namespace.nsid;
                self.unbind(id);
                return match self.bind_next_cached(id, nsid) {
                    Ok(true) => None,
                    ended => Some(ended.map(drop)),
                };
            }
            Step::Staged(Phase::Read, _) => {
                let outcome = self.views[key].digest(slot, None);
                if let Err(status) = self.report_guard(id, key, outcome) {
                    return Some(Err(status));
                }
            }
            _ => {}
        }
        self.views[key].next_step(&mut self.requests[id])
    }

    /// Returns the status for an operation that failed, and tells whom it concerns.
    #[cold]
    fn report_error(&mut self, id: RequestId, key: usize, kind: OpKind, error: Error) -> Status {
        let is_swap = self.requests[id].plan.step == Step::Swap;
        let status = match error {
            Error::Mismatch if is_swap => return Status::COMPARE_FAILURE,
            Error::NotAtomic if is_swap => return Status::ATOMIC_WRITE_UNIT_EXCEEDED,
            Error::ShutOut => return Status::INTERNAL_PATH_ERROR,
            Error::NoSpace => Status::CAPACITY_EXCEEDED,
            Error::ReadOnly => Status::NAMESPACE_WRITE_PROTECTED,
            _ if kind == OpKind::Read => Status::UNRECOVERED_READ_ERROR,
            _ => Status::WRITE_FAULT,
        };
        let namespace = &self.views[key].namespace;
        namespace.counters[self.index].media_errors.add(1);
        if error == Error::Shrunk || namespace.backend.info().fault.is_some() {
            // A message that is waiting already says the same.
            lock(&self.shared.faults).as_ref().inspect(|sender| _ = sender.try_send(()));
        }
        let disk = &namespace.info.description;
        self.warnings.warn(format_args!("{kind:?} failed on {disk}: {error}"));
        status
    }

    /// Passes on what the check of a piece came to. A wrong guard is the disk's fault.
    pub(super) fn report_guard(&mut self, id: RequestId, key: usize, outcome: Outcome) -> Outcome {
        if outcome == Err(Status::GUARD_CHECK_ERROR) {
            let namespace = &self.views[key].namespace;
            namespace.counters[self.index].media_errors.add(1);
            self.warnings.warn(format_args!(
                "a block of {} does not match its guard, in a command at {}",
                namespace.info.description,
                self.requests[id].command.slba()
            ));
        }
        outcome
    }
}

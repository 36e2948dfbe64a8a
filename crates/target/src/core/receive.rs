//! From a new command to a request that has its data.
//!
//! The commonest commands take a fast path: a plain Read or Write, of a namespace that its queue has
//! used before. It makes the same checks as the full path, but takes a slot only if it needs one, and
//! answers at once if it can. Whatever is unusual, or wrong, is left to the full path.

use longbus_block::{Access, LeaseEnd, OpKind};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion, Direction, Status};

use super::{Action, Core};
use crate::admin::check_untrusted;
use crate::handles::{Answer, QueueId, Request, RequestId};
use crate::model::{Gate, Need, Outcome};
use crate::nvm::Intent;
use crate::payload::{Leases, Payload, Transfer};
use crate::request::{Plan, Stage, Step, Wait};

/// A read or write that has passed every check, and that nothing holds back.
#[derive(Clone, Copy)]
struct Plain<'a> {
    view: usize,
    need: Need,
    plan: Plan,
    transfer: Transfer<'a>,
}

impl Core {
    /// Locks the blocks of the writes among `commands`, which are about to be submitted.
    #[inline]
    pub fn expect<'a>(&mut self, queue: QueueId, commands: impl Iterator<Item = &'a Command>) {
        if self.shared.groups.len() == 1 {
            return;
        }
        self.locks.unlock_ahead(&mut self.views);
        for command in commands.filter(|command| command.opcode == nvm::WRITE) {
            let Ok(grant) = self.queues[queue].grant(command.nsid.get()) else { return };
            let view = &self.views[grant.view];
            let is_useful = view.writes_at_once && grant.rights.check(Need::Write).is_ok();
            let range = view.locate(command.slba(), command.block_count()).ok();
            let Some((offset, len)) = range.filter(|_| is_useful) else { return };
            if !self.locks.lock_ahead(&mut self.views, grant.view, offset..offset + len) {
                return;
            }
        }
    }

    /// As [`submit`](Self::submit), but returns the answer if there is one at once.
    #[inline(always)]
    pub fn submit_now(
        &mut self,
        queue: QueueId,
        command: &Command,
        payload: Payload<'_>,
    ) -> Option<Answer> {
        let Some(plain) = self.as_plain(queue, command, payload) else {
            self.submit(queue, command, payload);
            return None;
        };
        self.queues[queue].advance();
        self.accounting.totals.fast_path_commands += 1;
        let Plain { view, plan, transfer: Transfer { len, in_capsule, leases }, .. } = plain;
        let mut written = None;
        let mut lease = None;
        if !in_capsule.is_empty() {
            written = self.locks.write_now(&mut self.views, view, plan.offset_bytes, in_capsule);
        } else if plain.need == Need::Read && leases == Leases::UnlockedReads {
            lease = self.views[view].channel.lend(Access::Read, plan.offset_bytes, len as usize);
        }
        if written == Some(Ok(())) {
            return Some(self.answer(queue, command, &plain, None));
        }
        let id = self.requests.enter(&mut self.queues[queue], command, &self.clock);
        let slot = &mut self.requests[id];
        self.views.bind(slot, view, plain.need);
        slot.plan = plan;
        slot.memory.len = len;
        slot.memory.leases = leases;
        match written {
            Some(failed) => self.stepped(id, OpKind::Write, failed),
            None if lease.is_some() => {
                slot.stage = Stage::Responding;
                slot.started = true;
                slot.memory.lease = lease;
                return Some(self.answer(queue, command, &plain, Some(Request { id, queue })));
            }
            None if leases != Leases::UnlockedReads && self.read_from_lease(id) => {}
            None => self.find_buffers(id, in_capsule),
        }
        None
    }

    #[inline(always)]
    fn as_plain<'a>(
        &self,
        queue: QueueId,
        command: &Command,
        payload: Payload<'a>,
    ) -> Option<Plain<'a>> {
        let queue = &self.queues[queue];
        let is_usual = matches!(command.opcode, nvm::READ | nvm::WRITE)
            && command.flags & Command::FLAG_FUSED == 0
            && queue.is_open()
            && !queue.is_full()
            && !self.draining
            && queue.authentication.trusted
            && queue.qid != 0
            && queue.first_half.is_none()
            && !queue.takes_no_data;
        if !is_usual {
            return None;
        }
        let transfer = payload.check(command, self.shared.options.max_transfer_bytes).ok()?;
        let intent = Intent::of(command).ok()??;
        let grant = queue.grant(command.nsid.get()).ok()?;
        grant.rights.check(intent.need).ok()?;
        let view = &self.views[grant.view];
        if view.special || view.gate != Gate::Open || view.namespace.throttle.is_on() {
            return None;
        }
        let plan = view.plan(command, transfer.len, intent, || queue.writes_through()).ok()?;
        let is_one_operation = matches!(plan.step, Step::Range(_)) && !plan.durable;
        is_one_operation.then_some(Plain { view: grant.view, need: intent.need, plan, transfer })
    }

    #[inline(always)]
    fn answer(
        &mut self,
        queue: QueueId,
        command: &Command,
        plain: &Plain<'_>,
        request: Option<Request>,
    ) -> Answer {
        let writes = plain.need == Need::Write;
        let len = plain.transfer.len;
        self.accounting.tally((queue, plain.view), writes, len, &mut self.views, &self.clock);
        Answer { completion: self.queues[queue].stamp(Completion::default(), command), request }
    }

    #[inline]
    pub fn submit(
        &mut self,
        queue_id: QueueId,
        command: &Command,
        payload: Payload<'_>,
    ) -> Option<RequestId> {
        let queue = &mut self.queues[queue_id];
        if !queue.is_open() || self.draining {
            return None;
        }
        if queue.is_full() {
            self.close(queue_id, Some(&"it sent more commands than its queue holds"));
            return None;
        }
        queue.advance();
        let fused = command.flags & Command::FLAG_FUSED != 0 || queue.first_half.is_some();
        let id = self.requests.enter(queue, command, &self.clock);
        let paired = if fused { self.pair(id) } else { Ok(()) };
        match paired.and_then(|()| self.check(id, payload)) {
            Ok(in_capsule) => self.admit(id, in_capsule),
            Err(status) => self.complete(id, Err(status)),
        }
        Some(id)
    }

    /// Checks a command, notes its first step, and returns the data that came with it.
    #[inline]
    pub fn check<'a>(&mut self, id: RequestId, payload: Payload<'a>) -> Result<&'a [u8], Status> {
        let slot = &mut self.requests[id];
        let transfer = payload.check(&slot.command, self.shared.options.max_transfer_bytes)?;
        slot.memory.len = transfer.len;
        slot.memory.leases = transfer.leases;
        let queue = &self.queues[slot.queue];
        if !queue.authentication.trusted {
            check_untrusted(&self.requests, queue, id)?;
        } else if queue.qid != 0 && slot.command.fctype().is_none() {
            self.plan_io(id)?;
        }
        Ok(transfer.in_capsule)
    }

    #[inline]
    fn plan_io(&mut self, id: RequestId) -> Outcome {
        let slot = &mut self.requests[id];
        let Some(intent) = Intent::of(&slot.command)? else { return self.find_handler(id) };
        if intent.step == Step::FlushAll {
            slot.plan.step = Step::FlushAll;
            return Ok(());
        }
        let nsid = slot.command.nsid.get();
        let key = self.bind(id, nsid, intent.need)?;
        let slot = &mut self.requests[id];
        let writes_through = || self.queues[slot.queue].writes_through();
        slot.plan = self.views[key].plan(&slot.command, slot.memory.len, intent, writes_through)?;
        Ok(())
    }

    /// Takes a command that has been checked as far as it can go now.
    #[inline]
    pub fn admit(&mut self, id: RequestId, in_capsule: &[u8]) {
        if self.must_hold(id) {
            self.requests.park(id, Wait::Disk, in_capsule);
        } else if self.views.throttle(id, &self.requests[id], || self.clock.instant()) {
            self.requests.park(id, Wait::RateLimit, in_capsule);
        } else {
            self.proceed(id, in_capsule);
        }
    }

    /// Finds memory for a request's data, or runs it if it needs none.
    #[inline]
    pub(super) fn proceed(&mut self, id: RequestId, in_capsule: &[u8]) {
        let slot = &self.requests[id];
        if slot.memory.len == 0 && !slot.plan.step.is_staged() {
            return self.execute(id);
        }
        if matches!(slot.plan.step, Step::FusedSecond) && !self.has_expected_data(id) {
            return self.requests.park(id, Wait::Compare, in_capsule);
        }
        let served = match in_capsule {
            [] => self.read_from_lease(id),
            bytes => self.write_now(id, bytes),
        };
        if !served {
            self.find_buffers(id, in_capsule);
        }
    }

    /// Gives the request its buffers and goes on with it, now or when its turn comes.
    #[inline]
    fn find_buffers(&mut self, id: RequestId, in_capsule: &[u8]) {
        if self.with_holders(|admission, holders| admission.admit(holders, id, in_capsule)) {
            self.buffered(id, in_capsule);
        }
    }

    /// The request has its buffers. `in_capsule` is its data, if that came with it.
    pub(super) fn buffered(&mut self, id: RequestId, in_capsule: &[u8]) {
        let slot = &mut self.requests[id];
        if !in_capsule.is_empty() {
            slot.memory.data.write_at(0, in_capsule);
        } else if slot.direction() == Direction::HostToController {
            slot.stage = Stage::Fetching;
            slot.since = self.clock.now();
            self.admission.charge_host(slot, &mut self.queues[slot.queue]);
            return self.actions.push_back((slot.queue, Action::Fetch(id)));
        }
        self.execute(id);
    }

    /// Takes the buffers from a fetch that has had no data.
    pub fn set_aside_fetch(&mut self, id: RequestId) {
        let slot = &mut self.requests[id];
        assert!(slot.stage == Stage::Fetching, "no data was asked for");
        self.queues[slot.queue].sends_no_data = true;
        self.admission.release(slot, &mut self.queues);
    }

    /// The data of a fetch has begun to come. Returns whether there is room for it.
    #[inline]
    pub fn resume_fetch(&mut self, id: RequestId) -> bool {
        let slot = &mut self.requests[id];
        if !slot.is_set_aside() {
            return true;
        }
        let queue = &mut self.queues[slot.queue];
        queue.sends_no_data = false;
        self.admission.wake_host(queue);
        let has_room = self.admission.take_again(slot, queue, &self.views);
        self.admission.charge_host(slot, queue);
        has_room
    }

    /// The transport has the host's data: in `bytes`, or else in the request's memory.
    pub fn fetched(&mut self, id: RequestId, bytes: Option<&[u8]>) {
        assert!(self.requests.is(id, &Stage::Fetching), "no data was asked for");
        if !self.queue_of(id).is_open() {
            return self.free(id);
        }
        let slot = &mut self.requests[id];
        slot.stage = Stage::Received;
        self.admission.discharge_host(slot, &mut self.queues[slot.queue]);
        // Data that went into a lease is on the disk already, so it is too late to fail.
        if let Some(lease) = &slot.memory.lease {
            bytes.inspect(|bytes| lease.write_at(0, bytes));
            let result = self.end_lease(id, LeaseEnd::Commit);
            return self.stepped(id, OpKind::Write, result);
        }
        match (slot.failure, bytes) {
            (Some(status), _) => self.complete(id, Err(status)),
            (None, Some(bytes)) if self.write_now(id, bytes) => {}
            (None, Some(bytes)) => self.buffered(id, bytes),
            (None, None) => self.execute(id),
        }
    }
}

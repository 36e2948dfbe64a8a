//! A short way through a request's life for the commonest commands: a plain Read or Write, of a
//! namespace that its queue has used before. Whatever is unusual, or wrong, takes the long way.

use std::sync::atomic::Ordering;

use longbus_block::{Access, LeaseEnd, OpKind};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion};

use super::{Core, Stage, Step};
use crate::model::{Class, Gate, Need};
use crate::transport::{Answer, Leases, Payload, QueueId, Request, RequestId};

/// A command that has passed every check.
#[derive(Clone, Copy)]
struct Plain {
    view: usize,
    writes: bool,
    offset_bytes: u64,
    len: u32,
    leases: Leases,
}

/// Commands that were answered at once, and are counted together when their batch ends.
pub(super) struct Tally {
    queue: QueueId,
    /// The tally is one of its users.
    view: usize,
    arrived_ns: u64,
    /// The commands and the bytes, of reads and then of writes.
    totals: [(u64, u64); 2],
}

impl Core {
    /// As [`submit`](Self::submit), but returns the answer if there is one at once.
    #[inline(always)]
    pub fn submit_now(
        &mut self,
        queue: QueueId,
        command: &Command,
        payload: Payload<'_>,
    ) -> Option<Answer> {
        let Some((plain, in_capsule)) = self.as_plain(queue, command, payload) else {
            self.submit(queue, command, payload);
            return None;
        };
        self.queue_mut(queue).advance();
        let (mut written, mut lease) = (None, None);
        if !plain.writes && plain.leases == Leases::UnlockedReads {
            let channel = &mut self.views[plain.view].channel;
            lease = channel.lend(Access::Read, plain.offset_bytes, plain.len as usize);
        } else if !in_capsule.is_empty() {
            written = self.store(plain.view, plain.offset_bytes, in_capsule);
        }
        if written == Some(Ok(())) {
            return Some(self.answer(queue, command, plain, None));
        }
        let id = self.enter_plain(queue, command, plain);
        match written {
            Some(failed) => self.stepped(id, OpKind::Write, failed),
            None if lease.is_some() => {
                let slot = &mut self.slots[id];
                (slot.stage, slot.started, slot.lease) = (Stage::Responding, true, lease);
                return Some(self.answer(queue, command, plain, Some(Request { id, queue })));
            }
            None if plain.leases != Leases::UnlockedReads && self.borrow(id) => {}
            None => self.find_buffers(id, in_capsule),
        }
        None
    }

    #[inline]
    fn as_plain<'a>(
        &self,
        queue: QueueId,
        command: &Command,
        payload: Payload<'a>,
    ) -> Option<(Plain, &'a [u8])> {
        let (writes, len, in_capsule, leases) = match (command.opcode, payload) {
            (nvm::READ | nvm::WRITE, Payload::Transferred(len, leases)) => {
                (command.opcode == nvm::WRITE, len, &[][..], leases)
            }
            (nvm::WRITE, Payload::InCapsule(bytes)) => {
                (true, bytes.len().try_into().ok()?, bytes, Leases::Never)
            }
            _ => return None,
        };
        let queue = self.queue(queue);
        let is_usual = queue.is_open()
            && !self.draining
            && queue.requests.len() < queue.depth.into()
            && queue.proof.trusted
            && queue.qid != 0
            && queue.first_half.is_none()
            && queue.held_up.is_none()
            && command.flags & Command::FLAG_FUSED == 0
            && command.cdw12.get() & Command::FUA == 0
            && len <= self.shared.options.max_transfer_bytes;
        let key = queue.granted(command.nsid.get(), need(writes)).filter(|_| is_usual)?;
        let (view, controller) = (&self.views[key], queue.controller.as_ref()?);
        let (offset_bytes, bytes) = view.locate(command.slba(), command.block_count()).ok()?;
        let info = &view.namespace.info;
        let must_flush = || info.volatile_cache && controller.write_through.load(Ordering::Relaxed);
        let is_plain = bytes == u64::from(len)
            && !view.special
            && view.gate == Gate::Open
            && !view.namespace.throttle.is_on()
            && !(writes && (info.read_only || must_flush()));
        is_plain.then_some((Plain { view: key, writes, offset_bytes, len, leases }, in_capsule))
    }

    #[inline]
    fn enter_plain(&mut self, queue: QueueId, command: &Command, plain: Plain) -> RequestId {
        let id = self.enter(queue, command);
        self.views[plain.view].users += 1;
        let slot = &mut self.slots[id];
        slot.step = Step::Range(if plain.writes { OpKind::Write } else { OpKind::Read });
        (slot.view, slot.need) = (Some(plain.view), need(plain.writes));
        (slot.len, slot.leases, slot.protection) = (plain.len, plain.leases, None);
        (slot.offset_bytes, slot.disk_bytes) = (plain.offset_bytes, plain.len.into());
        id
    }

    #[inline(always)]
    fn answer(
        &mut self,
        queue: QueueId,
        command: &Command,
        Plain { view, writes, len, .. }: Plain,
        request: Option<Request>,
    ) -> Answer {
        let tally = match self.tallies.last_mut() {
            Some(last) if (last.queue, last.view) == (queue, view) => last,
            _ => {
                self.views[view].users += 1;
                let arrived_ns = self.clock.instant_ns();
                self.tallies.push_mut(Tally { queue, view, arrived_ns, totals: [(0, 0); 2] })
            }
        };
        let (commands, bytes) = &mut tally.totals[usize::from(writes)];
        (*commands, *bytes) = (*commands + 1, *bytes + u64::from(len));
        Answer { completion: self.queue(queue).stamp(Completion::default(), command), request }
    }

    /// Ends the lease of a read that has been answered from one, and returns whether it is such a
    /// read. That has nothing else to give back, and nobody waits for it.
    #[inline]
    pub(super) fn end_plain_read(&mut self, id: RequestId) -> bool {
        let slot = &mut self.slots[id];
        if slot.stage != Stage::Responding
            || slot.step != Step::Range(OpKind::Read)
            || slot.aborter.is_some()
            || !slot.barriers.is_empty()
        {
            return false;
        }
        let (Some(key), Some(lease)) = (slot.view, slot.lease.take()) else { return false };
        self.unlock_blocks(id);
        self.slots[id].view = None;
        // Nothing is stored when a lease is abandoned, so nothing can have failed.
        let _ = self.views[key].channel.end_lease(lease, LeaseEnd::Abandon);
        self.views.leave(key);
        true
    }

    /// Counts the commands that were answered at once.
    pub(super) fn count_tallies(&mut self) {
        while let Some(Tally { queue, view, arrived_ns, totals }) = self.tallies.pop() {
            let latency_ns = self.clock.instant_ns().saturating_sub(arrived_ns);
            let of_namespace = &self.views[view].namespace.counters[self.index];
            let of_queue = self.find_queue(queue).map(|queue| &*queue.counters);
            for (class, (commands, bytes)) in [Class::Read, Class::Write].into_iter().zip(totals) {
                for counters in [of_namespace].into_iter().chain(of_queue).filter(|_| commands > 0)
                {
                    counters.record(class, commands, bytes, latency_ns);
                }
            }
            self.totals.io_commands += totals[0].0 + totals[1].0;
            self.views.leave(view);
        }
    }
}

#[inline]
fn need(writes: bool) -> Need {
    if writes { Need::Write } else { Need::Read }
}

//! Who gets buffers of the pool, and who waits.
//!
//! A request gets all its buffers or none. When the pool is empty, requests wait in order. Before
//! it gets that far, a request is passed over while its queue or its disk already holds a large
//! share of what is left, so that neither a stalled host nor a stalled disk can take everything.
//! Against a crowd of stalled hosts, the last buffers are kept for requests that need only one.
//!
//! While requests wait for the pool, transports are asked to set aside the reads that their hosts
//! are not taking. Those give their buffers back, and run again when the host has caught up.

use std::collections::VecDeque;
use std::mem;

use longbus_memory::Cache;
use longbus_wire::Completion;
use longbus_wire::opcode::nvm;

use super::slots::COUNTED;
use super::{Core, Message, Stage, Step};
use crate::model::Shared;
use crate::options::BUFFER_BYTES;
use crate::transport::{Payload, QueueId, RequestId};

/// A queue may take more while it holds less than this fraction of the free buffers.
const QUEUE_SHARE: usize = 16;
/// This fraction of the pool is kept for small requests.
const RESERVE_SHARE: usize = 16;
/// The most free buffers that a thread keeps to itself.
const LARGEST_CACHE: usize = 512;
/// How often transports are asked for buffers, while requests wait for the pool.
const RECLAIM_INTERVAL_NS: u64 = 50_000_000;
/// With more requests waiting, looking through them costs more than a command.
const LONG_LINE: usize = 512;

pub(crate) struct Admission {
    cache: Cache,
    /// Requests in [`Stage::AwaitingBuffers`], oldest first, among some that have left it.
    waiting: VecDeque<RequestId>,
    /// One of them lacks only buffers, so nobody may overtake it.
    starved: bool,
    /// One of them would have cut into the reserve.
    held_back: bool,
    /// One was held back before, so a queue gets no second large transfer until each has had its first.
    rationed: bool,
    /// How many buffers a request for several must leave.
    reserve: usize,
    scarce_below: usize,
    /// Something that they wait for may have changed.
    changed: bool,
    /// When the transports may be asked for buffers again, by the fine clock.
    reclaim_at_ns: u64,
}

enum Refusal {
    OverShare,
    Reserved,
    PoolEmpty,
}

impl Admission {
    pub fn new(shared: &Shared) -> Self {
        // Whatever idle threads keep, the largest request must still find its buffers.
        let largest = (shared.options.max_transfer_bytes as usize).div_ceil(BUFFER_BYTES) + 1;
        let spare = shared.pool.capacity() - largest;
        let cache = shared.pool.cache((spare / (4 * shared.groups.len())).min(LARGEST_CACHE));
        let (waiting, reserve) = (VecDeque::new(), spare / RESERVE_SHARE);
        let scarce_below = largest + spare / 4;
        Self {
            cache,
            waiting,
            starved: false,
            held_back: false,
            rationed: false,
            reserve,
            scarce_below,
            changed: false,
            reclaim_at_ns: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.cache.available()
    }

    /// Whether a request waits for buffers that another thread may free.
    pub fn waits_for_pool(&self) -> bool {
        self.starved || self.held_back
    }

    /// Whether three quarters of the pool are in use, or too much for the largest request.
    pub fn is_scarce(&self) -> bool {
        self.available() < self.scarce_below
    }

    fn note(&mut self, refusal: &Refusal) {
        self.starved |= matches!(refusal, Refusal::PoolEmpty);
        self.held_back |= matches!(refusal, Refusal::Reserved);
    }

    #[inline]
    pub fn look_again(&mut self) {
        self.changed = true;
    }
}

impl Core {
    /// Gives the request its buffers and goes on with it, now or when its turn comes.
    #[inline]
    pub(super) fn find_buffers(&mut self, id: RequestId, in_capsule: &[u8]) {
        if !self.admission.starved {
            match self.take_buffers(id) {
                Ok(()) => return self.buffered(id, in_capsule),
                Err(refusal) => self.admission.note(&refusal),
            }
        }
        self.slots[id].park(Stage::AwaitingBuffers, in_capsule);
        self.admission.waiting.push_back(id);
    }

    /// Lets in the waiting requests whose turn has come. Returns whether there were any.
    #[inline]
    pub(super) fn admit_waiting(&mut self) -> bool {
        if !mem::take(&mut self.admission.changed) || self.admission.waiting.is_empty() {
            return false;
        }
        let mut admitted = false;
        let mut waiting = mem::take(&mut self.admission.waiting);
        self.admission.starved = false;
        self.admission.rationed = mem::take(&mut self.admission.held_back);
        waiting.retain(|&id| {
            if !self.slots.is(id, Stage::AwaitingBuffers) {
                return false;
            }
            if self.is_held_up(id) {
                let queue = self.slots[id].queue;
                self.queue_mut(queue).held_up.get_or_insert_default().push(id);
                return false;
            }
            match self
                .admission
                .starved
                .then_some(Refusal::PoolEmpty)
                .map_or_else(|| self.take_buffers(id), Err)
            {
                Ok(()) => {
                    self.unpark(id, Self::buffered);
                    admitted = true;
                    return false;
                }
                Err(refusal) => self.admission.note(&refusal),
            }
            true
        });
        // The first half of a fused pair sets its second going, which may have come to wait.
        waiting.append(&mut self.admission.waiting);
        self.admission.waiting = waiting;
        if self.admission.rationed && !self.admission.held_back {
            (self.admission.rationed, self.admission.changed) = (false, true);
            return true;
        }
        admitted
    }

    #[inline]
    fn take_buffers(&mut self, id: RequestId) -> Result<(), Refusal> {
        if self.is_held_up(id) || self.is_over_share(id) {
            return Err(Refusal::OverShare);
        }
        let (slot, cache) = (&self.slots[id], &self.admission.cache);
        let (count, reserve) = (cache.count_for(slot.len as usize), self.admission.reserve);
        if count > 1 && reserve > 0 && cache.available() < count + reserve {
            return Err(Refusal::Reserved);
        }
        self.take_buffers_now(id).then_some(()).ok_or(Refusal::PoolEmpty)
    }

    /// Gives a request its buffers, out of turn if need be. Returns false if the pool lacks them.
    #[inline]
    pub(super) fn take_buffers_now(&mut self, id: RequestId) -> bool {
        let (slot, cache) = (&mut self.slots[id], &mut self.admission.cache);
        if !cache.take(slot.len as usize, &mut slot.data) {
            return false;
        }
        let compares = matches!(slot.step, Step::Compare(_) | Step::FusedSecond | Step::Staged(_))
            || slot.step == Step::FlushFirst && slot.command.opcode == nvm::COMPARE;
        if compares && !cache.take(BUFFER_BYTES, &mut slot.scratch) {
            cache.give(&mut slot.data);
            return false;
        }
        slot.buffers_held = slot.data.buffers().len() + slot.scratch.buffers().len();
        self.queues[slot.queue.index as usize].buffers_held += slot.buffers_held;
        true
    }

    /// Whether it is a read whose host is known not to be taking data.
    #[inline]
    pub(super) fn is_held_up(&self, id: RequestId) -> bool {
        self.queue(self.slots[id].queue).held_up.is_some() && self.is_repeatable(id)
    }

    /// Has every group reclaim buffers, if requests of this one wait for the pool.
    pub(super) fn ask_for_buffers(&self) {
        if self.admission.waits_for_pool()
            && self.clock.instant_ns() >= self.admission.reclaim_at_ns
        {
            self.shared.broadcast(|| Message::Reclaim);
        }
    }

    /// Gets the reads of deaf hosts out of a long line, even if the pool has room.
    pub(super) fn shorten_line(&self) {
        if self.admission.waiting.len() > LONG_LINE {
            self.shared.send(self.index, Message::Reclaim);
        }
    }

    /// Returns whether it is time to reclaim buffers again. If so, this thread's own go back.
    pub(super) fn start_reclaiming(&mut self) -> bool {
        let (now_ns, admission) = (self.clock.instant_ns(), &mut self.admission);
        let is_due = now_ns >= admission.reclaim_at_ns;
        if is_due {
            admission.reclaim_at_ns = now_ns.saturating_add(RECLAIM_INTERVAL_NS);
            admission.cache.release();
        }
        is_due
    }

    pub(crate) fn set_aside(&mut self, queue: QueueId, reads: impl Iterator<Item = RequestId>) {
        self.queue_mut(queue).held_up.get_or_insert_default();
        for id in reads {
            assert!(self.slots.is(id, Stage::Responding) && self.is_repeatable(id));
            self.release_memory(id);
            self.unbind(id);
        }
    }

    pub(crate) fn repeat(&mut self, queue: QueueId, reads: impl Iterator<Item = RequestId>) {
        let held_up = self.queue_mut(queue).held_up.take().unwrap_or_default();
        let waiting = self.admission.waiting.len();
        for id in reads {
            if !self.queue(queue).is_open() {
                self.free(id);
                continue;
            }
            let slot = &mut self.slots[id];
            (slot.stage, slot.completion) = (Stage::Received, Completion::default());
            (slot.started, slot.arrived_ns) = (false, COUNTED);
            let payload = Payload::Transferred(slot.len, slot.leases);
            // It has passed any rate limit already.
            match slot.doom.map_or_else(|| self.check(id, payload), Err) {
                Ok(_) if self.hold(id, &[]) => {}
                Ok(_) => self.proceed(id, &[]),
                Err(status) => self.complete(id, Err(status)),
            }
        }
        // They have had their turn once, and need not wait for another.
        let parked = self.admission.waiting.len() - waiting;
        self.admission.waiting.rotate_right(parked);
        self.admission.waiting.extend(held_up);
        self.admission.look_again();
    }

    #[inline]
    fn is_over_share(&self, id: RequestId) -> bool {
        let (slot, available) = (&self.slots[id], self.admission.available());
        if slot.view.is_some_and(|view| self.views[view].buffers_held > available) {
            return true;
        }
        // A queue always gets one transfer for each namespace, as the others may be the stalled ones.
        let queue = self.queue(slot.queue);
        // Only a command that is bound has had its namespace checked.
        let alike = |nsid| slot.view.is_none() || nsid == slot.command.nsid;
        let mut others = queue.requests.iter().map(|&other| &self.slots[other]);
        let rationed = self.admission.rationed && slot.len as usize > BUFFER_BYTES;
        let share = if rationed { 0 } else { available / QUEUE_SHARE };
        queue.buffers_held > share
            && others.any(|other| other.buffers_held > 0 && alike(other.command.nsid))
    }

    #[inline]
    pub(crate) fn release_buffers(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        // Thousands may be held back, and are retried soon anyway. One buffer is no use to them.
        self.admission.changed |= !self.admission.held_back || slot.buffers_held > 1;
        if slot.buffers_held > 0 {
            self.queues[slot.queue.index as usize].buffers_held -=
                mem::take(&mut slot.buffers_held);
            self.admission.cache.give(&mut slot.data);
            self.admission.cache.give(&mut slot.scratch);
        }
    }
}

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

use crate::handles::RequestId;
use crate::model::Shared;
use crate::options::BUFFER_BYTES;
use crate::queue::{Queue, Queues};
use crate::request::{Requests, Slot, Wait};
use crate::view::Views;

/// A queue may take more while it holds less than this fraction of the free buffers.
const QUEUE_SHARE: usize = 16;
/// This fraction of the pool is kept for small requests.
const RESERVE_SHARE: usize = 16;
/// The most free buffers that a thread keeps to itself.
const LARGEST_CACHE: usize = 512;
/// How often transports are asked for buffers, while requests wait for the pool.
const RECLAIM_INTERVAL_NS: u64 = 50_000_000;
/// With more requests waiting, looking through them costs more than a command.
const LARGE_BACKLOG: usize = 512;

pub(crate) struct Admission {
    cache: Cache,
    /// Requests that wait for buffers, oldest first, among some that no longer do.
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

/// Those who hold buffers, and so have a share.
pub(crate) struct Holders<'a> {
    pub requests: &'a mut Requests,
    pub queues: &'a mut Queues,
    pub views: &'a Views,
}

/// What became of a waiting request in a round.
#[derive(PartialEq, Eq)]
pub(crate) enum Retried {
    Admitted,
    StillWaiting,
    /// It no longer waits here.
    Gone,
}

impl Admission {
    pub fn new(shared: &Shared) -> Self {
        // Whatever idle threads keep, the largest request must still find its buffers.
        let largest = (shared.options.max_transfer_bytes as usize).div_ceil(BUFFER_BYTES) + 1;
        let spare = shared.pool.capacity() - largest;
        Self {
            cache: shared.pool.cache((spare / (4 * shared.groups.len())).min(LARGEST_CACHE)),
            waiting: VecDeque::new(),
            starved: false,
            held_back: false,
            rationed: false,
            reserve: spare / RESERVE_SHARE,
            scarce_below: largest + spare / 4,
            changed: false,
            reclaim_at_ns: 0,
        }
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.cache.available()
    }

    /// Whether a request waits for buffers that another thread may free.
    #[inline]
    pub fn waits_for_pool(&self) -> bool {
        self.starved || self.held_back
    }

    /// Whether three quarters of the pool are in use, or too much for the largest request.
    #[inline]
    pub fn is_scarce(&self) -> bool {
        self.available() < self.scarce_below
    }

    #[inline]
    pub fn look_again(&mut self) {
        self.changed = true;
    }

    /// Gives a new request its buffers, or else parks it until its turn and returns false.
    #[inline]
    pub fn admit(&mut self, holders: &mut Holders<'_>, id: RequestId, in_capsule: &[u8]) -> bool {
        let admitted = self.take_in_turn(holders, id);
        if !admitted {
            holders.requests.park(id, Wait::Buffers, in_capsule);
            self.waiting.push_back(id);
        }
        admitted
    }

    /// Hands out the waiting requests, if it is worth it to [`retry`](Self::retry) each of them.
    #[inline]
    pub fn begin_round(&mut self) -> Option<VecDeque<RequestId>> {
        if !mem::take(&mut self.changed) || self.waiting.is_empty() {
            return None;
        }
        self.starved = false;
        self.rationed = mem::take(&mut self.held_back);
        Some(mem::take(&mut self.waiting))
    }

    pub fn retry(&mut self, holders: &mut Holders<'_>, id: RequestId) -> Retried {
        if !holders.requests.waits(id, Wait::Buffers) {
            return Retried::Gone;
        }
        let queue = &mut holders.queues[holders.requests[id].queue];
        if holders.requests.must_be_deferred(queue, id) {
            queue.deferred_reads.get_or_insert_default().push(id);
            return Retried::Gone;
        }
        if self.take_in_turn(holders, id) { Retried::Admitted } else { Retried::StillWaiting }
    }

    /// Takes back those that still wait. Returns whether another round is due.
    pub fn end_round(&mut self, mut waiting: VecDeque<RequestId>) -> bool {
        // The first half of a fused pair sets its second going, which may have come to wait.
        waiting.append(&mut self.waiting);
        self.waiting = waiting;
        let ration_ends = self.rationed && !self.held_back;
        if ration_ends {
            self.rationed = false;
            self.changed = true;
        }
        ration_ends
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    /// A host has caught up. The last `repeated` requests go to the front, as they have had their
    /// turn once, and the reads that were `deferred` for it join the back.
    pub fn readmit(&mut self, repeated: usize, deferred: Vec<RequestId>) {
        self.waiting.rotate_right(repeated);
        self.waiting.extend(deferred);
        self.look_again();
    }

    #[inline]
    fn take_in_turn(&mut self, holders: &mut Holders<'_>, id: RequestId) -> bool {
        let slot = &holders.requests[id];
        let queue = slot.queue;
        if self.starved
            || holders.requests.must_be_deferred(&holders.queues[queue], id)
            || self.is_over_share(holders, slot)
        {
            return false;
        }
        let count = self.cache.count_for(slot.memory.len as usize);
        if count > 1 && self.reserve > 0 && self.available() < count + self.reserve {
            self.held_back = true;
            return false;
        }
        self.starved = !self.take(&mut holders.requests[id], &mut holders.queues[queue]);
        !self.starved
    }

    #[inline]
    fn is_over_share(&self, holders: &Holders<'_>, slot: &Slot) -> bool {
        let available = self.available();
        if slot.view().is_some_and(|view| holders.views[view].buffers_held > available) {
            return true;
        }
        // A queue always gets one transfer for each namespace, as the others may be the stalled ones.
        let queue = &holders.queues[slot.queue];
        // Only a command that is bound has had its namespace checked.
        let alike = |nsid| slot.binding.is_none() || nsid == slot.command.nsid;
        let mut others = queue.requests.iter().map(|&other| &holders.requests[other]);
        let rationed = self.rationed && slot.memory.len as usize > BUFFER_BYTES;
        let share = if rationed { 0 } else { available / QUEUE_SHARE };
        queue.buffers_held > share
            && others.any(|other| other.memory.buffers_held > 0 && alike(other.command.nsid))
    }

    /// Gives a request its buffers, out of turn if need be. Returns false if the pool lacks them.
    #[inline]
    pub fn take(&mut self, slot: &mut Slot, queue: &mut Queue) -> bool {
        let needs_scratch = slot.needs_scratch();
        let memory = &mut slot.memory;
        if !self.cache.take(memory.len as usize, &mut memory.data) {
            return false;
        }
        if needs_scratch && !self.cache.take(BUFFER_BYTES, &mut memory.scratch) {
            self.cache.give(&mut memory.data);
            return false;
        }
        memory.buffers_held = memory.data.buffers().len() + memory.scratch.buffers().len();
        queue.buffers_held += memory.buffers_held;
        true
    }

    #[inline]
    pub fn release(&mut self, slot: &mut Slot, queues: &mut Queues) {
        let memory = &mut slot.memory;
        // Thousands may be held back, and are retried soon anyway. One buffer is no use to them.
        self.changed |= !self.held_back || memory.buffers_held > 1;
        if memory.buffers_held > 0 {
            queues[slot.queue].buffers_held -= mem::take(&mut memory.buffers_held);
            self.cache.give(&mut memory.data);
            self.cache.give(&mut memory.scratch);
        }
    }

    /// Whether every group should reclaim buffers, because requests of this one wait for the pool.
    pub fn wants_reclaim(&self, now_ns: u64) -> bool {
        self.waits_for_pool() && now_ns >= self.reclaim_at_ns
    }

    /// Whether the reads of hosts that take no data should leave the queue, even if the pool has room.
    pub fn has_large_backlog(&self) -> bool {
        self.waiting.len() > LARGE_BACKLOG
    }

    /// Returns whether it is time to reclaim buffers again. If so, this thread's own go back.
    pub fn start_reclaiming(&mut self, now_ns: u64) -> bool {
        let is_due = now_ns >= self.reclaim_at_ns;
        if is_due {
            self.reclaim_at_ns = now_ns.saturating_add(RECLAIM_INTERVAL_NS);
            self.cache.release();
        }
        is_due
    }
}

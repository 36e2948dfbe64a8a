//! Who gets buffers of the pool, and who waits.
//!
//! A buffer counts against whoever it waits for: the host while data is on its way, and the disk while
//! that has the operation. A request waits while its host or its disk holds its share, in a list of that
//! party's own, which costs others nothing. The share shrinks with the cube of what is free, so each
//! further party that stalls takes less. A queue or view that holds nothing is never over its share, so
//! the other queues of its host, or other threads, cannot starve it.
//!
//! A request gets all its buffers or none. The last of the pool is kept for requests that need only
//! one, and the very last for Fabrics and admin commands. While any wait for the pool, transports are
//! asked to set aside the transfers of hosts that move no data. Disks cannot be asked, so when they
//! have used up the pool, each view may have one transfer beside it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use longbus_memory::{Buffer, Cache};

use crate::account::Account;
use crate::handles::{QueueId, RequestId};
use crate::model::Shared;
use crate::options::BUFFER_BYTES;
use crate::queue::{Queue, Queues};
use crate::request::{BesidePool, Binding, Requests, Slot, Wait};
use crate::view::{View, Views};

/// This fraction of the pool is kept for small requests.
const RESERVE_SHARE: usize = 16;
/// This fraction of that is kept for commands that use no disk.
const ADMIN_SHARE: usize = 4;
/// Writes that were set aside may take this fraction of the pool's size in addition to it.
const OVERFLOW_SHARE: usize = 4;
/// The most free buffers that a thread keeps to itself.
const LARGEST_CACHE: usize = 512;
/// How often transports are asked for buffers, while requests wait for the pool.
const RECLAIM_INTERVAL_NS: u64 = 50_000_000;

pub(crate) struct Admission {
    cache: Cache,
    capacity: usize,
    /// How many buffers a request for several must leave.
    reserve: usize,
    scarce_below: usize,
    /// With fewer available, this thread keeps none to itself, or others might not find the reserve.
    uncached_below: usize,
    /// This thread's part of the buffers that wait for any disk.
    in_disks: Account,
    /// Requests that wait for the pool, oldest first, among some that no longer do.
    waiting: VecDeque<RequestId>,
    /// One of them found the pool empty, so nobody may overtake it.
    starved: bool,
    /// Buffers have come back since they were last tried.
    changed: bool,
    /// The parties that have requests waiting for their share.
    listed: Vec<Party>,
    /// Those of them that may be under it again.
    due: Vec<Party>,
    /// How many more buffers may be mapped for writes that were set aside.
    overflow_left: usize,
    /// When the transports may be asked for buffers again, by the fine clock.
    reclaim_at_ns: u64,
}

/// Whom buffers can wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Party {
    Host(QueueId),
    Disk(usize),
}

enum Refusal {
    OverShare(Party),
    Pool,
}

/// Those who hold buffers.
pub(crate) struct Holders<'a> {
    pub requests: &'a mut Requests,
    pub queues: &'a mut Queues,
    pub views: &'a mut Views,
}

impl Holders<'_> {
    /// `None` if the party has gone.
    fn account(&mut self, party: Party) -> Option<&mut Account> {
        match party {
            Party::Host(id) => self.queues.find(id).is_some().then(|| &mut self.queues[id].account),
            Party::Disk(key) => self.views.all.get_mut(key).map(|view| &mut view.account),
        }
    }
}

impl Admission {
    pub fn new(shared: &Shared) -> Self {
        let capacity = shared.pool.capacity();
        let groups = shared.groups.len();
        // Whatever idle threads keep, the largest request must still find its buffers.
        let largest = (shared.options.max_transfer_bytes as usize).div_ceil(BUFFER_BYTES) + 1;
        let spare = capacity - largest;
        let cached = (spare / (4 * groups)).min(LARGEST_CACHE);
        let reserve = spare / RESERVE_SHARE;
        Self {
            cache: shared.pool.cache(cached),
            capacity,
            reserve,
            uncached_below: reserve + largest + cached,
            in_disks: Account::part_of(&shared.buffers_in_disks),
            scarce_below: largest + spare / 4,
            waiting: VecDeque::new(),
            starved: false,
            changed: false,
            listed: Vec::new(),
            due: Vec::new(),
            overflow_left: (capacity / (OVERFLOW_SHARE * groups)).max(largest),
            reclaim_at_ns: 0,
        }
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.cache.available()
    }

    /// Whether a request waits for buffers that another thread may free.
    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || !self.listed.is_empty()
    }

    /// Whether three quarters of the pool are in use, or too much for the largest request.
    #[inline]
    pub fn is_scarce(&self) -> bool {
        self.available() < self.scarce_below
    }

    /// Has every waiting request tried again, since other threads free buffers in silence.
    pub fn look_again(&mut self, holders: &mut Holders<'_>) {
        self.changed = true;
        self.listed.retain(|&party| {
            holders.account(party).is_some_and(|account| {
                account.is_listed = !account.waiting.is_empty();
                if account.is_listed && !mem::replace(&mut account.is_due, true) {
                    self.due.push(party);
                }
                account.is_listed
            })
        });
    }

    /// Gives a new request its buffers, or else parks it until its turn and returns false.
    #[inline]
    pub fn admit(&mut self, holders: &mut Holders<'_>, id: RequestId, in_capsule: &[u8]) -> bool {
        let Err(refusal) = self.take_in_turn(holders, id, Turn::New) else { return true };
        holders.requests.park(id, Wait::Buffers, in_capsule);
        self.enqueue(holders, id, refusal);
        false
    }

    /// Hands out the requests that wait for the pool, if it is worth it to [`retry`](Self::retry) them.
    #[inline]
    pub fn begin_round(&mut self) -> Option<VecDeque<RequestId>> {
        if !mem::take(&mut self.changed) || self.waiting.is_empty() {
            return None;
        }
        self.starved = false;
        Some(mem::take(&mut self.waiting))
    }

    /// Gives one of them its buffers, or has it wait again and returns false.
    pub fn retry(&mut self, holders: &mut Holders<'_>, id: RequestId) -> bool {
        holders.requests.waits(id, Wait::Buffers)
            && self
                .take_in_turn(holders, id, Turn::Waited)
                .map_err(|refusal| self.enqueue(holders, id, refusal))
                .is_ok()
    }

    /// Gives buffers to the next request whose host or disk has come under its share.
    #[inline]
    pub fn next_under_share(&mut self, holders: &mut Holders<'_>) -> Option<RequestId> {
        while let Some(&party) = self.due.last() {
            let Some(id) = holders.account(party).and_then(|it| it.waiting.pop_front()) else {
                self.end_turn(holders, party);
                continue;
            };
            if !holders.requests.waits(id, Wait::Buffers) {
                continue;
            }
            match self.take_in_turn(holders, id, Turn::Waited) {
                Ok(()) => return Some(id),
                Err(Refusal::OverShare(same)) if same == party => {
                    holders.account(party)?.waiting.push_front(id);
                    self.end_turn(holders, party);
                }
                Err(refusal) => self.enqueue(holders, id, refusal),
            }
        }
        None
    }

    fn end_turn(&mut self, holders: &mut Holders<'_>, party: Party) {
        self.due.pop();
        if let Some(account) = holders.account(party) {
            account.is_due = false;
        }
    }

    fn enqueue(&mut self, holders: &mut Holders<'_>, id: RequestId, refusal: Refusal) {
        let Refusal::OverShare(party) = refusal else { return self.waiting.push_back(id) };
        let account = holders.account(party).expect("a request keeps its queue and view");
        account.waiting.push_back(id);
        if !mem::replace(&mut account.is_listed, true) {
            self.listed.push(party);
        }
    }

    #[inline]
    fn take_in_turn(
        &mut self,
        holders: &mut Holders<'_>,
        id: RequestId,
        turn: Turn,
    ) -> Result<(), Refusal> {
        let slot = &mut holders.requests[id];
        let queue = &mut holders.queues[slot.queue];
        let count = self.count_for(slot);
        let available = self.available();
        let is_over = |account: &Account, shares: usize| {
            !account.is_empty()
                && exceeds_share((account.held() + count) / shares, available, self.capacity)
        };
        let must_queue = |account: &Account| {
            is_over(account, 1) || turn == Turn::New && !account.waiting.is_empty()
        };
        // An authentication must not wait for the other queues of its controller.
        if queue.authentication.trusted
            && (queue.takes_no_data || queue.sends_no_data || must_queue(&queue.account))
        {
            return Err(Refusal::OverShare(Party::Host(queue.id)));
        }
        if let Some(key) = slot.view() {
            let disk = &holders.views[key].account;
            // A queue with nothing under way need not wait behind all that busy ones have sent.
            if must_queue(disk) && (queue.buffers_held > 0 || is_over(disk, 2)) {
                return Err(Refusal::OverShare(Party::Disk(key)));
            }
        }
        let floor = match (&slot.binding, count) {
            (Some(_), 2..) => self.reserve,
            (Some(_), _) => self.reserve.div_ceil(ADMIN_SHARE),
            (None, 2..) => self.reserve.div_ceil(2 * ADMIN_SHARE),
            (None, _) => 0,
        };
        let must_wait = self.starved && (floor > 0 || self.reserve == 0)
            || floor > 0 && available < count + floor;
        if !must_wait && self.take(slot, queue) {
            return Ok(());
        }
        self.starved |= !must_wait;
        self.take_spare(slot, queue, holders.views).then_some(()).ok_or(Refusal::Pool)
    }

    #[inline]
    fn count_for(&self, slot: &Slot) -> usize {
        self.cache.count_for(slot.memory.len as usize) + usize::from(slot.needs_scratch())
    }

    /// Gives a request the spare transfer of its view, if other disks are why the pool is used up.
    #[cold]
    fn take_spare(&self, slot: &mut Slot, queue: &mut Queue, views: &Views) -> bool {
        let Some(view) = slot.view().map(|key| &views[key]) else { return false };
        queue.port.driver.limits.any_memory
            && view.account.is_empty()
            && Arc::strong_count(&view.spare) == 1
            && self.in_disks.held() >= view.account.held() + self.capacity / 2
            && self.map(slot, queue, BesidePool::Spare { _right: view.spare.clone() })
    }

    /// Gives a request buffers that are not the pool's.
    fn map(&self, slot: &mut Slot, queue: &mut Queue, reason: BesidePool) -> bool {
        let count = self.count_for(slot);
        let Ok(mut all) = Buffer::new(count * BUFFER_BYTES) else { return false };
        if slot.needs_scratch() {
            slot.memory.scratch.push(all.split_to(BUFFER_BYTES), BUFFER_BYTES);
        }
        let memory = &mut slot.memory;
        for buffer in all.into_chunks(BUFFER_BYTES) {
            memory.data.push(buffer, BUFFER_BYTES.min(memory.len as usize - memory.data.len()));
        }
        memory.beside_pool = Some(reason);
        memory.buffers_held = count;
        queue.buffers_held += count;
        true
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
        self.share_last_buffers();
        true
    }

    #[inline]
    fn share_last_buffers(&mut self) {
        if self.available() < self.uncached_below {
            self.cache.release();
        }
    }

    /// Finds room for the data of a write that was set aside. That data is on its way, and cannot
    /// wait for its turn, so it may go beside the pool.
    pub fn take_again(&mut self, slot: &mut Slot, queue: &mut Queue, views: &Views) -> bool {
        let count = self.count_for(slot);
        if self.available() >= count + self.reserve && self.take(slot, queue)
            || self.take_spare(slot, queue, views)
        {
            return true;
        }
        let has_room = count <= self.overflow_left && self.map(slot, queue, BesidePool::Overflow);
        if has_room {
            self.overflow_left -= count;
        }
        has_room
    }

    /// A request's buffers now wait for its host.
    #[inline]
    pub fn charge_host(&self, slot: &mut Slot, queue: &mut Queue) {
        if slot.memory.buffers_held > 0 && !mem::replace(&mut slot.memory.waits_for_host, true) {
            queue.account.add(slot.memory.buffers_held);
        }
    }

    /// They no longer do.
    #[inline]
    pub fn discharge_host(&mut self, slot: &mut Slot, queue: &mut Queue) {
        if mem::take(&mut slot.memory.waits_for_host) {
            queue.account.subtract(slot.memory.buffers_held);
            self.wake_host(queue);
        }
    }

    /// Has the requests that wait for a queue's host tried again.
    #[inline]
    pub fn wake_host(&mut self, queue: &mut Queue) {
        let party = Party::Host(queue.id);
        self.wake(&mut queue.account, party);
    }

    /// `count` more buffers wait for the disk of a view.
    #[inline]
    pub fn charge_disk(&mut self, view: &mut View, count: usize) {
        view.account.add(count);
        self.in_disks.add(count);
    }

    /// Those of a binding no longer do.
    #[inline]
    pub fn discharge_disk(&mut self, views: &mut Views, binding: &Binding) {
        let account = &mut views[binding.view].account;
        account.subtract(binding.buffers_in_backend);
        self.in_disks.subtract(binding.buffers_in_backend);
        self.wake(account, Party::Disk(binding.view));
    }

    #[inline]
    fn wake(&mut self, account: &mut Account, party: Party) {
        if !account.waiting.is_empty() && !mem::replace(&mut account.is_due, true) {
            self.due.push(party);
        }
    }

    #[inline]
    pub fn release(&mut self, slot: &mut Slot, queues: &mut Queues) {
        if slot.memory.buffers_held > 0 {
            let queue = &mut queues[slot.queue];
            self.discharge_host(slot, queue);
            let memory = &mut slot.memory;
            let count = mem::take(&mut memory.buffers_held);
            // A crowd may wait to leave the reserve, and is retried soon anyway. One buffer is no use to it.
            self.changed |= self.starved || count > 1;
            match memory.beside_pool.take() {
                Some(BesidePool::Overflow) => self.overflow_left += count,
                Some(BesidePool::Spare { .. }) => self.changed = true,
                None => {}
            }
            queue.buffers_held -= count;
            self.cache.give(&mut memory.data);
            self.cache.give(&mut memory.scratch);
            self.share_last_buffers();
        }
    }

    /// Whether every group should reclaim buffers, because requests of this one wait for the pool.
    pub fn wants_reclaim(&self, now_ns: u64) -> bool {
        !self.waiting.is_empty() && now_ns >= self.reclaim_at_ns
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

/// With a fraction `f` of the pool free, a share is `f³ / 2` of it. One party alone stops at 23%, and `n`
/// that stall one after another leave about `1 / √n`.
#[inline]
fn exceeds_share(wanted: usize, available: usize, capacity: usize) -> bool {
    2 * wanted as u128 * (capacity as u128).pow(2) > (available as u128).pow(3)
}

/// A new request goes behind those of its host or disk that wait already.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    New,
    Waited,
}

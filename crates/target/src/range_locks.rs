//! One poll group's locks on ranges of its disks.
//!
//! Commands may run in any order, but not mix within an atomic unit (NVMe Base 2.1, section 3.4.1).
//! So an operation locks its range for as long as the backend has it. Memory that is lent for a read
//! is locked only while the transport copies from it, so a slow host holds up nobody.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use longbus_block::Error;

use crate::handles::{RequestId, small};
use crate::model::{Claim, Message, Shared};
use crate::request::Slot;
use crate::view::{Contention, View, Views};

/// The owner of a claim that has no request. Those that are made ahead count down from it.
const NO_REQUEST: u32 = u32::MAX;
/// The most writes that are locked ahead at a time.
const MOST_AHEAD: usize = 128;

pub(crate) struct RangeLocks {
    shared: Arc<Shared>,
    group: u16,
    /// A request of this group may have been granted the blocks that it waits for.
    any_granted: bool,
    /// Granted claims for writes that are about to come, each a user of its view. An atomic update
    /// waits for the copy before it to reach memory, so it is much cheaper to make them all first.
    ahead: Vec<(usize, Claim)>,
    /// Which of them is likely to be used next.
    next_ahead: usize,
}

impl RangeLocks {
    pub fn new(shared: Arc<Shared>, group: usize) -> Self {
        let group = u16::try_from(group).expect("a machine has fewer CPUs");
        Self {
            shared,
            group,
            any_granted: false,
            ahead: Vec::with_capacity(MOST_AHEAD),
            next_ahead: 0,
        }
    }

    /// Whether blocked requests should be retried.
    pub fn any_granted(&self) -> bool {
        self.any_granted
    }

    #[inline]
    pub fn take_granted(&mut self) -> bool {
        mem::take(&mut self.any_granted)
    }

    /// Stores a write from the caller's memory. Returns `None`, having done nothing, if it would wait.
    #[inline(always)]
    pub fn write_now(
        &mut self,
        views: &mut Views,
        key: usize,
        offset_bytes: u64,
        bytes: &[u8],
    ) -> Option<Result<(), Error>> {
        let view = &mut views[key];
        let range = offset_bytes..offset_bytes + bytes.len() as u64;
        if view.is_fenced(range.clone(), false) {
            return None;
        }
        if view.is_uncontended() {
            return view.channel.write_now(offset_bytes, bytes);
        }
        let mut ahead = (self.next_ahead..self.ahead.len()).chain(0..self.next_ahead);
        if let Some(at) =
            ahead.find(|&at| self.ahead[at].0 == key && self.ahead[at].1.covers(&range))
        {
            self.next_ahead = at + 1;
            return view.channel.write_now(offset_bytes, bytes);
        }
        let claim = Claim::new(range, true, self.group, NO_REQUEST);
        let granted = view.namespace.locks.blocks.enqueue(claim);
        let result = granted.then(|| view.channel.write_now(offset_bytes, bytes)).flatten();
        if granted {
            view.writes_at_once = result.is_some();
        }
        views.io.publish();
        self.release(&views[key], claim);
        result
    }

    /// Locks the range of a write that is about to come, if that is free. Returns whether there is room
    /// for more.
    pub fn lock_ahead(&mut self, views: &mut Views, key: usize, range: Range<u64>) -> bool {
        let claim = Claim::new(range, true, self.group, NO_REQUEST - 1 - small(self.ahead.len()));
        if views[key].namespace.locks.blocks.enqueue(claim) {
            views.enter(key);
            self.ahead.push((key, claim));
        } else {
            self.release(&views[key], claim);
        }
        self.ahead.len() < MOST_AHEAD
    }

    /// Publishes the writes that were locked ahead, and unlocks them.
    #[inline]
    pub fn unlock_ahead(&mut self, views: &mut Views) {
        if !self.ahead.is_empty() {
            views.io.publish();
            self.next_ahead = 0;
        }
        while let Some((key, claim)) = self.ahead.pop() {
            self.release(&views[key], claim);
            views.leave(key);
        }
    }

    /// Returns whether a request has `range` locked. If not, it waits in the queue for it.
    #[inline]
    pub fn lock(
        &self,
        views: &mut Views,
        (id, slot): (RequestId, &mut Slot),
        range: Range<u64>,
        exclusive: bool,
    ) -> bool {
        let Some(binding) = &mut slot.binding else { return true };
        let view = &mut views[binding.view];
        if view.contention == Contention::None || range.is_empty() {
            return true;
        }
        let locks = &view.namespace.locks.blocks;
        if let Some(claim) = binding.claim {
            return locks.is_granted(claim);
        }
        view.claims += 1;
        let claim = Claim::new(range, exclusive, self.group, id.index());
        let is_granted = locks.enqueue(*binding.claim.insert(claim));
        views.claims += 1;
        is_granted
    }

    /// Locks a request's own range if nobody is in the way, and otherwise leaves the queue again.
    pub fn try_lock(
        &mut self,
        views: &mut Views,
        (id, slot): (RequestId, &mut Slot),
        exclusive: bool,
    ) -> bool {
        let range = slot.byte_range();
        let granted = self.lock(views, (id, slot), range, exclusive);
        if !granted {
            self.unlock(views, slot);
        }
        granted
    }

    /// As [`lock`](Self::lock), for a copy from a request's lease that follows at once.
    #[inline]
    pub fn lock_lease(&mut self, views: &mut Views, (id, slot): (RequestId, &mut Slot)) -> bool {
        let range = slot.byte_range();
        let Some(binding) = slot.binding.as_mut().filter(|_| slot.memory.lease.is_some()) else {
            return true;
        };
        let view = &mut views[binding.view];
        if view.is_uncontended() || binding.shares_all {
            return true;
        }
        if binding.claim.is_none()
            && (view.sharers > 0 || view.namespace.locks.blocks.try_share_all())
        {
            binding.shares_all = true;
            view.sharers += 1;
            return true;
        }
        self.lock(views, (id, slot), range, false)
    }

    /// Gives up a request's lock, or its place in the queue for one.
    #[inline(always)]
    pub fn unlock(&mut self, views: &mut Views, slot: &mut Slot) {
        if slot.binding.as_ref().is_some_and(|it| it.claim.is_some() || it.shares_all) {
            self.give_up(views, slot);
        }
    }

    fn give_up(&mut self, views: &mut Views, slot: &mut Slot) {
        if let Some(binding) = &mut slot.binding
            && let Some(claim) = binding.claim.take()
        {
            views.claims -= 1;
            let view = &mut views[binding.view];
            view.claims -= 1;
            self.release(view, claim);
        } else if let Some(binding) = slot.binding.as_mut().filter(|binding| binding.shares_all) {
            binding.shares_all = false;
            let view = &mut views[binding.view];
            view.sharers -= 1;
            if view.sharers == 0 && view.namespace.locks.blocks.unshare_all() {
                self.shared.broadcast(|| Message::Retry);
            }
        }
    }

    /// Keeps new changes from the range of a fused pair's Write, unless another pair has part of it.
    pub fn try_lock_pair(&self, views: &Views, slot: &mut Slot) -> bool {
        let range = slot.byte_range();
        slot.binding.as_mut().is_some_and(|binding| {
            binding.has_pair_lock = views[binding.view].namespace.locks.pairs.try_lock(range);
            binding.has_pair_lock
        })
    }

    /// Gives up every lock of a request that is about to be unbound.
    #[inline(always)]
    pub fn unlock_all(&mut self, views: &mut Views, slot: &mut Slot) {
        self.unlock(views, slot);
        if let Some(binding) = slot.binding.as_ref().filter(|binding| binding.has_pair_lock)
            && views[binding.view].namespace.locks.pairs.unlock(slot.plan.offset_bytes)
        {
            self.shared.broadcast(|| Message::Retry);
        }
    }

    fn release(&mut self, view: &View, claim: Claim) {
        view.namespace.locks.blocks.release(claim, |group| {
            if group == self.group {
                self.any_granted = true;
            } else {
                self.shared.send(group.into(), Message::Retry);
            }
        });
    }
}

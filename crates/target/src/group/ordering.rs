//! Keeping commands that race from mixing within a block.
//!
//! An operation locks its range for as long as the backend has it. Memory that is lent for a read
//! is locked only while the transport copies from it, so a slow host holds up nobody.

use std::mem;
use std::ops::Range;

use longbus_block::{Error, LeaseEnd};

use super::view::View;
use super::{Core, Message, Stage};
use crate::model::{Claim, Namespace, Shared};
use crate::transport::RequestId;

/// The owner of a claim that has no request.
const NO_REQUEST: u32 = u32::MAX;

/// Who else may touch the blocks of a namespace while this thread does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contention {
    /// Nobody that matters: they never change, or the backend keeps each one whole.
    None,
    /// Only this thread's own operations, while they are in the backend.
    OwnOperations,
    OtherThreads,
}

impl Contention {
    pub fn of(namespace: &Namespace, shared: &Shared) -> Self {
        // A protected block is not one of the backend's.
        if namespace.info.read_only
            || namespace.info.atomic_blocks && namespace.protection.is_none()
        {
            Self::None
        } else if shared.groups.len() == 1 {
            Self::OwnOperations
        } else {
            Self::OtherThreads
        }
    }
}

impl View {
    /// Whether an access that ends before this thread does anything else can do without a lock.
    #[inline]
    pub(super) fn is_uncontended(&self) -> bool {
        self.contention != Contention::OtherThreads && self.claims == 0
    }
}

impl Core {
    /// Stores a write from the caller's memory. Returns `None`, having done nothing, if it would wait.
    #[inline(always)]
    pub(super) fn store(
        &mut self,
        key: usize,
        offset_bytes: u64,
        bytes: &[u8],
    ) -> Option<Result<(), Error>> {
        let view = &mut self.views[key];
        let range = offset_bytes..offset_bytes + bytes.len() as u64;
        if view.is_fenced(range.clone(), false) {
            return None;
        }
        if view.is_uncontended() {
            return view.channel.write_now(offset_bytes, bytes);
        }
        let claim = Claim::new(range, true, self.group_number(), NO_REQUEST);
        let view = &mut self.views[key];
        let granted = view.namespace.locks.blocks.enqueue(claim);
        let result = granted.then(|| view.channel.write_now(offset_bytes, bytes)).flatten();
        self.io.publish();
        self.release_claim(key, claim);
        result
    }

    /// Returns whether a request has `range` locked. If not, it waits in the queue for it.
    #[inline]
    pub(super) fn lock_blocks(
        &mut self,
        id: RequestId,
        range: Range<u64>,
        exclusive: bool,
    ) -> bool {
        let group = self.group_number();
        let slot = &mut self.slots[id];
        let Some(view) = slot.view.map(|key| &mut self.views[key]) else { return true };
        if view.contention == Contention::None || range.is_empty() {
            return true;
        }
        let locks = &view.namespace.locks.blocks;
        if let Some(claim) = slot.claim {
            return locks.is_granted(claim);
        }
        view.claims += 1;
        locks.enqueue(*slot.claim.insert(Claim::new(range, exclusive, group, id.index())))
    }

    /// Locks a request's own range if nobody is in the way, and otherwise leaves the queue again.
    pub(super) fn try_lock_blocks(&mut self, id: RequestId, exclusive: bool) -> bool {
        let granted = self.lock_blocks(id, self.slots[id].byte_range(), exclusive);
        if !granted {
            self.unlock_blocks(id);
        }
        granted
    }

    /// Gives up a request's lock, or its place in the queue for one.
    #[inline]
    pub(crate) fn unlock_blocks(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        if let (Some(claim), Some(key)) = (slot.claim.take(), slot.view) {
            self.views[key].claims -= 1;
            self.release_claim(key, claim);
        }
    }

    fn release_claim(&mut self, key: usize, claim: Claim) {
        self.views[key].namespace.locks.blocks.release(claim, |group| {
            if usize::from(group) == self.index {
                self.lock_released = true;
            } else {
                self.shared.send(group.into(), Message::Retry);
            }
        });
    }

    #[inline]
    fn group_number(&self) -> u16 {
        u16::try_from(self.index).expect("a machine has fewer CPUs")
    }

    #[inline]
    pub(crate) fn lock_lease(&mut self, id: RequestId) -> bool {
        let slot = &self.slots[id];
        slot.lease.is_none()
            || slot.view.is_none_or(|key| self.views[key].is_uncontended())
            || self.lock_blocks(id, slot.byte_range(), false)
    }

    /// Moves the reads that are no longer allowed from their leases to buffers, so that their hosts
    /// see no later write.
    pub(super) fn copy_revoked_leases(&mut self) {
        let mut revoked = mem::take(&mut self.revoked);
        revoked.retain(|&id| {
            let is_lent = self.slots.is(id, Stage::Responding) && self.slots[id].lease.is_some();
            is_lent && !self.copy_lease(id)
        });
        self.revoked = revoked;
    }

    /// Returns false if it has to wait for a write.
    fn copy_lease(&mut self, id: RequestId) -> bool {
        if !self.lock_lease(id) {
            return false;
        }
        if !self.take_buffers_now(id) {
            self.unlock_blocks(id);
            let reason = "it may no longer read, and no buffers are left for its unsent data";
            self.close(self.slots[id].queue, Some(&reason));
            return true;
        }
        let slot = &mut self.slots[id];
        let lease = slot.lease.as_ref().expect("the caller has looked");
        let mut done = 0;
        for piece in slot.data.slices_mut(0..lease.len()) {
            lease.read_at(done, piece);
            done += piece.len();
        }
        // Nothing is stored when a lease is abandoned, so nothing can have failed.
        let _ = self.end_lease(id, LeaseEnd::Abandon);
        self.unbind(id);
        true
    }
}

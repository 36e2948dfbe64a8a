//! Namespaces as one thread uses them. Each is opened at its first command there.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use longbus_block::Channel;
use longbus_wire::Status;
use slab::Slab;
use uuid::Uuid;

use super::ordering::Contention;
use super::slots::Slot;
use super::{Core, Message, Queue, Stage};
use crate::model::{Barrier, Gate, Namespace, Need, Rights};
use crate::transport::{Leases, QueueId, RequestId};

pub(crate) struct View {
    pub channel: Box<dyn Channel>,
    pub namespace: Arc<Namespace>,
    /// Where block 0 is on the disk, and the room that each block takes.
    pub start_bytes: u64,
    pub stride: usize,
    /// It has protection information or handlers.
    pub special: bool,
    pub gate: Gate,
    pub blocks: u64,
    pub contention: Contention,
    /// Requests that have locked blocks of it, or wait to.
    pub claims: usize,
    /// Requests that are bound to it.
    pub users: usize,
    /// Buffers of requests that are in the backend or blocked before it.
    pub buffers_held: usize,
    /// Requests in [`Stage::Throttled`], oldest first, among some that have left it.
    pub throttled: VecDeque<RequestId>,
    /// Who waits until only held commands are bound to it.
    pub drained: Vec<Barrier>,
    /// It is out of the index, and goes with its last user.
    retired: bool,
}

/// What a queue has learnt of a namespace. It holds until the namespace is refreshed.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    nsid: u32,
    view: usize,
    rights: Rights,
}

impl Queue {
    /// The view of a namespace, if the queue is known to be allowed what it needs of it.
    #[inline]
    pub(super) fn granted(&self, nsid: u32, need: Need) -> Option<usize> {
        let grant = match &self.grants[..] {
            [only] if only.nsid == nsid => only,
            all => &all[all.binary_search_by_key(&nsid, |grant| grant.nsid).ok()?],
        };
        grant.rights.check(need).is_ok().then_some(grant.view)
    }
}

#[derive(Default)]
pub(crate) struct Views {
    all: Slab<View>,
    /// By the address of the namespace, which the view keeps from being reused.
    index: HashMap<usize, usize>,
    /// Those that have throttled requests.
    pub throttling: Vec<usize>,
    /// Those that somebody waits to see drained.
    pub draining: Vec<usize>,
}

impl Views {
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub fn all_open(&self) -> bool {
        self.all.iter().all(|(_, view)| view.gate == Gate::Open)
    }

    pub fn find(&self, namespace: &Arc<Namespace>) -> Option<usize> {
        self.index.get(&Arc::as_ptr(namespace).addr()).copied()
    }

    /// One of its users is done. The backend must be closed by the time that its removal returns.
    #[inline]
    pub(super) fn leave(&mut self, key: usize) {
        self.all[key].users -= 1;
        self.close_if_unused(key);
    }

    #[inline]
    fn close_if_unused(&mut self, key: usize) {
        if self.all[key].retired && self.all[key].users == 0 {
            self.close(key);
        }
    }

    #[cold]
    fn close(&mut self, key: usize) {
        self.throttling.retain(|&other| other != key);
        self.draining.retain(|&other| other != key);
        self.all.remove(key);
    }
}

impl Index<usize> for Views {
    type Output = View;

    #[inline]
    fn index(&self, key: usize) -> &View {
        &self.all[key]
    }
}

impl IndexMut<usize> for Views {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut View {
        &mut self.all[key]
    }
}

impl Core {
    /// Binds a request to a namespace of its controller, which stays open for it.
    #[inline]
    pub(crate) fn bind(&mut self, id: RequestId, nsid: u32, need: Need) -> Result<usize, Status> {
        let queue = self.slots[id].queue;
        let grants = &self.queue(queue).grants;
        let grant = match grants.binary_search_by_key(&nsid, |grant| grant.nsid) {
            Ok(found) => grants[found],
            Err(place) => self.grant(queue, nsid, place)?,
        };
        grant.rights.check(need)?;
        self.views[grant.view].users += 1;
        let slot = &mut self.slots[id];
        (slot.view, slot.need) = (Some(grant.view), need);
        Ok(grant.view)
    }

    #[inline]
    pub(super) fn unbind(&mut self, id: RequestId) {
        self.unlock_blocks(id);
        let slot = &mut self.slots[id];
        let Some(key) = slot.view.take() else { return };
        let view = &mut self.views[key];
        view.buffers_held -= mem::take(&mut slot.buffers_in_backend);
        if mem::take(&mut slot.orphan) {
            view.namespace.orphans.fetch_sub(1, Ordering::Release);
        }
        if mem::take(&mut slot.locked) && view.namespace.locks.unlock(slot.offset_bytes) {
            self.shared.broadcast(|| Message::Retry);
        }
        self.views.leave(key);
        slot.barriers.clear();
    }

    #[cold]
    fn grant(&mut self, queue: QueueId, nsid: u32, place: usize) -> Result<Grant, Status> {
        let controller = self.queue(queue).controller.as_ref();
        let controller = controller.ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        let namespace = controller.namespace(nsid).ok_or(Status::INVALID_NAMESPACE)?;
        let mistaken = controller.may_mistake(&namespace);
        let rights = if mistaken { Rights::PRESENCE } else { controller.rights(&namespace) };
        let view = self.views.find(&namespace).map_or_else(|| self.open_view(namespace), Ok)?;
        let grant = Grant { nsid, view, rights };
        // That ends with an Identify on another queue, which refreshes nothing.
        if !mistaken {
            self.queue_mut(queue).grants.insert(place, grant);
        }
        Ok(grant)
    }

    fn open_view(&mut self, namespace: Arc<Namespace>) -> Result<usize, Status> {
        let channel = namespace.backend.clone().open(&mut self.io).map_err(|error| {
            self.warn(format_args!("cannot use {}: {error}", namespace.info.description));
            Status::NAMESPACE_NOT_READY
        })?;
        self.views.index.insert(Arc::as_ptr(&namespace).addr(), self.views.all.vacant_key());
        Ok(self.views.all.insert(View {
            channel,
            start_bytes: namespace.start_bytes(),
            stride: namespace.stride(),
            special: namespace.protection.is_some() || !namespace.handlers.is_empty(),
            gate: namespace.gate(),
            blocks: namespace.blocks(),
            contention: Contention::of(&namespace, &self.shared),
            claims: 0,
            namespace,
            users: 0,
            buffers_held: 0,
            throttled: VecDeque::new(),
            drained: Vec::new(),
            retired: false,
        }))
    }

    /// Forgets what was known of a namespace, and stops the requests that are no longer allowed.
    /// Those that are in its backend hold `barrier`.
    pub(super) fn refresh(&mut self, namespace: &Arc<Namespace>, barrier: &Barrier) {
        let Some(key) = self.views.find(namespace) else { return };
        self.io.publish();
        let removed = namespace.policy().removed;
        self.views[key].blocks = namespace.blocks();
        for (_, queue) in &mut self.queues {
            queue.grants.retain(|grant| grant.view != key);
        }
        for id in self.users_of(key) {
            // Stopping one may have closed the queue of the next.
            let Some(slot) = self.slots.find(id) else { continue };
            let controller = self.queue(slot.queue).controller.as_ref();
            if let Some(Err(status)) = controller.map(|of| of.rights(namespace).check(slot.need)) {
                self.stop(id, status, barrier);
            }
        }
        self.follow_gate(key);
        if removed {
            self.forbid_repeats(namespace.nsid);
            self.views.index.remove(&Arc::as_ptr(namespace).addr());
            self.views[key].retired = true;
            self.views.close_if_unused(key);
        }
    }

    /// A read of a namespace that has gone must not run again, on another that takes its number.
    fn forbid_repeats(&mut self, nsid: u32) {
        let lost = self.slots.in_use().filter(|&(id, slot)| {
            let controller = self.queue(slot.queue).controller.as_ref();
            (slot.stage, slot.command.nsid.get()) == (Stage::Responding, nsid)
                && self.is_repeatable(id)
                && controller.is_some_and(|of| of.namespace(nsid).is_none())
        });
        for id in lost.map(|(id, _)| id).collect::<Vec<_>>() {
            self.slots[id].doom = Some(Status::INVALID_NAMESPACE);
        }
    }

    /// Stops all that `hosts` are doing with a namespace. What is in its backend holds `barrier`.
    pub(super) fn abort_hosts(
        &mut self,
        namespace: &Arc<Namespace>,
        hosts: &[Uuid],
        barrier: &Barrier,
    ) {
        let Some(key) = self.views.find(namespace) else { return };
        for id in self.users_of(key) {
            let Some(slot) = self.slots.find(id) else { continue };
            let controller = self.queue(slot.queue).controller.as_ref();
            if controller.is_some_and(|of| hosts.contains(&of.host())) {
                self.stop(id, Status::PREEMPTED_AND_ABORTED, barrier);
            }
        }
    }

    /// The requests that are bound to a view.
    pub(super) fn users_of(&self, key: usize) -> Vec<RequestId> {
        let bound = self.slots.in_use().filter(|(_, slot)| slot.view == Some(key));
        bound.map(|(id, _)| id).take(self.views[key].users).collect()
    }

    /// Keeps a request from starting another operation.
    pub(super) fn stop(&mut self, id: RequestId, status: Status, barrier: &Barrier) {
        let between_operations = |slot: &Slot| {
            slot.stage == Stage::Blocked && !slot.has_only_to_flush()
                || slot.stage == Stage::AwaitingOthers && slot.started
        };
        if !self.cancel(id, status) && between_operations(&self.slots[id]) {
            self.complete(id, Err(status));
        }
        let slot = &mut self.slots[id];
        match slot.stage {
            Stage::Responding if slot.lease.is_none() => self.unbind(id),
            // Any other lease is locked until it ends, and so shows no later write.
            Stage::Responding if slot.leases == Leases::UnlockedReads => {
                slot.barriers.push(barrier.clone());
                self.revoked.push(id);
                self.copy_revoked_leases();
            }
            Stage::Executing | Stage::Fetching | Stage::Blocked if slot.view.is_some() => {
                slot.doom.get_or_insert(status);
                slot.barriers.push(barrier.clone());
            }
            _ => {}
        }
    }
}

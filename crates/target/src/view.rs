//! Namespaces as one poll group uses them. Each is opened at its first command there.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use longbus_block::{Channel, Io};
use longbus_wire::Status;
use slab::Slab;

use crate::account::Account;
use crate::handles::RequestId;
use crate::model::{Barrier, Gate, Namespace, Need, Rights};
use crate::queue::{Grant, Queue};
use crate::request::{Binding, Requests, Slot, Step, Wait};
use crate::warnings::Warnings;

pub(crate) struct View {
    pub channel: Box<dyn Channel>,
    pub namespace: Arc<Namespace>,
    /// The length of a block with its metadata.
    pub stride: usize,
    /// It has protection information or handlers.
    pub special: bool,
    pub gate: Gate,
    pub blocks: u64,
    pub contention: Contention,
    /// This group's claims on its blocks.
    pub claims: usize,
    /// The reads for which this group shares all of its blocks.
    pub sharers: usize,
    /// Its channel stored the last write that it was offered at once.
    pub writes_at_once: bool,
    /// It has taken a write in the background, and so needs the data of writes in buffers.
    pub writes_later: bool,
    /// Buffers of requests that are in the backend or blocked before it.
    pub account: Account,
    /// A clone is the right to one transfer beside the pool, which can outlast its binding.
    pub spare: Arc<()>,
    /// Operations that the backend has.
    pub in_flight: usize,
    /// Blocked requests for which the backend had no room, among some that no longer are.
    pub refused: Vec<RequestId>,
    /// Requests that are bound to it.
    users: usize,
    /// Requests that wait for the rate limit, oldest first, among some that no longer do.
    throttled: VecDeque<RequestId>,
    /// Who waits until only held commands are bound to it.
    drained: Vec<Barrier>,
    /// It is out of the index, and goes with its last user.
    retired: bool,
}

/// Who else may touch the blocks of a namespace while this thread does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contention {
    /// Nobody that matters: they never change, or the backend keeps each one whole.
    None,
    /// Only this thread's own operations, while they are in the backend.
    OwnOperations,
    OtherThreads,
}

impl View {
    /// The offset and length in bytes of a range of blocks.
    #[inline]
    pub fn locate(&self, slba: u64, blocks: u32) -> Result<(u64, u64), Status> {
        match slba.checked_add(blocks.into()) {
            Some(end) if end <= self.blocks => {
                let stride = self.stride as u64;
                Ok((slba * stride, u64::from(blocks) * stride))
            }
            _ => Err(Status::LBA_OUT_OF_RANGE),
        }
    }

    /// Whether a change to `range` must wait: for those of a closed queue to land, or for a fused
    /// pair other than its own.
    #[inline]
    pub fn is_fenced(&self, range: Range<u64>, has_pair_lock: bool) -> bool {
        let namespace = &*self.namespace;
        namespace.orphans.load(Ordering::Acquire) != 0
            || !has_pair_lock && namespace.locks.pairs.overlaps(range)
    }

    /// Whether an access that ends before this thread does anything else can do without a lock.
    #[inline]
    pub fn is_uncontended(&self) -> bool {
        self.contention != Contention::OtherThreads && self.claims == 0
    }
}

pub(crate) struct Views {
    /// What all their channels share.
    pub io: Io,
    pub all: Slab<View>,
    /// By the address of the namespace, which the view keeps from being reused.
    index: HashMap<usize, usize>,
    /// Those that have throttled requests.
    throttling: Vec<usize>,
    /// Those that somebody waits to see drained.
    draining: Vec<usize>,
    /// The target has no other poll group.
    is_alone: bool,
    /// The sum of their `claims`.
    pub claims: usize,
}

impl Views {
    pub fn new(io: Io, is_alone: bool) -> Self {
        Self {
            io,
            all: Slab::new(),
            index: HashMap::new(),
            throttling: Vec::new(),
            draining: Vec::new(),
            is_alone,
            claims: 0,
        }
    }

    pub fn clear(&mut self) {
        self.all.clear();
        self.index.clear();
        self.throttling.clear();
        self.draining.clear();
    }

    pub fn find(&self, namespace: &Arc<Namespace>) -> Option<usize> {
        self.index.get(&Arc::as_ptr(namespace).addr()).copied()
    }

    pub fn tick(&self) {
        self.all.iter().for_each(|(_, view)| view.namespace.locks.blocks.tick());
    }

    pub fn all_open(&self) -> bool {
        self.all.iter().all(|(_, view)| view.gate == Gate::Open)
    }

    /// The requests that are bound to a view.
    pub fn users_of(&self, key: usize, requests: &Requests) -> Vec<RequestId> {
        let bound = requests.iter().filter(|(_, slot)| slot.view() == Some(key));
        bound.map(|(id, _)| id).take(self.all[key].users).collect()
    }

    /// The view of a namespace of a queue's controller, if the host is allowed what it needs there.
    #[inline]
    pub fn authorize(
        &mut self,
        queue: &mut Queue,
        nsid: u32,
        need: Need,
        warnings: &mut Warnings,
    ) -> Result<usize, Status> {
        let grant = match queue.grant(nsid) {
            Ok(&grant) => grant,
            Err(place) => self.grant(queue, nsid, place, warnings)?,
        };
        grant.rights.check(need).map(|()| grant.view)
    }

    #[cold]
    fn grant(
        &mut self,
        queue: &mut Queue,
        nsid: u32,
        place: usize,
        log: &mut Warnings,
    ) -> Result<Grant, Status> {
        let controller = queue.controller().ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        let namespace = controller.namespace(nsid).ok_or(Status::INVALID_NAMESPACE)?;
        let mistaken = controller.may_mistake(&namespace);
        let rights = if mistaken { Rights::PRESENCE } else { controller.rights(&namespace) };
        let view = self.find(&namespace).map_or_else(|| self.open(namespace, log), Ok)?;
        let grant = Grant { nsid, view, rights };
        // That ends with an Identify on another queue, which refreshes nothing.
        if !mistaken {
            queue.grants.insert(place, grant);
        }
        Ok(grant)
    }

    fn open(&mut self, namespace: Arc<Namespace>, log: &mut Warnings) -> Result<usize, Status> {
        let info = &namespace.info;
        let channel = namespace.top.clone().open(&mut self.io).map_err(|error| {
            log.warn(format_args!("cannot use {}: {error}", info.description));
            Status::NAMESPACE_NOT_READY
        })?;
        // A protected block is not one of the backend's.
        let contention = if info.read_only || info.atomic_blocks && namespace.protection.is_none() {
            Contention::None
        } else if self.is_alone {
            Contention::OwnOperations
        } else {
            Contention::OtherThreads
        };
        let account = Account::part_of(&namespace.buffers_held);
        self.index.insert(Arc::as_ptr(&namespace).addr(), self.all.vacant_key());
        Ok(self.all.insert(View {
            channel,
            stride: namespace.stride(),
            special: namespace.protection.is_some() || !namespace.handlers.is_empty(),
            gate: namespace.gate(),
            blocks: namespace.blocks(),
            namespace,
            contention,
            claims: 0,
            sharers: 0,
            writes_at_once: false,
            writes_later: false,
            account,
            spare: Arc::default(),
            in_flight: 0,
            refused: Vec::new(),
            users: 0,
            throttled: VecDeque::new(),
            drained: Vec::new(),
            retired: false,
        }))
    }

    /// Whether every view [is uncontended](View::is_uncontended).
    #[inline]
    pub fn are_uncontended(&self) -> bool {
        self.is_alone && self.claims == 0
    }

    /// Keeps a view open for a request.
    #[inline(always)]
    pub fn bind(&mut self, slot: &mut Slot, key: usize, need: Need) {
        self.enter(key);
        slot.binding = Some(Binding {
            view: key,
            need,
            buffers_in_backend: 0,
            claim: None,
            shares_all: false,
            has_pair_lock: false,
            is_orphan: false,
            barriers: Vec::new(),
        });
    }

    /// Ends a binding that holds no lock, and no buffers of the view. Whoever waits for it is told last.
    #[inline(always)]
    pub fn unbind(&mut self, binding: Binding) {
        let view = &self.all[binding.view];
        if binding.is_orphan {
            view.namespace.orphans.fetch_sub(1, Ordering::Release);
        }
        self.leave(binding.view);
    }

    /// A request's queue has closed while the request may still change the disk.
    pub fn orphan(&self, slot: &mut Slot) {
        let may_land = slot.started && slot.plan.step.changes_disk();
        if let Some(binding) = slot.binding.as_mut().filter(|_| may_land) {
            binding.is_orphan = true;
            self.all[binding.view].namespace.orphans.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn enter(&mut self, key: usize) {
        self.all[key].users += 1;
    }

    /// One of its users is done. The backend must be closed by the time that its removal returns.
    #[inline]
    pub fn leave(&mut self, key: usize) {
        let view = &mut self.all[key];
        view.users -= 1;
        if view.retired && view.users == 0 {
            self.close(key);
        }
    }

    /// The namespace has been removed.
    pub fn retire(&mut self, key: usize) {
        self.index.remove(&Arc::as_ptr(&self.all[key].namespace).addr());
        self.all[key].retired = true;
        self.enter(key);
        self.leave(key);
    }

    #[cold]
    fn close(&mut self, key: usize) {
        self.throttling.retain(|&other| other != key);
        self.draining.retain(|&other| other != key);
        self.all.remove(key);
    }

    /// Returns whether a new request is over its namespace's rate limit, and has been queued for it.
    #[inline]
    pub fn throttle(&mut self, id: RequestId, slot: &Slot, now: impl Fn() -> Instant) -> bool {
        let Some(key) = slot.view().filter(|&key| self.all[key].namespace.throttle.is_on()) else {
            return false;
        };
        let view = &mut self.all[key];
        let first = view.throttled.is_empty();
        if first && view.namespace.throttle.admit(now(), slot.class(), slot.memory.len) {
            return false;
        }
        view.throttled.push_back(id);
        self.throttling.extend(first.then_some(key));
        true
    }

    pub fn is_throttling(&self) -> bool {
        !self.throttling.is_empty()
    }

    /// Appends the throttled requests that the limits allow `now`.
    pub fn unthrottle(&mut self, requests: &Requests, now: Instant, allowed: &mut Vec<RequestId>) {
        self.throttling.retain(|&key| {
            let View { throttled, namespace, .. } = &mut self.all[key];
            while let Some(&id) = throttled.front() {
                if requests.waits(id, Wait::RateLimit) {
                    let slot = &requests[id];
                    if !namespace.throttle.admit(now, slot.class(), slot.memory.len) {
                        return true;
                    }
                    allowed.push(id);
                }
                throttled.pop_front();
            }
            false
        });
    }

    /// Holds `barrier` until a view has only held commands left.
    pub fn await_drain(&mut self, key: usize, barrier: Barrier) {
        self.all[key].drained.push(barrier);
        self.draining.push(key);
    }

    /// Lets go of the barriers of the views that have drained.
    #[inline]
    pub fn report_drained(&mut self, requests: &Requests) {
        if self.draining.is_empty() {
            return;
        }
        self.io.publish();
        for key in mem::take(&mut self.draining) {
            // A flush of all namespaces is never held, and changes nothing.
            let under_way = |slot: &Slot| {
                slot.view() == Some(key)
                    && slot.wait() != Some(Wait::Disk)
                    && slot.plan.step != Step::FlushAll
            };
            if requests.iter().any(|(_, slot)| under_way(slot)) {
                self.draining.push(key);
            } else {
                self.all[key].drained.clear();
            }
        }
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

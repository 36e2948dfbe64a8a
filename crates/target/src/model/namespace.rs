//! A backend with its place in a subsystem.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use longbus_block::{Backend, Info};
use uuid::Uuid;

use super::{Barrier, DiskLocks, GroupCounters, IoTotals, Lineage, Throttle, lock};
use crate::model::reservation::{Keeper, Reservations};
use crate::{AbsentDisk, Handlers, Protection};

pub(crate) struct Namespace {
    pub nsid: u32,
    pub uuid: Uuid,
    /// All zeros if it has none.
    pub nguid: [u8; 16],
    pub eui64: Option<[u8; 8]>,
    pub ana_group: u32,
    pub protection: Option<Protection>,
    pub handlers: Handlers,
    /// The disk as it was given.
    pub backend: Arc<dyn Backend>,
    /// Where commands go: `backend`, or the layer that the target has put on it.
    pub top: Arc<dyn Backend>,
    /// As it was when the namespace was added. The size is in `size_bytes`.
    pub info: Info,
    pub size_bytes: AtomicU64,
    /// Changes that are still in the backend although their queue has closed. Their host will
    /// send them again and go on, so no other change may start until they have landed.
    pub orphans: AtomicUsize,
    pub locks: DiskLocks,
    /// The pool's buffers that wait for the disk.
    pub buffers_held: Arc<AtomicUsize>,
    /// `None` if it offers none.
    pub reservations: Option<Arc<Keeper>>,
    /// Those of its lineage.
    pub counters: GroupCounters,
    pub throttle: Arc<Throttle>,
    pub lineage: Arc<Lineage>,
    pub policy: Mutex<Policy>,
    /// Who waits for it to go. Declared last, and so dropped after the backend.
    pub dropped: OnceLock<Barrier>,
}

/// Which commands may start. The rest are held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gate {
    Open,
    OnlyReservations,
    Closed,
}

/// Who may use a namespace. Poll groups keep what follows from it until they are told to refresh.
pub(crate) struct Policy {
    /// The only hosts that see it, if not all do.
    pub hosts: Option<BTreeSet<String>>,
    /// Its subsystem no longer has it.
    pub removed: bool,
    /// Its commands are held until it has been replaced.
    pub changing: bool,
    /// For each group to hold until it has no command under way on it.
    pub draining: Option<Barrier>,
    /// The namespace that now has its number is a changed form of it.
    pub replaced: bool,
    pub reservations: Reservations,
    /// Those that will be in force when the hosts that they fence have drained. Until then, a
    /// command has to be allowed by both.
    pub coming: Option<Reservations>,
}

impl Namespace {
    pub fn policy(&self) -> MutexGuard<'_, Policy> {
        lock(&self.policy)
    }

    pub fn is_absent(&self) -> bool {
        AbsentDisk::of(&*self.backend).is_some()
    }

    pub fn gate(&self) -> Gate {
        match AbsentDisk::of(&*self.backend) {
            _ if self.policy().changing => Gate::Closed,
            Some(absent) if absent.is_shared => Gate::Closed,
            Some(_) => Gate::OnlyReservations,
            None => Gate::Open,
        }
    }

    /// Gives its lineage a copy of the reservations, after a change to them.
    pub fn share_reservations(&self) {
        let policy = self.policy();
        if !policy.replaced {
            lock(&self.lineage.reservations).clone_from(&policy.reservations);
        }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Relaxed)
    }

    pub fn blocks(&self) -> u64 {
        match self.protection.filter(|_| self.info.metadata_bytes == 0) {
            Some(added) => added.layout().blocks_in(self.disk_bytes(), self.info.block_bytes),
            None => self.disk_bytes() / self.stride() as u64,
        }
    }

    /// The length of a block with its metadata.
    pub fn stride(&self) -> usize {
        self.info.block_bytes as usize + self.protection.map_or(0, |it| it.format.bytes())
    }

    pub fn totals(&self) -> IoTotals {
        self.lineage.totals()
    }

    pub fn is_visible_to(&self, host_nqn: &str) -> bool {
        self.policy().hosts.as_ref().is_none_or(|hosts| hosts.contains(host_nqn))
    }
}

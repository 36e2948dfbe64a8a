//! Describing a pool and its volumes.

use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use super::Pool;
use crate::catalog::Entry;
use crate::error::Error;
use crate::state::State;

const LISTED_PER_LOCK: usize = 128;

/// A pool's settings and space.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolInfo {
    /// It stays the same wherever the pool is opened.
    pub uuid: Uuid,
    /// Its name, which is stored in it.
    pub name: String,
    /// The unit in which volumes take space.
    pub cluster_bytes: u32,
    /// Freed clusters are deallocated on the disk below.
    pub discard: bool,
    /// It was opened for reading.
    pub read_only: bool,
    /// The room for data, which is used, reserved or free.
    pub capacity_bytes: u64,
    /// The clusters that hold data.
    pub used_bytes: u64,
    /// What is kept for reserved volumes, and they have not yet written.
    pub reserved_bytes: u64,
    /// What thin volumes can still take.
    pub free_bytes: u64,
    /// The sizes of all volumes, without snapshots. It may be more than the capacity.
    pub promised_bytes: u64,
    /// How many volumes it has, clones among them.
    pub volumes: usize,
    /// How many snapshots it has.
    pub snapshots: usize,
    /// Under a fifth of the capacity is free.
    pub nearly_full: bool,
    /// Space may still be on its way back.
    pub reclaiming: bool,
    /// Its metadata could not be stored. Changes fail so until it is opened again.
    pub fault: Option<longbus_block::Error>,
}

/// A volume or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// It stays the same for as long as the volume exists.
    pub uuid: Uuid,
    /// Its name in the pool.
    pub name: String,
    /// Its capacity.
    pub size_bytes: u64,
    /// 512 or 4096.
    pub block_bytes: u32,
    /// It is a snapshot.
    pub snapshot: bool,
    /// The pool keeps room for all of it.
    pub reserved: bool,
    /// It refuses changes, as every snapshot does.
    pub read_only: bool,
    /// A snapshot's volume, or a clone's snapshot. That may have been deleted since.
    pub origin: Option<Uuid>,
    /// When it was made, to the second.
    pub created: SystemTime,
    /// The clusters that were written since the snapshot before it.
    pub used_bytes: u64,
    /// A [`Volume`](super::Volume) of it exists.
    pub open: bool,
}

impl Pool {
    /// Describes the pool. This does not wait.
    pub fn info(&self) -> PoolInfo {
        let state = self.shared().lock();
        let bytes = |places: u64| state.geometry.bytes(places);
        let capacity = state.capacity().max(state.tree.placed);
        PoolInfo {
            uuid: state.label.uuid,
            name: state.label.name.clone(),
            cluster_bytes: state.geometry.cluster_bytes(),
            discard: state.label.discard,
            read_only: state.read_only,
            capacity_bytes: bytes(capacity),
            used_bytes: bytes(state.tree.placed),
            reserved_bytes: bytes(state.tree.owed.min(capacity - state.tree.placed)),
            free_bytes: bytes(state.free()),
            promised_bytes: state.catalog.promised_bytes.try_into().unwrap_or(u64::MAX),
            volumes: state.catalog.volumes,
            snapshots: state.catalog.entries().len() - state.catalog.volumes,
            nearly_full: state.is_nearly_full(),
            reclaiming: !state.read_only && state.is_reclaiming(),
            fault: state.fault,
        }
    }

    /// Describes every volume and snapshot, in the order of their names. This does no I/O.
    pub fn list(&self) -> Vec<VolumeInfo> {
        let mut list: Vec<VolumeInfo> = Vec::new();
        loop {
            let after = list.last().map(|last| last.uuid);
            let listed = list.len();
            list.reserve(LISTED_PER_LOCK);
            let state = self.shared().lock();
            let rest =
                state.catalog.entries().range((after.map_or(Unbounded, Excluded), Unbounded));
            list.extend(rest.take(LISTED_PER_LOCK).map(|(_, entry)| describe(&state, entry)));
            if list.len() == listed {
                break;
            }
        }
        list.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        list
    }

    /// Describes the volume or snapshot of a name. This does not wait.
    pub fn find(&self, name: &str) -> Result<VolumeInfo, Error> {
        let state = self.shared().lock();
        let uuid =
            state.catalog.names().get(name).ok_or_else(|| Error::NotFound(name.to_owned()))?;
        Ok(describe(&state, state.catalog.get(*uuid)?))
    }

    /// Describes a volume or snapshot. This does not wait.
    pub fn volume(&self, uuid: Uuid) -> Result<VolumeInfo, Error> {
        let state = self.shared().lock();
        Ok(describe(&state, state.catalog.get(uuid)?))
    }
}

fn describe(state: &State, entry: &Entry) -> VolumeInfo {
    let places = state.tree.branch(entry.view.branch).places_of(entry.view.epoch);
    VolumeInfo {
        uuid: entry.uuid,
        name: entry.name.clone(),
        size_bytes: entry.size_bytes,
        block_bytes: entry.block_bytes,
        snapshot: !entry.view.is_head(),
        reserved: entry.reserved,
        read_only: entry.read_only,
        origin: entry.origin,
        created: SystemTime::UNIX_EPOCH + Duration::from_secs(entry.created),
        used_bytes: state.geometry.bytes(places),
        open: state.is_open(entry.uuid),
    }
}

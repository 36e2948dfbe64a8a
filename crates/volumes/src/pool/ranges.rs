//! Listing what a volume holds, and how two differ, from the maps alone.

use std::ops::Range;
use std::thread;

use uuid::Uuid;

use super::Pool;
use crate::error::Error;
use crate::geometry::{overlap, runs};
use crate::state::State;
use crate::tree::View;

const CLUSTERS_PER_LOCK: usize = 256;

/// Bytes in which one volume or snapshot may differ from another.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The bytes.
    pub range: Range<u64>,
    /// The second of the two has no data there, and reads as zeros.
    pub zeroed: bool,
}

/// The changes so far.
struct Listing {
    changes: Vec<Change>,
    from: Option<Uuid>,
    to: Uuid,
    rest: Range<u64>,
    limit: usize,
}

impl Pool {
    /// The ranges of a volume or snapshot that hold data, as [`changes`](Self::changes) lists them.
    pub fn allocated(
        &self,
        volume: Uuid,
        offset_bytes: u64,
        limit: usize,
    ) -> Result<Vec<Range<u64>>, Error> {
        let changes = self.compare(None, volume, offset_bytes..u64::MAX, limit)?;
        Ok(changes.into_iter().map(|change| change.range).collect())
    }

    /// The ranges of `to` that were written or zeroed since `from`, to the nearest 4 KiB. They may be
    /// any two volumes or snapshots: everywhere else they read alike.
    ///
    /// It gives the first `limit` ranges from `offset_bytes` on, in order. If there are as many, go
    /// on from the end of the last. It reads no data, and takes time in proportion to the maps.
    pub fn changes(
        &self,
        from: Uuid,
        to: Uuid,
        offset_bytes: u64,
        limit: usize,
    ) -> Result<Vec<Change>, Error> {
        self.compare(Some(from), to, offset_bytes..u64::MAX, limit)
    }

    pub(super) fn compare(
        &self,
        from: Option<Uuid>,
        to: Uuid,
        rest: Range<u64>,
        limit: usize,
    ) -> Result<Vec<Change>, Error> {
        let mut listing = Listing { changes: Vec::new(), from, to, rest, limit };
        while listing.advance(&self.shared().lock())? {
            thread::yield_now();
        }
        listing.changes.truncate(limit);
        Ok(listing.changes)
    }
}

impl Listing {
    /// Looks at a few clusters, and returns whether to go on.
    fn advance(&mut self, state: &State) -> Result<bool, Error> {
        let geometry = state.geometry;
        let to = state.catalog.get(self.to)?;
        let from =
            self.from.map(|uuid| state.catalog.get(uuid)).transpose()?.map(|entry| entry.view);
        self.rest.end = self.rest.end.min(to.size_bytes);
        for _ in 0..CLUSTERS_PER_LOCK {
            let is_complete = |last: &Change| last.range.end < self.rest.start;
            let is_full = self.changes.len() > self.limit
                || self.changes.len() == self.limit && self.changes.last().is_none_or(is_complete);
            if is_full || self.rest.is_empty() {
                return Ok(false);
            }
            let next = |view| state.tree.next_cluster(view, geometry.cluster(self.rest.start));
            let Some(cluster) = [Some(to.view), from].into_iter().flatten().filter_map(next).min()
            else {
                return Ok(false);
            };
            let old = from.map_or([0; 32], |view| places(state, view, cluster));
            let new = places(state, to.view, cluster);
            for (piece, (old, new)) in (0..).zip(old.into_iter().zip(new)) {
                if old != new {
                    self.add(geometry.range_of(cluster, piece..piece + 1), new == 0);
                }
            }
            self.rest.start = geometry.range(cluster).end;
        }
        Ok(true)
    }

    fn add(&mut self, range: Range<u64>, zeroed: bool) {
        let range = overlap(&range, &self.rest);
        match self.changes.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.range.end == range.start && last.zeroed == zeroed => {
                last.range.end = range.end;
            }
            _ => self.changes.push(Change { range, zeroed }),
        }
    }
}

/// The place of each piece of a cluster, or zero.
fn places(state: &State, view: View, cluster: u32) -> [u32; 32] {
    let mut places = [0; 32];
    state.tree.resolve(view, cluster, state.geometry.all(), |place, pieces| {
        runs(pieces).for_each(|run| places[run.start as usize..run.end as usize].fill(place));
    });
    places
}

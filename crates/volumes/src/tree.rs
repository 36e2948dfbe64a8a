//! The branches that volumes and snapshots are views of.
//!
//! A volume is the *head* of a branch, and writes in that branch's latest epoch. A snapshot ends the
//! epoch, and is a *point* from which the versions up to that epoch are seen. A clone is a new
//! branch that forks at such a point. So neither copies anything.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use uuid::Uuid;

use crate::map::{Map, Version};

/// Sees a branch's versions up to an epoch, and behind them what the branch forked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(crate) branch: u64,
    pub(crate) epoch: u32,
}

impl View {
    /// The epoch of a view that sees every version.
    pub(crate) const HEAD: u32 = u32::MAX;
    /// The last epoch that a point can have.
    pub(crate) const LAST_POINT: u32 = u32::MAX - 2;

    pub(crate) fn head(branch: u64) -> Self {
        Self { branch, epoch: Self::HEAD }
    }

    pub(crate) fn is_head(self) -> bool {
        self.epoch == Self::HEAD
    }
}

/// What looks at a branch from the end of one epoch.
#[derive(Debug, Default)]
pub(crate) struct Point {
    pub(crate) snapshot: Option<Uuid>,
    pub(crate) children: BTreeSet<u64>,
}

impl Point {
    /// Its snapshot is gone, so it keeps only what its children have not overwritten.
    pub(crate) fn is_bare(&self) -> bool {
        self.snapshot.is_none() && !self.children.is_empty()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Branch {
    /// Its epoch is below all of this branch's own.
    pub(crate) parent: Option<View>,
    /// The journal has said what its parent is.
    pub(crate) declared: bool,
    pub(crate) map: Map,
    /// The epoch of new versions. No version has a later one.
    pub(crate) epoch: u32,
    /// No version has an earlier epoch.
    pub(crate) oldest: Option<u32>,
    pub(crate) has_head: bool,
    pub(crate) points: BTreeMap<u32, Point>,
    bare_points: usize,
    /// How many places the versions of each epoch have.
    places: BTreeMap<u32, u32>,
    /// The clusters that its head is sure to be able to write.
    reserved: u32,
    /// As many of those as it has no place for yet.
    owed: u32,
    /// The journal's mark after its last change.
    pub(crate) logged: u64,
}

impl Branch {
    /// Versions up to this epoch are seen from a point, and must not change.
    pub(crate) fn frozen(&self) -> u32 {
        self.frozen_before(View::HEAD)
    }

    fn frozen_before(&self, epoch: u32) -> u32 {
        let point = self.points.range(..epoch).next_back().map(|(&epoch, _)| epoch);
        point.or(self.parent.map(|parent| parent.epoch)).unwrap_or(0)
    }

    /// The version that a write to a cluster changes, which may be a new one.
    pub(crate) fn writable(&self, cluster: u32) -> Version {
        let newest = self.map.versions(cluster, View::HEAD).next();
        let own = newest.filter(|version| version.epoch > self.frozen());
        own.copied().unwrap_or(Version::empty(cluster, self.epoch))
    }

    /// The places that were taken up to an epoch, and since the point before it.
    pub(crate) fn places_of(&self, epoch: u32) -> u32 {
        let frozen = self.frozen_before(epoch);
        let counts = self.places.range(..=epoch).rev().take_while(|(epoch, _)| **epoch > frozen);
        counts.map(|(_, count)| count).sum()
    }

    pub(crate) fn reserved(&self) -> u32 {
        self.reserved
    }

    pub(crate) fn owed(&self) -> u32 {
        self.owed
    }

    pub(crate) fn has_bare_point(&self) -> bool {
        self.bare_points > 0
    }

    fn put(&mut self, version: Version) -> Option<Version> {
        self.epoch = self.epoch.max(version.epoch);
        self.oldest = Some(self.oldest.unwrap_or(u32::MAX).min(version.epoch));
        self.map.put(version)
    }

    fn count(&mut self, epoch: u32, change: i32) {
        let count = self.places.entry(epoch).or_default();
        *count = count.strict_add_signed(change);
        if *count == 0 {
            self.places.remove(&epoch);
        }
    }

    /// Brings what is owed to it up to date, in `total` too.
    fn reckon(&mut self, total: &mut u64) {
        *total -= u64::from(self.owed);
        self.owed = match self.reserved {
            0 => 0,
            reserved => reserved.saturating_sub(self.places_of(View::HEAD)),
        };
        *total += u64::from(self.owed);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Tree {
    pub(crate) branches: BTreeMap<u64, Branch>,
    /// The versions that have a place.
    pub(crate) placed: u64,
    /// The versions that only hide others.
    pub(crate) blank: u64,
    /// The places that reserved volumes have yet to take.
    pub(crate) owed: u64,
}

impl Tree {
    pub(crate) fn branch(&self, id: u64) -> &Branch {
        &self.branches[&id]
    }

    pub(crate) fn branch_mut(&mut self, id: u64) -> &mut Branch {
        self.branches.get_mut(&id).expect("a branch outlasts its views")
    }

    /// Makes a branch with a head.
    pub(crate) fn fork(&mut self, parent: Option<View>) -> u64 {
        let id = self.branches.last_key_value().map_or(1, |(id, _)| id + 1);
        let epoch = parent.map_or(0, |parent| parent.epoch) + 1;
        let branch = Branch { parent, declared: true, epoch, has_head: true, ..Branch::default() };
        self.branches.insert(id, branch);
        if let Some(parent) = parent {
            self.edit_point(parent, |point| _ = point.children.insert(id));
        }
        id
    }

    /// Sets a version, or removes it if it is empty. Returns what was there.
    pub(crate) fn put(&mut self, id: u64, version: Version) -> Version {
        let branch = self.branches.entry(id).or_default();
        let old = branch.put(version).unwrap_or_default();
        let is_blank = |version: &Version| version.place == 0 && version.zero != 0;
        self.blank = self.blank + u64::from(is_blank(&version)) - u64::from(is_blank(&old));
        let change = i32::from(version.place != 0) - i32::from(old.place != 0);
        if change != 0 {
            self.placed = self.placed.strict_add_signed(change.into());
            branch.count(version.epoch, change);
            branch.reckon(&mut self.owed);
        }
        old
    }

    /// Moves a few versions to another branch. Returns whether there were any, or `None` if one of
    /// them was there already.
    pub(crate) fn move_some(&mut self, from: u64, to: u64) -> Option<bool> {
        let Some(leaf) = self.branch_mut(from).map.pop_leaf() else { return Some(false) };
        let branch = self.branch_mut(to);
        for version in leaf {
            if branch.put(version).is_some() {
                return None;
            }
            branch.count(version.epoch, i32::from(version.place != 0));
        }
        Some(true)
    }

    pub(crate) fn reserve(&mut self, id: u64, clusters: u32) {
        let branch = self.branches.get_mut(&id).expect("a branch outlasts its views");
        branch.reserved = clusters;
        branch.reckon(&mut self.owed);
    }

    /// Changes a point, which exists for as long as anything looks from it.
    pub(crate) fn edit_point(&mut self, at: View, edit: impl FnOnce(&mut Point)) {
        let branch = self.branches.get_mut(&at.branch).expect("a branch outlasts its views");
        let point = branch.points.entry(at.epoch).or_default();
        branch.bare_points -= usize::from(point.is_bare());
        edit(point);
        branch.bare_points += usize::from(point.is_bare());
        if point.snapshot.is_none() && point.children.is_empty() {
            branch.points.remove(&at.epoch);
        }
        branch.epoch = branch.epoch.max(at.epoch + 1);
        branch.reckon(&mut self.owed);
    }

    /// Forgets every head, point and reservation.
    pub(crate) fn unlink(&mut self) {
        self.owed = 0;
        for branch in self.branches.values_mut() {
            branch.has_head = false;
            branch.points.clear();
            branch.bare_points = 0;
            branch.reserved = 0;
            branch.owed = 0;
        }
    }

    /// The branch that this one forked from, if the snapshot at that point is gone.
    pub(crate) fn bare_parent(&self, id: u64) -> Option<u64> {
        let parent = self.branch(id).parent?;
        let point = self.branch(parent.branch).points.get(&parent.epoch)?;
        point.is_bare().then_some(parent.branch)
    }

    /// The maps that a view sees, each with the last epoch that it sees of it.
    fn chain(&self, view: View) -> impl Iterator<Item = (&Map, u32)> {
        let mut next = Some(view);
        iter::from_fn(move || {
            let View { branch, epoch } = next?;
            let branch = self.branch(branch);
            // While a branch adopts its parent, it has points below its fork.
            next = branch.parent.map(|parent| View { epoch: parent.epoch.min(epoch), ..parent });
            Some((&branch.map, epoch))
        })
    }

    /// Tells `found` each place that holds some of the `wanted` pieces, and which. Returns all that
    /// were found. The rest read as zeros.
    pub(crate) fn resolve(
        &self,
        view: View,
        cluster: u32,
        mut wanted: u32,
        mut found: impl FnMut(u32, u32),
    ) -> u32 {
        let mut all_found = 0;
        for (map, epoch) in self.chain(view) {
            for version in map.versions(cluster, epoch) {
                if version.valid & wanted != 0 {
                    found(version.place, version.valid & wanted);
                    all_found |= version.valid & wanted;
                }
                wanted &= !version.cover();
                if wanted == 0 {
                    return all_found;
                }
            }
        }
        all_found
    }

    /// Which of the `wanted` pieces would hold data without this version.
    pub(crate) fn beneath(&self, branch: u64, version: &Version, wanted: u32) -> u32 {
        self.resolve(View { branch, epoch: version.epoch - 1 }, version.cluster, wanted, |_, _| {})
    }

    /// The first cluster from this one on in which a view may have data.
    pub(crate) fn next_cluster(&self, view: View, cluster: u32) -> Option<u32> {
        self.chain(view).filter_map(|(map, _)| map.next_cluster(cluster)).min()
    }
}

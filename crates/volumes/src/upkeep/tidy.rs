//! Finding the parts of a cluster's versions that nothing sees.

use std::ops::Range;

use crate::map::Version;
use crate::state::State;
use crate::tree::{Branch, View};

/// Clones of clones beyond this depth are taken to see everything.
const MOST_DEPTH: u32 = 32;

/// Drops what nothing sees of a cluster in a branch. Adds to `work` what that took.
pub(super) fn tidy(state: &mut State, id: u64, cluster: u32, work: &mut usize) {
    let mut changed = Vec::new();
    let mut walk = Walk { state, cluster, work, met_unsettled: false };
    walk.versions(id, 0, &mut |version, wanted| {
        let mut kept = *version;
        if version.valid & wanted == 0 && !state.traffic.is_filling(version.place) {
            kept.place = 0;
            kept.valid = 0;
        }
        kept.zero &= wanted;
        if kept != *version || kept.zero != 0 {
            changed.push((*version, kept));
        }
    });
    if walk.met_unsettled {
        state.covered(id, cluster);
    }
    // The oldest goes first, so that no crash uncovers it.
    for (version, mut kept) in changed.into_iter().rev() {
        kept.zero = state.tree.beneath(id, &kept, kept.zero);
        if kept != version {
            state.store(id, kept);
        }
    }
}

/// The newest two versions of a cluster, the newer first, that no point lies between.
pub(super) fn mergeable(branch: &Branch, cluster: u32) -> Option<[Version; 2]> {
    let mut versions = branch.map.versions(cluster, View::HEAD);
    let mut newer = *versions.next()?;
    for &older in versions {
        if branch.points.range(older.epoch..newer.epoch).next().is_none() {
            return Some([newer, older]);
        }
        newer = older;
    }
    None
}

struct Walk<'a> {
    state: &'a State,
    cluster: u32,
    work: &'a mut usize,
    /// Less may be seen once the journal is settled.
    met_unsettled: bool,
}

impl Walk<'_> {
    /// Visits each version of a branch with the pieces that some view looks for in it. Returns those
    /// that views look for in the branch's parent.
    fn versions(&mut self, id: u64, depth: u32, visit: &mut dyn FnMut(&Version, u32)) -> u32 {
        let branch = self.state.tree.branch(id);
        let mut wanted = if branch.has_head { self.state.geometry.all() } else { 0 };
        let mut end = View::HEAD;
        for version in branch.map.versions(self.cluster, View::HEAD) {
            wanted = self.points(branch, version.epoch..end, depth, wanted);
            visit(version, wanted);
            // A power cut may undo a write that is not settled, and show what it hid.
            let unsettled = self.state.settling.unsettled(version.place);
            self.met_unsettled |= unsettled != 0;
            wanted &= !(version.valid & !unsettled | version.zero);
            end = version.epoch;
        }
        if depth == 0 { 0 } else { self.points(branch, 0..end, depth, wanted) }
    }

    /// Adds to `wanted` what is looked for from the points of some epochs.
    fn points(&mut self, branch: &Branch, epochs: Range<u32>, depth: u32, mut wanted: u32) -> u32 {
        let all = self.state.geometry.all();
        *self.work += 1;
        for (_, point) in branch.points.range(epochs) {
            if point.snapshot.is_some() || depth == MOST_DEPTH {
                return all;
            }
            for &child in &point.children {
                if wanted == all {
                    return all;
                }
                wanted |= self.versions(child, depth + 1, &mut |_, _| {});
            }
        }
        wanted
    }
}

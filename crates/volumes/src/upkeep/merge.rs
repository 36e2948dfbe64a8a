//! Making one version of two that no point lies between.
//!
//! Whichever has fewer pieces that are seen is copied into the other's place, where nothing looks
//! for those pieces. So a merge needs no free place, and a crash at any step changes nothing.

use longbus_block::{Error, OpKind};

use super::tidy::{mergeable, tidy};
use super::write_journal;
use crate::format::record::Record;
use crate::geometry::{Geometry, runs};
use crate::map::Version;
use crate::port::{self, Barrier, Port};
use crate::state::{Shared, State, Topic};

struct Merge {
    older: Version,
    merged: Version,
    /// The place that is given up, or zero.
    from: u32,
    /// The pieces that are copied from it.
    pieces: u32,
    failed: bool,
}

/// Merges two versions of each of some clusters. Returns those that have more to merge.
pub(super) async fn run(
    port: &Port,
    shared: &Shared,
    id: u64,
    clusters: &[u32],
) -> Result<Vec<u32>, Error> {
    let geometry = shared.lock().geometry;
    shared.lock().traffic.fenced.extend(clusters.iter().map(|&cluster| (id, cluster)));
    let is_quiet = |state: &mut State| {
        let is_claimed = |&cluster: &u32| state.traffic.is_claimed(id, &geometry.range(cluster));
        (!clusters.iter().any(is_claimed)).then_some(())
    };
    shared.until(&[Topic::Claims], is_quiet).await?;
    let mut merges = loop {
        let planned = plan(&shared.lock(), id, clusters);
        match planned {
            Some(merges) => break merges,
            None => shared.settle().await?,
        }
    };
    if copy(port, geometry, &mut merges).await? {
        port.flush(Barrier::AfterCopy).await?;
    }
    merges.retain(|merge| !merge.failed);
    let switch = |state: &mut State| {
        state.admits_records().then(|| merges.iter().for_each(|merge| merge.switch(state, id)))
    };
    shared.until(&[Topic::Progress], switch).await?;
    write_journal(port, shared).await?;

    let mut state = shared.lock();
    state.traffic.fenced.clear();
    state.waiters.notify(Topic::Claims);
    let merged = merges.iter().map(|merge| merge.merged.cluster);
    Ok(merged.filter(|&cluster| mergeable(state.tree.branch(id), cluster).is_some()).collect())
}

/// Gives `None` if one of the versions is not settled, since a restart could still change that.
fn plan(state: &State, id: u64, clusters: &[u32]) -> Option<Vec<Merge>> {
    let pairs = clusters.iter().filter_map(|&cluster| mergeable(state.tree.branch(id), cluster));
    let is_settled =
        |pair: &[Version; 2]| pair.iter().all(|it| state.settling.unsettled(it.place) == 0);
    pairs.map(|pair| is_settled(&pair).then(|| Merge::new(pair))).collect()
}

/// Returns whether anything was written.
async fn copy(port: &Port, geometry: Geometry, merges: &mut [Merge]) -> Result<bool, Error> {
    let copies = merges
        .iter()
        .enumerate()
        .flat_map(|(at, merge)| runs(merge.pieces).map(move |run| (at, run)));
    let copies: Vec<_> = copies.collect();
    let sources: Vec<_> =
        copies.iter().map(|(at, run)| geometry.range_of(merges[*at].from, run.clone())).collect();
    let mut writes = Vec::new();
    let mut owners = Vec::new();
    for ((at, run), read) in copies.into_iter().zip(port.read_all(&sources).await?) {
        let merge = &mut merges[at];
        merge.failed |= read.result.is_err();
        if !merge.failed {
            let offset = geometry.range_of(merge.merged.place, run).start;
            writes.push(port::transfer(OpKind::Write, offset, read.op.data));
            owners.push(at);
        }
    }
    for (&at, written) in owners.iter().zip(port.run_all(writes).await) {
        merges[at].failed |= written.result.is_err();
    }
    let failed = merges.iter().filter(|merge| merge.failed).count();
    if failed > 0 {
        tracing::warn!(
            "{failed} clusters of a deleted snapshot cannot be copied, so they keep their space"
        );
    }
    Ok(!owners.is_empty())
}

impl Merge {
    fn new([newer, older]: [Version; 2]) -> Self {
        let seen = older.valid & !newer.cover();
        let (place, from, pieces) = match seen.count_ones() >= newer.valid.count_ones().max(1) {
            true => (older.place, newer.place, newer.valid),
            false => (newer.place, older.place, seen),
        };
        let valid = newer.valid | seen;
        let merged = Version { place, valid, zero: (newer.zero | older.zero) & !valid, ..newer };
        Self { older, merged, from, pieces, failed: false }
    }

    fn switch(&self, state: &mut State, id: u64) {
        let gone = Version::empty(self.older.cluster, self.older.epoch);
        state.tree.put(id, gone);
        state.tree.put(id, self.merged);
        let mark = state.log(&[Record::Version(id, gone), Record::Version(id, self.merged)]);
        state.tree.branch_mut(id).logged = mark;
        state.retire(self.from);
        tidy(state, id, self.merged.cluster, &mut 0);
    }
}

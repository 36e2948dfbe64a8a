//! Undoing what a crash left unfinished.

use std::collections::{BTreeMap, HashMap};

use super::replay::{Tail, link};
use crate::error::Error;
use crate::format::record::Record;
use crate::format::sum;
use crate::geometry::{PIECE, runs};
use crate::map::Version;
use crate::port::Port;
use crate::state::State;

const READS_AT_ONCE: usize = 128;

/// Unmaps each unsettled piece whose data did not reach the disk, and removes each unsettled
/// snapshot. Returns how many pieces that was. The records for it are appended, and not written.
pub(crate) async fn drop_unfinished(
    port: &Port,
    state: &mut State,
    tail: Tail,
) -> Result<u64, Error> {
    let lost = find_lost(port, state, &tail).await?;
    tail.retire_freed(state);
    let mut hit = Vec::new();
    if !lost.is_empty() {
        for (&id, branch) in &state.tree.branches {
            let lost_of = |it: &Version| Some((id, *it, lost.get(&it.place)? & it.valid));
            hit.extend(branch.map.from(0).filter_map(lost_of).filter(|hit| hit.2 != 0));
        }
    }
    for &(id, version, pieces) in &hit {
        let valid = version.valid & !pieces;
        state.store(
            id,
            Version { valid, place: if valid == 0 { 0 } else { version.place }, ..version },
        );
    }
    for &(_, uuid) in &tail.snapshots {
        if state.catalog.remove(uuid).is_some() {
            state.log(&[Record::Remove(uuid)]);
        }
    }
    if !tail.snapshots.is_empty() {
        link(state).map_err(Error::damaged)?;
    }
    Ok(hit.iter().map(|hit| u64::from(hit.2.count_ones())).sum())
}

/// By place, the pieces that hold nothing that was written to them.
async fn find_lost(port: &Port, state: &State, tail: &Tail) -> Result<HashMap<u32, u32>, Error> {
    let mut masks = BTreeMap::<u32, u32>::new();
    for &(place, piece) in tail.filled.keys() {
        if place < state.space.places() && state.space.is_taken(place) {
            *masks.entry(place).or_default() |= 1 << piece;
        }
    }
    let reads: Vec<_> =
        masks.iter().flat_map(|(&place, &mask)| runs(mask).map(move |run| (place, run))).collect();
    let mut lost = HashMap::new();
    for reads in reads.chunks(READS_AT_ONCE) {
        let ranges: Vec<_> =
            reads.iter().map(|(place, run)| state.geometry.range_of(*place, run.clone())).collect();
        for ((place, run), done) in reads.iter().zip(port.read_all(&ranges).await?) {
            done.result?;
            for (piece, bytes) in run.clone().zip(done.op.data.buffers()[0].chunks(PIECE)) {
                if !tail.filled[&(*place, piece)].1.contains(&sum(bytes)) {
                    *lost.entry(*place).or_default() |= 1 << piece;
                }
            }
        }
    }
    Ok(lost)
}

//! What each sector of each volume may hold.

use std::collections::BTreeMap;

use super::disk::{Crash, SECTOR};

/// Names a change, in the order of their submission.
pub(super) type Stamp = u32;
pub(super) type Model = BTreeMap<String, Object>;
/// By name, what a pool's volumes hold: each sector's stamp, or zero.
pub(super) type Contents = BTreeMap<String, Vec<Stamp>>;

#[derive(Clone, Debug)]
pub(super) struct Object {
    pub(super) is_snapshot: bool,
    pub(super) reserved: bool,
    pub(super) block_sectors: usize,
    pub(super) sectors: Vec<History>,
}

#[derive(Clone, Debug)]
pub(super) struct History {
    /// Each change, and what it stores: its stamp, or zero.
    pub(super) changes: Vec<(Stamp, Stamp)>,
    /// The last that has succeeded, and the last of those that was flushed.
    pub(super) completed: usize,
    pub(super) flushed: usize,
}

impl History {
    pub(super) fn of(value: Stamp) -> Self {
        Self { changes: vec![(0, value)], completed: 0, flushed: 0 }
    }

    /// The last change from `first` on that stores this.
    pub(super) fn find(&self, first: usize, value: Stamp) -> Option<usize> {
        self.changes[first..].iter().rposition(|change| change.1 == value).map(|at| first + at)
    }
}

impl Object {
    pub(super) fn set(&mut self, values: &[Stamp]) {
        self.sectors = values.iter().copied().map(History::of).collect();
    }
}

/// Whether a pool may hold this after a crash.
pub(super) fn allows(model: &Model, found: &Contents, crash: Crash) -> Result<(), String> {
    if !model.keys().eq(found.keys()) {
        return Err(format!("it has {:?}, not {:?}", found.keys(), model.keys()));
    }
    for ((name, object), values) in model.iter().zip(found.values()) {
        if values.len() != object.sectors.len() {
            return Err(format!(
                "{name} has {} sectors, not {}",
                values.len(),
                object.sectors.len()
            ));
        }
        for (sector, (history, &value)) in object.sectors.iter().zip(values).enumerate() {
            let first = if crash == Crash::Kill { history.completed } else { history.flushed };
            if history.find(first, value).is_none() {
                return Err(format!("sector {sector} of {name} holds {value}, after {history:?}"));
            }
        }
    }
    Ok(())
}

/// What a write stores in a sector.
pub(super) fn pattern(stamp: Stamp, sector: usize) -> Vec<u8> {
    (u64::from(stamp) | (sector as u64) << 32).to_le_bytes().repeat(SECTOR / 8)
}

/// The stamp in a sector, or one that no write has.
pub(super) fn stamp_in(bytes: &[u8], sector: usize) -> Stamp {
    let word =
        |at: usize| u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
    let is_in_place = word(4) as usize == if word(0) == 0 { 0 } else { sector };
    if is_in_place && bytes[8..] == bytes[..SECTOR - 8] { word(0) } else { Stamp::MAX }
}

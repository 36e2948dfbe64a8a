//! Ranges of a disk that a fused pair has to itself.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::model::lock;

/// While no range is locked, a write pays one load for this.
#[derive(Default)]
pub(crate) struct PairLocks {
    any: AtomicBool,
    /// Each range, and whether somebody has waited for it.
    held: Mutex<Vec<(Range<u64>, bool)>>,
}

impl PairLocks {
    /// Locks `range` unless part of it is locked. Changes that have begun are not waited for.
    pub fn try_lock(&self, range: Range<u64>) -> bool {
        let mut held = lock(&self.held);
        let free = !mark_overlaps(&mut held, &range);
        if free {
            held.push((range, false));
            self.any.store(true, Ordering::Release);
        }
        free
    }

    /// Unlocks the range that starts at `start`. Returns whether somebody has waited for it.
    pub fn unlock(&self, start: u64) -> bool {
        let mut held = lock(&self.held);
        let wanted =
            held.extract_if(.., |(range, _)| range.start == start).any(|(_, wanted)| wanted);
        self.any.store(!held.is_empty(), Ordering::Release);
        wanted
    }

    /// Whether a change to `range` has to wait.
    #[inline]
    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.any.load(Ordering::Acquire) && mark_overlaps(&mut lock(&self.held), &range)
    }
}

fn mark_overlaps(held: &mut [(Range<u64>, bool)], range: &Range<u64>) -> bool {
    let overlap =
        held.iter_mut().find(|(other, _)| other.start < range.end && range.start < other.end);
    overlap.map(|(_, wanted)| *wanted = true).is_some()
}

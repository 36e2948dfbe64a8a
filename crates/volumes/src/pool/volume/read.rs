//! Reading a volume.
//!
//! If most of the data lies in one stretch of the disk, that is read straight into the caller's
//! buffers, and the rest is laid over it.

use std::mem;
use std::ops::Range;

use longbus_block::{Error, Op, OpKind};
use longbus_memory::Buffers;

use super::channel::{Context, Next};
use crate::geometry::{Geometry, index, mask, overlap, runs, span};
use crate::state::{Phase, Topic};

/// Pieces of a place that are no further apart are read together.
const MOST_GAP: u32 = 8;

#[derive(Default)]
pub(super) struct Read {
    /// Present while it is in flight.
    era: Option<u64>,
    range: Range<u64>,
    sources: Vec<Source>,
    /// What the parts that have buffers of their own read. Each has its index and one as its tag.
    patches: Vec<Patch>,
}

/// Some pieces of a cluster. With place zero they read as zeros.
#[derive(Clone, Copy)]
struct Source {
    cluster: u32,
    place: u32,
    pieces: u32,
}

struct Patch {
    source: Source,
    /// The byte of the volume that `data` begins with.
    start: u64,
    data: Buffers,
}

impl Read {
    pub(super) fn step(&mut self, cx: &mut Context<'_>, result: Result<(), Error>) -> Next {
        if self.era.is_some() {
            return self.finish(cx, result);
        }
        if let Err(next) = self.resolve(cx) {
            return next;
        }
        let direct = self.direct_shift(cx);
        self.sources.retain(|source| source.place == 0 || Some(source.shift()) != direct);
        if let Err(error) = self.prepare_patches(cx) {
            return self.finish(cx, Err(error));
        }
        for (tag, patch) in (1..).zip(&mut self.patches) {
            let offset = shifted(cx.geometry, patch.start, patch.source.shift());
            let data = mem::take(&mut patch.data);
            cx.stack.submit(
                cx.request,
                0,
                Op::new(tag, OpKind::Read, offset, data.len() as u64, data),
            );
        }
        match direct {
            Some(shift) => {
                cx.stack.forward(cx.request, 0, shifted(cx.geometry, self.range.start, shift))
            }
            None if self.patches.is_empty() => return self.finish(cx, Ok(())),
            None => {}
        }
        Next::Parts
    }

    pub(super) fn part_done(&mut self, part: &mut Op) {
        if let Some(number) = part.tag.checked_sub(1) {
            self.patches[index(number)].data = mem::take(&mut part.data);
        }
    }

    fn resolve(&mut self, cx: &mut Context<'_>) -> Result<(), Next> {
        let shared = cx.shared;
        let state = &mut *shared.lock();
        if state.phase == Phase::Following {
            return Err(cx.wait(state, Topic::Progress));
        }
        let (range, entry) = cx.locate(state)?;
        if range.is_empty() {
            return Err(Next::Done(Ok(())));
        }
        self.sources.clear();
        for cluster in cx.geometry.clusters(&range) {
            let wanted = cx.geometry.touched(cluster, &range);
            let mut add = |place, pieces| self.sources.push(Source { cluster, place, pieces });
            let found = state.tree.resolve(entry.view, cluster, wanted, &mut add);
            if found != wanted {
                add(0, wanted & !found);
            }
        }
        self.range = range;
        self.era = Some(state.eras.enter());
        Ok(())
    }

    /// By how many clusters to shift the whole range to find most of it, if there is such a number.
    fn direct_shift(&self, cx: &Context<'_>) -> Option<i64> {
        if (self.range.start | self.range.end) & (cx.volume.unit_bytes - 1) != 0 {
            return None;
        }
        let placed = || self.sources.iter().filter(|source| source.place != 0);
        let shift = placed().max_by_key(|source| source.pieces.count_ones())?.shift();
        let direct = || placed().filter(|source| source.shift() == shift);
        let count = |source: &Source| source.pieces.count_ones();
        let is_most = 2 * direct().map(count).sum::<u32>() >= self.sources.iter().map(count).sum();
        // What lies between the pieces is then at least the volume's own clusters.
        (is_most && direct().count() == cx.geometry.clusters(&self.range).len()).then_some(shift)
    }

    fn prepare_patches(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        for source in self.sources.iter().filter(|source| source.place != 0) {
            let mut rest = source.pieces;
            while rest != 0 {
                let pieces = first_group(rest);
                rest &= !pieces;
                let range = cx.geometry.range_of(source.cluster, span(pieces));
                let data = cx.stack.scratch(index(range.end - range.start))?;
                self.patches.push(Patch {
                    source: Source { pieces, ..*source },
                    start: range.start,
                    data,
                });
            }
        }
        Ok(())
    }

    fn finish(&mut self, cx: &mut Context<'_>, result: Result<(), Error>) -> Next {
        self.era.take().inspect(|&era| cx.shared.lock().leave_era(era));
        let geometry = cx.geometry;
        let data = &mut cx.stack.op(cx.request).data;
        let whole = &self.range;
        let within =
            |range: &Range<u64>, start: u64| index(range.start - start)..index(range.end - start);
        if result.is_err() {
            // What lay between the volume's pieces may be another's old data.
            data.zero();
        } else {
            for source in self.sources.iter().filter(|source| source.place == 0) {
                for range in source.ranges(geometry, whole) {
                    data.slices_mut(within(&range, whole.start)).for_each(|bytes| bytes.fill(0));
                }
            }
            for patch in &self.patches {
                for range in patch.source.ranges(geometry, whole) {
                    let bytes = &patch.data.buffers()[0][within(&range, patch.start)];
                    data.write_at(index(range.start - whole.start), bytes);
                }
            }
        }
        self.patches.drain(..).for_each(|patch| cx.stack.recycle(patch.data));
        Next::Done(result)
    }
}

impl Source {
    fn shift(&self) -> i64 {
        i64::from(self.place) - i64::from(self.cluster)
    }

    /// The bytes of `whole` that it has.
    fn ranges(self, geometry: Geometry, whole: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        runs(self.pieces).map(move |run| overlap(&geometry.range_of(self.cluster, run), whole))
    }
}

fn shifted(geometry: Geometry, offset: u64, clusters: i64) -> u64 {
    offset.strict_add_signed(clusters * i64::from(geometry.cluster_bytes()))
}

/// The pieces of a mask up to its first wide gap.
fn first_group(pieces: u32) -> u32 {
    let mut end = pieces.trailing_zeros();
    for run in runs(pieces) {
        if run.start - end > MOST_GAP {
            break;
        }
        end = run.end;
    }
    pieces & mask(0..end)
}

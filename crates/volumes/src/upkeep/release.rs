//! Giving retired places back, to the disk below and then to the pool.

use longbus_block::Error;

use super::step;
use crate::layout::discard;
use crate::port::{self, Port};
use crate::state::{Shared, State, Topic};

const PLACES_PER_STEP: usize = 4096;
/// More would hold up the hosts' own use of the disk.
const DISCARDS_AT_ONCE: usize = 8;

pub(super) async fn run(port: &Port, shared: &Shared) -> Result<(), Error> {
    let is_due = |state: &mut State| {
        let first = state.retired.front().filter(|first| first.mark <= state.label.settled)?;
        Some(first.era)
    };
    let era = shared.until(&[Topic::Work], is_due).await?;
    shared.until(&[Topic::Era], |state| state.eras.has_reached(era).then_some(())).await?;
    let begin = |state: &mut State| {
        let due = state.retired.iter().take(PLACES_PER_STEP);
        let due =
            due.take_while(|it| it.mark <= state.label.settled && state.eras.has_reached(it.era));
        state.may_free().then(|| due.map(|retired| retired.place).collect())
    };
    step(shared, &[Topic::Work], begin, async |places| release(port, shared, places).await).await?;
    port::pause().await;
    Ok(())
}

async fn release(port: &Port, shared: &Shared, mut places: Vec<u32>) -> Result<(), Error> {
    let label = shared.lock().label.clone();
    if label.discard {
        places.sort_unstable();
        // The journal's own places keep their storage, so that a full file system cannot stop it.
        let data = &places[places.partition_point(|&place| place < label.first_data_place)..];
        let range = |run: &[u32]| {
            label.geometry.bytes(run[0])..label.geometry.range(run[run.len() - 1]).end
        };
        let ranges: Vec<_> = data.chunk_by(|one, next| one + 1 == *next).map(range).collect();
        for ranges in ranges.chunks(DISCARDS_AT_ONCE) {
            // Nothing reads a free place, so a failure only leaves the disk fuller.
            port.run_all(ranges.iter().map(|range| discard(&shared.disk, range)).collect()).await;
        }
    }
    let mut state = shared.lock();
    state.retired.drain(..places.len());
    places.into_iter().for_each(|place| state.space.release(place));
    Ok(())
}

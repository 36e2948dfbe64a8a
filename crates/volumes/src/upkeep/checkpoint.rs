//! Restating the pool in its journal, so that the journal can start there.
//!
//! Changes go on meanwhile. Each step records how far it got, so a restart resumes the checkpoint
//! instead of using room for another.

use longbus_block::Error;

use super::{step, write_journal};
use crate::format::record::{Checkpoint, Cursor, Record};
use crate::map::Version;
use crate::port::{self, Port};
use crate::state::{Shared, State, Topic};

/// The records that are appended without unlocking. The simulation has few to restate.
const RECORDS_PER_LOCK: usize = if cfg!(test) { 4 } else { 1024 };
const BLOCKS_PER_STEP: u64 = 64;

pub(super) async fn run(port: &Port, shared: &Shared) -> Result<(), Error> {
    let mut blocks = 0;
    let begin = |state: &mut State| {
        if !state.may_free() || state.sweeps.adopting {
            return None;
        }
        if state.checkpoint.is_none() && state.checkpoint_is_due() {
            state.seal();
            state.checkpoint =
                Some(Checkpoint { start: state.journal.next(), next: Cursor::Branch(0) });
        }
        state.checkpoint
    };
    let mut next = async |checkpoint| restate(port, shared, checkpoint, &mut blocks).await;
    while !step(shared, &[Topic::Work], begin, &mut next).await? {}
    Ok(())
}

/// Takes one step, and returns whether it was the last.
async fn restate(
    port: &Port,
    shared: &Shared,
    mut checkpoint: Checkpoint,
    blocks: &mut u64,
) -> Result<bool, Error> {
    if checkpoint.next == Cursor::Done {
        shared.lock().label.start = checkpoint.start;
        shared.settle().await?;
        let mut state = shared.lock();
        state.checkpoint = None;
        state.checkpoint_blocks = state.likely_checkpoint_blocks().max(*blocks);
        return Ok(true);
    }
    let enough = *blocks + BLOCKS_PER_STEP;
    while checkpoint.next != Cursor::Done && *blocks < enough {
        port::pause().await;
        let mut state = shared.lock();
        let mark = state.journal.mark();
        checkpoint.next = restate_some(&mut state, checkpoint.next);
        *blocks += state.log(&[Record::Checkpoint(checkpoint)]) - mark;
        state.checkpoint = Some(checkpoint);
    }
    write_journal(port, shared).await.map(|()| false)
}

fn restate_some(state: &mut State, cursor: Cursor) -> Cursor {
    let mut records = Vec::with_capacity(RECORDS_PER_LOCK);
    let branches = &state.tree.branches;
    let next = match cursor {
        Cursor::Branch(first) => {
            let mut rest = branches.range(first..);
            let some = rest.by_ref().take(RECORDS_PER_LOCK);
            records.extend(some.map(|(&id, branch)| Record::Branch(id, branch.parent)));
            rest.next().map_or(Cursor::Entry(uuid::Uuid::nil()), |(&id, _)| Cursor::Branch(id))
        }
        Cursor::Entry(first) => {
            let mut rest = state.catalog.entries().range(first..);
            let some = rest.by_ref().take(RECORDS_PER_LOCK / 4);
            records.extend(some.map(|(_, entry)| Record::Entry(entry.clone())));
            rest.next()
                .map_or(Cursor::Version { branch: 0, key: 0 }, |(&uuid, _)| Cursor::Entry(uuid))
        }
        Cursor::Version { branch: first, key } => {
            let mut rest = branches.range(first..).flat_map(|(&id, branch)| {
                branch
                    .map
                    .from(if id == first { key } else { 0 })
                    .map(move |version| (id, *version))
            });
            let some = rest.by_ref().take(RECORDS_PER_LOCK);
            records.extend(some.map(|(id, version)| Record::Version(id, version)));
            let cursor =
                |(branch, version): (u64, Version)| Cursor::Version { branch, key: version.key() };
            rest.next().map_or(Cursor::Done, cursor)
        }
        Cursor::Done => Cursor::Done,
    };
    records.chunks(1).for_each(|record| _ = state.log(record));
    next
}

//! Joining a branch whose volume is gone to the one child that continues it.
//!
//! Otherwise each rollback would leave one more branch for reads to look through, and a clone could
//! never merge with the deleted snapshot that it came from.

use std::mem;

use longbus_block::Error;

use super::{step, write_journal};
use crate::format::record::Record;
use crate::port::{self, Port};
use crate::state::{Shared, State, Topic};
use crate::tree::View;

const LEAVES_PER_LOCK: usize = 8;

/// Has a branch adopted, if it can be. Its versions after its last point must have been swept.
pub(super) async fn run(
    port: &Port,
    shared: &Shared,
    parent: u64,
    may_sweep: fn(&mut State) -> bool,
) -> Result<(), Error> {
    let begin = |state: &mut State| {
        let Some(child) = heir(state, parent) else { return Some(None) };
        let is_time = !state.controlled && state.checkpoint.is_none() && may_sweep(state);
        is_time.then(|| Some(hand_down(state, parent, child)))
    };
    let work = async |child: Option<u64>| match child {
        Some(_) => write_journal(port, shared).await.map(|()| child),
        None => Ok(None),
    };
    let Some(child) = step(shared, &[Topic::Work, Topic::Progress], begin, work).await? else {
        return Ok(());
    };
    while move_some(&mut shared.lock(), parent, child) {
        port::pause().await;
    }
    Ok(())
}

fn heir(state: &State, id: u64) -> Option<u64> {
    let branch = state.tree.branch(id);
    let (_, last) = branch.points.last_key_value()?;
    // If it is to be swept again, it may have lost a view since its sweep began.
    let is_swept = !branch.has_head && !state.sweeps.branches.contains(&id);
    last.children.first().copied().filter(|_| is_swept && last.children.len() == 1)
}

/// Moves the parent's points to the child, which sees the same from them.
fn hand_down(state: &mut State, parent: u64, child: u64) -> u64 {
    state.sweeps.adopting = true;
    state.log(&[Record::Adopt { parent, child }]);
    let epochs: Vec<u32> = state.tree.branch(parent).points.keys().copied().collect();
    for epoch in epochs {
        let mut moved = Default::default();
        state.tree.edit_point(View { branch: parent, epoch }, |point| moved = mem::take(point));
        moved.children.remove(&child);
        let view = View { branch: child, epoch };
        moved.snapshot.inspect(|&uuid| state.catalog.rebase(uuid, child));
        moved.children.iter().for_each(|&id| state.tree.branch_mut(id).parent = Some(view));
        state.tree.edit_point(view, |point| *point = moved);
    }
    child
}

/// Returns whether there is more to move.
fn move_some(state: &mut State, parent: u64, child: u64) -> bool {
    let tree = &mut state.tree;
    if (0..LEAVES_PER_LOCK).all(|_| tree.move_some(parent, child).expect("their epochs are apart"))
    {
        return true;
    }
    let grandparent = tree.branches.remove(&parent).and_then(|branch| branch.parent);
    tree.branch_mut(child).parent = grandparent;
    tree.reserve(child, tree.branch(child).reserved());
    if let Some(view) = grandparent {
        tree.edit_point(view, |point| {
            point.children.remove(&parent);
            point.children.insert(child);
        });
    }
    state.sweeps.adopting = false;
    state.sweep(child);
    false
}

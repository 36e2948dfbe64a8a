//! Going through a branch after something that saw it is gone.

use std::collections::BTreeSet;

use longbus_block::Error;

use super::tidy::{mergeable, tidy};
use super::{adopt, merge, step, write_journal};
use crate::format::record::Record;
use crate::port::{self, Port};
use crate::state::{Shared, State, Topic};

/// About how many versions are looked at without unlocking.
const WORK_PER_LOCK: usize = if cfg!(test) { 4 } else { 512 };
/// Merges share one flush.
const MERGES_AT_ONCE: usize = 64;
/// A sweep waits for so many retired places to become free.
const MOST_RETIRED: usize = 1 << 16;

enum Job {
    Branch(u64),
    Clusters(BTreeSet<(u64, u32)>),
}

pub(super) async fn run(port: &Port, shared: &Shared) -> Result<(), Error> {
    let next = |state: &mut State| {
        if !state.takes_changes() {
            return None;
        }
        let sweeps = &mut state.sweeps;
        let job = match sweeps.clusters.pop_front() {
            Some(clusters) => Some(Job::Clusters(clusters)),
            None => sweeps.branches.pop_last().map(Job::Branch),
        };
        sweeps.active = job.is_some();
        job
    };
    match shared.until(&[Topic::Work], next).await? {
        Job::Branch(id) => sweep_branch(port, shared, id).await?,
        Job::Clusters(mut clusters) => {
            while !clusters.is_empty() {
                slice(port, shared, |state| tidy_ancestors(state, &mut clusters)).await?;
            }
        }
    }
    let mut state = shared.lock();
    state.sweeps.active = false;
    state.waiters.notify(Topic::Progress);
    Ok(())
}

fn may_sweep(state: &mut State) -> bool {
    if !state.takes_changes() || !state.may_free() {
        return false;
    }
    if state.retired.len() >= MOST_RETIRED {
        state.starve();
        return false;
    }
    state.admits_records()
}

/// Changes the state once the pool has time and room for it, and writes the records.
async fn slice<T>(
    port: &Port,
    shared: &Shared,
    mut act: impl FnMut(&mut State) -> T,
) -> Result<T, Error> {
    let begin = |state: &mut State| {
        let before = state.journal.appended;
        may_sweep(state).then(|| (act(state), state.journal.appended != before))
    };
    let work = async |(outcome, has_records)| match has_records {
        true => write_journal(port, shared).await.map(|()| outcome),
        false => Ok(outcome),
    };
    let outcome = step(shared, &[Topic::Work, Topic::Progress], begin, work).await;
    port::pause().await;
    outcome
}

async fn sweep_branch(port: &Port, shared: &Shared, id: u64) -> Result<(), Error> {
    if !shared.lock().tree.branches.contains_key(&id) {
        return Ok(());
    }
    let mut cursor = Some(0);
    let mut merges = Vec::new();
    while let Some(first) = cursor {
        cursor = slice(port, shared, |state| tidy_from(state, id, first, &mut merges)).await?;
        while merges.len() >= MERGES_AT_ONCE || cursor.is_none() && !merges.is_empty() {
            let begin = |state: &mut State| may_sweep(state).then_some(());
            let work = async |()| merge::run(port, shared, id, &merges).await;
            merges = step(shared, &[Topic::Work, Topic::Progress], begin, work).await?;
        }
    }
    if !slice(port, shared, |state| prune(state, id)).await? {
        adopt::run(port, shared, id, may_sweep).await?;
    }
    Ok(())
}

/// Tidies some clusters, and notes those that have versions to merge. Returns where to go on.
fn tidy_from(state: &mut State, id: u64, mut first: u32, merges: &mut Vec<u32>) -> Option<u32> {
    let mut work = 0;
    while work < WORK_PER_LOCK && merges.len() < MERGES_AT_ONCE {
        let cluster = state.tree.branch(id).map.next_cluster(first)?;
        tidy(state, id, cluster, &mut work);
        merges.extend(mergeable(state.tree.branch(id), cluster).map(|_| cluster));
        first = cluster + 1;
    }
    Some(first)
}

fn tidy_ancestors(state: &mut State, clusters: &mut BTreeSet<(u64, u32)>) {
    let mut work = 0;
    while work < WORK_PER_LOCK
        && let Some((id, cluster)) = clusters.pop_last()
    {
        work += 1;
        if state.tree.branches.contains_key(&id) {
            tidy(state, id, cluster, &mut work);
            clusters.extend(state.tree.bare_parent(id).map(|parent| (parent, cluster)));
        }
    }
}

/// Removes a branch that has nothing left, and returns whether it did.
fn prune(state: &mut State, id: u64) -> bool {
    let branch = state.tree.branch(id);
    if branch.has_head || !branch.points.is_empty() || !branch.map.is_empty() {
        return false;
    }
    let parent = branch.parent;
    state.tree.branches.remove(&id);
    state.log(&[Record::Prune(id)]);
    if let Some(parent) = parent {
        state.leave_point(parent, |point| _ = point.children.remove(&id));
    }
    true
}

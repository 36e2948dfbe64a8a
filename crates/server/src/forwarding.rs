//! Disks that have moved, and that the flags or the file still declare at their old storage.
//!
//! The history of the old storage says where the disk went, and that of the new one lists the
//! names that still lead to it. Those end once a declaration has named the new storage itself, so
//! that an old path cannot come to mean a disk that its user has forgotten about.

use std::collections::BTreeSet;

use crate::config::Declaration;
use crate::disk::{Disk, Storage};
use crate::error::Error;
use crate::model::{Model, Object};
use crate::state::State;

/// A move points every earlier name at its destination, so only one that was cut short leaves a chain.
const MOST_HOPS: usize = 8;

/// What a declaration may go on calling `storage` after its disk has moved.
pub fn former_name(storage: &Storage) -> String {
    storage.location().unwrap_or_else(|| storage.to_string())
}

/// `to`, with those options of `from` that its kind has too and that it does not state itself.
pub fn with_options_of(from: &Storage, to: &Storage) -> Result<Storage, Error> {
    let mut storage = to.clone();
    let stated = to.options();
    for (option, value) in from.options() {
        let applies = to.class().options.contains(&option.as_str()) || option == "read_only";
        if applies && !stated.contains_key(&option) {
            storage.configure(&option, value, "".as_ref())?;
        }
    }
    Ok(storage)
}

/// A declared disk as it is after its move, if it has made one. `before` is the last declaration.
pub fn follow(disk: &Disk, before: &Model, state: &State) -> Option<Disk> {
    let left = disk.storage.location().map(|location| state.history(&location));
    let mut storage = match &left {
        Some(history) => history.as_ref()?.moved_to.clone()?,
        // Memory has no history, and is known only by its name.
        None => before.disk(&disk.name).ok()?.storage.clone(),
    };
    let mut history = state.history(&storage.location()?)?;
    for _ in 0..MOST_HOPS {
        let Some(next) = history.moved_to.clone() else { break };
        history = state.history(&next.location()?)?;
        storage = next;
    }
    if !history.former_names.contains(&former_name(&disk.storage)) {
        return None;
    }
    // With nothing else to go by, new storage at the old location is what the declaration means.
    if !before.disks().any(|it| it.storage.is_same(&storage))
        && let Some(identity) = left.flatten().and_then(|it| it.identity)
        && disk.storage.open(disk).is_ok_and(|open| open.differs_from(&identity).is_some())
    {
        return None;
    }
    Some(Disk {
        storage: with_options_of(&disk.storage, &storage).ok()?,
        block_bytes: disk.block_bytes.or(history.block_bytes),
        ..disk.clone()
    })
}

/// `declaration`, with each disk where it now is.
pub fn follow_all(declaration: &Declaration, before: &Model, state: &State) -> Declaration {
    let mut followed = declaration.clone();
    let named: BTreeSet<_> =
        declaration.model.disks().filter_map(|disk| disk.storage.location()).collect();
    for disk in declaration.model.disks() {
        let Some(moved) = follow(disk, before, state) else { continue };
        if moved.storage.location().is_none_or(|location| !named.contains(&location)) {
            tracing::warn!(
                "{:?} was moved to {:?}, which is served in its place; declare that instead",
                disk.storage.to_string(),
                moved.storage.to_string()
            );
            let moved = Object::Disk(moved);
            followed.model.set(&moved.key(), Some(moved));
        }
    }
    followed
}

/// Ends the former names of the storage that a declaration which is in force names itself.
pub fn retire_names(declaration: &Declaration, state: &State) {
    for location in declaration.model.disks().filter_map(|disk| disk.storage.location()) {
        if state.history(&location).is_some_and(|it| !it.former_names.is_empty())
            && let Err(error) = state.amend(&location, |history| history.former_names.clear())
        {
            tracing::warn!("earlier paths still lead to {location:?}: {error}");
        }
    }
}

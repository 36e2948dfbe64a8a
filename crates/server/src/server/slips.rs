//! Telling a mistake in the declaration, or disks that have swapped paths, from what is meant.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use crate::change::Plan;
use crate::config::Settled;
use crate::disk::Disk;
use crate::error::{Error, ErrorKind};
use crate::model::{Edited, Key, Model, Object, Respelled, Step};

pub const NOT_UP: ErrorKind = ErrorKind::System(io::ErrorKind::AddrNotAvailable);

pub fn refuse_retuning(steps: &[Step]) -> Result<(), Error> {
    let is_retuned = |step: &&Step| matches!((&step.old, &step.new), (Some(old @ Object::Transport(_)), Some(new)) if old != new);
    match steps.iter().find(is_retuned) {
        Some(Step { key, .. }) => Err(Error::invalid(format!(
            "the settings of {key} cannot change while it runs; restart to apply them"
        ))),
        None => Ok(()),
    }
}

/// Refuses to take offline what works, and to add anything broken but a disk or an address, which
/// may be yet to come.
pub fn refuse_breakage(plan: &Plan<'_>, offline: &BTreeMap<Key, Error>) -> Result<(), Error> {
    for step in plan.steps().iter().filter(|step| !offline.contains_key(&step.key)) {
        let Some(error) = plan.failures.get(&step.key) else { continue };
        let may_come = match step.key {
            Key::Disk(_) | Key::Pool(_) | Key::Namespace(..) => true,
            Key::Listener(..) => error.kind == NOT_UP,
            _ => false,
        };
        if step.old.is_some() {
            return Err(error.clone().at(format!("{} works, and would go offline", step.key)));
        }
        if !may_come {
            return Err(error.clone());
        }
    }
    Ok(())
}

/// Refuses to drop a subsystem's memory disk while a new subsystem gets one just like it. That is
/// what a mistyped name looks like, and undoing it would not bring the data back.
pub fn refuse_erasure(old: &Model, new: &Model) -> Result<(), Error> {
    let volatile = |model: &Model, other: &Model| -> BTreeMap<_, _> {
        let own = model.exports().filter(|(namespace, disk)| {
            disk.storage.is_volatile()
                && other.subsystem(&namespace.subsystem).is_err()
                && other.disk(&disk.name).is_err()
        });
        own.map(|(namespace, disk)| (disk.storage.to_string(), namespace.subsystem.clone()))
            .collect()
    };
    let added = volatile(new, old);
    match volatile(old, new).iter().find_map(|(disk, from)| Some((disk, from, added.get(disk)?))) {
        Some((disk, from, to)) => Err(Error::invalid(format!(
            "{to:?} would take the place of {from:?}, and what its {disk} holds would be lost; \
             correct the name, or remove the old subsystem before you add the new one"
        ))),
        None => Ok(()),
    }
}

/// A namespace or a listener that works, and gives way to one that cannot start. That is what a
/// mistyped path or address looks like.
pub struct Replacement {
    old: Key,
    pub new: Key,
    pub error: Error,
}

/// `declared` has what `edited` had to leave out, too.
pub fn replacements(
    old: &Model,
    edited: &Edited,
    declared: &Model,
    failures: &BTreeMap<Key, Error>,
    works: impl Fn(&Key) -> bool,
) -> Vec<Replacement> {
    let new = &edited.model;
    let is_in_both = |key: &Key| match (disk_of(old, key), disk_of(new, key)) {
        (Some(was), Some(is)) => was.storage.is_same(&is.storage) || was.uuid == is.uuid,
        _ => old.get(key).is_some() && new.get(key).is_some(),
    };
    let is_export = |key: &Key| matches!(key, Key::Namespace(..) | Key::Listener(..));
    let broken: Vec<_> =
        failures.iter().filter(|(key, _)| is_export(key) && !is_in_both(key)).collect();
    if broken.is_empty() && edited.clashes.is_empty() {
        return Vec::new();
    }
    let locations = |model: &Model| -> BTreeSet<_> {
        model.disks().filter_map(|it| it.storage.location()).collect()
    };
    let left_out = &locations(declared) - &locations(new);
    let replaced = |gone: Key| {
        let has_clashed = disk_of(old, &gone)
            .and_then(|it| it.storage.location())
            .is_some_and(|at| left_out.contains(&at));
        let clash = edited.clashes.iter().next_back().filter(|_| has_clashed);
        let takes_its_place = |(key, _): &&(&Key, &Error)| match (&gone, key) {
            (Key::Namespace(from, _), Key::Namespace(to, _))
            | (Key::Listener(_, from), Key::Listener(_, to)) => {
                from == to || old.subsystem(to).is_err() && new.subsystem(from).is_err()
            }
            _ => false,
        };
        let (key, error) = broken.iter().find(takes_its_place).copied().or(clash)?;
        let error = error.clone().at(format!("{gone} would give way to one that cannot start"));
        Some(Replacement { old: gone, new: key.clone(), error })
    };
    let gone = old
        .objects()
        .map(Object::key)
        .filter(|key| is_export(key) && !is_in_both(key) && works(key));
    gone.filter_map(replaced).collect()
}

fn disk_of<'a>(model: &'a Model, namespace: &Key) -> Option<&'a Disk> {
    model.disk(&model.namespace(namespace)?.disk).ok()
}

/// Takes back the replacement of namespaces, for a start: nobody is there to correct it, and their
/// hosts are waiting. A listener is not taken back, since its hosts go on trying.
pub fn undo(mut settled: Settled, before: &Model, replacements: Vec<Replacement>) -> Settled {
    for Replacement { old, new, error } in replacements {
        let (Some(namespace), Some(disk)) = (before.namespace(&old), disk_of(before, &old)) else {
            continue;
        };
        let mut model = settled.model.clone();
        if let Some(name) = disk_of(&model, &new)
            .map(|it| it.name.clone())
            .filter(|_| !settled.clashes.contains_key(&new))
        {
            model.set(&new, None);
            model.set(&Key::Disk(name), None);
        }
        let added = model
            .add(Object::Disk(disk.clone()))
            .and_then(|()| model.add(Object::Namespace(namespace.clone())));
        if added.is_ok() {
            settled.model = model;
            settled.clashes.insert(new, error);
        }
    }
    settled
}

/// Storage that is not where it was, and storage that is not what was expected there.
pub struct Strays {
    /// The location that each had, by its identity. Two that are alike cannot be told apart.
    missing: BTreeMap<String, Option<String>>,
    strangers: Vec<Disk>,
}

impl Strays {
    /// This may wait for storage.
    pub fn of(old: &Model, new: &Model, failures: &BTreeMap<Key, Error>) -> Self {
        let failure = |disk: &Disk| failures.get(&Key::Disk(disk.name.clone()));
        let fine: BTreeSet<_> =
            new.disks().filter(|it| failure(it).is_none()).map(|it| it.uuid).collect();
        let all: BTreeSet<_> = new.disks().map(|it| it.uuid).collect();
        let mut missing = BTreeMap::new();
        for disk in old.disks().filter(|it| !fine.contains(&it.uuid)) {
            // A snapshot has the identity of its origin, so one that is still in its place has not moved.
            if let Some(identity) = &disk.identity
                && (all.contains(&disk.uuid) || disk.storage.probe().is_err())
            {
                missing
                    .entry(identity.to_string())
                    .and_modify(|it| *it = None)
                    .or_insert(disk.storage.location());
            }
        }
        let is_stranger = |disk: &&Disk| match failure(disk) {
            Some(error) => error.kind == ErrorKind::Lost,
            None => disk.uuid.is_none() && !disk.storage.is_shared(),
        };
        let strangers =
            new.disks().filter(|it| !missing.is_empty() && it.storage.location().is_some());
        Self { strangers: strangers.filter(is_stranger).cloned().collect(), missing }
    }

    pub fn is_empty(&self) -> bool {
        self.strangers.is_empty()
    }

    /// Opens each stranger, to see whether it is one of the missing.
    pub fn recognise(&self) -> Respelled {
        let recognised = |disk: &Disk| {
            let identity = disk.storage.open(disk).ok()?.identity()?;
            Some((disk.storage.location()?, self.missing.get(&identity.to_string())?.clone()?))
        };
        self.strangers.iter().filter_map(recognised).filter(|(now, was)| now != was).collect()
    }
}

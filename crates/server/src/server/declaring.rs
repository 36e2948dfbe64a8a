//! Bringing a server in line with its flags and its file: at its start, and at a reload.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::Server;
use crate::change::{Circumstances, Plan};
use crate::config::{Declaration, Known, Settled};
use crate::current::Current;
use crate::disk::Disk;
use crate::error::{Error, ErrorKind};
use crate::lock;
use crate::model::{Edited, Key, Model, Object, Step};
use crate::state::{Record, Saved};

const NOT_UP: ErrorKind = ErrorKind::System(io::ErrorKind::AddrNotAvailable);
const IN_USE: ErrorKind = ErrorKind::System(io::ErrorKind::AddrInUse);
const NOT_THERE: ErrorKind = ErrorKind::System(io::ErrorKind::NotFound);

impl Server {
    /// Starts what was saved, with the edits that have been made to its declaration since. Without
    /// a `declaration` there are none.
    ///
    /// What cannot start is offline. But a mistake on the command line, whose subsystem is
    /// `flagged`, stops the start, since somebody is there to correct it.
    pub fn start(
        &self,
        declaration: Option<&Declaration>,
        flagged: Option<&str>,
    ) -> Result<(), Error> {
        let saved = self.state().saved();
        let settled = self.settle(declaration, &saved.declared, &saved.model, flagged, false)?;
        let mut edited = saved.model.edited(&saved.declared, &settled.model, &settled.respelled)?;
        edited.clashes.extend(settled.clashes);
        let circumstances = Circumstances { respelled: settled.respelled, ..Default::default() };
        let plan = self.plan(circumstances, |it| Ok(it.model.steps_to(&edited.model, [])))?;

        let listeners = || plan.steps().iter().filter(|it| matches!(it.key, Key::Listener(..)));
        let is_reachable = listeners().any(|step| !plan.failures.contains_key(&step.key));
        for (key, error) in &plan.failures {
            let is_declared = declaration.is_some() && edited.declared.get(key).is_some();
            let is_fatal = match key {
                Key::Listener(_, nqn) if error.kind == NOT_UP => {
                    is_declared && !is_reachable && flagged == Some(nqn)
                }
                Key::Listener(..) => is_declared || error.kind == IN_USE,
                Key::Namespace(nqn, _) if is_declared && flagged == Some(nqn) => {
                    !self.is_awaited(&edited.model, key, error)
                }
                Key::Transport(_) | Key::Mdns => is_declared,
                _ => false,
            };
            if is_fatal {
                return Err(error.clone());
            }
        }
        let was_served = |key: &Key| {
            let disk = saved.model.namespace(key).and_then(|it| saved.model.disk(&it.disk).ok());
            disk.is_some_and(|disk| disk.uuid.is_some())
        };
        refuse_replacement(&saved.model, &edited, &plan.failures, was_served)?;

        let mut record = Record { declared: Some(edited.declared.clone()), ..plan.record() };
        self.forget_rest(&saved, &edited.model, &mut record);
        plan.commit(record)?;
        self.set_declared(&mut lock(&self.declared), edited);
        Ok(())
    }

    /// Whether a namespace is offline in a way that only a running server can get over.
    fn is_awaited(&self, model: &Model, key: &Key, error: &Error) -> bool {
        let disk = model.namespace(key).and_then(|it| model.disk(&it.disk).ok());
        let history = disk.and_then(|it| self.state().history(&it.storage.location()?));
        let is_late = [NOT_THERE, ErrorKind::System(io::ErrorKind::TimedOut)].contains(&error.kind);
        error.kind == ErrorKind::Lost || (is_late && history.is_some())
    }

    /// Adds to `record` the removal of what was `saved` and is not in `model`.
    fn forget_rest(&self, saved: &Saved, model: &Model, record: &mut Record) {
        let keys = saved.model.objects().map(Object::key);
        record.remove.extend(keys.filter(|key| model.get(key).is_none()));
        let in_use: BTreeSet<_> = model.disks().filter_map(|it| it.storage.location()).collect();
        let unused =
            saved.histories.iter().filter(|(at, it)| it.fault.is_none() && !in_use.contains(*at));
        record.histories.extend(unused.map(|(location, _)| (location.clone(), None)));
    }

    /// Starts what another process serves, and returns what is to be saved once that has let go.
    /// What is `postponed` stays offline until a reload; what was `offline` there may be so here.
    pub fn take_over(
        &self,
        saved: Saved,
        circumstances: Circumstances,
        postponed: &BTreeSet<Key>,
        offline: &BTreeSet<Key>,
    ) -> Result<Record, Error> {
        let mut now = saved.model.clone();
        postponed.iter().for_each(|key| now.set(key, None));
        let plan = self.plan(circumstances, |current| Ok(current.model.steps_to(&now, [])))?;
        if let Some((_, error)) = plan.failures.iter().find(|(key, _)| !offline.contains(key)) {
            return Err(error.clone());
        }
        let record = plan.record();
        if let Some((_, error)) = plan.apply().into_iter().find(|(key, _)| !offline.contains(key)) {
            return Err(error);
        }
        *lock(&self.declared) = saved.declared;
        let mut current = self.current();
        for key in postponed {
            current.model.set(key, saved.model.get(key).cloned());
            current.offline.insert(key.clone(), Error::invalid("the old process still has it"));
        }
        Ok(record)
    }

    /// Applies the edits that lead to `declaration`, if given, and tries what is offline again.
    /// Returns what became of each object that this touched. If it fails, nothing has changed.
    pub fn reload(
        &self,
        declaration: Option<&Declaration>,
        flagged: Option<&str>,
    ) -> Result<Vec<String>, Error> {
        let mut before = lock(&self.declared);
        let served = self.current().model.clone();
        let Settled { model: after, respelled, clashes } =
            self.settle(declaration, &before, &served, flagged, true)?;
        let circumstances = Circumstances { respelled: respelled.clone(), ..Default::default() };
        let mut outcome = None;
        let plan = self.plan(circumstances, |Current { model, offline, .. }| {
            let edited = model.edited(&before, &after, &respelled)?;
            let steps = model.steps_to(&edited.model, offline.keys().cloned());
            refuse_retuning(&steps)?;
            outcome = Some((edited, model.clone(), offline.clone()));
            Ok(steps)
        })?;
        let (mut edited, old, offline) = outcome.expect("a plan has made its steps");
        edited.clashes.extend(clashes);
        refuse_breakage(&plan, &offline)?;
        refuse_replacement(&old, &edited, &plan.failures, |key| !offline.contains_key(key))?;

        let changes =
            plan.steps().iter().map(|it| format!("{} was {}", it.key, it.verb())).collect();
        let record = Record { declared: Some(edited.declared.clone()), ..plan.record() };
        plan.commit(record)?;
        if declaration.is_some() {
            self.set_declared(&mut before, edited);
        }
        Ok(changes)
    }

    fn settle(
        &self,
        declaration: Option<&Declaration>,
        before: &Model,
        served: &Model,
        flagged: Option<&str>,
        is_running: bool,
    ) -> Result<Settled, Error> {
        let Some(declaration) = declaration else {
            return Ok(Settled { model: before.clone(), ..Settled::default() });
        };
        // Exports on the command line are numbered in their order, unless a state folder knows them.
        let remembered = |nqn: &str, disk: &Disk| {
            let history = self.state().history(&disk.storage.location()?)?;
            history.numbers.get(nqn).copied().filter(|_| flagged != Some(nqn))
        };
        declaration.settle(&Known { before, served, is_running, remembered: &remembered })
    }

    fn set_declared(&self, declared: &mut Model, edited: Edited) {
        *declared = edited.declared;
        for (key, error) in &edited.clashes {
            tracing::error!("the declared {key} is offline: {error}");
        }
        self.current().clashes = edited.clashes;
    }
}

fn refuse_retuning(steps: &[Step]) -> Result<(), Error> {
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
fn refuse_breakage(plan: &Plan<'_>, offline: &BTreeMap<Key, Error>) -> Result<(), Error> {
    for step in plan.steps().iter().filter(|step| !offline.contains_key(&step.key)) {
        let Some(error) = plan.failures.get(&step.key) else { continue };
        let may_come = match step.key {
            Key::Disk(_) | Key::Namespace(..) => true,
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

/// Refuses edits that take away a namespace or a listener that `works`, and bring one that cannot
/// start. That is what a mistyped path or address looks like.
fn refuse_replacement(
    old: &Model,
    edited: &Edited,
    failures: &BTreeMap<Key, Error>,
    works: impl Fn(&Key) -> bool,
) -> Result<(), Error> {
    let new = &edited.model;
    let is_in_both = |key: &Key| match (old.namespace(key), new.namespace(key)) {
        (Some(was), Some(is)) => (old.disk(&was.disk).ok().zip(new.disk(&is.disk).ok()))
            .is_some_and(|(was, is)| was.storage.is_same(&is.storage) || was.uuid == is.uuid),
        _ => old.get(key).is_some() && new.get(key).is_some(),
    };
    let broken = failures.iter().filter(|(key, _)| !is_in_both(key)).chain(&edited.clashes);
    let mut broken =
        broken.filter(|(key, _)| matches!(key, Key::Namespace(..) | Key::Listener(..))).peekable();
    if broken.peek().is_none() {
        return Ok(());
    }
    let gone = old.objects().map(Object::key).filter(|key| !is_in_both(key) && works(key));
    let gone: Vec<_> = gone.collect();
    for (key, error) in broken {
        let is_alike = |other: &&Key| std::mem::discriminant(*other) == std::mem::discriminant(key);
        if let Some(gone) = gone.iter().find(is_alike) {
            return Err(error
                .clone()
                .at(format!("{gone} would give way to one that cannot start")));
        }
    }
    Ok(())
}

//! A running target, kept equal to its model.
//!
//! The model's lock is never held while waiting for a disk or a host. Instead a change reserves
//! the objects that it touches, so that only changes to those same objects wait for it.

mod faults;
mod succession;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::effects::Effects;
use super::handover::old::Succession;
use super::lock;
use super::state::{Record, Saved, Store};
use crate::config::{Command, Error, ErrorKind, Key, Model, Namespace, Object, Step, Storage};

pub struct Server {
    pub effects: Effects,
    pub succession: Succession,
    current: Mutex<Current>,
    settled: Condvar,
    store: Option<Mutex<Store>>,
    /// What the flags and the file said last. Held for the whole of a reload.
    declared: Mutex<Model>,
}

#[derive(Default)]
pub struct Current {
    pub model: Model,
    /// Objects of the model that could not start, and why. A reload tries them again.
    pub offline: BTreeMap<Key, Error>,
    /// What changes under way are doing.
    busy: BTreeMap<Key, Busy>,
    /// An upgrade is under way, and changes wait for its outcome.
    held: bool,
    /// Why no change will be made again.
    refusal: Option<&'static str>,
}

struct Busy {
    in_place: bool,
    needs: Vec<Key>,
}

impl Current {
    /// Whether an object could be added under `key` at once.
    pub fn is_free(&self, key: &Key) -> bool {
        self.model.get(key).is_none() && !self.busy.contains_key(key)
    }

    fn must_wait(&self, steps: &[Step]) -> bool {
        let stops = |key: &Key| {
            let found = steps.binary_search_by(|step| step.key.cmp(key));
            found.is_ok_and(|at| !steps[at].in_place)
        };
        // A disk's limits and size are passed on to its namespace, which must hold still for that.
        let unsettled = |key: &Key| {
            self.busy.get(key).is_some_and(|busy| !busy.in_place || matches!(key, Key::Disk(_)))
        };
        // Nor may a disk be served anew while its last namespace may still have a write in flight.
        let uses_disk = |key: &Key| {
            matches!(key, Key::Disk(_))
                && steps.iter().any(|step| step.key == *key || needs(step).contains(key))
        };
        steps
            .iter()
            .any(|step| self.busy.contains_key(&step.key) || needs(step).iter().any(unsettled))
            || self
                .busy
                .values()
                .flat_map(|busy| &busy.needs)
                .any(|key| stops(key) || uses_disk(key))
    }
}

fn needs(step: &Step) -> Vec<Key> {
    step.old.iter().chain(&step.new).flat_map(Object::needs).collect()
}

/// Steps that are in the model, and that nobody else may disturb until this is dropped.
struct Reserved<'a> {
    server: &'a Server,
    steps: Vec<Step>,
}

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        let mut current = self.server.current();
        self.steps.iter().for_each(|step| drop(current.busy.remove(&step.key)));
        self.server.settled.notify_all();
    }
}

impl Server {
    /// Starts what was `saved`, with the edits that have been made to its declaration since.
    ///
    /// An object that cannot start is offline, unless it is `required`.
    pub fn start(
        effects: Effects,
        store: Option<Store>,
        saved: &Saved,
        declared: Model,
        required: impl Fn(&Key) -> bool,
    ) -> Result<Self, Error> {
        let goal = saved.model.edited(&saved.declared, &declared)?;
        let server = Self::new(effects, store, declared);
        server.start_all(&goal, required, || server.save_all())?;
        Ok(server)
    }

    fn new(effects: Effects, store: Option<Store>, declared: Model) -> Self {
        let (succession, current, settled) = Default::default();
        let (store, declared) = (store.map(Mutex::new), Mutex::new(declared));
        Self { effects, succession, current, settled, store, declared }
    }

    /// Starts every object, and has the ports accept once `save` has succeeded.
    fn start_all(
        &self,
        goal: &Model,
        required: impl Fn(&Key) -> bool,
        save: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut change = self.reserve(|current| Ok(current.model.steps_to(goal, [])))?;
        // Hosts wait in the ports' queues until all is there and saved: one that was refused by a
        // half-started target would not try again. A port that fails here fails again in its turn.
        let mut ports = None;
        let first_port =
            change.steps.partition_point(|step| !matches!(step.key, Key::Listener(..) | Key::Mdns));
        for at in 0..change.steps.len() {
            if at == first_port {
                ports = Some(self.effects.open_ports(&change.steps).0);
            }
            let step = &mut change.steps[at];
            if let Err(error) = self.start_object(step) {
                // Only a running server can be told to accept a loss.
                if required(&step.key) && error.kind != ErrorKind::Shrunk
                    || error.kind == ErrorKind::System(io::ErrorKind::AddrInUse)
                {
                    return Err(error);
                }
                self.take_offline(step, error);
            }
        }
        save()?;
        drop((ports, change));
        Ok(())
    }

    /// Writes the state folder afresh.
    pub fn save_all(&self) -> Result<(), Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let declared = lock(&self.declared).clone();
        let model = self.current().model.clone();
        let mut store = lock(store);
        let extents = self.extents(&store, model.objects());
        store.replace(Saved { model, declared, extents }).map_err(unsaved)
    }

    /// The model. Hold it briefly, and wait for nothing meanwhile.
    pub fn current(&self) -> MutexGuard<'_, Current> {
        lock(&self.current)
    }

    /// Carries out the command that `plan` makes, and returns its key once it is in force and
    /// durable. If it fails, nothing has changed. `plan` runs again after any wait.
    pub fn execute(&self, plan: impl Fn(&Current) -> Result<Command, Error>) -> Result<Key, Error> {
        let mut change = self.reserve(|current| current.model.steps(plan(current)?))?;
        let steps = &mut change.steps[..];
        let key = steps[0].key.clone();
        let done = match steps {
            [step @ Step { old: None, .. }] => self.start_object(step).and_then(|()| {
                self.save(record([&*step])).inspect_err(|_| self.stop_object(&step.new))
            }),
            [Step { old: Some(old), new: Some(new), .. }] => self.change(old, new),
            // A removal cannot fail, nor be undone, so it is saved first.
            _ => self.save(record(&*steps)).map(|()| {
                steps.iter().rev().for_each(|step| self.stop_object(&step.old));
            }),
        };
        done.inspect_err(|_| self.current().model.revert(steps)).map(|()| key)
    }

    fn change(&self, old: &Object, new: &Object) -> Result<(), Error> {
        self.update_object(new)?;
        self.save(Record { put: vec![new.clone()], ..Record::default() }).inspect_err(|_| {
            if let Err(error) = self.update_object(old) {
                tracing::error!("the unsaved change to {} stays in force: {error}", old.key());
            }
        })
    }

    /// Applies the edits that lead to `declared`, if given, and tries what is offline again.
    /// Returns how many objects that touched. If it fails, nothing has changed.
    pub fn reload(&self, declared: Option<Model>) -> Result<usize, Error> {
        let mut before = lock(&self.declared);
        let after = declared.unwrap_or_else(|| before.clone());
        let mut change = self.reserve(|Current { model, offline, .. }| {
            let steps = model.steps_to(&model.edited(&before, &after)?, offline.keys().cloned());
            let retuned = |step: &&Step| {
                matches!((&step.old, &step.new), (Some(Object::Transport(_)), Some(_)))
            };
            match steps.iter().find(retuned) {
                Some(Step { key, .. }) => Err(Error::invalid(format!(
                    "the settings of {key} cannot change while it runs; restart to apply them"
                ))),
                None => Ok(steps),
            }
        })?;
        let steps = &mut change.steps[..];
        let (added, others) =
            steps.split_at_mut(steps.partition_point(|step| matches!(step.key, Key::Transport(_))));
        let mut started = Vec::new();
        let transports = added
            .iter_mut()
            .filter(|step| step.old.is_none())
            .try_for_each(|step| self.start_object(step).map(|()| started.push(step.new.clone())));
        let (ports, opened) = self.effects.open_ports(others);
        let whole = Record { declared: Some(after.clone()), ..record(&*steps) };
        if let Err(error) = transports.and(opened).and_then(|()| self.save(whole)) {
            drop(ports);
            started.iter().for_each(|transport| self.stop_object(transport));
            self.current().model.revert(steps);
            return Err(error);
        }
        *before = after;
        self.carry_out(steps);
        // Identifiers were generated meanwhile.
        let disks = steps.iter().filter(|step| matches!(step.key, Key::Disk(_)));
        if let Err(error) = self.save(record(disks)) {
            tracing::error!("new disks may have other identifiers after a restart: {error}");
        }
        Ok(steps.len())
    }

    /// Access widens first and narrows last, so that no host that stays admitted is cut off.
    fn carry_out(&self, steps: &mut [Step]) {
        let update = |steps: &[Step], widening: bool| {
            for new in steps.iter().filter(|step| step.in_place).flat_map(|step| &step.new) {
                if matches!(new, Object::Subsystem(one) if one.allow_any_host) == widening
                    && let Err(error) = self.update_object(new)
                {
                    tracing::error!("cannot change {}: {error}", new.key());
                }
            }
        };
        update(steps, true);
        for step in steps.iter().rev().filter(|step| !step.in_place) {
            self.stop_object(&step.old);
        }
        for step in steps.iter_mut() {
            if !step.in_place
                && !matches!(step.key, Key::Transport(_))
                && let Err(error) = self.start_object(step)
            {
                self.take_offline(step, error);
            }
        }
        update(steps, false);
    }

    /// Reads a disk's size again and tells its hosts. An offline disk is opened, if it now can be.
    pub fn rescan(&self, name: &str) -> Result<(), Error> {
        let key = Key::Disk(name.to_owned());
        let mut change = self.reserve(|Current { model, offline, .. }| {
            let disk = Object::Disk(model.disk(name)?.clone());
            match offline.contains_key(&key) {
                true => Ok(model.steps_to(model, [key.clone()])),
                false => model.steps(Command::Change(disk)),
            }
        })?;
        if change.steps[0].in_place {
            let namespace = self.serving(name);
            let rescanned = self.effects.rescan(name, namespace.as_ref());
            return rescanned.and(self.save_extent(name));
        }
        self.restart(&mut change.steps)
    }

    /// Rescans every file that is online.
    pub fn rescan_all(&self) {
        let current = self.current();
        let files = current.model.disks().filter(|disk| {
            matches!(disk.storage, Storage::File { .. })
                && !current.offline.contains_key(&Key::Disk(disk.name.clone()))
        });
        let names: Vec<_> = files.map(|disk| disk.name.clone()).collect();
        drop(current);
        for error in names.iter().filter_map(|name| self.rescan(name).err()) {
            tracing::warn!("{error}");
        }
    }

    /// Reads every host's key files again. A host whose files are unusable keeps its keys.
    pub fn reread_keys(&self) {
        let hosts: Vec<_> =
            self.current().model.hosts_with_keys().cloned().map(Object::Host).collect();
        for key in hosts.iter().map(Object::key) {
            let unchanged = |Current { model, .. }: &Current| {
                model
                    .get(&key)
                    .map_or(Ok(Vec::new()), |host| model.steps(Command::Change(host.clone())))
            };
            let reread = self.reserve(unchanged).and_then(|change| {
                change
                    .steps
                    .iter()
                    .flat_map(|step| &step.new)
                    .try_for_each(|host| self.update_object(host))
            });
            if let Err(error) = reread {
                tracing::error!("{key} keeps its keys: {error}");
            }
        }
    }

    /// Takes no more changes, closes every connection and flushes every disk.
    pub fn shutdown(&self) -> Result<(), Error> {
        self.current().refusal = Some("the server is stopping");
        self.effects.stop(&Object::Mdns)?;
        let stopped = self.effects.target.shutdown();
        self.effects.leave_shared_disks();
        // The last commands or the flush may have found a file shrunk.
        let saved = self.effects.backends().iter().try_for_each(|(name, _)| self.save_extent(name));
        stopped?;
        saved
    }

    fn reserve(
        &self,
        plan: impl Fn(&Current) -> Result<Vec<Step>, Error>,
    ) -> Result<Reserved<'_>, Error> {
        let mut current = self.current();
        let steps = loop {
            if let Some(reason) = current.refusal {
                return Err(Error::new(ErrorKind::Unsaved, reason));
            }
            let steps = plan(&current)?;
            if !current.held && !current.must_wait(&steps) {
                break steps;
            }
            current = self.settled.wait(current).unwrap_or_else(PoisonError::into_inner);
        };
        current.model.advance(&steps);
        let busy = |step: &Step| Busy { in_place: step.in_place, needs: needs(step) };
        current.busy.extend(steps.iter().map(|step| (step.key.clone(), busy(step))));
        Ok(Reserved { server: self, steps })
    }

    /// Starts a step's new object, and notes the identifiers that it was given.
    fn start_object(&self, step: &mut Step) -> Result<(), Error> {
        let Some(object) = &mut step.new else { return Ok(()) };
        let current = self.current();
        if let Some(error) = object.needs().iter().find_map(|need| current.offline.get(need)) {
            return Err(error.clone());
        }
        drop(current);
        // An inherited disk brings its own faults along.
        let opens = matches!(&step.key, Key::Disk(name) if !self.effects.is_inherited(name));
        let started = self.effects.start(object);
        if let (Object::Disk(disk), true) = (&*object, opens) {
            self.check_extent(disk).inspect_err(|_| drop(self.effects.stop(object)))?;
        }
        started?;
        self.current().model.set(&step.key, step.new.clone());
        Ok(())
    }

    fn take_offline(&self, step: &Step, error: Error) {
        // A disk's trouble is reported with its namespace.
        let mut current = self.current();
        let reported_later = current.model.users(&step.key).next().is_some();
        current.offline.insert(step.key.clone(), error.clone());
        drop(current);
        if !reported_later {
            tracing::error!("{} is offline: {error}", step.key);
        }
    }

    fn update_object(&self, object: &Object) -> Result<(), Error> {
        if self.current().offline.contains_key(&object.key()) {
            return Ok(());
        }
        let namespace = match object {
            Object::Disk(disk) => self.serving(&disk.name),
            _ => None,
        };
        self.effects.update(object, namespace.as_ref())
    }

    fn serving(&self, disk: &str) -> Option<Namespace> {
        let current = self.current();
        let namespace = current.model.namespace_of(disk)?.clone();
        let key = Key::Namespace(namespace.subsystem.clone(), namespace.nsid);
        (!current.offline.contains_key(&key)).then_some(namespace)
    }

    fn stop_object(&self, object: &Option<Object>) {
        let Some(object) = object else { return };
        let was_offline = self.current().offline.remove(&object.key()).is_some();
        if !was_offline && let Err(error) = self.effects.stop(object) {
            tracing::error!("cannot stop {}: {error}", object.key());
        }
    }

    fn save(&self, record: Record) -> Result<(), Error> {
        let Some(mut store) = self.store.as_ref().map(lock) else { return Ok(()) };
        let extents = self.extents(&store, &record.put);
        store.append(Record { extents, ..record }).map_err(unsaved)
    }
}

fn record<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Record {
    let mut record = Record::default();
    for step in steps {
        match &step.new {
            Some(object) => record.put.push(object.clone()),
            None => record.remove.push(step.key.clone()),
        }
    }
    record
}

fn unsaved(error: anyhow::Error) -> Error {
    Error::new(ErrorKind::Unsaved, format!("{error:#}; nothing was changed"))
}

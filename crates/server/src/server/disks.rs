//! Looking at a disk's storage again.

use super::Server;
use crate::change::Circumstances;
use crate::change::opening::Acceptance;
use crate::current::{Current, Reserved};
use crate::effects::OpenDisk;
use crate::error::Error;
use crate::model::{Command, Key, Object};
use crate::state::Record;

impl Server {
    /// Closes a disk and opens it as it now is, accepting what it has lost.
    pub fn reopen(&self, name: &str, acceptance: Acceptance) -> Result<(), Error> {
        if self.current().model.disk(name)?.storage.location().is_none() {
            return Err(Error::invalid(format!("disk {name:?} has no storage to open again")));
        }
        self.restart(&[Key::Disk(name.to_owned())], Some(acceptance))
    }

    /// Starts objects again, with all that needs them, and says why the first that failed did.
    /// What works stays as it is then.
    pub(super) fn restart(
        &self,
        keys: &[Key],
        acceptance: Option<Acceptance>,
    ) -> Result<(), Error> {
        let circumstances = Circumstances { acceptance, ..Circumstances::default() };
        let plan = self.plan(circumstances, |Current { model, offline, .. }| {
            // Another change may have started them since they were chosen.
            let wanted =
                keys.iter().filter(|key| acceptance.is_some() || offline.contains_key(key));
            model.restart(wanted.cloned().collect())
        })?;
        let failure = plan.failures.values().next().cloned();
        if let Some(error) = &failure {
            let offline = self.current().offline.clone();
            let is_same =
                |step: &crate::model::Step| plan.failures.get(&step.key) == offline.get(&step.key);
            if plan.failures.keys().any(|key| !offline.contains_key(key))
                || plan.steps().iter().all(is_same)
            {
                return Err(error.clone());
            }
        }
        let record = plan.record();
        let surprise = plan.commit(record)?.into_values().next();
        failure.or(surprise).map_or(Ok(()), Err)
    }

    /// Reads a disk's size again and tells its hosts. An offline disk is opened, if it now can be.
    pub fn rescan(&self, name: &str) -> Result<(), Error> {
        let key = Key::Disk(name.to_owned());
        if self.current().offline.contains_key(&key) {
            return self.restart(&[key], None);
        }
        let (mut reserved, mut disk) = self.reserve_open(name)?;
        let rescanned = disk.open.rescan(None);
        // A device that has nothing else to be known by is known by its size.
        let identity = disk.open.identity();
        if rescanned.is_ok() && identity != disk.definition.identity {
            disk.definition.identity = identity;
            reserved.steps[0].new = Some(Object::Disk(disk.definition.clone()));
            self.state().append(Record::of(&reserved.steps))?;
            reserved.keep();
            self.effects().disks.insert(disk.clone());
        }
        self.parts.note(&disk)?;
        rescanned?;
        let namespace = self.current().model.namespace_of(name).cloned();
        let namespaces = &self.effects().namespaces;
        namespace
            .filter(|it| namespaces.is_presented(&it.key()))
            .map_or(Ok(()), |it| namespaces.resize(&it))
    }

    /// Rescans every disk that is online and can grow by itself.
    pub fn rescan_all(&self) {
        let mut names = Vec::new();
        self.effects().disks.visit(|OpenDisk { definition, .. }| {
            names.extend(definition.storage.module().rescans.then(|| definition.name.clone()));
        });
        for error in names.iter().filter_map(|name| self.rescan(name).err()) {
            tracing::warn!("{error}");
        }
    }

    /// Saves what an open disk says of itself, if that is news.
    pub(super) fn note(&self, name: &str) -> Result<(), Error> {
        let (_reserved, disk) = self.reserve_open(name)?;
        self.parts.note(&disk)
    }

    fn reserve_open(&self, name: &str) -> Result<(Reserved<'_>, OpenDisk), Error> {
        let reserved = self.parts.current.reserve(|Current { model, .. }| {
            model.steps(Command::Change(Object::Disk(model.disk(name)?.clone())))
        })?;
        Ok((reserved, self.effects().disks.get(name)?))
    }
}

//! The pools of a change: those that it opens, and those that it closes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::{io, mem};

use longbus_block::Backend;

use super::Circumstances;
use crate::effects::{OpenDisk, OpenPool, Pools};
use crate::error::{Error, ErrorKind};
use crate::model::{Key, Object, Step};
use crate::pool::{Creation, Definition, Intent};
use crate::value::quoted;

pub struct PoolPlan<'a> {
    running: &'a Pools,
    /// The names of all that it stops.
    stopped: BTreeSet<String>,
    /// Those of them that are open, and that do not go on under any name.
    outgoing: Vec<OpenPool>,
    incoming: BTreeMap<String, (OpenPool, Origin)>,
}

#[derive(PartialEq)]
enum Origin {
    Running,
    Opened,
    Created,
}

impl<'a> PoolPlan<'a> {
    pub fn new(running: &'a Pools, steps: &[Step]) -> Self {
        let name = |step: &Step| match &step.old {
            Some(Object::Pool(pool)) if !step.in_place => Some(pool.name.clone()),
            _ => None,
        };
        let stopped: BTreeSet<_> = steps.iter().filter_map(name).collect();
        let outgoing = stopped.iter().filter_map(|name| running.get(name)).collect();
        Self { running, stopped, outgoing, incoming: BTreeMap::new() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.incoming.contains_key(name)
    }

    /// The pool that will have this name, if it will be online.
    pub fn get(&self, name: &str) -> Option<OpenPool> {
        let running = || self.running.get(name).filter(|_| !self.stopped.contains(name));
        self.incoming.get(name).map(|(pool, _)| pool.clone()).or_else(running)
    }

    /// Whether the volumes that are open in a pool can stay open.
    pub fn stays_open(&self, name: &str) -> bool {
        let both = self.get(name).zip(self.running.get(name));
        both.is_some_and(|(new, old)| Arc::ptr_eq(&new.open, &old.open))
    }

    /// Opens a pool on its `disk`, or finds it open, and fills in its UUID.
    pub fn open(
        &mut self,
        definition: &mut Definition,
        disk: Option<OpenDisk>,
        circumstances: &Circumstances,
    ) -> Result<(), Error> {
        let name = definition.name.clone();
        if circumstances.unfollowed.contains(&Key::Pool(name.clone())) {
            let busy = ErrorKind::System(io::ErrorKind::ResourceBusy);
            return Err(Error::new(busy, "it was offline before the upgrade"));
        }
        let is_blank = disk
            .as_ref()
            .is_some_and(|it| it.definition.storage.is_volatile() && !circumstances.is_call);
        let disk = disk.map(|it| it.backend());
        let is_same = |old: &OpenPool| match (&old.disk, &disk) {
            (Some(old), Some(new)) => Arc::ptr_eq(old, new),
            _ => old.definition.store == definition.store,
        };
        let (open, origin) = match self.outgoing.iter().position(is_same) {
            Some(at) => (self.outgoing.remove(at).open, Origin::Running),
            None => {
                // Memory is empty again after a restart.
                let anew = Intent::Create(Creation::default());
                let intent = match &circumstances.intent {
                    Intent::Open if is_blank => &anew,
                    intent => intent,
                };
                let is_new = matches!(intent, Intent::Create(_));
                let open = definition.store.open(&name, disk.clone(), intent)?;
                (open, if is_new { Origin::Created } else { Origin::Opened })
            }
        };
        let mut pool = OpenPool { open, definition: definition.clone(), disk };
        if let Err(error) = self.admit(&pool, &origin, circumstances) {
            match origin {
                Origin::Running => self.outgoing.push(pool),
                _ => pool.close(),
            }
            return Err(error);
        }
        definition.uuid = Some(pool.open.info().uuid);
        pool.definition.uuid = definition.uuid;
        self.incoming.insert(name, (pool, origin));
        Ok(())
    }

    /// Refuses a pool that is not the one that was known by its name, or is open under another.
    fn admit(
        &self,
        OpenPool { open, definition, .. }: &OpenPool,
        origin: &Origin,
        circumstances: &Circumstances,
    ) -> Result<(), Error> {
        let (Definition { name, store, .. }, uuid) = (definition, open.info().uuid);
        let may_differ = *origin == Origin::Created || circumstances.acceptance.is_some();
        if definition.uuid.is_some_and(|known| known != uuid) && !may_differ {
            let remedy = match store.disk() {
                Some(disk) => format!("run `longbus reopen {}`", quoted(disk)),
                None => "close it and open it again".to_owned(),
            };
            return Err(Error::new(
                ErrorKind::Lost,
                format!("another pool has taken the place of {name:?}; put that back, or {remedy}"),
            ));
        }
        let staying = self.running.all().into_iter().map(|it| it.definition);
        let staying = staying.filter(|it| !self.stopped.contains(&it.name));
        let mut others = staying.chain(self.incoming.values().map(|it| it.0.definition.clone()));
        if let Some(other) = others.find(|it| it.uuid == Some(uuid)) {
            return Err(Error::invalid(format!(
                "{name:?} is a copy of the pool {:?}, whose volumes have the same identifiers; \
                 close that one first",
                other.name
            )));
        }
        match circumstances.intent {
            Intent::Follow => Ok(()),
            _ => open.rename(name),
        }
    }

    pub fn take(&mut self, name: &str) -> Result<OpenPool, Error> {
        let pool = self.incoming.remove(name).map(|(pool, _)| pool);
        pool.ok_or_else(|| Error::not_found(format!("open pool {name:?}")))
    }

    /// The outgoing pool on a disk, which is no longer this plan's to close.
    pub fn take_outgoing_on(&mut self, disk: &Arc<dyn Backend>) -> Option<OpenPool> {
        let is_on = |pool: &OpenPool| pool.disk.as_ref().is_some_and(|it| Arc::ptr_eq(it, disk));
        self.outgoing.iter().position(is_on).map(|at| self.outgoing.remove(at))
    }

    /// Ends a change that has been applied, once the volumes that it stops are closed.
    pub fn close_outgoing(&mut self) {
        self.outgoing.drain(..).for_each(OpenPool::close);
    }

    /// Undoes the opening of all that has not been taken.
    pub fn close_incoming(&mut self) {
        for (pool, origin) in mem::take(&mut self.incoming).into_values() {
            match origin {
                Origin::Running => {}
                Origin::Opened => pool.close(),
                Origin::Created => {
                    if let Err(error) = pool.open.erase() {
                        tracing::error!("cannot take back {}", pool.blame(error));
                    }
                }
            }
        }
    }
}

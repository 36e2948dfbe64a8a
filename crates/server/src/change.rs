//! The one way in which a server changes. A change is
//!
//! 1. planned: disks are opened, ports bound and keys read, with nothing that hosts can see;
//! 2. saved;
//! 3. applied.
//!
//! A [`Plan`] that is dropped before it is committed leaves all as it was.

mod apply;
mod disks;
pub mod opening;
mod pools;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use longbus_target::HostKeys;
use longbus_wire::Address;
use serde_json::json;

use self::disks::DiskPlan;
use self::opening::Acceptance;
use crate::current::{Reserved, Shared};
use crate::disk::Open;
use crate::effects::{Announcer, Effects, Joined, Presentation};
use crate::error::{Error, ErrorKind};
use crate::model::{Key, Listener, Object, Respelled, Step};
use crate::pool::Intent;
use crate::state::{Record, State};

/// The parts of a server that a change acts on.
pub struct Parts {
    pub effects: Effects,
    pub state: Arc<State>,
    pub current: Shared,
}

/// What a change knows besides its steps.
#[derive(Default)]
pub struct Circumstances {
    pub respelled: Respelled,
    /// The operator has accepted what has become of its disks.
    pub acceptance: Option<Acceptance>,
    /// A disk that is refused will not be in the model, so only its location can name it.
    pub is_call: bool,
    /// The disks that an earlier process has passed on, by name.
    pub inherited: BTreeMap<String, Arc<dyn Open>>,
    /// What is to be done to the pools that it opens.
    pub intent: Intent,
    /// What that process does not serve. Such a pool is opened only once it has gone.
    pub unfollowed: BTreeSet<Key>,
}

pub struct Plan<'a> {
    parts: &'a Parts,
    /// The objects that could not start, and why. They will be offline if it is committed.
    pub failures: BTreeMap<Key, Error>,
    /// Those that it has created, which no host can see until they have a port.
    transports: Vec<Object>,
    keys: BTreeMap<Key, HostKeys>,
    namespaces: BTreeMap<Key, Presentation>,
    /// Hosts wait in the queues of new ports until all is there: one that was refused by a
    /// half-started target would not try again.
    ports: Vec<Joined<'a>>,
    announcer: Option<Announcer>,
    disks: DiskPlan<'a>,
    /// Dropped last, so that nobody disturbs the objects before the rest is undone.
    reserved: Reserved<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(parts: &'a Parts, mut reserved: Reserved<'a>, circumstances: Circumstances) -> Self {
        let mut steps = std::mem::take(&mut reserved.steps);
        let mut plan = Self {
            parts,
            failures: BTreeMap::new(),
            transports: Vec::new(),
            keys: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            ports: Vec::new(),
            announcer: None,
            disks: DiskPlan::new(parts, &steps, circumstances),
            reserved,
        };
        let closing = plan.closing_ports(&steps);
        let mut in_order = Vec::from_iter(&mut steps);
        in_order.sort_by_key(|step| step.new.as_ref().map(Object::stage));
        for step in in_order {
            if let Err(error) = plan.prepare(step, &closing) {
                plan.failures.insert(step.key.clone(), error);
            }
        }
        plan.reserved.steps = steps;
        plan
    }

    pub fn steps(&self) -> &[Step] {
        &self.reserved.steps
    }

    /// Refuses the change unless every object of it could start.
    pub fn whole(self) -> Result<Self, Error> {
        self.failures.values().next().cloned().map_or(Ok(self), Err)
    }

    /// What must be saved of it.
    pub fn record(&self) -> Record {
        Record { histories: self.disks.histories(self.steps()), ..Record::of(self.steps()) }
    }

    /// Saves `record`, and then applies the change. Returns what has gone offline on the way,
    /// which takes a fault of the storage or the system since it was planned.
    pub fn commit(self, record: Record) -> Result<BTreeMap<Key, Error>, Error> {
        self.parts.state.append(record)?;
        Ok(self.apply())
    }

    fn prepare(&mut self, step: &mut Step, closing: &BTreeSet<Address>) -> Result<(), Error> {
        let Some(object) = &mut step.new else { return Ok(()) };
        let effects = &self.parts.effects;
        if step.in_place {
            if let Object::Host(host) = object {
                self.keys.insert(step.key.clone(), host.keys.read()?);
            }
            return Ok(());
        }
        if let Some(error) = self.failed_need(object) {
            match object {
                Object::Namespace(namespace) => {
                    let stand_in = self.disks.stand_in(namespace, &error);
                    self.namespaces.extend(stand_in.map(|it| (step.key.clone(), it)));
                }
                // It fails without its pool, but finds what its hosts know of it.
                Object::Disk(volume) => drop(self.disks.open(volume)),
                _ => {}
            }
            return Err(error);
        }
        match object {
            Object::Transport(one) => {
                effects.target.create_transport(&one.name, &json!(one.settings))?;
                self.transports.push(object.clone());
            }
            Object::KeyFile(one) => drop(one.read(Ok)?),
            Object::Disk(disk) => self.disks.open(disk)?,
            Object::Pool(pool) => self.disks.open_pool(pool)?,
            Object::Host(host) => drop(self.keys.insert(step.key.clone(), host.keys.read()?)),
            Object::Namespace(namespace) => {
                self.namespaces.insert(step.key.clone(), self.disks.present(namespace)?);
            }
            Object::Listener(listener) => self.bind(listener, step.old.is_some(), closing)?,
            Object::Mdns => self.announcer = Some(Announcer::start()?),
            _ => {}
        }
        Ok(())
    }

    /// Why something that `object` needs will be offline.
    fn failed_need(&self, object: &Object) -> Option<Error> {
        let current = self.parts.current.lock();
        let is_prepared = |need: &Key| match need {
            Key::Disk(name) => self.disks.has(name),
            Key::Pool(name) => self.disks.pools.has(name),
            _ => self.transports.iter().any(|it| it.key() == *need),
        };
        let failure = |need: &Key| {
            let earlier = || current.offline.get(need).filter(|_| !is_prepared(need));
            self.failures.get(need).or_else(earlier).cloned()
        };
        object.needs().iter().find_map(failure)
    }

    /// The addresses of the working listeners that stop.
    fn closing_ports(&self, steps: &[Step]) -> BTreeSet<Address> {
        let current = self.parts.current.lock();
        let stops = |step: &&Step| !step.in_place && !current.offline.contains_key(&step.key);
        let address = |step: &Step| match &step.old {
            Some(Object::Listener(listener)) => Some(listener.address.clone()),
            _ => None,
        };
        steps.iter().filter(stops).filter_map(address).collect()
    }

    /// A port whose number a listener of the same change must give up first is bound after that.
    fn bind(
        &mut self,
        listener: &Listener,
        restarts: bool,
        closing: &BTreeSet<Address>,
    ) -> Result<(), Error> {
        let address = &listener.address;
        // While its subsystem is away, hosts must find the port closed and try again.
        if restarts && closing.contains(address) {
            return Ok(());
        }
        let has_number = |other: &Address| {
            other.transport == address.transport && other.socket.port() == address.socket.port()
        };
        let in_use = [ErrorKind::System(io::ErrorKind::AddrInUse), ErrorKind::Exists];
        match self.parts.effects.ports.join(listener) {
            Ok(joined) => self.ports.push(joined),
            Err(error) if in_use.contains(&error.kind) && closing.iter().any(has_number) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Drop for Plan<'_> {
    fn drop(&mut self) {
        // The first user of a new port goes last, so that one that closes never accepts.
        self.ports.drain(..).rev().for_each(drop);
        self.namespaces.clear();
        for transport in self.transports.drain(..) {
            if let Err(error) = self.parts.effects.stop(&transport) {
                tracing::error!("cannot stop {}: {error}", transport.key());
            }
        }
    }
}

//! What starting, changing and stopping each kind of object does to the target.
//!
//! Any of these may wait for a disk. The caller keeps two calls from touching one object at once.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use longbus_block::{Backend, FileDisk, FileOptions, FileRecord, Info, MemoryDisk, NullDisk};
use longbus_rbd::RbdDisk;
use longbus_target::{NamespaceOptions, Options, Paused, Protection, RateLimits, Target};
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde_json::json;
use uuid::Uuid;

use super::lock;
use super::mdns::Announcer;
use super::state::Extent;
use crate::config::{Disk, Error, Host, Key, Limits, Listener, Namespace, Object, Settings, Step};
use crate::config::{Storage, transports};

pub struct Effects {
    pub target: Arc<Target>,
    pub options: Options,
    state_dir: Option<PathBuf>,
    disks: Mutex<BTreeMap<String, OpenDisk>>,
    ports: Mutex<Ports>,
    inherited: Mutex<Inherited>,
}

/// What an earlier process had open, until its object starts here.
#[derive(Default)]
pub struct Inherited {
    pub disks: BTreeMap<String, Arc<dyn Backend>>,
    /// The address that was bound, by the one that was asked for.
    pub ports: BTreeMap<Address, Address>,
}

#[derive(Clone)]
struct OpenDisk {
    backend: Arc<dyn Backend>,
    definition: Disk,
}

#[derive(Default)]
struct Ports {
    /// By the address that was asked for.
    open: BTreeMap<Address, Port>,
    mdns: Option<Announcer>,
}

struct Port {
    /// It differs from the address that was asked for if that had port 0.
    bound: Address,
    settings: Settings,
    users: usize,
}

impl Ports {
    fn announce(&mut self) {
        if let Some(mdns) = &mut self.mdns {
            mdns.announce(self.open.values().map(|port| port.bound.clone()).collect());
        }
    }
}

/// Ports that were opened ahead of their listeners. They accept once this is dropped.
pub struct Opened<'a> {
    effects: &'a Effects,
    ports: Vec<(Address, Option<Paused>)>,
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        for (address, paused) in self.ports.drain(..) {
            drop(paused);
            if let Err(error) = self.effects.leave_port(&address) {
                tracing::error!("{error}");
            }
        }
    }
}

impl Effects {
    pub fn new(
        options: Options,
        state_dir: Option<PathBuf>,
        inherited: Inherited,
    ) -> Result<Self, Error> {
        let (target, inherited) = (Arc::new(Target::start(&options)?), Mutex::new(inherited));
        transports::register(&target)?;
        Ok(Self {
            target,
            options,
            state_dir,
            disks: Mutex::default(),
            ports: Mutex::default(),
            inherited,
        })
    }

    /// Starts an object, and fills in the identifiers that it was given.
    pub fn start(&self, object: &mut Object) -> Result<(), Error> {
        let target = &self.target;
        match object {
            Object::Transport(one) => target.create_transport(&one.name, &json!(one.settings))?,
            Object::Disk(disk) => {
                let inherited = lock(&self.inherited).disks.remove(&disk.name);
                let backend = inherited.map_or_else(|| open(disk), Ok)?;
                disk.uuid.get_or_insert_with(|| backend.info().uuid);
                let open = OpenDisk { backend, definition: disk.clone() };
                lock(&self.disks).insert(disk.name.clone(), open);
            }
            Object::Subsystem(one) => target.add_subsystem(&one.nqn, &one.options())?,
            Object::Dhchap(one) => target.set_dhchap_policy(one.policy()?)?,
            Object::KeyFile(one) => drop(one.read(Ok)?),
            Object::Host(one) => {
                self.set_keys(one)?;
                target.add_host(&one.subsystem, &one.nqn)?;
            }
            Object::Namespace(one) => self.add_namespace(one)?,
            Object::Referral(one) => target.add_referral(&one.address, &one.nqn)?,
            Object::Listener(one) => self.add_listener(one)?,
            Object::Mdns => {
                let mut ports = lock(&self.ports);
                ports.mdns = Some(Announcer::start()?);
                ports.announce();
            }
        }
        Ok(())
    }

    /// Makes a change that `Object::can_become` allows. For a disk, `namespace` serves it.
    pub fn update(&self, object: &Object, namespace: Option<&Namespace>) -> Result<(), Error> {
        match object {
            Object::Dhchap(one) => self.target.set_dhchap_policy(one.policy()?)?,
            Object::Host(one) => self.set_keys(one)?,
            Object::Namespace(Namespace { subsystem, nsid, hosts: Some(hosts), .. }) => {
                self.target.set_namespace_hosts(subsystem, *nsid, hosts)?;
            }
            Object::Listener(Listener { subsystem, address, ana, .. }) => {
                self.target.set_ana_states(subsystem, &self.bound(address), &ana.states())?;
            }
            Object::Subsystem(one) => self.target.allow_any_host(&one.nqn, one.allow_any_host)?,
            Object::Disk(disk) => {
                let backend = self.disk(&disk.name)?.backend;
                if let Storage::Null(size_bytes) = disk.storage {
                    backend.rescan(Some(disk.room_for(size_bytes)))?;
                }
                let open = OpenDisk { backend, definition: disk.clone() };
                lock(&self.disks).insert(disk.name.clone(), open);
                if let Some(Namespace { subsystem, nsid, .. }) = namespace {
                    self.target.set_limits(subsystem, *nsid, rate_limits(disk.limits))?;
                    self.target.resize_namespace(subsystem, *nsid)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns once nothing of the object is in flight.
    pub fn stop(&self, object: &Object) -> Result<(), Error> {
        let target = &self.target;
        match object {
            Object::Transport(one) => target.destroy_transport(&one.name)?,
            Object::Disk(disk) => {
                // Closing a file may wait, so it is not done under the lock.
                let open = lock(&self.disks).remove(&disk.name);
                drop(open);
            }
            Object::Dhchap(_) => target.set_dhchap_policy(Default::default())?,
            Object::KeyFile(_) => {}
            Object::Subsystem(one) => target.remove_subsystem(&one.nqn)?,
            Object::Host(one) => target.remove_host(&one.subsystem, &one.nqn)?,
            Object::Namespace(one) => target.remove_namespace(&one.subsystem, one.nsid)?,
            Object::Referral(one) => target.remove_referral(&one.address, &one.nqn)?,
            Object::Listener(Listener { subsystem, address, .. }) => {
                if subsystem != DISCOVERY_NQN {
                    target.remove_listener(subsystem, &self.bound(address))?;
                }
                self.leave_port(address)?;
            }
            Object::Mdns => {
                let announcer = lock(&self.ports).mdns.take();
                drop(announcer);
            }
        }
        Ok(())
    }

    pub fn rescan(&self, disk: &str, namespace: Option<&Namespace>) -> Result<(), Error> {
        self.disk(disk)?.backend.rescan(None)?;
        if let Some(Namespace { subsystem, nsid, .. }) = namespace {
            self.target.resize_namespace(subsystem, *nsid)?;
        }
        Ok(())
    }

    /// Grows shared storage, which tells its namespace itself.
    pub fn grow(&self, disk: &str, size_bytes: u64) -> Result<(), Error> {
        Ok(self.disk(disk)?.backend.rescan(Some(size_bytes))?)
    }

    /// Tells the other servers of every shared disk that this process is ending.
    pub fn leave_shared_disks(&self) {
        let shared: Vec<_> = self.backends().iter().filter_map(|(_, it)| it.sharing()).collect();
        thread::scope(|scope| shared.iter().for_each(|disk| drop(scope.spawn(|| disk.leave()))));
    }

    /// Describes a disk, unless it is offline.
    pub fn disk_info(&self, name: &str) -> Option<Info> {
        self.disk(name).ok().map(|disk| disk.backend.info())
    }

    /// Whether an earlier process has passed on a disk that is yet to start.
    pub fn is_inherited(&self, name: &str) -> bool {
        lock(&self.inherited).disks.contains_key(name)
    }

    /// How much of an open disk's file is served. Other storage has none.
    pub fn extent(&self, name: &str) -> Option<Extent> {
        let OpenDisk { backend, definition } = self.disk(name).ok()?;
        let (Storage::File { path, .. }, info) = (definition.storage, backend.info()) else {
            return None;
        };
        let shrunk = info.fault == Some(longbus_block::Error::Shrunk);
        Some(Extent { path, size_bytes: info.size_bytes, shrunk })
    }

    /// Every open disk, by name.
    pub fn backends(&self) -> Vec<(String, Arc<dyn Backend>)> {
        lock(&self.disks).iter().map(|(name, open)| (name.clone(), open.backend.clone())).collect()
    }

    /// Each open port's address as it was asked for, and as it was bound.
    pub fn open_addresses(&self) -> Vec<(Address, Address)> {
        lock(&self.ports).open.iter().map(|(at, port)| (at.clone(), port.bound.clone())).collect()
    }

    /// A listener's address, with the port that the kernel chose if it asked for port 0.
    pub fn bound(&self, address: &Address) -> Address {
        lock(&self.ports).open.get(address).map_or(address, |port| &port.bound).clone()
    }

    /// The reverse of [`bound`](Self::bound).
    pub fn asked(&self, bound: &Address) -> Address {
        let ports = lock(&self.ports);
        ports.open.iter().find(|(_, port)| port.bound == *bound).map_or(bound, |(at, _)| at).clone()
    }

    /// Opens the new ports that `steps` need, as far as it can, and says what stopped it first.
    /// One that must wait for a listener of the same port number to stop is left until then.
    pub fn open_ports(&self, steps: &[Step]) -> (Opened<'_>, Result<(), Error>) {
        let (mut opened, mut result) = (Opened { effects: self, ports: Vec::new() }, Ok(()));
        let endpoint = |address: &Address| (address.transport.clone(), address.socket.port());
        let leaving = steps.iter().filter_map(|step| match (&step.key, &step.old) {
            (Key::Listener(address, _), Some(_)) => Some(endpoint(address)),
            _ => None,
        });
        let leaving: BTreeSet<_> = leaving.collect();
        for step in steps {
            if let Some(Object::Listener(listener)) = &step.new
                && !leaving.contains(&endpoint(&listener.address))
            {
                match self.join_port(listener) {
                    Ok(paused) => opened.ports.push((listener.address.clone(), paused)),
                    Err(error) => result = result.and(Err(error)),
                }
            }
        }
        (opened, result)
    }

    fn disk(&self, name: &str) -> Result<OpenDisk, Error> {
        let open = lock(&self.disks).get(name).cloned();
        open.ok_or_else(|| Error::not_found(format!("open disk {name:?}")))
    }

    fn set_keys(&self, host: &Host) -> Result<(), Error> {
        Ok(self.target.set_host_keys(&host.subsystem, &host.nqn, host.keys.read()?)?)
    }

    fn add_namespace(&self, namespace: &Namespace) -> Result<(), Error> {
        let Namespace { subsystem, nsid, disk, uuid, nguid, eui64, hide_protection, .. } =
            namespace;
        let OpenDisk { backend, definition } = self.disk(disk)?;
        let mut options = NamespaceOptions::default();
        options.nsid = Some(*nsid);
        options.uuid = uuid.or(definition.uuid);
        options.nguid = nguid.map(|id| id.0);
        options.eui64 = eui64.map(|id| id.0);
        (options.ana_group, options.hosts) = (namespace.ana_group, namespace.hosts.clone());
        options.disable_reservations = namespace.disable_reservations;
        // Two subsystems may each have a namespace with this UUID.
        let own = Uuid::new_v5(&options.uuid.unwrap_or_default(), subsystem.as_bytes());
        let default = self.state_dir.as_ref().map(|at| at.join(format!("reservations-{own}.json")));
        if let Some(path) = namespace.reservation_file.clone().or(default) {
            options.reservation_record = Some(Arc::new(FileRecord::new(path)));
        }
        if let Some(protection) = definition.protection {
            options.protection = Some(Protection::new(protection.format()?, *hide_protection));
        }
        if let (Some(allowed), Storage::File { path, read_only, .. }) =
            (&definition.passthrough, &definition.storage)
        {
            options.handlers = super::passthrough::handlers(path, *read_only, allowed)?;
        }
        self.target.add_namespace(subsystem, backend, &options)?;
        Ok(self.target.set_limits(subsystem, *nsid, rate_limits(definition.limits))?)
    }

    fn add_listener(&self, listener: &Listener) -> Result<(), Error> {
        let Listener { subsystem, address, .. } = listener;
        let paused = self.join_port(listener)?;
        let _opened = Opened { effects: self, ports: vec![(address.clone(), paused)] };
        if subsystem != DISCOVERY_NQN {
            self.target.add_listener_with(
                subsystem,
                &self.bound(address),
                &listener.ana.states(),
            )?;
        }
        self.join_port(listener).map(drop)
    }

    /// Counts one more user of a port, and opens it for the first.
    fn join_port(&self, listener: &Listener) -> Result<Option<Paused>, Error> {
        let Listener { address, settings, .. } = listener;
        let mut ports = lock(&self.ports);
        if let Some(port) = ports.open.get_mut(address) {
            if !settings.is_empty() && *settings != port.settings {
                return Err(Error::invalid(format!(
                    "{address} is open with other settings; give all its listeners the same"
                )));
            }
            port.users += 1;
            return Ok(None);
        }
        let inherited = lock(&self.inherited).ports.remove(address);
        let (bound, paused) =
            self.target.listen_paused(inherited.as_ref().unwrap_or(address), &json!(settings))?;
        ports.open.insert(address.clone(), Port { bound, settings: settings.clone(), users: 1 });
        ports.announce();
        Ok(Some(paused))
    }

    /// The last user has only discovery connections left to close, which wait for no disk.
    fn leave_port(&self, address: &Address) -> Result<(), Error> {
        let mut ports = lock(&self.ports);
        let Some(port) = ports.open.get_mut(address) else { return Ok(()) };
        port.users -= 1;
        if port.users == 0 {
            let bound = port.bound.clone();
            ports.open.remove(address);
            ports.announce();
            self.target.stop_listening(&bound)?;
        }
        Ok(())
    }
}

pub fn open(disk: &Disk) -> Result<Arc<dyn Backend>, Error> {
    Ok(match &disk.storage {
        Storage::Memory(size) => Arc::new(MemoryDisk::new(disk.room_for(*size), disk.block_bytes)?),
        Storage::Null(size) => Arc::new(NullDisk::new(disk.room_for(*size), disk.block_bytes)?),
        Storage::File { path, .. } => Arc::new(FileDisk::open(path, &file_options(disk))?),
        Storage::Rbd(rbd) => Arc::new(RbdDisk::open(&rbd.image, &rbd.options(disk.block_bytes))?),
    })
}

pub fn file_options(disk: &Disk) -> FileOptions {
    let mut options = FileOptions::default();
    options.block_bytes = disk.block_bytes;
    if let Storage::File { read_only, direct, .. } = disk.storage {
        (options.read_only, options.direct) = (read_only, direct);
    }
    options
}

fn rate_limits(Limits { commands, bytes, read_bytes, write_bytes }: Limits) -> RateLimits {
    let mut limits = RateLimits::default();
    limits.iops = NonZero::new(commands);
    limits.bytes_per_second = NonZero::new(bytes);
    limits.read_bytes_per_second = NonZero::new(read_bytes);
    limits.write_bytes_per_second = NonZero::new(write_bytes);
    limits
}

//! Control calls about subsystems, and their namespaces, listeners and hosts.

use std::mem;
use std::sync::Arc;

use longbus_block::{Backend, Info};
use longbus_wire::Address;
use longbus_wire::fabrics::{DISCOVERY_NQN, MAX_NQN_BYTES};

use super::ports::no_listener;
use crate::group::Message;
use crate::model::{
    Barrier, Config, Controller, Counters, Driver, Namespace, Notice, Subsystem, lock,
};
use crate::{Error, MAX_NAMESPACES, NamespaceOptions, SubsystemOptions, Target};

impl Target {
    /// Adds a subsystem, with no namespace or listener.
    pub fn add_subsystem(&self, nqn: &str, options: &SubsystemOptions) -> Result<(), Error> {
        check_name("subsystem", nqn)?;
        check_ascii("serial number", options.serial.as_deref(), 20)?;
        check_ascii("model", options.model.as_deref(), 40)?;
        let mut config = lock(&self.shared.config);
        if nqn == DISCOVERY_NQN || config.subsystems.contains_key(nqn) {
            return Err(Error::Exists(format!("subsystem {nqn:?}")));
        }
        if !nqn.starts_with("nqn.") {
            tracing::warn!("subsystem name {nqn:?} is not in `nqn.` form; some hosts refuse that");
        }
        config.subsystems.insert(nqn.to_owned(), Arc::new(Subsystem::new(nqn, options)));
        Ok(())
    }

    /// Removes a subsystem, disconnecting its hosts and flushing its disks.
    pub fn remove_subsystem(&self, nqn: &str) -> Result<(), Error> {
        let mut config = lock(&self.shared.config);
        let subsystem = config.subsystems.remove(nqn).ok_or_else(|| no_subsystem(nqn))?;
        let listeners = mem::take(&mut subsystem.state().listeners);
        for port in listeners.iter().filter_map(|address| config.ports.get(address)) {
            port.driver.transport.listener_removed(nqn, port.address.socket);
        }
        drop(config);
        self.shared.discovery_changed();
        self.disconnect(&subsystem, |_| true);
        let namespaces = mem::take(&mut subsystem.state().namespaces);
        self.retire(nqn, namespaces.into_values().collect());
        Ok(())
    }

    /// Serves `backend` in a subsystem, and returns its namespace identifier.
    pub fn add_namespace(
        &self,
        nqn: &str,
        backend: Arc<dyn Backend>,
        options: &NamespaceOptions,
    ) -> Result<u32, Error> {
        let info = backend.info();
        let uuid = options.uuid.unwrap_or(info.uuid);
        let nguid = options.nguid.unwrap_or(uuid.into_bytes());
        check_geometry(&info)?;
        if uuid.is_nil() || nguid == [0; 16] {
            return Err(Error::Invalid("a namespace's UUID and NGUID must not be zero".into()));
        }
        let config = lock(&self.shared.config);
        let subsystem = config.subsystem(nqn)?;
        let mut state = subsystem.state();
        if state.namespaces.values().any(|other| other.uuid == uuid || other.nguid == nguid) {
            return Err(Error::Exists(format!(
                "namespace with the UUID or NGUID of {uuid} in {nqn:?}; give each its own"
            )));
        }
        let lowest_free =
            || (1..).zip(state.namespaces.keys()).take_while(|(n, at)| n == *at).last();
        let nsid = options.nsid.unwrap_or_else(|| lowest_free().map_or(1, |(last, _)| last + 1));
        if !(1..=MAX_NAMESPACES).contains(&nsid) {
            return Err(Error::Invalid(format!(
                "namespace identifier {nsid} is not from 1 to {MAX_NAMESPACES}"
            )));
        }
        if state.namespaces.contains_key(&nsid) {
            return Err(Error::Exists(format!("namespace {nsid} in {nqn:?}")));
        }
        for driver in config.transports.values() {
            driver.transport.check_namespace(nqn, nsid, &info).map_err(vetoed(driver))?;
        }
        let counters = self.shared.groups.iter().map(|_| Counters::default()).collect();
        let namespace = Namespace { nsid, uuid, nguid, backend, info, orphans: 0.into(), counters };
        state.namespaces.insert(nsid, Arc::new(namespace));
        drop(state);
        self.shared.announce(&subsystem, Notice::Namespace(nsid));
        Ok(nsid)
    }

    /// Removes a namespace, and flushes its disk. Commands that have not reached it fail.
    pub fn remove_namespace(&self, nqn: &str, nsid: u32) -> Result<(), Error> {
        let subsystem = self.subsystem(nqn)?;
        let namespace = subsystem.state().namespaces.remove(&nsid);
        let namespace =
            namespace.ok_or_else(|| Error::NotFound(format!("namespace {nsid} in {nqn:?}")))?;
        self.shared.announce(&subsystem, Notice::Namespace(nsid));
        self.retire(nqn, vec![namespace]);
        Ok(())
    }

    /// Lets hosts reach a subsystem at an address that is [listened on](Self::listen).
    pub fn add_listener(&self, nqn: &str, address: &Address) -> Result<(), Error> {
        let config = lock(&self.shared.config);
        let subsystem = config.subsystem(nqn)?;
        let driver = &config.ports.get(address).ok_or_else(|| no_listener(address))?.driver;
        if subsystem.state().listeners.contains(address) {
            return Err(Error::Exists(format!("listener on {address} for {nqn:?}")));
        }
        driver.transport.check_listener(nqn, address.socket).map_err(vetoed(driver))?;
        subsystem.state().listeners.insert(address.clone());
        drop(config);
        self.shared.discovery_changed();
        Ok(())
    }

    /// Takes a subsystem off an address, disconnecting the hosts that reached it there.
    pub fn remove_listener(&self, nqn: &str, address: &Address) -> Result<(), Error> {
        let config = lock(&self.shared.config);
        let subsystem = config.subsystem(nqn)?;
        let port =
            config.ports.get(address).filter(|_| subsystem.state().listeners.remove(address));
        let port =
            port.ok_or_else(|| Error::NotFound(format!("listener on {address} for {nqn:?}")))?;
        port.driver.transport.listener_removed(nqn, address.socket);
        drop(config);
        self.shared.discovery_changed();
        self.disconnect(&subsystem, |controller| controller.port.address == *address);
        Ok(())
    }

    /// Puts a host on a subsystem's allow-list.
    pub fn add_host(&self, nqn: &str, host_nqn: &str) -> Result<(), Error> {
        check_name("host", host_nqn)?;
        if !self.subsystem(nqn)?.state().hosts.insert(host_nqn.to_owned()) {
            return Err(Error::Exists(format!("host {host_nqn:?} in {nqn:?}")));
        }
        self.shared.discovery_changed();
        Ok(())
    }

    /// Takes a host off the allow-list, and disconnects it unless any host is allowed.
    pub fn remove_host(&self, nqn: &str, host_nqn: &str) -> Result<(), Error> {
        let subsystem = self.subsystem(nqn)?;
        if !subsystem.state().hosts.remove(host_nqn) {
            return Err(Error::NotFound(format!("host {host_nqn:?} in {nqn:?}")));
        }
        self.access_changed(&subsystem);
        Ok(())
    }

    /// Admits every host, or only those on the allow-list, disconnecting the others.
    pub fn allow_any_host(&self, nqn: &str, allow: bool) -> Result<(), Error> {
        let subsystem = self.subsystem(nqn)?;
        subsystem.state().allow_any_host = allow;
        self.access_changed(&subsystem);
        Ok(())
    }

    fn subsystem(&self, nqn: &str) -> Result<Arc<Subsystem>, Error> {
        lock(&self.shared.config).subsystem(nqn)
    }

    fn access_changed(&self, subsystem: &Subsystem) {
        self.shared.discovery_changed();
        self.disconnect(subsystem, |controller| !subsystem.state().admits(&controller.host_nqn));
    }

    /// Ends the `chosen` controllers, and waits until nothing of theirs is in flight.
    fn disconnect(&self, subsystem: &Subsystem, chosen: impl Fn(&Controller) -> bool) {
        Barrier::wait(|barrier| {
            for controller in subsystem.controllers().iter().filter(|one| chosen(one)) {
                controller.end(&self.shared, Some(barrier));
            }
        });
    }

    /// Waits until no poll group uses namespaces that their subsystem no longer has.
    fn retire(&self, nqn: &str, namespaces: Vec<Arc<Namespace>>) {
        Barrier::wait(|barrier| {
            for namespace in &namespaces {
                self.shared.broadcast(|| Message::Retire(namespace.clone(), barrier.clone()));
            }
        });
        for namespace in namespaces {
            if let Err(error) = super::flush(&namespace) {
                tracing::error!("{error}");
            }
            for driver in lock(&self.shared.config).transports.values() {
                driver.transport.namespace_removed(nqn, namespace.nsid);
            }
        }
    }
}

impl Config {
    fn subsystem(&self, nqn: &str) -> Result<Arc<Subsystem>, Error> {
        self.subsystems.get(nqn).cloned().ok_or_else(|| no_subsystem(nqn))
    }
}

fn no_subsystem(nqn: &str) -> Error {
    Error::NotFound(format!("subsystem {nqn:?}"))
}

fn vetoed(driver: &Driver) -> impl FnOnce(String) -> Error {
    |reason| Error::Vetoed { transport: driver.name.clone(), reason }
}

fn check_name(kind: &str, name: &str) -> Result<(), Error> {
    let cause = match name.len() {
        0 => "is empty",
        len if len > MAX_NQN_BYTES => "is longer than 223 bytes",
        _ if name.contains(char::is_control) => "has a control character",
        _ if name.trim() != name => "starts or ends with a space",
        _ => return Ok(()),
    };
    Err(Error::Invalid(format!(
        "the {kind} name {name:?} {cause}; write it like nqn.2026-12.org.example:one"
    )))
}

fn check_ascii(kind: &str, text: Option<&str>, most: usize) -> Result<(), Error> {
    match text {
        Some(text) if text.len() > most || !text.bytes().all(|b| (b' '..=b'~').contains(&b)) => {
            Err(Error::Invalid(format!(
                "the {kind} {text:?} is not up to {most} printable ASCII characters"
            )))
        }
        _ => Ok(()),
    }
}

fn check_geometry(info: &Info) -> Result<(), Error> {
    let Info { description, size_bytes, block_bytes, .. } = info;
    if matches!(block_bytes, 512 | 4096) && *size_bytes >= u64::from(*block_bytes) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{description} has {size_bytes} bytes in blocks of {block_bytes}; it needs at least one \
         block, of 512 or 4096 bytes"
    )))
}

//! Control calls about namespaces.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use longbus_block::{Backend, Info};
use uuid::Uuid;

use super::subsystems::{check_name, vetoed};
use crate::model::reservation::{Keeper, Reservations};
use crate::model::{
    Counters, Namespace, Notice, Place, Policy, RangeLocks, Served, Throttle, lock,
};
use crate::{Error, NamespaceOptions, RateLimits, Target};

impl Target {
    /// Serves `backend` in a subsystem, and returns its namespace identifier.
    pub fn add_namespace(
        &self,
        nqn: &str,
        backend: Arc<dyn Backend>,
        options: &NamespaceOptions,
    ) -> Result<u32, Error> {
        let info = backend.info();
        let uuid = options.uuid.unwrap_or(info.uuid);
        let (nguid, eui64) = (options.nguid.unwrap_or(uuid.into_bytes()), options.eui64);
        check_geometry(&info)?;
        if uuid.is_nil() || nguid == [0; 16] || eui64 == Some([0; 8]) {
            return Err(Error::Invalid(
                "a namespace's UUID, NGUID and EUI-64 must not be zero".into(),
            ));
        }
        if let Some(protection) = options.protection {
            if !options.handlers.is_empty() {
                return Err(Error::Invalid(
                    "a namespace cannot have both handlers and protection information".into(),
                ));
            }
            self.subsystem(nqn)?;
            protection.label(&backend, &info)?;
        }
        let place = Arc::<Mutex<Place>>::default();
        let mut being_added = lock(&place);
        backend.sharing().inspect(|sharing| sharing.watch(Place::watcher(place.clone())));
        let (keeper, reservations) = open_reservations(&*backend, options, uuid)?;
        let config = lock(&self.shared.config);
        let subsystem = config.subsystem(nqn)?;
        let mut state = subsystem.state();
        let nsid = options.nsid.unwrap_or_else(|| state.free_nsid());
        let ana_group = options.ana_group.unwrap_or(nsid);
        subsystem.check_identifier("namespace identifier", nsid)?;
        subsystem.check_identifier("ANA group", ana_group)?;
        if state.namespaces.contains_key(&nsid) {
            return Err(Error::Exists(format!("namespace {nsid} in {nqn:?}")));
        }
        let namespace = Namespace {
            nsid,
            uuid,
            nguid,
            eui64,
            ana_group,
            protection: options.protection,
            handlers: options.handlers.clone(),
            backend,
            size_bytes: info.size_bytes.into(),
            info,
            orphans: 0.into(),
            locks: RangeLocks::default(),
            reservations: keeper,
            counters: self.shared.groups.iter().map(|_| Counters::default()).collect(),
            throttle: Throttle::default(),
            policy: Policy {
                hosts: options.hosts.clone(),
                removed: false,
                reservations,
                coming: None,
            }
            .into(),
        };
        if state.has_identifier_of(&namespace) {
            return Err(Error::Exists(format!(
                "namespace with the UUID, NGUID or EUI-64 of {uuid} in {nqn:?}; give each its own"
            )));
        }
        for driver in config.transports.values() {
            driver.transport.check_namespace(nqn, nsid, &namespace.info).map_err(vetoed(driver))?;
        }
        let namespace = Arc::new(namespace);
        state.insert_namespace(namespace.clone());
        subsystem.review_claims(&mut state);
        drop((state, config));
        let served = Served { shared: self.shared.clone(), subsystem, namespace };
        *being_added = Place::of(&served);
        drop(being_added);
        served.announce();
        Ok(nsid)
    }

    /// Removes a namespace, and flushes its disk. Commands that have not reached it fail.
    pub fn remove_namespace(&self, nqn: &str, nsid: u32) -> Result<(), Error> {
        let subsystem = self.subsystem(nqn)?;
        let namespace = subsystem.state().remove_namespace(nsid);
        let namespace = namespace.ok_or_else(|| no_namespace(nqn, nsid))?;
        subsystem.review_claims(&mut subsystem.state());
        let served = Served { shared: self.shared.clone(), subsystem, namespace };
        served.announce();
        self.retire(nqn, vec![served.namespace]);
        Ok(())
    }

    /// Takes a namespace's size from its backend again, tells hosts of a change, and returns it.
    pub fn resize_namespace(&self, nqn: &str, nsid: u32) -> Result<u64, Error> {
        let served = self.served(nqn, nsid)?;
        let info = served.namespace.backend.info();
        check_geometry(&info)?;
        served.resize(info.size_bytes);
        Ok(info.size_bytes)
    }

    /// Limits the rate of a namespace's I/O. Commands over the limit wait.
    pub fn set_limits(&self, nqn: &str, nsid: u32, limits: RateLimits) -> Result<(), Error> {
        self.served(nqn, nsid)?.namespace.throttle.set(limits);
        Ok(())
    }

    /// Changes who sees a namespace that was added with [`NamespaceOptions::hosts`]. On return,
    /// nothing is in flight for those who no longer do.
    pub fn set_namespace_hosts(
        &self,
        nqn: &str,
        nsid: u32,
        hosts: &BTreeSet<String>,
    ) -> Result<(), Error> {
        hosts.iter().try_for_each(|host| check_name("host", host))?;
        let Served { subsystem, namespace, .. } = self.served(nqn, nsid)?;
        let old =
            namespace.policy().hosts.as_mut().map(|old| std::mem::replace(old, hosts.clone()));
        let old = old.ok_or_else(|| {
            Error::Invalid(format!(
                "every host sees namespace {nsid} of {nqn:?}; add it again with a list of hosts"
            ))
        })?;
        subsystem.state().ana_changes += 1;
        self.shared.refresh(&[namespace]);
        self.shared.announce(&subsystem, Notice::Namespace(nsid), |to| {
            old.contains(&to.host_nqn) != hosts.contains(&to.host_nqn)
        });
        Ok(())
    }

    /// Says whether a namespace's storage can be reached. While it cannot, its ANA group is
    /// inaccessible on every listener. This does not wait for the commands that are stuck there.
    pub fn set_reachable(&self, nqn: &str, nsid: u32, reachable: bool) -> Result<(), Error> {
        self.served(nqn, nsid).map(|served| served.set_reachable(reachable))
    }

    fn served(&self, nqn: &str, nsid: u32) -> Result<Served, Error> {
        let subsystem = self.subsystem(nqn)?;
        let namespace = subsystem.namespace(nsid).ok_or_else(|| no_namespace(nqn, nsid))?;
        Ok(Served { shared: self.shared.clone(), subsystem, namespace })
    }

    /// Waits until no poll group uses namespaces that their subsystem no longer has.
    pub(super) fn retire(&self, nqn: &str, namespaces: Vec<Arc<Namespace>>) {
        namespaces.iter().for_each(|namespace| namespace.policy().removed = true);
        self.shared.refresh(&namespaces);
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

fn open_reservations(
    backend: &dyn Backend,
    options: &NamespaceOptions,
    uuid: Uuid,
) -> Result<(Option<Arc<Keeper>>, Reservations), Error> {
    if options.disable_reservations {
        return Ok((None, Reservations::new(uuid)));
    }
    let action = format!("read the reservations of {}", backend.info().description);
    let (keeper, reservations) = Keeper::open(backend, options.reservation_record.clone(), uuid)
        .map_err(Error::system(&action))?;
    Ok((Some(Arc::new(keeper)), reservations))
}

fn no_namespace(nqn: &str, nsid: u32) -> Error {
    Error::NotFound(format!("namespace {nsid} in {nqn:?}"))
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

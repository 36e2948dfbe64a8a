//! What an object must agree on with the others of its model.

use longbus_target::MAX_NAMESPACES;

use super::{Key, Listener, Model, Namespace, Object, missing};
use crate::disk::Disk;
use crate::error::Error;
use crate::value::is_default;

impl Model {
    pub(super) fn check(&self, object: &Object) -> Result<(), Error> {
        self.check_on(None, object)
    }

    /// `added` is the disk that it needs, if that is not in the model yet.
    pub(super) fn check_on(&self, added: Option<&Disk>, object: &Object) -> Result<(), Error> {
        object.check()?;
        let is_added = |need: &Key| added.is_some_and(|it| *need == Key::Disk(it.name.clone()));
        let is_missing = |need: &&Key| self.get(need).is_none() && !is_added(need);
        if let Some(need) = object.needs().iter().find(is_missing) {
            return Err(missing(need));
        }
        let disk = |name: &str| added.map_or_else(|| self.disk(name), Ok);
        if let Object::Pool(pool) = object
            && let Some(name) = pool.store.disk()
        {
            check_pool_disk(disk(name)?)?;
        }
        if let Object::Listener(listener) = object {
            self.check_tls(listener)?;
        }
        if let Object::Namespace(Namespace { subsystem, nsid, .. }) = object {
            let most = self.subsystem(subsystem)?.max_namespaces.unwrap_or(MAX_NAMESPACES);
            if !(1..=most).contains(nsid) {
                return Err(Error::invalid(format!(
                    "namespace identifier {nsid} is not from 1 to {most}, the max_namespaces of \
                     {subsystem:?}"
                )));
            }
        }
        if let Object::Namespace(namespace) = object {
            check_reservations(namespace, disk(&namespace.disk)?)?;
        }
        self.check_ana(object)?;
        let key = object.key();
        for thing in object.exclusive() {
            if let Some(holder) = self.holders.get(&*thing).filter(|holder| ***holder != key) {
                let remedy = match (object, self.get(holder)) {
                    (Object::Pool(_), _) => "a pool needs a disk of its own",
                    (_, Some(Object::Pool(_))) => "export the pool's volumes instead",
                    _ => "give each namespace its own",
                };
                return Err(Error::invalid(format!(
                    "{thing} is already used by {holder}; {remedy}"
                )));
            }
        }
        Ok(())
    }

    /// Whichever listener starts first opens the port, so none may leave TLS to another.
    fn check_tls(&self, new: &Listener) -> Result<(), Error> {
        let at = &new.address;
        match self.listeners_on(at).find(|other| other.subsystem != new.subsystem) {
            Some(other) if other.uses_tls() != new.uses_tls() => Err(Error::invalid(format!(
                "listeners on {at} disagree about TLS; use it for all of them, or take another port"
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses states that would not be reported, and groups that cannot exist.
    fn check_ana(&self, object: &Object) -> Result<(), Error> {
        let (nqn, groups): (_, Vec<u32>) = match object {
            Object::Listener(Listener { subsystem, ana, .. }) if !is_default(ana) => {
                self.expect_ana(subsystem)?;
                (subsystem, ana.groups.keys().copied().collect())
            }
            Object::Namespace(one) => (&one.subsystem, one.ana_group.into_iter().collect()),
            _ => return Ok(()),
        };
        let most = self.subsystem(nqn)?.max_namespaces.unwrap_or(MAX_NAMESPACES);
        match groups.iter().find(|group| !(1..=most).contains(group)) {
            Some(group) => Err(Error::invalid(format!(
                "ANA group {group} is not from 1 to {most}, the max_namespaces of {nqn:?}"
            ))),
            None => Ok(()),
        }
    }

    pub fn expect_ana(&self, nqn: &str) -> Result<(), Error> {
        match self.subsystem(nqn)?.ana_reporting {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{nqn:?} does not report ANA states; create it with ana_reporting"
            ))),
        }
    }
}

fn check_reservations(namespace: &Namespace, disk: &Disk) -> Result<(), Error> {
    let storage = &disk.storage;
    if !storage.is_shared() {
        return Ok(());
    }
    if namespace.reservation_file.is_some() {
        return Err(Error::invalid(format!(
            "{storage} keeps its reservations itself, for all its servers; leave their file out"
        )));
    }
    if namespace.disable_reservations {
        return Err(Error::invalid(format!(
            "{storage} must obey the reservations made through other gateways; leave them on"
        )));
    }
    Ok(())
}

fn check_pool_disk(Disk { name, storage, protection, .. }: &Disk) -> Result<(), Error> {
    let cause = if storage.volume().is_some() {
        "is a volume itself"
    } else if storage.is_shared() {
        "may be written by other servers"
    } else if storage.location().is_none() && !storage.is_volatile() {
        "keeps nothing"
    } else if protection.is_some() {
        "has protection information"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "disk {name:?} {cause}, so it cannot hold a pool; use a file or device"
    )))
}

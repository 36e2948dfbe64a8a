//! What an object must agree on with the others of its model.

use longbus_target::MAX_NAMESPACES;

use super::{Listener, Model, Namespace, Object, missing};
use crate::error::Error;
use crate::value::is_default;

impl Model {
    pub(super) fn check(&self, object: &Object) -> Result<(), Error> {
        object.check()?;
        if let Some(need) = object.needs().iter().find(|need| self.get(need).is_none()) {
            return Err(missing(need));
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
            self.check_reservations(namespace)?;
        }
        self.check_ana(object)?;
        let key = object.key();
        for thing in object.exclusive() {
            if let Some(holder) = self.holders.get(&*thing).filter(|holder| ***holder != key) {
                return Err(Error::invalid(format!(
                    "{thing} is already used by {holder}; give each namespace its own"
                )));
            }
        }
        Ok(())
    }

    fn check_reservations(&self, namespace: &Namespace) -> Result<(), Error> {
        let storage = &self.disk(&namespace.disk)?.storage;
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

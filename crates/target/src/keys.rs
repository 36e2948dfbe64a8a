//! The keys of hosts, and the control calls that set them.

use std::sync::Arc;

use longbus_auth::{dhchap, tls};
use longbus_wire::fabrics::DISCOVERY_NQN;

use crate::model::{Shared, lock};
use crate::{Error, Target};

/// The keys that one host has for one subsystem. By default there is none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostKeys {
    /// The host must prove this on each queue, before anything else.
    pub dhchap: Option<dhchap::Key>,
    /// The target proves this to the host, if the host asks.
    pub dhchap_controller: Option<dhchap::Key>,
    /// Lets the host in on listeners that use TLS, to this subsystem and to discovery.
    pub tls: Option<tls::Key>,
}

impl Target {
    /// Replaces a host's keys. Its connected queues carry on, and new ones need the new keys.
    ///
    /// Call it before [`add_host`](Self::add_host), so that the host is never admitted without
    /// them. [`remove_host`](Self::remove_host) forgets them.
    pub fn set_host_keys(&self, nqn: &str, host_nqn: &str, keys: HostKeys) -> Result<(), Error> {
        Self::check_name("host", host_nqn)?;
        let cause = match (&keys.dhchap, &keys.dhchap_controller) {
            (None, Some(_)) => "has a controller key but no key of its own",
            (Some(own), Some(other)) if own == other => "has the controller's key as its own",
            _ if keys.tls.is_some() && (nqn.contains(' ') || host_nqn.contains(' ')) => {
                "cannot use TLS, whose identities allow no space in a name"
            }
            _ => "",
        };
        if !cause.is_empty() {
            return Err(Error::Invalid(format!("host {host_nqn:?} of {nqn:?} {cause}")));
        }
        let subsystem = self.subsystem(nqn)?;
        let mut state = subsystem.state();
        match keys == HostKeys::default() {
            true => state.keys.remove(host_nqn),
            false => state.keys.insert(host_nqn.to_owned(), keys),
        };
        Ok(())
    }

    /// Sets the hashes and groups that DH-HMAC-CHAP may use from now on, the preferred first.
    pub fn set_dhchap_policy(&self, policy: dhchap::Policy) -> Result<(), Error> {
        if policy.hashes.is_empty() || policy.groups.is_empty() {
            return Err(Error::Invalid(
                "DH-HMAC-CHAP needs at least one hash and one group".into(),
            ));
        }
        lock(&self.shared.config).dhchap = policy;
        Ok(())
    }
}

/// Finds keys for a transport's handshakes, from any thread.
#[derive(Clone)]
pub struct Keyring(pub(crate) Arc<Shared>);

impl Keyring {
    /// The TLS keys that let a host reach a subsystem now. Any of its keys opens discovery.
    pub fn tls_keys(&self, host_nqn: &str, subsystem_nqn: &str) -> Vec<tls::Key> {
        let subsystems: Vec<_> = match (subsystem_nqn, &lock(&self.0.config).subsystems) {
            (DISCOVERY_NQN, all) => all.values().cloned().collect(),
            (nqn, all) => all.get(nqn).cloned().into_iter().collect(),
        };
        let mut keys = Vec::new();
        for subsystem in subsystems {
            let key = subsystem.state().keys.get(host_nqn).and_then(|keys| keys.tls.clone());
            keys.extend(key.filter(|key| !keys.contains(key)));
        }
        keys
    }
}

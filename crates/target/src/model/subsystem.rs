//! A named set of namespaces, and who may reach it where.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use uuid::Uuid;

use super::{Controller, Namespace, lock};
use crate::SubsystemOptions;

/// Higher controller identifiers are reserved.
const LAST_CONTROLLER_ID: u16 = 0xffef;

pub(crate) struct Subsystem {
    pub nqn: String,
    pub serial: String,
    pub model: String,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub namespaces: BTreeMap<u32, Arc<Namespace>>,
    pub listeners: BTreeSet<Address>,
    pub hosts: BTreeSet<String>,
    pub allow_any_host: bool,
    /// Each stays until its last queue has gone.
    pub controllers: BTreeMap<u16, Arc<Controller>>,
    last_controller_id: u16,
}

impl Subsystem {
    pub fn new(nqn: &str, options: &SubsystemOptions) -> Self {
        let derived_serial = || {
            let hash = Uuid::new_v5(&Uuid::NAMESPACE_OID, nqn.as_bytes());
            format!("{:X}", hash.simple())[..20].to_owned()
        };
        Self {
            nqn: nqn.to_owned(),
            serial: options.serial.clone().unwrap_or_else(derived_serial),
            model: options.model.clone().unwrap_or_else(|| "Longbus".to_owned()),
            state: Mutex::new(State { allow_any_host: options.allow_any_host, ..State::default() }),
        }
    }

    pub fn is_discovery(&self) -> bool {
        self.nqn == DISCOVERY_NQN
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn controllers(&self) -> Vec<Arc<Controller>> {
        self.state().controllers.values().cloned().collect()
    }

    pub fn namespace(&self, nsid: u32) -> Option<Arc<Namespace>> {
        self.state().namespaces.get(&nsid).cloned()
    }
}

impl State {
    pub fn admits(&self, host_nqn: &str) -> bool {
        self.allow_any_host || self.hosts.contains(host_nqn)
    }

    /// Identifiers go round, so that a host does not meet one that it still thinks is in use.
    pub fn free_controller_id(&mut self) -> Option<u16> {
        let last = self.last_controller_id;
        let mut ids = (last + 1..=LAST_CONTROLLER_ID).chain(1..=last);
        self.last_controller_id = ids.find(|id| !self.controllers.contains_key(id))?;
        Some(self.last_controller_id)
    }
}

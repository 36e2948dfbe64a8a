//! The ports that are open, each for as long as any listener names it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use longbus_target::{Paused, Target};
use longbus_wire::Address;
use serde_json::json;

use super::mdns::Announcer;
use crate::error::{Error, ErrorKind};
use crate::lock;
use crate::model::Listener;
use crate::value::Settings;

pub struct Ports {
    target: Arc<Target>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// By the address that was asked for.
    open: BTreeMap<Address, Port>,
    /// Where an earlier process had bound each address, until its port opens here.
    inherited: BTreeMap<Address, Address>,
    mdns: Option<Announcer>,
}

struct Port {
    /// It differs from the address that was asked for if that had port 0.
    bound: Address,
    settings: Settings,
    users: usize,
}

/// One use of a port. A port that this opened accepts once it is dropped.
pub struct Joined<'a> {
    ports: &'a Ports,
    address: Option<Address>,
    paused: Option<Paused>,
}

impl Joined<'_> {
    /// Keeps the use until [`Ports::leave`].
    pub fn stay(mut self) {
        self.address = None;
    }
}

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.address.take().map(|address| self.ports.leave(&address)) {
            tracing::error!("{error}");
        }
        self.paused = None;
    }
}

impl Table {
    fn announce(&mut self) {
        if let Some(mdns) = &mut self.mdns {
            mdns.announce(self.open.values().map(|port| port.bound.clone()).collect());
        }
    }
}

impl Ports {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, table: Mutex::default() }
    }

    /// `bound` is by the address that was asked for.
    pub fn inherit(&self, bound: BTreeMap<Address, Address>) {
        lock(&self.table).inherited = bound;
    }

    /// Counts one more user of a port, and opens it for the first.
    pub fn join(&self, listener: &Listener) -> Result<Joined<'_>, Error> {
        let Listener { address, settings, .. } = listener;
        let joined = |paused| Joined { ports: self, address: Some(address.clone()), paused };
        let mut table = lock(&self.table);
        if let Some(port) = table.open.get_mut(address) {
            if !settings.is_empty() && *settings != port.settings {
                return Err(Error::new(
                    ErrorKind::Exists,
                    format!(
                        "{address} is open with other settings; give all its listeners the same"
                    ),
                ));
            }
            port.users += 1;
            return Ok(joined(None));
        }
        let inherited = table.inherited.remove(address);
        let (bound, paused) =
            self.target.listen_paused(inherited.as_ref().unwrap_or(address), &json!(settings))?;
        table.open.insert(address.clone(), Port { bound, settings: settings.clone(), users: 1 });
        table.announce();
        Ok(joined(Some(paused)))
    }

    /// The last user has only discovery connections left to close, which wait for no disk.
    pub fn leave(&self, address: &Address) -> Result<(), Error> {
        let mut table = lock(&self.table);
        let Some(port) = table.open.get_mut(address) else { return Ok(()) };
        port.users -= 1;
        if port.users == 0 {
            let bound = port.bound.clone();
            table.open.remove(address);
            table.announce();
            self.target.stop_listening(&bound)?;
        }
        Ok(())
    }

    pub fn set_announcer(&self, announcer: Option<Announcer>) {
        let mut table = lock(&self.table);
        let replaced = std::mem::replace(&mut table.mdns, announcer);
        table.announce();
        // Its goodbye takes a while.
        drop(table);
        drop(replaced);
    }

    /// Each open port's address as it was asked for, and as it was bound.
    pub fn addresses(&self) -> Vec<(Address, Address)> {
        lock(&self.table).open.iter().map(|(at, port)| (at.clone(), port.bound.clone())).collect()
    }

    /// A listener's address, with the port that the kernel chose if it asked for port 0.
    pub fn bound(&self, address: &Address) -> Address {
        lock(&self.table).open.get(address).map_or(address, |port| &port.bound).clone()
    }
}

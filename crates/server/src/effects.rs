//! What starting, changing and stopping each kind of object does to the target.
//!
//! Any of these may wait for a disk. The caller keeps two calls from touching one object at once.

mod disks;
mod mdns;
mod namespaces;
mod passthrough;
mod pools;
mod ports;

use std::sync::Arc;

use longbus_target::{Options, Target};
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;

pub use self::disks::{Disks, OpenDisk};
pub use self::mdns::Announcer;
pub use self::namespaces::{Namespaces, Presentation, carry_reservations};
pub use self::pools::{OpenPool, Pools};
pub use self::ports::{Joined, Ports};
use crate::error::Error;
use crate::model::{Listener, Object, transports};

pub struct Effects {
    pub target: Arc<Target>,
    pub options: Options,
    pub disks: Disks,
    pub pools: Pools,
    pub namespaces: Namespaces,
    pub ports: Ports,
}

impl Effects {
    pub fn new(options: Options) -> Result<Self, Error> {
        let target = Arc::new(Target::start(&options)?);
        transports::register(&target)?;
        Ok(Self {
            disks: Disks::default(),
            pools: Pools::default(),
            namespaces: Namespaces::new(target.clone()),
            ports: Ports::new(target.clone()),
            target,
            options,
        })
    }

    /// Starts an object that needs nothing to be opened or read for it.
    pub fn start(&self, object: &Object) -> Result<(), Error> {
        match object {
            Object::Referral(one) => Ok(self.target.add_referral(&one.address, &one.nqn)?),
            Object::Listener(one) => self.add_listener(one),
            _ => self.update(object),
        }
    }

    /// Makes a change that `Object::can_become` allows, unless it is to a disk or to keys.
    pub fn update(&self, object: &Object) -> Result<(), Error> {
        let target = &self.target;
        match object {
            Object::Dhchap(one) => target.set_dhchap_policy(one.policy()?)?,
            Object::Discovery(one) => target.set_discovery_filter(one.filter()),
            Object::Namespace(one) => self.namespaces.set_hosts(one)?,
            Object::Listener(Listener { subsystem, address, ana, .. }) => {
                target.set_ana_states(subsystem, &self.ports.bound(address), &ana.states())?;
            }
            Object::Subsystem(one) => target.allow_any_host(&one.nqn, one.allow_any_host)?,
            _ => {}
        }
        Ok(())
    }

    /// Returns once nothing of the object is in flight.
    pub fn stop(&self, object: &Object) -> Result<(), Error> {
        let target = &self.target;
        match object {
            Object::Transport(one) => target.destroy_transport(&one.name)?,
            Object::Disk(disk) => drop(self.disks.remove(&disk.name)),
            Object::Pool(pool) => drop(self.pools.remove(&pool.name)),
            Object::Dhchap(_) => target.set_dhchap_policy(Default::default())?,
            Object::Discovery(_) => target.set_discovery_filter(Default::default()),
            Object::KeyFile(_) => {}
            Object::Subsystem(one) => target.remove_subsystem(&one.nqn)?,
            Object::Host(one) => target.remove_host(&one.subsystem, &one.nqn)?,
            Object::Namespace(one) => self.namespaces.withdraw(one)?,
            Object::Referral(one) => target.remove_referral(&one.address, &one.nqn)?,
            Object::Listener(Listener { subsystem, address, .. }) => {
                if subsystem != DISCOVERY_NQN {
                    target.remove_listener(subsystem, &self.ports.bound(address))?;
                }
                self.ports.leave(address)?;
            }
            Object::Mdns => self.ports.set_announcer(None),
        }
        Ok(())
    }

    fn add_listener(&self, listener: &Listener) -> Result<(), Error> {
        let Listener { subsystem, address, ana, .. } = listener;
        let joined = self.ports.join(listener)?;
        if subsystem != DISCOVERY_NQN {
            let bound: Address = self.ports.bound(address);
            self.target.add_listener_with(subsystem, &bound, &ana.states())?;
        }
        joined.stay();
        Ok(())
    }
}

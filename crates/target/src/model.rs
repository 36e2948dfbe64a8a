//! What the control side and the I/O threads share.
//!
//! Locks are taken in this order: configuration, subsystem, then a controller or a namespace. None is held while waiting
//! for anything, and none is taken for an I/O command that succeeds, past the first on a thread.

mod ana;
mod claims;
mod controller;
mod counters;
mod departed;
mod inquiry;
mod locks;
mod namespace;
pub(crate) mod protection;
pub(crate) mod reservation;
mod retained;
mod rights;
mod served;
mod subsystem;
mod throttle;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use longbus_memory::Pool;
use longbus_reactor::Mailbox;
use longbus_wire::Address;
use serde_json::Value;

pub use self::ana::{AnaState, AnaStates};
pub use self::controller::{Controller, Registers};
pub(crate) use self::controller::{ERROR_LOG_ENTRIES, Joined, Notice, QueueRef, Shutdown};
pub(crate) use self::counters::{Class, Counters};
pub use self::counters::{CommandTotals, IoTotals};
pub(crate) use self::locks::{Claim, RangeLocks};
pub(crate) use self::namespace::{Gate, Namespace, Policy};
pub use self::retained::Retained;
pub(crate) use self::retained::{GroupCounters, Lineage};
pub(crate) use self::rights::{Need, Rights};
pub(crate) use self::served::{Place, Served};
pub(crate) use self::subsystem::{CONTROLLER_IDS, Subsystem};
pub use self::throttle::RateLimits;
pub(crate) use self::throttle::Throttle;
use crate::Options;
use crate::group::{Message, Offload};
use crate::transport::{Factory, Limits, Transport};

pub(crate) struct Shared {
    pub options: Options,
    pub pool: Pool,
    pub groups: Vec<GroupHandle>,
    pub config: Mutex<Config>,
    pub offload: Offload,
    pub discovery: Arc<Subsystem>,
    pub started: Instant,
    /// That of the targets whose work this one took over.
    pub earlier_uptime: Mutex<Duration>,
    pub paused: AtomicBool,
    /// Who is told that a disk has a fault.
    pub faults: Mutex<Option<std::sync::mpsc::SyncSender<()>>>,
}

/// A poll group, as other threads see it.
pub(crate) struct GroupHandle {
    pub mailbox: Mailbox<Message>,
    /// Connections that it has or is about to get.
    pub connections: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Config {
    pub factories: BTreeMap<String, Arc<dyn Factory>>,
    pub transports: BTreeMap<String, Arc<Driver>>,
    pub ports: BTreeMap<Address, Arc<Port>>,
    /// Another target's ports that are not open here yet: each identifier, and socket if it moves.
    pub inherited: BTreeMap<Address, (u16, Option<OwnedFd>)>,
    pub subsystems: BTreeMap<String, Arc<Subsystem>>,
    /// Other discovery or NVM subsystems that the discovery log points to.
    pub referrals: BTreeSet<(Address, String)>,
    pub dhchap: longbus_auth::dhchap::Policy,
    /// The discovery log's generation counter.
    pub generation: u64,
}

/// A transport that was created.
pub(crate) struct Driver {
    pub name: String,
    pub transport: Box<dyn Transport>,
    pub limits: Limits,
}

/// An address that is listened on.
pub(crate) struct Port {
    pub id: u16,
    pub address: Address,
    pub driver: Arc<Driver>,
    pub options: Value,
    /// Its connections must have a secure channel.
    pub secure: bool,
}

/// Holds something up for as long as any clone of it exists.
#[derive(Clone)]
pub(crate) struct Barrier {
    _shared: Arc<Release>,
}

struct Release(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

impl Barrier {
    /// `release` runs on whichever thread drops the last clone.
    pub fn new(release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { _shared: Arc::new(Release(Some(Box::new(release)))) }
    }

    /// Runs `start`, then waits until every clone of its barrier has been dropped.
    pub fn wait(start: impl FnOnce(&Self)) {
        Self::wait_for(Duration::MAX, start);
    }

    /// As [`wait`](Self::wait), for at most `patience`. Returns whether they were dropped.
    pub fn wait_for(patience: Duration, start: impl FnOnce(&Self)) -> bool {
        let (open, closed) = mpsc::channel::<()>();
        start(&Self::new(move || drop(open)));
        closed.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Disconnected)
    }
}

impl Shared {
    pub fn uptime(&self) -> Duration {
        self.started.elapsed().saturating_add(*lock(&self.earlier_uptime))
    }

    pub fn send(&self, group: usize, message: Message) {
        self.groups[group].mailbox.send(message);
    }

    pub fn broadcast(&self, message: impl Fn() -> Message) {
        (0..self.groups.len()).for_each(|group| self.send(group, message()));
    }

    /// Has every group act on a change to `namespaces`, and waits until nothing that is no longer
    /// allowed is left in their backends.
    pub fn refresh(&self, namespaces: &[Arc<Namespace>]) {
        Barrier::wait(|barrier| self.start_refresh(namespaces, barrier));
    }

    pub fn start_refresh(&self, namespaces: &[Arc<Namespace>], barrier: &Barrier) {
        self.broadcast(|| Message::Refresh(namespaces.to_vec(), barrier.clone()));
    }

    /// Tells the `chosen` controllers of `subsystem` of a change.
    pub fn announce(
        &self,
        subsystem: &Subsystem,
        notice: Notice,
        chosen: impl Fn(&Controller) -> bool,
    ) {
        for controller in subsystem.controllers().iter().filter(|one| chosen(one)) {
            if let Some(admin) = controller.note(notice) {
                self.send(admin.group, Message::Notify(admin.queue));
            }
        }
    }

    /// Ends the `chosen` controllers, and waits until nothing of theirs is in flight.
    pub fn disconnect(
        &self,
        subsystem: &Subsystem,
        reason: &str,
        chosen: impl Fn(&Controller) -> bool,
    ) {
        Barrier::wait(|barrier| {
            for controller in subsystem.controllers().iter().filter(|one| chosen(one)) {
                let (host, id, nqn) = (&controller.host_nqn, controller.id, &subsystem.nqn);
                tracing::info!("dropped controller {id} of host {host:?} in {nqn:?}: {reason}");
                controller.end(self, Some(barrier));
            }
        });
    }

    pub fn discovery_changed(&self) {
        lock(&self.config).generation += 1;
        self.announce(&self.discovery, Notice::Discovery, |_| true);
    }
}

/// Locks `mutex`. A panic elsewhere is not passed on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

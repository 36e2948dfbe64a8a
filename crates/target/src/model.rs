//! What the control side and the I/O threads share.
//!
//! Locks are taken in this order: configuration, subsystem, controller. None is held while waiting
//! for anything, and none is taken for an I/O command that succeeds, past the first on a thread.

mod controller;
mod namespace;
mod subsystem;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Instant;

use longbus_memory::Pool;
use longbus_reactor::Mailbox;
use longbus_wire::Address;
use serde_json::Value;

pub use self::controller::{Controller, Registers};
pub(crate) use self::controller::{ERROR_LOG_ENTRIES, Notice, QueueRef, Shutdown};
pub(crate) use self::namespace::{Counter, Counters, Namespace};
pub(crate) use self::subsystem::Subsystem;
use crate::Options;
use crate::group::Message;
use crate::transport::{Factory, Limits, Transport};

pub(crate) struct Shared {
    pub options: Options,
    pub pool: Pool,
    pub groups: Vec<GroupHandle>,
    pub config: Mutex<Config>,
    pub discovery: Arc<Subsystem>,
    pub started: Instant,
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
    pub subsystems: BTreeMap<String, Arc<Subsystem>>,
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
}

/// Holds up a control call for as long as any clone of it exists.
#[derive(Clone)]
pub(crate) struct Barrier {
    _open: mpsc::Sender<()>,
}

impl Barrier {
    /// Runs `start`, then waits until every clone of its barrier has been dropped.
    pub fn wait(start: impl FnOnce(&Self)) {
        let (open, closed) = mpsc::channel();
        start(&Self { _open: open });
        let _ = closed.recv();
    }
}

impl Shared {
    pub fn send(&self, group: usize, message: Message) {
        self.groups[group].mailbox.send(message);
    }

    pub fn broadcast(&self, message: impl Fn() -> Message) {
        (0..self.groups.len()).for_each(|group| self.send(group, message()));
    }

    /// Tells the hosts of `subsystem` of a change.
    pub fn announce(&self, subsystem: &Subsystem, notice: Notice) {
        for controller in subsystem.controllers() {
            if let Some(admin) = controller.note(notice) {
                self.send(admin.group, Message::Notify(admin.queue));
            }
        }
    }

    pub fn discovery_changed(&self) {
        lock(&self.config).generation += 1;
        self.announce(&self.discovery, Notice::Discovery);
    }
}

/// Locks `mutex`. A panic elsewhere is not passed on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! A namespace's reservations, and where they are kept.

mod rules;

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use longbus_block::{Backend, Record};
use uuid::Uuid;

pub(crate) use self::rules::{Change, Reservations};
use crate::AbsentDisk;
use crate::handles::RequestId;
use crate::model::lock;

/// How a namespace's reservations are changed and kept.
pub(crate) struct Keeper {
    pub(super) record: Option<Arc<dyn Record>>,
    /// Other servers change the record too.
    pub(super) is_shared: bool,
    /// What the record is about: the namespace, or a shared disk under whatever UUID it is served.
    pub(super) uuid: Uuid,
    /// The first is being made.
    pub(super) jobs: Mutex<VecDeque<Job>>,
    /// Held while a change, ours or another server's, is put in force.
    pub(super) enforcing: Mutex<()>,
    /// It makes no more changes. Held while it makes one.
    stopped: Mutex<bool>,
}

/// A change that a request waits for.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub host: Uuid,
    pub change: Change,
    pub group: usize,
    pub request: RequestId,
}

impl Keeper {
    /// Returns the keeper, and the reservations that `namespace` starts with: those that it is
    /// `given`, or else those in `record`. A shared backend's own take the place of both.
    pub fn open(
        backend: &dyn Backend,
        record: Option<Arc<dyn Record>>,
        namespace: Uuid,
        given: Option<Reservations>,
    ) -> io::Result<(Self, Reservations)> {
        let out_of_reach = AbsentDisk::of(backend).is_some_and(|absent| absent.is_shared);
        let (record, is_shared, uuid) = match backend.sharing() {
            Some(sharing) => (Some(sharing as Arc<dyn Record>), true, backend.info().uuid),
            None if out_of_reach => (None, true, backend.info().uuid),
            None => (record, false, namespace),
        };
        let stored = record.as_ref().map_or(Ok(Vec::new()), |record| record.load())?;
        let stored = Reservations::decode(&stored, uuid)?;
        let kept = match given.filter(|given| !is_shared && !given.is_untouched()) {
            Some(given) => {
                let given = given.moved_to(uuid, record.is_some());
                let outdated = (given.persist || stored.persist) && given != stored;
                if let Some(record) = record.as_ref().filter(|_| outdated) {
                    record.update(&mut |_| Some(given.encode()))?;
                }
                given
            }
            None if stored.persist || is_shared => stored,
            None => Reservations::new(uuid),
        };
        Ok((
            Self {
                record,
                is_shared,
                uuid,
                jobs: Default::default(),
                enforcing: Default::default(),
                stopped: out_of_reach.into(),
            },
            kept,
        ))
    }

    pub fn can_persist(&self) -> bool {
        self.record.is_some() || self.is_shared
    }

    /// Waits for the change that is being made, and holds up the rest. Setting the flag fails them.
    pub fn stop(&self) -> MutexGuard<'_, bool> {
        lock(&self.stopped)
    }

    /// Ends all changes, so that what was retained is final. A shared record needs no such care,
    /// and may be out of reach.
    pub fn close(&self) {
        if !self.is_shared {
            *self.stop() = true;
        }
    }
}

//! Reservation commands.
//!
//! A change may have to be stored, and has to wait for the I/O of the hosts that it fences. So the
//! changes of a namespace are made one after another, by a thread that lives while there are any.

mod rules;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, thread};

use longbus_block::{Backend, Record};
use longbus_wire::opcode::nvm;
use longbus_wire::reservation::{EXTENDED, Keys, Registrant, Report};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Status};
use uuid::Uuid;

pub(crate) use self::rules::{Change, Reservations};
use crate::AbsentDisk;
use crate::group::{Core, Message, Outcome, Stage};
use crate::model::{Barrier, Controller, Namespace, Notice, Served, lock};
use crate::transport::RequestId;

/// The most changes that wait for one namespace.
const MAX_WAITING: usize = 1024;

/// How a namespace's reservations are changed and kept.
pub(crate) struct Keeper {
    record: Option<Arc<dyn Record>>,
    /// Other servers change the record too.
    is_shared: bool,
    /// What the record is about: the namespace, or a shared disk under whatever UUID it is served.
    uuid: Uuid,
    /// The first is being made.
    jobs: Mutex<VecDeque<Job>>,
    /// Held while a change, ours or another server's, is put in force.
    enforcing: Mutex<()>,
    /// It makes no more changes. Held while it makes one.
    stopped: Mutex<bool>,
}

#[derive(Clone, Copy)]
struct Job {
    host: Uuid,
    change: Change,
    group: usize,
    request: RequestId,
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
        let (jobs, enforcing) = Default::default();
        Ok((Self { record, is_shared, uuid, jobs, enforcing, stopped: out_of_reach.into() }, kept))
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

impl Served {
    /// Puts in force what some server has stored.
    pub(super) fn follow_reservations(&self, stored: &[u8]) {
        let Some(Keeper { uuid, .. }) = self.namespace.reservations.as_deref() else { return };
        self.enforce(Reservations::decode(stored, *uuid).unwrap_or_else(|error| {
            tracing::error!(
                "namespace {uuid} refuses all I/O, as its reservations are unknown: {error}"
            );
            Reservations::excluding_everybody(*uuid)
        }));
    }

    fn work(&self, keeper: &Keeper) {
        let mut next = lock(&keeper.jobs).front().copied();
        while let Some(job) = next {
            let outcome = match *keeper.stop() {
                true => Err(Status::NAMESPACE_NOT_READY),
                false => self.store(keeper, &job).map(|new| self.enforce(new)),
            };
            self.shared.send(job.group, Message::Resume(job.request, outcome));
            let mut jobs = lock(&keeper.jobs);
            jobs.pop_front();
            next = jobs.front().copied();
        }
    }

    /// Works out the new state, and makes it durable if it has to be.
    fn store(&self, keeper: &Keeper, job: &Job) -> Result<Reservations, Status> {
        let (uuid, known) = (keeper.uuid, self.namespace.policy().reservations.clone());
        let after = |old: &Reservations| old.after(job.host, job.change);
        let mut new = after(&known);
        let stored = match &keeper.record {
            Some(record) if keeper.is_shared => record.update(&mut |stored| {
                let old = Reservations::decode(stored, uuid).map_err(|_| Status::INTERNAL_ERROR);
                new = old.and_then(|old| after(&old));
                new.as_ref().ok().map(Reservations::encode)
            }),
            Some(record) if new.as_ref().is_ok_and(|new| new.persist || known.persist) => {
                record.update(&mut |_| new.as_ref().ok().map(Reservations::encode))
            }
            _ => Ok(()),
        };
        stored.map_err(|error| {
            tracing::error!("cannot store the reservations of namespace {uuid}: {error}");
            Status::INTERNAL_ERROR
        })?;
        new
    }

    /// Puts `new` in force, and returns when nothing that it forbids is left in the backend. Only
    /// then does any host gain a right or see the change, so a new holder is never overwritten.
    fn enforce(&self, new: Reservations) {
        let Self { shared, subsystem, namespace } = self;
        let _alone = namespace.reservations.as_ref().map(|keeper| lock(&keeper.enforcing));
        let old = namespace.policy().reservations.clone();
        // Another server's change and our own may be heard of in either order.
        if !new.supersedes(&old) {
            return;
        }
        let notices = new.notices(&old);
        let aborted = new.aborted(&notices);
        namespace.policy().coming = Some(new.clone());
        Barrier::wait(|barrier| {
            if !aborted.is_empty() {
                shared.broadcast(|| {
                    Message::AbortHosts(namespace.clone(), aborted.clone(), barrier.clone())
                });
            }
            shared.start_refresh(std::slice::from_ref(namespace), barrier);
        });
        let mut policy = namespace.policy();
        (policy.reservations, policy.coming) = (new, None);
        drop(policy);
        namespace.share_reservations();
        shared.refresh(std::slice::from_ref(namespace));
        for (host, kind) in notices {
            shared.announce(subsystem, Notice::Reservation(namespace.nsid, kind), |to| {
                to.host() == host && namespace.is_visible_to(&to.host_nqn)
            });
        }
    }
}

impl Controller {
    /// The identity that reservations are made in.
    pub(crate) fn host(&self) -> Uuid {
        Uuid::from_bytes(self.host_id)
    }
}

impl Core {
    /// Runs a reservation command that has its data.
    pub(crate) fn reserve(&mut self, id: RequestId) {
        if let Err(status) = self.start_reserving(id) {
            self.complete(id, Err(status));
        }
    }

    fn start_reserving(&mut self, id: RequestId) -> Outcome {
        let slot = &self.slots[id];
        let namespace = self.views[slot.view.ok_or(Status::INVALID_NAMESPACE)?].namespace.clone();
        namespace.reservations.as_ref().ok_or(Status::INVALID_OPCODE)?;
        let (command, mut keys) = (slot.command, Keys::default());
        if command.opcode == nvm::RESERVATION_REPORT {
            let controller = self.queue(slot.queue).controller.as_ref();
            let report =
                report(controller.ok_or(Status::INTERNAL_ERROR)?, &namespace, &command, slot.len)?;
            let data = &mut self.slots[id].data;
            data.zero();
            data.write_at(0, &report);
            self.complete(id, Ok(()));
            return Ok(());
        }
        let len = if command.opcode == nvm::RESERVATION_RELEASE { 8 } else { 16 };
        if slot.data.len() < len {
            return Err(Status::DATA_SGL_LENGTH_INVALID);
        }
        slot.data.read_at(0, &mut keys.as_mut_bytes()[..len]);
        self.change_reservations(id, namespace, Change::parse(&command, keys)?)
    }

    /// Queues a change, with which the request will complete.
    pub(crate) fn change_reservations(
        &mut self,
        id: RequestId,
        namespace: Arc<Namespace>,
        change: Change,
    ) -> Outcome {
        let controller = self.queue(self.slots[id].queue).controller.clone();
        let controller = controller.ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        let keeper = namespace.reservations.clone().ok_or(Status::INVALID_FIELD)?;
        if change.asks_to_persist() && !keeper.can_persist() {
            self.warn(format_args!(
                "host {:?} wants the reservations of namespace {} to persist; give them a file or \
                 a state folder",
                controller.host_nqn, namespace.nsid
            ));
            return Err(Status::INVALID_FIELD);
        }
        let mut jobs = lock(&keeper.jobs);
        if jobs.len() >= MAX_WAITING {
            return Err(Status::NAMESPACE_NOT_READY);
        }
        if jobs.is_empty() {
            let (shared, subsystem) = (self.shared.clone(), controller.subsystem.clone());
            let (served, keeper) = (Served { shared, subsystem, namespace }, keeper.clone());
            let thread = thread::Builder::new().name("longbus-reserve".into());
            thread.spawn(move || served.work(&keeper)).map_err(|_| Status::INTERNAL_ERROR)?;
        }
        jobs.push_back(Job { host: controller.host(), change, group: self.index, request: id });
        self.release_buffers(id);
        self.slots[id].stage = Stage::AwaitingOthers;
        Ok(())
    }
}

/// The data of Reservation Report, as far as it was asked for.
fn report(
    asker: &Controller,
    namespace: &Namespace,
    command: &Command,
    sgl_bytes: u32,
) -> Result<Vec<u8>, Status> {
    let len = (u64::from(command.cdw10.get()) + 1) * 4;
    if command.cdw11.get() & EXTENDED == 0 {
        return Err(Status::HOST_ID_INCONSISTENT_FORMAT);
    }
    if len != u64::from(sgl_bytes) {
        return Err(Status::DATA_SGL_LENGTH_INVALID);
    }
    let (state, controllers) =
        (namespace.policy().reservations.clone(), asker.subsystem.controllers());
    let mut header = Report::default();
    header.generation.set(state.generation);
    header.regctl.set(state.registrants.len().try_into().unwrap_or(u16::MAX));
    (header.rtype, header.ptpls) = (state.rtype(), state.persist.into());
    let mut data = header.as_bytes().to_vec();
    for (&host, &key) in &state.registrants {
        let mut entry = Registrant::default();
        entry
            .cntlid
            .set(controllers.iter().find(|one| one.host() == host).map_or(u16::MAX, |one| one.id));
        (entry.rcsts, entry.rkey, entry.hostid) =
            (state.is_holder(host).into(), key.into(), host.into_bytes());
        data.extend(entry.as_bytes());
    }
    data.truncate(sgl_bytes as usize);
    Ok(data)
}

//! Changing a namespace's reservations.
//!
//! A change may have to be stored, and has to wait for the I/O of the hosts that it fences. So the
//! changes of a namespace are made one after another, by a thread that lives while there are any.

use std::sync::Arc;
use std::thread;

use longbus_wire::Status;

use super::Served;
use crate::model::reservation::{Job, Keeper, Reservations};
use crate::model::{Barrier, Message, Notice, Outcome, lock};

/// The most changes that wait for one namespace.
const MAX_WAITING: usize = 1024;

impl Served {
    /// Has a change made, after which its request is resumed.
    pub fn queue_change(self, keeper: &Arc<Keeper>, job: Job) -> Outcome {
        let mut jobs = lock(&keeper.jobs);
        if jobs.len() >= MAX_WAITING {
            return Err(Status::NAMESPACE_NOT_READY);
        }
        if jobs.is_empty() {
            let keeper = keeper.clone();
            let thread = thread::Builder::new().name("longbus-reserve".into());
            thread.spawn(move || self.work(&keeper)).map_err(|_| Status::INTERNAL_ERROR)?;
        }
        jobs.push_back(job);
        Ok(())
    }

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
        let uuid = keeper.uuid;
        let known = self.namespace.policy().reservations.clone();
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
        policy.reservations = new;
        policy.coming = None;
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

//! The life of a poll group's requests.
//!
//! The state is in the parts: queues, requests, views of namespaces, admission and range locks.
//! None of them calls another's owner. [`Core`] takes each request through them, and queues the calls
//! that are due to transports.

mod access;
mod dispatch;
mod execute;
mod fused;
mod receive;
mod respond;
mod teardown;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use longbus_block::Io;
use longbus_reactor::Reactor;

use crate::admission::{Admission, Holders};
use crate::clock::Clock;
use crate::completions::Completions;
use crate::handles::{QueueId, RequestId};
use crate::model::{Mailbox, Message, Shared};
use crate::queue::{Queue, Queues};
use crate::range_locks::RangeLocks;
use crate::request::{Requests, Stage, Wait};
use crate::statistics::{Accounting, Statistics};
use crate::view::Views;
use crate::warnings::Warnings;

/// How often requests are retried that wait for something which announces nothing.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A call that is due to a queue's transport.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Fetch(RequestId),
    Respond(RequestId),
    Abort(RequestId),
    Remove,
}

pub(crate) struct Core {
    pub shared: Arc<Shared>,
    /// The group's place among the target's.
    pub index: usize,
    pub reactor: Reactor,
    pub clock: Clock,
    pub warnings: Warnings,
    pub queues: Queues,
    pub requests: Requests,
    pub views: Views,
    pub admission: Admission,
    pub locks: RangeLocks,
    pub accounting: Accounting,
    pub actions: VecDeque<(QueueId, Action)>,
    /// No more commands are taken.
    pub draining: bool,
    /// No socket is read, and no command that waits is started.
    pub paused: bool,
    /// This turn began with a look for events that did not wait, and found none.
    pub spinning: bool,
    /// Requests in [`Stage::Blocked`], oldest first, among some that have left it.
    blocked: VecDeque<RequestId>,
    /// The views that may have `refused` requests. Those are not retried for other disks' completions.
    full_views: Vec<usize>,
    /// Reads that are answered from a lease, and must give it up.
    revoked: Vec<RequestId>,
    next_retry: Option<Instant>,
    /// Room for one round's worth of each.
    pub completions: Completions,
    unthrottled: Vec<RequestId>,
}

impl Core {
    pub fn new(shared: Arc<Shared>, index: usize, reactor: Reactor) -> Self {
        Self {
            clock: Clock::new(shared.started),
            warnings: Warnings::default(),
            queues: Queues::default(),
            requests: Requests::default(),
            views: Views::new(Io::new(reactor.waker().clone()), shared.groups.len() == 1),
            admission: Admission::new(&shared),
            locks: RangeLocks::new(shared.clone(), index),
            accounting: Accounting::new(index),
            actions: VecDeque::new(),
            draining: false,
            paused: false,
            spinning: false,
            blocked: VecDeque::new(),
            full_views: Vec::new(),
            revoked: Vec::new(),
            next_retry: None,
            completions: Completions::default(),
            unthrottled: Vec::new(),
            shared,
            index,
            reactor,
        }
    }

    /// The queue that a request came on.
    #[inline]
    pub fn queue_of(&self, id: RequestId) -> &Queue {
        &self.queues[self.requests[id].queue]
    }

    /// Where other threads reach this group.
    pub fn mailbox(&self) -> &Mailbox {
        &self.shared.groups[self.index].mailbox
    }

    /// Collects what backends have finished, and retries what waits. Returns whether any of it
    /// moved; if not, every submitted operation is with the kernel.
    pub fn progress(&mut self, now: Instant) -> bool {
        self.completions.poll(&mut self.views.io);
        let mut moved = false;
        if let Some(mut batch) = self.completions.take_batch() {
            batch.drain(..).for_each(|completion| self.backend_completed(completion));
            self.completions.recycle(batch);
            moved = true;
        }
        if self.needs_retry() && self.next_retry.is_none_or(|due| due <= now) {
            self.next_retry = Some(now + RETRY_INTERVAL);
            self.with_holders(Admission::look_again);
            self.unblock_refused();
            if !self.paused {
                self.release_throttled();
                if self.admission.wants_reclaim(self.clock.instant_ns()) {
                    self.shared.broadcast(|| Message::Reclaim);
                }
            }
            moved = true;
        }
        moved |= self.locks.take_granted();
        if moved {
            self.retry_blocked();
        }
        self.views.report_drained(&self.requests);
        !self.paused && self.admit_waiting() || moved
    }

    /// Whether a request waits for something that another thread may bring about in silence.
    pub fn needs_retry(&self) -> bool {
        !self.blocked.is_empty()
            || !self.revoked.is_empty()
            || self.admission.has_waiting()
            || !self.full_views.is_empty()
            || self.views.is_throttling()
    }

    /// Makes a request wait until [`retry_blocked`](Self::retry_blocked).
    fn block(&mut self, id: RequestId) {
        self.requests[id].stage = Stage::Blocked;
        self.blocked.push_back(id);
    }

    /// Has the next retry include the requests for which backends had no room.
    pub fn unblock_refused(&mut self) {
        for key in self.full_views.drain(..) {
            if let Some(view) = self.views.all.get_mut(key) {
                self.blocked.extend(view.refused.drain(..));
            }
        }
    }

    pub fn retry_blocked(&mut self) {
        self.copy_revoked_leases();
        for _ in 0..self.blocked.len() {
            let next = self.blocked.pop_front();
            if let Some(id) = next.filter(|&id| self.requests.is(id, &Stage::Blocked)) {
                self.requests[id].stage = Stage::Received;
                self.execute(id);
            }
        }
    }

    /// Goes on with the requests that the rate limits now allow.
    fn release_throttled(&mut self) {
        let mut allowed = mem::take(&mut self.unthrottled);
        self.views.unthrottle(&self.requests, self.clock.instant(), &mut allowed);
        for id in allowed.drain(..) {
            // It may have failed along with its partner.
            if self.requests.waits(id, Wait::RateLimit) {
                self.unpark(id, Self::proceed);
            }
        }
        self.unthrottled = allowed;
    }

    /// Lets in the requests whose turn for buffers has come. Returns whether there were any.
    #[inline]
    fn admit_waiting(&mut self) -> bool {
        let mut admitted = false;
        for id in self.admission.begin_round().into_iter().flatten() {
            if self.with_holders(|admission, holders| admission.retry(holders, id)) {
                self.unpark(id, Self::buffered);
                admitted = true;
            }
        }
        while let Some(id) = self.with_holders(Admission::next_under_share) {
            self.unpark(id, Self::buffered);
            admitted = true;
        }
        admitted
    }

    #[inline]
    pub fn with_holders<T>(
        &mut self,
        call: impl FnOnce(&mut Admission, &mut Holders<'_>) -> T,
    ) -> T {
        let Self { admission, requests, queues, views, .. } = self;
        call(admission, &mut Holders { requests, queues, views })
    }

    /// Takes a parked request on to `next`, with the data that came in its capsule.
    pub fn unpark(&mut self, id: RequestId, next: fn(&mut Self, RequestId, &[u8])) {
        let in_capsule = self.requests.unpark(id);
        next(self, id, &in_capsule);
        self.requests.recycle(in_capsule);
    }

    pub fn tick(&mut self) {
        self.warnings.tick();
        self.views.tick();
        self.send_back_held();
        self.close_overdue_queues();
        self.expire_first_halves();
        self.expire_aborts();
    }

    /// Whether only event requests and held commands are left, which may wait for ever.
    pub fn is_drained(&self) -> bool {
        let mut slots = self.requests.iter().map(|(_, slot)| slot);
        slots.all(|slot| slot.stage == Stage::AwaitingEvent || slot.wait() == Some(Wait::Disk))
    }

    pub fn statistics(&self) -> Statistics {
        let slots = || self.requests.iter().map(|(_, slot)| slot);
        Statistics {
            queues: self.queues.len(),
            requests: slots().count(),
            awaiting_buffers: slots().filter(|slot| slot.wait() == Some(Wait::Buffers)).count(),
            buffers_held: slots().map(|slot| slot.memory.buffers_held).sum(),
            buffers_available: self.admission.available(),
            ..self.accounting.totals.clone()
        }
    }
}

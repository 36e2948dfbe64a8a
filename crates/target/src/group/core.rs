//! The state of a poll group that its transports work on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use longbus_block::{Completion, Io};
use longbus_reactor::Reactor;
use slab::Slab;

use super::admission::Admission;
use super::clock::Clock;
use super::express::Tally;
use super::slots::Slots;
use super::view::Views;
use super::{Queue, RETRY_INTERVAL, Stage, Statistics};
use crate::model::Shared;
use crate::transport::{QueueId, RequestId};

/// The most warnings that peers can cause on one thread in one tick.
const WARNINGS_PER_TICK: u32 = 10;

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
    pub io: Io,
    pub queues: Slab<Queue>,
    pub queue_generation: u32,
    pub slots: Slots,
    pub views: Views,
    pub admission: Admission,
    pub actions: VecDeque<(QueueId, Action)>,
    pub(super) tallies: Vec<Tally>,
    /// Requests in [`Stage::Blocked`], oldest first, among some that have left it.
    pub blocked: VecDeque<RequestId>,
    /// A request of this group may have been granted the blocks that it waits for.
    pub lock_released: bool,
    /// Reads that are answered from a lease, and are no longer allowed.
    pub revoked: Vec<RequestId>,
    /// No more commands are taken.
    pub draining: bool,
    /// No socket is read, and no command that waits is started.
    pub paused: bool,
    /// This turn began with a look for events that did not wait, and found none.
    pub spinning: bool,
    /// Only its running totals are kept up to date.
    pub totals: Statistics,
    completions: Vec<Completion>,
    next_retry: Option<Instant>,
    /// Warnings in this tick, printed or not.
    warnings: u32,
}

impl Core {
    pub fn new(shared: Arc<Shared>, index: usize, reactor: Reactor) -> Self {
        Self {
            admission: Admission::new(&shared),
            io: Io::new(reactor.waker().clone()),
            clock: Clock::new(shared.started),
            shared,
            index,
            reactor,
            queues: Slab::new(),
            queue_generation: 0,
            slots: Slots::default(),
            views: Views::default(),
            actions: VecDeque::new(),
            tallies: Vec::new(),
            blocked: VecDeque::new(),
            lock_released: false,
            revoked: Vec::new(),
            draining: false,
            paused: false,
            spinning: false,
            totals: Statistics::default(),
            completions: Vec::new(),
            next_retry: None,
            warnings: 0,
        }
    }

    /// Collects what backends have finished, and retries what waits. Returns whether any of it
    /// moved; if not, every submitted operation is with the kernel.
    pub fn progress(&mut self, now: Instant) -> bool {
        self.io.poll(&mut self.completions);
        let mut moved = !self.completions.is_empty();
        if moved {
            let mut completions = mem::take(&mut self.completions);
            completions.drain(..).for_each(|completion| self.backend_completed(completion));
            self.completions = completions;
        }
        if self.needs_retry() && self.next_retry.is_none_or(|due| due <= now) {
            self.next_retry = Some(now + RETRY_INTERVAL);
            self.admission.look_again();
            if !self.paused {
                self.release_throttled();
                self.ask_for_buffers();
            }
            moved = true;
        }
        moved |= mem::take(&mut self.lock_released);
        if moved {
            self.retry_blocked();
        }
        if !self.views.draining.is_empty() {
            self.report_drained();
        }
        !self.paused && self.admit_waiting() || moved
    }

    /// Whether a request waits for something that another thread may bring about in silence.
    pub fn needs_retry(&self) -> bool {
        !self.blocked.is_empty()
            || !self.revoked.is_empty()
            || self.admission.waits_for_pool()
            || !self.views.throttling.is_empty()
    }

    pub fn tick(&mut self) {
        let hidden = mem::take(&mut self.warnings).saturating_sub(WARNINGS_PER_TICK);
        if hidden > 0 {
            tracing::warn!("{hidden} more warnings were not shown");
        }
        self.admission.look_again();
        self.shorten_line();
        self.send_back_held();
        self.check_queue_timers();
    }

    /// Logs something that a peer can cause at will.
    pub fn warn(&mut self, message: fmt::Arguments<'_>) {
        self.warnings = self.warnings.saturating_add(1);
        if self.warnings <= WARNINGS_PER_TICK {
            tracing::warn!("{message}");
        }
    }

    pub fn stall_timeout(&self) -> Duration {
        self.shared.options.stall_timeout
    }

    /// Whether only event requests and held commands are left, which may wait for ever.
    pub fn is_drained(&self) -> bool {
        self.slots
            .in_use()
            .all(|(_, slot)| matches!(slot.stage, Stage::AwaitingEvent | Stage::Held))
    }

    pub fn statistics(&self) -> Statistics {
        let slots = || self.slots.in_use().map(|(_, slot)| slot);
        Statistics {
            queues: self.queues.len(),
            requests: slots().count(),
            awaiting_buffers: slots().filter(|slot| slot.stage == Stage::AwaitingBuffers).count(),
            buffers_held: slots().map(|slot| slot.buffers_held).sum(),
            buffers_available: self.admission.available(),
            ..self.totals.clone()
        }
    }
}

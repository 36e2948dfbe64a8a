//! Counting what a poll group does.

use longbus_wire::opcode::nvm;
use serde_json::Value;

use crate::clock::Clock;
use crate::handles::QueueId;
use crate::model::{Class, Counters};
use crate::queue::{Queue, Queues};
use crate::request::Slot;
use crate::view::Views;

/// What a poll group holds at one moment, and has done so far.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Queues, those being torn down included.
    pub queues: usize,
    /// Requests in any state.
    pub requests: usize,
    /// Of those, how many wait for buffers.
    pub awaiting_buffers: usize,
    /// Buffers of the pool that requests hold.
    pub buffers_held: usize,
    /// Buffers that the group could take.
    pub buffers_available: usize,
    /// How many admin queues have ever connected.
    pub admin_connects: u64,
    /// How many I/O queues have.
    pub io_connects: u64,
    /// How many I/O commands were ever answered.
    pub io_commands: u64,
    /// How many plain reads and writes have taken the fast path.
    pub fast_path_commands: u64,
    /// Each transport's name and own counters.
    pub transports: Vec<(String, Value)>,
}

/// Keeps a group's share of the counters of its queues and namespaces.
pub(crate) struct Accounting {
    group: usize,
    /// Only its running totals are kept up to date.
    pub totals: Statistics,
    tallies: Vec<Tally>,
}

/// Commands that were answered at once, and are counted together when their batch ends.
struct Tally {
    queue: QueueId,
    /// The tally is one of its users.
    view: usize,
    arrived_ns: u64,
    /// The commands and the bytes, of reads and then of writes.
    totals: [(u64, u64); 2],
}

impl Accounting {
    pub fn new(group: usize) -> Self {
        Self { group, totals: Statistics::default(), tallies: Vec::new() }
    }

    /// Adds an I/O command to the counters of its queue and namespace, unless it is there already.
    #[inline]
    pub fn count(&mut self, slot: &Slot, queue: &Queue, views: &Views, clock: &Clock) {
        let is_io = queue.qid != 0 && slot.command.fctype().is_none();
        let Some(arrived_ns) = slot.arrived_ns.filter(|_| is_io) else { return };
        self.totals.io_commands += 1;
        let latency_ns = clock.instant_ns().saturating_sub(arrived_ns);
        let disk_bytes = slot.plan.disk_bytes;
        let record = |counters: &Counters| {
            if !slot.completion.status().is_success() {
                return counters.errors.add(1);
            }
            counters.record(slot.class(), 1, slot.memory.len.into(), latency_ns);
            match slot.command.opcode {
                nvm::DATASET_MANAGEMENT if disk_bytes > 0 => {
                    counters.deallocate.record(1, disk_bytes, latency_ns);
                }
                nvm::COPY => counters.copy.record(1, disk_bytes, latency_ns),
                _ => {}
            }
        };
        record(&queue.counters);
        if let Some(key) = slot.view() {
            record(&views[key].namespace.counters[self.group]);
        }
    }

    /// Notes a read or write of `len` bytes that has been answered at once.
    #[inline(always)]
    pub fn tally(
        &mut self,
        (queue, view): (QueueId, usize),
        writes: bool,
        len: u32,
        views: &mut Views,
        clock: &Clock,
    ) {
        let tally = match self.tallies.last_mut() {
            Some(last) if (last.queue, last.view) == (queue, view) => last,
            _ => {
                views.enter(view);
                let arrived_ns = clock.instant_ns();
                self.tallies.push_mut(Tally { queue, view, arrived_ns, totals: [(0, 0); 2] })
            }
        };
        let (commands, bytes) = &mut tally.totals[usize::from(writes)];
        *commands += 1;
        *bytes += u64::from(len);
    }

    #[inline]
    pub fn has_tallies(&self) -> bool {
        !self.tallies.is_empty()
    }

    /// Counts the commands that were answered at once.
    pub fn count_tallies(&mut self, queues: &Queues, views: &mut Views, clock: &Clock) {
        while let Some(Tally { queue, view, arrived_ns, totals }) = self.tallies.pop() {
            let latency_ns = clock.instant_ns().saturating_sub(arrived_ns);
            let of_namespace = &views[view].namespace.counters[self.group];
            let of_queue = queues.find(queue).map(|queue| &*queue.counters);
            for (class, (commands, bytes)) in [Class::Read, Class::Write].into_iter().zip(totals) {
                for counters in [of_namespace].into_iter().chain(of_queue).filter(|_| commands > 0)
                {
                    counters.record(class, commands, bytes, latency_ns);
                }
            }
            self.totals.io_commands += totals[0].0 + totals[1].0;
            views.leave(view);
        }
    }
}

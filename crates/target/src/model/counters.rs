//! Counts of completed commands, kept by one thread and read by any.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const BUCKETS: usize = 25;

/// What the I/O commands of a namespace or controller have come to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct IoTotals {
    /// Read and Compare.
    pub read: CommandTotals,
    /// Write.
    pub write: CommandTotals,
    /// Every other command, such as Flush and Deallocate.
    pub other: CommandTotals,
    /// Of those, Dataset Management that deallocates. Its bytes are the ranges'.
    pub deallocate: CommandTotals,
    /// Of those, Copy. Its bytes are the ones copied.
    pub copy: CommandTotals,
    /// Commands that failed. They count nowhere else.
    pub errors: u64,
    /// Operations that the storage itself failed.
    pub media_errors: u64,
}

/// Successful commands of one kind.
///
/// Latency runs from the start of the batch in which a command arrived until its response goes to
/// the transport, so it includes the wait for a write's data and excludes the sending of a read's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CommandTotals {
    /// The data that they moved.
    pub bytes: u64,
    /// The sum of their latencies.
    pub latency: Duration,
    buckets: [u64; BUCKETS],
}

impl IoTotals {
    pub(crate) fn if_any(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl CommandTotals {
    /// How many there were.
    pub fn commands(&self) -> u64 {
        self.buckets.into_iter().fold(0, u64::wrapping_add)
    }

    /// Latency limits that double from 1 µs, each with how many commands took less than it but no
    /// less than the one before. The last limit is [`Duration::MAX`].
    pub fn histogram(&self) -> impl Iterator<Item = (Duration, u64)> {
        let limits = (0..BUCKETS - 1).map(|power| Duration::from_micros(1 << power));
        limits.chain([Duration::MAX]).zip(self.buckets)
    }
}

impl AddAssign<&Self> for CommandTotals {
    fn add_assign(&mut self, other: &Self) {
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.latency = self.latency.saturating_add(other.latency);
        self.buckets
            .iter_mut()
            .zip(other.buckets)
            .for_each(|(sum, count)| *sum = sum.wrapping_add(count));
    }
}

impl AddAssign<&Self> for IoTotals {
    fn add_assign(&mut self, more: &Self) {
        self.read += &more.read;
        self.write += &more.write;
        self.other += &more.other;
        self.deallocate += &more.deallocate;
        self.copy += &more.copy;
        self.errors = self.errors.wrapping_add(more.errors);
        self.media_errors = self.media_errors.wrapping_add(more.media_errors);
    }
}

impl<'a> FromIterator<&'a Counters> for IoTotals {
    fn from_iter<T: IntoIterator<Item = &'a Counters>>(all: T) -> Self {
        let mut totals = Self::default();
        for counters in all {
            let [read, write, other] = counters.classes.each_ref().map(ClassCounters::totals);
            let deallocate = counters.deallocate.totals();
            let copy = counters.copy.totals();
            let errors = counters.errors.get();
            let media_errors = counters.media_errors.get();
            totals += &Self { read, write, other, deallocate, copy, errors, media_errors };
        }
        totals
    }
}

/// Which of the totals a command counts in.
#[derive(Clone, Copy)]
pub(crate) enum Class {
    Read,
    Write,
    Other,
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Counters {
    classes: [ClassCounters; 3],
    pub deallocate: ClassCounters,
    pub copy: ClassCounters,
    pub errors: Counter,
    pub media_errors: Counter,
}

#[derive(Default)]
pub(crate) struct ClassCounters {
    bytes: Counter,
    latency_ns: Counter,
    buckets: [Counter; BUCKETS],
}

impl Counters {
    /// Takes on earlier totals, before any thread counts here.
    pub fn start_from(&self, io: &IoTotals) {
        let own = self.classes.iter().chain([&self.deallocate, &self.copy]);
        for (own, totals) in own.zip([&io.read, &io.write, &io.other, &io.deallocate, &io.copy]) {
            own.bytes.set(totals.bytes);
            own.latency_ns.set(totals.latency.as_nanos().try_into().unwrap_or(u64::MAX));
            own.buckets.iter().zip(totals.buckets).for_each(|(bucket, count)| bucket.set(count));
        }
        self.errors.set(io.errors);
        self.media_errors.set(io.media_errors);
    }

    /// Adds commands that each took `latency_ns`, and together moved `bytes`.
    #[inline]
    pub fn record(&self, class: Class, commands: u64, bytes: u64, latency_ns: u64) {
        self.classes[class as usize].record(commands, bytes, latency_ns);
    }
}

impl ClassCounters {
    #[inline]
    pub fn record(&self, commands: u64, bytes: u64, latency_ns: u64) {
        let bucket = (u64::BITS - (latency_ns / 1000).leading_zeros()) as usize;
        self.bytes.add(bytes);
        self.latency_ns.add(latency_ns.wrapping_mul(commands));
        self.buckets[bucket.min(BUCKETS - 1)].add(commands);
    }

    fn totals(&self) -> CommandTotals {
        CommandTotals {
            bytes: self.bytes.get(),
            latency: Duration::from_nanos(self.latency_ns.get()),
            buckets: self.buckets.each_ref().map(Counter::get),
        }
    }
}

/// A number that only one thread adds to.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline]
    fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_counts_below_the_first_limit_above_it() {
        let counters = Counters::default();
        for latency_ns in [999, 1000, 1999, 2000, u64::MAX / 2] {
            counters.record(Class::Write, 1, 512, latency_ns);
        }
        let totals: IoTotals = [&counters, &counters].into_iter().collect();
        let used: Vec<_> = totals.write.histogram().filter(|(_, count)| *count > 0).collect();
        let micros = Duration::from_micros;
        assert_eq!(used, [(micros(1), 2), (micros(2), 4), (micros(4), 2), (Duration::MAX, 2)]);
        assert_eq!((totals.write.commands(), totals.write.bytes, totals.read.bytes), (10, 5120, 0));
    }
}

//! Whether an I/O thread polls or sleeps, and for whom.
//!
//! It polls for a host that has been sending its next command at once. If such a host also keeps only
//! one command in flight, then waking for the storage would add to each, so the thread polls for quick
//! storage too. It sleeps at once for a worker, which may need its core. With more in flight the
//! storage stays busy while the thread sleeps.

use std::mem;
use std::time::{Duration, Instant};

use longbus_reactor::Spin;

/// Storage is polled for this many times as long as hosts are.
const STORAGE_FACTOR: u32 = 8;
/// After this many commands in a row that found the storage idle, they are taken to come one by one.
const LOCKSTEP: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    Host,
    Storage,
}

/// The operations that backends have not finished.
#[derive(Clone, Copy, Default)]
pub(super) struct InFlight {
    pub operations: usize,
    /// The kernel has some, and no other thread is needed for those.
    pub in_kernel: bool,
}

pub(super) struct Polling {
    hosts: Spin,
    storage: Spin,
    /// After the last work.
    in_flight: InFlight,
    /// How many times in a row work has come while nothing was in flight.
    found_idle: u8,
}

impl Polling {
    pub fn new(window: Duration) -> Self {
        let storage = Spin::new(window.saturating_mul(STORAGE_FACTOR));
        Self { hosts: Spin::new(window), storage, in_flight: InFlight::default(), found_idle: 0 }
    }

    /// `None` if the thread should sleep.
    #[inline]
    pub fn awaited(&self, now: Instant) -> Option<Awaited> {
        let InFlight { operations, in_kernel } = self.in_flight;
        if operations == 1 && self.found_idle >= LOCKSTEP && self.hosts.pays() {
            return (in_kernel && self.storage.should_poll(now)).then_some(Awaited::Storage);
        }
        self.hosts.should_poll(now).then_some(Awaited::Host)
    }

    /// Notes work that was found at `found`, and that left `in_flight` at `finished`.
    #[inline]
    pub fn worked(&mut self, found: Instant, finished: Instant, in_flight: InFlight) {
        let before = mem::replace(&mut self.in_flight, in_flight);
        if before.operations == 1 && in_flight.operations == 0 {
            if before.in_kernel {
                self.storage.worked(found, finished);
            }
            self.hosts.restart(finished);
        } else {
            self.hosts.worked(found, finished);
            self.storage.restart(finished);
            let was_alone = before.operations == 0 && in_flight.operations <= 1;
            self.found_idle = if was_alone { self.found_idle.saturating_add(1) } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Repeats `steps`, each a wait in µs and the operations that its work leaves in flight. Returns
    /// how many of the last 100 waits were polled to their end for the storage.
    fn storage_polls(window_us: u64, in_kernel: bool, steps: &[(u64, usize)]) -> usize {
        let mut polling = Polling::new(Duration::from_micros(window_us));
        let mut now = Instant::now();
        let polled = steps.iter().cycle().take(300).map(|&(wait_us, operations)| {
            now += Duration::from_micros(wait_us);
            let awaited = polling.awaited(now);
            polling.worked(now, now, InFlight { operations, in_kernel });
            awaited == Some(Awaited::Storage)
        });
        polled.collect::<Vec<_>>()[200..].iter().filter(|&&it| it).count()
    }

    #[test]
    fn storage_is_polled_only_if_it_and_the_host_are_quick_and_take_turns() {
        assert_eq!(storage_polls(20, true, &[(10, 1), (60, 0)]), 50);
        assert_eq!(storage_polls(20, false, &[(10, 1), (60, 0)]), 0, "a worker has it");
        assert_eq!(storage_polls(0, true, &[(10, 1), (60, 0)]), 0, "polling is off");
        assert_eq!(storage_polls(20, true, &[(10, 1), (500, 0)]), 0, "the storage is slow");
        assert_eq!(storage_polls(20, true, &[(40, 1), (60, 0)]), 0, "the host is slow");
        assert_eq!(
            storage_polls(20, true, &[(10, 1), (10, 2), (10, 1), (10, 0)]),
            0,
            "they overlap"
        );
    }
}

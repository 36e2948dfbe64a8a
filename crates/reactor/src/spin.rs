//! When to poll and when to sleep.

use std::time::{Duration, Instant};

/// Polls for a moment after work, but only while that has been paying off.
///
/// Sleeping and waking cost more than a quick host takes to send its next command. When work comes
/// further apart than the window, polling could not have caught it, so it stops: CPU use follows load.
#[derive(Debug)]
pub struct Spin {
    window: Duration,
    last_work: Option<Instant>,
    /// How many gaps in a row were longer than the window.
    misses: u8,
}

/// One long gap may be a hiccup.
const MISSES_TO_STOP: u8 = 3;

impl Spin {
    /// Polls for at most `window` after each piece of work.
    pub fn new(window: Duration) -> Self {
        Self { window, last_work: None, misses: MISSES_TO_STOP }
    }

    /// Notes work that was found at `found` and finished at `finished`.
    #[inline]
    pub fn worked(&mut self, found: Instant, finished: Instant) {
        let soon = self.last_work.is_some_and(|last| found < last + self.window);
        self.misses = if soon { 0 } else { self.misses.saturating_add(1) };
        self.last_work = Some(finished);
    }

    /// Whether to poll again rather than sleep.
    #[inline]
    pub fn should_poll(&self, now: Instant) -> bool {
        self.misses < MISSES_TO_STOP && self.last_work.is_some_and(|last| now < last + self.window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_stops_for_sparse_work_and_resumes_for_dense_work() {
        let mut spin = Spin::new(Duration::from_micros(50));
        let mut now = Instant::now();
        let mut after_gap = |micros| {
            now += Duration::from_micros(micros);
            spin.worked(now, now);
            assert!(!spin.should_poll(now + Duration::from_micros(50)));
            spin.should_poll(now + Duration::from_micros(49))
        };
        let polls = [1000, 10, 1000, 1000, 1000, 1000, 40].map(&mut after_gap);
        assert_eq!(polls, [false, true, true, true, false, false, true]);
    }
}

//! The clocks behind timeouts and latencies.

use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(250);
/// Of a longer gap the rest was our own absence, such as a stopped process or a paused machine,
/// and no host is to blame for it.
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub(crate) struct Clock {
    /// Time in service, in coarse steps.
    served: Duration,
    epoch: Instant,
    /// When the present batch of work began, in nanoseconds after `epoch`.
    instant_ns: u64,
    last_tick: Option<Instant>,
}

impl Clock {
    pub fn new(epoch: Instant) -> Self {
        Self { served: Duration::ZERO, epoch, instant_ns: 0, last_tick: None }
    }

    #[inline]
    pub fn set_instant(&mut self, now: Instant) {
        let since = now.saturating_duration_since(self.epoch);
        self.instant_ns = u64::try_from(since.as_nanos()).unwrap_or(u64::MAX);
    }

    pub fn instant(&self) -> Instant {
        self.epoch + Duration::from_nanos(self.instant_ns)
    }

    #[inline]
    pub fn instant_ns(&self) -> u64 {
        self.instant_ns
    }

    #[inline]
    pub fn now(&self) -> Duration {
        self.served
    }

    /// How long ago `since` was.
    pub fn age(&self, since: Duration) -> Duration {
        self.served.saturating_sub(since)
    }

    /// The reverse of [`age`](Self::age).
    pub fn ago(&self, age: Duration) -> Duration {
        self.served.saturating_sub(age)
    }

    /// Moves on to another target's clock, so that its ages fit.
    pub fn catch_up(&mut self, served: Duration) {
        self.served = self.served.max(served.min(Duration::MAX / 2));
    }

    /// Returns whether it moved.
    #[inline]
    pub fn advance(&mut self, now: Instant) -> bool {
        let gap = now.saturating_duration_since(*self.last_tick.get_or_insert(now));
        if gap >= TICK {
            self.served += gap.min(LONGEST_STEP);
            self.last_tick = Some(now);
        }
        gap >= TICK
    }

    pub fn until_tick(&self, now: Instant) -> Duration {
        self.last_tick.map_or(TICK, |last| (last + TICK).saturating_duration_since(now))
    }

    /// Whether all of `timeout` has gone by, although `since` may have been a step behind.
    pub fn has_passed(&self, since: Duration, timeout: Duration) -> bool {
        self.served.saturating_sub(since) >= timeout.saturating_add(LONGEST_STEP)
    }
}

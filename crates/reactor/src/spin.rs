//! When to poll and when to sleep.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// Polls for a moment after work, but only while that has been paying off.
///
/// Sleeping and waking cost more than a quick host takes to send its next command. When work comes
/// further apart than the window, polling could not have caught it, so it stops: CPU use follows load.
#[derive(Debug)]
pub struct Spin {
    window: Duration,
    last_work: Option<Instant>,
    /// Rises with each gap that was shorter than the window, and falls with each that was not.
    credit: u8,
    /// How many more pieces of work come before the next trial.
    until_trial: u16,
    /// How many came before this one. It doubles with each trial that finds nothing.
    trial_interval: u16,
}

/// Above one, or work that comes in pairs would be polled for after each pair.
const CREDIT_TO_POLL: u8 = 2;
/// Two long gaps may be a hiccup.
const MOST_CREDIT: u8 = 4;
/// Waking takes time, so a sleeper sees gaps longer than they are. It polls this seldom to find out.
const TRIAL_INTERVALS: RangeInclusive<u16> = 8..=256;

impl Spin {
    /// Polls for at most `window` after each piece of work.
    pub fn new(window: Duration) -> Self {
        let trial_interval = *TRIAL_INTERVALS.start();
        Self { window, last_work: None, credit: 0, until_trial: 0, trial_interval }
    }

    /// Notes work that was found at `found` and finished at `finished`.
    #[inline]
    pub fn worked(&mut self, found: Instant, finished: Instant) {
        self.credit = match self.is_in_window(found) {
            true if self.is_trial() => (self.credit + 1).clamp(CREDIT_TO_POLL, MOST_CREDIT),
            true => (self.credit + 1).min(MOST_CREDIT),
            false if self.credit > CREDIT_TO_POLL => self.credit - 1,
            false => 0,
        };
        if self.credit == MOST_CREDIT {
            self.trial_interval = *TRIAL_INTERVALS.start();
            self.until_trial = self.trial_interval;
        } else if self.is_trial() {
            self.trial_interval = (self.trial_interval * 2).min(*TRIAL_INTERVALS.end());
            self.until_trial = self.trial_interval;
        }
        self.until_trial -= 1;
        self.restart(finished);
    }

    /// Begins the window anew, after work that says nothing of the gaps.
    #[inline]
    pub fn restart(&mut self, finished: Instant) {
        self.last_work = Some(finished);
    }

    /// Whether most recent gaps were shorter than the window.
    #[inline]
    pub fn pays(&self) -> bool {
        self.credit >= CREDIT_TO_POLL
    }

    /// Whether to poll again rather than sleep.
    #[inline]
    pub fn should_poll(&self, now: Instant) -> bool {
        (self.pays() || self.is_trial()) && self.is_in_window(now)
    }

    #[inline]
    fn is_trial(&self) -> bool {
        self.until_trial == 0
    }

    #[inline]
    fn is_in_window(&self, now: Instant) -> bool {
        self.last_work.is_some_and(|last| now < last + self.window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many of 160 pieces of work it polls, when `gaps` repeat and waking takes 30 µs.
    fn polls(spin: &mut Spin, now: &mut Instant, gaps: &[u64]) -> usize {
        let polled = gaps.iter().cycle().take(160).filter(|&&gap| {
            let polled = spin.should_poll(*now);
            let comes = *now + Duration::from_micros(gap);
            assert!(!spin.should_poll(*now + spin.window));
            let slept = gap > 0 && !spin.should_poll(comes);
            *now = comes + Duration::from_micros(if slept { 30 } else { 0 });
            spin.worked(*now, *now);
            polled
        });
        polled.count()
    }

    #[test]
    fn it_polls_for_dense_work_and_hardly_for_any_other() {
        let mut spin = Spin::new(Duration::from_micros(20));
        let mut now = Instant::now();
        let mut polls = |gaps: &[u64]| polls(&mut spin, &mut now, gaps);
        assert!(polls(&[10]) >= 140, "it starts although waking takes longer than the window");
        assert_eq!(polls(&[1000, 1000, 10, 10, 10, 10, 10, 10]), 160);
        assert!(polls(&[35]) <= 8);
        assert!(polls(&[35]) + polls(&[1000]) + polls(&[1000, 0]) <= 6);
        polls(&[10]);
        polls(&[10]);
        assert_eq!(polls(&[10]), 160, "it starts again after any time");
    }
}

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
    /// Rises with each gap that was shorter than the window, and falls with each that was not.
    credit: u8,
    /// Counts pieces of work.
    turn: u8,
}

/// Above one, or work that comes in pairs would be polled for after each pair.
const CREDIT_TO_POLL: u8 = 2;
/// Two long gaps may be a hiccup.
const MOST_CREDIT: u8 = 4;
/// Waking takes time, so a sleeper sees gaps longer than they are. It polls this seldom to find out.
const TURNS_PER_TRIAL: u8 = 16;

impl Spin {
    /// Polls for at most `window` after each piece of work.
    pub fn new(window: Duration) -> Self {
        Self { window, last_work: None, credit: 0, turn: 0 }
    }

    /// Notes work that was found at `found` and finished at `finished`.
    #[inline]
    pub fn worked(&mut self, found: Instant, finished: Instant) {
        self.credit = match self.is_in_window(found) {
            true if self.is_trial() => (self.credit + 1).clamp(CREDIT_TO_POLL, MOST_CREDIT),
            true => (self.credit + 1).min(MOST_CREDIT),
            false => self.credit.saturating_sub(1),
        };
        self.last_work = Some(finished);
        self.turn = self.turn.wrapping_add(1);
    }

    /// Whether to poll again rather than sleep.
    #[inline]
    pub fn should_poll(&self, now: Instant) -> bool {
        (self.credit >= CREDIT_TO_POLL || self.is_trial()) && self.is_in_window(now)
    }

    #[inline]
    fn is_trial(&self) -> bool {
        self.turn.is_multiple_of(TURNS_PER_TRIAL)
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
        assert!(polls(&[35]) <= 10);
        assert!(polls(&[10]) >= 144, "it starts although waking takes longer than the window");
        assert_eq!(polls(&[1000, 1000, 10, 10, 10, 10, 10, 10]), 160);
        assert!(polls(&[1000]) <= 13);
        assert!(polls(&[1000, 0]) <= 10);
    }
}

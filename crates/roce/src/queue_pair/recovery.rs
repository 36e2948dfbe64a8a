//! A reliable requester's clocks: when to send again, and when to give up.

use std::time::{Duration, Instant};

use super::{Attributes, earliest};
use crate::congestion::Window;
use crate::work::Failure;

/// A peer in software can wait this long for a CPU, so shorter ACK timeouts are raised to it.
const SHORTEST_TIMEOUT_CODE: u8 = 12;
const FOR_EVER: u8 = 7;

#[derive(Debug)]
pub(super) struct Recovery {
    pub(super) window: Window,
    /// When to send again without counting a retry.
    probe_at: Option<Instant>,
    /// When the agreed ACK timeout ends.
    timeout_at: Option<Instant>,
    /// When the responder may have a receive again.
    ready_at: Option<Instant>,
    retries: u8,
    not_ready_retries: u8,
    /// A packet that was sent only once, and when.
    sample: Option<(u64, Instant)>,
    /// We went back and nothing was acknowledged since, so more news of that loss is old news.
    repairing: bool,
}

impl Recovery {
    pub(super) fn new(attributes: &Attributes) -> Self {
        Self {
            window: Window::new(attributes.window_bytes / attributes.mtu.max(1024)),
            probe_at: None,
            timeout_at: None,
            ready_at: None,
            retries: 0,
            not_ready_retries: 0,
            sample: None,
            repairing: false,
        }
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.ready_at.is_some()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.ready_at, earliest(self.probe_at, self.timeout_at))
    }

    pub(super) fn stop(&mut self) {
        self.probe_at = None;
        self.timeout_at = None;
        self.ready_at = None;
    }

    #[inline]
    pub(super) fn restart(&mut self, attributes: &Attributes, now: Instant) {
        let code = attributes.ack_timeout;
        let timeout = Duration::from_nanos(4096 << code.max(SHORTEST_TIMEOUT_CODE));
        self.probe_at = Some(now + self.window.probe_delay());
        self.timeout_at = (code != 0).then(|| now + timeout);
    }

    /// Notes a packet. `timed` is its sequence number, if it is new and will draw an answer.
    #[inline]
    pub(super) fn sent(&mut self, attributes: &Attributes, now: Instant, timed: Option<u64>) {
        if self.probe_at.is_none() {
            self.restart(attributes, now);
        }
        if self.sample.is_none() {
            self.sample = timed.map(|sequence| (sequence, now));
        }
    }

    /// Notes that everything before `acked` has arrived, and whether more is `outstanding`.
    #[inline]
    pub(super) fn progressed(
        &mut self,
        attributes: &Attributes,
        now: Instant,
        acked: u64,
        outstanding: bool,
    ) {
        if let Some((_, sent_at)) = self.sample.take_if(|(sequence, _)| *sequence < acked) {
            self.window.measured(now.saturating_duration_since(sent_at));
        }
        self.retries = 0;
        self.not_ready_retries = 0;
        self.repairing = false;
        self.stop();
        if outstanding {
            self.restart(attributes, now);
        }
    }

    /// Notes a sign of loss. Returns whether to go back.
    pub(super) fn lost(&mut self) -> bool {
        let fresh = !std::mem::replace(&mut self.repairing, true);
        if fresh {
            self.window.lost();
            self.sample = None;
        }
        fresh
    }

    /// Notes that the responder has no receive, and asks for a pause of code `timer`.
    pub(super) fn not_ready(
        &mut self,
        attributes: &Attributes,
        now: Instant,
        timer: u8,
    ) -> Result<(), Failure> {
        if self.is_waiting() {
            return Ok(());
        }
        if attributes.not_ready_retry_count != FOR_EVER {
            if self.not_ready_retries >= attributes.not_ready_retry_count {
                return Err(Failure::NotReadyRetriesExceeded);
            }
            self.not_ready_retries += 1;
        }
        self.lost();
        self.stop();
        self.retries = 0;
        self.sample = None;
        self.ready_at = Some(now + not_ready_delay(timer));
        Ok(())
    }

    /// Returns whether the peer has been silent for so long that we must go back.
    pub(super) fn handle_timeout(
        &mut self,
        attributes: &Attributes,
        now: Instant,
    ) -> Result<bool, Failure> {
        let due = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        self.ready_at.take_if(|ready_at| *ready_at <= now);
        let timed_out = due(self.timeout_at);
        if !timed_out && !due(self.probe_at) {
            return Ok(false);
        }
        self.window.timed_out();
        self.sample = None;
        self.repairing = true;
        if !timed_out {
            self.probe_at = Some(now + self.window.probe_delay());
        } else if self.retries < attributes.retry_count {
            self.retries += 1;
            self.restart(attributes, now);
        } else {
            return Err(Failure::RetriesExceeded);
        }
        Ok(true)
    }
}

/// The time behind an RNR timer code: 10, 20, 30, 40, 60, 80, 120 µs and so on. Zero is longest.
fn not_ready_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens = if code == 1 { 1 } else { (2 + u64::from(code % 2)) << (code / 2 - 1) };
    Duration::from_micros(10 * tens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn not_ready_codes_have_their_standard_times() {
        let micros = [0, 1, 2, 3, 5, 12, 13, 31].map(|code| not_ready_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 960, 491_520]);
    }
}

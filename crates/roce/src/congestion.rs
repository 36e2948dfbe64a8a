//! How fast a queue pair may send.
//!
//! A reliable requester keeps a [`Window`] of packets in flight, which loss shrinks. Nothing
//! acknowledges Read responses or unreliable packets, so a [`Pacer`] limits the rate of every kind
//! of packet once the peer reports congestion.

use std::time::{Duration, Instant};

const INITIAL_WINDOW: u32 = 64;
const SMALLEST_WINDOW: u32 = 4;
/// Allows for a peer that holds its ACK back, or waits for a CPU.
const PROBE_MARGIN: Duration = Duration::from_millis(5);
const LONGEST_PROBE: Duration = Duration::from_secs(1);

/// Additive increase and multiplicative decrease, with slow start, counted in packets.
#[derive(Debug)]
pub(crate) struct Window {
    size: u32,
    threshold: u32,
    limit: u32,
    credit: u32,
    round_trip: Duration,
    /// Doublings of the probe delay. As in Karn's rule, only a clean measurement clears them.
    backoff: u32,
}

impl Window {
    pub(crate) fn new(limit: u32) -> Self {
        let limit = limit.max(SMALLEST_WINDOW);
        let size = INITIAL_WINDOW.min(limit);
        let round_trip = PROBE_MARGIN;
        Self { size, threshold: limit, limit, credit: 0, round_trip, backoff: 0 }
    }

    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.size.into()
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit.into()
    }

    #[inline]
    pub(crate) fn acknowledged(&mut self, packets: u64) {
        let packets = u32::try_from(packets).unwrap_or(self.limit);
        if self.size < self.threshold {
            self.size = (self.size + packets).min(self.threshold);
        } else if self.size < self.limit {
            self.credit += packets;
            if self.credit >= self.size {
                self.credit = 0;
                self.size += 1;
            }
        }
    }

    pub(crate) fn lost(&mut self) {
        self.threshold = (self.size / 2).max(SMALLEST_WINDOW);
        self.size = self.threshold;
    }

    /// The peer may only be slow, so one packet asks it where it stands.
    pub(crate) fn timed_out(&mut self) {
        if self.size > 1 {
            self.threshold = (self.size / 4 * 3).max(SMALLEST_WINDOW);
        }
        self.size = 1;
        self.backoff = (self.backoff + 1).min(8);
    }

    #[inline]
    pub(crate) fn measured(&mut self, round_trip: Duration) {
        self.round_trip = (self.round_trip * 7 + round_trip) / 8;
        self.backoff = 0;
    }

    /// How long silence may last before a packet is sent again. The ACK timeout that peers agree
    /// on is often seconds, far too long to wait for each packet lost at the end of a burst.
    #[inline]
    pub(crate) fn probe_delay(&self) -> Duration {
        ((self.round_trip * 2 + PROBE_MARGIN) * (1 << self.backoff)).min(LONGEST_PROBE)
    }
}

const TICK: Duration = Duration::from_millis(1);
/// Rates are in packets a tick. At this one pacing stops.
const UNPACED: u32 = 4096;
const SLOWEST: u32 = 8;

/// Halves the rate for each tick with a notice, and raises it by an eighth for each without.
#[derive(Debug, Default)]
pub(crate) struct Pacer(Option<Pace>);

#[derive(Debug)]
struct Pace {
    rate: u32,
    spent: u32,
    tick_ends: Instant,
    slowed: bool,
}

impl Pacer {
    pub(crate) fn slow_down(&mut self, now: Instant) {
        self.refresh(now);
        let start = Pace { rate: UNPACED / 4, spent: 0, tick_ends: now + TICK, slowed: false };
        let pace = self.0.get_or_insert(start);
        if !std::mem::replace(&mut pace.slowed, true) {
            pace.rate = (pace.rate / 2).max(SLOWEST);
        }
    }

    #[inline]
    pub(crate) fn refresh(&mut self, now: Instant) {
        while let Some(pace) = &mut self.0
            && pace.tick_ends <= now
        {
            if !std::mem::take(&mut pace.slowed) {
                pace.rate += pace.rate / 8;
            }
            pace.spent = 0;
            pace.tick_ends += TICK;
            self.0.take_if(|pace| pace.rate >= UNPACED);
        }
    }

    /// When sending may go on, if it must wait.
    #[inline]
    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.0.as_ref().filter(|pace| pace.spent >= pace.rate).map(|pace| pace.tick_ends)
    }

    #[inline]
    pub(crate) fn spend(&mut self) {
        if let Some(pace) = &mut self.0 {
            pace.spent += 1;
        }
    }
}

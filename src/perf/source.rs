//! Which I/O comes next, and what it should find.

use std::ops::Range;

use super::pattern::Pattern;
use super::plan::Plan;

const FILL_BYTES: u64 = 128 << 10;

/// In a place's state: an I/O to it is in flight. The other bits are the version of its contents.
const BUSY: u8 = 0x80;
const UNKNOWN: u8 = 0;
const FILLED: u8 = 1;
/// Each write takes the next of these versions, so one that is lost leaves the wrong data.
const WRITTEN: Range<u8> = 2..BUSY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Write everything once.
    Fill,
    /// The workload.
    Timed,
    /// Read whatever the workload wrote.
    ReadBack,
}

#[derive(Clone, Debug, Default)]
pub struct Io {
    pub bytes: Range<u64>,
    pub write: bool,
    /// A Flush has yet to follow it.
    pub flush: bool,
    /// What to write or to expect, if it matters.
    pub pattern: Option<Pattern>,
}

/// The I/Os of one thread, which has a part of the span to itself.
pub struct Source<'a> {
    plan: &'a Plan,
    start_byte: u64,
    places: u64,
    phase: Phase,
    /// The next place of a sequential pass.
    cursor: u64,
    rng: fastrand::Rng,
    /// For each place. Empty unless verifying.
    states: Vec<u8>,
}

impl<'a> Source<'a> {
    pub fn new(plan: &'a Plan, thread: u16) -> Self {
        let each = plan.places / u64::from(plan.threads);
        let extra = plan.places % u64::from(plan.threads);
        let thread = u64::from(thread);
        let places = each + u64::from(thread < extra);
        // A run that only reads checks an earlier fill.
        let known = if plan.fill || plan.read_percent == 100 { FILLED } else { UNKNOWN };
        Self {
            plan,
            start_byte: (thread * each + thread.min(extra)) * plan.io_bytes,
            places,
            phase: Phase::Timed,
            cursor: 0,
            rng: fastrand::Rng::with_seed(thread << 32 | u64::from(plan.seed)),
            states: if plan.verify { vec![known; index(places)] } else { Vec::new() },
        }
    }

    pub fn begin(&mut self, phase: Phase) {
        self.phase = phase;
        self.cursor = 0;
    }

    /// `None` once the phase has no more.
    #[inline]
    pub fn next(&mut self) -> Option<Io> {
        match self.phase {
            Phase::Timed => Some(self.next_of_workload()),
            Phase::Fill => {
                let first = self.cursor;
                self.cursor = self.places.min(first + (FILL_BYTES / self.plan.io_bytes).max(1));
                let bytes = self.bytes(first..self.cursor);
                let pattern = self.pattern(FILLED);
                (first < self.cursor).then_some(Io { bytes, write: true, flush: false, pattern })
            }
            Phase::ReadBack => {
                let rest = &self.states[index(self.cursor)..];
                let skipped = rest.iter().position(|state| WRITTEN.contains(state));
                let place = self.cursor + skipped.unwrap_or(rest.len()) as u64;
                self.cursor = self.places.min(place + 1);
                let pattern = self.pattern(*self.states.get(index(place))?);
                Some(Io {
                    bytes: self.bytes(place..place + 1),
                    write: false,
                    flush: false,
                    pattern,
                })
            }
        }
    }

    #[inline]
    fn next_of_workload(&mut self) -> Io {
        let mut place = if self.plan.random { self.rng.u64(..self.places) } else { self.cursor };
        let write = match self.plan.read_percent {
            100 => false,
            0 => true,
            percent => self.rng.u8(..100) >= percent,
        };
        let mut pattern = None;
        if self.plan.verify {
            // The plan has at least as many places as there are I/Os in flight.
            while self.states[index(place)] & BUSY != 0 {
                place = self.after(place);
            }
            let state = &mut self.states[index(place)];
            let version = match *state + 1 {
                _ if !write => *state,
                next if WRITTEN.contains(&next) => next,
                _ => WRITTEN.start,
            };
            *state = version | BUSY;
            pattern = self.pattern(version);
        }
        self.cursor = self.after(place);
        Io { bytes: self.bytes(place..place + 1), write, flush: write && self.plan.flush, pattern }
    }

    /// Notes that an I/O is no longer in flight.
    #[inline]
    pub fn finished(&mut self, io: &Io) {
        if self.plan.verify {
            self.states[index((io.bytes.start - self.start_byte) / self.plan.io_bytes)] &= !BUSY;
        }
    }

    fn after(&self, place: u64) -> u64 {
        if place + 1 == self.places { 0 } else { place + 1 }
    }

    fn bytes(&self, places: Range<u64>) -> Range<u64> {
        let byte = |place| self.start_byte + place * self.plan.io_bytes;
        byte(places.start)..byte(places.end)
    }

    fn pattern(&self, version: u8) -> Option<Pattern> {
        (version != UNKNOWN).then(|| Pattern::new(self.plan.seed, version))
    }
}

fn index(place: u64) -> usize {
    usize::try_from(place).expect("the plan limits how many places are tracked")
}

//! Sharing a thread's time among its connections.
//!
//! A round is one look at the sockets that are ready. Each light connection has a short turn in it. Busy
//! ones share a fixed amount, and wait in line for a later round. So a light host waits for little, and
//! busy ones keep the long turns that make them cheap.

use std::collections::VecDeque;
use std::mem;

/// What busy connections may receive together in one round.
const ROUND_BYTES: u64 = 1 << 20;
/// The same while they have the thread to themselves.
const LONG_ROUND_BYTES: u64 = 4 << 20;
/// They are taken to have it after this many rounds without a light connection.
const QUIET_ROUNDS: u8 = 64;
/// The turn of a light connection. One that uses it up is busy.
const LIGHT_BYTES: u64 = 128 << 10;
/// Sending counts as this many times less than receiving.
const SEND_FACTOR: u64 = 2;
/// A turn may send this much more, so that a batch whose data just fits is not cut short by its headers.
const SEND_HEADER_BYTES: u64 = 16 << 10;

/// One connection's latest turn. It ends after the system call that passes its limit.
pub(crate) struct Turn {
    limit: u64,
    used: u64,
    place: Place,
}

#[derive(PartialEq, Eq)]
enum Place {
    Outside,
    InLine,
    Called,
}

impl Turn {
    pub fn new() -> Self {
        Self { limit: LIGHT_BYTES, used: 0, place: Place::Outside }
    }

    /// Lets a connection that is closing send all that its socket takes.
    pub fn lift_limit(&mut self) {
        self.limit = u32::MAX.into();
    }

    /// Whether it is the thread that keeps the connection waiting, and not its host.
    pub fn is_in_line(&self) -> bool {
        self.place == Place::InLine
    }

    #[inline]
    pub fn receive_limit(&self) -> u64 {
        self.limit
    }

    #[inline]
    pub fn send_limit(&self) -> u64 {
        SEND_FACTOR * self.limit + SEND_HEADER_BYTES
    }

    #[inline]
    pub fn received(&mut self, bytes: u64) {
        self.used += bytes;
    }

    #[inline]
    pub fn sent(&mut self, bytes: u64) {
        self.used += bytes / SEND_FACTOR;
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.used >= LIGHT_BYTES
    }

    /// A busy connection may go on to twice what it used.
    #[inline]
    fn next_limit(&self, round_bytes: u64) -> u64 {
        if self.is_busy() { (2 * self.used).min(round_bytes) } else { LIGHT_BYTES }
    }
}

#[derive(Default)]
pub(crate) struct Round {
    /// What busy connections have been given.
    given: u64,
    /// The rounds of busy connections since a light one had a turn.
    quiet: u8,
    /// Those that found no room, oldest first.
    line: VecDeque<u32>,
}

impl Round {
    /// Begins a turn of the connection at `index`, or returns false if it has to wait. epoll is
    /// level-triggered, so it is ready again in the next round.
    #[inline]
    pub fn begin_turn(&mut self, index: u32, turn: &mut Turn) -> bool {
        if turn.place == Place::InLine {
            return false;
        }
        let is_called = mem::replace(&mut turn.place, Place::Outside) == Place::Called;
        if turn.is_busy() && !is_called && !(self.line.is_empty() && self.give(turn)) {
            turn.place = Place::InLine;
            self.line.push_back(index);
            return false;
        }
        self.quiet = if turn.is_busy() { self.quiet } else { 0 };
        turn.limit = turn.next_limit(self.bytes());
        turn.used = 0;
        true
    }

    /// Begins the next round, and calls those into it who have waited longest.
    #[inline]
    pub fn next<T>(&mut self, connections: &mut [Option<T>], turn_of: fn(&mut T) -> &mut Turn) {
        self.quiet = self.quiet.saturating_add(u8::from(mem::take(&mut self.given) > 0));
        while let Some(&index) = self.line.front() {
            let turn = connections[index as usize].as_mut().map(turn_of);
            if let Some(turn) = turn.filter(|turn| turn.place == Place::InLine) {
                if !self.give(turn) {
                    return;
                }
                turn.place = Place::Called;
            }
            self.line.pop_front();
        }
    }

    #[inline]
    fn give(&mut self, turn: &Turn) -> bool {
        let wanted = turn.next_limit(self.bytes());
        let fits = self.given + wanted <= self.bytes();
        self.given += if fits { wanted } else { 0 };
        fits
    }

    #[inline]
    fn bytes(&self) -> u64 {
        if self.quiet < QUIET_ROUNDS { ROUND_BYTES } else { LONG_ROUND_BYTES }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_are_long_only_while_no_connection_is_light() {
        let mut turns = [Some(Turn::new())];
        let mut round = Round::default();
        let mut busy_turn = |round: &mut Round| {
            round.next(&mut turns, |turn| turn);
            let turn = turns[0].as_mut().unwrap();
            assert!(round.begin_turn(0, turn));
            turn.received(turn.receive_limit());
            turn.receive_limit()
        };
        assert_eq!((0..60).map(|_| busy_turn(&mut round)).max(), Some(ROUND_BYTES));
        assert_eq!((0..60).map(|_| busy_turn(&mut round)).max(), Some(LONG_ROUND_BYTES));
        assert!(round.begin_turn(1, &mut Turn::new()));
        assert_eq!(busy_turn(&mut round), ROUND_BYTES);
    }

    #[test]
    fn busy_connections_get_long_turns_in_order_and_a_light_one_gets_every_round() {
        let mut turns = [(); 9].map(|()| Some(Turn::new()));
        let mut round = Round::default();
        let mut totals = [0; 9];
        for number in 0..100 {
            let mut in_round = 0;
            for (index, turn) in (0..).zip(turns.iter_mut().flatten()) {
                if round.begin_turn(index, turn) {
                    let bytes = if index == 8 { 1 } else { turn.receive_limit() };
                    turn.received(bytes);
                    totals[index as usize] += if number >= 20 { bytes } else { 0 };
                    in_round += bytes;
                }
            }
            assert!(in_round <= ROUND_BYTES + 1);
            round.next(&mut turns, |turn| turn);
        }
        assert_eq!((&totals[..8], totals[8]), (&[10 * ROUND_BYTES; 8][..], 80));
    }
}

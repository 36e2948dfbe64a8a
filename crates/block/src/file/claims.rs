//! Turns at changing sectors.
//!
//! Changing part of a sector means reading it and writing it back. Any other change to that sector
//! in between would be undone, so on such a disk every change first claims its sectors.

use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::workers::CHANNEL_DEPTH;

/// Ranges that are held or waited for. Overlapping ones are granted in order of arrival.
#[derive(Debug)]
pub(super) struct Claims {
    line: Mutex<Line>,
    released: Condvar,
}

#[derive(Debug)]
struct Line {
    claims: Vec<(u64, Range<u64>)>,
    next_ticket: u64,
    waiting: usize,
}

impl Line {
    fn is_behind_another(&self, ticket: u64, range: &Range<u64>) -> bool {
        let mut earlier = self.claims.iter().take_while(|(other, _)| *other < ticket);
        earlier.any(|(_, other)| other.start < range.end && range.start < other.end)
    }

    fn join(&mut self, range: Range<u64>) -> u64 {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.claims.push((ticket, range));
        ticket
    }
}

impl Claims {
    pub(super) fn new() -> Self {
        let line = Line { claims: Vec::with_capacity(CHANNEL_DEPTH), next_ticket: 0, waiting: 0 };
        Self { line: Mutex::new(line), released: Condvar::new() }
    }

    /// Claims `range` if that needs no waiting.
    pub(super) fn try_claim(&self, range: Range<u64>) -> bool {
        let mut line = self.lock();
        let free = !line.is_behind_another(u64::MAX, &range);
        if free {
            line.join(range);
        }
        free
    }

    pub(super) fn claim(&self, range: Range<u64>) {
        let mut line = self.lock();
        let ticket = line.join(range.clone());
        line.waiting += 1;
        let blocked = |line: &mut Line| line.is_behind_another(ticket, &range);
        self.released.wait_while(line, blocked).unwrap_or_else(PoisonError::into_inner).waiting -=
            1;
    }

    pub(super) fn release(&self, range: Range<u64>) {
        let mut line = self.lock();
        // Of equal claims, the first is the one that is held.
        let place = line.claims.iter().position(|(_, other)| *other == range);
        line.claims.remove(place.expect("only a held claim is released"));
        if line.waiting > 0 {
            self.released.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Line> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_waiting_claim_is_not_overtaken() {
        let claims = Claims::new();
        assert!(claims.try_claim(0..4) && claims.try_claim(8..12) && !claims.try_claim(3..5));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| claims.claim(0..8));
            while claims.lock().waiting == 0 {
                thread::yield_now();
            }
            assert!(!claims.try_claim(4..8) && !waiter.is_finished());
            claims.release(0..4);
        });
        assert!(!claims.try_claim(0..4));
        claims.release(0..8);
        assert!(claims.try_claim(0..8));
    }
}

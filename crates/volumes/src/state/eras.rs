//! Finding out when the I/O that is in flight now has ended.

use std::collections::VecDeque;

/// Each operation is counted in the era in which it looked at the maps.
#[derive(Debug)]
pub(crate) struct Eras {
    first: u64,
    /// From `first` to the present era.
    in_flight: VecDeque<u64>,
}

impl Default for Eras {
    fn default() -> Self {
        Self { first: 0, in_flight: VecDeque::from([0]) }
    }
}

impl Eras {
    pub(crate) fn enter(&mut self) -> u64 {
        let last = self.in_flight.len() - 1;
        self.in_flight[last] += 1;
        self.first + last as u64
    }

    /// Returns whether a later era has been reached.
    pub(super) fn leave(&mut self, era: u64) -> bool {
        let first = self.first;
        self.in_flight[crate::geometry::index(era - first)] -= 1;
        while self.in_flight.len() > 1 && self.in_flight[0] == 0 {
            self.in_flight.pop_front();
            self.first += 1;
        }
        self.first > first
    }

    /// The era that is [reached](Self::has_reached) once all that is in flight has left.
    pub(crate) fn close(&mut self) -> u64 {
        if self.in_flight.back() != Some(&0) {
            self.in_flight.push_back(0);
        }
        self.first + self.in_flight.len() as u64 - 1
    }

    pub(crate) fn has_reached(&self, era: u64) -> bool {
        self.first >= era
    }
}

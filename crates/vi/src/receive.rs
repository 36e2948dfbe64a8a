//! The receive ring: buffers in the order in which they were posted.

use std::collections::VecDeque;

use crate::admission::Admission;
use crate::{Buffer, Counters, Discard, Event};

pub(crate) struct ReceiveRing {
    /// Those pushed, then those staged.
    pub(crate) buffers: VecDeque<Buffer>,
    pub(crate) pushed: usize,
    pub(crate) capacity: usize,
    pub(crate) admission: Admission,
    pub(crate) counters: Counters,
}

impl ReceiveRing {
    pub(crate) fn new(capacity: usize, admission: Admission) -> Self {
        let buffers = VecDeque::with_capacity(capacity);
        Self { buffers, pushed: 0, capacity, admission, counters: Counters::default() }
    }

    /// Reports a frame that needed `pieces` buffers and now fills the first of those pushed, as
    /// many as there were.
    #[inline]
    pub(crate) fn deliver(&mut self, pieces: usize, events: &mut Vec<Event>) {
        let filled = pieces.min(self.pushed);
        if filled == 0 {
            self.counters.dropped += 1;
            return;
        }
        let verdict = if filled < pieces {
            Err(Discard::Truncated)
        } else {
            self.admission.check(self.buffers.range(..filled).map(|buffer| &buffer[..]))
        };
        match verdict {
            Ok(()) => self.counters.received += 1,
            Err(_) => self.counters.discarded += 1,
        }
        self.pushed -= filled;
        for left in (0..filled).rev() {
            let more = left > 0;
            events.extend(self.buffers.pop_front().map(|buffer| match verdict {
                Ok(()) => Event::Received { buffer, more },
                Err(reason) => Event::Discarded { buffer, more, reason },
            }));
        }
    }
}

//! A host that has stopped taking or sending data gives its buffers to those that wait for some.

use std::mem;

use longbus_target::transport::{Cx, Request};

use super::Connection;
use crate::send::PIECE_BYTES;

/// A host that keeps coming back is given up to 2^5 checks, which is 1.6 s.
const MOST_DOUBLINGS: u8 = 5;

#[derive(Default)]
pub(super) struct Backpressure {
    /// The checks that have found the socket full since it last had room.
    full_checks: u8,
    /// The last check found data asked for, and none come since the one before.
    was_silent: bool,
    /// How often the host has caught up. Each time doubles the timeout, since a host that is only
    /// slow makes the disk read again all that is set aside.
    recoveries: u8,
    /// The reads to run again, once the host takes data again.
    pub aside: Option<Vec<Request>>,
}

impl Backpressure {
    /// The socket has been written to.
    #[inline]
    pub fn note_progress(&mut self) {
        self.full_checks = 0;
    }
}

impl Connection {
    pub fn reclaim(&mut self, cx: &mut Cx<'_>) {
        if self.turn.is_in_line() {
            return;
        }
        self.reclaim_writes(cx);
        self.reclaim_reads(cx);
    }

    /// Checks whether the host has left its R2Ts unanswered, and if so sets those writes aside.
    fn reclaim_writes(&mut self, cx: &mut Cx<'_>) {
        let is_silent = !mem::take(&mut self.receiver.has_had_data) && self.receiver.expects_data();
        if mem::replace(&mut self.backpressure.was_silent, is_silent) && is_silent {
            self.receiver.set_aside(cx);
        }
    }

    /// Checks whether the socket has stayed full, and if so sets the reads aside.
    fn reclaim_reads(&mut self, cx: &mut Cx<'_>) {
        let Backpressure { full_checks, recoveries, aside, .. } = &mut self.backpressure;
        *full_checks = full_checks.saturating_add(self.blocked.into());
        if *full_checks <= 1 << *recoveries || self.closed_at.is_some() {
            return;
        }
        let aside = aside.get_or_insert_default();
        let known = aside.len();
        self.outbox.withdraw(cx, aside);
        cx.set_aside(self.queue, &aside[known..]);
        self.inherited_bytes = self.inherited_bytes.max(PIECE_BYTES);
    }

    /// The outbox has drained.
    pub(super) fn repeat_set_aside(&mut self, cx: &mut Cx<'_>) {
        if let Some(aside) = self.backpressure.aside.take() {
            self.backpressure.recoveries = MOST_DOUBLINGS.min(self.backpressure.recoveries + 1);
            cx.repeat(self.queue, aside);
        }
    }
}

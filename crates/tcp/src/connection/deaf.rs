//! A host that has stopped reading gives its buffers to those that wait for some.

use longbus_target::transport::{Cx, Request};

use super::Connection;
use crate::send::PIECE_BYTES;

/// A host that keeps coming back is given up to 2^5 looks, which is 1.6 s.
const MOST_DOUBLINGS: u8 = 5;

#[derive(Default)]
pub(super) struct Deafness {
    /// The looks that have found the socket full since it last had room.
    looks: u8,
    /// How often the host has caught up. Each time doubles our patience, since a host that is only
    /// slow makes the disk read again all that is set aside.
    returns: u8,
    /// The reads to run again, while the host is taken for deaf.
    pub aside: Option<Vec<Request>>,
}

impl Deafness {
    /// The socket has been written to.
    #[inline]
    pub fn hear(&mut self) {
        self.looks = 0;
    }
}

impl Connection {
    /// Looks whether the socket has stayed full, and if so sets the reads aside.
    pub fn reclaim(&mut self, cx: &mut Cx<'_>) {
        let Deafness { looks, returns, aside } = &mut self.deafness;
        *looks = looks.saturating_add(self.blocked.into());
        if *looks <= 1 << *returns || self.closed_at.is_some() {
            return;
        }
        let aside = aside.get_or_insert_default();
        let known = aside.len();
        self.outbox.withdraw(cx, aside);
        cx.set_aside(self.queue, &aside[known..]);
        self.inherited_bytes = self.inherited_bytes.max(PIECE_BYTES);
    }

    /// The outbox has drained.
    pub(super) fn catch_up(&mut self, cx: &mut Cx<'_>) {
        if let Some(aside) = self.deafness.aside.take() {
            self.deafness.returns = MOST_DOUBLINGS.min(self.deafness.returns + 1);
            cx.repeat(self.queue, aside);
        }
    }
}

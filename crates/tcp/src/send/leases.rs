//! Sending from a disk's own memory, which other commands may write to.
//!
//! Leases are locked for one system call. If that stops inside a block, the rest of the block is
//! copied out before they are unlocked, so a slow host gets whole blocks and holds up no write.

use std::iter;

use longbus_target::transport::{Cx, Data};

use super::{Outbox, next_boundary};

/// More PDUs do not fit in one `sendmsg`.
const MOST_LOCKED: usize = 512;

impl Outbox {
    /// Locks the data of the next `bytes` or so, up to the first read that a write is in the way of.
    #[inline]
    pub fn lock(&mut self, cx: &mut Cx<'_>, bytes: usize) {
        let mut left = bytes + self.data_sent;
        let needs_locks = !cx.are_leases_still();
        self.waiting = false;
        for (index, splice) in self.splices.iter().enumerate().take(MOST_LOCKED) {
            if needs_locks && !cx.lock_lease(self.owner(index, splice)) {
                self.waiting = true;
                break;
            }
            self.locked += 1;
            left = left.saturating_sub(splice.part.len() + splice.around.0 + splice.around.1);
            if left == 0 {
                break;
            }
        }
    }

    /// Whether nothing can be sent until a write has ended.
    #[inline]
    pub fn waits_for_write(&self) -> bool {
        self.waiting
            && self.splices.front().is_some_and(|first| self.start_of(first) == self.headers_sent)
            && self.locked == 0
    }

    /// Moves past the `sent` bytes, and unlocks the rest. A read that waits for a write keeps its
    /// turn only if all before it is out, since nothing may wait for the host.
    #[inline]
    pub fn unlock(&mut self, cx: &mut Cx<'_>, sent: usize) {
        self.advance(cx, sent);
        if self.data_sent > 0 && self.locked > 0 {
            self.copy_rest_of_unit(cx);
        }
        self.waiting &= !self.splices.is_empty();
        let gives_up_turn = self.waiting && !self.waits_for_write();
        let held = self.locked + usize::from(gives_up_turn);
        for (index, splice) in self.splices.iter().enumerate().take(held) {
            cx.unlock_lease(self.owner(index, splice));
        }
        self.locked = 0;
        self.waiting &= !gives_up_turn;
    }

    /// Gives up the turn of a read that waits for a write.
    pub fn stop_waiting(&mut self, cx: &mut Cx<'_>) {
        if let Some(first) = self.splices.front().filter(|_| self.waiting) {
            cx.unlock_lease(self.owner(0, first));
        }
        self.waiting = false;
    }

    fn copy_rest_of_unit(&mut self, cx: &mut Cx<'_>) {
        let first = &self.splices[0];
        let request = self.owner(0, first);
        let Data::Lease(lease) = cx.data(request) else { return };
        let from = first.part.start + self.data_sent;
        let end = next_boundary(cx.command(request), lease.len(), from);
        let len = end.min(first.part.end) - from;
        let at = first.at;
        self.headers.splice(at..at, iter::repeat_n(0, len));
        lease.read_at(from, &mut self.headers[at..at + len]);
        self.splices.iter_mut().for_each(|splice| splice.at += len);
        self.splices[0].around.0 += len;
        self.data_sent += len;
        self.advance(cx, 0);
    }
}

//! Queues, and who owns a payload while it is posted.
//!
//! A completion queue keeps a ledger for each queue that completes on it, and a posted payload
//! lies in that ledger. It leaves in only two ways: with a completion that covers it, or after the
//! provider has reset the queue pair. Posting borrows the completion queue, so nothing is locked.
//! Resets and drops, which do not borrow it, leave it mail.

mod completion;
mod completion_queue;
mod control;
mod pair;
mod receive_ledger;
mod send_ledger;
mod shared;

pub use completion::Completion;
pub use completion_queue::CompletionQueue;
pub(crate) use control::Control;
pub use pair::{QueuePair, QueuePairBuilder, Signalling};
pub use shared::SharedReceiveQueue;

/// The provider's id for a request: its ledger's index, and its slot there.
#[inline]
fn work_id(ledger: usize, slot: usize) -> u64 {
    (ledger as u64) << 32 | slot as u64
}

#[inline]
fn split_work_id(id: u64) -> (usize, usize) {
    ((id >> 32) as usize, (id & 0xffff_ffff) as usize)
}

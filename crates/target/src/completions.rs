//! The operations that backends have finished, until the core takes them.
//!
//! Storage often finishes a whole queue at once. It would then stand idle until all of those were
//! answered and new commands were read. So a turn takes only a batch, and the commands that have
//! come meanwhile reach the storage while the next batch is answered.

use longbus_block::{Completion, Io};

/// The data that one turn answers.
const TURN_BYTES: usize = 1 << 20;
/// What an operation costs besides its data, as so many more bytes.
const OPERATION_BYTES: usize = 12 << 10;

#[derive(Default)]
pub(crate) struct Completions {
    /// How many operations were pending, and have not been taken.
    pub outstanding: usize,
    /// Oldest first.
    waiting: Vec<Completion>,
    /// An empty list, kept for its capacity.
    spare: Vec<Completion>,
    bytes_left: usize,
}

impl Completions {
    #[inline]
    pub fn begin_turn(&mut self) {
        self.bytes_left = TURN_BYTES;
    }

    /// Begins a turn that takes them all.
    pub fn begin_last_turn(&mut self) {
        self.bytes_left = usize::MAX;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Passes submitted operations to the kernel, and notes those that have finished.
    #[inline]
    pub fn poll(&mut self, io: &mut Io) {
        io.poll(&mut self.waiting);
    }

    /// As many as this turn has room for. The emptied list goes to [`recycle`](Self::recycle).
    #[inline]
    pub fn take_batch(&mut self) -> Option<Vec<Completion>> {
        let mut count = 0;
        while let Some(next) = self.waiting.get(count).filter(|_| self.bytes_left > 0) {
            self.bytes_left = self.bytes_left.saturating_sub(next.op.data.len() + OPERATION_BYTES);
            count += 1;
        }
        (count > 0).then(|| {
            self.spare.extend(self.waiting.drain(..count));
            std::mem::take(&mut self.spare)
        })
    }

    #[inline]
    pub fn recycle(&mut self, batch: Vec<Completion>) {
        self.spare = batch;
    }
}

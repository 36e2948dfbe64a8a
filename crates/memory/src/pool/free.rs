//! The buffers that nobody has, by address.

use crate::Buffer;

/// A run never crosses a multiple of this many buffers.
const WORD: usize = u64::BITS as usize;

/// Runs are taken from the low end and single buffers from the high end, so that singles do not
/// break runs up, and only as much memory is touched as was ever in use at once.
#[derive(Debug)]
pub(super) struct Free {
    slots: Vec<Option<Buffer>>,
    /// A bit for each slot that is filled.
    present: Vec<u64>,
    count: usize,
}

impl Free {
    /// `buffers` are in the order of their addresses.
    pub(super) fn new(buffers: impl Iterator<Item = Buffer>) -> Self {
        let slots: Vec<_> = buffers.map(Some).collect();
        let present = slots.chunks(WORD).map(|word| u64::MAX >> (WORD - word.len())).collect();
        Self { count: slots.len(), slots, present }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn put(&mut self, index: usize, buffer: Buffer) {
        self.slots[index] = Some(buffer);
        self.present[index / WORD] |= 1 << (index % WORD);
        self.count += 1;
    }

    /// Moves `count` adjacent buffers to `into`, if there are any.
    pub(super) fn take_run(&mut self, count: usize, into: &mut Vec<Buffer>) -> bool {
        let start = |(word, &bits): (usize, &u64)| Some(word * WORD + first_run(bits, count)?);
        let Some(start) = self.present.iter().enumerate().find_map(start) else { return false };
        into.extend((start..start + count).map(|index| self.take(index)));
        true
    }

    /// Moves up to `count` buffers to `into`.
    pub(super) fn take_singles(&mut self, count: usize, into: &mut Vec<Buffer>) {
        let mut words = self.present.len();
        for _ in 0..count.min(self.count) {
            while self.present[words - 1] == 0 {
                words -= 1;
            }
            into.push(self.take((words - 1) * WORD + self.present[words - 1].ilog2() as usize));
        }
    }

    fn take(&mut self, index: usize) -> Buffer {
        self.present[index / WORD] &= !(1 << (index % WORD));
        self.count -= 1;
        self.slots[index].take().expect("its bit was set")
    }
}

/// Where the lowest `len` adjacent ones of `bits` start.
fn first_run(mut bits: u64, len: usize) -> Option<usize> {
    // Each bit that is left starts a run of at least `covered`.
    let mut covered = 1;
    while covered < len && bits != 0 {
        let step = covered.min(len - covered);
        bits &= bits.unbounded_shr(step.try_into().ok()?);
        covered += step;
    }
    (bits != 0).then(|| bits.trailing_zeros() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_run_that_is_long_enough_is_found() {
        let bits = 0b1111_0111_0110;
        assert_eq!(
            [1, 2, 3, 4, 5].map(|len| first_run(bits, len)),
            [Some(1), Some(1), Some(4), Some(8), None]
        );
        assert_eq!([64, 65].map(|len| first_run(u64::MAX, len)), [Some(0), None]);
    }
}

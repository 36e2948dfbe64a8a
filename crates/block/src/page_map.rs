//! Which pages of a memory disk hold data.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use longbus_memory::{Region, SharedMemory};

const WORD_BITS: usize = u64::BITS as usize;

/// One bit a page, shared between threads and with a process that inherits the disk.
#[derive(Debug)]
pub(crate) struct PageMap {
    region: Region,
    words: Range<usize>,
}

impl PageMap {
    /// The memory that maps of these numbers of pages take together.
    pub(crate) fn bytes_for(pages: &[usize]) -> usize {
        pages.iter().map(|pages| pages.div_ceil(WORD_BITS) * size_of::<u64>()).sum()
    }

    /// Lays maps out one after another, in memory that nothing else uses. `None` if it is too small.
    pub(crate) fn lay_out<const N: usize>(
        memory: &SharedMemory,
        pages: [usize; N],
    ) -> Option<[Self; N]> {
        let region = memory.region();
        let mut end = 0;
        let next = |pages: usize| {
            let start = end;
            end += pages.div_ceil(WORD_BITS);
            Self { region: region.clone(), words: start..end }
        };
        (Self::bytes_for(&pages) <= region.len()).then(|| pages.map(next))
    }

    #[inline]
    pub(crate) fn all_set(&self, pages: Range<usize>) -> bool {
        let is_set = |(word, mask): (&AtomicU64, u64)| word.load(Ordering::Acquire) & mask == mask;
        match pages.len() {
            1 => is_set((&self.words()[pages.start / WORD_BITS], 1 << (pages.start % WORD_BITS))),
            _ => self.masks(pages).all(is_set),
        }
    }

    pub(crate) fn count(&self, pages: Range<usize>) -> usize {
        self.masks(pages)
            .map(|(word, mask)| (word.load(Ordering::Acquire) & mask).count_ones() as usize)
            .sum()
    }

    pub(crate) fn set(&self, pages: Range<usize>) {
        for (word, mask) in self.masks(pages) {
            word.fetch_or(mask, Ordering::AcqRel);
        }
    }

    pub(crate) fn clear(&self, pages: Range<usize>) {
        for (word, mask) in self.masks(pages) {
            word.fetch_and(!mask, Ordering::AcqRel);
        }
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        let first =
            self.region.as_ptr().cast::<AtomicU64>().as_ptr().wrapping_add(self.words.start);
        // SAFETY: `lay_out` checked that the words are in the region, which is page-aligned, lives
        // as long as `self`, and is touched only through these atomics.
        unsafe { slice::from_raw_parts(first, self.words.len()) }
    }

    /// The words that hold `pages`, each with the bits that do.
    #[inline]
    fn masks(&self, mut pages: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let words = self.words();
        std::iter::from_fn(move || {
            let index = pages.start / WORD_BITS;
            let bit = pages.start % WORD_BITS;
            let count = pages.len().min(WORD_BITS - bit);
            pages.start += count;
            (count > 0).then(|| (&words[index], u64::MAX >> (WORD_BITS - count) << bit))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_map_agrees_with_a_list_of_flags() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = SharedMemory::new("test", PageMap::bytes_for(&[1, 200, 1])).unwrap();
        let [before, map, after] = PageMap::lay_out(&memory, [1, 200, 1]).unwrap();
        assert!(PageMap::lay_out(&memory, [1, 200, 65]).is_none());
        let mut flags = [false; 200];
        for _ in 0..2000 {
            let start = random.usize(..=200);
            let pages = start..random.usize(start..=200);
            let set = flags[pages.clone()].iter().filter(|&&flag| flag).count();
            assert_eq!(map.count(pages.clone()), set);
            assert_eq!(map.all_set(pages.clone()), set == pages.len());
            let value = random.bool();
            flags[pages.clone()].fill(value);
            if value {
                map.set(pages)
            } else {
                map.clear(pages)
            }
            assert_eq!(before.count(0..64) + after.count(0..64), 0);
        }
    }
}

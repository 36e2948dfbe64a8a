//! Which pages of a memory disk hold data.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, slice};

use longbus_memory::Buffer;

const WORD_BITS: usize = u64::BITS as usize;

/// One bit a page, shared between threads. The map itself takes memory only where bits are set.
#[derive(Debug)]
pub(crate) struct PageMap(Buffer);

impl PageMap {
    pub(crate) fn new(pages: usize) -> io::Result<Self> {
        Buffer::new(pages.div_ceil(WORD_BITS) * size_of::<u64>()).map(Self)
    }

    #[inline]
    pub(crate) fn all_set(&self, pages: Range<usize>) -> bool {
        self.masks(pages).all(|(word, mask)| word.load(Ordering::Acquire) & mask == mask)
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
            // Trimming a whole new disk must not make the map resident.
            if word.load(Ordering::Acquire) & mask != 0 {
                word.fetch_and(!mask, Ordering::AcqRel);
            }
        }
    }

    /// The words that hold `pages`, each with the bits that do.
    #[inline]
    fn masks(&self, mut pages: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let bytes = self.0.as_raw();
        let first = bytes.cast::<AtomicU64>().as_ptr();
        // SAFETY: the buffer is page-aligned, starts as zeros and lives as long as `self`, which
        // touches it only through these atomics.
        let words = unsafe { slice::from_raw_parts(first, bytes.len() / size_of::<u64>()) };
        std::iter::from_fn(move || {
            let (index, bit) = (pages.start / WORD_BITS, pages.start % WORD_BITS);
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
        let (map, mut flags) = (PageMap::new(200).unwrap(), [false; 200]);
        for _ in 0..2000 {
            let start = random.usize(..=200);
            let pages = start..random.usize(start..=200);
            let set = flags[pages.clone()].iter().filter(|&&flag| flag).count();
            assert_eq!(map.count(pages.clone()), set);
            assert_eq!(map.all_set(pages.clone()), set == pages.len());
            let value = random.bool();
            flags[pages.clone()].fill(value);
            if value { map.set(pages) } else { map.clear(pages) }
        }
    }
}

//! Data that shows where, in which run and by which write it was put.

/// Odd, so that no two words of one pattern are equal.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The contents of a whole namespace. It does not depend on the size of the writes.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    first_word: u64,
}

impl Pattern {
    pub fn new(seed: u32, version: u8) -> Self {
        let key = (u64::from(seed) << 8 | u64::from(version)).wrapping_mul(STEP);
        Self { first_word: (key ^ key >> 29).wrapping_mul(STEP).rotate_left(32) }
    }

    fn words(self, offset: u64) -> impl Iterator<Item = [u8; 8]> {
        let mut word = self.first_word.wrapping_add((offset / 8).wrapping_mul(STEP));
        std::iter::repeat_with(move || {
            word = word.wrapping_add(STEP);
            word.to_le_bytes()
        })
    }

    /// Fills `bytes` with what belongs at `offset`. Both are multiples of eight bytes.
    pub fn fill(self, offset: u64, bytes: &mut [u8]) {
        let (chunks, _) = bytes.as_chunks_mut();
        chunks.iter_mut().zip(self.words(offset)).for_each(|(chunk, word)| *chunk = word);
    }

    /// Where in the namespace the first word is that `bytes`, read from `offset`, has wrong.
    pub fn first_difference(self, offset: u64, bytes: &[u8]) -> Option<u64> {
        let (chunks, _) = bytes.as_chunks();
        let index =
            chunks.iter().zip(self.words(offset)).position(|(chunk, word)| *chunk != word)?;
        Some(offset + index as u64 * 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_passes_only_for_its_own_place_seed_and_version() {
        let mut bytes = [0; 1024];
        Pattern::new(5, 1).fill(4096, &mut bytes);
        assert_eq!(Pattern::new(5, 1).first_difference(4608, &bytes[512..]), None);
        for (seed, version, offset) in [(6, 1, 4096), (5, 2, 4096), (5, 1, 4608)] {
            assert_eq!(Pattern::new(seed, version).first_difference(offset, &bytes), Some(offset));
        }
        bytes[1023] ^= 0x80;
        assert_eq!(Pattern::new(5, 1).first_difference(4096, &bytes), Some(4096 + 1016));
    }
}

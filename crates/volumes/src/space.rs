//! Which places are taken.

use crate::geometry::narrow;

/// A bit for each place, and above that a bit for each word that is full, and so on up to one word.
#[derive(Debug)]
pub(crate) struct Space {
    levels: Vec<Vec<u64>>,
    places: u32,
    taken: u32,
}

impl Space {
    /// The places before `first` are taken for good.
    pub(crate) fn new(first: u32, places: u32) -> Self {
        // Six levels cover every place that there can be.
        let mut space = Self { levels: vec![Vec::new(); 6], places: 0, taken: 0 };
        space.grow(places);
        (0..first).for_each(|place| _ = space.take(place));
        space
    }

    pub(crate) fn grow(&mut self, places: u32) {
        self.places = self.places.max(places);
        let mut bits = self.places as usize;
        for level in &mut self.levels {
            bits = bits / 64 + 1;
            level.resize(bits, 0);
        }
    }

    pub(crate) fn places(&self) -> u32 {
        self.places
    }

    pub(crate) fn free(&self) -> u32 {
        self.places - self.taken
    }

    pub(crate) fn is_taken(&self, place: u32) -> bool {
        place >= self.places || self.levels[0][place as usize / 64] >> (place % 64) & 1 == 1
    }

    /// Takes a place, unless it is taken or there is none such.
    pub(crate) fn take(&mut self, place: u32) -> bool {
        if self.is_taken(place) {
            return false;
        }
        self.taken += 1;
        let mut bit = place as usize;
        for level in &mut self.levels {
            level[bit / 64] |= 1 << (bit % 64);
            if level[bit / 64] != u64::MAX {
                break;
            }
            bit /= 64;
        }
        true
    }

    pub(crate) fn release(&mut self, place: u32) {
        assert!(self.is_taken(place), "place {place} is released twice");
        self.taken -= 1;
        let mut bit = place as usize;
        for level in &mut self.levels {
            level[bit / 64] &= !(1 << (bit % 64));
            bit /= 64;
        }
    }

    /// Takes the first free place from `preferred` on, or else the first of all.
    pub(crate) fn allocate(&mut self, preferred: u32) -> Option<u32> {
        let first =
            |from: u32| self.first_clear(0, from as usize).filter(|&it| it < self.places as usize);
        let place = narrow(first(preferred).or_else(|| first(0))? as u64);
        self.take(place).then_some(place)
    }

    fn first_clear(&self, level: usize, from: usize) -> Option<usize> {
        let words = self.levels.get(level)?;
        let clear = !*words.get(from / 64)? >> (from % 64);
        if clear != 0 {
            return Some(from + clear.trailing_zeros() as usize);
        }
        let word = self.first_clear(level + 1, from / 64 + 1)?;
        Some(word * 64 + words.get(word)?.trailing_ones() as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_first_free_place_from_the_preferred_one_is_given() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut space = Space::new(8, 4096);
        let mut free: BTreeSet<u32> = (8..4096).collect();
        for step in 0..40_000 {
            if step == 15_000 {
                space.grow(9000);
                free.extend(4096..9000);
            }
            let place = random.u32(8..space.places());
            if random.u8(..4) > 0 {
                let expected = free.range(place..).chain(&free).next().copied();
                assert_eq!(space.allocate(place), expected);
                expected.inspect(|place| _ = free.remove(place));
            } else if free.insert(place) {
                space.release(place);
            }
            assert_eq!(space.free() as usize, free.len());
        }
    }
}

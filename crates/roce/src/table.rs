//! Maps from numbers that we chose ourselves.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// Peers only look keys up and never insert them, so one multiplication is hash enough.
pub(crate) type Table<T> = HashMap<u32, T, BuildHasherDefault<Multiply>>;

#[derive(Default)]
pub(crate) struct Multiply(u64);

impl Hasher for Multiply {
    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

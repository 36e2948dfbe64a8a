//! The bytes on the disk, which `docs/internals/pool-format.md` describes.

pub(crate) mod block;
pub(crate) mod label;
pub(crate) mod record;

use twox_hash::XxHash3_64;
use uuid::Uuid;

/// The checksum of a piece of data.
pub(crate) type Sum = [u8; 8];

/// A CRC would not do for data: blocks that end in a CRC of their own all have the same one.
pub(crate) fn sum(piece: &[u8]) -> Sum {
    XxHash3_64::oneshot(piece).to_le_bytes()
}

/// Takes little-endian fields from the front of some bytes.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn uuid(&mut self) -> Option<Uuid> {
        self.array().map(Uuid::from_bytes)
    }

    fn name(&mut self) -> Option<String> {
        let len = self.u8()?;
        str::from_utf8(self.bytes(len.into())?).ok().map(str::to_owned)
    }
}

fn put_name(out: &mut Vec<u8>, name: &str) {
    out.push(u8::try_from(name.len()).expect("names are checked"));
    out.extend(name.as_bytes());
}

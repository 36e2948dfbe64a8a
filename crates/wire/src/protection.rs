//! End-to-end protection information: a guard and two tags after each block.

use crc_fast::CrcAlgorithm;

use crate::{Command, Status};

/// The longest protection information of a block.
pub const MAX_BYTES: usize = 16;

/// How reference tags are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// Each is the low bits of its block's address.
    One = 1,
    /// They count up from a value that the host chooses.
    Two = 2,
    /// They are the host's own, and are not checked.
    Three = 3,
}

/// The checksum of a block's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guard {
    /// T10-DIF, in 8 bytes with a 32-bit reference tag.
    Crc16,
    /// CRC-64/NVME, in 16 bytes with a 48-bit reference tag.
    Crc64,
}

/// A namespace's kind of protection information, which is all of its metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Format {
    /// How reference tags are used.
    pub kind: Type,
    /// The checksum.
    pub guard: Guard,
}

/// What one command asks to be done with protection information.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tags {
    /// PRINFO: [`Tags::ACTION`] and the three checks.
    pub prinfo: u8,
    /// The reference tag of the first block.
    pub reference: u64,
    /// The application tag.
    pub application: u16,
    /// The bits of it that are checked.
    pub application_mask: u16,
}

impl Tags {
    /// PRACT: the controller adds and removes the information, and the host moves only data.
    pub const ACTION: u8 = 8;
    /// Check each guard.
    pub const CHECK_GUARD: u8 = 4;
    /// Check each application tag.
    pub const CHECK_APPLICATION: u8 = 2;
    /// Check each reference tag.
    pub const CHECK_REFERENCE: u8 = 1;

    /// Tags whose application tag is zero and unchecked.
    pub fn new(prinfo: u8, reference: u64) -> Self {
        Self { prinfo, reference, ..Self::default() }
    }

    /// Those of a block command, or of the destination of a Copy.
    pub fn of(command: &Command) -> Self {
        let [a, b, c, d] = command.cdw15.to_bytes();
        Self {
            prinfo: command.cdw12.to_bytes()[3] >> 2 & 0xf,
            reference: u64::from(command.cdw3.get()) << 32 | u64::from(command.cdw14.get()),
            application: u16::from_le_bytes([a, b]),
            application_mask: u16::from_le_bytes([c, d]),
        }
    }

    /// Puts them into a block command.
    pub fn apply(self, command: &mut Command) {
        command.cdw12 |= u32::from(self.prinfo & 0xf) << 26;
        [command.cdw14, command.cdw3] = zerocopy::transmute!(self.reference.to_le_bytes());
        command.cdw15.set(u32::from(self.application_mask) << 16 | u32::from(self.application));
    }

    /// Whether a bit of [`prinfo`](Self::prinfo) is set.
    #[inline]
    pub fn has(self, bit: u8) -> bool {
        self.prinfo & bit != 0
    }
}

impl Format {
    /// A format.
    pub fn new(kind: Type, guard: Guard) -> Self {
        Self { kind, guard }
    }

    /// The length of a block's protection information.
    #[inline]
    pub fn bytes(self) -> usize {
        match self.guard {
            Guard::Crc16 => 8,
            Guard::Crc64 => 16,
        }
    }

    /// Refuses tags that cannot be right for a range that starts at block `slba`.
    pub fn validate(self, tags: Tags, slba: u64) -> Result<(), Status> {
        let differs =
            (tags.reference ^ slba) << (64 - 8 * (self.bytes() - self.guard_bytes() - 2)) != 0;
        match self.kind == Type::One && tags.has(Tags::CHECK_REFERENCE) && differs {
            true => Err(Status::INVALID_PROTECTION_INFORMATION),
            false => Ok(()),
        }
    }

    /// Fills `information` for `data`, which is block `index` of a command.
    #[inline]
    pub fn generate(self, tags: Tags, index: u32, data: &[u8], information: &mut [u8]) {
        let (guard, rest) = information.split_at_mut(self.guard_bytes());
        let (application, reference) = rest.split_at_mut(2);
        guard.copy_from_slice(low(&self.checksum(data), guard.len()));
        application.copy_from_slice(&tags.application.to_be_bytes());
        reference.copy_from_slice(low(&self.reference(tags, index), reference.len()));
    }

    /// Makes the checks that `tags` ask for on block `index` of a command.
    #[inline]
    pub fn check(
        self,
        tags: Tags,
        index: u32,
        data: &[u8],
        information: &[u8],
    ) -> Result<(), Status> {
        let (guard, rest) = information.split_at(self.guard_bytes());
        let (application, reference) = (u16::from_be_bytes([rest[0], rest[1]]), &rest[2..]);
        let counted = self.kind != Type::Three;
        // Tags of all ones turn every check off.
        if application == u16::MAX && (counted || reference.iter().all(|&byte| byte == u8::MAX)) {
            Ok(())
        } else if tags.has(Tags::CHECK_GUARD) && guard != low(&self.checksum(data), guard.len()) {
            Err(Status::GUARD_CHECK_ERROR)
        } else if tags.has(Tags::CHECK_APPLICATION)
            && (application ^ tags.application) & tags.application_mask != 0
        {
            Err(Status::APPLICATION_TAG_CHECK_ERROR)
        } else if counted
            && tags.has(Tags::CHECK_REFERENCE)
            && reference != low(&self.reference(tags, index), reference.len())
        {
            Err(Status::REFERENCE_TAG_CHECK_ERROR)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn guard_bytes(self) -> usize {
        match self.guard {
            Guard::Crc16 => 2,
            Guard::Crc64 => 8,
        }
    }

    #[inline]
    fn checksum(self, data: &[u8]) -> [u8; 8] {
        match self.guard {
            Guard::Crc16 => crc_fast::checksum(CrcAlgorithm::Crc16T10Dif, data),
            Guard::Crc64 => crc_fast::crc64_nvme(data),
        }
        .to_be_bytes()
    }

    #[inline]
    fn reference(self, tags: Tags, index: u32) -> [u8; 8] {
        let step = if self.kind == Type::Three { 0 } else { index.into() };
        tags.reference.wrapping_add(step).to_be_bytes()
    }
}

/// The last `len` bytes of a big-endian number.
#[inline]
fn low(number: &[u8; 8], len: usize) -> &[u8] {
    &number[8 - len..]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guards are the catalogued check values of the two CRCs.
    #[test]
    fn fields_are_big_endian_and_reference_tags_wrap() {
        let tags = Tags { application: 0x1234, ..Tags::new(0, 0xffff_ffff) };
        let (mut short, mut long) = ([0; 8], [0; 16]);
        Format::new(Type::One, Guard::Crc16).generate(tags, 2, b"123456789", &mut short);
        Format::new(Type::Two, Guard::Crc64).generate(tags, 2, b"123456789", &mut long);
        assert_eq!(u64::from_be_bytes(short), 0xd0db_1234_0000_0001);
        assert_eq!(u128::from_be_bytes(long), 0xae8b_1486_0a79_9888_1234_0001_0000_0001);
    }
}

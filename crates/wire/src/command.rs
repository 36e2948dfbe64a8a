//! Submission queue entries.

use zerocopy::little_endian::{U16, U32, U64};

use crate::opcode;

layout! {
    /// A submission queue entry.
    pub struct Command[64] {
        /// What to do: see [`opcode`].
        pub opcode: u8,
        /// Bits 1:0 mark a fused command; bits 7:6 say how data is described.
        pub flags: u8,
        /// Command identifier, echoed in the completion.
        pub cid: U16,
        /// Namespace identifier.
        pub nsid: U32,
        /// Command dword 2.
        pub cdw2: U32,
        /// Command dword 3.
        pub cdw3: U32,
        /// Metadata pointer.
        pub mptr: U64,
        /// Where the data is.
        pub sgl: Sgl,
        /// Command dword 10.
        pub cdw10: U32,
        /// Command dword 11.
        pub cdw11: U32,
        /// Command dword 12.
        pub cdw12: U32,
        /// Command dword 13.
        pub cdw13: U32,
        /// Command dword 14.
        pub cdw14: U32,
        /// Command dword 15.
        pub cdw15: U32,
    }
}

/// Which way a command's data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It has none.
    None,
    /// From the host, as for a write.
    HostToController,
    /// To the host, as for a read.
    ControllerToHost,
    /// Both ways, which no fabric carries.
    Both,
}

impl Command {
    /// In `flags`: data is described by an SGL, as Fabrics require.
    pub const FLAG_SGL: u8 = 0x40;
    /// In `flags`: the bits that mark either half of a fused pair.
    pub const FLAG_FUSED: u8 = 0x03;
    /// In `flags`: the first of a fused pair.
    pub const FLAG_FUSED_FIRST: u8 = 0x01;
    /// In `flags`: the second of a fused pair.
    pub const FLAG_FUSED_SECOND: u8 = 0x02;
    /// In `nsid`: every namespace.
    pub const ALL_NAMESPACES: u32 = u32::MAX;
    /// In `cdw12` of a block command: force unit access.
    pub const FUA: u32 = 1 << 30;
    /// In `cdw12` of Write Zeroes: deallocate the blocks too.
    pub const DEAC: u32 = 1 << 25;
    /// In `cdw11` of Dataset Management: deallocate the ranges.
    pub const DSM_DEALLOCATE: u32 = 1 << 2;

    /// A command whose other fields are zero.
    #[inline]
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self { opcode, flags: Self::FLAG_SGL, nsid: nsid.into(), ..Self::default() }
    }

    /// A Read, Write, Compare or Write Zeroes. `nlb` counts from zero.
    #[inline]
    pub fn blocks(opcode: u8, nsid: u32, slba: u64, nlb: u16) -> Self {
        let [cdw10, cdw11] = zerocopy::transmute!(U64::new(slba));
        Self { cdw10, cdw11, cdw12: u32::from(nlb).into(), ..Self::new(opcode, nsid) }
    }

    /// The first block of a block command.
    #[inline]
    pub fn slba(&self) -> u64 {
        u64::from(self.cdw10.get()) | u64::from(self.cdw11.get()) << 32
    }

    /// How many blocks a block command covers: at least one.
    #[inline]
    pub fn block_count(&self) -> u32 {
        (self.cdw12.get() & 0xffff) + 1
    }

    /// The type of a Fabrics command.
    #[inline]
    pub fn fctype(&self) -> Option<u8> {
        (self.opcode == opcode::FABRICS).then(|| self.nsid.to_bytes()[0])
    }

    /// Which way `len_bytes` of data would move. A length of zero means none.
    #[inline]
    pub fn direction(&self, len_bytes: u32) -> Direction {
        match self.fctype().unwrap_or(self.opcode) & 3 {
            _ if len_bytes == 0 => Direction::None,
            0 => Direction::None,
            1 => Direction::HostToController,
            2 => Direction::ControllerToHost,
            _ => Direction::Both,
        }
    }
}

layout! {
    /// A scatter-gather list descriptor.
    pub struct Sgl[16] {
        /// An address, or an offset in the capsule's data.
        pub address: U64,
        /// The length in bytes. A keyed descriptor keeps part of its key in the top byte.
        pub length: U32,
        key: [u8; 3],
        /// The descriptor's type in the high half, its subtype in the low.
        pub identifier: u8,
    }
}

impl Sgl {
    /// A data block at an offset in the capsule.
    pub const IN_CAPSULE: u8 = 0x01;
    /// A data block that the transport moves its own way.
    pub const TRANSPORT: u8 = 0x5a;

    /// A descriptor of `len_bytes` at address zero.
    #[inline]
    pub fn new(identifier: u8, len_bytes: u32) -> Self {
        Self { identifier, length: len_bytes.into(), ..Self::default() }
    }
}

layout! {
    /// One range of a Dataset Management command.
    pub struct DsmRange[16] {
        /// Context attributes: hints.
        pub attributes: U32,
        /// Length in blocks, counted from one.
        pub nlb: U32,
        /// The first block.
        pub slba: U64,
    }
}

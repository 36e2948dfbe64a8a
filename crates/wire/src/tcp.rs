//! The PDUs of NVMe/TCP (transport specification 1.0, section 3.6.2).

mod framing;

use std::fmt;

use zerocopy::little_endian::{U16, U32};

pub use self::framing::{DIGEST_BYTES, Framing, Shape, digest, digest_pieces};

/// PDU types.
pub mod kind {
    /// [`Initialize`](super::Initialize), from the host.
    pub const IC_REQ: u8 = 0;
    /// [`Initialize`](super::Initialize), from the controller.
    pub const IC_RESP: u8 = 1;
    /// [`Terminate`](super::Terminate), from the host.
    pub const H2C_TERM_REQ: u8 = 2;
    /// [`Terminate`](super::Terminate), from the controller.
    pub const C2H_TERM_REQ: u8 = 3;
    /// A command capsule: a [`Command`](crate::Command).
    pub const CAPSULE_CMD: u8 = 4;
    /// A response capsule: a [`Completion`](crate::Completion).
    pub const CAPSULE_RESP: u8 = 5;
    /// [`Transfer`](super::Transfer), with data from the host.
    pub const H2C_DATA: u8 = 6;
    /// [`Transfer`](super::Transfer), with data from the controller.
    pub const C2H_DATA: u8 = 7;
    /// [`Transfer`](super::Transfer), asking the host for data.
    pub const R2T: u8 = 9;
}

/// Bits of [`CommonHeader::flags`].
pub mod flag {
    /// A digest follows the header.
    pub const HEADER_DIGEST: u8 = 1;
    /// A digest follows the data.
    pub const DATA_DIGEST: u8 = 2;
    /// The last data of an R2T or of a command.
    pub const LAST: u8 = 4;
    /// The command succeeded, and no response follows.
    pub const SUCCESS: u8 = 8;
}

layout! {
    /// The start of every PDU.
    pub struct CommonHeader[8] {
        /// See [`kind`].
        pub pdu_type: u8,
        /// See [`flag`].
        pub flags: u8,
        /// The header's length, without its digest.
        pub hlen: u8,
        /// Where the data starts in the PDU.
        pub pdo: u8,
        /// The length of the whole PDU.
        pub plen: U32,
    }
}

layout! {
    /// What follows the common header in ICReq and ICResp.
    pub struct Initialize[120] {
        /// PDU format version: zero.
        pub pfv: U16,
        /// HPDA or CPDA: the alignment wanted of data, in dwords counted from zero.
        pub pda: u8,
        /// [`flag::HEADER_DIGEST`] and [`flag::DATA_DIGEST`].
        pub dgst: u8,
        /// MAXR2T in ICReq; MAXH2CDATA in ICResp.
        pub limit: U32,
        reserved: [u8; 112],
    }
}

layout! {
    /// What follows the common header in H2CData, C2HData and R2T.
    pub struct Transfer[16] {
        /// The identifier of the command that the data belongs to.
        pub cccid: U16,
        /// The transfer tag, which H2CData echoes from the R2T. Reserved in C2HData.
        pub ttag: U16,
        /// Where the data starts in the command's buffer.
        pub offset: U32,
        /// Its length, without padding or digest.
        pub length: U32,
        reserved: [u8; 4],
    }
}

impl Transfer {
    /// Describes `length` bytes at `offset`.
    #[inline]
    pub fn new(cccid: u16, ttag: u16, offset: u32, length: u32) -> Self {
        let (offset, length) = (offset.into(), length.into());
        Self { cccid: cccid.into(), ttag: ttag.into(), offset, length, reserved: [0; 4] }
    }
}

layout! {
    /// What follows the common header in either termination request.
    pub struct Terminate[16] {
        /// Fatal error status.
        pub fes: U16,
        /// Fatal error information.
        pub fei: U32,
        reserved: [u8; 10],
    }
}

/// Why a connection cannot go on. Offsets count from the start of the PDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fatal {
    /// The header field at this offset is invalid.
    InvalidField(u32),
    /// The PDU was not expected now.
    Sequence,
    /// The header does not have this digest, which came with it.
    HeaderDigest(u32),
    /// Data lies outside what was asked for.
    OutOfRange,
    /// More data in a PDU, or more R2Ts, than was agreed.
    LimitExceeded,
    /// The parameter at this offset is not supported.
    Unsupported(u32),
    /// A status that the specification reserves.
    Reserved(u16),
}

impl From<Fatal> for Terminate {
    fn from(fatal: Fatal) -> Self {
        let (fes, fei) = match fatal {
            Fatal::InvalidField(offset) => (1, offset),
            Fatal::Sequence => (2, 0),
            Fatal::HeaderDigest(received) => (3, received),
            Fatal::OutOfRange => (4, 0),
            Fatal::LimitExceeded => (5, 0),
            Fatal::Unsupported(offset) => (6, offset),
            Fatal::Reserved(status) => (status, 0),
        };
        Self { fes: fes.into(), fei: fei.into(), ..Self::default() }
    }
}

impl From<Terminate> for Fatal {
    fn from(header: Terminate) -> Self {
        match header.fes.get() {
            1 => Self::InvalidField(header.fei.get()),
            2 => Self::Sequence,
            3 => Self::HeaderDigest(header.fei.get()),
            4 => Self::OutOfRange,
            5 => Self::LimitExceeded,
            6 => Self::Unsupported(header.fei.get()),
            status => Self::Reserved(status),
        }
    }
}

impl fmt::Display for Fatal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidField(offset) => write!(f, "invalid PDU header field at byte {offset}"),
            Self::Sequence => f.write_str("PDU sequence error"),
            Self::HeaderDigest(_) => f.write_str("header digest error"),
            Self::OutOfRange => f.write_str("data transfer out of range"),
            Self::LimitExceeded => f.write_str("data transfer limit exceeded"),
            Self::Unsupported(offset) => write!(f, "unsupported parameter at byte {offset}"),
            Self::Reserved(status) => write!(f, "fatal error status {status:#x}"),
        }
    }
}

impl std::error::Error for Fatal {}

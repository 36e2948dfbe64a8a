//! The transport headers that follow the UDP header.

use crate::work::Atomic;

/// The UDP destination port of every RoCEv2 packet.
pub const UDP_PORT: u16 = 4791;
/// The length of the base transport header.
pub const BASE_BYTES: usize = 12;
/// The length of the invariant CRC that ends a packet.
pub const ICRC_BYTES: usize = 4;
/// The longest run of transport headers: those of an atomic request.
pub const MAX_HEADER_BYTES: usize = 40;
/// The largest path MTU.
const MAX_PAYLOAD_BYTES: usize = 4096;
/// No UDP payload is longer.
pub const MAX_PACKET_BYTES: usize = MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES + ICRC_BYTES;
/// The destination queue pair of a multicast datagram.
pub const MULTICAST_QP: u32 = 0xff_ffff;
/// Queue pair numbers and sequence numbers have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;

/// Full membership of the default partition, the only one there is on Ethernet.
const DEFAULT_PKEY: u16 = 0xffff;
const UNRELIABLE: u8 = 0x20;
const CONGESTION: u8 = 0x81;

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The first of several.
    First,
    /// Neither first nor last.
    Middle,
    /// The last of several.
    Last,
    /// The whole message.
    Only,
}

impl Part {
    pub(crate) fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub(crate) fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub(crate) fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }

    /// Sends and Writes number their six opcodes alike.
    fn offset(self, immediate: bool) -> u8 {
        match self {
            Self::First => 0,
            Self::Middle => 1,
            Self::Last => 2 + u8::from(immediate),
            Self::Only => 4 + u8::from(immediate),
        }
    }

    fn from_offset(offset: u8) -> (Self, bool) {
        match offset {
            0 => (Self::First, false),
            1 => (Self::Middle, false),
            2 | 3 => (Self::Last, offset == 3),
            _ => (Self::Only, offset == 5),
        }
    }
}

/// What the last packet of a Send carries beside its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Nothing.
    None,
    /// Immediate data, in host order.
    Immediate(u32),
    /// A key for the receiver to invalidate.
    Invalidate(u32),
}

/// A range of the responder's memory (RETH).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The first byte.
    pub address: u64,
    /// The key that grants access.
    pub key: u32,
    /// The length of the whole message.
    pub len: u32,
}

/// The verdict in an acknowledgement (AETH).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Syndrome {
    /// Everything up to and including this PSN was executed.
    Ack,
    /// No receive was posted. Holds the code of the time to wait.
    NotReady(u8),
    /// This PSN was expected, and a later one came.
    Sequence,
    /// The request is malformed, too long or not supported.
    InvalidRequest,
    /// The key, range or rights are wrong.
    Access,
    /// The responder failed for a reason of its own.
    Operation,
}

impl Syndrome {
    fn to_byte(self) -> u8 {
        match self {
            // A credit count of 31 means that end-to-end flow control is off.
            Self::Ack => 0x1f,
            Self::NotReady(timer) => 0x20 | timer & 0x1f,
            Self::Sequence => 0x60,
            Self::InvalidRequest => 0x61,
            Self::Access => 0x62,
            Self::Operation => 0x63,
        }
    }

    fn from_byte(byte: u8) -> Result<Self, Malformed> {
        Ok(match byte & 0x7f {
            0..0x20 => Self::Ack,
            0x20..0x40 => Self::NotReady(byte & 0x1f),
            0x60 => Self::Sequence,
            0x61 => Self::InvalidRequest,
            0x62 => Self::Access,
            0x63 => Self::Operation,
            _ => return Err(Malformed::Syndrome),
        })
    }
}

/// A packet's opcode with its extended headers. `msn` counts the messages a responder finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of the extended headers")]
#[non_exhaustive]
pub enum Body {
    /// Part of a Send on a connection. Only a packet that ends one has a tag.
    Send { part: Part, tag: Tag },
    /// An unreliable datagram.
    Datagram { qkey: u32, source_qp: u32, immediate: Option<u32> },
    /// Part of an RDMA Write. Only a packet that starts one carries `target`.
    Write { part: Part, target: Target, immediate: Option<u32> },
    /// An RDMA Read request.
    Read(Target),
    /// Part of the data that a Read asked for. A middle part has no `msn`.
    ReadResponse { part: Part, msn: u32 },
    /// An ACK or NAK.
    Acknowledge { syndrome: Syndrome, msn: u32 },
    /// An atomic request.
    Atomic { address: u64, key: u32, operation: Atomic },
    /// The value that an atomic request found.
    AtomicAcknowledge { msn: u32, original: u64 },
    /// A congestion notification (CNP).
    Congestion,
    /// A reliable request that this crate does not implement, such as Flush.
    Unsupported { opcode: u8 },
}

/// The transport headers of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The packet is for a reliable connection.
    pub reliable: bool,
    /// The receiver should be woken.
    pub solicited: bool,
    /// The responder must acknowledge.
    pub ack_request: bool,
    /// The destination queue pair.
    pub destination: u32,
    /// The packet sequence number.
    pub psn: u32,
    /// The opcode and extended headers.
    pub body: Body,
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// Too short for its headers and padding, too long, or not a multiple of four.
    #[error("impossible packet length")]
    Length,
    /// The transport header version is not 0.
    #[error("unknown transport version")]
    Version,
    /// The P_Key is not the default partition's.
    #[error("foreign partition")]
    Partition,
    /// The opcode belongs to no service that this crate implements.
    #[error("unknown opcode")]
    Opcode,
    /// The acknowledgement's syndrome is reserved.
    #[error("reserved syndrome")]
    Syndrome,
}

impl Header {
    /// Headers with no flag set but `reliable`.
    pub fn new(reliable: bool, destination: u32, psn: u32, body: Body) -> Self {
        Self { reliable, solicited: false, ack_request: false, destination, psn, body }
    }

    /// Splits a UDP payload into headers and data. The ICRC is not checked.
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        if !packet.len().is_multiple_of(4) || packet.len() > MAX_PACKET_BYTES {
            return Err(Malformed::Length);
        }
        let mut reader = Reader(packet);
        let [opcode, flags, pkey @ ..] = reader.bytes::<4>()?;
        if flags & 0x0f != 0 {
            return Err(Malformed::Version);
        }
        if u16::from_be_bytes(pkey) | 0x8000 != DEFAULT_PKEY {
            return Err(Malformed::Partition);
        }
        let destination = reader.u32()? & MASK_24;
        let sequence = reader.u32()?;
        let header = Self {
            reliable: opcode < UNRELIABLE,
            solicited: flags & 0x80 != 0,
            ack_request: sequence >> 31 != 0,
            destination,
            psn: sequence & MASK_24,
            body: reader.body(opcode)?,
        };
        let trailer = usize::from(flags >> 4 & 3) + ICRC_BYTES;
        let len = reader.0.len().checked_sub(trailer).ok_or(Malformed::Length)?;
        Ok((header, &reader.0[..len]))
    }

    /// Writes the headers for `payload_len` bytes of data, and returns their length.
    #[inline]
    pub fn write(&self, payload_len: usize, into: &mut [u8; MAX_HEADER_BYTES]) -> usize {
        let mut writer = Writer { bytes: into, len: BASE_BYTES };
        let opcode = writer.body(&self.body, if self.reliable { 0 } else { UNRELIABLE });
        let len = std::mem::take(&mut writer.len);
        let padding = payload_len.wrapping_neg().to_le_bytes()[0] & 3;
        writer.put([opcode, u8::from(self.solicited) << 7 | padding << 4]);
        writer.put(DEFAULT_PKEY.to_be_bytes());
        let backward_congestion = u32::from(opcode == CONGESTION) << 30;
        writer.u32(backward_congestion | self.destination & MASK_24);
        writer.u32(u32::from(self.ack_request) << 31 | self.psn & MASK_24);
        len
    }
}

/// How far `psn` is ahead of `reference` on the 24-bit circle; negative if it is behind.
#[inline]
pub(crate) fn distance(psn: u32, reference: u32) -> i32 {
    (psn.wrapping_sub(reference) << 8).cast_signed() >> 8
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Length)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.bytes().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.bytes().map(u64::from_be_bytes)
    }

    fn u32_if(&mut self, present: bool) -> Result<Option<u32>, Malformed> {
        present.then(|| self.u32()).transpose()
    }

    fn target(&mut self) -> Result<Target, Malformed> {
        Ok(Target { address: self.u64()?, key: self.u32()?, len: self.u32()? })
    }

    #[inline]
    fn body(&mut self, opcode: u8) -> Result<Body, Malformed> {
        Ok(match opcode {
            0x00..=0x05 | 0x20..=0x25 => {
                let (part, immediate) = Part::from_offset(opcode & 0x1f);
                Body::Send { part, tag: self.u32_if(immediate)?.map_or(Tag::None, Tag::Immediate) }
            }
            0x06..=0x0b | 0x26..=0x2b => {
                let (part, immediate) = Part::from_offset((opcode & 0x1f) - 6);
                let target = if part.starts() { self.target()? } else { Target::default() };
                Body::Write { part, target, immediate: self.u32_if(immediate)? }
            }
            0x0c => Body::Read(self.target()?),
            0x0d..=0x10 => {
                let part = Part::new(matches!(opcode, 0x0d | 0x10), opcode >= 0x0f);
                let msn = self.u32_if(part != Part::Middle)?.unwrap_or(0) & MASK_24;
                Body::ReadResponse { part, msn }
            }
            0x11 => {
                let word = self.u32()?;
                let syndrome = Syndrome::from_byte(word.to_be_bytes()[0])?;
                Body::Acknowledge { syndrome, msn: word & MASK_24 }
            }
            0x12 => Body::AtomicAcknowledge { msn: self.u32()? & MASK_24, original: self.u64()? },
            0x13 | 0x14 => {
                let address = self.u64()?;
                let key = self.u32()?;
                let operand = self.u64()?;
                let compare = self.u64()?;
                let operation = match opcode {
                    0x13 => Atomic::CompareSwap { compare, swap: operand },
                    _ => Atomic::FetchAdd(operand),
                };
                Body::Atomic { address, key, operation }
            }
            0x16 | 0x17 => Body::Send {
                part: Part::new(opcode == 0x17, true),
                tag: Tag::Invalidate(self.u32()?),
            },
            0x15 | 0x18..=0x1f => Body::Unsupported { opcode },
            0x64 | 0x65 => Body::Datagram {
                qkey: self.u32()?,
                source_qp: self.u32()? & MASK_24,
                immediate: self.u32_if(opcode == 0x65)?,
            },
            CONGESTION => self.bytes::<16>().map(|_| Body::Congestion)?,
            _ => return Err(Malformed::Opcode),
        })
    }
}

struct Writer<'a> {
    bytes: &'a mut [u8; MAX_HEADER_BYTES],
    len: usize,
}

impl Writer<'_> {
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.bytes[self.len..self.len + N].copy_from_slice(&bytes);
        self.len += N;
    }

    fn u32(&mut self, value: u32) {
        self.put(value.to_be_bytes());
    }

    fn u32_if(&mut self, value: Option<u32>) -> bool {
        value.map(|value| self.u32(value)).is_some()
    }

    fn target(&mut self, target: &Target) {
        self.put(target.address.to_be_bytes());
        self.u32(target.key);
        self.u32(target.len);
    }

    fn acknowledgement(&mut self, syndrome: Syndrome, msn: u32) {
        self.u32(u32::from(syndrome.to_byte()) << 24 | msn & MASK_24);
    }

    /// Writes the extended headers and returns the opcode.
    #[inline]
    fn body(&mut self, body: &Body, service: u8) -> u8 {
        match *body {
            Body::Send { part, tag: Tag::Invalidate(key) } if part.ends() => {
                self.u32(key);
                0x16 + u8::from(part.starts())
            }
            Body::Send { part, tag: Tag::Immediate(value) } if part.ends() => {
                self.u32(value);
                service + part.offset(true)
            }
            Body::Send { part, .. } => service + part.offset(false),
            Body::Datagram { qkey, source_qp, immediate } => {
                self.u32(qkey);
                self.u32(source_qp & MASK_24);
                0x64 + u8::from(self.u32_if(immediate))
            }
            Body::Write { part, ref target, immediate } => {
                if part.starts() {
                    self.target(target);
                }
                service + 6 + part.offset(self.u32_if(immediate.filter(|_| part.ends())))
            }
            Body::Read(ref target) => {
                self.target(target);
                0x0c
            }
            Body::ReadResponse { part: Part::Middle, .. } => 0x0e,
            Body::ReadResponse { part, msn } => {
                self.acknowledgement(Syndrome::Ack, msn);
                if part.ends() { 0x0f + u8::from(part.starts()) } else { 0x0d }
            }
            Body::Acknowledge { syndrome, msn } => {
                self.acknowledgement(syndrome, msn);
                0x11
            }
            Body::AtomicAcknowledge { msn, original } => {
                self.acknowledgement(Syndrome::Ack, msn);
                self.put(original.to_be_bytes());
                0x12
            }
            Body::Atomic { address, key, operation } => {
                let (opcode, operand, compare) = match operation {
                    Atomic::CompareSwap { compare, swap } => (0x13, swap, compare),
                    Atomic::FetchAdd(add) => (0x14, add, 0),
                };
                self.put(address.to_be_bytes());
                self.u32(key);
                self.put(operand.to_be_bytes());
                self.put(compare.to_be_bytes());
                opcode
            }
            Body::Congestion => {
                self.put([0; 16]);
                CONGESTION
            }
            Body::Unsupported { opcode } => opcode,
        }
    }
}

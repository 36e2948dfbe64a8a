//! The connection manager's messages, with RDMA's IP addressing header in their private data.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::icrc::gid;
use crate::packet::MASK_24;

/// A management datagram.
pub type Mad = [u8; 256];

/// Base version 1, the communication management class, class version 2, the Send method.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
const HEADER_BYTES: usize = 24;
const ADDRESSING_BYTES: usize = 36;
/// A service id is one of these, then a port number.
const CONNECTION_PORTS: u64 = 0x0106;
const DATAGRAM_PORTS: u64 = 0x0111;
/// What we tell peers about our timeout: 4.3 s for each of 15 tries.
const RESPONSE_TIMEOUT: u8 = 20;
const MAX_RETRIES: u8 = 15;
/// How long an application may think a request over: about a minute.
const SERVICE_TIMEOUT: u8 = 24;
const ACK_DELAY: u8 = 15;

/// One end's half of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    /// Its adapter's identity.
    pub guid: u64,
    /// Its queue pair.
    pub queue_pair: u32,
    /// The first PSN that it expects to *receive*.
    pub psn: u32,
    /// How many Reads and atomics it can take at once.
    pub responder_resources: u8,
    /// How many it will have outstanding.
    pub initiator_depth: u8,
    /// How often the other end should try again when no receive is posted.
    pub not_ready_retry_count: u8,
    /// It uses a shared receive queue.
    pub shared: bool,
}

/// The settings that the requester picks for both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The path MTU in bytes.
    pub mtu: u32,
    /// The code of the ACK timeout.
    pub ack_timeout: u8,
    /// How many such timeouts in a row are survived.
    pub retry_count: u8,
    /// DSCP and ECN bits.
    pub traffic_class: u8,
    /// The IP time to live.
    pub hop_limit: u8,
}

impl Path {
    /// A path with this MTU and code of the ACK timeout: 7 retries, class 0 and 64 hops.
    pub fn new(mtu: u32, ack_timeout: u8) -> Self {
        Self { mtu, ack_timeout, retry_count: 7, traffic_class: 0, hop_limit: 64 }
    }
}

/// Who asks, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    /// The requester.
    pub from: SocketAddr,
    /// The listener.
    pub to: SocketAddr,
}

/// The kind of a message, with its own fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are described with their variants")]
#[non_exhaustive]
pub enum Kind {
    /// REQ. `ends` is `None` unless it asks for a reliable connection to an IP port.
    Request { ends: Option<Ends>, terms: Terms, path: Path },
    /// MRA: the request has arrived, and an answer will take a while.
    Receipt,
    /// REJ, of a reply if `of_reply`, else of a request. `guid` lets a peer find a connection that
    /// the sender gave up before it learnt the peer's id.
    Reject { reason: u16, of_reply: bool, guid: u64 },
    /// REP.
    Reply(Terms),
    /// RTU.
    Ready,
    /// DREQ, naming the receiver's queue pair.
    Disconnect { queue_pair: u32 },
    /// DREP.
    Disconnected,
    /// SIDR_REQ. `ends` is `None` unless it asks for an IP port.
    Lookup { ends: Option<Ends> },
    /// SIDR_REP. Status 0 is success.
    Answer { status: u8, port: u16, queue_pair: u32, qkey: u32 },
}

impl Kind {
    /// The attribute id, and where the user's private data starts after the common header.
    fn layout(&self) -> (u8, usize) {
        match self {
            Self::Request { .. } => (0x10, 140 + ADDRESSING_BYTES),
            Self::Receipt => (0x11, 10),
            Self::Reject { .. } => (0x12, 84),
            Self::Reply(_) => (0x13, 36),
            Self::Ready => (0x14, 8),
            Self::Disconnect { .. } => (0x15, 12),
            Self::Disconnected => (0x16, 8),
            Self::Lookup { .. } => (0x17, 16 + ADDRESSING_BYTES),
            Self::Answer { .. } => (0x18, 96),
        }
    }
}

/// A message of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// Answers repeat it.
    pub transaction: u64,
    /// The sender's id for the connection or lookup. An `Answer` has none.
    pub sender: u32,
    /// The receiver's id. A `Request` or `Lookup` has none.
    pub receiver: u32,
    /// What it says.
    pub kind: Kind,
    /// The application's data. When parsed, it is padded to the most that this kind holds.
    pub private: &'a [u8],
}

impl<'a> Message<'a> {
    /// Decodes a datagram, unless it is of another class or kind, or names no MTU.
    pub fn parse(mad: &'a Mad) -> Option<Self> {
        if mad[..4] != PREAMBLE || mad[16] != 0 {
            return None;
        }
        let body = Fields(&mad[HEADER_BYTES..]);
        let mut sender = body.u32(0);
        let mut receiver = body.u32(4);
        let kind = match mad[17] {
            0x10 => body.request()?,
            0x11 => Kind::Receipt,
            0x12 => Kind::Reject {
                reason: body.u16(10),
                of_reply: body.0[8] >> 6 == 1,
                guid: body.u64(12),
            },
            0x13 => Kind::Reply(Terms {
                guid: body.u64(28),
                queue_pair: body.u24(12),
                psn: body.u24(20),
                responder_resources: body.0[24],
                initiator_depth: body.0[25],
                not_ready_retry_count: body.0[27] >> 5,
                shared: body.0[27] & 0x10 != 0,
            }),
            0x14 => Kind::Ready,
            0x15 => Kind::Disconnect { queue_pair: body.u24(8) },
            0x16 => Kind::Disconnected,
            0x17 => Kind::Lookup { ends: body.ends(DATAGRAM_PORTS, 16) },
            0x18 => Kind::Answer {
                status: body.0[4],
                port: body.u16(18),
                queue_pair: body.u24(8),
                qkey: body.u32(20),
            },
            _ => return None,
        };
        match kind {
            Kind::Request { .. } | Kind::Lookup { .. } => receiver = 0,
            Kind::Answer { .. } => receiver = std::mem::take(&mut sender),
            _ => {}
        }
        let private = &body.0[kind.layout().1..];
        Some(Self { transaction: Fields(&mad[..]).u64(8), sender, receiver, kind, private })
    }

    /// Encodes the message, unless its private data is too long.
    pub fn encode(&self) -> Option<Mad> {
        let (attribute, private_at) = self.kind.layout();
        let mut mad = [0; 256];
        mad[..4].copy_from_slice(&PREAMBLE);
        mad[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        mad[17] = attribute;
        let mut body = Fields(&mut mad[HEADER_BYTES..]);
        body.0[private_at..].get_mut(..self.private.len())?.copy_from_slice(self.private);
        body.put(0, self.sender.to_be_bytes());
        body.put(4, self.receiver.to_be_bytes());
        match self.kind {
            Kind::Request { ends, terms, path } => body.put_request(ends?, &terms, &path),
            Kind::Receipt => body.0[9] = SERVICE_TIMEOUT << 3,
            Kind::Reject { reason, of_reply, guid } => {
                let gave_up = reason == super::REJECT_TIMEOUT;
                // What is rejected: a REQ (0), a REP (1), or no message at all (2).
                body.0[8] = if gave_up { 2 } else { u8::from(of_reply) } << 6;
                body.put(10, reason.to_be_bytes());
                if gave_up {
                    body.0[9] = 8 << 1;
                    body.put(12, guid.to_be_bytes());
                }
            }
            Kind::Reply(terms) => {
                body.put_u24(12, terms.queue_pair, 0);
                body.put_u24(20, terms.psn, 0);
                let flags = terms.not_ready_retry_count << 5 | u8::from(terms.shared) << 4;
                body.put(24, [terms.responder_resources, terms.initiator_depth]);
                body.put(26, [ACK_DELAY << 3, flags]);
                body.put(28, terms.guid.to_be_bytes());
            }
            Kind::Ready | Kind::Disconnected => {}
            Kind::Disconnect { queue_pair } => body.put_u24(8, queue_pair, 0),
            Kind::Lookup { ends } => {
                body.put(4, [0xff; 2]);
                body.put_ends(DATAGRAM_PORTS, 16, ends?);
            }
            Kind::Answer { status, port, queue_pair, qkey } => {
                body.put(0, self.receiver.to_be_bytes());
                body.put(4, [status, 0, 0, 0]);
                body.put_u24(8, queue_pair, 0);
                body.put(12, (DATAGRAM_PORTS << 16 | u64::from(port)).to_be_bytes());
                body.put(20, qkey.to_be_bytes());
            }
        }
        Some(mad)
    }
}

/// Big-endian fields at fixed offsets.
struct Fields<T>(T);

impl Fields<&[u8]> {
    fn get<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("a field inside the datagram")
    }

    fn u16(&self, at: usize) -> u16 {
        u16::from_be_bytes(self.get(at))
    }

    fn u24(&self, at: usize) -> u32 {
        self.u32(at) >> 8
    }

    fn u32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.get(at))
    }

    fn u64(&self, at: usize) -> u64 {
        u64::from_be_bytes(self.get(at))
    }

    fn ends(&self, ports: u64, at: usize) -> Option<Ends> {
        let address = |offset: usize| match self.get(at) {
            [0, 0x40..0x50] => Some(IpAddr::from(self.get::<4>(at + offset + 12))),
            [0, 0x60..0x70] => Some(IpAddr::from(self.get::<16>(at + offset))),
            _ => None,
        };
        let from = SocketAddr::new(address(4)?, self.u16(at + 2));
        let to = SocketAddr::new(address(20)?, self.u16(14));
        (self.u64(8) >> 16 == ports).then_some(Ends { from, to })
    }

    fn request(&self) -> Option<Kind> {
        let body = self.0;
        let terms = Terms {
            guid: self.u64(16),
            queue_pair: self.u24(32),
            psn: self.u24(44),
            responder_resources: body[35],
            initiator_depth: body[39],
            not_ready_retry_count: body[50] & 7,
            shared: body[51] & 8 != 0,
        };
        let path = Path {
            mtu: Some(128 << (body[50] >> 4)).filter(|mtu| (256..=4096).contains(mtu))?,
            ack_timeout: body[95] >> 3,
            retry_count: body[47] & 7,
            traffic_class: body[92],
            hop_limit: body[93],
        };
        let reliable = body[43] & 6 == 0;
        let ends = self.ends(CONNECTION_PORTS, 140).filter(|_| reliable);
        Some(Kind::Request { ends, terms, path })
    }
}

impl Fields<&mut [u8]> {
    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        self.0[at..at + N].copy_from_slice(&bytes);
    }

    fn put_u24(&mut self, at: usize, value: u32, next: u8) {
        self.put(at, ((value & MASK_24) << 8 | u32::from(next)).to_be_bytes());
    }

    fn put_ends(&mut self, ports: u64, at: usize, Ends { from, to }: Ends) {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(address) => Ipv6Addr::from_bits(address.to_bits().into()).octets(),
            IpAddr::V6(address) => address.octets(),
        };
        self.put(8, (ports << 16 | u64::from(to.port())).to_be_bytes());
        self.put(at, [0, if from.is_ipv4() { 0x40 } else { 0x60 }]);
        self.put(at + 2, from.port().to_be_bytes());
        self.put(at + 4, octets(from));
        self.put(at + 20, octets(to));
    }

    fn put_request(&mut self, ends: Ends, terms: &Terms, path: &Path) {
        self.put_ends(CONNECTION_PORTS, 140, ends);
        self.put(16, terms.guid.to_be_bytes());
        self.put_u24(32, terms.queue_pair, terms.responder_resources);
        self.put_u24(36, 0, terms.initiator_depth);
        self.put_u24(40, 0, RESPONSE_TIMEOUT << 3);
        self.put_u24(44, terms.psn, RESPONSE_TIMEOUT << 3 | path.retry_count & 7);
        let mtu_code = (path.mtu >> 7).trailing_zeros().to_le_bytes()[0];
        // The default partition, and permissive LIDs as Ethernet has none.
        self.put(48, [0xff, 0xff, mtu_code << 4 | terms.not_ready_retry_count & 7]);
        self.put(51, [MAX_RETRIES << 4 | u8::from(terms.shared) << 3, 0xff, 0xff, 0xff, 0xff]);
        self.put(56, gid(ends.from.ip()));
        self.put(72, gid(ends.to.ip()));
        self.put(92, [path.traffic_class, path.hop_limit, 0, path.ack_timeout << 3]);
    }
}

//! Addresses, and the settings of a connection.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The Q_Key of datagram lookups and multicast groups, and every UD queue pair's default.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;
/// A datagram's receive buffer starts with this many bytes of network header.
pub const GRH_BYTES: usize = 40;

/// A port's global identifier. On RoCEv2 it is an IP address, IPv4 being mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The identifier as an IP address.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// The most payload in one packet. The values are those of `ibv_mtu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1024 bytes, which fits a 1500-byte Ethernet link.
    B1024,
    /// 2048 bytes.
    B2048,
    /// 4096 bytes.
    B4096,
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        128 << self as u8
    }

    /// The largest MTU of at most `bytes`.
    pub(crate) fn at_most(bytes: usize) -> Option<Self> {
        let sizes = [Self::B4096, Self::B2048, Self::B1024, Self::B512, Self::B256];
        sizes.into_iter().find(|mtu| mtu.bytes() <= bytes)
    }
}

/// The way from a local port to a remote one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The destination. All zeros on InfiniBand means no global route header.
    pub gid: Gid,
    /// The destination's LID (InfiniBand only).
    pub lid: u16,
    /// The local port, counted from 1.
    pub port: u8,
    /// The source's index in the port's GID table.
    pub source_index: u8,
    /// The IP traffic class: DSCP and ECN.
    pub traffic_class: u8,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// The IPv6 flow label.
    pub flow_label: u32,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the source LID (InfiniBand only).
    pub path_bits: u8,
}

impl Path {
    /// The way to `gid` from port 1 and its first GID.
    pub fn to(gid: Gid) -> Self {
        Self {
            gid,
            lid: 0,
            port: 1,
            source_index: 0,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            service_level: 0,
            path_bits: 0,
        }
    }
}

/// All that an RC or UC queue pair must know of its other end. UC ignores what follows `mtu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The way there.
    pub path: Path,
    /// The remote queue pair's number.
    pub number: u32,
    /// The first packet sequence number that this end sends (24 bits).
    pub send_psn: u32,
    /// The first packet sequence number that this end expects (24 bits).
    pub receive_psn: u32,
    /// The path MTU.
    pub mtu: Mtu,
    /// How many Reads and atomics the peer may have outstanding here.
    pub responder_resources: u8,
    /// How many Reads and atomics this end may have outstanding.
    pub initiator_depth: u8,
    /// Wait 4.096 µs × 2^this for an acknowledgement (up to 31); 0 waits for ever.
    pub ack_timeout: u8,
    /// How often to send again after a timeout (up to 7).
    pub retry_count: u8,
    /// How often to send again when the peer has no receive posted; 7 is for ever.
    pub rnr_retry_count: u8,
    /// The InfiniBand code (up to 31) for how long the peer should then wait; 12 is 0.64 ms.
    pub rnr_timer: u8,
}

impl Peer {
    /// Queue pair `number` at the end of `path`: sequence numbers 0, 16 Reads each way, a 67 ms
    /// timeout with 7 retries, and no limit on waiting for a receive.
    pub fn new(path: Path, number: u32, mtu: Mtu) -> Self {
        Self {
            path,
            number,
            send_psn: 0,
            receive_psn: 0,
            mtu,
            responder_resources: 16,
            initiator_depth: 16,
            ack_timeout: 14,
            retry_count: 7,
            rnr_retry_count: 7,
            rnr_timer: 12,
        }
    }
}

/// What one end offers when connecting or accepting.
///
/// Parameters received from a peer are turned to this end's view, as in librdmacm: their
/// `responder_resources` is the peer's initiator depth, and the other way round.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameters {
    /// Up to 56 bytes to connect, 196 to accept. It arrives padded with zeros to that length.
    pub private_data: Vec<u8>,
    /// How many Reads and atomics the peer may have outstanding here.
    pub responder_resources: u8,
    /// How many Reads and atomics this end may have outstanding.
    pub initiator_depth: u8,
    /// How often both ends send again after a timeout (up to 7). Ignored on accept.
    pub retry_count: u8,
    /// How often the peer sends again when this end has no receive posted; 7 is for ever.
    pub rnr_retry_count: u8,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            private_data: Vec::new(),
            responder_resources: 16,
            initiator_depth: 16,
            retry_count: 7,
            rnr_retry_count: 7,
        }
    }
}

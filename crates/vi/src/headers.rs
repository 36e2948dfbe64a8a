//! Ethernet, IP and UDP headers, and the Internet checksum.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::str::FromStr;

use crate::Error;

pub(crate) const ETHERNET_BYTES: usize = 14;
pub(crate) const TAG_BYTES: usize = 4;
pub(crate) const TYPE_IPV4: u16 = 0x0800;
pub(crate) const TYPE_IPV6: u16 = 0x86dd;
/// 802.1Q and 802.1ad.
pub(crate) const TYPES_VLAN: [u16; 2] = [0x8100, 0x88a8];
pub(crate) const VLAN_MASK: u16 = 0x0fff;
/// IPv4's More Fragments flag and fragment offset.
pub(crate) const FRAGMENT_MASK: u16 = 0x3fff;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
const DONT_FRAGMENT: u16 = 0x4000;
const UDP_BYTES: usize = 8;

/// An Ethernet address, written `02:00:5e:10:00:01`.
#[derive(Clone, Copy, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Every station.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// Whether this is a group's address, as broadcast is too.
    #[inline]
    pub fn is_multicast(self) -> bool {
        self.0[0] & 1 == 1
    }

    /// The address to which frames for an IP multicast group are sent.
    pub(crate) fn of_group(group: IpAddr) -> Option<Self> {
        group.is_multicast().then(|| match group {
            IpAddr::V4(group) => {
                let [_, a, b, c] = group.octets();
                Self([0x01, 0x00, 0x5e, a & 0x7f, b, c])
            }
            IpAddr::V6(group) => {
                let [.., a, b, c, d] = group.octets();
                Self([0x33, 0x33, a, b, c, d])
            }
        })
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Mac {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let octet = |part: &str| {
            let two_digits = part.len() == 2 && !part.starts_with('+');
            u8::from_str_radix(part, 16).ok().filter(|_| two_digits)
        };
        let octets: Option<Vec<u8>> = text.split(':').map(octet).collect();
        octets.and_then(|octets| octets.try_into().ok()).map(Self).ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not a MAC address such as 02:00:5e:10:00:01"))
        })
    }
}

#[inline]
pub(crate) fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// The big-endian 16-bit field at `at`.
#[inline]
pub(crate) fn field(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

/// An Ethernet header with at most one VLAN tag.
pub(crate) struct Ethernet {
    pub(crate) destination: Mac,
    pub(crate) vlan: Option<u16>,
    pub(crate) ether_type: u16,
    pub(crate) len: usize,
}

impl Ethernet {
    #[inline]
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let destination = Mac(array(frame, 0)?);
        let ether_type = field(frame, 12)?;
        Some(match field(frame, 16) {
            Some(inner) if TYPES_VLAN.contains(&ether_type) => Self {
                destination,
                vlan: Some(field(frame, 14)? & VLAN_MASK),
                ether_type: inner,
                len: ETHERNET_BYTES + TAG_BYTES,
            },
            _ => Self { destination, vlan: None, ether_type, len: ETHERNET_BYTES },
        })
    }

    #[inline]
    pub(crate) fn carries_ip(&self) -> bool {
        matches!(self.ether_type, TYPE_IPV4 | TYPE_IPV6)
    }

    /// The IP header that follows, if it is whole.
    #[inline]
    pub(crate) fn ip(&self, frame: &[u8]) -> Option<Ip> {
        let at = self.len;
        let packet = frame.get(self.len..)?;
        match self.ether_type {
            TYPE_IPV4 => {
                let header = packet.get(..usize::from(packet.first()? & 0xf) * 4)?;
                Some(Ip {
                    source: array::<4>(header, 12)?.into(),
                    destination: array::<4>(header, 16)?.into(),
                    protocol: header[9],
                    fragment: field(header, 6)? & FRAGMENT_MASK != 0,
                    payload: at + header.len()..at + usize::from(field(header, 2)?),
                })
            }
            TYPE_IPV6 => Some(Ip {
                source: array::<16>(packet, 8)?.into(),
                destination: array::<16>(packet, 24)?.into(),
                protocol: packet[6],
                fragment: false,
                payload: at + 40..at + 40 + usize::from(field(packet, 4)?),
            }),
            _ => None,
        }
    }
}

/// An IP header. IPv6 extension headers are not followed: the first one is the protocol.
pub(crate) struct Ip {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) protocol: u8,
    pub(crate) fragment: bool,
    /// Where the header says that its payload lies in the frame; the end is unchecked.
    pub(crate) payload: Range<usize>,
}

impl Ip {
    /// The source and destination, if the payload is TCP or UDP.
    pub(crate) fn ends(&self, frame: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
        let port = |at| field(frame, self.payload.start + at).filter(|_| !self.fragment);
        Some(((self.source, port(0)?).into(), (self.destination, port(2)?).into()))
    }
}

/// A one's complement sum (RFC 1071).
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum {
    /// The sum of little-endian words; byte order commutes with this addition.
    total: u64,
    odd: bool,
}

impl Sum {
    /// The sum of the pseudo-header that TCP and UDP checksums cover.
    #[inline]
    pub(crate) fn pseudo(ends: [IpAddr; 2], protocol: u8, len: u16) -> Self {
        let addresses = ends.iter().fold(Self::default(), |sum, end| match end {
            IpAddr::V4(end) => sum.add(&end.octets()),
            IpAddr::V6(end) => sum.add(&end.octets()),
        });
        let [high, low] = len.to_be_bytes();
        addresses.add(&[0, protocol, high, low])
    }

    #[inline]
    pub(crate) fn add(self, bytes: &[u8]) -> Self {
        let (words, rest) = bytes.as_chunks::<4>();
        let last = rest.iter().rev().fold(0, |last, &byte| last << 8 | u64::from(byte));
        let sum = words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum::<u64>() + last;
        // After an odd number of bytes, each byte has the other place in its word.
        let total = self.total + if self.odd { sum << 8 } else { sum };
        Self { total, odd: self.odd ^ (bytes.len() % 2 == 1) }
    }

    /// The sum as a header field's value: 0xffff over data that includes its correct checksum.
    #[inline]
    pub(crate) fn value(self) -> u16 {
        let mut total = self.total;
        loop {
            match u16::try_from(total) {
                Ok(folded) => return folded.swap_bytes(),
                Err(_) => total = (total & 0xffff) + (total >> 16),
            }
        }
    }
}

/// The fields of an IP header that its sender is free to choose.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct IpFields {
    /// The DSCP and ECN bits; 0 by default.
    pub traffic_class: u8,
    /// The time to live; 64 by default.
    pub hop_limit: u8,
    /// 0 by default. IPv6 has none.
    pub identification: u16,
    /// Set by default. IPv6 always implies it.
    pub dont_fragment: bool,
}

impl Default for IpFields {
    #[inline]
    fn default() -> Self {
        Self { traffic_class: 0, hop_limit: 64, identification: 0, dont_fragment: true }
    }
}

impl IpFields {
    #[inline]
    fn parse(header: &[u8], version_4: bool) -> Option<Self> {
        let [first, second, .., seventh, eighth, ninth] = array::<9>(header, 0)?;
        Some(match version_4 {
            true => Self {
                traffic_class: second,
                hop_limit: ninth,
                identification: field(header, 4)?,
                dont_fragment: u16::from_be_bytes([seventh, eighth]) & DONT_FRAGMENT != 0,
            },
            false => Self {
                traffic_class: first << 4 | second >> 4,
                hop_limit: eighth,
                ..Self::default()
            },
        })
    }
}

/// The Ethernet, IP and UDP headers of a datagram.
///
/// ```
/// use longbus_vi::{Mac, UdpHeaders};
///
/// let (from, to) = ("192.0.2.1:7".parse()?, "192.0.2.2:9".parse()?);
/// let headers = UdpHeaders::new((Mac([2, 0, 0, 0, 0, 1]), from), (Mac::BROADCAST, to))?;
/// let mut frame = vec![0; headers.bytes()];
/// frame.extend(b"payload");
/// headers.write(&mut frame);
/// assert_eq!(UdpHeaders::parse(&frame), Some((headers, 42..49)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct UdpHeaders {
    source: (Mac, SocketAddr),
    destination: (Mac, SocketAddr),
    vlan: Option<u16>,
    ip: IpFields,
}

impl UdpHeaders {
    /// Headers without a VLAN tag. Fails if one address is IPv4 and the other IPv6.
    #[inline]
    pub fn new(source: (Mac, SocketAddr), destination: (Mac, SocketAddr)) -> Result<Self, Error> {
        check_same_family(source.1, destination.1)?;
        Ok(Self { source, destination, vlan: None, ip: IpFields::default() })
    }

    /// The same with an 802.1Q tag, or without.
    pub fn with_vlan(self, vlan: Option<u16>) -> Result<Self, Error> {
        vlan.map_or(Ok(()), check_vlan)?;
        Ok(Self { vlan, ..self })
    }

    /// The same with these fields in the IP header.
    #[inline]
    pub fn with_ip(self, ip: IpFields) -> Self {
        Self { ip, ..self }
    }

    /// Reads the headers at the start of a frame, and where they say that the payload lies. That
    /// range may pass the end of `frame`. Checksums are not checked.
    #[inline]
    pub fn parse(frame: &[u8]) -> Option<(Self, Range<usize>)> {
        let ethernet = Ethernet::parse(frame)?;
        let ip = ethernet.ip(frame).filter(|ip| ip.protocol == UDP)?;
        let (from, to) = ip.ends(frame)?;
        let len = usize::from(field(frame, ip.payload.start + 4)?).checked_sub(UDP_BYTES)?;
        let source = (Mac(array(frame, 6)?), from);
        let destination = (ethernet.destination, to);
        let start = ip.payload.start + UDP_BYTES;
        let ip = IpFields::parse(&frame[ethernet.len..], from.is_ipv4())?;
        Some((Self { source, destination, vlan: ethernet.vlan, ip }, start..start + len))
    }

    /// The sender's addresses.
    pub fn source(&self) -> (Mac, SocketAddr) {
        self.source
    }

    /// The receiver's addresses.
    pub fn destination(&self) -> (Mac, SocketAddr) {
        self.destination
    }

    /// The id in the VLAN tag, if there is one.
    pub fn vlan(&self) -> Option<u16> {
        self.vlan
    }

    /// The other fields of the IP header.
    pub fn ip(&self) -> IpFields {
        self.ip
    }

    /// The headers of an answer sent by the station `from`, with the default IP fields.
    pub fn reply(&self, from: Mac) -> Self {
        let source = (from, self.destination.1);
        let destination = self.source;
        Self { source, destination, vlan: self.vlan, ip: IpFields::default() }
    }

    /// The length of the headers.
    pub fn bytes(&self) -> usize {
        let ip = if self.source.1.is_ipv4() { 20 } else { 40 };
        ETHERNET_BYTES + self.vlan.map_or(0, |_| TAG_BYTES) + ip + UDP_BYTES
    }

    /// Writes the headers, with lengths and checksums, in front of the payload that fills the
    /// rest of `frame`. Panics if it is shorter than the headers or too long for IP.
    pub fn write(&self, frame: &mut [u8]) {
        let (mut rest, payload) = frame.split_at_mut(self.bytes());
        let length = |header| u16::try_from(header + payload.len()).expect("too long for IP");
        let mut put = |bytes: &[u8]| {
            let room = rest.split_off_mut(..bytes.len()).expect("`bytes` counts every header");
            room.copy_from_slice(bytes);
        };
        let from = self.source.1;
        let to = self.destination.1;
        let udp_len = length(UDP_BYTES);
        put(&self.destination.0.0);
        put(&self.source.0.0);
        if let Some(vlan) = self.vlan {
            put([TYPES_VLAN[0], vlan].map(u16::to_be_bytes).as_flattened());
        }
        let IpFields { traffic_class, hop_limit, identification, dont_fragment } = self.ip;
        match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let fields = [
                    0x4500 | u16::from(traffic_class),
                    length(20 + UDP_BYTES),
                    identification,
                    if dont_fragment { DONT_FRAGMENT } else { 0 },
                    u16::from_be_bytes([hop_limit, UDP]),
                ];
                let fields = fields.map(u16::to_be_bytes);
                let ends = [from.octets(), to.octets()];
                let sum = Sum::default().add(fields.as_flattened()).add(ends.as_flattened());
                put(&TYPE_IPV4.to_be_bytes());
                put(fields.as_flattened());
                put(&(!sum.value()).to_be_bytes());
                put(ends.as_flattened());
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let first = 0x6000 | u16::from(traffic_class) << 4;
                let fields = [TYPE_IPV6, first, 0, udp_len, u16::from_be_bytes([UDP, hop_limit])];
                put(fields.map(u16::to_be_bytes).as_flattened());
                put([from.octets(), to.octets()].as_flattened());
            }
            _ => unreachable!("both addresses are of one family"),
        }
        let fields = [from.port(), to.port(), udp_len].map(u16::to_be_bytes);
        let sum = Sum::pseudo([from.ip(), to.ip()], UDP, udp_len).add(fields.as_flattened());
        put(fields.as_flattened());
        // Zero would mean that there is no checksum.
        put(&match !sum.add(payload).value() {
            0 => [0xff; 2],
            checksum => checksum.to_be_bytes(),
        });
    }
}

pub(crate) fn check_same_family(a: SocketAddr, b: SocketAddr) -> Result<(), Error> {
    if a.is_ipv4() == b.is_ipv4() {
        return Ok(());
    }
    Err(Error::Invalid(format!("{a} and {b} are not of the same IP version")))
}

pub(crate) fn check_vlan(id: u16) -> Result<(), Error> {
    match id {
        0..=VLAN_MASK => Ok(()),
        _ => Err(Error::Invalid(format!("VLAN {id} is not from 0 to {VLAN_MASK}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sum_of_rfc_1071s_example_is_the_same_wherever_it_is_cut() {
        let bytes = [0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7];
        for first in 0..=8 {
            for second in first..=8 {
                let pieces = [&bytes[..first], &bytes[first..second], &bytes[second..]];
                assert_eq!(pieces.into_iter().fold(Sum::default(), Sum::add).value(), 0xddf2);
            }
        }
    }

    #[test]
    fn ip_fields_lie_where_the_rfcs_put_them() {
        let ip =
            IpFields { traffic_class: 0xab, hop_limit: 9, identification: 0, dont_fragment: true };
        let version_4 = IpFields { identification: 0x1234, dont_fragment: false, ..ip };
        for (end, ip, expected) in [
            ("192.0.2.1:9", version_4, &[0x45, 0xab, 0, 28, 0x12, 0x34, 0, 0, 9, 17][..]),
            ("192.0.2.1:9", ip, &[0x45, 0xab, 0, 28, 0, 0, 0x40, 0, 9, 17]),
            ("[2001:db8::1]:9", ip, &[0x6a, 0xb0, 0, 0, 0, 8, 17, 9]),
        ] {
            let end = (Mac::BROADCAST, end.parse().unwrap());
            let headers = UdpHeaders::new(end, end).unwrap().with_ip(ip);
            let mut frame = vec![0; headers.bytes()];
            headers.write(&mut frame);
            assert_eq!(&frame[14..][..expected.len()], expected);
            assert_eq!(UdpHeaders::parse(&frame).unwrap().0.ip(), ip);
        }
    }

    #[test]
    fn a_mac_address_is_six_pairs_of_hex_digits() {
        assert_eq!("02:00:5E:10:00:ff".parse::<Mac>().unwrap().to_string(), "02:00:5e:10:00:ff");
        for bad in ["", "2:0:0:0:0:1", "02:00:00:00:00", "02:00:00:00:00:+1", "02-00-00-00-00-01"] {
            assert!(bad.parse::<Mac>().is_err(), "{bad}");
        }
    }
}

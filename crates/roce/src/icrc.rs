//! The invariant CRC, which covers the IP and UDP headers as well as the packet.
//!
//! A UDP socket shows neither header, so they are rebuilt from an [`Envelope`]. The one field that
//! a receiver cannot learn is the IPv4 identification. The CRC is linear, so it can be solved for:
//! that uses 16 of the CRC's bits, and the other 16 still check the packet.

use std::net::IpAddr;

use crate::packet::{BASE_BYTES, ICRC_BYTES, MAX_PACKET_BYTES, UDP_PORT};

const IPV4_BYTES: usize = 20;
const UDP_BYTES: usize = 8;
const UDP_PROTOCOL: u8 = 17;
/// Ones stand in for InfiniBand's local route header.
const ONES_BYTES: usize = 8;
/// A packet up to this long is checked in one pass, beside its rebuilt headers.
const SHORT_BYTES: usize = 128;

/// What the IP and UDP headers of a packet hold. Both addresses are of one family.
///
/// [`Route::envelope`](crate::Route::envelope) makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender.
    pub source: IpAddr,
    /// The sender's UDP port.
    pub source_port: u16,
    /// The receiver, or a multicast group.
    pub destination: IpAddr,
    /// The IPv4 identification.
    pub identification: u16,
    /// Whether `identification` was read from the packet, so that the whole CRC can check it.
    /// Otherwise it is only a guess, which saves time when right.
    pub exact: bool,
    /// DSCP and ECN bits.
    pub traffic_class: u8,
}

impl Envelope {
    /// Writes the IP header of a packet of `len` bytes, and returns its length. Flow label, hop
    /// limit and checksum are all ones, as the CRC takes them.
    #[inline]
    fn write_ip(&self, len: usize, class: u8, into: &mut [u8; 40]) -> usize {
        let be = |len: usize| u16::try_from(len).unwrap_or(u16::MAX).to_be_bytes();
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let [len_high, len_low] = be(IPV4_BYTES + UDP_BYTES + len);
            let [id_high, id_low] = self.identification.to_be_bytes();
            // Don't Fragment is always set.
            into[..8].copy_from_slice(&[0x45, class, len_high, len_low, id_high, id_low, 0x40, 0]);
            into[8..12].copy_from_slice(&[0xff, UDP_PROTOCOL, 0xff, 0xff]);
            into[12..16].copy_from_slice(&source.octets());
            into[16..20].copy_from_slice(&destination.octets());
            return IPV4_BYTES;
        }
        into[..4].copy_from_slice(&[0x60 | class >> 4, class << 4 | 0x0f, 0xff, 0xff]);
        into[4..6].copy_from_slice(&be(UDP_BYTES + len));
        into[6..8].copy_from_slice(&[UDP_PROTOCOL, 0xff]);
        into[8..24].copy_from_slice(&gid(self.source));
        into[24..].copy_from_slice(&gid(self.destination));
        into.len()
    }

    /// The 40 bytes that precede a datagram in its receive buffer: the IPv6 header, or the IPv4
    /// header after 20 zeros.
    pub(crate) fn route_header(&self, packet_len: usize) -> [u8; 40] {
        let mut header = [0; 40];
        if self.write_ip(packet_len, self.traffic_class, &mut header) == IPV4_BYTES {
            let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
            let sum = words.fold(0u16, |sum, word| {
                let (sum, carry) = sum.overflowing_add(word);
                sum + u16::from(carry)
            });
            header[10..12].copy_from_slice(&(!sum).to_be_bytes());
            header.rotate_right(IPV4_BYTES);
        } else {
            header[1] &= 0xf0;
            header[2..4].fill(0);
        }
        header
    }
}

/// The GID that stands for an IP address.
pub(crate) fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The ICRC of `packet`: a UDP payload without its last four bytes. It is sent little-endian.
///
/// Panics if `packet` is shorter than a base transport header.
#[inline]
pub fn compute(envelope: &Envelope, packet: &[u8]) -> u32 {
    let len = packet.len() + ICRC_BYTES;
    let mut front = [0xff; ONES_BYTES + 40 + UDP_BYTES + SHORT_BYTES];
    let ip = front[ONES_BYTES..].first_chunk_mut().expect("room for an IP header");
    let udp = ONES_BYTES + envelope.write_ip(len, 0xff, ip);
    let udp_len = u16::try_from(UDP_BYTES + len).unwrap_or(u16::MAX);
    front[udp..udp + 2].copy_from_slice(&envelope.source_port.to_be_bytes());
    front[udp + 2..udp + 4].copy_from_slice(&UDP_PORT.to_be_bytes());
    front[udp + 4..udp + 6].copy_from_slice(&udp_len.to_be_bytes());

    let base = udp + UDP_BYTES;
    let (head, rest) = packet.split_at(if len <= SHORT_BYTES { packet.len() } else { BASE_BYTES });
    front[base..base + head.len()].copy_from_slice(head);
    // Switches may change the congestion bits.
    front[base + 4] = 0xff;
    let mut crc = crc32fast::Hasher::new();
    crc.update(&front[..base + head.len()]);
    crc.update(rest);
    crc.finalize()
}

/// Checks the ICRC that ends a UDP payload. If it is right, returns the IPv4 identification.
#[inline]
pub fn verify(envelope: &Envelope, packet: &[u8]) -> Option<u16> {
    let (covered, &icrc) = packet.split_last_chunk()?;
    if covered.len() < BASE_BYTES || !packet.len().is_multiple_of(4) {
        return None;
    }
    let difference = compute(envelope, covered) ^ u32::from_le_bytes(icrc);
    if difference == 0 {
        return Some(envelope.identification);
    }
    if envelope.exact {
        return None;
    }
    // The identification starts four bytes into the IP header.
    let words = (IPV4_BYTES - 4 + UDP_BYTES + covered.len()) / 4;
    let change = multiply(difference, *UNDO_WORDS.get(words)?);
    let change = u16::try_from(change).ok().filter(|_| envelope.source.is_ipv4())?;
    Some(envelope.identification ^ change.swap_bytes())
}

/// The CRC-32 polynomial, reflected: the top bit is the coefficient of x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// Entry n is x^(-32n), which undoes the passage of n words through the CRC.
static UNDO_WORDS: [u32; (IPV4_BYTES + UDP_BYTES + MAX_PACKET_BYTES) / 4] = {
    let mut table = [0; _];
    let mut power = ONE;
    let mut bit = 0;
    while bit < table.len() * 32 {
        if bit % 32 == 0 {
            table[bit / 32] = power;
        }
        power = if power & ONE == 0 { power << 1 } else { (power ^ POLYNOMIAL) << 1 | 1 };
        bit += 1;
    }
    table
};

fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= right & (left >> bit & 1).wrapping_neg();
        right = right >> 1 ^ POLYNOMIAL & (right & 1).wrapping_neg();
    }
    product
}

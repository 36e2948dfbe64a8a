//! The checks that a card would make on a received frame.

use crate::headers::{Ethernet, Ip, Sum, TCP, UDP, field};
use crate::{Discard, Filter, Mac};

/// What one virtual interface accepts.
#[derive(Debug)]
pub(crate) struct Admission {
    own: Mac,
    checksums: bool,
    /// Further destinations that filters ask for, sorted.
    stations: Vec<Mac>,
    all_unicast: bool,
    all_multicast: bool,
}

impl Admission {
    pub(crate) fn new(own: Mac, checksums: bool) -> Self {
        Self { own, checksums, stations: Vec::new(), all_unicast: false, all_multicast: false }
    }

    /// Takes note that `filter` was added, or removed.
    pub(crate) fn subscribe(&mut self, filter: &Filter, added: bool) {
        match (filter, filter.station()) {
            (Filter::AllUnicast, _) => self.all_unicast = added,
            (Filter::AllMulticast, _) => self.all_multicast = added,
            (_, Some(mac)) => match (self.stations.binary_search(&mac), added) {
                (Ok(at) | Err(at), true) => self.stations.insert(at, mac),
                (Ok(at), false) => drop(self.stations.remove(at)),
                (Err(_), false) => {}
            },
            (_, None) => {}
        }
    }

    /// Checks a frame whose headers are all in its first piece.
    #[inline]
    pub(crate) fn check<'a>(
        &self,
        pieces: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<(), Discard> {
        let head = pieces.clone().next().unwrap_or_default();
        let ethernet = Ethernet::parse(head).ok_or(Discard::Truncated)?;
        self.check_destination(ethernet.destination)?;
        if !ethernet.carries_ip() {
            return Ok(());
        }
        let ip = ethernet.ip(head).ok_or(Discard::Truncated)?;
        let len = pieces.clone().map(<[u8]>::len).sum();
        if !(ip.payload.start..=len).contains(&ip.payload.end) {
            return Err(Discard::Truncated);
        }
        let header = &head[ethernet.len..ip.payload.start];
        if self.checksums && ip.source.is_ipv4() && Sum::default().add(header).value() != 0xffff {
            return Err(Discard::BadChecksum);
        }
        if ip.fragment || !matches!(ip.protocol, TCP | UDP) {
            return Ok(());
        }
        let segment = Segment::parse(&ip, head).ok_or(Discard::Truncated)?;
        if self.checksums && !segment.is_intact(&ip, pieces) {
            return Err(Discard::BadChecksum);
        }
        Ok(())
    }

    #[inline]
    fn check_destination(&self, mac: Mac) -> Result<(), Discard> {
        if mac == self.own || mac == Mac::BROADCAST || self.stations.binary_search(&mac).is_ok() {
            return Ok(());
        }
        match mac.is_multicast() {
            true if !self.all_multicast => Err(Discard::UnsubscribedMulticast),
            false if !self.all_unicast => Err(Discard::OtherStation),
            _ => Ok(()),
        }
    }
}

/// A TCP segment or UDP datagram.
struct Segment {
    len: u16,
    checksum: u16,
}

impl Segment {
    #[inline]
    fn parse(ip: &Ip, head: &[u8]) -> Option<Self> {
        let at = ip.payload.start;
        let room = u16::try_from(ip.payload.len()).ok()?;
        let (len, least, checksum_at) = match ip.protocol {
            TCP => (room, 20, 16),
            _ => (field(head, at + 4)?, 8, 6),
        };
        let checksum = field(head, at + checksum_at)?;
        (least..=room).contains(&len).then_some(Self { len, checksum })
    }

    #[inline]
    fn is_intact<'a>(&self, ip: &Ip, pieces: impl Iterator<Item = &'a [u8]>) -> bool {
        let mut sum = Sum::pseudo([ip.source, ip.destination], ip.protocol, self.len);
        let absent = self.checksum == 0 && ip.protocol == UDP && ip.source.is_ipv4();
        // A sender on this machine leaves only the pseudo-header's sum, for a card to finish; on
        // a virtual link none does. XDP does not say which frames those are.
        if absent || self.checksum == sum.value() {
            return true;
        }
        let mut skip = ip.payload.start;
        let mut left = usize::from(self.len);
        for piece in pieces {
            let piece = &piece[std::mem::take(&mut skip)..];
            let covered = &piece[..left.min(piece.len())];
            left -= covered.len();
            sum = sum.add(covered);
        }
        sum.value() == 0xffff
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UdpHeaders;

    const OWN: Mac = Mac([2, 0, 0, 0, 0, 1]);

    fn datagram(address: &str, payload: &[u8]) -> Vec<u8> {
        let end = (OWN, address.parse().unwrap());
        let headers = UdpHeaders::new(end, end).unwrap();
        let mut frame = [&vec![0; headers.bytes()], payload].concat();
        headers.write(&mut frame);
        frame
    }

    #[test]
    fn a_flipped_bit_in_any_piece_is_a_bad_checksum_but_not_in_the_padding() {
        let admission = Admission::new(OWN, true);
        for address in ["192.0.2.1:9", "[2001:db8::1]:9"] {
            let mut frame = datagram(address, &[0x5a; 301]);
            let end = frame.len();
            frame.extend([7; 5]);
            for at in end - 301..frame.len() {
                frame[at] ^= 0x10;
                let expected = if at < end { Err(Discard::BadChecksum) } else { Ok(()) };
                assert_eq!(admission.check(frame.chunks(101)), expected, "{address} at {at}");
                frame[at] ^= 0x10;
            }
        }
    }

    #[test]
    fn every_shortened_frame_is_truncated() {
        for address in ["192.0.2.1:9", "[2001:db8::1]:9"] {
            let frame = datagram(address, b"payload");
            for len in 0..frame.len() {
                let verdict = Admission::new(OWN, false).check([&frame[..len]].into_iter());
                assert_eq!(verdict, Err(Discard::Truncated), "{address} cut to {len}");
            }
        }
    }

    #[test]
    fn mangled_frames_are_judged_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut verdicts = std::collections::HashSet::new();
        for round in 0..20_000 {
            let mut frame = datagram(["192.0.2.1:9", "[2001:db8::1]:9"][round % 2], &[1; 40]);
            for _ in 0..random.usize(..4) {
                frame[random.usize(..64)] = random.u8(..);
            }
            frame.truncate(random.usize(..200));
            verdicts.insert(crate::fuzzing::judge(&frame, random.usize(1..200)));
        }
        assert_eq!(verdicts.len(), 5, "{verdicts:?}");
    }
}

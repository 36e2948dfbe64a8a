//! Questions to the kernel's routing and neighbour tables, in the messages of `rtnetlink(7)`.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use longbus_roce::packet::UDP_PORT;
use longbus_vi::Mac;
use rustix::net::AddressFamily;

use crate::Result;
use crate::engine::interface;

const HEADER_BYTES: usize = 16;
/// The size of both `rtmsg` and `ndmsg`.
const BODY_BYTES: usize = 12;
const REQUEST: u16 = 1;
const RTA_ENCAP: u16 = 22;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTA_VIA: u16 = 18;
const UDP: u8 = 17;

/// A message after its header: a fixed part, then attributes.
struct Answer<'a> {
    body: &'a [u8; BODY_BYTES],
    attributes: &'a [u8],
}

impl<'a> Answer<'a> {
    fn attribute(&self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.attributes;
        loop {
            let &[a, b, c, d] = rest.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..len)?;
            // The two top bits are flags.
            if u16::from_ne_bytes([c, d]) & 0x3fff == wanted {
                return Some(value);
            }
            rest = rest.get(len.next_multiple_of(4)..)?;
        }
    }
}

pub struct Netlink {
    socket: OwnedFd,
    answer: Vec<u8>,
}

impl Netlink {
    pub fn new() -> Result<Self> {
        Ok(Self { socket: interface::netlink_socket(0)?, answer: vec![0; 8192] })
    }

    /// The station to which the kernel would hand a RoCEv2 packet for `peer`, if it would send that
    /// as it is through `interface`.
    pub fn next_hop(&mut self, source: IpAddr, peer: IpAddr, interface: u32) -> Option<IpAddr> {
        let from = octets(source);
        let to = octets(peer);
        let port = UDP_PORT.to_be_bytes();
        let mut body = [0; BODY_BYTES];
        body[0] = family(peer);
        body[1..3].fill(u8::try_from(8 * to.len()).ok()?);
        let index = interface.to_ne_bytes();
        let mut attributes: Vec<(u16, &[u8])> = vec![
            (libc::RTA_SRC, &from),
            (libc::RTA_DST, &to),
            (RTA_IP_PROTO, &[UDP]),
            (RTA_SPORT, &port),
            (RTA_DPORT, &port),
        ];
        let scoped = |end| matches!(end, IpAddr::V6(end) if end.is_unicast_link_local());
        if scoped(source) || scoped(peer) {
            attributes.push((libc::RTA_OIF, &index));
        }
        let route = self.ask(libc::RTM_GETROUTE, body, &attributes)?;
        let plain = route.body[7] == libc::RTN_UNICAST && route.attribute(RTA_ENCAP).is_none();
        if !plain || route.attribute(libc::RTA_OIF)? != index {
            return None;
        }
        // A gateway of the other IP version comes after its address family.
        let via = || route.attribute(RTA_VIA)?.get(2..);
        route.attribute(libc::RTA_GATEWAY).or_else(via).map_or(Some(peer), address)
    }

    /// The Ethernet address of a neighbour, if the kernel knows it.
    ///
    /// The kernel checks only neighbours that it sees in use, and it does not see our frames. So
    /// this marks a stale one as used.
    pub fn neighbour(&mut self, hop: IpAddr, interface: u32) -> Option<Mac> {
        let mut body = [0; BODY_BYTES];
        body[0] = family(hop);
        body[4..8].copy_from_slice(&interface.to_ne_bytes());
        let attributes = [(libc::NDA_DST, &octets(hop)[..])];
        let entry = self.ask(libc::RTM_GETNEIGH, body, &attributes)?;
        // An entry that is unresolved or has failed comes without an address.
        let mac = Mac(entry.attribute(libc::NDA_LLADDR)?.try_into().ok()?);
        if u16::from_ne_bytes([entry.body[8], entry.body[9]]) == libc::NUD_STALE {
            body[10] = libc::NTF_USE;
            self.ask(libc::RTM_NEWNEIGH, body, &attributes);
        }
        Some(mac)
    }

    /// Returns nothing for an error, or for a request that has no answer. The kernel answers
    /// before the request's system call returns.
    fn ask(
        &mut self,
        kind: u16,
        body: [u8; BODY_BYTES],
        attributes: &[(u16, &[u8])],
    ) -> Option<Answer<'_>> {
        let mut request = [&[0; HEADER_BYTES][..], &body].concat();
        for (kind, value) in attributes {
            let len = u16::try_from(4 + value.len()).ok()?;
            request.extend([len, *kind].map(u16::to_ne_bytes).as_flattened().iter().chain(*value));
            request.resize(request.len().next_multiple_of(4), 0);
        }
        let len = u32::try_from(request.len()).ok()?;
        request[..4].copy_from_slice(&len.to_ne_bytes());
        request[4..8].copy_from_slice([kind, REQUEST].map(u16::to_ne_bytes).as_flattened());
        rustix::io::write(&self.socket, &request).ok()?;

        let len = rustix::io::read(&self.socket, &mut self.answer[..]).ok()?;
        let (header, rest) = self.answer[..len].split_first_chunk::<HEADER_BYTES>()?;
        let (body, attributes) = rest.split_first_chunk()?;
        let failed = i32::from(u16::from_ne_bytes([header[4], header[5]])) == libc::NLMSG_ERROR;
        (!failed).then_some(Answer { body, attributes })
    }
}

fn family(address: IpAddr) -> u8 {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    family.as_raw().to_le_bytes()[0]
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    let version_4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    version_4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

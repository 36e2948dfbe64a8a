//! Filters, and the keys under which a domain's table holds them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::headers::{self, Ethernet};
use crate::{Error, Mac};

const ROCE_PORT: u16 = 4791;
/// Where RoCEv2 has a reserved byte and the destination queue pair, from the UDP header's start.
pub(crate) const QUEUE_PAIR_AT: usize = 12;
const MAX_QUEUE_PAIR: u32 = 0xff_ffff;

/// A transport protocol.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl Protocol {
    pub(crate) fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp].into_iter().find(|protocol| protocol.number() == number)
    }

    fn number(self) -> u8 {
        match self {
            Self::Tcp => headers::TCP,
            Self::Udp => headers::UDP,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Tcp { "tcp" } else { "udp" })
    }
}

/// Which frames a virtual interface receives. Of all the domain's filters that match a frame, the
/// one whose kind is listed first takes it; a frame that none matches goes to the kernel.
///
/// The TCP and UDP filters match on any VLAN, and never match IP fragments or IPv6 packets with
/// extension headers.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Filter {
    /// Both ends of a flow: `udp:192.0.2.1:9,from=192.0.2.2:7`.
    Flow {
        /// TCP or UDP.
        protocol: Protocol,
        /// The frame's destination.
        local: SocketAddr,
        /// The frame's source.
        remote: SocketAddr,
    },
    /// RoCEv2 packets for one queue pair at a destination address: `roce:192.0.2.1,qp=17`.
    QueuePair(IpAddr, u32),
    /// A destination address and port: `tcp:[2001:db8::1]:80`. The unspecified address stands for
    /// every address of its family, and yields to a filter that names the address.
    Local(Protocol, SocketAddr),
    /// A destination MAC address on one VLAN: `mac:02:00:00:00:00:01,vlan=5`.
    MacOnVlan(Mac, u16),
    /// A destination MAC address, tagged or not: `mac:02:00:00:00:00:01`.
    Mac(Mac),
    /// The id in the outer VLAN tag: `vlan:5`.
    Vlan(u16),
    /// Every unicast frame: `unicast`.
    AllUnicast,
    /// Every multicast or broadcast frame: `multicast`.
    AllMulticast,
}

/// Names a filter that was added, in order to remove it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Cookie(pub(crate) u64);

/// The kinds of key, in order of precedence.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    Flow,
    QueuePair,
    Local,
    Port,
    MacOnVlan,
    Mac,
    Vlan,
    AllUnicast,
    AllMulticast,
}

impl Class {
    pub(crate) const COUNT: usize = Self::AllMulticast as usize + 1;
}

/// A filter as the XDP program builds it from a frame: fields in network order, unused ones zero.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Key(pub(crate) [u8; Self::BYTES]);

impl Key {
    pub(crate) const CLASS: usize = 0;
    pub(crate) const PROTOCOL: usize = 1;
    pub(crate) const IP_VERSION: usize = 2;
    /// Or the VLAN id.
    pub(crate) const REMOTE_PORT: usize = 4;
    pub(crate) const LOCAL_PORT: usize = 6;
    /// An IP or MAC address.
    pub(crate) const LOCAL: usize = 8;
    /// Or the queue pair.
    pub(crate) const REMOTE: usize = 24;
    pub(crate) const BYTES: usize = 40;

    pub(crate) fn class(&self) -> usize {
        self.0[Self::CLASS].into()
    }

    fn new(class: Class) -> Self {
        Self([0; Self::BYTES]).with(Self::CLASS, &[class as u8])
    }

    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn with_end(self, address_at: usize, port_at: usize, end: SocketAddr) -> Self {
        let key = self.with(port_at, &end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => key.with(Self::IP_VERSION, &[4]).with(address_at, &ip.octets()),
            IpAddr::V6(ip) => key.with(Self::IP_VERSION, &[6]).with(address_at, &ip.octets()),
        }
    }
}

impl Filter {
    pub(crate) fn check(&self) -> Result<(), Error> {
        match *self {
            Self::Flow { local, remote, .. } => headers::check_same_family(local, remote),
            Self::MacOnVlan(_, id) | Self::Vlan(id) => headers::check_vlan(id),
            Self::QueuePair(_, number) if number > MAX_QUEUE_PAIR => Err(Error::Invalid(format!(
                "queue pair {number} is not from 0 to {MAX_QUEUE_PAIR}"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn key(&self) -> Key {
        let local = |class, protocol: Protocol, end| {
            let key = Key::new(class).with(Key::PROTOCOL, &[protocol.number()]);
            key.with_end(Key::LOCAL, Key::LOCAL_PORT, end)
        };
        let tagged = |class, id: u16| Key::new(class).with(Key::REMOTE_PORT, &id.to_be_bytes());
        match *self {
            Self::Flow { protocol, local: end, remote } => {
                local(Class::Flow, protocol, end).with_end(Key::REMOTE, Key::REMOTE_PORT, remote)
            }
            Self::QueuePair(address, number) => {
                local(Class::QueuePair, Protocol::Udp, (address, ROCE_PORT).into())
                    .with(Key::REMOTE, &number.to_be_bytes())
            }
            Self::Local(protocol, end) if end.ip().is_unspecified() => {
                local(Class::Port, protocol, end)
            }
            Self::Local(protocol, end) => local(Class::Local, protocol, end),
            Self::MacOnVlan(mac, id) => tagged(Class::MacOnVlan, id).with(Key::LOCAL, &mac.0),
            Self::Mac(mac) => Key::new(Class::Mac).with(Key::LOCAL, &mac.0),
            Self::Vlan(id) => tagged(Class::Vlan, id),
            Self::AllUnicast => Key::new(Class::AllUnicast),
            Self::AllMulticast => Key::new(Class::AllMulticast),
        }
    }

    /// The destination MAC address that this filter asks for.
    pub(crate) fn station(&self) -> Option<Mac> {
        match *self {
            Self::Flow { local, .. } | Self::Local(_, local) => Mac::of_group(local.ip()),
            Self::QueuePair(address, _) => Mac::of_group(address),
            Self::MacOnVlan(mac, _) | Self::Mac(mac) => Some(mac),
            _ => None,
        }
    }

    /// Every filter that would match a frame, in order of precedence. The XDP program looks up
    /// the same.
    pub(crate) fn matching(frame: &[u8]) -> impl Iterator<Item = Self> {
        let by_ip = |ethernet: &Ethernet| {
            let ip = ethernet.ip(frame)?;
            let protocol = Protocol::from_number(ip.protocol)?;
            let (remote, local) = ip.ends(frame)?;
            let any = if local.is_ipv4() { IpAddr::from([0u8; 4]) } else { [0u8; 16].into() };
            let port = Self::Local(protocol, (any, local.port()).into());
            let queue_pair = headers::array(frame, ip.payload.start + QUEUE_PAIR_AT)
                .filter(|_| protocol == Protocol::Udp && local.port() == ROCE_PORT)
                .map(|word| Self::QueuePair(local.ip(), u32::from_be_bytes(word) & MAX_QUEUE_PAIR));
            let flow = Self::Flow { protocol, local, remote };
            Some([Some(flow), queue_pair, Some(Self::Local(protocol, local)), Some(port)])
        };
        Ethernet::parse(frame).into_iter().flat_map(move |ethernet| {
            let mac = ethernet.destination;
            let vlan = ethernet.vlan;
            let all = if mac.is_multicast() { Self::AllMulticast } else { Self::AllUnicast };
            let on_vlan = vlan.map(|id| Self::MacOnVlan(mac, id));
            let by_link = [on_vlan, Some(Self::Mac(mac)), vlan.map(Self::Vlan), Some(all)];
            by_ip(&ethernet).into_iter().flatten().chain(by_link).flatten()
        })
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flow { protocol, local, remote } => write!(f, "{protocol}:{local},from={remote}"),
            Self::QueuePair(address, number) => write!(f, "roce:{address},qp={number}"),
            Self::Local(protocol, local) => write!(f, "{protocol}:{local}"),
            Self::MacOnVlan(mac, id) => write!(f, "mac:{mac},vlan={id}"),
            Self::Mac(mac) => write!(f, "mac:{mac}"),
            Self::Vlan(id) => write!(f, "vlan:{id}"),
            Self::AllUnicast => f.write_str("unicast"),
            Self::AllMulticast => f.write_str("multicast"),
        }
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let filter = parse(text).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not udp:ADDR:PORT[,from=ADDR:PORT], the same with tcp, \
                 roce:ADDR,qp=N, mac:MAC[,vlan=ID], vlan:ID, unicast or multicast"
            ))
        })?;
        filter.check().map(|()| filter)
    }
}

fn parse(text: &str) -> Option<Filter> {
    let ends = |protocol, rest: &str| {
        Some(match rest.split_once(",from=") {
            Some((local, remote)) => {
                Filter::Flow { protocol, local: local.parse().ok()?, remote: remote.parse().ok()? }
            }
            None => Filter::Local(protocol, rest.parse().ok()?),
        })
    };
    match text.split_once(':') {
        Some(("tcp", rest)) => ends(Protocol::Tcp, rest),
        Some(("udp", rest)) => ends(Protocol::Udp, rest),
        Some(("mac", rest)) => Some(match rest.split_once(",vlan=") {
            Some((mac, id)) => Filter::MacOnVlan(mac.parse().ok()?, id.parse().ok()?),
            None => Filter::Mac(rest.parse().ok()?),
        }),
        Some(("roce", rest)) => {
            let (address, number) = rest.split_once(",qp=")?;
            Some(Filter::QueuePair(address.parse().ok()?, number.parse().ok()?))
        }
        Some(("vlan", id)) => id.parse().ok().map(Filter::Vlan),
        None if text == "unicast" => Some(Filter::AllUnicast),
        None if text == "multicast" => Some(Filter::AllMulticast),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_filter_reads_back_as_it_was_written() {
        for text in [
            "udp:192.0.2.1:9,from=192.0.2.2:7",
            "tcp:[2001:db8::1]:80",
            "udp:0.0.0.0:4791",
            "roce:2001:db8::1,qp=16777215",
            "mac:02:00:00:00:00:01,vlan=4095",
            "mac:01:00:5e:00:00:01",
            "vlan:0",
            "unicast",
            "multicast",
        ] {
            assert_eq!(text.parse::<Filter>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn malformed_filters_are_refused() {
        let mixed = "udp:192.0.2.1:9,from=[::1]:7";
        let wide = "roce:192.0.2.1,qp=16777216";
        for text in
            ["", "udp", "udp:192.0.2.1", "sctp:192.0.2.1:9", "vlan:4096", "mac:1", mixed, wide]
        {
            assert!(matches!(text.parse::<Filter>(), Err(Error::Invalid(_))), "{text}");
        }
    }
}

//! Finding and opening devices.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::{fmt, ptr};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::{
    Completion, DeviceAttributes, EngineOptions, Error, EventFilter, GRH_BYTES, Gid, GidKind,
    Notifier, Path, Peer, PortAttributes, Provider, Result, engine, hardware, provider,
};

/// How many loopback addresses a client tries. A wildcard engine takes them all.
const LOOPBACK_TRIES: usize = 8;

/// How to choose and open a device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Use only this provider. By default: hardware that owns the address, else the engine.
    pub provider: Option<Provider>,
    /// A client's own address. By default the one that the routing table gives.
    pub source: Option<IpAddr>,
    /// The IP traffic class (DSCP and ECN) of connections and paths.
    pub traffic_class: u8,
    /// Settings for the engine, if it is chosen.
    pub engine: EngineOptions,
}

/// An open device, with the port and the GID that it is used through.
///
/// Two values are equal if they name the same port of the same device, and so can share domains
/// and completion queues.
#[derive(Clone)]
pub struct Device {
    pub(crate) raw: Arc<dyn provider::Device>,
    pub(crate) port: u8,
    pub(crate) address: Option<IpAddr>,
    pub(crate) traffic_class: u8,
    source_index: u8,
    gid: Gid,
}

impl Device {
    /// The device for one of this machine's addresses, with that address's RoCEv2 GID.
    pub fn open(address: IpAddr, options: &Options) -> Result<Self> {
        let address = address.to_canonical();
        let found = match options.provider {
            Some(Provider::Engine) => None,
            Some(Provider::Hardware) => Some(hardware::owner(address)?.ok_or(Error::NoDevice)?),
            None => hardware::owner(address).ok().flatten(),
        };
        let (raw, port) = match found {
            Some(found) => found,
            None => (engine::open(address, &options.engine)?, 1),
        };
        Self::new(raw, port, Some(address), options.traffic_class)
    }

    /// The device that reaches `destination`. On loopback it is an engine on a free 127.x address.
    pub fn towards(destination: IpAddr, options: &Options) -> Result<Self> {
        let destination = destination.to_canonical();
        if let Some(source) = options.source {
            return Self::open(source, options);
        }
        if !(destination.is_ipv4() && destination.is_loopback()) {
            return Self::open(source_for(destination).ok_or(Error::Address)?, options);
        }
        let mut tries = 1;
        loop {
            let mut host = [0; 3];
            getrandom(&mut host, GetRandomFlags::empty()).map_err(Error::system("getrandom"))?;
            // The lower half of 127/8 is left to servers; the last byte is neither 0 nor 255.
            let source = Ipv4Addr::new(127, host[0] | 0x80, host[1], 1 + host[2] % 254);
            match Self::open(source.into(), options) {
                Err(Error::PortTaken(_)) if tries < LOOPBACK_TRIES => tries += 1,
                result => return result,
            }
        }
    }

    /// Each port of each device that libibverbs finds. Without that library, an error says so.
    pub fn hardware() -> Result<Vec<Self>> {
        let ports = |raw: Arc<dyn provider::Device>| {
            (1..=raw.attributes().ports).map(move |port| Self::new(raw.clone(), port, None, 0))
        };
        hardware::devices()?.into_iter().flat_map(ports).collect()
    }

    /// Without `address`, prefers a RoCEv2 GID, and among those one for IPv4.
    pub(crate) fn new(
        raw: Arc<dyn provider::Device>,
        port: u8,
        address: Option<IpAddr>,
        traffic_class: u8,
    ) -> Result<Self> {
        let best = raw.port(port)?.gids.into_iter().min_by_key(|entry| {
            let ip = entry.gid.to_ip();
            (Some(ip) != address, entry.kind != GidKind::RoceV2, ip.is_ipv6())
        });
        let routable = best.filter(|entry| entry.kind == GidKind::RoceV2);
        let address = address.or(routable.map(|entry| entry.gid.to_ip()));
        let (source_index, gid) = best.map(|entry| (entry.index, entry.gid)).unwrap_or_default();
        Ok(Self { raw, port, address, traffic_class, source_index, gid })
    }

    /// Its identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        self.raw.attributes()
    }

    /// The number of the port in use.
    pub fn port_number(&self) -> u8 {
        self.port
    }

    /// The present state of the port in use.
    pub fn port(&self) -> Result<PortAttributes> {
        self.raw.port(self.port)
    }

    /// The IP address in use. An InfiniBand port that was not opened by address has none.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    /// The GID in use, which a peer that connects by hand needs.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The provider's named counts of packets, drops and the like.
    pub fn counters(&self) -> Vec<(String, u64)> {
        self.raw.counters()
    }

    /// The events, from now on, of the device and of all its ports and queues.
    pub fn notify(&self, filter: EventFilter) -> Result<Notifier> {
        self.raw.subscribers().subscribe(filter, None)
    }

    /// The way from here to `gid`. On InfiniBand, also set its `lid`.
    pub fn path(&self, gid: Gid) -> Path {
        let Self { port, source_index, traffic_class, .. } = *self;
        Path { port, source_index, traffic_class, ..Path::to(gid) }
    }

    /// The way back to the sender of a datagram, whose buffer starts with `header`.
    pub fn reply_path<P>(&self, received: &Completion<P>, header: &[u8]) -> Result<Path> {
        let header = header.get(..GRH_BYTES).ok_or(Error::LocalLength)?;
        let mut gid = Gid::default();
        if received.grh && self.gid.to_ip().is_ipv4() {
            gid = IpAddr::from([header[32], header[33], header[34], header[35]]).into();
        } else if received.grh {
            gid.0.copy_from_slice(&header[8..24]);
        }
        let Completion { source_lid: lid, service_level, path_bits, .. } = *received;
        Ok(Path { lid, service_level, path_bits, ..self.path(gid) })
    }

    /// Settings for connecting by hand to queue pair `number` at `gid`: the port's MTU, sequence
    /// numbers 0, up to 16 Reads each way, a 67 ms timeout with 7 retries, and no limit on waiting
    /// for a receive.
    pub fn peer(&self, gid: Gid, number: u32) -> Result<Peer> {
        let mut peer = Peer::new(self.path(gid), number, self.port()?.active_mtu);
        let limits = self.attributes();
        peer.responder_resources = peer.responder_resources.min(limits.max_responder_resources);
        peer.initiator_depth = peer.initiator_depth.min(limits.max_initiator_depth);
        Ok(peer)
    }

    pub(crate) fn is(&self, raw: &Arc<dyn provider::Device>) -> bool {
        ptr::addr_eq(Arc::as_ptr(&self.raw), Arc::as_ptr(raw))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.is(&other.raw) && self.port == other.port
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} port {}, {})", self.attributes().name, self.port, self.gid)
    }
}

/// Asks the routing table. Connecting a UDP socket sends nothing.
fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let any = if destination.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(SocketAddr::new(destination, 4791)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

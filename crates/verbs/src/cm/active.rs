//! The steps of the side that asks.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::operation::unexpected;
use super::{Connection, Operation, check_pair, check_private_data, check_transport};
use crate::provider::{Id, IdEvent, Offer};
use crate::queue::Control;
use crate::{Destination, Device, Domain, Error, Parameters, Path, QueuePair, Result, Transport};

/// A destination that a device can reach.
pub struct Address {
    id: Arc<dyn Id>,
    device: Device,
    transport: Transport,
    to: SocketAddr,
}

/// A destination, and the path to it.
#[derive(Debug)]
pub struct Route(Address);

impl Device {
    /// The first step towards a connection (RC), or towards a lookup or multicast group (UD).
    /// Fails with [`Error::Address`], also when the timeout passes.
    pub fn resolve_address(
        &self,
        to: SocketAddr,
        transport: Transport,
        timeout: Duration,
    ) -> Result<Operation<Address>> {
        check_transport(transport)?;
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let source = self.address.filter(|source| source.is_ipv4() == to.is_ipv4());
        let local = SocketAddr::new(source.ok_or(Error::Address)?, 0);
        let id: Arc<dyn Id> = self.raw.clone().create_id(local, transport)?.into();
        if self.traffic_class != 0 {
            id.set_traffic_class(self.traffic_class)?;
        }
        id.resolve_address(to, timeout)?;
        let address = Address { id: id.clone(), device: self.clone(), transport, to };
        Ok(resolved(id, timeout, address, Error::Address))
    }
}

fn resolved<T: Send + 'static>(
    id: Arc<dyn Id>,
    timeout: Duration,
    result: T,
    failure: Error,
) -> Operation<T> {
    let mut operation = Operation::new(id, timeout, |event| match event {
        IdEvent::Resolved => Ok(result),
        other => Err(unexpected(&other)),
    });
    // The kernel reports an address that nobody has only when the same timeout passes.
    operation.too_late = failure;
    operation
}

impl Address {
    /// Finds the path. Fails with [`Error::Route`], also when the timeout passes.
    pub fn resolve_route(self, timeout: Duration) -> Result<Operation<Route>> {
        self.id.resolve_route(timeout)?;
        Ok(resolved(self.id.clone(), timeout, Route(self), Error::Route))
    }

    /// Has a UD queue pair join the multicast group at this address.
    pub fn join(self, pair: &QueuePair, timeout: Duration) -> Result<Operation<Membership>> {
        check_pair(pair, &self.device, Transport::Ud)?;
        if self.transport != Transport::Ud || !self.to.ip().is_multicast() {
            return Err(Error::Invalid("only a multicast address resolved for UD can be joined"));
        }
        self.id.join(self.to.ip())?;
        let pair = pair.control.clone();
        Ok(Operation::new(self.id.clone(), timeout, move |event| {
            let group = Lookup::new(event, &pair.domain, self.device.traffic_class)?;
            pair.raw.set_attached(group.path.gid, group.path.lid, true)?;
            Ok(Membership { id: self.id, pair, group })
        }))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({} from {:?})", self.to, self.device)
    }
}

impl Route {
    /// Connects a new RC queue pair. Fails with [`Error::Rejected`] or [`Error::Unreachable`], and
    /// leaves the queue pair fit for another try.
    pub fn connect(
        self,
        pair: &QueuePair,
        parameters: &Parameters,
        timeout: Duration,
    ) -> Result<Operation<Connection>> {
        let Address { id, device, transport, .. } = self.0;
        if transport != Transport::Rc {
            return Err(Error::Invalid("a route resolved for UD is looked up, not connected"));
        }
        check_pair(pair, &device, transport)?;
        check_private_data(&parameters.private_data, transport, 56, 0)?;
        let ours = parameters.within(&device)?;
        id.connect(&ours.offer(pair))?;
        let pair = pair.control.clone();
        Ok(Operation::new(id.clone(), timeout, move |event| {
            let IdEvent::Response(theirs) = event else { return Err(unexpected(&event)) };
            let theirs = Parameters { retry_count: ours.retry_count, ..theirs };
            let connection = Connection::new(id.clone(), pair, &ours, theirs)?;
            id.establish().map(|()| connection)
        }))
    }

    /// Asks a UD listener for its queue pair (SIDR), with up to 180 bytes of private data.
    pub fn lookup(
        self,
        domain: &Domain,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Operation<Lookup>> {
        let Address { id, device, transport, .. } = self.0;
        if transport != Transport::Ud || *domain.device() != device {
            return Err(Error::Invalid("a lookup needs a UD route and a domain of its device"));
        }
        check_private_data(private_data, transport, 0, 180)?;
        let parameters =
            Parameters { private_data: private_data.to_vec(), ..Parameters::default() };
        id.connect(&Offer { number: 0, shared: false, parameters: &parameters })?;
        let domain = domain.clone();
        Ok(Operation::new(id, timeout, move |event| {
            Lookup::new(event, &domain, device.traffic_class)
        }))
    }
}

/// The answer to a datagram lookup.
#[derive(Debug)]
#[non_exhaustive]
pub struct Lookup {
    /// Where to send.
    pub destination: Destination,
    /// The way there.
    pub path: Path,
    /// What the listener answered with, padded with zeros.
    pub private_data: Vec<u8>,
}

impl Lookup {
    fn new(event: IdEvent, domain: &Domain, traffic_class: u8) -> Result<Self> {
        let IdEvent::Datagram { path, number, qkey, private_data } = event else {
            return Err(unexpected(&event));
        };
        let path = Path { traffic_class, ..path };
        let destination = Destination { address: domain.address_handle(&path)?, number, qkey };
        Ok(Self { destination, path, private_data })
    }
}

/// Keeps a queue pair in a multicast group.
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    id: Arc<dyn Id>,
    pair: Arc<Control>,
    group: Lookup,
}

impl Membership {
    /// Where to send to reach the group.
    pub fn destination(&self) -> &Destination {
        &self.group.destination
    }

    /// Leaves the group, as dropping does. No answer is awaited.
    pub fn leave(self) -> Operation<()> {
        Operation::done(self.id.clone(), ())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // It fails only if the device is gone.
        let _ = self.pair.raw.set_attached(self.group.path.gid, self.group.path.lid, false);
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Membership({})", self.group.path.gid)
    }
}

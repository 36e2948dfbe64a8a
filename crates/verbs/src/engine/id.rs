//! One end in the connection manager.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use longbus_roce::Refusal;
use longbus_roce::cm::{self, Manager, Terms};
use longbus_roce::packet::{MASK_24, MULTICAST_QP};

use super::control::{Listener, Mailbox, Note};
use super::device::Engine;
use super::lane::Core;
use super::{interface, random, refused};
use crate::event::lock;
use crate::provider::{self, IdEvent, Offer};
use crate::{DATAGRAM_QKEY, Error, Mtu, Parameters, Path, Peer, Rejection, Result, Transport};

/// Half a second. Our own requester repeats a lost packet much sooner.
const ACK_TIMEOUT: u8 = 17;

pub struct Id {
    engine: Arc<Engine>,
    transport: Transport,
    /// The port that this id holds. A request only borrows its listener's.
    port: Option<u16>,
    mailbox: Arc<Mailbox>,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    local: SocketAddr,
    remote: Option<SocketAddr>,
    /// Its MTU is zero until the route is known.
    path: cm::Path,
    exchange: Option<cm::Id>,
    receive_psn: u32,
    theirs: Option<Terms>,
}

impl Id {
    pub fn bind(engine: Arc<Engine>, local: SocketAddr, transport: Transport) -> Result<Self> {
        let address = engine.control.local.address;
        let address = if address.is_unspecified() { local.ip() } else { address };
        let mut id = Self::new(engine, (address, 0).into(), transport, Mailbox::new()?)?;
        let port =
            id.engine.control.with(|connections| connections.bind(transport, local.port()))?;
        id.port = Some(port);
        lock(&id.state).local.set_port(port);
        Ok(id)
    }

    fn new(
        engine: Arc<Engine>,
        local: SocketAddr,
        transport: Transport,
        mailbox: Arc<Mailbox>,
    ) -> Result<Self> {
        let path = cm::Path::new(0, ACK_TIMEOUT);
        let receive_psn = random()? & MASK_24;
        let state = State { local, remote: None, path, exchange: None, receive_psn, theirs: None };
        Ok(Self { engine, transport, port: None, mailbox, state: Mutex::new(state) })
    }

    fn state(&self) -> State {
        *lock(&self.state)
    }

    /// Queues the outcome of an operation that needs no peer.
    fn finish(&self, outcome: Result<IdEvent>) -> Result<()> {
        self.mailbox.put(Note::Ready(outcome.unwrap_or_else(IdEvent::Failed)));
        Ok(())
    }

    fn manage(&self, work: impl FnOnce(&mut Manager, cm::Id) -> Result<(), Refusal>) -> Result<()> {
        let id = self.state().exchange.ok_or(Error::Invalid("there is no connection yet"))?;
        self.engine.control.with(|connections| work(&mut connections.manager, id)).map_err(refused)
    }

    /// Sends the ACKs that are owed: a peer that hears of a disconnection first counts its last
    /// requests as failed.
    fn settle(&self) {
        self.engine.lanes().iter().for_each(|lane| lane.with(Core::flush));
    }

    fn terms(&self, offer: &Offer<'_>) -> Terms {
        let mut terms = Terms::default();
        terms.guid = self.engine.control.guid;
        terms.queue_pair = offer.number;
        terms.psn = self.state().receive_psn;
        terms.responder_resources = offer.parameters.responder_resources;
        terms.initiator_depth = offer.parameters.initiator_depth;
        terms.not_ready_retry_count = offer.parameters.rnr_retry_count;
        terms.shared = offer.shared;
        terms
    }

    fn path_to(&self, peer: IpAddr) -> Result<Path> {
        let State { local, path: cm::Path { traffic_class, .. }, .. } = self.state();
        Ok(Path { traffic_class, ..self.engine.path(local.ip(), peer)? })
    }

    fn remote(&self) -> Result<SocketAddr> {
        self.state().remote.ok_or(Error::Invalid("the address is not resolved yet"))
    }

    /// Notes the peer's half of a connection, and turns it to our view.
    fn offered(&self, terms: Terms, private_data: Vec<u8>) -> Parameters {
        let mut state = lock(&self.state);
        state.theirs = Some(terms);
        Parameters {
            private_data,
            responder_resources: terms.initiator_depth,
            initiator_depth: terms.responder_resources,
            retry_count: state.path.retry_count,
            rnr_retry_count: terms.not_ready_retry_count,
        }
    }

    fn opened(&self, exchange: cm::Id, event: cm::Event, mailbox: Arc<Mailbox>) -> Result<IdEvent> {
        let (ends, request, private_data) = match event {
            cm::Event::Request { ends, terms, path, private } => {
                (ends, Some((terms, path)), private)
            }
            cm::Event::Lookup { ends, private } => (ends, None, private),
            _ => return Err(Error::Unknown),
        };
        let id = Self::new(Arc::clone(&self.engine), ends.to, self.transport, mailbox)?;
        let mut state = lock(&id.state);
        state.remote = Some(ends.from);
        state.exchange = Some(exchange);
        state.path = request.map_or(state.path, |(_, path)| path);
        drop(state);
        let parameters = match request {
            Some((terms, _)) => id.offered(terms, private_data),
            None => Parameters { private_data, ..Parameters::default() },
        };
        Ok(IdEvent::Request(Box::new(id), parameters))
    }

    fn translate(&self, event: cm::Event) -> Result<IdEvent> {
        match event {
            cm::Event::Reply { terms, private } => {
                Ok(IdEvent::Response(self.offered(terms, private)))
            }
            cm::Event::Answer { queue_pair: number, qkey, private: private_data } => {
                let path = self.path_to(self.remote()?.ip())?;
                Ok(IdEvent::Datagram { path, number, qkey, private_data })
            }
            cm::Event::Established => Ok(IdEvent::Established),
            cm::Event::Disconnected => Ok(IdEvent::Disconnected),
            cm::Event::Rejected { reason, private: private_data } => {
                Err(Error::Rejected(Box::new(Rejection { reason, private_data })))
            }
            _ => Err(Error::Unreachable),
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.settle();
        let exchange = self.state().exchange;
        self.engine.control.with(|connections| {
            self.port.map(|port| connections.ports.remove(&(self.transport, port)));
            exchange.into_iter().for_each(|exchange| connections.close(exchange));
            while let Some(note) = self.mailbox.take() {
                if let Note::Opened(unanswered, ..) = note {
                    connections.close(unanswered);
                }
            }
        });
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.signal.as_fd()
    }
}

impl provider::Id for Id {
    fn device(&self) -> Result<Arc<dyn provider::Device>> {
        Ok(self.engine.clone())
    }

    fn local_address(&self) -> SocketAddr {
        self.state().local
    }

    fn peer_address(&self) -> Option<SocketAddr> {
        self.state().remote
    }

    fn set_traffic_class(&self, class: u8) -> Result<()> {
        lock(&self.state).path.traffic_class = class;
        Ok(())
    }

    fn listen(&self, backlog: usize) -> Result<()> {
        let port = self.port.ok_or(Error::Invalid("a request cannot listen"))?;
        let address = self.state().local.ip();
        let mailbox = Arc::clone(&self.mailbox);
        let listener = Some(Listener { address, backlog: backlog.max(1), mailbox });
        self.engine.control.with(|it| it.ports.insert((self.transport, port), listener));
        Ok(())
    }

    fn resolve_address(&self, to: SocketAddr, _: Duration) -> Result<()> {
        let peer = to.ip().to_canonical();
        let mut state = lock(&self.state);
        let route = self.engine.control.local.route(peer).ok();
        let route = route
            .filter(|(source, _)| source.is_ipv4() == peer.is_ipv4() && !peer.is_unspecified());
        self.finish(route.ok_or(Error::Address).map(|(source, _)| {
            if state.local.ip().is_unspecified() {
                state.local.set_ip(source);
            }
            state.remote = Some((peer, to.port()).into());
            IdEvent::Resolved
        }))
    }

    fn resolve_route(&self, _: Duration) -> Result<()> {
        let route = self.engine.control.local.route(self.remote()?.ip()).ok();
        let mtu = route.and_then(|(source, ip_mtu)| interface::path_mtu(source, ip_mtu));
        self.finish(mtu.ok_or(Error::Route).map(|mtu| {
            lock(&self.state).path.mtu = 128 << mtu.min(self.engine.control.interface().mtu) as u8;
            IdEvent::Resolved
        }))
    }

    fn connect(&self, offer: &Offer<'_>) -> Result<()> {
        let to = self.remote()?;
        let terms = self.terms(offer);
        let mut state = lock(&self.state);
        if state.exchange.is_some() || state.path.mtu == 0 {
            return Err(Error::Invalid("an id connects once, after its route is resolved"));
        }
        state.path.retry_count = offer.parameters.retry_count;
        let ends = cm::Ends { from: state.local, to };
        let private = &offer.parameters.private_data;
        let begun = self.engine.control.with(|connections| {
            let manager = &mut connections.manager;
            let now = Instant::now();
            let id = match self.transport {
                Transport::Ud => manager.look_up(now, ends, private)?,
                _ => manager.connect(now, ends, terms, state.path, private)?,
            };
            connections.mailboxes.insert(id, Arc::clone(&self.mailbox));
            Ok(id)
        });
        state.exchange = Some(begun.map_err(refused)?);
        Ok(())
    }

    fn peer(&self) -> Result<Peer> {
        let State { theirs, path, receive_psn, .. } = self.state();
        let theirs = theirs.ok_or(Error::Invalid("the peer has made no offer yet"))?;
        let mtu = Mtu::at_most(path.mtu as usize).ok_or(Error::Route)?;
        Ok(Peer {
            send_psn: theirs.psn,
            receive_psn,
            responder_resources: theirs.initiator_depth,
            initiator_depth: theirs.responder_resources,
            ack_timeout: path.ack_timeout,
            retry_count: path.retry_count,
            rnr_retry_count: theirs.not_ready_retry_count,
            ..Peer::new(self.path_to(self.remote()?.ip())?, theirs.queue_pair, mtu)
        })
    }

    fn establish(&self) -> Result<()> {
        self.manage(Manager::confirm)
    }

    fn accept(&self, offer: &Offer<'_>) -> Result<()> {
        let terms = self.terms(offer);
        let private = &offer.parameters.private_data;
        self.manage(|manager, id| match self.transport {
            Transport::Ud => manager.answer(id, offer.number, DATAGRAM_QKEY, private),
            _ => manager.accept(Instant::now(), id, terms, private),
        })
    }

    fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.manage(|manager, id| manager.reject(id, cm::REJECT_BY_APPLICATION, private_data))
    }

    fn disconnect(&self) -> Result<()> {
        self.settle();
        self.manage(|manager, id| manager.disconnect(Instant::now(), id))
    }

    fn join(&self, group: IpAddr) -> Result<()> {
        if !group.is_multicast() || group.is_ipv4() != self.state().local.is_ipv4() {
            return self.finish(Err(Error::Address));
        }
        let number = MULTICAST_QP;
        let qkey = DATAGRAM_QKEY;
        let private_data = Vec::new();
        self.finish(self.path_to(group).map(|path| IdEvent::Datagram {
            path,
            number,
            qkey,
            private_data,
        }))
    }

    fn next_event(&self) -> Option<IdEvent> {
        let event = match self.mailbox.take()? {
            Note::Ready(event) => Ok(event),
            Note::Peer(event) => self.translate(event),
            Note::Opened(exchange, event, mailbox) => (self.opened(exchange, event, mailbox))
                .inspect_err(|_| {
                    self.engine.control.with(|connections| connections.close(exchange))
                }),
        };
        Some(event.unwrap_or_else(IdEvent::Failed))
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }
}

//! The link over raw frames.
//!
//! Each lane has a virtual interface with a filter for each of its queue pairs; the control thread's
//! takes the rest of the port. The UDP link stays underneath for whatever cannot be a frame on this
//! interface: multicast, peers on this machine or behind another interface, and a neighbour that the
//! kernel has yet to resolve, which sending to it makes it do.

mod card;
mod neighbours;
mod netlink;
mod sender;

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use longbus_roce::packet::UDP_PORT;
use longbus_roce::{Batch, Envelope, Route};
use longbus_vi::{Cookie, Event, Filter, Protocol, UdpHeaders, Vi};

use self::card::{Card, failed};
pub use self::neighbours::{Hold, Neighbours};
use self::sender::Sender;
use super::link::{Link, Tally};
use super::socket::Local;
use super::udp::Udp;
use crate::{Error, Result};

/// With the control thread's, this many rings of the default size fill a domain.
const MAX_LANES: usize = 31;
const RECEIVE_FRAMES: usize = 64;
/// While frames keep coming, the socket is read once in this many polls.
const SOCKET_TURN: u8 = 16;

/// Puts a link on top of each socket: the control thread's first, then the lanes'.
pub fn open(
    local: Local,
    sockets: Vec<Udp>,
    neighbours: &Arc<Neighbours>,
) -> Result<Vec<Box<dyn Link>>> {
    if local.address.is_unspecified() {
        return Err(Error::Invalid("the frames link needs an interface's address, not a wildcard"));
    }
    if sockets.len() > 1 + MAX_LANES {
        return Err(Error::Invalid("the frames link takes 1 to 31 lanes"));
    }
    let card = Card::open(local.interface, sockets.len())?;
    let link = |(place, socket): (usize, Udp)| {
        let lane = place.checked_sub(1);
        let (mut vi, free) = card.vi(lane)?;
        if lane.is_none() {
            let port = Filter::Local(Protocol::Udp, (local.address, UDP_PORT).into());
            vi.add_filter(port).map_err(failed)?;
        }
        let descriptor = vi.watch(socket.descriptor()).and_then(|()| vi.prime());
        let descriptor = descriptor.and_then(|_| vi.as_fd().try_clone_to_owned());
        Ok(Box::new(Frames {
            descriptor: Arc::new(descriptor.map_err(Error::system("epoll"))?),
            address: local.address,
            sender: Sender::new(free, neighbours, &vi),
            filters: HashMap::new(),
            events: Vec::with_capacity(vi.receive_capacity() + vi.transmit_capacity()),
            joined: Vec::with_capacity(2 * vi.receive_buffer_len()),
            polls: 0,
            received: 0,
            garbage: 0,
            socket,
            vi,
            _card: Arc::clone(&card),
        }) as Box<dyn Link>)
    };
    sockets.into_iter().enumerate().map(link).collect()
}

struct Frames {
    descriptor: Arc<OwnedFd>,
    address: IpAddr,
    sender: Sender,
    filters: HashMap<u32, Cookie>,
    events: Vec<Event>,
    /// The pieces so far of a frame that came in several buffers.
    joined: Vec<u8>,
    polls: u8,
    received: u64,
    garbage: u64,
    socket: Udp,
    vi: Vi,
    _card: Arc<Card>,
}

/// The headers and UDP payload of a frame, unless RoCEv2 forbids it or it is for another VLAN.
#[inline]
fn unwrap(frame: &[u8]) -> Option<(Envelope, &[u8])> {
    let (headers, payload) = UdpHeaders::parse(frame)?;
    let (_, from) = headers.source();
    let (_, to) = headers.destination();
    let ip = headers.ip();
    let plain = ip.dont_fragment && payload.start == headers.bytes();
    let mut envelope = Route::new(from.ip(), to.ip()).envelope(ip.identification);
    envelope.source_port = from.port();
    envelope.traffic_class = ip.traffic_class;
    envelope.exact = true;
    // A tag with id 0 carries only a priority.
    (plain && headers.vlan().unwrap_or(0) == 0).then_some((envelope, frame.get(payload)?))
}

impl Frames {
    /// Handles the events of one poll. Returns whether any frame came.
    #[inline]
    fn poll(&mut self, frames: usize, deliver: &mut dyn FnMut(&Envelope, &[u8])) -> bool {
        let before = self.received;
        self.vi.poll(&mut self.events, frames);
        for event in self.events.drain(..) {
            let (buffer, more) = match event {
                // The filter took it from the kernel, so it is ours even if it came to another of
                // this machine's MAC addresses. A damaged one fails below.
                Event::Received { buffer, more, .. } | Event::Discarded { buffer, more, .. } => {
                    (buffer, more)
                }
                Event::Sent(bundle) | Event::SendFailed(bundle, _) => {
                    self.sender.free.extend(self.vi.unbundle(bundle));
                    continue;
                }
                _ => continue,
            };
            if more || !self.joined.is_empty() {
                self.joined.extend_from_slice(&buffer);
            }
            if !more {
                match unwrap(if self.joined.is_empty() { &buffer } else { &self.joined }) {
                    Some((envelope, packet)) => deliver(&envelope, packet),
                    None => self.garbage += 1,
                }
                self.joined.clear();
                self.received += 1;
            }
            self.vi.receive_init(buffer).expect("the buffer has just left this ring");
        }
        self.vi.receive_push();
        self.received != before
    }

    /// Pushes, and takes back the buffers of the frames that have left.
    #[inline]
    fn push(&mut self) {
        self.vi.transmit_push();
        self.poll(0, &mut |_, _| {});
    }
}

impl Link for Frames {
    fn descriptor(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.descriptor)
    }

    fn segments(&self) -> bool {
        self.socket.segments()
    }

    /// Half the ring: the window counts a packet as at least 1 KiB.
    fn backlog_bytes(&self) -> usize {
        self.vi.receive_capacity() / 2 * 1024
    }

    fn send(&mut self, batch: &mut Batch, errors: &mut u64) -> bool {
        let mut left = batch.bursts().len();
        self.sender.hops.update();
        while left > 0 {
            let (staged, out_of_buffers) =
                self.sender.stage(&mut self.vi, batch.bursts().take(left), errors);
            batch.consume(staged);
            left -= staged;
            let free = self.sender.free.len();
            self.push();
            if out_of_buffers && self.sender.free.len() == free {
                break;
            }
            let indirect = batch.bursts().take(left);
            let count = indirect.take_while(|burst| self.sender.plan(burst).is_none()).count();
            if count > 0 && !self.socket.send_first(count, batch, errors) {
                break;
            }
            left -= count;
        }
        self.sender.note_backlog(&mut self.vi);
        left == 0
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Envelope, &[u8])) -> bool {
        let framed = self.poll(RECEIVE_FRAMES, deliver);
        if self.sender.retry_at().is_some() {
            self.sender.note_backlog(&mut self.vi);
        }
        self.polls = (self.polls + 1) % SOCKET_TURN;
        framed | ((!framed || self.polls == 0) && self.socket.receive(deliver))
    }

    fn deadline(&self) -> Option<Instant> {
        self.sender.retry_at()
    }

    /// Without its filter, a queue pair's packets come by way of the control thread.
    fn claim(&mut self, queue_pair: u32) {
        let cookie = self.vi.add_filter(Filter::QueuePair(self.address, queue_pair));
        self.filters.extend(cookie.map(|cookie| (queue_pair, cookie)));
    }

    fn release(&mut self, queue_pair: u32) {
        // A filter that stays behind brings only packets that nobody wants.
        let _ = self.filters.remove(&queue_pair).map(|cookie| self.vi.remove_filter(cookie));
    }

    fn tally(&mut self) -> Tally {
        let counters = self.vi.counters();
        Tally {
            frames_sent: counters.sent,
            frames_received: self.received,
            frames_dropped: counters.dropped,
            garbage: self.garbage,
            send_errors: counters.send_failed,
        }
    }
}

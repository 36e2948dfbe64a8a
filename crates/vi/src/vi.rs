//! Virtual interfaces.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io, iter, slice, thread};

use crate::admission::Admission;
use crate::alarm::Alarm;
use crate::domain::Registration;
use crate::error::During;
use crate::memory::PREFIX_BYTES;
use crate::packet::PacketPort;
use crate::port::Port;
use crate::receive::ReceiveRing;
use crate::transmit::{MAX_FRAME_BUFFERS, Rules, TransmitRing};
use crate::xdp::XdpPort;
use crate::{
    Buffer, Bundle, Cookie, Counters, Domain, Error, Event, Filter, Refusal, Refused, ViOptions,
};

/// How long a virtual interface that is dropped waits for its pushed frames to leave.
const LINGER: Duration = Duration::from_millis(100);

/// A virtual interface: a receive ring, a transmit ring and an event queue.
///
/// No call waits except [`wait`](Self::wait). To sleep in a loop of your own, watch the
/// descriptor ([`AsFd`]) for reading, level-triggered, and call [`prime`](Self::prime) before
/// each sleep.
///
/// Dropping it removes its filters, gives pushed frames 100 ms to leave and frees its buffers.
pub struct Vi {
    receive: ReceiveRing,
    transmit: TransmitRing,
    push_on_empty: bool,
    filters: HashMap<Cookie, Filter>,
    alarm: Alarm,
    port: Box<dyn Port>,
    /// Last, so that the slot is not reused until the port has closed.
    registration: Registration,
}

impl Vi {
    pub(crate) fn new(registration: Registration, options: &ViOptions) -> Result<Self, Error> {
        let domain = &registration.domain;
        let (receive, transmit) = options.ring_sizes()?;
        if receive == 0 && transmit == 0 {
            return Err(Error::Invalid("a virtual interface needs at least one ring".into()));
        }
        let usable = domain.transmit_queues();
        let queue = options.transmit_queue.unwrap_or(usable.start);
        if transmit > 0 && !usable.contains(&queue) {
            return Err(Error::Invalid(format!(
                "the domain sends on queues {usable:?}, not {queue}"
            )));
        }
        let port: Box<dyn Port> = match domain.card() {
            Some(card) => {
                Box::new(XdpPort::open(card, registration.slot, receive, transmit, queue)?)
            }
            None => Box::new(PacketPort::open(&registration, receive)?),
        };
        let scatters = domain.card().is_none_or(|card| card.scatters());
        let rules = Rules {
            memory: domain.memory().clone(),
            mtu: domain.mtu(),
            frame_buffers: if scatters { MAX_FRAME_BUFFERS } else { 1 },
            tcp_udp_only: options.tcp_udp_only,
        };
        Ok(Self {
            receive: ReceiveRing::new(
                receive,
                Admission::new(domain.mac(), options.check_checksums),
            ),
            transmit: TransmitRing::new(transmit, rules),
            push_on_empty: options.push_on_empty,
            filters: HashMap::new(),
            alarm: Alarm::new().during("making the event descriptor")?,
            port,
            registration,
        })
    }

    /// The domain that this belongs to.
    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.registration.domain
    }

    /// Starts receiving what `filter` matches. No two filters of a domain may be equal.
    pub fn add_filter(&mut self, filter: Filter) -> Result<Cookie, Error> {
        static NEXT_COOKIE: AtomicU64 = AtomicU64::new(0);
        if self.receive.capacity == 0 {
            return Err(Error::Invalid("a filter needs a receive ring".into()));
        }
        self.registration.add(&filter)?;
        self.receive.admission.subscribe(&filter, true);
        let cookie = Cookie(NEXT_COOKIE.fetch_add(1, Ordering::Relaxed));
        self.filters.insert(cookie, filter);
        Ok(cookie)
    }

    /// Removes a filter. Frames that it has already matched may still be reported.
    pub fn remove_filter(&mut self, cookie: Cookie) -> Result<(), Error> {
        let filter = self.filters.remove(&cookie).ok_or(Error::UnknownCookie)?;
        self.receive.admission.subscribe(&filter, false);
        self.registration.remove(&filter)
    }

    /// Stages a buffer for receiving.
    #[inline]
    pub fn receive_init(&mut self, buffer: Buffer) -> Result<(), Refused> {
        if !buffer.is_from(self.domain().memory()) {
            return Err(Refused { buffer, reason: Refusal::ForeignMemory });
        }
        if self.receive_space() == 0 {
            return Err(Refused { buffer, reason: Refusal::Full });
        }
        self.receive.buffers.push_back(buffer);
        Ok(())
    }

    /// Submits the staged buffers, however few. They are filled in this order.
    #[inline]
    pub fn receive_push(&mut self) {
        let staged = self.receive.buffers.len() - self.receive.pushed;
        if staged > 0 {
            self.receive.pushed += staged;
            self.port.post(&mut self.receive, staged);
        }
    }

    /// Stages a buffer and pushes.
    #[inline]
    pub fn receive_post(&mut self, buffer: Buffer) -> Result<(), Refused> {
        self.receive_init(buffer).map(|()| self.receive_push())
    }

    /// How many buffers the receive ring holds when full.
    pub fn receive_capacity(&self) -> usize {
        self.receive.capacity
    }

    /// How many buffers are staged or pushed, and not yet reported.
    #[inline]
    pub fn receive_fill_level(&self) -> usize {
        self.receive.buffers.len()
    }

    /// How many more buffers the receive ring takes.
    #[inline]
    pub fn receive_space(&self) -> usize {
        self.receive.capacity - self.receive_fill_level()
    }

    /// How far into its buffer's storage a received frame starts. The prefix is free for the
    /// caller's use, such as for an outer header.
    pub fn receive_prefix_len(&self) -> usize {
        PREFIX_BYTES
    }

    /// The most bytes of a frame that one buffer receives.
    pub fn receive_buffer_len(&self) -> usize {
        self.domain().memory().buffer_bytes() - PREFIX_BYTES
    }

    /// Stages a buffer's contents as one frame. Checksums are the caller's to fill in.
    #[inline]
    pub fn transmit_init(&mut self, buffer: Buffer) -> Result<(), Refused> {
        if let Err(reason) = self.transmit.check(slice::from_ref(&buffer)) {
            return Err(Refused { buffer, reason });
        }
        self.stage(iter::once(buffer));
        Ok(())
    }

    /// Stages the contents of several buffers as one frame, whose headers are in the first.
    /// Empties `frame`, or leaves it as it was.
    pub fn transmitv_init(&mut self, frame: &mut Vec<Buffer>) -> Result<(), Refusal> {
        self.transmit.check(frame).map(|()| self.stage(frame.drain(..)))
    }

    /// Starts sending the staged frames. Polling sends any that the kernel does not take at once.
    pub fn transmit_push(&mut self) {
        if self.transmit.pushed < self.transmit.entries.len() {
            self.transmit.pushed = self.transmit.entries.len();
            self.port.send(&mut self.transmit);
        }
    }

    /// Stages a frame and pushes.
    #[inline]
    pub fn transmit(&mut self, buffer: Buffer) -> Result<(), Refused> {
        self.transmit_init(buffer).map(|()| self.transmit_push())
    }

    /// Stages a frame of several buffers and pushes.
    pub fn transmitv(&mut self, frame: &mut Vec<Buffer>) -> Result<(), Refusal> {
        self.transmitv_init(frame).map(|()| self.transmit_push())
    }

    /// Takes back, in the order of sending, the buffers of `bundle` and of any earlier bundle
    /// that was not unbundled. Those that the iterator does not yield are freed.
    pub fn unbundle(&mut self, bundle: Bundle) -> impl ExactSizeIterator<Item = Buffer> {
        self.transmit.unbundle(bundle)
    }

    /// How many buffers the transmit ring holds when full.
    pub fn transmit_capacity(&self) -> usize {
        self.transmit.capacity
    }

    /// How many buffers were staged and are not yet unbundled.
    #[inline]
    pub fn transmit_fill_level(&self) -> usize {
        self.transmit.entries.len()
    }

    /// How many more buffers the transmit ring takes.
    #[inline]
    pub fn transmit_space(&self) -> usize {
        self.transmit.capacity - self.transmit_fill_level()
    }

    /// How many pushed buffers the kernel has yet to take. Only polling offers them again; those
    /// that it has taken leave by themselves.
    pub fn transmit_backlog(&mut self) -> usize {
        let TransmitRing { finished, submitted, pushed, .. } = self.transmit;
        // Frames that failed with their interface are finished, though never taken.
        pushed - submitted + self.port.untaken().min(submitted - finished)
    }

    /// The most buffers in a frame that is sent: 8, or 1 where the kernel or the driver cannot
    /// gather them.
    pub fn max_frame_buffers(&self) -> usize {
        self.transmit.rules.frame_buffers
    }

    /// Appends the events of all finished sends and of up to `frames` arrived frames, and returns
    /// how many events that made.
    pub fn poll(&mut self, events: &mut Vec<Event>, frames: usize) -> usize {
        let before = events.len();
        self.advance_sends();
        self.transmit.report(events);
        if self.receive.capacity > 0 {
            self.port.receive(&mut self.receive, events, frames);
        }
        events.len() - before
    }

    /// Prepares the descriptor to become readable when a poll may find something. Returns false
    /// if events are already waiting, in which case poll instead of sleeping.
    pub fn prime(&mut self) -> io::Result<bool> {
        self.alarm.watch(&*self.port)?;
        let sending = self.advance_sends();
        self.alarm.expect_completions(sending, self.transmit.sent + self.transmit.failed)?;
        Ok(!self.transmit.has_report() && !self.port.holds_frame())
    }

    /// Makes the descriptor readable, and ends a [`wait`](Self::wait), also while `other` is
    /// readable. This lasts until `other` is closed.
    pub fn watch(&mut self, other: impl AsFd) -> io::Result<()> {
        self.alarm.add(other.as_fd())
    }

    /// Sleeps until a poll may find something. Returns false if `timeout` passed or a signal came
    /// first.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<bool> {
        Ok(!self.prime()? || self.alarm.wait(timeout)?)
    }

    /// The numbers of frames so far. Asks the kernel, so it is not for every turn of a loop.
    pub fn counters(&mut self) -> Counters {
        Counters {
            dropped: self.receive.counters.dropped + self.port.dropped(),
            sent: self.transmit.sent,
            send_failed: self.transmit.failed,
            ..self.receive.counters
        }
    }

    #[inline]
    fn stage(&mut self, frame: impl ExactSizeIterator<Item = Buffer>) {
        let idle = self.transmit.finished == self.transmit.entries.len();
        self.transmit.stage(frame);
        if self.push_on_empty && idle {
            self.transmit_push();
        }
    }

    /// Returns whether pushed frames are still on their way.
    #[inline]
    fn advance_sends(&mut self) -> bool {
        if self.transmit.finished < self.transmit.pushed {
            self.port.send(&mut self.transmit);
            self.port.reap(&mut self.transmit);
        }
        self.transmit.finished < self.transmit.pushed
    }
}

impl AsFd for Vi {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}

impl fmt::Debug for Vi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Vi({} of {:?})", self.registration.slot, self.domain())
    }
}

impl Drop for Vi {
    fn drop(&mut self) {
        for filter in self.filters.values() {
            let _ = self.registration.remove(filter);
        }
        let deadline = Instant::now() + LINGER;
        while self.advance_sends() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        // The kernel may yet read these, so they are freed only with the domain.
        let unfinished = self.transmit.finished..self.transmit.submitted;
        if let Some(card) = self.registration.domain.card() {
            card.keep(self.transmit.entries.drain(unfinished).map(|entry| entry.buffer));
        }
    }
}

//! One socket: the system calls around its [`Receiver`] and [`Outbox`], and its end.

mod backpressure;
mod moving;
mod read;
#[cfg(test)]
mod simulation;
mod tls;

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use longbus_memory::Gather;
use longbus_reactor::Interest;
use longbus_target::auth::tls::Session;
use longbus_target::transport::{Cx, QueueId, Request};
use longbus_wire::Completion;

use self::backpressure::Backpressure;
use crate::group::Counters;
use crate::options::Options;
use crate::receive::Receiver;
use crate::send::{ATOMIC_UNIT_BYTES, Outbox, SEND_BYTES};
use crate::turns::Turn;

/// How long a termination request is given to reach the host. Closing a socket with unread data
/// resets it, which could discard the request on its way.
const LINGER: Duration = Duration::from_secs(2);
/// More than one command can add to the outbox besides its data: padded headers and digests.
const HEADER_BYTES_PER_COMMAND: usize = 320;

pub(crate) struct Connection {
    socket: TcpStream,
    tls: Option<Box<Session>>,
    queue: QueueId,
    options: Options,
    receiver: Receiver,
    outbox: Outbox,
    /// The socket is full, and is watched for room.
    blocked: bool,
    backpressure: Backpressure,
    pub turn: Turn,
    /// How much another target left unsent, data included; or room for a PDU that was copied.
    inherited_bytes: usize,
    /// A termination request is in the outbox or sent, and the host has not hung up.
    lingering: bool,
    /// When the core had the queue removed.
    closed_at: Option<Duration>,
}

impl Connection {
    pub fn new(
        socket: TcpStream,
        tls: Option<Box<Session>>,
        queue: QueueId,
        options: Options,
    ) -> Self {
        Self {
            socket,
            tls,
            queue,
            options,
            receiver: Receiver::new(queue, options.capsule_limit()),
            outbox: Outbox::new(options.success_flag),
            blocked: false,
            backpressure: Backpressure::default(),
            turn: Turn::new(),
            inherited_bytes: 0,
            lingering: false,
            closed_at: None,
        }
    }

    pub fn fetch(&mut self, cx: &mut Cx<'_>, request: Request) {
        self.receiver.ask(cx, &mut self.outbox, request);
    }

    #[inline]
    pub fn respond(&mut self, cx: &mut Cx<'_>, request: Request, completion: &Completion) {
        self.outbox.respond(cx, request, completion);
    }

    /// Sends what is new, unless the socket is known to be full.
    pub fn send(&mut self, cx: &mut Cx<'_>, counters: &mut Counters) {
        if !self.blocked {
            self.send_all(cx, counters);
        }
        // A response that carries no data has left its queue, so the core cannot count it.
        let commands = self.outbox.data_pdus() + usize::from(self.options.queue_depth);
        let limit = commands * HEADER_BYTES_PER_COMMAND + ATOMIC_UNIT_BYTES;
        if self.outbox.header_bytes() > limit + self.inherited_bytes {
            cx.disconnect_with_error(self.queue, &"it sends commands but reads no responses");
        }
    }

    /// Sends until the outbox is empty or the socket is full.
    pub fn send_all(&mut self, cx: &mut Cx<'_>, counters: &mut Counters) {
        if self.outbox.is_empty() && !self.blocked || cx.queue(self.queue).has_moved() {
            return;
        }
        let before = counters.sent_bytes;
        let sent = if self.tls.is_some() {
            self.send_records(cx, counters)
        } else {
            self.send_plain(cx, counters)
        };
        self.turn.sent(counters.sent_bytes - before);
        if !matches!(sent, Ok(true)) {
            self.outbox.stop_waiting(cx);
        }
        let drained = match sent {
            Ok(drained) => drained,
            Err(error) => return self.lost(cx, Some(error)),
        };
        self.backpressure.note_progress();
        if self.blocked == drained {
            if drained {
                self.repeat_set_aside(cx);
            }
            self.blocked = !self.blocked;
            let interest = if self.blocked { Interest::BOTH } else { Interest::READ };
            if let Err(error) = cx.modify(&self.socket, self.queue.index(), interest) {
                self.lost(cx, Some(error));
            }
        }
        if self.lingering && drained && self.outbox.is_empty() {
            // If this fails, the host has hung up, and the next read says so.
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// Returns whether the socket took all that could be sent.
    #[inline]
    fn send_plain(&mut self, cx: &mut Cx<'_>, counters: &mut Counters) -> io::Result<bool> {
        #[cfg(test)]
        if let Some(drained) = self.send_ration(cx) {
            return drained;
        }
        let turn_ends_at = counters.sent_bytes + self.turn.send_limit();
        while !self.outbox.is_empty() {
            // The socket still has room, so it is ready again once the others have had their turn.
            let left = turn_ends_at.saturating_sub(counters.sent_bytes);
            if left == 0 {
                return Ok(false);
            }
            self.outbox.lock(cx, usize::try_from(left).unwrap_or(SEND_BYTES).min(SEND_BYTES));
            if self.outbox.waits_for_write() {
                break;
            }
            let mut gather = Gather::default();
            self.outbox.gather(cx, &mut gather);
            let offered = gather.bytes();
            let result = gather.send(&self.socket);
            let sent = *result.as_ref().unwrap_or(&0);
            counters.sends += 1;
            counters.sent_bytes += sent as u64;
            self.outbox.unlock(cx, sent);
            match result {
                Err(error) if !is_transient(&error) => return Err(error),
                _ if sent < offered => return Ok(false),
                _ => {}
            }
        }
        Ok(true)
    }

    /// Whether it has to be [sent](Self::send) to again although the socket announces nothing.
    #[inline]
    pub fn waits_for_write(&self) -> bool {
        self.outbox.waits_for_write()
    }

    /// The socket has ended or failed.
    fn lost(&mut self, cx: &mut Cx<'_>, error: Option<io::Error>) {
        self.lingering = false;
        // Hosts that close a socket with data in flight reset it, as a matter of course.
        let ordinary = [ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
        match error.filter(|error| !ordinary.contains(&error.kind())) {
            Some(error) => cx.disconnect_with_error(self.queue, &error),
            None => cx.disconnect(self.queue),
        }
    }

    /// The core is removing the queue. What the socket still takes is sent.
    pub fn close(&mut self, cx: &mut Cx<'_>, counters: &mut Counters) {
        self.closed_at = Some(cx.clock());
        self.receiver.abandon(cx);
        self.turn.lift_limit();
        self.send_all(cx, counters);
    }

    #[inline]
    pub fn is_finished(&self, cx: &Cx<'_>) -> bool {
        self.closed_at.is_some_and(|since| !self.lingering || cx.clock() >= since + LINGER)
    }

    pub fn release(mut self, cx: &mut Cx<'_>) {
        self.outbox.abandon(cx);
        self.backpressure.aside.take().into_iter().flatten().for_each(|request| cx.free(request));
        // A child process may hold a copy of the descriptor, which would keep it watched.
        let _ = cx.deregister(&self.socket);
        cx.removed(self.queue);
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

//! The connections of one I/O thread.

use std::any::Any;
use std::io;

use longbus_memory::Buffer;
use longbus_reactor::{Event, Interest};
use longbus_target::auth::tls::Acceptor;
use longbus_target::transport::{self, Cx, Leaving, Moved, QueueId, Request};
use longbus_wire::Completion;
use serde::Serialize;
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::handshake::{Accepted, Handshakes};
use crate::options::Options;
use crate::turns::Round;

/// Large enough for a batch, and small enough to stay in the CPU's second-level cache.
const RECEIVE_BYTES: usize = 256 << 10;

/// After this many events in a row, a connection is taken to have all the traffic.
const STREAK: u32 = 8;
/// How often that one is read between two looks at the others.
const READS_PER_POLL: usize = 8;

pub(crate) struct Group {
    options: Options,
    /// By queue index.
    connections: Vec<Option<Connection>>,
    /// The queues that have no connection yet.
    handshakes: Handshakes,
    /// Every connection receives into this, so an idle one has no buffer of its own.
    receive_buffer: Buffer,
    /// Connections that have something new to send, or that wait for a write to end.
    unsent: Vec<u32>,
    counters: Counters,
    round: Round,
    /// The connection that last had something to read, and how many times in a row it was that one.
    streak: (u32, u32),
}

/// System calls and the bytes that they moved.
#[derive(Default, Serialize)]
pub(crate) struct Counters {
    pub receives: u64,
    pub received_bytes: u64,
    pub sends: u64,
    pub sent_bytes: u64,
}

impl Group {
    pub fn new(options: Options) -> io::Result<Self> {
        Ok(Self {
            options,
            connections: Vec::new(),
            handshakes: Handshakes::default(),
            receive_buffer: Buffer::new(RECEIVE_BYTES)?,
            unsent: Vec::new(),
            counters: Counters::default(),
            round: Round::default(),
            streak: (0, 0),
        })
    }

    /// A connection that is about to have something to send.
    #[inline]
    fn sender(&mut self, queue: QueueId) -> &mut Connection {
        if self.unsent.last() != Some(&queue.index()) {
            self.unsent.push(queue.index());
        }
        let connection = self.connections[queue.index() as usize].as_mut();
        connection.expect("the core calls only about queues that it has not removed")
    }

    fn place(&mut self, queue: QueueId) -> &mut Option<Connection> {
        let index = queue.index() as usize;
        self.connections.resize_with(self.connections.len().max(index + 1), || None);
        &mut self.connections[index]
    }

    fn drop_if_finished(&mut self, cx: &mut Cx<'_>, index: usize) {
        if let Some(connection) = self.connections[index].take_if(|it| it.is_finished(cx)) {
            connection.release(cx);
        }
    }
}

impl transport::Group for Group {
    fn add(
        &mut self,
        cx: &mut Cx<'_>,
        queue: QueueId,
        new: transport::Connection,
    ) -> io::Result<()> {
        let Accepted { socket, tls } =
            *new.state.downcast().map_err(|_| io::ErrorKind::InvalidInput)?;
        cx.register(&socket, queue.index(), Interest::READ)?;
        let options = self.options;
        let place = self.place(queue);
        match tls {
            true => self.handshakes.wait(queue, socket, Acceptor::default()),
            false => *place = Some(Connection::new(socket, None, queue, options)),
        }
        Ok(())
    }

    fn offloaded(&mut self, cx: &mut Cx<'_>, queue: QueueId, result: Box<dyn Any + Send>) {
        if let Some((socket, session)) = self.handshakes.stepped(cx, queue, result) {
            let connection = Connection::new(socket, Some(Box::new(session)), queue, self.options);
            self.connections[queue.index() as usize] = Some(connection);
        }
    }

    fn remove(&mut self, cx: &mut Cx<'_>, queue: QueueId) {
        let index = queue.index() as usize;
        match &mut self.connections[index] {
            Some(connection) => connection.close(cx, &mut self.counters),
            None => self.handshakes.remove(cx, queue),
        }
        // One that lingers may have a read that waits for a write.
        self.unsent.push(queue.index());
        self.drop_if_finished(cx, index);
    }

    fn ready(&mut self, cx: &mut Cx<'_>, token: u32, event: Event) {
        let Some(Some(connection)) = self.connections.get_mut(token as usize) else {
            return self.handshakes.ready(cx, token);
        };
        if !self.round.begin_turn(token, &mut connection.turn) {
            return;
        }
        if event.writable {
            connection.send_all(cx, &mut self.counters);
            self.unsent.extend(connection.waits_for_write().then_some(token));
        }
        if event.readable {
            connection.receive(cx, &mut self.receive_buffer, &mut self.counters);
            self.unsent.push(token);
            let (last, times) = self.streak;
            self.streak = (token, if last == token { times.saturating_add(1) } else { 1 });
        }
        self.drop_if_finished(cx, token as usize);
    }

    fn fetch_data(&mut self, cx: &mut Cx<'_>, request: Request) {
        self.sender(request.queue()).fetch(cx, request);
    }

    fn respond(&mut self, cx: &mut Cx<'_>, request: Request, completion: Completion) {
        self.sender(request.queue()).respond(cx, request, &completion);
    }

    fn flush(&mut self, cx: &mut Cx<'_>) {
        self.unsent.retain(|&index| {
            self.connections[index as usize].as_mut().is_some_and(|connection| {
                connection.send(cx, &mut self.counters);
                connection.waits_for_write()
            })
        });
        if self.unsent.len() > 1 {
            self.unsent.sort_unstable();
            self.unsent.dedup();
        }
    }

    /// While one connection has all the traffic, reading it finds its next command a system call
    /// sooner than waiting to be told.
    fn poll(&mut self, cx: &mut Cx<'_>) -> bool {
        self.round.next(&mut self.connections, |connection| &mut connection.turn);
        let (token, times) = self.streak;
        let busiest = self.connections.get_mut(token as usize).and_then(Option::as_mut);
        let Some(connection) = busiest.filter(|_| times >= STREAK && cx.is_spinning()) else {
            return false;
        };
        if !self.round.begin_turn(token, &mut connection.turn) {
            return false;
        }
        let buffer = &mut self.receive_buffer;
        let counters = &mut self.counters;
        let found = (0..READS_PER_POLL).any(|_| connection.receive(cx, buffer, counters));
        if found {
            self.unsent.push(token);
            self.drop_if_finished(cx, token as usize);
        }
        found
    }

    fn catch_up(&mut self, cx: &mut Cx<'_>, queue: QueueId) {
        let Some(connection) = &mut self.connections[queue.index() as usize] else { return };
        connection.receive_all(cx, &mut self.receive_buffer, &mut self.counters);
        self.unsent.push(queue.index());
        self.drop_if_finished(cx, queue.index() as usize);
    }

    fn tick(&mut self, cx: &mut Cx<'_>) {
        self.connections.iter_mut().flatten().for_each(Connection::forget_inherited);
        for index in 0..self.connections.len() {
            self.drop_if_finished(cx, index);
        }
    }

    fn reclaim(&mut self, cx: &mut Cx<'_>) {
        self.connections.iter_mut().flatten().for_each(|connection| connection.reclaim(cx));
    }

    fn save(&self, cx: &Cx<'_>, queue: QueueId) -> io::Result<Option<Leaving>> {
        self.connections[queue.index() as usize].as_ref().map_or(Ok(None), |it| it.save(cx))
    }

    fn restore(&mut self, cx: &mut Cx<'_>, queue: QueueId, moved: Moved) -> io::Result<()> {
        *self.place(queue) = Some(Connection::restore(cx, queue, moved, self.options)?);
        Ok(())
    }

    fn statistics(&self) -> Value {
        json!(self.counters)
    }
}

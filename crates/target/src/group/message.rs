//! What other threads ask of a poll group.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use longbus_auth::dhchap::Responder;
use longbus_block::Inquiry;
use longbus_memory::Buffers;
use longbus_wire::Status;
use uuid::Uuid;

use super::{Member, Order, Outcome, PollGroup, Statistics, small};
use crate::model::{Barrier, Driver, Namespace, Port};
use crate::transport::{Connection, Cx, Listener, QueueId, RequestId};

/// A barrier is declared last, and so dropped after what it stands for.
pub(crate) enum Message {
    Listen(Arc<Port>, Box<dyn Listener>),
    Adopt(Arc<Port>, Connection),
    Close(QueueId, Option<Barrier>),
    StopAccepting(Arc<Port>, Barrier),
    /// Close a port's queues.
    ClosePort(Arc<Port>, Barrier),
    DestroyTransport(Arc<Driver>, Barrier),
    /// The size of these namespaces, or who may use them, has changed.
    Refresh(Vec<Arc<Namespace>>, Barrier),
    /// Stop the commands of these hosts.
    AbortHosts(Arc<Namespace>, Vec<Uuid>, Barrier),
    /// Finish the changes to this range that have begun.
    Quiesce(Arc<Namespace>, Range<u64>, Barrier),
    /// Reply whether any command conflicts with another server's changes.
    Inquire(Arc<Namespace>, Arc<Inquiry>, mpsc::Sender<bool>),
    /// What a request waited for has been done.
    Resume(RequestId, Outcome),
    /// A handler has ended its call, and gives the buffers back.
    Handled(RequestId, Buffers, Result<u64, Status>),
    /// Blocked requests may be able to run.
    Retry,
    /// Requests of some group wait for the pool.
    Reclaim,
    /// An asynchronous event is due on this admin queue.
    Notify(QueueId),
    /// Abort a command of `queue` for the request `abort` of `group`.
    Abort {
        queue: QueueId,
        cid: u16,
        group: usize,
        abort: RequestId,
    },
    AbortEnded {
        abort: RequestId,
        aborted: bool,
    },
    /// The handshake thread has dealt with this Authentication Send.
    Authenticated(RequestId, Box<Responder>),
    /// It has done a transport's job.
    Offloaded(QueueId, Box<dyn Any + Send>),
    Statistics(mpsc::Sender<Statistics>),
    Handover(Order),
    /// Take no more connections or commands, and answer those in flight.
    Drain(Barrier),
    /// Close every queue, and end.
    Stop(Barrier),
}

impl PollGroup {
    pub(super) fn read_mail(&mut self) {
        while let Some(message) = self.inbox.as_ref().and_then(|inbox| inbox.try_recv().ok()) {
            if let Some(message) = self.unless_postponed(message) {
                self.obey(message);
            }
        }
    }

    pub(super) fn obey(&mut self, message: Message) {
        let core = &mut self.core;
        match message {
            Message::Listen(port, listener) => self.acceptor.add(core, port, listener),
            Message::Adopt(port, connection) => {
                let peer = connection.peer;
                if let Err(error) = self.adopt(port, connection) {
                    self.core.warn(format_args!("refused {peer}: {error}"));
                }
            }
            Message::Close(queue, barrier) => core.close_for(queue, barrier),
            Message::StopAccepting(port, _barrier) => self.acceptor.remove(core, &port),
            Message::ClosePort(port, barrier) => {
                let reason = "its listener was closed";
                core.close_where(
                    |queue| Arc::ptr_eq(&queue.port, &port),
                    Some(&reason),
                    Some(&barrier),
                );
            }
            Message::DestroyTransport(driver, _barrier) => {
                let in_use =
                    core.queues.iter().any(|(_, one)| Arc::ptr_eq(&one.port.driver, &driver));
                self.members.retain(|_, member| in_use || !Arc::ptr_eq(&member.driver, &driver));
                drop(driver);
            }
            Message::Refresh(namespaces, barrier) => {
                namespaces.into_iter().for_each(|namespace| core.refresh(&namespace, &barrier));
            }
            Message::AbortHosts(namespace, hosts, barrier) => {
                core.abort_hosts(&namespace, &hosts, &barrier)
            }
            Message::Quiesce(namespace, range, barrier) => {
                core.quiesce(&namespace, &range, &barrier)
            }
            Message::Inquire(namespace, inquiry, reply) => {
                _ = reply.send(self.inquire(&namespace, &inquiry));
            }
            Message::Resume(request, outcome) => core.resume(request, outcome),
            Message::Handled(request, data, result) => core.handled(request, data, result),
            Message::Retry => core.retry_blocked(),
            Message::Reclaim => {
                if core.start_reclaiming() {
                    self.each_member(|group, cx| group.reclaim(cx));
                }
            }
            Message::Notify(queue) => core.report_events(queue),
            Message::Abort { queue, cid, group, abort } => {
                core.abort_victim(queue, cid, group, abort)
            }
            Message::AbortEnded { abort, aborted } => core.abort_ended(abort, aborted),
            Message::Authenticated(id, responder) => core.authentication_sent(id, responder),
            Message::Offloaded(queue, result) => {
                if let Some(member) =
                    core.find_queue(queue).filter(|it| it.is_open()).map(|it| it.member)
                {
                    self.members[member as usize].group.offloaded(
                        &mut Cx { core, member },
                        queue,
                        result,
                    );
                }
            }
            Message::Statistics(reply) => drop(reply.send(self.statistics())),
            Message::Drain(barrier) => {
                self.acceptor.clear(core);
                core.draining = true;
                self.draining.push((core.clock.now(), barrier));
            }
            Message::Handover(order) => self.carry_out(order),
            Message::Stop(barrier) => {
                if core.paused {
                    self.abandon_pause();
                }
                self.stopping.push(barrier);
            }
        }
    }

    fn adopt(&mut self, port: Arc<Port>, connection: Connection) -> io::Result<()> {
        let member = self.member_for(&port.driver).inspect_err(|_| {
            self.core.shared.groups[self.core.index].connections.fetch_sub(1, Ordering::Relaxed);
        })?;
        let queue = self.core.open_queue(member, port, connection.peer, connection.local);
        let cx = &mut Cx { core: &mut self.core, member };
        let added = self.members[member as usize].group.add(cx, queue, connection);
        added.inspect_err(|_| self.core.detach(queue))
    }

    pub(super) fn member_for(&mut self, driver: &Arc<Driver>) -> io::Result<u32> {
        let found = self.members.iter().find(|(_, member)| Arc::ptr_eq(&member.driver, driver));
        if let Some((index, _)) = found {
            return Ok(small(index));
        }
        let member = small(self.members.vacant_key());
        let group = driver.transport.group(&mut Cx { core: &mut self.core, member })?;
        self.members.insert(Member { group, driver: driver.clone() });
        Ok(member)
    }
}

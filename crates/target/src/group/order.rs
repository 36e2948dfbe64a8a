//! What a poll group is sent.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::handover::format;
use crate::model::{Barrier, Controller, Driver, Message, Port};
use crate::statistics::Statistics;
use crate::transport::{Connection, Listener, Transport};

/// The mailboxes of all of a target's groups.
pub(crate) type Mailboxes = Arc<[longbus_reactor::Mailbox<Mail>]>;

type Reply<T> = mpsc::Sender<io::Result<T>>;

/// Both kinds share a mailbox, so that they arrive in the order that they were sent.
pub(crate) enum Mail {
    /// About queues, requests and namespaces.
    Message(Message),
    Order(Order),
}

/// About the group itself, its listeners and its transports. A barrier is declared last, and so
/// dropped after what it stands for.
pub(crate) enum Order {
    Listen(Endpoint, Box<dyn Listener>),
    Adopt(Endpoint, Connection),
    StopAccepting(Arc<Port>, Barrier),
    /// Close a port's queues.
    ClosePort(Arc<Port>, Barrier),
    DestroyTransport(Arc<Driver>, Barrier),
    Statistics(mpsc::Sender<Statistics>),
    Handover(HandoverStep),
    /// Take no more connections or commands, and answer those in flight.
    Drain(Barrier),
    /// Close every queue, and end.
    Stop(Barrier),
}

pub(crate) enum HandoverStep {
    SavePorts(Reply<Vec<(Arc<Port>, Option<OwnedFd>)>>),
    /// Hold the barrier until no command is half done.
    Pause(Barrier),
    /// Name where each of those is.
    ListBusy(mpsc::Sender<String>),
    Save(Reply<(format::Group, Vec<OwnedFd>)>),
    /// With the clock that their ages count back from.
    Restore(Vec<SavedQueue>, Duration, Reply<()>),
    Resume,
}

/// A port, and the transport that serves its connections.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub port: Arc<Port>,
    pub transport: Arc<dyn Transport>,
}

/// Another target's queue, with what it refers to in this one.
pub(crate) struct SavedQueue {
    pub queue: format::Queue,
    pub endpoint: Endpoint,
    pub controller: Option<Arc<Controller>>,
    pub descriptor: OwnedFd,
}

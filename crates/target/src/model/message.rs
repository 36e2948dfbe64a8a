//! What other threads tell a poll group about its queues, requests and namespaces.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use longbus_auth::dhchap::Responder;
use longbus_block::Inquiry;
use longbus_memory::Buffers;
use longbus_wire::Status;
use uuid::Uuid;

use super::{Barrier, Namespace};
use crate::handles::{QueueId, RequestId};

/// How a command ended. Its result dwords, if it has any, are in its slot already.
pub(crate) type Outcome = Result<(), Status>;

/// Sends a message to one group. One that has stopped drops it.
pub(crate) type Mailbox = Arc<dyn Fn(Message) + Send + Sync>;

/// A barrier is declared last, and so dropped after what it stands for.
pub(crate) enum Message {
    Close(QueueId, Option<Barrier>),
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
}

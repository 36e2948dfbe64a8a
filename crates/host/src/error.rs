//! What can go wrong.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use longbus_wire::Status;
use longbus_wire::rdma::reject;
use longbus_wire::tcp::Fatal;

/// The result of any call here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text never quotes the target's.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system reported an error.
    #[error(transparent)]
    Io(Arc<io::Error>),
    /// The target closed or reset the connection.
    #[error("the target closed the connection")]
    Closed,
    /// The target took longer than [`Options::timeout`](crate::Options::timeout).
    #[error("the target did not answer within {0:?}")]
    Timeout(Duration),
    /// The target broke the transport's rules.
    #[error("the target broke the NVMe/TCP protocol: {0}")]
    Protocol(Fatal),
    /// The target says that this host broke them.
    #[error("the target ended the connection: {0}")]
    Terminated(Fatal),
    /// An RDMA target refused the connection, for one of the reasons in [`reject`].
    #[error("the target rejected the connection: {}", reject::meaning(*.0))]
    Rejected(u16),
    /// A command completed with this status. The queue is still usable.
    #[error("the target answered: {0}")]
    Status(Status),
    /// The target asks for [`Options::dhchap_key`](crate::Options::dhchap_key).
    #[error("authentication required, and no key was given")]
    NoKey,
    /// DH-HMAC-CHAP failed.
    #[error("authentication failed: {0}")]
    Authentication(longbus_auth::dhchap::Failure),
    /// The TLS handshake failed.
    #[error("no TLS connection: {0}")]
    Tls(Arc<io::Error>),
    /// What the target reports is impossible, or beyond a documented limit.
    #[error("the target {0}")]
    Reply(&'static str),
    /// This library does not implement what is needed.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// The caller asked for something impossible. Nothing was sent.
    #[error("{0}")]
    Argument(&'static str),
    /// The queue has no free slot. Nothing was sent.
    #[error("the queue is full")]
    QueueFull,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match error.kind() {
            BrokenPipe | ConnectionReset => Self::Closed,
            _ => Self::Io(Arc::new(error)),
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<Fatal> for Error {
    fn from(fatal: Fatal) -> Self {
        Self::Protocol(fatal)
    }
}

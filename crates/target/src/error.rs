//! Why a control call failed.

use std::io;
use std::time::Duration;

use longbus_wire::Address;

/// A control call failed, and changed nothing. Its text names the object, cause and remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or option cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// This object does not exist.
    #[error("there is no {0}")]
    NotFound(String),
    /// This object exists already.
    #[error("there is already a {0}")]
    Exists(String),
    /// A transport vetoed the change.
    #[error("transport {transport} refuses: {reason}")]
    #[non_exhaustive]
    Vetoed {
        /// The transport's name.
        transport: String,
        /// Its reason.
        reason: String,
    },
    /// An address cannot be listened on.
    #[error("cannot listen on {address}: {}", listen_advice(.cause))]
    #[non_exhaustive]
    Listen {
        /// The address.
        address: Address,
        /// What the transport said.
        cause: io::Error,
    },
    /// A thread, a descriptor or memory could not be had.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Commands did not end in time for a hand-over.
    #[error("{0}; try again once it answers")]
    Stuck(String),
    /// A shutdown gave up at [its deadline](crate::Options::shutdown_timeout).
    #[error(
        "gave up waiting for {left} after {timeout:?}; writes that no host had flushed may be lost"
    )]
    #[non_exhaustive]
    Unfinished {
        /// What had not answered.
        left: String,
        /// How long it was given.
        timeout: Duration,
    },
    /// A disk could not be flushed at shutdown.
    #[error("cannot flush {disk}: {cause}; writes that no host had flushed may be lost")]
    #[non_exhaustive]
    Flush {
        /// The disk's description.
        disk: String,
        /// What its backend said.
        cause: longbus_block::Error,
    },
}

impl Error {
    pub(crate) fn system(action: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action: action.to_owned(), cause }
    }
}

fn listen_advice(cause: &io::Error) -> String {
    match (cause.kind(), cause.raw_os_error()) {
        (io::ErrorKind::AddrInUse, Some(_)) => {
            "the port is in use; stop the program that has it, or choose another port".into()
        }
        (io::ErrorKind::AddrNotAvailable, Some(_)) => {
            "this machine has no such address; choose one that `ip address` shows".into()
        }
        (io::ErrorKind::PermissionDenied, Some(_)) => {
            "permission denied; choose a port from 1024 up".into()
        }
        _ => cause.to_string(),
    }
}

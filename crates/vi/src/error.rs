//! Failures of setting up, and refusals by a ring.

use std::io;

use crate::{Buffer, Filter};

/// Why a domain, a virtual interface or a filter could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is not that of an interface in this network namespace.
    #[error("there is no interface {0:?}; `ip link` lists them")]
    NoInterface(String),
    /// The interface is administratively down.
    #[error("interface {0:?} is down; bring it up with `ip link set`")]
    Down(String),
    /// The process lacks a privilege.
    #[error(
        "{action} needs {needs}; run as root, or grant the program \
         `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep`"
    )]
    #[non_exhaustive]
    Capability {
        /// What was being done.
        action: &'static str,
        /// The capabilities that allow it.
        needs: &'static str,
    },
    /// Another domain, socket or XDP program holds this part of the interface.
    #[error("{0} is in use; stop its user, or give each process a macvlan of its own")]
    InUse(String),
    /// Some virtual interface of the domain already has this filter.
    #[error("the filter {0} is already set")]
    DuplicateFilter(Filter),
    /// The cookie is not that of a filter of this virtual interface.
    #[error("this virtual interface has no filter with that cookie")]
    UnknownCookie,
    /// The card's queues could not be stocked from the domain's memory.
    #[error("stocking the card's queues needs {0} free buffers; give the domain more memory")]
    OutOfBuffers(usize),
    /// An argument is malformed or passes a limit.
    #[error("{0}")]
    Invalid(String),
    /// A system call failed.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
}

/// Turns a system call's failure into an [`Error`].
pub(crate) trait During<T>: Sized {
    fn during(self, action: &'static str) -> Result<T, Error>;

    /// As `during`, for a call that is refused without the capabilities in `needs`.
    fn privileged(self, action: &'static str, needs: &'static str) -> Result<T, Error> {
        self.during(action).map_err(|error| match error.errno() {
            Some(libc::EPERM) => Error::Capability { action, needs },
            _ => error,
        })
    }
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}

impl Error {
    pub(crate) fn errno(&self) -> Option<i32> {
        match self {
            Self::System { cause, .. } => cause.raw_os_error(),
            _ => None,
        }
    }
}

/// Why a ring did not take a buffer.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The ring has no space, or is absent.
    #[error("the ring is full or absent")]
    Full,
    /// The buffer is not from the domain's memory.
    #[error("the buffer is not from the domain's memory")]
    ForeignMemory,
    /// A buffer is empty, or the first is shorter than an Ethernet header.
    #[error("a buffer is empty, or the first is shorter than an Ethernet header")]
    TooShort,
    /// The frame is longer than the interface's MTU allows.
    #[error("the frame is longer than the interface's MTU allows")]
    TooLong,
    /// The frame has more than [`Vi::max_frame_buffers`](crate::Vi::max_frame_buffers).
    #[error("the frame has too many buffers")]
    TooManyBuffers,
    /// [`ViOptions::tcp_udp_only`](crate::ViOptions::tcp_udp_only) forbids the frame.
    #[error("the frame is neither TCP nor UDP")]
    NotTcpOrUdp,
}

/// A buffer that a ring did not take.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Refused {
    /// The buffer, unchanged.
    pub buffer: Buffer,
    /// Why it was refused.
    pub reason: Refusal,
}

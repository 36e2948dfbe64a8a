//! A connection on its way to another target.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Request, RequestId};
use crate::handover::{decode, encode};

/// What [`Group::save`](super::Group::save) makes of a connection.
#[derive(Debug)]
#[non_exhaustive]
pub struct Leaving {
    /// Each request that is being fetched, with how much of its data has come.
    pub fetching: Vec<(RequestId, usize)>,
    /// [Repeatable](super::Cx::is_repeatable) requests of whose response nothing was sent, or is
    /// in the state. The other target runs them again, so their data need not travel.
    pub repeated: Vec<RequestId>,
    pub(crate) descriptor: OwnedFd,
    pub(crate) state: Vec<u8>,
}

impl Leaving {
    /// Copies the connection's descriptor and `state`, which holds every other unsent response.
    /// The state is a stored format: later releases of the transport must read it.
    pub fn new(descriptor: impl AsFd, state: &impl Serialize) -> io::Result<Self> {
        let descriptor = descriptor.as_fd().try_clone_to_owned()?;
        let state = encode(state, vec![])?;
        Ok(Self { fetching: Vec::new(), repeated: Vec::new(), descriptor, state })
    }
}

/// What [`Group::restore`](super::Group::restore) is given.
#[derive(Debug)]
#[non_exhaustive]
pub struct Moved {
    /// The connection's descriptor.
    pub descriptor: OwnedFd,
    /// The requests of [`Leaving::fetching`], in that order, with the data that had come.
    pub fetching: Vec<Request>,
    pub(crate) state: Vec<u8>,
}

impl Moved {
    /// The state that was saved.
    pub fn state<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode(&self.state)
    }
}

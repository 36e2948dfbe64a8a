//! What passes from a target to the one that takes its place, usually in another process.
//!
//! | Step | The old target | The new one |
//! |---|---|---|
//! | 1 | [`save_ports`](Target::save_ports) | [`pause`](Target::pause), [`restore_ports`](Target::restore_ports), and the calls that make it serve the same |
//! | 2 | [`pause`](Target::pause), [`save`](Target::save) | [`restore`](Target::restore) |
//! | 3 | [`release`](Target::release), [`shutdown`](Target::shutdown) | Once `release` has returned, [`resume`](Target::resume) |
//!
//! Between steps 1 and 2, [`save_ahead`](Target::save_ahead) can give the new one's `restore` most
//! of the state early. [`save_since`](Target::save_since) then takes the place of `save`, and the
//! pause hardly grows with what is idle.
//!
//! Until the new one resumes, either can be shut down and the other resumed. The caller sees to
//! it that they never both run.

mod controller;
pub(crate) mod format;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(doc)]
use crate::Target;

/// It starts every parcel. Later releases read every earlier version.
const VERSION: u32 = 1;

/// State, and the descriptors that it refers to by their order. It may hold hosts' data.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Parcel {
    /// The state, in a versioned format.
    pub bytes: Vec<u8>,
    /// Copies: dropping them closes no connection.
    pub descriptors: Vec<OwnedFd>,
}

/// What a target has [saved ahead](Target::save_ahead).
pub struct Ahead(pub(crate) BTreeMap<String, format::Subsystem>);

impl Parcel {
    /// A parcel from its parts, after they have travelled.
    pub fn new(bytes: Vec<u8>, descriptors: Vec<OwnedFd>) -> Self {
        Self { bytes, descriptors }
    }

    pub(crate) fn pack(state: &impl Serialize, descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        encode(state, VERSION.to_le_bytes().into()).map(|bytes| Self { bytes, descriptors })
    }

    pub(crate) fn state<T: DeserializeOwned>(&self) -> io::Result<T> {
        match self.bytes.split_first_chunk() {
            Some((&version, rest)) if u32::from_le_bytes(version) == VERSION => decode(rest),
            Some((&version, _)) => Err(malformed(format_args!(
                "it has format version {}, and this release reads only version {VERSION}",
                u32::from_le_bytes(version)
            ))),
            None => Err(malformed("it is empty")),
        }
    }
}

/// Appends `state` to `bytes` as CBOR, which names its fields and carries data as it is.
pub(crate) fn encode(state: &impl Serialize, mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    ciborium::into_writer(state, &mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes).map_err(|error| malformed(format_args!("it is damaged: {error}")))
}

pub(crate) fn malformed(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

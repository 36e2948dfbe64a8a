//! The provider that speaks RoCEv2 over UDP sockets.

use std::net::IpAddr;
use std::sync::Arc;

use crate::{Error, Result, provider};

/// Who runs the engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// A thread of its own answers peers while the application is busy elsewhere.
    #[default]
    Background,
    /// It runs only inside calls that post, poll or wait. The caller must poll when a descriptor
    /// is readable or a deadline has passed.
    Caller,
}

/// Settings of the engine. Hardware ignores them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Who runs the engine.
    pub progress: Progress,
    /// Whether to use UDP segmentation and receive offload (GSO and GRO).
    pub offload: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { progress: Progress::default(), offload: true }
    }
}

/// Opens the engine on a local address, which may be a wildcard. An address that this process has
/// open already gives the same device; one whose port 4791 is taken gives [`Error::PortTaken`].
pub fn open(_address: IpAddr, _options: &EngineOptions) -> Result<Arc<dyn provider::Device>> {
    Err(Error::Unsupported("the engine"))
}

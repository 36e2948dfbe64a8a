//! Safe RDMA verbs, on an adapter or on a built-in RoCEv2 engine.

mod attributes;
#[doc(hidden)]
pub mod engine;
mod error;
mod event;
mod flags;
mod path;
#[doc(hidden)]
pub mod provider;

pub use attributes::{
    Capacity, DeviceAttributes, GidEntry, GidKind, LinkLayer, PortAttributes, PortState, Provider,
    QueuePairAttributes, State, Transport,
};
pub use engine::{EngineOptions, Progress};
pub use error::{Error, Rejection, Result};
pub use event::{Event, EventFilter, Notifier};
pub use flags::{Access, Filter, Opcode, SendFlags};
pub use path::{DATAGRAM_QKEY, GRH_BYTES, Gid, Mtu, Parameters, Path, Peer};

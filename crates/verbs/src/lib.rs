//! Safe RDMA verbs, on an adapter or on a built-in RoCEv2 engine.

mod attributes;
mod budget;
mod cm;
mod device;
mod domain;
#[doc(hidden)]
pub mod engine;
mod error;
mod event;
mod exposed;
mod flags;
mod hardware;
mod path;
mod payload;
#[doc(hidden)]
pub mod provider;
mod queue;
mod request;

pub use attributes::{
    Capacity, DeviceAttributes, GidEntry, GidKind, LinkLayer, PortAttributes, PortState, Provider,
    QueuePairAttributes, State, Transport,
};
pub use budget::{QueueKind, Size};
pub use cm::{
    Address, Connection, ConnectionEvent, ConnectionRequest, Listener, Lookup, Membership,
    Operation, Route,
};
pub use device::{Device, Options};
pub use domain::{AddressHandle, Destination, Domain, MemoryRegion};
pub use engine::{EngineOptions, Progress};
pub use error::{Error, Rejection, Result};
pub use event::{Event, EventFilter, Notifier};
pub use exposed::{ExposedMemory, RemoteSlice, Window};
pub use flags::{Access, Filter, Opcode, SendFlags};
pub use longbus_memory::{Buffer, Buffers, Lease, Region};
pub use path::{DATAGRAM_QKEY, GRH_BYTES, Gid, Mtu, Parameters, Path, Peer};
pub use payload::{Memory, Payload};
pub use queue::{
    Completion, CompletionQueue, QueuePair, QueuePairBuilder, SharedReceiveQueue, Signalling,
};
pub use request::{Refused, Request};

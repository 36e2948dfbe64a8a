//! An NVMe over Fabrics host in user space, for any conforming NVMe/TCP or NVMe/RDMA target.
//!
//! A [`Controller`] is one association with a subsystem. It carries admin commands, and keeps
//! itself alive from a thread of its own. Each I/O [`Queue`] is a connection that can move to any
//! thread and shares nothing with the others. It has blocking calls, and a queued interface that
//! does not allocate.
//!
//! Every wait ends after [`Options::timeout`]. A timeout or a reply that breaks the protocol ends
//! that queue: all later calls return the same [`Error`]. Nothing reconnects or retries.
//!
//! ```no_run
//! use longbus_host::{Controller, Options};
//!
//! let address = "tcp://127.0.0.1:4420".parse()?;
//! let mut controller = Controller::connect(&address, "nqn.2026-01.com.example:disk", &Options::new())?;
//! let namespace = controller.namespace(1)?;
//! let mut queue = controller.io_queue(32)?;
//! let mut first = vec![0; 4096];
//! queue.read(&namespace, 0, &mut first)?;
//! controller.shutdown()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod admin;
mod ana;
mod authenticate;
mod blocks;
mod controller;
mod data;
mod discovery;
mod error;
mod namespace;
mod options;
mod queue;
mod rdma;
mod reservations;
mod slots;
mod tcp;
mod transport;

pub use admin::Event;
pub use ana::{AnaGroup, AnaState};
pub use controller::Controller;
pub use data::{Data, Done, Payload};
pub use discovery::{DiscoveryLog, discover};
pub use error::{Error, Result};
pub use longbus_auth as auth;
pub use longbus_wire as wire;
pub use namespace::Namespace;
pub use options::Options;
pub use queue::Queue;
pub use reservations::{Registrant, Reservation, Reserve};

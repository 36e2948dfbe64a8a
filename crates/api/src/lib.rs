//! The calls that a Longbus server answers, and a client for its control socket.
//!
//! ```no_run
//! use longbus_api::{Client, calls};
//!
//! let snapshot = Client::new(None).call(&calls::GetSnapshot {})?;
//! println!("{} subsystems", snapshot.subsystems.len());
//! # Ok::<(), longbus_api::Error>(())
//! ```

#![forbid(unsafe_code)]

mod caller;
pub mod calls;
mod client;
pub mod pools;
pub mod size;
pub mod snapshot;

pub use caller::{Caller, Role};
pub use calls::Call;
pub use client::{Client, Error, default_socket};

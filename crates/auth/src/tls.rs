//! TLS 1.3 with pre-shared keys, as NVMe/TCP uses it.
//!
//! An [`Acceptor`] or a [`Connector`] runs the handshake on a non-blocking socket, and gives a
//! [`Session`]. Every handshake has an ephemeral key exchange. There are no certificates, tickets
//! or early data.

mod handshake;
mod identity;
mod library;
mod session;

pub use self::handshake::{Acceptor, Connector, Peer, Progress};
pub use self::identity::{Identity, Key};
pub use self::session::{Received, Session};

//! Authentication and TLS between the host library and the target.

mod dhchap;
mod rig;
mod server;
mod tls;
mod unproven;

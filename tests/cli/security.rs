//! Authentication and TLS between the host library and the target.

mod dhchap;
mod needed;
mod rig;
mod server;
mod tls;
mod unproven;

//! Authentication and TLS between the host library and a target in this process.

mod dhchap;
mod rig;
mod tls;
mod unproven;

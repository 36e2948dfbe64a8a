//! The protocol, against captured packets and on a simulated network with a virtual clock.

mod acks;
mod captures;
mod connections;
mod faults;
mod lossy;
mod network;
mod services;

//! AF_XDP.
//!
//! The kernel gives each queue of a card one fill ring and one completion ring, however many
//! sockets use the queue, and a frame reaches only a socket on the queue where it arrived. So a
//! [`Card`] holds those two rings for every queue, and each virtual interface ([`XdpPort`]) has a
//! socket on every queue.
//!
//! A buffer in a fill ring cannot be taken back or reserved for one socket. To make each virtual
//! interface behave as if it had a ring of its own, the fill rings are stocked with enough for
//! every socket's receive ring, and a posted buffer trades its storage for the one in which the
//! frame arrived. The only receiver on a card with one queue, in a copying mode, needs no stock:
//! its own buffers go into the fill ring and come back in order.

mod bpf;
mod card;
mod custody;
mod port;
mod program;
mod ring;
mod socket;

pub(crate) use card::{Card, DRIVER_STOCK};
pub(crate) use port::XdpPort;

//! RoCEv2 and its connection manager, as state machines without I/O.
//!
//! An [`Adapter`] holds queue pairs and keys. Packets and the time go in as arguments; packets come
//! out in a [`Batch`], ready for segmented UDP sends; memory and completions are reached through a
//! [`Host`]. A [`cm::Manager`] makes connections in the same way. Nothing here is shared between
//! threads, blocks, reads a clock, or allocates for a request or a data packet.
//!
//! ```
//! use std::net::{IpAddr, Ipv4Addr};
//! use std::time::Instant;
//!
//! use longbus_roce::packet::Tag;
//! use longbus_roce::*;
//!
//! /// Memory whose addresses are indexes, and one completion queue.
//! struct Memory([u8; 64], Vec<Completion>);
//!
//! impl Host for Memory {
//!     fn read(&mut self, at: usize, into: &mut [u8]) {
//!         into.copy_from_slice(&self.0[at..at + into.len()]);
//!     }
//!     fn write(&mut self, at: usize, from: &[u8]) {
//!         self.0[at..at + from.len()].copy_from_slice(from);
//!     }
//!     fn atomic(&mut self, _: usize, _: Atomic) -> u64 {
//!         unreachable!("no region allows atomics")
//!     }
//!     fn complete(&mut self, _queue: u32, completion: Completion) {
//!         self.1.push(completion);
//!     }
//!     fn notify(&mut self, _: Event) {}
//! }
//!
//! // One queue pair, connected to itself.
//! let (address, number, key) = (IpAddr::from(Ipv4Addr::LOCALHOST), 17, 0x1234_5678);
//! let mut adapter = Adapter::new(Memory([0; 64], Vec::new()));
//! adapter.keys().add_region(key, 0, 0..64, Access::LOCAL_WRITE)?;
//! let size = Capacity { depth: 4, segments: 1, inline_bytes: 16 };
//! adapter.create(Config::new(number, Service::Reliable, size, Receives::Own(size)))?;
//! let mut attributes = Attributes::default();
//! (attributes.route, attributes.remote_qp) = (Route::new(address, address), number);
//! for state in [State::Initialised, State::ReadyToReceive, State::ReadyToSend] {
//!     adapter.modify(number, state, &attributes)?;
//! }
//!
//! adapter.post_receive(number, 1, &[Segment { address: 0, len: 64, key }])?;
//! let send = Operation::Send(Tag::None);
//! adapter.post_send(number, 2, &send, SendFlags::empty(), Data::Inline(b"hello"))?;
//! let (now, mut batch) = (Instant::now(), Batch::new(false));
//! adapter.transmit(now, &mut batch);
//! for burst in batch.bursts() {
//!     adapter.handle_packet(now, &burst.route.envelope(0), burst.bytes);
//! }
//! assert_eq!((adapter.host().1[0].id, &adapter.host().0[..5]), (1, &b"hello"[..]));
//! # Ok::<(), Refusal>(())
//! ```

#![forbid(unsafe_code)]

mod adapter;
mod batch;
pub mod cm;
mod congestion;
pub mod icrc;
mod keys;
pub mod packet;
mod queue_pair;
mod table;
mod work;

pub use adapter::Adapter;
pub use batch::{Batch, Burst};
pub use icrc::Envelope;
pub use keys::Keys;
pub use queue_pair::{Attributes, Capacity, Config, MAX_MESSAGE_BYTES, Receives, Service, State};
pub use work::{
    Access, Atomic, Bind, Completion, Counters, Data, Event, Failure, Host, Opcode, Operation,
    Refusal, Route, Segment, SendFlags,
};

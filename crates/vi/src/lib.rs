//! Ethernet frames straight to and from the application's buffers, on any Linux network card,
//! while the kernel keeps the rest of the traffic.
//!
//! A [`Domain`] claims an interface and registers [`Memory`] with it. Each [`Vi`] (virtual
//! interface) of the domain has a receive ring, a transmit ring and an event queue, and receives
//! what its [`Filter`]s match. A ring takes ownership of a [`Buffer`]; an [`Event`] gives it back.
//!
//! Every type can be sent to another thread. A `Vi` is used by one thread at a time, and those of
//! one domain may run on different threads. Nothing is allocated per frame.
//!
//! AF_XDP needs `CAP_NET_RAW`, `CAP_NET_ADMIN`, `CAP_BPF` and `CAP_IPC_LOCK`. With the first alone
//! the domain uses AF_PACKET: see [`Mode`].
//!
//! ```no_run
//! use longbus_vi::{Domain, DomainOptions, Event, ViOptions};
//!
//! let domain = Domain::open("eth1", &DomainOptions::default())?;
//! let mut vi = domain.vi(&ViOptions::default())?;
//! while vi.receive_space() > 0 {
//!     vi.receive_init(domain.memory().alloc().ok_or("out of buffers")?)?;
//! }
//! vi.receive_push();
//! vi.add_filter("udp:192.0.2.1:9000".parse()?)?;
//!
//! let mut events = Vec::new();
//! while vi.wait(std::time::Duration::from_secs(10))? {
//!     vi.poll(&mut events, 32);
//!     for event in events.drain(..) {
//!         if let Event::Received { buffer, .. } | Event::Discarded { buffer, .. } = event {
//!             println!("{} bytes", buffer.len());
//!             vi.receive_post(buffer)?;
//!         }
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Making and reading frames needs no interface and no privilege:
//!
//! ```
//! use longbus_vi::{Memory, UdpHeaders};
//!
//! let from = ("02:00:00:00:00:01".parse()?, "192.0.2.2:9000".parse()?);
//! let to = ("02:00:00:00:00:02".parse()?, "192.0.2.1:9000".parse()?);
//! let headers = UdpHeaders::new(from, to)?;
//! let mut frame = Memory::new(1, 2048)?.alloc().ok_or("out of buffers")?;
//! frame.set_range(0..headers.bytes() + 5);
//! frame[headers.bytes()..].copy_from_slice(b"hello");
//! headers.write(&mut frame); // Now it is ready for `Vi::transmit`.
//!
//! let (seen, payload) = UdpHeaders::parse(&frame).ok_or("not UDP")?;
//! assert_eq!((seen.destination(), &frame[payload]), (to, &b"hello"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod alarm;
mod domain;
mod error;
mod event;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod headers;
mod interface;
mod memory;
mod options;
mod packet;
mod port;
mod receive;
mod transmit;
mod vi;
mod xdp;

pub use domain::Domain;
pub use error::{Error, Refusal, Refused};
pub use event::{Bundle, Counters, Discard, Event, SendError};
pub use filter::{Cookie, Filter, Protocol};
pub use headers::{IpFields, Mac, UdpHeaders};
pub use longbus_memory;
pub use memory::{Buffer, Memory};
pub use options::{DomainOptions, Mode, ViOptions};
pub use vi::Vi;

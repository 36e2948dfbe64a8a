//! The parts of one thread's event loop, on epoll.
//!
//! This crate is not meant to be used alone. It is public because transports and backends of the
//! Longbus target meet its types.
//!
//! A [`Reactor`] belongs to its thread. Other threads reach it through a [`Waker`] or a
//! [`Mailbox`]. [`Spin`] decides when polling gives way to sleep.
//!
//! ```
//! use longbus_reactor::{Events, Reactor, mailbox};
//!
//! let reactor = Reactor::new()?;
//! let (mailbox, inbox) = mailbox(reactor.waker().clone());
//! std::thread::spawn(move || mailbox.send("hello"));
//! reactor.wait(&mut Events::new(), None)?;
//! assert_eq!(inbox.try_recv(), Ok("hello"));
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]

mod readiness;
mod spin;
mod wake;

pub use readiness::{Event, Events, Interest, Reactor};
pub use spin::Spin;
pub use wake::{Mailbox, Waker, mailbox};

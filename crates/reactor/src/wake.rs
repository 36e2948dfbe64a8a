//! Reaching a reactor from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use crate::Reactor;

/// Ends a reactor's current wait, or its next one. It is an eventfd, so the kernel can use it too.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    eventfd: OwnedFd,
    epoll: Weak<OwnedFd>,
    sources: Mutex<Vec<Weak<OwnedFd>>>,
}

impl Waker {
    pub(crate) fn new(epoll: &Arc<OwnedFd>) -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let epoll = Arc::downgrade(epoll);
        Ok(Self(Arc::new(Shared { eventfd, epoll, sources: Mutex::default() })))
    }

    /// Wakes the reactor whenever `source` is readable, until that is closed.
    pub fn wake_while_readable(&self, source: &Arc<OwnedFd>) -> io::Result<()> {
        let epoll = self.0.epoll.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        epoll::add(&epoll, source, EventData::new_u64(Reactor::WAKE_TOKEN), EventFlags::IN)?;
        self.0.sources.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(source));
        Ok(())
    }

    pub(crate) fn sources(&self) -> Vec<Arc<OwnedFd>> {
        let mut sources = self.0.sources.lock().unwrap_or_else(PoisonError::into_inner);
        sources.retain(|source| source.strong_count() > 0);
        sources.iter().filter_map(Weak::upgrade).collect()
    }

    /// Wakes the reactor.
    pub fn wake(&self) {
        // The write fails only after 2^64 others.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.eventfd.as_fd()
    }
}

/// Sends messages to a reactor's thread, in order.
#[derive(Debug)]
pub struct Mailbox<T> {
    sender: mpsc::Sender<T>,
    waker: Waker,
}

impl<T> Mailbox<T> {
    /// Queues `message` and wakes the thread. If that has ended, drops it and returns false.
    pub fn send(&self, message: T) -> bool {
        let delivered = self.sender.send(message).is_ok();
        self.waker.wake();
        delivered
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), waker: self.waker.clone() }
    }
}

/// A mailbox, and the end that the thread empties after each wake-up.
pub fn mailbox<T>(waker: Waker) -> (Mailbox<T>, mpsc::Receiver<T>) {
    let (sender, receiver) = mpsc::channel();
    (Mailbox { sender, waker }, receiver)
}

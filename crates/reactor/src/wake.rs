//! Reaching a reactor from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

/// Ends a reactor's current wait, or its next one. It is an eventfd, so the kernel can use it too.
#[derive(Clone, Debug)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Wakes the reactor.
    pub fn wake(&self) {
        // The write fails only after 2^64 others.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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

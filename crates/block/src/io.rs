//! What the channels of one thread share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError};

use longbus_reactor::Waker;

use crate::Completion;
use crate::file::ring::Ring;
use crate::workers::CHANNEL_DEPTH;

/// Collects the completions of all the channels of one thread.
#[derive(Debug)]
pub struct Io {
    completer: Completer,
    /// Made when a file first needs it.
    ring: Option<Box<Ring>>,
    ring_refused: bool,
}

impl Io {
    /// `waker` is woken whenever [`poll`](Self::poll) has something new.
    pub fn new(waker: Waker) -> Self {
        let done = Mutex::new(Vec::with_capacity(CHANNEL_DEPTH));
        let inbox = Inbox { done, any: AtomicBool::new(false), waker };
        Self { completer: Completer(Arc::new(inbox)), ring: None, ring_refused: false }
    }

    /// For backends whose operations complete on other threads.
    pub fn completer(&self) -> &Completer {
        &self.completer
    }

    /// Passes submitted operations to the kernel, and appends those that have completed to `done`.
    /// Call it after submitting, before sleeping. With nothing to do it makes no system call.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<Completion>) {
        if let Some(ring) = &mut self.ring
            && !ring.is_idle()
        {
            ring.poll(done);
        }
        let inbox = &self.completer.0;
        if inbox.any.load(Ordering::Acquire) {
            let mut waiting = inbox.done.lock().unwrap_or_else(PoisonError::into_inner);
            inbox.any.store(false, Ordering::Relaxed);
            done.append(&mut waiting);
        }
    }

    /// This thread's io_uring, unless the kernel refuses one.
    #[inline]
    pub(crate) fn ring(&mut self) -> Option<&mut Ring> {
        if self.ring.is_none() && !self.ring_refused {
            self.make_ring();
        }
        self.ring.as_deref_mut()
    }

    #[cold]
    fn make_ring(&mut self) {
        static TOLD: Once = Once::new();
        match Ring::new(&self.completer.0.waker) {
            Ok(ring) => self.ring = Some(Box::new(ring)),
            Err(error) => {
                self.ring_refused = true;
                TOLD.call_once(|| tracing::info!("no io_uring ({error}), so files use threads"));
            }
        }
    }
}

/// Delivers completions to an [`Io`] from any thread.
#[derive(Clone, Debug)]
pub struct Completer(Arc<Inbox>);

#[derive(Debug)]
struct Inbox {
    done: Mutex<Vec<Completion>>,
    any: AtomicBool,
    waker: Waker,
}

impl Completer {
    /// Hands over a completion, and wakes the thread.
    pub fn complete(&self, completion: Completion) {
        let mut waiting = self.0.done.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.push(completion);
        let first = !self.0.any.swap(true, Ordering::Release);
        drop(waiting);
        if first {
            self.0.waker.wake();
        }
    }
}

//! What the channels of one thread share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use longbus_reactor::Waker;

use crate::Completion;

/// Collects the completions of all the channels of one thread.
#[derive(Debug)]
pub struct Io {
    completer: Completer,
}

impl Io {
    /// `waker` is woken whenever [`poll`](Self::poll) has something new.
    pub fn new(waker: Waker) -> Self {
        let inbox = Inbox { done: Mutex::default(), any: AtomicBool::new(false), waker };
        Self { completer: Completer(Arc::new(inbox)) }
    }

    /// For backends whose operations complete on other threads.
    pub fn completer(&self) -> &Completer {
        &self.completer
    }

    /// Passes submitted operations to the kernel, and appends those that have completed to `done`.
    /// Call it after submitting, before sleeping. With nothing to do it makes no system call.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<Completion>) {
        let inbox = &self.completer.0;
        if inbox.any.load(Ordering::Acquire) {
            let mut waiting = inbox.done.lock().unwrap_or_else(PoisonError::into_inner);
            inbox.any.store(false, Ordering::Relaxed);
            done.append(&mut waiting);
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

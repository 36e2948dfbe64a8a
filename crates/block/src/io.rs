//! What the channels of one thread share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError};

use longbus_reactor::Waker;

use crate::Completion;
use crate::file::ring::Ring;
use crate::layer::Router;
use crate::workers::{CHANNEL_DEPTH, Wake};

/// Collects the completions of all the channels of one thread.
#[derive(Debug)]
pub struct Io {
    completer: Completer,
    /// Made when a file first needs it.
    ring: Option<Box<Ring>>,
    ring_refused: bool,
    /// Made when a layer first needs it.
    router: Option<Box<Router>>,
    to_wake: Vec<Wake>,
}

impl Io {
    /// `waker` is woken whenever [`poll`](Self::poll) has something new.
    pub fn new(waker: Waker) -> Self {
        let done = Mutex::new(Vec::with_capacity(CHANNEL_DEPTH));
        let inbox = Inbox { done, any: AtomicBool::new(false), waker };
        Self {
            completer: Completer(Arc::new(inbox)),
            ring: None,
            ring_refused: false,
            router: None,
            to_wake: Vec::with_capacity(CHANNEL_DEPTH),
        }
    }

    /// As [`new`](Self::new), for so few operations that an io_uring would cost more than it saves.
    pub fn without_ring(waker: Waker) -> Self {
        Self { ring_refused: true, ..Self::new(waker) }
    }

    /// Makes what [`write_now`](crate::Channel::write_now) has stored visible to other threads.
    #[inline]
    pub fn publish(&self) {
        longbus_memory::publish_writes();
    }

    /// For backends whose operations complete on other threads.
    pub fn completer(&self) -> &Completer {
        &self.completer
    }

    /// Passes submitted operations to the kernel, and appends those that have completed to `done`.
    /// Call it after submitting, before sleeping. With nothing to do it makes no system call,
    /// unless a layer [watches](crate::Stack::watch) a descriptor.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<Completion>) {
        match self.router {
            None => self.collect(done),
            Some(_) => Router::poll(self, done),
        }
    }

    /// Whether the kernel is doing any read or write for this thread, without a worker.
    #[inline]
    pub fn has_transfers(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| !ring.is_idle())
    }

    pub(crate) fn router(&mut self) -> &mut Router {
        self.router.get_or_insert_with(|| Box::new(Router::new(self.completer.clone())))
    }

    /// As [`poll`](Self::poll), with the parts of layers among what is appended.
    #[inline]
    pub(crate) fn collect(&mut self, done: &mut Vec<Completion>) {
        if let Some(ring) = &mut self.ring
            && !ring.is_idle()
        {
            ring.poll(done);
        }
        self.to_wake.clear();
        let inbox = &self.completer.0;
        if inbox.any.load(Ordering::Acquire) {
            let mut waiting = inbox.done.lock().unwrap_or_else(PoisonError::into_inner);
            inbox.any.store(false, Ordering::Relaxed);
            done.append(&mut waiting);
        }
    }

    /// Wakes a worker at the next poll. Woken at once, it would take the core for each operation.
    pub(crate) fn wake_at_poll(&mut self, worker: Option<Wake>) {
        self.to_wake.extend(worker);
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
            // Descriptors may be free again by the next operation.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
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
        if self.deliver(completion) {
            self.wake();
        }
    }

    /// Hands over a completion, and tells whether the caller must wake the thread.
    pub(crate) fn deliver(&self, completion: Completion) -> bool {
        let mut waiting = self.0.done.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.push(completion);
        !self.0.any.swap(true, Ordering::Release)
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.0.waker
    }

    pub(crate) fn wake(&self) {
        self.0.waker.wake();
    }
}

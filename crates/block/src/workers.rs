//! Threads for the calls that may wait.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, thread};

use crate::{Completer, Error, Io, Op, Submitted};

/// The most operations that one channel has in flight.
pub(crate) const CHANNEL_DEPTH: usize = 256;
/// Freeing more memory than this at once takes too long for an I/O thread.
pub(crate) const INLINE_ZEROING_BYTES: u64 = 4 << 20;
/// A thread ends after this long without work.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// Storage that does an operation on the calling thread, however long it takes.
pub(crate) trait Blocking: Send + Sync + 'static {
    fn execute(&self, op: &mut Op) -> Result<(), Error>;
}

/// One channel's hold on its storage. Each operation in flight has a copy, so the number of
/// copies is the channel's depth, and no two I/O threads touch the same counter.
pub(crate) struct Port<S>(Arc<(Arc<S>, Completer)>);

impl<S> Port<S> {
    pub(crate) fn new(storage: &Arc<S>, io: &Io) -> Self {
        Self(Arc::new((Arc::clone(storage), io.completer().clone())))
    }

    #[inline]
    pub(crate) fn storage(&self) -> &S {
        &self.0.0
    }

    /// A copy for one more operation, if the channel has room.
    #[inline]
    pub(crate) fn admit(&self) -> Option<Self> {
        (Arc::strong_count(&self.0) <= CHANNEL_DEPTH).then(|| Self(Arc::clone(&self.0)))
    }

    /// Lets go of the storage first: whoever sees the last completion may close it at once.
    /// Returns the thread to wake, if it needs that.
    fn deliver(self, op: Op, result: Result<(), Error>) -> Option<Completer> {
        let completer = self.0.1.clone();
        drop(self);
        completer.deliver(op.complete(result)).then_some(completer)
    }
}

/// A queue and the threads that empty it. Each disk has its own, so a stalled disk holds up no
/// other. Threads start when they are needed.
pub(crate) struct Workers<S>(Arc<Shared<S>>);

struct Shared<S> {
    state: Mutex<State<S>>,
    work: Arc<Condvar>,
    max_threads: usize,
    /// How many queued operations a thread takes at once.
    batch_limit: usize,
    /// The first of a batch is executed for all of it.
    merges: bool,
}

struct State<S> {
    queue: VecDeque<(Port<S>, Op)>,
    threads: usize,
    /// The threads that wait for `work`.
    sleeping: usize,
    /// The threads that are executing.
    busy: usize,
    closed: bool,
}

impl<S: Blocking> Workers<S> {
    /// Executes up to `max_threads` operations at once.
    pub(crate) fn parallel(max_threads: usize) -> Self {
        Self::new(max_threads, 1, false)
    }

    /// Executes one operation at a time, and reports them in batches, which saves thread switches.
    pub(crate) fn serial() -> Self {
        Self::new(1, 64, false)
    }

    /// Executes one operation at a time, and gives its result to all that were queued when it
    /// began. That suits flushes.
    pub(crate) fn merging() -> Self {
        Self::new(1, CHANNEL_DEPTH, true)
    }

    fn new(max_threads: usize, batch_limit: usize, merges: bool) -> Self {
        let state =
            State { queue: VecDeque::new(), threads: 0, sleeping: 0, busy: 0, closed: false };
        let state = Mutex::new(state);
        let work = Arc::default();
        Self(Arc::new(Shared { state, work, max_threads, batch_limit, merges }))
    }

    pub(crate) fn submit(&self, io: &mut Io, port: &Port<S>, op: Op) -> Submitted {
        let Some(port) = port.admit() else {
            return Submitted::Full(op);
        };
        let mut state = self.0.lock();
        let wanted = (state.busy + state.queue.len() + 1).min(self.0.max_threads);
        if state.threads < wanted {
            state.queue.reserve(CHANNEL_DEPTH);
            let shared = Arc::clone(&self.0);
            match thread::Builder::new().name("disk".to_owned()).spawn(move || shared.run()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => return Submitted::Done(op.complete(Err(Error::from_io(&error)))),
            }
        }
        // Each operation already in the queue has woken a thread.
        let wake = state.sleeping > 0 && state.queue.len() < state.threads - state.busy;
        state.queue.push_back((port, op));
        drop(state);
        if wake {
            io.notify_at_poll(&self.0.work);
        }
        Submitted::Pending
    }
}

impl<S> Shared<S> {
    fn lock(&self) -> MutexGuard<'_, State<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Blocking> Shared<S> {
    fn run(&self) {
        let mut batch = Vec::with_capacity(self.batch_limit);
        let mut to_wake = Vec::with_capacity(self.batch_limit);
        let mut state = self.lock();
        loop {
            if !state.queue.is_empty() {
                let count = state.queue.len().min(self.batch_limit);
                batch.extend(state.queue.drain(..count).map(|(port, op)| (port, op, Ok(()))));
                state.busy += 1;
                drop(state);
                let mut shared = None;
                for (port, op, result) in &mut batch {
                    *result = shared.unwrap_or_else(|| port.storage().execute(op));
                    shared = self.merges.then_some(*result);
                }
                // Free before completing, or the caller's next operation would start a thread.
                self.lock().busy -= 1;
                to_wake.extend(batch.drain(..).filter_map(|(port, op, end)| port.deliver(op, end)));
                to_wake.drain(..).for_each(|completer| completer.wake());
                state = self.lock();
            } else if state.closed {
                break;
            } else {
                state.sleeping += 1;
                let (guard, wait) = self
                    .work
                    .wait_timeout(state, IDLE_LIMIT)
                    .unwrap_or_else(PoisonError::into_inner);
                state = guard;
                state.sleeping -= 1;
                if wait.timed_out() && state.queue.is_empty() {
                    break;
                }
            }
        }
        state.threads -= 1;
    }
}

impl<S> Drop for Workers<S> {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.work.notify_all();
    }
}

impl<S> fmt::Debug for Workers<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workers(up to {})", self.0.max_threads)
    }
}

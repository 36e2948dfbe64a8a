//! The pool's lock, and waiting for its state to change.

use std::future::poll_fn;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use longbus_block::{Backend, Error};

use super::State;

/// What may have changed. They are apart so that busy I/O does not wake threads that wait for else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    /// Upkeep has something to do.
    Work,
    /// A write to the journal has ended.
    Written,
    /// A claim or a fence is gone.
    Claims,
    /// A later era has been reached.
    Era,
    /// A step of upkeep, or a call's turn, has ended.
    Progress,
}

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    waiting: [Vec<Waker>; 5],
    /// They are woken after unlocking.
    due: Vec<Waker>,
}

impl Waiters {
    pub(crate) fn wait(&mut self, topic: Topic, waker: &Waker) {
        let waiting = &mut self.waiting[topic as usize];
        if !waiting.iter().any(|other| other.will_wake(waker)) {
            waiting.push(waker.clone());
        }
    }

    pub(crate) fn notify(&mut self, topic: Topic) {
        self.due.append(&mut self.waiting[topic as usize]);
    }

    pub(crate) fn notify_all(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| self.due.append(waiting));
    }
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) disk: Arc<dyn Backend>,
    state: Mutex<State>,
}

pub(crate) struct Guard<'a>(Option<MutexGuard<'a, State>>);

impl Shared {
    pub(crate) fn new(disk: Arc<dyn Backend>, state: State) -> Self {
        Self { disk, state: state.into() }
    }

    pub(crate) fn lock(&self) -> Guard<'_> {
        // What a thread left half done must not reach the disk.
        let poisoned = |error: PoisonError<_>| {
            let mut state: MutexGuard<'_, State> = error.into_inner();
            state.fail(Error::SyncFailed);
            state
        };
        Guard(Some(self.state.lock().unwrap_or_else(poisoned)))
    }

    /// Calls `attempt` until it gives something, or the pool has a fault.
    pub(crate) async fn until<T>(
        &self,
        topics: &[Topic],
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T, Error> {
        let attempt = |state: &mut State| state.fault.map(Err).or_else(|| attempt(state).map(Ok));
        self.wait(topics, attempt).await
    }

    /// As [`until`](Self::until), whether or not there is a fault.
    pub(crate) async fn wait<T>(
        &self,
        topics: &[Topic],
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        poll_fn(|context| {
            let mut state = self.lock();
            attempt(&mut state).map(Poll::Ready).unwrap_or_else(|| {
                topics.iter().for_each(|&topic| state.waiters.wait(topic, context.waker()));
                Poll::Pending
            })
        })
        .await
    }

    /// Makes durable all that has completed, and every record so far.
    pub(crate) async fn settle(&self) -> Result<(), Error> {
        let ticket = self.lock().request_settle();
        self.until(&[Topic::Progress], |state| state.settling.has_done(ticket).then_some(())).await
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is locked until it is dropped")
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is locked until it is dropped")
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if !self.waiters.due.is_empty() {
            let due = mem::take(&mut self.waiters.due);
            self.0 = None;
            due.into_iter().for_each(Waker::wake);
        }
    }
}

//! Waiting for other threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

/// Holds something up for as long as any clone of it exists.
#[derive(Clone)]
pub(crate) struct Barrier {
    _shared: Arc<Release>,
}

struct Release(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

impl Barrier {
    /// `release` runs on whichever thread drops the last clone.
    pub fn new(release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { _shared: Arc::new(Release(Some(Box::new(release)))) }
    }

    /// Runs `start`, then waits until every clone of its barrier has been dropped.
    pub fn wait(start: impl FnOnce(&Self)) {
        Self::wait_for(Duration::MAX, start);
    }

    /// As [`wait`](Self::wait), for at most `timeout`. Returns whether they were dropped.
    pub fn wait_for(timeout: Duration, start: impl FnOnce(&Self)) -> bool {
        let (open, closed) = mpsc::channel::<()>();
        start(&Self::new(move || drop(open)));
        closed.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Disconnected)
    }
}

/// Locks `mutex`. A panic elsewhere is not passed on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Making changes durable, and remembering when that has failed.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::Error;

/// The syncs of one file.
///
/// After a failed sync the kernel drops the pages that it could not write, and the next sync
/// succeeds without them. So a failure is final.
#[derive(Default)]
pub(super) struct Syncs {
    /// Held during a sync: the kernel reports lost writes to only one of several racing calls.
    turn: Mutex<()>,
    begun: AtomicU64,
    failed: AtomicBool,
    /// The failure needs no more reporting.
    reported: AtomicBool,
    hook: Mutex<Option<Box<dyn Fn() + Send + Sync>>>,
}

impl Syncs {
    /// Calls `sync`, unless another thread begins one after this call does.
    pub(super) fn run(&self, sync: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let earlier = self.begun.load(Ordering::SeqCst);
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if self.has_failed() {
            self.report();
            return Err(Error::SyncFailed);
        }
        if self.begun.load(Ordering::SeqCst) > earlier {
            return Ok(());
        }
        self.begun.fetch_add(1, Ordering::SeqCst);
        sync().inspect_err(|_| {
            self.fail();
            self.report();
        })
    }

    pub(super) fn on_failure(&self, hook: Box<dyn Fn() + Send + Sync>) {
        *self.hook.lock().unwrap_or_else(PoisonError::into_inner) = Some(hook);
    }

    /// Calls the hook. The caller holds the turn, so no other sync ends before the hook has.
    fn report(&self) {
        if self.reported.load(Ordering::Relaxed) {
            return;
        }
        let hook = self.hook.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(hook) = hook {
            self.reported.store(true, Ordering::Relaxed);
            hook();
        }
    }

    /// Takes on a failure that has been reported elsewhere.
    pub(super) fn inherit_failure(&self) {
        self.reported.store(true, Ordering::Relaxed);
        self.fail();
    }

    pub(super) fn fail(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Syncs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Syncs").field("failed", &self.has_failed()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::thread;
    use std::time::Duration;

    use super::*;

    /// The result of a sync that is asked for while one that ends as `first` is running.
    fn race(first: Result<(), Error>, second: Result<(), Error>) -> Result<(), Error> {
        let syncs = Syncs::default();
        let started = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                let result = syncs.run(|| {
                    started.wait();
                    thread::sleep(Duration::from_millis(20));
                    first
                });
                assert_eq!(result, first);
            });
            started.wait();
            syncs.run(|| second)
        })
    }

    #[test]
    fn a_sync_that_races_with_a_failing_one_fails_too() {
        assert_eq!(race(Err(Error::NoSpace), Ok(())), Err(Error::SyncFailed));
    }

    #[test]
    fn the_last_hook_hears_once_of_a_failure_before_it_is_returned() {
        let syncs = Syncs::default();
        let (sender, calls) = mpsc::channel();
        for name in ["replaced", "last"] {
            let sender = sender.clone();
            syncs.on_failure(Box::new(move || sender.send(name).unwrap()));
        }
        assert_eq!(syncs.run(|| Ok(())), Ok(()));
        assert_eq!(calls.try_iter().count(), 0);
        assert_eq!(syncs.run(|| Err(Error::NoSpace)), Err(Error::NoSpace));
        assert_eq!(calls.try_iter().collect::<Vec<_>>(), ["last"]);
        assert_eq!(syncs.run(|| Ok(())), Err(Error::SyncFailed));
        assert_eq!(calls.try_iter().count(), 0);
    }

    #[test]
    fn a_sync_that_began_earlier_does_not_stand_in() {
        assert_eq!(race(Ok(()), Err(Error::NoSpace)), Err(Error::NoSpace));
    }
}

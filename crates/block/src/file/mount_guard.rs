//! Keeps a device that is served read-only from being mounted.
//!
//! The kernel gives a device to one exclusive user, and counts a mount as one. Only the first of
//! several readers can be that user, so the others stand by to take over when it goes.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

/// The kernel has no way to wait for a device to be free.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct MountGuard(Arc<(Mutex<State>, Condvar)>);

#[derive(Debug)]
enum State {
    Waiting,
    Holding { _exclusive: File },
    Dropped,
}

impl MountGuard {
    /// `device` must lead to the same device until this is dropped.
    pub(super) fn new(device: PathBuf) -> Self {
        let guard = Self(Arc::new((Mutex::new(State::Waiting), Condvar::new())));
        let shared = Arc::clone(&guard.0);
        let stand_by = move || {
            let (state, dropped) = &*shared;
            let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
            while matches!(*state, State::Waiting) {
                match File::options().read(true).custom_flags(libc::O_EXCL).open(&device) {
                    Ok(file) => *state = State::Holding { _exclusive: file },
                    Err(_) => {
                        let woken = dropped.wait_timeout(state, RETRY_INTERVAL);
                        state = woken.unwrap_or_else(PoisonError::into_inner).0;
                    }
                }
            }
        };
        if let Err(error) = thread::Builder::new().name("disk".to_owned()).spawn(stand_by) {
            tracing::warn!("a read-only device may come to be mounted: no thread ({error})");
        }
        guard
    }
}

impl Drop for MountGuard {
    fn drop(&mut self) {
        let (state, dropped) = &*self.0;
        *state.lock().unwrap_or_else(PoisonError::into_inner) = State::Dropped;
        dropped.notify_one();
    }
}

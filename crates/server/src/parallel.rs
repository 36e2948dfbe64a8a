//! Doing the same to many things, on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// Returns what `job` made of each item, in any order. The calling thread is one of the `threads`,
/// and does the share of those that the system refuses.
pub fn map<T: Sync, R: Send>(items: &[T], threads: usize, job: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take = || items.get(next.fetch_add(1, Ordering::Relaxed));
    let work = || Vec::from_iter(iter::from_fn(take).map(&job));
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let others = Vec::from_iter((1..threads).map_while(start));
        let mut results = work();
        for other in others {
            results.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        results
    })
}

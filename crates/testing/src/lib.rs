//! What the tests of several crates share: an allocator that counts, and waiting for a condition.
//! Any thread may use either.
//!
//! ```standalone_crate
//! use longbus_testing::Counting;
//!
//! #[global_allocator]
//! static ALLOCATOR: Counting = Counting;
//!
//! let before = ALLOCATOR.in_this_thread();
//! std::hint::black_box(Box::new(7));
//! assert_eq!(ALLOCATOR.in_this_thread(), before + 1);
//! assert!(ALLOCATOR.in_all_threads() > before);
//! ```

#[cfg(feature = "structure")]
pub mod structure;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Enough for a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(60);

static ALL_THREADS: AtomicU64 = AtomicU64::new(0);
thread_local!(static THIS_THREAD: Cell<u64> = const { Cell::new(0) });

/// The system's allocator, with counts of its allocations and reallocations.
#[derive(Debug)]
pub struct Counting;

impl Counting {
    /// How many the process has made.
    pub fn in_all_threads(&self) -> u64 {
        ALL_THREADS.load(Ordering::Relaxed)
    }

    /// How many the calling thread has made.
    pub fn in_this_thread(&self) -> u64 {
        THIS_THREAD.get()
    }
}

// SAFETY: every call goes to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALL_THREADS.fetch_add(1, Ordering::Relaxed);
        THIS_THREAD.set(THIS_THREAD.get() + 1);
        // SAFETY: the caller's promises about `layout` are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Waits until `holds`, and panics if that takes a minute.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(2));
    }
}

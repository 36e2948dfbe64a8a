//! A backend with its place in a subsystem.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use longbus_block::{Backend, Info};
use uuid::Uuid;

pub(crate) struct Namespace {
    pub nsid: u32,
    pub uuid: Uuid,
    pub nguid: [u8; 16],
    pub backend: Arc<dyn Backend>,
    pub info: Info,
    /// Changes that are still in the backend although their queue has closed. Their host will
    /// send them again and go on, so no other change may start until they have landed.
    pub orphans: AtomicUsize,
    /// One set for each poll group.
    pub counters: Box<[Counters]>,
}

impl Namespace {
    /// One counter's sum over all groups.
    pub fn total(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.counters.iter().map(|group| counter(group).0.load(Ordering::Relaxed)).sum()
    }
}

/// Commands that one poll group completed.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Counters {
    pub reads: Counter,
    pub read_bytes: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    pub media_errors: Counter,
}

/// A number that one thread adds to and any may read.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.0.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Relaxed);
    }
}

//! Storage that other servers serve too.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use crate::Record;

/// What a [`Watcher`] hears of shared storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The record now has these contents. The watcher returns once they are in force.
    Record(&'a [u8]),
    /// The size in [`Info`](crate::Info) may have changed.
    Resized,
    /// Whether the storage answers. On hearing that it does not, the watcher must not wait.
    Reachable(bool),
    /// Hosts may have gone on without this server. The watcher returns once nothing that they have
    /// sent it so far can be submitted any more.
    Lapsed,
    /// Another server is about to change the disk. The watcher reports to the inquiry, and returns
    /// without waiting for the storage.
    Inquiry(&'a Arc<Inquiry>),
    /// Operations that were [turned away](crate::Submitted::Full) may pass now.
    Ready,
}

/// Bytes of the disk that a host wants changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// As in [`Op::host`](crate::Op::host).
    pub host: u64,
    /// The bytes.
    pub range: Range<u64>,
}

/// Asks whether this server has commands that could land over another server's changes.
///
/// A host whose connection breaks sends its writes to another server at once, and tells neither.
/// So every command of the same host for the same bytes may be an older one, and is a conflict.
#[derive(Debug)]
pub struct Inquiry {
    changes: Vec<Change>,
    /// Conflicting commands have had time to end. Those that can be failed are to be failed.
    pub abort: bool,
    outcome: Mutex<Option<BTreeSet<u64>>>,
}

impl Inquiry {
    /// A host that is not [reported](Self::report_host) must get no I/O queue for this long, since
    /// the other server does not ask again meanwhile.
    pub const ABSENCE_LASTS: Duration = Duration::from_secs(1);

    /// An inquiry to which nothing has been reported.
    pub fn new(changes: Vec<Change>, abort: bool) -> Self {
        Self { changes, abort, outcome: Mutex::new(Some(BTreeSet::new())) }
    }

    /// The hosts that it is about.
    pub fn hosts(&self) -> BTreeSet<u64> {
        self.changes.iter().map(|change| change.host).collect()
    }

    /// Whether one of its changes is by `host`, and has a byte in `range`.
    pub fn overlaps(&self, host: u64, range: &Range<u64>) -> bool {
        let mut own = self.changes.iter().filter(|change| change.host == host);
        own.any(|it| it.range.start.max(range.start) < it.range.end.min(range.end))
    }

    /// Says that `host` is connected to this server.
    pub fn report_host(&self, host: u64) {
        self.lock().iter_mut().for_each(|hosts| _ = hosts.insert(host));
    }

    /// Says that there is a conflict, or that one cannot be ruled out now.
    pub fn report_conflict(&self) {
        *self.lock() = None;
    }

    /// The hosts that were reported, or `None` after a conflict.
    pub fn outcome(&self) -> Option<BTreeSet<u64>> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Option<BTreeSet<u64>>> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each equals only itself.
impl PartialEq for Inquiry {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for Inquiry {}

/// Called on the backend's threads, perhaps on several at once. Returns whether to call it again.
pub type Watcher = Box<dyn Fn(Event<'_>) -> bool + Send + Sync>;

/// How the servers of one disk act as one. Its methods may wait.
///
/// Its record is common to them all. [`Record::update`] returns once every other server's watchers
/// have put the contents in force, or that server can no longer write to the disk.
pub trait Sharing: Record {
    /// Has `watcher` hear of all that happens from now on, and soon of how things stand. It is
    /// never called from within this call, and [`Record::load`] does not wait for it.
    fn watch(&self, watcher: Watcher);

    /// Takes up to `count` controller identifiers that no server has, and returns them.
    fn take_ids(&self, within: RangeInclusive<u16>, count: usize) -> io::Result<BTreeSet<u16>>;

    /// Makes just these identifiers this server's. Returns those that another has too.
    fn keep_ids(&self, ids: &BTreeSet<u16>) -> io::Result<BTreeSet<u16>>;

    /// Stops using the storage for good, so that the others need not find that out. A process that
    /// ends without dropping the disk calls this first. It waits a few seconds at most.
    fn leave(&self);
}

//! Storage that other servers serve too.

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;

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
}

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

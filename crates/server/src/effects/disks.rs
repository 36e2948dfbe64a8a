//! The disks that are open.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex};
use std::thread;

use longbus_block::{Backend, Info};

use crate::disk::{Disk, Open};
use crate::error::Error;
use crate::lock;

/// A visit may make system calls, and no call should wait for thousands of those.
const VISITS_PER_LOCK: usize = 32;

#[derive(Clone)]
pub struct OpenDisk {
    pub open: Arc<dyn Open>,
    pub definition: Disk,
}

impl OpenDisk {
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.open.clone()
    }
}

#[derive(Default)]
pub struct Disks(Mutex<BTreeMap<String, OpenDisk>>);

impl Disks {
    pub fn get(&self, name: &str) -> Result<OpenDisk, Error> {
        let open = lock(&self.0).get(name).cloned();
        open.ok_or_else(|| Error::not_found(format!("open disk {name:?}")))
    }

    pub fn insert(&self, disk: OpenDisk) {
        // Closing a file may wait, so the one that is replaced outlives the lock.
        let _replaced = lock(&self.0).insert(disk.definition.name.clone(), disk);
    }

    pub fn remove(&self, name: &str) -> Option<OpenDisk> {
        lock(&self.0).remove(name)
    }

    /// Describes a disk, unless it is offline.
    pub fn info(&self, name: &str) -> Option<Info> {
        let open = lock(&self.0).get(name).map(|disk| disk.open.clone());
        open.map(|open| open.info())
    }

    /// Every open disk, by name.
    pub fn all(&self) -> Vec<(String, Arc<dyn Open>)> {
        lock(&self.0).iter().map(|(name, disk)| (name.clone(), disk.open.clone())).collect()
    }

    /// Calls `visit` for every open disk. That one is not closed meanwhile, so it must not wait.
    pub fn visit(&self, mut visit: impl FnMut(&OpenDisk)) {
        let mut after = Bound::Unbounded;
        loop {
            let all = lock(&self.0);
            let next = all.range::<String, _>((after, Bound::Unbounded)).take(VISITS_PER_LOCK);
            let Some((last, _)) = next.inspect(|(_, disk)| visit(disk)).last() else { return };
            after = Bound::Excluded(last.clone());
        }
    }

    /// Tells the other servers of every shared disk that this process is ending.
    pub fn leave_shared(&self) {
        let shared: Vec<_> = self.all().iter().filter_map(|(_, it)| it.sharing()).collect();
        thread::scope(|scope| shared.iter().for_each(|disk| drop(scope.spawn(|| disk.leave()))));
    }
}

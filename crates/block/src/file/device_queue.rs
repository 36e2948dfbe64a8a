//! Keeping I/O threads from waiting for room in the queue of a file system's device.
//!
//! File systems do not pass `RWF_NOWAIT` down, so a direct transfer that finds that queue full
//! sleeps in the call that submits it. A ring therefore takes a transfer only while those of all
//! the file system's disks leave room.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::fs::{Dev, major, minor};

use super::device::read;
use crate::Op;

/// The depth of a queue that sysfs does not show. It is the kernel's own default.
const USUAL_REQUESTS: u64 = 128;
/// The kernel may split a transfer into requests this small, if its pages are scattered.
const REQUEST_BYTES: u64 = 128 << 10;

static QUEUES: Mutex<BTreeMap<Dev, Weak<DeviceQueue>>> = Mutex::new(BTreeMap::new());

/// The requests that this process has in flight on one file system.
#[derive(Debug)]
pub(super) struct DeviceQueue {
    requests: AtomicU64,
    limit: u64,
}

impl DeviceQueue {
    /// That of the file system on `device`.
    pub(super) fn of(device: Dev) -> Arc<Self> {
        let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = queues.get(&device).and_then(Weak::upgrade) {
            return queue;
        }
        let folder = format!("/sys/dev/block/{}:{}", major(device), minor(device));
        let depth = depth(Path::new(&folder)).unwrap_or(USUAL_REQUESTS);
        // The rest is for the file system's journal, and for other programs.
        let queue = Arc::new(Self { requests: AtomicU64::new(0), limit: depth * 3 / 4 });
        queues.retain(|_, other| other.strong_count() > 0);
        queues.insert(device, Arc::downgrade(&queue));
        queue
    }

    /// Counts a transfer, if there is room for it.
    #[inline]
    pub(super) fn try_enter(&self, op: &Op) -> bool {
        let add = |now: u64| Some(now + requests_for(op)).filter(|&sum| sum <= self.limit);
        self.requests.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }

    /// Counts a transfer on a thread that may wait.
    pub(super) fn enter(&self, op: &Op) {
        self.requests.fetch_add(requests_for(op), Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn leave(&self, op: &Op) {
        self.requests.fetch_sub(requests_for(op), Ordering::Relaxed);
    }
}

#[inline]
fn requests_for(op: &Op) -> u64 {
    op.len_bytes.div_ceil(REQUEST_BYTES)
}

/// The depth of a device's queue, or the least among the devices that it is made of.
fn depth(folder: &Path) -> Option<u64> {
    let whole = folder.join(if folder.join("partition").exists() { ".." } else { "." });
    let members = fs::read_dir(whole.join("slaves")).into_iter().flatten().flatten();
    let own = || str::from_utf8(&read(whole.join("queue/nr_requests"))?).ok()?.parse().ok();
    members.filter_map(|member| depth(&member.path())).min().or_else(own).filter(|&it| it > 0)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_volume_has_the_depth_of_the_shallowest_drive_below_it() {
        let root = tempfile::tempdir().unwrap();
        let path = |name| root.path().join(name);
        for (name, text) in [
            ("sda/queue/nr_requests", "64\n"),
            ("sda/sda1/partition", "1\n"),
            ("nvme0n1/queue/nr_requests", "1023\n"),
            ("dm-0/queue/nr_requests", "32\n"),
        ] {
            fs::create_dir_all(path(name).parent().unwrap()).unwrap();
            fs::write(path(name), text).unwrap();
        }
        fs::create_dir(path("dm-0/slaves")).unwrap();
        symlink(path("sda/sda1"), path("dm-0/slaves/sda1")).unwrap();
        symlink(path("nvme0n1"), path("dm-0/slaves/nvme0n1")).unwrap();
        let depths = ["nvme0n1", "sda/sda1", "dm-0", "none"].map(|name| depth(&path(name)));
        assert_eq!(depths, [Some(1023), Some(64), Some(64), None]);
    }
}

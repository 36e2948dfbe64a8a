//! How much more memory the process can take before the kernel kills it.
//!
//! A fault on shared memory cannot fail, so a memory disk must stop by itself, in good time.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use longbus_memory::{HUGE_PAGE_BYTES, PAGE_BYTES};

use crate::Error;

/// What all memory disks together may still take before the limits are read again.
static ALLOWANCE_BYTES: AtomicU64 = AtomicU64::new(0);

/// A limit on memory: the machine's, or a control group's.
#[derive(Debug, PartialEq)]
struct Limit {
    total_bytes: u64,
    /// Unused, or only a cache.
    free_bytes: u64,
}

impl Limit {
    /// What is free beyond a margin for buffers, sockets and other processes.
    fn spare_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub((self.total_bytes / 8).clamp(32 << 20, 512 << 20))
    }
}

/// The machine's memory, or the limit of the process's control group (version 2) if that is less.
pub fn memory_limit_bytes() -> Option<u64> {
    limits(Path::new("/")).iter().map(|limit| limit.total_bytes).min()
}

/// Asks for room for a write to pages that a memory disk may not have yet.
#[cold]
pub(crate) fn take(len_bytes: usize) -> Result<(), Error> {
    let wanted = len_bytes.max(PAGE_BYTES) as u64;
    let order = Ordering::Relaxed;
    if ALLOWANCE_BYTES.fetch_update(order, order, |left| left.checked_sub(wanted)).is_err() {
        let spare = limits(Path::new("/")).iter().map(Limit::spare_bytes).min();
        let left = spare.unwrap_or(u64::from(u32::MAX)).checked_sub(wanted);
        // At worst, each page that is written brings in a huge one.
        let allowance = left.ok_or(Error::NoSpace)? / (HUGE_PAGE_BYTES / PAGE_BYTES) as u64;
        ALLOWANCE_BYTES.store(allowance, order);
    }
    Ok(())
}

fn limits(root: &Path) -> Vec<Limit> {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let meminfo = read(&root.join("proc/meminfo"));
    let machine = field(&meminfo, "MemTotal:").zip(field(&meminfo, "MemAvailable:"));
    let machine = machine.map(|(total, available)| Limit {
        total_bytes: total << 10,
        free_bytes: (available + field(&meminfo, "SwapFree:").unwrap_or(0)) << 10,
    });
    let membership = read(&root.join("proc/self/cgroup"));
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let groups = Path::new(own).ancestors().filter_map(|group| {
        let file = |name| read(&root.join("sys/fs/cgroup").join(group).join(name));
        let total_bytes: u64 = file("memory.max").trim().parse().ok()?;
        let used = file("memory.current").trim().parse().ok()?;
        let stat = file("memory.stat");
        let cache = field(&stat, "active_file")? + field(&stat, "inactive_file")?;
        Some(Limit { total_bytes, free_bytes: (total_bytes + cache).saturating_sub(used) })
    });
    machine.into_iter().chain(groups).collect()
}

/// The number after `name`, on the line that starts with it.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|first| *first == name).and(words.next()))?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_machine_and_each_group_with_a_limit_count() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("proc/meminfo", "MemTotal:  8388608 kB\nMemAvailable: 524288 kB\nSwapFree: 1024 kB"),
            ("proc/self/cgroup", "1:cpu:/other\n0::/outer/inner\n"),
            ("sys/fs/cgroup/outer/inner/memory.max", "max\n"),
            ("sys/fs/cgroup/outer/memory.max", "104857600\n"),
            ("sys/fs/cgroup/outer/memory.current", "73400320\n"),
            ("sys/fs/cgroup/outer/memory.stat", "inactive_file 4194304\nactive_file 1048576\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let found = limits(root.path());
        let mebibytes = found.iter().map(|it| (it.total_bytes >> 20, it.spare_bytes() >> 20));
        assert_eq!(mebibytes.collect::<Vec<_>>(), [(8192, 1), (100, 3)]);
    }
}

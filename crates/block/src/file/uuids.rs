//! A name for a file's contents that needs nothing stored.
//!
//! Hosts take disks with equal identifiers for paths to one disk, so a false match corrupts data,
//! while a false difference only makes a disk look new. Every doubt is settled that way.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{Statx, StatxFlags};
use uuid::{Uuid, uuid};

use super::device::{Sysfs, read};

/// Changing this, or what is hashed under it, renames every disk that is already served.
const VERSION_1: Uuid = uuid!("6d1f3b0e-52c7-4a89-9d43-7be0a1c58f26");

/// Where sysfs keeps a device's lasting name.
const DEVICE_NAMES: [&str; 5] = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "loop/backing_file"];

pub(super) fn of_file(path: &Path, file: &File, status: &Statx) -> io::Result<Uuid> {
    // Device numbers change between boots, and a snapshot shares all but the path with its origin.
    // The rest tells a file from an earlier one of the same name.
    let born = (status.stx_mask & StatxFlags::BTIME.bits() != 0).then_some(status.stx_btime);
    let (seconds, nanoseconds) = born.map_or((0, 0), |time| (time.tv_sec, time.tv_nsec));
    let inode = format!("{} {} {seconds} {nanoseconds}", status.stx_ino, generation(file));
    Ok(derive(&machine(), &[&bytes(fs::canonicalize(path)?), inode.as_bytes()]))
}

pub(super) fn of_device(path: &Path, status: &Statx) -> io::Result<Uuid> {
    let sysfs = Sysfs::of(status);
    let Some(name) = DEVICE_NAMES.iter().find_map(|name| sysfs.get(name)) else {
        // Links are not followed: /dev/disk/by-id lasts, and what it points to does not.
        return Ok(derive(&machine(), &[&bytes(path::absolute(path)?)]));
    };
    let loop_offset = sysfs.get("loop/offset").unwrap_or_default();
    Ok(derive(&machine(), &[&name, &loop_offset, &sysfs.partition_start.unwrap_or_default()]))
}

fn derive(machine: &[u8], parts: &[&[u8]]) -> Uuid {
    parts.iter().fold(Uuid::new_v5(&VERSION_1, machine), |uuid, part| Uuid::new_v5(&uuid, part))
}

fn machine() -> Vec<u8> {
    read("/etc/machine-id")
        .or_else(|| read("/var/lib/dbus/machine-id"))
        .unwrap_or_else(|| rustix::system::uname().nodename().to_bytes().to_vec())
}

/// The number that tells apart files that had the same inode, or zero if there is none.
pub(super) fn generation(file: &File) -> libc::c_long {
    let mut generation: libc::c_long = 0;
    // SAFETY: this request writes at most one `long` through the pointer.
    unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &raw mut generation) };
    generation
}

fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_derivation_is_fixed_and_depends_on_the_machine() {
        // From Python: uuid5(uuid5(uuid5(VERSION_1, "one"), "/disk"), "12 0 0 0").
        assert_eq!(
            derive(b"one", &[b"/disk", b"12 0 0 0"]),
            uuid!("8ef4a9b6-f2f0-581b-97ad-7159e789537a")
        );
        assert_ne!(derive(b"one", &[b"/disk"]), derive(b"two", &[b"/disk"]));
    }
}

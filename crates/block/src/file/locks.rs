//! Locks that keep other exports, and QEMU, away from a file.
//!
//! They belong to the open file, so two exports of one process exclude each other. Unlike `flock`,
//! they meet QEMU's image locks, and miss the one that udev holds while it probes.
//!
//! QEMU takes only shared locks, of one byte each (its `block/file-posix.c`): byte 100 + n while it
//! has permission n, and byte 200 + n while it lets nobody else have it. Then it looks for others'.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::AsRawFd;

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int, off_t};

const HAS: off_t = 100;
const FORBIDS: off_t = 200;
const READ: off_t = 0;
const WRITE: off_t = 1;
const RESIZE: off_t = 3;
/// QEMU has had this many permissions at most.
const PERMISSIONS: off_t = 5;
/// As a length, this reaches to any end that the file may come to have.
const REST: off_t = 0;

/// Why a file was not locked.
pub(super) enum Refusal {
    Locked,
    QemuWrites,
    Failed(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EAGAIN | libc::EACCES) => Self::Locked,
            _ => Self::Failed(error),
        }
    }
}

pub(super) fn lock_for_writing(file: &File) -> Result<(), Refusal> {
    Ok(call(file, F_OFD_SETLK, F_WRLCK, 0, REST).map(drop)?)
}

/// Locks all but the bytes by which QEMU would take us for a writer, or for forbidding reads.
pub(super) fn lock_for_reading(file: &File) -> Result<(), Refusal> {
    for (start, len) in [
        (0, HAS + READ + 1),
        (HAS + PERMISSIONS, FORBIDS - HAS - PERMISSIONS),
        (FORBIDS + WRITE, 1),
        (FORBIDS + RESIZE, 1),
        (FORBIDS + PERMISSIONS, REST),
    ] {
        call(file, F_OFD_SETLK, F_RDLCK, start, len)?;
    }
    // Each side looks after it has locked, so of two that race, at least one sees the other.
    for byte in [HAS + WRITE, HAS + RESIZE] {
        // A lock from further ahead is another program's, which reads the whole file.
        if holder(file, byte)?.is_some_and(|lock| lock.l_start >= HAS) {
            return Err(Refusal::QemuWrites);
        }
    }
    Ok(())
}

/// Whether another export has the file locked for reading. QEMU leaves this byte alone.
pub(super) fn has_other_reader(file: &File) -> bool {
    holder(file, HAS - 1).is_ok_and(|lock| lock.is_some_and(|it| c_int::from(it.l_type) == F_RDLCK))
}

pub(super) fn unlock(file: &File) {
    let _ = call(file, F_OFD_SETLK, F_UNLCK, 0, REST);
}

/// One of the locks that others have on a byte.
fn holder(file: &File, byte: off_t) -> io::Result<Option<libc::flock>> {
    let lock = call(file, F_OFD_GETLK, F_WRLCK, byte, 1)?;
    Ok((c_int::from(lock.l_type) != F_UNLCK).then_some(lock))
}

fn call(
    file: &File,
    command: c_int,
    kind: c_int,
    start: off_t,
    len: off_t,
) -> io::Result<libc::flock> {
    // SAFETY: all zeros is a valid `flock`.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = kind.try_into().map_err(|_| ErrorKind::InvalidInput)?;
    lock.l_start = start;
    lock.l_len = len;
    // SAFETY: both commands that are used here read and write one `flock` through the pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

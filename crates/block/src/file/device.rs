//! What the kernel knows of a block device.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::Statx;
use rustix::io::Errno;

const BLKROGET: libc::Ioctl = 0x125e;
const BLKDISCARD: libc::Ioctl = 0x1277;
const BLKIOMIN: libc::Ioctl = 0x1278;
const BLKIOOPT: libc::Ioctl = 0x1279;
const BLKALIGNOFF: libc::Ioctl = 0x127a;
const BLKGETSIZE64: libc::Ioctl = libc::_IOR::<usize>(0x12, 114);
const LOOP_GET_STATUS64: libc::Ioctl = 0x4c05;

/// A device's attributes in sysfs.
pub(super) struct Sysfs {
    /// The folder of the device, or of the one that it is a partition of.
    whole: PathBuf,
    pub(super) partition_start: Option<Vec<u8>>,
}

impl Sysfs {
    pub(super) fn of(status: &Statx) -> Self {
        let major = status.stx_rdev_major;
        let minor = status.stx_rdev_minor;
        let own = PathBuf::from(format!("/sys/dev/block/{major}:{minor}"));
        let partition_start = read(own.join("start"));
        let whole = if partition_start.is_some() { own.join("..") } else { own };
        Self { whole, partition_start }
    }

    pub(super) fn get(&self, name: &str) -> Option<Vec<u8>> {
        read(self.whole.join(name))
    }

    pub(super) fn number(&self, name: &str) -> Option<u32> {
        str::from_utf8(&self.get(name)?).ok()?.parse().ok()
    }
}

/// A small file's text, if it has any.
pub(super) fn read(path: impl AsRef<Path>) -> Option<Vec<u8>> {
    Some(fs::read(path).ok()?.trim_ascii().to_vec()).filter(|text| !text.is_empty())
}

/// Such a device opens for writing, and then fails each write.
pub(super) fn is_write_protected(device: &File) -> bool {
    ask(device, BLKROGET) != 0
}

/// Whether it starts where a physical sector does, as a partition may not.
pub(super) fn is_aligned(device: &File) -> bool {
    ask(device, BLKALIGNOFF) == 0
}

pub(super) fn minimum_io_bytes(device: &File) -> u32 {
    ask(device, BLKIOMIN)
}

pub(super) fn optimal_io_bytes(device: &File) -> u32 {
    ask(device, BLKIOOPT)
}

fn ask(device: &File, request: libc::Ioctl) -> u32 {
    let mut answer: libc::c_uint = 0;
    // SAFETY: each request that is passed here writes one `int` through the pointer.
    unsafe { libc::ioctl(device.as_raw_fd(), request, &raw mut answer) };
    answer
}

/// Its size now. Unlike a seek to the end, this takes no lock.
pub(super) fn size_bytes(device: &File) -> Option<u64> {
    let mut size: u64 = 0;
    // SAFETY: this request writes one 64-bit number through the pointer.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), BLKGETSIZE64, &raw mut size) };
    (result == 0).then_some(size)
}

/// The inode number of the file behind a loop device.
pub(super) fn loop_inode(device: &File) -> Option<u64> {
    // A `struct loop_info64`, whose second field is the inode.
    let mut info = [0_u64; 29];
    // SAFETY: this request writes one such structure, of 232 bytes, through the pointer.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64, &raw mut info) };
    (result == 0).then_some(info[1])
}

/// Tells the device that it need not keep these whole sectors.
pub(super) fn discard(device: &File, range: &Range<u64>) -> rustix::io::Result<()> {
    let extent = [range.start, range.end - range.start];
    // SAFETY: this request reads two 64-bit numbers through the pointer.
    match unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, &raw const extent) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

//! Opening, locking and sizing up a file or block device.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::mem;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use longbus_memory::Buffer;
use rustix::fs::{self, AtFlags, OFlags, SeekFrom, Statx, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags};
use uuid::Uuid;

use super::identity;
use super::storage::{Alignment, BOUNCE_BYTES, Medium, Storage};
use crate::open_error::check_geometry;
use crate::{FileOptions, Info, OpenError};

/// The page cache's unit, and the largest sector in common use.
const USUAL_BYTES: u32 = 4096;
/// `statfs` types of tmpfs and ramfs.
const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
const BLKROGET: libc::Ioctl = 0x125e;

pub(super) fn open(path: &Path, options: &FileOptions) -> Result<(Info, Storage), OpenError> {
    let mut opening = Opening { path, options, is_device: false };
    // Opening a pipe would wait, and opening a tape would rewind it.
    let kind = path.metadata().map_err(|error| opening.failed(error))?.file_type();
    opening.is_device = kind.is_block_device();
    if !opening.is_device && !kind.is_file() {
        let cause = "it is neither a regular file nor a block device";
        return Err(opening.refuse(ErrorKind::InvalidInput, cause, "name a disk image or a disk"));
    }
    let file = opening.open_locked()?;
    let size_bytes = fs::seek(&file, SeekFrom::End(0)).map_err(|error| opening.failed(error))?;
    opening.describe(file, None, size_bytes)
}

/// The file is open and locked already, and may have lost its name.
pub(super) fn inherit(
    file: File,
    path: &Path,
    options: &FileOptions,
    uuid: Uuid,
    size_bytes: u64,
) -> Result<(Info, Storage), OpenError> {
    let mut opening = Opening { path, options, is_device: false };
    opening.is_device = !file.metadata().map_err(|error| opening.failed(error))?.is_file();
    opening.describe(file, Some(uuid), size_bytes)
}

struct Opening<'a> {
    path: &'a Path,
    options: &'a FileOptions,
    is_device: bool,
}

impl Opening<'_> {
    fn open_locked(&self) -> Result<File, OpenError> {
        let writable = !self.options.read_only;
        let open = |flags| {
            let file =
                File::options().read(true).write(writable).custom_flags(flags).open(self.path);
            file.map_err(|error| self.failed(error))
        };
        // The kernel gives a device to one exclusive user, and counts a mount as one.
        let mut file = open(if self.is_device { libc::O_EXCL } else { 0 })?;
        if self.is_device && !writable {
            file = open(0)?;
        }
        if self.is_device && writable && is_write_protected(&file) {
            return Err(self.failed(Errno::ROFS));
        }
        match set_lock(&file, if writable { libc::F_WRLCK } else { libc::F_RDLCK }) {
            Ok(()) => Ok(file),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                let cause = "it is locked by another export or program";
                let remedy = "stop that one, or make both read-only";
                Err(self.refuse(ErrorKind::ResourceBusy, cause, remedy))
            }
            Err(error) => {
                let cause = format!("it cannot be locked: {error}");
                Err(self.refuse(error.kind(), cause, "move it to a file system that has locks"))
            }
        }
    }

    fn describe(
        &self,
        file: File,
        uuid: Option<Uuid>,
        size_bytes: u64,
    ) -> Result<(Info, Storage), OpenError> {
        let FileOptions { block_bytes, read_only, direct } = *self.options;
        check_geometry(self.path.display(), size_bytes, block_bytes)?;
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::DIOALIGN;
        let status = fs::statx(&file, "", AtFlags::EMPTY_PATH, wanted)
            .map_err(|error| self.failed(error))?;
        let uuid = match uuid {
            Some(known) => Ok(known),
            None if self.is_device => identity::of_device(self.path, &status),
            None => identity::of_file(self.path, &file, &status),
        };
        let uuid = uuid.map_err(|error| self.failed(error))?;

        let mut alignment = Alignment { sector_bytes: 1, zeroing_bytes: 1 };
        let mut physical_bytes = USUAL_BYTES;
        if self.is_device {
            alignment.zeroing_bytes = fs::ioctl_blksszget(&file).map_err(|e| self.failed(e))?;
            let own = fs::ioctl_blkpbszget(&file).map_err(|error| self.failed(error))?;
            physical_bytes = if direct { own } else { own.max(USUAL_BYTES) };
        }
        // This saves a look at the clock on each read. Only the file's owner may ask for it.
        let _ = add_flag(&file, OFlags::NOATIME);
        // A device's node is itself on a file system in memory.
        let medium = if !self.is_device && is_in_memory(&file) {
            Medium::Memory
        } else {
            if direct {
                alignment.sector_bytes = self.go_direct(&file, &status, alignment, size_bytes)?;
            }
            match can_refuse_to_wait(&file, alignment.sector_bytes) {
                true if direct => Medium::Direct,
                true => Medium::Cached,
                false => Medium::Opaque,
            }
        };

        let mut info = Info::new(self.path.display().to_string(), uuid, size_bytes, block_bytes);
        info.physical_block_bytes = physical_bytes.max(block_bytes).max(alignment.sector_bytes);
        (info.read_only, info.byte_addressable) = (read_only, medium != Medium::Direct);
        Ok((info, Storage::new(file, medium, alignment, size_bytes, self.options)))
    }

    /// Turns on `O_DIRECT`, and returns the sector size that it demands.
    fn go_direct(
        &self,
        file: &File,
        status: &Statx,
        alignment: Alignment,
        size_bytes: u64,
    ) -> Result<u32, OpenError> {
        let sector = if self.is_device {
            alignment.zeroing_bytes
        } else if status.stx_mask & StatxFlags::DIOALIGN.bits() != 0 {
            status.stx_dio_offset_align.max(status.stx_dio_mem_align)
        } else {
            USUAL_BYTES
        };
        let usable = sector.is_power_of_two() && sector <= BOUNCE_BYTES;
        if !usable || add_flag(file, OFlags::DIRECT).is_err() {
            let cause = "its file system does not support direct I/O";
            return Err(self.refuse(ErrorKind::Unsupported, cause, "serve it without `direct`"));
        }
        // Writing the last, partial sector would make the file longer.
        if !size_bytes.is_multiple_of(sector.into()) {
            let cause = format!("direct I/O needs a whole number of {sector}-byte sectors");
            let whole = size_bytes.next_multiple_of(sector.into());
            let remedy = format!("make it {whole} bytes, or serve it without `direct`");
            return Err(self.refuse(ErrorKind::InvalidInput, cause, remedy));
        }
        Ok(sector)
    }

    fn refuse(&self, kind: ErrorKind, cause: impl Display, remedy: impl Display) -> OpenError {
        OpenError::new(kind, self.path.display(), cause, remedy)
    }

    fn failed(&self, error: impl Into<io::Error>) -> OpenError {
        let error = error.into();
        let (cause, remedy) = match error.kind() {
            ErrorKind::NotFound => (
                "there is no such file",
                "check the path, or create it with `truncate -s SIZE FILE`",
            ),
            ErrorKind::PermissionDenied if self.options.read_only => {
                ("permission denied", "let this user read it")
            }
            ErrorKind::PermissionDenied => {
                ("permission denied", "let this user read and write it, or serve it read-only")
            }
            ErrorKind::ReadOnlyFilesystem => (
                "it is write-protected",
                "serve it read-only, or let this process write there (under systemd, ReadWritePaths=)",
            ),
            ErrorKind::ResourceBusy => (
                "it is mounted, or in use by another export or program",
                "unmount it or stop that one (`lsblk` shows mounts)",
            ),
            kind => return self.refuse(kind, error, "check the path and the storage behind it"),
        };
        self.refuse(error.kind(), cause, remedy)
    }
}

/// Locks or unlocks the whole file, without waiting.
///
/// The lock belongs to the open file, so two exports of one process exclude each other. Unlike
/// `flock`, it also meets QEMU's image locks, and misses the one that udev holds while it probes.
pub(super) fn set_lock(file: &File, kind: libc::c_int) -> io::Result<()> {
    // SAFETY: all zeros is a valid `flock`, which covers the whole file.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = kind.try_into().map_err(|_| ErrorKind::InvalidInput)?;
    // SAFETY: this command reads one `flock` through the pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Such a device opens for writing, and then fails each write.
fn is_write_protected(device: &File) -> bool {
    let mut protected: libc::c_int = 0;
    // SAFETY: this request writes one `int` through the pointer.
    unsafe { libc::ioctl(device.as_raw_fd(), BLKROGET, &raw mut protected) };
    protected != 0
}

fn add_flag(file: &File, flag: OFlags) -> rustix::io::Result<()> {
    fs::fcntl_setfl(file, fs::fcntl_getfl(file)? | flag)
}

fn is_in_memory(file: &File) -> bool {
    let kind = fs::fstatfs(file).ok().and_then(|status| u32::try_from(status.f_type).ok());
    kind.is_some_and(|kind| MEMORY_FILE_SYSTEMS.contains(&kind))
}

fn can_refuse_to_wait(file: &File, sector_bytes: u32) -> bool {
    Buffer::new(sector_bytes as usize).is_ok_and(|mut sector| {
        let list = &mut [IoSliceMut::new(&mut sector)];
        matches!(
            rustix::io::preadv2(file, list, 0, ReadWriteFlags::NOWAIT),
            Ok(_) | Err(Errno::AGAIN)
        )
    })
}

//! Opening, locking and sizing up a file or block device.

use std::fmt::Display;
use std::fs::{File, FileType};
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use longbus_memory::Buffer;
use rustix::fs::{self, Advice, AtFlags, OFlags, SeekFrom, Statx, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags};
use uuid::Uuid;

use super::device::{self, Sysfs};
use super::file_system::FileSystem;
use super::locks::{self, Refusal};
use super::storage::{Alignment, BOUNCE_BYTES, Medium, Storage};
use super::{Identity, image, uuids};
use crate::open_error::check_geometry;
use crate::workers::Domain;
use crate::{FileOptions, Info, OpenError};

/// The page cache's unit, and the largest sector in common use.
const USUAL_BYTES: u32 = 4096;

pub(super) struct Opened {
    pub(super) info: Info,
    pub(super) identity: Identity,
    pub(super) storage: Storage,
    /// It is known to be the exclusive user of its device.
    pub(super) exclusive: bool,
}

/// The logical block size of the block device at `path`, or `None` if that is no block device.
pub fn sector_bytes(path: impl AsRef<Path>) -> Result<Option<u32>, OpenError> {
    let path = path.as_ref();
    let options = &FileOptions { read_only: true, ..Default::default() };
    let opening = Opening { path, options, is_device: true };
    if !path.metadata().map_err(|error| opening.failed(error))?.file_type().is_block_device() {
        return Ok(None);
    }
    let device = File::open(path).map_err(|error| opening.failed(error))?;
    fs::ioctl_blksszget(device).map(Some).map_err(|error| opening.failed(error))
}

pub(super) fn open(path: &Path, options: &FileOptions) -> Result<Opened, OpenError> {
    let mut opening = Opening { path, options, is_device: false };
    // Opening a pipe would wait, and opening a tape would rewind it.
    let kind = path.metadata().map_err(|error| opening.failed(error))?.file_type();
    opening.accept(kind)?;
    let (file, exclusive) = opening.open_locked()?;
    let size_bytes = fs::seek(&file, SeekFrom::End(0)).map_err(|error| opening.failed(error))?;
    check_geometry(path.display(), size_bytes, options.block_bytes)
        .map_err(|error| opening.refuse_image(&file).unwrap_or(error))?;
    let opened = opening.describe(file, None, size_bytes)?;
    // What an earlier program left in the cache must not be written back later, over what another
    // machine has written since, nor be read as if it were durable. A failure is the disk's fault.
    if !options.read_only && (opening.is_device || !options.write_cache) {
        let _ = opened.storage.sync();
    }
    if opening.is_device {
        let _ = fs::fadvise(&opened.storage.file, 0, None, Advice::DontNeed);
    }
    Ok(Opened { exclusive, ..opened })
}

/// The file is open and locked already, and may have lost its name.
pub(super) fn inherit(
    file: File,
    path: &Path,
    options: &FileOptions,
    uuid: Uuid,
    size_bytes: u64,
) -> Result<Opened, OpenError> {
    check_geometry(path.display(), size_bytes, options.block_bytes)?;
    let mut opening = Opening { path, options, is_device: false };
    opening.accept(file.metadata().map_err(|error| opening.failed(error))?.file_type())?;
    opening.describe(file, Some(uuid), size_bytes)
}

struct Opening<'a> {
    path: &'a Path,
    options: &'a FileOptions,
    is_device: bool,
}

impl Opening<'_> {
    /// Refuses other kinds of file, to which the ioctls of block devices could mean anything.
    fn accept(&mut self, kind: FileType) -> Result<(), OpenError> {
        self.is_device = kind.is_block_device();
        if !self.is_device && !kind.is_file() {
            let cause = "it is neither a regular file nor a block device";
            return Err(self.refuse(ErrorKind::InvalidInput, cause, "name a disk image or a disk"));
        }
        Ok(())
    }

    /// Also tells whether the file is the exclusive user of a device.
    fn open_locked(&self) -> Result<(File, bool), OpenError> {
        let writable = !self.options.read_only;
        let open = |flags| {
            let file =
                File::options().read(true).write(writable).custom_flags(flags).open(self.path);
            file.map_err(|error| self.failed(error))
        };
        // The kernel gives a device to one exclusive user, and counts a mount as one.
        let (file, exclusive) = match open(if self.is_device { libc::O_EXCL } else { 0 }) {
            // One reader is that user for them all: see `MountGuard`.
            Err(busy) if !writable && busy.kind() == ErrorKind::ResourceBusy => {
                (open(0).ok().filter(locks::has_other_reader).ok_or(busy)?, false)
            }
            result => (result?, self.is_device),
        };
        if self.is_device && writable && device::is_write_protected(&file) {
            return Err(self.failed(Errno::ROFS));
        }
        let lock = if writable { locks::lock_for_writing } else { locks::lock_for_reading };
        match lock(&file) {
            Ok(()) => Ok((file, exclusive)),
            Err(Refusal::Locked) => {
                let cause = "it is locked by another export or program";
                let remedy = "stop that one, or make both read-only";
                Err(self.refuse(ErrorKind::ResourceBusy, cause, remedy))
            }
            Err(Refusal::QemuWrites) => {
                let cause = "QEMU has it open for writing, so it would change under hosts";
                let remedy = "stop that QEMU, or serve a snapshot or copy";
                Err(self.refuse(ErrorKind::ResourceBusy, cause, remedy))
            }
            Err(Refusal::Failed(error)) => {
                let cause = format!("it cannot be locked: {error}");
                Err(self.refuse(error.kind(), cause, "move it to a file system that has locks"))
            }
        }
    }

    /// Images are often not whole blocks, and padding one is no remedy.
    fn refuse_image(&self, file: &File) -> Option<OpenError> {
        let mut head = [0; 128];
        let len = file.read_at(&mut head, 0).ok()?;
        let cause =
            format!("it is a {} image, not a raw disk", image::format_of(&head[..len], &[])?);
        Some(self.refuse(
            ErrorKind::InvalidInput,
            cause,
            "convert it with `qemu-img convert -O raw`",
        ))
    }

    /// A file with an `inherited` UUID is still in use by another process, which shares its flags.
    fn describe(
        &self,
        file: File,
        inherited: Option<Uuid>,
        size_bytes: u64,
    ) -> Result<Opened, OpenError> {
        let FileOptions { block_bytes, read_only, direct, write_cache } = *self.options;
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::DIOALIGN;
        let status = fs::statx(&file, "", AtFlags::EMPTY_PATH, wanted)
            .map_err(|error| self.failed(error))?;
        let uuid = match inherited {
            Some(known) => Ok(known),
            None if self.is_device => uuids::of_device(self.path, &status),
            None => uuids::of_file(self.path, &file, &status),
        };
        let uuid = uuid.map_err(|error| self.failed(error))?;
        let mut info = Info::new(self.path.display().to_string(), uuid, size_bytes, block_bytes);
        info.read_only = read_only;
        info.volatile_cache = write_cache;
        info.byte_addressable = true;

        // This saves a look at the clock on each read. Only the file's owner may ask for it.
        let _ = set_flag(&file, OFlags::NOATIME, true);
        let mut alignment = Alignment { sector_bytes: 1, zeroing_bytes: 1 };
        let (sector, in_memory) = if self.is_device {
            alignment.zeroing_bytes = fs::ioctl_blksszget(&file).map_err(|e| self.failed(e))?;
            (alignment.zeroing_bytes, false)
        } else {
            let file_system = FileSystem::of(&file);
            info.deallocate_reads_zeros = file_system.punches_holes();
            (direct_sector_bytes(&status), file_system.is_in_memory())
        };
        let direct = match inherited {
            Some(_) => fs::fcntl_getfl(&file).map_err(|e| self.failed(e))?.contains(OFlags::DIRECT),
            None => direct && !in_memory && self.go_direct(&file, sector, size_bytes),
        };
        if direct {
            alignment.sector_bytes = sector;
        }
        let medium = if in_memory {
            Medium::Memory
        } else if !self.is_device && FileSystem::of(&file).is_remote() {
            Medium::Opaque
        } else {
            match read_first(&file, alignment.sector_bytes, ReadWriteFlags::NOWAIT) {
                Ok(()) | Err(Errno::AGAIN) if direct => Medium::Direct,
                Ok(()) | Err(Errno::AGAIN) => Medium::Cached,
                Err(_) => Medium::Opaque,
            }
        };
        self.measure(&file, &status, direct, &mut info)?;

        let identity = Identity::of(&file, &status, size_bytes);
        let domain = Domain(match self.is_device {
            true => fs::makedev(status.stx_rdev_major, status.stx_rdev_minor),
            false => fs::makedev(status.stx_dev_major, status.stx_dev_minor),
        });
        let storage =
            Storage::new(file, self.is_device, domain, medium, alignment, size_bytes, self.options);
        Ok(Opened { info, identity, storage, exclusive: false })
    }

    /// Fills in the sizes that suit the storage.
    fn measure(
        &self,
        file: &File,
        status: &Statx,
        direct: bool,
        info: &mut Info,
    ) -> Result<(), OpenError> {
        let (physical, minimum) = if self.is_device {
            info.optimal_io_bytes = device::optimal_io_bytes(file);
            info.discard_granularity_bytes =
                Sysfs::of(status).number("queue/discard_granularity").unwrap_or(0);
            // Linux no longer says whether a device reads as zeros after a discard.
            info.deallocate_reads_zeros = false;
            let physical = fs::ioctl_blkpbszget(file).map_err(|error| self.failed(error))?;
            let physical = if device::is_aligned(file) { physical } else { 0 };
            (physical, device::minimum_io_bytes(file).max(if direct { 0 } else { USUAL_BYTES }))
        } else {
            info.discard_granularity_bytes = USUAL_BYTES;
            (0, USUAL_BYTES.max(if direct { direct_sector_bytes(status) } else { 0 }))
        };
        info.physical_block_bytes = physical.max(info.block_bytes);
        info.minimum_io_bytes = minimum.max(info.physical_block_bytes);
        Ok(())
    }

    /// Turns on `O_DIRECT`, if all of the file can be served so.
    fn go_direct(&self, file: &File, sector: u32, size_bytes: u64) -> bool {
        let usable = sector.is_power_of_two() && (2..=BOUNCE_BYTES).contains(&sector);
        // Writing a last, partial sector would make the file longer.
        let whole = usable && size_bytes.is_multiple_of(sector.into());
        if !whole || set_flag(file, OFlags::DIRECT, true).is_err() {
            return false;
        }
        // Stacked file systems take the flag, and find out only later that what lies below does not.
        let refused = !self.is_device
            && read_first(file, sector, ReadWriteFlags::empty()) == Err(Errno::INVAL);
        !refused || set_flag(file, OFlags::DIRECT, false).is_err()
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

/// What direct I/O on a regular file must be multiples of, or 0 if it has none.
fn direct_sector_bytes(status: &Statx) -> u32 {
    match status.stx_mask & StatxFlags::DIOALIGN.bits() {
        0 => USUAL_BYTES,
        _ => status.stx_dio_offset_align.max(status.stx_dio_mem_align),
    }
}

fn set_flag(file: &File, flag: OFlags, on: bool) -> rustix::io::Result<()> {
    let mut flags = fs::fcntl_getfl(file)?;
    flags.set(flag, on);
    fs::fcntl_setfl(file, flags)
}

fn read_first(file: &File, len_bytes: u32, flags: ReadWriteFlags) -> rustix::io::Result<()> {
    let mut buffer = Buffer::new(len_bytes as usize).map_err(|_| Errno::NOMEM)?;
    rustix::io::preadv2(file, &mut [IoSliceMut::new(&mut buffer)], 0, flags).map(drop)
}

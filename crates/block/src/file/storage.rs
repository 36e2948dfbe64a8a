//! An open file, and every operation on it as plain system calls.

mod bounce;

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use longbus_memory::PAGE_BYTES;
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, OFlags, SeekFrom, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};

pub(super) use self::bounce::BOUNCE_BYTES;
use super::claims::Claims;
use super::syncs::Syncs;
use super::{device, locks, transfer};
use crate::open_error::check_growth;
use crate::workers::Blocking;
use crate::{Error, FileOptions, Op, OpKind};
use crate::{Info, OpenError};

/// How reads and writes can be done without holding up an I/O thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Medium {
    /// The file is in memory, so they never wait.
    Memory,
    /// They go through the page cache, which can say that it would wait.
    Cached,
    /// They go to the device, which can work in the background.
    Direct,
    /// The file system ignores requests not to wait, as FUSE does. It can stall even a ring.
    Opaque,
}

/// What the kernel asks of offsets and lengths. Both are powers of two, and 1 if anything goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alignment {
    /// For reads and writes.
    pub(super) sector_bytes: u32,
    /// For `fallocate` and discards.
    pub(super) zeroing_bytes: u32,
}

#[derive(Debug)]
pub(super) struct Storage {
    pub(super) file: File,
    pub(super) medium: Medium,
    /// Each change is made durable before it completes.
    pub(super) write_through: bool,
    /// The file has `O_DIRECT`. It loses that if it grows to a size that is not whole sectors.
    direct: AtomicBool,
    is_device: bool,
    alignment: Alignment,
    read_only: bool,
    size_bytes: AtomicU64,
    /// The file was once seen to be too small. What lay beyond is lost, even if it has grown again.
    shrunk: AtomicBool,
    /// Present if blocks are smaller than sectors, or once an operation has been about part of one.
    claims: OnceLock<Claims>,
    pub(super) syncs: Syncs,
}

impl Storage {
    pub(super) fn new(
        file: File,
        is_device: bool,
        medium: Medium,
        alignment: Alignment,
        size_bytes: u64,
        options: &FileOptions,
    ) -> Self {
        let splits_sectors = options.block_bytes < alignment.sector_bytes;
        Self {
            direct: AtomicBool::new(alignment.sector_bytes > 1),
            file,
            is_device,
            medium,
            write_through: !options.write_cache && medium != Medium::Memory,
            alignment,
            read_only: options.read_only,
            size_bytes: AtomicU64::new(size_bytes),
            shrunk: AtomicBool::new(false),
            claims: if splits_sectors { Claims::new().into() } else { OnceLock::new() },
            syncs: Syncs::default(),
        }
    }

    #[inline]
    pub(super) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Acquire)
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    pub(super) fn fault(&self) -> Option<Error> {
        let shrunk = self.shrunk.load(Ordering::Relaxed).then_some(Error::Shrunk);
        shrunk.or(self.syncs.has_failed().then_some(Error::SyncFailed))
    }

    pub(super) fn inherit_fault(&self, fault: Error) {
        match fault {
            Error::Shrunk => self.shrunk.store(true, Ordering::Relaxed),
            _ => self.syncs.inherit_failure(),
        }
    }

    /// Notices if a regular file has shrunk, without waiting for its storage.
    #[cold]
    pub(super) fn watch(&self) {
        let size_bytes = self.size_bytes();
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        if let Ok(now) = fs::statx(&self.file, c"", flags, StatxFlags::TYPE | StatxFlags::SIZE)
            && FileType::from_raw_mode(now.stx_mode.into()).is_file()
            && now.stx_size < size_bytes
        {
            self.shrunk.store(true, Ordering::Relaxed);
        }
    }

    /// Takes up the size that the file now has.
    pub(super) fn grow(&self, info: &Info) -> Result<(), OpenError> {
        let refuse = |kind, cause, remedy| OpenError::new(kind, &info.description, cause, remedy);
        let end = fs::seek(&self.file, SeekFrom::End(0))
            .map_err(|errno| refuse(errno.kind(), errno.to_string(), "check its storage"))?;
        self.shrunk.fetch_or(end < info.size_bytes, Ordering::Relaxed);
        check_growth(info, end)?;
        if self.shrunk.load(Ordering::Relaxed) {
            let invalid = std::io::ErrorKind::InvalidInput;
            let cause = "it lost its end earlier";
            return Err(refuse(invalid, cause.to_owned(), "reopen it to accept the loss"));
        }
        if self.is_direct() && !end.is_multiple_of(self.alignment.sector_bytes.into()) {
            self.leave_direct().map_err(|errno| {
                refuse(errno.kind(), errno.to_string(), "make it a whole number of sectors")
            })?;
        }
        self.size_bytes.fetch_max(end, Ordering::Release);
        Ok(())
    }

    /// Goes over to the page cache, since a direct write of a last, partial sector would make the
    /// file longer. No write is in flight meanwhile: the cache could keep what it replaces.
    fn leave_direct(&self) -> rustix::io::Result<()> {
        // Only blocks that are smaller than sectors come here, so every write has a claim.
        let claims = self.claims.get_or_init(Claims::new);
        claims.claim(0..u64::MAX);
        let result = fs::fcntl_getfl(&self.file)
            .and_then(|flags| fs::fcntl_setfl(&self.file, flags - OFlags::DIRECT));
        self.direct.store(result.is_err(), Ordering::Release);
        claims.release(0..u64::MAX);
        result
    }

    /// What reads and writes must now be multiples of.
    #[inline]
    fn sector_bytes(&self) -> u32 {
        if self.is_direct() { self.alignment.sector_bytes } else { 1 }
    }

    /// Has changes take turns from now on, if `op` shows that the caller splits sectors.
    #[inline]
    pub(super) fn notice_part_of_sector(&self, op: &Op) {
        if (op.offset_bytes | op.len_bytes) & u64::from(self.alignment.sector_bytes - 1) != 0 {
            self.claims.get_or_init(Claims::new);
        }
    }

    /// Refuses what must not reach the file.
    #[inline]
    pub(super) fn check(&self, kind: OpKind, offset: u64, len: u64) -> Result<(), Error> {
        let end = offset.saturating_add(len);
        if self.read_only && !matches!(kind, OpKind::Read | OpKind::Flush) {
            Err(Error::ReadOnly)
        } else if self.shrunk.load(Ordering::Relaxed) {
            Err(Error::Shrunk)
        } else if end <= self.size_bytes() {
            Ok(())
        } else {
            Err(Error::INVALID)
        }
    }

    /// Whether the kernel takes this read or write as it is.
    #[inline]
    pub(super) fn is_aligned(&self, op: &Op) -> bool {
        let mask = self.sector_bytes() as usize - 1;
        let fits = |piece: &[u8]| (piece.len() | (piece.as_ptr().addr() % PAGE_BYTES)) & mask == 0;
        mask == 0
            || (op.offset_bytes & mask as u64 == 0 && op.data.slices(0..op.data.len()).all(fits))
    }

    /// Takes the turn that a read or write needs to go through a ring. Returns whether it needed
    /// one, which [`release`](Self::release) ends, or `None` if it must go to a thread.
    #[inline]
    pub(super) fn claim_for_ring(&self, op: &Op) -> Option<bool> {
        // Through the cache, a write that syncs itself could have its error reported to another.
        if !self.is_aligned(op) || (self.writes_through(op) && !self.is_direct()) {
            return None;
        }
        self.claims_for(op).map_or(Some(false), |it| it.try_claim(self.sectors(op)).then_some(true))
    }

    /// The outcome of a transfer to which a ring gave `result`.
    #[inline]
    pub(super) fn after_ring(&self, op: &Op, result: Result<(), Error>) -> Result<(), Error> {
        match result {
            _ if !self.writes_through(op) => result,
            Ok(()) if self.syncs.has_failed() => Err(Error::SyncFailed),
            Ok(()) | Err(Error::NoSpace) => result,
            // The kernel does not say whether it was the write that failed, or its sync.
            Err(_) => result.inspect_err(|_| self.syncs.fail()),
        }
    }

    #[inline]
    fn writes_through(&self, op: &Op) -> bool {
        self.write_through && !matches!(op.kind, OpKind::Read | OpKind::Flush)
    }

    #[inline]
    pub(super) fn release(&self, op: &Op) {
        if let Some(claims) = self.claims_for(op) {
            claims.release(self.sectors(op));
        }
    }

    /// Records that a read met the end of the file, and returns its error.
    #[cold]
    pub(super) fn met_end(&self) -> Error {
        self.shrunk.store(true, Ordering::Relaxed);
        Error::Shrunk
    }

    #[inline]
    fn claims_for(&self, op: &Op) -> Option<&Claims> {
        self.claims.get().filter(|_| !matches!(op.kind, OpKind::Read | OpKind::Flush))
    }

    fn sectors(&self, op: &Op) -> Range<u64> {
        widen(range_of(op), self.alignment.sector_bytes)
    }

    fn measure(&self) -> Result<(), Error> {
        let size_bytes = self.size_bytes();
        let end = fs::seek(&self.file, SeekFrom::End(0)).map_err(from_errno)?;
        self.shrunk.fetch_or(end < size_bytes, Ordering::Relaxed);
        self.check(OpKind::Read, 0, size_bytes)
    }

    pub(super) fn sync(&self) -> Result<(), Error> {
        self.syncs.run(|| retry_on_intr(|| fs::fdatasync(&self.file)).map_err(from_errno))
    }

    /// `fdatasync` covers the size, since the data cannot be read back without it.
    pub(super) fn sync_size(&self) -> Result<(), Error> {
        if self.is_device || self.read_only || self.medium == Medium::Memory {
            return Ok(());
        }
        self.sync()
    }

    fn flush(&self) -> Result<(), Error> {
        if self.read_only {
            return Ok(());
        }
        self.sync()?;
        self.measure()
    }

    fn discard(&self, op: &Op) -> Result<(), Error> {
        let mut unit = u64::from(self.alignment.zeroing_bytes);
        if self.is_device && !self.is_direct() {
            // The kernel zeroes part of a cached page, which would change back when it is evicted.
            unit = unit.max(rustix::param::page_size() as u64);
        }
        let range = range_of(op);
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let inner = range.start.next_multiple_of(unit)..range.end - range.end % unit;
        if inner.is_empty() {
            return Ok(());
        }
        let result = retry_on_intr(|| match self.is_device {
            true => device::discard(&self.file, &inner),
            false => fs::fallocate(&self.file, hole, inner.start, inner.end - inner.start),
        });
        match result {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            _ => result.map_err(from_errno),
        }
    }

    fn zero(&self, op: &Op) -> Result<(), Error> {
        let free = FallocateFlags::PUNCH_HOLE;
        let keep = FallocateFlags::ZERO_RANGE;
        let modes = if op.kind == OpKind::Deallocate { [free, keep] } else { [keep, free] };
        let write_zeros = |range| self.write_bounced(range, |_, bytes| bytes.fill(0));

        let range = range_of(op);
        let unit = u64::from(self.alignment.zeroing_bytes);
        let inner = range.start.next_multiple_of(unit)..range.end - range.end % unit;
        if !inner.is_empty() {
            for mode in modes.map(|mode| mode | FallocateFlags::KEEP_SIZE) {
                let len = inner.end - inner.start;
                match retry_on_intr(|| fs::fallocate(&self.file, mode, inner.start, len)) {
                    Ok(()) => {
                        write_zeros(range.start..inner.start)?;
                        return write_zeros(inner.end..range.end);
                    }
                    Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
                    Err(errno) => return Err(from_errno(errno)),
                }
            }
        }
        write_zeros(range)
    }
}

impl Blocking for Storage {
    #[inline]
    fn execute(&self, op: &mut Op) -> Result<(), Error> {
        let claims = self.claims_for(op);
        if let Some(claims) = claims {
            claims.claim(self.sectors(op));
        }
        let mut result = match op.kind {
            OpKind::Read if self.is_aligned(op) => {
                transfer::read(&self.file, op.offset_bytes, &mut op.data, ReadWriteFlags::empty())
            }
            OpKind::Write if self.is_aligned(op) => {
                transfer::write(&self.file, op.offset_bytes, &op.data)
            }
            OpKind::Read => self.read_bounced(op),
            OpKind::Write => {
                self.write_bounced(range_of(op), |at, bytes| op.data.read_at(at, bytes))
            }
            OpKind::Flush => self.flush(),
            OpKind::CompareAndWrite => Err(Error::NotAtomic),
            OpKind::WriteZeroes | OpKind::Deallocate => self.zero(op),
            OpKind::Discard => self.discard(op),
        };
        if claims.is_some() {
            self.release(op);
        }
        if self.writes_through(op) {
            result = result.and_then(|()| self.sync());
        }
        result.map_err(|error| if error == Error::Shrunk { self.met_end() } else { error })
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // Closing would unlock too, but late if the kernel or a forked child still has the file.
        locks::unlock(&self.file);
    }
}

fn from_errno(errno: Errno) -> Error {
    Error::from_errno(errno.raw_os_error())
}

fn range_of(op: &Op) -> Range<u64> {
    op.offset_bytes..op.offset_bytes + op.len_bytes
}

fn widen(range: Range<u64>, unit: u32) -> Range<u64> {
    let unit = u64::from(unit);
    range.start - range.start % unit..range.end.next_multiple_of(unit)
}

//! An open file, and every operation on it as plain system calls.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use longbus_memory::{Buffer, PAGE_BYTES};
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, SeekFrom, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};

use super::claims::Claims;
use super::{open, transfer};
use crate::open_error::check_growth;
use crate::workers::Blocking;
use crate::{Error, FileOptions, Op, OpKind};
use crate::{Info, OpenError};

/// The size of a thread's bounce buffer, and so the largest sector that can be handled.
pub(super) const BOUNCE_BYTES: u32 = 256 << 10;

thread_local! {
    static BOUNCE: RefCell<Option<Buffer>> = const { RefCell::new(None) };
}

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
    /// For `fallocate`.
    pub(super) zeroing_bytes: u32,
}

#[derive(Debug)]
pub(super) struct Storage {
    pub(super) file: File,
    pub(super) medium: Medium,
    alignment: Alignment,
    read_only: bool,
    size_bytes: AtomicU64,
    /// The file was once seen to be too small. What lay beyond is lost, even if it has grown again.
    shrunk: AtomicBool,
    /// Present if blocks are smaller than sectors.
    claims: Option<Claims>,
    /// Held during a sync: the kernel reports lost writes to only one of several racing calls.
    syncing: Mutex<()>,
    sync_failed: AtomicBool,
}

impl Storage {
    pub(super) fn new(
        file: File,
        medium: Medium,
        alignment: Alignment,
        size_bytes: u64,
        options: &FileOptions,
    ) -> Self {
        Self {
            file,
            medium,
            alignment,
            read_only: options.read_only,
            size_bytes: AtomicU64::new(size_bytes),
            shrunk: AtomicBool::new(false),
            claims: (options.block_bytes < alignment.sector_bytes).then(Claims::new),
            syncing: Mutex::new(()),
            sync_failed: AtomicBool::new(false),
        }
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    pub(super) fn fault(&self) -> Option<Error> {
        let faults = [(&self.shrunk, Error::Shrunk), (&self.sync_failed, Error::SyncFailed)];
        faults.into_iter().find_map(|(seen, error)| seen.load(Ordering::Relaxed).then_some(error))
    }

    pub(super) fn inherit_fault(&self, fault: Error) {
        let seen = if fault == Error::Shrunk { &self.shrunk } else { &self.sync_failed };
        seen.store(true, Ordering::Relaxed);
    }

    /// Notices if a regular file has shrunk, without waiting for its storage.
    #[cold]
    pub(super) fn watch(&self) {
        let (size_bytes, flags) =
            (self.size_bytes(), AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC);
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
        let (invalid, sector) = (std::io::ErrorKind::InvalidInput, self.alignment.sector_bytes);
        if !end.is_multiple_of(sector.into()) {
            let cause = format!("direct I/O needs a whole number of {sector}-byte sectors");
            return Err(refuse(invalid, cause, "make it a little larger"));
        }
        if self.shrunk.load(Ordering::Relaxed) {
            let cause = "it lost its end earlier".to_owned();
            return Err(refuse(invalid, cause, "reopen it to accept the loss"));
        }
        self.size_bytes.fetch_max(end, Ordering::Release);
        Ok(())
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
            Err(Error::Os(libc::EINVAL))
        }
    }

    /// Whether the kernel takes this read or write as it is.
    #[inline]
    pub(super) fn is_aligned(&self, op: &Op) -> bool {
        let mask = self.alignment.sector_bytes as usize - 1;
        let fits = |piece: &[u8]| (piece.len() | (piece.as_ptr().addr() % PAGE_BYTES)) & mask == 0;
        mask == 0
            || (op.offset_bytes & mask as u64 == 0 && op.data.slices(0..op.data.len()).all(fits))
    }

    /// Takes the turn that `op` needs, if that is free. [`release`](Self::release) ends it.
    pub(super) fn try_claim(&self, op: &Op) -> bool {
        self.claims_for(op).is_none_or(|claims| claims.try_claim(self.sectors(op)))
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
        self.claims.as_ref().filter(|_| !matches!(op.kind, OpKind::Read | OpKind::Flush))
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

    fn flush(&self) -> Result<(), Error> {
        if self.read_only {
            return Ok(());
        }
        sticky_sync(&self.syncing, &self.sync_failed, || {
            retry_on_intr(|| fs::fdatasync(&self.file)).map_err(from_errno)
        })?;
        self.measure()
    }

    fn zero(&self, op: &Op) -> Result<(), Error> {
        let (free, keep) = (FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE);
        let modes = if op.kind == OpKind::Deallocate { [free, keep] } else { [keep, free] };
        let write_zeros = |range| self.write_bounced(range, |_, bytes| bytes.fill(0));

        let (range, unit) = (range_of(op), u64::from(self.alignment.zeroing_bytes));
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

    fn read_bounced(&self, op: &mut Op) -> Result<(), Error> {
        self.bounce(range_of(op), |window| {
            transfer::read_slice(&self.file, window.offset, window.bytes)?;
            op.data.write_at(window.done, &window.bytes[window.wanted]);
            Ok(())
        })
    }

    /// Writes what `produce` gives for each position in `range`, keeping the rest of its sectors.
    fn write_bounced(
        &self,
        range: Range<u64>,
        produce: impl Fn(usize, &mut [u8]),
    ) -> Result<(), Error> {
        let sector = self.alignment.sector_bytes as usize;
        self.bounce(range, |Window { offset, bytes, wanted, done }| {
            let (last, head_is_kept) = (bytes.len() - sector, wanted.start > 0);
            if head_is_kept {
                transfer::read_slice(&self.file, offset, &mut bytes[..sector])?;
            }
            if wanted.end < bytes.len() && (last > 0 || !head_is_kept) {
                transfer::read_slice(&self.file, offset + last as u64, &mut bytes[last..])?;
            }
            produce(done, &mut bytes[wanted]);
            transfer::write_slice(&self.file, offset, bytes)
        })
    }

    /// Passes the sectors that hold `range` through this thread's bounce buffer.
    fn bounce(
        &self,
        range: Range<u64>,
        mut visit: impl FnMut(Window<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        let sectors = widen(range.clone(), self.alignment.sector_bytes);
        BOUNCE.with_borrow_mut(|buffer| {
            let buffer = match buffer {
                Some(buffer) => buffer,
                None => buffer
                    .insert(Buffer::new(BOUNCE_BYTES as usize).map_err(|e| Error::from_io(&e))?),
            };
            let mut done = 0;
            for offset in sectors.clone().step_by(buffer.len()) {
                let place = |at: u64| {
                    u32::try_from(at.saturating_sub(offset))
                        .map_or(BOUNCE_BYTES, |place| place.min(BOUNCE_BYTES))
                        as usize
                };
                let wanted = place(range.start)..place(range.end);
                let bytes = &mut buffer[..place(sectors.end)];
                visit(Window { offset, bytes, wanted: wanted.clone(), done })?;
                done += wanted.len();
            }
            Ok(())
        })
    }
}

/// Some whole sectors in the bounce buffer.
struct Window<'a> {
    /// Where they lie in the file.
    offset: u64,
    bytes: &'a mut [u8],
    /// The part of `bytes` that the operation is about.
    wanted: Range<usize>,
    /// How many of the operation's bytes come before that part.
    done: usize,
}

impl Blocking for Storage {
    #[inline]
    fn execute(&self, op: &mut Op) -> Result<(), Error> {
        if let Some(claims) = self.claims_for(op) {
            claims.claim(self.sectors(op));
        }
        let result = match op.kind {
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
        };
        self.release(op);
        result.map_err(|error| if error == Error::Shrunk { self.met_end() } else { error })
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // Closing would unlock too, but late if the kernel or a forked child still has the file.
        let _ = open::set_lock(&self.file, libc::F_UNLCK);
    }
}

/// After a failed sync the kernel drops the pages that it could not write, and the next sync
/// succeeds without them.
fn sticky_sync(
    syncing: &Mutex<()>,
    failed: &AtomicBool,
    sync: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let _turn = syncing.lock().unwrap_or_else(PoisonError::into_inner);
    if failed.load(Ordering::Relaxed) {
        return Err(Error::SyncFailed);
    }
    sync().inspect_err(|_| failed.store(true, Ordering::Relaxed))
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_sync_that_races_with_a_failing_one_fails_too() {
        let (syncing, failed, started) = (Mutex::new(()), AtomicBool::new(false), Barrier::new(2));
        thread::scope(|scope| {
            scope.spawn(|| {
                let result = sticky_sync(&syncing, &failed, || {
                    started.wait();
                    thread::sleep(Duration::from_millis(20));
                    Err(Error::NoSpace)
                });
                assert_eq!(result, Err(Error::NoSpace));
            });
            started.wait();
            assert_eq!(sticky_sync(&syncing, &failed, || Ok(())), Err(Error::SyncFailed));
        });
    }
}

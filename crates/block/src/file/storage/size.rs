//! Following the size of a file or device: growth, loss of its end, and removal of a drive.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, AtFlags, OFlags, SeekFrom, StatxFlags};
use rustix::time::{ClockId, clock_gettime};

use super::{Storage, from_errno};
use crate::file::claims::Claims;
use crate::file::device;
use crate::open_error::check_growth;
use crate::{Error, Info, OpKind, OpenError};

impl Storage {
    /// Notices if a regular file has shrunk, before an operation that ends at `end`.
    ///
    /// A write past the end of such a file turns what was lost into zeros, so the size is looked at
    /// once in each tick of the kernel's clock. Only a write of the last block could hide the loss
    /// for good, so that one always looks.
    #[inline]
    pub(in crate::file) fn watch(&self, last_tick: &AtomicU64, end: u64) {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let tick = now.tv_sec.unsigned_abs() << 32 | now.tv_nsec.unsigned_abs();
        if tick != last_tick.load(Ordering::Acquire) || end == self.size_bytes() {
            self.look_at_size();
            last_tick.store(tick, Ordering::Release);
        }
    }

    /// Only an [opaque](super::Medium::Opaque) file system may wait here.
    #[cold]
    fn look_at_size(&self) {
        let size_bytes = self.size_bytes();
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        if !self.is_device
            && let Ok(now) = fs::statx(&self.file, c"", flags, StatxFlags::SIZE)
            && now.stx_size < size_bytes
        {
            self.lose(Error::Shrunk);
        }
    }

    /// Fails if the end of the disk has been lost. This may wait.
    pub(super) fn measure(&self) -> Result<(), Error> {
        let size_bytes = self.size_bytes();
        let end = fs::seek(&self.file, SeekFrom::End(0)).map_err(from_errno)?;
        if end < size_bytes {
            return Err(Error::Shrunk);
        }
        self.check(OpKind::Read, 0, size_bytes)
    }

    /// Gives the true cause of a failure, and records a loss. This does not wait.
    ///
    /// The kernel sets the size of a drive that has gone to zero. Reads then find the end of the
    /// file, writes find no space, and what was in flight fails.
    #[cold]
    pub(in crate::file) fn explain(&self, error: Error) -> Error {
        let size_bytes = self.size_bytes();
        match self.is_device.then(|| device::size_bytes(&self.file)).flatten() {
            Some(0) => self.lose(Error::Removed),
            Some(now) if now < size_bytes => self.lose(Error::Shrunk),
            _ if error == Error::Shrunk => self.lose(error),
            _ => error,
        }
    }

    /// Records a loss unless there has been one, and returns the first.
    pub(super) fn lose(&self, loss: Error) -> Error {
        *self.loss.get_or_init(|| loss)
    }

    /// Takes up the size that the file now has.
    pub(in crate::file) fn grow(&self, info: &Info) -> Result<(), OpenError> {
        let refuse = |kind, cause, remedy| OpenError::new(kind, &info.description, cause, remedy);
        let end = fs::seek(&self.file, SeekFrom::End(0))
            .map_err(|errno| refuse(errno.kind(), errno.to_string(), "check its storage"))?;
        if end < info.size_bytes {
            self.explain(Error::Shrunk);
        }
        if self.loss.get() == Some(&Error::Removed) {
            let cause = Error::Removed.to_string();
            return Err(refuse(ErrorKind::NotFound, cause, "put it back, and reopen it"));
        }
        check_growth(info, end)?;
        if self.loss.get().is_some() {
            let cause = "it lost its end earlier".to_owned();
            return Err(refuse(ErrorKind::InvalidInput, cause, "reopen it to accept the loss"));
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
}

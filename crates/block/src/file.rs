//! A disk in a file or on a block device.

mod claims;
mod identity;
mod open;
pub(crate) mod ring;
mod storage;
mod transfer;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::io::ReadWriteFlags;
use rustix::time::{ClockId, Timespec, clock_gettime};
use uuid::Uuid;

use self::storage::{Medium, Storage};
use crate::open_error::keep_size;
use crate::workers::{Blocking, INLINE_ZEROING_BYTES, Port, Workers};
use crate::{Backend, Channel, Error, Info, Io, Op, OpKind, OpenError, Submitted};

/// The most threads that read, write and zero one disk.
const MAX_THREADS: usize = 16;

/// How to serve a file or block device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileOptions {
    /// The block size that hosts see: 512, the default, or 4096. The storage's own may be larger.
    pub block_bytes: u32,
    /// Refuse every change, and share the file with other readers.
    pub read_only: bool,
    /// Bypass the page cache (`O_DIRECT`). A file in memory has none to bypass.
    pub direct: bool,
}

impl Default for FileOptions {
    fn default() -> Self {
        Self { block_bytes: 512, read_only: false, direct: false }
    }
}

/// A regular file or a block device, locked for as long as the disk or a channel to it exists.
#[derive(Debug)]
pub struct FileDisk {
    info: Info,
    storage: Arc<Storage>,
    workers: Workers<Storage>,
    /// For writes to a cached file, which the kernel does one at a time. A ring would not do: it
    /// sorts them into 64 queues by a hash, where a stalled file holds up others.
    writer: Option<Workers<Storage>>,
    flusher: Workers<Storage>,
}

impl FileDisk {
    /// Opens and locks `path`, whose size becomes the capacity. This may wait for the disk.
    pub fn open(path: impl AsRef<Path>, options: &FileOptions) -> Result<Self, OpenError> {
        open::open(path.as_ref(), options).map(Self::with)
    }

    /// The same disk as the one whose [descriptor](Backend::descriptors) was copied, with that
    /// one's `options`, `uuid` and size. `path` is only its name. Only one of the two may be in use
    /// at a time, and dropping either unlocks the file for both.
    pub fn inherit(
        file: File,
        path: impl AsRef<Path>,
        options: &FileOptions,
        uuid: Uuid,
        size_bytes: u64,
    ) -> Result<Self, OpenError> {
        open::inherit(file, path.as_ref(), options, uuid, size_bytes).map(Self::with)
    }

    /// Takes on the [`Info::fault`] of the disk that it was inherited from.
    pub fn inherit_fault(&self, fault: Error) {
        self.storage.inherit_fault(fault);
    }

    fn with((info, storage): (Info, Storage)) -> Self {
        let (workers, flusher) = (Workers::parallel(MAX_THREADS), Workers::merging());
        let is_file = storage.file.metadata().is_ok_and(|file| file.is_file());
        let writer = (storage.medium == Medium::Cached && is_file).then(Workers::serial);
        Self { info, storage: Arc::new(storage), workers, writer, flusher }
    }
}

impl Backend for FileDisk {
    fn info(&self) -> Info {
        let (size_bytes, fault) = (self.storage.size_bytes(), self.storage.fault());
        Info { size_bytes, fault, ..self.info.clone() }
    }

    fn rescan(&self, size_bytes: Option<u64>) -> Result<(), OpenError> {
        keep_size(&self.info(), size_bytes)?;
        self.storage.grow(&self.info())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.storage.file.as_fd()]
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        let (port, storage) = (Port::new(&self.storage, io), Arc::clone(&self.storage));
        Ok(Box::new(FileChannel { disk: self, storage, port, watched_at: Timespec::default() }))
    }
}

struct FileChannel {
    disk: Arc<FileDisk>,
    storage: Arc<Storage>,
    port: Port<Storage>,
    /// When it last looked at the file's size.
    watched_at: Timespec,
}

impl FileChannel {
    /// Refuses what must not reach the file.
    ///
    /// A write past the end of a file that has shrunk turns what was lost into zeros, so the size
    /// is looked at once in each tick of the kernel's clock. Only a write of the last block could
    /// hide the loss for good, so that one always looks.
    #[inline]
    fn check(&mut self, kind: OpKind, offset: u64, len: u64) -> Result<(), Error> {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        if now != self.watched_at || offset.saturating_add(len) == self.storage.size_bytes() {
            self.watched_at = now;
            self.storage.watch();
        }
        self.storage.check(kind, offset, len)
    }

    /// Starts a read or write on storage that can say when it would wait.
    fn transfer(&self, io: &mut Io, mut op: Op) -> Submitted {
        let storage = &*self.storage;
        if storage.medium == Medium::Cached && op.kind == OpKind::Read {
            // Whatever stops this attempt, the one that may wait finds out what it means.
            let flags = ReadWriteFlags::NOWAIT;
            if transfer::read(&storage.file, op.offset_bytes, &mut op.data, flags).is_ok() {
                return Submitted::Done(op.complete(Ok(())));
            }
        }
        if let (OpKind::Write, Some(writer)) = (op.kind, &self.disk.writer) {
            return writer.submit(io, &self.port, op);
        }
        if storage.is_aligned(&op)
            && let Some(ring) = io.ring()
        {
            let Some(port) = self.port.admit() else {
                return Submitted::Full(op);
            };
            if storage.try_claim(&op) {
                ring.start(port, op);
                return Submitted::Pending;
            }
        }
        self.disk.workers.submit(io, &self.port, op)
    }
}

impl Channel for FileChannel {
    fn submit(&mut self, io: &mut Io, mut op: Op) -> Submitted {
        if let Err(error) = self.check(op.kind, op.offset_bytes, op.len_bytes) {
            return Submitted::Done(op.complete(Err(error)));
        }
        match (self.storage.medium, op.kind) {
            (Medium::Memory, _) if !op.is_zeroing() || op.len_bytes <= INLINE_ZEROING_BYTES => {
                let result = self.storage.execute(&mut op);
                Submitted::Done(op.complete(result))
            }
            (Medium::Cached | Medium::Direct, OpKind::Read | OpKind::Write) => {
                self.transfer(io, op)
            }
            (_, OpKind::Flush) => self.disk.flusher.submit(io, &self.port, op),
            _ => self.disk.workers.submit(io, &self.port, op),
        }
    }

    fn write_now(&mut self, offset_bytes: u64, data: &[u8]) -> Option<Result<(), Error>> {
        (self.storage.medium == Medium::Memory).then(|| {
            self.check(OpKind::Write, offset_bytes, data.len() as u64)?;
            transfer::write_slice(&self.storage.file, offset_bytes, data)
        })
    }
}

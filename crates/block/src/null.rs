//! A disk that keeps nothing.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use longbus_memory::{Lease, Lender, SharedMemory};
use uuid::Uuid;

use crate::open_error::{check_geometry, check_growth};
use crate::{Access, Backend, Channel, Error, Info, Io, Op, OpKind, OpenError, Submitted};

/// The longest read that is answered with a lease.
const ZEROS_BYTES: usize = 1 << 20;

/// Drops what is written and reads as zeros. It measures everything but the storage.
#[derive(Debug)]
pub struct NullDisk {
    info: Info,
    size_bytes: AtomicU64,
    zeros: Arc<SharedMemory>,
}

impl NullDisk {
    /// A disk of `size_bytes`, in blocks of 512 or 4096 bytes.
    pub fn new(size_bytes: u64, block_bytes: u32) -> Result<Self, OpenError> {
        const OBJECT: &str = "a null disk";
        check_geometry(OBJECT, size_bytes, block_bytes)?;
        let zeros = shared_zeros().map_err(|error| {
            OpenError::new(error.kind(), OBJECT, error, "raise the limits on files and memory")
        })?;
        let mut info = Info::new("null".to_owned(), Uuid::new_v4(), size_bytes, block_bytes);
        info.volatile_cache = false;
        info.byte_addressable = true;
        info.atomic_blocks = true;
        Ok(Self { info, size_bytes: size_bytes.into(), zeros })
    }
}

/// The zeros that all null disks lend. They go with the last disk.
fn shared_zeros() -> io::Result<Arc<SharedMemory>> {
    static ZEROS: Mutex<Weak<SharedMemory>> = Mutex::new(Weak::new());
    let mut known = ZEROS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(zeros) = known.upgrade() {
        return Ok(zeros);
    }
    let zeros = Arc::new(SharedMemory::new("longbus-zeros", ZEROS_BYTES)?);
    *known = Arc::downgrade(&zeros);
    Ok(zeros)
}

impl Backend for NullDisk {
    fn info(&self) -> Info {
        Info { size_bytes: self.size_bytes.load(Ordering::Relaxed), ..self.info.clone() }
    }

    fn rescan(&self, size_bytes: Option<u64>) -> Result<(), OpenError> {
        if let Some(size_bytes) = size_bytes {
            check_growth(&self.info(), size_bytes)?;
            self.size_bytes.fetch_max(size_bytes, Ordering::Relaxed);
        }
        Ok(())
    }

    fn next_data(&self, _offset_bytes: u64) -> Option<Range<u64>> {
        None
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(NullChannel { zeros: self.zeros.lender() }))
    }
}

struct NullChannel {
    zeros: Lender,
}

impl Channel for NullChannel {
    fn submit(&mut self, _io: &mut Io, mut op: Op) -> Submitted {
        if op.kind == OpKind::Read {
            op.data.zero();
        }
        let result = op.check();
        Submitted::Done(op.complete(result))
    }

    fn write_now(&mut self, _offset_bytes: u64, _data: &[u8]) -> Option<Result<(), Error>> {
        Some(Ok(()))
    }

    fn lend(&mut self, access: Access, _offset_bytes: u64, len_bytes: usize) -> Option<Lease> {
        (access == Access::Read && len_bytes <= ZEROS_BYTES).then(|| self.zeros.lease(0, len_bytes))
    }
}

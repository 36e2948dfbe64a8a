//! The spare buffers of one thread's layers.

use std::io;

use longbus_memory::{Buffer, Buffers, PAGE_BYTES};

/// More than this goes back to the kernel when it is not in use.
const KEPT_BYTES: usize = 16 << 20;

/// Each buffer is a mapping of its own, whose size is a power of two.
#[derive(Default)]
pub(super) struct Scratch {
    /// Runs of one buffer, by the logarithm of its size.
    free: Vec<Vec<Buffers>>,
    free_bytes: usize,
}

impl Scratch {
    pub(super) fn take(&mut self, len: usize) -> io::Result<Buffers> {
        let size = len.max(PAGE_BYTES).checked_next_power_of_two();
        let size = size.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
        let mut run = self.list(size).pop().unwrap_or_default();
        let kept = run.drain().next();
        let buffer = match kept {
            Some((buffer, _)) => {
                self.free_bytes -= size;
                buffer
            }
            None => Buffer::new(size)?,
        };
        run.push(buffer, len);
        Ok(run)
    }

    /// Keeps `run` if it is like what [`take`](Self::take) gives.
    pub(super) fn give(&mut self, run: Buffers) {
        let [buffer] = run.buffers() else { return };
        let size = buffer.len();
        let is_whole = size == buffer.region().len() && size.is_power_of_two();
        if is_whole && size >= PAGE_BYTES && self.free_bytes + size <= KEPT_BYTES {
            self.free_bytes += size;
            self.list(size).push(run);
        }
    }

    fn list(&mut self, size: usize) -> &mut Vec<Buffers> {
        let class = size.ilog2() as usize;
        if self.free.len() <= class {
            self.free.resize_with(class + 1, Vec::new);
        }
        &mut self.free[class]
    }
}

//! Reads and writes that are not whole sectors, through a buffer of the thread's own.

use std::cell::RefCell;
use std::ops::Range;

use longbus_memory::Buffer;

use super::{Storage, range_of, widen};
use crate::file::transfer;
use crate::{Error, Op};

/// The size of a thread's bounce buffer, and so the largest sector that can be handled.
pub(in crate::file) const BOUNCE_BYTES: u32 = 256 << 10;

thread_local! {
    static BOUNCE: RefCell<Option<Buffer>> = const { RefCell::new(None) };
}

impl Storage {
    /// A copy of a few bytes, wherever they lie.
    pub(in crate::file) fn peek(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.bounce(range, self.sector_bytes(), |window| {
            transfer::read_slice(&self.file, window.offset, window.bytes)?;
            bytes.extend_from_slice(&window.bytes[window.wanted]);
            Ok(())
        })?;
        Ok(bytes)
    }

    pub(super) fn read_bounced(&self, op: &mut Op) -> Result<(), Error> {
        self.bounce(range_of(op), self.sector_bytes(), |window| {
            transfer::read_slice(&self.file, window.offset, window.bytes)?;
            op.data.write_at(window.done, &window.bytes[window.wanted]);
            Ok(())
        })
    }

    /// Writes what `produce` gives for each position in `range`, keeping the rest of its sectors.
    pub(super) fn write_bounced(
        &self,
        range: Range<u64>,
        produce: impl Fn(usize, &mut [u8]),
    ) -> Result<(), Error> {
        let sector_bytes = self.sector_bytes();
        let sector = sector_bytes as usize;
        self.bounce(range, sector_bytes, |Window { offset, bytes, wanted, done }| {
            let last = bytes.len() - sector;
            let head_is_kept = wanted.start > 0;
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
        sector_bytes: u32,
        mut visit: impl FnMut(Window<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        let sectors = widen(range.clone(), sector_bytes);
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

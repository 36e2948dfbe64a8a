//! Getting a disk out as a raw file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use longbus_block::{Backend, BlockingChannel};

use crate::error::Error;
use crate::geometry::{PIECE, PIECE_BYTES, index, piece_start};

const STEP_BYTES: u64 = 4 << 20;

/// Copies a disk to an empty regular file, which gets holes where the disk has zeros, and syncs it.
///
/// `progress` is told how many bytes are done, and of how many. If it returns `false`, the copy
/// stops with an error of the kind [`ErrorKind::Interrupted`].
pub fn copy_to_file(
    from: &Arc<dyn Backend>,
    to: &File,
    progress: &mut dyn FnMut(u64, u64) -> bool,
) -> Result<(), Error> {
    let metadata = to.metadata()?;
    if !metadata.is_file() || metadata.len() > 0 {
        return Err(Error::invalid("a copy needs an empty regular file"));
    }
    let size_bytes = from.info().size_bytes;
    let mut channel = BlockingChannel::open(from)?;
    to.set_len(size_bytes)?;
    let mut done = 0;
    while let Some(data) = from.next_data(done).filter(|data| data.start < size_bytes) {
        let end = data.end.next_multiple_of(PIECE_BYTES).min(size_bytes);
        done = piece_start(data.start);
        while done < end {
            let len = STEP_BYTES.min(end - done);
            write_sparsely(to, done, &channel.read(done, index(len))?[..index(len)])?;
            done += len;
            if !progress(done, size_bytes) {
                return Err(io::Error::new(ErrorKind::Interrupted, "the copy was stopped").into());
            }
        }
    }
    to.sync_all()?;
    progress(size_bytes, size_bytes);
    Ok(())
}

fn write_sparsely(to: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut start = 0;
    for (number, piece) in bytes.chunks(PIECE).enumerate() {
        if piece == &[0; PIECE][..piece.len()] {
            to.write_all_at(&bytes[start..number * PIECE], offset + start as u64)?;
            start = number * PIECE + piece.len();
        }
    }
    to.write_all_at(&bytes[start..], offset + start as u64)
}

//! Reads and writes that go on until every byte has moved.
//!
//! A read that meets the end of the file fails with [`Error::Shrunk`].
//!
//! On tmpfs a mapping would be about twice as fast as `pread` and `pwrite`, but reading a hole
//! through it fills the hole, and a full file system or a truncated file raises SIGBUS.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;

use longbus_memory::Buffers;
use rustix::io::{self, Errno, ReadWriteFlags};

use crate::Error;

/// The most buffers in one call.
const PIECES: usize = 64;
/// What a write that moves nothing, and gives no reason, fails with.
pub(super) const STUCK: Error = Error::Os(libc::EIO);

/// Repeats `call`, which is told how much is done, until `len` bytes are.
#[inline]
fn repeat(
    len: usize,
    no_progress: Error,
    mut call: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), Error> {
    let mut done = 0;
    while done < len {
        match call(done) {
            Ok(0) => return Err(no_progress),
            Ok(moved) => done += moved,
            Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::from_errno(errno.raw_os_error())),
        }
    }
    Ok(())
}

#[inline]
pub(super) fn read_slice(file: impl AsFd, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
    repeat(bytes.len(), Error::Shrunk, |done| {
        io::pread(&file, &mut bytes[done..], offset + done as u64)
    })
}

#[inline]
pub(super) fn write_slice(file: impl AsFd, offset: u64, bytes: &[u8]) -> Result<(), Error> {
    repeat(bytes.len(), STUCK, |done| io::pwrite(&file, &bytes[done..], offset + done as u64))
}

#[inline]
pub(super) fn read(
    file: impl AsFd,
    offset: u64,
    data: &mut Buffers,
    flags: ReadWriteFlags,
) -> Result<(), Error> {
    let len = data.len();
    let single = data.buffers().len() == 1;
    repeat(len, Error::Shrunk, |done| {
        let offset = offset + done as u64;
        let mut pieces = data.slices_mut(done..len);
        if single {
            let only = pieces.next().unwrap_or_default();
            return match flags.is_empty() {
                true => io::pread(&file, only, offset),
                false => io::preadv2(&file, &mut [IoSliceMut::new(only)], offset, flags),
            };
        }
        let mut list = [(); PIECES].map(|()| IoSliceMut::new(&mut []));
        let count = fill(&mut list, pieces.map(IoSliceMut::new));
        io::preadv2(&file, &mut list[..count], offset, flags)
    })
}

#[inline]
pub(super) fn write(file: impl AsFd, offset: u64, data: &Buffers) -> Result<(), Error> {
    if let [only] = data.buffers() {
        return write_slice(file, offset, &only[..data.len()]);
    }
    repeat(data.len(), STUCK, |done| {
        let mut list = [IoSlice::new(&[]); PIECES];
        let count = fill(&mut list, data.slices(done..data.len()).map(IoSlice::new));
        io::pwritev(&file, &list[..count], offset + done as u64)
    })
}

/// Fills the front of `list`, and returns how many items that took.
fn fill<T>(list: &mut [T], items: impl Iterator<Item = T>) -> usize {
    list.iter_mut().zip(items).map(|(place, item)| *place = item).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_interrupted_calls_are_continued() {
        let mut answers = [Ok(3), Err(Errno::INTR), Ok(6), Ok(1)].into_iter();
        let mut asked = Vec::new();
        let result = repeat(10, STUCK, |done| {
            asked.push(done);
            answers.next().unwrap()
        });
        assert_eq!((result, asked), (Ok(()), vec![0, 3, 3, 9]));
    }

    #[test]
    fn a_failure_after_progress_is_still_a_failure() {
        let cases = [
            (Ok(0), STUCK),
            (Err(Errno::NOSPC), Error::NoSpace),
            (Err(Errno::DQUOT), Error::NoSpace),
        ];
        for (second, expected) in cases {
            let result = repeat(10, STUCK, |done| if done == 0 { Ok(4) } else { second });
            assert_eq!(result, Err(expected));
        }
    }
}

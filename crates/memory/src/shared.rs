//! Memory that several threads read and write at once.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::rc::Rc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::{Region, copy_racing, streaming};

/// Zeroed memory on a memfd, which can outlive the process.
///
/// No reference to its bytes is ever made. As on a disk, a copy that races with a write to the
/// same bytes sees any mix of old and new. Methods panic on a range that passes the end.
#[derive(Debug)]
pub struct SharedMemory {
    region: Region,
    file: OwnedFd,
}

impl SharedMemory {
    /// Makes `len` bytes. A page takes memory once it is touched. `name` shows in `/proc`.
    pub fn new(name: &str, len: usize) -> io::Result<Self> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        // Touching a page that had been cut off would raise SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(Self { region: Region::map(len, Some(file.as_fd()))?, file })
    }

    /// Maps the memory behind a copy of another `SharedMemory`'s descriptor.
    pub fn inherit(file: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the memory could shrink"));
        }
        let len = fs::fstat(&file)?.st_size.try_into().map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(Self { region: Region::map(len, Some(file.as_fd()))?, file })
    }

    /// The mapping, to be registered once.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Fills `bytes` from `offset`.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        copy_out(&self.region, offset, bytes);
    }

    /// Copies `bytes` in at `offset`, around the CPU's caches where it can: what is written to a
    /// disk is seldom read again soon.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.write_unpublished(offset, bytes);
        streaming::publish_writes();
    }

    /// As [`write`](Self::write), but other threads may see the old bytes until this one calls
    /// [`publish_writes`](crate::publish_writes).
    #[inline]
    pub fn write_unpublished(&self, offset: usize, bytes: &[u8]) {
        copy_in(&self.region, offset, bytes);
    }

    /// Zeroes a range, and gives its whole pages back to the kernel.
    pub fn discard(&self, range: Range<usize>) -> io::Result<()> {
        self.region.at(range.start, range.len());
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fs::fallocate(&self.file, mode, range.start as u64, range.len() as u64)?)
    }

    /// Moves a range, aligned to [`HUGE_PAGE_BYTES`](crate::HUGE_PAGE_BYTES), onto huge pages.
    pub fn collapse(&self, range: Range<usize>) -> io::Result<()> {
        self.region.collapse(range)
    }

    /// A source of leases for this thread.
    pub fn lender(&self) -> Lender {
        Lender(Rc::new(self.region.clone()))
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Makes leases without an atomic operation.
#[derive(Debug)]
pub struct Lender(Rc<Region>);

impl Lender {
    /// Lends `len` bytes at `offset`. Panics if they pass the end.
    #[inline]
    pub fn lease(&self, offset: usize, len: usize) -> Lease {
        self.0.at(offset, len);
        Lease { region: Rc::clone(&self.0), offset, len }
    }
}

/// A range of [`SharedMemory`] on loan. Other threads may write there meanwhile, so copy it out
/// before computing anything that must match what is sent.
#[derive(Clone, Debug)]
pub struct Lease {
    region: Rc<Region>,
    offset: usize,
    len: usize,
}

impl Lease {
    /// The region that the lease is part of.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where the lease starts in its region.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes, for the kernel or a device. Never make a reference from this pointer.
    #[inline]
    pub fn as_raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.region.at(self.offset, self.len), self.len)
    }

    /// Fills `bytes` from `offset` in the lease. Panics if they pass its end.
    #[inline]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) {
        copy_out(&self.region, self.locate(offset, bytes.len()), bytes);
    }

    /// Copies `bytes` in at `offset` in the lease. Panics if they pass its end.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) {
        copy_in(&self.region, self.locate(offset, bytes.len()), bytes);
        streaming::publish_writes();
    }

    /// Reads a socket into the lease from `offset` to its end, and what follows into `after`.
    /// Returns how much that was in all. Panics if `offset` passes the end.
    pub fn receive(&self, offset: usize, socket: impl AsFd, after: &mut [u8]) -> io::Result<usize> {
        let len = self.len.saturating_sub(offset);
        let own = self.region.at(self.locate(offset, len), len).as_ptr();
        let pieces = [(own, len), (after.as_mut_ptr(), after.len())]
            .map(|(start, iov_len)| libc::iovec { iov_base: start.cast(), iov_len });
        // SAFETY: `at` checked the first piece, of which no slice exists. The second is borrowed.
        let got = unsafe { libc::readv(socket.as_fd().as_raw_fd(), pieces.as_ptr(), 2) };
        usize::try_from(got).map_err(|_| io::Error::last_os_error())
    }

    /// The offset in the region of `len` bytes at `offset` in the lease.
    #[inline]
    pub(crate) fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(offset <= self.len && len <= self.len - offset, "range outside the lease");
        self.offset + offset
    }
}

#[inline]
fn copy_out(shared: &Region, offset: usize, bytes: &mut [u8]) {
    let from = shared.at(offset, bytes.len());
    // SAFETY: `at` checked the range. No slice of shared memory exists, so `bytes` is elsewhere.
    unsafe { copy_racing(from.as_ptr(), bytes.as_mut_ptr(), bytes.len()) };
}

#[inline]
fn copy_in(shared: &Region, offset: usize, bytes: &[u8]) {
    let to = shared.at(offset, bytes.len());
    // SAFETY: `at` checked the range, and no slice of shared memory exists to overlap or observe it.
    unsafe { streaming::copy(bytes, to.as_ptr()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_of_any_alignment_touch_only_their_range() {
        let memory = SharedMemory::new("test", 16384).unwrap();
        let source: Vec<u8> = (1..=251).cycle().take(4200).collect();
        for (offset, len) in [(0, 4096), (512, 512), (64, 128), (1, 4096), (4096, 4097), (7, 0)] {
            memory.discard(0..16384).unwrap();
            memory.write(offset, &source[3..3 + len]);
            let mut expected = vec![0; 16384];
            expected[offset..offset + len].copy_from_slice(&source[3..3 + len]);
            let mut all = vec![0xff; 16384];
            memory.read(0, &mut all);
            assert_eq!(all, expected, "{len} bytes at {offset}");
        }
    }

    #[test]
    fn memory_that_could_fault_is_not_inherited() {
        let unsealed = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(SharedMemory::inherit(unsealed.try_clone().unwrap()).is_err());
        fs::fcntl_add_seals(&unsealed, SealFlags::SHRINK).unwrap();
        assert!(SharedMemory::inherit(unsealed).is_ok());
    }

    #[test]
    fn a_lease_outlives_its_memory() {
        let memory = SharedMemory::new("test", 8192).unwrap();
        memory.write(4098, b"kept");
        let lease = memory.lender().lease(4096, 512);
        drop(memory);
        let mut read = [0; 4];
        lease.read_at(2, &mut read);
        assert_eq!(&read, b"kept");
    }

    #[test]
    #[should_panic(expected = "outside the lease")]
    fn a_lease_does_not_reach_its_neighbours() {
        SharedMemory::new("test", 8192).unwrap().lender().lease(0, 512).write_at(511, &[0; 2]);
    }
}

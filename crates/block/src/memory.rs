//! A disk in memory.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use longbus_memory::{Buffers, HUGE_PAGE_BYTES, Lease, Lender, PAGE_BYTES, SharedMemory};
use uuid::Uuid;

use crate::open_error::check_geometry;
use crate::page_map::PageMap;
use crate::workers::{Blocking, Domain, INLINE_ZEROING_BYTES, Port, Workers, zeroing_steps};
use crate::{
    Access, Backend, Channel, Error, Info, Io, LeaseEnd, Op, OpKind, OpenError, Submitted,
};

const OBJECT: &str = "a memory disk";
const PAGES_PER_HUGE: usize = HUGE_PAGE_BYTES / PAGE_BYTES;
/// With this many pages written, a range moves to a huge page, which wastes at most the rest.
const COLLAPSE_AT_PAGES: usize = PAGES_PER_HUGE * 3 / 4;
/// A range moves again only after falling to this, so that small trims cannot cause large copies.
const FORGET_AT_PAGES: usize = PAGES_PER_HUGE / 4;

/// A disk in memory, which takes only as much as has been written and not deallocated.
///
/// When the machine or the process's control group is nearly out of memory, a write that needs
/// more fails with [`Error::NoSpace`].
#[derive(Debug)]
pub struct MemoryDisk {
    info: Info,
    pages: Arc<Pages>,
    workers: Workers<Pages>,
}

impl MemoryDisk {
    /// A disk of `size_bytes` zeros, in blocks of 512 or 4096 bytes.
    pub fn new(size_bytes: u64, block_bytes: u32) -> Result<Self, OpenError> {
        check_geometry(OBJECT, size_bytes, block_bytes)?;
        let pages = Pages::new(size_bytes).map_err(|error| {
            let cause = format!("{size_bytes} bytes cannot be mapped: {error}");
            OpenError::new(error.kind(), OBJECT, cause, "make it smaller")
        })?;
        Ok(Self::with(pages, block_bytes))
    }

    /// The same disk as the one whose [`descriptors`](Backend::descriptors) were copied, which may
    /// be in another process. Only one of the two may be in use at a time.
    pub fn inherit(descriptors: Vec<OwnedFd>, block_bytes: u32) -> Result<Self, OpenError> {
        let pages = Pages::inherit(descriptors).map_err(|error| {
            OpenError::new(error.kind(), OBJECT, error, "pass the descriptors of a memory disk")
        })?;
        check_geometry(OBJECT, pages.memory.region().len() as u64, block_bytes)?;
        Ok(Self::with(pages, block_bytes))
    }

    fn with(pages: Pages, block_bytes: u32) -> Self {
        let size_bytes = pages.memory.region().len() as u64;
        let mut info = Info::new("memory".to_owned(), Uuid::new_v4(), size_bytes, block_bytes);
        info.minimum_io_bytes = 4096;
        info.discard_granularity_bytes = 4096;
        info.volatile_cache = false;
        info.byte_addressable = true;
        Self { info, pages: Arc::new(pages), workers: Workers::parallel(Domain::MEMORY, 1) }
    }
}

impl Backend for MemoryDisk {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn next_data(&self, offset_bytes: u64) -> Option<Range<u64>> {
        crate::file::next_data(&self.pages.memory, offset_bytes, self.info.size_bytes)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.pages.memory.as_fd(), self.pages.maps.as_fd()]
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        let lender = self.pages.memory.lender();
        let pages = Arc::clone(&self.pages);
        let port = Port::new(&pages, io);
        Ok(Box::new(MemoryChannel { disk: self, pages, lender, port, uncommitted: 0 }))
    }
}

/// The contents.
///
/// Reading a hole in shared memory would fill it, so pages that are not in `written` are never
/// read. Those hold only zeros: a page is added after it is written, and removed before it is freed.
#[derive(Debug)]
struct Pages {
    memory: SharedMemory,
    /// Holds the three maps, in this order. Later releases inherit that layout.
    maps: SharedMemory,
    written: PageMap,
    /// The huge-page ranges whose pages are all in `written`. Being 512 times smaller, this map
    /// stays in the CPU's cache. A race can leave an entry set, so it only decides what is lent for
    /// reading, where a hole gives zeros and merely takes memory.
    full: PageMap,
    /// The huge-page ranges that have been moved, or that the kernel refused to move.
    collapsed: PageMap,
}

impl Pages {
    fn new(size_bytes: u64) -> io::Result<Self> {
        let len = isize::try_from(size_bytes).map_err(|_| ErrorKind::OutOfMemory)?.unsigned_abs();
        let maps = SharedMemory::new("longbus-pages", PageMap::bytes_for(&Self::map_sizes(len)))?;
        Self::on(SharedMemory::new("longbus-disk", len)?, maps)
    }

    fn inherit(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let [memory, maps] = descriptors.try_into().map_err(|_| ErrorKind::InvalidInput)?;
        Self::on(SharedMemory::inherit(memory)?, SharedMemory::inherit(maps)?)
    }

    fn on(memory: SharedMemory, maps: SharedMemory) -> io::Result<Self> {
        let laid_out = PageMap::lay_out(&maps, Self::map_sizes(memory.region().len()));
        let [written, full, collapsed] = laid_out.ok_or(ErrorKind::InvalidInput)?;
        Ok(Self { memory, maps, written, full, collapsed })
    }

    fn map_sizes(len: usize) -> [usize; 3] {
        [PAGE_BYTES, HUGE_PAGE_BYTES, HUGE_PAGE_BYTES].map(|unit| len.div_ceil(unit))
    }

    /// A range of the disk as a range of its memory.
    #[inline]
    fn locate(&self, offset_bytes: u64, len_bytes: u64) -> Result<Range<usize>, Error> {
        let end = offset_bytes.saturating_add(len_bytes);
        match (usize::try_from(offset_bytes), usize::try_from(end)) {
            (Ok(start), Ok(end)) if end <= self.memory.region().len() => Ok(start..end),
            _ => Err(Error::INVALID),
        }
    }

    #[inline]
    fn is_written(&self, range: Range<usize>) -> bool {
        self.written.all_set(touched(range, PAGE_BYTES))
    }

    #[inline]
    fn make_room(&self, range: Range<usize>) -> Result<(), Error> {
        if self.is_written(range.clone()) { Ok(()) } else { crate::room::take(range.len()) }
    }

    fn read(&self, mut offset: usize, data: &mut Buffers) {
        for mut piece in data.slices_mut(0..data.len()) {
            if self.is_written(offset..offset + piece.len()) {
                self.memory.read(offset, piece);
                offset += piece.len();
                continue;
            }
            while !piece.is_empty() {
                let len = piece.len().min(PAGE_BYTES - offset % PAGE_BYTES);
                let (front, rest) = piece.split_at_mut(len);
                if self.is_written(offset..offset + len) {
                    self.memory.read(offset, front);
                } else {
                    front.fill(0);
                }
                offset += len;
                piece = rest;
            }
        }
    }

    fn write(&self, start: usize, data: &Buffers) {
        let mut end = start;
        for piece in data.slices(0..data.len()) {
            self.memory.write(end, piece);
            end += piece.len();
        }
        self.note_written(start..end);
    }

    #[inline]
    fn note_written(&self, range: Range<usize>) {
        if !self.is_written(range.clone()) {
            self.note_first_write(range);
        }
    }

    #[cold]
    fn note_first_write(&self, range: Range<usize>) {
        self.written.set(touched(range.clone(), PAGE_BYTES));
        for (huge, filled) in self.fill_levels(range) {
            if filled == PAGES_PER_HUGE {
                self.full.set(huge..huge + 1);
            }
            if filled >= COLLAPSE_AT_PAGES && !self.collapsed.all_set(huge..huge + 1) {
                let start = huge * HUGE_PAGE_BYTES;
                // Small pages are only slower. If one was busy, the next new page tries again.
                let result = self.memory.collapse(start..start + HUGE_PAGE_BYTES);
                if !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                    self.collapsed.set(huge..huge + 1);
                }
            }
        }
    }

    fn discard(&self, range: Range<usize>) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        self.written.clear(range.start.div_ceil(PAGE_BYTES)..range.end / PAGE_BYTES);
        for (huge, filled) in self.fill_levels(range.clone()) {
            self.full.clear(huge..huge + 1);
            if filled <= FORGET_AT_PAGES {
                self.collapsed.clear(huge..huge + 1);
            }
        }
        self.memory.discard(range).map_err(|error| Error::from_io(&error))
    }

    /// The whole huge-page ranges that `range` touches, each with its number of written pages.
    fn fill_levels(&self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let whole = self.memory.region().len() / HUGE_PAGE_BYTES;
        touched(range, HUGE_PAGE_BYTES).take_while(move |&huge| huge < whole).map(|huge| {
            (huge, self.written.count(huge * PAGES_PER_HUGE..(huge + 1) * PAGES_PER_HUGE))
        })
    }
}

/// The units of `unit` bytes that hold any of `range`.
#[inline]
fn touched(range: Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit..range.end.div_ceil(unit)
}

impl Blocking for Pages {
    #[inline]
    fn execute(&self, op: &mut Op) -> Result<(), Error> {
        let range = self.locate(op.offset_bytes, op.len_bytes)?;
        match op.kind {
            OpKind::Read => self.read(range.start, &mut op.data),
            OpKind::Write => {
                self.make_room(range.clone())?;
                self.write(range.start, &op.data);
            }
            OpKind::Flush => {}
            OpKind::CompareAndWrite => return Err(Error::NotAtomic),
            OpKind::WriteZeroes | OpKind::Deallocate | OpKind::Discard => {
                for step in zeroing_steps(op.offset_bytes..op.offset_bytes + op.len_bytes) {
                    self.discard(self.locate(step.start, step.end - step.start)?)?;
                }
            }
        }
        Ok(())
    }
}

struct MemoryChannel {
    disk: Arc<MemoryDisk>,
    pages: Arc<Pages>,
    lender: Lender,
    port: Port<Pages>,
    /// The leases for writing that were not committed. With none, a lease ends with nothing to do.
    uncommitted: u64,
}

impl Channel for MemoryChannel {
    fn submit(&mut self, io: &mut Io, mut op: Op) -> Submitted {
        if let Err(error) = op.check() {
            return Submitted::Done(op.complete(Err(error)));
        }
        if op.is_zeroing() && op.len_bytes > INLINE_ZEROING_BYTES {
            return self.disk.workers.submit(io, &self.port, op);
        }
        let result = self.pages.execute(&mut op);
        Submitted::Done(op.complete(result))
    }

    fn write_now(&mut self, offset_bytes: u64, data: &[u8]) -> Option<Result<(), Error>> {
        Some(self.pages.locate(offset_bytes, data.len() as u64).and_then(|range| {
            self.pages.make_room(range.clone())?;
            self.pages.memory.write_unpublished(range.start, data);
            self.pages.note_written(range);
            Ok(())
        }))
    }

    fn lend(&mut self, access: Access, offset_bytes: u64, len_bytes: usize) -> Option<Lease> {
        let range = self.pages.locate(offset_bytes, len_bytes as u64).ok()?;
        if access == Access::Write {
            self.pages.make_room(range.clone()).ok()?;
            self.uncommitted += 1;
        }
        let is_full = || self.pages.full.all_set(touched(range.clone(), HUGE_PAGE_BYTES));
        (access == Access::Write || is_full() || self.pages.is_written(range.clone()))
            .then(|| self.lender.lease(range.start, len_bytes))
    }

    fn end_lease(&mut self, lease: Lease, end: LeaseEnd) -> Result<(), Error> {
        if lease.region().id() != self.pages.memory.region().id() {
            return Err(Error::INVALID);
        }
        // An abandoned write may have left bytes too. They must not surface only later.
        if self.uncommitted > 0 {
            self.uncommitted -= u64::from(end == LeaseEnd::Commit);
            self.pages.note_written(lease.offset()..lease.offset() + lease.len());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use longbus_memory::Buffer;

    use super::*;

    fn resident_bytes(pages: &Pages) -> usize {
        usize::try_from(rustix::fs::fstat(&pages.memory).unwrap().st_blocks).unwrap() * 512
    }

    fn ones(len: usize) -> Buffers {
        let mut buffer = Buffer::new(len).unwrap();
        let mut data = Buffers::new();
        buffer.fill(1);
        data.push(buffer, len);
        data
    }

    #[test]
    fn only_written_pages_take_memory() {
        let pages = Pages::new(1 << 30).unwrap();
        pages.read(0, &mut ones(4 << 20));
        assert_eq!(resident_bytes(&pages), 0);

        pages.write(8192, &ones(8192));
        let after_write = resident_bytes(&pages);
        assert!((8192..=HUGE_PAGE_BYTES).contains(&after_write));
        pages.read(512, &mut ones(4 << 20));
        assert_eq!(resident_bytes(&pages), after_write);

        pages.discard(0..1 << 30).unwrap();
        pages.read(0, &mut ones(4 << 20));
        assert_eq!(resident_bytes(&pages), 0);
    }

    #[test]
    fn a_well_filled_range_is_collapsed_once_until_it_is_emptied() {
        let pages = Pages::new(3 << 20).unwrap();
        let page = ones(PAGE_BYTES);
        let enough = COLLAPSE_AT_PAGES * PAGE_BYTES;
        pages.write(0, &ones(enough - PAGE_BYTES));
        pages.write(2 << 20, &ones(1 << 20));
        assert_eq!(pages.collapsed.count(0..2), 0);
        (enough..HUGE_PAGE_BYTES)
            .step_by(PAGE_BYTES)
            .take(64)
            .for_each(|at| pages.write(at, &page));
        assert!(pages.collapsed.all_set(0..1));

        pages.discard(0..PAGE_BYTES).unwrap();
        assert!(pages.collapsed.all_set(0..1));
        pages.discard(0..enough).unwrap();
        assert_eq!(pages.collapsed.count(0..2), 0);
    }
}

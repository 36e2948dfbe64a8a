//! Registered memory and its buffers.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, slice};

use longbus_memory::PAGE_BYTES;

use crate::Error;
use crate::error::During;

/// Where a received frame starts in its buffer (`XDP_PACKET_HEADROOM`).
pub(crate) const PREFIX_BYTES: usize = 256;
const MAX_BUFFERS: usize = 1 << 24;

/// Locks a mutex whose data is valid between any two statements.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A run of equal buffers. Each AF_XDP domain that is given it pins it and registers it with its
/// card. Clones refer to the same memory.
#[derive(Clone)]
pub struct Memory(Arc<Shared>);

struct Shared {
    /// Never read as a whole: each part belongs to the holder of its [`Chunk`].
    all: NonNull<[u8]>,
    /// Keeps `all` mapped.
    _owner: Box<dyn Send + Sync>,
    /// The logarithm of a buffer's size.
    shift: u32,
    free: Mutex<Vec<Chunk>>,
}

// SAFETY: `all` is reached only in parts, each by its one holder.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// The sole right to the bytes of one buffer of a [`Memory`].
#[derive(Debug)]
pub(crate) struct Chunk(usize);

impl Chunk {
    /// # Safety
    /// The chunk with this index must have been given up with [`into_index`](Self::into_index)
    /// and not remade since, the kernel must have finished writing to it, and it may be used only
    /// with the memory that it came from.
    pub(crate) unsafe fn from_index(index: usize) -> Self {
        Self(index)
    }

    pub(crate) fn into_index(self) -> usize {
        self.0
    }
}

impl Memory {
    /// Maps at least `buffers` buffers, on huge pages where the kernel grants them.
    /// `buffer_bytes` is 2048 or 4096.
    pub fn new(buffers: usize, buffer_bytes: usize) -> Result<Self, Error> {
        check_layout(buffers, buffer_bytes)?;
        let bytes = (buffers * buffer_bytes).next_multiple_of(PAGE_BYTES);
        Self::register(longbus_memory::Buffer::huge(bytes).during("mapping memory")?, buffer_bytes)
    }

    /// Cuts the caller's memory, which must be whole pages, into buffers. Its contents are kept.
    pub fn register(memory: longbus_memory::Buffer, buffer_bytes: usize) -> Result<Self, Error> {
        // SAFETY: a buffer owns its range of a mapping, and nothing reuses the range after it.
        unsafe { Self::register_raw(memory.as_raw(), memory, buffer_bytes) }
    }

    /// As [`register`](Self::register), for memory of any origin, such as hugetlbfs. `owner` is
    /// dropped after the last buffer and domain.
    ///
    /// # Safety
    /// `memory` must be initialised, writable and used by nothing else for as long as `owner` lives,
    /// wherever that is moved. After use in [zero-copy mode](crate::Mode::ZeroCopy) it must be
    /// unmapped rather than reused: a driver lets go of it late.
    pub unsafe fn register_raw(
        memory: NonNull<[u8]>,
        owner: impl Send + Sync + 'static,
        buffer_bytes: usize,
    ) -> Result<Self, Error> {
        let buffers = memory.len().checked_div(buffer_bytes).unwrap_or(0);
        check_layout(buffers, buffer_bytes)?;
        if !(memory.addr().get() | memory.len()).is_multiple_of(PAGE_BYTES) {
            return Err(Error::Invalid("memory must start and end on a page boundary".into()));
        }
        let free = Mutex::new((0..buffers).rev().map(Chunk).collect());
        let _owner = Box::new(owner);
        let shift = buffer_bytes.trailing_zeros();
        Ok(Self(Arc::new(Shared { all: memory, _owner, shift, free })))
    }

    /// Takes a free buffer. It is empty, its id is 0, and its storage is as its last user left it.
    pub fn alloc(&self) -> Option<Buffer> {
        let chunk = lock(&self.0.free).pop()?;
        Some(Buffer { memory: self.clone(), chunk: Some(chunk), range: 0..0, id: 0 })
    }

    /// The size of each buffer.
    #[inline]
    pub fn buffer_bytes(&self) -> usize {
        1 << self.0.shift
    }

    /// How many buffers there are, free or not.
    pub fn capacity(&self) -> usize {
        self.index_of(self.as_raw().len())
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        lock(&self.0.free).len()
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> NonNull<[u8]> {
        self.0.all
    }

    #[inline]
    pub(crate) fn index_of(&self, offset: usize) -> usize {
        offset >> self.0.shift
    }

    /// Takes `count` free chunks, or none.
    pub(crate) fn take(&self, count: usize) -> Result<Vec<Chunk>, Error> {
        let mut free = lock(&self.0.free);
        let left = free.len().checked_sub(count).ok_or(Error::OutOfBuffers(count))?;
        Ok(free.split_off(left))
    }

    /// Frees chunks of this memory.
    pub(crate) fn give(&self, chunks: impl IntoIterator<Item = Chunk>) {
        lock(&self.0.free).extend(chunks);
    }
}

fn check_layout(buffers: usize, buffer_bytes: usize) -> Result<(), Error> {
    if matches!((buffers, buffer_bytes), (1..=MAX_BUFFERS, 2048 | 4096)) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "memory holds 1 to {MAX_BUFFERS} buffers of 2048 or 4096 bytes, not {buffers} of \
         {buffer_bytes}"
    )))
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} buffers of {} bytes)", self.capacity(), self.buffer_bytes())
    }
}

/// The owner of one buffer of a [`Memory`], to which it returns when dropped.
///
/// It dereferences to its contents: the part of its storage that was received or is to be sent.
pub struct Buffer {
    memory: Memory,
    /// Absent only inside a receive ring, while the card has the storage.
    chunk: Option<Chunk>,
    range: Range<usize>,
    id: u64,
}

impl Buffer {
    /// The caller's number for this buffer. It comes back with every event.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Sets the caller's number.
    #[inline]
    pub fn set_id(&mut self, id: u64) {
        self.id = id;
    }

    /// The address at which the card sees the storage: its offset in the [`Memory`].
    ///
    /// Receiving may exchange a buffer's storage for another of the same memory, so read the
    /// address afterwards.
    #[inline]
    pub fn device_address(&self) -> u64 {
        self.offset() as u64
    }

    /// Where the contents lie in the storage.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Chooses the contents. Panics unless the storage holds the range.
    #[inline]
    pub fn set_range(&mut self, range: Range<usize>) {
        let fits = range.start <= range.end && range.end <= self.memory.buffer_bytes();
        assert!(fits, "range outside the buffer");
        self.range = range;
    }

    /// Makes a copy of `bytes` the contents. Panics if the storage is shorter.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) {
        self.set_range(0..bytes.len());
        self.copy_from_slice(bytes);
    }

    /// All of the storage, whatever the contents are.
    #[inline]
    pub fn storage_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other view.
        unsafe { slice::from_raw_parts_mut(self.start(), self.memory.buffer_bytes()) }
    }

    #[inline]
    pub(crate) fn offset(&self) -> usize {
        let chunk = self.chunk.as_ref().expect("a buffer in use has its storage");
        chunk.0 << self.memory.0.shift
    }

    #[inline]
    pub(crate) fn is_from(&self, memory: &Memory) -> bool {
        Arc::ptr_eq(&self.memory.0, &memory.0)
    }

    /// Exchanges the storage for another of the same memory, or for none.
    #[inline]
    pub(crate) fn replace_storage(&mut self, chunk: Option<Chunk>) -> Option<Chunk> {
        std::mem::replace(&mut self.chunk, chunk)
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.memory.as_raw().cast::<u8>().as_ptr().wrapping_add(self.offset())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `memory` keeps the bytes mapped and initialised, and holding their chunk means
        // that neither another buffer nor the kernel writes to them.
        let storage = unsafe { slice::from_raw_parts(self.start(), self.memory.buffer_bytes()) };
        &storage[self.range()]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let range = self.range();
        &mut self.storage_mut()[range]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.memory.give(self.chunk.take());
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer(id {}, {:?}, {:?})", self.id, self.chunk, self.range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callers_memory_is_cut_into_disjoint_buffers_that_return_when_dropped() {
        let mut own = longbus_memory::Buffer::new(8192).unwrap();
        own[2048..2052].copy_from_slice(b"kept");
        let memory = Memory::register(own, 2048).unwrap();
        let mut all: Vec<_> = std::iter::from_fn(|| memory.alloc()).collect();
        let addresses: Vec<_> = all.iter().map(Buffer::device_address).collect();
        assert_eq!(addresses, [0, 2048, 4096, 6144]);
        all[0].storage_mut().fill(0xff);
        all[1].set_range(0..4);
        assert_eq!(&all[1][..], b"kept");
        drop(all);
        assert_eq!(memory.available(), 4);
    }

    #[test]
    fn memory_of_any_origin_is_kept_until_its_last_buffer_goes() {
        let owner = Arc::new(longbus_memory::SharedMemory::new("test", 8192).unwrap());
        let bytes = NonNull::slice_from_raw_parts(owner.region().as_ptr(), 8192);
        // SAFETY: `owner` keeps it mapped, and is read only after the memory has let go of it.
        let memory = unsafe { Memory::register_raw(bytes, Arc::clone(&owner), 4096) }.unwrap();
        let mut buffer = memory.alloc().unwrap();
        drop(memory);
        buffer.assign(b"ours");
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(buffer);
        let mut read = [0; 4];
        Arc::into_inner(owner).unwrap().read(0, &mut read);
        assert_eq!(&read, b"ours");
    }

    #[test]
    fn layouts_that_a_card_cannot_register_are_refused() {
        for (buffers, bytes) in [(0, 4096), (1, 0), (1, 1024), (1, 8192), (usize::MAX, 4096)] {
            assert!(matches!(Memory::new(buffers, bytes), Err(Error::Invalid(_))));
        }
        let mut unaligned = longbus_memory::Buffer::new(8200).unwrap();
        unaligned.split_to(8);
        assert!(matches!(Memory::register(unaligned, 4096), Err(Error::Invalid(_))));
    }

    #[test]
    #[should_panic(expected = "outside the buffer")]
    fn a_buffer_does_not_reach_its_neighbour() {
        Memory::new(2, 2048).unwrap().alloc().unwrap().set_range(1..2049);
    }
}

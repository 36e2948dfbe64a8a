//! Buffers of one size, shared between threads.

mod free;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use self::free::Free;
use crate::{Buffer, Buffers, HUGE_PAGE_BYTES, PAGE_BYTES, Region};

/// A fixed number of page-aligned buffers in one region.
///
/// Only about as much memory is resident as was ever in use at once. Several buffers that are taken
/// together are adjacent and on a transparent huge page where that can be, so a device gets them as
/// one segment. Buffers are not cleared between users.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    region: Region,
    buffer_bytes: usize,
    free: Mutex<Free>,
    /// The length of `free`, for readers that take no lock.
    free_count: AtomicUsize,
}

impl Pool {
    /// Makes `count` buffers. `buffer_bytes` must be a power of two of at least a page.
    pub fn new(count: usize, buffer_bytes: usize) -> io::Result<Self> {
        if buffer_bytes < PAGE_BYTES || !buffer_bytes.is_power_of_two() {
            let cause = "a pool's buffer size must be a power of two of at least 4096";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let all = Buffer::new(count.checked_mul(buffer_bytes).ok_or(io::ErrorKind::OutOfMemory)?)?;
        // Runs come from this half. A single buffer is seldom filled, and would waste a huge page.
        // Small pages are only slower.
        let _ =
            all.region().prefer_huge_pages(0..all.len() / 2 / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES);
        Ok(Self(Arc::new(Shared {
            region: all.region().clone(),
            buffer_bytes,
            free: Mutex::new(Free::new(all.into_chunks(buffer_bytes))),
            free_count: AtomicUsize::new(count),
        })))
    }

    /// One thread's way into the pool. It keeps up to `limit` free buffers to itself.
    pub fn cache(&self, limit: usize) -> Cache {
        let shift = self.0.buffer_bytes.trailing_zeros();
        Cache { pool: self.clone(), shift, limit, free: Vec::with_capacity(2 * limit) }
    }

    /// The region that holds every buffer, to be registered once.
    pub fn region(&self) -> &Region {
        &self.0.region
    }

    /// How many buffers there are, free or not.
    pub fn capacity(&self) -> usize {
        self.0.region.len() / self.0.buffer_bytes
    }

    fn put(&self, buffers: impl Iterator<Item = Buffer>) {
        let shift = self.0.buffer_bytes.trailing_zeros();
        self.with_free(|free| buffers.for_each(|one| free.put(one.offset() >> shift, one)));
    }

    fn with_free<T>(&self, change: impl FnOnce(&mut Free) -> T) -> T {
        let mut free = self.0.free.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut free);
        self.0.free_count.store(free.len(), Ordering::Relaxed);
        result
    }
}

/// Takes and returns buffers. For a single one it locks the pool only when it runs dry or overflows.
#[derive(Debug)]
pub struct Cache {
    pool: Pool,
    shift: u32,
    limit: usize,
    free: Vec<Buffer>,
}

impl Cache {
    /// How many buffers a run of `len` bytes takes.
    #[inline]
    pub fn count_for(&self, len: usize) -> usize {
        (len >> self.shift) + usize::from(len & ((1 << self.shift) - 1) != 0)
    }

    /// How many buffers this cache could hand out now.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len() + self.pool.0.free_count.load(Ordering::Relaxed)
    }

    /// Makes the empty `into` a run of `len` bytes, or takes nothing and returns false.
    #[inline]
    pub fn take(&mut self, len: usize, into: &mut Buffers) -> bool {
        assert!(into.list.is_empty(), "the list already has buffers");
        let count = self.count_for(len);
        if count < 2 || !self.pool.with_free(|shared| shared.take_run(count, &mut into.list)) {
            if self.free.len() < count && !self.refill(count) {
                return false;
            }
            into.list.extend(self.free.drain(self.free.len() - count..));
        }
        into.len = len;
        true
    }

    /// Empties `from`, and takes back the pool's own buffers. Any other is dropped, as is one that
    /// was split: [`take`](Self::take) promises whole, aligned buffers of the pool's region.
    #[inline]
    pub fn give(&mut self, from: &mut Buffers) {
        let Shared { region, buffer_bytes, .. } = &*self.pool.0;
        // A buffer never grows, so one of the full size is one that the pool made.
        let is_own = |one: &Buffer| one.len() == *buffer_bytes && one.region().id() == region.id();
        from.len = 0;
        if from.list.len() > 1 {
            return self.pool.put(from.list.drain(..).filter(is_own));
        }
        self.free.extend(from.list.drain(..).filter(is_own));
        if self.free.len() > self.limit {
            self.shrink_to(self.limit / 2);
        }
    }

    /// Returns every cached buffer to the pool, for other threads that wait.
    pub fn release(&mut self) {
        if !self.free.is_empty() {
            self.shrink_to(0);
        }
    }

    #[cold]
    fn refill(&mut self, count: usize) -> bool {
        let missing = count - self.free.len();
        self.pool.with_free(|shared| {
            let enough = shared.len() >= missing;
            if enough {
                shared.take_singles(missing + self.limit / 4, &mut self.free);
            }
            enough
        })
    }

    #[cold]
    fn shrink_to(&mut self, keep: usize) {
        let coldest = self.free.len() - keep;
        self.pool.put(self.free.drain(..coldest));
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_gets_all_its_buffers_or_none() {
        let pool = Pool::new(4, 4096).unwrap();
        let mut one = pool.cache(4);
        let mut other = pool.cache(0);
        let mut first = Buffers::new();
        let mut second = Buffers::new();
        assert!(one.take(8193, &mut first));
        assert!(first.buffers().iter().all(|buffer| buffer.as_ptr().addr() % 4096 == 0));
        assert!(!one.take(4097, &mut second));
        assert_eq!((second.len(), one.available()), (0, 1));

        one.give(&mut first);
        assert!(one.take(1, &mut first));
        one.give(&mut first);
        assert!(!other.take(4 * 4096, &mut second), "the first cache keeps single buffers");
        one.release();
        assert!(other.take(4 * 4096, &mut second));
    }

    #[test]
    fn only_the_pool_s_own_whole_buffers_are_handed_out_again() {
        let pool = Pool::new(2, 4096).unwrap();
        let mut cache = pool.cache(8);
        let mut run = Buffers::new();
        assert!(cache.take(1, &mut run));
        let (mut own, _) = run.drain().next().unwrap();
        let mut unaligned = Buffer::new(4097).unwrap();
        unaligned.split_to(1);
        for wrong in [own.split_to(8), own, Buffer::new(16).unwrap(), unaligned] {
            run.push(wrong, 1);
            cache.give(&mut run);
        }
        assert!(!cache.take(4097, &mut run));
        assert!(cache.take(4096, &mut run));
        assert_eq!(run.buffers()[0].len(), 4096);
        assert_eq!(run.buffers()[0].region().id(), pool.region().id());
    }

    #[test]
    fn a_run_is_adjacent_however_the_pool_has_been_used() {
        let pool = Pool::new(256, 4096).unwrap();
        let mut cache = pool.cache(8);
        let mut singles: Vec<_> = (0..200).map(|_| Buffers::new()).collect();
        singles.iter_mut().for_each(|one| assert!(cache.take(1, one)));
        (0..200).for_each(|at| cache.give(&mut singles[at * 77 % 200]));
        for run in &mut singles[..32] {
            assert!(cache.take(4 * 4096, run));
            assert!(
                run.buffers().windows(2).all(|pair| pair[0].as_ptr_range().end == pair[1].as_ptr())
            );
        }
    }

    #[test]
    fn odd_buffer_sizes_are_refused() {
        assert!(Pool::new(1, 512).is_err());
        assert!(Pool::new(1, 3 * 4096).is_err());
    }
}

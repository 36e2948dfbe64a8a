//! Buffers of one size, shared between threads.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Buffer, Buffers, PAGE_BYTES, Region};

/// A fixed number of page-aligned buffers in one region.
///
/// The buffer freed last is used first, so only as much memory is resident as was ever in use at
/// once. Buffers are not cleared between users.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    region: Region,
    buffer_bytes: usize,
    free: Mutex<Vec<Buffer>>,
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
        Ok(Self(Arc::new(Shared {
            region: all.region().clone(),
            buffer_bytes,
            free: Mutex::new(all.into_chunks(buffer_bytes).collect()),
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

    fn with_free<T>(&self, change: impl FnOnce(&mut Vec<Buffer>) -> T) -> T {
        let mut free = self.0.free.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut free);
        self.0.free_count.store(free.len(), Ordering::Relaxed);
        result
    }
}

/// Takes and returns buffers, locking the pool only when it runs dry or overflows.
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
        if self.free.len() < count && !self.refill(count) {
            return false;
        }
        into.list.extend(self.free.drain(self.free.len() - count..));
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
                let from = shared.len().saturating_sub(missing + self.limit / 4);
                self.free.extend(shared.drain(from..));
            }
            enough
        })
    }

    #[cold]
    fn shrink_to(&mut self, keep: usize) {
        let coldest = self.free.len() - keep;
        self.pool.with_free(|shared| shared.extend(self.free.drain(..coldest)));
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
        let (mut one, mut other) = (pool.cache(4), pool.cache(0));
        let (mut first, mut second) = (Buffers::new(), Buffers::new());
        assert!(one.take(8193, &mut first));
        assert!(first.buffers().iter().all(|buffer| buffer.as_ptr().addr() % 4096 == 0));
        assert!(!one.take(4097, &mut second));
        assert_eq!((second.len(), one.available()), (0, 1));

        one.give(&mut first);
        assert!(!other.take(1, &mut second), "the first cache keeps what it was given");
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
    fn odd_buffer_sizes_are_refused() {
        assert!(Pool::new(1, 512).is_err());
        assert!(Pool::new(1, 3 * 4096).is_err());
    }
}

//! The single-producer, single-consumer rings that a socket shares with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

/// A mapped ring of `T`, a type for which every bit pattern is valid. Indices run freely and
/// wrap at 2³².
pub(super) struct Ring<T> {
    mapping: NonNull<[u8]>,
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    slots: NonNull<T>,
    entries: u32,
}

// SAFETY: the mapping belongs to the process, and this is its only user on our side.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T> Ring<T> {
    /// Maps the ring at `position` of `file`. `entries` is a power of two.
    pub(super) fn map(
        file: BorrowedFd<'_>,
        position: u64,
        layout: XdpRingOffset,
        entries: u32,
    ) -> io::Result<Self> {
        let offset = |offset: u64| usize::try_from(offset).map_err(io::Error::other);
        let flags = layout.flags.ok_or(io::ErrorKind::Unsupported)?;
        let words = [offset(layout.producer)?, offset(layout.consumer)?, offset(flags)?];
        let slots = offset(layout.desc)?;
        let sound = words.iter().all(|&word| word % 4 == 0 && word + 4 <= slots);
        assert!(sound && slots % align_of::<T>() == 0 && entries.is_power_of_two());

        let len = slots + entries as usize * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: with no address given, the kernel picks a range that nothing uses.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, file, position) }?;
        let base = NonNull::new(base.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: every offset is below `len`, as asserted above.
        let at = |offset: usize| unsafe { base.add(offset) };
        let [producer, consumer, flags] = words.map(|word| at(word).cast());
        let mapping = NonNull::slice_from_raw_parts(base, len);
        Ok(Self { mapping, producer, consumer, flags, slots: at(slots).cast(), entries })
    }

    /// One of this ring's three words.
    #[inline]
    fn word(&self, word: NonNull<AtomicU32>) -> &AtomicU32 {
        // SAFETY: `map` checked that the word is aligned and in the mapping, which `self` owns.
        unsafe { word.as_ref() }
    }

    #[inline]
    fn slot(&self, index: u32) -> NonNull<T> {
        // SAFETY: the mapping holds `entries` slots, and the mask keeps the index below that.
        unsafe { self.slots.add((index & (self.entries - 1)) as usize) }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: `map` mapped exactly this range, and no reference into it outlives `self`.
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), self.mapping.len()) };
    }
}

/// The end of a ring that writes.
pub(super) struct Producer<T> {
    ring: Ring<T>,
    next: u32,
    /// The consumer's index when it was last read.
    consumed: u32,
}

impl<T: Copy> Producer<T> {
    pub(super) fn new(ring: Ring<T>) -> Self {
        let [next, consumed] =
            [ring.producer, ring.consumer].map(|word| ring.word(word).load(Ordering::Acquire));
        Self { ring, next, consumed }
    }

    #[inline]
    pub(super) fn has_space(&mut self, count: usize) -> bool {
        let fits = |this: &Self| this.outstanding() + count <= this.ring.entries as usize;
        fits(self) || {
            self.unconsumed();
            fits(self)
        }
    }

    /// How many entries the consumer has yet to take.
    #[inline]
    pub(super) fn unconsumed(&mut self) -> usize {
        self.consumed = self.ring.word(self.ring.consumer).load(Ordering::Acquire);
        self.outstanding()
    }

    /// Writes an entry, unseen until `submit`. Panics unless `has_space` has allowed it.
    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        assert!(self.outstanding() < self.ring.entries as usize, "the ring is full");
        // SAFETY: the Acquire load of `consumed` showed that the consumer is done with this slot.
        unsafe { self.ring.slot(self.next).write(entry) };
        self.next = self.next.wrapping_add(1);
    }

    #[inline]
    pub(super) fn submit(&mut self) {
        self.ring.word(self.ring.producer).store(self.next, Ordering::Release);
    }

    /// Whether the kernel looks at the ring only after a system call.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        let flags = self.ring.word(self.ring.flags).load(Ordering::Relaxed);
        flags & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }

    #[inline]
    fn outstanding(&self) -> usize {
        self.next.wrapping_sub(self.consumed) as usize
    }
}

/// The end of a ring that reads.
pub(super) struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
    /// The producer's index when it was last read.
    produced: u32,
}

impl<T: Copy> Consumer<T> {
    pub(super) fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.consumer).load(Ordering::Relaxed);
        Self { ring, next, produced: next }
    }

    /// Looks for new entries, and returns whether any are waiting.
    #[inline]
    pub(super) fn refresh(&mut self) -> bool {
        self.produced = self.ring.word(self.ring.producer).load(Ordering::Acquire);
        self.produced != self.next
    }

    /// The entries that `refresh` found and `pop` has not taken.
    #[inline]
    pub(super) fn waiting(&self) -> impl Iterator<Item = T> {
        (0..self.produced.wrapping_sub(self.next)).map(|ahead| {
            // SAFETY: the Acquire load of `produced` ordered the producer's write before this
            // read, and the slot is not reused until `release` passes it.
            unsafe { self.ring.slot(self.next.wrapping_add(ahead)).read() }
        })
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        let entry = self.waiting().next()?;
        self.next = self.next.wrapping_add(1);
        Some(entry)
    }

    /// Gives the slots of the entries taken back to the producer.
    #[inline]
    pub(super) fn release(&mut self) {
        self.ring.word(self.ring.consumer).store(self.next, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::fd::AsFd;

    use rustix::fs::{self, MemfdFlags};

    use super::*;

    /// Both ends of one ring, each on a mapping of its own, with their indices at `start`.
    fn ends(entries: u32, start: u32) -> (Producer<u64>, Consumer<u64>) {
        let file = fs::memfd_create("ring", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, 4096).unwrap();
        let layout = XdpRingOffset { producer: 0, consumer: 64, flags: Some(128), desc: 192 };
        let [near, far] = [(); 2].map(|()| Ring::map(file.as_fd(), 0, layout, entries).unwrap());
        for word in [near.producer, near.consumer] {
            near.word(word).store(start, Ordering::Relaxed);
        }
        (Producer::new(near), Consumer::new(far))
    }

    #[test]
    fn a_ring_matches_a_queue_across_both_wrap_arounds() {
        for seed in 0..64 {
            let mut random = fastrand::Rng::with_seed(seed);
            let entries = 1 << random.u32(..5);
            let start = u32::MAX - random.u32(..40);
            let (mut producer, mut consumer) = ends(entries, start);
            let mut staged = vec![];
            let mut submitted = vec![];
            let mut seen = VecDeque::new();
            let mut occupied = 0;
            for value in 0..4000 {
                let count = random.usize(..=entries as usize + 1);
                assert_eq!(producer.has_space(count), occupied + count <= entries as usize);
                match random.u8(..7) {
                    0 | 1 if producer.has_space(1) => {
                        producer.push(value);
                        staged.push(value);
                        occupied += 1;
                    }
                    2 => {
                        producer.submit();
                        submitted.append(&mut staged);
                    }
                    3 => {
                        seen.extend(submitted.drain(..));
                        assert_eq!(consumer.refresh(), !seen.is_empty());
                    }
                    4 => {
                        consumer.release();
                        occupied = staged.len() + submitted.len() + seen.len();
                    }
                    _ => assert_eq!(consumer.pop(), seen.pop_front()),
                }
                assert!(consumer.waiting().eq(seen.iter().copied()), "seed {seed}");
            }
            assert!(consumer.next < start, "seed {seed} did not wrap");
        }
    }
}

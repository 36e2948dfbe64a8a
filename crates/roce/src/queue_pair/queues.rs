//! Posted requests, in storage that is allocated once.

use std::collections::VecDeque;

use crate::work::{Refusal, Segment};

/// The size of a send or receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Requests.
    pub depth: usize,
    /// Scatter-gather entries in each.
    pub segments: usize,
    /// Inline bytes in each send request.
    pub inline_bytes: usize,
}

/// One list for each request of a queue. Lists are freed in the order in which they were stored.
#[derive(Debug)]
pub(super) struct Lists<T> {
    items: Box<[T]>,
    longest: usize,
    next: usize,
}

/// Where a list is kept.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    start: usize,
    len: usize,
}

impl<T: Copy + Default> Lists<T> {
    pub(super) fn new(depth: usize, longest: usize) -> Self {
        Self { items: vec![T::default(); depth * longest].into(), longest, next: 0 }
    }

    /// Overwrites the list that was stored `depth` calls ago.
    #[inline]
    pub(super) fn store(&mut self, list: &[T]) -> Result<Stored, Refusal> {
        if list.len() > self.longest {
            return Err(Refusal::TooLarge);
        }
        let start = if self.next == self.items.len() { 0 } else { self.next };
        self.items[start..start + list.len()].copy_from_slice(list);
        self.next = start + self.longest;
        Ok(Stored { start, len: list.len() })
    }

    #[inline]
    pub(super) fn get(&self, stored: Stored) -> &[T] {
        &self.items[stored.start..][..stored.len]
    }
}

/// A receive queue, of one queue pair or shared.
#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    pub(super) domain: u32,
    depth: usize,
    posted: VecDeque<(u64, Stored)>,
    segments: Lists<Segment>,
    /// Falling below this many receives is an event.
    pub(crate) limit: usize,
}

impl ReceiveQueue {
    pub(crate) fn new(domain: u32, Capacity { depth, segments, .. }: Capacity) -> Self {
        let posted = VecDeque::with_capacity(depth);
        let segments = Lists::new(depth, segments);
        Self { domain, depth, posted, segments, limit: 0 }
    }

    pub(super) fn max_segments(&self) -> usize {
        self.segments.longest
    }

    #[inline]
    pub(crate) fn post(&mut self, id: u64, segments: &[Segment]) -> Result<(), Refusal> {
        if self.posted.len() == self.depth {
            return Err(Refusal::Full);
        }
        self.posted.push_back((id, self.segments.store(segments)?));
        Ok(())
    }

    /// Removes the oldest receive, and copies its list.
    #[inline]
    pub(super) fn take(&mut self, segments: &mut Vec<Segment>) -> Option<u64> {
        let (id, stored) = self.posted.pop_front()?;
        segments.clear();
        segments.extend_from_slice(self.segments.get(stored));
        Some(id)
    }

    /// Whether the queue has just fallen below its limit, which is then cleared.
    #[inline]
    pub(super) fn crossed_limit(&mut self) -> bool {
        let crossed = self.posted.len() < self.limit;
        if crossed {
            self.limit = 0;
        }
        crossed
    }
}

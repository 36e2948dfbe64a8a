//! Shared and exclusive locks on ranges of a disk, which keep operations from mixing in a block.
//!
//! No thread sleeps on a range. A claim joins a queue, and is granted once no earlier one conflicts
//! with it, so neither reads nor writes starve. The queues are split by region of the disk, so that
//! threads seldom meet on a mutex.
//!
//! While nobody writes, a thread may instead share the whole disk for a moment, with one atomic update
//! for a batch of reads. The first write ends that, and waits for those who share it.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, OnceLock};

use crate::model::lock;

/// Regions of this size go to the shards in turn.
const REGION_BYTES: u64 = 256 << 10;
const SHARDS: usize = 128;
/// With room for this many from the start, a shard seldom allocates.
const CLAIMS_PER_SHARD: usize = 8;

/// Bits of [`BlockLocks::sharing`]. With this one, the whole disk cannot be shared.
const WRITTEN: u32 = 1 << 31;
/// There was a write since the last tick.
const WRITTEN_LATELY: u32 = 1 << 30;
/// The rest count the threads that share it.
const SHARERS: u32 = WRITTEN_LATELY - 1;

/// One request's wish to read a range, or to change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    start: u64,
    end: u64,
    /// Tells apart the claims of one group.
    owner: u32,
    group: u16,
    exclusive: bool,
}

impl Claim {
    #[inline]
    pub fn new(range: Range<u64>, exclusive: bool, group: u16, owner: u32) -> Self {
        Self { start: range.start, end: range.end, owner, group, exclusive }
    }

    #[inline]
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.start <= range.start && range.end <= self.end
    }

    #[inline]
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.exclusive || other.exclusive) && self.start < other.end && other.start < self.end
    }

    #[inline]
    fn regions(&self) -> Range<u64> {
        let first = self.start / REGION_BYTES;
        first..self.end.div_ceil(REGION_BYTES).min(first + SHARDS as u64)
    }
}

#[derive(Default)]
pub(crate) struct BlockLocks {
    /// Made at the first claim: an idle namespace has none.
    shards: OnceLock<Box<[Shard; SHARDS]>>,
    /// Held while a claim joins several shards. Any two such claims are then in the same order
    /// everywhere, so they cannot wait for each other.
    spanning: Mutex<()>,
    sharing: AtomicU32,
}

/// Its claims, oldest first.
#[repr(align(64))]
struct Shard(Mutex<Vec<Claim>>);

impl BlockLocks {
    /// Queues a claim, and returns whether it is granted at once.
    #[inline]
    pub fn enqueue(&self, claim: Claim) -> bool {
        let regions = claim.regions();
        let _in_order = (regions.end - regions.start > 1).then(|| lock(&self.spanning));
        let mut granted = true;
        for region in regions {
            let mut claims = lock(self.shard(region));
            granted &= !claims.iter().any(|earlier| earlier.conflicts_with(&claim));
            claims.push(claim);
        }
        // Only now, so that a tick either finds the claim or comes before this.
        if claim.exclusive && self.sharing.load(SeqCst) != WRITTEN | WRITTEN_LATELY {
            granted &= self.sharing.fetch_or(WRITTEN | WRITTEN_LATELY, SeqCst) & SHARERS == 0;
        }
        granted
    }

    /// Whether a claim that was queued has been granted since.
    pub fn is_granted(&self, claim: Claim) -> bool {
        let is_shared = claim.exclusive && self.sharing.load(SeqCst) & SHARERS != 0;
        !is_shared
            && claim.regions().all(|region| {
                let claims = lock(self.shard(region));
                let mut earlier = claims.iter().take_while(|&&other| other != claim);
                !earlier.any(|other| other.conflicts_with(&claim))
            })
    }

    /// Takes a claim out, granted or not. `wake` gets the groups whose claims may be granted now.
    #[inline]
    pub fn release(&self, claim: Claim, mut wake: impl FnMut(u16)) {
        for region in claim.regions() {
            let mut claims = lock(self.shard(region));
            let place = claims.iter().position(|&other| other == claim).expect("it was queued");
            claims.remove(place);
            let mut woken = None;
            for (index, later) in claims.iter().enumerate().skip(place) {
                if later.conflicts_with(&claim)
                    && woken != Some(later.group)
                    && !claims[..index].iter().any(|earlier| earlier.conflicts_with(later))
                {
                    woken = Some(later.group);
                    wake(later.group);
                }
            }
        }
    }

    /// Shares the whole disk for reading, unless it is being written.
    #[inline]
    pub fn try_share_all(&self) -> bool {
        let join = |old: u32| (old & WRITTEN == 0).then_some(old + 1);
        self.sharing.fetch_update(SeqCst, Relaxed, join).is_ok()
    }

    /// Ends that. Returns whether a claim may have been granted.
    #[inline]
    pub fn unshare_all(&self) -> bool {
        self.sharing.fetch_sub(1, SeqCst) & (WRITTEN | SHARERS) == WRITTEN | 1
    }

    /// Lets the whole disk be shared again once it has had no write from one tick to the next.
    pub fn tick(&self) {
        let sharing = self.sharing.load(Relaxed);
        if sharing & WRITTEN_LATELY != 0 {
            self.sharing.fetch_and(!WRITTEN_LATELY, SeqCst);
        } else if sharing & WRITTEN != 0 {
            let shards: [_; SHARDS] = std::array::from_fn(|index| lock(self.shard(index as u64)));
            if !shards.iter().any(|claims| claims.iter().any(|claim| claim.exclusive)) {
                self.sharing.fetch_and(!WRITTEN, SeqCst);
            }
        }
    }

    #[inline]
    fn shard(&self, region: u64) -> &Mutex<Vec<Claim>> {
        let empty = |_| Shard(Mutex::new(Vec::with_capacity(CLAIMS_PER_SHARD)));
        let shards = self.shards.get_or_init(|| Box::new(std::array::from_fn(empty)));
        &shards[usize::try_from(region % SHARDS as u64).unwrap_or(0)].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_disk_is_shared_only_while_nobody_writes() {
        let locks = BlockLocks::default();
        let write = Claim::new(0..512, true, 0, 0);
        assert!(locks.try_share_all() && locks.try_share_all());
        assert!(!locks.enqueue(write) && !locks.try_share_all());
        assert!(!locks.unshare_all() && !locks.is_granted(write));
        assert!(locks.unshare_all() && locks.is_granted(write));
        (0..3).for_each(|_| locks.tick());
        assert!(!locks.try_share_all());
        locks.release(write, drop);
        locks.tick();
        assert!(locks.try_share_all());
    }

    /// The model is one queue for the whole disk.
    #[test]
    fn a_claim_is_granted_and_woken_when_no_earlier_one_conflicts() {
        let mut rng = fastrand::Rng::with_seed(1);
        let locks = BlockLocks::default();
        let mut queue: Vec<Claim> = Vec::new();
        let is_first = |queue: &[Claim], at: usize| {
            !queue[..at].iter().any(|earlier| earlier.conflicts_with(&queue[at]))
        };
        for owner in 0..3000 {
            let unit = [512, REGION_BYTES / 2, REGION_BYTES * SHARDS as u64 / 2][rng.usize(..3)];
            let start = unit * rng.u64(..6);
            let range = start..start + unit * rng.u64(1..4);
            queue.push(Claim::new(range, rng.bool(), rng.u16(..3), owner));
            assert_eq!(locks.enqueue(queue[queue.len() - 1]), is_first(&queue, queue.len() - 1));
            while queue.len() > rng.usize(..12) {
                let waiting: Vec<_> = (0..queue.len())
                    .filter(|&at| !is_first(&queue, at))
                    .map(|at| queue[at])
                    .collect();
                let mut woken = Vec::new();
                locks.release(queue.remove(rng.usize(..queue.len())), |group| woken.push(group));
                for (at, &claim) in queue.iter().enumerate() {
                    let granted = is_first(&queue, at);
                    assert_eq!(locks.is_granted(claim), granted);
                    assert!(!granted || !waiting.contains(&claim) || woken.contains(&claim.group));
                }
            }
        }
    }
}

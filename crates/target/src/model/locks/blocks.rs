//! Shared and exclusive locks on ranges of a disk, which keep operations from mixing in a block.
//!
//! No thread sleeps on a range. A claim joins a queue, and is granted once no earlier one conflicts
//! with it, so neither reads nor writes starve. The queues are split by region of the disk, so that
//! threads seldom meet on a mutex.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use crate::model::lock;

/// Regions of this size go to the shards in turn.
const REGION_BYTES: u64 = 256 << 10;
const SHARDS: usize = 128;
/// With room for this many from the start, a shard seldom allocates.
const CLAIMS_PER_SHARD: usize = 8;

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
        granted
    }

    /// Whether a claim that was queued has been granted since.
    pub fn is_granted(&self, claim: Claim) -> bool {
        claim.regions().all(|region| {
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

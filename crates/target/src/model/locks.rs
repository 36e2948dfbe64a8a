//! The locks on ranges of one disk, which all poll groups share.

mod blocks;
mod pairs;

use self::blocks::BlockLocks;
pub(crate) use self::blocks::Claim;
use self::pairs::PairLocks;

#[derive(Default)]
pub(crate) struct DiskLocks {
    /// Held for one operation.
    pub blocks: BlockLocks,
    /// Held by a fused pair from its comparison to its write. They keep out changes only.
    pub pairs: PairLocks,
}

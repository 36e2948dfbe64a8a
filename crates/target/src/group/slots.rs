//! Where requests live.

use std::ops::{Index, IndexMut, Range};
use std::time::Duration;

use longbus_block::OpKind;
use longbus_memory::{Buffers, Lease};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion, Status};

use super::small;
use super::staged::{Cursor, Phase};
use crate::Protection;
use crate::model::{Barrier, Claim, Class, Need};
use crate::transport::{Leases, QueueId, RequestId};

/// The arrival time of a request that another target has put in the counters already.
pub(super) const COUNTED: u64 = u64::MAX;

/// Where a request is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Free,
    /// The core is at work on it.
    Received,
    /// It came from another target, and waits for this one to resume.
    Restored,
    /// Its namespace's disk is absent, or being changed.
    Held,
    /// Its namespace is over a rate limit.
    Throttled,
    AwaitingBuffers,
    /// The transport holds it.
    Fetching,
    /// It is ready to run, but there is no room for it now.
    Blocked,
    /// The backend holds it.
    Executing,
    /// Half of a fused pair, which waits for the other.
    AwaitingPartner,
    /// Other threads have work to do for it, and will resume it.
    AwaitingOthers,
    /// An event request with no event yet.
    AwaitingEvent,
    /// An Abort whose victim is being looked for.
    AwaitingVictim,
    /// The transport holds it.
    Responding,
}

/// What a request does next, once it has its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Step {
    /// A Fabrics or admin command.
    #[default]
    Admin,
    /// One operation on the command's range.
    Range(OpKind),
    /// A Read or Compare with force unit access, before it reads.
    FlushFirst,
    /// Has found this many bytes equal.
    Compare(u32),
    /// The Compare of a fused pair.
    FusedFirst,
    /// The Write of a fused pair, before it has locked its range.
    FusedSecond,
    /// The Write of a fused pair, on a backend that compares and writes by itself.
    Swap,
    Reservation,
    /// Takes its blocks through `scratch`, a piece at a time.
    Staged(Phase),
    /// Goes to a handler.
    Handler {
        changes: bool,
    },
    /// Has deallocated this many ranges.
    Deallocate(u32),
    Flush,
    /// Flushes the namespace it is bound to, then those after it.
    FlushAll,
}

#[derive(Default)]
pub(crate) struct Slot {
    generation: u32,
    pub stage: Stage,
    pub step: Step,
    pub queue: QueueId,
    /// Its place in the queue's list of requests.
    pub position: usize,
    pub command: Command,
    /// The response so far: its result and status.
    pub completion: Completion,
    /// When it came, or when the transport got it.
    pub since: Duration,
    /// When it came, by the fine clock.
    pub arrived_ns: u64,
    pub leases: Leases,
    /// The length of the data.
    pub len: u32,
    /// Where the command's range starts on the disk.
    pub offset_bytes: u64,
    /// And how much of the disk it covers.
    pub disk_bytes: u64,
    pub cursor: Cursor,
    /// That of its namespace, with the block size.
    pub protection: Option<(Protection, u32)>,
    /// The namespace that it keeps open.
    pub view: Option<usize>,
    pub need: Need,
    /// Whoever waits for it to leave the backend.
    pub barriers: Vec<Barrier>,
    pub data: Buffers,
    /// One buffer for what passes to or from the disk without being the host's data as it is.
    pub scratch: Buffers,
    pub lease: Option<Lease>,
    /// Data that came in the capsule while there were no buffers. The stream behind it has to be
    /// read, since it may hold the data that frees some.
    pub stash: Vec<u8>,
    pub buffers_held: usize,
    /// How many of those count against its view.
    pub buffers_in_backend: usize,
    /// The other half of its fused pair.
    pub partner: Option<RequestId>,
    /// It has locked its range.
    pub locked: bool,
    /// The blocks that it has locked, or waits for.
    pub claim: Option<Claim>,
    /// What its latest operation or lease changes.
    pub changing: Range<u64>,
    /// A flush must follow the change.
    pub durable: bool,
    /// Some of it has reached the backend, so it cannot be aborted.
    pub started: bool,
    /// It counts in its namespace's `orphans`.
    pub orphan: bool,
    /// It gets this status instead of going on, when its transport or backend gives it back.
    pub doom: Option<Status>,
    /// The Abort that waits for that, with its group.
    pub aborter: Option<(usize, RequestId)>,
}

impl Slot {
    /// Makes it wait at `stage`, with any data that came in its capsule.
    pub fn park(&mut self, stage: Stage, in_capsule: &[u8]) {
        self.stage = stage;
        self.stash.clear();
        self.stash.extend_from_slice(in_capsule);
    }

    /// The bytes of the disk that a Read, Write or Compare covers.
    #[inline]
    pub fn byte_range(&self) -> Range<u64> {
        self.offset_bytes..self.offset_bytes + self.disk_bytes
    }

    #[inline]
    pub fn class(&self) -> Class {
        match self.command.opcode {
            nvm::READ | nvm::COMPARE => Class::Read,
            nvm::WRITE => Class::Write,
            _ => Class::Other,
        }
    }
}

/// Grows to the most requests that were ever in flight. The slot freed last is used first, with
/// the capacity of its lists, so a steady load allocates nothing.
#[derive(Default)]
pub(crate) struct Slots {
    all: Vec<Slot>,
    free: Vec<u32>,
}

impl Slots {
    #[inline]
    pub fn take(&mut self) -> RequestId {
        let index = self.free.pop().unwrap_or_else(|| {
            self.all.push(Slot::default());
            self.free.reserve(self.all.len());
            small(self.all.len() - 1)
        });
        let slot = &mut self.all[index as usize];
        slot.stage = Stage::Received;
        RequestId { index, generation: slot.generation }
    }

    #[inline]
    pub fn give(&mut self, id: RequestId) {
        let slot = &mut self[id];
        slot.stage = Stage::Free;
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(id.index);
    }

    /// A request that may have been freed.
    pub fn find(&self, id: RequestId) -> Option<&Slot> {
        Some(&self.all[id.index as usize]).filter(|slot| slot.generation == id.generation)
    }

    /// Whether the request still exists, and is at `stage`.
    pub fn is(&self, id: RequestId, stage: Stage) -> bool {
        self.find(id).is_some_and(|slot| slot.stage == stage)
    }

    pub fn in_use(&self) -> impl Iterator<Item = (RequestId, &Slot)> {
        let used = (0..).zip(&self.all).filter(|(_, slot)| slot.stage != Stage::Free);
        used.map(|(index, slot)| (RequestId { index, generation: slot.generation }, slot))
    }
}

impl Index<RequestId> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, id: RequestId) -> &Slot {
        let slot = &self.all[id.index as usize];
        debug_assert!(slot.generation == id.generation, "the request was freed");
        slot
    }
}

impl IndexMut<RequestId> for Slots {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Slot {
        let slot = &mut self.all[id.index as usize];
        debug_assert!(slot.generation == id.generation, "the request was freed");
        slot
    }
}

impl RequestId {
    /// The request as the tag of a backend's operation.
    pub(crate) fn to_tag(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    pub(crate) fn from_tag(tag: u64) -> Self {
        let [a, b, c, d, generation @ ..] = tag.to_le_bytes();
        Self { index: u32::from_le_bytes([a, b, c, d]), generation: u32::from_le_bytes(generation) }
    }
}

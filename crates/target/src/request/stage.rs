//! Where a request is in its life, and what it does next.

use std::ops::Range;

use longbus_block::OpKind;

/// Who has a request, or what it waits for.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Free,
    /// The core is at work on it.
    Received,
    /// It has no buffers yet. Any data that came in its capsule is kept here, since the stream
    /// behind it has to be read: that may hold the data which frees some.
    Parked { reason: Wait, in_capsule: Vec<u8> },
    /// The transport holds it.
    Fetching,
    /// It is ready to run, but there is no room for it now, or its blocks are locked.
    Blocked,
    /// The backend or a handler holds it, and may be changing this part of the disk. A backend was
    /// given an operation of the `submitted` kind and length.
    Executing { changing: Range<u64>, submitted: Option<(OpKind, u64)> },
    /// The Compare of a fused pair has its data, and waits for the Write.
    AwaitingWrite { expected: Vec<u8> },
    /// Other threads have work to do for it, and will resume it.
    AwaitingOthers,
    /// An event request with no event yet.
    AwaitingEvent,
    /// An Abort whose victim is being looked for.
    AwaitingVictim,
    /// The transport holds it.
    Responding,
}

/// Why a request is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The target is paused for a hand-over.
    Resume,
    /// Its namespace's disk is absent, or being changed.
    Disk,
    /// Its namespace is over a rate limit.
    RateLimit,
    /// It is the Write of a fused pair, and the Compare lacks its data.
    Compare,
    Buffers,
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
    /// Takes its blocks through its scratch buffer, a piece at a time.
    Staged(Phase, Cursor),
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

/// What is done with the present piece of a staged command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Nothing yet: force unit access calls for a flush before any is read.
    Flush,
    Read,
    Write,
}

/// How far a staged command has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// Blocks that are done, and how many there are.
    pub done: u32,
    pub total: u32,
    /// Of a Copy: the present source range, and the blocks of it that are done.
    pub range: u32,
    pub done_in_range: u32,
    /// The blocks of the present piece.
    pub piece: u32,
    /// The pieces since it last let other requests go first.
    pub pieces: u32,
}

impl Step {
    /// The start of a staged command.
    pub fn staged(phase: Phase) -> Self {
        Self::Staged(phase, Cursor::default())
    }

    #[inline]
    pub fn is_staged(&self) -> bool {
        matches!(self, Self::Staged(..))
    }

    #[inline]
    pub fn is(&self, kind: OpKind) -> bool {
        matches!(*self, Self::Range(own) if own == kind)
    }

    #[inline]
    pub fn changes_disk(&self) -> bool {
        match *self {
            Self::Range(kind) => kind != OpKind::Read,
            Self::Staged(phase, _) => phase == Phase::Write,
            Self::Handler { changes } => changes,
            Self::Deallocate(_) | Self::FusedSecond | Self::Swap => true,
            _ => false,
        }
    }
}

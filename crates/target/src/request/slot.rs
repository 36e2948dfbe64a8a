//! What is known of one request.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::{Op, OpKind};
use longbus_memory::{Buffers, Lease};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion, Direction, Status};

use super::stage::{Stage, Step, Wait};
use crate::handles::{QueueId, RequestId};
use crate::model::protection::Protection;
use crate::model::{Barrier, Claim, Class, Need};
use crate::payload::Leases;

#[derive(Default)]
pub(crate) struct Slot {
    pub(super) generation: u32,
    pub stage: Stage,
    pub queue: QueueId,
    /// Its place in the queue's list of requests.
    pub position: usize,
    pub command: Command,
    /// The response so far: its result and status.
    pub completion: Completion,
    /// When it came, or when the transport got it.
    pub since: Duration,
    /// When it came, by the fine clock. `None` once it is in the counters.
    pub arrived_ns: Option<u64>,
    pub plan: Plan,
    pub memory: Memory,
    pub binding: Option<Binding>,
    /// The other half of its fused pair.
    pub partner: Option<RequestId>,
    /// Some of it has reached the backend, so it cannot be aborted.
    pub started: bool,
    /// It gets this status instead of going on, when its transport or backend gives it back.
    pub failure: Option<Status>,
    /// The Abort that waits for that, with its group.
    pub aborter: Option<(usize, RequestId)>,
}

/// What a command that has been checked asks of the disk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Plan {
    pub step: Step,
    /// Where the command's range starts on the disk.
    pub offset_bytes: u64,
    /// And how much of the disk it covers.
    pub disk_bytes: u64,
    /// A flush must follow the change.
    pub durable: bool,
    /// That of its namespace, with the block size.
    pub protection: Option<(Protection, u32)>,
}

/// Where a request's data is.
#[derive(Default)]
pub(crate) struct Memory {
    /// The length of the host's data.
    pub len: u32,
    pub leases: Leases,
    pub data: Buffers,
    /// One buffer for what passes to or from the disk without being the host's data as it is.
    pub scratch: Buffers,
    pub lease: Option<Lease>,
    /// How many buffers it has, wherever they are now.
    pub buffers_held: usize,
    /// They count against its host.
    pub waits_for_host: bool,
    /// They are a mapping of its own, not the pool's.
    pub beside_pool: Option<BesidePool>,
}

/// Why a request may have memory beside the pool.
pub(crate) enum BesidePool {
    /// It is a write that was set aside, and whose data has come.
    Overflow,
    /// It has its view's spare transfer.
    Spare { _right: Arc<()> },
}

/// A request's hold on a namespace, which stays open for it.
pub(crate) struct Binding {
    pub view: usize,
    pub need: Need,
    /// How many of its buffers count against the view.
    pub buffers_in_backend: usize,
    /// The blocks that it has locked, or waits for.
    pub claim: Option<Claim>,
    /// It counts in its view's `sharers` instead.
    pub shares_all: bool,
    /// It has locked the range of its fused pair.
    pub has_pair_lock: bool,
    /// It counts in its namespace's `orphans`.
    pub is_orphan: bool,
    /// Whoever waits for it to leave the backend.
    pub barriers: Vec<Barrier>,
}

impl Slot {
    #[inline]
    pub fn view(&self) -> Option<usize> {
        self.binding.as_ref().map(|binding| binding.view)
    }

    #[inline]
    pub fn has_pair_lock(&self) -> bool {
        self.binding.as_ref().is_some_and(|binding| binding.has_pair_lock)
    }

    /// Holds `barrier` until the request has left its backend.
    pub fn hold_barrier(&mut self, barrier: &Barrier) {
        if let Some(binding) = &mut self.binding {
            binding.barriers.push(barrier.clone());
        }
    }

    #[inline]
    pub fn direction(&self) -> Direction {
        self.command.direction(self.memory.len)
    }

    /// The bytes of the disk that a Read, Write or Compare covers.
    #[inline]
    pub fn byte_range(&self) -> Range<u64> {
        self.plan.offset_bytes..self.plan.offset_bytes + self.plan.disk_bytes
    }

    #[inline]
    pub fn class(&self) -> Class {
        match self.command.opcode {
            nvm::READ | nvm::COMPARE => Class::Read,
            nvm::WRITE => Class::Write,
            _ => Class::Other,
        }
    }

    /// Sorts requests as they came. Those that are in the counters already go last.
    pub fn order(&self) -> (u64, usize) {
        (self.arrived_ns.unwrap_or(u64::MAX), self.position)
    }

    /// Whether it is a fetch that has given its buffers back.
    #[inline]
    pub fn is_set_aside(&self) -> bool {
        self.memory.buffers_held == 0
            && self.stage == Stage::Fetching
            && self.memory.lease.is_none()
    }

    /// Why it is parked, if it is.
    pub fn wait(&self) -> Option<Wait> {
        match self.stage {
            Stage::Parked { reason, .. } => Some(reason),
            _ => None,
        }
    }

    /// Has a parked request wait for something else.
    pub fn wait_for(&mut self, other: Wait) {
        if let Stage::Parked { reason, .. } = &mut self.stage {
            *reason = other;
        }
    }

    /// The part of the disk that it may be changing at this moment.
    pub fn changing(&self) -> Range<u64> {
        match &self.stage {
            Stage::Executing { changing, .. } => changing.clone(),
            Stage::Fetching if self.memory.lease.is_some() => self.byte_range(),
            _ => 0..0,
        }
    }

    /// The data of a fused pair's Compare, once that has come.
    pub fn expected(&self) -> &[u8] {
        match &self.stage {
            Stage::AwaitingWrite { expected } => expected,
            _ => &[],
        }
    }

    /// Its change has been made, so a status that says otherwise would be false.
    pub fn has_only_to_flush(&self) -> bool {
        self.started && self.plan.step == Step::Flush
    }

    /// Whether it has begun something that no other process could finish.
    pub fn is_half_done(&self) -> bool {
        match self.stage {
            Stage::Received | Stage::Executing { .. } | Stage::AwaitingOthers => true,
            Stage::Blocked => self.plan.step != Step::Admin,
            Stage::Fetching => self.memory.lease.is_some(),
            _ => false,
        }
    }

    /// Whether it needs a scratch buffer beside its data.
    #[inline]
    pub fn needs_scratch(&self) -> bool {
        match self.plan.step {
            Step::Compare(_) | Step::FusedSecond | Step::Staged(..) => true,
            Step::FlushFirst => self.command.opcode == nvm::COMPARE,
            _ => false,
        }
    }

    /// The buffers that go to the backend with an operation of this kind.
    #[inline]
    pub fn buffers_for(&mut self, kind: OpKind) -> Option<&mut Buffers> {
        match (&self.plan.step, kind) {
            (Step::Compare(_) | Step::Staged(..), OpKind::Read | OpKind::Write)
            | (_, OpKind::CompareAndWrite) => Some(&mut self.memory.scratch),
            (_, OpKind::Read | OpKind::Write) => Some(&mut self.memory.data),
            _ => None,
        }
    }

    /// Takes back the buffers of an operation.
    #[inline]
    pub fn take_back(&mut self, op: Op) {
        if let Some(buffers) = self.buffers_for(op.kind) {
            *buffers = op.data;
        }
    }
}

impl Memory {
    /// Changes how much of the scratch buffer is used.
    pub fn resize_scratch(&mut self, len: usize) {
        let buffer = self.scratch.drain().next();
        buffer.into_iter().for_each(|(buffer, _)| self.scratch.push(buffer, len));
    }
}

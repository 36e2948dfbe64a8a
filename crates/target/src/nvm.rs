//! The NVM command set: what each command asks of a disk.
//!
//! Every I/O command is checked here and nowhere else: first by [`Intent::of`], and, once the host
//! is known to be allowed that, by [`View::plan`].

mod operations;
pub(crate) mod reservation;
mod staged;

use longbus_block::OpKind;
use longbus_memory::Buffers;
use longbus_wire::opcode::nvm;
use longbus_wire::protection::Tags;
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, DsmRange, Status};

use self::staged::copy_range_count;
pub(crate) use self::staged::{MAX_COPY_BLOCKS, MAX_COPY_RANGES, has_had_its_turn};
use crate::handler::RESERVATION_COMMANDS;
use crate::model::{Need, Outcome};
use crate::request::{Phase, Plan, Step};
use crate::view::View;

/// Each command that we implement, and whether it can change blocks.
pub(crate) const COMMANDS: [(u8, bool); 12] = [
    (nvm::FLUSH, false),
    (nvm::WRITE, true),
    (nvm::READ, false),
    (nvm::COMPARE, false),
    (nvm::WRITE_ZEROES, true),
    (nvm::DATASET_MANAGEMENT, true),
    (nvm::VERIFY, false),
    (nvm::COPY, true),
    (nvm::RESERVATION_REGISTER, false),
    (nvm::RESERVATION_REPORT, false),
    (nvm::RESERVATION_ACQUIRE, false),
    (nvm::RESERVATION_RELEASE, false),
];

/// The most blocks of a fused pair.
pub(crate) const MAX_FUSED_BLOCKS: u16 = 4;
/// The largest atomic unit that hosts are told of. A long command's pieces part none.
const ATOMIC_UNIT_BYTES: usize = 4096;
const RANGE_BYTES: usize = size_of::<DsmRange>();

/// An operation's kind, offset and length.
pub(crate) type Work = (OpKind, u64, u64);

pub(crate) const FLUSH: Work = (OpKind::Flush, 0, 0);

/// What a command wants, whatever its namespace is like.
#[derive(Clone, Copy)]
pub(crate) struct Intent {
    pub step: Step,
    pub need: Need,
    changes: bool,
}

impl Intent {
    /// `None` if it is not one of [`COMMANDS`].
    #[inline(always)]
    pub fn of(command: &Command) -> Result<Option<Self>, Status> {
        let fused = command.flags & Command::FLAG_FUSED != 0;
        let step = match command.opcode {
            nvm::READ => Step::Range(OpKind::Read),
            nvm::COMPARE | nvm::WRITE
                if fused && command.block_count() > MAX_FUSED_BLOCKS.into() =>
            {
                return Err(Status::ATOMIC_WRITE_UNIT_EXCEEDED);
            }
            nvm::COMPARE if fused => Step::FusedFirst,
            nvm::WRITE if fused => Step::FusedSecond,
            nvm::WRITE => Step::Range(OpKind::Write),
            nvm::COMPARE => Step::Compare(0),
            nvm::WRITE_ZEROES if command.cdw12.get() & Command::DEAC != 0 => {
                Step::Range(OpKind::Deallocate)
            }
            nvm::WRITE_ZEROES => Step::Range(OpKind::WriteZeroes),
            nvm::DATASET_MANAGEMENT => Step::Deallocate(0),
            nvm::FLUSH if command.nsid == Command::ALL_NAMESPACES => Step::FlushAll,
            nvm::FLUSH => Step::Flush,
            nvm::VERIFY | nvm::COPY => Step::staged(Phase::Read),
            opcode if RESERVATION_COMMANDS.contains(&opcode) => Step::Reservation,
            _ => return Ok(None),
        };
        let changes = step.changes_disk() || command.opcode == nvm::COPY;
        let need = match step {
            Step::Reservation => Need::Path,
            Step::Flush => Need::Write,
            _ if changes => Need::Write,
            _ => Need::Read,
        };
        Ok(Some(Self { step, need, changes }))
    }
}

impl View {
    /// Checks a command that has `len` bytes of data, before any of that moves.
    #[inline(always)]
    pub(crate) fn plan(
        &self,
        command: &Command,
        len: u32,
        intent: Intent,
        writes_through: impl FnOnce() -> bool,
    ) -> Result<Plan, Status> {
        let info = &self.namespace.info;
        let mut plan = Plan { step: intent.step, ..Plan::default() };
        let has_range = self.measure(command, len as usize, &mut plan)?;
        let force = has_range && command.cdw12.get() & Command::FUA != 0;
        if intent.changes {
            if info.read_only {
                return Err(Status::NAMESPACE_WRITE_PROTECTED);
            }
            plan.durable = info.volatile_cache && (force || writes_through());
        }
        if self.special {
            plan = self.divert(command, intent.need, plan)?;
        }
        let fused = command.flags & Command::FLAG_FUSED != 0;
        if force && !intent.changes && !fused && info.volatile_cache && !info.read_only {
            plan.step = match plan.step {
                Step::Staged(..) => Step::staged(Phase::Flush),
                Step::Handler { .. } => plan.step,
                _ => Step::FlushFirst,
            };
        }
        Ok(plan)
    }

    /// Checks a command's range and the length of its data. Returns whether it has a range.
    #[inline(always)]
    fn measure(&self, command: &Command, len: usize, plan: &mut Plan) -> Result<bool, Status> {
        let (fits, has_range) = match command.opcode {
            _ if matches!(plan.step, Step::Flush | Step::Reservation) => (true, false),
            // Hosts may send room for more ranges than they use.
            nvm::DATASET_MANAGEMENT => (len >= range_count(command) as usize * RANGE_BYTES, false),
            nvm::COPY if copy_range_count(command) > MAX_COPY_RANGES.into() => {
                return Err(Status::COMMAND_SIZE_LIMIT_EXCEEDED);
            }
            nvm::COPY => (
                len >= copy_range_count(command) as usize * self.copy_descriptor_bytes(command)?,
                true,
            ),
            opcode => {
                let blocks = command.block_count();
                let (offset_bytes, disk_bytes) = self.locate(command.slba(), blocks)?;
                plan.offset_bytes = offset_bytes;
                plan.disk_bytes = disk_bytes;
                let wanted = match opcode {
                    nvm::WRITE_ZEROES | nvm::VERIFY => 0,
                    _ if self.special => blocks as usize * self.host_block_bytes(command),
                    _ => blocks as usize * self.stride,
                };
                (len == wanted, true)
            }
        };
        if fits { Ok(has_range) } else { Err(Status::DATA_SGL_LENGTH_INVALID) }
    }

    /// Sends a command that has been checked to its handler, or through protection.
    fn divert(&self, command: &Command, need: Need, mut plan: Plan) -> Result<Plan, Status> {
        let namespace = &*self.namespace;
        let fused = command.flags & Command::FLAG_FUSED != 0;
        if let Some(changes) = namespace.handlers.changes(false, command.opcode).filter(|_| !fused)
        {
            plan.step = Step::Handler { changes: changes || need == Need::Write };
        }
        let Some(protection) = namespace.protection else { return Ok(plan) };
        plan.step = match plan.step {
            Step::Range(OpKind::Read) | Step::Compare(_) => Step::staged(Phase::Read),
            Step::Range(OpKind::Write) => Step::staged(Phase::Write),
            Step::Range(OpKind::WriteZeroes) if !protection.hidden => Step::staged(Phase::Write),
            Step::Staged(..) | Step::FusedFirst | Step::FusedSecond => plan.step,
            _ => return Ok(plan),
        };
        plan.protection = Some((protection, namespace.info.block_bytes));
        self.validate(Tags::of(command), command.slba()).map(|()| plan)
    }

    /// Refuses tags that cannot be right for a range at `slba`.
    fn validate(&self, asked: Tags, slba: u64) -> Outcome {
        let protection = self.namespace.protection;
        protection.map_or(Ok(()), |it| it.format.validate(it.tags(asked, slba), slba))
    }

    /// The offset and length in bytes of one range of a Dataset Management command.
    fn locate_range(&self, ranges: &Buffers, index: u32) -> Result<(u64, u64), Status> {
        let mut range = DsmRange::default();
        ranges.read_at(index as usize * RANGE_BYTES, range.as_mut_bytes());
        self.locate(range.slba.get(), range.nlb.get())
    }
}

/// How many ranges a Dataset Management command has.
fn range_count(command: &Command) -> u32 {
    (command.cdw10.get() & 0xff) + 1
}

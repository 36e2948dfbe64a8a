//! The NVM command set: what each command asks of a disk.

use std::sync::atomic::Ordering;

use longbus_block::OpKind;
use longbus_memory::Buffers;
use longbus_wire::opcode::nvm;
use longbus_wire::protection::Tags;
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, DsmRange, Status};

use super::fused::MAX_BLOCKS;
use super::slots::Slot;
use super::staged::{Cursor, MAX_COPY_RANGES, Phase, copy_range_count};
use super::view::View;
use super::{Core, Outcome, Step};
use crate::model::Need;
use crate::transport::RequestId;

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

const RANGE_BYTES: usize = size_of::<DsmRange>();

impl Step {
    #[inline]
    pub fn changes_disk(self) -> bool {
        matches!(self, Self::Range(kind) if kind != OpKind::Read)
            || matches!(
                self,
                Self::Deallocate(_)
                    | Self::FusedSecond
                    | Self::Swap
                    | Self::Staged(Phase::Write)
                    | Self::Handler { changes: true }
            )
    }
}

impl Core {
    /// Checks an I/O command, before any of its data moves, and notes its first step.
    #[inline]
    pub(super) fn prepare_io(&mut self, id: RequestId) -> Outcome {
        let command = &self.slots[id].command;
        let (nsid, flags) = (command.nsid.get(), command.cdw12.get());
        let fused = command.flags & Command::FLAG_FUSED != 0;
        let step = match command.opcode {
            nvm::READ => Step::Range(OpKind::Read),
            nvm::COMPARE | nvm::WRITE if fused && command.block_count() > MAX_BLOCKS.into() => {
                return Err(Status::ATOMIC_WRITE_UNIT_EXCEEDED);
            }
            nvm::COMPARE if fused => Step::FusedFirst,
            nvm::WRITE if fused => Step::FusedSecond,
            nvm::WRITE => Step::Range(OpKind::Write),
            nvm::COMPARE => Step::Compare(0),
            nvm::WRITE_ZEROES if flags & Command::DEAC != 0 => Step::Range(OpKind::Deallocate),
            nvm::WRITE_ZEROES => Step::Range(OpKind::WriteZeroes),
            nvm::DATASET_MANAGEMENT => Step::Deallocate(0),
            nvm::FLUSH if nsid == Command::ALL_NAMESPACES => {
                self.slots[id].step = Step::FlushAll;
                return Ok(());
            }
            nvm::FLUSH => Step::Flush,
            nvm::VERIFY | nvm::COPY => Step::Staged(Phase::Read),
            opcode if is_reservation(opcode) => Step::Reservation,
            _ => return self.find_handler(id),
        };
        let changes = step.changes_disk() || command.opcode == nvm::COPY;
        let need = match step {
            Step::Reservation => Need::Path,
            _ if changes || step == Step::Flush => Need::Write,
            _ => Need::Read,
        };
        let key = self.bind(id, nsid, need)?;
        let (slot, view) = (&mut self.slots[id], &self.views[key]);
        let info = &view.namespace.info;
        slot.step = step;
        let force = view.measure(slot)? && flags & Command::FUA != 0;
        if changes {
            if info.read_only {
                return Err(Status::NAMESPACE_WRITE_PROTECTED);
            }
            let controller = self.queues[slot.queue.index as usize].controller.as_ref();
            slot.durable = info.volatile_cache
                && (force || controller.is_some_and(|of| of.write_through.load(Ordering::Relaxed)));
        }
        if view.special {
            view.divert(slot)?;
        }
        if force && !changes && !fused && info.volatile_cache && !info.read_only {
            match slot.step {
                Step::Staged(_) => slot.step = Step::Staged(Phase::Flush),
                Step::Handler { .. } => {}
                _ => slot.step = Step::FlushFirst,
            }
        }
        Ok(())
    }
}

impl View {
    /// Checks a command's range and the length of its data. Returns whether it has a range.
    #[inline]
    fn measure(&self, slot: &mut Slot) -> Result<bool, Status> {
        slot.disk_bytes = 0;
        let (command, len) = (&slot.command, slot.len as usize);
        let (fits, has_range) = match command.opcode {
            _ if matches!(slot.step, Step::Flush | Step::Reservation) => (true, false),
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
                (slot.offset_bytes, slot.disk_bytes) =
                    self.locate(command.slba(), command.block_count())?;
                let wanted = match opcode {
                    nvm::WRITE_ZEROES | nvm::VERIFY => 0,
                    _ if self.special => {
                        command.block_count() as usize * self.host_block_bytes(command)
                    }
                    _ => command.block_count() as usize * self.stride,
                };
                (len == wanted, true)
            }
        };
        if matches!(slot.step, Step::Staged(_)) {
            slot.cursor = Cursor::default();
        }
        if fits { Ok(has_range) } else { Err(Status::DATA_SGL_LENGTH_INVALID) }
    }

    /// Sends a command that has been checked to its handler, or through protection.
    fn divert(&self, slot: &mut Slot) -> Outcome {
        let (namespace, command) = (&*self.namespace, &slot.command);
        let fused = command.flags & Command::FLAG_FUSED != 0;
        if let Some(changes) = namespace.handlers.changes(false, command.opcode).filter(|_| !fused)
        {
            slot.step = Step::Handler { changes: changes || slot.need == Need::Write };
        }
        let Some(protection) = namespace.protection else { return Ok(()) };
        slot.step = match slot.step {
            Step::Range(OpKind::Read) | Step::Compare(_) => Step::Staged(Phase::Read),
            Step::Range(OpKind::Write) => Step::Staged(Phase::Write),
            Step::Range(OpKind::WriteZeroes) if !protection.hidden => Step::Staged(Phase::Write),
            Step::Staged(_) | Step::FusedFirst | Step::FusedSecond => slot.step,
            _ => return Ok(()),
        };
        (slot.cursor, slot.protection) =
            (Cursor::default(), Some((protection, namespace.info.block_bytes)));
        self.validate(Tags::of(command), command.slba())
    }

    /// The offset and length in bytes of a range of blocks.
    #[inline]
    pub fn locate(&self, slba: u64, blocks: u32) -> Result<(u64, u64), Status> {
        match slba.checked_add(blocks.into()) {
            Some(end) if end <= self.blocks => {
                let stride = self.stride as u64;
                Ok((self.start_bytes + slba * stride, u64::from(blocks) * stride))
            }
            _ => Err(Status::LBA_OUT_OF_RANGE),
        }
    }

    /// The offset and length in bytes of one range of a Dataset Management command.
    pub fn locate_range(&self, ranges: &Buffers, index: u32) -> Result<(u64, u64), Status> {
        let mut range = DsmRange::default();
        ranges.read_at(index as usize * RANGE_BYTES, range.as_mut_bytes());
        self.locate(range.slba.get(), range.nlb.get())
    }
}

/// How many ranges a Dataset Management command has.
pub(super) fn range_count(command: &Command) -> u32 {
    (command.cdw10.get() & 0xff) + 1
}

pub(super) fn is_reservation(opcode: u8) -> bool {
    use nvm::{RESERVATION_ACQUIRE, RESERVATION_REGISTER, RESERVATION_RELEASE, RESERVATION_REPORT};
    matches!(
        opcode,
        RESERVATION_REGISTER | RESERVATION_REPORT | RESERVATION_ACQUIRE | RESERVATION_RELEASE
    )
}

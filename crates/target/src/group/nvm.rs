//! The NVM command set: what each command asks of a disk.

use std::sync::atomic::Ordering;

use longbus_block::OpKind;
use longbus_memory::Buffers;
use longbus_wire::opcode::nvm;
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, DsmRange, Status};

use super::fused::MAX_BLOCKS;
use super::view::View;
use super::{Core, Outcome, Step};
use crate::model::Need;
use crate::transport::RequestId;

/// Each command that we implement, and whether it can change blocks.
pub(crate) const COMMANDS: [(u8, bool); 10] = [
    (nvm::FLUSH, false),
    (nvm::WRITE, true),
    (nvm::READ, false),
    (nvm::COMPARE, false),
    (nvm::WRITE_ZEROES, true),
    (nvm::DATASET_MANAGEMENT, true),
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
            || matches!(self, Self::Deallocate(_) | Self::FusedSecond)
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
            nvm::RESERVATION_REGISTER
            | nvm::RESERVATION_REPORT
            | nvm::RESERVATION_ACQUIRE
            | nvm::RESERVATION_RELEASE => Step::Reservation,
            _ => return Err(Status::INVALID_OPCODE),
        };
        let need = match step {
            Step::Range(OpKind::Read) | Step::Compare(_) | Step::FusedFirst => Need::Read,
            Step::Reservation => Need::Path,
            _ => Need::Write,
        };
        let key = self.bind(id, nsid, need)?;
        let (slot, view) = (&mut self.slots[id], &self.views[key]);
        let info = &view.namespace.info;
        slot.step = step;
        let mut force = false;
        match step {
            Step::Flush | Step::Reservation => {}
            // Hosts may send room for more ranges than they use.
            Step::Deallocate(_)
                if (slot.len as usize) < range_count(&slot.command) as usize * RANGE_BYTES =>
            {
                return Err(Status::DATA_SGL_LENGTH_INVALID);
            }
            Step::Deallocate(_) => {}
            _ => {
                let len_bytes;
                (slot.offset_bytes, len_bytes) =
                    view.locate(slot.command.slba(), slot.command.block_count())?;
                if slot.command.opcode != nvm::WRITE_ZEROES && len_bytes != u64::from(slot.len) {
                    return Err(Status::DATA_SGL_LENGTH_INVALID);
                }
                force = flags & Command::FUA != 0;
            }
        }
        if step.changes_disk() {
            if info.read_only {
                return Err(Status::NAMESPACE_WRITE_PROTECTED);
            }
            let controller = self.queues[slot.queue.index as usize].controller.as_ref();
            slot.durable = info.volatile_cache
                && (force || controller.is_some_and(|of| of.write_through.load(Ordering::Relaxed)));
        } else if force && !fused && info.volatile_cache && !info.read_only {
            slot.step = Step::FlushFirst;
        }
        Ok(())
    }
}

impl View {
    /// The offset and length in bytes of a range of blocks.
    #[inline]
    pub fn locate(&self, slba: u64, blocks: u32) -> Result<(u64, u64), Status> {
        match slba.checked_add(blocks.into()) {
            Some(end) if end <= self.blocks => {
                Ok((slba << self.block_shift, u64::from(blocks) << self.block_shift))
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

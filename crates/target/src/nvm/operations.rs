//! The operations that a command takes on its disk, one after another.

use std::ops::Range;

use longbus_block::OpKind;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use super::{ATOMIC_UNIT_BYTES, FLUSH, Work, range_count};
use crate::handles::small;
use crate::model::{Need, Outcome};
use crate::options::BUFFER_BYTES;
use crate::request::{Slot, Stage, Step};
use crate::view::View;

impl View {
    /// The operation that a request's step calls for, or `None` if nothing is left to do.
    #[inline]
    pub(crate) fn next_work(&self, slot: &mut Slot) -> Result<Option<Work>, Status> {
        let plan = &slot.plan;
        Ok(Some(match plan.step {
            Step::Range(kind) => (kind, plan.offset_bytes, plan.disk_bytes),
            Step::Swap => (OpKind::CompareAndWrite, plan.offset_bytes, plan.disk_bytes),
            Step::Staged(phase, cursor) => self.next_piece(slot, phase, cursor)?,
            Step::Compare(equal) => {
                let offset = plan.offset_bytes + u64::from(equal);
                let skew = usize::try_from(offset % ATOMIC_UNIT_BYTES as u64).unwrap_or(0);
                let len = ((slot.memory.len - equal) as usize).min(BUFFER_BYTES - skew);
                slot.memory.resize_scratch(len);
                (OpKind::Read, offset, len as u64)
            }
            Step::Deallocate(done) => return self.next_deallocation(slot, done),
            _ => FLUSH,
        }))
    }

    fn next_deallocation(&self, slot: &mut Slot, done: u32) -> Result<Option<Work>, Status> {
        // Its other attributes are hints.
        if slot.command.cdw11.get() & Command::DSM_DEALLOCATE == 0 {
            return Ok(None);
        }
        let count = range_count(&slot.command);
        if done == 0 {
            // One bad range refuses them all.
            let bytes = |index| self.locate_range(&slot.memory.data, index).map(|(_, len)| len);
            slot.plan.disk_bytes = (0..count).map(bytes).sum::<Result<_, _>>()?;
        }
        let kind = match self.namespace.info.deallocate_reads_zeros {
            true => OpKind::Deallocate,
            false => OpKind::Discard,
        };
        for index in done..count {
            let (offset_bytes, len_bytes) = self.locate_range(&slot.memory.data, index)?;
            if len_bytes > 0 {
                slot.plan.step = Step::Deallocate(index);
                return Ok(Some((kind, offset_bytes, len_bytes)));
            }
        }
        slot.plan.step = Step::Flush;
        Ok(slot.plan.durable.then_some(FLUSH))
    }

    /// Moves a request past an operation that has succeeded. Returns the outcome if that was its last.
    #[inline]
    pub(crate) fn next_step(&self, slot: &mut Slot) -> Option<Outcome> {
        slot.plan.step = match slot.plan.step {
            Step::Range(_) | Step::Swap if slot.plan.durable => Step::Flush,
            Step::Staged(phase, cursor) => return self.after_piece(slot, phase, cursor),
            Step::FlushFirst if slot.command.opcode == nvm::COMPARE => Step::Compare(0),
            Step::FlushFirst => Step::Range(OpKind::Read),
            Step::Compare(equal) => match compare_piece(slot, equal) {
                None => return Some(Err(Status::COMPARE_FAILURE)),
                Some(equal) if equal == slot.memory.len => return Some(Ok(())),
                Some(equal) => Step::Compare(equal),
            },
            Step::Deallocate(done) => Step::Deallocate(done + 1),
            _ => return Some(Ok(())),
        };
        None
    }

    /// Whether a command may still change a range that is `wanted`.
    pub(crate) fn may_change(&self, slot: &Slot, wanted: impl Fn(Range<u64>) -> bool) -> bool {
        let writes = slot.binding.as_ref().is_some_and(|binding| binding.need == Need::Write);
        if !writes || slot.stage == Stage::Responding || slot.plan.step == Step::Flush {
            return false;
        }
        let wanted_at = |(offset, len)| wanted(offset..offset + len);
        let data = &slot.memory.data;
        let has_data = slot.stage != Stage::Fetching && data.len() == slot.memory.len as usize;
        match slot.command.opcode {
            _ if matches!(slot.plan.step, Step::Handler { .. }) => wanted(0..u64::MAX),
            nvm::WRITE | nvm::WRITE_ZEROES => wanted(slot.byte_range()),
            nvm::DATASET_MANAGEMENT if has_data => (0..range_count(&slot.command))
                .any(|index| self.locate_range(data, index).is_ok_and(wanted_at)),
            nvm::COPY if slot.plan.disk_bytes > 0 => {
                let start = self.locate(slot.command.slba(), 0);
                start.is_ok_and(|(offset, _)| wanted_at((offset, slot.plan.disk_bytes)))
            }
            // Its ranges are not known yet.
            _ => wanted(0..u64::MAX),
        }
    }
}

/// Compares the piece that was read with the host's data after the `equal` bytes. Returns how many
/// are equal now, unless it differs.
fn compare_piece(slot: &Slot, equal: u32) -> Option<u32> {
    let scratch = &slot.memory.scratch;
    let mut disk = scratch.slices(0..scratch.len()).next().unwrap_or_default();
    let end = equal + small(disk.len());
    for host in slot.memory.data.slices(equal as usize..end as usize) {
        disk = disk.strip_prefix(host)?;
    }
    Some(end)
}

//! Commands whose blocks pass through one buffer of our own, a piece at a time: Verify, Copy, and
//! every block command on a namespace with protection information.

use std::ops::Range;

use longbus_block::OpKind;
use longbus_memory::Buffers;
use longbus_wire::opcode::nvm;
use longbus_wire::protection::{self as wire, Guard, Tags};
use longbus_wire::{Command, Status};

use super::{ATOMIC_UNIT_BYTES, FLUSH, Work};
use crate::handles::small;
use crate::model::Outcome;
use crate::options::BUFFER_BYTES;
use crate::request::{Cursor, Phase, Slot, Step};
use crate::view::View;

/// The most source ranges of a Copy.
pub(crate) const MAX_COPY_RANGES: u8 = 128;
/// The most blocks of a Copy, in one range and in all.
pub(crate) const MAX_COPY_BLOCKS: u16 = u16::MAX;
/// After this many pieces, a command lets the thread's other work go first.
const PIECES_PER_TURN: u32 = 32;

/// Blocks that are read.
#[derive(Clone, Copy)]
struct Source {
    slba: u64,
    blocks: u32,
    tags: Tags,
}

impl View {
    /// How many bytes a host moves for each block of a command.
    pub(super) fn host_block_bytes(&self, command: &Command) -> usize {
        match self.namespace.protection {
            Some(protection) if !protection.tags_of(command).has(Tags::ACTION) => self.stride,
            _ => self.namespace.info.block_bytes as usize,
        }
    }

    /// The length of a Copy's descriptors, if it has the format that this namespace needs.
    pub(super) fn copy_descriptor_bytes(&self, command: &Command) -> Result<usize, Status> {
        let shown = self.namespace.protection.filter(|protection| !protection.hidden);
        let wide = shown.is_some_and(|protection| protection.format.guard == Guard::Crc64);
        match (command.cdw12.get() >> 8 & 0xf, wide) {
            (0, false) => Ok(32),
            (1, true) => Ok(40),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    /// The command's own range, or the `index`th source of a Copy.
    fn source(&self, slot: &Slot, index: u32) -> Result<Source, Status> {
        let command = &slot.command;
        if command.opcode != nvm::COPY {
            return Ok(Source {
                slba: command.slba(),
                blocks: command.block_count(),
                tags: Tags::of(command),
            });
        }
        let len = self.copy_descriptor_bytes(command)?;
        let mut bytes = [0; 40];
        slot.memory.data.read_at(index as usize * len, &mut bytes[..len]);
        let little = |at: Range<usize>| {
            bytes[at].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
        };
        let half = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let reference = match len {
            32 => little(24..28),
            _ => bytes[30..36].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
        };
        let mut tags = Tags::new(command.cdw12.to_bytes()[1] >> 4, reference);
        tags.application = half(len - 4);
        tags.application_mask = half(len - 2);
        Ok(Source { slba: little(8..16), blocks: u32::from(half(16)) + 1, tags })
    }

    /// Checks all of a Copy before any of it is done. Returns its number of blocks.
    fn check_copy(&self, slot: &Slot) -> Result<u32, Status> {
        let command = &slot.command;
        let mut total = 0;
        let sources = || (0..copy_range_count(command)).map(|index| self.source(slot, index));
        for source in sources() {
            let Source { slba, blocks, tags } = source?;
            self.locate(slba, blocks)?;
            self.validate(tags, slba)?;
            let shown = self.namespace.protection.is_some_and(|protection| !protection.hidden);
            if shown && tags.has(Tags::ACTION) != Tags::of(command).has(Tags::ACTION) {
                return Err(Status::INVALID_FIELD);
            }
            total += blocks;
        }
        if total > MAX_COPY_BLOCKS.into() {
            return Err(Status::COMMAND_SIZE_LIMIT_EXCEEDED);
        }
        self.locate(command.slba(), total)?;
        let start = command.slba();
        let end = command.slba() + u64::from(total);
        match sources().flatten().any(|it| it.slba < end && start < it.slba + u64::from(it.blocks))
        {
            true => Err(Status::OVERLAPPING_RANGE),
            false => Ok(total),
        }
    }

    /// The operation on the next piece. For a write, it fills the buffer too.
    pub(super) fn next_piece(
        &self,
        slot: &mut Slot,
        phase: Phase,
        mut cursor: Cursor,
    ) -> Result<Work, Status> {
        let copies = slot.command.opcode == nvm::COPY;
        if cursor.total == 0 {
            cursor.total = if copies { self.check_copy(slot)? } else { slot.command.block_count() };
            slot.plan.disk_bytes = u64::from(cursor.total) * self.stride as u64;
        }
        let source = self.source(slot, cursor.range)?;
        let from = source.slba + u64::from(cursor.done_in_range);
        let unit_blocks = (ATOMIC_UNIT_BYTES / self.stride).max(1) as u64;
        let skew = u32::try_from(from % unit_blocks).ok().filter(|_| copies).unwrap_or(0);
        let most = small(BUFFER_BYTES / self.stride) - skew;
        cursor.piece = (source.blocks - cursor.done_in_range).min(most);
        slot.plan.step = Step::Staged(phase, cursor);
        slot.memory.resize_scratch(cursor.piece as usize * self.stride);
        let (kind, slba) = match phase {
            Phase::Flush => return Ok(FLUSH),
            Phase::Read => (OpKind::Read, from),
            Phase::Write => (OpKind::Write, slot.command.slba() + u64::from(cursor.done)),
        };
        if phase == Phase::Write && !copies {
            self.fill(slot, cursor.done)?;
        }
        self.locate(slba, cursor.piece).map(|(offset, len)| (kind, offset, len))
    }

    /// Goes on after the operation on a piece. Returns the outcome if the command is over.
    pub(super) fn after_piece(
        &self,
        slot: &mut Slot,
        phase: Phase,
        mut cursor: Cursor,
    ) -> Option<Outcome> {
        let copies = slot.command.opcode == nvm::COPY;
        slot.plan.step = match phase {
            Phase::Flush => Step::Staged(Phase::Read, cursor),
            Phase::Read if copies => Step::Staged(Phase::Write, cursor),
            Phase::Read | Phase::Write => {
                cursor.done += cursor.piece;
                cursor.done_in_range += cursor.piece;
                cursor.pieces += 1;
                if cursor.done_in_range == self.source(slot, cursor.range).map_or(0, |it| it.blocks)
                {
                    cursor.range += 1;
                    cursor.done_in_range = 0;
                }
                // A Copy that fails says which range was the first that it did not finish.
                let finished = cursor.done == cursor.total;
                let unfinished_range = if copies && !finished { cursor.range } else { 0 };
                slot.completion.result.set(unfinished_range.into());
                match (finished, slot.plan.durable) {
                    (true, false) => return Some(Ok(())),
                    (true, true) => Step::Flush,
                    (false, _) if copies => Step::Staged(Phase::Read, cursor),
                    (false, _) => Step::Staged(phase, cursor),
                }
            }
        };
        None
    }

    /// Makes the blocks of a piece of a Write or Write Zeroes.
    fn fill(&self, slot: &mut Slot, done: u32) -> Outcome {
        let host_bytes = self.host_block_bytes(&slot.command);
        for (index, block) in (done..).zip(blocks(&mut slot.memory.scratch, self.stride)) {
            match slot.command.opcode {
                nvm::WRITE => {
                    slot.memory.data.read_at(index as usize * host_bytes, &mut block[..host_bytes])
                }
                _ => block.fill(0),
            }
            self.seal(&slot.command, index, block)?;
        }
        Ok(())
    }

    /// Makes or checks the protection information of a block that is about to be stored.
    #[inline]
    fn seal(&self, command: &Command, index: u32, block: &mut [u8]) -> Outcome {
        let Some(protection) = self.namespace.protection else { return Ok(()) };
        let (data, information) = block.split_at_mut(self.namespace.info.block_bytes as usize);
        let tags = protection.tags_of(command);
        if tags.has(Tags::ACTION) {
            protection.format.generate(tags, index, data, information);
        } else if command.opcode != nvm::WRITE_ZEROES {
            protection.format.check(tags, index, data, information)?;
        }
        Ok(())
    }

    /// Checks a piece that was read, and does with it what the command wants. A fused pair's Write
    /// does so on behalf of its `compare`.
    pub(crate) fn digest(&self, slot: &mut Slot, compare: Option<&Slot>) -> Outcome {
        let Step::Staged(_, Cursor { done, range, done_in_range, .. }) = slot.plan.step else {
            return Ok(());
        };
        let protection = self.namespace.protection;
        let expected = compare.map(|first| (&first.command, first.expected()));
        let source = self.source(slot, range)?;
        let command = expected.map_or(slot.command, |(first, _)| *first);
        let asked = expected.map_or(source.tags, |(first, _)| Tags::of(first));
        let data_bytes = self.namespace.info.block_bytes as usize;
        let host_bytes = self.host_block_bytes(&command);
        for (index, block) in (0..).zip(blocks(&mut slot.memory.scratch, self.stride)) {
            let (data, information) = block.split_at_mut(data_bytes);
            if let Some(protection) = protection {
                protection.verify(
                    protection.tags(asked, source.slba),
                    done_in_range + index,
                    data,
                    information,
                )?;
            }
            let at = (done + index) as usize * host_bytes;
            match command.opcode {
                nvm::READ => slot.memory.data.write_at(at, &block[..host_bytes]),
                nvm::COPY => self.seal(&command, done + index, block)?,
                nvm::COMPARE => {
                    let mut given = [0; 4096 + wire::MAX_BYTES];
                    let given = &mut given[..host_bytes];
                    match expected {
                        Some((_, bytes)) => given.copy_from_slice(&bytes[at..][..host_bytes]),
                        None => slot.memory.data.read_at(at, given),
                    }
                    let (theirs, information) = given.split_at(data_bytes);
                    if let Some(protection) = protection.filter(|_| !information.is_empty()) {
                        protection.format.check(asked, done + index, theirs, information)?;
                    }
                    (theirs == data).then_some(()).ok_or(Status::COMPARE_FAILURE)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Whether a long command that never has to wait should now let others run.
#[inline]
pub(crate) fn has_had_its_turn(step: &mut Step) -> bool {
    let Step::Staged(_, cursor) = step else { return false };
    let over = cursor.pieces >= PIECES_PER_TURN;
    cursor.pieces %= PIECES_PER_TURN;
    over
}

/// How many source ranges a Copy has.
pub(super) fn copy_range_count(command: &Command) -> u32 {
    (command.cdw12.get() & 0xff) + 1
}

fn blocks(scratch: &mut Buffers, stride: usize) -> impl Iterator<Item = &mut [u8]> {
    scratch.slices_mut(0..scratch.len()).flat_map(move |piece| piece.chunks_exact_mut(stride))
}

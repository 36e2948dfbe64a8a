//! A layer that spreads one disk over two, a chunk on each in turn.
//!
//! `cargo run --example stripe` writes across two memory disks, and reads the data back.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use longbus_block::{
    Backend, BlockingChannel, Channel, Completion, Error, Info, Io, Layer, MemoryDisk, Op, OpKind,
    Request, Stack,
};
use longbus_memory::Buffers;
use uuid::Uuid;

const CHUNK_BYTES: u64 = 16 << 10;

/// The disk, which all threads share.
#[derive(Debug)]
pub struct Stripe(pub [Arc<dyn Backend>; 2]);

impl Backend for Stripe {
    fn info(&self) -> Info {
        let [even, odd] = self.0.each_ref().map(|disk| disk.info());
        let chunks = even.size_bytes.min(odd.size_bytes) / CHUNK_BYTES;
        let description = format!("a stripe over {} and {}", even.description, odd.description);
        let uuid = Uuid::new_v5(&even.uuid, odd.uuid.as_bytes());
        let block_bytes = even.block_bytes.max(odd.block_bytes);
        let mut info = Info::new(description, uuid, 2 * chunks * CHUNK_BYTES, block_bytes);
        info.read_only = even.read_only || odd.read_only;
        info.volatile_cache = even.volatile_cache || odd.volatile_cache;
        info.fault = even.fault.or(odd.fault);
        info
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        let layer = StripeLayer { size_bytes: self.info().size_bytes };
        Ok(Stack::open(io, &self.0)?.into_channel(layer))
    }

    fn below(&self) -> Vec<Arc<dyn Backend>> {
        self.0.to_vec()
    }
}

/// One thread's share of it. Each request has at most one part on each disk.
struct StripeLayer {
    size_bytes: u64,
}

impl Layer for StripeLayer {
    fn start(&mut self, stack: &mut Stack, request: Request) -> Result<(), Error> {
        let Op { kind, offset_bytes, len_bytes, .. } = *stack.op(request);
        let end = offset_bytes.saturating_add(len_bytes);
        if end > self.size_bytes || kind == OpKind::CompareAndWrite {
            return Err(Error::INVALID);
        }
        for disk in [0, 1] {
            let start = bytes_before(offset_bytes, disk);
            let len = bytes_before(end, disk) - start;
            if len == 0 && len_bytes > 0 {
                continue;
            }
            let mut data = match kind {
                OpKind::Read | OpKind::Write => stack.scratch(index(len))?,
                _ => Buffers::new(),
            };
            if kind == OpKind::Write {
                let op = stack.op(request);
                for (at, piece) in pieces(op, disk) {
                    data.slices_mut(piece).for_each(|bytes| op.data.read_at(at, bytes));
                }
            }
            stack.submit(request, index(disk), Op::new(disk, kind, start, len, data));
        }
        Ok(())
    }

    fn part_done(&mut self, stack: &mut Stack, request: Request, part: &mut Completion) {
        if part.op.kind == OpKind::Read && part.result.is_ok() {
            let op = stack.op(request);
            for (at, piece) in pieces(op, part.op.tag) {
                part.op.data.slices(piece).for_each(|bytes| op.data.write_at(at, bytes));
            }
        }
    }
}

/// How many of the stripe's bytes before `offset` lie on `disk`.
fn bytes_before(offset: u64, disk: u64) -> u64 {
    let in_last_row = (offset % (2 * CHUNK_BYTES)).saturating_sub(disk * CHUNK_BYTES);
    offset / (2 * CHUNK_BYTES) * CHUNK_BYTES + in_last_row.min(CHUNK_BYTES)
}

/// For each chunk of `op` that lies on `disk`: where it starts in `op`, and its place in the part.
fn pieces(op: &Op, disk: u64) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    let start = op.offset_bytes;
    let end = start + op.len_bytes;
    let place = move |offset| index(bytes_before(offset, disk) - bytes_before(start, disk));
    let chunks = start / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES);
    chunks.filter(move |chunk| chunk % 2 == disk).map(move |chunk| {
        let from = start.max(chunk * CHUNK_BYTES);
        let to = end.min((chunk + 1) * CHUNK_BYTES);
        (index(from - start), place(from)..place(to))
    })
}

fn index(number: u64) -> usize {
    usize::try_from(number).expect("it is a place in memory")
}

/// Tries the stripe.
pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let half = || MemoryDisk::new(1 << 20, 512).map(Arc::new);
    let stripe: Arc<dyn Backend> = Arc::new(Stripe([half()?, half()?]));
    let data: Vec<u8> = (0..=250).cycle().take(100 << 10).collect();
    let mut channel = BlockingChannel::open(&stripe)?;
    channel.write(512, &data)?;
    assert!(*channel.read(512, data.len())? == *data);
    println!("{} holds what was written", stripe.info().description);
    Ok(())
}

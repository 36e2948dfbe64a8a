//! A disk that reorders what is in flight, and tears and drops what was not flushed.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use fastrand::Rng;
use longbus_block::{Backend, Channel, Completer, Error, Info, Io, Op, OpKind, Submitted};
use uuid::Uuid;

use crate::geometry::{PIECE, PIECE_BYTES, index, overlap, piece_start};
use crate::port::{Barrier, TAG_STEP};

pub(super) const SECTOR: usize = 512;
/// Marks the operations that hosts cause.
pub(super) const HOST: u64 = 1;
pub(super) const FAILURE: Error = Error::Os(5);

type Page = Arc<[u8; PIECE]>;

/// The flushes that the disk completes without doing them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ignored {
    Own(Barrier),
    Hosts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Crash {
    Kill,
    PowerCut,
}

/// Bytes of one page that are in the disk's cache.
#[derive(Clone)]
struct Dirty {
    page: usize,
    bytes: Range<usize>,
    contents: Page,
    /// The number of its operation.
    op: u64,
    /// That of the first operation to be submitted after its own had completed.
    completed: u64,
}

struct Pending {
    number: u64,
    op: Op,
    completer: Completer,
    /// The pages that it has yet to read or change.
    rest: Vec<u64>,
}

pub(super) struct Medium {
    block_bytes: u32,
    ignored: Option<Ignored>,
    durable: Vec<Page>,
    cached: Vec<Page>,
    dirty: Vec<Dirty>,
    pending: Vec<Pending>,
    submitted: u64,
    /// Operations complete as they are submitted.
    pub(super) immediate: bool,
    /// Counts what a crash could tell apart.
    pub(super) changes: u64,
}

pub(super) struct Disk(Mutex<Medium>);

struct DiskChannel(Arc<Disk>);

fn garbage() -> Page {
    Arc::new([0xee; PIECE])
}

impl Disk {
    /// A disk that is full of what no volume may show.
    pub(super) fn new(size_bytes: u64, block_bytes: u32, ignored: Option<Ignored>) -> Arc<Self> {
        let pages = vec![garbage(); index(size_bytes / PIECE_BYTES)];
        Arc::new(Self(Mutex::new(Medium::new(block_bytes, ignored, pages))))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Medium> {
        self.0.lock().unwrap()
    }

    /// What the disk might be after a crash now.
    pub(super) fn after(&self, crash: Crash, random: &mut Rng) -> Arc<Self> {
        let medium = self.lock();
        let mut copy = Medium::new(medium.block_bytes, medium.ignored, medium.durable.clone());
        copy.cached.clone_from(&medium.cached);
        copy.dirty.extend(medium.dirty.iter().map(|dirty| Dirty {
            op: 0,
            completed: 0,
            ..dirty.clone()
        }));
        for pending in medium.pending.iter().filter(|pending| pending.op.kind != OpKind::Read) {
            pending
                .rest
                .iter()
                .filter(|_| random.bool())
                .for_each(|&page| copy.change(0, &pending.op, page));
        }
        copy.dirty.iter_mut().for_each(|dirty| dirty.completed = 0);
        if crash == Crash::PowerCut {
            copy.cut_power(random);
        }
        Arc::new(Self(Mutex::new(copy)))
    }
}

impl Medium {
    fn new(block_bytes: u32, ignored: Option<Ignored>, pages: Vec<Page>) -> Self {
        Self {
            block_bytes,
            ignored,
            cached: pages.clone(),
            durable: pages,
            dirty: Vec::new(),
            pending: Vec::new(),
            submitted: 0,
            immediate: false,
            changes: 0,
        }
    }

    pub(super) fn grow(&mut self, bytes: u64) {
        let pages = self.cached.len() + index(bytes / PIECE_BYTES);
        self.cached.resize(pages, garbage());
        self.durable.resize(pages, garbage());
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Takes one operation a little further. Some are left for long, and some of the hosts' fail.
    pub(super) fn step(&mut self, random: &mut Rng) {
        let Some(newest) = self.pending.len().checked_sub(1) else { return };
        let at = if random.bool() { newest } else { random.usize(..=newest) };
        let mut pending = self.pending.remove(at);
        random.shuffle(&mut pending.rest);
        let count = if random.u8(..4) == 0 {
            random.usize(..=pending.rest.len())
        } else {
            pending.rest.len()
        };
        for page in pending.rest.drain(..count) {
            self.transfer(pending.number, &mut pending.op, page);
        }
        let fails =
            pending.op.host == HOST && pending.op.kind != OpKind::Flush && random.u8(..100) == 0;
        if !fails && (!pending.rest.is_empty() || random.u8(..4) == 0) {
            return self.pending.insert(at, pending);
        }
        self.complete(pending.number, &pending.op);
        pending.completer.complete(pending.op.complete(if fails { Err(FAILURE) } else { Ok(()) }));
    }

    fn transfer(&mut self, number: u64, op: &mut Op, page: u64) {
        if op.kind == OpKind::Read {
            let (in_page, in_op) = share(op, page);
            op.data.write_at(in_op, &self.cached[index(page / PIECE_BYTES)][in_page]);
        } else {
            self.change(number, op, page);
        }
    }

    fn change(&mut self, number: u64, op: &Op, page: u64) {
        let (bytes, in_op) = share(op, page);
        let page = index(page / PIECE_BYTES);
        let contents = &mut Arc::make_mut(&mut self.cached[page])[bytes.clone()];
        match op.kind {
            OpKind::Write => op.data.read_at(in_op, contents),
            _ => contents.fill(0),
        }
        let contents = Arc::clone(&self.cached[page]);
        self.dirty.push(Dirty { page, bytes, contents, op: number, completed: u64::MAX });
        self.changes += 1;
    }

    fn complete(&mut self, number: u64, op: &Op) {
        let own = self.dirty.iter_mut().filter(|dirty| dirty.op == number);
        own.for_each(|dirty| dirty.completed = self.submitted + 1);
        let is_ignored = match self.ignored {
            Some(Ignored::Own(barrier)) => op.host != HOST && op.tag % TAG_STEP == barrier as u64,
            Some(Ignored::Hosts) => op.host == HOST,
            None => false,
        };
        if op.kind == OpKind::Flush && !is_ignored {
            for dirty in self.dirty.extract_if(.., |dirty| dirty.completed <= number) {
                dirty.store(dirty.bytes.clone(), &mut self.durable);
            }
            self.changes += 1;
        }
    }

    fn cut_power(&mut self, random: &mut Rng) {
        let kept_percent = [0, 30, 50, 80, 95][random.usize(..5)];
        let tears = random.bool();
        for dirty in self.dirty.drain(..) {
            let unit =
                if tears && random.bool() { self.block_bytes as usize } else { dirty.bytes.len() };
            for start in dirty.bytes.clone().step_by(unit) {
                if random.u8(..100) < kept_percent {
                    dirty.store(start..start + unit, &mut self.durable);
                }
            }
        }
        self.cached.clone_from(&self.durable);
    }
}

impl Dirty {
    fn store(&self, bytes: Range<usize>, pages: &mut [Page]) {
        if bytes.len() == PIECE {
            pages[self.page] = Arc::clone(&self.contents);
        } else {
            Arc::make_mut(&mut pages[self.page])[bytes.clone()]
                .copy_from_slice(&self.contents[bytes]);
        }
    }
}

fn range_of(op: &Op) -> Range<u64> {
    op.offset_bytes..op.offset_bytes + op.len_bytes
}

/// What an operation has of a page, and where in its data that is.
fn share(op: &Op, page: u64) -> (Range<usize>, usize) {
    let bytes = overlap(&range_of(op), &(page..page + PIECE_BYTES));
    (index(bytes.start - page)..index(bytes.end - page), index(bytes.start - op.offset_bytes))
}

impl Backend for Disk {
    fn info(&self) -> Info {
        let medium = self.lock();
        Info::new(
            "simulated".to_owned(),
            Uuid::max(),
            medium.cached.len() as u64 * PIECE_BYTES,
            medium.block_bytes,
        )
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(DiskChannel(self)))
    }
}

impl Channel for DiskChannel {
    fn submit(&mut self, io: &mut Io, mut op: Op) -> Submitted {
        let medium = &mut *self.0.lock();
        let range = range_of(&op);
        assert!(
            op.check().is_ok()
                && (range.start | range.end).is_multiple_of(medium.block_bytes.into())
        );
        let clashes = |other: &Op| {
            other.kind != OpKind::Read && !overlap(&range_of(other), &range).is_empty()
        };
        assert!(
            op.kind == OpKind::Read || !medium.pending.iter().any(|it| clashes(&it.op)),
            "changes race"
        );
        medium.submitted += 1;
        let number = medium.submitted;
        let pages = (piece_start(range.start)..range.end).step_by(PIECE);
        if medium.immediate {
            pages.for_each(|page| medium.transfer(number, &mut op, page));
            medium.complete(number, &op);
            return Submitted::Done(op.complete(Ok(())));
        }
        medium.pending.push(Pending {
            number,
            op,
            completer: io.completer().clone(),
            rest: pages.collect(),
        });
        Submitted::Pending
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Disk")
    }
}

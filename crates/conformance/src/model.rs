//! A disk that misbehaves on request.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use longbus_block::{
    Access, Backend, Channel, Completer, Completion, Error, Info, Io, LeaseEnd, Op, OpKind,
    Submitted,
};
use longbus_memory::{Lease, Lender, SharedMemory};
use uuid::Uuid;

/// How a [`Model`] treats what comes next. By default every operation succeeds at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Behaviour {
    /// Operations wait, without effect, until they are released.
    pub stall: bool,
    /// Operations are refused for lack of room.
    pub full: bool,
    /// It lends its memory, and writes from the caller's.
    pub lend: bool,
    /// Operations of this kind fail, without effect.
    pub fail: Option<(OpKind, Error)>,
}

/// A disk of 512-byte blocks with a volatile cache, which only a flush makes durable.
#[derive(Debug)]
pub struct Model {
    info: Info,
    cache: SharedMemory,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    behaviour: Behaviour,
    durable: Image,
    flushes: u64,
    stalled: Vec<(Op, Image, Completer)>,
    leases: usize,
    commits: usize,
}

/// The contents when a flush was submitted: it covers nothing later.
#[derive(Debug, Default)]
struct Image {
    flush: u64,
    bytes: Vec<u8>,
}

impl Model {
    /// A disk of zeros.
    pub fn new(size_bytes: usize) -> Arc<Self> {
        let durable = Image { flush: 0, bytes: vec![0; size_bytes] };
        Arc::new(Self {
            info: Info::new("model".into(), Uuid::new_v4(), size_bytes as u64, 512),
            cache: SharedMemory::new("model", size_bytes).unwrap(),
            state: Mutex::new(State { durable, ..State::default() }),
        })
    }

    /// Changes its behaviour. What is stalled stays so.
    pub fn set(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.state().behaviour);
    }

    /// How many operations are stalled.
    pub fn stalled(&self) -> usize {
        self.state().stalled.len()
    }

    /// How many leases have not ended.
    pub fn leases(&self) -> usize {
        self.state().leases
    }

    /// How many writes have come through a lease.
    pub fn commits(&self) -> usize {
        self.state().commits
    }

    /// Carries out a stalled operation. They are numbered from the oldest.
    pub fn release(&self, index: usize) {
        let (op, image, completer) = self.state().stalled.remove(index);
        completer.complete(self.execute(op, image));
    }

    /// Stops stalling and refusing, and carries out what is stalled, newest first.
    pub fn resume(&self) {
        self.set(|it| (it.stall, it.full) = (false, false));
        (0..self.stalled()).rev().for_each(|index| self.release(index));
    }

    /// What a read would give.
    pub fn contents(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.cache.read(range.start, &mut bytes);
        bytes
    }

    /// What a power cut would leave.
    pub fn durable(&self, range: Range<usize>) -> Vec<u8> {
        self.state().durable.bytes[range].to_vec()
    }

    /// Drops every change that no flush has covered.
    pub fn power_cut(&self) {
        self.cache.write(0, &self.state().durable.bytes);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn execute(&self, mut op: Op, image: Image) -> Completion {
        let mut state = self.state();
        if let Some((_, error)) = state.behaviour.fail.filter(|(kind, _)| *kind == op.kind) {
            return op.complete(Err(error));
        }
        let (start, len) = (op.offset_bytes.try_into().unwrap(), op.len_bytes.try_into().unwrap());
        match op.kind {
            OpKind::Read => op.data.write_at(0, &self.contents(start..start + len)),
            OpKind::Write => {
                self.cache.write(start, &op.data.slices(0..len).collect::<Vec<_>>().concat());
            }
            OpKind::Flush if image.flush > state.durable.flush => state.durable = image,
            OpKind::Flush => {}
            _ => self.cache.write(start, &vec![0; len]),
        }
        op.complete(Ok(()))
    }

    fn lends(&self) -> bool {
        let behaviour = self.state().behaviour;
        behaviour.lend && !behaviour.stall && !behaviour.full && behaviour.fail.is_none()
    }
}

impl Backend for Model {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(ModelChannel { lender: self.cache.lender(), model: self }))
    }
}

struct ModelChannel {
    model: Arc<Model>,
    lender: Lender,
}

impl Channel for ModelChannel {
    fn submit(&mut self, io: &mut Io, op: Op) -> Submitted {
        let mut state = self.model.state();
        if state.behaviour.full {
            return Submitted::Full(op);
        }
        let mut image = Image::default();
        if op.kind == OpKind::Flush {
            state.flushes += 1;
            let bytes = self.model.contents(0..state.durable.bytes.len());
            image = Image { flush: state.flushes, bytes };
        }
        if state.behaviour.stall {
            state.stalled.push((op, image, io.completer().clone()));
            return Submitted::Pending;
        }
        drop(state);
        Submitted::Done(self.model.execute(op, image))
    }

    fn write_now(&mut self, offset_bytes: u64, data: &[u8]) -> Option<Result<(), Error>> {
        let write = || self.model.cache.write(offset_bytes.try_into().unwrap(), data);
        self.model.lends().then(write).map(Ok)
    }

    fn lend(&mut self, _access: Access, offset_bytes: u64, len_bytes: usize) -> Option<Lease> {
        self.model.lends().then(|| {
            self.model.state().leases += 1;
            self.lender.lease(offset_bytes.try_into().unwrap(), len_bytes)
        })
    }

    fn end_lease(&mut self, _lease: Lease, end: LeaseEnd) -> Result<(), Error> {
        let mut state = self.model.state();
        state.leases -= 1;
        state.commits += usize::from(end == LeaseEnd::Commit);
        Ok(())
    }
}

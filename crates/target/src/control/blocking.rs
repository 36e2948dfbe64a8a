//! Using a disk from a thread that may wait.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use longbus_block::{Backend, Channel, Completion, Io, Op, OpKind, Submitted};
use longbus_memory::{Buffer, Buffers};
use longbus_reactor::{Events, Reactor};

use crate::Error;
use crate::core::RETRY_INTERVAL;

pub(crate) struct Blocking {
    channel: Box<dyn Channel>,
    io: Io,
    reactor: Reactor,
    disk: String,
}

impl Blocking {
    pub fn open(backend: &Arc<dyn Backend>) -> Result<Self, Error> {
        let disk = backend.info().description;
        let action = format!("use {disk}");
        let reactor = Reactor::new().map_err(Error::system(&action))?;
        let mut io = Io::new(reactor.waker().clone());
        let channel = backend.clone().open(&mut io).map_err(Error::system(&action))?;
        Ok(Self { channel, io, reactor, disk })
    }

    /// Does one operation at the start of the disk with `data`, and returns what that then holds.
    pub fn run(&mut self, kind: OpKind, data: &[u8]) -> Result<Vec<u8>, Error> {
        let op = self.execute(kind, 0..data.len() as u64, self.buffers(data)?)?;
        Ok(op.data.slices(0..data.len()).collect::<Vec<_>>().concat())
    }

    /// Reads a range, and shows it to `inspect`.
    pub fn read<T>(
        &mut self,
        range: Range<u64>,
        inspect: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Error> {
        let len = usize::try_from(range.end - range.start).expect("callers read small pieces");
        let op = self.execute(OpKind::Read, range, self.buffers(&vec![0; len])?)?;
        Ok(inspect(op.data.slices(0..len).next().unwrap_or_default()))
    }

    /// Does one operation that has no data.
    pub fn change(&mut self, kind: OpKind, range: Range<u64>) -> Result<(), Error> {
        self.execute(kind, range, Buffers::new()).map(drop)
    }

    /// One buffer that holds `bytes`, if there are any.
    fn buffers(&self, bytes: &[u8]) -> Result<Buffers, Error> {
        let mut data = Buffers::new();
        if !bytes.is_empty() {
            data.push(Buffer::new(bytes.len()).map_err(|error| self.failed(error))?, bytes.len());
            data.write_at(0, bytes);
        }
        Ok(data)
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::system(&format!("use {}", self.disk))(cause)
    }

    fn execute(&mut self, kind: OpKind, range: Range<u64>, data: Buffers) -> Result<Op, Error> {
        let op = Op::new(0, kind, range.start, range.end - range.start, data);
        let Completion { op, result, .. } =
            self.complete(op).map_err(|error| self.failed(error))?;
        result.map(|()| op).map_err(|cause| match kind {
            OpKind::Flush => Error::Flush { disk: self.disk.clone(), cause },
            _ => self.failed(io::Error::other(cause)),
        })
    }

    fn complete(&mut self, op: Op) -> io::Result<Completion> {
        let mut events = Events::new();
        let mut done = Vec::new();
        let mut unsent = Some(op);
        loop {
            match unsent.take().map(|op| self.channel.submit(&mut self.io, op)) {
                Some(Submitted::Done(completion)) => return Ok(completion),
                Some(Submitted::Full(op)) => unsent = Some(op),
                Some(Submitted::Pending) | None => self.io.poll(&mut done),
            }
            match done.pop() {
                Some(completion) => return Ok(completion),
                None => self.reactor.wait(&mut events, Some(RETRY_INTERVAL))?,
            }
        }
    }
}

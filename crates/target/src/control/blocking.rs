//! Using a disk from a thread that may wait.

use std::io;
use std::sync::Arc;

use longbus_block::{Backend, Channel, Completion, Io, Op, OpKind, Submitted};
use longbus_memory::{Buffer, Buffers};
use longbus_reactor::{Events, Reactor};

use crate::Error;
use crate::group::RETRY_INTERVAL;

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
        let action = format!("use {}", self.disk);
        let Completion { op, result, .. } =
            self.complete(kind, data).map_err(Error::system(&action))?;
        result.map_err(|cause| match kind {
            OpKind::Flush => Error::Flush { disk: self.disk.clone(), cause },
            _ => Error::system(&action)(io::Error::other(cause)),
        })?;
        Ok(op.data.slices(0..data.len()).collect::<Vec<_>>().concat())
    }

    fn complete(&mut self, kind: OpKind, bytes: &[u8]) -> io::Result<Completion> {
        let mut data = Buffers::new();
        if !bytes.is_empty() {
            data.push(Buffer::new(bytes.len())?, bytes.len());
            data.write_at(0, bytes);
        }
        let (mut events, mut done) = (Events::new(), Vec::new());
        let mut unsent = Some(Op::new(0, kind, 0, bytes.len() as u64, data));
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

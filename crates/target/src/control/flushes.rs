//! Flushing many disks side by side, from one thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use longbus_block::{Backend, Channel, Completion, Io, Op, OpKind, Submitted};
use longbus_memory::Buffers;
use longbus_reactor::{Events, Reactor};

use crate::Error;

#[derive(Default)]
pub(super) struct Flushes {
    /// By the address of each one's disk, which is also its operation's tag.
    under_way: BTreeMap<u64, Flush>,
    /// Those that found no room.
    refused: Vec<u64>,
    /// Made when it is first needed.
    context: Option<(Io, Reactor)>,
    /// Of each disk whose flush could not start. A later one makes up for that.
    unstarted: BTreeMap<u64, Error>,
    failures: Vec<Error>,
}

struct Flush {
    channel: Box<dyn Channel>,
    disk: Arc<dyn Backend>,
    /// It may not cover all that has been written, so another follows it.
    is_outdated: bool,
}

impl Flushes {
    /// Flushes all that has been written to `disk` so far.
    pub fn start(&mut self, disk: &Arc<dyn Backend>) {
        let tag = Arc::as_ptr(disk).addr() as u64;
        if let Some(flush) = self.under_way.get_mut(&tag) {
            flush.is_outdated = true;
            return;
        }
        match self.open(disk) {
            Ok(channel) => {
                self.unstarted.remove(&tag);
                let flush = Flush { channel, disk: disk.clone(), is_outdated: false };
                self.under_way.insert(tag, flush);
                self.submit(tag);
            }
            Err(cause) => {
                let action = format!("flush {}", disk.info().description);
                self.unstarted.insert(tag, Error::System { action, cause });
            }
        }
    }

    /// Waits up to `timeout` for any flush to end. Returns whether all have.
    pub fn poll(&mut self, timeout: Duration) -> bool {
        mem::take(&mut self.refused).into_iter().for_each(|tag| self.submit(tag));
        let Some((io, reactor)) = &mut self.context else { return true };
        let mut done = Vec::new();
        io.poll(&mut done);
        if done.is_empty() && !self.under_way.is_empty() {
            reactor
                .wait(&mut Events::new(), Some(timeout))
                .expect("its own epoll descriptor works");
        }
        done.into_iter().for_each(|completion| self.end(completion));
        self.under_way.is_empty()
    }

    /// The description of each disk that has yet to answer.
    pub fn unfinished(&self) -> impl Iterator<Item = String> {
        self.under_way.values().map(|flush| flush.disk.info().description)
    }

    /// The first failure. Dropping logs the others.
    pub fn result(&mut self) -> Result<(), Error> {
        match self.failures.is_empty() {
            true => self.unstarted.pop_first().map_or(Ok(()), |(_, error)| Err(error)),
            false => Err(self.failures.remove(0)),
        }
    }

    fn open(&mut self, disk: &Arc<dyn Backend>) -> io::Result<Box<dyn Channel>> {
        let (io, _) = match &mut self.context {
            Some(context) => context,
            context => {
                let reactor = Reactor::new()?;
                context.insert((Io::new(reactor.waker().clone()), reactor))
            }
        };
        disk.clone().open(io)
    }

    fn submit(&mut self, tag: u64) {
        let (io, _) = self.context.as_mut().expect("a channel has been opened");
        let flush = self.under_way.get_mut(&tag).expect("it has not ended");
        flush.is_outdated = false;
        match flush.channel.submit(io, Op::new(tag, OpKind::Flush, 0, 0, Buffers::new())) {
            Submitted::Done(completion) => self.end(completion),
            Submitted::Full(_) => self.refused.push(tag),
            Submitted::Pending => {}
        }
    }

    fn end(&mut self, Completion { op, result, .. }: Completion) {
        let flush = &self.under_way[&op.tag];
        match result {
            Ok(()) if flush.is_outdated => return self.submit(op.tag),
            Ok(()) => {}
            Err(cause) => {
                self.failures.push(Error::Flush { disk: flush.disk.info().description, cause });
            }
        }
        self.under_way.remove(&op.tag);
    }
}

impl Drop for Flushes {
    fn drop(&mut self) {
        for error in self.failures.iter().chain(self.unstarted.values()) {
            tracing::error!("{error}");
        }
        // A channel must outlive its operations, and these may never end.
        if !self.under_way.is_empty() {
            mem::forget((mem::take(&mut self.under_way), self.context.take()));
        }
    }
}

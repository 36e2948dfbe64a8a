//! The receive that an incoming message is filling.

use super::queues::ReceiveQueue;
use super::{Config, Context, Receives};
use crate::table::Table;
use crate::work::{Completion, Event, Failure, Host, Opcode, Refusal, Segment};

#[derive(Debug)]
enum Source {
    Own(ReceiveQueue),
    Shared(u32),
}

#[derive(Debug)]
pub(super) struct Inbox {
    source: Source,
    domain: u32,
    /// The receive in hand. If an unreliable message is cut short, the next one gets it.
    current: Option<u64>,
    segments: Vec<Segment>,
}

impl Inbox {
    pub(super) fn new(config: &Config, shared: &Table<ReceiveQueue>) -> Result<Self, Refusal> {
        let (source, domain, segments) = match config.receives {
            Receives::Own(capacity) => {
                let queue = ReceiveQueue::new(config.domain, capacity);
                (Source::Own(queue), config.domain, capacity.segments)
            }
            Receives::Shared(number) => {
                let queue = shared.get(&number).ok_or(Refusal::Unknown)?;
                (Source::Shared(number), queue.domain, queue.max_segments())
            }
        };
        Ok(Self { source, domain, current: None, segments: Vec::with_capacity(segments) })
    }

    #[inline]
    pub(super) fn post(&mut self, id: u64, segments: &[Segment]) -> Result<(), Refusal> {
        match &mut self.source {
            Source::Own(queue) => queue.post(id, segments),
            Source::Shared(_) => Err(Refusal::Invalid),
        }
    }

    /// Takes a receive in hand, unless there is one already. Returns false if none is posted.
    #[inline]
    pub(super) fn open(&mut self, cx: &mut Context<'_, impl Host>) -> bool {
        if self.current.is_none() {
            self.current = match self.source {
                Source::Own(ref mut queue) => queue.take(&mut self.segments),
                Source::Shared(number) => cx.shared.get_mut(&number).and_then(|queue| {
                    let id = queue.take(&mut self.segments)?;
                    if queue.crossed_limit() {
                        cx.host.notify(Event::SharedLimit(number));
                    }
                    Some(id)
                }),
            };
            cx.counters.not_ready += u64::from(self.current.is_none());
        }
        self.current.is_some()
    }

    /// Copies into the receive in hand. Nothing is copied unless it all fits.
    #[inline]
    pub(super) fn fill(
        &self,
        cx: &mut Context<'_, impl Host>,
        offset: u32,
        bytes: &[u8],
    ) -> Result<(), Failure> {
        let room: u64 = self.segments.iter().map(|segment| u64::from(segment.len)).sum();
        if u64::from(offset) + bytes.len() as u64 > room.min(super::MAX_MESSAGE_BYTES.into()) {
            return Err(Failure::LocalLength);
        }
        cx.keys.list(self.domain, &self.segments).scatter(cx.host, offset as usize, bytes)
    }

    /// Completes the receive in hand. `completion` gets its identifier.
    #[inline]
    pub(super) fn close(&mut self, host: &mut impl Host, config: &Config, completion: Completion) {
        if let Some(id) = self.current.take() {
            host.complete(config.receive_completions, Completion { id, ..completion });
        }
    }

    pub(super) fn fail(&mut self, host: &mut impl Host, config: &Config, failure: Failure) {
        self.close(host, config, Completion::failed(config.number, 0, Opcode::Receive, failure));
    }

    /// Gives back every receive that belongs to this queue pair.
    pub(super) fn flush(&mut self, host: &mut impl Host, config: &Config) {
        self.fail(host, config, Failure::Flushed);
        while let Source::Own(queue) = &mut self.source
            && let Some(id) = queue.take(&mut self.segments)
        {
            self.current = Some(id);
            self.fail(host, config, Failure::Flushed);
        }
    }

    /// Gives back a receive that was taken from a shared queue, which outlives this queue pair.
    pub(super) fn abandon(&mut self, host: &mut impl Host, config: &Config) {
        if matches!(self.source, Source::Shared(_)) {
            self.fail(host, config, Failure::Flushed);
        }
    }
}

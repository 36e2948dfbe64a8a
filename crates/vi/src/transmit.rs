//! The transmit ring: buffers from staging to unbundling, in order.

use std::collections::VecDeque;
use std::ops::Range;

use crate::headers::{ETHERNET_BYTES, Ethernet};
use crate::{Buffer, Bundle, Event, Memory, Protocol, Refusal, SendError};

/// The most buffers in one frame that is sent.
pub(crate) const MAX_FRAME_BUFFERS: usize = 8;

/// What a frame must satisfy to be staged.
pub(crate) struct Rules {
    pub(crate) memory: Memory,
    pub(crate) mtu: usize,
    pub(crate) frame_buffers: usize,
    pub(crate) tcp_udp_only: bool,
}

impl Rules {
    #[inline]
    fn check(&self, frame: &[Buffer]) -> Result<(), Refusal> {
        if frame.len() > self.frame_buffers {
            return Err(Refusal::TooManyBuffers);
        }
        if !frame.iter().all(|buffer| buffer.is_from(&self.memory)) {
            return Err(Refusal::ForeignMemory);
        }
        let head = frame.first().ok_or(Refusal::TooShort)?;
        if head.len() < ETHERNET_BYTES || frame.iter().any(|buffer| buffer.is_empty()) {
            return Err(Refusal::TooShort);
        }
        let ethernet = Ethernet::parse(head).ok_or(Refusal::TooShort)?;
        if frame.iter().map(|buffer| buffer.len()).sum::<usize>() > ethernet.len + self.mtu {
            return Err(Refusal::TooLong);
        }
        let protocol = || Protocol::from_number(ethernet.ip(head)?.protocol);
        if self.tcp_udp_only && protocol().is_none() {
            return Err(Refusal::NotTcpOrUdp);
        }
        Ok(())
    }
}

pub(crate) struct Entry {
    pub(crate) buffer: Buffer,
    /// Whether the frame continues in the next entry.
    pub(crate) more: bool,
    pub(crate) error: Option<SendError>,
}

/// Each index counts entries from the front, lies between two frames, and is at most the next:
/// `reported`, `finished`, `submitted`, `pushed`.
pub(crate) struct TransmitRing {
    pub(crate) entries: VecDeque<Entry>,
    reported: usize,
    /// The kernel has finished with these.
    pub(crate) finished: usize,
    /// The kernel was given these.
    pub(crate) submitted: usize,
    pub(crate) pushed: usize,
    unbundled: u64,
    pub(crate) capacity: usize,
    pub(crate) rules: Rules,
    pub(crate) sent: u64,
    pub(crate) failed: u64,
}

impl TransmitRing {
    pub(crate) fn new(capacity: usize, rules: Rules) -> Self {
        Self {
            entries: VecDeque::with_capacity(capacity),
            reported: 0,
            finished: 0,
            submitted: 0,
            pushed: 0,
            unbundled: 0,
            capacity,
            rules,
            sent: 0,
            failed: 0,
        }
    }

    #[inline]
    pub(crate) fn check(&self, frame: &[Buffer]) -> Result<(), Refusal> {
        self.rules.check(frame)?;
        if self.entries.len() + frame.len() > self.capacity { Err(Refusal::Full) } else { Ok(()) }
    }

    /// Adds a frame that passed [`check`](Self::check).
    #[inline]
    pub(crate) fn stage(&mut self, frame: impl ExactSizeIterator<Item = Buffer>) {
        for (left, buffer) in (0..frame.len()).rev().zip(frame) {
            self.entries.push_back(Entry { buffer, more: left > 0, error: None });
        }
    }

    /// The entries of the frame that starts at `start`.
    #[inline]
    pub(crate) fn frame_at(&self, start: usize) -> Range<usize> {
        start..start + 1 + self.entries.range(start..).take_while(|entry| entry.more).count()
    }

    pub(crate) fn fail(&mut self, entries: Range<usize>, error: SendError) {
        self.entries.range_mut(entries).for_each(|entry| entry.error = Some(error));
    }

    pub(crate) fn has_report(&self) -> bool {
        self.reported < self.finished
    }

    /// Makes one event of each run of finished frames that fared alike.
    pub(crate) fn report(&mut self, events: &mut Vec<Event>) {
        while self.has_report() {
            let error = self.entries[self.reported].error;
            let counter = if error.is_some() { &mut self.failed } else { &mut self.sent };
            let waiting = self.entries.range(self.reported..self.finished);
            for entry in waiting.take_while(|entry| entry.error == error) {
                self.reported += 1;
                *counter += u64::from(!entry.more);
            }
            let bundle = Bundle { end: self.unbundled + self.reported as u64 };
            events.push(match error {
                Some(error) => Event::SendFailed(bundle, error),
                None => Event::Sent(bundle),
            });
        }
    }

    pub(crate) fn unbundle(&mut self, bundle: Bundle) -> impl ExactSizeIterator<Item = Buffer> {
        // Another ring's bundle can only release what this one has reported anyway.
        let count = usize::try_from(bundle.end.saturating_sub(self.unbundled))
            .map_or(self.reported, |count| count.min(self.reported));
        self.unbundled += count as u64;
        for index in [&mut self.reported, &mut self.finished, &mut self.submitted, &mut self.pushed]
        {
            *index -= count;
        }
        self.entries.drain(..count).map(|entry| entry.buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_buffer_comes_back_once_in_order_with_its_frames_fate() {
        let mut random = fastrand::Rng::with_seed(18);
        let memory = Memory::new(16, 2048).unwrap();
        let rules =
            Rules { memory: memory.clone(), mtu: 1500, frame_buffers: 3, tcp_udp_only: false };
        let mut ring = TransmitRing::new(7, rules);
        let mut model = VecDeque::new();
        let mut events = Vec::new();
        let mut next_id = 0;
        for _ in 0..20_000 {
            let mut frame: Vec<_> = (0..random.usize(1..=3)).flat_map(|_| memory.alloc()).collect();
            frame.iter_mut().for_each(|buffer| buffer.assign(&[0; 14]));
            let fits = model.len() + frame.len() <= 7;
            assert_eq!(ring.check(&frame), if fits { Ok(()) } else { Err(Refusal::Full) });
            if fits {
                for buffer in &mut frame {
                    next_id += 1;
                    buffer.set_id(next_id);
                    model.push_back((next_id, None));
                }
                ring.stage(frame.into_iter());
                ring.submitted = model.len();
                ring.pushed = model.len();
            }
            while ring.finished < ring.pushed && random.bool() {
                let entries = ring.frame_at(ring.finished);
                ring.finished = entries.end;
                if random.bool() {
                    model.range_mut(entries.clone()).for_each(|e| e.1 = Some(SendError::Dropped));
                    ring.fail(entries, SendError::Dropped);
                }
            }
            ring.report(&mut events);
            for event in events.drain(..random.usize(..=events.len())) {
                let (bundle, fate) = match event {
                    Event::Sent(bundle) => (bundle, None),
                    Event::SendFailed(bundle, error) => (bundle, Some(error)),
                    other => panic!("{other:?}"),
                };
                for buffer in ring.unbundle(bundle) {
                    assert_eq!(model.pop_front(), Some((buffer.id(), fate)));
                }
            }
            assert_eq!(ring.entries.len(), model.len());
        }
        assert!(ring.sent > 1000 && ring.failed > 1000);
    }
}

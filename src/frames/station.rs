//! A virtual interface that takes and gives whole frames.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use longbus_vi::{
    Buffer, Discard, Domain, DomainOptions, Event, Mode, Refusal, SendError, Vi, ViOptions,
};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Link;

/// The longest sleep, and so how soon a lost interface is noticed.
const MAX_WAIT: Duration = Duration::from_millis(200);

pub(super) struct Station {
    pub(super) vi: Vi,
    /// Why a frame was last not sent.
    pub(super) send_error: Option<SendError>,
    /// Buffers for sending.
    free: Vec<Buffer>,
    pieces: Vec<Buffer>,
    /// Newest first.
    events: Vec<Event>,
    spin: bool,
    interrupted: Arc<AtomicBool>,
}

impl Station {
    pub(super) fn open(link: &Link, mode: Option<Mode>, options: &ViOptions) -> Result<Self> {
        let mut settings = DomainOptions::default();
        settings.mode = mode;
        settings.vis = Some(1);
        let domain = Domain::open(&link.interface, &settings)?;
        if let Some(reason) = domain.fallback_reason() {
            eprintln!("using AF_PACKET, because {reason}");
        }
        let mut vi = domain.vi(options)?;
        let alloc = || domain.memory().alloc().context("the rings do not fit the memory");
        let free = (0..vi.transmit_capacity()).map(|_| alloc()).collect::<Result<_>>()?;
        while vi.receive_space() > 0 {
            vi.receive_init(alloc()?)?;
        }
        vi.receive_push();
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
        }
        let pieces = Vec::new();
        let events = Vec::new();
        Ok(Self { vi, send_error: None, free, pieces, events, spin: link.spin, interrupted })
    }

    pub(super) fn interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Stages a copy of a frame.
    pub(super) fn stage(&mut self, frame: &[u8]) -> Result<(), Refusal> {
        let buffer_bytes = self.vi.domain().memory().buffer_bytes();
        if frame.len() <= buffer_bytes
            && let Some(mut buffer) = self.free.pop()
        {
            buffer.assign(frame);
            return self.vi.transmit_init(buffer).map_err(|refused| {
                self.free.push(refused.buffer);
                refused.reason
            });
        }
        let parts = frame.chunks(buffer_bytes);
        if frame.is_empty() {
            return Err(Refusal::TooShort);
        }
        if parts.len() > self.vi.transmit_capacity() {
            return Err(Refusal::TooManyBuffers);
        }
        let first = self.free.len().checked_sub(parts.len()).ok_or(Refusal::Full)?;
        self.pieces.extend(self.free.drain(first..));
        self.pieces.iter_mut().zip(parts).for_each(|(buffer, part)| buffer.assign(part));
        self.vi.transmitv_init(&mut self.pieces).inspect_err(|_| self.free.append(&mut self.pieces))
    }

    /// Pushes both rings and polls for up to `frames` frames, which [`take`](Self::take) must
    /// then be given. Returns whether anything happened.
    pub(super) fn turn(&mut self, frames: usize) -> bool {
        self.vi.transmit_push();
        self.vi.receive_push();
        let any = self.vi.poll(&mut self.events, frames) > 0;
        self.events.reverse();
        any
    }

    /// Copies out the next frame of the last turn, and recycles buffers on the way.
    pub(super) fn take(&mut self, frame: &mut Vec<u8>) -> Result<Option<Result<(), Discard>>> {
        frame.clear();
        while let Some(event) = self.events.pop() {
            if let Event::SendFailed(_, error) = event {
                self.send_error = Some(error);
            }
            let (buffer, more, verdict) = match event {
                Event::Received { buffer, more, .. } => (buffer, more, Ok(())),
                Event::Discarded { buffer, more, reason, .. } => (buffer, more, Err(reason)),
                Event::Sent(bundle) | Event::SendFailed(bundle, _) => {
                    self.free.extend(self.vi.unbundle(bundle));
                    continue;
                }
                _ => continue,
            };
            frame.extend_from_slice(&buffer);
            self.vi.receive_init(buffer)?;
            if !more {
                return Ok(Some(verdict));
            }
        }
        Ok(None)
    }

    /// Sleeps until there is work, for at most `limit`; unless asked to spin.
    pub(super) fn rest(&mut self, limit: Duration) -> Result<()> {
        if !self.spin && !self.vi.wait(limit.min(MAX_WAIT))? {
            self.vi.domain().check()?;
        }
        Ok(())
    }
}

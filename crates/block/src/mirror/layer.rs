//! One thread's share of a mirror.
//!
//! The destination gets a request of the layer's own, with a copy of the data. So a change can
//! complete without it once it has been given up, even if it never answers.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use longbus_memory::Buffers;

use super::MirrorError;
use super::progress::{Progress, Stage, Ticket};
use crate::{Error, Layer, LayerWaker, Op, OpKind, Request, Stack};

const SOURCE: usize = 0;
const DESTINATION: usize = 1;
/// Changes wait while the destination has this much of their data. It is below the limit at which
/// a layer's channel is full, so that a destination that hangs cannot fill it for good.
const MOST_COPIED_BYTES: usize = 8 << 20;

pub struct MirrorLayer {
    progress: Arc<Progress>,
    waker: LayerWaker,
    size_bytes: u64,
    /// Changes and flushes that have a claim, and have not begun.
    waiting: Vec<(Request, Ticket)>,
    /// Those that have gone to both sides.
    changes: HashMap<Request, Change>,
    /// For each request on the destination: the change that it is for, and its bytes of data.
    copies: HashMap<Request, (Request, usize)>,
    copied_bytes: usize,
}

struct Change {
    ticket: Ticket,
    source: Option<Result<(), Error>>,
    destination: Option<Result<(), Error>>,
}

impl MirrorLayer {
    pub fn new(progress: Arc<Progress>, waker: LayerWaker, size_bytes: u64) -> Self {
        Self {
            progress,
            waker,
            size_bytes,
            waiting: Vec::new(),
            changes: HashMap::new(),
            copies: HashMap::new(),
            copied_bytes: 0,
        }
    }

    /// Begins a change if its turn has come, and else has it wait.
    fn try_change(&mut self, stack: &mut Stack, request: Request, ticket: Ticket) {
        let only = match self.progress.poll(ticket) {
            Some(Stage::Abandoned(_)) => SOURCE,
            Some(Stage::Switched) => DESTINATION,
            Some(_) if self.copied_bytes < MOST_COPIED_BYTES => {
                return self.send_to_both(stack, request, ticket);
            }
            _ => return self.waiting.push((request, ticket)),
        };
        self.progress.release(ticket);
        forward(stack, request, only);
    }

    fn send_to_both(&mut self, stack: &mut Stack, request: Request, ticket: Ticket) {
        let mut change = Change { ticket, source: None, destination: None };
        match duplicate(stack, request) {
            Ok(part) => {
                let mut own = Op::new(0, part.kind, 0, 0, Buffers::new());
                own.host = stack.op(request).host;
                let own = stack.begin(own);
                self.copied_bytes += part.data.len();
                self.copies.insert(own, (request, part.data.len()));
                stack.submit(own, DESTINATION, part);
            }
            Err(error) => {
                change.destination = Some(self.progress.fail(MirrorError::Destination(error)));
            }
        }
        self.changes.insert(request, change);
        forward(stack, request, SOURCE);
    }

    /// Finishes a change, if it waits for neither side.
    fn settle(&mut self, stack: &mut Stack, request: Request) {
        let Some(&Change { ticket, source: Some(source), destination }) =
            self.changes.get(&request)
        else {
            return;
        };
        if destination.is_some() || matches!(self.progress.stage(), Stage::Abandoned(_)) {
            self.changes.remove(&request);
            self.progress.release(ticket);
            stack.finish(request, source.and(destination.unwrap_or(Ok(()))));
        }
    }

    fn try_waiting(&mut self, stack: &mut Stack) {
        for (request, ticket) in mem::take(&mut self.waiting) {
            self.try_change(stack, request, ticket);
        }
    }
}

fn forward(stack: &mut Stack, request: Request, disk: usize) {
    let offset_bytes = stack.op(request).offset_bytes;
    stack.forward(request, disk, offset_bytes);
}

fn duplicate(stack: &mut Stack, request: Request) -> Result<Op, Error> {
    let Op { kind, offset_bytes, len_bytes, .. } = *stack.op(request);
    let mut data = Buffers::new();
    if kind == OpKind::Write {
        let len = stack.op(request).data.len();
        data = stack.scratch(len)?;
        let original = &stack.op(request).data;
        // Scratch is one buffer.
        data.slices_mut(0..len).for_each(|bytes| original.read_at(0, bytes));
    }
    Ok(Op::new(0, kind, offset_bytes, len_bytes, data))
}

impl Layer for MirrorLayer {
    fn start(&mut self, stack: &mut Stack, request: Request) -> Result<(), Error> {
        let Op { kind, offset_bytes, len_bytes, .. } = *stack.op(request);
        // The channel has checked that this does not overflow.
        let end = offset_bytes + len_bytes;
        if end > self.size_bytes {
            return Err(Error::INVALID);
        }
        match (kind, self.progress.stage()) {
            (OpKind::CompareAndWrite, _) => return Err(Error::NotAtomic),
            // It is only a hint, and would leave the two sides different.
            (OpKind::Discard, _) => stack.finish(request, Ok(())),
            (_, Stage::Switched) => forward(stack, request, DESTINATION),
            (OpKind::Read, _) | (_, Stage::Abandoned(_)) | (OpKind::Flush, Stage::Copying) => {
                forward(stack, request, SOURCE);
            }
            _ => {
                let ticket = self.progress.claim(offset_bytes..end, Some(self.waker.clone()));
                self.try_change(stack, request, ticket);
            }
        }
        Ok(())
    }

    fn parts_done(&mut self, stack: &mut Stack, request: Request, result: Result<(), Error>) {
        if let Some((original, bytes)) = self.copies.remove(&request) {
            stack.finish(request, result);
            let was_full = self.copied_bytes >= MOST_COPIED_BYTES;
            self.copied_bytes -= bytes;
            if let Some(change) = self.changes.get_mut(&original) {
                let fail = |error| self.progress.fail(MirrorError::Destination(error));
                change.destination = Some(result.or_else(fail));
            }
            self.settle(stack, original);
            if was_full {
                self.try_waiting(stack);
            }
        } else if let Some(change) = self.changes.get_mut(&request) {
            let fail = |error| self.progress.fail(MirrorError::Source(error));
            change.source = Some(result.or_else(fail));
            self.settle(stack, request);
        } else {
            stack.finish(request, result);
        }
    }

    fn woken(&mut self, stack: &mut Stack) {
        self.try_waiting(stack);
        if matches!(self.progress.stage(), Stage::Abandoned(_)) {
            for request in Vec::from_iter(self.changes.keys().copied()) {
                self.settle(stack, request);
            }
        }
    }
}

//! Work for a send queue.

use std::ops::Range;
use std::{error, fmt};

use crate::{Access, Destination, Error, ExposedMemory, Opcode, RemoteSlice, SendFlags, Window};

/// One operation, and the [`Payload`](crate::Payload) that its completion brings back.
///
/// A Write or Read is split over as many queue entries as its pieces and remote slices need, and
/// still completes once. A Send must fit one entry.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a, P> {
    pub(crate) payload: P,
    pub(crate) work: Work<'a>,
}

/// A request, less its payload.
#[derive(Debug)]
pub(crate) struct Work<'a> {
    pub(crate) id: u64,
    pub(crate) opcode: Opcode,
    pub(crate) flags: SendFlags,
    pub(crate) immediate: u32,
    pub(crate) range: Option<Range<usize>>,
    pub(crate) operands: Operands<'a>,
    pub(crate) destination: Option<&'a Destination>,
    pub(crate) invalidate: Option<u32>,
}

#[derive(Debug)]
pub(crate) enum Operands<'a> {
    None,
    Slice(RemoteSlice),
    Slices(&'a [RemoteSlice]),
    Atomic { at: RemoteSlice, compare_or_add: u64, swap: u64 },
    Bind { window: &'a mut Window, memory: &'a ExposedMemory, part: Range<usize>, access: Access },
}

impl<'a, P> Request<'a, P> {
    #[inline]
    fn new(payload: P, opcode: Opcode, operands: Operands<'a>) -> Self {
        let work = Work {
            id: 0,
            opcode,
            flags: SendFlags::empty(),
            immediate: 0,
            range: None,
            operands,
            destination: None,
            invalidate: None,
        };
        Self { payload, work }
    }

    /// Sends the payload into the peer's next receive.
    pub fn send(payload: P) -> Self {
        Self::new(payload, Opcode::Send, Operands::None)
    }

    /// Writes the payload to the start of `to`.
    pub fn write(payload: P, to: RemoteSlice) -> Self {
        Self::new(payload, Opcode::Write, Operands::Slice(to))
    }

    /// Writes the payload across `to`, filling each slice before the next.
    pub fn write_vectored(payload: P, to: &'a [RemoteSlice]) -> Self {
        Self::new(payload, Opcode::Write, Operands::Slices(to))
    }

    /// Fills the payload from the start of `from`.
    pub fn read(payload: P, from: RemoteSlice) -> Self {
        Self::new(payload, Opcode::Read, Operands::Slice(from))
    }

    /// Fills the payload from one slice after another.
    pub fn read_vectored(payload: P, from: &'a [RemoteSlice]) -> Self {
        Self::new(payload, Opcode::Read, Operands::Slices(from))
    }

    /// Adds to the aligned 64-bit number at the start of `at`. The payload's first 8 bytes get its
    /// old value, in host order.
    pub fn fetch_add(payload: P, at: RemoteSlice, add: u64) -> Self {
        let operands = Operands::Atomic { at, compare_or_add: add, swap: 0 };
        Self::new(payload, Opcode::FetchAdd, operands).range(0..8)
    }

    /// As [`fetch_add`](Self::fetch_add), but stores `swap` if the number equals `compare`.
    pub fn compare_swap(payload: P, at: RemoteSlice, compare: u64, swap: u64) -> Self {
        let operands = Operands::Atomic { at, compare_or_add: compare, swap };
        Self::new(payload, Opcode::CompareSwap, operands).range(0..8)
    }

    /// Opens `part` of `memory`, which needs `WINDOW_BIND`, to this queue pair's peer. Once it is
    /// posted or staged, [`Window::remote`] has the new key, which a Send that follows may carry.
    /// The payload only comes back.
    pub fn bind(
        payload: P,
        window: &'a mut Window,
        memory: &'a ExposedMemory,
        part: Range<usize>,
        access: Access,
    ) -> Self {
        let operands = Operands::Bind { window, memory, part, access };
        Self::new(payload, Opcode::BindWindow, operands).range(0..0)
    }

    /// Closes the local window that has `key`. The payload only comes back.
    pub fn invalidate(payload: P, key: u32) -> Self {
        Self::new(payload, Opcode::Invalidate, Operands::None).range(0..0).invalidating(key)
    }

    /// Sets the number that the completion carries.
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Uses only these bytes of the payload.
    pub fn range(mut self, range: Range<usize>) -> Self {
        self.work.range = Some(range);
        self
    }

    /// Adds flags.
    pub fn flags(mut self, flags: SendFlags) -> Self {
        self.work.flags |= flags & SendFlags::all();
        self
    }

    /// Adds immediate data to a Send or Write. A Write then uses up one of the peer's receives.
    pub fn immediate(mut self, data: u32) -> Self {
        self.work.immediate = data;
        self.flags(SendFlags::IMMEDIATE)
    }

    /// Has an RC Send close the peer's window that has `key`.
    pub fn invalidating(mut self, key: u32) -> Self {
        self.work.invalidate = Some(key);
        self
    }

    /// Addresses a datagram.
    pub fn to(mut self, destination: &'a Destination) -> Self {
        self.work.destination = Some(destination);
        self
    }
}

/// A request that was not posted, with its payload.
#[non_exhaustive]
pub struct Refused<P> {
    /// Why.
    pub error: Error,
    /// The payload, untouched.
    pub payload: P,
}

impl<P> fmt::Debug for Refused<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.error).finish()
    }
}

impl<P> fmt::Display for Refused<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<P> error::Error for Refused<P> {}

impl<P> From<Refused<P>> for Error {
    fn from(refused: Refused<P>) -> Self {
        refused.error
    }
}

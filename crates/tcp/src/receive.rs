//! From a stream of bytes to commands and their data. It makes no system call.

mod saved;

use std::iter;
use std::ops::Range;

use longbus_memory::{Buffers, Lease};
use longbus_target::transport::{Cx, Data, DataMut, Leases, Payload, QueueId, Request};
use longbus_wire::tcp::{self, CommonHeader, Fatal, Framing, Initialize, Shape, flag, kind};
use longbus_wire::zerocopy::{FromBytes, Immutable, KnownLayout};
use longbus_wire::{Command, Direction, Sgl, Status};
use slab::Slab;

pub(crate) use self::saved::Saved;
use crate::send::Outbox;

/// MAXH2CDATA: no less than any transfer, so a host can answer an R2T with one PDU.
const MAX_DATA_BYTES: u32 = 2 << 20;

/// Why nothing more is read.
pub(crate) enum Ending {
    /// The host broke the protocol. A termination request is in the outbox, and no more PDUs are
    /// handled (NVMe/TCP 1.0, section 3.5).
    Terminate(Fatal),
    /// The host sent a termination request.
    Terminated(Fatal),
}

impl From<Fatal> for Ending {
    fn from(fatal: Fatal) -> Self {
        Self::Terminate(fatal)
    }
}

pub(crate) struct Receiver {
    queue: QueueId,
    capsule_limit: u32,
    /// Known once ICReq has come.
    framing: Option<Framing>,
    /// The start of a header, capsule or digest whose rest has not come.
    carried: Vec<u8>,
    /// Outstanding R2Ts, by transfer tag.
    transfers: Slab<Transfer>,
    /// The H2CData PDU whose header has come, but not yet its end.
    current: Option<DataPdu>,
    /// The H2CData PDU that was last left unconsumed, to be completed where it is.
    awaited: Option<Awaited>,
    /// The length of the data that was last asked for.
    asked_bytes: usize,
    /// Some of a transfer's data has come since this was last cleared.
    pub has_had_data: bool,
}

/// A PDU with all the data of a transfer, whose header has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    ttag: usize,
    pub data_offset: usize,
    pub pdu_bytes: usize,
}

struct Transfer {
    request: Request,
    /// How much of the data has come.
    received: usize,
    /// A data digest was wrong, or it was set aside and found no room again. The rest is received
    /// and dropped, and the command then fails so that its host retries it.
    damaged: bool,
}

struct DataPdu {
    ttag: usize,
    /// Its part of the command's data.
    range: Range<usize>,
}

/// Where the next bytes of the stream belong.
pub(crate) struct Inflow<'a> {
    pub buffers: &'a mut Buffers,
    pub missing: Range<usize>,
    pub pdu_bytes: usize,
}

impl Receiver {
    pub fn new(queue: QueueId, capsule_limit: u32) -> Self {
        Self {
            queue,
            capsule_limit,
            framing: Default::default(),
            carried: Default::default(),
            transfers: Default::default(),
            current: Default::default(),
            awaited: Default::default(),
            asked_bytes: 0,
            has_had_data: false,
        }
    }

    /// What must stand before the next bytes that are [consumed](Self::consume).
    #[inline]
    pub fn carried(&self) -> &[u8] {
        &self.carried
    }

    /// Keeps what was not consumed until the next turn.
    #[inline]
    pub fn carry(&mut self, rest: &[u8]) {
        self.carried.clear();
        self.carried.extend_from_slice(rest);
    }

    /// The unconsumed PDU, if it is one with a transfer's data.
    #[inline]
    pub fn awaited(&self) -> Option<Awaited> {
        self.awaited
    }

    /// How much data the next PDU is likely to have, if it answers an R2T.
    #[inline]
    pub fn expected_bytes(&self) -> usize {
        if self.transfers.is_empty() { 0 } else { self.asked_bytes }
    }

    /// The disk's own memory for the awaited PDU, if that can be had and `is_complete` says that all
    /// of the PDU has come. The stream is then at the start of its data.
    pub fn divert<'a>(
        &mut self,
        cx: &'a mut Cx<'_>,
        is_complete: impl FnOnce() -> bool,
    ) -> Option<&'a Lease> {
        // Data with a digest is stored only once that has been checked.
        let Awaited { ttag, .. } =
            self.awaited.filter(|_| !self.framing.is_some_and(Framing::data_digest))?;
        let lease = cx.fetch_in_place(&self.transfers[ttag].request, is_complete)?;
        self.awaited = None;
        self.current = Some(DataPdu { ttag, range: 0..lease.len() });
        Some(lease)
    }

    /// If the stream is in the middle of a PDU's data, where the rest can be put directly.
    #[inline]
    pub fn inflow<'a>(&self, cx: &'a mut Cx<'_>) -> Option<Inflow<'a>> {
        let pdu = self.current.as_ref()?;
        let transfer = Some(&self.transfers[pdu.ttag]).filter(|transfer| !transfer.damaged)?;
        let DataMut::Buffers(buffers) = cx.data_mut(&transfer.request) else { return None };
        let missing = transfer.received..pdu.range.end;
        (!missing.is_empty()).then_some(Inflow { buffers, missing, pdu_bytes: pdu.range.len() })
    }

    /// Asks the host for all of a request's data.
    pub fn ask(&mut self, cx: &Cx<'_>, outbox: &mut Outbox, request: Request) {
        let ttag = u16::try_from(self.transfers.vacant_key()).expect("a queue is not that deep");
        self.asked_bytes = cx.data(&request).len();
        outbox.ready_to_transfer(cx.command(&request).cid.get(), ttag, self.asked_bytes);
        self.transfers.insert(Transfer { request, received: 0, damaged: false });
    }

    /// Whether the host has been asked for data.
    pub fn expects_data(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Gives back the buffers of the transfers whose data has not begun.
    pub fn set_aside(&self, cx: &mut Cx<'_>) {
        let begun = self.current.as_ref().map(|pdu| pdu.ttag).or(self.awaited.map(|pdu| pdu.ttag));
        for (ttag, transfer) in &self.transfers {
            if transfer.received == 0 && !transfer.damaged && begun != Some(ttag) {
                cx.set_aside_fetch(&transfer.request);
            }
        }
    }

    /// Frees the requests whose data will not come now.
    pub fn abandon(&mut self, cx: &mut Cx<'_>) {
        self.awaited = None;
        self.current = None;
        self.transfers.drain().for_each(|transfer| cx.free(transfer.request));
    }

    /// Takes `direct` bytes that were put in the [`inflow`](Self::inflow), then `bytes`. Returns
    /// the rest: part of a header, capsule or digest, or of an H2CData PDU that fits in `room`.
    pub fn consume<'a>(
        &mut self,
        cx: &mut Cx<'_>,
        outbox: &mut Outbox,
        direct: usize,
        mut bytes: &'a [u8],
        room: usize,
    ) -> Result<&'a [u8], Ending> {
        self.awaited = None;
        if let Some(pdu) = &self.current {
            self.transfers[pdu.ttag].received += direct;
            self.has_had_data |= direct + bytes.len() > 0;
        } else {
            cx.expect(self.queue, commands_with_data(bytes));
        }
        while self.continue_data(cx, &mut bytes) {
            match self.take_pdu(cx, outbox, bytes, room) {
                Ok(0) => break,
                Ok(taken) => bytes = &bytes[taken..],
                Err(Ending::Terminate(fatal)) => {
                    let hlen = bytes.get(2).map_or(0, |&hlen| usize::from(hlen).max(8));
                    outbox.terminate(fatal, &bytes[..hlen.min(bytes.len())]);
                    return Err(Ending::Terminate(fatal));
                }
                Err(ending) => return Err(ending),
            }
        }
        Ok(bytes)
    }

    /// Handles the PDU at the start of `bytes`. Returns how much of them it took: nothing, until
    /// there is enough to act on.
    #[inline]
    fn take_pdu(
        &mut self,
        cx: &mut Cx<'_>,
        outbox: &mut Outbox,
        bytes: &[u8],
        room: usize,
    ) -> Result<usize, Ending> {
        let Ok((common, _)) = CommonHeader::ref_from_prefix(bytes) else { return Ok(0) };
        let framing = match (common.pdu_type, self.framing) {
            (kind::CAPSULE_CMD | kind::H2C_DATA, Some(framing)) => framing,
            (kind::IC_REQ, None) | (kind::H2C_TERM_REQ, _) => Framing::default(),
            (kind::IC_REQ | kind::CAPSULE_CMD | kind::H2C_DATA, _) => {
                return Err(Fatal::Sequence.into());
            }
            _ => return Err(Fatal::InvalidField(0).into()),
        };
        let Some(header) = bytes.get(..framing.header_bytes(common)?) else { return Ok(0) };
        let shape = framing.shape(common, header)?;
        match common.pdu_type {
            kind::CAPSULE_CMD => {
                if shape.data_bytes > self.capsule_limit {
                    return Err(Fatal::LimitExceeded.into());
                }
                let Some(body) = Body::split(bytes, shape) else { return Ok(0) };
                let command = specific(header)?;
                let payload = payload(command, &body, framing);
                if let Some(answer) = cx.submit_now(self.queue, command, payload) {
                    outbox.answer(cx, answer);
                }
                Ok(common.plen.get() as usize)
            }
            kind::H2C_DATA => Ok(self.start_data(cx, common, shape, bytes, room)?),
            kind::IC_REQ => {
                let framing = Framing::negotiate(specific(header)?)?;
                let mut response = Initialize::default();
                response.dgst = framing.digests();
                response.limit = MAX_DATA_BYTES.into();
                outbox.initialize(framing, &response);
                self.framing = Some(framing);
                Ok(header.len())
            }
            _ => Err(Ending::Terminated((*specific::<tcp::Terminate>(header)?).into())),
        }
    }

    /// Checks the header of an H2CData PDU (NVMe/TCP 1.0, section 3.3.2.2). Returns how much of
    /// `bytes` it took.
    fn start_data(
        &mut self,
        cx: &mut Cx<'_>,
        common: &CommonHeader,
        shape: Shape,
        bytes: &[u8],
        room: usize,
    ) -> Result<usize, Fatal> {
        self.has_had_data = true;
        let header: &tcp::Transfer = specific(bytes)?;
        let ttag = usize::from(header.ttag.get());
        if self.transfers.is_empty() {
            return Err(Fatal::Sequence);
        }
        let transfer = self.transfers.get_mut(ttag).ok_or(Fatal::InvalidField(10))?;
        if cx.command(&transfer.request).cid != header.cccid {
            return Err(Fatal::InvalidField(8));
        }
        if header.length != shape.data_bytes || shape.data_bytes == 0 {
            return Err(Fatal::InvalidField(16));
        }
        if shape.data_bytes > MAX_DATA_BYTES {
            return Err(Fatal::LimitExceeded);
        }
        let start = header.offset.get() as usize;
        let total = cx.data_len(&transfer.request);
        let range = start..start.saturating_add(shape.data_bytes as usize);
        if range.end > total {
            return Err(Fatal::OutOfRange);
        }
        // A gap would send an earlier request's bytes to the disk.
        if start != transfer.received {
            return Err(Fatal::Sequence);
        }
        if common.flags & flag::LAST != 0 && range.end < total {
            return Err(Fatal::InvalidField(1));
        }
        transfer.damaged = transfer.damaged || !cx.resume_fetch(&transfer.request);
        let is_whole = range.len() == total && !transfer.damaged;
        let may_wait = is_whole && !cx.needs_buffers(&transfer.request);
        match Body::split(bytes, shape) {
            Some(body) if is_whole && body.is_intact() => {
                cx.fetched_from(self.transfers.remove(ttag).request, body.data);
                Ok(common.plen.get() as usize)
            }
            None if may_wait && common.plen.get() as usize <= room => {
                let data_offset = shape.data_offset;
                let pdu_bytes = common.plen.get() as usize;
                self.awaited = Some(Awaited { ttag, data_offset, pdu_bytes });
                Ok(0)
            }
            _ if bytes.len() < shape.data_offset => Ok(0),
            _ => {
                self.current = Some(DataPdu { ttag, range });
                Ok(shape.data_offset)
            }
        }
    }

    /// Takes what `bytes` have of the current H2CData PDU. Returns whether a header is next.
    #[inline]
    fn continue_data(&mut self, cx: &mut Cx<'_>, bytes: &mut &[u8]) -> bool {
        let Some(DataPdu { ttag, range }) = &self.current else { return true };
        let transfer = &mut self.transfers[*ttag];
        let (data, rest) = bytes.split_at(bytes.len().min(range.end - transfer.received));
        if !transfer.damaged {
            cx.data_mut(&transfer.request).write_at(transfer.received, data);
        }
        transfer.received += data.len();
        *bytes = rest;
        if transfer.received < range.end {
            return false;
        }
        if self.framing.is_some_and(Framing::data_digest) {
            let Some((received, rest)) = bytes.split_first_chunk() else { return false };
            transfer.damaged = transfer.damaged
                || !matches!(cx.data(&transfer.request), Data::Buffers(buffers)
                    if tcp::digest_pieces(buffers.slices(range.clone())) == *received);
            *bytes = rest;
        }
        if transfer.received == cx.data_len(&transfer.request) {
            match self.transfers.remove(*ttag) {
                Transfer { request, damaged: false, .. } => cx.fetched(request),
                Transfer { request, .. } => cx.fail(request, Status::TRANSIENT_TRANSPORT_ERROR),
            }
        }
        self.current = None;
        true
    }
}

/// The commands of the whole capsules with data at the start of `bytes`. Nothing is checked.
#[inline]
fn commands_with_data(mut bytes: &[u8]) -> impl Iterator<Item = &Command> {
    let pdus = iter::from_fn(move || {
        let (common, _) = CommonHeader::ref_from_prefix(bytes).ok()?;
        let len = (common.plen.get() as usize).max(size_of::<CommonHeader>());
        Some((common, bytes.split_off(..len)?))
    });
    pdus.filter(|(common, _)| common.pdu_type == kind::CAPSULE_CMD && common.pdo != 0)
        .filter_map(|(_, pdu)| specific(pdu).ok())
}

/// What follows a PDU's header and padding.
struct Body<'a> {
    data: &'a [u8],
    /// Empty if there is none.
    digest: &'a [u8],
}

impl<'a> Body<'a> {
    /// `None` until all of the PDU at the start of `bytes` has come.
    #[inline]
    fn split(bytes: &'a [u8], shape: Shape) -> Option<Self> {
        let after_header = bytes.get(shape.data_offset..)?;
        let (data, rest) = after_header.split_at_checked(shape.data_bytes as usize)?;
        Some(Self { data, digest: rest.get(..shape.trailer_bytes)? })
    }

    #[inline]
    fn is_intact(&self) -> bool {
        self.digest.is_empty() || self.digest == tcp::digest(self.data)
    }
}

/// The part of a header that follows the common one.
#[inline]
fn specific<T: FromBytes + KnownLayout + Immutable>(header: &[u8]) -> Result<&T, Fatal> {
    let rest = header.get(size_of::<CommonHeader>()..).unwrap_or_default();
    T::ref_from_prefix(rest).map(|(specific, _)| specific).map_err(|_| Fatal::InvalidField(2))
}

/// Where a command's SGL says that its data is (NVMe/TCP 1.0, section 3.3.2).
#[inline]
fn payload<'a>(command: &Command, body: &Body<'a>, framing: Framing) -> Payload<'a> {
    let len = command.sgl.length.get();
    if !body.is_intact() {
        return Payload::Refused(Status::TRANSIENT_TRANSPORT_ERROR);
    }
    match command.sgl.identifier {
        Sgl::TRANSPORT if !body.data.is_empty() => {
            Payload::Refused(Status::DATA_SGL_LENGTH_INVALID)
        }
        // A digest must be of the very bytes that are sent, and a lease may change meanwhile.
        Sgl::TRANSPORT if framing.data_digest() => Payload::Transferred(len, Leases::Never),
        // A write is stored only when all of it has come, so a lost connection tears no block.
        Sgl::TRANSPORT => Payload::Transferred(len, Leases::UnlockedReads),
        _ if command.direction(len) == Direction::None => Payload::Transferred(0, Leases::Never),
        Sgl::IN_CAPSULE if command.direction(len) != Direction::ControllerToHost => {
            let offset = usize::try_from(command.sgl.address.get()).unwrap_or(usize::MAX);
            match body.data.get(offset..).map(|rest| rest.get(..len as usize)) {
                Some(Some(data)) => Payload::InCapsule(data),
                Some(None) => Payload::Refused(Status::DATA_SGL_LENGTH_INVALID),
                None => Payload::Refused(Status::SGL_OFFSET_INVALID),
            }
        }
        _ => Payload::Refused(Status::SGL_DESCRIPTOR_TYPE_INVALID),
    }
}

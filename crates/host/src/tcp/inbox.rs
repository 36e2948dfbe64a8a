//! Parsing the target's PDUs where they were received, however they are split.

use crc_fast::{CrcAlgorithm, Digest};
use longbus_wire::Completion;
use longbus_wire::tcp::{CommonHeader, Fatal, Framing, Shape, Terminate, Transfer, flag, kind};
use longbus_wire::zerocopy::{self, FromBytes};

use super::outbox::Outbox;
use crate::slots::{Slot, Slots};
use crate::{Data, Error, Result};

/// From this size, data is worth a system call of its own to save a copy.
const BULK_BYTES: usize = 24 << 10;
const COMMON_BYTES: usize = size_of::<CommonHeader>();
/// Once connected, every header from a target is this long, before its digest.
const HEADER_BYTES: usize = 24;

/// The rest of a C2HData PDU. It is over when all three counts are zero.
#[derive(Default)]
struct Body {
    padding_bytes: usize,
    data_bytes: usize,
    digest_bytes: usize,
    cid: u16,
    /// Where the next data goes in the command's buffer.
    offset: usize,
    success: bool,
    digest: [u8; 4],
}

impl Body {
    #[inline]
    fn is_over(&self) -> bool {
        self.data_bytes + self.digest_bytes == 0
    }
}

/// Data that need not pass through the receive buffer.
pub enum Bulk<'a> {
    Into(&'a mut [u8]),
    Drop(usize),
}

pub struct Inbox {
    framing: Framing,
    alignment_bytes: usize,
    /// The start of a header that was split or, after an error, the header at fault.
    partial: Vec<u8>,
    body: Body,
    sum: Digest,
    /// Responses that may come before the next bulk data. Zero when none is expected.
    bulk_credit: u8,
}

impl Inbox {
    pub fn new(framing: Framing, alignment_bytes: u8) -> Self {
        Self {
            framing,
            alignment_bytes: alignment_bytes.into(),
            partial: Vec::with_capacity(128),
            body: Body::default(),
            sum: Digest::new(CrcAlgorithm::Crc32Iscsi),
            bulk_credit: 0,
        }
    }

    /// The header that caused a protocol error.
    pub fn offender(&self) -> &[u8] {
        &self.partial[..self.partial.len().min(HEADER_BYTES)]
    }

    pub fn expects_bulk(&self) -> bool {
        self.bulk_credit > 0
    }

    /// Where the next bytes of the stream can go directly, if they can.
    pub fn bulk<'a>(&self, slots: &'a mut Slots) -> Option<Bulk<'a>> {
        let Body { padding_bytes, data_bytes, cid, offset, .. } = self.body;
        if !self.expects_bulk() || padding_bytes > 0 || data_bytes == 0 {
            return None;
        }
        Some(match &mut slots.get_mut(cid).data {
            Data::In(buffer) => Bulk::Into(&mut buffer[offset..offset + data_bytes]),
            _ => Bulk::Drop(data_bytes),
        })
    }

    /// Accounts for `len` bytes that went where [`bulk`](Self::bulk) said.
    pub fn took_bulk(&mut self, len: usize, slots: &mut Slots, outbox: &mut Outbox) -> Result<()> {
        if self.framing.data_digest() {
            self.sum.update(&slots.get(self.body.cid).data.bytes()[self.body.offset..][..len]);
        }
        self.body.offset += len;
        self.body.data_bytes -= len;
        self.end_body(slots, outbox)
    }

    pub fn parse(
        &mut self,
        mut bytes: &[u8],
        slots: &mut Slots,
        outbox: &mut Outbox,
    ) -> Result<()> {
        while !bytes.is_empty() {
            if !self.body.is_over() {
                self.parse_body(&mut bytes, slots.get_mut(self.body.cid));
                self.end_body(slots, outbox)?;
            } else if !self.partial.is_empty() || bytes.len() < HEADER_BYTES + 4 {
                self.parse_split_header(&mut bytes, slots, outbox)?;
            } else {
                let whole = bytes;
                let result = self
                    .header_bytes(whole)
                    .and_then(|len| self.handle_header(split(&mut bytes, len), slots, outbox));
                result.inspect_err(|_| self.partial.extend_from_slice(&whole[..HEADER_BYTES]))?;
            }
        }
        Ok(())
    }

    /// The length of the header that `start` begins, as far as can be told from it.
    #[inline]
    fn header_bytes(&self, start: &[u8]) -> Result<usize> {
        let Ok((common, _)) = CommonHeader::ref_from_prefix(start) else {
            return Ok(COMMON_BYTES);
        };
        match common.pdu_type {
            kind::CAPSULE_RESP | kind::C2H_DATA | kind::R2T | kind::C2H_TERM_REQ => {
                Ok(self.framing.header_bytes(common)?)
            }
            kind::IC_RESP => Err(Fatal::Sequence.into()),
            _ => Err(Fatal::InvalidField(0).into()),
        }
    }

    fn parse_split_header(
        &mut self,
        bytes: &mut &[u8],
        slots: &mut Slots,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let missing = self.header_bytes(&self.partial)? - self.partial.len();
        self.partial.extend_from_slice(split(bytes, missing));
        if self.partial.len() == self.header_bytes(&self.partial)? {
            let header = std::mem::take(&mut self.partial);
            let result = self.handle_header(&header, slots, outbox);
            self.partial = header;
            result?;
            self.partial.clear();
        }
        Ok(())
    }

    #[inline]
    fn handle_header(
        &mut self,
        header: &[u8],
        slots: &mut Slots,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let (common, rest) =
            CommonHeader::ref_from_prefix(header).or(Err(Fatal::InvalidField(2)))?;
        let specific: [u8; 16] = *rest.first_chunk().ok_or(Fatal::InvalidField(2))?;
        let shape = self.framing.shape(common, header)?;
        match common.pdu_type {
            kind::CAPSULE_RESP => {
                let response: Completion = zerocopy::transmute!(specific);
                slots.awaited(response.cid.get()).ok_or(Fatal::InvalidField(20))?;
                self.bulk_credit = self.bulk_credit.saturating_sub(1);
                outbox.finish(slots, response, false)
            }
            kind::C2H_DATA => {
                let transfer = zerocopy::transmute!(specific);
                let slot = next_transfer(slots, outbox, &transfer, false)?;
                Ok(self.start_body(slot, common.flags, &transfer, shape)?)
            }
            kind::R2T => {
                let transfer = zerocopy::transmute!(specific);
                let slot = next_transfer(slots, outbox, &transfer, true)?;
                Ok(outbox.answer_r2t(slot, &transfer)?)
            }
            _ => {
                let reason: Terminate = zerocopy::transmute!(specific);
                Err(Error::Terminated(reason.into()))
            }
        }
    }

    #[inline]
    fn start_body(
        &mut self,
        slot: &mut Slot,
        flags: u8,
        transfer: &Transfer,
        shape: Shape,
    ) -> Result<(), Fatal> {
        if transfer.length != shape.data_bytes {
            return Err(Fatal::InvalidField(16));
        }
        if flags & (flag::SUCCESS | flag::LAST) == flag::SUCCESS {
            return Err(Fatal::InvalidField(1));
        }
        if self.alignment_bytes > 4 && !shape.data_offset.is_multiple_of(self.alignment_bytes) {
            return Err(Fatal::InvalidField(3));
        }
        self.body = Body {
            padding_bytes: shape.data_offset - shape.header_bytes,
            data_bytes: shape.data_bytes as usize,
            digest_bytes: shape.trailer_bytes,
            cid: transfer.cccid.get(),
            offset: slot.moved_bytes as usize,
            success: flags & flag::SUCCESS != 0,
            digest: [0; 4],
        };
        slot.moved_bytes += shape.data_bytes;
        // Data to be dropped still has to be read if it has a digest.
        let direct = matches!(slot.data, Data::In(_)) || !self.framing.data_digest();
        self.bulk_credit = if direct && self.body.data_bytes >= BULK_BYTES { 2 } else { 0 };
        Ok(())
    }

    #[inline]
    fn parse_body(&mut self, bytes: &mut &[u8], slot: &mut Slot) {
        let body = &mut self.body;
        body.padding_bytes -= split(bytes, body.padding_bytes).len();
        let data = split(bytes, body.data_bytes);
        if let Data::In(buffer) = &mut slot.data {
            buffer[body.offset..][..data.len()].copy_from_slice(data);
        }
        body.offset += data.len();
        body.data_bytes -= data.len();
        if self.framing.data_digest() {
            self.sum.update(data);
            let digest = split(bytes, body.digest_bytes);
            body.digest[4 - body.digest_bytes..][..digest.len()].copy_from_slice(digest);
            body.digest_bytes -= digest.len();
        }
    }

    /// Acts on the end of a C2HData PDU, if it has come.
    #[inline]
    fn end_body(&mut self, slots: &mut Slots, outbox: &mut Outbox) -> Result<()> {
        let Body { cid, success, digest, .. } = self.body;
        if !self.body.is_over() {
            return Ok(());
        }
        if self.framing.data_digest() {
            slots.get_mut(cid).corrupt |=
                self.sum.finalize_reset() != u32::from_le_bytes(digest).into();
        }
        if !success {
            return Ok(());
        }
        let mut response = Completion::default();
        response.cid = cid.into();
        outbox.finish(slots, response, true)
    }
}

/// The slot of a C2HData or R2T, if that continues its command's data without a gap or an overrun.
#[inline]
fn next_transfer<'a>(
    slots: &'a mut Slots,
    outbox: &Outbox,
    transfer: &Transfer,
    outgoing: bool,
) -> Result<&'a mut Slot, Fatal> {
    let slot = slots.awaited(transfer.cccid.get()).ok_or(Fatal::InvalidField(8))?;
    if slot.data.is_outgoing() != outgoing || outbox.has_responded(transfer.cccid.get()) {
        return Err(Fatal::Sequence);
    }
    if transfer.length == 0 {
        return Err(Fatal::InvalidField(16));
    }
    let left = slot.len_bytes - slot.moved_bytes;
    if transfer.offset != slot.moved_bytes || transfer.length.get() > left {
        return Err(Fatal::OutOfRange);
    }
    Ok(slot)
}

/// Takes up to `len` bytes off the front.
#[inline]
fn split<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let front;
    (front, *bytes) = bytes.split_at(len.min(bytes.len()));
    front
}

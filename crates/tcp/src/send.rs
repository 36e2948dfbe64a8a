//! What waits to be sent. It makes no system call.

mod leases;
mod withdraw;

use std::collections::VecDeque;
use std::ops::Range;

use longbus_memory::Gather;
use longbus_target::transport::{Answer, Cx, Data, Request};
use longbus_wire::tcp::{self, Fatal, Framing, Initialize, Transfer, flag, kind};
use longbus_wire::{Command, Completion};

pub(crate) use self::withdraw::Rest;

/// Sent headers are dropped from the front of a backlog once there are this many bytes of them.
const COMPACT_BYTES: usize = 8 << 10;
/// The most to offer in one call. With more, the start has left the cache before the peer's turn.
pub(crate) const SEND_BYTES: usize = 1000 << 10;
/// While the pool is scarce, a read goes out in PDUs of up to this much, so that it can be withdrawn
/// between two of them.
pub(crate) const PIECE_BYTES: usize = 32 << 10;
/// The most that hosts are told is written as one.
pub(crate) const ATOMIC_UNIT_BYTES: usize = 4096;

/// A stream of headers and digests, with the data of reads to be spliced in.
#[derive(Default)]
pub(crate) struct Outbox {
    /// The data may say that its command has succeeded, to a host that needs no completion.
    success_flag: bool,
    framing: Framing,
    headers: Vec<u8>,
    headers_sent: usize,
    splices: VecDeque<Splice>,
    /// How much of the first splice has been sent.
    data_sent: usize,
    /// How many splices, from the first, may be sent now.
    locked: usize,
    /// The splice after those waits for a write to end.
    waiting: bool,
    /// The reads that were withdrawn midway: each one's identifier, and how much of it the host gets
    /// from its earlier run.
    delivered: Vec<(u16, usize)>,
}

/// One PDU's data, which stays where it is until it has been sent.
struct Splice {
    /// Where in `headers` it goes.
    at: usize,
    /// Its part of the request's data.
    part: Range<usize>,
    /// How much of `headers` before and after that place is the same response's.
    around: (usize, usize),
    /// Only the last PDU of a request has it.
    request: Option<Request>,
}

impl Outbox {
    pub fn new(success_flag: bool) -> Self {
        Self { success_flag, ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.header_bytes() == 0 && self.splices.is_empty()
    }

    /// How much is unsent, besides data.
    #[inline]
    pub fn header_bytes(&self) -> usize {
        self.headers.len() - self.headers_sent
    }

    /// How many PDUs have data that is unsent.
    #[inline]
    pub fn data_pdus(&self) -> usize {
        self.splices.len()
    }

    /// Adds ICResp. All that follows has this `framing`.
    pub fn initialize(&mut self, framing: Framing, response: &Initialize) {
        self.framing = framing;
        framing.put(&mut self.headers, kind::IC_RESP, 0, response, 0);
    }

    pub fn terminate(&mut self, fatal: Fatal, offending: &[u8]) {
        Framing::put_termination(&mut self.headers, kind::C2H_TERM_REQ, fatal, offending);
    }

    pub fn ready_to_transfer(&mut self, cid: u16, ttag: u16, len: usize) {
        let header = Transfer::new(cid, ttag, 0, wire_len(len));
        self.framing.put(&mut self.headers, kind::R2T, 0, &header, 0);
    }

    // Deep inside the receiver, the compiler takes it for cold code and inlines nothing into it.
    #[inline(never)]
    pub fn answer(&mut self, cx: &mut Cx<'_>, Answer { completion, request, .. }: Answer) {
        match request {
            Some(request) => self.respond(cx, request, &completion),
            None => self.framing.put(&mut self.headers, kind::CAPSULE_RESP, 0, &completion, 0),
        }
    }

    /// Adds a request's data and completion.
    #[inline(always)]
    pub fn respond(&mut self, cx: &mut Cx<'_>, request: Request, completion: &Completion) {
        let len = cx.data(&request).len();
        let cid = completion.cid.get();
        let mut start = if self.delivered.is_empty() { 0 } else { self.take_delivered(cid, len) };
        if len == 0 {
            cx.free(request);
            return self.framing.put(&mut self.headers, kind::CAPSULE_RESP, 0, completion, 0);
        }
        if len > PIECE_BYTES && cx.is_pool_scarce() {
            while let Some(end) = withdraw::piece_end(cx, &request, start) {
                self.put_data(cx.data(&request), cid, 0, start..end);
                start = end;
            }
        }
        // Only where head pointers are turned off (NVMe/TCP 1.0, section 3.3.2.1).
        let implied = self.success_flag
            && completion.result == 0
            && !cx.queue(request.queue()).flow_control();
        let flags = if implied { flag::LAST | flag::SUCCESS } else { flag::LAST };
        self.put_data(cx.data(&request), cid, flags, start..len);
        if !implied {
            self.framing.put(&mut self.headers, kind::CAPSULE_RESP, 0, completion, 0);
        }
        let last = self.splices.back_mut().expect("it has just been added");
        last.around.1 = self.headers.len() - last.at;
        last.request = Some(request);
    }

    #[inline(always)]
    fn put_data(&mut self, data: Data<'_>, cid: u16, flags: u8, part: Range<usize>) {
        let start = self.headers.len();
        let len = wire_len(part.len());
        let header = Transfer::new(cid, 0, wire_len(part.start), len);
        self.framing.put(&mut self.headers, kind::C2H_DATA, flags, &header, len);
        let at = self.headers.len();
        // With data digests no request is lent anything.
        if let (true, Data::Buffers(buffers)) = (self.framing.data_digest(), data) {
            self.headers.extend(match buffers.buffers() {
                [only] => tcp::digest(&only[part.clone()]),
                _ => tcp::digest_pieces(buffers.slices(part.clone())),
            });
        }
        let around = (at - start, self.headers.len() - at);
        self.splices.push_back(Splice { at, part, around, request: None });
    }

    /// The request of `splice`, which is at `index`.
    #[inline]
    fn owner<'a>(&'a self, index: usize, splice: &'a Splice) -> &'a Request {
        let later = || self.splices.range(index..).find_map(|one| one.request.as_ref());
        splice.request.as_ref().or_else(later).expect("a request's last PDU has it")
    }

    /// Lists what is unsent, as far as it is [locked](Self::lock) and `gather` has room.
    pub fn gather<'a>(&'a self, cx: &'a Cx<'_>, gather: &mut Gather<'a>) {
        let mut from = self.headers_sent;
        let mut skip = self.data_sent;
        for (index, splice) in self.splices.iter().enumerate() {
            if index == self.locked {
                // Otherwise the next call starts with a response and a header. Those 48 bytes leave its
                // data aligned in the socket's pages, where the kernel copies it faster.
                if self.waiting {
                    gather.push(&self.headers[from..self.start_of(splice)]);
                }
                return;
            }
            let rest = splice.part.start + skip..splice.part.end;
            let fits = gather.push(&self.headers[from..splice.at])
                && match cx.data(self.owner(index, splice)) {
                    Data::Lease(lease) => gather.push_lease(lease, rest),
                    Data::Buffers(all) => all.slices(rest).all(|one| gather.push(one)),
                };
            if !fits {
                return;
            }
            from = splice.at;
            skip = 0;
        }
        gather.push(&self.headers[from..]);
    }

    /// Copies the start of what is unsent to `room`, as far as it is [locked](Self::lock), and
    /// returns how much that was.
    pub fn copy(&self, cx: &Cx<'_>, room: &mut [u8]) -> usize {
        let mut from = self.headers_sent;
        let mut skip = self.data_sent;
        let mut filled = 0;
        for (index, splice) in self.splices.iter().map(Some).chain([None]).enumerate() {
            let end = match splice {
                Some(splice) if index < self.locked => splice.at,
                Some(splice) => self.start_of(splice),
                None => self.headers.len(),
            };
            let headers = &self.headers[from..end];
            let len = headers.len().min(room.len() - filled);
            room[filled..][..len].copy_from_slice(&headers[..len]);
            filled += len;
            let Some(splice) = splice.filter(|_| filled < room.len() && index < self.locked) else {
                break;
            };
            let len = (splice.part.len() - skip).min(room.len() - filled);
            cx.data(self.owner(index, splice))
                .read_at(splice.part.start + skip, &mut room[filled..][..len]);
            from = splice.at;
            skip = 0;
            filled += len;
        }
        filled
    }

    /// Where in `headers` the unsent part of a splice's PDU starts.
    fn start_of(&self, splice: &Splice) -> usize {
        splice.at.saturating_sub(splice.around.0).max(self.headers_sent)
    }

    /// Moves past `sent` bytes, freeing the requests whose data is out.
    fn advance(&mut self, cx: &mut Cx<'_>, mut sent: usize) {
        while let Some(splice) = self.splices.front() {
            let headers = sent.min(splice.at - self.headers_sent);
            let data = (sent - headers).min(splice.part.len() - self.data_sent);
            self.headers_sent += headers;
            self.data_sent += data;
            sent -= headers + data;
            let Some(done) = self.splices.pop_front_if(|first| first.part.len() == self.data_sent)
            else {
                break;
            };
            self.data_sent = 0;
            self.locked -= 1;
            if let Some(request) = done.request {
                cx.free(request);
            }
        }
        self.headers_sent += sent;
        if self.is_empty() || self.headers_sent >= COMPACT_BYTES {
            let dropped = std::mem::take(&mut self.headers_sent);
            self.headers.drain(..dropped);
            self.splices.iter_mut().for_each(|splice| splice.at -= dropped);
        }
    }

    pub fn shrink(&mut self) {
        self.headers.shrink_to_fit();
    }

    /// Frees the requests whose data will not be sent now.
    pub fn abandon(&mut self, cx: &mut Cx<'_>) {
        self.splices
            .drain(..)
            .flat_map(|splice| splice.request)
            .for_each(|request| cx.free(request));
    }
}

/// The first place from `offset` on where a read of `len` bytes can be cut without parting an
/// atomic unit. What follows it may come from a later look at the disk.
fn next_boundary(read: &Command, len: usize, offset: usize) -> usize {
    let block_bytes = len / read.block_count() as usize;
    let blocks = (ATOMIC_UNIT_BYTES / block_bytes).max(1);
    let before = usize::try_from(read.slba() % blocks as u64).unwrap_or(0) * block_bytes;
    (before + offset).next_multiple_of(blocks * block_bytes) - before
}

#[inline]
fn wire_len(len: usize) -> u32 {
    u32::try_from(len).expect("the core limits transfers to far less than 4 GiB")
}

//! What waits to be sent. It makes no system call.

use std::collections::VecDeque;

use longbus_memory::Gather;
use longbus_target::transport::{Cx, Data, Request, RequestId};
use longbus_wire::Completion;
use longbus_wire::tcp::{self, Fatal, Framing, Initialize, Transfer, flag, kind};

/// Sent headers are dropped from the front of a backlog once there are this many bytes of them.
const COMPACT_BYTES: usize = 8 << 10;
/// The most to offer in one call. With more, the start has left the cache before the peer's turn.
const SEND_BYTES: usize = 1000 << 10;

/// A stream of headers and digests, with the data of reads to be spliced in.
#[derive(Default)]
pub(crate) struct Outbox {
    framing: Framing,
    headers: Vec<u8>,
    headers_sent: usize,
    splices: VecDeque<Splice>,
    /// How much of the first splice has been sent.
    data_sent: usize,
}

/// A request's data, which stays where it is until it has been sent.
struct Splice {
    /// Where in `headers` it goes.
    at: usize,
    len: usize,
    /// How much of `headers` before and after that place is the same response's.
    around: (usize, usize),
    request: Request,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.header_bytes() == 0 && self.splices.is_empty()
    }

    /// How much is unsent, besides data.
    #[inline]
    pub fn header_bytes(&self) -> usize {
        self.headers.len() - self.headers_sent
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

    /// Adds a request's data and completion. If success may be `implied`, the data says it.
    #[inline]
    pub fn respond(
        &mut self,
        cx: &mut Cx<'_>,
        request: Request,
        completion: &Completion,
        implied: bool,
    ) {
        let data = cx.data(&request);
        if data.is_empty() {
            cx.free(request);
            return self.framing.put(&mut self.headers, kind::CAPSULE_RESP, 0, completion, 0);
        }
        let implied = implied && completion.result == 0;
        let flags = if implied { flag::LAST | flag::SUCCESS } else { flag::LAST };
        let (start, len) = (self.headers.len(), data.len());
        let header = Transfer::new(completion.cid.get(), 0, 0, wire_len(len));
        self.framing.put(&mut self.headers, kind::C2H_DATA, flags, &header, wire_len(len));
        let at = self.headers.len();
        // With data digests no request is lent anything.
        if let (true, Data::Buffers(buffers)) = (self.framing.data_digest(), data) {
            self.headers.extend(match buffers.buffers() {
                [only] => tcp::digest(&only[..len]),
                _ => tcp::digest_pieces(buffers.slices(0..len)),
            });
        }
        if !implied {
            self.framing.put(&mut self.headers, kind::CAPSULE_RESP, 0, completion, 0);
        }
        let around = (at - start, self.headers.len() - at);
        self.splices.push_back(Splice { at, len, around, request });
    }

    /// Lists what is unsent, as far as `gather` has room.
    pub fn gather<'a>(&'a self, cx: &'a Cx<'_>, gather: &mut Gather<'a>) {
        let (mut from, mut skip) = (self.headers_sent, self.data_sent);
        for splice in &self.splices {
            let fits = gather.push(&self.headers[from..splice.at])
                && match cx.data(&splice.request) {
                    Data::Lease(lease) => gather.push_lease(lease, skip..splice.len),
                    Data::Buffers(all) => all.slices(skip..splice.len).all(|one| gather.push(one)),
                };
            if !fits || gather.bytes() >= SEND_BYTES {
                return;
            }
            (from, skip) = (splice.at, 0);
        }
        gather.push(&self.headers[from..]);
    }

    /// Copies the start of what is unsent to `room`, and returns how much that was.
    pub fn copy(&self, cx: &Cx<'_>, room: &mut [u8]) -> usize {
        let (mut from, mut skip, mut filled) = (self.headers_sent, self.data_sent, 0);
        for splice in self.splices.iter().map(Some).chain([None]) {
            let headers = &self.headers[from..splice.map_or(self.headers.len(), |next| next.at)];
            let len = headers.len().min(room.len() - filled);
            room[filled..][..len].copy_from_slice(&headers[..len]);
            filled += len;
            let Some(splice) = splice.filter(|_| filled < room.len()) else { break };
            let len = (splice.len - skip).min(room.len() - filled);
            cx.data(&splice.request).read_at(skip, &mut room[filled..][..len]);
            (from, skip, filled) = (splice.at, 0, filled + len);
        }
        filled
    }

    /// Moves past `sent` bytes, freeing the requests whose data is out.
    pub fn advance(&mut self, cx: &mut Cx<'_>, mut sent: usize) {
        while let Some(splice) = self.splices.front() {
            let headers = sent.min(splice.at - self.headers_sent);
            let data = (sent - headers).min(splice.len - self.data_sent);
            self.headers_sent += headers;
            self.data_sent += data;
            sent -= headers + data;
            let Some(done) = self.splices.pop_front_if(|first| first.len == self.data_sent) else {
                break;
            };
            self.data_sent = 0;
            cx.free(done.request);
        }
        self.headers_sent += sent;
        if self.is_empty() || self.headers_sent >= COMPACT_BYTES {
            let dropped = std::mem::take(&mut self.headers_sent);
            self.headers.drain(..dropped);
            self.splices.iter_mut().for_each(|splice| splice.at -= dropped);
        }
    }

    /// Returns what is unsent, less the reads that have not begun; and those.
    pub fn save(&self, cx: &Cx<'_>) -> (Vec<u8>, Vec<RequestId>) {
        let (mut unsent, mut repeated) = (Vec::new(), Vec::new());
        let (mut from, mut skip) = (self.headers_sent, self.data_sent);
        for Splice { at, len, around: (before, after), request } in &self.splices {
            if from + before <= *at && cx.is_repeatable(request) {
                unsent.extend_from_slice(&self.headers[from..at - before]);
                repeated.push(request.id());
                from = at + after;
                continue;
            }
            unsent.extend_from_slice(&self.headers[from..*at]);
            let start = unsent.len();
            unsent.resize(start + len - skip, 0);
            cx.data(request).read_at(skip, &mut unsent[start..]);
            (from, skip) = (*at, 0);
        }
        unsent.extend_from_slice(&self.headers[from..]);
        (unsent, repeated)
    }

    pub fn restore(framing: Framing, unsent: Vec<u8>) -> Self {
        Self { framing, headers: unsent, ..Self::default() }
    }

    pub fn shrink(&mut self) {
        self.headers.shrink_to_fit();
    }

    /// Frees the requests whose data will not be sent now.
    pub fn abandon(&mut self, cx: &mut Cx<'_>) {
        self.splices.drain(..).for_each(|splice| cx.free(splice.request));
    }
}

#[inline]
fn wire_len(len: usize) -> u32 {
    u32::try_from(len).expect("the core limits transfers to far less than 4 GiB")
}

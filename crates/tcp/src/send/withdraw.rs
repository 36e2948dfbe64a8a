//! Taking reads out of an outbox, to be run again: by this target, or by one that takes over.

use std::{iter, mem};

use longbus_target::transport::{Cx, Data, Request, RequestId};
use longbus_wire::tcp::Framing;

use super::{Outbox, PIECE_BYTES, Splice, next_boundary};

/// What is left of an outbox without the PDUs of reads that have not begun.
pub(crate) struct Rest {
    pub unsent: Vec<u8>,
    /// As in [`Outbox`].
    pub delivered: Vec<(u16, usize)>,
}

enum Disposition {
    Withdrawn,
    Copied,
    /// It stays a splice, at this place in what is unsent.
    Kept(usize),
}

/// While the pool is scarce: where the PDU that begins at `start` ends, unless it is the last.
#[cold]
pub(super) fn piece_end(cx: &Cx<'_>, request: &Request, start: usize) -> Option<usize> {
    let Data::Buffers(all) = cx.data(request) else { return None };
    if !cx.is_repeatable(request) || all.len() - start <= PIECE_BYTES {
        return None;
    }
    // Whole units, since another run may find other data.
    let boundary = |offset| next_boundary(cx.command(request), all.len(), offset);
    let ends = iter::successors(Some(boundary(start + 1)), |&end| Some(boundary(end + 1)));
    ends.take_while(|&end| end <= start + PIECE_BYTES).last()
}

impl Outbox {
    /// Takes out the reads' PDUs that have not begun, and appends their requests to `aside`. The
    /// rest of a short PDU that has begun is copied, so that its request needs no buffers either.
    pub fn withdraw(&mut self, cx: &mut Cx<'_>, aside: &mut Vec<Request>) {
        let sent = self.headers_sent;
        let is_short = |index, splice: &Splice| {
            index == 0 && sent + splice.around.0 > splice.at && splice.part.len() <= PIECE_BYTES
        };
        let mut all = self.splices.iter().enumerate();
        if !all.any(|(index, one)| is_short(index, one) || self.can_withdraw(cx, index, one)) {
            return;
        }
        let (Rest { unsent, delivered }, dispositions) = self.partition(cx, is_short);
        self.headers = unsent;
        self.headers_sent = 0;
        self.delivered = delivered;
        if !matches!(dispositions[0], Disposition::Kept(_)) {
            self.data_sent = 0;
        }
        for (splice, disposition) in mem::take(&mut self.splices).into_iter().zip(dispositions) {
            match disposition {
                Disposition::Withdrawn => aside.extend(splice.request),
                Disposition::Copied => {
                    splice.request.into_iter().for_each(|request| cx.free(request))
                }
                Disposition::Kept(at) => self.splices.push_back(Splice { at, ..splice }),
            }
        }
    }

    /// Returns what is unsent, less the reads' PDUs that have not begun; and those reads.
    pub fn save(&self, cx: &Cx<'_>) -> (Rest, Vec<RequestId>) {
        let (rest, dispositions) = self.partition(cx, |_, _| true);
        let gone = self
            .splices
            .iter()
            .zip(dispositions)
            .filter(|it| matches!(it.1, Disposition::Withdrawn));
        (rest, gone.flat_map(|(splice, _)| &splice.request).map(Request::id).collect())
    }

    pub fn restore(&mut self, framing: Framing, Rest { unsent, delivered }: Rest) {
        self.framing = framing;
        self.headers = unsent;
        self.delivered = delivered;
    }

    /// Where the response to `cid`, which has `len` bytes of data, is to start.
    #[cold]
    pub(super) fn take_delivered(&mut self, cid: u16, len: usize) -> usize {
        let found = self.delivered.iter().position(|&(one, _)| one == cid);
        // A host that uses an identifier twice at once may have made it another command's.
        found.map(|at| self.delivered.swap_remove(at).1).filter(|&start| start < len).unwrap_or(0)
    }

    fn can_withdraw(&self, cx: &Cx<'_>, index: usize, splice: &Splice) -> bool {
        self.headers_sent + splice.around.0 <= splice.at
            && cx.is_repeatable(self.owner(index, splice))
    }

    /// Decides on each splice. One that cannot be withdrawn is copied if `copies` says so.
    fn partition(
        &self,
        cx: &Cx<'_>,
        copies: impl Fn(usize, &Splice) -> bool,
    ) -> (Rest, Vec<Disposition>) {
        let mut unsent = Vec::new();
        let mut delivered = self.delivered.clone();
        let mut from = self.headers_sent;
        let mut skip = self.data_sent;
        let mut is_midway = false;
        let decide = |(index, splice): (usize, &Splice)| {
            let Splice { at, part, around: (before, after), .. } = splice;
            let skip = mem::take(&mut skip);
            let request = self.owner(index, splice);
            if self.can_withdraw(cx, index, splice) {
                unsent.extend_from_slice(
                    &self.headers[mem::replace(&mut from, at + after)..at - before],
                );
                if !mem::replace(&mut is_midway, splice.request.is_none()) && part.start > 0 {
                    delivered.push((cx.command(request).cid.get(), part.start));
                }
                return Disposition::Withdrawn;
            }
            unsent.extend_from_slice(&self.headers[mem::replace(&mut from, *at)..*at]);
            let end = unsent.len();
            if !copies(index, splice) {
                return Disposition::Kept(end);
            }
            unsent.resize(end + part.len() - skip, 0);
            cx.data(request).read_at(part.start + skip, &mut unsent[end..]);
            Disposition::Copied
        };
        let dispositions = self.splices.iter().enumerate().map(decide).collect();
        unsent.extend_from_slice(&self.headers[from..]);
        (Rest { unsent, delivered }, dispositions)
    }
}

//! A receiver to and from a hand-over, which is a stored format.

use std::io;
use std::ops::Range;

use longbus_target::transport::{Cx, Request, RequestId};
use longbus_wire::tcp::{Framing, Initialize};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{DataPdu, Receiver, Transfer};

/// More than a capsule with its header and digests, and less than the receive buffer.
const MOST_CARRIED_BYTES: usize = 128 << 10;

#[derive(Deserialize, Serialize)]
pub(crate) struct Saved {
    /// The digests and alignment of ICReq.
    negotiated: Option<(u8, u8)>,
    carried: ByteBuf,
    transfers: Vec<SavedTransfer>,
}

#[derive(Deserialize, Serialize)]
struct SavedTransfer {
    ttag: u16,
    received: usize,
    damaged: bool,
    /// The part that the unfinished H2CData PDU has, if that is this transfer's.
    current: Option<Range<usize>>,
}

impl Receiver {
    /// Returns the state, and each transfer's request with how much of its data has come.
    pub fn save(&self) -> (Saved, Vec<(RequestId, usize)>) {
        let save = |(ttag, transfer): (usize, &Transfer)| {
            let Transfer { ref request, received, damaged } = *transfer;
            let current = self.current.as_ref().filter(|pdu| pdu.ttag == ttag);
            let current = current.map(|pdu| pdu.range.clone());
            let ttag = u16::try_from(ttag).expect("a queue is not that deep");
            let kept = if damaged { 0 } else { received };
            (SavedTransfer { ttag, received, damaged, current }, (request.id(), kept))
        };
        let (transfers, fetching) = self.transfers.iter().map(save).unzip();
        let negotiated = self.framing.map(|framing| (framing.digests(), framing.peer_pda()));
        (Saved { negotiated, carried: self.carried.clone().into(), transfers }, fetching)
    }

    /// Takes up a saved stream. Returns its framing, if it had one yet.
    pub fn restore(
        &mut self,
        cx: &Cx<'_>,
        saved: Saved,
        fetching: Vec<Request>,
    ) -> io::Result<Option<Framing>> {
        let broken = || io::Error::new(io::ErrorKind::InvalidData, "a TCP stream is impossible");
        let count = fetching.len();
        if saved.carried.len() > MOST_CARRIED_BYTES || saved.transfers.len() != count {
            return Err(broken());
        }
        let mut transfers = Vec::new();
        for (one, request) in saved.transfers.into_iter().zip(fetching) {
            let SavedTransfer { ttag, received, damaged, current } = one;
            let pdu = current.clone().unwrap_or(received..received);
            let room = if damaged { cx.data_len(&request) } else { cx.data(&request).len() };
            if !(pdu.start..=pdu.end).contains(&received) || pdu.end > room {
                return Err(broken());
            }
            if let Some(range) = current {
                self.current = Some(DataPdu { ttag: ttag.into(), range });
            }
            transfers.push((ttag.into(), Transfer { request, received, damaged }));
        }
        self.transfers = transfers.into_iter().collect();
        if self.transfers.len() != count {
            return Err(broken());
        }
        let negotiate = |(digests, alignment)| {
            let mut request = Initialize::default();
            request.dgst = digests;
            request.pda = alignment;
            Framing::negotiate(&request).map_err(|_| broken())
        };
        self.framing = saved.negotiated.map(negotiate).transpose()?;
        self.carried = saved.carried.into_vec();
        Ok(self.framing)
    }
}

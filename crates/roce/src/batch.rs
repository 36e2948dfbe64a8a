//! Packets on their way out, grouped so that few system calls carry them.
//!
//! Data is copied into packets. The caller's memory can change between computing the ICRC and
//! sending, and gathering from it is no faster.
//!
//! A long Write stays one message, although a Write for each packet would fill bursts better: a bad
//! range would then be written in part.

use std::convert::Infallible;

use crate::icrc;
use crate::packet::{Header, ICRC_BYTES, MAX_PACKET_BYTES};
use crate::work::Route;

/// The largest UDP payload over IPv4, which bounds a segmented send too.
const MAX_BURST_BYTES: usize = 65_507;
/// What Linux allows in one segmented send.
const MAX_BURST_PACKETS: u16 = 64;
/// A batch is full at the first burst that starts after this much: little enough to stay in the
/// CPU's cache, and to let the receiver start while the sender goes on.
const ENOUGH_BYTES: usize = 128 << 10;
const CAPACITY_BYTES: usize = ENOUGH_BYTES + MAX_BURST_BYTES + 2 * MAX_PACKET_BYTES;

/// Packets for one queue pair, all of one length but the last, which may be shorter.
///
/// Their ICRCs assume the source port 4791, Don't Fragment, and IPv4 identifications that count
/// from 0: what Linux gives a `UDP_SEGMENT` send on an unconnected socket.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Burst<'a> {
    /// Where they go.
    pub route: Route,
    /// The UDP payloads, end to end.
    pub bytes: &'a [u8],
    /// The length of each.
    pub packet_len: usize,
}

#[derive(Debug)]
struct Span {
    route: Route,
    queue_pair: u32,
    start: usize,
    len: usize,
    packet_len: usize,
    packets: u16,
}

/// A buffer of finished packets, in the order in which they must be sent.
#[derive(Debug)]
pub struct Batch {
    bytes: Box<[u8]>,
    len: usize,
    spans: Vec<Span>,
    burst_packets: u16,
    packets: u64,
}

impl Batch {
    /// A batch never holds more bursts than this.
    pub const MAX_BURSTS: usize = 64;

    /// An empty batch. Unless `segmented`, each burst is one packet.
    pub fn new(segmented: bool) -> Self {
        Self {
            bytes: vec![0; CAPACITY_BYTES].into(),
            len: 0,
            spans: Vec::with_capacity(Self::MAX_BURSTS),
            burst_packets: if segmented { MAX_BURST_PACKETS } else { 1 },
            packets: 0,
        }
    }

    /// Makes each burst one packet from now on.
    pub fn stop_segmenting(&mut self) {
        self.burst_packets = 1;
    }

    /// Whether there is nothing to send.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Whether it must be sent before more is added.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.spans.len() == Self::MAX_BURSTS
            || self.spans.last().is_some_and(|span| span.start >= ENOUGH_BYTES)
    }

    /// The bursts to send, oldest first. A full batch keeps its last back, so that it can grow.
    #[inline]
    pub fn bursts(&self) -> impl ExactSizeIterator<Item = Burst<'_>> {
        self.spans[..self.spans.len() - usize::from(self.is_full())].iter().map(|span| Burst {
            route: span.route,
            bytes: &self.bytes[span.start..][..span.len],
            packet_len: span.packet_len,
        })
    }

    /// Forgets the oldest `count` bursts, and moves the others to the front of the buffer.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.spans.drain(..count);
        let start = self.spans.first().map_or(self.len, |span| span.start);
        self.bytes.copy_within(start..self.len, 0);
        self.len -= start;
        self.spans.iter_mut().for_each(|span| span.start -= start);
    }

    /// How many packets were ever added.
    pub(crate) fn packets(&self) -> u64 {
        self.packets
    }

    /// Adds a packet of at most the largest MTU. The batch must not be full.
    pub fn push(&mut self, route: &Route, header: &Header, payload: &[u8]) {
        let Ok(()) = self.push_with(route, header, payload.len(), |into| {
            into.copy_from_slice(payload);
            Ok::<(), Infallible>(())
        });
    }

    /// Adds a packet whose payload `fill` writes, unless that fails. The ICRC is computed over
    /// this copy, so it holds even if the source changes meanwhile.
    #[inline]
    pub(crate) fn push_with<E>(
        &mut self,
        route: &Route,
        header: &Header,
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.len;
        let packet = &mut self.bytes[start..start + MAX_PACKET_BYTES];
        let header_len = header.write(payload_len, packet.first_chunk_mut().expect("header room"));
        let payload_end = header_len + payload_len;
        fill(&mut packet[header_len..payload_end])?;
        packet[payload_end..payload_end + 4].fill(0);
        let len = payload_end.next_multiple_of(4) + ICRC_BYTES;

        let envelope = route.envelope(self.place(route, header.destination, len));
        let (covered, trailer) = self.bytes[start..start + len].split_at_mut(len - ICRC_BYTES);
        trailer.copy_from_slice(&icrc::compute(&envelope, covered).to_le_bytes());
        Ok(())
    }

    /// Counts a packet into the last burst or a new one, and returns its index there.
    #[inline]
    fn place(&mut self, route: &Route, queue_pair: u32, len: usize) -> u16 {
        let start = self.len;
        self.len += len;
        self.packets += 1;
        if let Some(span) = self.spans.last_mut()
            && len <= span.packet_len
            && span.len == span.packet_len * usize::from(span.packets)
            && span.len + len <= MAX_BURST_BYTES
            && span.packets < self.burst_packets
            && span.queue_pair == queue_pair
            && span.route == *route
        {
            span.len += len;
            span.packets += 1;
            return span.packets - 1;
        }
        self.spans.push(Span {
            route: *route,
            queue_pair,
            start,
            len,
            packet_len: len,
            packets: 1,
        });
        0
    }
}

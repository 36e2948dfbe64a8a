//! What carries the engine's packets.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use longbus_roce::{Batch, Envelope, cm};

/// One lane's way to and from the network. No call blocks.
pub trait Link: Send {
    /// Readable while `receive` would find something.
    fn descriptor(&self) -> Arc<OwnedFd>;
    /// Whether a burst may hold several packets.
    fn segments(&self) -> bool;
    /// How many bytes of packets can wait to be received.
    fn backlog_bytes(&self) -> usize;
    /// Sends the batch's bursts and consumes them. Returns false if the link has no room for the
    /// rest. A burst that can never be sent is counted in `errors` and lost, as on any network.
    fn send(&mut self, batch: &mut Batch, errors: &mut u64) -> bool;
    /// Hands over a bounded number of UDP payloads. Returns whether there were any.
    fn receive(&mut self, deliver: &mut dyn FnMut(&Envelope, &[u8])) -> bool;
    /// When to call `receive` even if the descriptor is silent.
    fn deadline(&self) -> Option<Instant> {
        None
    }
    /// Asks for the packets of a queue pair that [`steer`] gives to this lane.
    fn claim(&mut self, _queue_pair: u32) {}
    /// Undoes `claim`.
    fn release(&mut self, _queue_pair: u32) {}
    fn tally(&mut self) -> Tally {
        Tally::default()
    }
}

/// What only a link over raw frames can count.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub frames_sent: u64,
    pub frames_received: u64,
    pub frames_dropped: u64,
    pub garbage: u64,
    pub send_errors: u64,
}

/// The lane that owns a queue pair.
#[inline]
pub fn lane_of(queue_pair: u32, lanes: usize) -> usize {
    if lanes == 1 { 0 } else { queue_pair as usize % lanes }
}

/// The lane that a packet belongs to, or `None` if it is the control thread's.
#[inline]
pub fn steer(packet: &[u8], lanes: usize) -> Option<usize> {
    let &[_, _, _, _, _, high, middle, low] = packet.first_chunk()?;
    let queue_pair = u32::from_be_bytes([0, high, middle, low]);
    (queue_pair != cm::QUEUE_PAIR).then(|| lane_of(queue_pair, lanes))
}

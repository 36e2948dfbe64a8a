//! The seam between a virtual interface's rings and the kernel's sockets.

use std::os::fd::BorrowedFd;

use crate::Event;
use crate::receive::ReceiveRing;
use crate::transmit::TransmitRing;

/// The sockets of one virtual interface.
pub(crate) trait Port: Send {
    /// Takes note of the buffers that were just pushed: the last `count` of the ring.
    fn post(&mut self, ring: &mut ReceiveRing, count: usize);

    /// Moves at most `frames` frames into the ring's buffers, and delivers them.
    ///
    /// A frame that finds too few buffers waits for the next poll if this one has delivered
    /// any, since the caller is about to post those again.
    fn receive(&mut self, ring: &mut ReceiveRing, events: &mut Vec<Event>, frames: usize);

    /// Sends what was pushed, as far as that is possible without waiting.
    fn send(&mut self, ring: &mut TransmitRing);

    /// How many submitted buffers the kernel has not looked at.
    fn untaken(&mut self) -> usize {
        0
    }

    /// Tells the ring which frames are finished.
    fn reap(&mut self, ring: &mut TransmitRing);

    /// Frames that the kernel had to drop on their way here.
    fn dropped(&mut self) -> u64;

    /// Whether a frame waits that leaves no descriptor readable.
    fn holds_frame(&self) -> bool {
        false
    }

    /// The descriptors that are readable while frames wait.
    fn receivers(&self) -> Vec<BorrowedFd<'_>>;
}

//! What a virtual interface reports.

use crate::Buffer;

/// Something that happened on a virtual interface.
///
/// A frame longer than one buffer comes as consecutive events of the same poll, all but the last
/// with `more` set.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A frame, or part of one, arrived.
    #[non_exhaustive]
    Received {
        /// The oldest posted buffer, holding the bytes.
        buffer: Buffer,
        /// Whether the frame continues in the next event.
        more: bool,
    },
    /// A frame arrived that failed a check.
    #[non_exhaustive]
    Discarded {
        /// The oldest posted buffer, holding the bytes.
        buffer: Buffer,
        /// Whether the frame continues in the next event.
        more: bool,
        /// The check that it failed.
        reason: Discard,
    },
    /// Frames were sent.
    Sent(Bundle),
    /// Frames were not sent.
    SendFailed(Bundle, SendError),
}

/// The check that a received frame failed.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Discard {
    /// The IPv4 header checksum, or the TCP or UDP checksum, is wrong.
    #[error("bad checksum")]
    BadChecksum,
    /// The destination is a unicast MAC address that is neither the interface's nor filtered for.
    #[error("another station's address")]
    OtherStation,
    /// The destination is a multicast group that no filter of this virtual interface asks for.
    #[error("unsubscribed multicast")]
    UnsubscribedMulticast,
    /// The frame is shorter than its headers say, or too few buffers were posted to hold it.
    #[error("truncated")]
    Truncated,
}

/// Why frames that the ring took were not sent.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// The driver dropped them, for instance for want of a carrier.
    #[error("the driver dropped the frame")]
    Dropped,
    /// The interface was removed.
    #[error("the interface is gone")]
    Gone,
}

/// Finished frames, whose buffers keep their place in the transmit ring until
/// [`Vi::unbundle`](crate::Vi::unbundle) takes them.
#[derive(Debug)]
#[must_use = "the ring's space comes back only when the bundle is unbundled"]
pub struct Bundle {
    /// How many buffers the ring had taken, since it was made, up to the end of this bundle.
    pub(crate) end: u64,
}

/// Numbers of frames since a virtual interface was made.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// Reported as [`Event::Received`].
    pub received: u64,
    /// Reported as [`Event::Discarded`].
    pub discarded: u64,
    /// Lost without an event, for want of a buffer or of room in the ring.
    pub dropped: u64,
    /// Reported as [`Event::Sent`].
    pub sent: u64,
    /// Reported as [`Event::SendFailed`].
    pub send_failed: u64,
}

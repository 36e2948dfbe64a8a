//! Names for the queues and requests of one poll group.

use longbus_wire::Completion;

/// Names a queue within its poll group. A later queue has another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct QueueId {
    pub(crate) index: u32,
    pub(crate) generation: u32,
}

impl QueueId {
    /// A small number that no other queue of the group has now: an index for tables, or a token.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }
}

/// Names a request within its poll group. A later request has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId {
    pub(crate) index: u32,
    pub(crate) generation: u32,
}

impl RequestId {
    /// A small number that no other request of the group has now: an index for tables.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }

    /// The request as the tag of a backend's operation.
    #[inline]
    pub(crate) fn to_tag(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    #[inline]
    pub(crate) fn from_tag(tag: u64) -> Self {
        let [a, b, c, d, generation @ ..] = tag.to_le_bytes();
        Self { index: u32::from_le_bytes([a, b, c, d]), generation: u32::from_le_bytes(generation) }
    }
}

/// A transport's hold on a request. It must go back through [`Cx`](crate::transport::Cx).
#[derive(Debug)]
#[must_use = "a request that is dropped is never freed"]
pub struct Request {
    pub(crate) id: RequestId,
    pub(crate) queue: QueueId,
}

impl Request {
    /// The name that [`Cx::submit`](crate::transport::Cx::submit) returned.
    #[inline]
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The queue that it came on.
    #[inline]
    pub fn queue(&self) -> QueueId {
        self.queue
    }
}

/// The response to a command that was over as soon as it had come.
#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// It is sent no sooner than the next [`Group::flush`](crate::transport::Group::flush).
    pub completion: Completion,
    /// Present if there is [data](crate::transport::Cx::data) to send first. It must be [freed](crate::transport::Cx::free).
    pub request: Option<Request>,
}

/// An index into one of a group's tables, none of which can reach 2^32 entries.
#[inline]
pub(crate) fn small(index: usize) -> u32 {
    u32::try_from(index).expect("tables are bounded by the limits on connections and queues")
}

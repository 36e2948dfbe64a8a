//! Names for the queues and requests of one poll group.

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
}

/// A transport's hold on a request. It must go back through [`Cx`](super::Cx).
#[derive(Debug)]
#[must_use = "a request that is dropped is never freed"]
pub struct Request {
    pub(crate) id: RequestId,
    pub(crate) queue: QueueId,
}

impl Request {
    /// The name that [`Cx::submit`](super::Cx::submit) returned.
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

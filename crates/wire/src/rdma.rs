//! NVMe/RDMA: the private data of the connection manager, and keyed descriptors.

use zerocopy::little_endian::{U16, U64};

use crate::Sgl;

layout! {
    /// What a host sends with its connection request.
    pub struct Request[32] {
        /// Record format: zero.
        pub recfmt: U16,
        /// The queue; zero is the admin queue.
        pub qid: U16,
        /// How many responses the host can receive.
        pub hrqsize: U16,
        /// The size of its submission queue, counted from zero.
        pub hsqsize: U16,
        /// The controller that an I/O queue will join.
        pub cntlid: U16,
        reserved10: [u8; 22],
    }
}

layout! {
    /// What a controller sends when it accepts.
    pub struct Accept[32] {
        /// Record format: zero.
        pub recfmt: U16,
        /// How many commands it can receive.
        pub crqsize: U16,
        reserved4: [u8; 28],
    }
}

layout! {
    /// What a controller sends when it rejects.
    pub struct Reject[4] {
        /// Record format: zero.
        pub recfmt: U16,
        /// One of [`reject`].
        pub sts: U16,
    }
}

/// Why a controller rejects a connection.
pub mod reject {
    /// The private data is too short.
    pub const INVALID_LENGTH: u16 = 1;
    /// Its format is unknown.
    pub const INVALID_RECFMT: u16 = 2;
    /// There is no such queue.
    pub const INVALID_QID: u16 = 3;
    /// The submission queue is too small or too large.
    pub const INVALID_HSQSIZE: u16 = 4;
    /// The host could not receive every response.
    pub const INVALID_HRQSIZE: u16 = 5;
    /// The controller has no room for the connection.
    pub const NO_RESOURCES: u16 = 6;
    /// The host takes no RDMA Reads.
    pub const INVALID_IRD: u16 = 7;
    /// The host wants to issue more RDMA Reads than the controller takes.
    pub const INVALID_ORD: u16 = 8;

    /// A few words for `sts`.
    pub fn meaning(sts: u16) -> &'static str {
        match sts {
            INVALID_LENGTH => "invalid private data length",
            INVALID_RECFMT => "invalid record format",
            INVALID_QID => "invalid queue identifier",
            INVALID_HSQSIZE => "invalid host submission queue size",
            INVALID_HRQSIZE => "invalid host receive queue size",
            NO_RESOURCES => "no resources",
            INVALID_IRD => "invalid inbound read depth",
            INVALID_ORD => "invalid outbound read depth",
            _ => "no known reason",
        }
    }
}

layout! {
    /// A descriptor of the host's memory. It converts to and from an [`Sgl`].
    pub struct Keyed[16] {
        /// Where the memory starts.
        pub address: U64,
        length: [u8; 3],
        /// The remote key.
        pub key: zerocopy::little_endian::U32,
        /// [`ADDRESS`](Self::ADDRESS) or [`INVALIDATE`](Self::INVALIDATE).
        pub identifier: u8,
    }
}

impl Keyed {
    /// The identifier of a keyed data block.
    pub const ADDRESS: u8 = 0x40;
    /// The same, where the response should invalidate the key.
    pub const INVALIDATE: u8 = 0x4f;
    /// The identifier of an [`Sgl`] that points to a list of these, at an offset in the capsule.
    pub const LIST: u8 = 0x31;

    /// A data block, or `None` if its length needs more than 24 bits.
    #[inline]
    pub fn new(address: u64, len_bytes: u32, key: u32) -> Option<Self> {
        let [length @ .., 0] = len_bytes.to_le_bytes() else { return None };
        Some(Self { address: address.into(), length, key: key.into(), identifier: Self::ADDRESS })
    }

    /// The length in bytes.
    #[inline]
    pub fn len_bytes(&self) -> u32 {
        let [low, middle, high] = self.length;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

impl From<Sgl> for Keyed {
    #[inline]
    fn from(sgl: Sgl) -> Self {
        zerocopy::transmute!(sgl)
    }
}

impl From<Keyed> for Sgl {
    #[inline]
    fn from(keyed: Keyed) -> Self {
        zerocopy::transmute!(keyed)
    }
}

//! The end of a request.

use crate::provider::Status;
use crate::{Error, Opcode, Result};

/// A finished request. All numbers are in host order. The fields from `immediate` on are set only
/// by successful receives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<P> {
    /// What the request was posted with.
    pub payload: P,
    /// The queue pair's context; for a receive that no queue pair took, the shared queue's.
    pub context: u64,
    /// The request's id.
    pub id: u64,
    /// What it was. Valid on failure too.
    pub opcode: Opcode,
    /// The bytes moved, a datagram's 40-byte header included. Zero on failure.
    pub len: usize,
    /// How it ended.
    pub status: Result<()>,
    /// The provider's own detail of an error.
    pub vendor_code: u32,
    /// The sender's immediate data.
    pub immediate: Option<u32>,
    /// The key of the local window that the Send closed.
    pub invalidated: Option<u32>,
    /// Whether a datagram's buffer starts with a valid network header.
    pub grh: bool,
    /// A datagram's sending queue pair.
    pub source_queue_pair: u32,
    /// The P_Key's index.
    pub pkey_index: u16,
    /// The sender's LID.
    pub source_lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the destination LID.
    pub path_bits: u8,
}

impl<P> Completion<P> {
    #[inline]
    pub(super) fn new(
        payload: P,
        context: u64,
        id: u64,
        opcode: Opcode,
        status: Result<()>,
    ) -> Self {
        Self {
            payload,
            context,
            id,
            opcode,
            len: 0,
            status,
            vendor_code: 0,
            immediate: None,
            invalidated: None,
            grh: false,
            source_queue_pair: 0,
            pkey_index: 0,
            source_lid: 0,
            service_level: 0,
            path_bits: 0,
        }
    }
}

impl Status {
    #[inline]
    pub(super) fn to_result(self) -> Result<()> {
        Err(match self {
            Self::SUCCESS => return Ok(()),
            Self::LOCAL_LENGTH => Error::LocalLength,
            Self::LOCAL_OPERATION => Error::LocalOperation,
            Self::LOCAL_PROTECTION => Error::LocalProtection,
            Self::FLUSHED => Error::Flushed,
            Self::WINDOW_BIND => Error::WindowBind,
            Self::BAD_RESPONSE => Error::BadResponse,
            Self::LOCAL_ACCESS => Error::LocalAccess,
            Self::REMOTE_INVALID_REQUEST => Error::RemoteInvalidRequest,
            Self::REMOTE_ACCESS => Error::RemoteAccess,
            Self::REMOTE_OPERATION => Error::RemoteOperation,
            Self::RETRIES_EXCEEDED => Error::RetriesExceeded,
            Self::RNR_RETRIES_EXCEEDED => Error::RnrRetriesExceeded,
            _ => Error::Unknown,
        })
    }
}

//! A command's data, as its transport describes it.

use longbus_wire::{Command, Direction, Status};

/// What the transport made of a command's SGL. The direction comes from the opcode.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// The data came with the command, and is intact.
    InCapsule(&'a [u8]),
    /// The transport will move this many bytes. Zero means that there is no data.
    Transferred(u32, Leases),
    /// The command cannot run, and gets this status.
    Refused(Status),
}

/// When the transport can use a backend's own memory in place of the pool's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Leases {
    /// Never: for example because it must digest what it sends.
    #[default]
    Never,
    /// For reads. Writes to a lent range wait until the request is freed, so this is for a
    /// transport that copies the data without waiting for its host.
    Reads,
    /// As [`Reads`](Self::Reads). A write is lent memory by
    /// [`Cx::fetch_in_place`](crate::transport::Cx::fetch_in_place).
    ReadsAndWrites,
    /// For reads that wait for their host. The transport
    /// [locks](crate::transport::Cx::lock_lease) a lease each time that it copies from it, and copies
    /// whole blocks. The request's data may turn into buffers between two of those times.
    UnlockedReads,
}

/// A payload that suits its command.
#[derive(Clone, Copy)]
pub(crate) struct Transfer<'a> {
    pub len: u32,
    /// All of the data, or none.
    pub in_capsule: &'a [u8],
    pub leases: Leases,
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub(crate) fn check(self, command: &Command, max_bytes: u32) -> Result<Transfer<'a>, Status> {
        let mut transfer = match self {
            Self::Refused(status) => return Err(status),
            Self::InCapsule(in_capsule) => Transfer {
                len: u32::try_from(in_capsule.len()).unwrap_or(u32::MAX),
                in_capsule,
                leases: Leases::Never,
            },
            Self::Transferred(len, leases) => Transfer { len, in_capsule: &[], leases },
        };
        let direction = command.direction(transfer.len);
        if direction == Direction::None {
            transfer.len = 0;
            transfer.in_capsule = &[];
        }
        match direction {
            _ if transfer.len > max_bytes => Err(Status::INVALID_FIELD),
            Direction::Both => Err(Status::INVALID_OPCODE),
            Direction::ControllerToHost if !transfer.in_capsule.is_empty() => {
                Err(Status::SGL_DESCRIPTOR_TYPE_INVALID)
            }
            _ => Ok(transfer),
        }
    }
}

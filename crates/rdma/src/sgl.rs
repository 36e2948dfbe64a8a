//! Where a command says that its data is.

use longbus_target::transport::{Leases, Payload};
use longbus_verbs::RemoteSlice;
use longbus_wire::rdma::Keyed;
use longbus_wire::zerocopy::FromBytes;
use longbus_wire::{Command, Sgl, Status};

pub(crate) const MAX_DESCRIPTORS: u8 = 16;

/// The host's memory for one command.
#[derive(Default)]
#[repr(C)]
pub(crate) struct HostMemory {
    count: usize,
    /// The key that the response should invalidate.
    pub invalidate: Option<u32>,
    slices: [RemoteSlice; MAX_DESCRIPTORS as usize],
}

impl HostMemory {
    #[inline]
    pub fn slices(&self) -> &[RemoteSlice] {
        &self.slices[..self.count]
    }

    #[inline]
    pub fn copy_from(&mut self, other: &Self) {
        self.count = other.count;
        self.invalidate = other.invalidate;
        self.slices[..other.count].copy_from_slice(other.slices());
    }

    /// Reads the SGL of a command, which `data` followed in its capsule.
    #[inline]
    pub fn parse<'a>(&mut self, command: &Command, data: &'a [u8]) -> Payload<'a> {
        self.count = 0;
        self.invalidate = None;
        let sgl = command.sgl;
        let payload = match sgl.identifier {
            Keyed::ADDRESS | Keyed::INVALIDATE => self.add(&[sgl.into()]),
            Sgl::IN_CAPSULE => locate(&sgl, data).map(Payload::InCapsule),
            Keyed::LIST => locate(&sgl, data).and_then(|list| {
                let list = <[Keyed]>::ref_from_bytes(list).ok().filter(|list| !list.is_empty());
                self.add(list.ok_or(Status::INVALID_SGL_SEGMENT)?)
            }),
            // Hosts leave the descriptor of a command without data blank.
            0 if sgl.length == 0 => Ok(Payload::Transferred(0, Leases::Never)),
            _ => Err(Status::SGL_DESCRIPTOR_TYPE_INVALID),
        };
        payload.unwrap_or_else(Payload::Refused)
    }

    #[inline]
    fn add(&mut self, list: &[Keyed]) -> Result<Payload<'static>, Status> {
        if list.len() > self.slices.len() {
            return Err(Status::INVALID_SGL_DESCRIPTOR_COUNT);
        }
        // Sixteen lengths of 24 bits cannot overflow.
        let mut total = 0;
        for keyed in list {
            let address = keyed.address.get();
            let len = keyed.len_bytes();
            let key = keyed.key.get();
            match keyed.identifier {
                Keyed::ADDRESS => {}
                Keyed::INVALIDATE => self.invalidate = Some(key),
                _ => return Err(Status::SGL_DESCRIPTOR_TYPE_INVALID),
            }
            self.slices[self.count] = RemoteSlice { address, len: len as usize, key };
            self.count += usize::from(len > 0);
            total += len;
        }
        // A device moves data packet by packet, at the host's pace. In a disk's own memory that would
        // either mix blocks with other commands' or hold those up.
        Ok(Payload::Transferred(total, Leases::Never))
    }
}

/// The part of a capsule's data that a descriptor with an offset points to.
#[inline]
fn locate<'a>(sgl: &Sgl, data: &'a [u8]) -> Result<&'a [u8], Status> {
    let rest = usize::try_from(sgl.address.get()).ok().and_then(|offset| data.get(offset..));
    let rest = rest.ok_or(Status::SGL_OFFSET_INVALID)?;
    rest.get(..sgl.length.get() as usize).ok_or(Status::DATA_SGL_LENGTH_INVALID)
}

//! The data of reservation commands.

use longbus_wire::opcode::nvm;
use longbus_wire::reservation::{EXTENDED, Keys, Registrant, Report};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Status};

use crate::model::reservation::Change;
use crate::model::{Controller, Namespace};
use crate::request::Slot;

/// What a Register, Acquire or Release that has its data asks for.
pub(crate) fn parse_change(slot: &Slot) -> Result<Change, Status> {
    let len = if slot.command.opcode == nvm::RESERVATION_RELEASE { 8 } else { 16 };
    if slot.memory.data.len() < len {
        return Err(Status::DATA_SGL_LENGTH_INVALID);
    }
    let mut keys = Keys::default();
    slot.memory.data.read_at(0, &mut keys.as_mut_bytes()[..len]);
    Change::parse(&slot.command, keys)
}

/// The data of Reservation Report, as far as it was asked for.
pub(crate) fn report(
    asker: &Controller,
    namespace: &Namespace,
    command: &Command,
    sgl_bytes: u32,
) -> Result<Vec<u8>, Status> {
    let len = (u64::from(command.cdw10.get()) + 1) * 4;
    if command.cdw11.get() & EXTENDED == 0 {
        return Err(Status::HOST_ID_INCONSISTENT_FORMAT);
    }
    if len != u64::from(sgl_bytes) {
        return Err(Status::DATA_SGL_LENGTH_INVALID);
    }
    let state = namespace.policy().reservations.clone();
    let controllers = asker.subsystem.controllers();
    let mut header = Report::default();
    header.generation.set(state.generation);
    header.regctl.set(state.registrants.len().try_into().unwrap_or(u16::MAX));
    header.rtype = state.rtype();
    header.ptpls = state.persist.into();
    let mut data = header.as_bytes().to_vec();
    for (&host, &key) in &state.registrants {
        let mut entry = Registrant::default();
        entry
            .cntlid
            .set(controllers.iter().find(|one| one.host() == host).map_or(u16::MAX, |one| one.id));
        entry.rcsts = state.is_holder(host).into();
        entry.rkey = key.into();
        entry.hostid = host.into_bytes();
        data.extend(entry.as_bytes());
    }
    data.truncate(sgl_bytes as usize);
    Ok(data)
}

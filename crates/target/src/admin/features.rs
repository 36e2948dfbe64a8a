//! Get Features and Set Features. A feature that would have no effect here is not changeable.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use longbus_memory::Buffers;
use longbus_wire::feature::{fid, notice};
use longbus_wire::{Command, Status};

use super::Reply;
use crate::model::reservation::Change;
use crate::model::{Controller, Namespace};

/// Of Get Features: which value is wanted.
const CURRENT: u32 = 0;
const CAPABILITIES: u32 = 3;
/// Among the capabilities.
const CHANGEABLE: u64 = 1 << 2;
/// Of Set Features: keep the value across resets.
const SAVE: u32 = 1 << 31;
/// In the host behaviour data: the host heeds a completion's retry delay.
const ACRE: usize = 0;
/// In the host behaviour data: the host understands 64-bit guards.
const LBAFEE: usize = 2;
/// In the event configuration: warnings from the health log.
const HEALTH_WARNINGS: u32 = 0xff;

/// Whether the controller has a feature, and if so whether it can be changed.
pub(super) fn changeable(controller: &Controller, feature: u8) -> Option<bool> {
    match feature {
        fid::ASYNC_EVENTS | fid::KEEP_ALIVE_TIMER => Some(true),
        _ if controller.subsystem.is_discovery() => None,
        fid::VOLATILE_WRITE_CACHE | fid::NUMBER_OF_QUEUES | fid::HOST_BEHAVIOR => Some(true),
        fid::RESERVATION_NOTIFICATION_MASK | fid::RESERVATION_PERSISTENCE => Some(true),
        fid::ARBITRATION
        | fid::POWER_MANAGEMENT
        | fid::TEMPERATURE_THRESHOLD
        | fid::ERROR_RECOVERY
        | fid::INTERRUPT_COALESCING
        | fid::INTERRUPT_VECTOR
        | fid::WRITE_ATOMICITY
        | fid::HOST_IDENTIFIER => Some(false),
        _ => None,
    }
}

/// The events that a controller can report.
pub(super) fn notices(controller: &Controller) -> u32 {
    match controller.subsystem.is_discovery() {
        true => notice::DISCOVERY_CHANGED,
        false if controller.subsystem.ana_reporting => {
            notice::NAMESPACES_CHANGED | notice::ANA_CHANGED
        }
        false => notice::NAMESPACES_CHANGED,
    }
}

fn queue_counts(count: u16) -> u32 {
    u32::from(count - 1) * 0x1_0001
}

fn default_value(controller: &Controller, feature: u8, command: &Command) -> u32 {
    match feature {
        // Commands are taken as they come, with no limit on a burst.
        fid::ARBITRATION => 7,
        // The upper threshold is at its highest, the lower one at zero.
        fid::TEMPERATURE_THRESHOLD if command.cdw11.get() >> 20 & 3 == 0 => 0xffff,
        fid::VOLATILE_WRITE_CACHE => 1,
        fid::NUMBER_OF_QUEUES => queue_counts(controller.max_io_queues()),
        _ => 0,
    }
}

pub(super) fn get(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    let feature = command.cdw10.to_bytes()[0];
    let select = command.cdw10.get() >> 8 & 7;
    let changeable = changeable(controller, feature).ok_or(Status::INVALID_FIELD)?;
    if matches!(feature, fid::RESERVATION_NOTIFICATION_MASK | fid::RESERVATION_PERSISTENCE) {
        return get_for_namespace(controller, command, select);
    }
    let state = controller.state();
    let default = default_value(controller, feature, command);
    let value = match (select, feature) {
        (CAPABILITIES, _) => return Ok(Reply::Value(if changeable { CHANGEABLE } else { 0 })),
        (4.., _) => return Err(Status::INVALID_FIELD),
        (_, fid::HOST_BEHAVIOR) => {
            let mut data = vec![0; 512];
            data[ACRE] = (select == CURRENT && state.retry_delays).into();
            data[LBAFEE] = (select == CURRENT && state.extended_formats).into();
            return Ok(Reply::Data(data));
        }
        // Fabrics have only the extended, 128-bit form.
        (_, fid::HOST_IDENTIFIER) if command.cdw11.get() & 1 == 0 => {
            return Err(Status::INVALID_FIELD);
        }
        (_, fid::HOST_IDENTIFIER) => return Ok(Reply::Data(controller.host_id.to_vec())),
        (CURRENT, fid::VOLATILE_WRITE_CACHE) => {
            (!controller.write_through.load(Ordering::Relaxed)).into()
        }
        (CURRENT, fid::NUMBER_OF_QUEUES) => state.granted_queues.map_or(default, queue_counts),
        (CURRENT, fid::ASYNC_EVENTS) => state.events.enabled,
        (CURRENT, fid::KEEP_ALIVE_TIMER) => state.keep_alive_ms,
        _ => default,
    };
    Ok(Reply::Value(value.into()))
}

pub(super) fn set(
    controller: &Controller,
    command: &Command,
    data: &Buffers,
) -> Result<Reply, Status> {
    let feature = command.cdw10.to_bytes()[0];
    let value = command.cdw11.get();
    changeable(controller, feature).ok_or(Status::INVALID_FIELD)?;
    if command.cdw10.get() & SAVE != 0 {
        return Err(Status::FEATURE_NOT_SAVEABLE);
    }
    if matches!(feature, fid::RESERVATION_NOTIFICATION_MASK | fid::RESERVATION_PERSISTENCE) {
        return set_for_namespace(controller, command);
    }
    let mut state = controller.state();
    match feature {
        fid::VOLATILE_WRITE_CACHE => {
            controller.write_through.store(value & 1 == 0, Ordering::Relaxed);
            if value & 1 == 0 {
                return Ok(Reply::AfterFlush);
            }
        }
        fid::NUMBER_OF_QUEUES => {
            let [a, b, c, d] = command.cdw11.to_bytes();
            let wanted = u16::from_le_bytes([a, b]).max(u16::from_le_bytes([c, d]));
            let wanted = wanted.checked_add(1).ok_or(Status::INVALID_FIELD)?;
            if state.has_io_queues() {
                return Err(Status::COMMAND_SEQUENCE_ERROR);
            }
            // The first answer holds until a reset.
            let most = controller.max_io_queues();
            let granted = *state.granted_queues.get_or_insert(wanted.min(most));
            return Ok(Reply::Value(queue_counts(granted).into()));
        }
        fid::ASYNC_EVENTS if value & !(notices(controller) | HEALTH_WARNINGS) != 0 => {
            return Err(Status::INVALID_FIELD);
        }
        fid::ASYNC_EVENTS => state.events.enabled = value,
        fid::KEEP_ALIVE_TIMER => state.keep_alive_ms = value,
        fid::HOST_BEHAVIOR if data.len() != 512 => return Err(Status::DATA_SGL_LENGTH_INVALID),
        // Its other fields allow what this controller never does.
        fid::HOST_BEHAVIOR => {
            let mut fields = [0; LBAFEE + 1];
            data.read_at(0, &mut fields);
            state.retry_delays = fields[ACRE] == 1;
            state.extended_formats = fields[LBAFEE] == 1;
        }
        fid::HOST_IDENTIFIER => return Err(Status::COMMAND_SEQUENCE_ERROR),
        _ if value == default_value(controller, feature, command) => {}
        _ => return Err(Status::FEATURE_NOT_CHANGEABLE),
    }
    Ok(Reply::Value(0))
}

fn get_for_namespace(
    controller: &Controller,
    command: &Command,
    select: u32,
) -> Result<Reply, Status> {
    const NAMESPACE_SPECIFIC: u64 = 1 << 1;
    let nsid = command.nsid.get();
    Ok(Reply::Value(match (select, command.cdw10.to_bytes()[0]) {
        (CAPABILITIES, _) => CHANGEABLE | NAMESPACE_SPECIFIC,
        (4.., _) => return Err(Status::INVALID_FIELD),
        (CURRENT, fid::RESERVATION_PERSISTENCE) => {
            reservable(controller, nsid)?.policy().reservations.persist.into()
        }
        (CURRENT, _) => {
            reservable(controller, nsid)?;
            controller.state().events.notification_masks.get(&nsid).map_or(0, |&mask| mask.into())
        }
        _ => 0,
    }))
}

fn set_for_namespace(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    const KINDS_OF_NOTIFICATION: u32 = 0b1110;
    let nsid = command.nsid.get();
    let value = command.cdw11.get();
    if command.cdw10.to_bytes()[0] == fid::RESERVATION_PERSISTENCE {
        let change = Change::persistence(value & 1 != 0);
        return Ok(Reply::AfterChange(reservable(controller, nsid)?, change));
    }
    let namespaces = match nsid {
        Command::ALL_NAMESPACES => controller.namespaces_above(0, usize::MAX),
        _ => vec![reservable(controller, nsid)?],
    };
    let masks = namespaces.iter().map(|namespace| (namespace.nsid, value & KINDS_OF_NOTIFICATION));
    controller.state().events.notification_masks.extend(masks);
    Ok(Reply::Value(0))
}

/// A namespace that offers reservations, on a path that works.
fn reservable(controller: &Controller, nsid: u32) -> Result<Arc<Namespace>, Status> {
    let namespace = controller.namespace(nsid).filter(|one| one.reservations.is_some());
    let namespace = namespace.ok_or(Status::INVALID_FIELD)?;
    controller.path_to(&namespace).map(|()| namespace)
}

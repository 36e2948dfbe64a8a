//! Property Get and Set: enabling, resetting and shutting down a controller.

use std::mem;
use std::sync::atomic::Ordering;

use longbus_wire::fabrics::{cc, property};
use longbus_wire::opcode::{admin, fctype};
use longbus_wire::{Command, Status};

use super::{Admin, Reply};
use crate::model::{Controller, Outcome, Shutdown};
use crate::queue::Queue;
use crate::request::Step;

/// The fields of CC that choose a command set, page size and arbitration. We have only the first
/// of each.
const CC_CHOICES: u32 = 0x3ff0;

/// The property that a command names, if it has that property's size.
fn offset(command: &Command) -> Result<u32, Status> {
    let offset = command.cdw11.get();
    let right_size = command.cdw10.get() & 7 == u32::from(offset == property::CAP);
    right_size.then_some(offset).ok_or(Status::INVALID_FIELD)
}

pub(super) fn get(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    let registers = controller.registers();
    Ok(Reply::Value(match offset(command)? {
        property::CAP => registers.cap,
        property::VS => registers.vs.into(),
        property::CC => registers.cc.into(),
        property::CSTS => registers.csts.into(),
        property::CRTO => registers.crto.into(),
        _ => return Err(Status::INVALID_FIELD),
    }))
}

impl Admin<'_> {
    pub(super) fn set_property(&mut self, controller: &Controller) -> Result<Reply, Status> {
        let command = &self.slot().command;
        if offset(command)? != property::CC {
            return Err(Status::INVALID_FIELD);
        }
        let new = command.cdw12.get();
        let old = mem::replace(&mut controller.state().cc, new);
        if new & !old & cc::ENABLE != 0 {
            let mut state = controller.state();
            state.fatal = new & CC_CHOICES != 0;
            state.shutdown = Shutdown::None;
        }
        // A reset deletes the I/O queues (NVMe Base 2.1, section 3.7.2).
        if old & !new & cc::ENABLE != 0 {
            controller.reset();
            controller.close_queues(self.shared, 1, None);
            self.was_reset = true;
        }
        if new & cc::SHUTDOWN != 0 && old & cc::SHUTDOWN == 0 {
            controller.state().shutdown = Shutdown::Flushing;
            // The flush must come after the last write that can be acknowledged.
            let closed =
                self.requests.await_others(self.id, &self.shared.groups[self.group].mailbox);
            controller.close_queues(self.shared, 1, Some(&closed));
            self.requests[self.id].plan.step = Step::FlushAll;
            return Ok(Reply::Later);
        }
        Ok(Reply::Value(0))
    }
}

/// Finishes a command that has flushed every namespace, or failed to.
pub(crate) fn after_flush(queue: &Queue, command: &Command, outcome: Outcome) -> Outcome {
    let Some(controller) = queue.controller().filter(|_| queue.qid == 0) else { return outcome };
    if command.opcode == admin::SET_FEATURES && outcome.is_err() {
        controller.write_through.store(false, Ordering::Relaxed);
    }
    if command.fctype() != Some(fctype::PROPERTY_SET) {
        return outcome;
    }
    // The property was set either way. A shutdown that could not flush never completes.
    let mut state = controller.state();
    if state.shutdown == Shutdown::Flushing {
        match outcome {
            Ok(()) => state.shutdown = Shutdown::Complete,
            Err(_) => state.fatal = true,
        }
    }
    Ok(())
}

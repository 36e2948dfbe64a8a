//! Fabrics and admin commands. They run on the thread of their queue, and may lock and allocate.

mod abort;
mod authenticate;
mod connect;
mod discovery;
mod events;
mod features;
mod identify;
mod log;
mod property;

use std::sync::Arc;

use longbus_wire::opcode::{admin, fctype};
use longbus_wire::{Direction, Status};

pub(crate) use self::authenticate::Proof;
use crate::group::{Core, Step};
use crate::model::Namespace;
use crate::model::reservation::Change;
use crate::transport::RequestId;

/// The admin commands that we implement.
const COMMANDS: [u8; 7] = [
    admin::ABORT,
    admin::GET_LOG_PAGE,
    admin::IDENTIFY,
    admin::SET_FEATURES,
    admin::GET_FEATURES,
    admin::ASYNC_EVENT_REQUEST,
    admin::KEEP_ALIVE,
];

/// What a command that did not fail comes to.
enum Reply {
    /// Its result dwords.
    Value(u64),
    /// Its data. Any more that the host made room for is zeros.
    Data(Vec<u8>),
    /// It succeeds once every namespace has been flushed.
    AfterFlush,
    /// It ends as this change to a namespace's reservations does.
    AfterChange(Arc<Namespace>, Change),
    /// A handler makes it.
    Handler,
    /// It has been put where it waits.
    Later,
}

impl Core {
    pub(crate) fn execute_admin(&mut self, id: RequestId) {
        let reply = self.dispatch(id);
        let slot = &mut self.slots[id];
        let to_host = slot.command.direction(slot.len) == Direction::ControllerToHost;
        if to_host {
            slot.data.zero();
        }
        let outcome = match reply {
            Ok(Reply::Value(value)) => {
                slot.completion.result.set(value);
                Ok(())
            }
            Ok(Reply::Data(data)) if to_host && data.len() <= slot.data.len() => {
                slot.data.write_at(0, &data);
                Ok(())
            }
            Ok(Reply::Data(_)) => Err(Status::DATA_SGL_LENGTH_INVALID),
            Ok(Reply::AfterFlush) => {
                slot.step = Step::FlushAll;
                return self.execute(id);
            }
            Ok(Reply::AfterChange(namespace, change)) => {
                match self.change_reservations(id, namespace, change) {
                    Ok(()) => return,
                    refused => refused,
                }
            }
            Ok(Reply::Handler) => return self.execute(id),
            Ok(Reply::Later) => return,
            Err(status) => Err(status),
        };
        self.complete(id, outcome);
    }

    fn dispatch(&mut self, id: RequestId) -> Result<Reply, Status> {
        let slot = &self.slots[id];
        let (command, len, queue) = (slot.command, slot.len, self.queue(slot.queue));
        if command.fctype() == Some(fctype::CONNECT) {
            return self.connect(id);
        }
        let controller = queue.controller.clone().ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        match command.fctype() {
            Some(fctype::PROPERTY_GET) if queue.qid == 0 => {
                return property::get(&controller, &command);
            }
            Some(fctype::PROPERTY_SET) if queue.qid == 0 => {
                return self.set_property(id, &controller);
            }
            Some(fctype::AUTHENTICATION_SEND) => return self.authentication_send(id, &controller),
            Some(fctype::AUTHENTICATION_RECEIVE) => return self.authentication_receive(id),
            Some(_) => return Err(Status::INVALID_OPCODE),
            // A host may keep a controller alive that it has not enabled.
            None if command.opcode == admin::KEEP_ALIVE => return Ok(Reply::Value(0)),
            None if !controller.state().is_running() => return Err(Status::COMMAND_SEQUENCE_ERROR),
            None => {}
        }
        match command.opcode {
            admin::IDENTIFY => identify::identify(&self.shared, &controller, &command),
            admin::GET_LOG_PAGE => log::get(&self.shared, &controller, queue, &command, len),
            admin::GET_FEATURES => features::get(&controller, &command),
            admin::SET_FEATURES => features::set(&controller, &command, &slot.data),
            admin::ASYNC_EVENT_REQUEST => self.await_event(id),
            admin::ABORT if !controller.subsystem.is_discovery() => self.abort(id, &controller),
            _ => self.find_handler(id).map(|()| Reply::Handler),
        }
    }
}

/// Whether the core executes an admin opcode itself.
pub(crate) fn is_own(opcode: u8) -> bool {
    COMMANDS.contains(&opcode)
}

//! Commands that the library's user executes.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::mem;
use std::sync::Arc;

use longbus_memory::Buffers;
use longbus_reactor::Mailbox;
use longbus_wire::{Command, Direction, Status, opcode};

use super::{Core, Message, Outcome, Stage, Step};
use crate::Error;
use crate::model::Need;
use crate::transport::RequestId;

/// Executes commands in the core's place.
pub trait Handler: Debug + Send + Sync {
    /// Takes a command, on an I/O thread: it must not wait. Any thread may end the call later.
    fn handle(&self, call: Call);
}

/// The handlers of a namespace or subsystem, by opcode.
#[derive(Clone, Debug, Default)]
pub struct Handlers {
    /// By whether the opcode is an admin one, and the opcode. With it, whether it changes blocks.
    all: BTreeMap<(bool, u8), (Arc<dyn Handler>, bool)>,
}

impl Handlers {
    /// Handles an I/O opcode of a namespace, in place of any command of the core. Reservations,
    /// ANA and write protection still apply, to a read or to one that `changes_blocks`.
    pub fn io(
        &mut self,
        opcode: u8,
        changes_blocks: bool,
        handler: Arc<dyn Handler>,
    ) -> Result<(), Error> {
        self.insert(false, opcode, changes_blocks, handler)
    }

    /// Handles an admin opcode that the core lacks: for a namespace, the commands that name it.
    pub fn admin(
        &mut self,
        opcode: u8,
        changes_blocks: bool,
        handler: Arc<dyn Handler>,
    ) -> Result<(), Error> {
        self.insert(true, opcode, changes_blocks, handler)
    }

    fn insert(
        &mut self,
        admin: bool,
        code: u8,
        changes: bool,
        handler: Arc<dyn Handler>,
    ) -> Result<(), Error> {
        let (kind, own) = match admin {
            true => ("admin", crate::admin::is_own(code)),
            false => ("I/O", super::nvm::is_reservation(code)),
        };
        if own || code == opcode::FABRICS {
            return Err(Error::Invalid(format!(
                "{kind} opcode {code:#04x} is always the target's own; leave it out"
            )));
        }
        self.all.insert((admin, code), (handler, changes));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether each is an admin opcode, the opcode, and whether it changes blocks.
    pub(crate) fn opcodes(&self) -> impl Iterator<Item = (bool, u8, bool)> {
        self.all.iter().map(|(&(admin, opcode), &(_, changes))| (admin, opcode, changes))
    }

    /// `None` if there is no such handler; else whether it changes blocks.
    pub(crate) fn changes(&self, admin: bool, opcode: u8) -> Option<bool> {
        self.all.get(&(admin, opcode)).map(|&(_, changes)| changes)
    }
}

/// A command with its data. Dropping it fails the command with an internal error.
#[derive(Debug)]
pub struct Call {
    command: Command,
    data: Buffers,
    result: Result<u64, Status>,
    id: RequestId,
    mailbox: Reply,
}

struct Reply(Mailbox<Message>);

impl Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reply")
    }
}

impl Call {
    /// The command, as the host sent it.
    pub fn command(&self) -> &Command {
        &self.command
    }

    /// The length of its data, whose direction the opcode gives.
    pub fn data_bytes(&self) -> usize {
        self.data.len()
    }

    /// Fills `bytes` from the host's data at `offset`. Panics if they pass its end.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) {
        self.data.read_at(offset, bytes);
    }

    /// Puts `bytes` at `offset` in the data for the host, which starts as zeros. Panics if they
    /// pass its end.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        self.data.write_at(offset, bytes);
    }

    /// Ends the command with its result dwords, or with a status.
    pub fn complete(mut self, result: Result<u64, Status>) {
        self.result = result;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.mailbox.0.send(Message::Handled(self.id, mem::take(&mut self.data), self.result));
    }
}

impl Core {
    /// Binds a command that the core lacks to the namespace or subsystem that handles it.
    #[cold]
    pub(crate) fn find_handler(&mut self, id: RequestId) -> Outcome {
        let (command, queue) = (self.slots[id].command, self.queue(self.slots[id].queue));
        let (admin, controller) = (queue.qid == 0, queue.controller.clone());
        let controller = controller.ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        let namespace = controller.namespace(command.nsid.get());
        let own = namespace.and_then(|it| Some((it.handlers.changes(admin, command.opcode)?, it)));
        match own {
            Some((true, namespace)) if namespace.info.read_only => {
                return Err(Status::NAMESPACE_WRITE_PROTECTED);
            }
            Some((changes, namespace)) => {
                self.bind(id, namespace.nsid, if changes { Need::Write } else { Need::Read })?;
                self.slots[id].step = Step::Handler { changes };
            }
            None if admin
                && controller.subsystem.handlers.changes(true, command.opcode).is_some() =>
            {
                self.slots[id].step = Step::Handler { changes: false };
            }
            None => return Err(Status::INVALID_OPCODE),
        }
        Ok(())
    }

    pub(super) fn call_handler(&mut self, id: RequestId, changes: bool) {
        let slot = &mut self.slots[id];
        let (queue, view) =
            (&self.queues[slot.queue.index as usize], slot.view.map(|key| &self.views[key]));
        // Which blocks it changes is not known.
        slot.changing = if changes { 0..u64::MAX } else { 0..0 };
        if changes && view.is_some_and(|view| view.is_fenced(slot.changing.clone(), false)) {
            return self.block(id);
        }
        let subsystem = queue.controller.as_ref().map(|controller| &controller.subsystem.handlers);
        let handlers = view.map(|view| &view.namespace.handlers).or(subsystem);
        let Some((handler, _)) =
            handlers.and_then(|it| it.all.get(&(queue.qid == 0, slot.command.opcode)))
        else {
            return self.complete(id, Err(Status::INVALID_OPCODE));
        };
        if slot.command.direction(slot.len) == Direction::ControllerToHost {
            slot.data.zero();
        }
        (slot.stage, slot.started) = (Stage::Executing, true);
        let (data, mailbox) =
            (mem::take(&mut slot.data), Reply(self.shared.groups[self.index].mailbox.clone()));
        handler.handle(Call {
            command: slot.command,
            data,
            result: Err(Status::INTERNAL_ERROR),
            id,
            mailbox,
        });
    }

    pub(super) fn handled(&mut self, id: RequestId, data: Buffers, result: Result<u64, Status>) {
        let open = self.queue(self.slots[id].queue).is_open();
        let slot = &mut self.slots[id];
        (slot.data, slot.stage) = (data, Stage::Received);
        slot.completion.result.set(result.unwrap_or(0));
        match result {
            _ if !open => self.free(id),
            Ok(_) if slot.durable => {
                slot.step = Step::Flush;
                self.execute(id);
            }
            _ => self.complete(id, result.map(drop)),
        }
    }
}

//! Commands that the library's user executes.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::mem;
use std::sync::Arc;

use longbus_memory::Buffers;
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::{Command, Status, opcode};

use crate::Error;

/// The admin commands that the core executes. No handler takes their place.
pub(crate) const ADMIN_COMMANDS: [u8; 7] = [
    admin::ABORT,
    admin::GET_LOG_PAGE,
    admin::IDENTIFY,
    admin::SET_FEATURES,
    admin::GET_FEATURES,
    admin::ASYNC_EVENT_REQUEST,
    admin::KEEP_ALIVE,
];
/// Likewise, of the I/O commands.
pub(crate) const RESERVATION_COMMANDS: [u8; 4] = [
    nvm::RESERVATION_REGISTER,
    nvm::RESERVATION_REPORT,
    nvm::RESERVATION_ACQUIRE,
    nvm::RESERVATION_RELEASE,
];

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
            true => ("admin", ADMIN_COMMANDS.contains(&code)),
            false => ("I/O", RESERVATION_COMMANDS.contains(&code)),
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

    pub(crate) fn get(&self, admin: bool, opcode: u8) -> Option<&Arc<dyn Handler>> {
        self.all.get(&(admin, opcode)).map(|(handler, _)| handler)
    }

    /// `None` if there is no such handler; else whether it changes blocks.
    pub(crate) fn changes(&self, admin: bool, opcode: u8) -> Option<bool> {
        self.all.get(&(admin, opcode)).map(|&(_, changes)| changes)
    }
}

/// A command with its data. Dropping it fails the command with an internal error.
pub struct Call {
    command: Command,
    data: Buffers,
    result: Result<u64, Status>,
    reply: Box<Reply>,
}

/// Takes a call's buffers and result back to its poll group.
type Reply = dyn Fn(Buffers, Result<u64, Status>) + Send + Sync;

impl Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("command", &self.command).finish_non_exhaustive()
    }
}

impl Call {
    pub(crate) fn new(
        command: Command,
        data: Buffers,
        reply: impl Fn(Buffers, Result<u64, Status>) + Send + Sync + 'static,
    ) -> Self {
        Self { command, data, result: Err(Status::INTERNAL_ERROR), reply: Box::new(reply) }
    }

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
        (self.reply)(mem::take(&mut self.data), self.result);
    }
}

//! The core, as raw hosts see it over NVMe/TCP, in virtual time.

mod connect;
mod control;
mod controller;
mod copy;
mod disks;
mod features;
mod handlers;
mod identify;
mod logs;
mod protection;

use std::sync::Arc;

use longbus_block::Backend;
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, NQN, Queue, Rig, Ticket};
use longbus_target::NamespaceOptions;
use longbus_wire::Command;
use longbus_wire::opcode::admin;

fn rig() -> Rig {
    Rig::new(Tcp::default())
}

fn add_disk(rig: &Rig, disk: Arc<dyn Backend>) -> u32 {
    rig.target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap()
}

fn await_event(rig: &mut Rig, queue: Queue) -> Ticket {
    rig.submit(queue, Command::new(admin::ASYNC_EVENT_REQUEST, 0), Data::None)
}

fn keep_alive() -> Command {
    Command::new(admin::KEEP_ALIVE, 0)
}

fn on(nsid: u32, mut command: Command) -> Command {
    command.nsid.set(nsid);
    command
}

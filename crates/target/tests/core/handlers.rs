//! Commands that the library's user executes.

use std::sync::{Arc, Mutex};

use longbus_block::NullDisk;
use longbus_conformance::{Data, Identity, NQN, Rig};
use longbus_target::{Call, Handler, Handlers, NamespaceOptions, SubsystemOptions};
use longbus_wire::log::{Effects, lid};
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::{Command, Status};

use crate::rig;

/// Keeps its calls for the test to end.
#[derive(Debug, Default)]
struct Desk(Mutex<Vec<Call>>);

impl Handler for Desk {
    fn handle(&self, call: Call) {
        self.0.lock().unwrap().push(call);
    }
}

impl Desk {
    fn next(&self, rig: &mut Rig) -> Call {
        rig.until(|_| !self.0.lock().unwrap().is_empty());
        self.0.lock().unwrap().remove(0)
    }
}

fn handled_namespace(rig: &Rig) -> Arc<Desk> {
    let (desk, mut options) = (Arc::new(Desk::default()), NamespaceOptions::default());
    options.handlers.io(0x81, true, desk.clone()).unwrap();
    options.handlers.io(nvm::READ, false, desk.clone()).unwrap();
    options.handlers.admin(0xc2, false, desk.clone()).unwrap();
    rig.target
        .add_namespace(NQN, Arc::new(NullDisk::new(1 << 20, 512).unwrap()), &options)
        .unwrap();
    desk
}

#[test]
fn a_namespace_s_handlers_get_its_commands_and_their_data() {
    let mut rig = rig();
    let (desk, host) = (handled_namespace(&rig), rig.host());
    let vendor = rig.submit(host.io, Command::new(0x81, 2), Data::Out(b"from the host".to_vec()));
    let (call, mut got) = (desk.next(&mut rig), [0; 13]);
    call.read_at(0, &mut got);
    assert_eq!((call.command().opcode, call.data_bytes(), &got), (0x81, 13, b"from the host"));
    call.complete(Ok(42));
    assert_eq!(rig.wait(vendor).ok().result(), 42);

    for (queue, command) in
        [(host.io, Command::blocks(nvm::READ, 2, 0, 0)), (host.admin, Command::new(0xc2, 2))]
    {
        let read = rig.submit(queue, command, Data::In(512));
        let mut call = desk.next(&mut rig);
        call.write_at(510, b"hi");
        call.complete(Ok(0));
        assert_eq!(rig.wait(read).ok().data, [&[0; 510][..], b"hi"].concat());
    }
    let dropped = rig.submit(host.io, Command::new(0x81, 2), Data::None);
    drop(desk.next(&mut rig));
    assert_eq!(rig.wait(dropped).status(), Status::INTERNAL_ERROR);

    assert_eq!(rig.status(host.io, Command::new(0x81, 1)), Status::INVALID_OPCODE);
    assert_eq!(rig.status(host.io, Command::new(0x85, 2)), Status::INVALID_OPCODE);
    let effects: Effects = rig.log(host.admin, lid::EFFECTS, 0);
    assert_eq!([effects.iocs[0x81], effects.acs[0xc2], effects.iocs[0x85]], [3, 1, 0]);
}

#[test]
fn a_removal_waits_for_the_handler() {
    let mut rig = rig();
    let (desk, host) = (handled_namespace(&rig), rig.host());
    let vendor = rig.submit(host.io, Command::new(0x81, 2), Data::None);
    let call = desk.next(&mut rig);
    let removal = rig.start(|target| target.remove_namespace(NQN, 2));
    rig.until(|rig| rig.target.subsystems()[0].namespaces.len() == 1);
    rig.settle();
    assert!(!removal.is_finished());
    call.complete(Ok(0));
    rig.join(removal).unwrap();
    rig.wait(vendor).ok();
}

#[test]
fn a_subsystem_handles_admin_opcodes_that_are_not_the_core_s() {
    let (mut rig, desk, mut options) =
        (rig(), Arc::new(Desk::default()), SubsystemOptions::default());
    assert!(Handlers::default().admin(admin::IDENTIFY, false, desk.clone()).is_err());
    assert!(Handlers::default().io(nvm::RESERVATION_ACQUIRE, false, desk.clone()).is_err());
    options.allow_any_host = true;
    options.handlers.admin(0xc0, false, desk.clone()).unwrap();
    rig.target.add_subsystem("nqn.other", &options).unwrap();
    rig.target.add_listener("nqn.other", &rig.address).unwrap();
    let host = rig.host_as(Identity::new("nqn.other", "nqn.host"));
    let vendor = rig.submit(host.admin, Command::new(0xc0, 0), Data::None);
    desk.next(&mut rig).complete(Err(Status::INVALID_FIELD));
    assert_eq!(rig.wait(vendor).status(), Status::INVALID_FIELD);
}

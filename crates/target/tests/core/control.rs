//! Control calls, and what hosts see of them.

mod absent;
pub mod change;
mod scale;
mod shutdown;

use std::net::TcpListener;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::{Backend, OpKind};
use longbus_conformance::{Data, HOST_NQN, Identity, Model, NQN, Rig, blocks, flush};
use longbus_target::{Error, NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::identify::cns;
use longbus_wire::log::lid;
use longbus_wire::opcode::nvm;
use longbus_wire::{Address, Status};
use serde_json::Value;

use crate::{add_disk, rig};

const OTHER: &str = "nqn.2026-12.org.example:other";

/// How many subsystems discovery shows a host, besides itself.
fn discovered(rig: &mut Rig, host: &str) -> u64 {
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, host));
    rig.log::<[u64; 2]>(admin, lid::DISCOVERY, 0)[1] - 1
}

#[test]
fn the_allow_list_decides_who_connects_and_who_discovers() {
    let mut rig = rig();
    let (friend, stranger) = (rig.host(), rig.host_as(Identity::new(NQN, OTHER)));
    rig.target.add_host(NQN, HOST_NQN).unwrap();
    rig.control(|target| target.allow_any_host(NQN, false)).unwrap();
    rig.await_close(stranger.io);
    rig.result(friend.io, flush());
    assert_eq!(rig.connect(Identity::new(NQN, OTHER)).1.status(), Status::CONNECT_INVALID_HOST);
    assert_eq!([HOST_NQN, OTHER].map(|host| discovered(&mut rig, host)), [1, 0]);
}

#[test]
fn a_call_that_takes_access_away_returns_when_nothing_is_in_flight() {
    type Call = fn(&Target, &Address) -> Result<(), Error>;
    let calls: [Call; 5] = [
        |target, _| target.remove_host(NQN, HOST_NQN),
        |target, at| target.remove_listener(NQN, at),
        |target, at| target.stop_listening(at),
        |target, _| target.remove_subsystem(NQN),
        |target, _| target.destroy_transport("tcp"),
    ];
    for call in calls {
        let mut rig = rig();
        rig.target.add_host(NQN, HOST_NQN).unwrap();
        rig.target.allow_any_host(NQN, false).unwrap();
        let (host, at) = (rig.host(), rig.address.clone());
        rig.disk.set(|it| it.stall = true);
        rig.start_write(host.io, 0, &[1; 512]);
        rig.until(|rig| rig.disk.stalled() == 1);
        let running = rig.start(move |target| call(target, &at));
        rig.await_close(host.io);
        rig.await_close(host.admin);
        rig.settle();
        assert!(!running.is_finished());
        rig.disk.resume();
        rig.join(running).unwrap();
        if !rig.target.listeners().is_empty() {
            assert!(!rig.connect(Identity::default()).1.status().is_success());
            assert_eq!(discovered(&mut rig, HOST_NQN), 0);
        }
    }
}

#[test]
fn removing_a_namespace_finishes_what_has_started_refuses_the_rest_and_flushes() {
    let mut rig = rig();
    let (host, slow) = (rig.host(), rig.host());
    rig.disk.set(|it| it.stall = true);
    rig.stall(slow.io, true);
    let (started, late) =
        (rig.start_write(host.io, 0, &[1; 512]), rig.start_write(slow.io, 512, &[2; 512]));
    rig.until(|rig| rig.disk.stalled() == 1 && rig.total(|group| group.requests) == 2);
    let removal = rig.start(|target| target.remove_namespace(NQN, 1));
    // Both queues are on one group, which has heard once it refuses a command for that reason.
    let beyond = blocks(nvm::WRITE_ZEROES, 1 << 30, 512);
    while rig.status(host.io, beyond) != Status::INVALID_NAMESPACE {}
    assert!(!removal.is_finished());
    rig.disk.resume();
    rig.wait(started);
    rig.join(removal).unwrap();
    assert_eq!(Arc::strong_count(&rig.disk), 1, "the disk is still open");
    rig.stall(slow.io, false);
    assert_eq!(rig.wait(late).status(), Status::INVALID_NAMESPACE);
    assert_eq!(rig.disk.durable(0..1024), [[1; 512], [0; 512]].as_flattened());

    assert_eq!(add_disk(&rig, Model::new(512)), 1);
    rig.identify::<[u8; 8]>(host.admin, cns::NAMESPACE, 1);
    assert_eq!(rig.read(host.io, 0, 512), [0; 512]);
}

#[test]
fn subsystems_share_a_listener_and_nothing_else() {
    let (mut rig, disk) = (rig(), Model::new(512));
    rig.target.add_subsystem(OTHER, &SubsystemOptions::default()).unwrap();
    rig.target.add_host(OTHER, HOST_NQN).unwrap();
    rig.target.add_namespace(OTHER, disk.clone(), &NamespaceOptions::default()).unwrap();
    let refused = rig.connect(Identity::new(OTHER, HOST_NQN)).1.status();
    assert_eq!(refused, Status::CONNECT_INVALID_PARAMETERS);
    rig.target.add_listener(OTHER, &rig.address).unwrap();
    let (first, second) = (rig.host(), rig.host_as(Identity::new(OTHER, HOST_NQN)));
    rig.write(second.io, 0, &[2; 512]);
    assert_eq!([rig.read(first.io, 0, 512), disk.contents(0..512)], [[0; 512], [2; 512]]);
    rig.control(|target| target.remove_subsystem(NQN)).unwrap();
    assert_eq!(rig.read(second.io, 0, 512), [2; 512]);
}

#[test]
fn a_stopped_listener_frees_its_port() {
    let mut rig = rig();
    let at = rig.target.listen(&"tcp://127.0.42.1:0".parse().unwrap(), &Value::Null).unwrap();
    let socket = at.socket;
    assert!(TcpListener::bind(socket).is_err());
    rig.control(move |target| target.stop_listening(&at)).unwrap();
    TcpListener::bind(socket).unwrap();
}

#[test]
fn shutdown_gives_up_on_a_stalled_host_and_reports_a_failed_flush() {
    let mut rig = rig();
    let host = rig.host();
    rig.stall(host.io, true);
    rig.submit(host.io, blocks(nvm::WRITE, 0, 512), Data::Out(vec![1; 512]));
    rig.until(|rig| rig.total(|group| group.requests) == 1);
    rig.disk.set(|it| it.fail = Some((OpKind::Flush, longbus_block::Error::Os(5))));
    let stopping = rig.start(|target| target.shutdown());
    let stopped = (0..25).any(|_| {
        std::thread::sleep(Duration::from_millis(20));
        rig.advance(Duration::from_secs(1));
        rig.is_closed(host.admin)
    });
    assert!(stopped);
    assert!(matches!(rig.join(stopping), Err(Error::Flush { .. })));
}

#[test]
fn bad_calls_say_what_is_wrong() {
    let rig = rig();
    let (target, plain) = (&rig.target, SubsystemOptions::default());
    let namespace = |change: &dyn Fn(&mut NamespaceOptions)| {
        let mut options = NamespaceOptions::default();
        change(&mut options);
        target.add_namespace(NQN, Model::new(512), &options).map(drop)
    };
    let start = |change: fn(&mut Options)| {
        let mut options = Options::default();
        change(&mut options);
        Target::manual(&options, NonZero::<usize>::MIN).map(drop)
    };
    let mut long_serial = plain.clone();
    long_serial.serial = Some("s".repeat(21));
    let listen = |text: &str| target.listen(&text.parse().unwrap(), &Value::Null).map(drop);
    for (result, expected) in [
        (target.add_subsystem(NQN, &plain), "already a subsystem"),
        (target.add_subsystem(DISCOVERY_NQN, &plain), "already a subsystem"),
        (target.add_subsystem(&"n".repeat(224), &plain), "longer than 223"),
        (target.add_subsystem("nqn.\n", &plain), "control character"),
        (target.add_subsystem(OTHER, &long_serial), "up to 20"),
        (target.remove_subsystem(OTHER), "no subsystem"),
        (target.add_host(NQN, ""), "is empty"),
        (target.remove_host(NQN, OTHER), "no host"),
        (target.add_listener(NQN, &rig.address), "already a listener"),
        (target.remove_namespace(NQN, 2), "no namespace 2"),
        (namespace(&|it| it.nsid = Some(1)), "already a namespace 1"),
        (namespace(&|it| it.nsid = Some(4097)), "from 1 to 4096"),
        (namespace(&|it| it.eui64 = Some([0; 8])), "must not be zero"),
        (namespace(&|it| it.uuid = Some(rig.disk.info().uuid)), "give each its own"),
        (target.register_transport(longbus_tcp::Tcp), "already a kind of transport"),
        (target.create_transport("TCP", &Value::Null), "already a transport"),
        (listen("pigeon://127.0.0.1:1"), "use one of: tcp"),
        (listen(&rig.address.to_string()), "already a listener"),
        (start(|it| it.max_transfer_bytes = 12_288), "power of two"),
        (start(|it| it.pool_bytes = 4096), "must hold one transfer"),
    ] {
        let text = result.unwrap_err().to_string();
        assert!(text.contains(expected), "{text}");
    }
}

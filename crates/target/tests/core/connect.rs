//! Who may connect, and what a peer can do before it has.

use std::collections::BTreeSet;

use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, HOST_NQN, Identity, Model, NQN, Rig, blocks, flush};
use longbus_target::auth::{Hash, tls};
use longbus_target::{HostKeys, NamespaceOptions, Target};
use longbus_wire::fabrics::{Connect, DISCOVERY_NQN, cc, property, property_get};
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Status, identify};
use serde_json::Value;

use crate::rig;

#[test]
fn a_refusal_points_to_the_bad_parameter() {
    let mut rig = rig();
    let (fresh, joining) = (Identity::default(), rig.host().identity.queue(2));
    let with = |mut identity: Identity, change: fn(&mut Identity)| {
        change(&mut identity);
        identity
    };
    let (invalid, in_data) = (Status::CONNECT_INVALID_PARAMETERS, 1 << 16);
    for (identity, status, offset) in [
        (with(fresh, |it| it.connect.recfmt.set(1)), Status::CONNECT_INCOMPATIBLE_FORMAT, 0),
        (with(fresh, |it| it.connect.sqsize.set(0)), invalid, 44),
        (with(fresh, |it| it.connect.sqsize.set(256)), invalid, 44),
        (with(fresh, |it| it.data.cntlid.set(1)), invalid, in_data | 16),
        (Identity::new("nqn.2026-12.org.example:other", HOST_NQN), invalid, in_data | 256),
        (with(fresh, |it| it.data.hostnqn.fill(b'a')), invalid, in_data | 512),
        (with(joining, |it| it.data.cntlid.set(99)), invalid, in_data | 16),
        (with(joining, |it| it.data.hostid[0] ^= 1), invalid, in_data | 16),
        (with(joining, |it| it.data.hostnqn[0] = b'x'), invalid, in_data | 16),
        (joining.queue(129), invalid, 42),
    ] {
        let (_, reply) = rig.connect(identity);
        assert_eq!((reply.status(), reply.result()), (status, offset), "{:?}", identity.connect);
    }
}

#[test]
fn no_control_call_takes_an_empty_host_name() {
    let rig = rig();
    let nameless = BTreeSet::from([String::new()]);
    let mut masked = NamespaceOptions::default();
    masked.hosts = Some(nameless.clone());
    for outcome in [
        rig.target.add_host(NQN, ""),
        rig.target.remove_host(NQN, ""),
        rig.target.bar_host(NQN, ""),
        rig.target.set_host_keys(NQN, "", HostKeys::default()),
        rig.target.set_namespace_hosts(NQN, 1, &nameless),
        rig.target.add_namespace(NQN, Model::new(512), &masked).map(drop),
    ] {
        assert!(outcome.unwrap_err().to_string().contains("is empty"));
    }
}

#[test]
fn a_plain_connection_of_a_host_with_only_a_tls_key_is_not_taken_over() {
    let mut rig = rig();
    let keyed = rig.host();
    let other = rig.host_as(Identity::numbered(2));
    let give_key = |target: &Target| {
        let mut keys = HostKeys::default();
        keys.tls = Some(tls::Key::generate(Hash::Sha256).unwrap());
        target.set_host_keys(NQN, HOST_NQN, keys).unwrap();
    };
    rig.hand_over_with(give_key, |_| {}).unwrap();
    rig.await_close(keyed.admin);
    rig.await_close(keyed.io);
    rig.result(other.io, flush());
}

#[test]
fn each_admin_queue_gets_a_new_controller() {
    let mut rig = rig();
    let first = rig.host();
    rig.hang_up(first.admin);
    rig.await_close(first.io);
    assert_eq!([first, rig.host(), rig.host()].map(|it| it.identity.data.cntlid.get()), [1, 2, 3]);
}

#[test]
fn commands_out_of_order_are_refused() {
    let mut rig = rig();
    let (queue, mut identity) = (rig.dial(), Identity::default());
    let out_of_order = Status::COMMAND_SEQUENCE_ERROR;
    assert_eq!(rig.status(queue, property_get(property::VS)), out_of_order);
    let data = Data::Out(identity.data.as_bytes().to_vec());
    let id = rig.call(queue, identity.connect.into(), data.clone()).ok().result();
    assert_eq!(rig.call(queue, identity.connect.into(), data).status(), out_of_order);

    identity.data.cntlid.set(id.try_into().unwrap());
    let command = identify::command(identify::cns::CONTROLLER, 0);
    assert_eq!(rig.call(queue, command, Data::In(4096)).status(), out_of_order);
    assert_eq!(rig.connect(identity.queue(1)).1.status(), out_of_order);
    rig.configure(queue, cc::ENABLE);
    let io = rig.io_queue(identity, 1);
    assert_eq!(rig.status(io, property_get(property::VS)), Status::INVALID_OPCODE);
}

#[test]
fn a_queue_identifier_that_stays_in_use_is_refused() {
    let mut rig = rig();
    let (host, queue) = (rig.host(), rig.dial());
    let Identity { connect, data } = host.identity.queue(1);
    let second = rig.submit(queue, connect.into(), Data::InCapsule(data.as_bytes().to_vec()));
    rig.advance(std::time::Duration::from_secs(3));
    assert_eq!(rig.wait(second).status(), Status::COMMAND_SEQUENCE_ERROR);
    rig.result(host.io, flush());
}

#[test]
fn a_discovery_controller_has_no_io_queue() {
    let (mut rig, mut identity) = (rig(), Identity::new(DISCOVERY_NQN, HOST_NQN));
    rig.controller(&mut identity);
    assert_eq!(rig.connect(identity.queue(1)).1.status(), Status::CONNECT_INVALID_PARAMETERS);
}

#[test]
fn an_io_queue_must_come_through_the_port_of_its_controller() {
    let mut rig = rig();
    let host = rig.host();
    rig.address = rig.target.listen(&"tcp://127.0.0.1:0".parse().unwrap(), &Value::Null).unwrap();
    rig.target.add_listener(NQN, &rig.address).unwrap();
    assert_eq!(rig.connect(host.identity.queue(2)).1.status(), Status::CONNECT_INVALID_PARAMETERS);
}

#[test]
fn flow_control_can_be_turned_off() {
    let (mut rig, mut identity) = (rig(), Identity::default());
    identity.connect.cattr = Connect::DISABLE_FLOW_CONTROL;
    assert_eq!(rig.connect(identity).1.ok().completion.sqhd, 0xffff);
    assert_eq!(rig.connect(Identity::default()).1.ok().completion.sqhd, 1);
}

#[test]
fn more_commands_than_a_queue_holds_end_only_that_queue() {
    let mut rig = rig();
    let mut host = rig.host();
    host.identity.connect.sqsize.set(3);
    let small = rig.io_queue(host.identity, 2);
    rig.disk.set(|it| it.stall = true);
    for _ in 0..5 {
        rig.submit(small, flush(), Data::None);
    }
    rig.await_close(small);
    rig.disk.resume();
    rig.result(host.io, flush());
}

#[test]
fn a_peer_that_has_not_connected_holds_no_transfer() {
    let mut rig = Rig::tight(Tcp::default());
    let peer = rig.dial();
    rig.stall(peer, true);
    let write = rig.submit(peer, blocks(nvm::WRITE, 0, 64 << 10), Data::Out(vec![0; 64 << 10]));
    let connect = rig.submit(peer, Identity::default().connect.into(), Data::Out(vec![0; 2048]));
    rig.settle();
    assert_eq!(rig.total(|group| group.buffers_held), 0);
    rig.stall(peer, false);
    assert_eq!(rig.wait(write).status(), Status::COMMAND_SEQUENCE_ERROR);
    assert_eq!(rig.wait(connect).status(), Status::DATA_SGL_LENGTH_INVALID);
}

#[test]
fn a_stalled_admin_queue_holds_one_share_whatever_namespaces_it_names() {
    let mut rig = Rig::with(Tcp::default(), |it| it.pool_bytes = 1 << 20);
    let admin = rig.host().admin;
    rig.stall(admin, true);
    for nsid in 1..30 {
        let command = Command::new(admin::SET_FEATURES, nsid);
        rig.submit(admin, command, Data::Out(vec![0; 128 << 10]));
    }
    rig.until(|rig| rig.total(|group| group.requests) == 29);
    assert_eq!(rig.total(|group| group.buffers_held), 32 / 4);
}

#[test]
fn connections_over_the_limit_are_closed() {
    let mut rig = Rig::with(Tcp::default(), |it| it.max_connections = 2);
    let (host, third) = (rig.host(), rig.dial());
    rig.await_close(third);
    assert_eq!(rig.statistics().iter().map(|it| it.queues).collect::<Vec<_>>(), [1, 1]);
    rig.hang_up(host.io);
    rig.until(|rig| rig.total(|group| group.queues) == 1);
    rig.io_queue(host.identity, 1);
}

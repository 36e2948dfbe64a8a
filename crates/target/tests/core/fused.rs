//! Fused Compare and Write. What depends on the transport is in the conformance suite.

use longbus_block::{Error, OpKind};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{DISK_BYTES, Data, Identity, Model, Queue, Rig, Ticket, fua, halves};
use longbus_wire::identify::{Controller, Namespace, cns};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use crate::{add_disk, keep_alive, on, rig, subsystem};

const PARTNER: Status = Status::FUSED_PARTNER_FAILED;

/// Expects zeros, and writes ones.
fn start(rig: &mut Rig, queue: Queue, pair: [Command; 2]) -> [Ticket; 2] {
    let data =
        |half: usize| vec![half.try_into().unwrap(); pair[half].block_count() as usize * 512];
    [0, 1].map(|half| rig.submit(queue, pair[half], Data::InCapsule(data(half))))
}

fn run(rig: &mut Rig, queue: Queue, pair: [Command; 2]) -> [Status; 2] {
    let pair = start(rig, queue, pair);
    rig.wait_pair(pair)
}

#[test]
fn a_bad_pair_gets_its_statuses_and_writes_nothing() {
    let mut rig = rig();
    let (host, [compare, write]) = (rig.host(), halves(0, 512));
    add_disk(&rig, Model::new(512));
    let id: Controller = rig.identify(host.admin, cns::CONTROLLER, 0);
    let namespace: Namespace = rig.identify(host.admin, cns::NAMESPACE, 1);
    let most = (usize::from(namespace.nacwu.get()) + 1) * 512;
    let as_opcode = |opcode, mut half: Command| {
        half.opcode = opcode;
        half
    };
    let invalid = [Status::INVALID_FIELD; 2];
    for (case, pair, expected) in [
        ("another block", [compare, halves(512, 512)[1]], invalid),
        ("another length", [compare, halves(0, 1024)[1]], invalid),
        ("another namespace", [compare, on(2, write)], invalid),
        ("two Compares", [compare, as_opcode(nvm::COMPARE, write)], invalid),
        ("two Writes", [as_opcode(nvm::WRITE, compare), write], [invalid[0], PARTNER]),
        ("too long", halves(0, most + 512), [Status::ATOMIC_WRITE_UNIT_EXCEEDED, PARTNER]),
        ("past the end", halves(DISK_BYTES, 512), [Status::LBA_OUT_OF_RANGE, PARTNER]),
        ("no namespace", [on(9, compare), on(9, write)], [Status::INVALID_NAMESPACE, PARTNER]),
    ] {
        assert_eq!(run(&mut rig, host.io, pair), expected, "{case}");
    }
    let (mut reserved, mut admin) = (write, keep_alive());
    (reserved.flags, admin.flags) = (write.flags | 3, admin.flags | 1);
    assert_eq!(rig.call(host.io, reserved, Data::Out(vec![1; 512])).status(), invalid[0]);
    assert_eq!(rig.status(host.admin, admin), invalid[0]);
    assert!(rig.disk.contents(0..4096) == [0; 4096]);
    assert_eq!(
        (id.fuses.get(), run(&mut rig, host.io, halves(0, most))),
        (1, [Status::SUCCESS; 2])
    );
}

#[test]
fn a_failure_of_the_disk_belongs_to_the_half_that_met_it() {
    let mut rig = rig();
    let (io, [compare, write]) = (rig.host().io, halves(0, 512));
    for (kind, expected) in [
        (OpKind::Read, [Status::UNRECOVERED_READ_ERROR, PARTNER]),
        (OpKind::Write, [Status::SUCCESS, Status::WRITE_FAULT]),
    ] {
        rig.disk.set(|it| it.fail = Some((kind, Error::Os(5))));
        assert_eq!(run(&mut rig, io, [compare, write]), expected);
    }
    rig.disk.set(|it| it.fail = None);
    assert_eq!(run(&mut rig, io, [compare, fua(write)]), [Status::SUCCESS; 2]);
    assert_eq!(rig.disk.durable(0..512), [1; 512]);
}

#[test]
fn of_pairs_that_overlap_only_one_wins() {
    let mut rig = rig();
    let host = rig.host();
    let queues = [host.io, rig.io_queue(host.identity, 2), rig.io_queue(host.identity, 3)];
    rig.disk.set(|it| it.stall = true);
    rig.nudge_disk = true;
    let pairs = [0, 1, 2].map(|at| start(&mut rig, queues[at], halves(at * 512, 1536)));
    let winners = pairs.into_iter().filter(|&pair| rig.wait_pair(pair) == [Status::SUCCESS; 2]);
    assert_eq!(winners.count(), 1);
}

#[test]
fn pairs_that_wait_for_buffers_all_get_them() {
    let mut rig = Rig::tight(Tcp::default());
    let io = rig.host().io;
    rig.disk.set(|it| it.stall = true);
    rig.start_write(io, 64 << 10, &vec![1; 64 << 10]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let pairs: Vec<_> = (0..8).map(|at| start(&mut rig, io, halves(at * 512, 512))).collect();
    rig.settle();
    rig.disk.resume();
    pairs.into_iter().for_each(|pair| assert_eq!(rig.wait_pair(pair), [Status::SUCCESS; 2]));
}

#[test]
fn a_subsystem_can_do_without() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.disable_fused = true);
    let host = rig.host_as(Identity::default());
    assert_eq!(rig.identify::<Controller>(host.admin, cns::CONTROLLER, 0).fuses.get(), 0);
    assert_eq!(run(&mut rig, host.io, halves(0, 512)), [Status::INVALID_FIELD; 2]);
}

//! A namespace whose disk is not there yet.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::Backend;
use longbus_conformance::{DISK_BYTES, Data, Host, Model, NQN, Rig, Ticket};
use longbus_conformance::{abort, blocks, flush, noise};
use longbus_target::{AbsentDisk, AnaState, NamespaceOptions};
use longbus_wire::fabrics::{cc, csts};
use longbus_wire::feature::{self, fid, notice};
use longbus_wire::identify::cns;
use longbus_wire::log::lid;
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use super::change::{change, empty_file, open, protection, start, status};
use crate::{add_disk, await_event, on, rig, subsystem};

const SECOND: Duration = Duration::from_secs(1);

fn take_away(rig: &mut Rig) {
    change(rig, Arc::new(AbsentDisk::new(rig.disk.info())), |_| {});
}

fn bring_back(rig: &mut Rig) {
    change(rig, rig.disk.clone(), |_| {});
}

fn start_read(rig: &mut Rig, host: Host) -> Ticket {
    rig.submit(host.io, blocks(nvm::READ, 0, 512), Data::In(512))
}

#[track_caller]
fn assert_sent_back(rig: &mut Rig, ticket: Ticket, retry_delay: u8) {
    assert!(rig.is_answered(ticket));
    let reply = rig.wait(ticket);
    assert_eq!(reply.status(), Status::INTERNAL_PATH_ERROR);
    assert_eq!(reply.completion.status_field() >> 15, 0, "it may be retried");
    assert_eq!(reply.completion.retry_delay(), retry_delay);
}

#[test]
fn commands_wait_without_buffers_and_succeed_when_the_disk_comes() {
    let mut rig = rig();
    let (host, large) = (rig.host(), noise(1, 64 << 10));
    let shown = |rig: &mut Rig| rig.identify::<[u8; 4096]>(host.admin, cns::NAMESPACE, 1);
    let (usual, other) = (shown(&mut rig), add_disk(&rig, Model::new(512)));
    rig.write(host.io, 0, &[1; 512]);
    take_away(&mut rig);
    assert!(shown(&mut rig) == usual && !status(&rig).reachable);
    let read = start_read(&mut rig, host);
    let writes = [
        rig.submit(host.io, blocks(nvm::WRITE, 512, 512), Data::InCapsule(vec![2; 512])),
        rig.start_write(host.io, 4096, &large),
        rig.submit(host.io, flush(), Data::None),
    ];
    let pair =
        rig.start_pair(host.io, 1024, Data::Out(vec![0; 512]), Data::InCapsule(vec![3; 512]));
    rig.advance(15 * SECOND);
    rig.call(host.io, on(other, blocks(nvm::READ, 0, 512)), Data::In(512)).ok();
    rig.settle();
    assert_eq!((rig.total(|it| it.requests), rig.total(|it| it.buffers_held)), (6, 0));
    bring_back(&mut rig);
    assert_eq!(rig.wait(read).ok().data, [1; 512]);
    assert_eq!(writes.map(|write| rig.wait(write).status()), [Status::SUCCESS; 3]);
    assert_eq!(rig.wait_pair(pair), [Status::SUCCESS; 2]);
    assert_eq!(rig.disk.contents(512..1536), [[2; 512], [3; 512]].concat());
    assert!(rig.disk.contents(4096..4096 + large.len()) == large && status(&rig).reachable);
}

#[test]
fn a_command_is_sent_back_before_its_host_times_it_out() {
    let mut rig = rig();
    let host = rig.host();
    take_away(&mut rig);
    for allows_delay in [0, 1, 0] {
        let mut behaviour = vec![0; 512];
        behaviour[0] = allows_delay;
        rig.call(host.admin, feature::set(fid::HOST_BEHAVIOR, 0), Data::InCapsule(behaviour)).ok();
        let read = start_read(&mut rig, host);
        rig.advance(18 * SECOND);
        assert!(!rig.is_answered(read));
        rig.advance(4 * SECOND);
        assert_sent_back(&mut rig, read, allows_delay);
    }
    let read = start_read(&mut rig, host);
    rig.settle();
    assert_eq!(rig.result(host.admin, abort(1, read)), 0);
    assert_eq!(rig.wait(read).status(), Status::ABORT_REQUESTED);
}

#[test]
fn a_full_queue_is_emptied_soon_if_other_namespaces_need_it() {
    let mut rig = rig();
    let host = rig.host();
    take_away(&mut rig);
    let flush = rig.submit(host.io, flush(), Data::None);
    let reads = [(); 29].map(|()| start_read(&mut rig, host));
    rig.advance(3 * SECOND);
    assert!(!reads.iter().any(|&read| rig.is_answered(read)));
    add_disk(&rig, Model::new(512));
    rig.advance(SECOND);
    reads.into_iter().for_each(|read| assert_sent_back(&mut rig, read, 0));
    assert!(!rig.is_answered(flush));
}

#[test]
fn nothing_else_waits_for_it_or_fails() {
    let mut rig = rig();
    let (host, leaving) = (rig.host(), rig.host());
    take_away(&mut rig);
    let read = start_read(&mut rig, host);
    start_read(&mut rig, leaving);
    rig.result(host.io, on(Command::ALL_NAMESPACES, flush()));
    rig.configure(leaving.admin, 1 << cc::SHUTDOWN.trailing_zeros());
    assert_ne!(rig.csts(leaving.admin) & csts::SHUTDOWN_COMPLETE, 0);
    rig.control(|target| target.remove_namespace(NQN, 1)).unwrap();
    assert_eq!(rig.wait(read).status(), Status::INVALID_NAMESPACE);

    add_disk(&rig, Arc::new(AbsentDisk::new(rig.disk.info())));
    start_read(&mut rig, host);
    rig.settle();
    let before = rig.now();
    rig.control(|target| target.shutdown()).unwrap();
    assert!(rig.now() - before < 4 * SECOND);
}

#[test]
fn commands_that_wait_are_handed_over() {
    let mut rig = rig();
    let (host, info) = (rig.host(), rig.disk.info());
    take_away(&mut rig);
    let small = rig.submit(host.io, blocks(nvm::WRITE, 0, 512), Data::InCapsule(vec![1; 512]));
    let fetched = rig.start_write(host.io, 512, &[2; 512]);
    rig.settle();
    // The new target has the disk. The one after it lacks a second disk, as this one does.
    rig.hand_over();
    assert_eq!([small, fetched].map(|write| rig.wait(write).status()), [Status::SUCCESS; 2]);
    assert_eq!(rig.disk.contents(0..1024), [[1; 512], [2; 512]].concat());

    let absent = move |target: &longbus_target::Target| {
        let disk = Arc::new(AbsentDisk::new(info.clone()));
        let mut options = NamespaceOptions::default();
        options.uuid = Some(uuid::Uuid::max());
        target.add_namespace(NQN, disk, &options).map(drop).unwrap();
    };
    absent(&rig.target);
    let write =
        rig.submit(host.io, on(2, blocks(nvm::WRITE, 0, 512)), Data::InCapsule(vec![3; 512]));
    rig.settle();
    rig.hand_over_with(absent, |_| {}).unwrap();
    rig.advance(SECOND);
    assert!(!rig.is_answered(write));
    let (disk, mut options) = (Model::new(DISK_BYTES), NamespaceOptions::default());
    options.uuid = Some(uuid::Uuid::max());
    let real = disk.clone();
    rig.control(move |target| target.change_namespace(NQN, 2, real, &options)).unwrap();
    rig.wait(write).ok();
    assert_eq!(disk.contents(0..512), [3; 512]);
}

#[test]
fn what_the_disk_had_not_flushed_is_durable_before_anything_more_is_written() {
    let mut rig = rig();
    let (host, before_restart) = (rig.host(), Model::new(DISK_BYTES));
    take_away(&mut rig);
    before_restart.set(|it| it.stall = true);
    let write = rig.start_write(host.io, 0, &[1; 512]);
    let running = start(&rig, before_restart.clone(), |_| {});
    rig.until(|_| before_restart.stalled() == 1);
    rig.settle();
    assert!(!running.is_finished() && before_restart.stalled() == 1);
    before_restart.resume();
    rig.join(running).unwrap();
    rig.wait(write).ok();
}

#[test]
fn ana_turns_hosts_to_other_paths_but_spares_the_rest_of_the_group() {
    let (mut rig, mut options) = (rig(), NamespaceOptions::default());
    subsystem(&mut rig, |it| it.ana_reporting = true);
    let host = rig.host();
    rig.result(host.admin, feature::set(fid::ASYNC_EVENTS, notice::ANA_CHANGED));
    let expect = |rig: &mut Rig, state: AnaState| {
        let event = await_event(rig, host.admin);
        rig.wait(event).ok();
        assert_eq!(rig.log::<[u32; 9]>(host.admin, lid::ANA, 0)[8], state as u32);
    };
    take_away(&mut rig);
    expect(&mut rig, AnaState::Inaccessible);
    let read = start_read(&mut rig, host);
    options.ana_group = Some(1);
    rig.target.add_namespace(NQN, Model::new(512), &options).unwrap();
    expect(&mut rig, AnaState::NonOptimized);
    rig.result(host.io, on(2, flush()));
    bring_back(&mut rig);
    expect(&mut rig, AnaState::Optimized);
    rig.wait(read).ok();
}

#[test]
fn a_label_is_checked_when_the_disk_comes() {
    let (mut rig, mut options) = (rig(), NamespaceOptions::default());
    let (right, wrong, host) = (empty_file(), empty_file(), rig.host());
    wrong.as_file().write_all_at(b"other data", 0).unwrap();
    options.protection = protection();
    rig.control(|target| target.remove_namespace(NQN, 1)).unwrap();
    let absent = Arc::new(AbsentDisk::new(open(&right, false).info()));
    rig.target.add_namespace(NQN, absent, &options).unwrap();
    rig.identify::<[u8; 8]>(host.admin, cns::NAMESPACE, 1);
    let (write, size_bytes) =
        (rig.start_write(host.io, 0, &[1; 512]), status(&rig).disk.size_bytes);
    rig.settle();
    rig.join(start(&rig, open(&wrong, false), |it| it.protection = protection())).unwrap_err();
    rig.settle();
    assert!(!rig.is_answered(write));
    change(&mut rig, open(&right, false), |it| it.protection = protection());
    rig.wait(write).ok();
    assert_eq!(
        (rig.read(host.io, 0, 512), status(&rig).disk.size_bytes),
        (vec![1; 512], size_bytes)
    );
}

//! Properties, keep-alive, events and Abort.

use std::time::Duration;

use longbus_block::{Error, OpKind};
use longbus_conformance::{
    Data, HOST_NQN, Host, Identity, Model, NQN, Rig, Ticket, abort, blocks, flush,
};
use longbus_wire::fabrics::{DISCOVERY_NQN, cc, csts, property, property_get, property_set};
use longbus_wire::feature::{self, fid, notice};
use longbus_wire::log::{GetLogPage, lid};
use longbus_wire::opcode::nvm;
use longbus_wire::{Status, identify};

use crate::{add_disk, await_event, keep_alive, rig};

#[test]
fn properties_have_their_values_and_sizes() {
    let mut rig = rig();
    let admin = rig.host().admin;
    let cap = rig.result(admin, property_get(property::CAP));
    assert_eq!((cap & 0xffff, cap >> 37 & 1, cap >> 48 & 0xff), (255, 1, 0));
    let id: identify::Controller = rig.identify(admin, identify::cns::CONTROLLER, 0);
    assert_eq!(rig.result(admin, property_get(property::VS)), u64::from(id.ver.get()));
    assert_eq!(rig.result(admin, property_get(property::CC)), 0x46_0001);
    assert_eq!(rig.result(admin, property_get(property::CRTO)), cap >> 24 & 0xff);
    let mut narrow = property_get(property::CAP);
    narrow.cdw10.set(0);
    for command in [narrow, property_get(0x24), property_set(property::CSTS, 0)] {
        assert_eq!(rig.status(admin, command), Status::INVALID_FIELD);
    }
}

#[test]
fn a_page_size_that_we_lack_is_fatal_until_a_reset() {
    let mut rig = rig();
    let (admin, _) = rig.connect(Identity::default());
    for (bits, expected) in [(cc::ENABLE | 1 << 7, csts::FATAL), (0, 0), (cc::ENABLE, csts::READY)]
    {
        rig.configure(admin, bits);
        assert_eq!(rig.csts(admin), expected);
    }
}

#[test]
fn shutdown_completes_only_if_the_disks_were_flushed() {
    for fail in [None, Some((OpKind::Flush, Error::Os(5)))] {
        let mut rig = rig();
        let host = rig.host();
        rig.write(host.io, 0, &[1; 512]);
        rig.disk.set(|it| it.fail = fail);
        rig.configure(host.admin, cc::ENABLE | cc::SHUTDOWN_NORMAL);
        rig.await_close(host.io);
        let status = rig.csts(host.admin);
        assert_eq!(status & csts::SHUTDOWN == csts::SHUTDOWN_COMPLETE, fail.is_none());
        assert_eq!(status & csts::FATAL == 0, fail.is_none());
        assert_eq!(rig.disk.durable(0..512) == [1; 512], fail.is_none());
    }
}

#[test]
fn a_reset_puts_features_back() {
    let mut rig = rig();
    let admin = rig.host().admin;
    rig.result(admin, feature::set(fid::VOLATILE_WRITE_CACHE, 0));
    rig.result(admin, feature::set(fid::ASYNC_EVENTS, notice::NAMESPACES_CHANGED));
    rig.configure(admin, 0);
    rig.await_reset(admin);
    rig.configure(admin, cc::ENABLE);
    assert_eq!(rig.result(admin, feature::get(fid::VOLATILE_WRITE_CACHE)), 1);
    assert_eq!(rig.result(admin, feature::get(fid::ASYNC_EVENTS)), 0);
}

#[test]
fn a_host_that_fills_its_queues_for_minutes_is_never_disconnected() {
    let (mut rig, mut identity) = (rig(), Identity::default());
    identity.connect.kato.set(5000);
    let host = rig.host_as(identity);
    let queues = [host.io, rig.io_queue(host.identity, 2), rig.io_queue(host.identity, 3)];
    // It sends no Keep Alive: the controller says that any command will do.
    for _ in 0..45 {
        let read = |n: usize| rig.submit(queues[n % 3], blocks(nvm::READ, 0, 512), Data::In(512));
        let reads: Vec<_> = (0..93).map(read).collect();
        rig.advance(Duration::from_secs(4));
        reads.into_iter().for_each(|read| drop(rig.wait(read).ok()));
    }
    rig.result(host.admin, keep_alive());
}

#[test]
fn an_idle_discovery_controller_ends_after_two_minutes() {
    let mut rig = rig();
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    rig.advance(Duration::from_secs(118));
    assert!(!rig.is_closed(admin));
    rig.advance(Duration::from_secs(5));
    rig.await_close(admin);
}

#[test]
fn a_namespace_change_is_reported_once_until_its_log_is_read() {
    const EVENT: u64 = 0x04_00_02;
    let mut rig = rig();
    let (admin, other) = (rig.host().admin, rig.host().admin);
    rig.result(admin, feature::set(fid::ASYNC_EVENTS, notice::NAMESPACES_CHANGED));
    let (first, unasked) = (await_event(&mut rig, admin), await_event(&mut rig, other));
    add_disk(&rig, Model::new(512));
    assert_eq!(rig.wait(first).ok().result(), EVENT);

    let second = await_event(&mut rig, admin);
    let mut retaining = GetLogPage::new(lid::CHANGED_NAMESPACES, 0, 4096);
    retaining.retain_event = true;
    rig.call(admin, retaining.command(0), Data::In(4096)).ok();
    add_disk(&rig, Model::new(512));
    rig.settle();
    assert!(!rig.is_answered(second) && !rig.is_answered(unasked));
    assert_eq!(rig.log::<[u32; 3]>(admin, lid::CHANGED_NAMESPACES, 0), [2, 3, 0]);
    rig.control(|target| target.remove_namespace(NQN, 2)).unwrap();
    assert_eq!(rig.wait(second).ok().result(), EVENT);
    assert_eq!(rig.log::<[u32; 3]>(admin, lid::CHANGED_NAMESPACES, 0), [2, 0, 0]);
}

#[test]
fn a_discovery_change_is_reported() {
    let mut rig = rig();
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    rig.result(admin, feature::set(fid::ASYNC_EVENTS, notice::DISCOVERY_CHANGED));
    let ([before, count], event) =
        (rig.log::<[u64; 2]>(admin, lid::DISCOVERY, 0), await_event(&mut rig, admin));
    rig.control(|target| target.remove_subsystem(NQN)).unwrap();
    assert_eq!(rig.wait(event).ok().result(), 0x70_f0_02);
    let [after, left] = rig.log::<[u64; 2]>(admin, lid::DISCOVERY, 0);
    assert_eq!((after > before, count, left), (true, 2, 1));
}

#[test]
fn event_requests_are_limited_as_stated_and_can_be_aborted() {
    let mut rig = rig();
    let admin = rig.host().admin;
    let id: identify::Controller = rig.identify(admin, identify::cns::CONTROLLER, 0);
    let held: Vec<_> = (0..=id.aerl).map(|_| await_event(&mut rig, admin)).collect();
    let extra = await_event(&mut rig, admin);
    assert_eq!(rig.wait(extra).status(), Status::ASYNC_EVENT_LIMIT_EXCEEDED);
    assert_eq!(rig.result(admin, abort(0, held[1])), 0);
    assert_eq!(rig.wait(held[1]).status(), Status::ABORT_REQUESTED);
    assert!(!rig.is_answered(held[0]));
    assert_eq!(rig.result(admin, abort(0, extra)), 1, "it is over already");
    assert_eq!(rig.result(admin, abort(9, held[0])), 1, "there is no such queue");
}

/// A write whose host does not send the data.
fn stalled_write() -> (Rig, Host, Ticket) {
    let mut rig = rig();
    let host = rig.host();
    rig.stall(host.io, true);
    let write = rig.start_write(host.io, 0, &[1; 512]);
    rig.until(|rig| rig.total(|group| group.requests) == 1);
    (rig, host, write)
}

#[test]
fn an_abort_does_not_wait_for_ever_for_a_stalled_host() {
    let (mut rig, host, write) = stalled_write();
    let request = rig.submit(host.admin, abort(1, write), Data::None);
    rig.advance(Duration::from_secs(3));
    assert_eq!(rig.wait(request).ok().result(), 1);
    rig.stall(host.io, false);
    rig.wait(write);
    rig.result(host.io, flush());
}

#[test]
fn a_second_abort_of_one_command_leaves_the_first_to_succeed() {
    let (mut rig, host, write) = stalled_write();
    let first = rig.submit(host.admin, abort(1, write), Data::None);
    assert_eq!(rig.result(host.admin, abort(1, write)), 1);
    assert!(!rig.is_answered(first));
    rig.stall(host.io, false);
    assert_eq!(rig.wait(write).status(), Status::ABORT_REQUESTED);
    assert_eq!(rig.wait(first).ok().result(), 0);
}

#[test]
fn shutdown_flushes_only_after_the_last_write_has_left_the_disk() {
    let mut rig = rig();
    let host = rig.host();
    rig.disk.set(|it| it.stall = true);
    rig.start_write(host.io, 0, &[1; 512]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let bits = cc::ENABLE | cc::ENTRY_SIZES | cc::SHUTDOWN_NORMAL;
    let shutdown = rig.submit(host.admin, property_set(property::CC, bits.into()), Data::None);
    rig.await_close(host.io);
    rig.settle();
    assert_eq!((rig.disk.stalled(), rig.is_answered(shutdown)), (1, false));
    rig.disk.resume();
    rig.wait(shutdown).ok();
    assert_eq!(rig.csts(host.admin) & csts::SHUTDOWN, csts::SHUTDOWN_COMPLETE);
    assert_eq!(rig.disk.durable(0..512), [1; 512]);
}

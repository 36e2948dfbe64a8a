//! What a hand-over keeps, and what stops one. `longbus-tcp` tries it at every byte offset.

use std::io::Write;
use std::mem;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use longbus_auth::Hash;
use longbus_auth::dhchap::{self, Credentials, Initiator, Policy};
use longbus_block::{Backend, NullDisk};
use longbus_conformance::tcp::{Tcp, TcpLink};
use longbus_conformance::{
    Data, HOST_NQN, Host, Identity, NQN, Rig, Ticket, abort, blocks, halves, noise, reservation,
};
use longbus_target::handover::Parcel;
use longbus_target::{HostKeys, NamespaceOptions, RateLimits, Target};
use longbus_wire::fabrics::AUTHENTICATION_PROTOCOL;
use longbus_wire::feature::{fid, notice};
use longbus_wire::log::lid;
use longbus_wire::opcode::{self, admin, fctype, nvm};
use longbus_wire::reservation::{Notification, action, rtype};
use longbus_wire::{Command, Status};
use serde_json::json;

use crate::{await_event, keep_alive, rig};

fn feature(opcode: u8, fid: u8, value: u32) -> Command {
    let mut command = Command::new(opcode, 0);
    (command.cdw10, command.cdw11) = (u32::from(fid).into(), value.into());
    command
}

#[test]
fn commands_in_the_disk_end_first_and_a_stuck_disk_stops_the_hand_over() {
    let mut rig = rig();
    let host = rig.host();
    rig.disk.set(|it| it.stall = true);
    let write = rig.start_write(host.io, 0, &[7; 4096]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let stuck = rig.control(|target| target.pause(Duration::from_millis(50))).unwrap_err();
    assert!(stuck.to_string().contains("under way in \"model\""), "{stuck}");
    assert_eq!(rig.status(host.admin, keep_alive()), Status::SUCCESS);

    rig.nudge_disk = true;
    rig.hand_over();
    assert_eq!(rig.disk.contents(0..4096), [7; 4096]);
    rig.wait(write).ok();
}

#[test]
fn what_arrives_during_the_pause_is_left_for_the_target_that_goes_on() {
    for readable in [true, false] {
        let mut rig = rig();
        let host = rig.host();
        let ticket = rig.submit(host.admin, keep_alive(), Data::None);
        let link = rig.link::<TcpLink>(host.admin);
        let (mut socket, bytes) = (link.socket.try_clone().unwrap(), mem::take(&mut link.unsent));
        let send = |parcel: &mut Parcel| {
            socket.write_all(&bytes).unwrap();
            parcel.descriptors.truncate(if readable { 2 } else { 1 });
        };
        assert_eq!(rig.hand_over_with(|_| {}, send).is_ok(), readable);
        rig.wait(ticket).ok();
    }
}

#[test]
fn a_host_that_reads_nothing_holds_nothing_up_and_loses_nothing() {
    for digests in [0, 3] {
        let listener = json!({ "socket_buffer_bytes": 4096 });
        let mut rig = Rig::new(Tcp { digests, listener, ..Tcp::default() });
        let (host, data) = (rig.host(), noise(1, 128 << 10));
        rig.write(host.io, 0, &data);
        rig.disk.set(|it| it.lend = true);
        rig.stall(host.io, true);
        let read = (blocks(nvm::READ, 0, data.len()), Data::In(data.len()));
        let reads: Vec<_> = (0..30).map(|_| rig.submit(host.io, read.0, read.1.clone())).collect();
        for _ in 0..3 {
            rig.settle();
            assert!(rig.total(|group| group.requests) > 10);
            let small = |parcel: &mut Parcel| {
                assert!(parcel.bytes.len() < 2 * data.len(), "reads are run again, not copied");
            };
            rig.hand_over_with(|_| {}, small).unwrap();
        }
        rig.stall(host.io, false);
        reads.into_iter().for_each(|read| assert_eq!(rig.wait(read).ok().data, data));
        let status = rig.target.subsystem_status(NQN).unwrap();
        assert_eq!(status.namespaces[0].io.read.commands(), 30);
        assert_eq!(status.host_io[HOST_NQN], status.namespaces[0].io);
    }
}

#[test]
fn commands_that_wait_for_buffers_or_a_rate_limit_run_afterwards() {
    let mut rig = Rig::tight(Tcp::default());
    let (slow, other) = (rig.host(), rig.host_as(Identity::numbered(2)));
    rig.stall(slow.io, true);
    let mut writes = vec![rig.start_write(slow.io, 0, &[1; 64 << 10])];
    rig.settle();
    writes.push(rig.start_write(other.io, 64 << 10, &[2; 64 << 10]));
    rig.until(|rig| rig.total(|group| group.awaiting_buffers) == 1);
    let mut limits = RateLimits::default();
    limits.iops = NonZero::new(1);
    rig.target.set_limits(NQN, 1, limits).unwrap();
    for (offset, byte) in [(128 << 10, 3), (129 << 10, 4)] {
        let write = blocks(nvm::WRITE, offset, 1024);
        writes.push(rig.submit(other.io, write, Data::InCapsule(vec![byte; 1024])));
    }
    rig.until(|rig| rig.total(|group| group.requests) == 4);
    rig.hand_over();
    rig.hand_over();
    rig.stall(slow.io, false);
    writes.into_iter().for_each(|write| drop(rig.wait(write).ok()));
    let expected = [vec![1; 64 << 10], vec![2; 64 << 10], vec![3; 1024], vec![4; 1024]].concat();
    assert_eq!(rig.disk.contents(0..expected.len()), expected);
}

#[test]
fn an_aborted_write_stays_aborted_and_a_failed_half_fails_its_partner() {
    let mut rig = rig();
    let host = rig.host();
    rig.stall(host.io, true);
    let write = rig.start_write(host.io, 0, &[7; 512]);
    rig.settle();
    let aborting = rig.submit(host.admin, abort(1, write), Data::None);
    let [mut compare, second] = halves(0, 512);
    compare.nsid.set(9);
    let first = rig.submit(host.io, compare, Data::InCapsule(vec![0; 512]));
    rig.settle();
    rig.hand_over();
    rig.settle();
    rig.stall(host.io, false);
    assert_eq!(rig.wait(write).status(), Status::ABORT_REQUESTED);
    assert_eq!(rig.wait(aborting).ok().result(), 0);
    assert_eq!(rig.wait(first).status(), Status::INVALID_NAMESPACE);
    let second = rig.call(host.io, second, Data::InCapsule(vec![8; 512]));
    assert_eq!(second.status(), Status::FUSED_PARTNER_FAILED);
    assert_eq!(rig.disk.contents(0..512), [0; 512]);
}

#[test]
fn the_keep_alive_timer_goes_on_from_where_it_was() {
    let mut rig = rig();
    let mut identity = Identity::default();
    identity.connect.kato.set(10_000);
    let host = rig.host_as(identity);
    rig.advance(Duration::from_secs(7));
    rig.hand_over();
    rig.advance(Duration::from_secs(2));
    assert!(!rig.is_closed(host.admin));
    rig.advance(Duration::from_secs(4));
    rig.await_close(host.admin);
    rig.await_close(host.io);
}

#[test]
fn hosts_are_told_of_a_namespace_that_only_the_new_target_has() {
    let mut rig = rig();
    let host = rig.host();
    rig.result(
        host.admin,
        feature(admin::SET_FEATURES, fid::ASYNC_EVENTS, notice::NAMESPACES_CHANGED),
    );
    let event = await_event(&mut rig, host.admin);
    rig.settle();
    let add = |target: &Target| {
        let disk = Arc::new(NullDisk::new(4096, 512).unwrap());
        target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
    };
    rig.hand_over_with(add, |_| {}).unwrap();
    assert_eq!(rig.wait(event).ok().result() >> 16, u64::from(lid::CHANGED_NAMESPACES));
    let refused = rig.hand_over_with(|_| {}, |_| {}).unwrap_err();
    assert!(refused.to_string().contains("lacks namespace 2"), "{refused}");
    assert_eq!(rig.log::<[u32; 2]>(host.admin, lid::CHANGED_NAMESPACES, 0), [2, 0]);
}

#[test]
fn authentication_goes_on_after_any_message_and_proves_nothing_early() {
    let [own, ours, wrong] = [(); 3].map(|()| dhchap::Key::generate(Hash::Sha256).unwrap());
    let give_keys = |target: &Target| {
        let mut keys = HostKeys::default();
        (keys.dhchap, keys.dhchap_controller) = (Some(own.clone()), Some(ours.clone()));
        target.set_host_keys(NQN, HOST_NQN, keys).unwrap();
    };
    for (key, status) in [(&own, Status::SUCCESS), (&wrong, Status::AUTHENTICATION_REQUIRED)] {
        let mut rig = rig();
        give_keys(&rig.target);
        let queue = rig.connect(Identity::default()).0;
        let mut call = |fctype: u8, data: Data| {
            rig.hand_over_with(give_keys, |_| {}).unwrap();
            assert_eq!(rig.status(queue, keep_alive()), Status::AUTHENTICATION_REQUIRED);
            let mut command = Command::new(opcode::FABRICS, fctype.into());
            (command.cdw10, command.cdw11) =
                (AUTHENTICATION_PROTOCOL.into(), data.sgl_bytes().into());
            rig.call(queue, command, data).ok().data
        };
        let credentials = Credentials::new(HOST_NQN, NQN, key.clone(), Some(ours.clone()));
        let (mut host, first) = Initiator::start(credentials, Policy::default(), 1);
        let mut next = Some(first);
        while let Some(message) = next.take() {
            call(fctype::AUTHENTICATION_SEND, Data::InCapsule(message));
            if host.outcome().is_none() {
                next = host.handle_message(&call(fctype::AUTHENTICATION_RECEIVE, Data::In(4096)));
            }
        }
        assert_eq!(host.outcome().unwrap().is_ok(), status.is_success());
        rig.hand_over_with(give_keys, |_| {}).unwrap();
        assert_eq!(rig.status(queue, keep_alive()), status);
    }
}

/// A rig with some of everything that a parcel holds.
struct Busy {
    rig: Rig,
    holder: Host,
    fenced: Host,
    event: Ticket,
    pair: [Ticket; 2],
}

impl Busy {
    fn new() -> Self {
        let mut rig = Rig::new(Tcp { digests: 3, ..Tcp::default() });
        let [holder, fenced] = [1, 2].map(|number| rig.host_as(Identity::numbered(number)));
        let reserve = |opcode, action, keys: &[u64]| {
            reservation(opcode, action, rtype::WRITE_EXCLUSIVE, keys)
        };
        for (host, command) in [
            (holder, reserve(nvm::RESERVATION_REGISTER, 0, &[0, 1])),
            (fenced, reserve(nvm::RESERVATION_REGISTER, 0, &[0, 2])),
            (fenced, reserve(nvm::RESERVATION_ACQUIRE, 0, &[2, 0])),
            (holder, reserve(nvm::RESERVATION_ACQUIRE, action::PREEMPT, &[1, 2])),
        ] {
            assert_eq!(rig.reserve(host.io, command), Status::SUCCESS);
        }
        let events = feature(admin::SET_FEATURES, fid::ASYNC_EVENTS, notice::NAMESPACES_CHANGED);
        rig.result(holder.admin, events);
        rig.result(holder.admin, feature(admin::SET_FEATURES, fid::VOLATILE_WRITE_CACHE, 0));
        let event = await_event(&mut rig, holder.admin);
        let pair =
            rig.start_pair(holder.io, 0, Data::InCapsule(vec![0; 512]), Data::Out(vec![5; 512]));
        rig.step();
        rig.link::<TcpLink>(holder.io).bytes_per_send = 0;
        rig.until(|rig| !rig.link::<TcpLink>(holder.io).unsent.is_empty());
        rig.link::<TcpLink>(holder.io).bytes_per_send = 100;
        rig.step();
        rig.link::<TcpLink>(holder.io).bytes_per_send = 0;
        rig.settle();
        Self { rig, holder, fenced, event, pair }
    }

    fn check(self) {
        let Self { mut rig, holder, fenced, event, pair } = self;
        rig.link::<TcpLink>(holder.io).bytes_per_send = usize::MAX;
        assert_eq!(rig.wait_pair(pair), [Status::SUCCESS; 2]);
        assert_eq!(rig.disk.durable(0..512), [5; 512], "the write cache is still off");
        let write = rig.start_write(fenced.io, 0, &[6; 512]);
        assert_eq!(rig.wait(write).status(), Status::RESERVATION_CONFLICT);
        let told: Notification = rig.log(fenced.admin, lid::RESERVATION_NOTIFICATION, 0);
        assert_eq!((told.count.get(), told.nsid.get()), (1, 1));
        assert_eq!(rig.host_as(Identity::numbered(3)).identity.data.cntlid, 3);
        rig.io_queue(holder.identity, 2);
        crate::add_disk(&rig, Arc::new(NullDisk::new(4096, 512).unwrap()));
        rig.wait(event).ok();
    }
}

#[test]
fn features_events_reservations_and_half_a_pair_are_kept() {
    let mut busy = Busy::new();
    busy.rig.hand_over();
    busy.check();
}

#[test]
fn version_1_stays_readable() {
    const STORED_UUID: &[u8] = b"namespace's uuid";
    let (mut busy, mut stored) = (Busy::new(), include_bytes!("parcel-v1.cbor").to_vec());
    let uuid = busy.rig.disk.info().uuid;
    while let Some(at) = stored.windows(16).position(|bytes| bytes == STORED_UUID) {
        stored[at..at + 16].copy_from_slice(uuid.as_bytes());
    }
    busy.rig.hand_over_with(|_| {}, |parcel| parcel.bytes = stored).unwrap();
    busy.check();
}

#[test]
fn a_parcel_that_cannot_be_read_leaves_the_old_target_serving() {
    let mut busy = Busy::new();
    let mut refusal =
        |meddle: fn(&mut Parcel)| busy.rig.hand_over_with(|_| {}, meddle).unwrap_err().to_string();
    assert!(refusal(|parcel| parcel.bytes[0] = 2).contains("format version 2"));
    assert!(refusal(|parcel| parcel.bytes.truncate(900)).contains("damaged"));
    assert!(refusal(|parcel| drop(parcel.descriptors.pop())).contains("descriptor is missing"));
    busy.check();
}

#[test]
fn a_thread_that_does_not_answer_is_not_waited_for() {
    // Nothing steps its groups meanwhile.
    let (mut rig, brief) = (crate::rig(), std::time::Duration::from_millis(10));
    let (io, mut errors) = (rig.host().io, Vec::new());
    errors.extend(rig.target.save_ports(brief).err());
    errors.extend(rig.target.statistics(brief).err());
    rig.control(|target| target.pause(std::time::Duration::from_secs(20))).unwrap();
    errors.extend(rig.target.save(brief).err());
    let late = errors.iter().filter(|it| it.to_string().contains("thread 0 did not answer"));
    assert_eq!(late.count(), 3, "{errors:?}");
    rig.target.resume();
    rig.write(io, 0, &[1; 512]);
}

//! Get Features and Set Features.

use std::time::Duration;

use longbus_block::{Error, OpKind};
use longbus_conformance::{Data, Identity};
use longbus_wire::fabrics::cc;
use longbus_wire::feature::{self, fid};
use longbus_wire::log::lid;
use longbus_wire::{Command, Status};

use crate::{rig, subsystem};

fn select(which: u32, mut command: Command) -> Command {
    command.cdw10 |= which << 8;
    command
}

#[test]
fn exactly_the_listed_features_exist_and_say_whether_they_can_change() {
    let mut rig = rig();
    let admin = rig.controller(&mut Identity::default());
    let listed: [u32; 256] = rig.log(admin, lid::FEATURE_EFFECTS, 0);
    for (id, entry) in (0..=255).zip(listed) {
        let reply = rig.call(admin, select(3, feature::get(id)), Data::None);
        assert_eq!(reply.status().is_success(), entry & 1 == 1, "feature {id:#x}");
        if entry & 1 == 1 && reply.result() & 4 == 0 && id < 0x80 {
            assert_eq!(rig.status(admin, feature::set(id, 3)), Status::FEATURE_NOT_CHANGEABLE);
        }
    }
    let mut saving = feature::set(fid::VOLATILE_WRITE_CACHE, 0);
    saving.cdw10 |= 1 << 31;
    assert_eq!(rig.status(admin, saving), Status::FEATURE_NOT_SAVEABLE);
    assert_eq!(rig.status(admin, feature::set(fid::ASYNC_EVENTS, 1 << 31)), Status::INVALID_FIELD);
    let arbitration = rig.result(admin, feature::get(fid::ARBITRATION));
    rig.result(admin, feature::set(fid::ARBITRATION, arbitration.try_into().unwrap()));
}

#[test]
fn turning_the_cache_off_flushes_it_and_makes_every_write_durable() {
    let mut rig = rig();
    let host = rig.host();
    let (get, off) =
        (feature::get(fid::VOLATILE_WRITE_CACHE), feature::set(fid::VOLATILE_WRITE_CACHE, 0));
    rig.write(host.io, 0, &[1; 512]);
    rig.disk.set(|it| it.fail = Some((OpKind::Flush, Error::Os(5))));
    assert_eq!(rig.status(host.admin, off), Status::WRITE_FAULT);
    assert_eq!(rig.result(host.admin, get), 1);

    rig.disk.set(|it| it.fail = None);
    rig.result(host.admin, off);
    assert_eq!(rig.disk.durable(0..512), [1; 512]);
    assert_eq!([get, select(1, get)].map(|it| rig.result(host.admin, it)), [0, 1]);
    rig.write(host.io, 0, &[2; 512]);
    rig.result(host.admin, feature::set(fid::VOLATILE_WRITE_CACHE, 1));
    rig.write(host.io, 0, &[3; 512]);
    assert_eq!(rig.disk.durable(0..512), [2; 512]);
}

#[test]
fn the_number_of_queues_is_granted_once_and_enforced() {
    let (mut rig, mut identity) = (rig(), Identity::default());
    let admin = rig.controller(&mut identity);
    let ask = |count| feature::set(fid::NUMBER_OF_QUEUES, count);
    assert_eq!(rig.result(admin, feature::get(fid::NUMBER_OF_QUEUES)), 0x7f_007f);
    assert_eq!(rig.status(admin, ask(0xffff)), Status::INVALID_FIELD);
    assert_eq!([0x1_0001, 0x5_0005].map(|it| rig.result(admin, ask(it))), [0x1_0001; 2]);
    assert_eq!(rig.connect(identity.queue(3)).1.status(), Status::CONNECT_INVALID_PARAMETERS);
    rig.io_queue(identity, 2);
    assert_eq!(rig.status(admin, ask(0)), Status::COMMAND_SEQUENCE_ERROR);
}

#[test]
fn a_subsystem_can_lower_the_number_of_queues_but_not_raise_it() {
    for (limit, most) in [(3, 3), (1000, 128)] {
        let mut rig = rig();
        subsystem(&mut rig, |it| it.max_io_queues = Some(limit));
        let counts = u64::from(most - 1) * 0x1_0001;
        for command in
            [feature::get(fid::NUMBER_OF_QUEUES), feature::set(fid::NUMBER_OF_QUEUES, 999)]
        {
            let mut identity = Identity::default();
            let admin = rig.controller(&mut identity);
            assert_eq!(rig.result(admin, command), counts);
            let beyond = rig.connect(identity.queue(most + 1)).1.status();
            assert_eq!(beyond, Status::CONNECT_INVALID_PARAMETERS);
            rig.io_queue(identity, most);
        }
    }
}

#[test]
fn host_behaviour_is_kept_through_a_hand_over_and_until_a_reset() {
    let mut rig = rig();
    let admin = rig.controller(&mut Identity::default());
    let mut wanted = vec![0; 512];
    wanted[..3].copy_from_slice(&[1, 0, 1]);
    rig.call(admin, feature::set(fid::HOST_BEHAVIOR, 0), Data::Out(wanted.clone())).ok();
    rig.hand_over();
    let get = feature::get(fid::HOST_BEHAVIOR);
    assert_eq!(rig.call(admin, get, Data::In(512)).ok().data, wanted);
    rig.configure(admin, 0);
    rig.configure(admin, cc::ENABLE);
    assert_eq!(rig.call(admin, get, Data::In(512)).ok().data, [0; 512]);
}

#[test]
fn the_keep_alive_timer_can_be_set_later() {
    let mut rig = rig();
    let host = rig.host();
    rig.advance(Duration::from_secs(10));
    rig.result(host.admin, feature::set(fid::KEEP_ALIVE_TIMER, 3000));
    rig.advance(Duration::from_secs(2));
    assert_eq!(rig.result(host.admin, feature::get(fid::KEEP_ALIVE_TIMER)), 3000);
    rig.advance(Duration::from_secs(5));
    rig.await_close(host.io);
}

#[test]
fn the_host_identifier_is_that_of_connect() {
    let mut rig = rig();
    let (host, mut get) = (rig.host(), feature::get(fid::HOST_IDENTIFIER));
    assert_eq!(rig.call(host.admin, get, Data::In(16)).status(), Status::INVALID_FIELD);
    get.cdw11.set(1);
    assert_eq!(rig.call(host.admin, get, Data::In(16)).ok().data, host.identity.data.hostid);
}

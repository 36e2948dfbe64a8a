//! Get Log Page.

use std::net::SocketAddr;

use longbus_block::{Error, OpKind};
use longbus_conformance::{DISK_BYTES, Data, HOST_NQN, Identity, Model, NQN, blocks};
use longbus_target::DiscoveryFilter;
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::feature::{self, fid, notice};
use longbus_wire::log::{DiscoveryEntry, Effects, ErrorEntry, Firmware, GetLogPage, Health, lid};
use longbus_wire::opcode::{FABRICS, admin, nvm};
use longbus_wire::{Address, Command, Status, identify, text};
use serde_json::Value;

use crate::{add_disk, await_event, rig};

#[test]
fn exactly_the_listed_pages_exist() {
    let mut rig = rig();
    for nqn in [NQN, DISCOVERY_NQN] {
        let admin = rig.controller(&mut Identity::new(nqn, HOST_NQN));
        let listed: [u32; 256] = rig.log(admin, lid::SUPPORTED, 0);
        assert_eq!(listed[usize::from(lid::DISCOVERY)] == 1, nqn == DISCOVERY_NQN);
        for (id, entry) in (0..=255).zip(listed) {
            let reply = rig.call(admin, GetLogPage::new(id, 0, 64).command(0), Data::In(64));
            assert_eq!(reply.status() == Status::INVALID_LOG_PAGE, entry & 1 == 0, "page {id:#x}");
        }
    }
}

#[test]
fn exactly_the_listed_commands_exist() {
    let mut rig = rig();
    let host = rig.host();
    let effects: Effects = rig.log(host.admin, lid::EFFECTS, 0);
    for (queue, listed) in [(host.admin, effects.acs), (host.io, effects.iocs)] {
        for (opcode, entry) in (0..=255).zip(listed) {
            if opcode != FABRICS && (queue, opcode) != (host.admin, admin::ASYNC_EVENT_REQUEST) {
                let status = rig.status(queue, Command::new(opcode, 1));
                assert_eq!(status == Status::INVALID_OPCODE, entry.get() & 1 == 0, "{opcode:#x}");
            }
        }
    }
    assert_eq!([nvm::READ, nvm::WRITE].map(|it| effects.iocs[usize::from(it)].get()), [1, 3]);
}

#[test]
fn a_page_can_be_read_from_an_offset() {
    let mut rig = rig();
    let admin = rig.host().admin;
    let id: identify::Controller = rig.identify(admin, identify::cns::CONTROLLER, 0);
    assert_eq!(rig.log::<Firmware>(admin, lid::FIRMWARE, 0).frs1, id.fr);
    let mut read = |offset, len, room| {
        rig.call(admin, GetLogPage::new(lid::FIRMWARE, offset, len).command(0), Data::In(room))
    };
    assert_eq!(read(8, 8, 8).ok().data, id.fr);
    assert_eq!(read(508, 8, 8).ok().data, [0; 8]);
    for offset in [2, 516, u64::MAX - 3] {
        assert_eq!(read(offset, 8, 8).status(), Status::INVALID_FIELD);
    }
    assert_eq!(read(0, 1 << 32, 8).status(), Status::DATA_SGL_LENGTH_INVALID);
}

#[test]
fn the_error_log_keeps_the_newest_failures() {
    let mut rig = rig();
    let host = rig.host();
    let beyond = blocks(nvm::READ, DISK_BYTES, 512);
    let last = (0..70).map(|_| rig.call(host.io, beyond, Data::In(512))).collect::<Vec<_>>().pop();
    let (log, last): ([ErrorEntry; 64], _) = (rig.log(host.admin, lid::ERROR, 0), last.unwrap());
    assert_eq!([log[0], log[63]].map(|entry| entry.error_count.get()), [70, 7]);
    assert_eq!((log[0].cid, log[0].status.get()), (last.completion.cid, 0x8100));
    assert_eq!((log[0].sqid.get(), log[0].nsid.get(), log[0].lba.get()), (1, 1, 2048));
}

#[test]
fn the_health_log_counts_by_namespace() {
    let mut rig = rig();
    let (host, idle) = (rig.host(), add_disk(&rig, Model::new(512)));
    (0..4).for_each(|_| rig.write(host.io, 0, &vec![1; 128 << 10]));
    rig.read(host.io, 0, 512);
    rig.disk.set(|it| it.fail = Some((OpKind::Read, Error::Os(5))));
    rig.call(host.io, blocks(nvm::READ, 0, 512), Data::In(512));
    for (nsid, expected) in [(1, [4, 2, 1, 1, 1]), (u32::MAX, [4, 2, 1, 1, 1]), (idle, [0; 5])] {
        let it: Health = rig.log(host.admin, lid::HEALTH, nsid);
        let counts = [
            it.host_writes,
            it.data_units_written,
            it.host_reads,
            it.data_units_read,
            it.media_errors,
        ];
        assert_eq!(counts.map(|count| count.get()), expected);
    }
}

#[test]
fn a_wildcard_listener_is_listed_under_the_address_that_the_host_reached() {
    let mut rig = rig();
    let first = rig.address.clone();
    rig.control(move |target| target.stop_listening(&first)).unwrap();
    for (wildcard, reached) in [("0.0.0.0", "127.0.0.1"), ("0.0.0.0", "127.0.0.7"), ("[::]", "::1")]
    {
        let at = rig.target.listen(&format!("tcp://{wildcard}:0").parse().unwrap(), &Value::Null);
        let at = at.unwrap();
        rig.target.add_listener(NQN, &at).unwrap();
        rig.address =
            Address::new("tcp", SocketAddr::new(reached.parse().unwrap(), at.socket.port()));
        rig.host();
        let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
        let [_header, entries @ ..]: [DiscoveryEntry; 3] = rig.log(admin, lid::DISCOVERY, 0);
        for entry in entries {
            assert_eq!(text::read(&entry.traddr), reached);
            assert_eq!((entry.trtype, entry.adrfam), (3, if at.socket.is_ipv4() { 1 } else { 2 }));
        }
        rig.control(move |target| target.stop_listening(&at)).unwrap();
    }
}

#[test]
fn a_filter_limits_discovery_to_listeners_like_the_one_that_was_asked() {
    let mut rig = rig();
    let asked = rig.address.socket;
    let [other_address, wildcard] = [format!("127.0.0.2:{}", asked.port()), "0.0.0.0:0".into()]
        .map(|at| {
            let at = rig.target.listen(&format!("tcp://{at}").parse().unwrap(), &Value::Null);
            let at = at.unwrap();
            rig.target.add_listener(NQN, &at).unwrap();
            at.socket
        });
    let other_service = SocketAddr::new(asked.ip(), wildcard.port());
    let referral: Address = "rdma://192.0.2.1:8009".parse().unwrap();
    rig.target.add_referral(&referral, DISCOVERY_NQN).unwrap();
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    rig.result(admin, feature::set(fid::ASYNC_EVENTS, notice::DISCOVERY_CHANGED));
    let none = DiscoveryFilter::default();
    for (filter, mut expected) in [
        (DiscoveryFilter { transport: true, ..none }, vec![other_address, other_service]),
        (DiscoveryFilter { address: true, ..none }, vec![other_service]),
        (DiscoveryFilter { service: true, ..none }, vec![other_address]),
        (DiscoveryFilter { transport: true, address: true, service: true }, vec![]),
        (none, vec![other_address, other_service]),
    ] {
        let event = await_event(&mut rig, admin);
        rig.target.set_discovery_filter(filter);
        rig.wait(event).ok();
        let [_header, own, entries @ ..]: [DiscoveryEntry; 7] = rig.log(admin, lid::DISCOVERY, 0);
        assert_eq!((own.subtype, own.eflags.get()), (3, 2), "it offers persistent connections");
        let place = |it: &DiscoveryEntry| {
            format!("{}:{}", text::read(&it.traddr), text::read(&it.trsvcid)).parse().ok()
        };
        let mut shown: Vec<SocketAddr> = entries.iter().filter_map(place).collect();
        expected.extend([asked, referral.socket]);
        shown.sort_unstable();
        expected.sort_unstable();
        assert_eq!(shown, expected, "{filter:?}");
    }
}

#[test]
fn a_refused_read_leaves_the_changed_namespaces_listed() {
    let mut rig = rig();
    let admin = rig.host().admin;
    add_disk(&rig, Model::new(512));
    for offset in [2, 4100] {
        let command = GetLogPage::new(lid::CHANGED_NAMESPACES, offset, 8).command(0);
        assert_eq!(rig.call(admin, command, Data::In(8)).status(), Status::INVALID_FIELD);
    }
    assert_eq!(rig.log::<[u32; 2]>(admin, lid::CHANGED_NAMESPACES, 0), [2, 0]);
}

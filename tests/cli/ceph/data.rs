//! What hosts find in an image, through one gateway or two.

use std::collections::BTreeSet;
use std::thread;
use std::time::SystemTime;

use longbus_host::Data;
use longbus_host::wire::feature::notice;
use longbus_host::wire::identify::{self, cns};
use longbus_host::wire::opcode::nvm;
use longbus_host::wire::zerocopy::IntoBytes;
use longbus_host::wire::{Command, DsmRange, Status};
use rustix::process::Signal;
use serde_json::json;

use crate::ceph::rig::{
    Gateway, Host, Image, NQN, TIMEOUT, eventually, is_blocklisted, run, run_json, status,
};

const MIB: usize = 1 << 20;

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn deallocate(host: &mut Host, first: u64, blocks: u32) {
    let (mut command, mut range) = (Command::new(nvm::DATASET_MANAGEMENT, 1), DsmRange::default());
    command.cdw11 = Command::DSM_DEALLOCATE.into();
    range.slba = first.into();
    range.nlb = blocks.into();
    host.queue.execute(command, Data::Out(range.as_bytes().to_vec())).unwrap().success().unwrap();
}

fn describe(host: &Host) -> identify::Namespace {
    host.controller.fetch(identify::command(cns::NAMESPACE, 1)).unwrap()
}

#[test]
#[ignore = "needs a cluster"]
fn every_change_is_in_the_cluster_when_it_completes() {
    let image = Image::new("changes");
    let (writer, reader) = (image.gateway(), image.gateway());
    let (mut one, mut other, mut expected) = (writer.host(1), reader.host(2), vec![0; 16 * MIB]);
    // A cache would keep these zeros.
    assert_eq!(other.read(0, 64 << 10), expected[..64 << 10]);
    expected[512..13 * MIB].copy_from_slice(&noise(1, 13 * MIB - 512));
    one.queue.write(&one.namespace, 1, &expected[512..13 * MIB]).unwrap();
    // One sector; and a whole object with parts of two.
    for (first, blocks) in [(3u16, 1u16), (8000, 8500)] {
        deallocate(&mut one, first.into(), blocks.into());
        expected[usize::from(first) * 512..usize::from(first + blocks) * 512].fill(0);
    }
    for (first, len) in [(9, 512), (24_570, 8192)] {
        let command = one.namespace.command(nvm::WRITE_ZEROES, first as u64, len).unwrap();
        one.queue.execute(command, Data::None).unwrap().success().unwrap();
        expected[first * 512..][..len].fill(0);
    }
    drop(writer);
    assert!(other.read(0, 16 * MIB) == expected && image.contents() == expected);
    other.queue.flush(&other.namespace).unwrap();
    assert_eq!(run_json("rbd du changes")["images"][0]["used_size"], 12 * MIB);
}

#[test]
#[ignore = "needs a cluster"]
fn one_deallocation_can_cover_many_objects() {
    run("rbd create many --size 2M --object-size 4K --image-feature layering");
    let gateway = Image("many").gateway();
    let (mut host, mut expected) = (gateway.host(1), noise(2, 2 * MIB));
    host.queue.write(&host.namespace, 0, &expected).unwrap();
    deallocate(&mut host, 1, 4094);
    expected[512..2 * MIB - 512].fill(0);
    assert!(host.read(0, 2 * MIB) == expected);
}

#[test]
#[ignore = "needs a cluster"]
fn snapshots_and_ro_exports_are_read_only() {
    let image = Image::new("snapped");
    let live = image.gateway();
    let mut host = live.host(1);
    assert_eq!(host.write(1), Status::SUCCESS);
    run("rbd snap create snapped@monday");
    assert_eq!(host.write(2), Status::SUCCESS);
    for (options, byte, same_disk) in [("@monday", 1, false), (",ro", 2, true)] {
        let gateway = Gateway::serve(&image.export(options));
        let mut reader = gateway.host(2);
        assert_eq!(reader.write(3), Status::NAMESPACE_WRITE_PROTECTED);
        assert_eq!(reader.read(0, 4096), [byte; 4096]);
        assert_eq!(
            (describe(&reader).nsattr, describe(&reader).nguid == describe(&host).nguid),
            (1, same_disk)
        );
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_resize_reaches_the_hosts_of_every_gateway_unprompted() {
    let image = Image::new("resized");
    let gateways = [image.gateway(), image.gateway()];
    let follow = |resize: &dyn Fn(), bytes: usize| {
        let hosts = gateways.each_ref().map(|gateway| gateway.connect(1));
        hosts.iter().for_each(|host| host.enable_events(notice::NAMESPACES_CHANGED).unwrap());
        resize();
        for mut host in hosts {
            assert!(host.next_event(TIMEOUT).unwrap().is_some());
            let namespace = host.namespace(1).unwrap();
            assert_eq!(namespace.size_bytes(), bytes as u64);
            host.io_queue(2).unwrap().write(&namespace, bytes as u64 / 512 - 1, &[1; 512]).unwrap();
        }
    };
    let by_call = |size| {
        gateways[0].try_call("bdev_rbd_resize", json!({ "name": "export1", "new_size": size }))
    };
    follow(&|| drop(run("rbd resize resized --size 24M")), 24 * MIB);
    follow(&|| assert_eq!(by_call(32)["result"], true), 32 * MIB);
    assert!(by_call(8)["error"]["message"].to_string().contains("none shrinks"));
    follow(&|| drop(run("rbd resize resized --size 8M --allow-shrink")), 8 * MIB);
}

#[test]
#[ignore = "needs a cluster"]
fn gateways_agree_on_every_identifier_without_a_setting() {
    let identity = |image: &Image| {
        let gateway =
            Gateway::start(&format!("{} --listen tcp://127.0.0.1:0", image.export("")), |_| ());
        let host = gateway.host(1);
        let controller = host.controller.identity();
        assert_eq!(controller.cmic, 0b1011);
        (controller.subnqn, controller.sn, describe(&host).nguid)
    };
    let image = Image::new("named");
    let first = identity(&image);
    run("rbd rename named renamed");
    assert!(identity(&Image("renamed")) == first);
    let other = identity(&Image::new("named"));
    assert!(other.0 != first.0 && other.1 != first.1 && other.2 != first.2);
}

#[test]
#[ignore = "needs a cluster"]
fn controller_identifiers_never_collide_between_gateways_with_any_image_in_common() {
    let [x, y] = ["ids-x", "ids-y"].map(|name| Image::new(name).export(""));
    let (mut seen, mut kept) = (BTreeSet::new(), Vec::new());
    let mut connect = |gateway: &Gateway, count| {
        for controller in (0..count).map(|_| gateway.connect(1)) {
            assert!(seen.insert(controller.id()), "{} was issued twice", controller.id());
            kept.push(controller);
        }
    };
    let gateways =
        [x.clone(), format!("{y} {x}"), format!("mem:1M {x} {y}")].map(|it| Gateway::serve(&it));
    gateways.iter().for_each(|gateway| connect(gateway, 100));
    // Hosts still remember the controllers of a gateway that has died.
    let [first, _second, _third] = gateways;
    drop(first);
    connect(&Gateway::serve(&x), 3);
}

#[test]
#[ignore = "needs a cluster"]
fn a_gateway_that_stops_in_good_order_leaves_nothing_behind() {
    let image = Image::new("stopped");
    let (mut leaving, staying) = (image.gateway(), image.gateway());
    let address = image.members().remove(0);
    assert_eq!(leaving.host(1).write(1), Status::SUCCESS);
    leaving.signal(Signal::TERM);
    assert!(leaving.child.wait().unwrap().success());
    assert_eq!(image.members().len(), 1);
    assert_eq!(staying.host(1).write(2), Status::SUCCESS);
    staying.call("bdev_rbd_delete", json!({ "name": "export1" }));
    eventually("it leaves", || image.members().is_empty());
    assert!(!is_blocklisted(&address) && staying.connect(1).namespace_ids().unwrap().is_empty());
    run("rbd rm stopped");
}

/// Hosts of each gateway add to one counter, which fills `len` bytes at block `first`.
fn race(gateways: &[Gateway], first: u64, len: usize, rounds: u8) {
    let won = |gateway: &Gateway, host| {
        let mut host = gateway.host(host);
        let mut swap = |from: u8| {
            host.queue.compare_and_write(
                &host.namespace,
                first,
                &vec![from; len],
                &vec![from + 1; len],
            )
        };
        (0..rounds).filter(|&from| swap(from).unwrap()).collect::<Vec<_>>()
    };
    let mut wins: Vec<_> = thread::scope(|scope| {
        let racers = gateways.iter().chain(gateways).zip(1..);
        let racers = racers.map(|(gateway, host)| scope.spawn(move || won(gateway, host)));
        racers.collect::<Vec<_>>().into_iter().flat_map(|racer| racer.join().unwrap()).collect()
    });
    wins.sort_unstable();
    assert_eq!(wins, Vec::from_iter(0..rounds), "each round has one winner");
    assert_eq!(gateways[0].host(1).read(first, len), vec![rounds; len]);
}

#[test]
#[ignore = "needs a cluster"]
fn racing_pairs_through_two_gateways_have_one_winner() {
    let image = Image::new("raced");
    let gateways = [image.gateway(), image.gateway()];
    race(&gateways, 0, 512, 200);
    race(&gateways, 8193, 2048, 200);
    let gateways = [0, 1].map(|_| Gateway::serve(&image.export(",block=4096")));
    race(&gateways, 2048, 4096, 100);
    race(&gateways, 3068, 16_384, 100);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pair_keeps_to_the_layout_the_parent_and_the_snapshots_of_an_image() {
    let (parent, mut expected) = (Image::new("parent").gateway(), noise(3, 16 * MIB));
    let mut host = parent.host(1);
    host.queue.write(&host.namespace, 0, &expected).unwrap();
    run("ceph osd pool create objects 1");
    run("rbd namespace create rbd/inner");
    run("rbd snap create parent@base");
    run("rbd clone parent@base rbd/inner/child --rbd-default-clone-format 2 --data-pool objects \
         --object-size 1M --stripe-unit 64K --stripe-count 3");
    let gateway = Gateway::serve("rbd:rbd/inner/child");
    let mut host = gateway.host(1);
    assert_eq!((describe(&host).nsfeat & 2, describe(&host).nabsn.get()), (2, 127));
    let mut swap = |first: usize, old: &[u8], new: &[u8]| {
        host.queue.compare_and_write(&host.namespace, first as u64, old, new)
    };
    for (round, firsts) in [(0, [1, 124, 128, 7000]), (1, [1, 390, 7000, 32_764])] {
        let before = expected.clone();
        run(&format!("rbd snap create rbd/inner/child@{round}"));
        for first in firsts {
            let (old, new) =
                (&mut expected[first * 512..][..2048], noise((first + round) as u64 + 9, 2048));
            let almost = [&old[..2047], &[!old[2047]]].concat();
            assert!(!swap(first, &almost, &new).unwrap() && swap(first, old, &new).unwrap());
            old.copy_from_slice(&new);
        }
        assert!(run(&format!("rbd export rbd/inner/child@{round} -")) == before);
    }
    let across = swap(126, &expected[126 * 512..][..2048], &[0; 2048]);
    assert_eq!(status(across), Status::ATOMIC_WRITE_UNIT_EXCEEDED);
    assert!(Image("inner/child").contents() == expected);
}

#[test]
#[ignore = "needs a cluster"]
fn a_pair_never_goes_around_a_journal() {
    run("rbd create journaled --size 16M --image-feature exclusive-lock,journaling");
    let gateway = Image("journaled").gateway();
    let Host { queue, namespace, .. } = &mut gateway.host(1);
    let long = queue.compare_and_write(namespace, 0, &[0; 1024], &[1; 1024]);
    assert_eq!(status(long), Status::ATOMIC_WRITE_UNIT_EXCEEDED);
    assert!(queue.compare_and_write(namespace, 0, &[0; 512], &[1; 512]).unwrap());
}

#[test]
#[ignore = "needs a cluster"]
fn gateways_take_turns_with_an_exclusive_lock_and_outlive_its_holder() {
    run("rbd create locked --size 16M");
    let image = Image("locked");
    let gateways = [image.gateway(), image.gateway()];
    assert!(gateways[0].log().contains("exclusive-lock") && gateways[0].subsystem()["nqn"] == NQN);
    race(&gateways, 8192, 1024, 10);
    let [mut holder, mut other] = gateways.each_ref().map(|gateway| gateway.host(1));
    assert_eq!(holder.write(1), Status::SUCCESS);
    gateways[0].freeze();
    holder.send_write(2);
    assert_eq!(other.write(3), Status::SUCCESS);
    // Breaking the lock has cut its time on the blocklist to an hour.
    let evicted = image.ledger()["evicted"].as_object().unwrap().values().next().unwrap().clone();
    eventually("it is on the blocklist for years", || {
        let list = String::from_utf8(run("ceph osd blocklist ls")).unwrap();
        let prefix = format!("{} ", evicted["member"]["address"].as_str().unwrap());
        let until = list.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap();
        let this_year = 1970 + SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 31_556_952;
        until[..4].parse::<u64>().unwrap() > this_year + 5
    });
    gateways[0].signal(Signal::CONT);
    gateways[0].await_recovery();
    let mut again = gateways[0].host(1);
    assert_eq!((again.read(0, 4096), again.write(4)), (vec![3; 4096], Status::SUCCESS));
    // This reads by the object map.
    let contents = image.contents();
    assert!(contents[..4096] == [4; 4096] && contents[4 * MIB..][..1024] == [10; 1024]);
}

//! Reservations across gateways, and gateways that are slow, frozen or shut out.

use std::thread;
use std::time::Duration;

use longbus_host::Reserve;
use longbus_host::wire::Status;
use rustix::process::Signal;

use crate::ceph::rig::{Gateway, Host, Image, cluster_file, eventually, is_blocklisted, run};

const CONFLICT: Status = Status::RESERVATION_CONFLICT;
const SUCCESS: Status = Status::SUCCESS;
const PREEMPT: Reserve = Reserve::Preempt { key: 2, victim: 1, rtype: 1, abort: true };

/// Host 1 holds the reservation through one gateway, and host 2 is registered through the other.
fn holder_and_rival(one: &Gateway, other: &Gateway) -> (Host, Host) {
    let (mut holder, mut rival) = (one.host(1), other.host(2));
    holder.register(1);
    rival.register(2);
    assert_eq!(holder.reserve(Reserve::Acquire { key: 1, rtype: 1 }), SUCCESS);
    assert_eq!((holder.write(1), rival.write(2)), (SUCCESS, CONFLICT));
    (holder, rival)
}

/// A gateway whose librbd sends two writes a second, and holds the rest back.
pub fn slow_gateway(image: &Image) -> Gateway {
    let table = format!(r#"disk = "rbd:rbd/{}", ceph.rbd_qos_write_iops_limit = "2""#, image.0);
    Gateway::with_namespaces(&format!("{{ {table} }}"))
}

/// Leaves some writes of `byte` inside a slow gateway's librbd, beyond recall.
pub fn queue_up(host: &mut Host, byte: u8) {
    (0..9).for_each(|_| host.send_write(byte));
    host.queue.wait().unwrap().unwrap().success().unwrap();
}

/// Whether any of the commands that `host` has under way succeeds, after those that have.
fn successes(host: &mut Host) -> usize {
    let ended = std::iter::from_fn(|| host.queue.wait().ok().flatten());
    ended.filter(|done| done.status().is_success()).count()
}

#[test]
#[ignore = "needs a cluster"]
fn a_reservation_holds_on_every_gateway_and_outlives_them() {
    let image = Image::new("reserved");
    // Reservations belong to the image, whatever a gateway calls it.
    let renamed = image.export(",uuid=00000000-0000-0000-0000-000000000001");
    let (one, other) = (image.gateway(), Gateway::serve(&renamed));
    let (mut holder, mut rival) = holder_and_rival(&one, &other);
    assert_eq!((other.host(1).write(3), one.host(2).write(4)), (SUCCESS, CONFLICT));
    assert_eq!(rival.reserve(PREEMPT), SUCCESS);
    assert_eq!((holder.write(5), rival.write(6)), (CONFLICT, SUCCESS));
    assert_eq!(holder.controller.reservation_notification().unwrap().map(|it| it.kind), Some(1));
    drop((one, other));

    let gateway = image.gateway();
    let mut fenced = gateway.host(1);
    assert_eq!((fenced.write(7), fenced.read(0, 4096)), (CONFLICT, vec![6; 4096]));
    let report = fenced.queue.reservation(&fenced.namespace).unwrap();
    assert_eq!(
        report.registrants.iter().map(|it| (it.key, it.holds)).collect::<Vec<_>>(),
        [(2, true)]
    );
}

#[test]
#[ignore = "needs a cluster"]
fn racing_changes_through_two_gateways_are_atomic() {
    let image = Image::new("contended");
    let gateways = [image.gateway(), image.gateway()];
    let mut hosts: Vec<_> =
        (1..=6).map(|key| (u64::from(key), gateways[usize::from(key % 2)].host(key))).collect();
    let mut all = |change: fn(u64) -> Reserve| {
        thread::scope(|scope| {
            let racers =
                hosts.iter_mut().map(|(key, host)| scope.spawn(|| host.reserve(change(*key))));
            let statuses =
                racers.collect::<Vec<_>>().into_iter().map(|racer| racer.join().unwrap());
            statuses.filter(|status| *status == SUCCESS).count()
        })
    };
    assert_eq!(all(|key| Reserve::Register { key, persist: None }), 6);
    for _ in 0..10 {
        assert_eq!(all(|key| Reserve::Acquire { key, rtype: 1 }), 1);
        assert_eq!(all(|key| Reserve::Release { key, rtype: 1 }), 6);
    }
    for (_, host) in &mut hosts {
        let report = host.queue.reservation(&host.namespace).unwrap();
        assert_eq!((report.registrants.len(), report.rtype), (6, None));
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_host_is_fenced_on_a_gateway_that_was_frozen_during_the_preempt() {
    let image = Image::new("preempted");
    let (frozen, other) = (slow_gateway(&image), image.gateway());
    let ((mut holder, mut rival), address) =
        (holder_and_rival(&frozen, &other), image.members().remove(0));
    queue_up(&mut holder, 3);
    frozen.freeze();
    holder.send_write(4);
    assert_eq!((rival.reserve(PREEMPT), rival.write(5)), (SUCCESS, SUCCESS));
    assert!(is_blocklisted(&address));
    frozen.signal(Signal::CONT);
    assert!(successes(&mut holder) < 8);
    frozen.await_recovery();
    assert_eq!(frozen.host(1).write(6), CONFLICT);
    assert_eq!(image.contents()[..4096], [5; 4096]);
    assert_eq!(frozen.host(2).write(7), SUCCESS);
}

#[test]
#[ignore = "needs a cluster"]
fn a_preempt_waits_for_the_writes_that_a_slow_gateway_has_begun() {
    let image = Image::new("drained");
    let (slow, other) = (slow_gateway(&image), image.gateway());
    let (mut holder, mut rival) = holder_and_rival(&slow, &other);
    queue_up(&mut holder, 3);
    assert_eq!((rival.reserve(PREEMPT), rival.write(4)), (SUCCESS, SUCCESS));
    assert_eq!((successes(&mut holder), holder.write(5)), (8, CONFLICT));
    assert_eq!(rival.read(0, 4096), [4; 4096]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_frozen_gateway_cannot_land_an_old_write_over_a_newer_one() {
    let image = Image::new("overtaken");
    let (frozen, other) = (slow_gateway(&image), image.gateway());
    let (mut old_path, mut new_path) = (frozen.host(1), other.host(1));
    queue_up(&mut old_path, 1);
    frozen.freeze();
    old_path.send_write(2);
    // A host gives up on a path after some seconds. Only a call of the last second would do instead.
    thread::sleep(Duration::from_secs(1));
    assert_eq!(new_path.write(3), SUCCESS);
    frozen.signal(Signal::CONT);
    frozen.await_recovery();
    assert!(successes(&mut old_path) < 8 && old_path.queue.poll().is_err());
    assert_eq!(frozen.host(1).read(0, 4096), [3; 4096]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_write_waits_for_the_earlier_ones_of_a_slow_gateway() {
    let image = Image::new("slow");
    let (slow, other) = (slow_gateway(&image), image.gateway());
    let (mut old_path, mut new_path) = (slow.host(1), other.host(1));
    thread::sleep(Duration::from_secs(1));
    queue_up(&mut old_path, 1);
    assert_eq!((new_path.write(2), successes(&mut old_path)), (SUCCESS, 8));
    assert_eq!(old_path.read(0, 4096), [2; 4096]);
    assert_eq!(image.ledger()["evictions"], 0);
}

#[test]
#[ignore = "needs a cluster"]
fn a_gateway_that_finds_it_was_frozen_drops_what_hosts_had_sent() {
    let image = Image::new("woken");
    let gateway = image.gateway();
    let mut host = gateway.host(1);
    assert_eq!(host.write(1), SUCCESS);
    gateway.freeze();
    host.send_write(2);
    thread::sleep(Duration::from_millis(3100));
    gateway.signal(Signal::CONT);
    assert_eq!(successes(&mut host), 0);
    gateway.await_recovery();
    assert_eq!(gateway.host(1).read(0, 4096), [1; 4096]);
    assert_eq!((image.members().len(), &image.ledger()["evictions"]), (1, &0.into()));
}

#[test]
#[ignore = "needs a cluster"]
fn a_gateway_on_the_blocklist_fails_as_a_path_and_comes_back() {
    let image = Image::new("listed");
    let gateway = slow_gateway(&image);
    let mut host = gateway.host(1);
    (0..30).for_each(|_| host.send_write(1));
    run(&format!("ceph osd blocklist add {}", image.members()[0]));
    run("rbd rename listed moved");
    // Linux would pass a media error on to its user, but takes these to another path.
    let statuses: Vec<_> = std::iter::from_fn(|| Some(host.queue.wait().ok()??.status())).collect();
    assert!(
        statuses.iter().all(|status| status.is_success() || status.code() >> 8 == 3),
        "{statuses:?}"
    );
    gateway.await_recovery();
    assert!(host.queue.poll().is_err());
    assert_eq!(gateway.host(1).write(2), SUCCESS);
}

#[test]
#[ignore = "needs a cluster"]
fn a_change_that_nobody_announced_is_found() {
    let image = Image::new("unannounced");
    let gateway = image.gateway();
    let (mut holder, _rival) = holder_and_rival(&gateway, &gateway);
    // As if another gateway had stored it and died: the reservation passes to host 2.
    let name = image.ledger_name();
    let stored = String::from_utf8(run(&format!("rados --pool rbd get {name} -"))).unwrap();
    let mut record: serde_json::Value =
        serde_json::from_str(stored.split_once('\n').unwrap().1).unwrap();
    record["held"]["holder"] = uuid::Uuid::from_bytes([2; 16]).to_string().into();
    record["sequence"] = 100.into();
    let mut ledger = image.ledger();
    let revision = ledger["revision"].as_u64().unwrap() + 1;
    ledger["revision"] = revision.into();
    ledger["record_revision"] = revision.into();
    image.replace_ledger(&ledger, &record.to_string());
    eventually("host 1 is fenced", || holder.write(1) == CONFLICT);
}

#[test]
#[ignore = "needs a cluster"]
fn a_gateway_whose_ledger_was_deleted_does_not_write() {
    let image = Image::new("forgotten");
    let gateway = image.gateway();
    run(&format!("rados --pool rbd rm {}", image.ledger_name()));
    eventually("it notices", || gateway.log().contains("not open again yet"));
    let _other = image.gateway();
    eventually("it refuses the new ledger", || gateway.log().contains("made anew"));
    assert_eq!(gateway.host(1).write(1), Status::PATH_INACCESSIBLE);
}

#[test]
#[ignore = "needs a cluster"]
fn a_ledger_that_was_made_anew_is_noticed_even_at_the_same_revision() {
    let image = Image::new("remade");
    let gateway = image.gateway();
    assert_eq!(gateway.host(1).write(1), Status::SUCCESS);
    let mut ledger = image.ledger();
    ledger["birth"] = uuid::Uuid::max().to_string().into();
    image.replace_ledger(&ledger, "");
    eventually("it refuses the new ledger", || gateway.log().contains("made anew"));
    assert_eq!(gateway.host(1).write(2), Status::PATH_INACCESSIBLE);
}

#[test]
#[ignore = "needs a cluster"]
fn without_the_right_to_blocklist_writes_wait_for_a_dead_gateway() {
    let image = Image::new("unarmed");
    let keyring = cluster_file("unarmed.keyring");
    let export = format!("rbd:rbd/unarmed,user=unarmed,keyring={}", keyring.display());
    let (dead, gateway) = (image.gateway(), Gateway::serve(&export));
    let mut host = gateway.host(1);
    drop(dead);
    // The last roll call covers writes for a second.
    thread::sleep(Duration::from_millis(1100));
    thread::scope(|scope| {
        let write = scope.spawn(|| host.write(1));
        eventually("it says why", || gateway.log().contains("cannot blocklist"));
        assert!(!write.is_finished() && gateway.host(2).read(0, 512) == [0; 512]);
        // One that has the right clears the way.
        assert_eq!(image.gateway().host(3).write(1), Status::SUCCESS);
    });
}

#[test]
#[ignore = "needs a cluster"]
fn a_ledger_with_a_wrong_stamp_is_refused() {
    let image = Image::new("defaced");
    drop(image.gateway());
    run(&format!("rados --pool rbd rmxattr {} stamp", image.ledger_name()));
    assert!(image.gateway().log().contains("its stamp is not its own"));
}

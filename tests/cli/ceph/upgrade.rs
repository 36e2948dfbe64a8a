//! A gateway that is upgraded while it serves.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use longbus_host::Reserve;
use longbus_host::wire::Status;

use crate::ceph::rig::{Host, Image, eventually};

fn load(host: &mut Host, first: u64, done: &AtomicBool) {
    for byte in (1..=255).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
        host.queue.write(&host.namespace, first, &[byte; 32_768]).unwrap();
        assert_eq!(host.read(first, 32_768), [byte; 32_768]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn an_upgrade_under_load_keeps_connections_identifiers_and_fencing() {
    let image = Image::new("upgraded");
    let (mut gateway, other) = (image.gateway(), image.gateway());
    let (mut host, mut rival, done) = (gateway.host(1), other.host(2), AtomicBool::new(false));
    host.register(1);
    rival.register(2);
    assert_eq!(host.reserve(Reserve::Acquire { key: 1, rtype: 3 }), Status::SUCCESS);
    let _successor = thread::scope(|scope| {
        scope.spawn(|| load(&mut host, 0, &done));
        scope.spawn(|| load(&mut rival, 64, &done));
        let upgraded = scope.spawn(|| (gateway.upgrade(), gateway.exit())).join();
        done.store(true, Ordering::Relaxed);
        let (successor, ended) = upgraded.unwrap();
        assert!(ended.success());
        successor
    });

    let id = u64::from(host.controller.id());
    eventually("the new process has the old identifier", || {
        let ledger = image.ledger();
        let members = ledger["members"].as_object().unwrap().values();
        let mut runs = members.flat_map(|member| member["ids"].as_array().unwrap());
        runs.any(|run| (run[0].as_u64()..=run[1].as_u64()).contains(&Some(id)))
    });
    assert_eq!((image.members().len(), &image.ledger()["evictions"]), (2, &0.into()));
    let taken = [host.controller.id(), rival.controller.id()];
    assert!((0..70).all(|_| !taken.contains(&gateway.connect(3).id())));
    assert_eq!(
        (host.write(1), gateway.host(3).write(2)),
        (Status::SUCCESS, Status::RESERVATION_CONFLICT)
    );
    let preempt = Reserve::Preempt { key: 2, victim: 1, rtype: 1, abort: false };
    assert_eq!(
        (rival.reserve(preempt), host.write(3)),
        (Status::SUCCESS, Status::RESERVATION_CONFLICT)
    );
}

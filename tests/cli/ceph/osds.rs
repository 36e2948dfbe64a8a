//! A second OSD that stops, or fills up. Each test has its own, with a pool that no other uses.

use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use longbus_host::Reserve;
use longbus_host::wire::Status;
use rustix::process::{Pid, Signal, kill_process};

use crate::ceph::rig::{Gateway, Image, cluster_file, eventually, run, run_json};

const MIB: usize = 1 << 20;

/// It is killed when dropped.
struct Osd(Child);

impl Osd {
    /// One of 64 MiB, which alone holds the pool `name`.
    fn start(name: &str) -> Self {
        let uuid = uuid::Uuid::new_v4();
        let id = run_json(&format!("ceph osd create {uuid}"))["osdid"].to_string();
        let folder = cluster_file(name);
        fs::create_dir(&folder).unwrap();
        let key = run(&format!("ceph auth get-or-create osd.{id} mon allow\t* osd allow\t*"));
        fs::write(folder.join("keyring"), key).unwrap();
        let command = || {
            let mut command = Command::new("ceph-osd");
            command.env("CEPH_CONF", cluster_file("ceph.conf")).stderr(Stdio::null());
            command.args(["--id", &id, "--osd-uuid", &uuid.to_string()]);
            command.args(["--crush-location", &format!("root={name}")]);
            command.args(["--memstore-device-bytes", &(64 * MIB).to_string()]);
            command.arg("--osd-data").arg(&folder).arg("--keyring").arg(folder.join("keyring"));
            command
        };
        assert!(command().arg("--mkfs").status().unwrap().success());
        run(&format!("ceph osd crush add-bucket {name} root"));
        let osd = Self(command().arg("--foreground").spawn().unwrap());
        run(&format!("ceph osd crush rule create-replicated {name} {name} osd"));
        run(&format!("ceph osd pool create {name} 1 1 replicated {name}"));
        osd
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Osd {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
#[ignore = "needs a cluster"]
fn an_osd_that_stops_holds_up_writes_and_none_of_them_lands_late() {
    let osd = Osd::start("far");
    run("rbd create split --size 16M --image-feature layering --data-pool far");
    let gateways = [0, 1].map(|_| Gateway::serve("rbd:rbd/split"));
    let [mut old_path, mut new_path] = gateways.each_ref().map(|gateway| gateway.host(1));
    assert_eq!([old_path.write(1), new_path.write(2)], [Status::SUCCESS; 2]);
    osd.signal(Signal::STOP);
    old_path.send_write(3);
    // Nothing shows when it is in librbd, and until then the other gateway could have it failed.
    thread::sleep(Duration::from_secs(2));
    thread::scope(|scope| {
        let write = scope.spawn(|| new_path.write(4));
        eventually("its gateway is shut out", || Image("split").ledger()["evictions"] == 1);
        // The ledger is on the first OSD, so the other gateway stays online.
        let is_waiting = !write.is_finished() && gateways[1].is_online(1);
        osd.signal(Signal::CONT);
        assert!(is_waiting);
        assert_eq!(write.join().unwrap(), Status::SUCCESS);
    });
    gateways[0].await_recovery();
    assert_eq!(gateways[0].host(1).read(0, 4096), [4; 4096]);
}

#[test]
#[ignore = "needs a cluster"]
fn in_a_full_pool_writes_wait_while_reads_and_fencing_go_on() {
    let _osd = Osd::start("small");
    run("rbd create small/full --size 16M --image-feature layering");
    let gateways = [0, 1].map(|_| Gateway::serve("rbd:small/full"));
    let [mut writer, mut rival] = [gateways[0].host(1), gateways[1].host(2)];
    assert_eq!(writer.write(1), Status::SUCCESS);
    let filler = cluster_file("filler");
    fs::write(&filler, vec![1; 61 * MIB]).unwrap();
    run(&format!("rados --pool small put filler {} -b {}", filler.display(), 61 * MIB));
    eventually("the pool is full", || {
        let pools = run_json("ceph osd pool ls detail");
        let mut pools = pools.as_array().unwrap().iter();
        pools.any(|it| it["pool_name"] == "small" && it["flags_names"].to_string().contains("full"))
    });
    // Each of these makes the ledger's record longer, and brings its gateway the new OSD map.
    writer.register(1);
    rival.register(2);
    assert_eq!(writer.reserve(Reserve::Acquire { key: 1, rtype: 1 }), Status::SUCCESS);
    assert_eq!(rival.write(2), Status::RESERVATION_CONFLICT);
    thread::scope(|scope| {
        let write = scope.spawn(|| writer.write(3));
        // Nothing shows that a write waits.
        thread::sleep(Duration::from_secs(2));
        let reads = gateways.each_ref().map(|gateway| gateway.host(3).read(0, 4096));
        let has_waited = !write.is_finished();
        run("rados --pool small rm filler --force-full");
        assert!(has_waited && reads == [[1; 4096]; 2]);
        assert_eq!(write.join().unwrap(), Status::SUCCESS);
    });
    assert_eq!(rival.read(0, 4096), [3; 4096]);
}

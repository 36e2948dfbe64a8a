//! Managing a server while a disk or its state folder does not answer. tests/root/storage.test runs it.

use std::{fs, thread};

use crate::harness::Folder;
use longbus_host::wire::opcode::nvm;
use longbus_host::{Controller, Data, Queue};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{NQN, Server, Volume, eventually, field, system};
use crate::manage::hosts::{resize, serve_file, spdk_address};
use crate::manage::toml;

/// Every kind of call, about objects other than the stalled disk and its namespace.
fn manage_the_rest(server: &Server) {
    let other = "nqn.2026-12.org.example:other";
    let host = json!({ "nqn": NQN, "host": other });
    let listener = json!({ "nqn": other, "listen_address": spdk_address("127.0.0.1", 0) });
    for (method, params) in [
        ("bdev_null_create", json!({ "name": "n", "block_size": 512, "num_blocks": 8 })),
        ("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "bdev_name": "n" } })),
        ("bdev_set_qos_limit", json!({ "name": "n", "rw_ios_per_sec": 1000 })),
        ("bdev_null_delete", json!({ "name": "n" })),
        ("nvmf_subsystem_add_host", host.clone()),
        ("nvmf_subsystem_remove_host", host),
        ("nvmf_create_subsystem", json!({ "nqn": other })),
        ("nvmf_subsystem_add_listener", listener),
        ("nvmf_delete_subsystem", json!({ "nqn": other })),
        ("nvmf_subsystem_get_qpairs", json!({ "nqn": NQN })),
        ("framework_get_config", json!({ "name": "bdev" })),
    ] {
        server.call(method, params);
    }
    for method in ["nvmf_get_stats", "bdev_get_iostat", "bdev_get_bdevs", "longbus_get_status"] {
        server.call(method, json!({}));
    }
    let mut controller = server.connect();
    let healthy = controller.namespace(2).unwrap();
    controller.io_queue(8).unwrap().write(&healthy, 0, &[1; 512]).unwrap();
}

/// Leaves a write of sevens in namespace 1, which is frozen.
fn begin_write(controller: &Controller, queue: &mut Queue) {
    let write = controller.namespace(1).unwrap().command(nvm::WRITE, 0, 512).unwrap();
    queue.submit(write, Data::Out([7; 512][..].into()), 0).unwrap();
    // The write has begun once a command behind it has ended.
    let read = controller.namespace(2).unwrap().command(nvm::READ, 0, 512).unwrap();
    queue.submit(read, Data::In(vec![0; 512]), 1).unwrap();
    assert_eq!(queue.wait().unwrap().unwrap().tag, 1);
}

#[test]
#[ignore = "needs root"]
fn a_stalled_disk_holds_up_only_the_calls_about_it() {
    let folder = Folder::new();
    let folder = &*folder;
    let volume = Volume::new(folder, "mount");
    resize(&folder.join("mount/disk.img"), 1 << 20);
    let server = &serve_file(folder, &toml(&["mount/disk.img", "mem:1M"]));
    let mut controller = server.connect();
    let mut queue = controller.io_queue(8).unwrap();
    thread::scope(|scope| {
        let frozen = volume.freeze();
        begin_write(&controller, &mut queue);

        let remove = json!({ "nqn": NQN, "nsid": 1 });
        let removal = scope.spawn(|| server.call("nvmf_subsystem_remove_ns", remove));
        eventually(|| controller.namespace(1).is_err());
        // Served again now, the disk could have newer data overwritten by the stalled write.
        let again =
            json!({ "nqn": NQN, "namespace": { "bdev_name": format!("{NQN}/1"), "nsid": 9 } });
        let addition = scope.spawn(|| server.call("nvmf_subsystem_add_ns", again));
        let rest = scope.spawn(|| manage_the_rest(server));
        eventually(|| rest.is_finished());
        assert!(!removal.is_finished() && !addition.is_finished());
        drop(frozen);
    });
    assert_eq!(controller.namespace_ids().unwrap(), [2, 9]);
}

#[test]
#[ignore = "needs root"]
fn a_stop_flushes_the_healthy_disks_at_once_and_names_the_stalled_one() {
    let folder = Folder::new();
    let [stalled, healthy] = ["stalled", "healthy"].map(|name| Volume::new(&folder, name));
    let images = ["stalled/disk.img", "healthy/disk.img"];
    images.iter().for_each(|image| resize(&folder.join(image), 1 << 20));
    let mut server = serve_file(&folder, &(toml(&images) + "direct = false"));
    let mut controller = server.connect();
    let mut queue = controller.io_queue(8).unwrap();
    queue.write(&controller.namespace(2).unwrap(), 0, &[8; 512]).unwrap();
    let frozen = stalled.freeze();
    begin_write(&controller, &mut queue);

    server.signal(Signal::TERM);
    let names_it_alone = |line: &str| {
        line.contains("waiting for") && line.contains(images[0]) && !line.contains(images[1])
    };
    eventually(|| server.log().lines().any(names_it_alone));
    healthy.cut_power();
    drop(frozen);
    // Its last flush of the healthy disk finds that without power.
    assert_eq!(server.exit().code(), Some(1));
    healthy.mount_again();
    for (image, byte) in images.into_iter().zip([7, 8]) {
        assert_eq!(fs::read(folder.join(image)).unwrap()[..512], [byte; 512], "{image}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_frozen_state_folder_holds_up_no_upgrade_query_or_stop() {
    let folder = Folder::new();
    let volume = Volume::new(&folder, "state");
    system(&folder, "rmdir state/lost+found");
    let file = format!("target.metrics = '127.0.0.1:0'\n{}", toml(&["disk.img"]));
    let mut server = serve_file(&folder, &file);
    let mut controller = server.connect();
    let mut queue = controller.io_queue(8).unwrap();
    let disk = controller.namespace(1).unwrap();
    let frozen = volume.freeze();
    let successor = server.upgrade();
    // It is thawed before its process is waited for, also after a failure.
    let _frozen = frozen;
    assert!(server.exit().success());
    queue.write(&disk, 0, &[7; 512]).unwrap();
    assert!(server.command("status").contains("1 writes"));
    assert!(server.metrics().contains("longbus_namespace"));
    successor.signal(Signal::TERM);
    // The kernel keeps the process until the thaw, since one of its threads is writing there.
    let main_thread = format!("/proc/{}/status", successor.report["pid"]);
    eventually(|| fs::read_to_string(&main_thread).map_or(true, |it| field(&it, "State") == "Z"));
    assert!(!server.log().contains("ERROR"));
}

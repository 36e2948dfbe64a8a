//! Managing a server while one of its disks does not answer. tests/root/storage.test runs it.

use std::thread;

use crate::harness::Folder;
use longbus_host::Data;
use longbus_host::wire::opcode::nvm;
use serde_json::json;

use crate::harness::{NQN, Server, Undo, eventually, system};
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

#[test]
#[ignore = "needs root"]
fn a_stalled_disk_holds_up_only_the_calls_about_it() {
    let folder = Folder::new();
    let folder = &*folder;
    resize(&folder.join("volume"), 32 << 20);
    for line in ["mkfs.ext4 -q volume", "mkdir mount", "mount -o loop volume mount"] {
        system(folder, line);
    }
    let _mount = Undo(folder, "umount --lazy mount");
    resize(&folder.join("mount/disk.img"), 1 << 20);
    let server = &serve_file(folder, &toml(&["mount/disk.img", "mem:1M"]));
    let mut controller = server.connect();
    let (stalled, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    thread::scope(|scope| {
        system(folder, "fsfreeze --freeze mount");
        let frozen = Undo(folder, "fsfreeze --unfreeze mount");
        let write = stalled.command(nvm::WRITE, 0, 512).unwrap();
        queue.submit(write, Data::Out([7; 512][..].into()), 0).unwrap();
        // The write has begun once a command behind it has ended.
        let read = controller.namespace(2).unwrap().command(nvm::READ, 0, 512).unwrap();
        queue.submit(read, Data::In(vec![0; 512]), 1).unwrap();
        assert_eq!(queue.wait().unwrap().unwrap().tag, 1);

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

//! Protection information through the file and through RPC.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::harness::Folder;
use longbus_wire::Status;
use longbus_wire::protection::{Format, Guard, Type};
use serde_json::json;

use crate::harness::{NQN, Server};
use crate::manage::{config, toml};

#[test]
fn a_protected_file_outlasts_a_restart_and_reports_a_flipped_bit() {
    let folder = Folder::new();
    let disk = fs::File::create_new(folder.join("disk")).unwrap();
    disk.set_len(1 << 20).unwrap();
    let text = toml(&["disk"]) + "protection = { type = 1, guard_bits = 64 }\n";
    let mut block = [0; 512];
    for hide in [true, false] {
        fs::write(folder.join("file"), format!("{text}hide_protection = {hide}\n")).unwrap();
        let server = Server::start(&folder, "--config file");
        let mut controller = server.connect();
        let (namespace, mut queue) =
            (controller.namespace(1).unwrap(), controller.io_queue(4).unwrap());
        assert_eq!(namespace.protection, (!hide).then(|| Format::new(Type::One, Guard::Crc64)));
        if hide {
            queue.write(&namespace, 0, &[7; 1024]).unwrap();
            disk.write_all_at(&[6], 4096).unwrap();
        }
        queue.read(&namespace, 1, &mut block).unwrap();
        assert_eq!(block, [7; 512]);
        let damaged = queue.read(&namespace, 0, &mut block).unwrap_err();
        assert!(damaged.to_string().contains(&Status::GUARD_CHECK_ERROR.to_string()), "{damaged}");
    }
}

#[test]
fn spdk_s_parameters_show_and_hide_it_and_are_saved() {
    let folder = Folder::new();
    let server = Server::start(&folder, "--state-dir state");
    let disk = |name, md_size, format| {
        json!({ "name": name, "block_size": 512, "num_blocks": 100, "md_size": md_size,
                "md_interleave": true, "dif_type": 3, "dif_pi_format": format })
    };
    let wrong = server.send(
        &json!({ "id": 1, "method": "bdev_malloc_create", "params": disk("a", 32, 0) }).to_string(),
    );
    assert!(wrong["error"]["message"].as_str().unwrap().contains("md_size"), "{wrong}");
    server.call("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true }));
    for (name, hide) in [("shown", false), ("hidden", true), ("stripped", false)] {
        if name == "stripped" {
            server.call(
                "nvmf_create_transport",
                json!({ "trtype": "TCP", "dif_insert_or_strip": true }),
            );
        }
        server.call("bdev_malloc_create", disk(name, 16, 2));
        let namespace = json!({ "bdev_name": name, "hide_metadata": hide });
        server.call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": namespace }));
    }
    let address = json!({ "trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": "0" });
    server.call("nvmf_subsystem_add_listener", json!({ "nqn": NQN, "listen_address": address }));
    drop(server);

    let server = Server::start(&folder, "--state-dir state");
    let controller = server.connect();
    let seen = [1, 2, 3]
        .map(|id| controller.namespace(id).map(|it| (it.block_count, it.metadata_bytes)).unwrap());
    assert_eq!(seen, [(100, 16), (100, 0), (100, 0)]);
    let listed = &server.call("bdev_get_bdevs", json!({ "name": "shown" }))[0];
    assert_eq!((&listed["num_blocks"], &listed["dif_type"]), (&json!(100), &json!(3)));
    let saved = ["bdev", "nvmf"]
        .map(|name| server.call("framework_get_config", json!({ "name": name })).to_string())
        .concat();
    for parameter in
        [r#""dif_pi_format":2"#, r#""hide_metadata":true"#, r#""dif_insert_or_strip":true"#]
    {
        assert!(saved.contains(parameter), "{parameter} is not in {saved}");
    }
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    for (settings, cause) in [
        ("protection = { type = 4 }", "no protection type 4"),
        ("protection = { type = 1, guard_bits = 32 }", "32-bit guard"),
        ("hide_protection = true", "hide_protection"),
        ("passthrough = { io = [2] }\ndirect = false", "direct"),
        ("passthrough = { io = [2] }\nwrite_cache = false", "write_cache"),
    ] {
        let output = config("check", &format!("{}{settings}\n", toml(&["disk"])));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{settings}: {said}");
    }
}

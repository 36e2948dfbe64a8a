//! The ways to name an image and reach its cluster.

use std::fs;
use std::process::Command;

use longbus_host::wire::Status;
use serde_json::{Value, json};

use crate::ceph::rig::{Gateway, Image, NQN, cluster_file, run};
use crate::harness::{Folder, longbus};

/// Runs `longbus config`, which opens no disk.
fn config(action: &str, text: &str) -> (Value, String) {
    let folder = Folder::new();
    fs::write(folder.join("file"), text).unwrap();
    let output = longbus(&folder, &format!("config {action} file --json")).output().unwrap();
    (serde_json::from_slice(&output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn what_cannot_work_is_refused_without_a_cluster() {
    for (table, cause) in [
        (r#"disk = "rbd:image""#, "POOL/"),
        (r#"disk = "rbd:p/i", direct = true"#, "direct does not apply to rbd:"),
        (r#"disk = "rbd:p/i", protection = { type = 1 }"#, "not supported on rbd"),
        (r#"disk = "rbd:p/i", reservation_file = "kept""#, "keeps its reservations itself"),
        (r#"disk = "rbd:p/i", reservations = false"#, "other gateways"),
        (r#"disk = "rbd:p/i", ceph.rbd_cache = "true""#, "always false"),
        (r#"disk = "rbd:p/i", ceph.key = "hunter2""#, "is a secret"),
        (r#"disk = "mem:1M", ceph.user = "a""#, "ceph does not apply to mem:"),
    ] {
        let (_, error) = config(
            "check",
            &format!("[[subsystem]]\nnqn = \"{NQN}\"\nnamespace = [{{ {table} }}]"),
        );
        assert!(error.contains(cause) && !error.contains("hunter2"), "{table}: {error}");
    }
}

#[test]
fn spdks_images_are_imported() {
    let disk = json!({
        "name": "d", "pool_name": "p", "rbd_name": "i", "block_size": 4096, "user_id": "u",
        "read_only": true, "config": { "mon_host": "192.0.2.1" },
    });
    let calls = json!([
        { "method": "bdev_rbd_create", "params": disk },
        { "method": "nvmf_create_subsystem", "params": { "nqn": NQN } },
        { "method": "nvmf_subsystem_add_ns", "params": { "nqn": NQN, "namespace": { "bdev_name": "d" } } },
    ]);
    let (imported, _) = config(
        "import",
        &json!({ "subsystems": [{ "subsystem": "nvmf", "config": calls }] }).to_string(),
    );
    let text = imported["toml"].as_str().unwrap();
    for part in
        ["rbd:p/i", "user = \"u\"", "192.0.2.1", "read_only = true", "ana_reporting = false"]
    {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(config("check", text).0["valid"], true);
}

#[test]
#[ignore = "needs a cluster"]
fn the_user_and_its_files_come_from_the_environment_the_export_the_file_or_a_call() {
    let image = Image::new("reached");
    let [conf, keyring] =
        ["ceph.conf", "gateway.keyring"].map(|name| cluster_file(name).display().to_string());
    let flags = format!("--nqn {NQN} --listen tcp://127.0.0.1:0");
    // That keyring has no key for the default user.
    let by_environment = Gateway::start(&format!("rbd:rbd/reached {flags}"), |command| {
        command.env("CEPH_ARGS", format!("--id gateway --keyring {keyring}"));
    });
    let nowhere = |command: &mut Command| _ = command.env("CEPH_CONF", "/nowhere");
    let by_export = Gateway::start(&format!("{},conf={conf} {flags}", image.export("")), nowhere);
    let by_file = Gateway::with_namespaces(&format!(
        r#"{{ disk = "rbd:rbd/reached", ceph = {{ user = "gateway", keyring = "{keyring}" }} }}"#
    ));
    let by_call = Gateway::start(&format!("--state-dir state {flags}"), nowhere);
    let mut params = json!({
        "pool_name": "rbd", "rbd_name": "reached", "block_size": 4096, "user_id": "gateway",
        "config": { "conf": conf, "keyring": keyring },
    });
    assert_eq!(by_call.call("bdev_rbd_create", params.clone()), "Ceph0");
    by_call.call(
        "nvmf_subsystem_add_ns",
        json!({ "nqn": NQN, "namespace": { "bdev_name": "Ceph0" } }),
    );
    let described = by_call.call("bdev_get_bdevs", json!({}))[0].take();
    assert_eq!(
        (&described["num_blocks"], &described["product_name"]),
        (&4096.into(), &"Ceph Rbd Disk".into())
    );
    params["name"] = "Ceph0".into();
    params["uuid"] = described["uuid"].clone();
    assert_eq!(
        by_call.call("framework_get_config", json!({ "name": "bdev" }))[0]["params"],
        params
    );

    let gateways = [by_environment, by_export, by_file, by_call];
    for (byte, gateway) in (1..).zip(&gateways) {
        let mut host = gateway.host(1);
        assert_eq!((host.read(0, 4096), host.write(byte)), (vec![byte - 1; 4096], Status::SUCCESS));
    }
}

#[test]
#[ignore = "needs a cluster"]
fn an_image_that_cannot_be_served_says_why() {
    let image = Image::new("refused");
    run("rbd create odd --size 1536B --image-feature layering");
    run("rbd create cached --size 1M");
    run("rbd config image set cached rbd_cache true");
    for (export, cause) in [
        ("rbd:nowhere/refused", "cannot find its pool"),
        ("rbd:rbd/nothing", "no such image"),
        ("rbd:rbd/refused@never", "no such image or snapshot"),
        ("rbd:rbd/refused,user=nobody", "the user and its keyring"),
        ("rbd:rbd/refused,conf=/nowhere", "cannot read \"/nowhere\""),
        ("rbd:rbd/odd,block=4096", "whole 4096-byte blocks"),
        ("rbd:rbd/cached", "the image overrides rbd_cache"),
    ] {
        let mut gateway = Gateway::serve(export);
        assert_eq!(gateway.child.wait().unwrap().code(), Some(1), "{export}");
        assert!(gateway.log().contains(cause), "{export}");
    }
    let params = json!({ "pool_name": "rbd", "rbd_name": "refused", "block_size": 512, "config": { "typo": "1" } });
    assert!(
        image.gateway().try_call("bdev_rbd_create", params)["error"].to_string().contains("typo")
    );
}

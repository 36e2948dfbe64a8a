//! SPDK's `save_config`.

use std::fs;

use crate::harness::Folder;
use serde_json::{Value, json};

use super::{HOST, assert_every_unknown_key_is_named, import, import_in, with};
use crate::harness::NQN;

const DISK_UUID: &str = "11111111-1111-1111-1111-111111111111";
const UUID: &str = "22222222-2222-2222-2222-222222222222";

fn call(method: &str, params: Value) -> Value {
    json!({ "method": method, "params": params })
}

fn file(calls: impl IntoIterator<Item = Value>) -> Value {
    json!({ "subsystems": [{ "subsystem": "nvmf", "config": Value::from_iter(calls) }] })
}

/// The least that exports a disk, and then `more`.
fn saved(more: impl IntoIterator<Item = Value>) -> Value {
    let address =
        json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": "4420" });
    let namespace = json!({ "bdev_name": "d", "uuid": UUID });
    let calls = [
        call(
            "bdev_aio_create",
            json!({ "name": "d", "filename": "/dev/absent", "uuid": DISK_UUID }),
        ),
        call("nvmf_create_transport", json!({ "trtype": "TCP" })),
        call("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true })),
        call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": namespace })),
        call("nvmf_subsystem_add_listener", json!({ "nqn": NQN, "listen_address": address })),
    ];
    file(calls.into_iter().chain(more))
}

/// `saved`, with a parameter of the call at an index set.
fn changed(at: usize, parameter: &str, value: impl Into<Value>) -> Value {
    with(&saved([]), &format!("/subsystems/0/config/{at}/params/{parameter}"), value)
}

#[test]
fn spdks_defaults_are_carried_over_or_named() {
    let filter = call("nvmf_set_config", json!({ "discovery_filter": "transport,svcid" }));
    let outcome = import(&saved([filter]));
    outcome.assert_skipped("firmware revision");
    outcome.assert_skipped("reservations that hosts hold");
    let expected = json!({
        "discovery": { "listen": [], "filter": ["transport", "service"] },
        "transport": { "tcp": { "in_capsule_bytes": 4096, "io_queues": 127, "queue_depth": 128 } },
        "subsystem": [{
            "nqn": NQN, "serial": "0".repeat(20), "model": "SPDK bdev Controller",
            "ieee_oui": 0x5cd2e4, "vendor_id": 0x8086, "subsystem_vendor_id": 0x8086,
            "max_namespaces": 32, "allow_any_host": true,
            "listen": ["tcp://127.0.0.1:4420"],
            "namespace": [{
                "nsid": 1, "name": "d", "disk": "/dev/absent", "block_size": "device", "raw": true,
                "uuid": UUID, "nguid": "1".repeat(32),
            }],
        }],
    });
    assert_eq!(outcome.toml, expected, "{}", outcome.text);
    assert_eq!(import(&changed(1, "max_io_size", 2 << 20)).toml["target"]["max_transfer"], "2M");
    import(&changed(2, "ana_reporting", true)).assert_skipped("ANA states");
    import(&changed(2, "max_namespaces", 100_000)).assert_skipped("becomes 4096");
    import(&changed(0, "filename", "disk.img")).assert_skipped("relative");
}

#[test]
fn an_unknown_key_is_named_at_any_depth() {
    assert_every_unknown_key_is_named(&saved([
        call("nvmf_set_config", json!({ "admin_cmd_passthru": { "identify_ctrlr": false } })),
        call("bdev_set_options", json!({ "bdev_io_pool_size": 65535 })),
        call("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": HOST })),
    ]));
}

#[test]
fn every_spelling_that_spdk_takes_reads_alike() {
    let clean = import(&saved([])).text;
    for (at, parameter, spellings) in [
        (1, "max_queue_depth", json!([128.0])),
        (4, "listen_address/trsvcid", json!([4420, "04420", " 4420", "+4420", ""])),
        (4, "listen_address/traddr", json!(["localhost", "127.1", "0177.0.0.1", "0x7f000001"])),
        (4, "listen_address/trtype", json!(["tcp"])),
        (4, "listen_address/adrfam", json!(["IPV4", "unknown"])),
    ] {
        for spelling in spellings.as_array().unwrap() {
            let outcome = import(&changed(at, parameter, spelling.clone()));
            assert!(outcome.succeeded && outcome.text == clean, "{spelling}: {outcome:?}");
        }
    }
    let commented = format!("\u{feff}/* one */\r\n{:#} // two\r\n", saved([]));
    assert_eq!(import_in(&Folder::new(), &commented, "").text, clean);
    let scoped = json!({ "trtype": "tcp", "traddr": "[fe80::1%lo]", "trsvcid": "4420" });
    let outcome = import(&changed(4, "listen_address", scoped));
    assert_eq!(outcome.subsystem()["listen"], json!(["tcp://[fe80::1%1]:4420"]), "{outcome:?}");
    for wrong in ["127.0.0.256", "1.2.3.4.5", "127.0.65536", "storage.example"] {
        import(&changed(4, "listen_address/traddr", wrong)).assert_lost("not an IP address");
    }
}

#[test]
fn a_port_with_tls_never_becomes_a_plain_one() {
    let mut second = saved([])["subsystems"][0]["config"][4].clone();
    second["params"]["nqn"] = json!("nqn.2014-08.org.nvmexpress.discovery");
    second["params"]["secure_channel"] = json!(true);
    for saved in [
        changed(4, "sock_impl", "ssl"),
        saved([call("sock_set_default_impl", json!({ "impl_name": "ssl" }))]),
        saved([second]),
    ] {
        let outcome = import(&saved);
        assert_eq!(outcome.subsystem()["listen"][0]["tls"], true, "{outcome:?}");
    }
}

#[test]
fn a_host_never_gets_in_without_the_key_that_it_had() {
    let host = |parameter: &str, key| {
        call("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": HOST, parameter: key }))
    };
    let outcome = import(&saved([host("dhchap_key", ":in-the-kernel")]));
    outcome.assert_lost("allow_any_host");
    assert_eq!(outcome.subsystem()["allow_any_host"], false);

    let outcome = import(&saved([host("psk", "/etc/host.psk")]));
    outcome.assert_lost("refused without TLS");
    assert_eq!(outcome.subsystem()["hosts"][0]["tls_key"], "/etc/host.psk");
}

#[test]
fn spdks_own_reservation_file_is_left_alone() {
    let folder = Folder::new();
    let path = folder.join("ptpl");
    let saved = changed(3, "namespace/ptpl_file", path.to_str());
    let record =
        |all| json!({ "ptpl": true, "bdev_uuid": DISK_UUID, "registrants": all }).to_string();
    fs::write(&path, record(json!([]))).unwrap();
    let outcome = import(&saved);
    outcome.assert_skipped("ptpl_file");
    assert!(outcome.namespace(0)["reservation_file"].is_null());
    fs::write(&path, record(json!([{ "rkey": 1, "host_uuid": UUID }]))).unwrap();
    import(&saved).assert_lost("register again");
}

#[test]
fn a_saved_block_size_counts_its_metadata() {
    let disk =
        json!({ "name": "d", "num_blocks": 8, "block_size": 4104, "md_size": 8, "dif_type": 1 });
    let mut saved = saved([]);
    saved["subsystems"][0]["config"][0] = call("bdev_malloc_create", disk);
    assert_eq!(import(&saved).namespace(0)["block_size"], 4096);
}

#[test]
fn a_memory_disk_does_not_come_back_empty_under_its_old_identifiers() {
    let disk = json!({ "name": "d", "num_blocks": 8, "block_size": 512, "uuid": DISK_UUID });
    let mut saved = changed(3, "namespace/eui64", "0123456789ABCDEF");
    saved["subsystems"][0]["config"][0] = call("bdev_malloc_create", disk);
    let outcome = import(&saved);
    outcome.assert_skipped("identifiers of a memory disk");
    assert_eq!(*outcome.namespace(0), json!({ "nsid": 1, "name": "d", "disk": "mem:4KiB" }));
}

#[test]
fn what_spoils_an_exported_disk_fails_an_import_with_its_cause() {
    let null = |name| json!({ "name": name, "block_size": 512, "num_blocks": 8 });
    let limit = |name| call("bdev_set_qos_limit", json!({ "name": name, "burst": 1 }));
    for (more, exported, lost) in [
        (call("bdev_nvme_attach_controller", json!({ "name": "N0" })), "N0n1", "attach_controller"),
        (call("bdev_null_create", json!({ "name": "x", "block_size": 512 })), "x", "num_blocks"),
        (limit("d"), "d", "burst"),
        (limit("unused"), "d", ""),
    ] {
        let namespace = json!({ "nqn": NQN, "namespace": { "bdev_name": exported } });
        let outcome = import(&file([
            call("bdev_null_create", null("d")),
            call("bdev_null_create", null("unused")),
            more,
            call("nvmf_create_subsystem", json!({ "nqn": NQN })),
            call("nvmf_subsystem_add_ns", namespace),
        ]));
        if lost.is_empty() { outcome.assert_skipped("burst") } else { outcome.assert_lost(lost) }
    }
}

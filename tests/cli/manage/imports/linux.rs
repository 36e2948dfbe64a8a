//! Linux's target, from nvmetcli's file and from configfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::harness::Folder;
use serde_json::{Value, json};

use super::{HOST, assert_every_unknown_key_is_named, import, import_in, run, with};
use crate::harness::NQN;

const UUID: &str = "11111111-1111-1111-1111-111111111111";
const ZERO: &str = "00000000-0000-0000-0000-000000000000";
const ATTR: &str = "/subsystems/0/attr";
const NAMESPACE: &str = "/subsystems/0/namespaces/0";

/// Every key that nvmetcli saves, as a recent kernel shows it.
pub fn saved() -> Value {
    let addr = |ip, port| {
        json!({
            "adrfam": "ipv4", "traddr": ip, "treq": "not specified", "trsvcid": port,
            "trtype": "tcp", "tsas": "none",
        })
    };
    json!({
        "discovery": { "nqn": "nqn.2014-08.org.nvmexpress.discovery" },
        "hosts": [{
            "nqn": HOST,
            "dhchap": { "ctrl_key": "", "dhgroup": "null", "hash": "hmac(sha256)", "key": "" },
        }],
        "ports": [{
            "addr": addr("127.0.0.1", "4420"),
            "ana_groups": [{ "ana": { "state": "optimized" }, "grpid": 1 }],
            "param": { "inline_data_size": "8192", "max_queue_size": "1024", "pi_enable": "0" },
            "portid": 1,
            "referrals": [{ "addr": addr("127.0.0.2", "8009"), "enable": 1, "name": "other" }],
            "subsystems": [NQN],
        }],
        "subsystems": [{
            "allowed_hosts": [HOST],
            "attr": {
                "allow_any_host": "0", "cntlid_max": "99", "cntlid_min": "10", "firmware": "6.15.2",
                "ieee_oui": "0xa1b2c3", "model": "Linux", "pi_enable": "0", "qid_max": "8",
                "serial": "abc ", "subsys_vendor_id": "0x1af4", "vendor_id": "0x1b36",
                "version": "2.1",
            },
            "namespaces": [{
                "ana": { "grpid": "1" }, "ana_grpid": 1, "enable": 1, "nsid": 5,
                "device": { "nguid": ZERO, "path": "/dev/absent", "uuid": UUID },
                "resv": { "enable": "0" },
            }],
            "nqn": NQN,
            "passthru": [{
                "admin_timeout": 0, "clear_ids": 0, "device": { "path": "(null)" }, "io_timeout": 0,
            }],
        }],
    })
}

#[test]
fn every_saved_key_and_default_is_carried_over_or_named() {
    let mut outcome = import(&saved());
    for part in ["attr.version", "portid", "the old limit on a command's size"] {
        outcome.assert_skipped(part);
    }
    assert!(!outcome.stderr.contains("unknown"), "{}", outcome.stderr);
    // Linux's hosts send up to 1280 KiB, or 4 MiB, to a target that sets no limit.
    let target = outcome.toml.as_object_mut().unwrap().remove("target").unwrap();
    assert!(target["max_transfer"] == "2M" || target["max_transfer"] == "4M", "{target}");
    let expected = json!({
        "discovery": { "listen": [], "filter": ["transport", "address", "service"] },
        "transport": { "tcp": { "in_capsule_bytes": 8192, "queue_depth": 1024 } },
        "referral": [{ "address": "tcp://127.0.0.2:8009", "nqn": saved()["discovery"]["nqn"] }],
        "subsystem": [{
            "nqn": NQN, "serial": "abc", "model": "Linux", "firmware": "6.15.2",
            "ieee_oui": 0xa1b2c3, "vendor_id": 0x1b36, "subsystem_vendor_id": 0x1af4,
            "max_io_queues": 8, "min_cntlid": 10, "max_cntlid": 99, "max_namespaces": 1024,
            "ana_reporting": true, "fused": false, "allow_any_host": false, "hosts": [HOST],
            "listen": [{
                "address": "tcp://127.0.0.1:4420", "ana_state": "inaccessible",
                "ana_groups": { "1": "optimized" },
            }],
            "namespace": [{
                "nsid": 5, "disk": "/dev/absent", "block_size": "device", "raw": true,
                "uuid": UUID, "nguid": "none", "ana_group": 1, "reservations": false,
            }],
        }],
    });
    assert_eq!(outcome.toml, expected, "{}", outcome.text);
}

#[test]
fn an_unknown_key_is_named_at_any_depth() {
    assert_every_unknown_key_is_named(&saved());
}

#[test]
fn every_spelling_that_linux_takes_reads_alike() {
    let clean = import(&saved()).text;
    for (pointer, spellings) in [
        (format!("{ATTR}/allow_any_host"), json!([0, false, "n", "No", "off", " 0\n", "False"])),
        (format!("{ATTR}/cntlid_min"), json!([10, "010", " 10 ", "0xA"])),
        (format!("{ATTR}/ieee_oui"), json!([0xa1b2c3, "0XA1B2C3", "050331303", "+10597059"])),
        (format!("{NAMESPACE}/enable"), json!(["1", true, "y", "Y", "on", "yes", "True"])),
        (format!("{NAMESPACE}/nsid"), json!(["5", "05", 5.0])),
        (format!("{NAMESPACE}/device/nguid"), json!(["", "0".repeat(32), "00:".repeat(15) + "00"])),
        ("/ports/0/param/inline_data_size".to_owned(), json!([8192, "0x2000", "020000"])),
        ("/ports/0/param/max_queue_size".to_owned(), json!(["-1", 4000])),
        ("/ports/0/addr/trsvcid".to_owned(), json!([4420, "0x1144", "010504", "4420  ", ""])),
        ("/ports/0/addr/traddr".to_owned(), json!(["127.000.000.001", " 127.0.0.1\n"])),
        ("/ports/0/addr/trtype".to_owned(), json!(["TCP"])),
        ("/ports/0/addr/adrfam".to_owned(), json!(["IPv4", ""])),
        ("/ports/0/ana_groups/0/ana/state".to_owned(), json!(["Optimized\n"])),
        ("/ports/0/referrals/0/addr/trsvcid".to_owned(), json!([""])),
    ] {
        for spelling in spellings.as_array().unwrap() {
            let outcome = import(&with(&saved(), &pointer, spelling.clone()));
            assert!(
                outcome.succeeded && outcome.text == clean,
                "{pointer} = {spelling}: {outcome:?}"
            );
        }
    }
    let windows = format!("\u{feff}{:#}", saved()).replace('\n', "\r\n");
    assert_eq!(import_in(&Folder::new(), &windows, "").text, clean);
}

#[test]
fn ipv6_keeps_its_scope_and_its_wildcard_takes_ipv4_too() {
    let ipv6 = with(&saved(), "/ports/0/addr/adrfam", "ipv6");
    for (traddr, expected) in [
        ("fe80::1%lo", &["tcp://[fe80::1%1]:4420"][..]),
        ("FE80::1%1", &["tcp://[fe80::1%1]:4420"]),
        ("::", &["tcp://0.0.0.0:4420", "tcp://[::]:4420"]),
    ] {
        let outcome = import(&with(&ipv6, "/ports/0/addr/traddr", traddr));
        let listeners = outcome.subsystem()["listen"].as_array().unwrap();
        let addresses: Vec<_> =
            listeners.iter().map(|it| it["address"].as_str().unwrap()).collect();
        assert_eq!(addresses, expected, "{outcome:?}");
    }
    import(&ipv6).assert_lost("adrfam");
}

#[test]
fn what_has_no_counterpart_is_named_and_fails_the_import_if_hosts_need_it() {
    for (pointer, value, part) in [
        (format!("{NAMESPACE}/enable"), "0", "disabled"),
        (format!("{NAMESPACE}/p2pmem"), "auto", "p2pmem"),
        (format!("{NAMESPACE}/resv/enable"), "1", "register again"),
        (format!("{ATTR}/pi_enable"), "1", "pi_enable"),
        ("/ports/0/addr/trtype".to_owned(), "loop", "not on a network"),
        ("/ports/0/param/max_queue_size".to_owned(), "16", "becomes 32"),
        ("/ports/0/param/mdts".to_owned(), "5", "mdts"),
        ("/ports/0/ana_groups/0/ana/state".to_owned(), "persistent-loss", "becomes inaccessible"),
        ("/ports/0/referrals/0/addr/portid".to_owned(), "3", "addr.portid"),
    ] {
        import(&with(&saved(), &pointer, value)).assert_skipped(part);
    }
    for (pointer, value, part) in [
        ("/subsystems/0/passthru/0/enable".to_owned(), "1", "passthru"),
        ("/subsystems/0/namespaces".to_owned(), "5", "not a list"),
        (format!("{ATTR}/allow_any_host"), "maybe", "allow_any_host"),
        (format!("{NAMESPACE}/device/uuid"), ZERO, "zero UUID"),
        (format!("{NAMESPACE}/nsid"), "5000", "5000"),
        ("/discovery/nqn".to_owned(), "nqn.mine", "nqn.mine"),
        ("/ports/0/addr/trtype".to_owned(), "fc", "\"fc\""),
        ("/ports/0/addr/trsvcid".to_owned(), "70000", "trsvcid"),
        ("/ports/0/addr/treq".to_owned(), "required", "secure channel"),
        ("/ports/0/referrals/0/addr/treq".to_owned(), "required", "secure channel"),
    ] {
        import(&with(&saved(), &pointer, value)).assert_lost(part);
    }
    let protected = with(&saved(), &format!("{ATTR}/pi_enable"), 1);
    import(&with(&protected, "/ports/0/param/pi_enable", 1)).assert_lost("pi_enable");
}

#[test]
fn a_disk_that_two_namespaces_write_is_served_once() {
    let first = saved().pointer(NAMESPACE).unwrap().clone();
    let second = with(&with(&first, "/nsid", 6), "/device/uuid", UUID.replace('1', "2"));
    let outcome = import(&with(&saved(), "/subsystems/0/namespaces", json!([first, second])));
    outcome.assert_lost("namespace 6");
    assert!(
        outcome.namespace(1).is_null() && !outcome.stderr.contains("the result"),
        "{outcome:?}"
    );
}

#[test]
fn a_file_is_told_from_a_device_by_what_it_is() {
    let folder = Folder::new();
    let link = folder.join("link");
    symlink("/dev/null", &link).unwrap();
    let namespace = |path: &Path, buffered: u8| {
        let saved = with(&saved(), &format!("{NAMESPACE}/device/path"), path.to_str());
        let outcome = import(&with(&saved, &format!("{NAMESPACE}/buffered_io"), buffered));
        json!([outcome.namespace(0)["block_size"], outcome.namespace(0)["direct"]])
    };
    assert_eq!(namespace(&link, 0), json!(["device", null]));
    assert_eq!(namespace(&link, 1), json!([4096, false]));
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    assert_eq!(namespace(file.path(), 0), json!([4096, null]));
}

#[test]
fn the_running_targets_tree_reads_like_its_saved_file() {
    fn write(folder: &Path, prefix: &str, object: &Value) {
        fs::create_dir_all(folder).unwrap();
        for (key, value) in object.as_object().unwrap() {
            let path = folder.join(format!("{prefix}{key}"));
            let plain = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
            match value {
                Value::Array(all) if key == "passthru" => write(&path, "", &all[0]),
                Value::Array(all) => all.iter().for_each(|one| {
                    fs::create_dir_all(&path).unwrap();
                    let names = ["nqn", "nsid", "portid", "grpid", "name"];
                    match names.iter().find_map(|name| one.get(name)) {
                        Some(name) => write(&path.join(plain(name)), "", one),
                        None => symlink("../..", path.join(plain(one))).unwrap(),
                    }
                }),
                Value::Object(_) => write(folder, &format!("{key}_"), value),
                _ => fs::write(path, plain(value) + "\n").unwrap(),
            }
        }
    }
    let folder = Folder::new();
    write(&folder.join("nvmet"), "", &saved());
    let (live, saved) = (run(&folder, "nvmet"), import(&saved()));
    assert_eq!((live.text, live.stderr), (saved.text, saved.stderr));
    assert!(run(&folder, "nvmet/ports").stderr.contains("not that of Linux's target"));
}

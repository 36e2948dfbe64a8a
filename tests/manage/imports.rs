//! Files that other targets saved.

use serde_json::{Value, json};

use crate::{NQN, config};

/// Whether it succeeded, and its report.
fn import(saved: &Value) -> (bool, Value) {
    let output = config("import", &saved.to_string());
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn an_nvmetcli_file_keeps_its_names_identifiers_and_access_rules() {
    let uuid = "11111111-1111-1111-1111-111111111111";
    let device = |path| json!({ "path": path, "uuid": uuid, "nguid": uuid.replace('1', "0") });
    let address = |port| json!({ "trtype": "tcp", "traddr": "::1", "trsvcid": port, "treq": "not specified" });
    let mut saved = json!({
        "hosts": [{ "nqn": "nqn.client" }],
        "ports": [{
            "portid": 1, "addr": address("4421"), "subsystems": ["plain"],
            "param": { "inline_data_size": "16384" },
            "referrals": [{ "name": "r", "enable": "1", "addr": address("8009") }],
        }],
        "subsystems": [{
            "nqn": "plain", "allowed_hosts": ["nqn.client"],
            "attr": { "allow_any_host": "0", "serial": "abc ", "version": "1.3" },
            "namespaces": [
                { "nsid": "5", "enable": 1, "device": device("/dev/absent") },
                { "nsid": 6, "enable": 0, "device": device("/dev/disabled") },
            ],
        }],
    });
    let expected = format!(
        "[[referral]]\naddress = 'tcp://[::1]:8009'\n\
         [[subsystem]]\nnqn = 'plain'\nserial = 'abc'\nmodel = 'Linux'\nhosts = ['nqn.client']\n\
         listen = ['tcp://[::1]:4421']\n\
         [[subsystem.namespace]]\nnsid = 5\ndisk = '/dev/absent'\nuuid = '{uuid}'\ndirect = true"
    );
    let objects = |text: &str| {
        let checked: Value = serde_json::from_slice(&config("check", text).stdout).unwrap();
        checked["objects"].as_array().unwrap().clone()
    };
    let (succeeded, report) = import(&saved);
    assert_eq!(objects(report["toml"].as_str().unwrap()), objects(&expected));
    let skipped = report["skipped"].to_string();
    let named = ["version", "inline_data_size", "namespace 6"].map(|it| skipped.contains(it));
    assert!(succeeded && named == [true; 3], "{report}");

    let mut tuned = saved.clone();
    let namespace = &mut tuned["subsystems"][0]["namespaces"][0];
    (namespace["resv"], namespace["buffered_io"]) = (json!({ "enable": "0" }), json!(1));
    namespace["p2pmem"] = json!("auto");
    let (succeeded, report) = import(&tuned);
    let expected = expected.replace("direct = true", "reservations = false");
    assert_eq!(objects(report["toml"].as_str().unwrap()), objects(&expected));
    assert!(succeeded && report["skipped"].to_string().contains("p2pmem"), "{report}");

    saved["subsystems"][0]["passthru"] = json!({ "enable": 1 });
    let (succeeded, report) = import(&saved);
    assert!(!succeeded && report["lost"].to_string().contains("passthru"), "{report}");
}

#[test]
fn what_spoils_an_exported_disk_fails_an_import_with_its_cause() {
    let call = |method, params| json!({ "method": method, "params": params });
    let null = |name| json!({ "name": name, "block_size": 512, "num_blocks": 8 });
    let limit = |name| call("bdev_set_qos_limit", json!({ "name": name, "burst": 1 }));
    for (more, exported, lost) in [
        (call("bdev_nvme_attach_controller", json!({ "name": "N0" })), "N0n1", "attach_controller"),
        (call("bdev_null_create", json!({ "name": "x", "block_size": 512 })), "x", "num_blocks"),
        (limit("d"), "d", "burst"),
        (limit("unused"), "d", ""),
    ] {
        let namespace = json!({ "nqn": NQN, "namespace": { "bdev_name": exported } });
        let calls = [
            call("bdev_null_create", null("d")),
            call("bdev_null_create", null("unused")),
            more,
            call("nvmf_create_subsystem", json!({ "nqn": NQN })),
            call("nvmf_subsystem_add_ns", namespace),
        ];
        let (succeeded, report) =
            import(&json!({ "subsystems": [{ "subsystem": "nvmf", "config": calls }] }));
        assert_eq!(succeeded, lost.is_empty(), "{report}");
        assert!(report["lost"].to_string().contains(lost), "{report}");
    }
}

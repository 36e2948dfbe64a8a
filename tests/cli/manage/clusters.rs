//! The settings of shared disks, by file, by call and by import.

use std::fs;

use crate::harness::Folder;
use longbus_host::wire::Status;
use longbus_host::{AnaState, Controller, Error, Options, Reserve};
use serde_json::{Value, json};

use crate::harness::{NQN, Server};
use crate::manage::config;

const FILE: &str = r#"
[[subsystem]]
nqn = "nqn.2026-12.org.example:one"
allow_any_host = true
ana_reporting = true
fused = false
min_cntlid = 100
max_cntlid = 199
listen = [{ address = "tcp://127.0.0.1:0", ana_state = "non_optimized", ana_groups = { 7 = "inaccessible" } }]
namespace = [
    { disk = "mem:1M", reservation_file = "kept" },
    { disk = "mem:1M", ana_group = 7 },
    { disk = "mem:1M", hosts = ["nqn.host1"], reservations = false },
]
"#;
pub const REGISTER: Reserve = Reserve::Register { key: 5, persist: Some(true) };

fn listener(server: &Server) -> Value {
    server.call("nvmf_subsystem_get_listeners", json!({ "nqn": NQN }))[0].clone()
}

fn connect(server: &Server, host: u8) -> Controller {
    let mut options = Options::new();
    (options.host_nqn, options.host_id) = (format!("nqn.host{host}"), Some([host; 16]));
    let port = listener(server)["address"]["trsvcid"].clone();
    let url = format!("tcp://127.0.0.1:{}", port.as_str().unwrap());
    Controller::connect(&url.parse().unwrap(), NQN, &options).unwrap()
}

fn groups(controller: &Controller) -> Vec<(u32, AnaState)> {
    controller.ana_groups().unwrap().iter().map(|group| (group.id, group.state)).collect()
}

fn reserve(controller: &mut Controller, nsid: u32, change: Reserve) -> Status {
    let namespace = controller.namespace(nsid).unwrap();
    match controller.io_queue(2).unwrap().reserve(&namespace, change) {
        Err(Error::Status(status)) => status,
        other => other.map(|()| Status::SUCCESS).unwrap(),
    }
}

/// Checks the effect of each setting in [`FILE`].
fn check(server: &Server) {
    let (mut first, second) = (connect(server, 1), connect(server, 2));
    assert_eq!((first.id(), second.id(), first.identity().fuses.get()), (100, 101, 0));
    assert_eq!(groups(&second), [(1, AnaState::NonOptimized), (7, AnaState::Inaccessible)]);
    assert_eq!(first.namespace_ids().unwrap(), [1, 2, 3]);
    let statuses = [1, 2, 3].map(|nsid| reserve(&mut first, nsid, REGISTER));
    assert_eq!(statuses, [Status::SUCCESS, Status::PATH_INACCESSIBLE, Status::INVALID_OPCODE]);
    assert_eq!(server.call("nvmf_get_subsystems", json!({ "nqn": NQN }))[0]["max_cntlid"], 199);
}

#[test]
fn each_setting_works_from_the_file_the_state_and_saved_calls() {
    let folder = Folder::new();
    let (write, kept) =
        (|text: &str| fs::write(folder.join("file"), text).unwrap(), folder.join("kept"));
    write(FILE);
    let server = Server::start(&folder, "--config file --state-dir state");
    check(&server);
    let saved = |name| server.call("framework_get_config", json!({ "name": name }));
    let sections = ["bdev", "nvmf"].map(|name| json!({ "subsystem": name, "config": saved(name) }));
    drop(server);
    fs::remove_file(&kept).unwrap();
    check(&Server::start(&folder, "--state-dir state"));
    fs::remove_file(&kept).unwrap();

    let server = Server::start(&folder, "--state-dir empty");
    for call in sections.iter().flat_map(|section| section["config"].as_array().unwrap()) {
        server.call(call["method"].as_str().unwrap(), call["params"].clone());
    }
    check(&server);
    drop(server);
    fs::remove_file(&kept).unwrap();

    let imported = config("import", &json!({ "subsystems": sections }).to_string());
    let imported: Value = serde_json::from_slice(&imported.stdout).unwrap();
    write(imported["toml"].as_str().unwrap());
    check(&Server::start(&folder, "--config file"));
    assert!(kept.exists());
}

#[test]
fn states_and_visibility_change_under_a_connected_host() {
    let folder = Folder::new();
    fs::write(folder.join("file"), FILE).unwrap();
    let server = Server::start(&folder, "--config file");
    let (host, address) = (connect(&server, 2), listener(&server)["address"].clone());
    let set = |state, group| {
        let params =
            json!({ "nqn": NQN, "listen_address": address, "ana_state": state, "anagrpid": group });
        server.call("nvmf_subsystem_listener_set_ana_state", params);
        groups(&host).into_iter().map(|(_, state)| state).collect::<Vec<_>>()
    };
    assert_eq!(set("optimized", 1), [AnaState::Optimized, AnaState::Inaccessible]);
    assert_eq!(listener(&server)["ana_states"][6]["ana_state"], "inaccessible");
    assert_eq!(set("non_optimized", 0), [AnaState::NonOptimized; 2]);
    for (method, count) in [("nvmf_ns_add_host", 3), ("nvmf_ns_remove_host", 2)] {
        server.call(method, json!({ "nqn": NQN, "nsid": 3, "host": "nqn.host2" }));
        assert_eq!(host.namespace_ids().unwrap().len(), count);
    }
    let edited = FILE.replace("host1", "host2").replace("non_optimized", "optimized");
    fs::write(folder.join("file"), edited).unwrap();
    server.reload("reloaded: 2 object");
    let optimized = AnaState::Optimized;
    assert_eq!(groups(&host), [(1, optimized), (3, optimized), (7, AnaState::Inaccessible)]);
}

#[test]
fn reservations_survive_a_kill() {
    let folder = Folder::new();
    fs::write(folder.join("disk"), [0; 4096]).unwrap();
    let args = format!("disk --nqn {NQN} --listen tcp://127.0.0.1:0");
    let start = || Server::start(&folder, &format!("{args} --state-dir state"));
    let server = start();
    let mut holder = connect(&server, 1);
    for change in [REGISTER, Reserve::Acquire { key: 5, rtype: 3 }] {
        assert_eq!(reserve(&mut holder, 1, change), Status::SUCCESS);
    }
    drop(server);
    let server = start();
    let mut other = connect(&server, 2);
    let (namespace, mut queue) = (other.namespace(1).unwrap(), other.io_queue(2).unwrap());
    let refused = queue.write(&namespace, 0, &[1; 512]);
    assert!(matches!(refused, Err(Error::Status(Status::RESERVATION_CONFLICT))));
    let kept = queue.reservation(&namespace).unwrap();
    let registrants: Vec<_> =
        kept.registrants.iter().map(|it| (it.host_id, it.key, it.holds)).collect();
    assert_eq!((kept.rtype, kept.persists, registrants), (Some(3), true, vec![([1; 16], 5, true)]));

    let mut holder = connect(&server, 1);
    queue.reserve(&namespace, Reserve::Replace { key: None, new: 6 }).unwrap();
    assert_eq!(reserve(&mut holder, 1, Reserve::Release { key: 5, rtype: 3 }), Status::SUCCESS);
    assert_eq!(other.reservation_notification().unwrap().map(|it| it.kind), Some(2));
    queue.reserve(&namespace, Reserve::Unregister { key: 6 }).unwrap();
    assert_eq!(queue.reservation(&namespace).unwrap().registrants.len(), 1);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (right, wrong, cause) in [
        ("ana_reporting = true", "", "does not report ANA"),
        ("ana_group = 7", "ana_group = 0", "ANA group 0"),
        ("{ 7 =", "{ 5000 =", "ANA group 5000"),
        ("non_optimized", "good", "non_optimized"),
        ("199", "99", "100 to 99"),
        ("nqn.host1", "", "is empty"),
        ("ana_group = 7", "reservation_file = \"kept\"", "already used"),
        ("reservations = false", "reservations = false, reservation_file = \"a\"", "are off"),
    ] {
        let output = config("check", &FILE.replace(right, wrong));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn linuxs_groups_and_ranges_are_imported() {
    let namespace = json!({ "nsid": 1, "device": { "path": "/dev/a" }, "ana": { "grpid": "2" } });
    let saved = json!({
        "subsystems": [{ "nqn": NQN, "attr": { "cntlid_min": "9" }, "namespaces": [namespace] }],
        "ports": [{
            "addr": { "trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "4420" },
            "ana_groups": [{ "grpid": 2, "ana": { "state": "non-optimized" } }],
            "subsystems": [NQN],
        }],
    });
    let output = config("import", &saved.to_string());
    let text = String::from_utf8_lossy(&output.stdout);
    let parts =
        ["ana_reporting = true", "min_cntlid = 9", "ana_group = 2", r#"2 = \"non_optimized"#];
    assert!(output.status.success() && parts.iter().all(|part| text.contains(part)), "{output:?}");
}

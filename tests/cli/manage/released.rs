//! What a release stored opens whole. `tests/fixtures/v1` was written by the first one.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::harness::Folder;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{NQN, Server};
use crate::manage::hosts::{resize, serve_file};
use crate::manage::identity::put_all;
use crate::manage::slips::{fence, host, is_fenced};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
}

fn plain_files(folder: &Path) {
    put_all(folder, &[("a.img", 1), ("b.img", 2), ("called.img", 4)]);
}

/// All that hosts know each namespace by.
fn identifiers(server: &Server) -> Value {
    let controller = server.connect();
    let each = controller.namespace_ids().unwrap().into_iter().map(|nsid| {
        let it = controller.namespace(nsid).unwrap();
        let [uuid, nguid] = [it.uuid, it.nguid].map(|id| id.map(uuid::Uuid::from_bytes));
        json!([nsid, uuid, nguid, it.eui64, it.block_bytes, it.block_count])
    });
    each.collect()
}

fn assert_whole(server: &Server, expected: &Value) {
    assert_eq!((&identifiers(server), &*server.offline()), (expected, "[]"));
    assert_eq!(server.contents(), [(1, 1), (2, 3), (3, 4), (4, 0), (7, 2)]);
    assert_eq!([1, 3, 7].map(|nsid| is_fenced(server, nsid)), [true, true, false]);
    let first = server.call("bdev_get_bdevs", json!({ "name": format!("{NQN}/1") }));
    assert_eq!(first[0]["assigned_rate_limits"]["rw_ios_per_sec"], 50_000);
}

#[test]
fn a_state_folder_a_file_and_a_protected_disk_of_version_1_open_whole() {
    let folder = Folder::new();
    let folder = &*folder;
    copy(&Path::new(FIXTURES).join("."), folder);
    plain_files(folder);
    let expected = fs::read_to_string(folder.join("identifiers.json")).unwrap().parse().unwrap();
    for line in ["--config longbus.toml --state-dir state", "--state-dir state"] {
        assert_whole(&Server::start(folder, line), &expected);
    }
    // What it knew of each file's size is kept too.
    copy(&Path::new(FIXTURES).join("state"), folder);
    resize(&folder.join("a.img"), 4096);
    assert!(Server::start(folder, "--state-dir state").offline().contains("has shrunk"));
}

/// `LONGBUS_RELEASED` names the release's binary. With `LONGBUS_FIXTURES`, what it has stored is
/// copied to that folder.
#[test]
#[ignore = "needs a released binary"]
fn a_released_server_upgrades_live() {
    let folder = Folder::new();
    let folder = &*folder;
    plain_files(folder);
    resize(&folder.join("protected.img"), 8192);
    let text = fs::read_to_string(Path::new(FIXTURES).join("longbus.toml")).unwrap();
    fs::write(folder.join("file"), &text).unwrap();
    let released = Command::new(env::var_os("LONGBUS_RELEASED").unwrap());
    let server =
        Server::spawn_with(released, folder, "--config file --state-dir state --json").ready();
    let disk = json!({ "name": "called", "filename": "/proc/self/cwd/called.img" });
    server.call("bdev_aio_create", disk);
    server.call("bdev_null_create", json!({ "name": "n", "block_size": 4096, "num_blocks": 8 }));
    for name in ["called", "n"] {
        server.call(
            "nvmf_subsystem_add_ns",
            json!({ "nqn": NQN, "namespace": { "bdev_name": name } }),
        );
    }
    server.call(
        "bdev_set_qos_limit",
        json!({ "name": format!("{NQN}/1"), "rw_ios_per_sec": 50_000 }),
    );
    [1, 3].into_iter().for_each(|nsid| fence(&server, nsid, true));
    let mut holder = host(&server, 1);
    let (protected, mut queue) = (holder.namespace(2).unwrap(), holder.io_queue(2).unwrap());
    queue.write(&protected, 0, &[3; 512]).unwrap();
    let expected = identifiers(&server);
    if let Some(to) = env::var_os("LONGBUS_FIXTURES") {
        fs::write(folder.join("identifiers.json"), format!("{expected}\n")).unwrap();
        for name in ["state", "protected.img", "identifiers.json"] {
            copy(&folder.join(name), to.as_ref());
        }
    }

    let successor = server.upgrade();
    queue.write(&protected, 1, &[3; 512]).unwrap();
    assert_whole(&server, &expected);
    successor.signal(Signal::HUP);
    longbus_testing::eventually(|| server.log().contains("reloaded: "));
    assert_whole(&server, &expected);
    drop(successor);
    assert_whole(&serve_file(folder, &text), &expected);
}

//! Moving into a pool, and out of one.

use std::fs;

use super::{CRAWL, MIB, Pages, assert_refused, listed, two_files};
use crate::harness::{NQN, Server};
use crate::manage::hosts::serve_file;
use crate::manage::toml;

#[test]
fn a_plain_file_moves_into_a_new_volume_and_has_snapshots_from_then_on() {
    let folder = two_files(4 * MIB);
    let server = serve_file(&folder, &toml(&["old"]));
    let uuid = server.connect().namespace(1).unwrap().uuid;
    let mut pages = Pages::new(&server);
    server.command("pool create p pool.img --size 64M");
    server.command("volume create p/small 1M");
    assert_refused(&folder, "disk move old p/small", "too small");
    server.command("pool create m mem:64M");
    assert_refused(&folder, "disk move old m/a", "would not keep the data");
    assert_eq!(server.json("volume list m"), serde_json::json!([]));
    assert_refused(&folder, "disk move pool:p new", "whose writes the move would miss");

    server.command(&format!("disk move old p/a {CRAWL}"));
    assert_refused(&folder, "pool close p", "is being moved");
    assert_refused(&folder, "volume delete p/a", "\"a\"");
    server.command("disk cancel old");
    let move_it = || drop(server.command("disk move old p/a --overwrite --rate 8M"));
    assert!(pages.write_during(&server, 1, move_it));
    assert_eq!(server.json("volume show p/a")["exports"][0]["nqn"], NQN);
    server.command("snapshot create p/a@moved");
    assert!(pages.write_during(&server, 2, || {}));
    fs::write(folder.join("file"), toml(&["old"]) + "max_iops = 90000").unwrap();
    server.reload("reloaded: 1 object");
    drop(server);

    let server = Server::start(&folder, "--config file --state-dir state");
    assert_eq!(listed(&server)["storage"], "volume:p/a");
    assert_eq!(server.connect().namespace(1).unwrap().uuid, uuid);
    pages.check(&server);
}

#[test]
fn an_exported_volume_moves_to_another_pool_and_to_a_file() {
    let folder = two_files(2 * MIB);
    let server = serve_file(&folder, &toml(&[]));
    for pool in ["p", "q"] {
        server.command(&format!("pool create {pool} {pool}.img --size 64M"));
    }
    let uuid = server.json(&format!("volume create p/a 2M --nqn {NQN}"))["uuid"].take();
    let mut pages = Pages::new(&server);
    for line in
        ["disk move p/a q/b", "volume delete p/a", "disk move q/b new", "pool delete q --force"]
    {
        assert!(pages.write_during(&server, 1, || drop(server.command(line))));
    }
    drop(server);
    let server = Server::start(&folder, "--state-dir state");
    assert_eq!(listed(&server)["uuid"], uuid);
    pages.check(&server);
}

#[test]
fn a_declared_disk_does_not_move_into_a_pool_that_a_restart_would_forget() {
    let folder = two_files(MIB);
    let server = Server::start(&folder, "old --listen tcp://127.0.0.1:0");
    server.command("pool create p pool.img --size 64M");
    assert_refused(&folder, "disk move old p/a", "a restart would not know pool");
}

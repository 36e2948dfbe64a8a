//! What a reload or a restart makes of a disk that is still declared where it was.

use std::fs;

use serde_json::json;

use super::{MIB, Pages, storage, two_files};
use crate::harness::{NQN, Server};
use crate::manage::hosts::{resize, serve_file};
use crate::manage::toml;

#[test]
fn the_old_path_leads_to_the_disk_until_the_new_one_has_been_declared() {
    for state in ["", "--state-dir state"] {
        let folder = two_files(MIB);
        resize(&folder.join("third"), MIB);
        let declare = |text: String| fs::write(folder.join("file"), text).unwrap();
        let start = || Server::start(&folder, &format!("--config file {state}"));
        declare(toml(&["old"]));
        let server = start();
        let uuid = server.connect().namespace(1).unwrap().uuid;
        let mut pages = Pages::new(&server);
        let mut expect = |server: &Server, name: &str| {
            assert_eq!((storage(server), server.offline()), (name.into(), "[]".into()), "{state}");
            assert_eq!(server.connect().namespace(1).unwrap().uuid, uuid);
            pages.check(server);
            assert!(pages.write_during(server, 1, || {}));
        };
        server.command("disk move old new");
        server.reload("reloaded: 0 object");
        declare(toml(&["old"]) + "max_iops = 90000");
        server.reload("reloaded: 1 object");
        assert!(server.log().contains("declare that instead"));
        expect(&server, "new");
        drop(server);

        let server = start();
        expect(&server, "new");
        server.command("disk move new third");
        expect(&server, "third");
        drop(server);
        fs::remove_file(folder.join("new")).unwrap();
        let server = start();
        expect(&server, "third");

        declare(toml(&["third"]) + "max_iops = 90000");
        server.reload("reloaded: 0 object");
        declare(toml(&["old"]));
        server.reload("is out of date");
        expect(&server, "third");

        declare(toml(&["third", "old"]));
        server.reload("reloaded");
        assert!(server.offline().contains("is out of date"), "{}", server.offline());
        server.command(&format!("reopen {NQN}/2"));
        assert_ne!(server.connect().namespace(2).unwrap().uuid, uuid);
        drop(server);
        expect(&start(), "third");
    }
}

#[test]
fn the_same_command_line_serves_the_moved_disk_under_the_same_name() {
    for state in ["", "--state-dir state"] {
        let folder = two_files(MIB);
        let start =
            |disk| Server::start(&folder, &format!("{disk} --listen tcp://127.0.0.1:0 {state}"));
        let identity = |it: &Server| (it.nqn().to_owned(), it.connect().namespace(1).unwrap().uuid);
        let server = start("old");
        let before = identity(&server);
        let mut pages = Pages::new(&server);
        server.command("disk move old new");
        let successor = server.upgrade();
        assert!(pages.write_during(&server, 1, || {}));
        drop((successor, server));
        fs::remove_file(folder.join("old")).unwrap();
        for disk in ["old", "new"] {
            let server = start(disk);
            assert_eq!((storage(&server), identity(&server)), ("new".into(), before.clone()));
            pages.check(&server);
        }
    }
}

#[test]
fn a_new_file_at_the_old_path_is_not_taken_for_the_disk_that_moved() {
    let folder = two_files(MIB);
    let start = || Server::start(&folder, "old --listen tcp://127.0.0.1:0");
    start().command("disk move old new");
    fs::remove_file(folder.join("old")).unwrap();
    resize(&folder.join("old"), MIB);
    assert_eq!(storage(&start()), "old");
}

#[test]
fn a_call_cannot_serve_what_a_disk_has_left_under_any_name() {
    for state in ["", "--state-dir state"] {
        let folder = two_files(MIB);
        let server = Server::start(&folder, &format!("--listen tcp://127.0.0.1:0 {state}"));
        let file = |name, path| json!({ "name": name, "filename": path });
        server.call("bdev_aio_create", file("a", "old"));
        server.command("disk move a new");
        std::os::unix::fs::symlink("old", folder.join("link")).unwrap();
        for path in ["old", "link"] {
            let reply = server.try_call("bdev_aio_create", file("b", path)).to_string();
            assert!(reply.contains("is out of date"), "{reply}");
        }
        server.command(&format!("reopen {}", folder.join("old").display()));
        server.call("bdev_aio_create", file("b", "old"));
        let disks = server.call("bdev_get_bdevs", json!({}));
        assert_ne!(disks[0]["uuid"], disks[1]["uuid"]);
    }
}

#[test]
fn a_declared_memory_disk_stays_on_the_file_that_it_moved_to() {
    let folder = two_files(MIB);
    let server = serve_file(&folder, &toml(&["mem:1M"]));
    let uuid = server.connect().namespace(1).unwrap().uuid;
    let mut pages = Pages::new(&server);
    server.command("disk move mem:1M new");
    drop(server);
    let server = serve_file(&folder, &(toml(&["mem:1M"]) + "max_iops = 90000"));
    assert_eq!(server.connect().namespace(1).unwrap().uuid, uuid);
    pages.check(&server);
}

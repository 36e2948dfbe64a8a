//! Storage that shrinks, fills up or fails under a running server.

use std::fs;
use std::path::Path;

use crate::harness::Folder;
use longbus_host::wire::Status;
use longbus_host::{Error, Queue, Result};
use serde_json::json;

use crate::harness::{NQN, Server, longbus};
use crate::harness::{Undo, system};
use crate::manage::hosts::{resize, serve_file};
use crate::manage::toml;

const PIECE: usize = 64 << 10;
const PIECE_BLOCKS: u64 = PIECE as u64 / 512;

#[track_caller]
fn status(result: Result<()>) -> Status {
    match result {
        Err(Error::Status(status)) => status,
        other => panic!("{other:?}"),
    }
}

fn command(folder: &Path, args: &str) -> (bool, String) {
    let output = longbus(folder, args).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn holds(queue: &mut Queue, disk: &longbus_host::Namespace, piece: u64, byte: u8) -> bool {
    let mut found = vec![0; PIECE];
    queue.read(disk, piece * PIECE_BLOCKS, &mut found).unwrap();
    found == [byte; PIECE]
}

#[test]
fn a_file_that_shrinks_fails_until_it_is_reopened() {
    let folder = Folder::new();
    let (folder, path) = (&*folder, folder.join("one.img"));
    resize(&path, 1 << 20);
    let server = serve_file(folder, &toml(&["one.img", "mem:1M"]));
    let mut controller = server.connect();
    let [disk, other] = [1, 2].map(|nsid| controller.namespace(nsid).unwrap());
    let mut queue = controller.io_queue(8).unwrap();
    queue.write(&disk, 0, &[7; 2 * PIECE]).unwrap();
    queue.write(&other, 0, &[8; PIECE]).unwrap();

    resize(&path, PIECE as u64);
    assert_eq!(status(queue.write(&disk, disk.block_count - 1, &[1; 512])), Status::WRITE_FAULT);
    assert_eq!(path.metadata().unwrap().len(), PIECE as u64);
    server.reload("reloaded");
    assert_eq!(status(queue.read(&disk, 0, &mut [0; 512])), Status::UNRECOVERED_READ_ERROR);
    let remedy = format!("longbus reopen {NQN}/1");
    let shown = command(folder, "status").1;
    assert!(shown.contains("one.img, OFFLINE: the file has shrunk"), "{shown}");
    let listed = server.call("nvmf_get_subsystems", json!({})).to_string();
    assert!([shown, listed, server.offline()].iter().all(|text| text.contains(&remedy)));

    // A size that no disk can have is refused, and leaves the namespace offline.
    resize(&path, PIECE as u64 + 1);
    let (reopened, said) = command(folder, &format!("reopen {NQN}/1"));
    assert!(!reopened && said.contains("whole number") && server.offline() != "[]", "{said}");
    resize(&path, PIECE as u64);
    let (reopened, said) = command(folder, &format!("reopen {NQN}/1"));
    assert!(reopened && said.contains("65536 bytes") && server.offline() == "[]", "{said}");
    let left = controller.namespace(1).unwrap();
    assert_eq!((left.size_bytes(), left.uuid), (PIECE as u64, disk.uuid));
    assert!(holds(&mut queue, &left, 0, 7));
    assert_eq!(status(queue.read(&disk, PIECE_BLOCKS, &mut [0; 512])), Status::LBA_OUT_OF_RANGE);

    assert!(!command(folder, &format!("reopen {NQN}/2")).0 && holds(&mut queue, &other, 0, 8));
}

#[test]
fn a_restart_does_not_accept_what_a_file_has_lost() {
    let folder = Folder::new();
    let (folder, path) = (&*folder, folder.join("one.img"));
    let line = format!("one.img --nqn {NQN} --listen tcp://127.0.0.1:0 --state-dir state");
    let start = || Server::start(folder, &line);
    let accept = |server: &Server, size_bytes: u64| {
        let rescan =
            json!({ "id": 1, "method": "bdev_aio_rescan", "params": { "name": "export1" } });
        assert!(server.send(&rescan.to_string())["error"].to_string().contains("has shrunk"));
        assert!(server.offline().contains("longbus reopen export1"));
        assert!(server.connect().namespace_ids().unwrap().is_empty());
        assert!(command(folder, "reopen export1").0);
        assert_eq!(server.connect().namespace(1).unwrap().size_bytes(), size_bytes);
    };
    resize(&path, 1 << 20);
    drop(start());

    // It shrinks while no server runs, even to nothing, and growing again does not help.
    resize(&path, 0);
    drop(start());
    resize(&path, 1 << 20);
    let server = start();
    accept(&server, 1 << 20);

    // It has grown in service, and loses only that.
    resize(&path, 2 << 20);
    server.call("bdev_aio_rescan", json!({ "name": "export1" }));
    drop(server);
    resize(&path, 1 << 20);
    accept(&start(), 1 << 20);

    // A command sees the loss, which is hidden again before the server is killed.
    let server = start();
    let mut controller = server.connect();
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    resize(&path, 512);
    status(queue.read(&disk, disk.block_count - 1, &mut [0; 512]));
    resize(&path, 1 << 20);
    let saved = || fs::read(folder.join("state/state.jsonl")).unwrap();
    let is_whole = |file: &str| file.contains(&format!("\"bytes\":{},", file.len() - 128));
    let is_noted =
        |file: &str| is_whole(file) && file.lines().last().unwrap().contains("\"shrunk\"");
    super::eventually(|| is_noted(&String::from_utf8_lossy(&saved())));
    drop(server);
    accept(&start(), 1 << 20);
    assert_eq!(start().offline(), "[]");
}

#[test]
#[ignore = "needs root"]
fn a_full_file_system_fails_writes_and_changes_until_there_is_room() {
    let folder = Folder::new();
    let folder = &*folder;
    for line in ["mkdir state", "mount -t tmpfs -o size=2m none state"] {
        system(folder, line);
    }
    let _mount = Undo(folder, "umount --lazy state");
    resize(&folder.join("state/one.img"), 8 << 20);
    let server = serve_file(folder, &toml(&["state/one.img", "null:1M"]));
    let mut controller = server.connect();
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let mut write = |piece| queue.write(&disk, piece * PIECE_BLOCKS, &[7; PIECE]);
    let (full_at, error) = (0..128).find_map(|at| Some((at, write(at).err()?))).unwrap();
    assert_eq!(status(Err(error)), Status::CAPACITY_EXCEEDED);

    let params = |number: usize| json!({ "nqn": format!("{NQN}{number}") });
    let create =
        |number| json!({ "id": 1, "method": "nvmf_create_subsystem", "params": params(number) });
    let refusal =
        |number| Some((number, server.send(&create(number).to_string()).get("error")?.to_string()));
    let (created, said) = (0..1000).find_map(refusal).unwrap();
    assert!(said.contains("No space") && said.contains("nothing was changed"), "{said}");
    let count =
        |server: &Server| server.call("nvmf_get_subsystems", json!({})).as_array().unwrap().len();
    assert_eq!(count(&server), 2 + created);

    // A change that cannot be saved is not in force, even for a moment.
    for (method, params) in [
        ("nvmf_subsystem_allow_any_host", json!({ "nqn": NQN, "allow_any_host": false })),
        ("bdev_null_resize", json!({ "name": format!("{NQN}/2"), "new_size": 2 })),
        ("nvmf_subsystem_remove_ns", json!({ "nqn": NQN, "nsid": 2 })),
    ] {
        let reply =
            server.send(&json!({ "id": 1, "method": method, "params": params }).to_string());
        assert!(reply["error"].to_string().contains("nothing was changed"), "{reply}");
        assert_eq!(controller.namespace(2).unwrap().size_bytes(), 1 << 20);
    }

    drop(server);
    let server = serve_file(folder, &toml(&["state/one.img", "null:1M", "mem:1M"]));
    assert!(
        server.log().contains("changes are refused")
            && server.send(&create(created).to_string())["error"].is_object()
    );
    let mut controller = server.connect();
    let mut queue = controller.io_queue(8).unwrap();
    assert!(holds(&mut queue, &disk, 0, 7));

    system(folder, "mount -o remount,size=16m state");
    queue.write(&disk, full_at * PIECE_BLOCKS, &[7; PIECE]).unwrap();
    server.call("nvmf_create_subsystem", params(created));
    queue.flush(&disk).unwrap();
    assert!((0..=full_at).all(|piece| holds(&mut queue, &disk, piece, 7)));
    drop(server);
    assert_eq!(count(&Server::start(folder, "--state-dir state")), 3 + created);
}

#[test]
#[ignore = "needs root"]
fn io_errors_reach_the_host_and_a_failed_sync_lasts_until_the_disk_is_reopened() {
    for (direct, line) in [(true, ""), (false, ""), (false, "--state-dir state")] {
        let folder = Folder::new();
        let folder = &*folder;
        // A loop device fails the writes that its file system has no room for.
        for line in ["mkdir small", "mount -t tmpfs -o size=1m none small"] {
            system(folder, line);
        }
        let _mount = Undo(folder, "umount --lazy small");
        resize(&folder.join("small/backing"), 8 << 20);
        let device = system(folder, "losetup --find --show small/backing");
        let detach = format!("losetup --detach {device}");
        let _device = Undo(folder, &detach);
        fs::write(folder.join("file"), format!("{}direct = {direct}", toml(&[&device]))).unwrap();
        let start = || Server::start(folder, &format!("--config file {line}"));
        let mut server = start();
        let mut controller = server.connect();
        let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
        let store = |queue: &mut Queue, piece| {
            queue.write(&disk, piece * PIECE_BLOCKS, &[7; PIECE]).and_then(|()| queue.flush(&disk))
        };
        let failed_at = (0..128).find(|&piece| store(&mut queue, piece).is_err()).unwrap();

        system(folder, "mount -o remount,size=16m small");
        if !direct {
            assert!(server.offline().contains("sync failed"));
            drop(server);
            server = start();
            assert!(server.offline().contains("written data may have been lost"));
            assert!(command(folder, &format!("reopen {NQN}/1")).0);
            controller = server.connect();
            queue = controller.io_queue(8).unwrap();
        }
        store(&mut queue, failed_at).unwrap();
        let stored = fs::read(folder.join("small/backing")).unwrap();
        let expected = PIECE * usize::try_from(failed_at + 1).unwrap();
        assert!(stored[..expected].iter().all(|&byte| byte == 7) && server.offline() == "[]");
    }
}

//! A name always means the same bytes.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::Folder;
use longbus_testing::eventually;
use serde_json::json;

use crate::harness::{LONGBUS, NQN, Server, in_folder, longbus};
use crate::harness::{Undo, system};
use crate::manage::hosts::{resize, serve_file};
use crate::manage::toml;

const UUID: &str = "11111111-1111-1111-1111-111111111111";

/// Puts a new file at `name`, full of `byte`.
pub fn put(folder: &Path, name: &str, byte: u8) {
    fs::write(folder.join("new"), [byte; 8192]).unwrap();
    fs::rename(folder.join("new"), folder.join(name)).unwrap();
}

pub fn put_all(folder: &Path, files: &[(&str, u8)]) {
    files.iter().for_each(|&(name, byte)| put(folder, name, byte));
}

impl Server {
    /// The number and the first byte of each namespace that hosts see.
    pub fn contents(&self) -> Vec<(u32, u8)> {
        let mut controller = self.connect();
        let mut queue = controller.io_queue(2).unwrap();
        let first_byte = |nsid| {
            let namespace = controller.namespace(nsid).unwrap();
            let mut block = vec![0; namespace.block_bytes as usize];
            queue.read(&namespace, 0, &mut block).unwrap();
            (nsid, block[0])
        };
        controller.namespace_ids().unwrap().into_iter().map(first_byte).collect()
    }

    pub fn uuid(&self, nsid: u32) -> [u8; 16] {
        self.connect().namespace(nsid).unwrap().uuid.unwrap()
    }

    /// Writes the file and reloads.
    pub fn edit(&self, text: &str, outcome: &str) {
        fs::write(self.folder.join("file"), text).unwrap();
        self.reload(outcome);
    }

    pub fn add_file(&self, name: &str) -> u64 {
        self.call("bdev_aio_create", json!({ "name": name, "filename": name, "block_size": 4096 }));
        let namespace = json!({ "nqn": NQN, "namespace": { "bdev_name": name } });
        self.call("nvmf_subsystem_add_ns", namespace).as_u64().unwrap()
    }
}

#[test]
fn another_file_at_a_path_is_offline_until_it_is_accepted_as_new_or_as_restored() {
    let folder = Folder::new();
    let (folder, text) = (&*folder, toml(&["one.img"]));
    ["one.img", "called"].into_iter().for_each(|name| put(folder, name, 1));
    let server = serve_file(folder, &text);
    server.add_file("called");
    let mut uuids = [1, 2].map(|nsid| server.uuid(nsid));
    drop(server);
    for (byte, flag) in [(2, ""), (3, " --restored")] {
        ["one.img", "called"].into_iter().for_each(|name| put(folder, name, byte));
        drop(serve_file(folder, &text));
        let server = serve_file(folder, &text);
        server.reload("reloaded");
        assert_eq!(server.contents(), []);
        assert!(server.offline().contains("is not the disk that was served"));
        assert!(server.command("status").contains("longbus reopen called"));
        server.command(&format!("reopen {NQN}/1{flag}"));
        server.command(&format!("reopen --all{flag}"));
        drop(server);
        let server = serve_file(folder, &text);
        assert_eq!(server.contents(), [(1, byte), (2, byte)]);
        for (nsid, uuid) in (1..).zip(&mut uuids) {
            let earlier = std::mem::replace(uuid, server.uuid(nsid));
            assert_eq!(*uuid == earlier, flag == " --restored");
        }
    }
}

#[test]
fn a_given_uuid_stays_whatever_is_at_the_path() {
    let folder = Folder::new();
    let text = format!("{}uuid = '{UUID}'", toml(&["one.img"]));
    for byte in [1, 2] {
        put(&folder, "one.img", byte);
        let server = serve_file(&folder, &text);
        assert_eq!((server.contents(), server.uuid(1)), (vec![(1, byte)], [0x11; 16]));
    }
}

#[test]
fn a_whole_server_moves_with_one_command() {
    let (old, new) = (Folder::new(), Folder::new());
    put(&old, "one.img", 7);
    let text = toml(&["/proc/self/cwd/one.img"]);
    let uuid = serve_file(&old, &text).uuid(1);
    let copied = Command::new("cp").arg("-a").arg(old.join(".")).arg(&*new).status();
    assert!(copied.unwrap().success());
    let server = serve_file(&new, &text);
    server.command("reopen --all --restored");
    assert_eq!((server.contents(), server.uuid(1)), (vec![(1, 7)], uuid));
    // The copy does not give that UUID by itself.
    server.edit(&toml(&[]), "was removed");
    server.edit(&text, "was added");
    assert_eq!(server.uuid(1), uuid);
}

#[test]
fn disks_that_swap_paths_keep_their_numbers_and_identifiers() {
    for (state, stated) in
        [(" --state-dir state", false), (" --state-dir state", true), ("", false)]
    {
        let folder = Folder::new();
        let folder = &*folder;
        put_all(folder, &[("a.img", 1), ("b.img", 2)]);
        let link = |[first, second]: [&str; 2]| {
            system(folder, &format!("ln -sf {first} sdb"));
            system(folder, &format!("ln -sf {second} sdc"));
        };
        let start = |disks: [&str; 2], keys: &str| {
            let nsid = |nsid| if stated { format!("nsid = {nsid}") } else { String::new() };
            let [first, second] =
                [0, 1].map(|at| format!("{}\"\n{keys}\n{}#", disks[at], nsid(at + 1)));
            fs::write(folder.join("file"), toml(&[&first, &second])).unwrap();
            Server::start(folder, &format!("--config file{state}"))
        };
        let seen = |server: &Server| {
            (server.contents(), [1, 2].map(|nsid| server.connect().namespace(nsid).unwrap()))
        };
        link(["a.img", "b.img"]);
        let before = seen(&start(["sdb", "sdc"], "block_size = 4096"));
        link(["b.img", "a.img"]);
        let server = start(["sdb", "sdc"], "");
        if stated {
            let reopen = longbus(folder, "reopen --all --restored").output().unwrap();
            assert!(String::from_utf8_lossy(&reopen.stderr).contains("now holds disk"));
            assert_eq!(server.contents(), []);
        } else {
            assert_eq!(seen(&server), before, "{state}");
        }
        drop(server);
        assert_eq!(seen(&start(["a.img", "b.img"], "")), before, "{state} {stated}");
    }
}

#[test]
fn a_write_to_a_number_that_has_another_disk_lands_nowhere() {
    let folder = Folder::new();
    put_all(&folder, &[("a.img", 1), ("b.img", 2)]);
    let server = serve_file(&folder, &(toml(&["a.img"]) + "nsid = 1"));
    let mut controller = server.connect();
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(2).unwrap());
    server.edit(&(toml(&["b.img"]) + "nsid = 1"), "reloaded");
    assert!(queue.write(&disk, 0, &[9; 512]).is_err());
    assert_eq!(server.contents(), [(1, 2)]);
}

#[test]
fn a_restored_export_keeps_its_default_name() {
    let folder = Folder::new();
    let start = || Server::start(&folder, "one.img --listen tcp://127.0.0.1:0");
    let name = |server: &Server| server.call("nvmf_get_subsystems", json!({}))[1]["nqn"].take();
    put(&folder, "one.img", 1);
    let server = start();
    let before = name(&server);
    put(&folder, "one.img", 2);
    server.command("reopen --restored export1");
    drop(server);
    assert_eq!(name(&start()), before);
}

#[test]
fn a_loss_that_keeps_a_call_from_making_a_disk_is_accepted_by_its_path() {
    let folder = Folder::new();
    let start = || Server::start(&folder, "null:1M --listen tcp://127.0.0.1:0");
    let disk = json!({ "name": "d", "filename": "one.img" });
    put(&folder, "one.img", 1);
    start().call("bdev_aio_create", disk.clone());
    resize(&folder.join("one.img"), 4096);
    let server = start();
    let refused =
        server.send(&json!({ "id": 1, "method": "bdev_aio_create", "params": disk }).to_string());
    server.command(
        refused["error"]["message"].as_str().unwrap().split_once("run: longbus ").unwrap().1,
    );
    server.call("bdev_aio_create", disk);
}

#[test]
fn memory_returns_with_new_identifiers_unless_they_were_given() {
    let folder = Folder::new();
    let line = format!("mem:1M null:1M mem:1M,uuid={UUID} --nqn {NQN} --listen tcp://127.0.0.1:0");
    let start = || Server::start(&folder, &format!("{line} --state-dir state"));
    let identifiers = |server: &Server| {
        let each = [1, 2, 3, 4].map(|nsid| server.connect().namespace(nsid).unwrap());
        each.map(|one| (one.uuid, one.nguid))
    };
    let server = start();
    server.call("bdev_malloc_create", json!({ "name": "m", "block_size": 512, "num_blocks": 8 }));
    server.call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "bdev_name": "m" } }));
    let before = identifiers(&server);
    drop(server);
    let after = identifiers(&start());
    let same = [0, 1, 2, 3].map(|at| [before[at].0 == after[at].0, before[at].1 == after[at].1]);
    assert_eq!(same, [[false; 2], [true; 2], [true; 2], [false; 2]]);
}

#[test]
fn a_disk_keeps_its_number_when_other_tables_come_and_go() {
    for state in [" --state-dir state", ""] {
        let folder = Folder::new();
        let folder = &*folder;
        (1..=4).for_each(|byte| put(folder, &format!("{byte}.img"), byte));
        let start = || Server::start(folder, &format!("--config file{state}"));
        fs::write(folder.join("file"), toml(&["1.img", "2.img", "3.img"])).unwrap();
        let server = start();
        // The new one must not take the number that a host may still be writing to.
        server.edit(&toml(&["4.img", "3.img", "2.img"]), "reloaded");
        assert_eq!(server.contents(), [(2, 2), (3, 3), (4, 4)]);
        drop(server);
        assert_eq!(start().contents(), [(2, 2), (3, 3), (4, 4)], "{state}");
    }
}

#[test]
fn exports_on_the_command_line_keep_their_numbers_in_a_state_folder() {
    let folder = Folder::new();
    (1..=3).for_each(|byte| put(&folder, &format!("{byte}.img"), byte));
    let rest = format!("--nqn {NQN} --listen tcp://127.0.0.1:0 --state-dir state");
    drop(Server::start(&folder, &format!("1.img 2.img 3.img {rest}")));
    let server = Server::start(&folder, &format!("3.img 2.img {rest}"));
    assert_eq!(server.contents(), [(2, 2), (3, 3)]);
}

#[test]
fn memory_disks_keep_their_numbers_or_the_reload_asks_which_is_meant() {
    let folder = Folder::new();
    let server = serve_file(&folder, &toml(&["mem:2M", "mem:1M", "mem:1M"]));
    let mut controller = server.connect();
    let mut queue = controller.io_queue(2).unwrap();
    for byte in 1..=3 {
        queue.write(&controller.namespace(byte.into()).unwrap(), 0, &[byte; 512]).unwrap();
    }
    server.edit(&toml(&["mem:1M", "mem:1M"]), "reloaded");
    server.edit(&toml(&["mem:1M"]), "nothing says which");
    assert_eq!(server.contents(), [(2, 2), (3, 3)]);
    server.edit(&(toml(&["mem:1M"]) + "nsid = 3"), "reloaded");
    assert_eq!(server.contents(), [(3, 3)]);
}

#[test]
fn the_file_makes_room_for_what_calls_made_or_adopts_it() {
    let folder = Folder::new();
    let folder = &*folder;
    put_all(folder, &[("1.img", 1), ("called", 2), ("3.img", 3), ("4.img", 4)]);
    let server = serve_file(folder, &toml(&["1.img"]));
    assert_eq!(server.add_file("called"), 2);
    let called = server.connect().namespace(2).unwrap();
    drop(server);
    let all = [(1, 1), (2, 2), (3, 3)];
    assert_eq!(serve_file(folder, &toml(&["1.img", "3.img"])).contents(), all);

    let twice = "[[subsystem]]\nnqn = 'nqn.a'\nnamespace = [{ disk = 'called' }]";
    let clashes = ["nsid = 2", "nsid = 3", "name = 'called'"]
        .map(|it| toml(&["1.img", "3.img", "4.img"]) + it);
    for clash in clashes.into_iter().chain([toml(&["1.img", "3.img"]) + twice]) {
        let server = serve_file(folder, &clash);
        assert_eq!(server.contents(), all, "{clash}");
        assert!(server.offline().contains("the declared namespace"), "{}", server.offline());
        server.edit(&toml(&["1.img", "3.img"]), "reloaded");
        assert_eq!((server.contents(), &*server.offline()), (all.to_vec(), "[]"));
    }

    let server = serve_file(folder, &toml(&["called", "1.img", "3.img"]));
    assert_eq!((server.connect().namespace(2).unwrap(), &*server.offline()), (called, "[]"));
    server.edit(&toml(&["1.img", "3.img"]), "reloaded");
    assert_eq!(server.contents(), [(1, 1), (3, 3)]);
}

#[test]
fn a_deleted_file_raises_an_alarm_whose_command_rescues_it() {
    let folder = Folder::new();
    let folder = &*folder;
    put(folder, "my disk", 1);
    let server = serve_file(folder, &(toml(&["my disk"]) + "[target]\nmetrics = '127.0.0.1:0'"));
    let (mut controller, uuid) = (server.connect(), server.uuid(1));
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(2).unwrap());
    assert!(server.metrics().contains("\nlongbus_alarms 0\n"));
    fs::remove_file(folder.join("my disk")).unwrap();
    queue.write(&disk, 0, &[9; 512]).unwrap();
    eventually(|| server.log().contains("was deleted"));
    assert!(server.metrics().contains("\nlongbus_alarms 1\n"));
    // Neither of these may close the only way to the data.
    server.reload("reloaded");
    let reopen = json!({ "id": 1, "method": "longbus_reopen_disk", "params": { "name": format!("{NQN}/1") } });
    assert!(server.send(&reopen.to_string())["error"].to_string().contains("no such file"));

    let status = server.command("status");
    let rescue = status.split_once("then run: ").unwrap().1.trim();
    let rescue = rescue.replace("longbus reopen", "\"$0\" reopen");
    let mut shell = in_folder(Command::new("sh"), folder, "-c");
    shell.args([&rescue, LONGBUS]);
    assert!(shell.status().unwrap().success());
    queue.write(&disk, 1, &[8; 512]).unwrap();
    eventually(|| server.metrics().contains("\nlongbus_alarms 0\n"));
    assert_eq!(server.uuid(1), uuid);
    drop(server);
    assert_eq!(fs::read(folder.join("my disk")).unwrap()[511..513], [9, 8]);
}

#[test]
fn an_image_is_refused_when_first_served_but_a_host_may_write_any_header() {
    let header = [b"QFI\xfb\0\0\0\x03".as_slice(), &[0; 8184]].concat();
    for state in [" --state-dir state", ""] {
        let folder = Folder::new();
        let folder = &*folder;
        let line = |export| format!("{export} --nqn {NQN} --listen tcp://127.0.0.1:0{state}");
        fs::write(folder.join("vm.qcow2"), &header).unwrap();
        let refused = longbus(folder, &format!("serve {}", line("vm.qcow2"))).output().unwrap();
        let said = String::from_utf8_lossy(&refused.stderr);
        assert!(!refused.status.success() && said.contains("qemu-img convert"), "{said}");
        assert_eq!(Server::start(folder, &line("vm.qcow2,raw")).contents()[0].1, b'Q');

        resize(&folder.join("raw.img"), 8192);
        let server = Server::start(folder, &line("raw.img"));
        let (mut controller, nsid) = (server.connect(), server.contents()[0].0);
        let disk = controller.namespace(nsid).unwrap();
        controller.io_queue(2).unwrap().write(&disk, 0, &header).unwrap();
        drop(server);
        assert_eq!(Server::start(folder, &line("raw.img")).contents(), [(nsid, b'Q')]);
    }
}

#[test]
fn protection_is_neither_put_over_data_nor_dropped_from_a_labelled_disk() {
    let folder = Folder::new();
    let (folder, plain) = (&*folder, toml(&["one.img"]));
    let protected = format!("{plain}protection = {{ type = 1 }}\nhide_protection = true");
    fs::write(folder.join("one.img"), [[0; 8192], [5; 8192]].concat()).unwrap();
    let server = serve_file(folder, &plain);
    server.edit(&protected, "not reloaded");
    assert_eq!((server.contents(), &*server.offline()), (vec![(1, 0)], "[]"));
    drop(server);
    assert!(serve_file(folder, &protected).offline().contains("longbus format"));
    assert!(fs::read(folder.join("one.img")).unwrap().ends_with(&[5; 8192]));

    assert!(longbus(folder, "format one.img --type 1").status().unwrap().success());
    let server = serve_file(folder, &protected);
    server.edit(&plain, "is labelled");
    assert_eq!(server.contents(), [(1, 0)]);
    drop(server);
    assert!(serve_file(folder, &plain).offline().contains("is labelled"));
}

#[test]
#[ignore = "needs root"]
fn a_device_gives_its_block_size_and_another_in_its_place_is_offline() {
    for state in [" --state-dir state", ""] {
        let folder = Folder::new();
        let folder = &*folder;
        put(folder, "backing", 1);
        let device = system(folder, "losetup --find --show --sector-size 4096 backing");
        let detach = format!("losetup --detach {device}");
        let _device = Undo(folder, &detach);
        fs::write(folder.join("file"), toml(&[&device]) + "block_size = 'device'").unwrap();
        let start = || Server::start(folder, &format!("--config file{state}"));
        let first = start().connect().namespace(1).unwrap();
        assert_eq!(first.block_bytes, 4096);

        // Its name, and so the UUID that it gives, stay the same.
        system(folder, &detach);
        put(folder, "backing", 2);
        system(folder, &format!("losetup --sector-size 4096 {device} backing"));
        let server = start();
        assert!(server.contents().is_empty() && server.offline().contains("is not the disk"));
        server.command("reopen --all");
        let uuid = server.uuid(1);
        drop(server);
        let server = start();
        assert_eq!((server.contents(), server.uuid(1)), (vec![(1, 2)], uuid));
        assert_ne!(Some(uuid), first.uuid);

        server.call("bdev_aio_delete", json!({ "name": format!("{NQN}/1") }));
        server.call("bdev_aio_create", json!({ "name": "d", "filename": device }));
        assert_eq!(server.call("bdev_get_bdevs", json!({}))[0]["block_size"], 4096);
    }
}

//! A slip or a slow boot does not cost a host its disk.

use std::net::TcpListener;
use std::{fs, thread};

use crate::harness::Folder;
use longbus_host::wire::Status;
use longbus_host::{Controller, Error, Options, Reserve};
use longbus_testing::eventually;
use serde_json::json;

use crate::harness::system;
use crate::harness::{NQN, Server, longbus};
use crate::manage::hosts::{addresses, connect_as, serve_file};
use crate::manage::identity::{put, put_all};
use crate::manage::toml;

pub fn host(server: &Server, number: u8) -> Controller {
    let mut options = Options::new();
    options.host_nqn = format!("nqn.host{number}");
    options.host_id = Some([number; 16]);
    Controller::connect(&addresses(server, NQN)[0], NQN, &options).unwrap()
}

/// Host 1 takes a Write Exclusive reservation.
pub fn fence(server: &Server, nsid: u32, persist: bool) {
    let mut holder = host(server, 1);
    let (disk, mut queue) = (holder.namespace(nsid).unwrap(), holder.io_queue(2).unwrap());
    queue.reserve(&disk, Reserve::Register { key: 5, persist: Some(persist) }).unwrap();
    queue.reserve(&disk, Reserve::Acquire { key: 5, rtype: 1 }).unwrap();
}

pub fn is_fenced(server: &Server, nsid: u32) -> bool {
    let mut other = host(server, 2);
    let disk = other.namespace(nsid).unwrap();
    let written = other.io_queue(2).unwrap().write(&disk, 1, &vec![0; disk.block_bytes as usize]);
    matches!(written, Err(Error::Status(Status::RESERVATION_CONFLICT)))
}

#[test]
fn a_plan_that_is_given_up_leaves_no_port_open() {
    let folder = Folder::new();
    let free = || TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (first, second) = (free(), free());
    put(&folder, "vm.img", 1);
    let text = toml(&["vm.img"]).replace("127.0.0.1:0", &first.to_string());
    let server = serve_file(&folder, &text);
    let moved = text.replace(&first.to_string(), &second.to_string());
    server.edit(&moved.replace("vm.img", "vn.img"), "not reloaded, and nothing changed");
    TcpListener::bind(second).unwrap();
    drop(server);

    // Another file at the path makes the start plan twice.
    put(&folder, "vm.img", 2);
    let server = serve_file(&folder, &text);
    server.command("reopen --all");
    assert_eq!(server.contents(), [(1, 2)]);
}

#[test]
fn a_mistyped_path_or_address_is_refused_whole() {
    for nsid in ["", "nsid = 1\n"] {
        let folder = Folder::new();
        put(&folder, "vm.img", 1);
        let text = toml(&["vm.img"]) + nsid;
        let server = serve_file(&folder, &text);
        let mut controller = server.connect();
        let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(2).unwrap());
        let mistyped =
            text.replace("vm.img", "vn.img") + "[[subsystem.namespace]]\ndisk = 'mem:1M'";
        for text in [&mistyped, &text.replace("127.0.0.1", "192.0.2.1")] {
            server.edit(text, "not reloaded, and nothing changed");
            queue.write(&disk, 1, &[2; 512]).unwrap();
            assert_eq!((server.contents(), &*server.offline()), (vec![(1, 1)], "[]"));
        }
        drop(server);
        let server = serve_file(&folder, &mistyped);
        assert_eq!(server.connect().namespace(1).unwrap(), disk);
        assert!(server.offline().contains("would give way") && server.contents().len() == 2);
        server.reload("not reloaded");
        drop(server);
        assert_eq!(serve_file(&folder, &text).connect().namespace(1).unwrap(), disk);
    }
}

#[test]
fn a_mistyped_subsystem_loses_nothing_and_the_log_names_each_change() {
    let folder = Folder::new();
    let folder = &*folder;
    put_all(folder, &[("1.img", 1), ("2.img", 2), ("called", 3)]);
    let server = serve_file(folder, &toml(&["1.img", "2.img"]));
    let (text, uuid) = (toml(&["2.img"]), server.uuid(2));
    server.edit(&text, &format!("namespace 1 in {NQN:?} was removed"));
    fence(&server, 2, false);
    let mistyped = text.replace(":one", ":onw");
    server.edit(&mistyped, ":onw\" was added");
    server.edit(&text, "reloaded");
    assert_eq!(
        (server.contents(), server.uuid(2), is_fenced(&server, 2)),
        (vec![(2, 2)], uuid, true)
    );

    server.add_file("called");
    server.edit(&mistyped, "which a call added, would be lost");
    assert_eq!(server.contents(), [(1, 3), (2, 2)]);
}

#[test]
fn edits_that_leave_the_disk_the_same_keep_hosts_reservations_and_counters() {
    let folder = Folder::new();
    let folder = &*folder;
    put(folder, "one.img", 1);
    std::os::unix::fs::symlink("one.img", folder.join("link")).unwrap();
    let text = toml(&["one.img"]);
    let server = serve_file(folder, &text);
    fence(&server, 1, false);
    let mut holder = host(&server, 1);
    let (disk, mut queue) = (holder.namespace(1).unwrap(), holder.io_queue(2).unwrap());
    let writes = || {
        let snapshot = server.call("longbus_get_snapshot", json!({}));
        snapshot["subsystems"][0]["namespaces"][0]["io"]["write"]["count"].as_u64().unwrap()
    };
    let edits = [
        "name = 'new'",
        "name = 'newer'\ndirect = false",
        "write_cache = false\nana_group = 3",
        "hosts = ['nqn.host1', 'nqn.host2']",
        "reservation_file = 'kept'",
        "",
    ];
    let edits = edits.map(|keys| format!("{text}{keys}")).into_iter().chain([toml(&["link"])]);
    for (count, text) in (1..).zip(edits) {
        thread::scope(|scope| {
            scope.spawn(|| queue.write(&disk, 0, &[7; 512]).unwrap());
            server.edit(&text, "reloaded");
        });
        assert!(!server.log().contains("not reloaded"), "{}", server.log());
        assert_eq!((writes(), is_fenced(&server, 1)), (count, true), "{text}");
        assert_eq!(holder.namespace(1).unwrap().uuid, disk.uuid);
    }
    // Hosts must connect again to see another model, and find all else as it was.
    server.edit(&text.replace("allow_any", "model = 'Other'\nallow_any"), "was changed");
    assert_eq!((writes(), is_fenced(&server, 1)), (7, true));
}

#[test]
fn a_host_waits_for_a_disk_that_is_late_and_uses_the_others_meanwhile() {
    let flags = format!("late/1.img 2.img --nqn {NQN} --listen tcp://127.0.0.1:0");
    for line in ["--config file --state-dir state", "--config file", &flags] {
        let folder = Folder::new();
        let folder = &*folder;
        fs::create_dir(folder.join("late")).unwrap();
        put_all(folder, &[("late/1.img", 1), ("2.img", 2)]);
        fs::write(folder.join("file"), toml(&["late/1.img", "2.img"])).unwrap();
        let known = Server::start(folder, line).connect().namespace(1).unwrap();
        fs::rename(folder.join("late"), folder.join("away")).unwrap();

        let server = Server::start(folder, line);
        assert!(server.offline().contains("no such file"), "{line}: {}", server.log());
        let (mut controller, mut block) = (server.connect(), [0; 512]);
        assert_eq!(controller.namespace(1).unwrap(), known);
        let mut queue = controller.io_queue(2).unwrap();
        queue.read(&controller.namespace(2).unwrap(), 0, &mut block).unwrap();
        assert_eq!(block, [2; 512]);
        fs::rename(folder.join("away"), folder.join("late")).unwrap();
        eventually(|| queue.read(&known, 0, &mut block).is_ok());
        assert_eq!(block, [1; 512]);
        eventually(|| server.offline() == "[]");
    }
}

#[test]
fn an_address_that_is_not_up_leaves_the_others_served() {
    let folder = Folder::new();
    let line = format!("mem:1M --nqn {NQN} --listen tcp://192.0.2.1:4420");
    let server = Server::start(&folder, &format!("{line} --listen tcp://127.0.0.1:0"));
    assert_eq!(server.contents(), [(1, 0)]);
    assert!(server.offline().contains("192.0.2.1") && server.log().contains("tried again"));
    assert!(!longbus(&folder, &format!("serve {line}")).output().unwrap().status.success());
}

#[test]
#[ignore = "needs root"]
fn an_address_is_taken_up_when_it_comes() {
    let folder = Folder::new();
    let folder = &*folder;
    // SAFETY: a network namespace changes nothing that Rust relies on. It is this thread's alone.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    system(folder, "ip link set lo up");
    let text = toml(&["mem:1M"]).replace("127.0.0.1:0", "192.0.2.1:4420");
    drop(serve_file(folder, &text));
    let server = Server::start(folder, "--state-dir state");
    assert!(server.offline().contains("192.0.2.1"));
    system(folder, "ip address add 192.0.2.1/32 dev lo");
    eventually(|| server.offline() == "[]");
    let controller = connect_as("nqn.host", &"tcp://192.0.2.1:4420".parse().unwrap()).unwrap();
    assert_eq!(controller.namespace_ids().unwrap(), [1]);
}

#[test]
fn reservations_persist_without_a_state_folder() {
    let folder = Folder::new();
    put(&folder, "disk.img", 0);
    let line = format!("disk.img mem:1M --nqn {NQN} --listen tcp://127.0.0.1:0");
    let server = Server::start(&folder, &line);
    [1, 2].into_iter().for_each(|nsid| fence(&server, nsid, true));
    drop(server);
    let server = Server::start(&folder, &line);
    assert_eq!([1, 2].map(|nsid| is_fenced(&server, nsid)), [true, false]);
    let kept = fs::read_dir(folder.join("xdg/longbus")).unwrap();
    let names = kept.map(|file| file.unwrap().file_name().into_string().unwrap());
    assert_eq!(names.filter(|name| name.starts_with("reservations")).count(), 1);
}

#[test]
fn direct_io_is_the_default_and_the_cache_is_asked_for() {
    let folder = Folder::new();
    let folder = &*folder;
    ["a", "b", "c", "d", "e", "f"].into_iter().for_each(|name| put(folder, name, 0));
    fs::write(folder.join("file"), toml(&["a", "b"]) + "direct = false").unwrap();
    let server = Server::start(folder, "--config file c d,cached --listen tcp://127.0.0.1:0");
    server.call("bdev_aio_create", json!({ "name": "e", "filename": "e" }));
    server.call("bdev_aio_create", json!({ "name": "f", "filename": "f", "direct": false }));
    let process = format!("/proc/{}", server.child.id());
    let is_direct = |name| {
        let mut open = fs::read_dir(format!("{process}/fd")).unwrap().map(Result::unwrap);
        let own = open.find(|it| it.path().read_link().is_ok_and(|to| to.ends_with(name))).unwrap();
        let text = fs::read_to_string(format!("{process}/fdinfo/{}", own.file_name().display()));
        let flags = text.unwrap().split_whitespace().nth(3).unwrap().to_owned();
        i32::from_str_radix(&flags, 8).unwrap() & libc::O_DIRECT != 0
    };
    assert_eq!(
        ["a", "b", "c", "d", "e", "f"].map(is_direct),
        [true, false, true, false, true, false]
    );
}

#[test]
fn a_mistyped_subsystem_does_not_erase_its_memory() {
    let (folder, text) = (Folder::new(), toml(&["mem:1M"]));
    let server = serve_file(&folder, &text);
    let uuid = server.uuid(1);
    server.edit(&text.replace(":one", ":onw"), "holds would be lost");
    assert_eq!(server.uuid(1), uuid);
}

#[test]
fn a_persistent_reservation_follows_its_disk_to_another_subsystem() {
    for state in [" --state-dir state", ""] {
        let folder = Folder::new();
        let start = |text: &str| {
            fs::write(folder.join("file"), text).unwrap();
            Server::start(&folder, &format!("--config file{state}"))
        };
        put(&folder, "one.img", 1);
        let text = toml(&["one.img"]);
        let other = text.replace(":one", ":other");
        let server = start(&other);
        let address = &addresses(&server, "nqn.2026-12.org.example:other")[0];
        let mut options = Options::new();
        options.host_id = Some([1; 16]);
        let mut holder =
            Controller::connect(address, "nqn.2026-12.org.example:other", &options).unwrap();
        let (disk, mut queue) = (holder.namespace(1).unwrap(), holder.io_queue(2).unwrap());
        queue.reserve(&disk, Reserve::Register { key: 5, persist: Some(true) }).unwrap();
        queue.reserve(&disk, Reserve::Acquire { key: 5, rtype: 1 }).unwrap();
        drop(server);
        assert!(is_fenced(&start(&text), 1), "{state}");
    }
}

//! The effect of each key of the file, and of the parameter that stands for it.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::Folder;
use longbus_host::wire::fabrics::DISCOVERY_NQN;
use longbus_host::wire::opcode::nvm;
use longbus_host::wire::text;
use longbus_host::{Controller, Data, Options, discover};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};

use crate::harness::{NQN, Server};
use crate::manage::hosts::{TIMEOUT, addresses, connect_as, resize, serve_file, spdk_address};
use crate::manage::{config, toml};

const HOST: &str = "nqn.2026-12.org.example:client";
const OTHER: &str = "nqn.2026-12.org.example:other";
const UUID: &str = "11111111-1111-1111-1111-111111111111";

fn with_target(folder: &Path, keys: &str) -> Server {
    serve_file(folder, &format!("{}[target]\n{keys}", toml(&["null:1M"])))
}

fn process(server: &Server) -> PathBuf {
    format!("/proc/{}", server.child.id()).into()
}

/// The first word of a line of a file in /proc.
fn field(file: PathBuf, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    value.unwrap_or_default().to_owned()
}

fn io_threads(server: &Server, name: &str) -> Vec<String> {
    let tasks = fs::read_dir(process(server).join("task")).unwrap();
    let files = tasks.map(|task| task.unwrap().path().join("status"));
    let io = files.filter(|file| field(file.clone(), "Name:").starts_with("longbus-io"));
    io.map(|file| field(file, name)).collect()
}

#[test]
fn cpus_and_spin_us_rule_the_io_threads() {
    let cpu = last_cpu();
    for (spin_us, sleeps) in [(0, true), (60_000_000, false)] {
        let folder = Folder::new();
        let server = with_target(&folder, &format!("cpus = '{cpu}'\nspin_us = {spin_us}"));
        let _controller = server.connect();
        assert_eq!(io_threads(&server, "Cpus_allowed_list:"), [cpu.to_string()]);
        let is_asleep = |_| {
            sleep(Duration::from_millis(10));
            io_threads(&server, "State:") == ["S"]
        };
        assert_eq!((0..if sleeps { 2000 } else { 10 }).any(is_asleep), sleeps);
    }
}

#[test]
fn pool_size_and_max_transfer_size_the_buffers() {
    let mapped_kib = |keys, transfer| {
        let folder = Folder::new();
        let server = with_target(&folder, &format!("cpus = '{}'\n{keys}", last_cpu()));
        assert_eq!(server.connect().max_transfer_bytes(), transfer);
        field(process(&server).join("status"), "VmSize:").parse::<u64>().unwrap()
    };
    let small = mapped_kib("pool_size = '1M'\nmax_transfer = '64k'", 64 << 10);
    let large = mapped_kib("pool_size = '2G'\nmax_transfer = '2M'", 2 << 20);
    assert!(large > small + (3 << 19), "{small} KiB, then {large} KiB");
}

fn last_cpu() -> usize {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).rfind(|cpu| allowed.is_set(*cpu)).unwrap()
}

#[test]
fn max_connections_refuses_one_more_and_cannot_be_reloaded() {
    let folder = Folder::new();
    let server = with_target(&folder, "max_connections = 2");
    let mut controller = server.connect();
    let _second = controller.io_queue(8).unwrap();
    fs::write(folder.join("file"), toml(&["null:1M"])).unwrap();
    server.reload("[target] is read only at the start");
    assert!(controller.io_queue(8).is_err());
}

#[test]
fn stall_timeout_ms_ends_a_silent_connection() {
    let folder = Folder::new();
    let server = with_target(&folder, "stall_timeout_ms = 1");
    let mut silent = TcpStream::connect(addresses(&server, NQN)[0].socket).unwrap();
    silent.set_read_timeout(Some(TIMEOUT)).unwrap();
    silent.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn socket_buffer_bytes_sizes_the_sockets() {
    let folder = Folder::new();
    let entry = "{ address = 'tcp://127.0.0.1:0', socket_buffer_bytes = '20k' }";
    let server = serve_file(&folder, &toml(&[]).replace("\"tcp://127.0.0.1:0\"", entry));
    let at = addresses(&server, NQN)[0].socket.to_string();
    let sockets = Command::new("ss").args(["-tlmn", "src", &at]).output().unwrap().stdout;
    // The kernel doubles it.
    let sockets = String::from_utf8_lossy(&sockets);
    assert!(sockets.contains("rb40960,") && sockets.contains("tb40960,"), "{sockets}");
}

/// The file and the calls that make the same exports, with no setting at its default.
fn unusual(image: &Path) -> (String, Vec<(&'static str, Value)>) {
    let (nguid, eui64) = ("22".repeat(16), "33".repeat(8));
    let file = format!(
        "[transport.tcp]\nqueue_depth = 40\nio_queues = 3\nin_capsule_bytes = '1k'\n\
         success_flag = false\n[discovery]\nfilter = ['address']\n\
         [[subsystem]]\nnqn = '{NQN}'\nserial = 'S1'\nmodel = 'M 1'\nmax_namespaces = 9\n\
         firmware = 'F 1'\nieee_oui = 0xa1b2c3\nvendor_id = 0x1b36\nsubsystem_vendor_id = 0x1af4\n\
         hosts = ['{HOST}']\nlisten = ['tcp://127.0.0.2:0']\n\
         [[subsystem.namespace]]\nnsid = 7\ndisk = {image:?}\nname = 'd'\nblock_size = '4k'\n\
         read_only = true\ndirect = true\nuuid = '{UUID}'\nnguid = '{nguid}'\neui64 = '{eui64}'\n\
         [[subsystem]]\nnqn = '{OTHER}'\nmax_io_queues = 2\nallow_any_host = true\n\
         listen = ['tcp://127.0.0.3:0']\nnamespace = [{{ disk = 'null:1M', nguid = 'none' }}]"
    );
    let transport = json!({
        "trtype": "tcp", "max_queue_depth": 40, "max_io_qpairs_per_ctrlr": 3,
        "in_capsule_data_size": 1024, "c2h_success": false,
    });
    let disk = json!({
        "name": "d", "filename": image, "block_size": 4096, "readonly": true, "direct": true,
    });
    let subsystem = json!({
        "nqn": NQN, "serial_number": "S1", "model_number": "M 1", "max_namespaces": 9,
        "firmware": "F 1", "ieee_oui": 0xa1b2c3, "vendor_id": 0x1b36, "subsystem_vendor_id": 0x1af4,
    });
    let namespace =
        json!({ "nsid": 7, "bdev_name": "d", "uuid": UUID, "nguid": nguid, "eui64": eui64 });
    let listener = json!({ "nqn": NQN, "listen_address": spdk_address("127.0.0.2", 0) });
    let other = json!({ "nqn": OTHER, "max_io_queues": 2, "allow_any_host": true });
    let nameless = json!({ "nqn": OTHER, "namespace": { "bdev_name": "n", "nguid": "none" } });
    let elsewhere = json!({ "nqn": OTHER, "listen_address": spdk_address("127.0.0.3", 0) });
    let calls = vec![
        ("nvmf_set_config", json!({ "discovery_filter": "address" })),
        ("nvmf_create_transport", transport),
        ("bdev_aio_create", disk),
        ("nvmf_create_subsystem", subsystem),
        ("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": HOST })),
        ("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": namespace })),
        ("nvmf_subsystem_add_listener", listener),
        ("bdev_null_create", json!({ "name": "n", "block_size": 512, "num_blocks": 2048 })),
        ("nvmf_create_subsystem", other),
        ("nvmf_subsystem_add_ns", nameless),
        ("nvmf_subsystem_add_listener", elsewhere),
    ];
    (file, calls)
}

/// Whether a read ends with its data alone, for a host that allows it.
fn implies_success(server: &Server, nsid: u32) -> bool {
    let mut options = Options::new();
    options.host_nqn = HOST.to_owned();
    options.disable_flow_control = true;
    let mut controller = Controller::connect(&addresses(server, NQN)[0], NQN, &options).unwrap();
    let read = controller.namespace(nsid).unwrap().command(nvm::READ, 0, 4096).unwrap();
    let done = controller.io_queue(8).unwrap().execute(read, Data::In(vec![0; 4096]));
    done.unwrap().success().unwrap().implied
}

fn assert_unusual(server: &Server, image: &Path) {
    let at = &addresses(server, NQN)[0];
    assert_eq!(at.socket.ip().to_string(), "127.0.0.2");
    assert!(connect_as("nqn.stranger", at).is_err());
    let mut controller = connect_as(HOST, at).unwrap();
    let identity = controller.identity();
    assert_eq!([text::read(&identity.sn), text::read(&identity.mn)], ["S1", "M 1"]);
    assert_eq!((&*text::read(&identity.fr), identity.ieee), ("F 1", [0xc3, 0xb2, 0xa1]));
    assert_eq!([identity.vid.get(), identity.ssvid.get()], [0x1b36, 0x1af4]);
    assert_eq!((identity.nn.get(), controller.namespace_ids().unwrap()), (9, vec![7]));
    assert_eq!((controller.max_depth(), controller.in_capsule_bytes()), (39, 1024));
    assert_eq!(controller.max_io_queues().unwrap(), 3);
    assert!(!implies_success(server, 7));
    let one = controller.namespace(7).unwrap();
    assert_eq!((one.block_bytes, one.block_count, one.read_only), (4096, 256, true));
    let identifiers = (Some([0x11; 16]), Some([0x22; 16]), Some([0x33; 8]));
    assert_eq!((one.uuid, one.nguid, one.eui64), identifiers);
    assert_eq!(server.call("bdev_get_bdevs", json!({ "name": "d" }))[0]["claimed"], true);

    let mut other =
        Controller::connect(&addresses(server, OTHER)[0], OTHER, &Options::new()).unwrap();
    assert_eq!((other.max_io_queues().unwrap(), other.namespace(1).unwrap().nguid), (2, None));
    // The other subsystem admits any host, but is at another address.
    let log = discover(at, &Options::new()).unwrap().entries;
    assert_eq!(Vec::from_iter(log.iter().map(|it| text::read(&it.subnqn))), [DISCOVERY_NQN]);

    let mut open = fs::read_dir(process(server).join("fd")).unwrap().map(Result::unwrap);
    let fd = open.find(|fd| fd.path().read_link().is_ok_and(|path| path == image)).unwrap();
    let flags = field(process(server).join("fdinfo").join(fd.file_name()), "flags:");
    assert_ne!(u32::from_str_radix(&flags, 8).unwrap() & rustix::fs::OFlags::DIRECT.bits(), 0);
}

#[test]
fn settings_reach_the_host_by_file_call_restart_saved_calls_and_import() {
    // Direct I/O needs a file system that is not in memory.
    let images = Folder::new();
    let image = &images.canonicalize().unwrap().join("disk.img");
    resize(image, 1 << 20);
    let (file, calls) = unusual(image);
    let from_file = |text: &str| assert_unusual(&serve_file(&Folder::new(), text), image);
    from_file(&file);

    let folder = Folder::new();
    let server = Server::start(&folder, "--state-dir state");
    calls.into_iter().for_each(|(method, params)| drop(server.call(method, params)));
    assert_unusual(&server, image);
    drop(server);
    let server = Server::start(&folder, "--state-dir state");
    assert_unusual(&server, image);
    from_file(server.call("longbus_get_config", json!({})).as_str().unwrap());

    let section = |name| {
        let calls = server.call("framework_get_config", json!({ "name": name }));
        json!({ "subsystem": name, "config": calls })
    };
    let saved = json!({ "subsystems": [section("bdev"), section("nvmf")] });
    let imported: Value =
        serde_json::from_slice(&config("import", &saved.to_string()).stdout).unwrap();
    from_file(imported["toml"].as_str().unwrap());

    let folder = Folder::new();
    assert!(implies_success(&serve_file(&folder, &toml(&["null:1M"])), 1));
}

#[test]
fn disks_made_by_call_have_their_size_and_uuid_and_take_their_namespace_along() {
    let folder = Folder::new();
    resize(&folder.join("disk.img"), 8192);
    let server = Server::start(&folder, "--state-dir state");
    server.call("nvmf_create_transport", json!({ "trtype": "TCP", "max_qpairs_per_ctrlr": 3 }));
    server.call("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true }));
    let listener = json!({ "nqn": NQN, "listen_address": spdk_address("127.0.0.1", 0) });
    server.call("nvmf_subsystem_add_listener", listener);
    let mut controller = server.connect();
    assert_eq!(controller.max_io_queues().unwrap(), 2);
    let mut queue = controller.io_queue(8).unwrap();
    for (kind, key, value, kept) in [
        ("malloc", "num_blocks", json!(2), 5),
        ("null", "num_blocks", json!(2), 0),
        ("aio", "filename", json!("disk.img"), 5),
        ("uring", "filename", json!("disk.img"), 5),
    ] {
        let disk = json!({ "name": "d", "block_size": 4096, "uuid": UUID, key: value });
        assert_eq!(server.call(&format!("bdev_{kind}_create"), disk), "d");
        let by_alias = json!({ "nqn": NQN, "namespace": { "bdev_name": UUID } });
        assert_eq!(server.call("nvmf_subsystem_add_ns", by_alias), 1);
        let (one, mut read) = (controller.namespace(1).unwrap(), [1; 4096]);
        assert_eq!((one.block_bytes, one.block_count, one.uuid), (4096, 2, Some([0x11; 16])));
        queue.write(&one, 1, &[5; 4096]).and_then(|()| queue.read(&one, 1, &mut read)).unwrap();
        assert_eq!(read, [kept; 4096], "{kind}");
        server.call(&format!("bdev_{kind}_delete"), json!({ "name": "d" }));
        assert_eq!(controller.namespace_ids().unwrap(), [0; 0], "{kind}");
    }
}

/// Each limit allows at most ten of these commands a second.
pub fn assert_limited(server: &Server, reads: bool, writes: bool) {
    let mut controller = server.connect();
    let (one, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let mut data = vec![0; 128 << 10];
    for (is_write, limited) in [(false, reads), (true, writes)] {
        let started = Instant::now();
        for _ in 0..if limited { 4 } else { 250 } {
            match is_write {
                true => queue.write(&one, 0, &data).unwrap(),
                false => queue.read(&one, 0, &mut data).unwrap(),
            }
        }
        let took = started.elapsed();
        let right = if limited { took > Duration::from_millis(250) } else { took < TIMEOUT };
        assert!(right, "{took:?}; writing: {is_write}, limited: {limited}");
    }
}

#[test]
fn each_rate_limit_slows_its_own_commands_until_it_is_lifted() {
    for (key, parameter, amount, reads, writes) in [
        ("max_iops = 10", "rw_ios_per_sec", 10, true, true),
        ("max_bandwidth = '1M'", "rw_mbytes_per_sec", 1, true, true),
        ("max_read_bandwidth = '1M'", "r_mbytes_per_sec", 1, true, false),
        ("max_write_bandwidth = '1M'", "w_mbytes_per_sec", 1, false, true),
    ] {
        let folder = Folder::new();
        let server = serve_file(&folder, &format!("{}name = 'd'\n{key}", toml(&["null:1M"])));
        let set = |to| server.call("bdev_set_qos_limit", json!({ "name": "d", parameter: to }));
        assert_limited(&server, reads, writes);
        set(0);
        assert_limited(&server, false, false);
        set(amount);
        assert_limited(&server, reads, writes);
        let disks = server.call("bdev_get_bdevs", json!({}));
        assert_eq!(disks[0]["assigned_rate_limits"][parameter], amount);
    }
}

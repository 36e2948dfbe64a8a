//! Many connections, too many, and ones that do not play their part.

use std::io::Read;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::harness::Folder;
use longbus_host::wire::Address;
use longbus_host::wire::opcode::nvm;
use longbus_host::{Controller, Data, Namespace, Options, Queue};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;

use super::{eventually, scaled};
use crate::harness::NQN;
use crate::manage::hosts::{TIMEOUT, addresses, resize, serve_file};
use crate::manage::toml;

/// A host of a name of its own, with no thread and no timer.
fn quiet_host(at: &Address) -> longbus_host::Result<Controller> {
    let mut options = Options::new();
    options.send_keep_alive = false;
    options.keep_alive_timeout = Duration::ZERO;
    options.timeout = TIMEOUT;
    Controller::connect(at, NQN, &options)
}

fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// How long the server takes to hang up on a new connection.
fn refusal_time(at: &Address) -> Duration {
    let (began, mut socket) = (Instant::now(), TcpStream::connect(at.socket).unwrap());
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    began.elapsed()
}

fn round_trip(queue: &mut Queue, disk: &Namespace, data: &[u8]) {
    let mut found = vec![0; data.len()];
    queue.write(disk, 0, data).unwrap();
    queue.read(disk, 0, &mut found).unwrap();
    assert!(found == data);
}

#[test]
fn idle_connections_are_small_and_one_too_many_is_refused() {
    allow_many_descriptors();
    for count in scaled(vec![400], vec![1000, 10_000]) {
        let folder = Folder::new();
        let file = format!("target.max_connections = {count}\n{}", toml(&["mem:1M"]));
        let server = serve_file(&folder, &file);
        let at = &addresses(&server, NQN)[0];
        let visit = |_| {
            let mut controller = quiet_host(at).unwrap();
            let (disk, queue) = (controller.namespace(1).unwrap(), controller.io_queue(128));
            let mut queue = queue.unwrap();
            round_trip(&mut queue, &disk, &[7; 4096]);
            (controller, queue)
        };
        let mut hosts: Vec<_> = (0..10).map(visit).collect();
        let (before, idle, began) = (server.resident_bytes(), server.descriptors(), Instant::now());
        hosts.extend((10..count / 2).map(visit));
        let (took, each) = (began.elapsed(), (server.resident_bytes() - before) / (count - 20));
        let refused = refusal_time(at);
        assert!(each < 32 << 10, "{each} bytes for each connection");
        eventually(|| server.log().contains("connections already"));

        let began = Instant::now();
        hosts.truncate(9);
        eventually(|| server.descriptors() < idle);
        let left = began.elapsed();
        eventually(|| quiet_host(at).is_ok());
        println!(
            "{count} connections: {each} bytes each, made in {took:.2?}, gone in {left:.2?}; \
             one more was refused in {refused:.1?}"
        );
    }
}

#[test]
fn connections_cannot_take_the_last_descriptors_and_running_out_passes() {
    let folder = Folder::new();
    ["one.img", "two.img"].into_iter().for_each(|name| resize(&folder.join(name), 1 << 20));
    let server = serve_file(&folder, &(toml(&["one.img"]) + "direct = true"));
    let (at, mut controller) = (&addresses(&server, NQN)[0], server.connect());
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let limit = |count| {
        let limit = Rlimit { current: Some(count), maximum: getrlimit(Resource::Nofile).maximum };
        prlimit(Some(Pid::from_child(&server.child)), Resource::Nofile, limit).unwrap();
    };

    // With none at all, open queues carry on, and new connections wait.
    limit(3);
    round_trip(&mut queue, &disk, &[1; 8192]);
    let waiting = TcpStream::connect(at.socket).unwrap();
    eventually(|| server.log().contains("cannot accept"));
    limit(200);
    eventually(|| quiet_host(at).is_ok());
    assert!(!server.log().contains("no io_uring (Too many open files"));

    let silent: Vec<_> = (0..200).map(|_| TcpStream::connect(at.socket).unwrap()).collect();
    refusal_time(at);
    assert!(server.log().contains("limit on open files"));
    server.call("bdev_aio_create", json!({ "name": "two", "filename": "two.img" }));
    round_trip(&mut queue, &disk, &[2; 8192]);
    drop((waiting, silent));
    eventually(|| quiet_host(at).is_ok());
}

/// The median and the longest of some round trips.
fn latencies(queue: &mut Queue, disk: &Namespace, len: usize, count: usize) -> [Duration; 2] {
    let time = |_| {
        let began = Instant::now();
        round_trip(queue, disk, &vec![9; len]);
        began.elapsed()
    };
    let mut times: Vec<_> = (0..count).map(time).collect();
    times.sort_unstable();
    [times[count / 2], times[count - 1]]
}

#[test]
fn peers_that_are_silent_or_never_read_hold_nobody_up() {
    allow_many_descriptors();
    let (folder, crowd) = (Folder::new(), scaled(24, 300));
    resize(&folder.join("one.img"), 1 << 20);
    // The crowd wants more than the whole pool, and its own timeout is more than a test may take.
    let settings = scaled("target.pool_size = '16M'\n", "");
    let small_sockets = "{ address = 'tcp://127.0.0.1:0', socket_buffer_bytes = '64k' }";
    let file = toml(&["one.img"]).replace("\"tcp://127.0.0.1:0\"", small_sockets);
    let server = serve_file(&folder, &format!("{settings}{file}"));
    let (at, mut controller) = (&addresses(&server, NQN)[0], server.connect());
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let alone = [latencies(&mut queue, &disk, 4096, 500), latencies(&mut queue, &disk, 1 << 20, 5)];

    let _silent: Vec<_> = (0..crowd).map(|_| TcpStream::connect(at.socket).unwrap()).collect();
    let deaf = |_| {
        let mut host = quiet_host(at).unwrap();
        (host.io_queue(32).unwrap(), host)
    };
    let mut deaf: Vec<_> = (0..crowd).map(deaf).collect();
    for (queue, _) in &mut deaf {
        for _ in 0..32 {
            let read = disk.command(nvm::READ, 0, 1 << 20).unwrap();
            queue.submit(read, Data::Discard(1 << 20), 0).unwrap();
        }
        queue.send().unwrap();
    }
    eventually(|| {
        let stats = server.call("nvmf_get_stats", json!({}));
        let groups = stats["poll_groups"].as_array().unwrap().iter();
        groups.map(|one| one["pending_bdev_io"].as_u64().unwrap()).sum::<u64>() > 25 * crowd
    });
    let large = latencies(&mut queue, &disk, 1 << 20, 5);
    let small = latencies(&mut queue, &disk, 4096, 500);
    quiet_host(at).unwrap();
    println!(
        "A write and a read, median and longest. Alone: 4 KiB {:.1?}, 1 MiB {:.1?}. \
         Beside {crowd} silent and {crowd} deaf peers: {small:.1?}, {large:.1?}",
        alone[0], alone[1]
    );
}

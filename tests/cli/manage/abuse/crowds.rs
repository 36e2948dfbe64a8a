//! Many connections, too many, and ones that do not play their part.

use std::io::Read;
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{iter, mem};

use crate::harness::Folder;
use longbus_host::wire::opcode::{admin, nvm};
use longbus_host::wire::{Address, Command, Status};
use longbus_host::{Controller, Data, Namespace, Options, Payload, Queue};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;

use super::{eventually, scaled};
use crate::harness::{NQN, Server, Volume};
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

fn awaiting_buffers(server: &Server) -> u64 {
    let stats = server.call("nvmf_get_stats", json!({}));
    let groups = stats["poll_groups"].as_array().unwrap().iter();
    groups.map(|one| one["pending_bdev_io"].as_u64().unwrap()).sum()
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
    eventually(|| awaiting_buffers(&server) > 25 * crowd);
    let large = latencies(&mut queue, &disk, 1 << 20, 5);
    let small = latencies(&mut queue, &disk, 4096, 500);
    quiet_host(at).unwrap();
    println!(
        "A write and a read, median and longest. Alone: 4 KiB {:.1?}, 1 MiB {:.1?}. \
         Beside {crowd} silent and {crowd} deaf peers: {small:.1?}, {large:.1?}",
        alone[0], alone[1]
    );
}

/// Fills a queue with writes. The host sends the data that it is asked for only when it is polled.
fn start_writes(queue: &mut Queue, disk: &Namespace, data: &Payload, len: usize) {
    for at in 0..queue.room() {
        let block = (at * len) as u64 / 512 % disk.block_count;
        let write = disk.command(nvm::WRITE, block, len).unwrap();
        queue.submit(write, Data::Shared(data.clone()), 0).unwrap();
    }
    queue.send().unwrap();
}

#[test]
fn hosts_that_start_writes_and_send_no_data_hold_nobody_up() {
    allow_many_descriptors();
    // One transfer for each of the 300 is more than the pool holds.
    for (hosts, queues) in [(1, 48), (300, 1)] {
        let folder = Folder::new();
        resize(&folder.join("one.img"), 1 << 20);
        let settings = "target.pool_size = '256M'\ntarget.stall_timeout_ms = 600000\n";
        let server = serve_file(&folder, &format!("{settings}{}", toml(&["one.img"])));
        let at = &addresses(&server, NQN)[0];
        let mut controller = server.connect();
        let disk = controller.namespace(1).unwrap();
        let mut queue = controller.io_queue(8).unwrap();
        let alone = latencies(&mut queue, &disk, 128 << 10, 50);

        let mut silent: Vec<_> = (0..hosts).map(|_| quiet_host(at).unwrap()).collect();
        let open = |host: &mut Controller| -> Vec<_> {
            (0..queues).map(|_| host.io_queue(32).unwrap()).collect()
        };
        let mut open: Vec<_> = silent.iter_mut().flat_map(open).collect();
        let data = Payload::new(&vec![1; 1 << 20]);
        open.iter_mut().for_each(|queue| start_writes(queue, &disk, &data, 1 << 20));
        eventually(|| awaiting_buffers(&server) > 25 * hosts * queues);
        let beside = latencies(&mut queue, &disk, 128 << 10, 50);
        assert!(!server.log().contains("dropped"), "{}", server.log());
        println!(
            "A write and a read of 128 KiB, median and longest. Alone: {alone:.1?}. \
             Beside {hosts} hosts with {queues} silent queues each: {beside:.1?}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_frozen_file_system_holds_up_no_other_disk_and_no_connect() {
    allow_many_descriptors();
    let short = vec![(24, 2, 32, 4096), (3, 4, 32, 128 << 10)];
    let long = vec![(24, 8, 128, 4096), (3, 16, 128, 128 << 10), (300, 1, 4, 1 << 20)];
    let settings = scaled("target.pool_size = '16M'\n", "target.pool_size = '256M'\n");
    for (disks, queues, depth, len) in scaled(short, long) {
        let folder = Folder::new();
        let folder = &*folder;
        let volume = Volume::of_size(folder, "mount", "512M");
        let mut files = vec!["healthy.img".to_owned()];
        files.extend((0..disks).map(|number| format!("mount/{number}.img")));
        files.iter().for_each(|file| resize(&folder.join(file), 1 << 20));
        let files: Vec<_> = files.iter().map(String::as_str).collect();
        let server = serve_file(folder, &format!("{settings}{}", toml(&files)));
        let at = &addresses(&server, NQN)[0];
        let mut controller = server.connect();
        let healthy = controller.namespace(1).unwrap();
        let mut queue = controller.io_queue(8).unwrap();
        let alone = latencies(&mut queue, &healthy, 128 << 10, 50);

        let mut hosts: Vec<_> = (0..disks).map(|_| quiet_host(at).unwrap()).collect();
        let mut busy = Vec::new();
        let data = Payload::new(&vec![1; len]);
        let frozen = volume.freeze();
        for (host, nsid) in hosts.iter_mut().zip(2..) {
            let disk = host.namespace(nsid).unwrap();
            for _ in 0..queues {
                let mut queue = host.io_queue(depth).unwrap();
                start_writes(&mut queue, &disk, &data, len);
                busy.push(queue);
            }
            busy.iter_mut().for_each(|queue| queue.poll().unwrap());
        }
        let mut before = 0;
        eventually(|| {
            busy.iter_mut().for_each(|queue| queue.poll().unwrap());
            let waiting = awaiting_buffers(&server);
            let is_steady = waiting > 0 && waiting == mem::replace(&mut before, waiting);
            is_steady && !busy.iter().any(Queue::has_unsent)
        });

        let beside = latencies(&mut queue, &healthy, 128 << 10, 50);
        let began = Instant::now();
        let new = quiet_host(at).unwrap();
        new.admin(Command::new(admin::KEEP_ALIVE, 0), Data::None).unwrap().success().unwrap();
        let connected = began.elapsed();
        // A host that this test has polled too late is told to retry.
        let late = Status::TRANSIENT_TRANSPORT_ERROR;
        let mut early = busy.iter_mut().flat_map(|queue| iter::from_fn(|| queue.pop()));
        assert!(early.all(|done| done.status() == late), "nothing was frozen");
        drop(frozen);
        eventually(|| {
            for queue in &mut busy {
                queue.poll().unwrap();
                while let Some(done) = queue.pop() {
                    assert!(done.status().is_success() || done.status() == late);
                }
            }
            busy.iter().all(|queue| queue.room() == queue.depth())
        });
        println!(
            "A write and a read of 128 KiB, median and longest. Alone: {alone:.1?}. \
             Beside {disks} frozen disks with {queues} x {depth} x {len} bytes each: {beside:.1?}. \
             Connect and Keep Alive: {connected:.1?}"
        );
    }
}

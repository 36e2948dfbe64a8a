//! Signals, threads, and what an idle server costs.

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use longbus_host::{Controller, Data, Queue};
use longbus_wire::opcode::nvm;
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::harness::{Folder, Server, eventually, field};

/// Leaves a write of ones to the start of `disk.img` waiting for its data.
fn write_in_flight(folder: &Folder, server: &Server) -> (Controller, Queue) {
    let mut controller = server.connect();
    let (namespace, mut queue) =
        (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    // The second comes with its data. Once that is stored, the server has seen the first.
    for (first, len) in [(0, 65_536), (128, 512)] {
        let command = namespace.command(nvm::WRITE, first, len).unwrap();
        queue.submit(command, Data::Out(vec![1; len]), 0).unwrap();
    }
    queue.send().unwrap();
    eventually(|| fs::read(folder.join("disk.img")).unwrap()[65_536] == 1);
    (controller, queue)
}

/// An address that no other test uses, so that its port stays free once the server has left it.
fn serve_apart(folder: &Folder, last_byte: u8) -> Server {
    folder.serve(&format!("disk.img --listen tcp://127.0.43.{last_byte}:0"))
}

#[test]
fn a_signal_lets_commands_in_flight_finish() {
    for (signal, last_byte) in [(Signal::TERM, 1), (Signal::INT, 2)] {
        let folder = Folder::new();
        let mut server = serve_apart(&folder, last_byte);
        let (_controller, mut queue) = write_in_flight(&folder, &server);
        server.signal(signal);
        eventually(|| TcpListener::bind(server.address(0).socket).is_ok());
        for _ in 0..2 {
            queue.wait().unwrap().unwrap().success().unwrap();
        }
        assert!(server.exit().success(), "{}", server.log());
        assert!(fs::read(folder.join("disk.img")).unwrap()[..65_536] == vec![1; 65_536]);
        folder.serve(&format!("disk.img --listen {}", server.address(0))).connect();
    }
}

#[test]
fn a_second_signal_ends_the_wait() {
    let folder = Folder::new();
    let mut server = serve_apart(&folder, 3);
    let _host = write_in_flight(&folder, &server);
    server.signal(Signal::TERM);
    eventually(|| TcpListener::bind(server.address(0).socket).is_ok());
    server.signal(Signal::TERM);
    assert_eq!(server.exit().code(), Some(1));
    assert!(server.log().contains("before the disks were flushed"));
}

#[test]
fn cpus_gives_one_pinned_thread_for_each() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    let folder = Folder::new();
    let server = folder.serve(&format!("--cpus {cpu}"));
    server.connect();
    let threads = server.proc_each("task", Some("status"));
    let io = threads.iter().filter(|it| field(it, "Name").starts_with("longbus-io"));
    assert_eq!(io.map(|it| field(it, "Cpus_allowed_list")).collect::<Vec<_>>(), [&cpu]);
}

/// Over all threads, how often they went to sleep, and for how many nanoseconds they ran.
fn activity(server: &Server) -> (u64, u64) {
    let number = |text: &str| text.parse::<u64>().unwrap();
    let (status, run) =
        (server.proc_each("task", Some("status")), server.proc_each("task", Some("schedstat")));
    let sleeps = status.iter().map(|it| number(field(it, "voluntary_ctxt_switches"))).sum();
    (sleeps, run.iter().map(|it| number(it.split(' ').next().unwrap())).sum())
}

#[test]
fn eight_quiet_hosts_cost_little_even_after_a_burst() {
    let folder = Folder::new();
    let server = folder.serve("");
    let mut hosts: Vec<_> = (0..8).map(|_| server.connect()).collect();
    let mut queues = Vec::new();
    for host in &mut hosts {
        let namespace = host.namespace(1).unwrap();
        for _ in 0..4 {
            let mut queue = host.io_queue(128).unwrap();
            (0..20).for_each(|_| queue.write(&namespace, 0, &vec![1; 65_536]).unwrap());
            queues.push(queue);
        }
    }
    // A thread that spins never passes. A window that was disturbed is tried again.
    let threads = server.proc_each("task", Some("status"));
    let mut seen = Vec::new();
    let quiet = (0..4).any(|_| {
        let (start, before) = (Instant::now(), activity(&server));
        std::thread::sleep(Duration::from_secs(1));
        let (after, seconds) = (activity(&server), start.elapsed().as_secs_f64());
        let sleeps = after.0.saturating_sub(before.0) as f64 / seconds / threads.len() as f64;
        let share = after.1.saturating_sub(before.1) as f64 / seconds / 1e9;
        seen.push((sleeps, share));
        sleeps < 10.0 && share < 0.005
    });
    assert!(quiet, "wake-ups a thread and second, and share of a core: {seen:?}");
    // The pages of a debug build's code would outweigh all that it has allocated.
    let kib = |name| field(&threads[0], name).parse::<u64>().unwrap();
    let resident_kib = kib("RssAnon") + kib("RssShmem");
    assert!(resident_kib < 10 << 10, "{resident_kib} KiB are resident");
    hosts.iter().for_each(|host| host.check().unwrap());
}

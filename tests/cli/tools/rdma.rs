//! `longbus rdma`, with the engine on both sides.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use serde_json::{Value, json};

fn command(line: &str) -> Command {
    super::command(&format!("rdma {line}"))
}

fn document(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn report(line: &str) -> Value {
    document(&command(&format!("{line} --json")).output().unwrap())
}

#[track_caller]
fn fails(line: &str, expected: &str) {
    let output = command(line).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{line}");
    assert!(stderr.contains(expected), "{line}: {stderr}");
}

fn free_address() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..128), fastrand::u8(..), fastrand::u8(1..255))
}

struct Server {
    process: Child,
    log: BufReader<ChildStderr>,
    address: String,
}

impl Server {
    fn start(line: &str) -> Self {
        let mut command = command(&format!("{line} --json --listen {}:0", free_address()));
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut log, mut first) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        log.read_line(&mut first).unwrap();
        let address =
            first.strip_prefix("listening on ").and_then(|it| it.strip_suffix(" (engine)\n"));
        Self { address: address.expect(&first).into(), process, log }
    }

    /// Its report and its log, once it has exited.
    fn finish(mut self) -> (Value, String) {
        let mut log = String::new();
        self.log.read_to_string(&mut log).unwrap();
        (serde_json::from_reader(self.process.stdout.take().unwrap()).unwrap(), log)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

#[test]
fn devices_lists_the_engine_on_loopback() {
    let report = report("devices");
    let on_loopback =
        |row: &Value| row["provider"] == "engine" && row["addresses"] == json!(["127.0.0.1"]);
    // Soft-RoCE, or a server, may hold the port on this machine.
    let taken = report["unavailable"].to_string().contains("4791 of 127.0.0.1 is taken");
    assert!(report["devices"].as_array().unwrap().iter().any(on_loopback) != taken, "{report}");
}

#[test]
fn the_ping_server_serves_one_client_after_another_at_any_size() {
    let (server, source) = (Server::start("ping --clients 4"), free_address());
    for size in [1, 100, 4097, 65536] {
        let report = report(&format!("ping {} -c 3 -s {size} --source {source}", server.address));
        assert_eq!((&report["pings"], &report["size_bytes"]), (&json!(3), &json!(size)));
    }
    let (report, log) = server.finish();
    assert_eq!(report, json!({ "clients": 4, "failed": 0 }));
    let served =
        log.lines().filter(|line| line.starts_with(&source) && line.ends_with(": 3 pings"));
    assert_eq!(served.count(), 4, "{log}");
}

#[test]
fn mistakes_are_explained() {
    let server = Server::start("bench --sleep --clients 2");
    let (address, (ip, _)) = (&server.address, server.address.split_once(':').unwrap());
    fails(&format!("ping {address} --size 65537"), "from 1 B to 64 KiB");
    fails(&format!("ping {ip}:1"), "nothing listens on that port");
    fails(&format!("ping --listen {ip}:1"), &format!("UDP port 4791 of {ip} is taken"));
    fails(&format!("ping {address} --provider hardware"), "cannot open a device");
    fails(&format!("bench {address} --depth 1000000"), "raise --budget or lower --depth");
    fails(&format!("bench {address} --seconds NaN"), "must be above 0");
    fails(&format!("ping {address}"), "the listener refused");
    report(&format!("bench {address} --sleep --seconds 0.01 --size 1"));
    assert_eq!(server.finish().0, json!({ "clients": 2, "failed": 1 }));
}

#[test]
fn bench_runs_and_verifies_every_test() {
    let server = Server::start("bench --sleep --clients 7");
    let run = |flags: &str| report(&format!("bench {} --seconds 0.05 {flags}", server.address));
    for test in ["write", "read", "send", "latency"] {
        let report = run(&format!("--test {test} --size 5000 --depth 4 --sleep"));
        assert_eq!((&report["test"], &report["size_bytes"]), (&json!(test), &json!(5000)));
        assert_eq!(report["depth"], if test == "latency" { 1 } else { 4 });
        assert_eq!(report["latency_us"].is_f64(), test == "latency");
        assert!(report["counters"]["packets_sent"].as_u64() >= report["messages"].as_u64());
    }
    let depth = |budget| run(&format!("--size 64 --budget {budget}"))["depth"].as_u64().unwrap();
    assert_eq!(depth("8k") / depth("4k"), 2);
    assert_eq!(run("--test latency --no-offload")["size_bytes"], 64);
    assert_eq!(server.finish().0, json!({ "clients": 7, "failed": 0 }));
}

/// Class 3 is the mark of congestion, which the server answers only if it is in the IP header.
#[test]
fn the_traffic_class_marks_the_packets() {
    let server = Server::start("bench --sleep --clients 2");
    let notices = [0x68, 3].map(|class| {
        let flags = format!("--sleep --seconds 0.01 --size 1 --depth 1 --traffic-class {class}");
        let report = report(&format!("bench {} {flags}", server.address));
        report["counters"]["congestion_notices"].as_u64().unwrap() > 0
    });
    assert_eq!(notices, [false, true]);
    fails(&format!("ping --listen {} --traffic-class 8", server.address), "cannot be used with");
}

//! `status`, `top`, the metrics, and the log of connections.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use longbus_host::{Controller, Options};
use serde_json::{Value, json};

use crate::harness::{Folder, LONGBUS, NQN, Server, eventually, longbus};

const HOST: &str = "nqn.2026-12.org.example:host";

/// Serves [`NQN`], whose namespace 2 has no file.
fn serve(folder: &Folder, access: &str) -> Server {
    let text = format!(
        r#"listen = ["tcp://127.0.0.1:0"]
        target = {{ metrics = "127.0.0.1:0" }}
        [[subsystem]]
        nqn = "{NQN}"
        {access}
        namespace = [{{ disk = "mem:1M", max_iops = 900000 }}, {{ disk = "gone.img" }}]"#
    );
    fs::write(folder.join("file.toml"), text).unwrap();
    folder.serve("--config file.toml")
}

fn connect(server: &Server, host: &str) -> longbus_host::Result<Controller> {
    let mut options = Options::new();
    options.host_nqn = host.to_owned();
    Controller::connect(&server.address(0), server.nqn(), &options)
}

/// Connects, writes 4 KiB once and reads it twice.
fn visit(server: &Server, host: &str) -> Controller {
    let mut controller = connect(server, host).unwrap();
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    queue.write(&disk, 0, &[7; 4096]).unwrap();
    (0..2).for_each(|_| queue.read(&disk, 0, &mut [0; 4096]).unwrap());
    controller
}

#[track_caller]
fn has_all(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "{piece:?} is not in:\n{text}");
    }
}

#[test]
fn status_shows_disks_hosts_and_what_is_offline() {
    let folder = Folder::new();
    let server = serve(&folder, "allow_any_host = true");
    let _host = visit(&server, "nqn.x:\x1b[2J\n");
    has_all(
        &server.command("status"),
        &[
            &format!("process {}", server.child.id()),
            "1 MiB in 512-byte blocks, max_iops 900000\n    2 reads (8 KiB), 1 writes (4 KiB)",
            "gone.img, OFFLINE: ",
            r#"host "nqn.x:\u{1b}[2J\n""#,
            "controller 1: from 127.0.0.1:",
        ],
    );
    let status: Value = server.command("status --json").parse().unwrap();
    let subsystem = &status["subsystems"][0];
    assert_eq!(subsystem["hosts"][0]["io"]["read"]["bytes"], 8192);
    assert!(subsystem["namespaces"][1]["offline"].as_str().unwrap().contains("gone.img"));

    let failed = longbus(&folder, "status --control none").output().unwrap();
    assert_eq!(failed.status.code(), Some(1));
    has_all(&String::from_utf8_lossy(&failed.stderr), &["at none", "--control"]);
}

#[test]
fn status_shows_which_listeners_have_tls_and_their_ana_states() {
    let folder = Folder::new();
    let text = r#"[[subsystem]]
        nqn = "nqn.a"
        listen = ["tcp://127.0.0.1:0", { address = "tcp://127.0.0.2:0", tls = true }]
        [[subsystem]]
        nqn = "nqn.b"
        ana_reporting = true
        [[subsystem.listen]]
        address = "tcp://127.0.0.3:0"
        ana_state = "non_optimized"
        ana_groups = { 7 = "inaccessible" }"#;
    fs::write(folder.join("file.toml"), text).unwrap();
    let server = folder.serve("--config file.toml");
    let status: Value = server.command("status --json").parse().unwrap();
    let url = |of: usize, at: usize| status["subsystems"][of]["listeners"][at].as_str().unwrap();
    has_all(
        &server.command("status"),
        &[
            &format!("listening on {}, {} (TLS)\n", url(0, 0), url(0, 1)),
            &format!("listening on {} (ANA non_optimized; group 7 inaccessible)\n", url(1, 0)),
        ],
    );
    let secure = json!({ url(0, 1): { "tls": true, "ana_state": null, "ana_groups": {} } });
    assert_eq!(status["subsystems"][0]["paths"], secure);
}

#[test]
fn a_hosts_metrics_outlast_a_reconnect_and_its_name_stays_text() {
    let folder = Folder::new();
    let server = serve(&folder, "allow_any_host = true");
    let name = "nqn.x:\"} 1\nfake\\";
    let host = format!(r#"subsystem="{NQN}",host="nqn.x:\"}} 1\nfake\\""#);
    for visits in 1..=2 {
        let controller = visit(&server, name);
        let reads = format!("longbus_host_commands_total{{{host},op=\"read\"}} {}\n", 2 * visits);
        has_all(&server.metrics(), &[&reads, &format!("longbus_host_controllers{{{host}}} 1\n")]);
        drop(controller);
        eventually(|| {
            let page = server.metrics();
            has_all(&page, &[&reads]);
            page.contains(&format!("longbus_host_controllers{{{host}}} 0\n"))
        });
    }
    let (page, first) = (server.metrics(), format!(r#"subsystem="{NQN}",nsid="1""#));
    has_all(
        &page,
        &[
            &format!("longbus_namespace_bytes_total{{{first},op=\"write\"}} 8192\n"),
            &format!("longbus_namespace_online{{{first}}} 1\n"),
            &format!("longbus_namespace_online{{subsystem=\"{NQN}\",nsid=\"2\"}} 0\n"),
            &format!("longbus_namespace_latency_seconds_count{{{first},op=\"read\"}} 4\n"),
        ],
    );
    let prefix = format!("longbus_namespace_latency_seconds_bucket{{{first},op=\"read\",le=\"");
    let buckets = page.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once("\"} "));
    let (limits, counts): (Vec<f64>, Vec<u64>) =
        buckets.map(|(le, n)| (le.parse::<f64>().unwrap(), n.parse::<u64>().unwrap())).unzip();
    assert!(limits.is_sorted() && counts.is_sorted());
    assert_eq!((limits[0], limits[24], counts[23]), (1e-6, f64::INFINITY, 4));
}

#[test]
fn the_metrics_flag_opens_its_port_or_stops_the_start() {
    let folder = Folder::new();
    let server = folder.serve("mem:1M --metrics 127.0.0.1:0");
    has_all(&server.metrics(), &["200 OK", "longbus_offline_objects 0\n"]);
    let mut second = folder.spawn(&format!("mem:1M --metrics {}", server.address(0).socket));
    assert_eq!(second.exit().code(), Some(1));
    has_all(&second.log(), &["cannot serve metrics on"]);
}

#[test]
fn top_shows_rates_as_json_as_text_and_on_a_terminal() {
    let folder = Folder::new();
    let server = serve(&folder, "allow_any_host = true");
    let (mut controller, done) = (connect(&server, HOST).unwrap(), &AtomicBool::new(false));
    let (disk, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let watch = || {
        eventually(|| {
            let sample: Value = server.command("top --json -i 0.1").parse().unwrap();
            let figure = |of: &Value, name: &str| of[name].as_f64().unwrap();
            let (subsystem, iops) = (&sample["subsystems"][0], figure(&sample, "read_iops"));
            let bytes = figure(&subsystem["namespaces"][0], "read_bytes_per_second");
            assert!((bytes - iops * 512.0).abs() < 0.01, "{sample}");
            iops > 0.0 && figure(&subsystem["hosts"][0], "mean_latency_us") > 0.0
        });
    };
    thread::scope(|scope| {
        scope.spawn(move || {
            while !done.load(Ordering::Relaxed) {
                queue.read(&disk, 0, &mut [0; 512]).unwrap();
            }
        });
        let watched = std::panic::catch_unwind(std::panic::AssertUnwindSafe(watch));
        done.store(true, Ordering::Relaxed);
        watched.unwrap();
    });
    let text = server.command("top -i 0.01 -n 2");
    has_all(&text, &["ns 1 ", "OFFLINE", &format!("host {HOST}")]);
    assert!(text.matches("IOPS").count() == 2 && !text.contains('\x1b'), "{text}");

    // util-linux's `script` gives it a terminal.
    let mut script = Command::new("script")
        .args(["-qec", r#""$LONGBUS" top && stty -a"#, "/dev/null"])
        .envs([("LONGBUS", LONGBUS), ("TERM", "xterm"), ("SHELL", "/bin/sh")])
        .current_dir(&folder)
        .env("XDG_RUNTIME_DIR", ".")
        .stdin(Stdio::piped())
        .stdout(fs::File::create(folder.join("screen")).unwrap())
        .spawn()
        .unwrap();
    let screen = || String::from_utf8_lossy(&fs::read(folder.join("screen")).unwrap()).into_owned();
    for (shown, key) in [("Latency", "\x1b[B"), (&format!("\x1b[1m{NQN}"), "q")] {
        eventually(|| screen().contains(shown));
        script.stdin.as_ref().unwrap().write_all(key.as_bytes()).unwrap();
    }
    eventually(|| script.try_wait().unwrap().is_some());
    has_all(&screen(), &["\x1b[?1049l", " icanon ", " echo "]);
}

#[test]
fn each_refused_or_dropped_connection_is_logged_with_its_reason() {
    let folder = Folder::new();
    let server = serve(&folder, &format!("hosts = [\"{HOST}\", \"nqn.x:two\"]"));
    let logged = |who: &str, reason: &str| {
        eventually(|| server.log().lines().any(|line| line.contains(who) && line.contains(reason)));
    };
    assert!(connect(&server, "nqn.x:stranger").is_err());
    logged("nqn.x:stranger", "not on the allow-list");
    assert!(Controller::connect(&server.address(0), "nqn.x:none", &Options::new()).is_err());
    logged("nqn.x:none", "no such subsystem");
    let mut browser = TcpStream::connect(server.address(0).socket).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    logged(&browser.local_addr().unwrap().to_string(), "dropped");
    drop(connect(&server, HOST).unwrap());
    logged(HOST, "without a shutdown");

    let _hosts = [HOST, "nqn.x:two"].map(|host| connect(&server, host).unwrap());
    server.call("nvmf_subsystem_remove_host", json!({ "nqn": NQN, "host": HOST }));
    logged(HOST, "no longer admitted");
    server.call("nvmf_delete_subsystem", json!({ "nqn": NQN }));
    // A subsystem's listeners go first.
    logged("nqn.x:two", "its listener was removed");
}

#[test]
fn the_service_manager_is_told_once_the_server_answers() {
    let folder = Folder::new();
    let manager = UnixDatagram::bind(folder.join("notify")).unwrap();
    manager.set_nonblocking(true).unwrap();
    let mut command = longbus(&folder, "");
    command.env("NOTIFY_SOCKET", "notify");
    let server = Server::spawn_with(command, &folder, "mem:1M --listen tcp://127.0.0.1:0");
    let told = |state: &str| {
        let mut bytes = [0; 256];
        eventually(|| manager.recv(&mut bytes).is_ok());
        assert!(bytes.starts_with(state.as_bytes()));
    };
    told("READY=1");
    has_all(&server.command("status"), &["listening on tcp://127.0.0.1:"]);
    server.signal(rustix::process::Signal::TERM);
    told("STOPPING=1");
}

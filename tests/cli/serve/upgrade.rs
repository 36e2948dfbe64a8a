//! `longbus upgrade`.

mod failures;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fs, panic, thread};

use longbus_host::{Controller, Options};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Folder, LONGBUS, Server, eventually, longbus};
use crate::serve::on_any_port;

const NQN: &str = "nqn.2026-12.org.example:upgrade";

impl Folder {
    /// What a second server is told.
    fn refusal(&self, line: &str) -> String {
        let mut other = self.spawn(&format!("{line} --control other.sock"));
        assert!(!other.exit().success());
        other.log()
    }
}

/// Runs `work` while one connection, which never reconnects, writes and checks every namespace.
/// `work` is given a function that waits until that has made progress. Returns the writes to each.
fn under_load(server: &Server, work: impl FnOnce(&dyn Fn())) -> u64 {
    let mut controller = server.connect();
    let ids = controller.namespace_ids().unwrap();
    let namespaces: Vec<_> = ids.iter().map(|&id| controller.namespace(id).unwrap()).collect();
    let mut queue = controller.io_queue(8).unwrap();
    let (done, rounds) = (&AtomicBool::new(false), &AtomicU64::new(0));
    let load = move || {
        let (mut rng, mut disk) = (fastrand::Rng::with_seed(1), vec![0; 1 << 20]);
        while !done.load(Ordering::Relaxed) {
            let (block, len) = (rng.usize(..1024), rng.usize(1..=256) * 512);
            rng.fill(&mut disk[block * 512..][..len]);
            let (other, mut read) = (rng.usize(..1024), vec![0; len]);
            for namespace in &namespaces {
                queue.write(namespace, block as u64, &disk[block * 512..][..len]).unwrap();
                queue.read(namespace, other as u64, &mut read).unwrap();
                assert!(read == disk[other * 512..][..len]);
            }
            rounds.fetch_add(1, Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        let load = scope.spawn(load);
        let progress = || {
            let before = rounds.load(Ordering::Relaxed);
            eventually(|| load.is_finished() || rounds.load(Ordering::Relaxed) > before + 2);
        };
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| work(&progress)));
        done.store(true, Ordering::Relaxed);
        assert!(outcome.is_ok() && load.join().is_ok(), "{}", server.log());
    });
    rounds.load(Ordering::Relaxed)
}

#[test]
fn hosts_disks_locks_counters_and_sockets_carry_on() {
    let folder = Folder::new();
    fs::copy(folder.join("disk.img"), folder.join("direct.img")).unwrap();
    let line = "disk.img direct.img,direct mem:1M --state-dir state --metrics 127.0.0.1:0";
    let mut server = folder.serve(line);
    // The new process must serve the open file, not whatever has its name.
    fs::rename(folder.join("disk.img"), folder.join("moved.img")).unwrap();
    let mut successors = Vec::new();
    let writes = under_load(&server, |progress| {
        for _ in 0..5 {
            progress();
            successors.push(server.upgrade());
        }
        progress();
    });
    assert!(server.exit().success());
    assert!(
        successors
            .iter()
            .all(|it| it.report["closed_connections"] == 0 && it.report["offline"] == json!([]))
    );
    assert!(folder.refusal("moved.img").contains("is locked"));
    assert!(folder.refusal("--state-dir state").contains("in use by another"));
    let counted = server.try_call("bdev_get_iostat", json!({ "name": "export3" }));
    assert_eq!(counted["result"]["bdevs"][0]["num_write_ops"], writes);

    let log = server.log();
    let address = log.split("http://").nth(1).unwrap().split('/').next().unwrap();
    let (mut scrape, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    scrape.read_to_string(&mut page).unwrap();
    assert!(page.contains(server.nqn()), "{page}");

    assert_eq!(server.try_call("nvmf_create_subsystem", json!({ "nqn": NQN }))["result"], true);
    successors[4].signal(Signal::TERM);
    eventually(|| !folder.join("longbus.sock").exists());
    assert!(fs::read_to_string(folder.join("state/state.jsonl")).unwrap().contains(NQN));
}

#[test]
fn the_running_configuration_moves_and_the_file_waits_for_a_reload() {
    let folder = Folder::new();
    let configure = |disks: &[&str]| {
        let table = |disk| format!("[[subsystem.namespace]]\ndisk = '{disk}'\n");
        let head = format!("listen = ['tcp://127.0.0.1:0']\n[[subsystem]]\nnqn = '{NQN}'\n");
        let tables: String = disks.iter().map(table).collect();
        fs::write(folder.join("file"), format!("{head}allow_any_host = true\n{tables}")).unwrap();
    };
    configure(&["disk.img", "missing.img"]);
    let server = folder.serve("--config file");
    let mut controller = Controller::connect(&server.address(0), NQN, &Options::new()).unwrap();
    let (namespace, mut queue) =
        (controller.namespace(1).unwrap(), controller.io_queue(4).unwrap());
    server.try_call("bdev_null_create", json!({ "name": "n", "block_size": 512, "num_blocks": 8 }));
    server.try_call(
        "nvmf_subsystem_add_ns",
        json!({ "nqn": NQN, "namespace": { "bdev_name": "n", "nsid": 9 } }),
    );
    // The file loses its end, which is noticed, and grows again.
    let file = fs::File::options().write(true).open(folder.join("disk.img")).unwrap();
    file.set_len(4096).unwrap();
    queue.read(&namespace, 2047, &mut [0; 512]).unwrap_err();
    file.write_all_at(&[0], (1 << 20) - 1).unwrap();
    configure(&["disk.img", "missing.img", "mem:1M"]);

    let offline = server.call("longbus_get_status", json!({}))["offline"].take();
    let successor = server.upgrade();
    assert_eq!(server.call("longbus_get_status", json!({}))["offline"], offline);
    queue.read(&namespace, 2047, &mut [0; 512]).unwrap_err();
    assert_eq!(controller.namespace_ids().unwrap(), [1, 9]);
    successor.signal(Signal::HUP);
    eventually(|| controller.namespace_ids().unwrap() == [1, 3, 9]);
}

#[test]
fn tls_and_rdma_hosts_are_told_to_reconnect_and_can() {
    let folder = Folder::new();
    assert!(longbus(&folder, "key generate tls -o psk").output().unwrap().status.success());
    let mut options = Options::new();
    let rdma = format!("rdma://127.63.{}.{}:4420", fastrand::u8(..), fastrand::u8(1..255));
    let text = format!(
        "listen = ['{rdma}', {{ address = 'tcp://127.0.0.2:0', tls = true }}]\n[[subsystem]]\n\
         nqn = '{NQN}'\nhosts = [{{ nqn = '{}', tls_key = 'psk' }}, 'nqn.plain']\nnamespace = [{{ disk = 'mem:1M' }}]",
        options.host_nqn
    );
    fs::write(folder.join("file"), text).unwrap();
    let (server, mut plain) = (folder.serve("--config file"), options.clone());
    plain.host_nqn = "nqn.plain".into();
    let Ok(longbus_auth::Key::Tls(key)) = fs::read_to_string(folder.join("psk")).unwrap().parse()
    else {
        panic!("it is no TLS key")
    };
    options.tls_key = Some(key);
    let mut urls = server.banner["listeners"].as_array().unwrap().iter().filter_map(Value::as_str);
    let secure = urls.find(|url| url.starts_with("tcp://127.0.0.2:"));
    let connect = || {
        [(secure.unwrap(), &options), (&rdma, &plain)].map(|(url, options)| {
            let mut controller = Controller::connect(&url.parse().unwrap(), NQN, options).unwrap();
            (controller.namespace(1).unwrap(), controller.io_queue(4).unwrap(), controller)
        })
    };
    let mut hosts = connect();
    for (block, (namespace, queue, _)) in (0..).zip(&mut hosts) {
        queue.write(namespace, block, &[7; 512]).unwrap();
    }
    let successor = server.upgrade();
    assert!(successor.report["closed_connections"].as_u64() >= Some(4), "{}", successor.report);
    assert_eq!(successor.report["offline"], json!([]), "{}", server.log());
    for ((namespace, mut old, _), (_, mut new, _controller)) in hosts.into_iter().zip(connect()) {
        let mut read = [0; 1024];
        old.read(&namespace, 0, &mut read).unwrap_err();
        new.read(&namespace, 0, &mut read).unwrap();
        assert_eq!(read, [7; 1024]);
    }
}

#[test]
fn systemd_is_told_the_new_process_and_a_unit_that_cannot_be_told_is_refused() {
    for notified in [true, false] {
        let folder = Folder::new();
        let systemd = UnixDatagram::bind(folder.join("notify")).unwrap();
        systemd.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "SYSTEMD_EXEC_PID=$$ exec \"$@\"", "sh", LONGBUS]);
        command.envs(notified.then(|| ("NOTIFY_SOCKET", folder.join("notify"))));
        let mut server = Server::spawn_with(command, &folder, &on_any_port("mem:1M"));
        server.line();
        let heard = || {
            let mut bytes = [0; 64];
            let len = systemd.recv(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes[..len]).trim().to_owned()
        };
        if notified {
            assert_eq!(heard(), "READY=1");
            let successor = server.upgrade();
            assert_eq!(heard(), format!("MAINPID={}", successor.report["pid"]));
        } else {
            let output = longbus(&folder, "upgrade").output().unwrap();
            assert!(!output.status.success());
            assert!(String::from_utf8_lossy(&output.stderr).contains("Type=notify"));
        }
    }
}

#[test]
fn a_shrunken_file_stays_offline_through_an_upgrade_and_a_restart_and_another() {
    let (folder, line) = (Folder::new(), "disk.img --state-dir state");
    let resize = |len| fs::write(folder.join("disk.img"), vec![0; len]).unwrap();
    let server = folder.serve(line);
    resize(512);
    server.try_call("bdev_aio_rescan", json!({ "name": "export1" }));
    resize(1 << 20);
    let successor = server.upgrade();
    assert!(server.offline().contains("has shrunk"));
    drop(successor);
    let server = folder.serve(line);
    let _successor = server.upgrade();
    assert!(server.offline().contains("has shrunk"));
}

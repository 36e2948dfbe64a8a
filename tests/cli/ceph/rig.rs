//! Images in the tests' own cluster, gateways for them, and hosts.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use longbus_host::wire::Status;
use longbus_host::wire::opcode::nvm;
use longbus_host::{Controller, Data, Error, Namespace, Options, Queue, Reserve};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Folder, Server, longbus};

pub const NQN: &str = "nqn.2026-12.org.example:ceph";
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A file of the cluster. Ceph's own default places are never used.
pub fn cluster_file(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("TEST_CLUSTER").expect("run tests/root/ceph.test")).join(name)
}

/// One of Ceph's programs, as the administrator.
fn ceph_command(line: &str) -> Command {
    let (program, args) = line.split_once(' ').unwrap();
    let mut command = Command::new(program);
    command.args(args.split(' ')).env("CEPH_CONF", cluster_file("ceph.conf"));
    command
}

/// Returns its output.
pub fn run(line: &str) -> Vec<u8> {
    let output = ceph_command(line).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn run_json(line: &str) -> Value {
    serde_json::from_slice(&run(&format!("{line} --format json"))).unwrap()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "it never came about that {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

pub struct Image(pub &'static str);

impl Image {
    /// One of 16 MiB, without the exclusive lock.
    pub fn new(name: &'static str) -> Self {
        run(&format!("rbd create {name} --size 16M --image-feature layering"));
        Self(name)
    }

    /// An export of it, as the user that has only RBD's rights.
    pub fn export(&self, options: &str) -> String {
        format!(
            "rbd:rbd/{}{options},user=gateway,keyring={}",
            self.0,
            cluster_file("gateway.keyring").display()
        )
    }

    pub fn gateway(&self) -> Gateway {
        Gateway::serve(&self.export(""))
    }

    pub fn contents(&self) -> Vec<u8> {
        run(&format!("rbd export rbd/{} -", self.0))
    }

    pub fn ledger_name(&self) -> String {
        format!("longbus.{}", run_json(&format!("rbd info {}", self.0))["id"].as_str().unwrap())
    }

    pub fn ledger(&self) -> Value {
        let stored = run(&format!("rados --pool rbd get {} -", self.ledger_name()));
        serde_json::from_slice(stored.split(|&byte| byte == b'\n').next().unwrap()).unwrap()
    }

    /// Stores a ledger behind the gateways' backs.
    pub fn replace_ledger(&self, ledger: &Value, record: &str) {
        let (name, file) = (self.ledger_name(), cluster_file(&format!("{}.ledger", self.0)));
        fs::write(&file, format!("{ledger}\n{record}")).unwrap();
        run(&format!("rados --pool rbd put {name} {}", file.display()));
        let birth: uuid::Uuid = ledger["birth"].as_str().unwrap().parse().unwrap();
        let revision = ledger["revision"].as_u64().unwrap().to_le_bytes();
        fs::write(&file, [&revision[..], birth.as_bytes()].concat()).unwrap();
        let mut set = ceph_command(&format!("rados --pool rbd setxattr {name} stamp"));
        assert!(set.stdin(fs::File::open(file).unwrap()).status().unwrap().success());
    }

    /// The addresses of its gateways, oldest first.
    pub fn members(&self) -> Vec<String> {
        let ledger = self.ledger();
        let mut members: Vec<_> = ledger["members"].as_object().unwrap().iter().collect();
        members.sort_by_key(|(id, _)| id.parse::<u64>().unwrap());
        members.iter().map(|(_, member)| member["address"].as_str().unwrap().to_owned()).collect()
    }
}

pub fn is_blocklisted(address: &str) -> bool {
    String::from_utf8(run("ceph osd blocklist ls")).unwrap().contains(&format!("{address} "))
}

/// A server in a folder of its own.
pub struct Gateway {
    server: Server,
    _folder: Folder,
}

impl Deref for Gateway {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Gateway {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

impl Gateway {
    pub fn serve(exports: &str) -> Self {
        Self::start(&format!("{exports} --nqn {NQN} --listen tcp://127.0.0.1:0"), |_| ())
    }

    /// Serves these tables of namespaces from a file.
    pub fn with_namespaces(tables: &str) -> Self {
        Self::with_subsystem(&format!("namespace = [{tables}]"))
    }

    /// Serves a subsystem with these lines from a file.
    pub fn with_subsystem(lines: &str) -> Self {
        let text = format!(
            "listen = [\"tcp://127.0.0.1:0\"]\n[[subsystem]]\nnqn = \"{NQN}\"\n\
             allow_any_host = true\n{lines}"
        );
        Self::start("--config file", |command| {
            fs::write(command.get_current_dir().unwrap().join("file"), text).unwrap();
        })
    }

    /// Returns once it serves, or has ended.
    pub fn start(args: &str, prepare: impl FnOnce(&mut Command)) -> Self {
        let folder = Folder::new();
        let mut command = longbus(&folder, "");
        command.env("CEPH_CONF", cluster_file("ceph.conf"));
        prepare(&mut command);
        let mut server = Server::spawn_with(command, &folder, args);
        server.line();
        Self { server, _folder: folder }
    }

    pub fn is_online(&self, nsid: usize) -> bool {
        let namespace = &self.subsystem()["namespaces"][nsid - 1];
        namespace["nsid"] == nsid && namespace["offline"].is_null()
    }

    /// Returns once all its threads have stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        eventually("it stops", || {
            self.proc_each("task", Some("stat")).iter().all(|state| state.contains(") T "))
        });
    }

    /// Waits until it has dropped its hosts and serves again.
    pub fn await_recovery(&self) {
        eventually("it recovers", || {
            self.log()
                .split_once("drops its hosts")
                .is_some_and(|(_, since)| since.contains("reached again"))
                && self.is_online(1)
        });
    }

    pub fn connect(&self, host: u8) -> Controller {
        self.try_connect(host).unwrap()
    }

    pub fn try_connect(&self, host: u8) -> Result<Controller, Error> {
        let mut options = Options::new();
        options.host_nqn = format!("nqn.host{host}");
        options.host_id = Some([host; 16]);
        options.timeout = TIMEOUT;
        options.keep_alive_timeout = Duration::ZERO;
        self.connect_with(&options)
    }

    pub fn host(&self, host: u8) -> Host {
        let mut controller = self.connect(host);
        let (namespace, queue) =
            (controller.namespace(1).unwrap(), controller.io_queue(32).unwrap());
        Host { queue, namespace, controller }
    }
}

pub struct Host {
    pub queue: Queue,
    pub namespace: Namespace,
    pub controller: Controller,
}

impl Host {
    /// Fills the first 4 KiB.
    pub fn write(&mut self, byte: u8) -> Status {
        status(self.queue.write(&self.namespace, 0, &[byte; 4096]))
    }

    /// Sends that write, and does not wait.
    pub fn send_write(&mut self, byte: u8) {
        let command = self.namespace.command(nvm::WRITE, 0, 4096).unwrap();
        self.queue.submit(command, Data::Out(vec![byte; 4096]), 0).unwrap();
        self.queue.send().unwrap();
    }

    pub fn read(&mut self, first: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0xee; len];
        self.queue.read(&self.namespace, first, &mut bytes).unwrap();
        bytes
    }

    pub fn reserve(&mut self, change: Reserve) -> Status {
        status(self.queue.reserve(&self.namespace, change))
    }

    pub fn register(&mut self, key: u64) {
        assert_eq!(self.reserve(Reserve::Register { key, persist: Some(true) }), Status::SUCCESS);
    }
}

/// Has `host` write far from the start of the disk all through `action`.
pub fn while_busy(mut host: Host, action: impl FnOnce()) {
    let mut write = move || host.queue.write(&host.namespace, 16_384, &[9; 512]).unwrap();
    write();
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                write();
            }
        });
        let _running = running;
        action();
    });
}

pub fn status<T>(result: Result<T, Error>) -> Status {
    match result {
        Err(Error::Status(status)) => status,
        other => other.map(|_| Status::SUCCESS).unwrap(),
    }
}

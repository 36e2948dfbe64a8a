//! A target with one disk, on a plain address and on one with TLS.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use longbus_block::MemoryDisk;
use longbus_host::{Controller, Data, Options, Queue};
use longbus_target::{HostKeys, NamespaceOptions, SubsystemOptions, Target};
use longbus_wire::opcode::nvm;
use longbus_wire::{Address, Command};
use serde_json::{Value, json};

pub const NQN: &str = "nqn.2026-12.org.example:secret";

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Rig {
    pub target: Target,
    pub plain: Address,
    pub secure: Address,
    /// Each test has its own, so that it finds its own lines in the log.
    pub host: String,
}

impl Rig {
    pub fn new(host: &str) -> Self {
        Self::with_timeout(host, Duration::from_secs(30))
    }

    pub fn with_timeout(host: &str, stall_timeout: Duration) -> Self {
        static LOGGING: Once = Once::new();
        LOGGING.call_once(|| tracing_subscriber::fmt().with_writer(|| Log).init());
        let mut options = longbus_target::Options::default();
        options.stall_timeout = stall_timeout;
        let target = Target::start(&options).unwrap();
        target.register_transport(longbus_tcp::Tcp).unwrap();
        target.create_transport("tcp", &Value::Null).unwrap();
        target.add_subsystem(NQN, &SubsystemOptions::default()).unwrap();
        let disk = Arc::new(MemoryDisk::new(16 << 20, 512).unwrap());
        target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
        let [plain, secure] = [false, true].map(|tls| {
            let options = json!({ "tls": tls, "socket_buffer_bytes": 65536 });
            let address = target.listen(&"tcp://127.0.0.1:0".parse().unwrap(), &options).unwrap();
            target.add_listener(NQN, &address).unwrap();
            address
        });
        let host = format!("nqn.2026-12.org.example:{host}");
        target.add_host(NQN, &host).unwrap();
        Self { target, plain, secure, host }
    }

    /// Gives the target these keys, and returns the options of a host that has the same.
    pub fn set_keys(&self, choose: impl FnOnce(&mut HostKeys)) -> Options {
        let (mut keys, mut options) = (HostKeys::default(), Options::new());
        choose(&mut keys);
        self.target.set_host_keys(NQN, &self.host, keys.clone()).unwrap();
        options.host_nqn.clone_from(&self.host);
        options.dhchap_key = keys.dhchap;
        options.tls_key = keys.tls;
        options.dhchap_controller_key = keys.dhchap_controller;
        options
    }

    pub fn connect(&self, options: &Options) -> longbus_host::Result<(Controller, Queue)> {
        let address = if options.tls_key.is_some() { &self.secure } else { &self.plain };
        let mut controller = Controller::connect(address, NQN, options)?;
        controller.io_queue(16).map(|queue| (controller, queue))
    }

    pub fn refusal(&self, options: &Options) -> String {
        self.connect(options).expect_err("it should be refused").to_string()
    }

    /// Waits for a line of the log that names the host and has `reason`.
    pub fn expect_log(&self, reason: &str) {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            let log = String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned();
            if log.lines().any(|line| line.contains(&self.host) && line.contains(reason)) {
                return;
            }
            assert!(Instant::now() < deadline, "{reason:?} is not in: {log}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Replaces the keys while their host does I/O: that carries on, and only the new keys connect.
    pub fn rotate_under_load(&self, fresh: impl Fn(&mut HostKeys)) {
        let mut old = self.set_keys(&fresh);
        let (mut controller, mut queue) = self.connect(&old).unwrap();
        let rotating = AtomicBool::new(true);
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                let deadline = Instant::now() + Duration::from_secs(60);
                while rotating.load(Ordering::Relaxed) && Instant::now() < deadline {
                    round_trip(&mut queue, 8);
                }
            });
            for _ in 0..3 {
                let new = self.set_keys(&fresh);
                self.refusal(&old);
                self.connect(&new).unwrap();
                old = new;
            }
            rotating.store(false, Ordering::Relaxed);
            load.join().unwrap();
        });
        round_trip(&mut queue, 8);
        controller.check().unwrap();
        assert!(controller.io_queue(4).is_err(), "a new queue needs the new key too");
    }
}

/// Writes four ranges of `blocks` at once, and reads them back at once.
pub fn round_trip(queue: &mut Queue, blocks: u16) {
    let mut data = vec![vec![0; usize::from(blocks) * 512]; 4];
    let command = |opcode, tag| Command::blocks(opcode, 1, tag * u64::from(blocks), blocks - 1);
    for (tag, bytes) in (0..).zip(&mut data) {
        fastrand::fill(bytes);
        queue.submit(command(nvm::WRITE, tag), Data::Out(bytes.clone()), tag).unwrap();
    }
    while let Some(done) = queue.wait().unwrap() {
        done.success().unwrap();
    }
    for (tag, bytes) in (0..).zip(&data) {
        queue.submit(command(nvm::READ, tag), Data::In(vec![0; bytes.len()]), tag).unwrap();
    }
    while let Some(done) = queue.wait().unwrap() {
        let done = done.success().unwrap();
        assert!(done.data.bytes() == data[usize::try_from(done.tag).unwrap()]);
    }
}

//! `longbus serve`, from outside.

mod errors;
mod exports;
mod monitor;
mod network;
mod process;
mod rdma;
mod upgrade;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use longbus_host::{Controller, Options};
use longbus_testing::eventually;
use longbus_wire::Address;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

const ANY_PORT: &str = "--listen tcp://127.0.0.1:0";

/// Where servers run, with a file `disk.img` of 1 MiB.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        // `/tmp` is often in memory, which has no direct I/O.
        let folder = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::write(folder.path("disk.img"), vec![0; 1 << 20]).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Starts `serve` with the words of `line`, on a free port unless they name one.
    fn spawn(&self, line: &str) -> Server {
        self.spawn_with(Command::new(env!("CARGO_BIN_EXE_longbus")), line)
    }

    fn spawn_with(&self, mut longbus: Command, line: &str) -> Server {
        let listen = if line.contains("--listen") { "" } else { ANY_PORT };
        let log = tempfile::NamedTempFile::new_in(&self.0).unwrap();
        let mut child = longbus
            .args(shlex::split(&format!("serve {line} {listen}")).unwrap())
            .current_dir(&self.0)
            .env("XDG_RUNTIME_DIR", self.0.path())
            .env("XDG_STATE_HOME", self.path("xdg"))
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Server { child, stdout, log, banner: Value::Null }
    }

    /// Starts `serve --json`, and waits until it is ready.
    fn serve(&self, line: &str) -> Server {
        let mut server = self.spawn(&format!("{line} --json"));
        server.banner = server.line().parse().unwrap_or_else(|_| panic!("{}", server.log()));
        server
    }
}

struct Server {
    child: Child,
    stdout: BufReader<ChildStdout>,
    log: tempfile::NamedTempFile,
    banner: Value,
}

impl Server {
    /// The next line of its output, or nothing if it has ended.
    fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn nqn(&self) -> &str {
        self.banner["nqn"].as_str().unwrap()
    }

    fn address(&self, listener: usize) -> Address {
        self.banner["listeners"][listener].as_str().unwrap().parse().unwrap()
    }

    fn connect(&self) -> Controller {
        Controller::connect(&self.address(0), self.nqn(), &Options::new()).unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// The contents of each file `name` in the folders under `/proc/PID/{list}`, or of each file there.
    fn proc_each(&self, list: &str, name: Option<&str>) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/{list}", self.child.id())).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let paths = paths.map(|path| name.map_or(path.clone(), |name| path.join(name)));
        // A thread or descriptor may have gone meanwhile.
        paths.filter_map(|path| fs::read_to_string(path).ok()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The first word after `name:` in a file of `/proc`.
fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    rest.unwrap().split_whitespace().next().unwrap()
}

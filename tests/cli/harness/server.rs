//! A running `longbus serve`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;

use longbus_host::wire::Address;
use longbus_host::{Controller, Options};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::folder::{in_folder, longbus, run};
use super::{NQN, eventually};

/// It is killed when dropped, and a test that fails shows its log.
pub struct Server {
    pub child: Child,
    pub folder: PathBuf,
    /// What it said it serves, once it has been [waited for](Self::ready).
    pub banner: Value,
    stdout: BufReader<ChildStdout>,
    log: NamedTempFile,
}

impl Server {
    /// Starts `serve` with the words of `line`, and waits until it is ready.
    #[track_caller]
    pub fn start(folder: &Path, line: &str) -> Self {
        Self::spawn(folder, &format!("{line} --json")).ready()
    }

    /// Starts it without waiting.
    pub fn spawn(folder: &Path, line: &str) -> Self {
        Self::spawn_with(longbus(folder, ""), folder, line)
    }

    /// The same with another program, or one whose environment has been prepared.
    pub fn spawn_with(program: Command, folder: &Path, line: &str) -> Self {
        let log = NamedTempFile::new_in(folder).unwrap();
        let mut command = in_folder(program, folder, &format!("serve {line}"));
        let mut child =
            command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, folder: folder.to_owned(), banner: Value::Null, stdout, log }
    }

    /// Waits for the banner of a server that was given `--json`.
    #[track_caller]
    pub fn ready(mut self) -> Self {
        self.banner = self.line().parse().expect("the server did not start");
        self
    }

    /// The next line of its output, or nothing if it has ended.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Sends SIGHUP, and expects the log to say `outcome` by the end of the reload.
    #[track_caller]
    pub fn reload(&self, outcome: &str) {
        let earlier = self.log().len();
        self.signal(Signal::HUP);
        eventually(|| {
            let news = &self.log()[earlier..];
            news.contains("reloaded") && news.ends_with('\n')
        });
        let news = &self.log()[earlier..];
        assert!(news.contains(outcome), "{news}");
        assert!(outcome != "reloaded" || !news.contains("not reloaded"), "{news}");
    }

    /// Runs a command that must succeed against it, and returns what that printed.
    #[track_caller]
    pub fn command(&self, line: &str) -> String {
        run(&self.folder, line).unwrap()
    }

    /// Has it hand over to the binary under test. Its folder's socket then reaches the successor.
    #[track_caller]
    pub fn upgrade(&self) -> Successor {
        let report: Value = self.command("upgrade --json").parse().unwrap();
        let successor = Successor::new(report["pid"].as_i64().unwrap().try_into().unwrap(), report);
        assert_eq!(self.call("longbus_get_status", json!({}))["pid"], successor.report["pid"]);
        successor
    }

    pub fn control(&self) -> UnixStream {
        // The folder's own path may be too long for a socket's.
        let folder = File::open(&self.folder).unwrap();
        UnixStream::connect(format!("/proc/self/fd/{}/longbus.sock", folder.as_raw_fd())).unwrap()
    }

    /// The reply to any text.
    pub fn send(&self, request: &str) -> Value {
        let mut stream = self.control();
        stream.write_all(request.as_bytes()).unwrap();
        BufReader::new(stream).lines().next().unwrap().unwrap().parse().unwrap()
    }

    /// The whole reply to a call.
    pub fn try_call(&self, method: &str, params: Value) -> Value {
        self.send(&json!({ "id": 1, "method": method, "params": params }).to_string())
    }

    /// The result of a call that must succeed.
    #[track_caller]
    pub fn call(&self, method: &str, params: Value) -> Value {
        let mut reply = self.try_call(method, params);
        assert!(reply["error"].is_null(), "{method}: {reply}");
        reply["result"].take()
    }

    /// What is offline, as JSON text.
    pub fn offline(&self) -> String {
        self.call("longbus_get_status", json!({}))["offline"].to_string()
    }

    /// The whole response to a scrape.
    pub fn metrics(&self) -> String {
        let log = self.log();
        let address = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
        let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        page
    }

    /// The subsystem of its banner.
    pub fn nqn(&self) -> &str {
        self.banner["nqn"].as_str().unwrap()
    }

    /// One of the listeners of its banner.
    pub fn address(&self, listener: usize) -> Address {
        self.banner["listeners"][listener].as_str().unwrap().parse().unwrap()
    }

    /// What it now says of [`NQN`], or else of its first subsystem.
    pub fn subsystem(&self) -> Value {
        let mut all = self.call("longbus_get_snapshot", json!({}))["subsystems"].take();
        let at = all.as_array().unwrap().iter().position(|one| one["nqn"] == NQN);
        all[at.unwrap_or(0)].take()
    }

    #[track_caller]
    pub fn connect(&self) -> Controller {
        self.connect_with(&Options::new()).unwrap()
    }

    /// Connects to that subsystem's first listener.
    pub fn connect_with(&self, options: &Options) -> longbus_host::Result<Controller> {
        let subsystem = self.subsystem();
        let address = subsystem["listeners"][0].as_str().unwrap().parse().unwrap();
        Controller::connect(&address, subsystem["nqn"].as_str().unwrap(), options)
    }

    /// The contents of each file `name` in the folders under `/proc/PID/{list}`, or of each file there.
    pub fn proc_each(&self, list: &str, name: Option<&str>) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/{list}", self.child.id())).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let paths = paths.map(|path| name.map_or(path.clone(), |name| path.join(name)));
        // A thread or descriptor may have gone meanwhile.
        paths.filter_map(|path| fs::read_to_string(path).ok()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if thread::panicking() {
            eprintln!("server {}:\n{}", self.child.id(), self.log());
        }
    }
}

/// A process that has taken over from a [`Server`]. It has ended once this is dropped.
pub struct Successor {
    /// The reply to the upgrade.
    pub report: Value,
    process: OwnedFd,
}

impl Successor {
    pub fn new(pid: i32, report: Value) -> Self {
        Self {
            report,
            process: pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap(),
        }
    }

    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.process, signal).unwrap();
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(&Default::default())) == Ok(1)
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if pidfd_send_signal(&self.process, Signal::KILL).is_ok() {
            eventually(|| self.has_ended());
        }
    }
}

/// The first word after `name:` in a file of `/proc`.
pub fn field<'a>(text: &'a str, name: &str) -> &'a str {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    rest.unwrap().split_whitespace().next().unwrap()
}

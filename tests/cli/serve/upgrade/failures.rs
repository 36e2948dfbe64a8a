//! A new process that fails, at each step, leaves the old one serving.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Child, Command, Stdio};
use std::{env, fs, process, thread};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Signal;
use serde_json::json;

use super::{NQN, under_load};
use crate::harness::{Folder, LONGBUS, Server, Successor, eventually, longbus};
use crate::serve::on_any_port;

const SPACE: usize = rustix::cmsg_space!(ScmRights(253));

/// One message, with at most one batch of descriptors.
struct Frame {
    bytes: Vec<u8>,
    /// Where the parcel starts.
    parcel: usize,
    descriptors: Vec<OwnedFd>,
}

impl Frame {
    fn read(mut from: &UnixStream) -> Self {
        let mut header = [[0; 8]; 4];
        from.read_exact(header.as_flattened_mut()).unwrap();
        let [_, json, parcel, count] = header.map(usize::from_le_bytes);
        let mut bytes = [header.as_flattened(), &vec![0; json + parcel]].concat();
        from.read_exact(&mut bytes[32..]).unwrap();
        let (mut space, mut descriptors) = ([MaybeUninit::uninit(); SPACE], Vec::new());
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        if count > 0 {
            let flags = RecvFlags::CMSG_CLOEXEC;
            recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut rights, flags).unwrap();
            let Some(RecvAncillaryMessage::ScmRights(batch)) = rights.drain().next() else {
                panic!()
            };
            descriptors.extend(batch);
        }
        Self { bytes, parcel: 32 + json, descriptors }
    }

    fn send_descriptors(&self, to: &UnixStream) {
        let batch: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&batch));
        // A process that has refused the bytes is gone.
        if !batch.is_empty() {
            let _ = sendmsg(to, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL);
        }
    }
}

/// Stands between the old process and a real new one, and does `mischief` at `step`. There are
/// three steps to each of the offer, the answer, the state and the confirmation: before it, in the
/// middle of it, and before its descriptors.
fn relay(mischief: &str, step: usize) -> ! {
    let old = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let (new, theirs) = UnixStream::pair().unwrap();
    let words = env::var("RELAYED_WORDS").unwrap();
    let mut command = Command::new(LONGBUS);
    let mut child = command.args(words.split(' ')).stdin(OwnedFd::from(theirs)).spawn().unwrap();
    drop(command);
    let mut steps = 0..;
    let mut is_due = || {
        let due = steps.next() == Some(step);
        match mischief {
            "kill" if due => {
                drop(child.kill().and_then(|()| child.wait()).map(|_| process::exit(9)))
            }
            "hang" if due => loop {
                thread::park();
            },
            _ => {}
        }
        due
    };
    for (from, mut to) in [(&old, &new), (&new, &old)].into_iter().cycle() {
        let mut frame = Frame::read(from);
        match (is_due(), mischief) {
            (true, "frame") => frame.bytes[0] = 2,
            (true, "parcel") => frame.bytes[frame.parcel] = 2,
            _ => {}
        }
        for half in frame.bytes.chunks(frame.bytes.len().div_ceil(2)) {
            let _ = to.write_all(half);
            is_due();
        }
        frame.send_descriptors(to);
    }
    unreachable!("it ends by being killed");
}

#[test]
fn a_new_process_that_dies_hangs_or_cannot_read_changes_nothing() {
    if let Ok(plan) = env::var("RELAY") {
        let (mischief, step) = plan.split_once(' ').unwrap();
        relay(mischief, step.parse().unwrap());
    }
    let folder = Folder::new();
    let server = folder.serve("disk.img mem:1M --state-dir state");
    let (test, name) = (env::current_exe().unwrap(), thread::current().name().unwrap().to_owned());
    let (test, script) = (test.to_str().unwrap(), folder.join("script"));
    let mut cases = vec![
        ("exit 3".to_owned(), 60_000, "ended (exit status: 3)"),
        ("exec sleep 60".to_owned(), 200, "did not answer in time"),
    ];
    let kills = (0..9).map(|step| (format!("kill {step}"), "the new process"));
    let others = [
        ("hang 7", "did not answer in time"),
        ("frame 0", "the hand-over has format version 2"),
        ("frame 6", "the hand-over has format version 2"),
        ("parcel 0", "cannot take the listeners over: it has format version 2"),
        ("parcel 6", "cannot take the connections over: it has format version 2"),
    ];
    for (plan, cause) in kills.chain(others.map(|(plan, cause)| (plan.to_owned(), cause))) {
        let line =
            format!("RELAY='{plan}' RELAYED_WORDS=\"$*\" exec '{test}' --exact {name} >/dev/null");
        cases.push((line, 60_000, cause));
    }
    // A shell that is written while another thread forks can be busy, so the script only reads one.
    fs::write(&script, "#!/bin/sh\n. ./line\n").unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    eventually(|| Command::new(&script).current_dir(&folder).output().is_ok());

    let mut successor = None;
    under_load(&server, |progress| {
        let fail = |params, cause: &str| {
            let reply = server.try_call("longbus_upgrade", params);
            assert!(reply["error"]["message"].to_string().contains(cause), "{cause}: {reply}");
            assert_eq!(server.call("longbus_get_status", json!({}))["pid"], server.child.id());
            progress();
        };
        fail(json!({ "binary": "/no/such/binary" }), "cannot start");
        for (line, timeout_ms, cause) in cases {
            fs::write(folder.join("line"), line).unwrap();
            fail(json!({ "binary": script, "timeout_ms": timeout_ms }), cause);
        }
        assert!(folder.refusal("disk.img").contains("is locked"));
        assert!(folder.refusal("--state-dir state").contains("in use by another"));
        assert_eq!(server.try_call("nvmf_create_subsystem", json!({ "nqn": NQN }))["result"], true);
        successor = Some(server.upgrade());
        progress();
    });
}

#[test]
fn a_signal_to_stop_wins_over_an_upgrade_that_is_getting_ready() {
    let folder = Folder::new();
    let mut server = folder.serve("disk.img");
    // The server starts `sh serve ...`, which reads this.
    let script = format!(
        "kill $PPID; until grep -qs longbus-signals /proc/$PPID/task/*/comm; do :; done; exec '{LONGBUS}' serve \"$@\""
    );
    fs::write(folder.join("serve"), script).unwrap();
    let mut upgrade = server.control();
    let call = json!({ "id": 1, "method": "longbus_upgrade", "params": { "binary": "/bin/sh" } });
    upgrade.write_all(call.to_string().as_bytes()).unwrap();
    assert!(server.exit().success());
    let log = server.log();
    assert!(log.contains("flushing every disk") && !log.contains("has taken over"), "{log}");
}

/// Puts a pipe at `name`, so that a process that opens it waits.
fn obstruct(folder: &Folder, name: &str) {
    let _ = fs::remove_file(folder.join(name));
    assert!(Command::new("mkfifo").arg(folder.join(name)).status().unwrap().success());
}

#[test]
fn the_command_fails_when_its_timeout_has_passed() {
    let folder = Folder::new();
    let server = folder.serve("disk.img --state-dir state");
    obstruct(&folder, "state/state.jsonl");
    let began = std::time::Instant::now();
    let output = longbus(&folder, "upgrade --timeout 1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains("did not answer in time"), "{said}");
    assert!((1..50).contains(&began.elapsed().as_secs()), "the default is 60 s");
    assert_eq!(server.call("longbus_get_status", json!({}))["pid"], server.child.id());
}

/// An upgrade that the new process has confirmed. The old one waits to tell the service manager,
/// whose socket is full until this is resumed.
struct Confirmed {
    server: Server,
    command: Child,
    successor: Successor,
    manager: UnixDatagram,
}

impl Confirmed {
    fn new(folder: &Folder, line: &str) -> Self {
        let manager = UnixDatagram::bind(folder.join("notify")).unwrap();
        let mut program = Command::new(LONGBUS);
        program.env("NOTIFY_SOCKET", "notify");
        let server = Server::spawn_with(program, folder, &on_any_port(line));
        manager.recv(&mut [0; 64]).unwrap();
        let fill = || {
            let filler = UnixDatagram::unbound().unwrap();
            filler.set_nonblocking(true).unwrap();
            filler.send_to(b"", folder.join("notify"))
        };
        while fill().is_ok() {}
        let command =
            longbus(folder, "upgrade").stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let successor = || server.proc_each("task", Some("children")).concat().trim().to_owned();
        eventually(|| {
            let threads = fs::read_dir(format!("/proc/{}/task", successor())).into_iter().flatten();
            let mut names =
                threads.flatten().flat_map(|it| fs::read_to_string(it.path().join("comm")));
            names.any(|name| name.starts_with("longbus-control"))
        });
        let successor = Successor::new(successor().parse().unwrap(), json!(null));
        Self { server, command: command.unwrap(), successor, manager }
    }

    /// Returns what the command said, once it and the old process have ended with `code`.
    fn resume(mut self, code: i32) -> (String, Server, Successor) {
        drop(self.manager);
        let output = self.command.wait_with_output().unwrap();
        assert_eq!([output.status.code(), self.server.exit().code()], [Some(code); 2]);
        (String::from_utf8(output.stderr).unwrap(), self.server, self.successor)
    }
}

#[test]
fn both_the_command_and_the_old_process_fail_when_the_new_one_dies_after_confirming() {
    let folder = Folder::new();
    let upgrade = Confirmed::new(&folder, "disk.img");
    upgrade.successor.signal(Signal::KILL);
    eventually(|| upgrade.successor.has_ended());
    let (said, ..) = upgrade.resume(1);
    assert!(said.contains("took over and then ended"), "{said}");
}

#[test]
fn a_signal_to_the_old_process_or_to_both_lets_the_new_one_flush() {
    for both in [false, true] {
        let folder = Folder::new();
        let upgrade = Confirmed::new(&folder, "disk.img --state-dir state");
        upgrade.server.signal(Signal::INT);
        if both {
            upgrade.successor.signal(Signal::INT);
        }
        // It starts to wait for a second signal once it has seen the first.
        let is_waiting = |name: &String| name.starts_with("longbus-signals");
        eventually(|| upgrade.server.proc_each("task", Some("comm")).iter().any(is_waiting));
        let (_, server, successor) = upgrade.resume(0);
        eventually(|| successor.has_ended());
        let log = server.log();
        assert!(log.contains("flushing every disk") && !log.contains("stopped before"), "{log}");
    }
}

#[test]
fn a_reload_that_is_asked_for_during_an_upgrade_is_made_by_the_new_process() {
    let folder = Folder::new();
    let write = |hosts| {
        fs::write(
            folder.join("file"),
            format!("[[subsystem]]\nnqn = '{NQN}'\nlisten = []\nhosts = {hosts}"),
        )
        .unwrap()
    };
    write("['nqn.host']");
    let upgrade = Confirmed::new(&folder, "--config file");
    write("[]");
    upgrade.server.signal(Signal::HUP);
    let (_, server, _successor) = upgrade.resume(0);
    let hosts = || {
        server.try_call("nvmf_get_subsystems", json!({ "nqn": NQN }))["result"][0]["hosts"].take()
    };
    eventually(|| hosts() == json!([]));
}

#[test]
fn neither_an_upgrade_nor_a_query_waits_for_the_state_folder() {
    let folder = Folder::new();
    let server = folder.serve("disk.img --state-dir state");
    let _first = server.upgrade();
    obstruct(&folder, "state/state.new");
    let _second = server.upgrade();
    let mut change = server.control();
    let call = json!({ "id": 1, "method": "nvmf_create_subsystem", "params": { "nqn": NQN } });
    change.write_all(call.to_string().as_bytes()).unwrap();
    eventually(|| {
        server.try_call("longbus_get_config", json!({}))["result"].to_string().contains(NQN)
    });
    assert!(longbus(&folder, "status").output().unwrap().status.success());
}

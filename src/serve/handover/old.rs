//! The running server's side.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard, mpsc};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{env, mem};

use anyhow::{Context, Result, anyhow, bail, ensure};
use longbus_target::handover::Parcel;
use rustix::process::{Pid, Signal, kill_process};
use sd_notify::NotifyState;

use super::channel::Channel;
use super::{Fault, Message, Offer, OpenDisk, Report, VARIABLE, grow_descriptor_table};
use crate::config::file::TargetTable;
use crate::serve::{Server, THREAD_PATIENCE, lock, notify};

/// How long changes that are under way may take to end, and commands that are in a disk.
const DRAIN_PATIENCE: Duration = Duration::from_millis(1500);
/// How long the new process may take to confirm. With the drain, it stays within the 5 s of
/// Linux's keep-alive timer; a server with many connections gets more.
const CONFIRM_PATIENCE: Duration = Duration::from_secs(2);
const CONFIRM_PATIENCE_PER_CONNECTION: Duration = Duration::from_micros(200);
/// For each of closing what could not move and opening it again.
const REOPEN_PATIENCE: Duration = Duration::from_secs(10);

/// What the process has besides its [`Server`].
pub struct Estate {
    pub target: TargetTable,
    /// With the inode of its file.
    pub control: Option<(OwnedFd, u64)>,
    pub metrics: Option<Arc<TcpListener>>,
}

/// Whether this process is being replaced.
#[derive(Default)]
pub struct Succession {
    /// Locked during an upgrade.
    estate: Mutex<Option<Estate>>,
    /// Shut from the pause on, so that clients wait for whichever process comes out of it.
    door: RwLock<()>,
    stop_was_asked: AtomicBool,
    heir_has_died: AtomicBool,
    /// The new process, and the thread that still has to say so.
    heir: OnceLock<(u32, ThreadId)>,
}

impl Succession {
    pub fn allow(&self, estate: Estate) {
        *lock(&self.estate) = Some(estate);
    }

    /// To be held while taking a client on. It never returns once the process has been replaced.
    pub fn enter(&self) -> RwLockReadGuard<'_, ()> {
        self.door.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allows no more upgrades. One under way gives up, or else it is the new process that stops.
    pub fn forbid(&self) {
        self.stop_was_asked.store(true, Ordering::SeqCst);
        *lock(&self.estate) = None;
    }

    /// Ends the process if this thread has replaced it. No destructor may run: the disks' locks
    /// and the control socket's file are the new process's.
    pub fn exit_if_replaced(&self) {
        let Some(&(pid, _)) = self.heir.get().filter(|heir| heir.1 == thread::current().id())
        else {
            return;
        };
        if self.heir_has_died.load(Ordering::SeqCst) {
            process::exit(1);
        }
        // Ctrl-C has reached it too, and a second ordinary signal would keep it from flushing.
        if self.stop_was_asked.load(Ordering::SeqCst)
            && let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw)
            && let Err(error) = kill_process(pid, Signal::USR1)
        {
            tracing::error!("cannot pass the signal to stop on to the new process: {error}");
        }
        process::exit(0)
    }
}

/// Starts `binary` and hands over to it. After an error this process serves as before.
pub fn upgrade(server: &Server, binary: &Path, patience: Duration) -> Result<Report> {
    check_supervisor()?;
    let Ok(estate) = server.succession.estate.try_lock() else { bail!("an upgrade is under way") };
    let mut parcel = Parcel::default();
    let held = server.hold_changes(DRAIN_PATIENCE)?;
    let offer = estate.as_ref().context("the server is starting or stopping")?;
    let offer = offer.offer(server, held.saved(), &mut parcel)?;
    let mut heir = Heir::start(binary)?;
    grow_descriptor_table(&heir.channel, offer.descriptors * 2);
    heir.channel.deadline = Instant::now().checked_add(patience);
    let Message::Ready { pid, version } = heir.ask(&Message::Offer(offer.into()), parcel)? else {
        bail!("the new process answered out of turn")
    };

    let door = server.succession.door.write().unwrap_or_else(PoisonError::into_inner);
    let (target, paused_at) = (&server.effects.target, Instant::now());
    target.pause(DRAIN_PATIENCE)?;
    let closed_connections = pass_state(server, &mut heir).inspect_err(|_| target.resume())?;
    let pause_us = paused_at.elapsed().as_micros().try_into().unwrap_or(u64::MAX);

    notify(NotifyState::MainPid(pid));
    tracing::info!("process {pid} has taken over, after a pause of {pause_us} µs");
    server.succession.heir.get_or_init(|| (pid, thread::current().id()));
    held.refuse("the server has been upgraded; send the call again");
    mem::forget::<(_, MutexGuard<'_, _>)>((door, estate));
    let offline = heir.finish(server).unwrap_or_else(|error| vec![format!("{error:#}")]);
    server.effects.leave_shared_disks();
    if !heir.is_alive() {
        server.succession.heir_has_died.store(true, Ordering::SeqCst);
        bail!("the new process took over and then ended; start the server again");
    }
    mem::forget(heir);
    Ok(Report { pid, version, pause_us, closed_connections, offline })
}

/// Refuses where the end of this process would be taken for the end of the server.
fn check_supervisor() -> Result<()> {
    let pid = process::id();
    ensure!(
        pid != 1,
        "the server is process 1, whose end would stop its container; replace the container instead"
    );
    let is_service = env::var("SYSTEMD_EXEC_PID").is_ok_and(|started| started == pid.to_string());
    ensure!(
        !is_service || env::var_os("NOTIFY_SOCKET").is_some(),
        "systemd would stop the service when this process ends; give its unit Type=notify"
    );
    Ok(())
}

impl Estate {
    fn offer(&self, server: &Server, saved: super::Saved, parcel: &mut Parcel) -> Result<Offer> {
        let (effects, descriptors) = (&server.effects, &mut parcel.descriptors);
        let folder = server.state_folder()?;
        let state_folder = folder.is_some();
        descriptors.extend(folder.map(OwnedFd::from));
        descriptors.extend(self.control.as_ref().map(|(own, _)| own.try_clone()).transpose()?);
        descriptors.extend(self.metrics.as_ref().map(copy).transpose()?);
        let mut disks = Vec::new();
        for (name, backend) in effects.backends() {
            let own =
                backend.descriptors().into_iter().map(copy).collect::<io::Result<Vec<_>>>()?;
            if !own.is_empty() {
                let size_bytes = backend.info().size_bytes;
                disks.push(OpenDisk { name, size_bytes, descriptors: own.len() });
                descriptors.extend(own);
            }
        }
        let ports = effects.target.save_ports(THREAD_PATIENCE)?;
        descriptors.extend(ports.descriptors);
        parcel.bytes = ports.bytes;
        let text = |(asked, bound): (_, _)| (format!("{asked}"), format!("{bound}"));
        let offline = server.current().offline.keys().cloned().collect();
        Ok(Offer {
            saved,
            target: self.target.clone(),
            offline,
            ports: effects.open_addresses().into_iter().map(text).collect(),
            descriptors: descriptors.len() + connections(server, THREAD_PATIENCE)? + 512,
            state_folder,
            control: self.control.as_ref().map(|&(_, inode)| inode),
            metrics: self.metrics.is_some(),
            disks,
        })
    }
}

fn copy(descriptor: impl AsFd) -> io::Result<OwnedFd> {
    descriptor.as_fd().try_clone_to_owned()
}

fn connections(server: &Server, patience: Duration) -> Result<usize> {
    Ok(server.effects.target.statistics(patience)?.iter().map(|group| group.queues).sum())
}

/// Returns once the new process serves, with how many connections could not move.
fn pass_state(server: &Server, heir: &mut Heir) -> Result<usize> {
    let (target, open) = (&server.effects.target, connections(server, DRAIN_PATIENCE)?);
    let parcel = target.save(THREAD_PATIENCE)?;
    target.release(DRAIN_PATIENCE)?;
    let faults = server.effects.backends().into_iter().filter_map(|(name, backend)| {
        let shrunk = backend.info().fault? == longbus_block::Error::Shrunk;
        Some((name, if shrunk { Fault::Shrunk } else { Fault::SyncFailed }))
    });
    ensure!(!server.succession.stop_was_asked.load(Ordering::SeqCst), "the server is stopping");
    let moved = parcel.descriptors.len();
    let extra = CONFIRM_PATIENCE_PER_CONNECTION * moved.try_into().unwrap_or(u32::MAX);
    heir.channel.deadline = Some(Instant::now() + CONFIRM_PATIENCE + extra);
    match heir.ask(&Message::State { faults: faults.collect() }, parcel)? {
        Message::Confirmed => Ok(open.saturating_sub(moved)),
        _ => bail!("the new process answered out of turn"),
    }
}

/// The new process. Dropping this ends it.
struct Heir {
    child: Option<Child>,
    channel: Channel,
}

impl Heir {
    fn start(binary: &Path) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(binary);
        command.args(env::args_os().skip(1)).env(VARIABLE, "1").stdin(OwnedFd::from(theirs));
        let child = command.spawn().with_context(|| {
            format!("cannot start {binary:?}, which the server's user must see and be able to run")
        })?;
        Ok(Self { child: Some(child), channel: Channel::new(ours) })
    }

    /// After an error the new process can say nothing more, and so will never serve.
    fn ask(&mut self, message: &Message, parcel: Parcel) -> Result<Message> {
        let sent = self.channel.send(message, &parcel);
        let answer = sent.and_then(|()| self.channel.receive()).or_else(|error| {
            self.channel.stop_listening().expect("a connected socket can be shut");
            self.channel.receive().map_err(|_| error)
        });
        match answer {
            Ok((Message::Failed { reason }, _)) => bail!("the new process gave up: {reason}"),
            Ok((answer, _)) => Ok(answer),
            Err(error) => Err(self.explain(&error)),
        }
    }

    fn explain(&mut self, error: &io::Error) -> anyhow::Error {
        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return anyhow!("the new process did not answer in time");
        }
        // Its descriptors close a moment before its status can be had.
        let status = (0..1000).find_map(|_| {
            thread::sleep(Duration::from_millis(1));
            self.child.as_mut()?.try_wait().ok()?
        });
        match status {
            Some(status) => anyhow!("the new process ended ({status}); see the server's log"),
            None => anyhow!("the new process cannot be understood: {error}"),
        }
    }

    /// Closes what could not move, and returns what the new process then failed to open.
    fn finish(&mut self, server: &Server) -> Result<Vec<String>> {
        let (target, (done, closed)) = (server.effects.target.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || done.send(target.shutdown()))?;
        // Whatever is still open then goes with this process, and the new one tries once more.
        let _ = closed.recv_timeout(REOPEN_PATIENCE);
        self.channel.deadline = Some(Instant::now() + REOPEN_PATIENCE);
        match self.ask(&Message::Released, Parcel::default())? {
            Message::Serving { offline } => Ok(offline),
            _ => bail!("the new process answered out of turn"),
        }
    }

    fn is_alive(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }
}

impl Drop for Heir {
    fn drop(&mut self) {
        // One that is stuck in a disk dies only when that answers, so nobody waits for it here.
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = thread::Builder::new().spawn(move || child.wait());
        }
    }
}

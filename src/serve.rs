//! `longbus serve`: runs a target until it is told to stop.

mod banner;
mod ceph;
pub mod cpus;
pub mod effects;
mod flags;
pub mod handover;
mod mdns;
mod passthrough;
mod server;
pub mod state;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, ensure};
use longbus_target::Options;
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use self::effects::{Effects, Inherited};
use self::flags::Flags;
use self::handover::new::Predecessor;
use self::handover::old::Estate;
pub use self::server::{Current, Server};
use self::state::{Saved, Store};
use crate::config::file::{self, Loaded, TargetTable};
use crate::config::{Key, Model, Object};
use crate::monitor;
use crate::rpc::socket::{self, Socket};

/// Serve files, block devices or memory as NVMe disks.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file or block device, mem:SIZE, null:SIZE or rbd:POOL/IMAGE; then any of ,uuid=U
    /// ,block=512|4096 ,ro ,direct and for Ceph ,user=NAME ,keyring=FILE ,conf=FILE.
    /// Each becomes a namespace [default without --config or --state-dir: mem:1G]
    #[arg(value_name = "EXPORT")]
    exports: Vec<String>,
    /// Where to listen; can be repeated [default for exports: tcp://127.0.0.1:4420]
    #[arg(long, value_name = "URL")]
    listen: Vec<String>,
    /// What carries rdma:// listeners; auto is an adapter if one has the address, else the engine;
    /// frames is the engine on AF_XDP
    #[arg(long, value_name = "PROVIDER", value_parser = ["auto", "hardware", "engine", "frames"])]
    rdma_provider: Option<String>,
    /// The subsystem's name [default: derived from the first export's UUID]
    #[arg(long)]
    nqn: Option<String>,
    /// Admit only this host; can be repeated [default: any host]
    #[arg(long, value_name = "NQN")]
    allow_host: Vec<String>,
    /// Run one I/O thread on each of these CPUs, as in 0,2-3 [default: one for each CPU, up to 8]
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// Serve what this TOML file says, and read it again on SIGHUP
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep every change in this folder, and start from what it holds
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Take JSON-RPC calls on this Unix socket [default: $XDG_RUNTIME_DIR/longbus.sock]
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
    /// Serve Prometheus metrics over HTTP here, under /metrics
    #[arg(long, value_name = "ADDR:PORT")]
    metrics: Option<SocketAddr>,
    /// Announce the listeners by multicast DNS
    #[arg(long)]
    mdns: bool,
    /// Print what is served as one line of JSON
    #[arg(long)]
    json: bool,
}

/// How long an I/O thread may take to answer a question.
pub const THREAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(10);

/// Where the declaration comes from.
struct Source {
    flags: Flags,
    config: Option<PathBuf>,
    /// The process's settings, as they were at the start.
    target: TargetTable,
}

impl Source {
    fn options(&self, args: &Args) -> Result<Options> {
        let mut options = self.target.options()?;
        if let Some(list) = &args.cpus {
            options.cpus = cpus::parse(list)?;
        }
        Ok(options)
    }
}

/// A target that serves its hosts, and the sockets that it does not answer on yet.
pub struct Started {
    server: Server,
    source: Source,
    control: Option<Socket>,
    metrics: Option<TcpListener>,
}

pub fn run(args: &Args) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let mut hangups = Signals::new([SIGHUP]).context("cannot catch signals")?;
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGUSR1]).context("cannot catch signals")?;
    raise_descriptor_limit();
    let mut predecessor = Predecessor::find()?;
    let Started { server, source, control, metrics } = match &mut predecessor {
        Some(old) => old.take_over(args),
        None => start(args)?,
    };
    let (server, metrics) = (Arc::new(server), metrics.map(Arc::new));
    if let Some(listener) = &metrics {
        monitor::serve_metrics(listener.clone(), server.clone())?;
    }
    if let Some(control) = &control {
        control.serve(server.clone())?;
    }
    server.record_shrinkage()?;
    let shared = control.as_ref().map(Socket::share).transpose()?;
    let estate = Estate { target: source.target.clone(), control: shared, metrics };
    if let Some(old) = predecessor {
        old.see_off(&server, estate);
    } else {
        server.succession.allow(estate);
        warn_of_open_access(&server.current().model);
        banner::print(&server, source.flags.nqn.as_deref(), args.json);
        notify(NotifyState::Ready);
    }

    ceph::retry_silent_images(&server);
    let reloaded = server.clone();
    thread::spawn(move || {
        for _ in hangups.forever() {
            match reload(&reloaded, &source) {
                Ok(count) => tracing::info!("reloaded: {count} object(s) changed"),
                Err(error) => tracing::error!("not reloaded, and nothing changed: {error:#}"),
            }
            ceph::retry_silent_images(&reloaded);
        }
    });

    let first = signals.forever().next();
    // A disk that never answers would hold the flush up for ever, so a second signal ends it.
    thread::spawn(move || {
        // SIGUSR1 is how a process that was replaced passes a stop on. It does not count.
        first.into_iter().chain(signals.forever()).filter(|&signal| signal != SIGUSR1).nth(1);
        eprintln!("longbus: stopped before the disks were flushed");
        std::process::exit(1);
    });
    server.succession.forbid();
    tracing::info!("stopping: closing every connection and flushing every disk");
    notify(NotifyState::Stopping);
    drop(control);
    Ok(server.shutdown()?)
}

/// Tells the service manager, if there is one.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}

fn control_socket(args: &Args) -> Result<Option<Socket>> {
    let default = || {
        let socket = Socket::bind(&socket::default_path()?);
        socket.inspect_err(|error| tracing::warn!("{error:#}")).ok()
    };
    Ok(args.control.as_deref().map(Socket::bind).transpose()?.or_else(default))
}

fn start(args: &Args) -> Result<Started> {
    let store = args.state_dir.as_deref().map(Store::open).transpose()?;
    let control = control_socket(args)?;
    let saved = store.as_ref().map_or_else(Saved::default, |store| store.saved().clone());
    let flags = Flags::read(args, &saved.model)?;
    let is_flag = |one: &Object| flags.objects.iter().any(|flag| flag.key() == one.key());
    let from_file = |one: &Object| !is_flag(one) && !matches!(one, Object::Transport(_));
    let may_be_blank = !saved.declared.objects().any(from_file);
    let Loaded { model, target, .. } = load(args.config.as_ref(), may_be_blank)?;
    let declared = flags.add_to(model)?;
    // A declared port must open, as must everything on the command line.
    let ports = declared.objects().map(Object::key).filter(|key| matches!(key, Key::Listener(..)));
    let required: BTreeSet<_> = ports.chain(flags.objects.iter().map(Object::key)).collect();
    let is_silent = args.config.is_none() && flags.objects.is_empty();
    let declared = if is_silent { saved.declared.clone() } else { declared };
    let source = Source { flags, config: args.config.clone(), target };
    let effects =
        Effects::new(source.options(args)?, args.state_dir.clone(), Inherited::default())?;
    let server = Server::start(effects, store, &saved, declared, |key| required.contains(key))?;
    let metrics = args.metrics.or(source.target.metrics).map(monitor::bind_metrics).transpose()?;
    Ok(Started { server, source, control, metrics })
}

/// A blank file would remove every export, with its identifiers, and is seldom meant to.
fn load(path: Option<&PathBuf>, may_be_blank: bool) -> Result<Loaded> {
    let Some(path) = path else { return Ok(Loaded::default()) };
    let loaded = file::load(path)?;
    ensure!(
        may_be_blank || !loaded.is_blank,
        "{} is empty; to serve nothing, leave a comment in it",
        path.display()
    );
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(loaded)
}

fn reload(server: &Server, source: &Source) -> Result<usize> {
    let mut declared = None;
    if source.config.is_some() {
        let Loaded { model, target, .. } = load(source.config.as_ref(), false)?;
        ensure!(target == source.target, "[target] is read only at the start; restart to apply it");
        declared = Some(source.flags.add_to(model)?);
    }
    let changed = server.reload(declared)?;
    server.reread_keys();
    server.rescan_all();
    Ok(changed)
}

fn warn_of_open_access(model: &Model) {
    let open = model.subsystems().filter(|subsystem| subsystem.allow_any_host);
    let addresses: BTreeSet<_> =
        open.flat_map(|one| model.listeners(&one.nqn)).map(|one| &one.address).collect();
    for address in addresses.into_iter().filter(|at| !at.socket.ip().is_loopback()) {
        tracing::warn!(
            "any host that can reach {address} can read and write these disks; \
             name yours with --allow-host"
        );
    }
}

/// Locks `mutex`. A panic elsewhere is not passed on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each queue of each host is a socket, and the usual soft limit is 1,024 descriptors.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

//! `longbus serve`: runs a target until it is told to stop.

mod banner;
mod cpus;
mod export;

use anyhow::{Context, Result};
use longbus_target::{NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_wire::Address;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use uuid::Uuid;

use self::banner::{Banner, Served};
use self::export::Export;

/// Serve files, block devices or memory as NVMe disks.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file or block device, mem:SIZE or null:SIZE; then any of ,uuid=U ,block=512|4096 ,ro
    /// ,direct. Each becomes a namespace
    #[arg(value_name = "EXPORT", default_value = "mem:1G")]
    exports: Vec<String>,
    /// Where to listen; can be repeated
    #[arg(long, value_name = "URL", default_value = "tcp://127.0.0.1:4420")]
    listen: Vec<String>,
    /// The subsystem's name [default: derived from the first export's UUID]
    #[arg(long)]
    nqn: Option<String>,
    /// Admit only this host; can be repeated [default: any host]
    #[arg(long, value_name = "NQN")]
    allow_host: Vec<String>,
    /// Run one I/O thread on each of these CPUs, as in 0,2-3 [default: one for each CPU, up to 8]
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// Print what is served as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot catch signals")?;
    raise_descriptor_limit();
    let (target, banner) = start(args)?;
    banner.print(args.json);

    signals.forever().next();
    // A disk that never answers would hold the flush up for ever, so a second signal ends it.
    std::thread::spawn(move || {
        signals.forever().next();
        eprintln!("longbus: stopped before the disks were flushed");
        std::process::exit(1);
    });
    Ok(target.shutdown()?)
}

fn start(args: &Args) -> Result<(Target, Banner)> {
    let exports = args.exports.iter().map(|text| text.parse()).collect::<Result<Vec<Export>>>()?;
    let listen =
        args.listen.iter().map(|text| text.parse()).collect::<Result<Vec<Address>, _>>()?;
    let mut options = Options::default();
    options.cpus = args.cpus.as_deref().map(cpus::parse).transpose()?.unwrap_or_default();
    let disks = exports.iter().map(Export::open).collect::<Result<Vec<_>>>()?;
    let uuids: Vec<_> = exports
        .iter()
        .zip(&disks)
        .map(|(export, disk)| export.uuid.unwrap_or(disk.info().uuid))
        .collect();
    let nqn = args.nqn.clone().unwrap_or_else(|| default_nqn(uuids[0]));

    let target = Target::start(&options)?;
    let mut subsystem = SubsystemOptions::default();
    subsystem.allow_any_host = args.allow_host.is_empty();
    target.add_subsystem(&nqn, &subsystem)?;
    for host in &args.allow_host {
        target.add_host(&nqn, host)?;
    }
    let mut namespaces = Vec::new();
    for (disk, uuid) in disks.into_iter().zip(uuids) {
        let (info, mut options) = (disk.info(), NamespaceOptions::default());
        options.uuid = Some(uuid);
        namespaces.push(Served::new(target.add_namespace(&nqn, disk, &options)?, uuid, info));
    }
    target.register_transport(longbus_tcp::Tcp)?;
    let mut listeners = Vec::new();
    for address in &listen {
        if target.transports().iter().all(|(name, _)| *name != address.transport) {
            target.create_transport(&address.transport, &Value::Null)?;
        }
        let address = target.listen(address, &Value::Null)?;
        target.add_listener(&nqn, &address)?;
        if subsystem.allow_any_host && !address.socket.ip().is_loopback() {
            tracing::warn!(
                "any host that can reach {address} can read and write these disks; \
                 name yours with --allow-host"
            );
        }
        listeners.push(address);
    }
    Ok((target, Banner { nqn, namespaces, listeners, allowed_hosts: args.allow_host.clone() }))
}

/// A name that lasts as long as the disk's contents, and that no other server has.
fn default_nqn(disk: Uuid) -> String {
    format!("nqn.2014-08.org.nvmexpress:uuid:{}", Uuid::new_v5(&disk, b"subsystem"))
}

/// Each queue of each host is a socket, and the usual soft limit is 1,024 descriptors.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

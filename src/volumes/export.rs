//! Serving a volume, with the calls that make a subsystem, its hosts and its listeners.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use longbus_api::calls::{self, AddHost, AddListener, AddNamespace, AllowAnyHost, CreateSubsystem};
use longbus_api::calls::{CreateTransport, DeleteSubsystem, GetListeners, GetSnapshot};
use longbus_api::calls::{GetTransports, GetVolume, RemoveNamespace};
use longbus_api::pools::{Export, Volume};
use longbus_api::snapshot::{Snapshot, Subsystem};
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde::Serialize;

use super::{Session, volume};
use crate::monitor::status::printable;

const DEFAULT_LISTEN: &str = "tcp://127.0.0.1:4420";

/// Who may use a volume, and where.
#[derive(Debug, clap::Args)]
pub struct Access {
    /// Export it to this host; may be repeated
    #[arg(long, value_name = "NQN")]
    host: Vec<String>,
    /// Export it to every host that can reach it
    #[arg(long, conflicts_with = "host")]
    any_host: bool,
    /// Export it in this subsystem, which is made if need be [default: one of its own]
    #[arg(long)]
    nqn: Option<String>,
    /// Where hosts find the subsystem; may be repeated [default: for a new one, wherever the
    /// server listens without TLS, or else tcp://127.0.0.1:4420]
    #[arg(long, value_name = "URL")]
    listen: Vec<Address>,
}

impl Access {
    pub fn is_given(&self) -> Result<bool> {
        let is_given = !self.host.is_empty() || self.any_host || self.nqn.is_some();
        ensure!(is_given || self.listen.is_empty(), "--listen needs --host, --any-host or --nqn");
        Ok(is_given)
    }
}

#[derive(Serialize)]
pub struct Exported {
    #[serde(flatten)]
    volume: Volume,
    nqn: String,
    listeners: Vec<String>,
}

impl Exported {
    pub(super) fn report(&self, session: &Session) -> Result<()> {
        session.report(self, |Self { volume, nqn, listeners }| {
            let place = format!("  exported in {} on {}", printable(nqn), listeners.join(", "));
            format!("{}\n{place}", volume::line(volume))
        })
    }
}

fn own_nqn(volume: &Volume) -> String {
    format!("nqn.2014-08.org.nvmexpress:uuid:{}", volume.uuid)
}

fn subsystem<'a>(snapshot: &'a Snapshot, nqn: &str) -> Option<&'a Subsystem> {
    snapshot.subsystems.iter().find(|one| one.nqn == nqn)
}

pub(super) fn export(session: &Session, volume: Volume, access: &Access) -> Result<Exported> {
    let nqn = access.nqn.clone().unwrap_or_else(|| own_nqn(&volume));
    let before = session.call(&GetSnapshot {})?;
    let is_new = subsystem(&before, &nqn).is_none();
    if is_new {
        let admits = !access.host.is_empty() || access.any_host;
        ensure!(admits, "there is no subsystem {nqn:?}; give --host or --any-host to make it");
        session.call(&CreateSubsystem { nqn: nqn.clone(), ..CreateSubsystem::default() })?;
    }
    if let Err(error) = fill(session, &volume, access, &nqn, &before) {
        if is_new {
            // The first error is the one that matters.
            let _ = session.call(&DeleteSubsystem { nqn });
        }
        return Err(error);
    }
    let after = session.call(&GetSnapshot {})?;
    let listeners = subsystem(&after, &nqn).map(|it| it.listeners.clone()).unwrap_or_default();
    Ok(Exported { volume: session.call(&GetVolume { name: volume.path() })?, nqn, listeners })
}

/// Gives a subsystem the volume, and then the hosts and listeners that it lacks.
fn fill(
    session: &Session,
    volume: &Volume,
    access: &Access,
    nqn: &str,
    before: &Snapshot,
) -> Result<()> {
    let (old, none) = (subsystem(before, nqn), Subsystem::default());
    let namespace = calls::Namespace { bdev_name: volume.path(), ..Default::default() };
    let is_there = volume.exports.iter().any(|it| it.nqn == nqn);
    let added = (!is_there).then(|| session.call(&AddNamespace { nqn: nqn.into(), namespace }));
    let added = added.transpose()?;
    let addresses = match access.listen[..] {
        [] if old.is_none() => plain_addresses(session, before),
        _ => Ok(access.listen.iter().cloned().collect()),
    };
    let opened = addresses.and_then(|at| open(session, access, nqn, old.unwrap_or(&none), at));
    if let Some(nsid) = added.filter(|_| opened.is_err()) {
        let _ = session.call(&RemoveNamespace { nqn: nqn.into(), nsid });
    }
    opened
}

fn open(
    session: &Session,
    access: &Access,
    nqn: &str,
    old: &Subsystem,
    addresses: BTreeSet<Address>,
) -> Result<()> {
    for host in access.host.iter().filter(|host| !old.allowed_hosts.contains(host)) {
        session.call(&AddHost { nqn: nqn.into(), host: host.clone(), ..AddHost::default() })?;
    }
    for address in addresses.iter().filter(|it| !old.listeners.contains(&it.to_string())) {
        let trtype = address.transport.clone();
        let transports = session.call(&GetTransports::default())?;
        let mut names = transports.as_array().into_iter().flatten().map(|it| &it["trtype"]);
        if !names.any(|name| name.as_str().is_some_and(|it| it.eq_ignore_ascii_case(&trtype))) {
            session.call(&CreateTransport { trtype: trtype.clone(), ..Default::default() })?;
        }
        let listen_address = calls::Address {
            trtype,
            traddr: address.socket.ip().to_string(),
            trsvcid: Some(address.socket.port().to_string()),
            adrfam: None,
        };
        session.call(&AddListener { nqn: nqn.into(), listen_address, ..Default::default() })?;
    }
    if access.any_host {
        session.call(&AllowAnyHost { nqn: nqn.into(), allow_any_host: true })?;
    }
    Ok(())
}

/// Where the server listens without TLS, or else the default.
fn plain_addresses(session: &Session, snapshot: &Snapshot) -> Result<BTreeSet<Address>> {
    let mut urls = BTreeSet::new();
    let discovery = session.call(&GetListeners { nqn: DISCOVERY_NQN.into() })?;
    for listener in discovery.as_array().into_iter().flatten() {
        let at: calls::Address = serde_json::from_value(listener["address"].clone())?;
        let ip = if at.traddr.contains(':') { format!("[{}]", at.traddr) } else { at.traddr };
        urls.insert(format!(
            "{}://{ip}:{}",
            at.trtype.to_lowercase(),
            at.trsvcid.unwrap_or_default()
        ));
    }
    urls.extend(snapshot.subsystems.iter().flat_map(|it| &it.listeners).cloned());
    for (url, _) in snapshot.subsystems.iter().flat_map(|it| &it.paths).filter(|it| it.1.tls) {
        urls.remove(url);
    }
    urls.extend(urls.is_empty().then(|| DEFAULT_LISTEN.to_owned()));
    Ok(urls.iter().map(|url| url.parse()).collect::<Result<_, _>>()?)
}

/// Removes its namespaces, and the subsystem that was made for it if that has no other.
pub(super) fn unexport(session: &Session, name: String) -> Result<Volume> {
    let mut volume = session.call(&GetVolume { name })?;
    for Export { nqn, nsid } in std::mem::take(&mut volume.exports) {
        session.call(&RemoveNamespace { nqn, nsid })?;
    }
    let nqn = own_nqn(&volume);
    if subsystem(&session.call(&GetSnapshot {})?, &nqn).is_some_and(|it| it.namespaces.is_empty()) {
        session.call(&DeleteSubsystem { nqn })?;
    }
    Ok(volume)
}

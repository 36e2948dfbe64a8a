//! `longbus status`: what a running server serves, and to whom.

use std::fmt::{self, Display, Formatter};
use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use longbus_api::pools::Pool;
use longbus_api::snapshot::{Controller, Host, Io, Namespace, Path, Snapshot, Subsystem, Trouble};

use super::client::Control;
use crate::size;

/// Show what a running server serves, and to whom
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    control: Control,
    /// Print one JSON document, with every counter
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let snapshot = args.control.snapshot()?;
    let text = match args.json {
        true => serde_json::to_string(&snapshot)? + "\n",
        false => Shown(&snapshot).to_string(),
    };
    print(&text).map(drop)
}

/// Returns whether anybody still reads the output.
pub fn print(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

/// `text` with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

/// A pool's space, or why it is offline.
pub fn pool_line(pool: &Pool) -> String {
    let name = printable(&pool.name);
    if let Some(reason) = &pool.offline {
        return format!("pool {name}: OFFLINE: {}", printable(reason));
    }
    let bytes = [pool.used_bytes, pool.reserved_bytes, pool.free_bytes, pool.promised_bytes];
    let [used, reserved, free, promised] = bytes.map(size::display);
    let reserved =
        if pool.reserved_bytes > 0 { format!(", {reserved} reserved") } else { String::new() };
    let warning = if pool.nearly_full { ", NEARLY FULL" } else { "" };
    format!("pool {name}: {used} used{reserved}, {free} free, {promised} promised{warning}")
}

/// A part of a snapshot, as people read it.
struct Shown<'a, T>(&'a T);

impl Display for Shown<'_, Snapshot> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Snapshot { pid, version, subsystems, pools, offline, alarms, .. } = self.0;
        writeln!(f, "longbus {version}, process {pid}, {} subsystem(s)", subsystems.len())?;
        subsystems.iter().try_for_each(|subsystem| write!(f, "\n{}", Shown(subsystem)))?;
        if !pools.is_empty() {
            writeln!(f)?;
        }
        pools.iter().try_for_each(|pool| writeln!(f, "{}", pool_line(pool)))?;
        for (heading, troubles) in [("Offline", offline), ("ALARM", alarms)] {
            if !troubles.is_empty() {
                writeln!(f, "\n{heading}:")?;
            }
            for Trouble { object, reason, .. } in troubles {
                writeln!(f, "  {object}: {}", printable(reason))?;
            }
        }
        Ok(())
    }
}

impl Display for Shown<'_, Subsystem> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list = |names: &[String], none: &str| match names {
            [] => none.to_owned(),
            _ => printable(&names.join(", ")),
        };
        writeln!(f, "{}", printable(&self.0.nqn))?;
        let listeners = self.0.listeners.iter().map(|url| match self.0.paths.get(url) {
            Some(path) => format!("{url} ({})", Shown(path)),
            None => url.clone(),
        });
        writeln!(f, "  listening on {}", list(&Vec::from_iter(listeners), "no address"))?;
        match self.0.allow_any_host {
            true => writeln!(f, "  admits any host")?,
            false => writeln!(f, "  admits {}", list(&self.0.allowed_hosts, "no host"))?,
        }
        self.0.namespaces.iter().try_for_each(|namespace| Shown(namespace).fmt(f))?;
        let mut connected = self.0.hosts.iter().filter(|host| !host.controllers.is_empty());
        connected.try_for_each(|host| Shown(host).fmt(f))
    }
}

impl Display for Shown<'_, Path> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Path { tls, ana_state, ana_groups } = self.0;
        let mut notes = Vec::from_iter(tls.then(|| "TLS".to_owned()));
        notes.extend(ana_state.iter().map(|state| format!("ANA {state}")));
        notes.extend(ana_groups.iter().map(|(id, state)| format!("group {id} {state}")));
        f.write_str(&notes.join("; "))
    }
}

impl Display for Shown<'_, Namespace> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  namespace {}: {}, ", self.0.nsid, printable(&self.0.disk))?;
        if let Some(reason) = &self.0.offline {
            return writeln!(f, "OFFLINE: {}", printable(reason));
        }
        write!(f, "{} in {}-byte blocks", size::display(self.0.size_bytes), self.0.block_bytes)?;
        if self.0.read_only {
            write!(f, ", read-only")?;
        }
        self.0.limits.iter().try_for_each(|(key, most)| write!(f, ", {key} {most}"))?;
        writeln!(f, "\n    {}", Shown(&self.0.io))
    }
}

impl Display for Shown<'_, Host> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  host {:?}", self.0.nqn)?;
        for Controller { id, peer, listener, io_queues } in &self.0.controllers {
            writeln!(
                f,
                "    controller {id}: from {peer} to {listener}, {io_queues} I/O queue(s)"
            )?;
        }
        writeln!(f, "    {}", Shown(&self.0.io))
    }
}

impl Display for Shown<'_, Io> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Io { read, write, errors, .. } = self.0;
        let [bytes_read, written] = [read.bytes, write.bytes].map(size::display);
        let (reads, writes) = (read.count, write.count);
        write!(f, "{reads} reads ({bytes_read}), {writes} writes ({written}), {errors} errors")
    }
}

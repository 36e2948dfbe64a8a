//! `longbus status`: what a running server serves, and to whom.

use std::fmt::{self, Display, Formatter};
use std::io::{self, ErrorKind, Write};

use anyhow::Result;

use super::client::Control;
use super::snapshot::{Controller, Host, Io, Namespace, Offline, Snapshot, Subsystem};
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
        false => snapshot.to_string(),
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

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { pid, version, subsystems, offline, .. } = self;
        writeln!(f, "longbus {version}, process {pid}, {} subsystem(s)", subsystems.len())?;
        subsystems.iter().try_for_each(|subsystem| write!(f, "\n{subsystem}"))?;
        if !offline.is_empty() {
            writeln!(f, "\nOffline:")?;
        }
        offline.iter().try_for_each(|Offline { object, reason }| {
            writeln!(f, "  {object}: {}", printable(reason))
        })
    }
}

impl Display for Subsystem {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list = |names: &[String], none: &str| match names {
            [] => none.to_owned(),
            _ => printable(&names.join(", ")),
        };
        writeln!(f, "{}", printable(&self.nqn))?;
        writeln!(f, "  listening on {}", list(&self.listeners, "no address"))?;
        match self.allow_any_host {
            true => writeln!(f, "  admits any host")?,
            false => writeln!(f, "  admits {}", list(&self.allowed_hosts, "no host"))?,
        }
        self.namespaces.iter().try_for_each(|namespace| namespace.fmt(f))?;
        let mut connected = self.hosts.iter().filter(|host| !host.controllers.is_empty());
        connected.try_for_each(|host| host.fmt(f))
    }
}

impl Display for Namespace {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  namespace {}: {}, ", self.nsid, printable(&self.disk))?;
        if let Some(reason) = &self.offline {
            return writeln!(f, "OFFLINE: {}", printable(reason));
        }
        write!(f, "{} in {}-byte blocks", size::display(self.size_bytes), self.block_bytes)?;
        if self.read_only {
            write!(f, ", read-only")?;
        }
        self.limits.iter().try_for_each(|(key, most)| write!(f, ", {key} {most}"))?;
        writeln!(f, "\n    {}", self.io)
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  host {:?}", self.nqn)?;
        for Controller { id, peer, listener, io_queues } in &self.controllers {
            writeln!(
                f,
                "    controller {id}: from {peer} to {listener}, {io_queues} I/O queue(s)"
            )?;
        }
        writeln!(f, "    {}", self.io)
    }
}

impl Display for Io {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { read, write, errors, .. } = self;
        let [bytes_read, written] = [read.bytes, write.bytes].map(size::display);
        let (reads, writes) = (read.count, write.count);
        write!(f, "{reads} reads ({bytes_read}), {writes} writes ({written}), {errors} errors")
    }
}

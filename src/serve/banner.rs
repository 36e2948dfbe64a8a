//! What `serve` says when it is ready.

use std::fmt::Write as _;
use std::io::Write as _;

use longbus_block::Info;
use longbus_wire::Address;
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use crate::size;

pub struct Banner {
    pub nqn: String,
    pub namespaces: Vec<Served>,
    pub listeners: Vec<Address>,
    /// Empty if any host is admitted.
    pub allowed_hosts: Vec<String>,
}

#[derive(Serialize)]
pub struct Served {
    nsid: u32,
    disk: String,
    uuid: Uuid,
    size_bytes: u64,
    block_bytes: u32,
    read_only: bool,
}

impl Served {
    pub fn new(nsid: u32, uuid: Uuid, info: Info) -> Self {
        let Info { description: disk, size_bytes, block_bytes, read_only, .. } = info;
        Self { nsid, disk, uuid, size_bytes, block_bytes, read_only }
    }
}

impl Banner {
    pub fn print(&self, json: bool) {
        let text = if json { self.json() } else { self.text() };
        // The disks are served whether or not anybody reads this.
        let _ = writeln!(std::io::stdout(), "{text}");
    }

    fn json(&self) -> String {
        let Self { nqn, namespaces, allowed_hosts, .. } = self;
        let listeners: Vec<_> = self.listeners.iter().map(Address::to_string).collect();
        json!({ "nqn": nqn, "namespaces": namespaces, "listeners": listeners, "allowed_hosts": allowed_hosts })
            .to_string()
    }

    fn text(&self) -> String {
        let mut text = format!("Serving {}\n", self.nqn);
        for Served { nsid, disk, uuid, size_bytes, block_bytes, read_only } in &self.namespaces {
            let (disk, size) = (disk.escape_debug(), size::display(*size_bytes));
            let access = if *read_only { ", read-only" } else { "" };
            let _ = writeln!(
                text,
                "  namespace {nsid}: {disk}, {size} in {block_bytes}-byte blocks{access}, UUID {uuid}"
            );
        }
        for address in &self.listeners {
            let _ = writeln!(text, "  listening on {address}");
        }
        text.push_str("On a Linux host:");
        for address in &self.listeners {
            let (transport, socket) = (&address.transport, address.socket);
            let ip = match socket.ip() {
                ip if ip.is_unspecified() => {
                    quoted(&rustix::system::uname().nodename().to_string_lossy())
                }
                ip => ip.to_string(),
            };
            let (port, nqn) = (socket.port(), quoted(&self.nqn));
            let _ = write!(
                text,
                "\n  sudo modprobe nvme-{transport} && sudo nvme connect -t {transport} -a {ip} -s {port} -n {nqn}"
            );
        }
        text
    }
}

/// `word` as a shell takes it.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

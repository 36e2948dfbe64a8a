//! The target that `perf` measures when it is given none.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use longbus_block::MemoryDisk;
use longbus_target::{NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_wire::Address;
use serde_json::Value;

pub const NQN: &str = "nqn.2026-12.local.longbus:perf";
/// Too large for a CPU's caches, yet quick to fill.
pub const DISK_BYTES: u64 = 256 << 20;

/// Serves a memory disk on a free loopback port, to one host.
pub fn start(host_nqn: &str) -> Result<(Target, Address)> {
    let target = Target::start(&Options::default())?;
    let mut subsystem = SubsystemOptions::default();
    subsystem.allow_any_host = false;
    target.add_subsystem(NQN, &subsystem)?;
    target.add_host(NQN, host_nqn)?;
    let disk = Arc::new(MemoryDisk::new(DISK_BYTES, 512)?);
    target.add_namespace(NQN, disk, &NamespaceOptions::default())?;
    target.register_transport(longbus_tcp::Tcp)?;
    target.create_transport("tcp", &Value::Null)?;
    let address =
        target.listen(&Address::new("tcp", (Ipv4Addr::LOCALHOST, 0).into()), &Value::Null)?;
    target.add_listener(NQN, &address)?;
    Ok((target, address))
}

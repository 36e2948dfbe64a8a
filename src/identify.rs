//! `longbus identify`: what a subsystem says of itself and its namespaces.

use anyhow::{Context, Result};
use longbus_host::Controller;
use longbus_wire::text;
use serde::Serialize;
use uuid::Uuid;

use crate::remote::{self, HostArgs, Remote};
use crate::size;

/// The bits of ONCS, in order.
const OPTIONAL_COMMANDS: [&str; 9] = [
    "compare",
    "write-uncorrectable",
    "dataset-management",
    "write-zeroes",
    "save-features",
    "reservations",
    "timestamp",
    "verify",
    "copy",
];
const DISCOVERY_CONTROLLER: u8 = 2;

/// Describe a subsystem and its namespaces
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The subsystem. The NQN may be left out if the target has only one
    #[arg(value_name = "URL/NQN", default_value = "tcp://127.0.0.1:4420")]
    remote: Remote,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: HostArgs,
}

#[derive(Serialize)]
struct Subsystem {
    nqn: String,
    model: String,
    serial: String,
    firmware: String,
    version: String,
    controller_id: u16,
    max_transfer_bytes: Option<u32>,
    in_capsule_bytes: u32,
    max_depth: u16,
    volatile_write_cache: bool,
    optional_commands: Vec<&'static str>,
    namespaces: Vec<Namespace>,
}

#[derive(Serialize)]
struct Namespace {
    id: u32,
    size_bytes: u64,
    block_bytes: u32,
    metadata_bytes: u16,
    read_only: bool,
    uuid: Option<Uuid>,
    nguid: Option<String>,
    eui64: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let options = args.host.options();
    let nqn = args.remote.resolve(&options)?;
    let controller = remote::connect(&args.remote.address, &nqn, &options)?;
    let subsystem = subsystem(&controller)?;
    controller.shutdown().context("cannot shut the controller down")?;
    remote::print(args.json, &subsystem, describe)
}

fn subsystem(controller: &Controller) -> Result<Subsystem> {
    let identity = controller.identity();
    let ids = match identity.cntrltype {
        DISCOVERY_CONTROLLER => Vec::new(),
        _ => controller.namespace_ids().context("cannot list the namespaces")?,
    };
    let [patch, minor, low, high] = identity.ver.to_bytes();
    let commands =
        (0..).zip(OPTIONAL_COMMANDS).filter(|(bit, _)| identity.oncs.get() >> bit & 1 != 0);
    Ok(Subsystem {
        nqn: text::read(&identity.subnqn).into(),
        model: text::read(&identity.mn).into(),
        serial: text::read(&identity.sn).into(),
        firmware: text::read(&identity.fr).into(),
        version: format!("{}.{minor}.{patch}", u16::from_le_bytes([low, high])),
        controller_id: controller.id(),
        max_transfer_bytes: (identity.mdts != 0).then(|| controller.max_transfer_bytes()),
        in_capsule_bytes: controller.in_capsule_bytes(),
        max_depth: controller.max_depth(),
        volatile_write_cache: identity.vwc & 1 != 0,
        optional_commands: commands.map(|(_, name)| name).collect(),
        namespaces: ids.into_iter().map(|id| namespace(controller, id)).collect::<Result<_>>()?,
    })
}

fn namespace(controller: &Controller, id: u32) -> Result<Namespace> {
    let found =
        controller.namespace(id).with_context(|| format!("cannot identify namespace {id}"))?;
    Ok(Namespace {
        id,
        size_bytes: found.size_bytes(),
        block_bytes: found.block_bytes,
        metadata_bytes: found.metadata_bytes,
        read_only: found.read_only,
        uuid: found.uuid.map(Uuid::from_bytes),
        nguid: found.nguid.map(|nguid| format!("{:032x}", u128::from_be_bytes(nguid))),
        eui64: found.eui64.map(|eui64| format!("{:016x}", u64::from_be_bytes(eui64))),
    })
}

fn describe(subsystem: &Subsystem) -> String {
    let bytes = |len: u32| size::display(len.into());
    let mut rows = [
        ("Subsystem", subsystem.nqn.clone()),
        ("Model", subsystem.model.clone()),
        ("Serial", subsystem.serial.clone()),
        ("Firmware", subsystem.firmware.clone()),
        ("NVMe version", subsystem.version.clone()),
        ("Controller", subsystem.controller_id.to_string()),
        ("Largest transfer", subsystem.max_transfer_bytes.map_or("no limit".into(), bytes)),
        ("In-capsule data", bytes(subsystem.in_capsule_bytes)),
        ("Queue depth", subsystem.max_depth.to_string()),
        ("Write cache", if subsystem.volatile_write_cache { "volatile" } else { "none" }.into()),
        ("Optional commands", subsystem.optional_commands.join(", ")),
    ]
    .map(|(name, value)| row(name, &value))
    .concat();
    for namespace in &subsystem.namespaces {
        let mut summary = size::display(namespace.size_bytes);
        summary += &format!(" in blocks of {}", bytes(namespace.block_bytes));
        if namespace.metadata_bytes != 0 {
            summary += &format!(" with {} B of metadata", namespace.metadata_bytes);
        }
        if namespace.read_only {
            summary += ", read-only";
        }
        rows += "\n";
        rows += &row(&format!("Namespace {}", namespace.id), &summary);
        let uuid = namespace.uuid.map(String::from);
        let names =
            [("  UUID", &uuid), ("  NGUID", &namespace.nguid), ("  EUI-64", &namespace.eui64)];
        rows.extend(names.iter().filter_map(|(name, value)| Some(row(name, value.as_ref()?))));
    }
    rows
}

fn row(name: &str, value: &str) -> String {
    format!("{name:18} {}\n", if value.is_empty() { "-" } else { value }.escape_debug())
}

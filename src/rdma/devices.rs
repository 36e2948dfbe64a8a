//! `longbus rdma devices`.

use std::io::{self, Write};
use std::net::IpAddr;

use anyhow::Context;
use longbus_verbs::{Device, GidKind, LinkLayer, Options, PortState, Provider};
use serde::Serialize;

use super::link::provider_name;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    devices: Vec<Row>,
    /// Why libibverbs, or the engine on some address, cannot be used.
    unavailable: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    provider: &'static str,
    port: u8,
    state: &'static str,
    link: &'static str,
    mtu: usize,
    addresses: Vec<IpAddr>,
}

impl Row {
    fn new(device: &Device) -> longbus_verbs::Result<Self> {
        let port = device.port()?;
        let usable = port.gids.iter().filter(|entry| entry.kind != GidKind::RoceV1);
        Ok(Self {
            name: device.attributes().name.clone(),
            provider: provider_name(device.attributes().provider),
            port: device.port_number(),
            state: match port.state {
                PortState::Active => "active",
                PortState::Initializing => "init",
                _ => "down",
            },
            link: if port.link_layer == LinkLayer::InfiniBand { "infiniband" } else { "ethernet" },
            mtu: port.active_mtu.bytes(),
            addresses: usable.map(|entry| entry.gid.to_ip()).collect(),
        })
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut report = Report::default();
    match Device::hardware() {
        Ok(devices) => report.devices = devices.iter().map(Row::new).collect::<Result<_, _>>()?,
        Err(error) => report.unavailable.push(format!("hardware: {error}")),
    }
    let mut options = Options::default();
    options.provider = Some(Provider::Engine);
    for interface in if_addrs::get_if_addrs().context("cannot list the network interfaces")? {
        let address = interface.ip();
        // Every interface has such an address, which reaches no further than its link.
        if address.is_ipv6() && interface.is_link_local() {
            continue;
        }
        if report.devices.iter().all(|row| !row.addresses.contains(&address)) {
            match Device::open(address, &options).and_then(|device| Row::new(&device)) {
                Ok(row) => report.devices.push(Row { name: interface.name, ..row }),
                Err(error) => report.unavailable.push(format!("engine on {address}: {error}")),
            }
        }
    }

    let mut out = io::stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&report)?)?);
    }
    writeln!(out, "DEVICE          PROVIDER  PORT  STATE   LINK         MTU  ADDRESSES")?;
    for Row { name, provider, port, state, link, mtu, addresses } in &report.devices {
        let addresses = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
        writeln!(out, "{name:15} {provider:9} {port:4}  {state:7} {link:11} {mtu:4}  {addresses}")?;
    }
    report.unavailable.iter().for_each(|line| eprintln!("{line}"));
    Ok(())
}

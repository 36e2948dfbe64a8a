//! `longbus frames`: raw Ethernet frames, past the kernel's network stack.

mod pcap;
mod ping;
mod send;
mod sink;
mod station;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use longbus_vi::{Domain, Filter, Mac, Mode, Protocol, UdpHeaders};
use serde_json::Value;

/// The port that datagrams come from, unless another is given.
const SOURCE_PORT: u16 = 49152;
const NUMBER_BYTES: usize = 16;

/// Receive, send and time raw Ethernet frames on AF_XDP.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Sink(sink::Args),
    Send(send::Args),
    Ping(ping::Args),
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Sink(args) => sink::run(&args),
        Command::Send(args) => send::run(&args),
        Command::Ping(args) => ping::run(&args),
    }
}

/// What every subcommand takes.
#[derive(Debug, clap::Args)]
struct Link {
    /// The network interface.
    #[arg(value_name = "IFACE")]
    interface: String,
    /// zero-copy, native, generic or packet [default: the best that works].
    #[arg(long)]
    mode: Option<Mode>,
    /// Poll without ever sleeping: lower latency, for a whole core.
    #[arg(long)]
    spin: bool,
    /// Print the result as one JSON document.
    #[arg(long)]
    json: bool,
}

impl Link {
    fn report(&self, document: &Value, text: &str) {
        if self.json { println!("{document}") } else { println!("{text}") }
    }
}

/// The UDP datagrams that `send` and `ping` make.
#[derive(Debug, clap::Args)]
#[group(id = "datagram")]
struct Datagram {
    /// Their destination [default: 255.255.255.255:9].
    #[arg(long, value_name = "ADDR:PORT")]
    to: Option<SocketAddr>,
    /// Their source [default: the address that the kernel would use, port 49152].
    #[arg(long, value_name = "ADDR:PORT")]
    from: Option<SocketAddr>,
    /// Instead of --to and --from: the udp filter of the sink that they are for.
    #[arg(long, conflicts_with_all = ["to", "from"])]
    filter: Option<Filter>,
    /// Their destination MAC address.
    #[arg(long, default_value_t = Mac::BROADCAST)]
    mac: Mac,
    /// Tag them for this VLAN.
    #[arg(long, value_name = "ID")]
    vlan: Option<u16>,
    /// The length of each frame, without its check sequence [default: 64, or 84 for IPv6].
    #[arg(long, value_name = "BYTES")]
    size: Option<usize>,
}

impl Datagram {
    /// The headers, and the first frame. [`number`] makes the others of it.
    fn template(&self, domain: &Domain) -> Result<(UdpHeaders, Vec<u8>)> {
        let (to, from) = match self.filter {
            None => (self.to.unwrap_or(([255; 4], 9).into()), self.from),
            Some(Filter::Local(Protocol::Udp, local)) => (local, None),
            Some(Filter::Flow { protocol: Protocol::Udp, local, remote }) => (local, Some(remote)),
            Some(other) => anyhow::bail!("only a udp filter gives a destination, not {other}"),
        };
        let from = from.unwrap_or_else(|| (source_for(to), SOURCE_PORT).into());
        let headers =
            UdpHeaders::new((domain.mac(), from), (self.mac, to))?.with_vlan(self.vlan)?;
        let least = headers.bytes() + NUMBER_BYTES;
        let most = domain.mtu() + if self.vlan.is_some() { 18 } else { 14 };
        let size = self.size.unwrap_or(if to.is_ipv4() { 64 } else { 84 });
        ensure!((least..=most).contains(&size), "--size must be from {least} to {most} here");
        let mut frame = vec![0; size];
        number(&mut frame[headers.bytes()..], 0);
        headers.write(&mut frame);
        Ok((headers, frame))
    }
}

/// The kernel's choice of source address, or the unspecified one if it has no route.
fn source_for(to: SocketAddr) -> IpAddr {
    let any = if to.is_ipv4() { IpAddr::from([0u8; 4]) } else { [0u8; 16].into() };
    // Connecting a UDP socket sends nothing.
    let chosen = UdpSocket::bind((any, 0)).and_then(|socket| {
        socket.connect(to)?;
        socket.local_addr()
    });
    chosen.map_or(any, |address| address.ip())
}

/// Starts a payload with `sequence` and its complement, whose sum leaves the checksum as it is.
fn number(payload: &mut [u8], sequence: u64) {
    payload[..NUMBER_BYTES]
        .copy_from_slice([sequence, !sequence].map(u64::to_be_bytes).as_flattened());
}

fn seconds(text: &str) -> Result<Duration> {
    Duration::try_from_secs_f64(text.parse()?).context("not a length of time")
}

/// Frames a second, or 0 if no time has passed.
fn rate(frames: u64, elapsed: Duration) -> f64 {
    if elapsed.is_zero() { 0.0 } else { (frames as f64 / elapsed.as_secs_f64()).round() }
}

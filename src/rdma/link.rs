//! What `ping` and `bench` have in common: their flags, and one RC connection.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::ValueEnum;
use longbus_verbs::{
    Completion, CompletionQueue, Connection, ConnectionRequest, Device, Domain, EngineLink, Error,
    Filter, Listener, Options, Parameters, Payload, Progress, Provider, QueuePair, RemoteSlice,
    Transport,
};
use rustix::event::{PollFd, PollFlags, Timespec};

/// The longest wait for any one step of the peer.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Endpoint {
    /// The server to connect to
    #[arg(value_name = "ADDR:PORT", required_unless_present = "listen")]
    pub server: Option<SocketAddr>,
    /// Be the server, for one client after another
    #[arg(long, value_name = "ADDR:PORT", conflicts_with_all = ["server", "source"])]
    listen: Option<SocketAddr>,
    /// Have the server exit after this many clients
    #[arg(long, value_name = "N", conflicts_with = "server")]
    clients: Option<u64>,
    /// The client's own address [default: by the routing table; on loopback a free 127.x]
    #[arg(long, value_name = "ADDR")]
    source: Option<IpAddr>,
    /// What carries the traffic; auto is hardware that owns the address, else the engine
    #[arg(long, value_enum, default_value = "auto")]
    provider: Choice,
    /// The IP traffic class (DSCP and ECN) of both directions
    #[arg(long, value_name = "0-255", default_value_t = 0, conflicts_with = "listen")]
    traffic_class: u8,
    /// Have the engine use neither GSO nor GRO
    #[arg(long)]
    no_offload: bool,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Choice {
    Auto,
    Hardware,
    Engine,
    /// The engine, on AF_XDP
    Frames,
}

pub fn provider_name(provider: Provider) -> &'static str {
    if provider == Provider::Engine { "engine" } else { "hardware" }
}

impl Endpoint {
    fn options(&self, progress: Progress) -> Options {
        let mut options = Options::default();
        options.provider = match self.provider {
            Choice::Auto => None,
            Choice::Hardware => Some(Provider::Hardware),
            Choice::Engine | Choice::Frames => Some(Provider::Engine),
        };
        if let Choice::Frames = self.provider {
            options.engine.link = EngineLink::Frames;
        }
        options.source = self.source;
        options.traffic_class = self.traffic_class;
        options.engine.progress = progress;
        options.engine.offload = !self.no_offload;
        options
    }

    /// A domain on the device that reaches `server`.
    pub fn domain(&self, server: SocketAddr, progress: Progress) -> anyhow::Result<Domain> {
        let device = Device::towards(server.ip(), &self.options(progress))
            .with_context(|| format!("cannot open a device that reaches {}", server.ip()))?;
        Ok(Domain::new(&device)?)
    }

    /// Gives each client to `serve`, which describes what it did. A client's failure is reported,
    /// and ends only that client.
    pub fn serve(
        &self,
        progress: Progress,
        serve: impl Fn(ConnectionRequest) -> anyhow::Result<String>,
    ) -> anyhow::Result<()> {
        let address = self.listen.context("give a server, or --listen")?;
        let listener = Listener::bind(address, Transport::Rc, &self.options(progress))
            .with_context(|| format!("cannot listen on {address}"))?;
        let provider = provider_name(listener.provider());
        eprintln!("listening on {} ({provider})", listener.local_address());
        let mut clients = 0;
        let mut failed = 0;
        while self.clients.is_none_or(|limit| clients < limit) {
            let request = listener.get_request(Duration::MAX).wait()?;
            let peer = request.peer_address();
            clients += 1;
            match serve(request) {
                Ok(summary) => eprintln!("{peer}: {summary}"),
                Err(error) => {
                    failed += 1;
                    eprintln!("{peer}: {error:#}");
                }
            }
        }
        if self.json {
            writeln!(
                io::stdout(),
                "{}",
                serde_json::json!({ "clients": clients, "failed": failed })
            )?;
        }
        anyhow::ensure!(failed == 0, "{failed} of {clients} clients failed");
        Ok(())
    }
}

/// A connected queue pair.
pub struct Link<P> {
    pub connection: Connection,
    pub pair: QueuePair,
    pub queue: CompletionQueue<P>,
}

impl<P: Payload> Link<P> {
    pub fn connect(
        server: SocketAddr,
        pair: QueuePair,
        queue: CompletionQueue<P>,
        parameters: &Parameters,
    ) -> anyhow::Result<Self> {
        let steps = || {
            let device = pair.domain().device();
            let address = device.resolve_address(server, Transport::Rc, TIMEOUT)?.wait()?;
            address.resolve_route(TIMEOUT)?.wait()?.connect(&pair, parameters, TIMEOUT)?.wait()
        };
        let connection = steps().with_context(|| format!("cannot connect to {server}"))?;
        Ok(Self { connection, pair, queue })
    }

    pub fn accept(
        request: ConnectionRequest,
        pair: QueuePair,
        queue: CompletionQueue<P>,
        parameters: &Parameters,
    ) -> anyhow::Result<Self> {
        let connection = request.accept(&pair, parameters, TIMEOUT)?.wait()?;
        Ok(Self { connection, pair, queue })
    }

    /// Appends at least one completion, or returns false once the peer has disconnected.
    pub fn wait(
        &mut self,
        into: &mut Vec<Completion<P>>,
        spin: bool,
        timeout: Duration,
    ) -> anyhow::Result<bool> {
        /// So many empty polls take far longer than a look at the clock and the connection.
        const SPINS: usize = 1024;
        let mut end = None;
        loop {
            for _ in 0..if spin { SPINS } else { 1 } {
                if self.queue.poll(into)? > 0 {
                    return Ok(true);
                }
            }
            if self.connection.try_event().is_some() {
                return Ok(false);
            }
            let now = Instant::now();
            let end = *end.get_or_insert(now + timeout);
            if now >= end {
                bail!("the peer was silent for {} s", timeout.as_secs());
            }
            if !spin && self.queue.arm(Filter::Any)? {
                let deadlines = [self.queue.deadline(), self.connection.deadline()];
                let until = deadlines.into_iter().flatten().fold(end, Instant::min);
                let left = Timespec::try_from(until.saturating_duration_since(now))?;
                let queue = &self.queue;
                let connection = &self.connection;
                let mut fds =
                    [PollFd::new(queue, PollFlags::IN), PollFd::new(connection, PollFlags::IN)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&left)))?;
            }
        }
    }

    pub fn close(self) -> anyhow::Result<()> {
        match self.connection.disconnect(DISCONNECT_TIMEOUT)?.wait() {
            // The work is done, whether or not the peer answers.
            Ok(()) | Err(Error::TimedOut) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// The length of a slice's description.
pub const SLICE_BYTES: usize = 16;

/// Describes a slice as rping does: address, key and length, big-endian.
pub fn encode(slice: RemoteSlice) -> anyhow::Result<[u8; SLICE_BYTES]> {
    let address = u128::from(slice.address);
    let key = u128::from(slice.key);
    Ok((address << 64 | key << 32 | u128::from(u32::try_from(slice.len)?)).to_be_bytes())
}

pub fn decode(bytes: &[u8]) -> Option<RemoteSlice> {
    let (address, rest) = bytes.split_first_chunk()?;
    let (key, rest) = rest.split_first_chunk()?;
    let len = u32::from_be_bytes(*rest.first_chunk()?) as usize;
    Some(RemoteSlice { address: u64::from_be_bytes(*address), len, key: u32::from_be_bytes(*key) })
}

/// Reads a size from 1 to `MOST` bytes.
pub fn size_up_to<const MOST: usize>(text: &str) -> Result<usize, String> {
    let size = usize::try_from(crate::size::parse(text)?).ok();
    size.filter(|size| (1..=MOST).contains(size))
        .ok_or_else(|| format!("it must be from 1 B to {}", crate::size::display(MOST as u64)))
}

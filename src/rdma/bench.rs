//! `longbus rdma bench`.
//!
//! The client's plan travels in its private data, and the server's memory in the answer. As in
//! perftest and UCX, each side uses one buffer for every message, and polls without sleeping.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use longbus_verbs::{
    Access, Buffer, CompletionQueue, ConnectionRequest, Domain, Error, ExposedMemory, Opcode,
    Parameters, Progress, Provider, QueueKind, QueuePair, RemoteSlice, Request, SendFlags,
    Signalling, Size, Transport,
};
use serde::Serialize;

use super::link::{Endpoint, Link, TIMEOUT, decode, encode, provider_name, size_up_to};

const MAX_BYTES: usize = 64 << 20;
const MAX_BUDGET: usize = 64 << 20;
const MAX_SECONDS: u32 = 3600;
/// Starts a plan, and names its version.
const MAGIC: u32 = u32::from_be_bytes(*b"LBb1");

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    endpoint: Endpoint,
    /// What to measure
    #[arg(long, value_enum, default_value = "write", conflicts_with = "listen")]
    test: Test,
    /// The size of each message [default: 64 KiB; for latency 64]
    #[arg(short, long, value_parser = size_up_to::<MAX_BYTES>, conflicts_with = "listen")]
    size: Option<usize>,
    /// The most messages in flight [default: what the send queue holds]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), conflicts_with = "listen")]
    depth: Option<u32>,
    /// The memory for each queue, on both sides [default: the provider's]
    #[arg(long, value_name = "SIZE", value_parser = size_up_to::<MAX_BUDGET>, conflicts_with = "listen")]
    budget: Option<usize>,
    /// How long to run
    #[arg(long, default_value = "2", value_parser = seconds, conflicts_with = "listen")]
    seconds: Duration,
    /// Sleep between completions rather than poll
    #[arg(long)]
    sleep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Test {
    /// Bandwidth of RDMA Writes
    Write,
    /// Bandwidth of RDMA Reads
    Read,
    /// Bandwidth of Sends
    Send,
    /// Half the round trip of a Send that is echoed
    Latency,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds =
        text.parse().ok().filter(|&seconds| seconds > 0.0 && seconds <= MAX_SECONDS.into());
    seconds
        .map(Duration::from_secs_f64)
        .ok_or(format!("it must be above 0 and at most {MAX_SECONDS}"))
}

/// What both sides must agree on. A budget of 0 is the provider's.
#[derive(Clone, Copy)]
struct Plan {
    test: Test,
    size: usize,
    budget: usize,
    seconds: usize,
}

impl Plan {
    fn encode(self) -> anyhow::Result<Vec<u8>> {
        let mut bytes = MAGIC.to_be_bytes().to_vec();
        for word in [self.test as usize, self.size, self.budget, self.seconds] {
            bytes.extend(u32::try_from(word)?.to_be_bytes());
        }
        Ok(bytes)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let words = bytes.as_chunks().0.first_chunk::<5>()?;
        let [magic, test, size, budget, seconds] =
            words.map(|word| u32::from_be_bytes(word) as usize);
        let valid = magic == MAGIC as usize
            && (1..=MAX_BYTES).contains(&size)
            && budget <= MAX_BUDGET
            && seconds <= MAX_SECONDS as usize + 1;
        let test = *Test::value_variants().get(test).filter(|_| valid)?;
        Some(Self { test, size, budget, seconds })
    }

    /// The flags of each Send.
    fn flags(self, pair: &QueuePair) -> SendFlags {
        let fits = self.size <= pair.send_capacity().inline_bytes;
        if fits { SendFlags::INLINE } else { SendFlags::empty() }
    }

    fn queues(
        self,
        domain: &Domain,
    ) -> anyhow::Result<(QueuePair, CompletionQueue<ExposedMemory>)> {
        let size =
            if self.budget == 0 { Size::default() } else { Size::budget(self.budget) }.pieces(1);
        let (send, signalling) = match self.test {
            Test::Latency if self.size <= 64 => {
                (size.inline_bytes(self.size), Signalling::Every(16))
            }
            Test::Latency => (size, Signalling::Every(16)),
            _ => (size, Signalling::Every(1)),
        };
        let device = domain.device();
        let entries = device.capacity(QueueKind::Send, send)?.depth
            + device.capacity(QueueKind::Receive, size)?.depth;
        let mut queue = CompletionQueue::new(device, entries)?;
        let builder = domain.queue_pair(Transport::Rc).send(send).receive(size);
        Ok((builder.signalling(signalling).build(&mut queue)?, queue))
    }

    fn pattern(self) -> Vec<u8> {
        (1..=251).cycle().take(self.size).collect()
    }

    fn verify(self, memory: &ExposedMemory) -> anyhow::Result<()> {
        let mut bytes = vec![0; self.size];
        memory.read_at(0, &mut bytes);
        ensure!(bytes == self.pattern(), "the data arrived changed");
        Ok(())
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    match args.endpoint.server {
        Some(server) => client(args, server),
        None => args.endpoint.serve(Progress::Caller, |request| serve(request, args.sleep)),
    }
}

fn serve(request: ConnectionRequest, sleep: bool) -> anyhow::Result<String> {
    let plan = Plan::decode(&request.parameters().private_data);
    let plan = plan.context("the client is not this version's `rdma bench`")?;
    let domain = Domain::new(request.device())?;
    let (pair, mut queue) = plan.queues(&domain)?;
    let memory =
        domain.expose(Buffer::new(plan.size)?, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    if plan.test == Test::Read {
        memory.write_at(0, &plan.pattern());
    }
    while pair.stage_receive(&mut queue, 0, memory.clone()).is_ok() {}
    queue.submit();
    let mut parameters = Parameters::default();
    parameters.private_data = encode(memory.remote())?.to_vec();
    let mut link = Link::accept(request, pair, queue, &parameters)?;

    // An adapter answers Reads and Writes without this thread.
    let idle = domain.device().attributes().provider == Provider::Hardware
        && matches!(plan.test, Test::Read | Test::Write);
    let timeout = Duration::from_secs(plan.seconds as u64) + TIMEOUT;
    let flags = plan.flags(&link.pair);
    let mut batch = Vec::new();
    while link.wait(&mut batch, !sleep && !idle, timeout)? {
        for done in batch.drain(..) {
            match (done.status, done.opcode) {
                (Err(Error::Flushed), _) => {}
                (Err(error), _) => return Err(error.into()),
                (Ok(()), Opcode::Receive) => {
                    if plan.test == Test::Latency {
                        let echo = Request::send(memory.clone()).flags(flags);
                        link.pair.stage(&mut link.queue, echo)?;
                    }
                    link.pair.stage_receive(&mut link.queue, 0, done.payload)?;
                }
                (Ok(()), _) => {}
            }
        }
    }
    Ok(format!("{:?} test of {} bytes", plan.test, plan.size).to_lowercase())
}

#[derive(Serialize)]
struct Report {
    test: Test,
    provider: &'static str,
    size_bytes: usize,
    depth: usize,
    messages: u64,
    seconds: f64,
    messages_per_second: f64,
    gigabits_per_second: f64,
    /// The mean of half the round trip.
    #[serde(skip_serializing_if = "Option::is_none")]
    latency_us: Option<f64>,
    counters: serde_json::Map<String, serde_json::Value>,
}

struct Client {
    link: Link<ExposedMemory>,
    plan: Plan,
    spin: bool,
    remote: RemoteSlice,
    source: ExposedMemory,
    sink: ExposedMemory,
}

impl Client {
    /// Keeps `depth` messages in flight until `end`, and counts them.
    fn stream(&mut self, test: Test, depth: usize, end: Instant) -> anyhow::Result<u64> {
        let memory = if test == Test::Read { &self.sink } else { &self.source };
        let request = |memory| match test {
            Test::Write => Request::write(memory, self.remote),
            Test::Read => Request::read(memory, self.remote),
            _ => Request::send(memory),
        };
        let link = &mut self.link;
        let mut batch = Vec::new();
        for _ in 0..depth {
            link.pair
                .stage(&mut link.queue, request(memory.clone()).flags(SendFlags::SIGNALLED))?;
        }
        let mut in_flight = depth;
        let mut messages = 0;
        while in_flight > 0 {
            ensure!(link.wait(&mut batch, self.spin, TIMEOUT)?, "the server disconnected");
            let go_on = Instant::now() < end;
            for done in batch.drain(..) {
                done.status?;
                messages += 1;
                if go_on {
                    link.pair.stage(&mut link.queue, request(done.payload))?;
                } else {
                    in_flight -= 1;
                }
            }
        }
        Ok(messages)
    }

    /// Sends one message at a time until `end`, and counts the echoes.
    fn ping_pong(&mut self, end: Instant) -> anyhow::Result<u64> {
        let link = &mut self.link;
        let mut batch = Vec::new();
        let flags = self.plan.flags(&link.pair);
        let mut echoes = 0;
        while echoes == 0 || Instant::now() < end {
            link.pair.stage_receive(&mut link.queue, 0, self.sink.clone())?;
            link.pair.stage(&mut link.queue, Request::send(self.source.clone()).flags(flags))?;
            let before = echoes;
            while echoes == before {
                ensure!(link.wait(&mut batch, self.spin, TIMEOUT)?, "the server disconnected");
                for done in batch.drain(..) {
                    done.status?;
                    echoes += u64::from(done.opcode == Opcode::Receive);
                }
            }
        }
        Ok(echoes)
    }
}

fn client(args: &Args, server: SocketAddr) -> anyhow::Result<()> {
    let test = args.test;
    let size = args.size.unwrap_or(if test == Test::Latency { 64 } else { 64 << 10 });
    let seconds = usize::try_from(args.seconds.as_secs())? + 1;
    let plan = Plan { test, size, budget: args.budget.unwrap_or(0), seconds };
    let domain = args.endpoint.domain(server, Progress::Caller)?;
    let (pair, queue) = plan.queues(&domain)?;
    let held = pair.send_capacity().depth;
    let depth =
        if test == Test::Latency { 1 } else { args.depth.map_or(held, |depth| depth as usize) };
    ensure!(depth <= held, "the send queue holds {held} messages; raise --budget or lower --depth");
    let source = domain.expose(Buffer::new(size)?, Access::empty())?;
    source.write_at(0, &plan.pattern());
    let sink = domain.expose(Buffer::new(size)?, Access::LOCAL_WRITE)?;
    let mut parameters = Parameters::default();
    parameters.private_data = plan.encode()?;
    let link = Link::connect(server, pair, queue, &parameters)?;
    let remote =
        decode(&link.connection.parameters().private_data).filter(|remote| remote.len == size);
    let remote = remote.context("the server is not `longbus rdma bench`")?;
    let mut client = Client { link, plan, spin: !args.sleep, remote, source, sink };

    let start = Instant::now();
    let messages = match test {
        Test::Latency => client.ping_pong(start + args.seconds)?,
        _ => client.stream(test, depth, start + args.seconds)?,
    };
    let seconds = start.elapsed().as_secs_f64();
    if matches!(test, Test::Write | Test::Send) {
        client.stream(Test::Read, 1, start)?;
    }
    plan.verify(&client.sink)?;
    client.link.close()?;

    let device = domain.device();
    let rate = messages as f64 / seconds;
    let report = Report {
        test,
        provider: provider_name(device.attributes().provider),
        size_bytes: size,
        depth,
        messages,
        seconds,
        messages_per_second: rate,
        gigabits_per_second: rate * size as f64 * 8e-9,
        latency_us: (test == Test::Latency).then_some(0.5e6 / rate),
        counters: device.counters().into_iter().map(|(name, count)| (name, count.into())).collect(),
    };
    let text = if args.endpoint.json { serde_json::to_string(&report)? } else { report.text() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Report {
    fn text(&self) -> String {
        let Self { provider, depth, messages_per_second: rate, gigabits_per_second: speed, .. } =
            self;
        let size = crate::size::display(self.size_bytes as u64);
        match self.latency_us {
            Some(latency) => format!("Send of {size} ({provider}): {latency:.2} us one way"),
            None => format!(
                "{:?} of {size}, depth {depth} ({provider}): {speed:.2} Gb/s, {rate:.0} messages/s",
                self.test
            ),
        }
    }
}

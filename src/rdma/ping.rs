//! `longbus rdma ping`, which speaks rping's protocol.
//!
//! The client describes a source; the server reads it and says so. The client describes a sink; the
//! server writes the data there and says so. Every message has 16 bytes.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use longbus_verbs::{
    Access, Buffer, CompletionQueue, ConnectionRequest, Domain, Error, MemoryRegion, Opcode,
    Parameters, Progress, QueuePair, RemoteSlice, Request, Size, Transport,
};

use super::link::{
    Endpoint, Link, SLICE_BYTES, TIMEOUT, decode, encode, provider_name, size_up_to,
};

const MAX_BYTES: usize = 64 << 10;
const RECEIVES: usize = 2;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    endpoint: Endpoint,
    /// How many pings to send
    #[arg(short, long, default_value_t = 10, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The size of each, up to 64 KiB; an rping server needs at least the same -S
    #[arg(short, long, default_value = "64", conflicts_with = "listen")]
    #[arg(value_parser = size_up_to::<MAX_BYTES>)]
    size: usize,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    match args.endpoint.server {
        Some(server) => client(args, server),
        None => args.endpoint.serve(Progress::Background, serve),
    }
}

/// Queues with their receives posted, and a registered buffer for all that is sent.
fn prepare(
    domain: &Domain,
) -> anyhow::Result<(QueuePair, CompletionQueue<Buffer>, Buffer, MemoryRegion)> {
    let mut queue = CompletionQueue::new(domain.device(), 2 * RECEIVES)?;
    let size = Size::exact(RECEIVES).pieces(1);
    let pair = domain.queue_pair(Transport::Rc).send(size).receive(size).build(&mut queue)?;
    let mut buffer = Buffer::new(MAX_BYTES + (RECEIVES + 1) * SLICE_BYTES)?;
    let region = domain.register(buffer.region(), Access::LOCAL_WRITE)?;
    for _ in 0..RECEIVES {
        pair.receive(&mut queue, 0, buffer.split_to(SLICE_BYTES))?;
    }
    Ok((pair, queue, buffer, region))
}

/// Does one thing at a time. Each method gives `None` once the peer has disconnected.
struct Session {
    link: Link<Buffer>,
    heard: VecDeque<RemoteSlice>,
    sent: Option<Buffer>,
}

impl Session {
    fn new(link: Link<Buffer>) -> Self {
        Self { link, heard: VecDeque::new(), sent: None }
    }

    fn run(&mut self, request: Request<'_, Buffer>) -> anyhow::Result<Option<Buffer>> {
        self.link.pair.post(&mut self.link.queue, request)?;
        while self.sent.is_none() && self.step()? {}
        Ok(self.sent.take())
    }

    fn hear(&mut self) -> anyhow::Result<Option<RemoteSlice>> {
        while self.heard.is_empty() && self.step()? {}
        Ok(self.heard.pop_front())
    }

    fn step(&mut self) -> anyhow::Result<bool> {
        let mut batch = Vec::new();
        let mut connected = self.link.wait(&mut batch, false, TIMEOUT)?;
        for done in batch {
            match (done.status, done.opcode) {
                (Err(Error::Flushed), _) => connected = false,
                (Err(error), opcode) => return Err(error).context(format!("{opcode:?} failed")),
                (Ok(()), Opcode::Receive | Opcode::ReceiveWrite) => {
                    let slice = done.payload.get(..done.len).and_then(decode);
                    ensure!(self.heard.len() < RECEIVES, "the peer sends out of turn");
                    self.heard.push_back(slice.context("the peer's message is not rping's")?);
                    self.link.pair.receive(&mut self.link.queue, 0, done.payload)?;
                }
                (Ok(()), _) => self.sent = Some(done.payload),
            }
        }
        Ok(connected)
    }

    /// The client's half of a round.
    fn describe(&mut self, mut buffer: Buffer, slice: RemoteSlice) -> anyhow::Result<Buffer> {
        buffer[..SLICE_BYTES].copy_from_slice(&encode(slice)?);
        let buffer = self.run(Request::send(buffer).range(0..SLICE_BYTES))?;
        self.hear()?.and(buffer).context("the server disconnected")
    }

    /// The server's side of one ping. The go-ahead messages are zeros, from before the data.
    fn echo(&mut self, buffer: Buffer) -> anyhow::Result<Option<Buffer>> {
        let go_ahead = |buffer| Request::send(buffer).range(0..SLICE_BYTES);
        let Some(source) = self.hear()? else { return Ok(None) };
        ensure!(source.len <= MAX_BYTES, "a ping of {} bytes is over 64 KiB", source.len);
        let data = |len| SLICE_BYTES..SLICE_BYTES + len;
        let read = Request::read(buffer, source).range(data(source.len));
        let Some(buffer) = self.run(read)? else { return Ok(None) };
        let Some(buffer) = self.run(go_ahead(buffer))? else { return Ok(None) };
        let Some(sink) = self.hear()? else { return Ok(None) };
        let write = Request::write(buffer, sink).range(data(source.len.min(sink.len)));
        self.run(write)
    }
}

fn serve(request: ConnectionRequest) -> anyhow::Result<String> {
    let (pair, queue, mut buffer, _region) = prepare(&Domain::new(request.device())?)?;
    let mut session = Session::new(Link::accept(request, pair, queue, &Parameters::default())?);
    let mut pings = 0_u64;
    while let Some(written) = session.echo(buffer)? {
        pings += 1;
        // The client may leave before its acknowledgement of the last message does.
        match session.run(Request::send(written).range(0..SLICE_BYTES))? {
            Some(sent) => buffer = sent,
            None => break,
        }
    }
    Ok(format!("{pings} pings"))
}

/// Text that differs from ping to ping. rping's server echoes up to the first zero.
fn pattern(ping: u32, size: usize) -> Vec<u8> {
    let letters = (b'A'..=b'z').cycle().skip(ping as usize % 58);
    let text = format!("rdma-ping-{ping}: ").into_bytes().into_iter().chain(letters);
    text.take(size - 1).chain([0]).collect()
}

fn client(args: &Args, server: SocketAddr) -> anyhow::Result<()> {
    let Args { count, size, .. } = *args;
    let domain = args.endpoint.domain(server, Progress::Background)?;
    let (pair, queue, mut buffer, _region) = prepare(&domain)?;
    let source = domain.expose(Buffer::new(size)?, Access::REMOTE_READ)?;
    let sink = domain.expose(Buffer::new(size)?, Access::REMOTE_WRITE)?;
    let mut session = Session::new(Link::connect(server, pair, queue, &Parameters::default())?);

    let mut least = Duration::MAX;
    let mut most = Duration::ZERO;
    let mut total = Duration::ZERO;
    for ping in 0..count {
        let sent = pattern(ping, size);
        let mut echoed = vec![0xff; size];
        source.write_at(0, &sent);
        sink.write_at(0, &echoed);
        let start = Instant::now();
        buffer = session.describe(buffer, source.remote())?;
        buffer = session.describe(buffer, sink.remote())?;
        let time = start.elapsed();
        least = least.min(time);
        most = most.max(time);
        total += time;
        sink.read_at(0, &mut echoed);
        ensure!(echoed == sent, "ping {ping} came back changed");
    }
    session.link.close()?;

    let [least, mean, most] = [least, total / count, most].map(|time| time.as_secs_f64() * 1e6);
    let provider = provider_name(domain.device().attributes().provider);
    let report = if args.endpoint.json {
        serde_json::json!({
            "provider": provider, "pings": count, "size_bytes": size,
            "min_us": least, "mean_us": mean, "max_us": most,
        })
        .to_string()
    } else {
        format!(
            "{count} pings of {size} bytes to {server} ({provider}), all verified: \
             min/mean/max {least:.0}/{mean:.0}/{most:.0} us"
        )
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}

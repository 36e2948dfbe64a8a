//! `longbus frames ping`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use longbus_vi::{Filter, Protocol, UdpHeaders, ViOptions};
use serde_json::json;

use super::station::Station;
use super::{Datagram, Link, number, pcap, seconds};

/// How many datagrams in a row may go unanswered before the rest are not tried.
const GIVE_UP_AFTER: u32 = 5;

/// Time round trips to `longbus frames sink --echo`, or to any UDP echo service.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    link: Link,
    #[command(flatten)]
    datagram: Datagram,
    /// How many round trips to make, one after another.
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// How long to wait for each answer.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    timeout: Duration,
    /// Write the answers to this file.
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let mut station = Station::open(&args.link, args.link.mode, &ViOptions::default())?;
    let (headers, mut question) = args.datagram.template(station.vi.domain())?;
    station.vi.add_filter(Filter::Local(Protocol::Udp, headers.source().1))?;
    let mut capture = pcap::Writer::create(args.pcap.as_deref())?;
    let mut nanoseconds = Histogram::<u64>::new(3)?;
    let mut sent = 0;
    let mut silent = 0;
    let mut answer = Vec::new();
    while sent < args.count && silent < GIVE_UP_AFTER && !station.interrupted() {
        number(&mut question[headers.bytes()..], sent);
        let start = Instant::now();
        station.stage(&question).context("cannot send")?;
        let payload = &question[headers.bytes()..];
        if await_echo(&mut station, payload, &mut answer, start, args.timeout)? {
            nanoseconds.record(start.elapsed().as_nanos().try_into()?)?;
            capture.write(&answer)?;
            silent = 0;
        } else if station.interrupted() {
            break;
        } else {
            silent += 1;
        }
        sent += 1;
    }
    capture.flush()?;
    report(args, &station, sent, &nanoseconds);
    let lost = sent - nanoseconds.len();
    ensure!(lost == 0, "{lost} of {sent} datagrams were not answered");
    Ok(())
}

/// Pushes, and returns whether a datagram with the same payload came back in time.
fn await_echo(
    station: &mut Station,
    payload: &[u8],
    answer: &mut Vec<u8>,
    start: Instant,
    timeout: Duration,
) -> Result<bool> {
    loop {
        let busy = station.turn(1);
        // Arrivals come after completions, so one frame is the last of its turn's events.
        if station.take(answer)? == Some(Ok(()))
            && UdpHeaders::parse(answer)
                .is_some_and(|(_, range)| answer.get(range) == Some(payload))
        {
            return Ok(true);
        }
        if let Some(error) = station.send_error {
            bail!("cannot send: {error}");
        }
        match timeout.checked_sub(start.elapsed()).filter(|_| !station.interrupted()) {
            None => return Ok(false),
            Some(left) if !busy => station.rest(left)?,
            Some(_) => {}
        }
    }
}

fn report(args: &Args, station: &Station, sent: u64, nanoseconds: &Histogram<u64>) {
    let mode = station.vi.domain().mode();
    let answered = nanoseconds.len();
    let mut text = format!("{answered} of {sent} answered in {mode} mode");
    let mut document = json!({"mode": mode.to_string(), "sent": sent, "answered": answered});
    if answered > 0 {
        text.push_str("; round trip in µs:");
        for (name, quantile) in [("min", 0.0), ("median", 0.5), ("p99", 0.99), ("max", 1.0)] {
            let microseconds = nanoseconds.value_at_quantile(quantile) as f64 / 1000.0;
            text.push_str(&format!(" {name} {microseconds:.1}"));
            document["round_trip_us"][name] = microseconds.into();
        }
    }
    args.link.report(&document, &text);
}

//! `longbus frames sink`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use longbus_vi::{Discard, Filter, Mode, UdpHeaders, ViOptions};
use serde_json::json;

use super::station::Station;
use super::{Link, pcap, rate, seconds};

const BATCH: u64 = 64;

/// Receive frames, count them and write them to a file.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    link: Link,
    /// Take these frames from the kernel: udp:ADDR:PORT[,from=ADDR:PORT], the same with tcp,
    /// roce:ADDR,qp=N, mac:MAC[,vlan=ID], vlan:ID, unicast or multicast. Without a filter, watch
    /// every frame through AF_PACKET and take none.
    #[arg(long)]
    filter: Vec<Filter>,
    /// Exit after this many good frames.
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit after this long; it is a failure if --count was not reached.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Write the good frames to this file.
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Send each UDP datagram back, for `longbus frames ping`.
    #[arg(long, requires = "filter")]
    echo: bool,
    /// Do not discard frames for their checksums.
    #[arg(long)]
    no_checksums: bool,
}

#[derive(Default)]
struct Tally {
    frames: u64,
    bytes: u64,
    unanswered: u64,
    discards: Vec<(Discard, u64)>,
    /// When the first batch had been taken, and the count by then.
    first: Option<(Instant, u64)>,
    /// From then until the latest batch.
    elapsed: Duration,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let mut station = open(args)?;
    let mut capture = pcap::Writer::create(args.pcap.as_deref())?;
    let domain = station.vi.domain();
    eprintln!("listening on {} in {} mode", domain.interface_name(), domain.mode());

    let mut tally = Tally::default();
    let outcome = receive(args, &mut station, &mut capture, &mut tally).and(capture.flush());
    report(args, &mut station, &tally);
    outcome?;
    let count = args.count.filter(|_| !station.interrupted()).unwrap_or(0);
    ensure!(tally.frames >= count, "only {} of {count} frames came in time", tally.frames);
    Ok(())
}

fn open(args: &Args) -> Result<Station> {
    let (mode, filters) = match (args.link.mode, &args.filter[..]) {
        (None | Some(Mode::Packet), []) => {
            (Some(Mode::Packet), &[Filter::AllUnicast, Filter::AllMulticast][..])
        }
        (Some(mode), []) => {
            anyhow::bail!("{mode} mode takes frames from the kernel: give a --filter")
        }
        given => given,
    };
    let mut options = ViOptions::default();
    options.check_checksums = !args.no_checksums;
    options.transmit_ring = (!args.echo).then_some(0);
    let mut station = Station::open(&args.link, mode, &options)?;
    for filter in filters {
        station.vi.add_filter(*filter)?;
    }
    Ok(station)
}

fn receive(
    args: &Args,
    station: &mut Station,
    capture: &mut pcap::Writer,
    tally: &mut Tally,
) -> Result<()> {
    let start = Instant::now();
    let count = args.count.unwrap_or(u64::MAX);
    let timeout = args.timeout.unwrap_or(Duration::MAX);
    let mut frame = Vec::new();
    while tally.frames < count && !station.interrupted() {
        let before = tally.frames;
        let busy = station.turn((count - before).min(BATCH).try_into()?);
        while let Some(verdict) = station.take(&mut frame)? {
            if let Err(reason) = verdict {
                match tally.discards.iter_mut().find(|(known, _)| *known == reason) {
                    Some((_, count)) => *count += 1,
                    None => tally.discards.push((reason, 1)),
                }
                continue;
            }
            tally.frames += 1;
            tally.bytes += frame.len() as u64;
            capture.write(&frame)?;
            tally.unanswered += u64::from(args.echo && !echo(station, &mut frame));
        }
        station.vi.transmit_push();
        let now = Instant::now();
        if tally.frames > before {
            tally.elapsed = now - tally.first.get_or_insert((now, tally.frames)).0;
        }
        let Some(left) = timeout.checked_sub(now - start) else { break };
        if !busy {
            capture.flush()?;
            station.rest(left)?;
        }
    }
    Ok(())
}

/// Stages the answer to a datagram, and returns whether there is one.
fn echo(station: &mut Station, frame: &mut [u8]) -> bool {
    let Some((headers, payload)) = UdpHeaders::parse(frame) else { return false };
    let reply = headers.reply(station.vi.domain().mac());
    // IP options are left out.
    let Some(answer) = frame.get_mut(payload.start - reply.bytes()..payload.end) else {
        return false;
    };
    reply.write(answer);
    station.stage(answer).is_ok()
}

fn report(args: &Args, station: &mut Station, tally: &Tally) {
    let Tally { frames, bytes, unanswered, elapsed, .. } = *tally;
    let dropped = station.vi.counters().dropped;
    let rate = rate(frames - tally.first.map_or(0, |first| first.1), elapsed);
    let discarded: BTreeMap<_, _> =
        tally.discards.iter().map(|(reason, count)| (reason.to_string(), count)).collect();
    let mut text = format!("{frames} frames, {bytes} bytes, {rate} frames/s, {dropped} dropped");
    text.extend(discarded.iter().map(|(reason, count)| format!("\n{count} discarded: {reason}")));
    text.extend((unanswered > 0).then(|| format!("\n{unanswered} not echoed")));
    let document = json!({
        "mode": station.vi.domain().mode().to_string(),
        "frames": frames,
        "bytes": bytes,
        "frames_per_second": rate,
        "dropped": dropped,
        "discarded": discarded,
        "not_echoed": unanswered,
    });
    args.link.report(&document, &text);
}

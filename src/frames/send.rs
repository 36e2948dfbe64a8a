//! `longbus frames send`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use longbus_vi::{Refusal, ViOptions};
use serde_json::json;

use super::station::Station;
use super::{Datagram, Link, number, pcap, rate};

/// How long the card may take no frame before it is given up on.
const STALL: Duration = Duration::from_secs(5);

/// Send numbered UDP datagrams, or a capture's frames, as fast as the card takes them.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    link: Link,
    #[command(flatten)]
    datagram: Datagram,
    /// How many frames to send [default: 1, or all of the capture].
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Send the frames of this capture, as they are.
    #[arg(long, value_name = "FILE", conflicts_with = "datagram")]
    pcap: Option<PathBuf>,
    /// How many frames to push at a time.
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u64).range(1..))]
    batch: u64,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let capture = args.pcap.as_deref().map(pcap::Reader::open).transpose()?;
    let mut options = ViOptions::default();
    options.receive_ring = Some(0);
    let mut station = Station::open(&args.link, args.link.mode, &options)?;
    let start = Instant::now();
    if let Some(mut capture) = capture {
        let count = args.count.unwrap_or(u64::MAX);
        send(args, &mut station, count, Vec::new(), |_, frame| capture.read(frame))?;
    } else {
        let (headers, frame) = args.datagram.template(station.vi.domain())?;
        let payload = headers.bytes();
        send(args, &mut station, args.count.unwrap_or(1), frame, |sequence, frame| {
            number(&mut frame[payload..], sequence);
            Ok(true)
        })?;
    }

    let counters = station.vi.counters();
    let mode = station.vi.domain().mode();
    let sent = counters.sent;
    let failed = counters.send_failed;
    let rate = rate(counters.sent, start.elapsed());
    args.link.report(
        &json!({"mode": mode.to_string(), "frames": sent, "failed": failed, "frames_per_second": rate}),
        &format!("{sent} frames sent in {mode} mode, {rate} frames/s"),
    );
    match station.send_error {
        Some(error) => bail!("{failed} frames were not sent: {error}"),
        None => Ok(()),
    }
}

/// Sends up to `count` frames, each as `make` leaves it, until that returns false.
fn send(
    args: &Args,
    station: &mut Station,
    count: u64,
    mut frame: Vec<u8>,
    mut make: impl FnMut(u64, &mut Vec<u8>) -> Result<bool>,
) -> Result<()> {
    let mut staged = 0;
    for sequence in 0..count {
        if station.interrupted() || !make(sequence, &mut frame)? {
            break;
        }
        loop {
            match station.stage(&frame) {
                Err(Refusal::Full) => await_completion(station)?,
                other => {
                    break other.with_context(|| format!("cannot send frame {}", sequence + 1))?;
                }
            }
        }
        staged += 1;
        if staged == args.batch {
            staged = 0;
            recycle(station)?;
        }
    }
    while station.vi.transmit_fill_level() > 0 {
        await_completion(station)?;
    }
    Ok(())
}

/// Pushes, and returns whether any buffers came back.
fn recycle(station: &mut Station) -> Result<bool> {
    let any = station.turn(0);
    station.take(&mut Vec::new()).map(|_| any)
}

fn await_completion(station: &mut Station) -> Result<()> {
    let start = Instant::now();
    while !recycle(station)? {
        ensure!(start.elapsed() < STALL, "the interface has taken no frame for {STALL:?}");
        station.rest(STALL)?;
    }
    Ok(())
}

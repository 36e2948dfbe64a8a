//! Counting, and the results.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::args::{Args, Workload};
use super::plan::Plan;
use super::worker::Worker;
use crate::size::display;

/// Longer than the longest timeout.
const LONGEST_NS: u64 = 1 << 48;

/// What one thread measured.
pub struct Tally {
    writes: u64,
    latencies_ns: Histogram<u64>,
    pub verified_bytes: u64,
}

impl Tally {
    pub fn new() -> Self {
        let latencies_ns = Histogram::new_with_max(LONGEST_NS, 3).expect("the bounds are valid");
        Self { writes: 0, latencies_ns, verified_bytes: 0 }
    }

    #[inline]
    pub fn record(&mut self, write: bool, latency: Duration) {
        self.writes += u64::from(write);
        self.latencies_ns.saturating_record(latency.as_nanos().try_into().unwrap_or(u64::MAX));
    }
}

#[derive(Serialize)]
pub struct Report {
    target: String,
    namespace: u32,
    workload: Workload,
    read_percent: u8,
    block_bytes: u64,
    span_bytes: u64,
    depth: u16,
    connections: u16,
    threads: u16,
    seed: u32,
    seconds: f64,
    reads: u64,
    writes: u64,
    iops: f64,
    bytes_per_second: u64,
    latency_us: Option<Latency>,
    verified_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Latency {
    min: f64,
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Report {
    pub fn new(args: &Args, plan: &Plan, target: String, workers: &[Worker<'_>]) -> Result<Self> {
        let mut total = Tally::new();
        for Worker { tally, .. } in workers {
            total.writes += tally.writes;
            total.verified_bytes += tally.verified_bytes;
            total.latencies_ns.add(&tally.latencies_ns)?;
        }
        let latencies = &total.latencies_ns;
        let seconds = plan.time.as_secs_f64();
        let bytes = u128::from(latencies.len()) * u128::from(plan.io_bytes);
        let micros = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e3;
        Ok(Self {
            target,
            namespace: plan.namespace.id,
            workload: args.workload,
            read_percent: plan.read_percent,
            block_bytes: plan.io_bytes,
            span_bytes: plan.places * plan.io_bytes,
            depth: plan.depth,
            connections: plan.connections,
            threads: plan.threads,
            seed: plan.seed,
            seconds,
            reads: latencies.len() - total.writes,
            writes: total.writes,
            iops: (latencies.len() as f64 / seconds * 100.0).round() / 100.0,
            bytes_per_second: (bytes * 1_000_000_000 / plan.time.as_nanos()).try_into()?,
            latency_us: (!latencies.is_empty()).then(|| Latency {
                min: micros(0.0),
                mean: latencies.mean().round() / 1e3,
                p50: micros(0.5),
                p90: micros(0.9),
                p99: micros(0.99),
                p999: micros(0.999),
                max: micros(1.0),
            }),
            verified_bytes: plan.verify.then_some(total.verified_bytes),
        })
    }

    pub fn describe(&self) -> String {
        let Self { namespace, depth, connections, seconds, seed, .. } = *self;
        let name = self.workload.to_possible_value().expect("every workload has a name");
        let mut workload = format!("{} of {}", name.get_name(), display(self.block_bytes));
        if matches!(self.workload, Workload::Randrw | Workload::Rw) {
            workload += &format!(", {}% reads", self.read_percent);
        }
        let plural = if connections == 1 { "" } else { "s" };
        let mut lines = vec![
            format!("Target      {}, namespace {namespace}", self.target.escape_debug()),
            format!(
                "Workload    {workload}, depth {depth} on {connections} connection{plural}, {seconds} s"
            ),
            format!("IOPS        {}", grouped(format_args!("{:.0}", self.iops))),
            format!("Throughput  {}/s", display(self.bytes_per_second)),
        ];
        if let Some(Latency { min, mean, p50, p90, p99, p999, max }) = self.latency_us {
            lines.push(format!("Latency     min {min:.1}, mean {mean:.1}, max {max:.1} µs"));
            lines.push(format!(
                "{:12}p50 {p50:.1}, p90 {p90:.1}, p99 {p99:.1}, p99.9 {p999:.1} µs",
                ""
            ));
        }
        lines.extend(
            self.verified_bytes.map(|len| format!("Verified    {} (seed {seed})", display(len))),
        );
        lines.join("\n")
    }
}

/// A whole number with commas between its thousands.
pub fn grouped(number: impl ToString) -> String {
    let mut text = number.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        let shown = [0, 999, 1000, 123_456, 1_234_567].map(super::grouped);
        assert_eq!(shown, ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}

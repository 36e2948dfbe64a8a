//! The command line of `perf`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::remote::{self, HostArgs, Remote};
use crate::size;

/// Measure a target's speed, or verify its data
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The subsystem. The NQN may be left out if the target has only one [default: a memory disk
    /// served by this process]
    #[arg(value_name = "URL/NQN")]
    pub remote: Option<Remote>,
    /// What to do
    #[arg(short, long, value_enum, default_value_t = Workload::Randread)]
    pub workload: Workload,
    /// The share of reads in a mixed workload [default: 70]
    #[arg(short = 'M', long, value_name = "PERCENT", value_parser = value_parser!(u8).range(..=100))]
    read_percent: Option<u8>,
    /// The size of each I/O. One above the target's limit takes several commands
    #[arg(short, long, value_name = "SIZE", default_value = "4k", value_parser = size::parse)]
    pub block_size: u64,
    /// I/Os in flight on each connection
    #[arg(short = 'q', long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    pub depth: u16,
    /// I/O queues, each on a connection of its own
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    pub connections: u16,
    /// Threads to share the connections and the span among
    #[arg(short = 'j', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub threads: u16,
    /// How long to measure
    #[arg(short, long, value_name = "SECONDS", default_value = "5", value_parser = remote::positive_seconds)]
    pub time: Duration,
    /// How long to run before measuring
    #[arg(short = 'W', long, value_name = "SECONDS", default_value = "0", value_parser = remote::seconds)]
    pub warmup: Duration,
    /// The namespace [default: the first]
    #[arg(short, long, value_name = "ID")]
    pub namespace: Option<u32>,
    /// Use only this much, from the start of the namespace
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub span: Option<u64>,
    /// Start at most this many I/Os a second, in all
    #[arg(long, value_name = "IOPS", value_parser = value_parser!(u32).range(1..))]
    pub rate: Option<u32>,
    /// Poll for completions instead of sleeping: lower latency, for a whole core each thread
    #[arg(long)]
    pub spin: bool,
    /// Allow writes, which DESTROY the data in the namespace
    #[arg(long)]
    pub allow_writes: bool,
    /// Follow each write with a Flush, as a database does. The two count as one I/O
    #[arg(long)]
    pub flush: bool,
    /// First write the seed's pattern over the whole span
    #[arg(long)]
    pub fill: bool,
    /// Check what is read against what was written, and read all writes back at the end
    #[arg(long)]
    pub verify: bool,
    /// Decides the data and the random offsets [default: a new one each run]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub host: HostArgs,
}

/// Named as fio names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    Randread,
    Randwrite,
    Randrw,
    Read,
    Write,
    Rw,
}

impl Args {
    pub fn read_percent(&self) -> u8 {
        match self.workload {
            Workload::Randread | Workload::Read => 100,
            Workload::Randwrite | Workload::Write => 0,
            Workload::Randrw | Workload::Rw => self.read_percent.unwrap_or(70),
        }
    }

    pub fn is_random(&self) -> bool {
        matches!(self.workload, Workload::Randread | Workload::Randwrite | Workload::Randrw)
    }

    pub fn writes(&self) -> bool {
        self.fill || self.read_percent() < 100
    }

    /// Refuses what makes no sense on any target.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.read_percent.is_none() || matches!(self.workload, Workload::Randrw | Workload::Rw),
            "--read-percent needs a mixed workload; add --workload randrw or rw"
        );
        ensure!(
            !self.flush || self.read_percent() < 100,
            "--flush needs a workload that writes; add --workload randwrite"
        );
        ensure!(
            self.threads <= self.connections,
            "each thread needs a connection; raise --connections to {}",
            self.threads
        );
        ensure!(
            !self.verify || self.writes() || self.seed.is_some() || self.remote.is_none(),
            "reads alone have nothing to verify; add --fill, or the --seed of an earlier fill"
        );
        Ok(())
    }
}

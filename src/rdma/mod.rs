//! `longbus rdma`: tools for checking an RDMA network.

mod bench;
mod devices;
mod link;
mod ping;

use clap::Subcommand;

/// List, check and measure RDMA devices
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List RDMA adapters, and the addresses that the built-in engine can use
    Devices(devices::Args),
    /// Check a connection with verified RDMA Reads and Writes; either side can be rping
    Ping(ping::Args),
    /// Measure bandwidth or latency between two copies of this command
    Bench(bench::Args),
}

pub fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        Command::Devices(args) => devices::run(&args),
        Command::Ping(args) => ping::run(&args),
        Command::Bench(args) => bench::run(&args),
    }
}

//! The `longbus` command.

use clap::Parser;

/// Disks over the network: an NVMe over Fabrics target and its tools.
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {}

fn main() {
    Cli::parse();
}

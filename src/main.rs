//! The `longbus` command.

mod config;
mod discover;
mod frames;
mod identify;
mod key;
mod perf;
mod rdma;
mod remote;
mod rpc;
mod serve;
mod size;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Disks over the network: an NVMe over Fabrics target and its tools.
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Serve(serve::Args),
    Config(config::Args),
    Discover(discover::Args),
    Identify(identify::Args),
    Perf(perf::Args),
    Key(key::Args),
    Rdma(rdma::Args),
    Frames(frames::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::run(&args),
        Command::Config(args) => config::run(&args),
        Command::Discover(args) => discover::run(&args),
        Command::Identify(args) => identify::run(&args),
        Command::Key(args) => key::run(&args),
        Command::Perf(args) => perf::run(&args),
        Command::Rdma(args) => rdma::run(args),
        Command::Frames(args) => frames::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("longbus: {error:#}");
            ExitCode::FAILURE
        }
    }
}

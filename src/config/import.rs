//! `longbus config import`.

use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Args {
    file: PathBuf,
}

pub fn run(args: &Args, json: bool) -> anyhow::Result<()> {
    longbus_server::import::run(&args.file, json)
}

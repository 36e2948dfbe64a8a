//! `longbus config import`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use longbus_server::import::{self, Report};
use serde_json::json;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file that nvmetcli or SPDK saved, or /sys/kernel/config/nvmet for Linux's running target
    file: PathBuf,
    /// Write the keys of Linux's target to files in this folder. Without it, hosts that have keys
    /// are left out
    #[arg(long, value_name = "DIR")]
    keys_dir: Option<PathBuf>,
}

pub fn run(args: &Args, json: bool) -> Result<()> {
    let name = args.file.display();
    let saved = import::read(&args.file)?;
    let converted = match &args.keys_dir {
        Some(folder) => import::convert_with_keys(&saved, folder),
        None => import::convert(&saved),
    };
    let (toml, Report { skipped, lost }) =
        converted.with_context(|| format!("cannot import {name}"))?;
    skipped.iter().for_each(|what| eprintln!("longbus: skipped {what}"));
    lost.iter().for_each(|what| eprintln!("longbus: cannot import {what}"));
    match json {
        true => println!("{}", json!({ "toml": toml, "skipped": skipped, "lost": lost })),
        false => print!("{toml}"),
    }
    ensure!(lost.is_empty(), "{} part(s) of the exports in {name} were left out", lost.len());
    Ok(())
}

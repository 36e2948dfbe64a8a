//! `longbus upgrade`: has a running server hand over to this binary.

use std::env;

use anyhow::{Context, Result};
use longbus_api::calls::{Upgrade, Upgraded};
use serde_json::json;

use crate::monitor::client::Control;

/// Replace the running server with this binary, without hosts noticing.
///
/// NVMe/TCP connections carry on. TLS and RDMA connections are closed, and their hosts reconnect
/// after their own delay (10 s by default on Linux), with no I/O error. If the upgrade fails, the
/// server goes on as it was.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    control: Control,
    /// How long the new process may take to get ready, while the old one still serves
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,
    /// Print the outcome as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = env::current_exe().context("cannot find this binary's own path")?;
    let timeout_ms = Some(u64::from(args.timeout) * 1000);
    let report = args.control.client().upgrade(&Upgrade { binary, timeout_ms })?;
    if args.json {
        println!("{}", json!(report));
        return Ok(());
    }
    let Upgraded { pid, version, pause_us, closed_connections, offline } = report;
    let pause_ms = pause_us as f64 / 1000.0;
    println!("Process {pid} serves now, at version {version}. I/O paused for {pause_ms:.1} ms.");
    if closed_connections > 0 {
        println!(
            "{closed_connections} TLS or RDMA connection(s) could not move, and were closed. Their \
             hosts reconnect after their own delay (10 s by default on Linux), with no I/O error."
        );
    }
    offline.iter().for_each(|trouble| eprintln!("longbus: {}", trouble.escape_debug()));
    Ok(())
}

//! `longbus reopen`: accepting what a disk has lost.

use anyhow::Result;
use serde_json::{Value, json};

use super::client::Control;
use super::status::{print, printable};

/// Open a disk again as it now is, after it has shrunk or failed a sync
///
/// This accepts that data may be lost. Check the hosts' file systems afterwards.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The disk's name, which `longbus status` gives
    disk: String,
    #[command(flatten)]
    control: Control,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let reply: Value = args.control.call("longbus_reopen_disk", &json!({ "name": args.disk }))?;
    let text = match args.json {
        true => format!("{reply}\n"),
        false => format!("{} is open, with {} bytes\n", printable(&args.disk), reply["size_bytes"]),
    };
    print(&text).map(drop)
}

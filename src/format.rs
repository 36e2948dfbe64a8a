//! `longbus format`: erasing a disk for protection information.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

/// Erase a file or device, and label it for protection information
///
/// All that it holds is lost. A disk that is all zeros needs none of this: it is labelled when it
/// is first served.
#[derive(Debug, clap::Args)]
pub struct Args {
    path: PathBuf,
    /// The protection type: 1, 2 or 3
    #[arg(long = "type", value_name = "TYPE")]
    kind: u8,
    /// 16 or 64
    #[arg(long, value_name = "BITS", default_value_t = 16)]
    guard_bits: u8,
    /// 512 or 4096
    #[arg(long, value_name = "BYTES", default_value_t = 512)]
    block_size: u32,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(&Args { ref path, kind, guard_bits, block_size, json }: &Args) -> Result<()> {
    let blocks = longbus_server::format(path, kind, guard_bits, block_size)?;
    match json {
        true => println!("{}", json!({ "blocks": blocks, "block_bytes": block_size })),
        false => {
            println!("{path:?} is empty, with {blocks} protected blocks of {block_size} bytes")
        }
    }
    Ok(())
}

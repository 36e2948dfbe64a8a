//! `longbus config`: checking a configuration file, and making one from another target's.

mod import;

use std::path::{Path, PathBuf};

use anyhow::Result;
use longbus_server::Checked;
use serde_json::json;

/// Check a configuration file, or make one from another target's.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Say what is wrong with a TOML file, without opening its disks or ports
    Check { file: PathBuf },
    /// Print TOML for a JSON file that nvmetcli or SPDK saved
    Import(import::Args),
}

pub fn run(args: &Args) -> Result<()> {
    match &args.action {
        Action::Check { file } => check(file, args.json),
        Action::Import(import) => import::run(import, args.json),
    }
}

fn check(path: &Path, json: bool) -> Result<()> {
    let checked = longbus_server::check(path).inspect_err(|error| {
        if json {
            println!("{}", json!({ "valid": false, "error": error.to_string() }));
        }
    })?;
    let Checked { warnings, subsystems, namespaces, objects, .. } = checked;
    for warning in &warnings {
        eprintln!("longbus: warning: {warning}");
    }
    if json {
        println!("{}", json!({ "valid": true, "warnings": warnings, "objects": objects }));
    } else {
        println!(
            "{} is valid: {subsystems} subsystem(s), {namespaces} namespace(s)",
            path.display()
        );
    }
    Ok(())
}

//! What a target serves, as data, and `longbus config`.
//!
//! A [`Model`] is a set of [`Object`]s, each under a [`Key`]. Flags, the TOML file, JSON-RPC and
//! the importers all make [`Command`]s for one; nothing here touches a disk or the network.
//!
//! | To add | Edit |
//! |---|---|
//! | A setting | Its struct in `object`, its table in `file`, its effect in `serve::effects`, its parameter in `rpc` |
//! | A kind of object | Those, and [`Key`] and [`Object`] |
//! | A kind of disk | [`Storage`], and `serve::effects::open` |
//! | A transport | `transports` |

pub mod ana;
mod error;
pub mod file;
pub mod import;
mod integrity;
pub mod keys;
mod model;
mod object;
mod plan;
mod rbd;
pub mod transports;
pub mod value;

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

pub use self::error::{Error, ErrorKind};
pub use self::integrity::{Passthrough, Protection};
pub use self::model::{Command, Model};
pub use self::object::{
    Disk, Host, Key, Limits, Listener, Namespace, Object, Referral, Settings, Storage, Subsystem,
    Transport,
};
pub use self::plan::Step;
pub use self::rbd::{CephSettings, Rbd};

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
    Import { file: PathBuf },
}

pub fn run(args: &Args) -> Result<()> {
    match &args.action {
        Action::Check { file } => check(file, args.json),
        Action::Import { file } => import::run(file, args.json),
    }
}

fn check(path: &Path, json: bool) -> Result<()> {
    let loaded = file::load(path).inspect_err(|error| {
        if json {
            println!("{}", json!({ "valid": false, "error": error.to_string() }));
        }
    })?;
    let (model, mut warnings) = (loaded.model, loaded.warnings);
    for (path, place) in loaded.files {
        if let Err(error) = path.metadata() {
            warnings.push(format!("{place}: {path:?}: {error}; its namespace will be offline"));
        }
    }
    for warning in &warnings {
        eprintln!("longbus: warning: {warning}");
    }
    if json {
        println!("{}", json!({ "valid": true, "warnings": warnings, "objects": model }));
    } else {
        let (subsystems, disks) = (model.subsystems().count(), model.disks().count());
        println!("{} is valid: {subsystems} subsystem(s), {disks} namespace(s)", path.display());
    }
    Ok(())
}

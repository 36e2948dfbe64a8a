//! Methods that SPDK does not have.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::snapshot::Snapshot;

calls! {
    /// Asks whether all is well.
    GetStatus = "longbus_get_status" -> Status {}

    /// Asks what is served, as the text of a configuration file.
    GetConfig = "longbus_get_config" -> String {}

    /// Asks what is served, to whom, and how much.
    GetSnapshot = "longbus_get_snapshot" -> Snapshot {}

    /// Opens a disk again as it now is, accepting what it has lost.
    ReopenDisk = "longbus_reopen_disk" -> Reopened {
        /// The disk's name, or the path of one that a call could not make.
        name: String,
        /// Other storage in its place is a copy of it, and keeps its identifiers.
        #[serde(default)]
        restored: bool,
    }

    /// Has the server hand over to another binary. Its process ends once it has answered.
    Upgrade = "longbus_upgrade" -> Upgraded {
        /// The program to start.
        binary: PathBuf,
        /// How long that may take to get ready. A minute by default.
        timeout_ms: Option<u64>,
    }
}

/// The reply to [`GetStatus`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Status {
    /// The server's process.
    pub pid: u32,
    /// Its version.
    pub version: String,
    /// All that could not start, or has failed since.
    pub offline: Vec<Problem>,
    /// Disks that hosts can still use, and whose data is in danger.
    #[serde(default)]
    pub alarms: Vec<Problem>,
}

/// Something that is wrong with an object.
#[derive(Debug, Deserialize, Serialize)]
pub struct Problem {
    /// The object, in words.
    pub object: String,
    /// Its kind and its name, such as `{"disk": "one"}`.
    pub key: Value,
    /// The cause, and what to do.
    pub reason: String,
}

/// The reply to [`ReopenDisk`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Reopened {
    /// The disk's name.
    pub name: String,
    /// The size that it now has.
    pub size_bytes: u64,
    /// The disk's UUID, which is new if it is served as a new disk. A mere path has none.
    pub uuid: Option<Uuid>,
}

/// The reply to [`Upgrade`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Upgraded {
    /// The new process.
    pub pid: u32,
    /// Its version.
    pub version: String,
    /// From the start of the pause until the new process had confirmed.
    pub pause_us: u64,
    /// How many connections could not move.
    pub closed_connections: usize,
    /// What the new process could not open once the old one had let go, and why.
    pub offline: Vec<String>,
}

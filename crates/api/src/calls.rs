//! The parameters and replies of Longbus's own methods.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::snapshot::Snapshot;

/// The parameters of a method.
pub trait Call: Serialize {
    /// The method's name in JSON-RPC.
    const METHOD: &'static str;
    /// What it answers.
    type Reply: Serialize + DeserializeOwned;
}

/// Asks what is served, to whom, and how much.
#[derive(Debug, Deserialize, Serialize)]
pub struct GetSnapshot {}

impl Call for GetSnapshot {
    const METHOD: &'static str = "longbus_get_snapshot";
    type Reply = Snapshot;
}

/// Opens a disk again as it now is, accepting what it has lost.
#[derive(Debug, Deserialize, Serialize)]
pub struct ReopenDisk {
    /// The disk's name.
    pub name: String,
    /// Other storage in its place is a copy of it, and keeps its identifiers.
    pub restored: bool,
}

/// The reply to [`ReopenDisk`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Reopened {
    /// The disk's name.
    pub name: String,
    /// The size that it now has.
    pub size_bytes: u64,
    /// The disk's UUID, which is new if it is served as a new disk.
    pub uuid: Option<uuid::Uuid>,
}

impl Call for ReopenDisk {
    const METHOD: &'static str = "longbus_reopen_disk";
    type Reply = Reopened;
}

/// Has the server hand over to another binary. Its process ends once it has answered.
#[derive(Debug, Deserialize, Serialize)]
pub struct Upgrade {
    /// The program to start.
    pub binary: PathBuf,
    /// How long that may take to get ready.
    pub timeout_ms: u64,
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

impl Call for Upgrade {
    const METHOD: &'static str = "longbus_upgrade";
    type Reply = Upgraded;
}

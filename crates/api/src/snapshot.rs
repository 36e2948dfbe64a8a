//! What a server serves, to whom, and how much.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::pools::Pool;

/// The reply to [`GetSnapshot`](crate::calls::GetSnapshot).
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Snapshot {
    /// The server's process.
    pub pid: u32,
    /// Its version.
    pub version: String,
    /// User and system time of all threads.
    pub cpu_seconds: f64,
    /// All but the discovery subsystem.
    pub subsystems: Vec<Subsystem>,
    /// By name.
    #[serde(default)]
    pub pools: Vec<Pool>,
    /// All that could not start, or has failed since.
    pub offline: Vec<Trouble>,
    /// Disks that hosts can still use, and whose data is in danger.
    #[serde(default)]
    pub alarms: Vec<Trouble>,
}

/// Something that is wrong with an object.
#[derive(Debug, Deserialize, Serialize)]
pub struct Trouble {
    /// The object, in words.
    pub object: String,
    /// The cause, and what to do.
    pub reason: String,
    /// The name of the object, if it is a disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
}

/// A subsystem, and all in it.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Subsystem {
    /// Its name.
    pub nqn: String,
    /// As URLs.
    pub listeners: Vec<String>,
    /// By URL, those of the listeners that have TLS or report ANA states.
    #[serde(default)]
    pub paths: BTreeMap<String, Path>,
    /// It admits hosts that are not listed.
    pub allow_any_host: bool,
    /// The names of those that are.
    pub allowed_hosts: Vec<String>,
    /// In the order of their identifiers.
    pub namespaces: Vec<Namespace>,
    /// Those that are connected, and those that did I/O and left.
    pub hosts: Vec<Host>,
}

/// How hosts find a subsystem at one listener.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Path {
    /// Connections need TLS.
    pub tls: bool,
    /// The state of each ANA group that is not in `ana_groups`. None if the subsystem reports none.
    pub ana_state: Option<String>,
    /// The states of single groups.
    pub ana_groups: BTreeMap<u32, String>,
}

/// A disk as hosts see it.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Namespace {
    /// Its identifier in its subsystem.
    pub nsid: u32,
    /// Its storage, such as a path.
    pub disk: String,
    /// Why hosts cannot use it.
    pub offline: Option<String>,
    /// None while hosts do not see it.
    pub uuid: Option<Uuid>,
    /// The capacity that hosts see.
    pub size_bytes: u64,
    /// 512 or 4096.
    pub block_bytes: u32,
    /// It refuses every change.
    pub read_only: bool,
    /// By their keys in the configuration file.
    pub limits: BTreeMap<String, u64>,
    /// What all hosts have done to it.
    pub io: Io,
}

/// A host in one subsystem.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Host {
    /// The peer's text.
    pub nqn: String,
    /// Those that are connected.
    pub controllers: Vec<Controller>,
    /// What it has done to all namespaces.
    pub io: Io,
}

/// One path of a host.
#[derive(Debug, Deserialize, Serialize)]
pub struct Controller {
    /// Its identifier in its subsystem.
    pub id: u16,
    /// The host's address.
    pub peer: String,
    /// The URL that it has reached.
    pub listener: String,
    /// How many it has connected.
    pub io_queues: usize,
}

/// Totals of I/O commands.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Io {
    /// Reads that succeeded.
    pub read: Commands,
    /// Writes that succeeded.
    pub write: Commands,
    /// Other commands that succeeded.
    pub other: Commands,
    /// Commands that failed.
    pub errors: u64,
    /// Those of them that failed in the storage.
    pub media_errors: u64,
}

/// Totals of one kind of command.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Commands {
    /// How many there were.
    pub count: u64,
    /// The data that they moved.
    pub bytes: u64,
    /// The sum of their times from arrival to response.
    pub latency_seconds: f64,
    /// Counts by [`bucket_limit_us`], except that the last has no limit. Empty if `count` is zero.
    pub latency_buckets: Vec<u64>,
}

/// The commands in a bucket took less than this, and no less than the limit before.
pub fn bucket_limit_us(bucket: usize) -> f64 {
    (bucket as f64).exp2()
}

impl Io {
    /// Each kind of command, with its name.
    pub fn by_kind(&self) -> [(&'static str, &Commands); 3] {
        [("read", &self.read), ("write", &self.write), ("other", &self.other)]
    }
}

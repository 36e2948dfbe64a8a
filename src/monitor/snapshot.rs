//! What a server serves, to whom, and how much. It is the reply to `longbus_get_snapshot`.

use std::collections::BTreeMap;
use std::time::Duration;

use longbus_target::{CommandTotals, ControllerStatus, IoTotals, NamespaceStatus, SubsystemStatus};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::Object;
use crate::serve::Server;

#[derive(Default, Deserialize, Serialize)]
pub struct Snapshot {
    pub pid: u32,
    pub version: String,
    /// User and system time of all threads.
    pub cpu_seconds: f64,
    pub subsystems: Vec<Subsystem>,
    /// All that could not start, or has failed since.
    pub offline: Vec<Offline>,
}

#[derive(Deserialize, Serialize)]
pub struct Offline {
    pub object: String,
    pub reason: String,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Subsystem {
    pub nqn: String,
    pub listeners: Vec<String>,
    pub allow_any_host: bool,
    pub allowed_hosts: Vec<String>,
    pub namespaces: Vec<Namespace>,
    /// Those that are connected, and those that did I/O and left.
    pub hosts: Vec<Host>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Namespace {
    pub nsid: u32,
    pub disk: String,
    /// Why hosts cannot use it.
    pub offline: Option<String>,
    pub uuid: Option<Uuid>,
    pub size_bytes: u64,
    pub block_bytes: u32,
    pub read_only: bool,
    /// By their keys in the configuration file.
    pub limits: BTreeMap<String, u64>,
    pub io: Io,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Host {
    /// The peer's text.
    pub nqn: String,
    pub controllers: Vec<Controller>,
    pub io: Io,
}

#[derive(Deserialize, Serialize)]
pub struct Controller {
    pub id: u16,
    pub peer: String,
    pub listener: String,
    pub io_queues: usize,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Io {
    pub read: Commands,
    pub write: Commands,
    pub other: Commands,
    pub errors: u64,
    pub media_errors: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Commands {
    pub count: u64,
    pub bytes: u64,
    pub latency_seconds: f64,
    /// Counts by [`bucket_limit_us`], except that the last has no limit. Empty if `count` is zero.
    pub latency_buckets: Vec<u64>,
}

/// The commands in a bucket took less than this, and no less than the limit before.
pub fn bucket_limit_us(bucket: usize) -> f64 {
    (bucket as f64).exp2()
}

impl Snapshot {
    /// It waits for no disk and no I/O thread.
    pub fn of(server: &Server) -> Self {
        let (mut offline, mut missing) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let (unusable, current) = (server.offline(), server.current());
        for (key, error) in &unusable {
            offline.push(Offline { object: key.to_string(), reason: error.to_string() });
            if let Some(Object::Namespace(namespace)) = current.model.get(key) {
                let disk = current.model.disk(&namespace.disk);
                missing.entry(namespace.subsystem.clone()).or_default().push(Namespace {
                    nsid: namespace.nsid,
                    disk: disk.map(|disk| disk.storage.to_string()).unwrap_or_default(),
                    offline: Some(error.to_string()),
                    ..Namespace::default()
                });
            }
        }
        drop(current);
        let subsystems = server.effects.target.subsystems().into_iter().map(|status| {
            let missing = missing.remove(&status.nqn).unwrap_or_default();
            Subsystem::new(status, missing)
        });
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        Self {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            cpu_seconds: cpu.as_secs_f64(),
            subsystems: subsystems.collect(),
            offline,
        }
    }
}

impl Subsystem {
    fn new(status: SubsystemStatus, missing: Vec<Namespace>) -> Self {
        let mut namespaces: Vec<_> =
            status.namespaces.into_iter().map(Namespace::new).chain(missing).collect();
        namespaces.sort_by_key(|namespace| namespace.nsid);
        // One whose disk failed after it had started is in both lists.
        namespaces.dedup_by(|missing, served| {
            let same = missing.nsid == served.nsid;
            if same {
                served.offline = missing.offline.take();
            }
            same
        });
        let mut controllers = BTreeMap::<_, Vec<_>>::new();
        for one in &status.controllers {
            controllers.entry(&one.host_nqn).or_default().extend(Controller::new(one));
        }
        let hosts = status.host_io.iter().map(|(nqn, io)| Host {
            nqn: nqn.clone(),
            controllers: controllers.remove(nqn).unwrap_or_default(),
            io: io.into(),
        });
        Self {
            nqn: status.nqn,
            listeners: status.listeners.iter().map(|(address, _)| address.to_string()).collect(),
            allow_any_host: status.allow_any_host,
            allowed_hosts: status.hosts,
            namespaces,
            hosts: hosts.collect(),
        }
    }
}

impl Namespace {
    fn new(status: NamespaceStatus) -> Self {
        let limits = [
            ("max_iops", status.limits.iops),
            ("max_bandwidth", status.limits.bytes_per_second),
            ("max_read_bandwidth", status.limits.read_bytes_per_second),
            ("max_write_bandwidth", status.limits.write_bytes_per_second),
        ];
        let limits = limits.into_iter().filter_map(|(key, most)| Some((key.into(), most?.get())));
        Self {
            nsid: status.nsid,
            disk: status.disk.description,
            offline: (!status.reachable).then(|| "its storage cannot be reached".to_owned()),
            uuid: Some(status.uuid),
            size_bytes: status.disk.size_bytes,
            block_bytes: status.disk.block_bytes,
            read_only: status.disk.read_only,
            limits: limits.collect(),
            io: (&status.io).into(),
        }
    }
}

impl Controller {
    fn new(status: &ControllerStatus) -> Option<Self> {
        let first = status.queues.first()?;
        Some(Self {
            id: status.id,
            peer: first.peer.to_string(),
            listener: first.listener.to_string(),
            io_queues: status.queues.iter().filter(|queue| queue.qid != 0).count(),
        })
    }
}

impl Io {
    pub fn by_kind(&self) -> [(&'static str, &Commands); 3] {
        [("read", &self.read), ("write", &self.write), ("other", &self.other)]
    }
}

impl From<&IoTotals> for Io {
    fn from(totals: &IoTotals) -> Self {
        let [read, write, other] = [&totals.read, &totals.write, &totals.other].map(Commands::from);
        Self { read, write, other, errors: totals.errors, media_errors: totals.media_errors }
    }
}

impl From<&CommandTotals> for Commands {
    fn from(totals: &CommandTotals) -> Self {
        let count = totals.commands();
        let buckets = totals.histogram().map(|(_, commands)| commands).filter(|_| count > 0);
        Self {
            count,
            bytes: totals.bytes,
            latency_seconds: totals.latency.as_secs_f64(),
            latency_buckets: buckets.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_limits_are_the_targets() {
        let limits: Vec<_> = CommandTotals::default().histogram().map(|(limit, _)| limit).collect();
        let (last, finite) = limits.split_last().unwrap();
        assert_eq!(*last, Duration::MAX);
        for (bucket, limit) in finite.iter().enumerate() {
            assert_eq!(bucket_limit_us(bucket), limit.as_micros() as f64);
        }
    }
}

//! What happened between two snapshots.

use std::collections::BTreeMap;

use serde::Serialize;

use longbus_api::pools::Pool;
use longbus_api::snapshot::{Commands, Io, Snapshot, Subsystem, bucket_limit_us};

#[derive(Default, Serialize)]
pub struct Sample {
    pub seconds: f64,
    /// Of one core.
    pub cpu_percent: f64,
    /// Of the whole server.
    #[serde(flatten)]
    pub rates: Rates,
    pub subsystems: Vec<SubsystemRates>,
    /// As they were at its end.
    pub pools: Vec<Pool>,
}

#[derive(Serialize)]
pub struct SubsystemRates {
    pub nqn: String,
    #[serde(flatten)]
    pub rates: Rates,
    pub namespaces: Vec<NamespaceRates>,
    pub hosts: Vec<HostRates>,
}

#[derive(Serialize)]
pub struct NamespaceRates {
    pub nsid: u32,
    pub disk: String,
    pub offline: Option<String>,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Serialize)]
pub struct HostRates {
    pub nqn: String,
    pub controllers: usize,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Rates {
    /// Commands of every kind.
    pub iops: f64,
    pub read_iops: f64,
    pub write_iops: f64,
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub errors_per_second: f64,
    pub mean_latency_us: Option<f64>,
    /// The limit of the bucket that has the 99th percentile.
    pub p99_latency_us: Option<f64>,
}

impl Sample {
    pub fn between(old: &Snapshot, new: &Snapshot, seconds: f64) -> Self {
        let earlier: BTreeMap<_, _> = old.subsystems.iter().map(|one| (&one.nqn, one)).collect();
        let none = Subsystem::default();
        let mut all = Vec::new();
        let subsystems = new.subsystems.iter().map(|new| {
            let old = earlier.get(&new.nqn).copied().unwrap_or(&none);
            SubsystemRates::between(old, new, seconds, &mut all)
        });
        let subsystems = subsystems.collect();
        let cpu_percent = (new.cpu_seconds - old.cpu_seconds).max(0.0) / seconds * 100.0;
        Self {
            seconds,
            cpu_percent,
            rates: Rates::of(&all, seconds),
            subsystems,
            pools: new.pools.clone(),
        }
    }
}

impl SubsystemRates {
    /// Adds the I/O of each namespace to `all`.
    fn between(old: &Subsystem, new: &Subsystem, seconds: f64, all: &mut Vec<Io>) -> Self {
        let first = all.len();
        let earlier: BTreeMap<_, _> = old.namespaces.iter().map(|it| (it.nsid, &it.io)).collect();
        let namespaces = new.namespaces.iter().map(|one| {
            all.push(since(earlier.get(&one.nsid).copied(), &one.io));
            let rates = Rates::of(&all[all.len() - 1..], seconds);
            let disk = one.disk.clone();
            let offline = one.offline.clone();
            NamespaceRates { nsid: one.nsid, disk, offline, rates }
        });
        let namespaces = namespaces.collect();
        let earlier: BTreeMap<_, _> = old.hosts.iter().map(|it| (&it.nqn, &it.io)).collect();
        let hosts = new.hosts.iter().map(|one| HostRates {
            nqn: one.nqn.clone(),
            controllers: one.controllers.len(),
            rates: Rates::of(&[since(earlier.get(&one.nqn).copied(), &one.io)], seconds),
        });
        let hosts = hosts.filter(|host| host.controllers > 0 || host.rates.iops > 0.0).collect();
        Self { nqn: new.nqn.clone(), rates: Rates::of(&all[first..], seconds), namespaces, hosts }
    }
}

/// Counters that went down were made anew, so all of their count is recent.
fn since(old: Option<&Io>, new: &Io) -> Io {
    let commands = |old: &Commands, new: &Commands| {
        let earlier = old.latency_buckets.iter().chain(std::iter::repeat(&0));
        let buckets =
            new.latency_buckets.iter().zip(earlier).map(|(new, old)| new.checked_sub(*old));
        Some(Commands {
            count: new.count.checked_sub(old.count)?,
            bytes: new.bytes.checked_sub(old.bytes)?,
            latency_seconds: new.latency_seconds - old.latency_seconds,
            latency_buckets: buckets.collect::<Option<_>>()?,
        })
    };
    let difference = old.and_then(|old| {
        Some(Io {
            read: commands(&old.read, &new.read)?,
            write: commands(&old.write, &new.write)?,
            other: commands(&old.other, &new.other)?,
            errors: new.errors.checked_sub(old.errors)?,
            media_errors: new.media_errors.checked_sub(old.media_errors)?,
        })
    });
    difference.unwrap_or_else(|| new.clone())
}

impl Rates {
    fn of(all: &[Io], seconds: f64) -> Self {
        let rate = |count: fn(&Io) -> u64| all.iter().map(count).sum::<u64>() as f64 / seconds;
        let kinds = || all.iter().flat_map(Io::by_kind).map(|(_, commands)| commands);
        let count: u64 = kinds().map(|commands| commands.count).sum();
        let latency: f64 = kinds().map(|commands| commands.latency_seconds).sum();
        let buckets = kinds().map(|commands| commands.latency_buckets.len()).max().unwrap_or(0);
        let mut so_far = 0;
        let p99 = (0..buckets).find(|&bucket| {
            so_far += kinds().filter_map(|it| it.latency_buckets.get(bucket)).sum::<u64>();
            count > 0 && so_far >= count - count / 100
        });
        Self {
            iops: count as f64 / seconds,
            read_iops: rate(|io| io.read.count),
            write_iops: rate(|io| io.write.count),
            read_bytes_per_second: rate(|io| io.read.bytes),
            write_bytes_per_second: rate(|io| io.write.bytes),
            errors_per_second: rate(|io| io.errors),
            mean_latency_us: (count > 0).then(|| latency * 1e6 / count as f64),
            p99_latency_us: p99.map(bucket_limit_us),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads(latency_buckets: Vec<u64>, latency_seconds: f64) -> Io {
        let count = latency_buckets.iter().sum();
        let read = Commands { count, bytes: count * 512, latency_seconds, latency_buckets };
        Io { read, ..Io::default() }
    }

    #[test]
    fn rates_cover_only_the_interval() {
        let old = reads(vec![0, 0, 0, 500], 1.0);
        let new = reads(vec![0, 197, 2, 501], 1.5);
        let expected = Rates {
            iops: 100.0,
            read_iops: 100.0,
            read_bytes_per_second: 51_200.0,
            mean_latency_us: Some(2500.0),
            p99_latency_us: Some(4.0),
            ..Rates::default()
        };
        assert_eq!(Rates::of(&[since(Some(&old), &new)], 2.0), expected);
        assert_eq!(Rates::of(&[since(Some(&new), &new)], 2.0), Rates::default());
    }

    #[test]
    fn a_namespace_that_was_replaced_counts_from_zero() {
        let recent = since(Some(&reads(vec![900], 1.0)), &reads(vec![10], 0.1));
        assert_eq!(Rates::of(&[recent], 1.0).iops, 10.0);
    }
}

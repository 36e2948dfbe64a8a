//! The I/O of controllers that have gone, so that a host's totals outlast a reconnect.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::IoTotals;

/// Hosts choose their own names, so of the absent ones only the last this many are sure to be kept.
const MOST_ABSENT: usize = 1024;

#[derive(Default)]
pub(crate) struct Departed {
    /// By host name, each with the number of its latest departure.
    hosts: BTreeMap<String, (u64, IoTotals)>,
    departures: u64,
    /// How many hosts the last pruning left. It looks at every controller, so it must be rare.
    kept: usize,
}

impl Departed {
    /// `connected` names the hosts that still have a controller.
    pub fn add<'a>(&mut self, host: &str, io: &IoTotals, connected: impl Iterator<Item = &'a str>) {
        if *io == IoTotals::default() && !self.hosts.contains_key(host) {
            return;
        }
        self.departures += 1;
        let (departure, totals) = self.hosts.entry(host.to_owned()).or_default();
        *departure = self.departures;
        *totals += io;
        if self.hosts.len() > self.kept + MOST_ABSENT {
            let connected: BTreeSet<_> = connected.collect();
            let absent = self.hosts.iter().filter(|(name, _)| !connected.contains(name.as_str()));
            let mut departures: Vec<_> = absent.map(|(_, (departure, _))| *departure).collect();
            departures.sort_unstable();
            let oldest = departures.get(departures.len().saturating_sub(MOST_ABSENT));
            self.hosts.retain(|name, (departure, _)| {
                Some(&*departure) >= oldest || connected.contains(name.as_str())
            });
            self.kept = self.hosts.len();
        }
    }

    /// Each host's totals, the one that left first at the front.
    pub fn in_order(&self) -> Vec<(String, IoTotals)> {
        let mut all: Vec<_> = self.hosts.iter().collect();
        all.sort_by_key(|(_, (departure, _))| departure);
        all.into_iter().map(|(host, (_, io))| (host.clone(), io.clone())).collect()
    }

    pub fn totals(&self) -> BTreeMap<String, IoTotals> {
        self.hosts.iter().map(|(host, (_, io))| (host.clone(), io.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_that_have_been_away_longest_are_forgotten() {
        let mut departed = Departed::default();
        let io = IoTotals { errors: 1, ..Default::default() };
        for host in (0..2 * MOST_ABSENT + 2).chain([1500]) {
            departed.add(&host.to_string(), &io, ["0"].into_iter());
        }
        departed.add("idle", &IoTotals::default(), ["0"].into_iter());
        let totals = departed.totals();
        let errors =
            ["0", "1", "1025", "1026", "1500", "idle"].map(|host| Some(totals.get(host)?.errors));
        assert_eq!(errors, [Some(1), None, None, Some(1), Some(2), None]);
        assert_eq!(totals.len(), MOST_ABSENT + 1);
    }
}

//! What other servers of a shared disk were told of hosts that have no controller here.

use std::collections::BTreeMap;
use std::time::Instant;

use longbus_block::Inquiry;

/// When other servers were last told that a host has no controller here.
#[derive(Default)]
pub(crate) struct Absences(BTreeMap<u64, Instant>);

impl Absences {
    /// Another server is being told so.
    pub fn note(&mut self, host: u64) {
        self.0.retain(|_, told| told.elapsed() < Inquiry::ABSENCE_LASTS);
        self.0.insert(host, Instant::now());
    }

    /// Whether another server may still be writing for that host without asking this one.
    pub fn is_recent(&self, host: u64) -> bool {
        self.0.get(&host).is_some_and(|told| told.elapsed() < Inquiry::ABSENCE_LASTS)
    }
}

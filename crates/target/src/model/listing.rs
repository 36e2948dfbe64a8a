//! What discovery logs list. A host reads its log in many pieces, so that is worked out once.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use longbus_wire::Address;

use super::{Port, Subsystem};

/// When those that are kept have about this many entries, they are all forgotten.
const MOST_ENTRIES: usize = 1 << 19;
/// What one takes besides its entries, counted in entries.
const OVERHEAD: usize = 32;

/// All that decides what a log lists, besides the configuration.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Viewer {
    pub host_nqn: String,
    /// The identifier of the port that it asks.
    pub port: u16,
    pub reached: IpAddr,
}

pub(crate) struct Listing {
    pub generation: u64,
    /// A port without a subsystem stands for the discovery subsystem there.
    pub listeners: Vec<(Arc<Port>, Option<Arc<Subsystem>>)>,
    pub referrals: Vec<(Address, String)>,
}

#[derive(Default)]
pub(crate) struct Listings {
    all: HashMap<Viewer, Arc<Listing>>,
    entries: usize,
}

impl Listings {
    pub fn get(&self, viewer: &Viewer) -> Option<Arc<Listing>> {
        self.all.get(viewer).cloned()
    }

    /// Returns what has made way for it, to be dropped once no lock is held.
    pub fn keep(&mut self, viewer: Viewer, listing: Arc<Listing>) -> Option<Self> {
        let forgotten = (self.entries > MOST_ENTRIES).then(|| std::mem::take(self));
        self.entries += listing.listeners.len() + OVERHEAD * (1 + listing.referrals.len());
        self.all.insert(viewer, listing);
        forgotten
    }
}

//! The claim on an interface, which the engines on its addresses share.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};

use longbus_vi::{Buffer, Domain, DomainOptions, Vi, ViOptions};

use crate::engine::interface;
use crate::event::lock;
use crate::{Error, Result};

/// Memory is set aside for an engine on each of the interface's addresses, up to this many.
const MAX_ENGINES: usize = 4;
/// A domain has no room for more receive rings of the default size.
const MAX_VIS: usize = 32;
/// The longest burst needs half of this.
const LEAST_TRANSMIT_RING: usize = 128;

/// A network namespace, and the index of an interface in it.
type Place = (u64, u32);

static OPEN: Mutex<Vec<(Place, Weak<Card>)>> = Mutex::new(Vec::new());

pub struct Card(Domain);

pub fn failed(cause: impl ToString) -> Error {
    Error::Frames(cause.to_string().into())
}

impl Card {
    /// The claim on an interface. A new one has memory for `vis` virtual interfaces an engine.
    pub fn open(index: u32, vis: usize) -> Result<Arc<Self>> {
        let namespace = std::fs::metadata("/proc/thread-self/ns/net");
        let place = (namespace.map_err(Error::system("reading /proc"))?.ino(), index);
        let mut open = lock(&OPEN);
        open.retain(|(_, card)| card.strong_count() > 0);
        let same = open.iter().find(|(held, _)| *held == place);
        if let Some(card) = same.and_then(|(_, card)| card.upgrade()) {
            return Ok(card);
        }
        let (name, addresses) = interface::name_and_addresses(index)?;
        let mut options = DomainOptions::default();
        options.vis = Some((vis * addresses.clamp(1, MAX_ENGINES)).min(MAX_VIS));
        let domain = Domain::open(&name, &options).map_err(failed)?;
        // On AF_PACKET the kernel would get every packet as well.
        if let Some(reason) = domain.fallback_reason() {
            return Err(failed(reason));
        }
        let card = Arc::new(Self(domain));
        open.push((place, Arc::downgrade(&card)));
        Ok(card)
    }

    /// A virtual interface with a full receive ring, and the buffers for its transmit ring. Only a
    /// lane has one of those.
    pub fn vi(&self, lane: Option<usize>) -> Result<(Vi, Vec<Buffer>)> {
        let mut options = ViOptions::default();
        let (_, transmit) = options.ring_sizes().map_err(failed)?;
        options.transmit_ring = Some(lane.map_or(0, |_| transmit.max(LEAST_TRANSMIT_RING)));
        options.transmit_queue = lane.and_then(|lane| self.0.transmit_queues().cycle().nth(lane));
        // The ICRC covers all that matters.
        options.check_checksums = false;
        let crowded = || {
            let name = self.0.interface_name();
            failed(format!("the memory that was registered with {name:?} has run out"))
        };
        let mut vi = self.0.vi(&options).map_err(|error| match error {
            longbus_vi::Error::OutOfBuffers(_) => crowded(),
            other => failed(other),
        })?;
        let alloc = || self.0.memory().alloc().ok_or_else(crowded);
        while vi.receive_space() > 0 {
            vi.receive_init(alloc()?).map_err(failed)?;
        }
        vi.receive_push();
        let free = (0..vi.transmit_capacity()).map(|_| alloc()).collect::<Result<_>>()?;
        Ok((vi, free))
    }
}

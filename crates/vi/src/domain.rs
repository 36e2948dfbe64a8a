//! Protection domains.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use crate::error::During;
use crate::filter::{Class, Key};
use crate::interface::{self, Interface};
use crate::memory::{PREFIX_BYTES, lock};
use crate::xdp::{self, Card};
use crate::{DomainOptions, Error, Filter, Mac, Memory, Mode, Vi, ViOptions};

/// The most virtual interfaces in one domain.
pub(crate) const MAX_VIS: u32 = u64::BITS;
/// The most filters in one domain.
pub(crate) const MAX_FILTERS: usize = 4096;

/// A protection domain: a claim on an interface, the memory registered with it, and a table of
/// filters. A buffer of that memory works on every virtual interface of the domain.
///
/// Clones refer to the same domain. The claim ends with the last clone or [`Vi`], or with the
/// process.
#[derive(Clone)]
pub struct Domain(Arc<Shared>);

struct Shared {
    interface: Interface,
    memory: Memory,
    queues: Range<u32>,
    /// The AF_XDP claim; without one, AF_PACKET serves.
    card: Option<Arc<Card>>,
    fallback_reason: Option<Error>,
    /// Holds the card's extra addresses and promiscuity.
    memberships: OwnedFd,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// The slot of the virtual interface that has each filter.
    filters: HashMap<Key, u32>,
    class_counts: [u32; Class::COUNT],
    /// A bit for each slot in use.
    slots: u64,
}

impl Table {
    /// A bit for each class that has filters.
    fn classes(&self) -> u32 {
        self.class_counts.iter().rev().fold(0, |bits, &count| bits << 1 | u32::from(count > 0))
    }
}

/// Enough for each virtual interface's rings and each queue's stock. The first receive ring may
/// count twice.
fn default_memory(vis: usize, queues: usize, interface: &Interface) -> Result<Memory, Error> {
    if !(1..=MAX_VIS as usize).contains(&vis) {
        return Err(Error::Invalid(format!("a domain has 1 to {MAX_VIS} virtual interfaces")));
    }
    let (receive, transmit) = ViOptions::default().ring_sizes()?;
    let share = receive.next_power_of_two();
    let stock = queues * (xdp::DRIVER_STOCK + vis * share) + share;
    // A ring cycles through all its buffers, so small ones miss the caches and the TLB less.
    let buffer_bytes = if PREFIX_BYTES + interface.frame_bytes() <= 2048 { 2048 } else { 4096 };
    Memory::new(vis * (receive + transmit).max(1024) + stock, buffer_bytes)
}

impl Domain {
    /// Claims the interface `name` of the calling thread's network namespace.
    ///
    /// The kernel frees a closed claim late, so this waits up to two seconds for one that is in
    /// the way before failing with [`Error::InUse`].
    pub fn open(name: &str, options: &DomainOptions) -> Result<Self, Error> {
        let interface = Interface::find(name)?;
        let memberships = interface::packet_socket()?;
        let queues = options.queues.clone().unwrap_or(0..interface.receive_queues);
        if queues.is_empty() || queues.end > interface.receive_queues {
            let all = 0..interface.receive_queues;
            return Err(Error::Invalid(format!("{name:?} has queues {all:?}, not {queues:?}")));
        }
        let memory = match &options.memory {
            Some(memory) => memory.clone(),
            None => default_memory(options.vis.unwrap_or(4), queues.len(), &interface)?,
        };
        let (card, fallback_reason) = match options.mode {
            Some(Mode::Packet) => (None, None),
            mode => match Card::claim(&interface, &memory, queues.clone(), mode) {
                Ok(card) => (Some(Arc::new(card)), None),
                Err(error @ (Error::InUse(_) | Error::OutOfBuffers(_))) => return Err(error),
                Err(error) if mode.is_some() => return Err(error),
                Err(error) => (None, Some(error)),
            },
        };
        let table = Mutex::default();
        let shared =
            Shared { interface, memory, queues, card, fallback_reason, memberships, table };
        Ok(Self(Arc::new(shared)))
    }

    /// Makes a virtual interface; a domain has up to 64. Call it in the domain's network
    /// namespace.
    pub fn vi(&self, options: &ViOptions) -> Result<Vi, Error> {
        self.check()?;
        Vi::new(self.register()?, options)
    }

    /// The mode in use.
    pub fn mode(&self) -> Mode {
        self.0.card.as_ref().map_or(Mode::Packet, |card| card.mode())
    }

    /// Why AF_XDP is not in use, if [`Mode::Packet`] was not asked for.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.0.fallback_reason.as_ref()
    }

    /// The registered memory.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    /// The interface's name.
    pub fn interface_name(&self) -> &str {
        &self.0.interface.name
    }

    /// The interface's index.
    pub fn interface_index(&self) -> u32 {
        self.0.interface.index
    }

    /// The interface's address when the domain was opened.
    pub fn mac(&self) -> Mac {
        self.0.interface.mac
    }

    /// The interface's MTU when the domain was opened.
    pub fn mtu(&self) -> usize {
        self.0.interface.mtu
    }

    /// The card's queues that the domain has claimed.
    pub fn queues(&self) -> Range<u32> {
        self.0.queues.clone()
    }

    /// The card's queues that the domain can send on.
    pub fn transmit_queues(&self) -> Range<u32> {
        self.0.queues.start..self.0.queues.end.min(self.0.interface.transmit_queues)
    }

    /// Fails if the interface is down or gone. Receiving just falls silent then.
    pub fn check(&self) -> Result<(), Error> {
        let known = &self.0.interface;
        if Interface::find(&known.name)?.index == known.index {
            return Ok(());
        }
        Err(Error::NoInterface(known.name.clone()))
    }

    pub(crate) fn card(&self) -> Option<&Arc<Card>> {
        self.0.card.as_ref()
    }

    /// The slot of the virtual interface that a frame is for.
    pub(crate) fn classify(&self, frame: &[u8]) -> Option<u32> {
        let table = lock(&self.0.table);
        let mut keys = Filter::matching(frame).map(|filter| filter.key());
        keys.find_map(|key| {
            (table.class_counts[key.class()] > 0).then(|| table.filters.get(&key).copied())?
        })
    }

    fn register(&self) -> Result<Registration, Error> {
        let mut table = lock(&self.0.table);
        let slot = table.slots.trailing_ones();
        if slot == MAX_VIS {
            return Err(Error::Invalid(format!("a domain has up to {MAX_VIS} virtual interfaces")));
        }
        table.slots |= 1 << slot;
        Ok(Registration { domain: self.clone(), slot })
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Domain({:?}, {})", self.interface_name(), self.mode())
    }
}

/// One virtual interface's place in its domain's table.
pub(crate) struct Registration {
    pub(crate) domain: Domain,
    pub(crate) slot: u32,
}

impl Registration {
    pub(crate) fn add(&self, filter: &Filter) -> Result<(), Error> {
        filter.check()?;
        let shared = &self.domain.0;
        let key = filter.key();
        let mut table = lock(&shared.table);
        if table.filters.contains_key(&key) {
            return Err(Error::DuplicateFilter(*filter));
        }
        if table.filters.len() == MAX_FILTERS {
            return Err(Error::Invalid(format!("a domain has up to {MAX_FILTERS} filters")));
        }
        let admit = |admit| shared.interface.admit(&shared.memberships, filter, admit);
        admit(true).during("setting the card's address filter")?;
        if let Some(card) = &shared.card
            && let Err(error) =
                card.program().add(&key, self.slot, table.classes() | 1 << key.class())
        {
            let _ = admit(false);
            return Err(error);
        }
        table.filters.insert(key, self.slot);
        table.class_counts[key.class()] += 1;
        Ok(())
    }

    /// Removes a filter that [`add`](Self::add) accepted.
    pub(crate) fn remove(&self, filter: &Filter) -> Result<(), Error> {
        let shared = &self.domain.0;
        let key = filter.key();
        let mut table = lock(&shared.table);
        table.filters.remove(&key);
        table.class_counts[key.class()] -= 1;
        // This fails only if the interface is gone, and its addresses with it.
        let _ = shared.interface.admit(&shared.memberships, filter, false);
        shared.card.as_ref().map_or(Ok(()), |card| card.program().remove(&key, table.classes()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.domain.0.table).slots &= !(1 << self.slot);
    }
}

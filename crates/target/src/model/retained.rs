//! What a namespace leaves to those that follow it.

use std::fmt;
use std::sync::{Arc, Mutex};

use uuid::Uuid;

use super::reservation::Reservations;
use super::{Counters, IoTotals, lock};

/// A namespace's reservations and counters, which outlast its removal. It follows every change to
/// them until then, and does not keep the disk open.
///
/// See [`Target::retain_namespace`](crate::Target::retain_namespace).
#[derive(Clone)]
pub struct Retained(pub(crate) Arc<Lineage>);

/// Common to a namespace and those that take its place when it is changed.
pub(crate) struct Lineage {
    pub uuid: Uuid,
    pub counters: GroupCounters,
    /// A copy of those in force.
    pub reservations: Mutex<Reservations>,
    /// Held while the namespace is being changed.
    pub changing: Mutex<()>,
}

/// One set for each poll group.
#[derive(Clone)]
pub(crate) struct GroupCounters(Arc<[Counters]>);

impl Lineage {
    pub fn new(uuid: Uuid, groups: usize, earlier: Option<&Self>) -> Self {
        let counters = GroupCounters((0..groups).map(|_| Counters::default()).collect());
        earlier.inspect(|earlier| counters[0].start_from(&earlier.totals()));
        Self { uuid, counters, reservations: Reservations::new(uuid).into(), changing: ().into() }
    }

    pub fn totals(&self) -> IoTotals {
        self.counters.into_iter().collect()
    }

    pub fn reservations(&self) -> Reservations {
        lock(&self.reservations).clone()
    }
}

impl Retained {
    /// Whether any host has registered a reservation key.
    pub fn has_registrants(&self) -> bool {
        !self.0.reservations().registrants.is_empty()
    }
}

impl fmt::Debug for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Retained").field(&self.0.uuid).finish()
    }
}

impl std::ops::Index<usize> for GroupCounters {
    type Output = Counters;

    #[inline]
    fn index(&self, group: usize) -> &Counters {
        &self.0[group]
    }
}

impl<'a> IntoIterator for &'a GroupCounters {
    type Item = &'a Counters;
    type IntoIter = std::slice::Iter<'a, Counters>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

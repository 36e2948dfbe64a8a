//! What can be chosen when a namespace is made.

use std::collections::BTreeSet;
use std::sync::Arc;

use longbus_block::Record;
use uuid::Uuid;

use crate::{Handlers, Protection, Retained};

/// Settings of a namespace.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NamespaceOptions {
    /// From 1 to the subsystem's `max_namespaces`. By default, the lowest that is free.
    pub nsid: Option<u32>,
    /// By default, the backend's own.
    pub uuid: Option<Uuid>,
    /// By default, the bytes of the UUID. With all zeros it has none.
    pub nguid: Option<[u8; 16]>,
    /// By default it has none.
    pub eui64: Option<[u8; 8]>,
    /// By default, its namespace identifier.
    pub ana_group: Option<u32>,
    /// The only hosts that see it. By default, all that the subsystem admits do.
    pub hosts: Option<BTreeSet<String>>,
    /// Do not offer reservations.
    pub disable_reservations: bool,
    /// Protect each block with a guard and tags. An empty disk is labelled for it; any other must
    /// have been labelled alike.
    pub protection: Option<Protection>,
    /// For commands that the core is not to execute itself.
    pub handlers: Handlers,
    /// Where reservations are kept. Without it, hosts cannot make them persist through power loss.
    /// A backend that is shared keeps them itself.
    pub reservation_record: Option<Arc<dyn Record>>,
    /// The reservations and counters to start with. It is ignored if its UUID is another.
    pub retained: Option<Retained>,
}

//! A namespace in its place, and what the events of its shared storage do to it.

mod inquiry;
mod reservations;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use longbus_block::{Event, Watcher};

use super::{Barrier, Message, Namespace, Notice, Shared, Subsystem, lock};

/// A namespace with all that is needed to act on it.
pub(crate) struct Served {
    pub shared: Arc<Shared>,
    pub subsystem: Arc<Subsystem>,
    pub namespace: Arc<Namespace>,
}

/// Where a watcher finds its namespace. Whoever adds that holds the lock meanwhile, so an event is
/// either older than what the namespace starts with, or waits for it.
#[derive(Default)]
pub(crate) struct Place(Weak<Shared>, Weak<Subsystem>, Weak<Namespace>);

impl Place {
    pub fn of(Served { shared, subsystem, namespace }: &Served) -> Self {
        Self(Arc::downgrade(shared), Arc::downgrade(subsystem), Arc::downgrade(namespace))
    }

    pub fn watcher(place: Arc<Mutex<Self>>) -> Watcher {
        Box::new(move |event| {
            let served = lock(&place).served();
            served.map(|served| served.handle_event(event)).is_some()
        })
    }

    fn served(&self) -> Option<Served> {
        let shared = self.0.upgrade()?;
        let subsystem = self.1.upgrade()?;
        Some(Served { shared, subsystem, namespace: self.2.upgrade()? })
    }
}

impl Served {
    fn handle_event(&self, event: Event<'_>) {
        let Self { shared, subsystem, namespace } = self;
        match event {
            Event::Record(stored) => self.follow_reservations(stored),
            Event::Resized => self.resize(namespace.backend.info().size_bytes),
            Event::Reachable(reachable) => {
                if reachable {
                    subsystem.claim_ids(shared);
                }
                self.set_reachable(reachable);
            }
            // Their sockets may hold commands that they have long since sent to another server.
            Event::Lapsed => {
                shared.disconnect(subsystem, "this server has been out of touch", |one| {
                    namespace.is_visible_to(&one.host_nqn)
                })
            }
            Event::Inquiry(inquiry) => self.inquire(inquiry),
            Event::Ready => shared.broadcast(|| Message::Retry),
            _ => {}
        }
    }

    pub fn resize(&self, size_bytes: u64) {
        let Self { shared, namespace, .. } = self;
        if namespace.size_bytes.swap(size_bytes, Ordering::Relaxed) != size_bytes {
            shared.refresh(std::slice::from_ref(namespace));
            self.announce();
        }
    }

    /// Tells the hosts that see the namespace that it has changed.
    pub fn announce(&self) {
        let Self { shared, subsystem, namespace } = self;
        let notice = Notice::Namespace(namespace.nsid);
        shared.announce(subsystem, notice, |to| namespace.is_visible_to(&to.host_nqn));
    }

    pub fn set_reachable(&self, reachable: bool) {
        let Self { subsystem, namespace, .. } = self;
        let mut state = subsystem.state();
        let key = (namespace.ana_group, namespace.nsid);
        let changed =
            state.namespaces.get(&namespace.nsid).is_some_and(|now| Arc::ptr_eq(now, namespace))
                && if reachable && !namespace.is_absent() {
                    state.unreachable.remove(&key)
                } else {
                    state.unreachable.insert(key)
                };
        drop(state);
        if changed {
            self.announce_paths(&[namespace.ana_group]);
        }
    }

    /// Acts on a change to the members of ANA `groups`, or to whether they can be reached.
    pub fn announce_paths(&self, groups: &[u32]) {
        let Self { shared, subsystem, .. } = self;
        if !subsystem.ana_reporting {
            return;
        }
        let mut namespaces = subsystem.ana_changed();
        namespaces.retain(|one| groups.contains(&one.ana_group));
        let state = subsystem.state();
        let is_stuck = |one: &Arc<Namespace>| {
            !one.is_absent() && state.unreachable.contains(&(one.ana_group, one.nsid))
        };
        let any_stuck = namespaces.iter().any(is_stuck);
        drop(state);
        // Hosts that are told of a working path must find it so. Nothing is held up then.
        match any_stuck {
            false => shared.refresh(&namespaces),
            true => shared.start_refresh(&namespaces, &Barrier::new(|| ())),
        }
        shared.announce(subsystem, Notice::Ana, |_| true);
    }
}

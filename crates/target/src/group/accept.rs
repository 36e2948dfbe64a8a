//! Accepting connections and sharing them out among the poll groups.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use longbus_reactor::Interest;
use rustix::process::{Resource, getrlimit};

use super::{Core, Message, Token};
use crate::model::Port;
use crate::transport::{Connection, Listener};

/// The most connections taken from one listener in one turn, so that a flood holds up no I/O.
const ACCEPTS_PER_TURN: usize = 64;
/// Connections leave this many descriptors for disks, saved state and management.
const SPARE_DESCRIPTORS: u64 = 64;

#[derive(Default)]
pub(super) struct Acceptor {
    /// By port identifier.
    listeners: BTreeMap<u32, (Arc<Port>, Box<dyn Listener>)>,
    /// Those that failed, and are not watched until the next tick.
    paused: Vec<u32>,
    last_group: usize,
}

impl Acceptor {
    pub fn add(&mut self, core: &Core, port: Arc<Port>, listener: Box<dyn Listener>) {
        self.paused.push(port.id.into());
        self.listeners.insert(port.id.into(), (port, listener));
        self.resume(core);
    }

    pub fn remove(&mut self, core: &Core, port: &Arc<Port>) {
        let id = port.id.into();
        if let Some((_, listener)) = self.listeners.get(&id).filter(|(of, _)| Arc::ptr_eq(of, port))
        {
            // It is not registered while it is paused.
            let _ = core.reactor.deregister(listener);
            self.listeners.remove(&id);
        }
    }

    /// Stops listening. Another process may have the sockets too, which would keep them watched.
    pub fn clear(&mut self, core: &Core) {
        for (_, listener) in std::mem::take(self).listeners.into_values() {
            let _ = core.reactor.deregister(listener.as_fd());
        }
    }

    /// Every port, with a copy of its socket if that can move.
    pub fn save(&self) -> io::Result<Vec<(Arc<Port>, Option<OwnedFd>)>> {
        let save = |(port, listener): &(Arc<Port>, Box<dyn Listener>)| {
            let socket = listener.can_move().then(|| listener.as_fd().try_clone_to_owned());
            Ok((port.clone(), socket.transpose()?))
        };
        self.listeners.values().map(save).collect()
    }

    pub fn is_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn resume(&mut self, core: &Core) {
        self.paused.sort_unstable();
        self.paused.dedup();
        self.paused.retain(|&id| {
            self.listeners.get(&id).is_some_and(|(_, listener)| {
                core.reactor.register(listener, Token::Listener(id).into(), Interest::READ).is_err()
            })
        });
    }

    pub fn accept(&mut self, core: &mut Core, id: u32) {
        for _ in 0..ACCEPTS_PER_TURN {
            let Some((port, listener)) = self.listeners.get_mut(&id) else { return };
            match listener.accept() {
                Ok(Some(connection)) => {
                    let (port, short) = (port.clone(), is_short_of_descriptors(&**listener));
                    self.place(core, port, connection, short);
                }
                Ok(None) => return,
                Err(error) => {
                    core.warn(format_args!("cannot accept on {}: {error}", port.address));
                    let _ = core.reactor.deregister(listener);
                    return self.paused.push(id);
                }
            }
        }
    }

    fn place(
        &mut self,
        core: &mut Core,
        port: Arc<Port>,
        connection: Connection,
        is_short_of_descriptors: bool,
    ) {
        let groups = &core.shared.groups;
        let loads: Vec<_> =
            groups.iter().map(|one| one.connections.load(Ordering::Relaxed)).collect();
        let limit = core.shared.options.max_connections;
        if loads.iter().sum::<usize>() >= limit {
            let peer = connection.peer;
            return core
                .warn(format_args!("refused {peer}: there are {limit} connections already"));
        }
        if is_short_of_descriptors {
            let peer = connection.peer;
            return core.warn(format_args!("refused {peer}: the limit on open files is near"));
        }
        let in_turn = (1..=loads.len()).map(|step| (self.last_group + step) % loads.len());
        let idlest = in_turn.min_by_key(|&group| loads[group]).unwrap_or(0);
        let best = port.driver.transport.best_group(&connection, &loads);
        self.last_group = best.filter(|&group| group < loads.len()).unwrap_or(idlest);
        groups[self.last_group].connections.fetch_add(1, Ordering::Relaxed);
        core.shared.send(self.last_group, Message::Adopt(port, connection));
    }
}

/// The kernel gives out the lowest free number, so that tells whether the rest are taken.
fn is_short_of_descriptors(listener: &dyn Listener) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    listener.as_fd().try_clone_to_owned().map_or(true, |lowest| {
        u64::from(lowest.as_raw_fd().unsigned_abs()) + SPARE_DESCRIPTORS.min(limit / 4) > limit
    })
}

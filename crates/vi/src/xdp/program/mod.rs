//! The XDP program that steers frames, and the maps that drive it.

mod assembler;
mod code;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::bpf::{self, Map, MapKind};
use crate::Error;
use crate::domain::{MAX_FILTERS, MAX_VIS};
use crate::error::During;
use crate::filter::Key;
use crate::interface::Interface;

const NEEDS: &str = "CAP_BPF and CAP_NET_ADMIN";

pub(crate) struct Program {
    code: OwnedFd,
    /// One value: a bit for each class of key that has filters.
    classes: Map<4>,
    /// From a key to the slot of its virtual interface.
    filters: Map<{ Key::BYTES }>,
    /// From a slot and a queue to a socket.
    sockets: Map<4>,
    queues: u32,
}

impl Program {
    /// Loads a program for a card's first `queues` queues.
    pub(super) fn load(queues: u32, fragments: bool) -> Result<Self, Error> {
        let load = || -> io::Result<Self> {
            let classes = Map::new(MapKind::Array, 1)?;
            let filters = Map::new(MapKind::Hash, MAX_FILTERS)?;
            let sockets = Map::new(MapKind::Sockets, MAX_VIS as usize * queues as usize)?;
            let tables = code::Tables {
                classes: classes.descriptor(),
                filters: filters.descriptor(),
                sockets: sockets.descriptor(),
                queues: queues.cast_signed(),
            };
            let code = bpf::load(&code::assemble(&tables), fragments)?;
            Ok(Self { code, classes, filters, sockets, queues })
        };
        load().privileged("loading the XDP program", NEEDS)
    }

    /// Runs the program on an interface until the returned descriptor is closed.
    pub(super) fn attach(&self, interface: &Interface, native: bool) -> Result<OwnedFd, Error> {
        let action = if native { "attaching XDP in the driver" } else { "attaching generic XDP" };
        let link = bpf::attach(&self.code, interface.index, native).privileged(action, NEEDS);
        link.map_err(|error| match error.errno() {
            Some(libc::EBUSY | libc::EEXIST) => {
                Error::InUse(format!("the XDP hook of {:?}", interface.name))
            }
            _ => error,
        })
    }

    /// Adds a filter. `classes` has a bit for each class that then has filters.
    pub(crate) fn add(&self, key: &Key, slot: u32, classes: u32) -> Result<(), Error> {
        self.set_classes(classes)
            .and_then(|()| self.filters.set(&key.0, Some(slot)))
            .privileged("adding a filter", NEEDS)
    }

    pub(crate) fn remove(&self, key: &Key, classes: u32) -> Result<(), Error> {
        self.filters
            .set(&key.0, None)
            .and_then(|()| self.set_classes(classes))
            .privileged("removing a filter", NEEDS)
    }

    /// Sends a virtual interface's frames on one queue to `socket`, or to the kernel.
    pub(super) fn route(
        &self,
        slot: u32,
        queue: u32,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        let socket = socket.map(|socket| socket.as_raw_fd().cast_unsigned());
        let index = slot * self.queues + queue;
        self.sockets.set(&index.to_ne_bytes(), socket).privileged("steering to a socket", NEEDS)
    }

    fn set_classes(&self, classes: u32) -> io::Result<()> {
        self.classes.set(&[0; 4], Some(classes))
    }
}

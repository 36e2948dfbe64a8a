//! A stand-in for a disk that is not there yet.

use std::any::Any;
use std::io;
use std::sync::Arc;

use longbus_block::{Backend, Channel, Error, Info, Io, Op, OpKind, Submitted};

/// Stands in for a disk until [`change_namespace`](crate::Target::change_namespace) brings it.
///
/// Hosts see the namespace as usual, and can use its reservations. Their other commands wait, with
/// no buffers. Before a host would time one out, it gets a path error that asks it to try again.
/// With ANA reporting, the namespace's group is inaccessible, or at best non-optimised if it has
/// other disks that work.
#[derive(Debug)]
pub struct AbsentDisk {
    info: Info,
    pub(crate) is_shared: bool,
}

impl AbsentDisk {
    /// `info` is what the disk itself last gave, so its size includes any protection information.
    pub fn new(info: Info) -> Self {
        Self { info, is_shared: false }
    }

    /// For a disk that other servers serve too. It has the reservations, so those commands wait too.
    pub fn shared(info: Info) -> Self {
        Self { info, is_shared: true }
    }

    /// `backend`, if it is a stand-in.
    pub(crate) fn of(backend: &dyn Backend) -> Option<&Self> {
        (backend as &dyn Any).downcast_ref()
    }
}

impl Backend for AbsentDisk {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(AbsentChannel))
    }
}

/// Only a flush of all namespaces, and a write that another target had begun to fetch, get here.
struct AbsentChannel;

impl Channel for AbsentChannel {
    fn submit(&mut self, _io: &mut Io, op: Op) -> Submitted {
        let result = if op.kind == OpKind::Flush { Ok(()) } else { Err(Error::ShutOut) };
        Submitted::Done(op.complete(result))
    }
}

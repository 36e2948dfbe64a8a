//! Namespaces as one thread uses them. Each is opened at its first command there.

use std::collections::HashMap;
use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use longbus_block::Channel;
use longbus_wire::Status;
use slab::Slab;

use super::{Core, Stage};
use crate::model::{Barrier, Namespace, Subsystem};
use crate::transport::RequestId;

pub(crate) struct View {
    pub channel: Box<dyn Channel>,
    pub namespace: Arc<Namespace>,
    pub block_shift: u32,
    pub blocks: u64,
    /// Requests that are bound to it.
    users: usize,
    /// Of those, the ones that only send what they read. A slow host holds up no removal.
    pub lent_for_reading: usize,
    /// Buffers of requests that are in the backend or blocked before it.
    pub buffers_held: usize,
    /// It is out of the index, and goes with its last user.
    retired: bool,
    barrier: Option<Barrier>,
    /// Keeps the address in its key from being reused.
    subsystem: Arc<Subsystem>,
}

#[derive(Default)]
pub(crate) struct Views {
    all: Slab<View>,
    /// By the subsystem's address and the namespace identifier.
    index: HashMap<(usize, u32), usize>,
}

impl Views {
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Lets a removal go on once a retired view can no longer change the disk.
    fn settle(&mut self, key: usize) {
        let view = &mut self.all[key];
        if view.users == 0 {
            // The backend must be closed by the time that the control call returns.
            let barrier = view.barrier.take();
            self.all.remove(key);
            drop(barrier);
        } else if view.users == view.lent_for_reading {
            view.barrier = None;
        }
    }
}

impl Index<usize> for Views {
    type Output = View;

    #[inline]
    fn index(&self, key: usize) -> &View {
        &self.all[key]
    }
}

impl IndexMut<usize> for Views {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut View {
        &mut self.all[key]
    }
}

fn index_key(subsystem: &Arc<Subsystem>, nsid: u32) -> (usize, u32) {
    (Arc::as_ptr(subsystem).addr(), nsid)
}

impl Core {
    /// Binds a request to a namespace of its controller, which stays open for it.
    #[inline]
    pub(super) fn bind(&mut self, id: RequestId, nsid: u32) -> Result<usize, Status> {
        let key = match self.queue(self.slots[id].queue).last_view {
            Some((last, key)) if last == nsid => key,
            _ => self.find_view(id, nsid)?,
        };
        self.views[key].users += 1;
        self.slots[id].view = Some(key);
        Ok(key)
    }

    #[inline]
    pub(super) fn unbind(&mut self, id: RequestId) {
        let slot = &mut self.slots[id];
        let Some(key) = slot.view.take() else { return };
        let view = &mut self.views[key];
        view.buffers_held -= mem::take(&mut slot.buffers_in_backend);
        if mem::take(&mut slot.orphan) {
            view.namespace.orphans.fetch_sub(1, Ordering::Release);
        }
        view.users -= 1;
        if view.retired {
            self.views.settle(key);
        }
    }

    fn find_view(&mut self, id: RequestId, nsid: u32) -> Result<usize, Status> {
        let queue = self.slots[id].queue;
        let controller = self.queue(queue).controller.as_ref();
        let subsystem = &controller.ok_or(Status::COMMAND_SEQUENCE_ERROR)?.subsystem;
        let key = match self.views.index.get(&index_key(subsystem, nsid)) {
            Some(&key) => key,
            None => self.open_view(subsystem.clone(), nsid)?,
        };
        self.queue_mut(queue).last_view = Some((nsid, key));
        Ok(key)
    }

    #[cold]
    fn open_view(&mut self, subsystem: Arc<Subsystem>, nsid: u32) -> Result<usize, Status> {
        let namespace = subsystem.namespace(nsid).ok_or(Status::INVALID_NAMESPACE)?;
        let info = &namespace.info;
        let channel = namespace.backend.clone().open(&mut self.io).map_err(|error| {
            self.warn(format_args!("cannot use {}: {error}", info.description));
            Status::NAMESPACE_NOT_READY
        })?;
        let block_shift = info.block_bytes.trailing_zeros();
        self.views.index.insert(index_key(&subsystem, nsid), self.views.all.vacant_key());
        Ok(self.views.all.insert(View {
            channel,
            block_shift,
            blocks: info.size_bytes >> block_shift,
            namespace,
            users: 0,
            lent_for_reading: 0,
            buffers_held: 0,
            retired: false,
            barrier: None,
            subsystem,
        }))
    }

    /// Stops using a namespace, and holds `barrier` until nothing here can change it.
    pub(super) fn retire(&mut self, namespace: Arc<Namespace>, barrier: Barrier) {
        let mut views = self.views.all.iter_mut();
        let found =
            views.find(|(_, view)| !view.retired && Arc::ptr_eq(&view.namespace, &namespace));
        let nsid = namespace.nsid;
        drop(namespace);
        let Some((key, view)) = found else { return };
        self.views.index.remove(&index_key(&view.subsystem, nsid));
        for (_, queue) in &mut self.queues {
            queue.last_view.take_if(|(_, last)| *last == key);
        }
        let bound = self.slots.in_use().filter(|(_, slot)| slot.view == Some(key));
        for id in bound.map(|(id, _)| id).collect::<Vec<_>>() {
            if !self.cancel(id, Status::INVALID_NAMESPACE) && self.slots.is(id, Stage::Blocked) {
                self.complete(id, Err(Status::INVALID_NAMESPACE));
            }
        }
        (self.views[key].retired, self.views[key].barrier) = (true, Some(barrier));
        self.views.settle(key);
    }
}

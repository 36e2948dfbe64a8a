//! Protection domains, and the keys and address handles in them.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use longbus_roce::{self as roce, Keys, Refusal, Route};

use super::device::{Engine, next_handle};
use super::frames::Hold;
use super::queue_pair::QueuePair;
use super::queues::SharedQueue;
use super::random;
use crate::event::lock;
use crate::provider::{self, Setup};
use crate::{Access, Capacity, Error, Path, Result};

/// Keys are drawn at random from 2^24, so a draw this often in vain means that few are left.
const KEY_DRAWS: usize = 64;

pub struct Domain {
    engine: Arc<Engine>,
    number: u32,
}

impl Domain {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, number: next_handle() }
    }

    /// Adds a random key to every lane, each of which has its own copy of the table.
    fn add_key(&self, add: impl Fn(&mut Keys, u32) -> Result<(), Refusal>) -> Result<Key> {
        let _in_step = lock(&self.engine.keys);
        for _ in 0..KEY_DRAWS {
            let key = random()?;
            let mut lanes = self.engine.lanes().iter();
            if lanes.all(|lane| lane.with(|core| add(core.adapter.keys(), key)).is_ok()) {
                return Ok(Key { engine: Arc::clone(&self.engine), key });
            }
        }
        Err(Error::System { call: "allocating a key", errno: libc::ENOMEM })
    }
}

impl provider::Domain for Domain {
    unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn provider::Registration>> {
        let start = memory.as_ptr().expose_provenance();
        let access = roce::Access::from_bits_truncate(access.bits());
        let range = || start..start + memory.len();
        Ok(Box::new(self.add_key(|keys, key| keys.add_region(key, self.number, range(), access))?))
    }

    fn create_window(&self) -> Result<Box<dyn provider::Window>> {
        Ok(Box::new(Window(self.add_key(|keys, key| keys.add_window(key, self.number))?)))
    }

    fn create_address(&self, path: &Path) -> Result<Box<dyn provider::AddressHandle>> {
        let (route, _hold) = self.engine.route(path)?;
        Ok(Box::new(AddressHandle { route: Arc::new(route), _hold }))
    }

    fn create_shared_queue(
        &self,
        size: Capacity,
        context: u64,
    ) -> Result<Box<dyn provider::SharedQueue>> {
        Ok(Box::new(SharedQueue::new(self.engine.own_lane(), self.number, size, context)?))
    }

    fn create_queue_pair(&self, setup: &Setup<'_>) -> Result<Box<dyn provider::QueuePair>> {
        Ok(Box::new(QueuePair::new(Arc::clone(&self.engine), self.number, setup)?))
    }
}

struct Key {
    engine: Arc<Engine>,
    key: u32,
}

impl Key {
    fn remove(&self) {
        let _in_step = lock(&self.engine.keys);
        for lane in self.engine.lanes() {
            lane.with(|core| core.adapter.keys().remove(self.key));
        }
    }
}

impl provider::Registration for Key {
    fn handle(&self) -> usize {
        self.key as usize
    }

    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }

    fn deregister(&self) -> Result<()> {
        self.remove();
        Ok(())
    }
}

struct Window(Key);

impl Drop for Window {
    fn drop(&mut self) {
        self.0.remove();
    }
}

impl provider::Window for Window {
    fn handle(&self) -> usize {
        self.0.key as usize
    }

    fn key(&self) -> u32 {
        self.0.key
    }
}

struct AddressHandle {
    /// An allocation of its own, so that its address survives moves of the handle.
    route: Arc<Route>,
    _hold: Option<Hold>,
}

impl provider::AddressHandle for AddressHandle {
    fn handle(&self) -> usize {
        ptr::from_ref::<Route>(&self.route).expose_provenance()
    }
}

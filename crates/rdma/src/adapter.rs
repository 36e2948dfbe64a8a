//! What all threads share on one device: a protection domain, and the memory registered in it.
//!
//! Nothing here is ever exposed, so no host can name the target's memory.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use longbus_verbs::{Access, Device, Domain, MemoryRegion, Provider, Region};

/// The devices that are in use.
pub(crate) struct Adapters {
    pool: Region,
    /// How many poll groups there are.
    pub groups: usize,
    open: Mutex<Vec<Weak<Adapter>>>,
}

impl Adapters {
    pub fn new(pool: Region, groups: usize) -> Self {
        Self { pool, groups, open: Mutex::default() }
    }

    /// The first use of a device registers the pool there.
    pub fn get(&self, device: &Device) -> io::Result<Arc<Adapter>> {
        let mut open = lock(&self.open);
        open.retain(|adapter| adapter.strong_count() > 0);
        let mut live = open.iter().filter_map(Weak::upgrade);
        if let Some(adapter) = live.find(|adapter| adapter.domain.device() == device) {
            return Ok(adapter);
        }
        let domain = Domain::new(device)?;
        let pool = domain.register(&self.pool, Access::LOCAL_WRITE).map_err(|cause| {
            let size = self.pool.len() >> 20;
            let name = &device.attributes().name;
            io::Error::other(format!(
                "cannot register the pool of {size} MiB with {name}: {cause}; \
                 raise the limit on locked memory (ulimit -l), or make the pool smaller"
            ))
        })?;
        let adapter = Arc::new(Adapter { domain, _pool: pool });
        open.push(Arc::downgrade(&adapter));
        Ok(adapter)
    }
}

pub(crate) struct Adapter {
    pub domain: Domain,
    _pool: MemoryRegion,
}

impl Adapter {
    pub fn is_engine(&self) -> bool {
        self.domain.device().attributes().provider == Provider::Engine
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

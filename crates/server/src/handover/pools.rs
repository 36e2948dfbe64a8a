//! The old process's pools, through an upgrade.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::effects::{OpenPool, Pools};
use crate::error::Error;
use crate::pool::Pool;

/// Pools that are on their way to another process. They go on here if this is dropped.
pub struct Leaving(Vec<OpenPool>);

impl Leaving {
    /// Hosts go on meanwhile.
    pub fn prepare(pools: &Pools, timeout: Duration) -> Result<Self> {
        let leaving = Self(pools.all());
        leaving.each(timeout, |pool| pool.prepare_handover())?;
        Ok(leaving)
    }

    /// Where each has left off, by its name. They write nothing more.
    pub fn freeze(&self, timeout: Duration) -> Result<BTreeMap<String, Value>> {
        self.each(timeout, |pool| pool.freeze())
    }

    /// The other process has them.
    pub fn leave(self) {
        mem::forget(self);
    }

    /// A pool whose storage is stuck must not keep the hosts of other disks waiting.
    fn each<T: Send + 'static>(
        &self,
        timeout: Duration,
        step: fn(&dyn Pool) -> Result<T, Error>,
    ) -> Result<BTreeMap<String, T>> {
        let (start, mut waits) = (Instant::now(), Vec::new());
        for pool in &self.0 {
            let (open, (done, outcome)) = (pool.open.clone(), mpsc::sync_channel(0));
            thread::Builder::new().spawn(move || {
                if done.send(step(&*open)).is_err() {
                    open.thaw();
                }
            })?;
            waits.push((pool, outcome));
        }
        let wait = |(pool, outcome): (&OpenPool, mpsc::Receiver<Result<T, Error>>)| {
            let name = pool.definition.name.clone();
            let outcome = outcome.recv_timeout(timeout.saturating_sub(start.elapsed())).ok();
            let outcome =
                outcome.with_context(|| format!("pool {name:?} waits for its storage"))?;
            Ok((name, outcome.map_err(|error| pool.blame(error))?))
        };
        waits.into_iter().map(wait).collect()
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.iter().for_each(|pool| pool.open.thaw());
    }
}

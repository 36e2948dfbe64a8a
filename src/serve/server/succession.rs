//! The model during an upgrade.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::{Effects, Error, Key, Model, Saved, Server, Store, lock};

/// Changes wait until this is dropped.
pub struct Held<'a> {
    server: &'a Server,
    declared: MutexGuard<'a, Model>,
}

impl Held<'_> {
    /// All that another process needs to serve the same.
    pub fn saved(&self) -> Saved {
        // The extents are in the state folder.
        let model = self.server.current().model.clone();
        Saved { model, declared: self.declared.clone(), ..Saved::default() }
    }

    /// Has every change fail from now on, those that wait included.
    pub fn refuse(self, reason: &'static str) {
        self.server.current().refusal = Some(reason);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.server.current().held = false;
        self.server.settled.notify_all();
    }
}

impl Server {
    /// Starts what another process serves, and saves nothing. What is `postponed` stays offline
    /// until a reload; what was `offline` there may be so here.
    pub fn take_over(
        effects: Effects,
        store: Option<Store>,
        saved: Saved,
        postponed: &BTreeSet<Key>,
        offline: &BTreeSet<Key>,
    ) -> Result<Self, Error> {
        let server = Self::new(effects, store, saved.declared);
        let mut now = saved.model.clone();
        postponed.iter().for_each(|key| now.set(key, None));
        server.start_all(&now, |key| !offline.contains(key), || Ok(()))?;
        let mut current = server.current();
        for key in postponed {
            current.model.set(key, saved.model.get(key).cloned());
            current.offline.insert(key.clone(), Error::invalid("the old process still has it"));
        }
        drop(current);
        Ok(server)
    }

    /// Waits for the changes that are under way, and holds up any others.
    pub fn hold_changes(&self, patience: Duration) -> Result<Held<'_>, Error> {
        let (start, stuck) =
            (Instant::now(), || Error::invalid("another change is under way; try again after it"));
        // A reload holds the declaration, and must not be made to wait while it does.
        let declared = loop {
            match self.declared.try_lock() {
                Ok(declared) => break declared,
                Err(_) if start.elapsed() > patience => return Err(stuck()),
                Err(_) => thread::sleep(Duration::from_millis(5)),
            }
        };
        let held = Held { server: self, declared };
        let mut current = self.current();
        current.held = true;
        let waited = self.settled.wait_timeout_while(current, patience, |it| !it.busy.is_empty());
        let settled = waited.unwrap_or_else(PoisonError::into_inner).0.busy.is_empty();
        if settled { Ok(held) } else { Err(stuck()) }
    }

    /// A copy of the descriptor that holds the state folder's lock.
    pub fn state_folder(&self) -> io::Result<Option<File>> {
        self.store.as_ref().map(|store| lock(store).folder().try_clone()).transpose()
    }
}

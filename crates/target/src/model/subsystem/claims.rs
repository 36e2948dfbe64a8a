//! Controller identifiers of a subsystem that several servers offer.
//!
//! A server issues only identifiers that it has claimed on every shared disk of the subsystem. So
//! two servers with any disk in common never issue the same. They are claimed in batches, ahead of
//! need, by a thread that lives while there is work.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::{io, mem, thread};

use uuid::Uuid;

use super::{State, Subsystem};
use crate::model::Shared;

/// The most that are claimed at once: room for a thousand servers.
const BATCH: usize = 64;
/// Enough to go past every identifier that the other disks turn out not to have free.
const MOST_BATCHES: usize = 1024;

#[derive(Default)]
pub(crate) struct Claims {
    /// Other servers offer the subsystem, even while none of its shared disks is open.
    always: bool,
    /// Those that are claimed. `None` while nothing is shared, when any may be issued.
    ids: Option<BTreeSet<u16>>,
    /// How many shared disks were ever added, and how many of those `ids` takes into account.
    disks_added: u64,
    disks_claimed: u64,
    /// The namespaces that had a shared disk when the thread last looked.
    namespaces: BTreeSet<Uuid>,
    /// Controllers that are older than some shared disk, where another server may have their
    /// identifiers.
    unchecked: BTreeSet<u16>,
    /// For dropping those.
    target: Weak<Shared>,
    pub working: bool,
    /// Something has changed since the thread last looked.
    stale: bool,
}

impl Claims {
    pub fn new(always: bool) -> Self {
        Self { always, ids: always.then(BTreeSet::new), ..Self::default() }
    }

    /// Nothing is issued until it has been claimed on the new disk too.
    pub fn add_disk(&mut self, namespace: Uuid, controllers: impl Iterator<Item = u16>) {
        self.ids.get_or_insert_default();
        self.disks_added += 1;
        // A disk that is opened anew would find the claims of the one that it replaces.
        if !self.namespaces.contains(&namespace) {
            self.unchecked.extend(controllers);
        }
    }

    pub fn allows(&self, id: u16) -> bool {
        let is_current = self.disks_claimed == self.disks_added;
        self.ids.as_ref().is_none_or(|ids| is_current && ids.contains(&id))
    }
}

impl Subsystem {
    pub fn set_shared(self: &Arc<Self>, shared: bool) {
        let mut state = self.state();
        if mem::replace(&mut state.claims.always, shared) != shared {
            state.claims.ids.get_or_insert_default();
            self.review_claims(&mut state);
        }
    }

    /// One of its shared disks can be reached.
    pub fn claim_ids(self: &Arc<Self>, target: &Arc<Shared>) {
        let mut state = self.state();
        state.claims.target = Arc::downgrade(target);
        self.review_claims(&mut state);
    }

    /// A narrow range is claimed in smaller batches, so that several servers fit into it.
    fn batch(&self) -> usize {
        (self.controller_ids.len() / 16).clamp(1, BATCH)
    }

    pub fn lacks_claims(&self, state: &State) -> bool {
        let enough = self.batch().div_ceil(2);
        state.claims.ids.as_ref().is_some_and(|ids| {
            let is_free =
                |id: &&u16| state.claims.allows(**id) && !state.controllers.contains_key(id);
            ids.iter().filter(is_free).take(enough).count() < enough
        })
    }

    /// Starts to bring the claims into line with the namespaces and controllers, if any disk is or
    /// was shared.
    pub fn review_claims(self: &Arc<Self>, state: &mut State) {
        let has_disk = || state.namespaces.values().any(|one| one.backend.sharing().is_some());
        let claims = &mut state.claims;
        // With no disk to ask and nothing to give up, a Connect has no reason to wait.
        let is_idle = claims.always && claims.ids.iter().all(BTreeSet::is_empty) && !has_disk();
        claims.stale = claims.ids.is_some() && (claims.working || !is_idle);
        if claims.stale && !claims.working {
            let subsystem = self.clone();
            let thread = thread::Builder::new().name("longbus-claim".into());
            claims.working = thread.spawn(move || subsystem.work_on_claims()).is_ok();
        }
    }

    fn work_on_claims(&self) {
        loop {
            let mut state = self.state();
            state.claims.working = mem::take(&mut state.claims.stale);
            if !state.claims.working {
                return;
            }
            drop(state);
            // The disk logs its own trouble, and this is tried again when it can be reached.
            if let Err(error) = self.claim() {
                tracing::debug!("cannot claim controller identifiers of {:?}: {error}", self.nqn);
            }
        }
    }

    fn claim(&self) -> io::Result<()> {
        let mut new = BTreeSet::new();
        for _ in 0..MOST_BATCHES {
            let mut state = self.state();
            let disks: Vec<_> =
                state.namespaces.values().filter_map(|one| one.backend.sharing()).collect();
            let shared = state.namespaces.values().filter(|one| one.backend.sharing().is_some());
            state.claims.namespaces = shared.map(|one| one.uuid).collect();
            let Some(first) = disks.first() else {
                state.claims.ids = state.claims.always.then(BTreeSet::new);
                state.claims.unchecked.clear();
                break;
            };
            new.extend(state.claims.ids.iter().flatten());
            // A controller may be older than the first shared disk, or than this process.
            let wanted = new.iter().chain(state.controllers.keys()).copied().collect();
            let disks_added = state.claims.disks_added;
            drop(state);
            let mut contested = BTreeSet::new();
            for disk in &disks {
                contested.append(&mut disk.keep_ids(&wanted)?);
            }
            let mut state = self.state();
            state.claims.ids = Some(&new - &contested);
            state.claims.disks_claimed = disks_added;
            self.drop_duplicates(&mut state, &contested);
            if !self.lacks_claims(&state) {
                break;
            }
            drop(state);
            new = first.take_ids(self.controller_ids.clone(), self.batch())?;
            if new.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Their hosts connect again. Other controllers may be contested too, but only by the process
    /// that handed them over.
    fn drop_duplicates(&self, state: &mut State, contested: &BTreeSet<u16>) {
        let claims = &mut state.claims;
        let is_current = claims.disks_claimed == claims.disks_added;
        let Some(target) = claims.target.upgrade().filter(|_| is_current) else { return };
        for id in mem::take(&mut claims.unchecked).intersection(contested) {
            if let Some(controller) = state.controllers.get(id) {
                tracing::warn!(
                    "dropped controller {id} of host {:?} in {:?}: another server has its identifier",
                    controller.host_nqn,
                    self.nqn
                );
                controller.end(&target, None);
            }
        }
    }
}

//! Controller identifiers of a subsystem that several servers offer.
//!
//! A server issues only identifiers that it has claimed on every shared disk of the subsystem. So
//! two servers with any disk in common never issue the same. They are claimed in batches, ahead of
//! need, by a thread that lives while there is work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{io, mem, thread};

use super::Subsystem;
use super::subsystem::State;

/// The most that are claimed at once: room for a thousand servers.
const BATCH: usize = 64;
/// Enough to go past every identifier that the other disks turn out not to have free.
const MOST_BATCHES: usize = 1024;

#[derive(Default)]
pub(crate) struct Claims {
    /// Those that may be issued. `None` without a shared disk, when any may.
    pub ids: Option<BTreeSet<u16>>,
    pub working: bool,
    /// Something has changed since the thread last looked.
    stale: bool,
}

impl Subsystem {
    /// A narrow range is claimed in smaller batches, so that several servers fit into it.
    fn batch(&self) -> usize {
        (self.controller_ids.len() / 16).clamp(1, BATCH)
    }

    pub fn lacks_claims(&self, state: &State) -> bool {
        let enough = self.batch().div_ceil(2);
        state.claims.ids.as_ref().is_some_and(|ids| {
            ids.iter().filter(|id| !state.controllers.contains_key(id)).take(enough).count()
                < enough
        })
    }

    /// Starts to bring the claims into line with the namespaces and controllers, if any disk is or
    /// was shared.
    pub fn review_claims(self: &Arc<Self>, state: &mut State) {
        let claims = &mut state.claims;
        claims.stale = claims.ids.is_some();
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
            let Some(first) = disks.first() else {
                state.claims.ids = None;
                break;
            };
            new.extend(state.claims.ids.iter().flatten());
            // A controller may be older than the first shared disk, or than this process.
            let wanted = new.iter().chain(state.controllers.keys()).copied().collect();
            drop(state);
            for disk in &disks {
                new = &new - &disk.keep_ids(&wanted)?;
            }
            let mut state = self.state();
            state.claims.ids = Some(new);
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
}

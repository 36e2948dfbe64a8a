//! Roll calls: every other member answers that it is up to date, or is put on the blocklist.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use super::answer::{DONE, message};
use super::{Gateway, no_session};
use crate::gate::{Proof, now};
use crate::session::Session;

/// How long a round waits for answers, at first and at most. Ceph counts whole seconds.
const ROUND_SECONDS: [u64; 2] = [2, 16];
/// A member is shut out when it has been silent for this long.
const SILENCE: Duration = Duration::from_secs(4);
/// Or when it has answered for this long that it is not done. Linux waits 30 s for a command.
const DELAY: Duration = Duration::from_secs(20);
/// The least time that a round takes if another follows.
const PAUSE: Duration = Duration::from_millis(100);

/// How long a member has kept a roll call waiting, in rounds that the cluster carried out.
#[derive(Default)]
struct Wait {
    silent: Duration,
    all: Duration,
}

impl Gateway {
    /// The thread that calls the roll for writes.
    pub(super) fn make_calls(&self) {
        let mut logged = String::new();
        loop {
            let mut state = self.wait_until(Duration::MAX, |state| {
                state.leaving || state.gate.wants_roll_call && state.session().is_some()
            });
            if state.leaving {
                return;
            }
            let Some(session) = state.session().cloned() else { continue };
            let revision = state.ledger.revision;
            drop(state);
            let cause = self.call_roll(&session, revision).err().map(|error| error.to_string());
            let mut state = self.state();
            // Writes that the call has not covered ask again. So does a new session.
            state.gate.wants_roll_call = !state.is_current(&session);
            let cause = cause.filter(|_| !state.gate.wants_roll_call).unwrap_or_default();
            drop((state, session));
            if !cause.is_empty() {
                if cause != logged {
                    tracing::error!("writes to {self:?} wait for the other gateways: {cause}");
                }
                drop(self.wait_until(10 * PAUSE, |state| state.leaving));
            }
            logged = cause;
        }
    }

    /// Returns once every other member has `revision` in force and has finished the writes that it
    /// had begun, or can write no more.
    pub(super) fn call_roll(&self, session: &Session, revision: u64) -> io::Result<()> {
        let began = now();
        let revision = self
            .call_rounds(session, revision)
            .inspect_err(|error| self.note_failure(session, error))?;
        let mut state = self.state();
        if !state.is_current(session) {
            return Err(no_session());
        }
        // Calls may overlap, and each stands on its own.
        if state.gate.proof.is_none_or(|old| (old.revision, old.began) < (revision, began)) {
            state.gate.proof = Some(Proof { began, revision });
        }
        Ok(())
    }

    fn call_rounds(&self, session: &Session, mut revision: u64) -> io::Result<u64> {
        let serial = {
            let mut state = self.state();
            state.serial += 1;
            state.serial
        };
        let (mut done, mut waits) = (BTreeSet::from([session.id]), BTreeMap::<u64, Wait>::new());
        let [mut seconds, most_seconds] = ROUND_SECONDS;
        loop {
            let mut missing = self.members_at(session, revision)?;
            missing.retain(|member| !done.contains(member));
            if missing.is_empty() {
                return Ok(revision);
            }
            let began = now();
            let answers =
                session.home.notify(&session.ledger_name, &message(revision, serial), seconds)?;
            done.extend(
                answers.by_client.iter().filter(|(_, answer)| **answer == DONE).map(|(id, _)| id),
            );
            missing.retain(|member| !done.contains(member));
            if missing.is_empty() {
                continue;
            }
            drop(self.wait_until((began + PAUSE).saturating_sub(now()), |state| {
                !state.is_current(session)
            }));
            // If not even our own answer came through, the fault is not the others'.
            if !answers.by_client.contains_key(&session.id) {
                waits.clear();
                match answers.timed_out {
                    true => seconds = most_seconds.min(seconds * 2),
                    false => self.change(|state| state.watch_lost = true),
                }
                continue;
            }
            let took = (now() - began).min(Duration::from_secs(seconds));
            missing.retain(|member| {
                let wait = waits.entry(*member).or_default();
                let answered = answers.by_client.contains_key(member);
                wait.silent = if answered { Duration::ZERO } else { wait.silent + took };
                wait.all += took;
                wait.silent >= SILENCE || wait.all >= DELAY
            });
            if !missing.is_empty() {
                // Those who are done must hear of this too.
                (revision, done) = (self.evict(session, &missing)?, [session.id].into());
            }
        }
    }

    /// The members, at `revision` or later.
    fn members_at(&self, session: &Session, revision: u64) -> io::Result<Vec<u64>> {
        let mut state = self.wait_until(Duration::MAX, |state| {
            state.ledger.revision >= revision || !state.is_current(session)
        });
        match state.is_current(session) {
            true => Ok(state.ledger.members.keys().copied().collect()),
            false => Err(no_session()),
        }
    }

    /// Returns a revision that does not have them.
    fn evict(&self, session: &Session, members: &[u64]) -> io::Result<u64> {
        // The monitors obey even a client that is on the blocklist, so we first see that we are not.
        let ledger = self.change_ledger(session, |_| ())?;
        for member in members.iter().filter_map(|member| ledger.members.get(member)) {
            let address = &member.address;
            if !self.state().is_current(session) {
                return Err(no_session());
            }
            session.home.client.blocklist(address).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot blocklist {address:?}: {error}"))
            })?;
            tracing::warn!(
                "{self:?}: the gateway at {address:?} did not answer, and is on the blocklist"
            );
        }
        let ledger = self.change_ledger(session, |ledger| {
            let removed = members.iter().filter_map(|member| ledger.members.remove(member));
            ledger.evictions += removed.count() as u64;
        })?;
        Ok(ledger.revision)
    }
}

//! Roll calls: every other member answers that it is up to date, or is put on the blocklist.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use longbus_block::{Change, Event};

use super::answer::{self, DONE};
use super::{Gateway, inquire, no_session, unix_seconds};
use crate::gate::{Proof, now};
use crate::session::Session;

/// How long a round waits for answers, at first and at most. Ceph counts whole seconds.
const ROUND_SECONDS: [u64; 2] = [2, 16];
/// A member is shut out when it has been silent for this long.
const SILENCE: Duration = Duration::from_secs(4);
/// Or when it has answered for this long that it is not done. Linux waits 30 s for a command.
const DELAY: Duration = Duration::from_secs(20);
/// The least time that a round takes if another follows.
pub const PAUSE: Duration = Duration::from_millis(100);

/// How long a member has kept a roll call waiting, in rounds that the cluster carried out.
#[derive(Default)]
struct Wait {
    silent: Duration,
    all: Duration,
}

#[derive(Clone, Copy)]
pub enum Question<'a> {
    RollCall { revision: u64, serial: u64 },
    Inquiry(&'a [Change]),
}

/// What came of a question.
#[derive(Default)]
pub struct Outcome {
    /// These had it in force.
    revision: u64,
    pub members: Vec<u64>,
    /// The hosts of an inquiry that any of them has.
    pub hosts: BTreeSet<u64>,
}

impl Gateway {
    /// The thread that calls the roll for writes.
    pub(super) fn make_calls(&self) {
        let mut logged = String::new();
        while let Some(session) = self.await_work(|state| state.gate.wants_roll_call) {
            let revision = self.state().ledger.revision;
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
        let serial = {
            let mut state = self.state();
            state.serial += 1;
            state.serial
        };
        let revision = self.call_rounds(session, Question::RollCall { revision, serial })?.revision;
        let mut state = self.state();
        if !state.is_current(session) {
            return Err(no_session());
        }
        // Calls may overlap, and each stands on its own.
        if state.gate.proof.is_none_or(|old| (old.revision, old.began) < (revision, began)) {
            state.gate.proof = Some(Proof { began, revision });
        }
        drop(state);
        self.announce(Event::Ready);
        Ok(())
    }

    /// Asks until every other member is done, or has been shut out.
    pub(super) fn call_rounds(&self, session: &Session, question: Question) -> io::Result<Outcome> {
        self.try_rounds(session, question).inspect_err(|error| self.note_failure(session, error))
    }

    fn try_rounds(&self, session: &Session, question: Question) -> io::Result<Outcome> {
        let first_began = now();
        let mut revision = match question {
            Question::RollCall { revision, .. } => revision,
            Question::Inquiry(_) => self.state().ledger.revision,
        };
        let mut done = BTreeSet::from([session.id]);
        let mut hosts = BTreeSet::new();
        let mut waits = BTreeMap::<u64, Wait>::new();
        let [mut seconds, most_seconds] = ROUND_SECONDS;
        loop {
            let members = self.members_at(session, revision)?;
            if members.iter().all(|member| done.contains(member)) {
                return Ok(Outcome { revision, members, hosts });
            }
            let began = now();
            let message = match question {
                Question::RollCall { serial, .. } => answer::message(revision, serial).to_vec(),
                // A gateway of the first release has joined, and would be taken for dead.
                Question::Inquiry(_) if !self.state().gate.inquires => {
                    return Ok(Outcome::default());
                }
                Question::Inquiry(changes) => {
                    // In an upgrade a command moves from one member to another, so all must be
                    // done in the same round.
                    done = [session.id].into();
                    inquire::message(revision, began - first_began, changes)
                }
            };
            let answers = session.home.notify(&session.ledger_name, &message, seconds)?;
            for (member, answer) in &answers.by_client {
                if let [DONE, connected @ ..] = &answer[..] {
                    done.insert(*member);
                    hosts.extend(inquire::numbers(connected));
                }
            }
            let mut missing = members;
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
                revision = self.evict(session, &missing)?;
                done = [session.id].into();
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
            members.iter().for_each(|&member| ledger.evict(member, unix_seconds()));
            self.forget_evicted(ledger);
        })?;
        Ok(ledger.revision)
    }
}

//! Inquiries: before a host's change goes to the cluster, every other member says that it has no
//! older command of that host for those bytes.
//!
//! The message is the ledger's revision and the inquiry's age in microseconds, and then the host,
//! start and end of each change. The answer is a verdict of one byte, and then the hosts that are
//! connected there. Each number has eight bytes, the least significant first.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::{Change, Event, Inquiry};

use super::answer::{ANSWER_TIMEOUT, DONE, MOST_WAITING, NOT_YET};
use super::call::{PAUSE, Question};
use super::{Gateway, State};
use crate::gate::now;
use crate::session::Session;

/// How often a conflict is looked at again.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A conflicting command gets this long to end by itself.
const GRACE: Duration = Duration::from_millis(50);
/// Or up to this long while its own gateway has been asking for longer than the other.
const LONGEST_GRACE: Duration = Duration::from_secs(1);

pub fn message(revision: u64, age: Duration, changes: &[Change]) -> Vec<u8> {
    let changes = changes.iter().flat_map(|it| [it.host, it.range.start, it.range.end]);
    let age = age.as_micros().try_into().unwrap_or(u64::MAX);
    [revision, age].into_iter().chain(changes).flat_map(u64::to_le_bytes).collect()
}

pub fn numbers(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Another member's inquiry, which has had no answer yet.
pub struct Heard {
    notification: u64,
    watch: u64,
    caller: u64,
    revision: u64,
    came: Duration,
    /// How long the caller had been asking by then.
    age: Duration,
    changes: Vec<Change>,
}

/// When two gateways each wait for a command of the other, the one that began later gives way.
fn must_abort(their_age: Duration, our_age: Duration) -> bool {
    their_age >= LONGEST_GRACE || their_age >= GRACE && their_age + 2 * GRACE >= our_age
}

impl Gateway {
    /// The thread that asks for this gateway's changes, all that are waiting at once.
    pub(super) fn make_inquiries(&self) {
        let has_work = |state: &mut State| state.gate.clearances.is_wanted();
        while let Some(session) = self.await_work(has_work) {
            let began = now();
            let changes = self.state().gate.clearances.begin(began);
            let connected = self.call_rounds(&session, Question::Inquiry(&changes));
            let mut state = self.state();
            match connected {
                Ok(outcome) if state.is_current(&session) => {
                    // A member that has joined since may have those hosts.
                    let is_complete = state.ledger.members.keys().eq(&outcome.members);
                    let absent = changes.iter().map(|change| change.host);
                    let absent = absent.filter(|it| is_complete && !outcome.hosts.contains(it));
                    state.gate.clearances.succeed(absent);
                    drop(state);
                    self.announce(Event::Ready);
                }
                // Roll calls meet the same trouble, and log it.
                _ => {
                    state.gate.clearances.fail(changes);
                    drop((state, session));
                    drop(self.wait_until(10 * PAUSE, |state| state.leaving));
                }
            }
        }
    }

    /// Runs on a thread of Ceph's.
    pub(super) fn hear_inquiry(&self, notification: u64, watch: u64, caller: u64, message: &[u8]) {
        let numbers: Vec<_> = numbers(message).collect();
        let [revision, age, ref changes @ ..] = numbers[..] else { return };
        let changes = changes.as_chunks().0.iter();
        let changes = changes.map(|&[host, start, end]| Change { host, range: start..end });
        let heard = Heard {
            notification,
            watch,
            caller,
            revision,
            came: now(),
            age: Duration::from_micros(age),
            changes: changes.collect(),
        };
        let mut state = self.state();
        match state.session().cloned() {
            Some(session) if session.id == caller => {
                drop(state);
                session.home.answer(&session.ledger_name, notification, watch, &[DONE]);
            }
            _ if state.inquiries.len() < MOST_WAITING => {
                state.rumoured = state.rumoured.max(revision);
                state.inquiries.push(heard);
                drop(state);
                self.changed.notify_all();
            }
            _ => {}
        }
    }

    /// The thread that answers the others. It waits for the watchers, and never for Ceph.
    pub(super) fn answer_inquiries(&self) {
        while let Some(session) = self.await_work(|state| !state.inquiries.is_empty()) {
            let mut waiting = mem::take(&mut self.state().inquiries);
            waiting.retain(|heard| !self.try_to_answer(&session, heard));
            if !waiting.is_empty() {
                let prompted = |state: &mut State| state.leaving || !state.inquiries.is_empty();
                self.wait_until(POLL_INTERVAL, prompted).inquiries.append(&mut waiting);
            }
        }
    }

    fn try_to_answer(&self, session: &Session, heard: &Heard) -> bool {
        let waited = now() - heard.came;
        let answer = match self.connected_hosts(heard, heard.age + waited) {
            Some(hosts) => {
                [DONE].into_iter().chain(hosts.into_iter().flat_map(u64::to_le_bytes)).collect()
            }
            None if waited >= ANSWER_TIMEOUT => vec![NOT_YET],
            None => return false,
        };
        // A gateway that has lapsed is silent.
        if self.state().is_current(session) {
            session.home.answer(&session.ledger_name, heard.notification, heard.watch, &answer);
        }
        true
    }

    /// `None` while the caller's changes have to wait.
    fn connected_hosts(&self, heard: &Heard, age: Duration) -> Option<BTreeSet<u64>> {
        let state = self.state();
        if state.in_force < heard.revision || !state.ledger.members.contains_key(&heard.caller) {
            return None;
        }
        let abort = must_abort(age, state.gate.clearances.age(now()));
        drop(state);
        let inquiry = Arc::new(Inquiry::new(heard.changes.clone(), abort));
        self.announce(Event::Inquiry(&inquiry));
        inquiry.outcome()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_gateways_that_wait_for_each_other_the_later_gives_way_first() {
        let aborts =
            |theirs, ours| must_abort(Duration::from_millis(theirs), Duration::from_millis(ours));
        assert!(!aborts(49, 0) && aborts(50, 0) && aborts(50, 55));
        assert!(aborts(600, 50) && !aborts(50, 600) && aborts(1000, 9000));
    }
}

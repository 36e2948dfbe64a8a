//! The thread that answers roll calls. It never waits for Ceph, so it also keeps the time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Gateway, State};
use crate::gate::now;

/// The revision is in force here, and the writes that had begun are over.
pub const DONE: u8 = 1;
/// This member runs, and is to be asked again.
pub const NOT_YET: u8 = 0;
/// How long an answer waits to be [`DONE`].
pub const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(500);
/// Each member has at most two calls and one inquiry under way.
pub const MOST_WAITING: usize = 4096;

/// Asks for `revision` to be put in force. Every round of one roll call has the same `serial`.
pub fn message(revision: u64, serial: u64) -> [u8; 16] {
    (u128::from(serial) << 64 | u128::from(revision)).to_le_bytes()
}

#[derive(Default)]
pub struct Calls {
    waiting: Vec<Call>,
    /// The latest serial of each caller, and the epoch that ended when it was first heard. Later
    /// rounds wait for that same epoch, or slow writes would keep them from ever ending.
    epochs: BTreeMap<u64, (u64, u64)>,
}

impl Calls {
    pub fn clear(&mut self) {
        self.waiting.clear();
    }
}

#[derive(Clone, Copy)]
struct Call {
    notification: u64,
    watch: u64,
    caller: u64,
    revision: u64,
    epoch: u64,
    came: Duration,
}

impl State {
    /// `None` if it is too early to say.
    fn answer(&self, call: &Call, now: Duration) -> Option<u8> {
        let own = self.session.as_ref()?.id == call.caller;
        let done = self.in_force >= call.revision
            && self.ledger.members.contains_key(&call.caller)
            && self.gate.has_drained(call.epoch);
        (own || done).then_some(DONE).or((now >= call.came + ANSWER_TIMEOUT).then_some(NOT_YET))
    }
}

impl Gateway {
    /// Runs on a thread of Ceph's.
    pub fn hear_call(&self, notification: u64, watch: u64, caller: u64, message: &[u8]) {
        let ([revision, serial], []) = message.as_chunks() else {
            return self.hear_inquiry(notification, watch, caller, message);
        };
        let revision = u64::from_le_bytes(*revision);
        let serial = u64::from_le_bytes(*serial);
        self.change(|state| {
            if state.calls.waiting.len() >= MOST_WAITING {
                return;
            }
            let known = state.calls.epochs.get(&caller).filter(|(latest, _)| *latest >= serial);
            let (serial, epoch) =
                known.copied().unwrap_or_else(|| (serial, state.gate.end_epoch()));
            state.calls.epochs.retain(|caller, _| state.ledger.members.contains_key(caller));
            state.calls.epochs.insert(caller, (serial, epoch));
            state.rumoured = state.rumoured.max(revision);
            let call = Call { notification, watch, caller, revision, epoch, came: now() };
            state.calls.waiting.push(call);
        });
    }

    pub(super) fn answer_calls(&self) {
        loop {
            let idle = self.state().calls.waiting.is_empty();
            let mut state = self.wait_until(if idle { TICK } else { ANSWER_TIMEOUT }, |state| {
                let waiting = &state.calls.waiting;
                state.leaving
                    || waiting.iter().any(|call| idle || state.answer(call, now()).is_some())
            });
            if state.leaving {
                return;
            }
            let now = now();
            state.gate.tick(now);
            // A gateway that has lapsed is silent, since it may still have old commands to drop.
            let session = state.session().cloned();
            let mut answers = Vec::new();
            for call in std::mem::take(&mut state.calls.waiting) {
                match state.answer(&call, now) {
                    Some(answer) => answers.push((call, answer)),
                    None if now < call.came + ANSWER_TIMEOUT => state.calls.waiting.push(call),
                    None => {}
                }
            }
            if state.gate.lapse.is_some() {
                self.changed.notify_all();
            }
            drop(state);
            if let Some(session) = session {
                for (call, answer) in answers {
                    session.home.answer(
                        &session.ledger_name,
                        call.notification,
                        call.watch,
                        &[answer],
                    );
                }
            }
            if self.identity.get().is_some() {
                self.announce_if(false);
            }
        }
    }
}

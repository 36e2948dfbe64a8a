//! The thread that joins the ledger, follows it and the image's header, and joins again when the
//! session has lapsed.

use std::io::{self, ErrorKind};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{mem, thread};

use longbus_block::Event;

use super::{Gateway, State};
use crate::client::Refusal;
use crate::ffi;
use crate::gate::now;
use crate::ledger::{Ledger, Member};
use crate::presence::Presence;
use crate::session::Session;

/// How often the ledger is looked at unprompted, and a failure is tried again.
const INTERVAL: Duration = Duration::from_secs(1);
/// The first and the longest time between renewals of the blocklist.
const RENEWAL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20 * 60)];

/// When the blocklist is next renewed. The time doubles, and starts again at each eviction.
#[derive(Default)]
struct Renewal {
    evictions: Option<u64>,
    interval: Duration,
    last: Duration,
    thread: Option<thread::JoinHandle<()>>,
}

impl Gateway {
    pub(super) fn follow(self: &Arc<Self>, opened: &mpsc::Sender<Result<(), Refusal>>) {
        let (open, closed) = mpsc::channel();
        let mut joined = None;
        // The opener may have given up, and has then said that the gateway is leaving.
        let _ = opened.send(self.join(None, &open).map(|session| joined = Some(session)));
        while let Some(session) = joined.take() {
            self.serve(&session);
            if self.retire(&session) {
                let old = session.id;
                drop(session);
                joined = self.join_again(old, &open);
            }
        }
        self.change(|state| state.leaving = true);
        drop(open);
        let _ = closed.recv();
        self.change(|state| state.gone = true);
    }

    /// Opens a session, in the place of the member `old`, which has no write in flight.
    fn join(
        self: &Arc<Self>,
        old: Option<u64>,
        open: &mpsc::Sender<()>,
    ) -> Result<Arc<Session>, Refusal> {
        let session = Arc::new(Session::open(self, open.clone())?);
        let about = format!("use its object {:?}", session.ledger_name);
        let remedy = "the user needs \"profile rbd\" for the pool; see also docs/reference/ceph.md";
        let ledger = self.enrol(&session, old).map_err(Refusal::of(about, remedy))?;
        self.identity.get_or_init(|| session.image.identity.clone());
        let mut state = self.state();
        state.ledger.birth = ledger.birth;
        state.stripe_bytes = session.image.layout.stripe_bytes;
        // The gate stays shut until the others have answered a roll call of this session.
        state.gate.proof = None;
        state.gate.wants_roll_call = true;
        drop(state);
        self.apply(&session, ledger)?;
        self.read_header(&session)?;
        self.change(|state| {
            state.session = Some(session.clone());
            state.gate.heard = now();
        });
        Ok(session)
    }

    fn enrol(&self, session: &Session, old: Option<u64>) -> io::Result<Ledger> {
        if old.is_none() {
            session.store_ledger(&mut Ledger::new())?;
        }
        // A member that cannot hear roll calls would be taken for dead.
        session.watch_ledger()?;
        let presence = Presence::new(session.home.client.address()?)?;
        let member = Member::new(presence.address.clone(), &self.state().ids);
        let ledger = session.change_ledger(|ledger| {
            // Hosts rely on reservations that a new ledger does not have.
            if old.is_some() && ledger.birth != self.state().ledger.birth {
                return Err(io::Error::new(ErrorKind::NotFound, "it was deleted and made anew"));
            }
            ledger.members.retain(|&id, _| Some(id) != old);
            ledger.evicted.retain(|&id, _| Some(id) != old);
            ledger.members.insert(session.id, member.clone());
            Ok(())
        })?;
        self.state().presence = Some(Arc::new(presence));
        Ok(ledger)
    }

    fn join_again(self: &Arc<Self>, old: u64, open: &mpsc::Sender<()>) -> Option<Arc<Session>> {
        let mut logged = String::new();
        loop {
            match self.join(Some(old), open) {
                Ok(session) => return Some(session),
                Err(Refusal { cause, .. }) if cause == logged => {}
                Err(Refusal { cause, remedy, .. }) => {
                    tracing::error!("{self:?} is not open again yet: {cause}; {remedy}");
                    logged = cause;
                }
            }
            if self.wait_until(INTERVAL, |state| state.leaving).leaving {
                return None;
            }
        }
    }

    /// Returns when the session has lapsed, or the gateway is leaving.
    fn serve(&self, session: &Session) {
        let mut failing = false;
        let mut renewal = Renewal::default();
        loop {
            self.announce_if(true);
            let prompted = |state: &mut State| {
                state.rumoured > state.in_force || state.header_changed || state.watch_lost
            };
            let mut state = self.wait_until(INTERVAL, |state| {
                !state.is_current(session) || !failing && prompted(state)
            });
            if !state.is_current(session) {
                return;
            }
            drop(state);
            let result = self.look(session);
            self.renew(session, &mut renewal);
            if let Err(error) = &result {
                self.note_failure(session, error);
                if !failing && self.state().is_current(session) {
                    tracing::warn!("cannot follow {self:?}: {error}");
                }
            }
            failing = result.is_err();
        }
    }

    fn look(&self, session: &Session) -> io::Result<()> {
        let rumoured = self.state().rumoured;
        let stamp = session.home.stamp(&session.ledger_name).inspect_err(|error| {
            if error.kind() == ErrorKind::NotFound {
                self.lapse(session, "its ledger was deleted");
            }
        })?;
        let state = self.state();
        let in_force = state.ledger.stamp_at(state.in_force);
        drop(state);
        if stamp != in_force {
            let ledger = session.read_ledger()?;
            self.check_membership(session, &ledger)?;
            self.apply(session, ledger)?;
        }
        let mut state = self.state();
        state.gate.heard = now();
        // A rumour that has proved false must not be chased for ever.
        if state.rumoured == rumoured {
            state.rumoured = state.in_force;
        }
        let watch_lost = mem::take(&mut state.watch_lost);
        let header_changed = mem::take(&mut state.header_changed);
        let own = state.ledger.members.get(&session.id);
        let is_marked = own.is_none_or(|own| own.answers_inquiries);
        drop(state);
        let watched = if watch_lost { session.watch_ledger() } else { Ok(()) };
        let read = if header_changed { self.read_header(session) } else { Ok(()) };
        let mut state = self.state();
        state.watch_lost |= watched.is_err();
        state.header_changed |= read.is_err();
        drop(state);
        // A gateway of the first release has stored the ledger without the mark.
        if !is_marked {
            self.change_ledger(session, |ledger| {
                ledger.members.entry(session.id).and_modify(|own| own.answers_inquiries = true);
            })?;
        }
        watched.and(read)
    }

    /// Puts the evicted on the blocklist again. Whoever breaks the exclusive lock of one of them
    /// shortens its time there to the monitors' default, which is an hour.
    fn renew(&self, session: &Session, renewal: &mut Renewal) {
        let [first, longest] = RENEWAL;
        let state = self.state();
        let evictions = Some(state.ledger.evictions);
        if renewal.evictions != evictions {
            renewal.evictions = evictions;
            renewal.interval = first;
            renewal.last = now();
        }
        let has_lock = state.features & ffi::FEATURE_EXCLUSIVE_LOCK != 0;
        if !has_lock || now() < renewal.last + renewal.interval {
            return;
        }
        let mut ledger = state.ledger.clone();
        drop(state);
        renewal.interval = longest.min(2 * renewal.interval);
        renewal.last = now();
        self.forget_evicted(&mut ledger);
        if ledger.evicted.is_empty() || renewal.thread.iter().any(|it| !it.is_finished()) {
            return;
        }
        // The monitors may not answer, and this thread must go on. A failure is tried again.
        let client = session.home.client.clone();
        let renew = move || {
            for one in ledger.evicted.values() {
                if let Err(error) = client.blocklist(&one.member.address) {
                    tracing::warn!(
                        "cannot keep {:?} on the blocklist: {error}",
                        one.member.address
                    );
                }
            }
        };
        renewal.thread = thread::Builder::new().name("longbus-renew".into()).spawn(renew).ok();
    }

    /// Puts a revision of the ledger in force.
    fn apply(&self, session: &Session, ledger: Ledger) -> io::Result<()> {
        // A member is forgotten only once every OSD that serves us must know it to be shut out.
        if ledger.evictions != self.state().ledger.evictions {
            session.home.client.await_latest_map()?;
        }
        let revision = ledger.revision;
        let record = self.change(|state| {
            let changed = ledger.record_revision != state.ledger.record_revision;
            state.gate.alone = ledger.members.len() == 1;
            state.gate.inquires =
                !state.gate.alone && ledger.members.values().all(|it| it.answers_inquiries);
            if !ledger.members.keys().eq(state.ledger.members.keys()) {
                state.gate.clearances.forget_absences();
            }
            state.gate.record_revision = ledger.record_revision;
            state.ledger = ledger;
            changed.then(|| state.ledger.record.clone())
        });
        record.inspect(|record| self.announce(Event::Record(record)));
        self.change(|state| state.in_force = revision);
        Ok(())
    }

    pub fn read_header(&self, session: &Session) -> io::Result<()> {
        let size_bytes = session.image.size_bytes()?;
        let features = session.image.features()?;
        self.change(|state| {
            state.size_bytes = size_bytes;
            state.features = features;
        });
        self.announce(Event::Resized);
        Ok(())
    }

    /// Waits until nothing that came to `session` can be written any more. Returns whether the
    /// gateway goes on with another.
    fn retire(&self, session: &Session) -> bool {
        let (lapse, leaving, epoch) = self.change(|state| {
            state.session = None;
            state.calls.clear();
            state.inquiries.clear();
            (state.gate.lapse.take(), state.leaving, state.gate.end_epoch())
        });
        if let Some(reason) = lapse.filter(|_| !leaving) {
            tracing::warn!("{self:?}: {reason}, so it drops its hosts and opens the image again");
            self.announce_if(false);
            self.announce(Event::Lapsed);
        }
        drop(self.wait_until(Duration::MAX, |state| state.gate.has_drained(epoch)));
        if leaving {
            // Should this fail, the others shut the member out when it does not answer.
            let _ = session.change_ledger(|ledger| {
                ledger.members.remove(&session.id);
                Ok(())
            });
        }
        !leaving
    }
}

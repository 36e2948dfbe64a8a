//! When this gateway may send a command to the cluster. Time is an argument.
//!
//! A host that gives up on one gateway sends its writes to another, and then newer ones. So a write
//! passes only on recent proof that every other gateway has finished its earlier writes, or is on
//! the blocklist, and once they have no older command of its host for the same bytes.
//! `docs/internals/ceph.md` has the whole argument.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::clearance::{Clearances, Ticket};

/// The most operations that one disk has in flight.
const DEPTH: usize = 1024;
/// A roll call covers the writes that come up to this long after it began.
const COVER: Duration = Duration::from_secs(1);
/// A write that comes this long after it began asks for the next.
const RENEW_AFTER: Duration = Duration::from_millis(400);
/// Hosts may have given up on a gateway that has not run for this long.
const FROZEN_AFTER: Duration = Duration::from_secs(3);
const UNREACHABLE_AFTER: Duration = Duration::from_secs(5);

/// A clock that goes on while the machine is suspended.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// What a roll call has shown of all other members.
#[derive(Clone, Copy, Debug)]
pub struct Proof {
    /// They had finished the writes that they had begun by then.
    pub began: Duration,
    /// They had this revision of the ledger in force.
    pub revision: u64,
}

#[derive(Debug, Default)]
pub struct Gate {
    /// Why nothing passes until the hosts have been dropped and the ledger joined again.
    pub lapse: Option<&'static str>,
    /// When the process was last seen to run.
    awake: Duration,
    /// When the ledger was last found to be as we know it.
    pub heard: Duration,
    /// The ledger has no other member.
    pub alone: bool,
    pub record_revision: u64,
    pub proof: Option<Proof>,
    pub wants_roll_call: bool,
    /// There are other members, and all of them answer inquiries.
    pub inquires: bool,
    pub clearances: Clearances,
    in_flight: usize,
    /// How many changes of each epoch are in flight.
    changes: BTreeMap<u64, usize>,
    epoch: u64,
}

/// An operation that has passed.
#[derive(Debug)]
pub struct Pass {
    /// That of a change.
    epoch: Option<u64>,
}

impl Gate {
    pub fn new(now: Duration) -> Self {
        Self { awake: now, ..Self::default() }
    }

    /// Called well within every [`FROZEN_AFTER`] while the process runs.
    pub fn tick(&mut self, now: Duration) {
        self.has_lapsed(now);
        self.awake = now;
    }

    /// Whichever thread first runs after a freeze finds it out here.
    pub fn has_lapsed(&mut self, now: Duration) -> bool {
        if now > self.awake + FROZEN_AFTER {
            self.lapse.get_or_insert("this process was frozen");
        }
        self.lapse.is_some()
    }

    pub fn is_in_touch(&mut self, now: Duration) -> bool {
        !self.has_lapsed(now) && now < self.heard + UNREACHABLE_AFTER
    }

    /// Lets an operation pass if it can. A change has a ticket, the same each time it is offered.
    pub fn admit(&mut self, now: Duration, ticket: Option<&mut Ticket>) -> Option<Pass> {
        let epoch = ticket.is_some().then_some(self.epoch);
        if self.has_lapsed(now)
            || self.in_flight >= DEPTH
            || ticket.is_some_and(|ticket| !self.is_in_touch(now) || !self.allows(ticket))
        {
            return None;
        }
        self.in_flight += 1;
        epoch.inspect(|&epoch| *self.changes.entry(epoch).or_default() += 1);
        Some(Pass { epoch })
    }

    /// It asks for all that the change lacks at once.
    fn allows(&mut self, ticket: &mut Ticket) -> bool {
        let is_cleared = !self.inquires || self.clearances.clear(ticket);
        self.covers(ticket.came) && is_cleared
    }

    fn covers(&mut self, came: Duration) -> bool {
        let proof = self.proof.filter(|proof| proof.revision >= self.record_revision);
        let within = |limit| self.alone || proof.is_some_and(|proof| came < proof.began + limit);
        let covered = within(COVER);
        let fresh = within(RENEW_AFTER);
        self.wants_roll_call |= !fresh;
        covered
    }

    /// Returns whether that was the last change of an epoch that has ended.
    pub fn finish(&mut self, Pass { epoch }: Pass) -> bool {
        self.in_flight -= 1;
        let Some((epoch, count)) = epoch.and_then(|it| Some((it, self.changes.get_mut(&it)?)))
        else {
            return false;
        };
        *count -= 1;
        *count == 0 && self.changes.remove(&epoch).is_some() && epoch < self.epoch
    }

    /// Ends the present epoch, and returns it.
    pub fn end_epoch(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch - 1
    }

    /// Whether every change up to that epoch is over.
    pub fn has_drained(&self, epoch: u64) -> bool {
        self.changes.range(..=epoch).next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(millis: u64) -> Duration {
        Duration::from_millis(100_000 + millis)
    }

    fn gate() -> Gate {
        Gate { heard: at(0), proof: Some(Proof { began: at(0), revision: 5 }), ..Gate::new(at(0)) }
    }

    fn ticket(millis: u64) -> Ticket {
        Ticket::new(longbus_block::Change { host: 1, range: 0..512 }, at(millis))
    }

    fn writes(gate: &mut Gate, millis: u64) -> bool {
        gate.admit(at(millis), Some(&mut ticket(millis))).is_some()
    }

    #[test]
    fn a_roll_call_covers_the_writes_that_came_within_a_second_however_long_it_took() {
        let mut gate = gate();
        assert!(writes(&mut gate, 399) && !gate.wants_roll_call);
        assert!(writes(&mut gate, 999) && gate.wants_roll_call);
        assert!(!writes(&mut gate, 1000));
        assert!(gate.admit(at(2900), Some(&mut ticket(999))).is_some());
        assert!(gate.admit(at(2900), None).is_some());
        gate.alone = true;
        gate.wants_roll_call = false;
        assert!(writes(&mut gate, 2900) && !gate.wants_roll_call);
    }

    #[test]
    fn a_changed_record_needs_a_new_roll_call() {
        let mut gate = Gate { record_revision: 6, ..gate() };
        assert!(!writes(&mut gate, 1) && gate.wants_roll_call);
        gate.proof = Some(Proof { began: at(1), revision: 6 });
        assert!(writes(&mut gate, 2));
    }

    #[test]
    fn a_gateway_that_was_frozen_or_is_out_of_touch_does_not_write() {
        let mut frozen = Gate { alone: true, ..gate() };
        assert!(writes(&mut frozen, 3000) && !writes(&mut frozen, 3001));
        frozen.tick(at(3002));
        assert!(frozen.admit(at(3003), None).is_none());

        let mut cut_off = Gate { alone: true, ..gate() };
        [2000, 4000].into_iter().for_each(|millis| cut_off.tick(at(millis)));
        assert!(writes(&mut cut_off, 4999) && !writes(&mut cut_off, 5000));
        cut_off.heard = at(5000);
        assert!(writes(&mut cut_off, 5001));
    }

    #[test]
    fn an_epoch_waits_only_for_its_own_changes_and_depth_is_bounded() {
        let mut gate = gate();
        let mut pass = || gate.admit(at(0), Some(&mut ticket(0))).unwrap();
        let first = pass();
        let second = pass();
        let epoch = gate.end_epoch();
        assert!(writes(&mut gate, 0));
        assert!(!gate.finish(second) && !gate.has_drained(epoch));
        assert!(gate.finish(first) && gate.has_drained(epoch) && !gate.has_drained(epoch + 1));
        assert_eq!((0..2 * DEPTH).filter_map(|_| gate.admit(at(0), None)).count(), DEPTH - 1);
    }
}

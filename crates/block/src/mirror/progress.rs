//! What the threads of a mirror share: its stage, and the ranges that are being changed or copied.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::MirrorError;
use crate::{Error, LayerWaker};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Changes go to both sides, and flushes to the source.
    #[default]
    Copying,
    /// Flushes go to both too.
    Flushing,
    /// The destination has all that the source has, as durably.
    Equal,
    /// A failure of either side is the operation's.
    Bound,
    Switched,
    Abandoned(MirrorError),
}

/// Names a claim. Those that overlap are granted in this order.
pub type Ticket = u64;

#[derive(Debug, Default)]
pub struct Progress {
    state: Mutex<State>,
    /// For the copier, which has no waker.
    granted: Condvar,
}

#[derive(Debug, Default)]
struct State {
    stage: Stage,
    claims: BTreeMap<Ticket, Claim>,
    next_ticket: Ticket,
}

#[derive(Debug)]
struct Claim {
    range: Range<u64>,
    /// How many earlier claims overlap it.
    blockers: usize,
    waker: Option<LayerWaker>,
    since: Instant,
}

impl Claim {
    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range.start.max(range.start) < self.range.end.min(range.end)
    }
}

impl State {
    fn is_granted(&self, ticket: Ticket) -> bool {
        self.claims.get(&ticket).is_none_or(|claim| claim.blockers == 0)
    }
}

impl Progress {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stage(&self) -> Stage {
        self.state().stage
    }

    pub fn advance(&self, from: Stage, to: Stage) -> Result<(), MirrorError> {
        let mut state = self.state();
        if let Stage::Abandoned(error) = state.stage {
            return Err(error);
        }
        assert_eq!(state.stage, from, "a mirror is copied, bound and switched, in that order");
        state.stage = to;
        Ok(())
    }

    /// Gives the destination up, and returns the first reason for that. Once it has switched there
    /// is none.
    pub fn abandon(&self, reason: MirrorError) -> Option<MirrorError> {
        let mut state = self.state();
        match state.stage {
            Stage::Switched => None,
            Stage::Abandoned(first) => Some(first),
            _ => {
                self.give_up(&mut state, reason);
                Some(reason)
            }
        }
    }

    /// Takes note that a change has failed on one side, and returns what that means for its caller.
    pub fn fail(&self, reason: MirrorError) -> Result<(), Error> {
        let mut state = self.state();
        let is_bound = matches!(state.stage, Stage::Bound | Stage::Switched);
        if !is_bound && !matches!(state.stage, Stage::Abandoned(_)) {
            self.give_up(&mut state, reason);
        }
        match reason {
            MirrorError::Source(error) => Err(error),
            MirrorError::Destination(error) if is_bound => Err(error),
            _ => Ok(()),
        }
    }

    fn give_up(&self, state: &mut State, reason: MirrorError) {
        state.stage = Stage::Abandoned(reason);
        let claims = std::mem::take(&mut state.claims);
        claims.values().filter_map(|claim| claim.waker.as_ref()).for_each(LayerWaker::wake);
        self.granted.notify_all();
    }

    /// `waker` is woken when the claim is granted later, and when the destination is given up.
    pub fn claim(&self, range: Range<u64>, waker: Option<LayerWaker>) -> Ticket {
        let mut state = self.state();
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        if !matches!(state.stage, Stage::Abandoned(_)) {
            let blockers = state.claims.values().filter(|claim| claim.overlaps(&range)).count();
            state.claims.insert(ticket, Claim { range, blockers, waker, since: Instant::now() });
        }
        ticket
    }

    /// The stage, unless the claim must wait.
    pub fn poll(&self, ticket: Ticket) -> Option<Stage> {
        let state = self.state();
        state.is_granted(ticket).then_some(state.stage)
    }

    /// Blocks until the claim is granted.
    pub fn wait(&self, ticket: Ticket) -> Stage {
        let waited = self.granted.wait_while(self.state(), |state| !state.is_granted(ticket));
        waited.unwrap_or_else(PoisonError::into_inner).stage
    }

    pub fn release(&self, ticket: Ticket) {
        let mut state = self.state();
        let Some(Claim { range, .. }) = state.claims.remove(&ticket) else { return };
        for (_, later) in state.claims.range_mut(ticket..).filter(|it| it.1.overlaps(&range)) {
            later.blockers -= 1;
            match &later.waker {
                _ if later.blockers > 0 => {}
                Some(waker) => waker.wake(),
                None => self.granted.notify_all(),
            }
        }
    }

    pub fn longest_wait(&self) -> Duration {
        self.state().claims.values().next().map_or(Duration::ZERO, |claim| claim.since.elapsed())
    }
}

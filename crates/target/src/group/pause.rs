//! A poll group during a hand-over.
//!
//! A paused group reads no socket and starts no command, but finishes those that have started.
//! Once it has been saved or restored it is *frozen*: it does nothing at all, and its other mail
//! waits. So its connections are exactly as the parcel says, whichever target goes on with them.

use std::mem;
use std::time::{Duration, Instant};

use super::PollGroup;
use super::migrate::start_restored;
use super::order::{HandoverStep, Mail, Order};
use crate::admission::Admission;
use crate::model::{Barrier, Message};

/// How often a paused group looks again while somebody waits for it.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pause {
    frozen: bool,
    /// Its queues have been saved, so another target may have their commands by now.
    pub saved: bool,
    /// Who waits until no command is half done.
    waiting: Vec<Barrier>,
    postponed: Vec<Mail>,
}

impl Pause {
    /// How long the paused group may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(LOOK_INTERVAL)
    }

    /// Returns mail unless it has to wait until the group resumes.
    pub fn unless_postponed(&mut self, mail: Mail) -> Option<Mail> {
        let is_urgent = matches!(
            mail,
            Mail::Order(Order::Handover(_) | Order::Stop(_) | Order::Statistics(_))
                | Mail::Message(Message::Inquire(..))
        );
        if is_urgent || !self.frozen {
            return Some(mail);
        }
        self.postponed.push(mail);
        None
    }
}

impl PollGroup {
    pub(super) fn paused_turn(&mut self, now: Instant) -> bool {
        self.core.clock.set_instant(now);
        self.read_mail();
        if !self.core.paused {
            self.wait(Some(Duration::ZERO));
            return self.turn(now);
        }
        if !self.pause.frozen {
            self.core.completions.begin_last_turn();
            while self.deliver() | self.core.progress(now) {}
        }
        if !self.core.requests.iter().any(|(_, slot)| slot.is_half_done()) {
            self.pause.waiting.clear();
        }
        false
    }

    pub(super) fn hand_over(&mut self, step: HandoverStep) {
        match step {
            HandoverStep::SavePorts(reply) => drop(reply.send(self.acceptor.save())),
            HandoverStep::Pause(barrier) => {
                self.core.paused = true;
                self.core.spinning = false;
                self.pause.waiting.push(barrier);
                // This turn may be an ordinary one, and the next must not sleep.
                self.core.reactor.waker().wake();
            }
            HandoverStep::ListBusy(reply) => {
                for (_, slot) in self.core.requests.iter().filter(|(_, slot)| slot.is_half_done()) {
                    let disk =
                        slot.view().map(|key| &self.core.views[key].namespace.info.description);
                    let _ = reply.send(disk.map_or("a controller".into(), |it| format!("{it:?}")));
                }
            }
            HandoverStep::Save(reply) => {
                self.deliver();
                self.core.views.io.publish();
                self.pause.saved = true;
                self.pause.frozen = true;
                drop(reply.send(self.save_queues()));
            }
            HandoverStep::Restore(queues, clock, reply) => {
                self.pause.frozen = true;
                self.core.clock.catch_up(clock);
                drop(reply.send(queues.into_iter().try_for_each(|one| self.restore_queue(one))));
            }
            HandoverStep::Resume => {
                self.core.queues.iter_mut().for_each(|queue| queue.moved = false);
                self.end_pause();
                start_restored(&mut self.core);
            }
        }
    }

    /// Leaves the connections that have moved to the other target, and closes the rest.
    pub(super) fn abandon_pause(&mut self) {
        self.core.draining = true;
        self.core.close_where(|_| true, None, None);
        // Before any event is handled: what their sockets hold is for the other target to read.
        self.deliver();
        self.end_pause();
        self.acceptor.clear(&self.core.reactor);
    }

    fn end_pause(&mut self) {
        self.core.paused = false;
        self.core.with_holders(Admission::look_again);
        mem::take(&mut self.pause).postponed.into_iter().for_each(|mail| self.handle_mail(mail));
    }
}

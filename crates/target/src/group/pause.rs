//! A poll group during a hand-over.
//!
//! A paused group reads no socket and starts no command, but finishes those that have started.
//! Once it has been saved or restored it is *still*: it does nothing at all, and its other mail
//! waits. So its connections are exactly as the parcel says, whichever target goes on with them.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::slots::Slot;
use super::{Arrival, Core, Message, PollGroup, Stage, Step};
use crate::handover::format;
use crate::model::{Barrier, Port};
use crate::transport::Cx;

/// How often a paused group looks again while somebody waits for it.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

type Reply<T> = mpsc::Sender<io::Result<T>>;

pub(crate) enum Order {
    SavePorts(Reply<Vec<(Arc<Port>, Option<OwnedFd>)>>),
    /// Hold the barrier until no command is half done.
    Pause(Barrier),
    /// Name where each of those is.
    Blame(mpsc::Sender<String>),
    Save(Reply<(format::Group, Vec<OwnedFd>)>),
    /// With the clock that their ages count back from.
    Restore(Vec<Arrival>, Duration, Reply<()>),
    /// Hold the barrier until no transport can write to a disk's memory.
    Release(Barrier),
    Resume,
}

#[derive(Default)]
pub(super) struct Pause {
    still: bool,
    /// Who waits for the last order to be carried out.
    waiting: Vec<Barrier>,
    postponed: Vec<Message>,
}

impl Slot {
    /// Whether it has begun something that no other process could finish.
    fn is_half_done(&self) -> bool {
        matches!(self.stage, Stage::Received | Stage::Executing | Stage::AwaitingOthers)
            || self.stage == Stage::Blocked && self.step != Step::Admin
    }

    fn is_writing_in_place(&self) -> bool {
        self.stage == Stage::Fetching && self.lease.is_some()
    }
}

impl Core {
    /// The transports that have been lent a disk's memory to write to.
    fn writers_in_place(&self) -> BTreeSet<u32> {
        let writing = self.slots.in_use().filter(|(_, slot)| slot.is_writing_in_place());
        writing.map(|(_, slot)| self.queue(slot.queue).member).collect()
    }
}

impl PollGroup {
    pub(super) fn paused_patience(&self) -> Option<Duration> {
        (!self.pause.waiting.is_empty()).then_some(LOOK_INTERVAL)
    }

    pub(super) fn paused_turn(&mut self, now: Instant) -> bool {
        self.core.clock.set_instant(now);
        self.read_mail();
        if !self.core.paused {
            self.wait(Some(Duration::ZERO));
            return self.turn(now);
        }
        if !self.pause.still {
            while self.deliver() | self.core.progress(now) {}
            if !self.core.slots.in_use().any(|(_, slot)| slot.is_half_done()) {
                self.pause.waiting.clear();
            }
        } else if !self.pause.waiting.is_empty() {
            self.stop_writes_in_place();
        }
        false
    }

    /// Returns a message unless it has to wait until the group resumes.
    pub(super) fn unless_postponed(&mut self, message: Message) -> Option<Message> {
        match message {
            Message::Handover(_) | Message::Stop(_) | Message::Statistics(_) => {}
            _ if self.pause.still => {
                self.pause.postponed.push(message);
                return None;
            }
            _ => {}
        }
        Some(message)
    }

    pub(super) fn carry_out(&mut self, order: Order) {
        match order {
            Order::SavePorts(reply) => drop(reply.send(self.acceptor.save())),
            Order::Pause(barrier) => {
                (self.core.paused, self.core.spinning) = (true, false);
                self.pause.waiting.push(barrier);
                // This turn may be an ordinary one, and the next must not sleep.
                self.core.reactor.waker().wake();
            }
            Order::Blame(reply) => {
                let slots = self.core.slots.in_use().map(|(_, slot)| slot);
                for slot in slots.filter(|slot| slot.is_half_done() || slot.is_writing_in_place()) {
                    let disk =
                        slot.view.map(|key| &self.core.views[key].namespace.info.description);
                    let _ = reply.send(disk.map_or("a controller".into(), |it| format!("{it:?}")));
                }
            }
            Order::Save(reply) => {
                self.deliver();
                self.core.io.publish();
                self.pause.still = true;
                drop(reply.send(self.save_queues()));
            }
            Order::Restore(arrivals, clock, reply) => {
                self.pause.still = true;
                self.core.clock.catch_up(clock);
                drop(reply.send(arrivals.into_iter().try_for_each(|one| self.restore_queue(one))));
            }
            Order::Release(barrier) => {
                let members = self.core.writers_in_place();
                self.core.close_where(|it| members.contains(&it.member) && !it.moved, None, None);
                self.pause.waiting.push(barrier);
            }
            Order::Resume => {
                self.core.queues.iter_mut().for_each(|(_, queue)| queue.moved = false);
                self.end_pause();
                self.core.start_restored();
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
        self.acceptor.clear(&self.core);
    }

    fn end_pause(&mut self) {
        self.core.paused = false;
        self.core.admission.look_again();
        mem::take(&mut self.pause).postponed.into_iter().for_each(|message| self.obey(message));
    }

    fn stop_writes_in_place(&mut self) {
        self.deliver();
        for member in self.core.writers_in_place() {
            self.members[member as usize].group.poll(&mut Cx { core: &mut self.core, member });
        }
        if self.core.writers_in_place().is_empty() {
            self.pause.waiting.clear();
        }
    }
}

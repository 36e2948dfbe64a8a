//! The requests of one poll group.

mod slot;
mod stage;

use std::mem;
use std::ops::{Index, IndexMut};

use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Completion};

pub(crate) use self::slot::{BesidePool, Binding, Plan, Slot};
pub(crate) use self::stage::{Cursor, Phase, Stage, Step, Wait};
use crate::clock::Clock;
use crate::handles::{RequestId, small};
use crate::model::{Barrier, Mailbox, Message};
use crate::queue::Queue;

/// Grows to the most requests that were ever in flight. The slot freed last is used first, with
/// the capacity of its lists, so a steady load allocates nothing.
#[derive(Default)]
pub(crate) struct Requests {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// Room for the data of parked requests, kept for the next ones.
    spare: Vec<Vec<u8>>,
}

impl Requests {
    /// Gives a command a slot, and a place in its queue.
    #[inline(always)]
    pub fn enter(&mut self, queue: &mut Queue, command: &Command, clock: &Clock) -> RequestId {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        slot.stage = Stage::Received;
        slot.queue = queue.id;
        slot.position = queue.requests.len();
        slot.command = *command;
        slot.completion = Completion::default();
        slot.since = clock.now();
        slot.arrived_ns = Some(clock.instant_ns());
        slot.plan = Plan::default();
        slot.memory.len = 0;
        slot.started = false;
        slot.failure = None;
        let id = RequestId { index, generation: slot.generation };
        queue.requests.push(id);
        id
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Slot::default());
        self.free.reserve(self.slots.len());
        small(self.slots.len() - 1)
    }

    /// Takes a request, which holds nothing any more, out of its queue and frees its slot.
    #[inline]
    pub fn remove(&mut self, queue: &mut Queue, id: RequestId) {
        let slot = &mut self[id];
        let position = slot.position;
        slot.stage = Stage::Free;
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(id.index);
        queue.requests.swap_remove(position);
        if let Some(&moved) = queue.requests.get(position) {
            self[moved].position = position;
        }
    }

    /// A request that may have been freed.
    #[inline]
    pub fn find(&self, id: RequestId) -> Option<&Slot> {
        self.slots.get(id.index as usize).filter(|slot| slot.generation == id.generation)
    }

    /// Whether the request still exists, and is at `stage`.
    #[inline]
    pub fn is(&self, id: RequestId, stage: &Stage) -> bool {
        self.find(id).is_some_and(|slot| slot.stage == *stage)
    }

    /// Whether the request still exists, and is parked for `reason`.
    pub fn waits(&self, id: RequestId, reason: Wait) -> bool {
        self.find(id).is_some_and(|slot| slot.wait() == Some(reason))
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Slot)> {
        let used = (0..).zip(&self.slots).filter(|(_, slot)| slot.stage != Stage::Free);
        used.map(|(index, slot)| (RequestId { index, generation: slot.generation }, slot))
    }

    /// The requests of a queue that are at `stage`.
    pub fn at(&self, queue: &Queue, stage: &Stage) -> Vec<RequestId> {
        queue.requests.iter().copied().filter(|&id| self.is(id, stage)).collect()
    }

    /// Whether a request of `queue` whose response has not begun can simply be run again.
    #[inline]
    pub fn is_repeatable(&self, queue: &Queue, id: RequestId) -> bool {
        self[id].command.opcode == nvm::READ
            && queue.qid != 0
            && !matches!(self[id].plan.step, Step::Handler { .. })
    }

    /// Makes a request wait, with a copy of any data that came in its capsule.
    pub fn park(&mut self, id: RequestId, reason: Wait, data: &[u8]) {
        let spare = if data.is_empty() { None } else { self.spare.pop() };
        let mut in_capsule = spare.unwrap_or_default();
        data.clone_into(&mut in_capsule);
        self[id].stage = Stage::Parked { reason, in_capsule };
    }

    /// Ends a request's wait, and returns its data, which should be [recycled](Self::recycle).
    pub fn unpark(&mut self, id: RequestId) -> Vec<u8> {
        match mem::replace(&mut self[id].stage, Stage::Received) {
            Stage::Parked { in_capsule, .. } => in_capsule,
            _ => Vec::new(),
        }
    }

    pub fn recycle(&mut self, room: Vec<u8>) {
        if room.capacity() > 0 {
            self.spare.push(room);
        }
    }

    /// Makes a request wait until every clone of the barrier has been dropped. `mailbox` is that of
    /// its own group.
    pub fn await_others(&mut self, id: RequestId, mailbox: &Mailbox) -> Barrier {
        self[id].stage = Stage::AwaitingOthers;
        let send = mailbox.clone();
        Barrier::new(move || send(Message::Resume(id, Ok(()))))
    }

    /// Parts a request from the other half of its fused pair, and returns that.
    #[inline]
    pub fn unpair(&mut self, id: RequestId) -> Option<RequestId> {
        let partner = self[id].partner.take()?;
        self[partner].partner = None;
        Some(partner)
    }

    /// Two different requests at once.
    pub fn both(&mut self, one: RequestId, other: RequestId) -> [&mut Slot; 2] {
        let indexes = [one.index as usize, other.index as usize];
        self.slots.get_disjoint_mut(indexes).expect("no request is its own partner")
    }
}

impl Index<RequestId> for Requests {
    type Output = Slot;

    #[inline]
    fn index(&self, id: RequestId) -> &Slot {
        let slot = &self.slots[id.index as usize];
        debug_assert!(slot.generation == id.generation, "the request was freed");
        slot
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Slot {
        let slot = &mut self.slots[id.index as usize];
        debug_assert!(slot.generation == id.generation, "the request was freed");
        slot
    }
}

//! Queues and their requests to and from a parcel.
//!
//! Only commands that have changed nothing move. The new group checks each as if it had just come,
//! and puts it back where it waited.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, mem};

use longbus_wire::opcode::nvm;
use longbus_wire::zerocopy::transmute;
use longbus_wire::{Command, Direction, Status};
use serde_bytes::{ByteArray, ByteBuf};

use super::slots::COUNTED;
use super::{Core, PollGroup, QueueState, Stage};
use crate::handover::format::{self, FirstHalf, Place};
use crate::handover::malformed;
use crate::model::{Controller, Joined, Port, QueueRef};
use crate::transport::{Cx, Leases, Leaving, Moved, Payload, QueueId, Request, RequestId};

/// A saved queue, with what it refers to in this target.
pub(crate) struct Arrival {
    pub queue: format::Queue,
    pub port: Arc<Port>,
    pub controller: Option<Arc<Controller>>,
    pub descriptor: OwnedFd,
}

impl PollGroup {
    pub(super) fn save_queues(&mut self) -> io::Result<(format::Group, Vec<OwnedFd>)> {
        let (mut queues, mut descriptors) = (Vec::new(), Vec::new());
        let open = self.core.queues.iter().map(|(_, queue)| queue).filter(|queue| queue.is_open());
        for (id, member) in open.map(|queue| (queue.id, queue.member)).collect::<Vec<_>>() {
            let cx = &Cx { core: &mut self.core, member };
            if let Some(mut leaving) = self.members[member as usize].group.save(cx, id)? {
                self.core.queue_mut(id).moved = true;
                queues.push(self.core.save_queue(id, &mut leaving));
                descriptors.push(leaving.descriptor);
            }
        }
        Ok((format::Group { clock: self.core.clock.now(), queues }, descriptors))
    }

    pub(super) fn restore_queue(&mut self, arrival: Arrival) -> io::Result<()> {
        let Arrival { queue: mut saved, port, controller, descriptor } = arrival;
        let member = self.member_for(&port.driver)?;
        let core = &mut self.core;
        core.shared.groups[core.index].connections.fetch_add(1, Ordering::Relaxed);
        let id = core.open_queue(member, port, saved.peer, saved.local);
        let state = mem::take(&mut saved.transport).into_vec();
        let restored = core.restore_queue(id, saved, controller).and_then(|fetching| {
            let moved = Moved { descriptor, fetching, state };
            self.members[member as usize].group.restore(&mut Cx { core, member }, id, moved)
        });
        restored.inspect_err(|_| {
            core.queue(id).requests.clone().into_iter().for_each(|request| core.free(request));
            core.detach(id);
        })
    }
}

impl Core {
    fn save_queue(&self, id: QueueId, leaving: &mut Leaving) -> format::Queue {
        let queue = self.queue(id);
        let mut rest = queue.requests.clone();
        rest.retain(|&id| !matches!(self.slots[id].stage, Stage::Fetching | Stage::Responding));
        rest.extend(&leaving.repeated);
        rest.sort_by_key(|&id| self.slots[id].arrived_ns);
        let mut all = leaving.fetching.clone();
        all.extend(rest.into_iter().map(|id| (id, 0)));
        let place = |wanted| all.iter().position(|&(id, _)| id == wanted);
        let save = |&(id, fetched): &(RequestId, usize)| {
            self.save_request(id, fetched, self.slots[id].partner.and_then(place))
        };
        format::Queue {
            port: queue.port.id,
            peer: queue.peer_address(),
            local: queue.local_address(),
            controller: queue.controller.as_ref().map(|of| (of.subsystem.nqn.clone(), of.id)),
            qid: queue.qid,
            depth: queue.depth,
            head: queue.head,
            flow_control: queue.flow_control,
            heard: queue.heard,
            age: self.clock.age(queue.since),
            proof: queue.proof.save(&self.clock),
            requests: all.iter().map(save).collect(),
            first_half: match queue.first_half {
                None => FirstHalf::None,
                Some(first) => place(first).map_or(FirstHalf::Failed, FirstHalf::Pending),
            },
            transport: mem::take(&mut leaving.state).into(),
        }
    }

    fn save_request(
        &self,
        id: RequestId,
        fetched: usize,
        partner: Option<usize>,
    ) -> format::Request {
        let slot = &self.slots[id];
        let filled = |len| slot.data.slices(0..len).collect::<Vec<_>>().concat();
        let from_host = slot.command.direction(slot.len) == Direction::HostToController;
        let is_first = slot.command.flags & Command::FLAG_FUSED == Command::FLAG_FUSED_FIRST;
        let (place, data) = match slot.stage {
            Stage::Fetching => (Place::Fetching, filled(fetched)),
            Stage::AwaitingEvent => (Place::Event, Vec::new()),
            Stage::AwaitingPartner if is_first => (Place::Expected, slot.stash.clone()),
            Stage::Held
            | Stage::Throttled
            | Stage::AwaitingBuffers
            | Stage::AwaitingPartner
            | Stage::Restored => (Place::Waiting, slot.stash.clone()),
            _ => (Place::Waiting, filled(if from_host { slot.data.len() } else { 0 })),
        };
        let counted = slot.stage == Stage::Responding || slot.arrived_ns == COUNTED;
        format::Request {
            command: ByteArray::new(transmute!(slot.command)),
            place,
            len: slot.len,
            lend_reads: slot.leases != Leases::Never,
            lend_writes: false,
            data: ByteBuf::from(data),
            partner,
            doom: slot.doom.map(|status| status.code().to_be_bytes().into()),
            age: self.clock.age(slot.since),
            latency_ns: (!counted).then(|| self.clock.instant_ns().saturating_sub(slot.arrived_ns)),
        }
    }

    /// Whether a request whose response has not begun can simply be run again.
    pub(crate) fn is_repeatable(&self, id: RequestId) -> bool {
        let slot = &self.slots[id];
        slot.command.opcode == nvm::READ
            && self.queue(slot.queue).qid != 0
            && !matches!(slot.step, super::Step::Handler { .. })
    }

    /// Returns the requests that the transport is fetching.
    fn restore_queue(
        &mut self,
        id: QueueId,
        saved: format::Queue,
        controller: Option<Arc<Controller>>,
    ) -> io::Result<Vec<Request>> {
        let connected = controller.is_some();
        if saved.head >= saved.depth
            || saved.requests.len() > saved.depth.into()
            || !connected && (saved.proof.trusted || saved.qid != 0)
        {
            return Err(malformed("a queue is impossible"));
        }
        let queue = &mut self.queues[id.index as usize];
        (queue.qid, queue.depth, queue.head) = (saved.qid, saved.depth, saved.head);
        (queue.flow_control, queue.heard, queue.moved) = (saved.flow_control, saved.heard, true);
        (queue.since, queue.proof) = (self.clock.ago(saved.age), saved.proof.restore(&self.clock));
        if let Some(controller) = controller {
            let (at, peer) = (QueueRef { group: self.index, queue: id }, saved.peer);
            let joined =
                Joined { at, peer, port: queue.port.clone(), counters: queue.counters.clone() };
            if controller.state().queues.insert(saved.qid, joined).is_some() {
                return Err(malformed("a controller has two queues with one identifier"));
            }
            (queue.state, queue.controller) = (QueueState::Active, Some(controller));
        }
        let restore = |one| self.restore_request(id, one);
        let ids = saved.requests.iter().map(restore).collect::<io::Result<Vec<_>>>()?;
        self.restore_pairs(id, &ids, &saved.requests, &saved.first_half)?;
        let fetching = ids.into_iter().filter(|&one| self.slots.is(one, Stage::Fetching));
        Ok(fetching.map(|one| Request { id: one, queue: id }).collect())
    }

    fn restore_request(
        &mut self,
        queue: QueueId,
        saved: &format::Request,
    ) -> io::Result<RequestId> {
        let format::Request { place, len, ref data, .. } = *saved;
        let command: Command = transmute!(saved.command.into_array());
        let from_host = command.direction(len) == Direction::HostToController;
        let possible = match place {
            Place::Waiting => data.is_empty() || from_host && data.len() == len as usize,
            Place::Fetching => from_host && data.len() <= len as usize,
            Place::Expected => from_host && data.len() == len as usize,
            Place::Event => data.is_empty(),
        };
        if !possible || len > self.shared.options.max_transfer_bytes {
            return Err(malformed("a command's data has an impossible length"));
        }
        let id = self.enter(queue, &command);
        // The format does not say whether the transport locks its leases.
        let refusal = self.check(id, Payload::Transferred(len, Leases::Never)).err();
        let (slot, now_ns) = (&mut self.slots[id], self.clock.instant_ns());
        slot.doom = saved.doom.map(|(sct, sc)| Status::new(sct, sc)).or(refusal);
        slot.since = self.clock.ago(saved.age);
        slot.arrived_ns = saved.latency_ns.map_or(COUNTED, |ns| now_ns.saturating_sub(ns));
        match place {
            Place::Fetching => {
                if !self.take_buffers_now(id) {
                    return Err(io::Error::other("hosts' transfers fill the pool; try again"));
                }
                self.slots[id].data.write_at(0, data);
                self.slots[id].stage = Stage::Fetching;
            }
            Place::Event => slot.stage = Stage::AwaitingEvent,
            Place::Expected if slot.doom.is_none() => slot.park(Stage::AwaitingPartner, data),
            Place::Expected | Place::Waiting => slot.park(Stage::Restored, data),
        }
        if self.slots[id].doom.is_some() {
            self.unbind(id);
        }
        Ok(id)
    }

    fn restore_pairs(
        &mut self,
        queue: QueueId,
        ids: &[RequestId],
        saved: &[format::Request],
        first_half: &FirstHalf,
    ) -> io::Result<()> {
        let broken = || malformed("a fused pair is impossible");
        let half = |core: &Self, id| core.slots[id].command.flags & Command::FLAG_FUSED;
        for (place, (&id, one)) in ids.iter().zip(saved).enumerate() {
            let Some(other) = one.partner else { continue };
            saved.get(other).filter(|it| it.partner == Some(place)).ok_or_else(broken)?;
            if half(self, id) ^ half(self, ids[other]) != Command::FLAG_FUSED {
                return Err(broken());
            }
            self.slots[id].partner = Some(ids[other]);
        }
        self.queue_mut(queue).first_half = match *first_half {
            FirstHalf::None => None,
            FirstHalf::Pending(place) => Some(*ids.get(place).ok_or_else(broken)?),
            FirstHalf::Failed => Some(self.slots.take()).inspect(|&gone| self.slots.give(gone)),
        };
        Ok(())
    }

    /// Sets the restored requests going, and reports the events that are due.
    pub(super) fn start_restored(&mut self) {
        let queues: Vec<_> = self.queues.iter().map(|(_, queue)| queue.id).collect();
        for queue in queues {
            for id in self.find_queue(queue).map(|it| it.requests.clone()).unwrap_or_default() {
                match self.slots.find(id).filter(|slot| slot.stage == Stage::Restored) {
                    Some(slot) if let Some(status) = slot.doom => self.complete(id, Err(status)),
                    Some(_) => self.unpark(id, Self::admit),
                    None => {}
                }
            }
            self.report_events(queue);
        }
    }
}

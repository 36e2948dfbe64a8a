//! The life of a queue.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use longbus_wire::{Address, Command, Completion};

use super::view::Grant;
use super::{Action, Core, Stage, small};
use crate::admin::Proof;
use crate::model::{Barrier, Controller, Counters, Port};
use crate::transport::{QueueId, RequestId};

/// Before Connect a host has no reason to send more than that one command at a time.
const DEPTH_BEFORE_CONNECT: u16 = 2;
/// While the pool is nearly used up, a transfer that holds buffers gets this much less time.
const SCARCITY_DIVISOR: u32 = 6;
/// How long a discovery controller without a keep-alive timer may be idle.
const DISCOVERY_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// Where a queue is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueState {
    /// It has had no successful Connect.
    Uninitialized,
    /// It belongs to a controller.
    Active,
    /// It is being torn down in good order.
    Deactivating,
    /// It is being torn down after a fault.
    Error,
}

/// A submission queue with its completion queue: one connection.
pub struct Queue {
    pub(crate) id: QueueId,
    /// Its transport's place in the group.
    pub(crate) member: u32,
    pub(crate) state: QueueState,
    pub(crate) port: Arc<Port>,
    peer: SocketAddr,
    local: SocketAddr,
    pub(crate) controller: Option<Arc<Controller>>,
    pub(crate) proof: Proof,
    pub(crate) qid: u16,
    pub(crate) depth: u16,
    pub(crate) head: u16,
    pub(crate) flow_control: bool,
    pub(crate) requests: Vec<RequestId>,
    /// Its last command, if that was the first half of a fused pair.
    pub(crate) first_half: Option<RequestId>,
    pub(crate) buffers_held: usize,
    /// Present while its host takes no data: the reads that wait for that to end.
    pub(crate) held_up: Option<Vec<RequestId>>,
    /// By namespace identifier.
    pub(crate) grants: Vec<Grant>,
    pub(crate) counters: Arc<Counters>,
    /// A command came since the last tick.
    pub(crate) heard: bool,
    /// When it was opened; for an admin queue, when its host was last heard.
    pub(crate) since: Duration,
    /// Another target has its connection too, and one of them will go on with it.
    pub(crate) moved: bool,
    /// The transport has finished with it.
    detached: bool,
    /// Control calls that wait for it to go.
    barriers: Vec<Barrier>,
}

impl Queue {
    /// Where it is in its life.
    pub fn state(&self) -> QueueState {
        self.state
    }

    /// The host's address.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The address that the host reached.
    pub fn local_address(&self) -> SocketAddr {
        self.local
    }

    /// The address of its listener, which may be a wildcard.
    pub fn listen_address(&self) -> &Address {
        &self.port.address
    }

    /// Its controller, once it has connected.
    pub fn controller(&self) -> Option<&Controller> {
        self.controller.as_deref()
    }

    /// Its identifier in that controller. Zero is the admin queue.
    pub fn qid(&self) -> Option<u16> {
        self.controller.as_ref().map(|_| self.qid)
    }

    /// Whether the host needs the submission queue's head with each completion.
    #[inline]
    pub fn flow_control(&self) -> bool {
        self.flow_control
    }

    /// Whether its connection is another target's now. Removing it must then send nothing.
    pub fn has_moved(&self) -> bool {
        self.moved
    }

    /// Notes that a command has come.
    #[inline]
    pub(super) fn advance(&mut self) {
        self.heard = true;
        self.head = if self.head + 1 < self.depth { self.head + 1 } else { 0 };
    }

    /// Makes `completion` the response to `command`, with the queue's head as it is now.
    #[inline]
    pub(super) fn stamp(&self, mut completion: Completion, command: &Command) -> Completion {
        (completion.cid, completion.sqid) = (command.cid, self.qid.into());
        completion.sqhd.set(if self.flow_control { self.head } else { u16::MAX });
        completion
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, QueueState::Uninitialized | QueueState::Active)
    }
}

impl Core {
    /// A queue that is known to exist, such as a request's.
    #[inline]
    pub fn queue(&self, id: QueueId) -> &Queue {
        &self.queues[id.index as usize]
    }

    #[inline]
    pub fn queue_mut(&mut self, id: QueueId) -> &mut Queue {
        &mut self.queues[id.index as usize]
    }

    /// A queue that may have gone.
    #[inline]
    pub fn find_queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(id.index as usize).filter(|queue| queue.id == id)
    }

    pub(super) fn open_queue(
        &mut self,
        member: u32,
        port: Arc<Port>,
        peer: SocketAddr,
        local: SocketAddr,
    ) -> QueueId {
        self.queue_generation = self.queue_generation.wrapping_add(1);
        let entry = self.queues.vacant_entry();
        let id = QueueId { index: small(entry.key()), generation: self.queue_generation };
        entry.insert(Queue {
            id,
            member,
            state: QueueState::Uninitialized,
            port,
            peer,
            local,
            controller: None,
            proof: Proof::default(),
            qid: 0,
            depth: DEPTH_BEFORE_CONNECT,
            head: 0,
            flow_control: true,
            requests: Vec::new(),
            first_half: None,
            buffers_held: 0,
            held_up: None,
            grants: Vec::new(),
            counters: Arc::default(),
            heard: false,
            since: self.clock.now(),
            moved: false,
            detached: false,
            barriers: Vec::new(),
        });
        id
    }

    /// Starts to tear a queue down. It goes when its transport and backends have let go of it.
    pub fn close(&mut self, id: QueueId, fault: Option<&dyn fmt::Display>) {
        let queue = self.queue_mut(id);
        if !queue.is_open() {
            return;
        }
        queue.state = if fault.is_some() { QueueState::Error } else { QueueState::Deactivating };
        let (peer, qid, controller) = (queue.peer, queue.qid, queue.controller.clone());
        for request in queue.requests.clone() {
            match self.slots[request].stage {
                Stage::Executing | Stage::Fetching => self.orphan(request),
                Stage::Responding => {}
                _ => self.free(request),
            }
        }
        self.actions.push_back((id, Action::Remove));
        match (fault, &controller) {
            (Some(reason), Some(of)) => self.warn(format_args!(
                "dropped queue {qid} of host {:?} at {peer}: {reason}",
                of.host_nqn
            )),
            (Some(reason), None) => self.warn(format_args!("dropped {peer}: {reason}")),
            (None, _) => {}
        }
        if let Some(controller) = controller.filter(|_| qid == 0) {
            controller.end(&self.shared, None);
        }
    }

    /// Closes a queue that its host has closed. Losing a whole controller so is worth a warning.
    pub fn hung_up(&mut self, id: QueueId) {
        let queue = self.queue(id);
        if queue.controller.is_some() && !queue.proof.trusted {
            return self.close(id, Some(&"it hung up without proving its DH-HMAC-CHAP key"));
        }
        let abrupt = queue.is_open()
            && queue.qid == 0
            && queue.controller.as_ref().is_some_and(|controller| {
                let state = controller.state();
                state.is_running() && !state.ended && !controller.subsystem.is_discovery()
            });
        self.close(id, abrupt.then_some(&"it hung up without a shutdown"));
    }

    /// Closes a queue, if it still exists, and holds `barrier` until it has gone.
    pub(super) fn close_for(&mut self, id: QueueId, barrier: Option<Barrier>) {
        if self.find_queue(id).is_some() {
            self.queue_mut(id).barriers.extend(barrier);
            self.close(id, None);
        }
    }

    pub(super) fn close_where(
        &mut self,
        chosen: impl Fn(&Queue) -> bool,
        reason: Option<&dyn fmt::Display>,
        barrier: Option<&Barrier>,
    ) {
        let queues = self.queues.iter().filter(|(_, queue)| chosen(queue));
        for id in queues.map(|(_, queue)| queue.id).collect::<Vec<_>>() {
            self.queue_mut(id).barriers.extend(barrier.cloned());
            self.close(id, reason);
        }
    }

    /// The transport has finished with a queue.
    pub fn detach(&mut self, id: QueueId) {
        self.queue_mut(id).detached = true;
        self.remove_if_drained(id);
    }

    #[inline]
    pub(super) fn remove_if_drained(&mut self, id: QueueId) {
        let queue = self.queue(id);
        if queue.detached && queue.requests.is_empty() {
            self.remove_queue(id);
        }
    }

    #[cold]
    fn remove_queue(&mut self, id: QueueId) {
        let queue = self.queues.remove(id.index as usize);
        self.shared.groups[self.index].connections.fetch_sub(1, Ordering::Relaxed);
        if let Some(controller) = &queue.controller {
            let mut subsystem = controller.subsystem.state();
            let mut state = controller.state();
            state.queues.remove(&queue.qid);
            state.past_io += &[&*queue.counters].into_iter().collect();
            if state.queues.is_empty() {
                let subsystem = &mut *subsystem;
                subsystem.controllers.remove(&controller.id);
                let connected = subsystem.controllers.values().map(|one| one.host_nqn.as_str());
                subsystem.departed.add(&controller.host_nqn, &state.past_io, connected);
            }
        }
    }

    pub(super) fn check_queue_timers(&mut self) {
        let now = self.clock.now();
        for (_, queue) in &mut self.queues {
            if let Some(controller) = &queue.controller {
                if std::mem::take(&mut queue.heard) {
                    controller.heard.store(true, Ordering::Relaxed);
                }
                if queue.qid == 0 && controller.heard.swap(false, Ordering::Relaxed) {
                    queue.since = now;
                }
            }
        }
        let open = self.queues.iter().map(|(_, queue)| queue).filter(|queue| queue.is_open());
        let overdue: Vec<_> = open.filter_map(|one| Some((one.id, self.overdue(one)?))).collect();
        for (id, reason) in overdue {
            self.close(id, Some(&reason));
        }
        let halves = self.queues.iter().filter_map(|(_, queue)| self.slots.find(queue.first_half?));
        let lonely = halves.filter(|half| self.clock.has_passed(half.since, self.stall_timeout()));
        for queue in lonely.map(|half| half.queue).collect::<Vec<_>>() {
            self.abandon_first_half(queue);
        }
        self.expire_aborts();
    }

    fn overdue(&self, queue: &Queue) -> Option<&'static str> {
        let stalled = |since| self.clock.has_passed(since, self.stall_timeout());
        let Some(controller) = &queue.controller else {
            return stalled(queue.since).then_some("it did not connect in time");
        };
        if let Some(reason) = self.proof_overdue(queue) {
            return Some(reason);
        }
        // A host cannot send Keep Alive until it has authenticated, which may take it seconds.
        if queue.qid == 0 && queue.proof.trusted {
            let timeout = match controller.state().keep_alive_ms {
                0 if controller.subsystem.is_discovery() => DISCOVERY_IDLE_TIMEOUT,
                0 => Duration::MAX,
                ms => Duration::from_millis(ms.into()),
            };
            if self.clock.has_passed(queue.since, timeout) {
                return Some("its keep-alive timer ran out");
            }
        }
        let slots = queue.requests.iter().map(|&request| &self.slots[request]);
        let mut held =
            slots.filter(|slot| matches!(slot.stage, Stage::Fetching | Stage::Responding));
        let scarce = self.admission.is_scarce();
        held.find_map(|slot| match self.stall_timeout() / SCARCITY_DIVISOR {
            _ if stalled(slot.since) => Some("a transfer stalled"),
            brief
                if scarce && slot.buffers_held > 0 && self.clock.has_passed(slot.since, brief) =>
            {
                Some("a transfer stalled while buffers were scarce")
            }
            _ => None,
        })
    }
}

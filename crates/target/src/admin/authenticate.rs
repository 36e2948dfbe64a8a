//! What a queue must prove before it is served: Authentication Send and Receive, and the names
//! that its TLS handshake bound it to.

use std::time::Duration;

use longbus_auth::dhchap::{Credentials, Failure, MAX_MESSAGE_BYTES, Responder};
use longbus_auth::tls::Peer;
use longbus_wire::fabrics::{AUTHENTICATION_PROTOCOL, AUTHENTICATION_REQUIRED, ConnectData};
use longbus_wire::opcode::fctype;
use longbus_wire::{Command, Status};

use super::Reply;
use crate::group::{Clock, Core, Message, Queue, Stage};
use crate::handover::format;
use crate::keys::Keyring;
use crate::model::{Controller, lock};
use crate::transport::{QueueId, RequestId};

/// How long a host that has failed is given to fetch the reason.
const GRACE: Duration = Duration::from_secs(1);
/// The data of Connect and of the two Receives of an exchange, which a transport may still hold.
const MOST_UNPROVEN_BUFFERS: usize = 3;

/// Where a queue stands.
#[derive(Default)]
pub(crate) struct Proof {
    /// It takes any command: it has connected, and authenticated if it had to.
    pub trusted: bool,
    /// Whom its transport's handshake found.
    pub peer: Option<Box<Peer>>,
    exchange: Exchange,
    /// When the exchange became due, began again or failed.
    since: Duration,
}

#[derive(Default)]
enum Exchange {
    #[default]
    None,
    Open(Box<Responder>),
    /// The handshake thread has it.
    Computing,
    /// With the message that tells the host.
    Failed(Option<Vec<u8>>),
}

impl Proof {
    pub fn save(&self, clock: &Clock) -> format::Proof {
        let exchange = match &self.exchange {
            Exchange::Open(responder) => format::Exchange::Open(responder.clone()),
            Exchange::Failed(message) => format::Exchange::Failed(message.clone()),
            // A pause waits for the handshake thread.
            Exchange::None | Exchange::Computing => format::Exchange::None,
        };
        format::Proof { trusted: self.trusted, exchange, age: clock.age(self.since) }
    }
}

impl format::Proof {
    pub fn restore(self, clock: &Clock) -> Proof {
        let exchange = match self.exchange {
            format::Exchange::None => Exchange::None,
            format::Exchange::Open(responder) => Exchange::Open(responder),
            format::Exchange::Failed(message) => Exchange::Failed(message),
        };
        Proof { trusted: self.trusted, peer: None, exchange, since: clock.ago(self.age) }
    }
}

impl Core {
    /// Refuses what an untrusted queue may not send, before any memory is spent on it.
    #[cold]
    pub(crate) fn check_untrusted(&self, id: RequestId) -> Result<(), Status> {
        let slot = &self.slots[id];
        let queue = self.queue(slot.queue);
        let longest = match (slot.command.fctype(), &queue.controller) {
            (Some(fctype::CONNECT), None) => size_of::<ConnectData>(),
            (Some(fctype::AUTHENTICATION_SEND | fctype::AUTHENTICATION_RECEIVE), Some(_)) => {
                MAX_MESSAGE_BYTES as usize
            }
            (Some(fctype::CONNECT), _) | (_, None) => return Err(Status::COMMAND_SEQUENCE_ERROR),
            _ => return Err(Status::AUTHENTICATION_REQUIRED),
        };
        if slot.len as usize > longest {
            return Err(Status::DATA_SGL_LENGTH_INVALID);
        }
        let unanswered =
            queue.requests.iter().filter(|&&one| self.slots[one].stage != Stage::Responding);
        if unanswered.count() > 2 || queue.buffers_held >= MOST_UNPROVEN_BUFFERS {
            return Err(Status::COMMAND_SEQUENCE_ERROR);
        }
        Ok(())
    }

    /// Checks the names of a Connect against those that TLS proved, and the key that it used.
    pub(super) fn check_channel(
        &self,
        queue: QueueId,
        host: &str,
        subsystem: Option<&str>,
    ) -> Result<(), &'static str> {
        let queue = self.queue(queue);
        let Some(peer) = &queue.proof.peer else {
            return if queue.port.secure { Err("its connection is not secured") } else { Ok(()) };
        };
        if (host, subsystem) != (&peer.host_nqn, Some(&peer.subsystem_nqn)) {
            return Err("its TLS identity names another host or subsystem");
        }
        let keys = Keyring(self.shared.clone()).tls_keys(host, &peer.subsystem_nqn);
        if keys.contains(&peer.key) { Ok(()) } else { Err("its TLS key has been replaced") }
    }

    /// A queue has joined its controller. Returns what the response must demand of the host.
    pub(super) fn demand_proof(&mut self, queue: QueueId, controller: &Controller) -> u64 {
        let (state, host) = (controller.subsystem.state(), &controller.host_nqn);
        // A host that was removed just now has lost its keys too, and must not gain by that.
        let trusted = controller.subsystem.is_discovery()
            || state.refusal(host, &controller.port).is_none() && !state.needs_dhchap(host);
        let now = self.clock.now();
        let proof = &mut self.queue_mut(queue).proof;
        (proof.trusted, proof.since) = (trusted, now);
        if trusted { 0 } else { AUTHENTICATION_REQUIRED }
    }

    pub(super) fn authentication_send(
        &mut self,
        id: RequestId,
        controller: &Controller,
    ) -> Result<Reply, Status> {
        let slot = &self.slots[id];
        let (queue, now) = (slot.queue, self.clock.now());
        let credentials = credentials(controller).ok_or(Status::INVALID_OPCODE)?;
        let mut message = vec![0; length(&slot.command, slot.len)?];
        slot.data.read_at(0, &mut message);
        let proof = &mut self.queue_mut(queue).proof;
        let mut responder = match std::mem::replace(&mut proof.exchange, Exchange::Computing) {
            Exchange::Open(responder) => responder,
            Exchange::None => {
                proof.since = if proof.trusted { now } else { proof.since };
                Box::default()
            }
            other => {
                proof.exchange = other;
                return Err(Status::COMMAND_SEQUENCE_ERROR);
            }
        };
        let policy = lock(&self.shared.config).dhchap.clone();
        let step = move || {
            responder.handle_message(&credentials, &policy, &message);
            Message::Authenticated(id, responder)
        };
        if let Err(error) = self.offload(step) {
            self.close(queue, Some(&error));
        }
        Ok(Reply::Later)
    }

    /// The handshake thread has dealt with an Authentication Send.
    pub(crate) fn authentication_sent(&mut self, id: RequestId, responder: Box<Responder>) {
        if self.slots.is(id, Stage::Received) {
            self.settle(self.slots[id].queue, responder);
            self.complete(id, Ok(()));
        }
    }

    pub(super) fn authentication_receive(&mut self, id: RequestId) -> Result<Reply, Status> {
        let slot = &self.slots[id];
        let (queue, room) = (slot.queue, length(&slot.command, slot.len)?);
        let exchange = &mut self.queue_mut(queue).proof.exchange;
        let message = match exchange {
            Exchange::Open(responder) => responder.poll_message(),
            Exchange::Failed(message) => message.take(),
            Exchange::None | Exchange::Computing => None,
        };
        let mut message = message.ok_or(Status::COMMAND_SEQUENCE_ERROR)?;
        match std::mem::take(exchange) {
            Exchange::Open(responder) => self.settle(queue, responder),
            failed => *exchange = failed,
        }
        message.truncate(room);
        Ok(Reply::Data(message))
    }

    /// Gives a queue its exchange back, and acts on how that has ended.
    fn settle(&mut self, id: QueueId, mut responder: Box<Responder>) {
        let now = self.clock.now();
        // The keep-alive timer must not count the wait for the handshake thread.
        self.queue_mut(id).heard = true;
        let proof = &mut self.queue_mut(id).proof;
        match responder.outcome() {
            None => proof.exchange = Exchange::Open(responder),
            Some(Ok(())) => (proof.trusted, proof.exchange) = (true, Exchange::None),
            Some(Err(failure)) => {
                (proof.trusted, proof.since) = (false, now);
                proof.exchange = Exchange::Failed(responder.poll_message());
                self.report(id, failure);
            }
        }
    }

    fn report(&mut self, id: QueueId, failure: Failure) {
        let (peer, controller) = (self.queue(id).peer_address(), self.queue(id).controller.clone());
        if let Some(Controller { host_nqn, subsystem, .. }) = controller.as_deref() {
            let nqn = &subsystem.nqn;
            self.warn(format_args!("refused host {host_nqn:?} at {peer} for {nqn:?}: {failure}"));
        }
    }

    /// Why a connected queue must go, if its time for authenticating is up.
    pub(crate) fn proof_overdue(&self, queue: &Queue) -> Option<&'static str> {
        let (timeout, reason) = match queue.proof.exchange {
            Exchange::None if queue.proof.trusted => return None,
            Exchange::Failed(_) => (GRACE, "it failed to authenticate"),
            _ => (self.stall_timeout(), "it did not authenticate in time"),
        };
        self.clock.has_passed(queue.proof.since, timeout).then_some(reason)
    }
}

/// The keys as they are now, so that a replaced one stops working in the middle of an exchange.
fn credentials(controller: &Controller) -> Option<Credentials> {
    let Controller { host_nqn, subsystem, .. } = controller;
    let keys = subsystem.state().keys.get(host_nqn)?.clone();
    Some(Credentials::new(host_nqn, &subsystem.nqn, keys.dhchap?, keys.dhchap_controller))
}

/// The length that an Authentication command states, whose data has `len` bytes.
fn length(command: &Command, len: u32) -> Result<usize, Status> {
    let stated = command.cdw11.get();
    if command.cdw10.get() >> 8 != AUTHENTICATION_PROTOCOL >> 8 || !(1..=len).contains(&stated) {
        return Err(Status::INVALID_FIELD);
    }
    Ok(stated.min(MAX_MESSAGE_BYTES) as usize)
}

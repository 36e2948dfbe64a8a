//! A queue pair's state changes, which its handle, its connection and its completion queues make.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::completion_queue::{Core, Mail};
use crate::domain::Owned;
use crate::event::lock;
use crate::{Access, Domain, Error, Peer, Result, State, Transport, provider};

/// The largest queue pair number or packet sequence number.
const MAX_24_BITS: u32 = 0xff_ffff;

pub(crate) struct Control {
    pub(crate) raw: Box<dyn provider::QueuePair>,
    pub(crate) number: u32,
    pub(crate) context: u64,
    pub(crate) transport: Transport,
    pub(super) access: Access,
    pub(super) qkey: u32,
    /// Held during every change, so that none can undo the reset that freed some memory.
    pub(super) life: Mutex<Life>,
    /// Whether the provider takes sends: it is connected, or flushes them.
    pub(super) takes_sends: AtomicBool,
    /// Whether sends, and receives, are staged. They would reach the provider after a reset.
    pub(super) staged: [AtomicBool; 2],
    pub(crate) shared: Option<Arc<Owned<dyn provider::SharedQueue>>>,
    /// Where sends, and receives, complete.
    pub(super) cores: [Arc<Core>; 2],
    pub(crate) domain: Domain,
}

pub(super) const SENDS: usize = 0;
pub(super) const RECEIVES: usize = 1;

#[derive(Default)]
pub(super) struct Life {
    /// Counts resets, so that a connection from before one cannot disturb its successor.
    resets: u64,
    /// The provider refused a request. The queue pair stays reset until its owner resets it.
    aborted: bool,
    /// It, or one of its completion queues, was dropped.
    retired: bool,
}

impl Control {
    pub(super) fn init(&self) -> Result<()> {
        self.raw.init(self.domain.device().port, self.access, self.qkey)?;
        self.takes_sends.store(self.transport == Transport::Ud, Ordering::Release);
        Ok(())
    }

    /// Returns the token for [`disconnect`](Self::disconnect).
    pub(crate) fn connect(&self, peer: &Peer) -> Result<u64> {
        let limits = self.domain.device().attributes();
        let faults = [
            (self.transport == Transport::Ud, "a datagram queue pair has no connection"),
            (
                peer.number.max(peer.send_psn).max(peer.receive_psn) > MAX_24_BITS,
                "queue pair and sequence numbers have 24 bits",
            ),
            (peer.retry_count.max(peer.rnr_retry_count) > 7, "retry counts go up to 7"),
            (peer.ack_timeout.max(peer.rnr_timer) > 31, "timer codes go up to 31"),
            (
                peer.responder_resources > limits.max_responder_resources
                    || peer.initiator_depth > limits.max_initiator_depth,
                "the device allows fewer outstanding Reads",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|&(found, _)| found) {
            return Err(Error::Invalid(fault));
        }
        let life = lock(&self.life);
        if life.retired || life.aborted || self.takes_sends.load(Ordering::Acquire) {
            return Err(Error::Invalid("only a new or reset queue pair can be connected"));
        }
        self.raw.connect(peer)?;
        self.takes_sends.store(true, Ordering::Release);
        Ok(life.resets)
    }

    /// Fails the queue pair, unless it has been reset since the connection was made.
    pub(crate) fn disconnect(&self, token: u64) {
        let life = lock(&self.life);
        if life.resets == token {
            // It fails only if the device is gone, and then nothing is connected.
            let _ = self.fail_locked(&life);
        }
    }

    pub(super) fn fail(&self) -> Result<()> {
        self.fail_locked(&lock(&self.life))
    }

    fn fail_locked(&self, life: &Life) -> Result<()> {
        if !life.retired && !life.aborted {
            self.raw.fail()?;
            self.takes_sends.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// The state that the owner should see, given the provider's.
    pub(super) fn visible_state(&self, state: State) -> State {
        let life = lock(&self.life);
        if life.aborted || life.retired { State::Error } else { state }
    }

    /// Only for the owner, while it posts nothing.
    pub(super) fn reset(&self) -> Result<()> {
        if self.staged.iter().any(|staged| staged.load(Ordering::Acquire)) {
            return Err(Error::Invalid("submit the staged requests before a reset"));
        }
        let mut life = lock(&self.life);
        if life.retired {
            return Err(Error::Invalid("the queue pair's completion queue is gone"));
        }
        self.raw.reset()?;
        *life = Life { resets: life.resets + 1, ..Life::default() };
        self.mail(Mail::Reset(self.number));
        self.init()
    }

    /// Stops a queue pair whose chain was posted only in part.
    pub(super) fn abort(&self) {
        let mut life = lock(&self.life);
        life.aborted = true;
        self.takes_sends.store(false, Ordering::Release);
        if self.raw.reset().is_ok() {
            self.mail(Mail::Reset(self.number));
        }
    }

    /// Stops the queue pair for good. Returns whether its memory is certain to be left alone.
    pub(super) fn retire(&self) -> bool {
        let mut life = lock(&self.life);
        life.retired = true;
        self.takes_sends.store(false, Ordering::Release);
        self.raw.reset().is_ok()
    }

    pub(super) fn mail(&self, mail: Mail) {
        let [sends, receives] = &self.cores;
        sends.mail(mail);
        if !Arc::ptr_eq(sends, receives) {
            receives.mail(mail);
        }
    }
}

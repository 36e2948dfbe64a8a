//! A virtual interface on AF_XDP.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::xdp::{XdpDesc, XdpDescOptions};
use rustix::thread::{MembarrierCommand, membarrier};

use super::card::Card;
use super::ring::{Consumer, Producer};
use super::socket::{Binding, Socket};
use crate::memory::Chunk;
use crate::port::Port;
use crate::receive::ReceiveRing;
use crate::transmit::{MAX_FRAME_BUFFERS, TransmitRing};
use crate::{Error, Event, Mode, SendError};

/// The fewest frames that one system call sends in the copying modes, unless the driver is busy.
const KERNEL_BATCH: usize = 32;

pub(crate) struct XdpPort {
    /// One for each of the card's queues, in their order; none without a receive ring.
    receivers: Vec<Receiver>,
    sender: Option<Sender>,
    /// The storage of posted buffers, while no fill ring wants it.
    spare: VecDeque<Chunk>,
    /// The receiver that the next poll starts with, so that none starves.
    turn: usize,
    /// This port's part in the card's sum of receive rings.
    share: usize,
    slot: u32,
    card: Arc<Card>,
}

struct Receiver {
    ring: Consumer<XdpDesc>,
    socket: Arc<Socket>,
    /// Whether its queue's fill ring was below the target when last seen.
    wants_more: bool,
}

struct Sender {
    ring: Producer<XdpDesc>,
    socket: Arc<Socket>,
    /// Its place among the card's queues.
    queue: usize,
}

impl XdpPort {
    pub(crate) fn open(
        card: &Arc<Card>,
        slot: u32,
        receive: usize,
        transmit: usize,
        transmit_queue: u32,
    ) -> Result<Self, Error> {
        let share = if receive > 0 { receive.next_power_of_two() } else { 0 };
        if share > 0 {
            card.resize(|total| total + share)?;
        }
        let spare = VecDeque::with_capacity(2 * share);
        let card = Arc::clone(card);
        let mut port =
            Self { receivers: Vec::new(), sender: None, spare, turn: 0, share, slot, card };
        for (index, queue) in port.card.queues.iter().enumerate() {
            let sends = transmit > 0 && queue.id == transmit_queue;
            if share == 0 && !sends {
                continue;
            }
            let socket = Arc::new(Socket::new()?);
            let receive_ring = (share > 0).then(|| socket.receive_ring(share)).transpose()?;
            if sends {
                let ring = socket.transmit_ring(transmit + MAX_FRAME_BUFFERS)?;
                port.sender = Some(Sender { ring, socket: Arc::clone(&socket), queue: index });
            }
            socket.bind(&port.card.interface, queue.id, Binding::Beside(&queue.anchor))?;
            if let Some(ring) = receive_ring {
                port.card.program().route(slot, queue.id, Some(socket.as_fd()))?;
                port.receivers.push(Receiver { ring, socket, wants_more: true });
            }
        }
        Ok(port)
    }

    /// Delivers up to `*frames` frames of one queue, and counts them off.
    fn receive_from(
        &mut self,
        index: usize,
        ring: &mut ReceiveRing,
        (events, before): (&mut Vec<Event>, usize),
        frames: &mut usize,
    ) {
        let receiver = &mut self.receivers[index];
        let custody = &self.card.lent.custody;
        let is_last = |entry: XdpDesc| !entry.options.contains(XdpDescOptions::XDP_PKT_CONTD);
        let mut taken = 0;
        while *frames > 0 {
            let Some(last) = receiver.ring.waiting().position(is_last) else { break };
            if last >= ring.pushed && events.len() > before {
                break;
            }
            for piece in 0..=last {
                let entry = receiver.ring.pop().expect("the frame was seen whole");
                // SAFETY: the address has just been taken from this card's receive ring.
                let (chunk, start) = unsafe { custody.reclaim(entry.addr) };
                if piece < ring.pushed {
                    let buffer = &mut ring.buffers[piece];
                    buffer.replace_storage(Some(chunk));
                    buffer.set_range(start..start + entry.len as usize);
                } else {
                    self.spare.push_back(chunk);
                }
            }
            ring.deliver(last + 1, events);
            taken += last + 1;
            *frames -= 1;
        }
        receiver.ring.release();
        receiver.wants_more = self.card.queues[index].refill(custody, taken, &mut self.spare);
        // The stock that was brought for a receiver which has since closed comes out here.
        if self.spare.len() > ring.pushed {
            custody.memory().give(self.spare.drain(ring.pushed..));
        }
    }
}

impl Sender {
    fn submit(&mut self, card: &Card, ring: &mut TransmitRing) {
        if ring.submitted == ring.pushed {
            return;
        }
        let mut inside_frame = false;
        for entry in ring.entries.range(ring.submitted..ring.pushed) {
            if !inside_frame && !self.ring.has_space(MAX_FRAME_BUFFERS) {
                break;
            }
            let buffer = &entry.buffer;
            let mut options = XdpDescOptions::empty();
            options.set(XdpDescOptions::XDP_PKT_CONTD, entry.more);
            card.lent.custody.start_sending(buffer);
            self.ring.push(XdpDesc {
                addr: (buffer.offset() + buffer.range().start) as u64,
                len: buffer.range().len().try_into().expect("a buffer is at most a page"),
                options,
            });
            ring.submitted += 1;
            inside_frame = entry.more;
        }
        self.ring.submit();
    }

    /// The kernel stops at a frame that the driver drops, and completes it at once: so that is
    /// the newest one completed.
    fn fail_dropped(&self, card: &Card, ring: &mut TransmitRing) {
        let custody = &card.lent.custody;
        card.queues[self.queue].collect_completions(custody);
        let done =
            |&at: &usize| !ring.entries[at].more && !custody.is_sending(&ring.entries[at].buffer);
        if let Some(last) = (ring.finished..ring.submitted).rfind(done) {
            let earlier = ring.entries.range(..last).rev().take_while(|entry| entry.more).count();
            ring.fail(last - earlier..last + 1, SendError::Dropped);
        }
    }

    /// Fails every unfinished frame. An unbound socket's rings are never read again.
    fn fail_unfinished(&self, card: &Card, ring: &mut TransmitRing) {
        card.queues[self.queue].collect_completions(&card.lent.custody);
        finish_completed(card, ring);
        ring.fail(ring.finished..ring.pushed, SendError::Gone);
        ring.finished = ring.pushed;
        ring.submitted = ring.pushed;
    }
}

fn finish_completed(card: &Card, ring: &mut TransmitRing) {
    for (at, entry) in (ring.finished..).zip(ring.entries.range(ring.finished..ring.submitted)) {
        if card.lent.custody.is_sending(&entry.buffer) {
            break;
        }
        if !entry.more {
            ring.finished = at + 1;
        }
    }
}

impl Port for XdpPort {
    fn post(&mut self, ring: &mut ReceiveRing, count: usize) {
        let pushed = ring.buffers.range_mut(ring.pushed - count..ring.pushed);
        self.spare.extend(pushed.filter_map(|buffer| buffer.replace_storage(None)));
        for (receiver, queue) in self.receivers.iter_mut().zip(&self.card.queues) {
            if receiver.wants_more {
                receiver.wants_more = queue.refill(&self.card.lent.custody, 0, &mut self.spare);
            }
        }
    }

    fn receive(&mut self, ring: &mut ReceiveRing, events: &mut Vec<Event>, mut frames: usize) {
        let before = events.len();
        for index in (self.turn..self.receivers.len()).chain(0..self.turn) {
            if frames > 0 && self.receivers[index].ring.refresh() {
                let left = frames;
                self.receive_from(index, ring, (events, before), &mut frames);
                if frames < left {
                    self.turn = index + 1;
                }
            }
        }
    }

    fn send(&mut self, ring: &mut TransmitRing) {
        let Some(sender) = &mut self.sender else { return };
        sender.submit(&self.card, ring);
        let unconsumed = sender.ring.unconsumed();
        let copies = self.card.mode() != Mode::ZeroCopy;
        if unconsumed == 0 || !(copies || sender.ring.needs_wakeup()) {
            return;
        }
        // EAGAIN means either a full batch or a busy driver, so the calls are limited.
        let mut batches = unconsumed.div_ceil(KERNEL_BATCH);
        for _ in 0..unconsumed {
            match sender.socket.wake_sender() {
                Err(Errno::AGAIN) if copies && batches > 1 => batches -= 1,
                Err(Errno::BUSY) if copies => sender.fail_dropped(&self.card, ring),
                Err(Errno::NXIO) => return sender.fail_unfinished(&self.card, ring),
                _ => return,
            }
        }
    }

    fn untaken(&mut self) -> usize {
        self.sender.as_mut().map_or(0, |sender| sender.ring.unconsumed())
    }

    fn reap(&mut self, ring: &mut TransmitRing) {
        if let Some(sender) = &self.sender {
            self.card.queues[sender.queue].collect_completions(&self.card.lent.custody);
            finish_completed(&self.card, ring);
        }
    }

    fn dropped(&mut self) -> u64 {
        self.receivers.iter().map(|receiver| receiver.socket.dropped()).sum()
    }

    fn receivers(&self) -> Vec<BorrowedFd<'_>> {
        self.receivers.iter().map(|receiver| receiver.socket.as_fd()).collect()
    }
}

impl Drop for XdpPort {
    /// Takes back the buffers of frames that nobody will now read.
    fn drop(&mut self) {
        if self.share == 0 {
            return;
        }
        let card = &self.card;
        let custody = &self.card.lent.custody;
        for queue in &card.queues[..self.receivers.len()] {
            let _ = card.program().route(self.slot, queue.id, None);
        }
        // This waits for an RCU grace period, and so for frames that the program has already
        // steered here. Where it is refused, such a frame's buffer stays lent until the card is
        // let go; closing the socket waits likewise.
        let _ = membarrier(MembarrierCommand::Global);
        let _ = card.resize(|total| total - self.share);
        for (receiver, queue) in self.receivers.iter_mut().zip(&card.queues) {
            receiver.ring.refresh();
            let before = self.spare.len();
            while let Some(entry) = receiver.ring.pop() {
                // SAFETY: the address has just been taken from this card's receive ring.
                self.spare.push_back(unsafe { custody.reclaim(entry.addr) }.0);
            }
            queue.refill(custody, self.spare.len() - before, &mut self.spare);
        }
        custody.memory().give(self.spare.drain(..));
    }
}

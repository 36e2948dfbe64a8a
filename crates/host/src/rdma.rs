//! The host's side of NVMe/RDMA.

mod handshake;
mod memory;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use longbus_verbs::{
    self as verbs, Access, Buffer, CompletionQueue, Domain, Filter, MemoryRegion, Opcode, Provider,
    QueuePair, Request, Signalling, Size,
};
use longbus_wire::fabrics::{Connect, ConnectData};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Command, Completion, Sgl};
use rustix::event::epoll;

use self::memory::Memory;
use crate::slots::Slots;
use crate::transport::Transport;
use crate::{Error, Options, Result};

/// The most data that we put in a capsule, whatever the target takes.
const IN_CAPSULE_BYTES: usize = 16 << 10;
const CAPSULE_BYTES: usize = size_of::<Command>() + IN_CAPSULE_BYTES;
/// On the engine each capsule of several packets costs a burst of its own. With more commands in
/// flight than this, it is cheaper to have the target fetch their data together.
const FEW_COMMANDS: usize = 4;

pub struct Connection {
    link: Option<verbs::Connection>,
    pair: QueuePair,
    completions: CompletionQueue<Buffer>,
    _registration: MemoryRegion,
    memory: Memory,
    /// Readable when `completions` or `link` is.
    either: OwnedFd,
    /// Buffers for capsules, of which the send queue takes as many as there are.
    free: Vec<Buffer>,
    unsent: VecDeque<(Command, bool)>,
    batch: Vec<verbs::Completion<Buffer>>,
    /// The most data that goes in a capsule at any depth.
    small_bytes: usize,
    is_admin: bool,
    /// The engine may be holding an acknowledgement back, to send it with the next commands.
    owes_ack: bool,
}

impl Connection {
    pub fn open(
        address: SocketAddr,
        connect: &Connect,
        data: &ConnectData,
        options: &Options,
    ) -> Result<Self> {
        let device = handshake::device(address, options)?;
        let (domain, entries) = (Domain::new(&device)?, usize::from(connect.sqsize.get()) + 1);
        let mut completions = CompletionQueue::new(&device, 2 * entries)?;
        let size = Size::exact(entries).pieces(1);
        let builder = domain.queue_pair(verbs::Transport::Rc).send(size).receive(size);
        let builder = builder.access(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let pair = builder.signalling(Signalling::Chains).build(&mut completions)?;

        let is_admin = connect.qid == 0;
        let capsule_bytes = if is_admin { size_of::<Command>() } else { CAPSULE_BYTES };
        let mut all = Buffer::new(entries * (capsule_bytes + size_of::<Completion>()))?;
        let registration = domain.register(all.region(), Access::LOCAL_WRITE)?;
        let free = all.split_to(entries * capsule_bytes).into_chunks(capsule_bytes).collect();
        for buffer in all.into_chunks(size_of::<Completion>()) {
            pair.stage_receive(&mut completions, 0, buffer).map_err(|it| it.error)?;
        }
        completions.arm(Filter::Any)?;

        let link = handshake::connect(address, &pair, connect, data, options)?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in [completions.as_fd(), link.as_fd()] {
            epoll::add(&either, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let mtu = pair.query()?.peer.filter(|_| device.attributes().provider == Provider::Engine);
        Ok(Self {
            link: Some(link),
            pair,
            completions,
            _registration: registration,
            memory: Memory::new(domain, entries),
            either,
            free,
            unsent: VecDeque::with_capacity(entries),
            batch: Vec::with_capacity(2 * entries),
            small_bytes: mtu.map_or(usize::MAX, |peer| peer.mtu.bytes() - size_of::<Command>()),
            is_admin,
            owes_ack: false,
        })
    }

    #[inline]
    fn complete(&mut self, slots: &mut Slots, done: verbs::Completion<Buffer>) -> Result<()> {
        done.status?;
        if done.opcode == Opcode::Send {
            self.free.push(done.payload);
            return Ok(());
        }
        let completion = Completion::read_from_bytes(&done.payload[..done.len])
            .map_err(|_| Error::Reply("sent a response of the wrong length"))?;
        self.pair.stage_receive(&mut self.completions, 0, done.payload).map_err(|it| it.error)?;
        let cid = completion.cid.get();
        let slot = slots.awaited(cid).filter(|_| self.memory.was_sent(cid));
        let slot = slot.ok_or(Error::Reply("answered a command that it was not sent"))?;
        self.memory.finish(cid, slot, completion.status().is_success());
        slots.finish(completion, false)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }
}

impl Transport for Connection {
    fn submit(&mut self, _slots: &mut Slots, command: Command, in_capsule: bool) {
        // Over RDMA only I/O commands have room for data.
        self.unsent
            .push_back((command, in_capsule && !self.is_admin && command.fctype().is_none()));
    }

    fn send(&mut self, slots: &mut Slots) -> Result<()> {
        let few = slots.depth() - slots.room() <= FEW_COMMANDS;
        let most = if few { IN_CAPSULE_BYTES } else { IN_CAPSULE_BYTES.min(self.small_bytes) };
        while !self.free.is_empty()
            && let Some((mut command, in_capsule)) = self.unsent.pop_front()
            && let Some(mut buffer) = self.free.pop()
        {
            let (cid, mut len) = (command.cid.get(), size_of::<Command>());
            let slot = slots.get(cid);
            if in_capsule && slot.data.len() <= most {
                command.sgl = Sgl::new(Sgl::IN_CAPSULE, slot.len_bytes);
                buffer[len..][..slot.data.len()].copy_from_slice(slot.data.bytes());
                len += slot.data.len();
                self.memory.skip(cid);
            } else {
                command.sgl = self.memory.describe(cid, slot, self.is_admin)?.into();
            }
            buffer[..size_of::<Command>()].copy_from_slice(command.as_bytes());
            let send = Request::send(buffer).range(0..len);
            self.pair.stage(&mut self.completions, send).map_err(|it| it.error)?;
        }
        self.completions.transmit();
        self.owes_ack = false;
        Ok(())
    }

    fn receive(&mut self, slots: &mut Slots) -> Result<()> {
        // Arming comes first, so that the descriptor announces whatever this poll leaves.
        self.completions.arm(Filter::Any)?;
        if self.completions.poll(&mut self.batch)? == 0 {
            let open = self.link.as_mut().is_some_and(|link| link.try_event().is_none());
            return if open { Ok(()) } else { Err(Error::Closed) };
        }
        let mut batch = std::mem::take(&mut self.batch);
        let result = batch.drain(..).try_for_each(|done| self.complete(slots, done));
        self.batch = batch;
        self.owes_ack = true;
        // No descriptor announces that waiting commands have buffers now.
        result.and_then(|()| if self.unsent.is_empty() { Ok(()) } else { self.send(slots) })
    }

    fn has_unsent(&self) -> bool {
        self.owes_ack || !self.unsent.is_empty() && !self.free.is_empty()
    }

    fn close(&mut self, _cause: &Error) {
        self.link = None;
    }
}

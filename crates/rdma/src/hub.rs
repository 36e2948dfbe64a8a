//! What one thread's connections on one device share.

use std::io;
use std::sync::Arc;

use longbus_verbs::{
    Access, Buffer, Buffers, CompletionQueue, Device, EventFilter, Memory, MemoryRegion, Notifier,
    Payload, QueueKind, QueuePair, Result, SharedReceiveQueue, Signalling, Size, Transport,
};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Completion};

use crate::adapter::Adapter;
use crate::options::Options;

/// Room for 190 send queues or more. A thread that has more connections makes another hub.
const COMPLETIONS: usize = 1 << 16;
/// A 128 KiB transfer is four of the pool's buffers.
const SEND_PIECES: usize = 4;
/// Twice the entries of the worst transfer: 64 buffers, one at a time, in 16 descriptors.
const LEAST_SEND_DEPTH: usize = 160;
const CACHE_LINE_BYTES: usize = 64;

/// What the completion queue holds for a work request.
pub(crate) enum Posted {
    Capsule(Buffer),
    Pool(Buffers),
    Response(Completion),
}

impl Payload for Posted {
    #[inline]
    fn memory(&mut self) -> Memory<'_> {
        match self {
            Self::Capsule(buffer) => Memory::Buffer(buffer),
            Self::Pool(buffers) => Memory::Buffers(buffers),
            Self::Response(completion) => Memory::Bytes(completion.as_bytes()),
        }
    }
}

pub(crate) struct Hub {
    // Declared first, so that the device has let go of all memory before that is deregistered.
    pub completions: CompletionQueue<Posted>,
    /// Completions that were polled, and wait for their turn.
    pub batch: Vec<longbus_verbs::Completion<Posted>>,
    receives: SharedReceiveQueue,
    _capsules: MemoryRegion,
    pub events: Notifier,
    pub adapter: Arc<Adapter>,
    pub connections: usize,
    max_connections: usize,
    /// The descriptor of `completions` was readable, and stays so until that is armed.
    pub signalled: bool,
    /// It is of no further use, and its connections are being closed.
    pub failed: bool,
}

fn send_size() -> Size {
    let size = Size::default().depth(LEAST_SEND_DEPTH).pieces(SEND_PIECES);
    size.inline_bytes(size_of::<Completion>())
}

impl Hub {
    /// The context of a receive that no queue pair took.
    const NOBODY: u64 = u64::MAX;

    pub fn new(adapter: Arc<Adapter>, options: &Options) -> io::Result<Self> {
        let domain = &adapter.domain;
        let device = adapter.domain.device();
        let size = match options.shared_receives {
            0 => Size::default().pieces(1),
            depth => Size::exact(depth as usize).pieces(1),
        };
        let entries = COMPLETIONS.min(device.attributes().max_completions);
        let mut completions = CompletionQueue::new(device, entries)?;
        let receives = domain.shared_receive_queue(&mut completions, size, Self::NOBODY)?;
        let depth = receives.capacity().depth;
        let len = size_of::<Command>() + options.in_capsule_bytes as usize;
        let stride = len.next_multiple_of(CACHE_LINE_BYTES);
        // Each command lands in the next buffer, which on small pages costs a TLB miss.
        let all = Buffer::huge(depth * stride)?;
        let capsules = domain.register(all.region(), Access::LOCAL_WRITE)?;
        for mut buffer in all.into_chunks(stride) {
            let capsule = Posted::Capsule(buffer.split_to(len));
            receives.stage_receive(&mut completions, 0, capsule).map_err(|it| it.error)?;
        }
        completions.submit();
        let sends = device.capacity(QueueKind::Send, send_size())?.depth;
        Ok(Self {
            completions,
            batch: Vec::with_capacity(1024),
            receives,
            _capsules: capsules,
            events: device.notify(EventFilter::FATAL)?,
            connections: 0,
            max_connections: entries.saturating_sub(depth) / sends,
            signalled: false,
            failed: false,
            adapter,
        })
    }

    /// Whether another connection on `device` can use it, and not overflow its completion queue.
    pub fn admits(&self, device: &Device) -> bool {
        !self.failed
            && self.adapter.domain.device() == device
            && self.connections < self.max_connections
    }

    pub fn queue_pair(&mut self, context: u64) -> Result<QueuePair> {
        let builder = self.adapter.domain.queue_pair(Transport::Rc).context(context);
        let builder = builder.access(Access::empty()).shared(&self.receives).send(send_size());
        builder.signalling(Signalling::Chains).build(&mut self.completions)
    }

    /// Offers a capsule's buffer again.
    #[inline]
    pub fn recycle(&mut self, buffer: Buffer) -> Result<()> {
        Ok(self.receives.stage_receive(&mut self.completions, 0, Posted::Capsule(buffer))?)
    }
}

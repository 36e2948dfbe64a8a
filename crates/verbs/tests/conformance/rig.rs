//! Two ends, and short ways to use them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::env;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::Duration;

use longbus_verbs::*;
use rustix::event::{PollFd, PollFlags, Timespec};

/// For what must happen. It is long, for loaded and emulated machines.
pub const SOON: Duration = Duration::from_secs(30);
/// For what must not happen.
pub const BRIEFLY: Duration = Duration::from_millis(100);

pub fn hardware() -> Option<IpAddr> {
    env::var("VERBS_TEST_HARDWARE").ok().map(|address| address.parse().unwrap())
}

/// Engines on raw frames, which all tests share, if the suite is to run on them.
pub static FRAMES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mut options = Options::default();
    options.engine.link = EngineLink::Frames;
    let addresses = env::var("VERBS_TEST_FRAMES").unwrap_or_default();
    let open = |address: &str| Device::open(address.parse().unwrap(), &options).unwrap();
    addresses.split_terminator(',').map(open).collect()
});

fn next_frames() -> Option<IpAddr> {
    thread_local!(static TURN: Cell<usize> = const { Cell::new(0) });
    FRAMES.iter().cycle().nth(TURN.replace(TURN.get() + 1))?.address()
}

pub fn expected_mtu() -> usize {
    env::var("VERBS_TEST_MTU").map_or(4096, |bytes| bytes.parse().unwrap())
}

/// Opened by address alone, so the choice of provider is under test too.
pub fn device_with(options: &Options) -> Device {
    let (device, link) = match (hardware(), next_frames()) {
        (Some(address), _) => (Device::open(address, options), None),
        (_, Some(address)) => (Device::open(address, options), Some(EngineLink::Frames)),
        _ => (Device::towards(Ipv4Addr::LOCALHOST.into(), options), Some(EngineLink::Udp)),
    };
    let device = device.unwrap();
    let provider = link.map_or(Provider::Hardware, |_| Provider::Engine);
    assert_eq!((device.attributes().provider, device.attributes().link), (provider, link));
    device
}

pub fn device() -> Device {
    device_with(&Options::default())
}

pub fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().skip(len % 97).take(len).collect()
}

pub fn contents(memory: &ExposedMemory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read_at(0, &mut bytes);
    bytes
}

pub fn readable(fd: &impl AsFd, within: Duration) -> bool {
    let within = Timespec::try_from(within).unwrap();
    rustix::event::poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&within)).unwrap() == 1
}

/// A domain, a completion queue, and registered memory to cut buffers from.
pub struct Side<P = Buffer> {
    pub queue: CompletionQueue<P>,
    pub domain: Domain,
    arena: Buffer,
    _region: MemoryRegion,
    polled: VecDeque<Completion<P>>,
}

impl<P: Payload> Side<P> {
    pub fn new() -> Self {
        Self::on(&device())
    }

    pub fn on(device: &Device) -> Self {
        let domain = Domain::new(device).unwrap();
        let arena = Buffer::new(1 << 20).unwrap();
        let _region = domain.register(arena.region(), Access::LOCAL_WRITE).unwrap();
        let queue = CompletionQueue::new(device, 1024).unwrap();
        Self { queue, domain, arena, _region, polled: VecDeque::new() }
    }

    pub fn buffer(&mut self, len: usize) -> Buffer {
        self.arena.split_to(len)
    }

    pub fn filled(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.buffer(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub fn expose(&self, bytes: &[u8], access: Access) -> ExposedMemory {
        let memory = self.domain.expose(Buffer::new(bytes.len()).unwrap(), access).unwrap();
        memory.write_at(0, bytes);
        memory
    }

    pub fn build(
        &mut self,
        transport: Transport,
        tune: impl FnOnce(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>,
    ) -> QueuePair {
        tune(self.domain.queue_pair(transport)).build(&mut self.queue).unwrap()
    }

    /// The next completion, however it ended.
    #[track_caller]
    pub fn next(&mut self) -> Completion<P> {
        if self.polled.is_empty() {
            let mut batch = Vec::new();
            self.queue.wait(&mut batch, SOON).unwrap();
            self.polled.extend(batch);
        }
        self.polled.pop_front().unwrap()
    }

    /// The next completion, which must be a success.
    #[track_caller]
    pub fn done(&mut self) -> Completion<P> {
        let done = self.next();
        assert_eq!(done.status, Ok(()), "{:?} {}", done.opcode, done.id);
        done
    }

    #[track_caller]
    pub fn assert_quiet(&mut self) {
        assert!(self.polled.is_empty());
        assert_eq!(self.queue.wait(&mut Vec::new(), BRIEFLY), Err(Error::TimedOut));
    }
}

/// A side with one queue pair.
pub struct End<P = Buffer> {
    pub pair: QueuePair,
    pub side: Side<P>,
}

impl<P: Payload> End<P> {
    pub fn new(transport: Transport) -> Self {
        Self::with(transport, |builder| builder)
    }

    pub fn with(
        transport: Transport,
        tune: impl FnOnce(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>,
    ) -> Self {
        let mut side = Side::new();
        Self { pair: side.build(transport, tune), side }
    }

    #[track_caller]
    pub fn post(&mut self, request: Request<'_, P>) {
        self.pair.post(&mut self.side.queue, request).unwrap();
    }

    /// Posts a request and returns its completion.
    #[track_caller]
    pub fn run(&mut self, request: Request<'_, P>) -> Completion<P> {
        self.post(request);
        self.side.next()
    }

    /// Posts a request that must be handed back, and returns why it was.
    #[track_caller]
    pub fn refusal(&mut self, request: Request<'_, P>) -> Error {
        self.pair.post(&mut self.side.queue, request).unwrap_err().error
    }
}

impl End {
    pub fn receive(&mut self, id: u64, len: usize) {
        let buffer = self.side.buffer(len);
        self.pair.receive(&mut self.side.queue, id, buffer).unwrap();
    }

    pub fn send(&mut self, bytes: &[u8], flags: SendFlags) {
        let buffer = self.side.filled(bytes);
        self.post(Request::send(buffer).flags(flags));
    }

    pub fn nothing(&mut self) -> Buffer {
        self.side.buffer(0)
    }
}

/// Connects by hand, with sequence numbers that soon wrap.
pub fn join_with(one: &QueuePair, other: &QueuePair, tune: impl Fn(&mut Peer)) {
    for (near, far, psns) in [(one, other, (0xff_fffd, 77)), (other, one, (77, 0xff_fffd))] {
        let mut peer =
            near.domain().device().peer(far.domain().device().gid(), far.number()).unwrap();
        (peer.send_psn, peer.receive_psn) = psns;
        // About a second, so that a loaded machine is not taken for a dead one.
        peer.ack_timeout = 18;
        tune(&mut peer);
        near.connect(&peer).unwrap();
    }
}

pub fn join(one: &QueuePair, other: &QueuePair) {
    join_with(one, other, |_| {});
}

/// Two RC ends, the first of them tuned.
pub fn connected_with<P: Payload>(
    tune: impl FnOnce(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>,
) -> (End<P>, End) {
    let near = End::with(Transport::Rc, tune);
    let far = End::new(Transport::Rc);
    join(&near.pair, &far.pair);
    (near, far)
}

pub fn connected() -> (End, End) {
    connected_with(|builder| builder)
}

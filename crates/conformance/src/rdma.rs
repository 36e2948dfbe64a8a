//! An NVMe/RDMA host that lays out its bytes by the specification's offsets, not with the
//! target's code. A link's engine moves only when the rig steps it.

use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use longbus_target::Target;
use longbus_verbs::{
    self as verbs, Access, Buffer, CompletionQueue, Device, Domain, ExposedMemory, MemoryRegion,
    Opcode, Operation, Parameters, Progress, QueuePair, RemoteSlice, Request, Size, Transport,
    Window,
};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Address, Command, Completion};
use serde_json::Value;

use crate::{Data, Fabric, Link, Reply};

const TIMEOUT: Duration = Duration::from_secs(60);
const ENTRIES: usize = 256;
/// The longest capsule that a link can send.
pub const CAPSULE_BYTES: usize = 8192;

/// An address on loopback that no other test has.
pub fn free_address() -> Address {
    let ip = Ipv4Addr::new(127, fastrand::u8(64..128), fastrand::u8(..), fastrand::u8(1..255));
    Address::new("rdma", (ip, 0).into())
}

/// Creates the transport with `options`, and listens at a free address.
pub fn listen(target: &Target, options: &Value) -> Address {
    target.register_transport(longbus_rdma::Rdma).unwrap();
    target.create_transport("rdma", options).unwrap();
    target.listen(&free_address(), &Value::Null).unwrap()
}

/// NVMe/RDMA on loopback.
#[derive(Clone, Default)]
pub struct Rdma {
    /// Describe data by a list of up to 16 descriptors, cut at random.
    pub lists: bool,
    /// Give each command a window, and have its response invalidate that.
    pub invalidate: bool,
    /// Changes what the host asks for.
    pub offer: Option<fn(&mut Parameters)>,
    /// The transport's options.
    pub options: Value,
    /// One [`engine`] for all links, which connect faster so, but cannot be stalled one by one.
    pub engine: Option<Device>,
}

/// An engine that reaches `to`, and moves only when it is polled.
pub fn engine(to: IpAddr) -> verbs::Result<Device> {
    let mut options = verbs::Options::default();
    options.engine.progress = Progress::Caller;
    Device::towards(to, &options)
}

impl Fabric for Rdma {
    fn listen(&mut self, target: &Target) -> Address {
        listen(target, &self.options)
    }

    fn dial(&mut self, address: &Address, depth: u16, seed: u64) -> Box<dyn Link> {
        let mut offer = Parameters::default();
        offer.private_data = [0, 0, depth, depth - 1].map(u16::to_le_bytes).concat();
        (offer.responder_resources, offer.initiator_depth) = (128, 0);
        self.offer.inspect(|change| change(&mut offer));
        Box::new(RdmaLink::new(self.clone(), address.socket, &offer, seed).unwrap())
    }
}

/// A keyed data block descriptor.
pub fn keyed(slice: RemoteSlice, identifier: u8) -> Vec<u8> {
    let (address, len) = (slice.address.to_le_bytes(), slice.len.to_le_bytes());
    [&address[..], &len[..3], &slice.key.to_le_bytes(), &[identifier]].concat()
}

/// A descriptor of a part of the capsule.
pub fn offset(start: u64, len: usize, identifier: u8) -> Vec<u8> {
    [&start.to_le_bytes()[..], &len.to_le_bytes()[..7], &[identifier]].concat()
}

/// A command with this descriptor, followed by `data`.
pub fn capsule(command: Command, descriptor: &[u8], data: &[u8]) -> Vec<u8> {
    [&command.as_bytes()[..24], descriptor, &command.as_bytes()[40..], data].concat()
}

struct Pending {
    memory: ExposedMemory,
    window: Option<Window>,
    is_read: bool,
}

/// The host's end of one queue pair.
pub struct RdmaLink {
    /// Capsules that wait to be sent, which a test may add to.
    pub unsent: VecDeque<Vec<u8>>,
    /// How the handshake ended.
    pub outcome: Option<verbs::Result<verbs::Connection>>,
    /// For exposing memory of a test's own.
    pub domain: Domain,
    /// While this is set, responses go here unchecked, and not to the rig.
    pub responses: Option<Vec<Vec<u8>>>,
    handshake: Option<Operation<verbs::Connection>>,
    pair: QueuePair,
    completions: CompletionQueue<Option<Buffer>>,
    _registration: MemoryRegion,
    free: Vec<Buffer>,
    /// Commands whose SGL is yet to be made: a window needs the connection.
    submitted: VecDeque<(Command, Data)>,
    pending: HashMap<u16, Pending>,
    fabric: Rdma,
    rng: fastrand::Rng,
    packets: u64,
    closed: bool,
}

impl RdmaLink {
    /// Starts to connect.
    pub fn new(
        fabric: Rdma,
        to: SocketAddr,
        offer: &Parameters,
        seed: u64,
    ) -> Result<Self, Box<dyn Error>> {
        let device = fabric.engine.clone().map_or_else(|| engine(to.ip()), Ok)?;
        let domain = Domain::new(&device)?;
        let mut completions = CompletionQueue::new(&device, 2 * ENTRIES)?;
        let builder = domain.queue_pair(Transport::Rc).send(Size::exact(ENTRIES));
        let pair = builder.receive(Size::exact(ENTRIES)).build(&mut completions)?;
        let mut all = Buffer::new(ENTRIES * 16 + ENTRIES / 2 * CAPSULE_BYTES)?;
        let registration = domain.register(all.region(), Access::LOCAL_WRITE)?;
        for buffer in all.split_to(ENTRIES * 16).into_chunks(16) {
            pair.receive(&mut completions, 0, Some(buffer)).unwrap();
        }
        let found = device.resolve_address(to, Transport::Rc, TIMEOUT)?.wait()?;
        let route = found.resolve_route(TIMEOUT)?.wait()?;
        Ok(Self {
            unsent: VecDeque::new(),
            outcome: None,
            responses: None,
            handshake: Some(route.connect(&pair, offer, TIMEOUT)?),
            domain,
            pair,
            completions,
            _registration: registration,
            free: all.into_chunks(CAPSULE_BYTES).collect(),
            submitted: VecDeque::new(),
            pending: HashMap::new(),
            fabric,
            rng: fastrand::Rng::with_seed(seed),
            packets: 0,
            closed: false,
        })
    }

    /// Whether a packet has come or gone since the last call.
    fn has_moved(&mut self) -> bool {
        let counters = self.domain.device().counters().into_iter();
        let packets = counters.filter(|(name, _)| name.starts_with("packets")).map(|it| it.1).sum();
        std::mem::replace(&mut self.packets, packets) != packets
    }

    fn describe(&mut self, command: Command, data: &Data) -> Vec<u8> {
        let len = data.sgl_bytes() as usize;
        match data {
            Data::InCapsule(bytes) => return capsule(command, &offset(0, len, 0x01), bytes),
            _ if len == 0 => return capsule(command, &keyed(RemoteSlice::default(), 0x40), &[]),
            _ => {}
        }
        let is_read = matches!(data, Data::In(_));
        let right = if is_read { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let rights = right | Access::WINDOW_BIND;
        let memory = self.domain.expose(Buffer::new(len).unwrap(), rights).unwrap();
        if let Data::Out(bytes) = data {
            memory.write_at(0, bytes);
        }
        let mut window = self.fabric.invalidate.then(|| self.domain.window().unwrap());
        if let Some(window) = &mut window {
            let bind = Request::bind(None, window, &memory, 0..len, right);
            self.pair.post(&mut self.completions, bind).unwrap();
        }
        let (whole, identifier) =
            window.as_ref().map_or((memory.remote(), 0x40), |window| (window.remote(), 0x4f));
        self.pending.insert(command.cid.get(), Pending { memory, window, is_read });
        if !self.fabric.lists {
            return capsule(command, &keyed(whole, identifier), &[]);
        }
        let mut cuts: Vec<_> = (0..self.rng.usize(..16)).map(|_| self.rng.usize(..=len)).collect();
        cuts.extend([0, len]);
        cuts.sort_unstable();
        let part = |cut: &[usize]| keyed(whole.get(cut[0]..cut[1]).unwrap(), identifier);
        let list: Vec<_> = cuts.windows(2).flat_map(part).collect();
        capsule(command, &offset(0, list.len(), 0x31), &list)
    }

    fn reply(&mut self, response: &[u8], invalidated: Option<u32>) -> Reply {
        let completion = Completion::read_from_bytes(response).unwrap();
        let pending = self.pending.remove(&completion.cid.get());
        let window = pending.as_ref().and_then(|pending| pending.window.as_ref());
        assert_eq!(invalidated, window.map(|window| window.remote().key));
        let mut data = Vec::new();
        if let Some(Pending { memory, is_read: true, .. }) = pending {
            data.resize(memory.len(), 0);
            memory.read_at(0, &mut data);
        }
        Reply { completion, data }
    }
}

impl Link for RdmaLink {
    fn submit(&mut self, command: Command, data: Data) {
        self.submitted.push_back((command, data));
    }

    fn send(&mut self) -> bool {
        if let Some(handshake) = &mut self.handshake {
            // Other threads make the connection, so the rig must not think that all is quiet.
            std::thread::sleep(Duration::from_micros(100));
            self.outcome = handshake.try_finish();
            self.handshake.take_if(|_| self.outcome.is_some());
            self.closed = matches!(self.outcome, Some(Err(_)));
            return true;
        }
        if self.closed {
            return false;
        }
        while let Some((command, data)) = self.submitted.pop_front() {
            let capsule = self.describe(command, &data);
            self.unsent.push_back(capsule);
        }
        while let Some(capsule) = self.unsent.pop_front() {
            let mut buffer = self.free.pop().unwrap();
            buffer[..capsule.len()].copy_from_slice(&capsule);
            let send = Request::send(Some(buffer)).range(0..capsule.len());
            self.pair.stage(&mut self.completions, send).unwrap();
        }
        self.completions.transmit();
        self.has_moved()
    }

    fn receive(&mut self, replies: &mut Vec<Reply>) -> bool {
        let (mut batch, was_closed) = (Vec::new(), self.closed);
        self.completions.poll(&mut batch).unwrap();
        if let (true, Some(Ok(connection))) = (batch.is_empty(), &mut self.outcome) {
            self.closed |= connection.try_event().is_some();
        }
        for verbs::Completion { payload, opcode, status, len, invalidated, .. } in batch {
            match (opcode, payload) {
                _ if status.is_err() => self.closed = true,
                (Opcode::Receive, Some(buffer)) => {
                    match &mut self.responses {
                        Some(responses) => responses.push(buffer[..len].to_vec()),
                        None => replies.push(self.reply(&buffer[..len], invalidated)),
                    }
                    self.pair.receive(&mut self.completions, 0, Some(buffer)).unwrap();
                }
                (_, buffer) => self.free.extend(buffer),
            }
        }
        self.has_moved() || self.closed != was_closed
    }

    fn is_closed(&self) -> bool {
        self.closed
    }
}

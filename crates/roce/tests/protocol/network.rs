//! Two adapters, a network that can misbehave, and a virtual clock.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use longbus_roce::packet::{Body, Header};
use longbus_roce::*;

pub const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2))];
/// Each side has one queue pair of this number, and one region of this key over all its memory.
pub const QP: u32 = 77;
pub const KEY: u32 = 0x5eed_1234;
pub const MEMORY_BYTES: usize = 1 << 20;
pub const DEPTH: usize = 64;
pub const SIZE: Capacity = Capacity { depth: DEPTH, segments: 3, inline_bytes: 64 };
const LATENCY: Duration = Duration::from_micros(20);

/// Memory whose addresses are indexes.
pub struct Machine {
    pub memory: Vec<u8>,
    pub completions: Vec<Completion>,
    pub events: Vec<Event>,
}

impl Host for Machine {
    fn read(&mut self, at: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.memory[at..at + into.len()]);
    }

    fn write(&mut self, at: usize, from: &[u8]) {
        self.memory[at..at + from.len()].copy_from_slice(from);
    }

    fn atomic(&mut self, at: usize, operation: Atomic) -> u64 {
        let word = self.memory[at..].first_chunk_mut().unwrap();
        let found = u64::from_ne_bytes(*word);
        *word = u64::to_ne_bytes(match operation {
            Atomic::FetchAdd(add) => found.wrapping_add(add),
            Atomic::CompareSwap { compare, swap } if compare == found => swap,
            Atomic::CompareSwap { .. } => found,
        });
        found
    }

    fn complete(&mut self, _: u32, completion: Completion) {
        self.completions.push(completion);
    }

    fn notify(&mut self, event: Event) {
        self.events.push(event);
    }
}

/// The chance of each mishap, for each packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub marking: f64,
}

pub struct Network {
    pub sides: [Adapter<Machine>; 2],
    pub now: Instant,
    pub weather: Weather,
    pub random: fastrand::Rng,
    /// Every packet sent: by which side, when, and its headers.
    pub log: Vec<(usize, Instant, Header)>,
    /// How many packets each burst had.
    pub bursts: Vec<usize>,
    flying: BTreeMap<(Instant, usize), (usize, Envelope, Vec<u8>)>,
    batch: Batch,
}

pub fn segment(address: usize, len: usize) -> Segment {
    Segment { address, len: len.try_into().unwrap(), key: KEY }
}

/// Fills memory with a random run, repeated at a period that no packet or slot has.
pub fn scramble(random: &mut fastrand::Rng, memory: &mut [u8]) {
    let mut run = [0; 10_007];
    random.fill(&mut run);
    memory.chunks_mut(run.len()).for_each(|chunk| chunk.copy_from_slice(&run[..chunk.len()]));
}

pub fn config(number: u32, service: Service, receives: Receives) -> Config {
    Config::new(number, service, SIZE, receives)
}

pub fn connect(adapter: &mut Adapter<Machine>, config: Config, attributes: &Attributes) {
    adapter.create(config).unwrap();
    for state in [State::Initialised, State::ReadyToReceive, State::ReadyToSend] {
        adapter.modify(config.number, state, attributes).unwrap();
    }
}

impl Network {
    /// Connects the two sides. Side 0's memory is random, and side 1's is zero.
    pub fn new(service: Service, seed: u64, change: impl Fn(&mut Attributes)) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sides = [0, 1].map(|side| {
            let memory = vec![0; MEMORY_BYTES];
            let mut adapter = Adapter::new(Machine { memory, completions: vec![], events: vec![] });
            adapter.keys().add_region(KEY, 0, 0..MEMORY_BYTES, Access::all()).unwrap();
            let mut attributes = Attributes::default();
            attributes.route = Route::new(ADDRESSES[side], ADDRESSES[1 - side]);
            attributes.remote_qp = QP;
            attributes.access = Access::all();
            change(&mut attributes);
            connect(&mut adapter, config(QP, service, Receives::Own(SIZE)), &attributes);
            adapter
        });
        scramble(&mut random, &mut sides[0].host().memory);
        let (weather, log, bursts, flying) = Default::default();
        Self {
            sides,
            now: Instant::now(),
            weather,
            random,
            log,
            bursts,
            flying,
            batch: Batch::new(true),
        }
    }

    pub fn reliable() -> Self {
        Self::new(Service::Reliable, 1, |_| {})
    }

    pub fn memory(&mut self, side: usize) -> &mut [u8] {
        &mut self.sides[side].host().memory
    }

    /// Posts a signalled request on side 0.
    pub fn post(&mut self, id: u64, operation: Operation, list: &[Segment]) {
        let data = Data::Segments(list);
        self.sides[0].post_send(QP, id, &operation, SendFlags::SIGNALLED, data).unwrap();
    }

    pub fn take(&mut self, side: usize) -> Vec<Completion> {
        std::mem::take(&mut self.sides[side].host().completions)
    }

    /// The ids and outcomes of a side's completions.
    pub fn outcomes(&mut self, side: usize) -> Vec<(u64, Result<(), Failure>)> {
        self.take(side).iter().map(|done| (done.id, done.status)).collect()
    }

    pub fn sent_by(&self, side: usize) -> Vec<Body> {
        self.log.iter().filter(|entry| entry.0 == side).map(|entry| entry.2.body).collect()
    }

    /// Hands side 1 a packet that side 0's queue pair did not make.
    pub fn forge(&mut self, source: IpAddr, header: &Header, payload: &[u8]) {
        let route = Route::new(source, ADDRESSES[1]);
        let mut batch = Batch::new(false);
        batch.push(&route, header, payload);
        let bytes = batch.bursts().next().unwrap().bytes;
        self.sides[1].handle_packet(self.now, &route.envelope(0), bytes);
    }

    fn launch(&mut self, side: usize, mut envelope: Envelope, packet: &[u8]) {
        self.log.push((side, self.now, Header::parse(packet).unwrap().0));
        let Weather { loss, duplication, reordering, marking } = self.weather;
        let copies = 1 + usize::from(self.random.f64() < duplication);
        for copy in 0..copies {
            let late = self.random.f64() < reordering;
            let delay = LATENCY * if late { self.random.u32(2..500) } else { 1 };
            envelope.traffic_class = if self.random.f64() < marking { 3 } else { 0 };
            if self.random.f64() >= loss {
                let key = (self.now + delay, 2 * self.log.len() + copy);
                self.flying.insert(key, (1 - side, envelope, packet.to_vec()));
            }
        }
    }

    fn transmit(&mut self, side: usize) {
        loop {
            self.sides[side].transmit(self.now, &mut self.batch);
            let copy = |burst: Burst<'_>| (burst.route, burst.packet_len, burst.bytes.to_vec());
            let bursts: Vec<_> = self.batch.bursts().map(copy).collect();
            self.batch.consume(bursts.len());
            if bursts.is_empty() {
                return;
            }
            for (route, packet_len, bytes) in bursts {
                assert!(bytes.len() <= 65_507 && bytes.len().div_ceil(packet_len) <= 64);
                self.bursts.push(bytes.len().div_ceil(packet_len));
                for (place, packet) in (0..).zip(bytes.chunks(packet_len)) {
                    assert_eq!(icrc::verify(&route.envelope(0), packet), Some(place));
                    self.launch(side, route.envelope(place), packet);
                }
            }
        }
    }

    /// Sends what can be sent, and moves to the next arrival or timer. Returns false if none is due.
    pub fn step(&mut self) -> bool {
        (0..2).for_each(|side| self.transmit(side));
        let timers = self.sides.iter().filter_map(Adapter::deadline);
        let arrival = self.flying.first_key_value().map(|(key, _)| key.0);
        let Some(next) = timers.chain(arrival).min() else { return false };
        self.now = self.now.max(next);
        while let Some(entry) = self.flying.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (side, envelope, packet) = entry.remove();
            self.sides[side].handle_packet(self.now, &envelope, &packet);
        }
        self.sides.iter_mut().for_each(|side| side.handle_timeout(self.now));
        true
    }

    /// Runs until nothing more can happen.
    pub fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the network never falls silent");
    }
}

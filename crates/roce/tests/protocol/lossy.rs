//! Random traffic in both directions, under loss, duplication, reordering and PSN wrap.

use std::collections::VecDeque;

use longbus_roce::packet::Tag;
use longbus_roce::*;

use crate::network::*;

const REQUESTS: u64 = 150;
/// Memory is divided into areas of one slot for each request in flight.
const SLOTS: u64 = 16;
const SLOT_BYTES: usize = 9000;
const COUNTER: usize = 0;

#[derive(Clone, Copy)]
enum Area {
    /// Data to send or write, and what Reads and atomics bring back.
    Local,
    Received,
    Written,
    /// Never changes.
    Readable,
}

fn slot(area: Area, index: u64) -> usize {
    8 + (area as usize * 16 + usize::try_from(index % SLOTS).unwrap()) * SLOT_BYTES
}

enum Expected {
    Nothing,
    /// These bytes in the request's own slot.
    Fetched(Vec<u8>),
    /// These bytes in the peer's.
    Written(Vec<u8>),
}

/// One side's traffic, and what must come of it.
#[derive(Default)]
struct Flow {
    posted: u64,
    in_flight: VecDeque<(u64, bool, Expected)>,
    /// The messages that the peer has yet to receive.
    messages: VecDeque<(Tag, Option<Vec<u8>>)>,
    receives_posted: u64,
    received: u64,
    counter: u64,
}

impl Flow {
    fn post(&mut self, net: &mut Network, side: usize) {
        let id = self.posted;
        let random = &mut net.random;
        let len = [0, 1, 1023, 1024, 1025, random.usize(..SLOT_BYTES)][random.usize(..12).min(5)];
        let mut data = vec![0; len];
        random.fill(&mut data);
        let local = slot(Area::Local, id);
        let key = KEY;
        let mark = random.bool().then(|| random.u32(..));
        let kind = random.u8(..5);
        let signalled = random.bool() || id % 8 == 7 || id + 1 == REQUESTS;
        net.memory(side)[local..][..len].copy_from_slice(&data);
        let (operation, expected) = match kind {
            0 | 1 => {
                let tag = mark.map_or(Tag::None, Tag::Immediate);
                self.messages.push_back((tag, Some(data.clone())));
                (Operation::Send(tag), Expected::Nothing)
            }
            2 => {
                self.messages.extend(mark.map(|mark| (Tag::Immediate(mark), None)));
                let address = slot(Area::Written, id) as u64;
                (
                    Operation::Write { address, key, immediate: mark },
                    Expected::Written(data.clone()),
                )
            }
            3 => {
                let address = slot(Area::Readable, id);
                let there = net.memory(1 - side)[address..][..len].to_vec();
                (Operation::Read { address: address as u64, key }, Expected::Fetched(there))
            }
            _ => {
                let found = self.counter;
                let add = id + 1;
                self.counter += add;
                let swap = Atomic::CompareSwap { compare: found, swap: self.counter };
                let operation = mark.map_or(swap, |_| Atomic::FetchAdd(add));
                let atomic = Operation::Atomic { address: COUNTER as u64, key, operation };
                (atomic, Expected::Fetched(found.to_ne_bytes().into()))
            }
        };
        let len = if kind == 4 { 8 } else { len };
        let cut = net.random.usize(..=len);
        let list = [segment(local, cut), segment(local + cut, len - cut)];
        let data = if kind < 3 && len <= 64 { Data::Inline(&data) } else { Data::Segments(&list) };
        let mut flags = if signalled { SendFlags::SIGNALLED } else { SendFlags::empty() };
        flags.set(SendFlags::FENCE, net.random.u8(..8) == 0);
        net.sides[side].post_send(QP, id, &operation, flags, data).unwrap();
        self.in_flight.push_back((id, signalled, expected));
        self.posted += 1;
    }

    /// Checks a completion, and with it the unsignalled requests before it.
    fn completed(&mut self, net: &mut Network, side: usize, done: &Completion) {
        loop {
            let (id, signalled, expected) = self.in_flight.pop_front().expect("a request");
            let (owner, area, bytes) = match &expected {
                Expected::Nothing => (side, Area::Local, &[][..]),
                Expected::Fetched(bytes) => (side, Area::Local, &bytes[..]),
                Expected::Written(bytes) => (1 - side, Area::Written, &bytes[..]),
            };
            assert!(net.memory(owner)[slot(area, id)..].starts_with(bytes), "request {id}");
            if signalled {
                return assert_eq!(done.id, id);
            }
        }
    }

    fn delivered(&mut self, net: &mut Network, receiver: usize, done: &Completion) {
        let (tag, data) = self.messages.pop_front().expect("a message that was sent");
        assert_eq!((done.id, done.tag), (self.received, tag));
        assert_eq!(done.opcode == Opcode::Receive, data.is_some());
        let landed = &net.memory(receiver)[slot(Area::Received, done.id)..][..done.len as usize];
        assert!(data.is_none_or(|data| data == landed), "message {}", done.id);
        self.received += 1;
    }

    fn is_done(&self) -> bool {
        self.posted == REQUESTS && self.in_flight.is_empty() && self.messages.is_empty()
    }
}

/// Returns how many packets were sent again, and how many messages found no receive.
fn simulate(seed: u64, weather: Weather) -> (u64, u64) {
    let mut pick = fastrand::Rng::with_seed(seed);
    let first = 0xff_ffff - pick.u32(..100);
    let mtu = 256 << pick.u8(..5);
    let depth = pick.u8(1..6);
    let window_bytes = 4096 << pick.u8(..8);
    let mut net = Network::new(Service::Reliable, seed, |to| {
        to.send_psn = first;
        to.receive_psn = first;
        to.mtu = mtu;
        to.window_bytes = window_bytes;
        // A retry timeout as the connection manager sets it.
        to.initiator_depth = depth;
        to.responder_resources = depth;
        to.ack_timeout = 19;
    });
    net.weather = weather;
    scramble(&mut pick, net.memory(1));
    (0..2).for_each(|side| net.memory(side)[COUNTER..][..8].fill(0));
    let mut flows = [Flow::default(), Flow::default()];
    for steps in 0.. {
        assert!(steps < 200_000, "seed {seed} is stuck");
        for (side, flow) in flows.iter_mut().enumerate() {
            while flow.posted < REQUESTS
                && (flow.in_flight.len() as u64) < SLOTS
                && pick.u8(..4) > 0
            {
                flow.post(&mut net, side);
            }
            while flow.receives_posted < flow.received + SLOTS && pick.u8(..4) == 0 {
                let id = flow.receives_posted;
                let at = slot(Area::Received, flow.receives_posted);
                let list = [segment(at, 1000), segment(at + 1000, SLOT_BYTES - 1000)];
                net.sides[1 - side].post_receive(QP, id, &list).unwrap();
                flow.receives_posted += 1;
            }
        }
        net.step();
        for side in 0..2 {
            for done in net.take(side) {
                assert_eq!(done.status, Ok(()), "seed {seed}: {done:?}");
                match done.opcode {
                    Opcode::Receive | Opcode::ReceiveWrite => {
                        flows[1 - side].delivered(&mut net, side, &done)
                    }
                    _ => flows[side].completed(&mut net, side, &done),
                }
            }
        }
        if flows.iter().all(Flow::is_done) {
            break;
        }
    }
    // Stragglers change nothing.
    net.settle();
    for (side, flow) in flows.iter().enumerate() {
        assert_eq!(net.take(side), []);
        assert_eq!(net.memory(1 - side)[COUNTER..][..8], flow.counter.to_ne_bytes());
        assert!(net.log.iter().any(|&(by, _, header)| by == side && header.psn < 100), "no wrap");
    }
    let counters = net.sides.each_ref().map(Adapter::counters);
    (
        counters[0].retransmitted + counters[1].retransmitted,
        counters[0].not_ready + counters[1].not_ready,
    )
}

#[test]
fn reliable_traffic_arrives_once_and_in_order_whatever_the_weather() {
    let calm = Weather::default();
    let weathers = [
        Weather { loss: 0.01, ..calm },
        Weather { loss: 0.1, ..calm },
        Weather { duplication: 0.2, ..calm },
        Weather { reordering: 0.1, ..calm },
        Weather { loss: 0.1, duplication: 0.1, reordering: 0.1, marking: 0.05 },
    ];
    for (first, weather) in (0..).step_by(5).zip(weathers) {
        let totals = (first..first + 5).map(|seed| simulate(seed, weather));
        let (repeated, not_ready) = totals.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        assert!(repeated > 0 && not_ready > 0, "{weather:?} tested no recovery");
    }
}

fn write_all(net: &mut Network) {
    net.post(
        0,
        Operation::Write { address: 0, key: KEY, immediate: None },
        &[segment(0, MEMORY_BYTES)],
    );
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Ok(()))]);
    let [ours, theirs] = &mut net.sides;
    assert!(ours.host().memory == theirs.host().memory);
}

/// The most packets that side 0 sent at one moment, late in the log.
fn largest_late_flight(net: &Network) -> usize {
    let late: Vec<_> = net.log[net.log.len() / 2..].iter().filter(|entry| entry.0 == 0).collect();
    late.chunk_by(|left, right| left.1 == right.1).map(<[_]>::len).max().unwrap()
}

#[test]
fn loss_shrinks_the_window_and_a_clean_path_needs_no_repeat() {
    let [clean, lossy] = [0.0, 0.03].map(|loss| {
        let mut net = Network::new(Service::Reliable, 3, |to| to.mtu = 256);
        net.weather.loss = loss;
        write_all(&mut net);
        assert_eq!(net.sides[0].counters().retransmitted == 0, loss == 0.0);
        largest_late_flight(&net)
    });
    assert!(clean == 1024 && lossy < 32, "{clean} and {lossy} packets in flight");
}

#[test]
fn marked_packets_draw_notices_that_slow_the_sender_until_they_stop() {
    let mut net = Network::new(Service::Reliable, 4, |to| to.mtu = 256);
    let [before, marked, after] = [0.0, 1.0, 0.0].map(|marking| {
        net.weather.marking = marking;
        net.now += std::time::Duration::from_secs(1);
        let start = net.now;
        write_all(&mut net);
        net.log.last().unwrap().1 - start
    });
    assert!(net.sides[0].counters().congestion_notices > 0);
    assert!(marked > before * 20 && after <= before, "{before:?} {marked:?} {after:?}");
}

#[test]
fn a_long_read_never_asks_for_more_than_the_window_holds() {
    let mut net = Network::new(Service::Reliable, 5, |to| to.window_bytes = 40 << 10);
    scramble(&mut net.random, &mut net.sides[1].host().memory);
    net.post(0, Operation::Read { address: 0, key: KEY }, &[segment(0, MEMORY_BYTES)]);
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Ok(()))]);
    let flights = net.log.chunk_by(|left, right| left.1 == right.1);
    assert_eq!(flights.map(<[_]>::len).max(), Some(40));
    let [ours, theirs] = &mut net.sides;
    assert!(ours.host().memory == theirs.host().memory);
}

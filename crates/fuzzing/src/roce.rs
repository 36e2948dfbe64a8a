//! RoCEv2 packets into queue pairs of each service, and into the connection manager.
//!
//! Each message is one step: a packet, to which the right ICRC is added; a request of our own; or a
//! wait. Memory may be touched only where a key or an unfinished request allows, each request
//! completes at most once, and whatever is sent in answer must parse.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::time::{Duration, Instant};

use longbus_roce::cm::{self, Manager, Message};
use longbus_roce::packet::{Header, Tag};
use longbus_roce::*;

use crate::input::{front, pack, unpack};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2))];
/// Numbered from 2. The last takes receives from the shared queue.
const SERVICES: [Service; 4] =
    [Service::Reliable, Service::Unreliable, Service::Datagram, Service::Reliable];
const SHARED: u32 = 9;
/// Peers may write the first of these and read both. Each request has a slot of its own after them.
const WRITABLE: Range<usize> = 0..4096;
const READABLE: Range<usize> = 4096..8192;
const SLOT_BYTES: usize = 4096;
const WRITABLE_KEY: u32 = 0x100;
const READABLE_KEY: u32 = 0x200;
const LOCAL_KEY: u32 = 0x300;
const WINDOW_KEY: u32 = 0x400;

const PACKET: u8 = 0;
const MARKED_PACKET: u8 = 1;
/// Then a queue pair, an operation and a length in units of 16.
const POST: u8 = 2;
const WAIT: u8 = 3;
/// Then which call, and on which id.
const MANAGE: u8 = 4;

#[derive(Default)]
struct Machine {
    /// By id: each unfinished request's memory, and whether it is to be filled.
    posted: HashMap<u64, (Range<usize>, bool)>,
    successes: usize,
}

impl Machine {
    fn check(&self, start: usize, len: usize, writes: bool) {
        let holds = |range: &Range<usize>| range.start <= start && start + len <= range.end;
        let granted = holds(&WRITABLE) || !writes && holds(&READABLE);
        let lent = self.posted.values().any(|(range, filled)| holds(range) && *filled == writes);
        assert!(granted || lent || len == 0, "{len} bytes at {start}, writing: {writes}");
    }
}

impl Host for Machine {
    fn read(&mut self, address: usize, into: &mut [u8]) {
        self.check(address, into.len(), false);
        into.fill(0);
    }

    fn write(&mut self, address: usize, from: &[u8]) {
        self.check(address, from.len(), true);
    }

    fn atomic(&mut self, address: usize, _: Atomic) -> u64 {
        assert!(address.is_multiple_of(8) && WRITABLE.contains(&address));
        0
    }

    fn complete(&mut self, _: u32, completion: Completion) {
        let (range, _) = self.posted.remove(&completion.id).expect("a request completes once");
        let filled = completion.opcode == Opcode::Receive;
        assert!(!filled || completion.len as usize <= range.len(), "{completion:?}");
        self.successes += usize::from(completion.status.is_ok());
    }

    fn notify(&mut self, _: Event) {}
}

struct Side {
    adapter: Adapter<Machine>,
    manager: Manager,
    ids: Vec<cm::Id>,
    route: Route,
    requests: usize,
    now: Instant,
    batch: Batch,
}

impl Side {
    fn new(side: usize) -> Self {
        let (mut adapter, route) =
            (Adapter::new(Machine::default()), Route::new(ADDRESSES[side], ADDRESSES[1 - side]));
        let keys = adapter.keys();
        keys.add_region(WRITABLE_KEY, 0, WRITABLE, Access::all()).unwrap();
        keys.add_region(READABLE_KEY, 0, READABLE, Access::REMOTE_READ).unwrap();
        keys.add_region(LOCAL_KEY, 0, READABLE.end..1 << 30, Access::LOCAL_WRITE).unwrap();
        keys.add_window(WINDOW_KEY, 0).unwrap();
        let size = Capacity { depth: 8, segments: 2, inline_bytes: 0 };
        adapter.create_shared(SHARED, 0, size).unwrap();
        for (number, service) in (2..).zip(SERVICES) {
            let receives = if number == 5 { Receives::Shared(SHARED) } else { Receives::Own(size) };
            adapter.create(Config::new(number, service, size, receives)).unwrap();
            let mut to = Attributes::default();
            (to.route, to.remote_qp, to.access, to.mtu) = (route, number, Access::all(), 256);
            (to.send_psn, to.receive_psn, to.responder_resources) = (0xff_fffc, 0xff_fffc, 2);
            to.initiator_depth = 2;
            for state in [State::Initialised, State::ReadyToReceive, State::ReadyToSend] {
                adapter.modify(number, state, &to).unwrap();
            }
        }
        let (manager, batch) = (Manager::new(1 + side as u64, 0), Batch::new(true));
        Self { adapter, manager, ids: Vec::new(), route, requests: 0, now: Instant::now(), batch }
    }

    /// Takes one step, and returns the packets that it made us send, without their ICRCs.
    fn step(&mut self, message: &[u8]) -> Vec<Vec<u8>> {
        let ([what], rest) = front(message);
        let ([a, b, c], _) = front(rest);
        match what % 5 {
            POST => self.post(2 + u32::from(a % 4), b % 8, 16 * u32::from(c)),
            WAIT => {
                self.now += Duration::from_micros(10 << (a % 22));
                self.adapter.handle_timeout(self.now);
                self.manager.handle_timeout(self.now);
            }
            MANAGE => self.manage(a % 8, b.into()),
            what => self.receive(rest, what == MARKED_PACKET),
        }
        let mut sent = Vec::new();
        loop {
            self.adapter.transmit(self.now, &mut self.batch);
            self.manager.transmit(&mut self.batch);
            let count = self.batch.bursts().len();
            for packet in self.batch.bursts().flat_map(|burst| burst.bytes.chunks(burst.packet_len))
            {
                Header::parse(packet).unwrap();
                sent.push(packet[..packet.len() - 4].to_vec());
            }
            assert!(sent.len() < 1000, "it does not stop sending");
            self.batch.consume(count);
            if count == 0 {
                return sent;
            }
        }
    }

    fn receive(&mut self, covered: &[u8], marked: bool) {
        let mut envelope = Route::new(self.route.destination, self.route.source).envelope(0);
        envelope.traffic_class = if marked { 3 } else { 0 };
        let mut packet = covered.to_vec();
        if packet.len() >= packet::BASE_BYTES {
            packet.resize(packet.len().next_multiple_of(4), 0);
            packet.extend(icrc::compute(&envelope, &packet).to_le_bytes());
        }
        match cm::datagram(&envelope, &packet).and_then(Message::parse) {
            Some(message) => {
                let opened = self.manager.handle(&envelope, &message).map(|(id, _)| id);
                self.ids.extend(opened.filter(|id| !self.ids.contains(id)));
            }
            None => self.adapter.handle_packet(self.now, &envelope, &packet),
        }
    }

    fn post(&mut self, number: u32, kind: u8, len: u32) {
        let (route, immediate, key) = (self.route, Some(1), WRITABLE_KEY);
        let (operation, len) = match kind {
            0 => (None, len),
            _ if number == 4 => {
                (Some(Operation::Datagram { route, queue_pair: 4, qkey: 0, immediate }), len)
            }
            1 => (Some(Operation::Send(Tag::None)), len),
            2 => (Some(Operation::Send(Tag::Invalidate(WINDOW_KEY + 1))), len),
            3 => (Some(Operation::Write { address: 8, key, immediate: None }), len),
            4 => (Some(Operation::Write { address: 8, key, immediate }), len),
            5 => (Some(Operation::Read { address: 4100, key: READABLE_KEY }), len),
            6 => (Some(Operation::Atomic { address: 16, key, operation: Atomic::FetchAdd(1) }), 8),
            _ => {
                let access = Access::REMOTE_WRITE;
                let bind = Bind { key: WINDOW_KEY + 1, region: key, address: 0, len: 512, access };
                (Some(Operation::Bind(bind)), 0)
            }
        };
        self.requests += 1;
        let (id, address) = (self.requests as u64, READABLE.end + self.requests * SLOT_BYTES);
        let fills =
            matches!(operation, None | Some(Operation::Read { .. } | Operation::Atomic { .. }));
        self.adapter.host().posted.insert(id, (address..address + len as usize, fills));
        let list = [Segment { address, len, key: LOCAL_KEY }];
        let posted = match operation {
            None if number == 5 => self.adapter.post_shared(SHARED, id, &list),
            None => self.adapter.post_receive(number, id, &list),
            Some(it) => {
                self.adapter.post_send(number, id, &it, SendFlags::SIGNALLED, Data::Segments(&list))
            }
        };
        if posted.is_err() {
            self.adapter.host().posted.remove(&id);
        }
    }

    fn manage(&mut self, call: u8, which: usize) {
        let Self { manager, now, route, ids, .. } = self;
        let ends = cm::Ends { from: (route.source, 7).into(), to: (route.destination, 9).into() };
        let (mut terms, path) = (cm::Terms::default(), cm::Path::new(1024, 14));
        (terms.guid, terms.queue_pair) = (5, 2);
        // A call may well be refused in the state that the peer has brought about.
        let _ = match (call, ids.iter().cycle().nth(which)) {
            (0, _) => manager.connect(*now, ends, terms, path, b"hello").map(|id| ids.push(id)),
            (1, _) => manager.look_up(*now, ends, b"hello").map(|id| ids.push(id)),
            (_, None) => Ok(()),
            (2, Some(&id)) => manager.accept(*now, id, terms, b"welcome"),
            (3, Some(&id)) => manager.answer(id, 4, 0, b"here"),
            (4, Some(&id)) => manager.confirm(id),
            (5, Some(&id)) => manager.reject(id, cm::REJECT_BY_APPLICATION, b"no"),
            (6, Some(&id)) => manager.disconnect(*now, id),
            (_, Some(&id)) => {
                manager.close(*now, id);
                Ok(())
            }
        };
    }
}

fn run(input: &[u8]) {
    let mut side = Side::new(0);
    unpack(input).iter().for_each(|message| drop(side.step(message)));
}

/// Has two sides take `steps` and exchange packets, and returns what side 0 was given.
fn record(steps: &[(usize, [u8; 4])]) -> Vec<u8> {
    let (mut sides, mut given) = ([0, 1].map(Side::new), Vec::new());
    for (side, step) in steps {
        let mut waiting = std::collections::VecDeque::from([(*side, step.to_vec())]);
        while let Some((side, message)) = waiting.pop_front() {
            let sent = sides[side].step(&message).into_iter();
            waiting.extend(sent.map(|packet| (1 - side, [&[PACKET], &packet[..]].concat())));
            given.extend((side == 0).then_some(message));
        }
    }
    assert!(sides.iter_mut().all(|side| side.adapter.host().successes + side.ids.len() > 0));
    pack(given)
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for first in 0..2 {
        let (ours, theirs) = (first, 1 - first);
        for (pair, kinds) in
            [(0, &[1, 3, 4][..]), (0, &[5, 6, 2]), (1, &[1, 4]), (2, &[1]), (3, &[1, 5])]
        {
            let mut steps = vec![(theirs, [POST, pair, 0, 50]), (theirs, [POST, pair, 0, 50])];
            steps.extend((pair == 0).then_some((theirs, [POST, pair, 7, 0])));
            let len = if pair == 2 { 9 } else { 40 };
            steps.extend(kinds.iter().map(|&kind| (ours, [POST, pair, kind, len])));
            steps.push((0, [WAIT, 14, 0, 0]));
            seeds.push(record(&steps));
        }
        for calls in [&[0, 2, 4, 6, 7][..], &[0, 5], &[1, 3]] {
            let turns = [ours, theirs].into_iter().cycle();
            let steps = turns.zip(calls).map(|(side, &call)| (side, [MANAGE, call, 0, 0]));
            seeds.push(record(&steps.chain([(0, [WAIT, 20, 0, 0])]).collect::<Vec<_>>()));
        }
    }
    seeds
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_mutation_reaches_memory_that_it_may_not() {
        super::HARNESS.run_seeded(2000);
    }
}

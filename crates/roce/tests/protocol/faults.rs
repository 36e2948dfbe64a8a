//! Bad keys, bad requests, garbage and dead peers.

use std::time::Duration;

use longbus_roce::Failure::*;
use longbus_roce::packet::{Body, Header, Part, Syndrome, Tag, Target};
use longbus_roce::*;

use crate::network::*;

const SEND: Operation = Operation::Send(Tag::None);

fn write(address: u64, key: u32) -> Operation {
    Operation::Write { address, key, immediate: None }
}

fn add(address: u64, key: u32) -> Operation {
    Operation::Atomic { address, key, operation: Atomic::FetchAdd(1) }
}

fn last_syndrome(net: &Network) -> Option<Syndrome> {
    let Body::Acknowledge { syndrome, .. } = *net.sent_by(1).last()? else { return None };
    Some(syndrome)
}

fn is_untouched(net: &mut Network) -> bool {
    net.memory(1) == vec![0; MEMORY_BYTES]
}

#[test]
fn a_bad_key_range_or_right_gets_its_nak_and_touches_nothing() {
    const NARROW: u32 = 0x100;
    const READ_ONLY: u32 = 0x200;
    const WRITE_ONLY: u32 = 0x300;
    const FOREIGN: u32 = 0x400;
    const WINDOW: u32 = 0x500;
    let read = |address, key| Operation::Read { address, key };
    let cases = [
        ("unknown key", write(0, 0x999), 8),
        ("wrong low byte", write(0, KEY ^ 1), 8),
        ("another domain", write(0, FOREIGN), 8),
        ("unbound window", write(0, WINDOW), 8),
        ("before the start", write(4095, NARROW), 8),
        ("last packet past the end", write(4096, NARROW), 4097),
        ("address wraps", write(u64::MAX - 3, KEY), 8),
        ("write without the right", write(0, READ_ONLY), 8),
        ("read without the right", read(0, WRITE_ONLY), 8),
        ("read past the end", read(4096, NARROW), 4097),
        ("atomic without the right", add(0, WRITE_ONLY), 8),
        ("atomic past the end", add(8192, NARROW), 8),
        ("misaligned atomic", add(4, KEY), 8),
    ];
    for (case, operation, len) in cases {
        let mut net = Network::reliable();
        let keys = net.sides[1].keys();
        keys.add_region(NARROW, 0, 4096..8192, Access::all()).unwrap();
        keys.add_region(READ_ONLY, 0, 0..8192, Access::REMOTE_READ).unwrap();
        keys.add_region(WRITE_ONLY, 0, 0..8192, Access::REMOTE_WRITE).unwrap();
        keys.add_region(FOREIGN, 1, 0..8192, Access::all()).unwrap();
        keys.add_window(WINDOW, 0).unwrap();
        net.sides[1].post_receive(QP, 9, &[segment(0, 8)]).unwrap();
        let before = net.memory(0).to_vec();
        net.post(0, write(0, 0), &[]);
        net.post(1, operation, &[segment(0, len)]);
        net.post(2, SEND, &[segment(0, 8)]);
        net.settle();

        let (syndrome, failure, event) = match case {
            "misaligned atomic" => {
                (Syndrome::InvalidRequest, RemoteInvalidRequest, Event::InvalidRequest(QP))
            }
            _ => (Syndrome::Access, RemoteAccess, Event::AccessViolation(QP)),
        };
        assert_eq!(last_syndrome(&net), Some(syndrome), "{case}");
        assert_eq!(net.outcomes(0), [(0, Ok(())), (1, Err(failure)), (2, Err(Flushed))], "{case}");
        assert_eq!(net.outcomes(1), [(9, Err(Flushed))], "{case}");
        assert_eq!(net.sides[1].host().events, [event], "{case}");
        assert!(is_untouched(&mut net) && net.memory(0) == before, "{case}");
    }
}

#[test]
fn a_queue_pair_without_the_right_refuses_a_good_key() {
    let mut net = Network::new(Service::Reliable, 1, |to| to.access = Access::REMOTE_READ);
    net.post(0, write(0, KEY), &[segment(0, 8)]);
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Err(RemoteInvalidRequest))]);
    assert!(is_untouched(&mut net));
}

#[test]
fn a_key_that_is_removed_stops_a_write_under_way() {
    let mut net = Network::reliable();
    net.post(0, write(0, KEY), &[segment(0, MEMORY_BYTES)]);
    net.step();
    net.sides[1].keys().remove(KEY);
    net.memory(1).fill(0);
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Err(RemoteAccess))]);
    assert!(is_untouched(&mut net));
}

#[test]
fn malformed_requests_are_invalid() {
    let write = |part, len| Body::Write {
        part,
        target: Target { address: 0, key: KEY, len },
        immediate: None,
    };
    let send = |part| Body::Send { part, tag: Tag::None };
    let cases = [
        ("short first packet", send(Part::First), 1020),
        ("over the MTU", send(Part::Only), 1028),
        ("middle without a first", send(Part::Middle), 1024),
        ("more than announced", write(Part::Only, 4), 8),
        ("less than announced", write(Part::Only, 12), 8),
        ("first that is all", write(Part::First, 1024), 1024),
        ("read with data", Body::Read(Target::default()), 4),
        ("unknown opcode", Body::Unsupported { opcode: 0x1c }, 0),
    ];
    for (case, body, len) in cases {
        let mut net = Network::reliable();
        net.sides[1].post_receive(QP, 0, &[segment(0, 8192)]).unwrap();
        net.forge(ADDRESSES[0], &Header::new(true, QP, 0, body), &vec![1; len]);
        net.settle();
        assert_eq!(last_syndrome(&net), Some(Syndrome::InvalidRequest), "{case}");
        assert!(is_untouched(&mut net), "{case}");
    }
}

#[test]
fn more_reads_than_were_agreed_are_invalid() {
    let mut net = Network::new(Service::Reliable, 1, |to| to.responder_resources = 2);
    for psn in 0..3 {
        net.forge(ADDRESSES[0], &Header::new(true, QP, psn, Body::Read(Target::default())), &[]);
    }
    net.settle();
    assert_eq!((net.sent_by(1).len(), last_syndrome(&net)), (3, Some(Syndrome::InvalidRequest)));
}

#[test]
fn a_receive_that_cannot_take_the_message_fails_both_ends() {
    let stale = Segment { key: 1, ..segment(0, 64) };
    for (receive, ours, theirs) in [
        (segment(0, 63), RemoteInvalidRequest, LocalLength),
        (stale, RemoteOperation, LocalProtection),
    ] {
        let mut net = Network::reliable();
        net.sides[1].post_receive(QP, 5, &[receive]).unwrap();
        net.post(0, SEND, &[segment(0, 64)]);
        net.settle();
        assert_eq!([net.outcomes(0), net.outcomes(1)], [[(0, Err(ours))], [(5, Err(theirs))]]);
        assert!(is_untouched(&mut net));
    }
}

#[test]
fn a_local_fault_waits_its_turn_and_sends_nothing() {
    let outside = segment(MEMORY_BYTES - 4, 8);
    for (operation, list, failure) in [
        (SEND, [segment(0, 4096), outside], LocalProtection),
        (add(0, KEY), [segment(0, 4), segment(4, 8)], LocalLength),
        (Operation::Invalidate(KEY), [Segment::default(); 2], WindowBind),
    ] {
        let mut net = Network::reliable();
        net.post(0, write(0, KEY), &[segment(0, 8)]);
        net.post(1, operation, &list);
        net.post(2, SEND, &[]);
        net.settle();
        assert_eq!(net.outcomes(0), [(0, Ok(())), (1, Err(failure)), (2, Err(Flushed))]);
        assert_eq!(net.sent_by(0).len(), 1);
    }
}

#[test]
fn a_dead_peer_ends_in_a_timeout_with_every_request_given_back() {
    let mut net = Network::new(Service::Reliable, 1, |to| to.retry_count = 3);
    net.weather.loss = 1.0;
    let start = net.now;
    for id in 0..3 {
        let data = Data::Segments(&[segment(0, 5000)]);
        net.sides[0].post_send(QP, id, &SEND, SendFlags::empty(), data).unwrap();
        net.sides[0].post_receive(QP, 10 + id, &[]).unwrap();
    }
    net.settle();
    net.post(3, SEND, &[]);
    net.sides[0].post_receive(QP, 13, &[]).unwrap();
    let flushed = [1, 2, 10, 11, 12, 3, 13].map(|id| (id, Err(Flushed)));
    assert_eq!(net.outcomes(0), [&[(0, Err(RetriesExceeded))], &flushed[..]].concat());
    // The pause before unsignalled sends ask for an ACK, then four times 4.096 µs × 2^14.
    assert_eq!((net.now - start).as_millis(), 15 + 268);
    assert_eq!(net.sides[0].query(QP).unwrap().0, State::Error);
}

#[test]
fn a_missing_receive_is_waited_for_as_often_as_agreed() {
    let mut net = Network::new(Service::Reliable, 1, |to| {
        to.not_ready_retry_count = 2;
        to.not_ready_timer = 20;
    });
    net.post(0, SEND, &[segment(0, 8)]);
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Err(NotReadyRetriesExceeded))]);
    let tries: Vec<_> = net.log.iter().filter(|entry| entry.0 == 0).map(|entry| entry.1).collect();
    assert_eq!(tries.len(), 3);
    assert!(tries[1] - tries[0] >= Duration::from_micros(10_240));
}

#[test]
fn garbage_and_strangers_are_counted_and_dropped() {
    let mut net = Network::reliable();
    let envelope = Route::new(ADDRESSES[0], ADDRESSES[1]).envelope(0);
    for len in 0..5000 {
        let mut bytes = vec![0; len];
        net.random.fill(&mut bytes);
        // Half of them get as far as the ICRC.
        if let Some(front) = bytes.first_chunk_mut().filter(|_| net.random.bool()) {
            *front = [4, 0, 0xff, 0xff, 0, 0, 0, 77];
        }
        net.sides[1].handle_packet(net.now, &envelope, &bytes);
    }
    let body = Body::Write {
        part: Part::Only,
        target: Target { address: 0, key: KEY, len: 4 },
        immediate: None,
    };
    net.forge("192.0.2.9".parse().unwrap(), &Header::new(true, QP, 0, body), &[1; 4]);
    net.forge(ADDRESSES[0], &Header::new(true, QP + 1, 0, body), &[1; 4]);
    net.forge(ADDRESSES[0], &Header::new(false, QP, 0, body), &[1; 4]);
    net.settle();
    let counters = net.sides[1].counters();
    assert_eq!((counters.garbage, counters.unwanted, counters.sent), (5000, 3, 0));
    assert!(is_untouched(&mut net));
}

/// Packets with a good ICRC and any contents, at a queue pair that is busy in both roles.
#[test]
fn no_packet_from_the_peer_panics_or_strays_outside_a_region() {
    let envelope = Route::new(ADDRESSES[1], ADDRESSES[0]).envelope(0);
    for seed in 0..150 {
        let service = [Service::Reliable, Service::Reliable, Service::Unreliable][seed % 3];
        let mut net = Network::new(service, seed as u64, |to| to.mtu = 256);
        net.sides[0].keys().remove(KEY);
        net.sides[0].keys().add_region(KEY, 0, 0..4096, Access::all()).unwrap();
        let outside = net.memory(0)[4096..].to_vec();
        net.weather.loss = 1.0;
        for operation in
            [write(0, KEY), Operation::Read { address: 0, key: KEY }, add(0, KEY), SEND]
        {
            let data =
                Data::Segments(&[segment(0, if operation == add(0, KEY) { 8 } else { 600 })]);
            let _ = net.sides[0].post_send(QP, 0, &operation, SendFlags::SIGNALLED, data);
            net.sides[0].post_receive(QP, 0, &[segment(3500, 596)]).unwrap();
        }
        for _ in 0..60 {
            let random = &mut net.random;
            let opcode = random.u8(..0x18) | if service == Service::Reliable { 0 } else { 0x20 };
            let psn = (random.u32(..14).wrapping_sub(3) & 0xff_ffff).to_be_bytes();
            let mut packet = [[opcode, 0, 0xff, 0xff], QP.to_be_bytes(), psn].concat();
            let address =
                [random.u64(..4200), random.u64(..), u64::MAX][random.usize(..6).saturating_sub(3)];
            packet.extend(address.to_be_bytes().into_iter().chain(KEY.to_be_bytes()));
            packet.extend([0, 256, 512, u32::MAX][random.usize(..4)].to_be_bytes());
            packet.resize([16, 24, 28, 40, 268, 272, 284][random.usize(..7)], 0x55);
            packet.extend(icrc::compute(&envelope, &packet).to_le_bytes());
            net.sides[0].handle_packet(net.now, &envelope, &packet);
            if net.random.u8(..4) == 0 {
                net.step();
            }
        }
        net.settle();
        assert!(net.memory(0)[4096..] == outside, "seed {seed}");
    }
}

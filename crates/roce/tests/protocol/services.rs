//! Windows, shared queues, the unreliable services, and how packets are grouped.

use longbus_roce::Failure::*;
use longbus_roce::packet::{Body, Header, MULTICAST_QP, Tag};
use longbus_roce::*;

use crate::network::*;

const SEND: Operation = Operation::Send(Tag::None);
const WRITE: Operation = Operation::Write { address: 0, key: KEY, immediate: None };
const WINDOW: u32 = 0xabcd_ef00;

/// Side 1 opens bytes 64 to 128 to side 0.
fn with_window() -> Network {
    let mut net = Network::reliable();
    net.sides[1].keys().add_window(WINDOW, 0).unwrap();
    let bind =
        Bind { key: WINDOW + 1, region: KEY, address: 64, len: 64, access: Access::REMOTE_WRITE };
    let bind = Operation::Bind(bind);
    let nothing = Data::Segments(&[]);
    net.sides[1].post_send(QP, 0, &bind, SendFlags::SIGNALLED, nothing).unwrap();
    net.settle();
    assert_eq!(net.outcomes(1), [(0, Ok(()))]);
    net
}

fn write_through(net: &mut Network, address: u64, key: u32) -> Result<(), Failure> {
    net.post(1, Operation::Write { address, key, immediate: None }, &[segment(0, 64)]);
    net.settle();
    net.take(0).pop().unwrap().status
}

#[test]
fn a_window_grants_only_its_range_under_its_new_key() {
    assert_eq!(write_through(&mut with_window(), 64, WINDOW + 1), Ok(()));
    assert_eq!(write_through(&mut with_window(), 65, WINDOW + 1), Err(RemoteAccess));
    assert_eq!(write_through(&mut with_window(), 64, WINDOW), Err(RemoteAccess));
}

#[test]
fn a_window_closes_by_either_invalidation_or_with_its_region() {
    let closers: [fn(&mut Network); 3] = [
        |net| {
            let invalidate = Operation::Invalidate(WINDOW + 1);
            net.sides[1]
                .post_send(QP, 0, &invalidate, SendFlags::empty(), Data::Segments(&[]))
                .unwrap();
        },
        |net| {
            net.sides[1].post_receive(QP, 0, &[]).unwrap();
            net.post(0, Operation::Send(Tag::Invalidate(WINDOW + 1)), &[]);
            net.settle();
            assert_eq!(net.take(1)[0].tag, Tag::Invalidate(WINDOW + 1));
        },
        |net| net.sides[1].keys().remove(KEY),
    ];
    for close in closers {
        let mut net = with_window();
        close(&mut net);
        net.settle();
        assert_eq!(write_through(&mut net, 64, WINDOW + 1), Err(RemoteAccess));
    }
}

#[test]
fn a_fence_holds_a_write_back_until_the_read_before_it_is_done() {
    let mut net = Network::reliable();
    net.memory(1)[..8].fill(7);
    net.post(0, Operation::Read { address: 0, key: KEY }, &[segment(0, 8)]);
    let write = Operation::Write { address: 8, key: KEY, immediate: None };
    net.sides[0]
        .post_send(QP, 1, &write, SendFlags::FENCE, Data::Segments(&[segment(0, 8)]))
        .unwrap();
    net.settle();
    assert_eq!(net.memory(1)[..16], [7; 16]);
}

#[test]
fn a_shared_queue_feeds_its_queue_pairs_and_reports_its_limit_once() {
    let mut net = Network::reliable();
    let receiver = &mut net.sides[1];
    let shared = 3;
    let (_, attributes) = receiver.query(QP).unwrap();
    receiver.destroy(QP);
    receiver.create_shared(shared, 0, SIZE).unwrap();
    connect(receiver, config(QP, Service::Reliable, Receives::Shared(shared)), &attributes);
    (0..4).for_each(|id| receiver.post_shared(shared, id, &[segment(0, 8)]).unwrap());
    receiver.set_shared_limit(shared, 3).unwrap();
    (0..3).for_each(|id| net.post(id, SEND, &[segment(0, 8)]));
    net.settle();
    net.sides[1].modify(QP, State::Error, &attributes).unwrap();
    assert_eq!(net.outcomes(1), [(0, Ok(())), (1, Ok(())), (2, Ok(()))]);
    assert_eq!(net.sides[1].host().events, [Event::SharedLimit(shared), Event::LastReceive(QP)]);
}

#[test]
fn an_unreliable_connection_drops_whole_messages() {
    let mut net = Network::new(Service::Unreliable, 2, |_| {});
    net.weather.loss = 0.1;
    for id in 0..DEPTH {
        net.sides[1].post_receive(QP, id as u64, &[segment(id * 4096, 4096)]).unwrap();
        let tag = Tag::Immediate(id.try_into().unwrap());
        net.post(0, Operation::Send(tag), &[segment(id * 4096, 4000)]);
    }
    net.settle();
    let received = net.take(1);
    assert!((20..DEPTH).contains(&received.len()) && net.take(0).len() == DEPTH);
    for (place, done) in received.iter().enumerate() {
        let Tag::Immediate(sent) = done.tag else { panic!("{done:?}") };
        let original = net.memory(0)[sent as usize * 4096..][..4000].to_vec();
        assert!(done.len == 4000 && net.memory(1)[place * 4096..].starts_with(&original));
    }
    assert_eq!(net.sent_by(1), []);
}

#[test]
fn a_datagram_needs_the_qkey_and_lands_after_its_ip_header() {
    let mut net = Network::new(Service::Datagram, 1, |to| to.qkey = 5);
    net.sides[1].post_receive(QP, 0, &[segment(0, 48)]).unwrap();
    let route = Route::new(ADDRESSES[0], ADDRESSES[1]);
    // A wrong key, one byte too many, and our own key by proxy.
    for (qkey, len) in [(6, 8), (5, 9), (1 << 31, 8)] {
        net.post(
            0,
            Operation::Datagram { route, queue_pair: QP, qkey, immediate: None },
            &[segment(0, len)],
        );
    }
    net.settle();
    let done = net.take(1);
    assert_eq!((done.len(), done[0].len, done[0].source_qp), (1, 48, Some(QP)));
    let header = net.memory(1)[20..40].to_vec();
    assert_eq!((header[0], &header[12..]), (0x45, &[192, 0, 2, 1, 192, 0, 2, 2][..]));
    let sum: u32 =
        header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    assert_eq!(sum % 0xffff, 0, "the IPv4 checksum");
    assert_eq!(net.memory(0)[..8].to_vec(), net.memory(1)[40..48]);
}

#[test]
fn each_attached_queue_pair_gets_a_multicast_datagram() {
    let mut net = Network::new(Service::Datagram, 1, |_| {});
    let group = "239.1.2.3".parse().unwrap();
    let receiver = &mut net.sides[1];
    for number in 2..5 {
        connect(
            receiver,
            config(number, Service::Datagram, Receives::Own(SIZE)),
            &Attributes::default(),
        );
        receiver.post_receive(number, number.into(), &[segment(0, 64)]).unwrap();
        receiver.attach(number, group).unwrap();
    }
    receiver.detach(3, group);
    let route = Route::new(ADDRESSES[0], group);
    net.post(
        0,
        Operation::Datagram { route, queue_pair: MULTICAST_QP, qkey: 0, immediate: None },
        &[],
    );
    net.settle();
    assert_eq!(net.outcomes(1), [(2, Ok(())), (4, Ok(()))]);
}

#[test]
fn posts_are_refused_by_name() {
    let mut net = Network::new(Service::Unreliable, 1, |_| {});
    let adapter = &mut net.sides[0];
    let mut post = |operation, data| adapter.post_send(QP, 0, &operation, SendFlags::empty(), data);
    let nothing = Data::Segments(&[]);
    assert_eq!(post(Operation::Read { address: 0, key: 0 }, nothing), Err(Refusal::Invalid));
    assert_eq!(post(SEND, Data::Inline(&[0; 65])), Err(Refusal::TooLarge));
    (0..DEPTH).for_each(|_| post(SEND, nothing).unwrap());
    assert_eq!(post(SEND, nothing), Err(Refusal::Full));
    adapter.modify(QP, State::Reset, &Attributes::default()).unwrap();
    assert_eq!(adapter.post_receive(QP, 0, &[]), Err(Refusal::State));
    assert_eq!(adapter.modify(QP, State::ReadyToSend, &Attributes::default()), Err(Refusal::State));
}

#[test]
fn many_requests_share_a_few_bursts_and_one_ack() {
    let mut net = Network::new(Service::Reliable, 1, |to| to.mtu = 4096);
    (0..24).for_each(|id| net.post(id, WRITE, &[segment(0, 4096)]));
    for id in 0..24 {
        net.sides[1].post_receive(QP, id, &[segment(0, 16)]).unwrap();
        net.post(id, SEND, &[segment(0, 16)]);
    }
    net.settle();
    assert_eq!(net.bursts, [15, 10, 23, 1]);
}

#[test]
fn an_ack_can_wait_to_ride_on_the_reply() {
    let mut net = Network::reliable();
    net.sides[1].post_receive(QP, 0, &[segment(0, 64)]).unwrap();
    net.post(0, SEND, &[segment(0, 64)]);
    net.step();
    assert!(net.sides[1].wants_transmit() && net.sides[1].only_acknowledges());
    net.sides[1].post_send(QP, 0, &SEND, SendFlags::empty(), Data::Inline(&[0; 64])).unwrap();
    assert!(!net.sides[1].only_acknowledges());
    net.step();
    assert!(matches!(net.sent_by(1)[..], [Body::Send { .. }, Body::Acknowledge { .. }]));
    assert_eq!(net.bursts, [1, 2]);
}

#[test]
fn a_congestion_notice_has_the_standard_bytes() {
    let mut batch = Batch::new(false);
    batch.push(
        &Route::new(ADDRESSES[0], ADDRESSES[1]),
        &Header::new(false, 0x118, 0, Body::Congestion),
        &[],
    );
    let bytes = batch.bursts().next().unwrap().bytes;
    assert_eq!(bytes[..12], [0x81, 0, 0xff, 0xff, 0x40, 0, 0x01, 0x18, 0, 0, 0, 0]);
    assert_eq!(bytes[12..bytes.len() - 4], [0; 16]);
}

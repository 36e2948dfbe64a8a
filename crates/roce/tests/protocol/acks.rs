//! Unsignalled requests ask for no ACK, and nothing waits long for want of one.

use std::time::Duration;

use longbus_roce::packet::Tag;
use longbus_roce::*;

use crate::network::*;

const SEND: Operation = Operation::Send(Tag::None);

fn send_unsignalled(net: &mut Network, id: u64) {
    net.sides[1].post_receive(QP, id, &[segment(0, 64)]).unwrap();
    net.sides[0].post_send(QP, id, &SEND, SendFlags::empty(), Data::Inline(&[1; 64])).unwrap();
    net.step();
}

/// The PSN of each request, and whether it asked for an ACK.
fn requests(net: &Network) -> Vec<(u32, bool)> {
    let ours = net.log.iter().filter(|entry| entry.0 == 0);
    ours.map(|(_, _, header)| (header.psn, header.ack_request)).collect()
}

#[test]
fn a_signalled_send_asks_for_those_before_it() {
    let mut net = Network::reliable();
    (0..2).for_each(|id| send_unsignalled(&mut net, id));
    // The silence so far must not count against the last send.
    net.now = net.sides[0].deadline().unwrap() - Duration::from_micros(1);
    net.sides[1].post_receive(QP, 2, &[segment(0, 64)]).unwrap();
    net.post(2, SEND, &[segment(0, 64)]);
    net.settle();
    assert_eq!(requests(&net), [(0, false), (1, false), (2, true)]);
    assert_eq!((net.sent_by(1).len(), net.outcomes(0)), (1, vec![(2, Ok(()))]));
}

#[test]
fn the_last_unsignalled_send_is_asked_about_once_and_none_is_lost() {
    for lost in [None, Some(0), Some(1)] {
        let mut net = Network::reliable();
        for id in 0..2 {
            net.weather.loss = f64::from(lost == Some(id));
            send_unsignalled(&mut net, id);
        }
        net.weather.loss = 0.0;
        net.settle();
        assert_eq!(net.outcomes(1), [(0, Ok(())), (1, Ok(()))]);
        if lost.is_none() {
            assert_eq!(requests(&net), [(0, false), (1, false), (1, true)]);
            assert_eq!(net.sides[0].counters().timeouts, 0);
        }
    }
}

#[test]
fn a_dead_peer_fails_an_unsignalled_send() {
    let mut net = Network::reliable();
    net.weather.loss = 1.0;
    send_unsignalled(&mut net, 0);
    net.settle();
    assert_eq!(net.outcomes(0), [(0, Err(Failure::RetriesExceeded))]);
}

#[test]
fn a_request_that_needs_earlier_acks_waits_for_no_timer() {
    let whole_window = segment(0, 64 << 10);
    let bad_key = Segment { key: 1, ..segment(0, 8) };
    for (operation, list, status) in [
        (Operation::Read { address: 0, key: KEY }, &[whole_window][..], Ok(())),
        (SEND, &[bad_key], Err(Failure::LocalProtection)),
        (Operation::Invalidate(1), &[], Err(Failure::WindowBind)),
    ] {
        let mut net = Network::reliable();
        send_unsignalled(&mut net, 0);
        let start = net.now;
        net.post(1, operation, list);
        net.settle();
        assert_eq!(net.outcomes(0), [(1, status)]);
        assert!(net.log.last().unwrap().1 - start < Duration::from_millis(1), "{operation:?}");
    }
}

#[test]
fn signalled_requests_share_acks_once_half_the_window_is_in_flight() {
    let mut net = Network::reliable();
    let write = Operation::Write { address: 0, key: KEY, immediate: None };
    (0..60).for_each(|id| net.post(id, write, &[segment(0, 8)]));
    net.settle();
    let asking: Vec<_> = requests(&net).iter().filter(|it| it.1).map(|it| it.0).collect();
    assert_eq!(asking, (0..32).chain([47, 59]).collect::<Vec<_>>());
    assert_eq!(net.take(0).len(), 60);
}

//! UD queue pairs, lookups and multicast.

use std::net::SocketAddr;

use longbus_verbs::*;

use crate::connections::{rejection, route};
use crate::rig::*;

fn destination(near: &End, far: &End, qkey: u32) -> Destination {
    let path = near.side.domain.device().path(far.side.domain.device().gid());
    Destination {
        address: near.side.domain.address_handle(&path).unwrap(),
        number: far.pair.number(),
        qkey,
    }
}

fn send(end: &mut End, to: &Destination, bytes: &[u8]) {
    let buffer = end.side.filled(bytes);
    end.pair.send(&mut end.side.queue, to, buffer).unwrap();
}

fn received(end: &mut End) -> Vec<u8> {
    loop {
        let done = end.side.done();
        if done.opcode == Opcode::Receive {
            return done.payload[GRH_BYTES..done.len].to_vec();
        }
    }
}

#[test]
fn a_datagram_names_its_sender_and_can_be_answered() {
    let mut near = End::new(Transport::Ud);
    let mut far = End::with(Transport::Ud, |b| b.qkey(7));
    assert_eq!(far.pair.query().map(|far| (far.state, far.qkey)), Ok((State::Ready, 7)));
    let mtu = expected_mtu();
    let to = destination(&near, &far, 7);
    far.receive(0, GRH_BYTES + mtu);
    near.receive(0, 64);
    let buffer = near.side.filled(&pattern(mtu));
    near.pair.send_message(&mut near.side.queue, &to, Request::send(buffer).immediate(5)).unwrap();
    drop(to);
    let got = far.side.done();
    assert_eq!((got.len, got.immediate, got.grh), (GRH_BYTES + mtu, Some(5), true));
    assert_eq!((got.source_queue_pair, got.pkey_index), (near.pair.number(), 0));
    assert!(got.payload[GRH_BYTES..] == pattern(mtu));

    let path = far.side.domain.device().reply_path(&got, &got.payload).unwrap();
    let address = far.side.domain.address_handle(&path).unwrap();
    let back = Destination { address, number: got.source_queue_pair, qkey: DATAGRAM_QKEY };
    send(&mut far, &back, b"reply");
    assert_eq!(received(&mut near), b"reply");
}

#[test]
fn a_datagram_needs_the_q_key_a_destination_and_one_packet() {
    let mut near = End::new(Transport::Ud);
    let mut far = End::new(Transport::Ud);
    let wrong = destination(&near, &far, 1);
    let right = destination(&near, &far, DATAGRAM_QKEY);
    far.receive(0, 64);
    send(&mut near, &wrong, b"wrong");
    send(&mut near, &right, b"right");
    assert_eq!(received(&mut far), b"right");
    let long = near.side.buffer(expected_mtu() + 1);
    let nothing = near.nothing();
    assert_eq!(near.refusal(Request::send(long).to(&right)), Error::LocalLength);
    assert!(matches!(near.refusal(Request::send(nothing)), Error::Invalid(_)));
}

#[test]
fn the_traffic_class_reaches_the_ip_header() {
    let mut options = Options::default();
    options.traffic_class = 0x68;
    let mut side = Side::on(&device_with(&options));
    let mut near = End { pair: side.build(Transport::Ud, |builder| builder), side };
    let mut far = End::new(Transport::Ud);
    far.receive(0, 64);
    let to = destination(&near, &far, DATAGRAM_QKEY);
    send(&mut near, &to, b"marked");
    // The two ECN bits are the transport's to set.
    assert_eq!(far.side.done().payload[21] & 0xfc, 0x68);
}

#[test]
fn a_lookup_is_answered_or_rejected() {
    let mut near = End::new(Transport::Ud);
    let mut far = End::new(Transport::Ud);
    let listener = far.side.domain.device().listen(0, Transport::Ud).unwrap();
    let domain = near.side.domain.clone();
    let to = listener.local_address();
    let ask = |data: &[u8]| route(domain.device(), to, Transport::Ud).lookup(&domain, data, SOON);
    assert!(matches!(ask(&[0; 181]), Err(Error::Invalid(_))));

    let lookup = ask(&pattern(180)).unwrap();
    let request = listener.get_request(SOON).wait().unwrap();
    assert_eq!(request.parameters().private_data, pattern(180));
    request.answer(&far.pair, &pattern(136)).unwrap().wait().unwrap();
    let Lookup { destination, private_data, .. } = lookup.wait().unwrap();
    assert_eq!((destination.number, destination.qkey), (far.pair.number(), 0x0123_4567));
    assert_eq!(private_data, pattern(136));
    far.receive(0, 64);
    send(&mut near, &destination, b"found");
    assert_eq!(received(&mut far), b"found");

    let lookup = ask(b"").unwrap();
    listener.get_request(SOON).wait().unwrap().reject(b"no").unwrap().wait().unwrap();
    let refusal = rejection(lookup.wait());
    assert_eq!(
        (refusal.reason, &refusal.private_data[..3]),
        (Rejection::BY_APPLICATION, &b"no\0"[..])
    );
    drop(listener);
    assert_eq!(rejection(ask(b"").unwrap().wait()).reason, Rejection::NO_LISTENER);
}

fn member(group: SocketAddr) -> (End, Membership) {
    let mut end = End::new(Transport::Ud);
    (0..4).for_each(|id| end.receive(id, 64));
    let address = end.side.domain.device().resolve_address(group, Transport::Ud, SOON).unwrap();
    let membership = address.wait().unwrap().join(&end.pair, SOON).unwrap().wait().unwrap();
    (end, membership)
}

/// A group that no other run of this test uses.
fn group() -> SocketAddr {
    let [.., high, middle, low] = fastrand::u32(..).to_be_bytes();
    ([239, high, middle, low], 0).into()
}

#[test]
fn a_group_is_joined_and_left() {
    let (_end, membership) = member(group());
    let Destination { number, qkey, .. } = *membership.destination();
    assert_eq!((number, qkey), (0xff_ffff, DATAGRAM_QKEY));
    membership.leave().wait().unwrap();
}

#[test]
fn multicast_reaches_local_members_until_they_leave() {
    let group = group();
    let [(mut sender, to), (mut stays, _staying), (mut leaves, leaving)] = [group; 3].map(member);
    send(&mut sender, to.destination(), b"all");
    assert_eq!([received(&mut stays), received(&mut leaves)], [b"all"; 2]);
    leaving.leave().wait().unwrap();
    send(&mut sender, to.destination(), b"some");
    assert_eq!(received(&mut stays), b"some");
    leaves.side.assert_quiet();
}

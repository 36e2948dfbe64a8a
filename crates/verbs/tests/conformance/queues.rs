//! Sizes, signalling, states and shared receive queues.

use longbus_verbs::*;

use crate::rig::*;

#[test]
fn an_address_picks_its_roce_v2_gid() {
    let device = device();
    let port = device.port().unwrap();
    let gid = Gid::from(device.address().unwrap());
    let index = device.path(gid).source_index;
    let entry = port.gids.iter().find(|entry| entry.index == index).unwrap();
    assert_eq!((entry.gid, entry.kind, device.gid()), (gid, GidKind::RoceV2, gid));
    assert_eq!((port.state, port.link_layer), (PortState::Active, LinkLayer::Ethernet));
    assert_eq!(port.active_mtu.bytes(), expected_mtu());
    let limits = device.attributes();
    assert!(limits.atomics && limits.windows && limits.send_with_invalidate);
    assert_eq!(Device::open(device.address().unwrap(), &Options::default()).unwrap(), device);
}

#[test]
fn budgets_size_each_queue_separately() {
    let mut side = Side::<Buffer>::new();
    let device = side.domain.device().clone();
    let budget = device.default_budget(QueueKind::Send);
    let usual = side.build(Transport::Rc, |builder| builder);
    let halved = side.build(Transport::Rc, |builder| builder.send(Size::budget(budget / 2)));
    assert_eq!(halved.send_capacity().depth, usual.send_capacity().depth / 2);
    assert_eq!(halved.receive_capacity(), usual.receive_capacity());
    assert_eq!(device.capacity(QueueKind::Send, Size::budget(budget)), Ok(usual.send_capacity()));

    let wide =
        side.build(Transport::Rc, |b| b.send(Size::budget(budget).pieces(8).inline_bytes(64)));
    let granted = wide.send_capacity();
    assert_eq!((granted.pieces, granted.inline_bytes), (8, 64));
    assert!(granted.depth < usual.send_capacity().depth);
    let huge = side.domain.queue_pair(Transport::Rc).send(Size::exact(1 << 30));
    assert!(matches!(huge.build(&mut side.queue), Err(Error::Invalid(_))));
}

#[test]
fn a_full_queue_hands_the_request_back() {
    let (mut near, mut far) = connected_with(|b| b.send(Size::exact(3)).receive(Size::exact(2)));
    for room in [3, 2, 1] {
        assert_eq!(near.pair.send_room(&near.side.queue), room);
        near.send(b"held", SendFlags::empty());
    }
    let buffer = near.side.filled(b"mine");
    let refused = near.pair.post(&mut near.side.queue, Request::send(buffer)).unwrap_err();
    assert_eq!((refused.error, &*refused.payload), (Error::QueueFull, &b"mine"[..]));
    (0..2).for_each(|id| near.receive(id, 1));
    assert_eq!(near.pair.receive_room(&near.side.queue), 0);
    let refused = near.pair.receive(&mut near.side.queue, 2, refused.payload).unwrap_err();
    assert_eq!(refused.error, Error::QueueFull);

    far.receive(0, 4);
    near.side.done();
    near.post(Request::send(refused.payload));
}

/// Stages empty Writes with these ids.
fn stage(near: &mut End<()>, to: &ExposedMemory, ids: std::ops::Range<u64>) {
    for id in ids {
        near.pair.stage(&mut near.side.queue, Request::write((), to.remote()).id(id)).unwrap();
    }
}

#[test]
fn unsignalled_sends_come_back_with_the_next_signalled_one() {
    let (mut near, far) = connected_with(|builder| builder.signalling(Signalling::Every(4)));
    let memory = far.side.expose(&[0], Access::REMOTE_WRITE);
    stage(&mut near, &memory, 0..3);
    near.side.assert_quiet();
    stage(&mut near, &memory, 3..6);
    assert_eq!([(); 4].map(|()| near.side.done().id), [0, 1, 2, 3]);
    near.side.assert_quiet();
    near.post(Request::write((), memory.remote()).id(6).flags(SendFlags::SIGNALLED));
    assert_eq!([(); 3].map(|()| near.side.done().id), [4, 5, 6]);
}

#[test]
fn a_long_chain_comes_back_whole_and_in_order() {
    let (mut near, far) =
        connected_with(|b| b.send(Size::exact(200)).signalling(Signalling::Chains));
    let memory = far.side.expose(&[0], Access::REMOTE_WRITE);
    for chain in [0..1, 1..151, 151..300] {
        stage(&mut near, &memory, chain.clone());
        chain.for_each(|id| assert_eq!(near.side.done().id, id));
    }
}

#[test]
fn a_queue_cannot_jam_on_unsignalled_sends() {
    for depth in [1, 2, 7] {
        let never = Signalling::Every(usize::MAX);
        let (mut near, far) = connected_with(|b| b.send(Size::exact(depth)).signalling(never));
        let memory = far.side.expose(&[0], Access::REMOTE_WRITE);
        for id in 0..30 {
            while near.pair.send_room(&near.side.queue) == 0 {
                near.side.done();
            }
            stage(&mut near, &memory, id..id + 1);
        }
    }
}

#[test]
fn a_queue_pair_is_queried_reset_and_connected_again() {
    let mut near = End::new(Transport::Rc);
    let mut far = End::new(Transport::Rc);
    let nothing = near.nothing();
    assert!(matches!(near.refusal(Request::send(nothing)), Error::Invalid(_)));
    for mtu in [Mtu::B256, Mtu::B1024] {
        let fresh = near.pair.query().unwrap();
        assert_eq!((fresh.state, fresh.peer), (State::Init, None));
        join_with(&near.pair, &far.pair, |peer| {
            peer.mtu = mtu;
            peer.path.traffic_class = 0x68;
        });
        let QueuePairAttributes { state, peer: Some(peer), .. } = near.pair.query().unwrap() else {
            panic!("not connected");
        };
        assert_eq!((state, peer.number, peer.mtu), (State::Ready, far.pair.number(), mtu));
        assert_eq!(
            (peer.path.gid, peer.path.traffic_class),
            (far.side.domain.device().gid(), 0x68)
        );
        assert!(near.pair.connect(&peer).is_err());

        (1..=3).for_each(|id| far.receive(id, 3000));
        near.send(&pattern(3000), SendFlags::empty());
        assert!(near.side.done().len == 3000 && *far.side.done().payload == pattern(3000));
        near.pair.reset().unwrap();
        far.pair.reset().unwrap();
        let flushed = [(); 2].map(|()| far.side.next()).map(|done| (done.id, done.status));
        assert_eq!(flushed, [(2, Err(Error::Flushed)), (3, Err(Error::Flushed))]);
    }
}

#[test]
fn failing_or_dropping_a_queue_pair_flushes_everything_once() {
    let (mut near, _far) = connected_with(|builder| builder.signalling(Signalling::Every(8)));
    let flushed = |side: &mut Side| {
        let mut ends = [(); 2].map(|()| side.next()).map(|done| (done.opcode as u8, done.status));
        ends.sort_by_key(|&(opcode, _)| opcode);
        let expected =
            [Opcode::Send, Opcode::Receive].map(|opcode| (opcode as u8, Err(Error::Flushed)));
        assert_eq!(ends, expected);
        side.assert_quiet();
    };
    near.receive(0, 8);
    near.send(b"never received", SendFlags::empty());
    near.pair.fail().unwrap();
    flushed(&mut near.side);
    near.receive(0, 8);
    near.send(b"after the failure", SendFlags::empty());
    flushed(&mut near.side);

    let (mut near, _far) = connected();
    near.receive(0, 8);
    let buffer = near.side.buffer(8);
    near.pair.stage(&mut near.side.queue, Request::send(buffer)).unwrap();
    assert!(near.pair.reset().is_err(), "a send is staged");
    drop(near.pair);
    flushed(&mut near.side);
}

#[test]
fn sends_and_receives_complete_on_separate_queues() {
    let mut side = Side::<Buffer>::new();
    let mut far = End::new(Transport::Rc);
    let mut sends = CompletionQueue::<()>::new(side.domain.device(), 512).unwrap();
    let pair =
        side.domain.queue_pair(Transport::Rc).build_split(&mut sends, &mut side.queue).unwrap();
    join(&pair, &far.pair);
    assert!(matches!(pair.receive(&mut sends, 0, ()).unwrap_err().error, Error::Invalid(_)));
    let buffer = side.buffer(2);
    pair.receive(&mut side.queue, 0, buffer).unwrap();
    far.receive(0, 0);
    far.send(b"hi", SendFlags::empty());
    pair.post(&mut sends, Request::send(())).unwrap();
    let mut sent = Vec::new();
    assert_eq!((sends.wait(&mut sent, SOON), &sent[0].status), (Ok(1), &Ok(())));
    assert_eq!(*side.done().payload, *b"hi");
    side.assert_quiet();
}

#[test]
fn a_shared_queue_serves_several_queue_pairs_and_reports_its_limit() {
    let mut side = Side::<Buffer>::new();
    let shared = side.domain.shared_receive_queue(&mut side.queue, Size::exact(4), 99).unwrap();
    for id in 0..4 {
        let buffer = side.buffer(8);
        shared.receive(&mut side.queue, id, buffer).unwrap();
    }
    let mut links = [1, 2].map(|context| {
        let builder = side.domain.queue_pair(Transport::Rc).context(context).shared(&shared);
        let pair = builder.build(&mut side.queue).unwrap();
        let far = End::new(Transport::Rc);
        join(&pair, &far.pair);
        (pair, far)
    });
    let notifier = links[0].0.notify(EventFilter::SHARED_QUEUE_LIMIT).unwrap();
    shared.set_limit(3).unwrap();
    for (id, (pair, far)) in (0..).zip(links.iter_mut().rev()) {
        assert_eq!(notifier.wait(BRIEFLY), Err(Error::TimedOut));
        far.send(&pair.context().to_be_bytes(), SendFlags::empty());
        let got = side.done();
        assert_eq!(
            (got.id, got.context, &*got.payload),
            (id, pair.context(), &pair.context().to_be_bytes()[..])
        );
    }
    assert_eq!(notifier.wait(SOON), Ok(Event::SharedQueueLimit { context: 99 }));
    assert_eq!(shared.room(&side.queue), 2);

    drop((shared, links));
    let left = [(); 2].map(|()| side.next()).map(|done| (done.id, done.context, done.status));
    assert_eq!(left, [(2, 99, Err(Error::Flushed)), (3, 99, Err(Error::Flushed))]);
}

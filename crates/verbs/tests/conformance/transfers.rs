//! Moving data on connections.

use longbus_memory::{Pool, SharedMemory};
use longbus_verbs::*;

use crate::rig::*;

#[test]
fn send_and_receive_complete_with_their_details() {
    let mut near = End::with(Transport::Rc, |b| b.context(11));
    let mut far = End::with(Transport::Rc, |b| b.context(22));
    far.receive(2, 64);
    join(&near.pair, &far.pair);
    let buffer = near.side.filled(b"..hello..");
    let sent = near.run(Request::send(buffer).id(1).range(2..7).immediate(0x0102_0304));
    assert_eq!((sent.status, sent.context, sent.id), (Ok(()), 11, 1));
    assert_eq!((sent.opcode, sent.len, &*sent.payload), (Opcode::Send, 5, &b"..hello.."[..]));
    let got = far.side.done();
    assert_eq!((got.context, got.id, got.opcode, got.len), (22, 2, Opcode::Receive, 5));
    assert_eq!((got.immediate, got.invalidated), (Some(0x0102_0304), None));
    assert_eq!(&got.payload[..6], b"hello\0");
}

#[test]
fn write_with_immediate_data_uses_up_a_receive() {
    let (mut near, mut far) = connected();
    let memory = far.side.expose(&[0; 8], Access::REMOTE_WRITE);
    far.receive(5, 4);
    let buffer = near.side.filled(b"abc");
    let request = Request::write(buffer, memory.remote().get(2..8).unwrap()).immediate(9);
    assert_eq!(near.run(request).opcode, Opcode::Write);
    let got = far.side.done();
    assert_eq!((got.id, got.opcode, got.len, got.immediate), (5, Opcode::ReceiveWrite, 3, Some(9)));
    assert_eq!((&*got.payload, &*contents(&memory)), (&[0; 4][..], &b"\0\0abc\0\0\0"[..]));
}

#[test]
fn atomics_return_the_old_value() {
    let (mut near, far) = connected();
    let memory = far.side.expose(&40_u64.to_ne_bytes(), Access::REMOTE_ATOMIC);
    let at = memory.remote();
    let [first, second, third, odd] = [(); 4].map(|()| near.side.buffer(8));
    let steps = [
        (Request::fetch_add(first, at, 2), Opcode::FetchAdd, 40_u64, 42_u64),
        (Request::compare_swap(second, at, 41, 7), Opcode::CompareSwap, 42, 42),
        (Request::compare_swap(third, at, 42, 7), Opcode::CompareSwap, 42, 7),
    ];
    for (request, opcode, old, new) in steps {
        let done = near.run(request);
        assert_eq!(
            (done.status, done.opcode, &*done.payload),
            (Ok(()), opcode, &old.to_ne_bytes()[..])
        );
        assert_eq!(contents(&memory), new.to_ne_bytes());
    }
    let misaligned = RemoteSlice { address: at.address + 1, ..at };
    assert!(matches!(near.refusal(Request::fetch_add(odd, misaligned, 1)), Error::Invalid(_)));
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    let (mut near, mut far) = connected_with::<ExposedMemory>(|builder| builder);
    let source = far.side.expose(&pattern(50_000), Access::REMOTE_READ);
    let relay = near.side.expose(&[0; 50_000], Access::LOCAL_WRITE);
    far.receive(0, 50_000);
    near.pair.stage(&mut near.side.queue, Request::read(relay.clone(), source.remote())).unwrap();
    near.post(Request::send(relay).flags(SendFlags::FENCE));
    assert_eq!([near.side.done().opcode, near.side.done().opcode], [Opcode::Read, Opcode::Send]);
    assert!(*far.side.done().payload == pattern(50_000));
}

#[test]
fn inline_data_needs_no_registration_and_has_a_limit() {
    let (mut near, mut far) = connected_with(|b| b.send(Size::default().inline_bytes(64)));
    far.receive(0, 64);
    assert_eq!(near.refusal(Request::send(pattern(64))), Error::LocalProtection);
    assert_eq!(
        near.refusal(Request::send(pattern(65)).flags(SendFlags::INLINE)),
        Error::LocalLength
    );
    assert_eq!(near.run(Request::send(pattern(64)).flags(SendFlags::INLINE)).status, Ok(()));
    assert_eq!(*far.side.done().payload, pattern(64));
}

#[test]
fn sends_gather_and_receives_scatter() {
    let wide = Size::exact(4).pieces(3);
    let mut near = End::<Vec<Buffer>>::with(Transport::Rc, |b| b.send(wide));
    let mut far = End::<Vec<Buffer>>::with(Transport::Rc, |b| b.receive(wide));
    join(&near.pair, &far.pair);
    let room = [2000, 1, 5000].map(|len| far.side.buffer(len)).into();
    far.pair.receive(&mut far.side.queue, 0, room).unwrap();
    let four = [1; 4].map(|len| far.side.buffer(len)).into();
    assert_eq!(far.pair.receive(&mut far.side.queue, 0, four).unwrap_err().payload.len(), 4);

    let data = pattern(7001);
    let parts = data.chunks(3000).map(|part| near.side.filled(part)).collect();
    assert_eq!(near.run(Request::send(parts)).len, 7001);
    assert!(far.side.done().payload.iter().flat_map(|part| part.iter()).eq(&data));
    let four = [1; 4].map(|len| near.side.buffer(len)).into();
    assert!(matches!(near.refusal(Request::send(four)), Error::Invalid(_)));
}

#[test]
fn a_pooled_run_moves_across_many_slices_and_completes_once() {
    let (mut near, far) = connected_with::<Buffers>(|b| b.send(Size::exact(32).pieces(2)));
    let pool = Pool::new(16, 4096).unwrap();
    let _region = near.side.domain.register(pool.region(), Access::LOCAL_WRITE).unwrap();
    let memory = far.side.expose(&[0; 40_000], Access::REMOTE_READ | Access::REMOTE_WRITE);
    let ranges = [30_000..30_001, 9..9, 100..20_100, 25_000..29_000, 31_000..40_000];
    let slices = ranges.clone().map(|range| memory.remote().get(range).unwrap());
    let data = pattern(30_000);
    let mut run = Buffers::new();
    assert!(pool.cache(0).take(30_010, &mut run));
    run.write_at(10, &data);

    let written = near.run(Request::write_vectored(run, &slices).range(10..30_010).id(3));
    assert_eq!((written.status, written.id, written.len), (Ok(()), 3, 30_000));
    let mut expected = vec![0; 40_000];
    ranges.into_iter().flatten().zip(&data).for_each(|(at, &byte)| expected[at] = byte);
    assert!(contents(&memory) == expected);

    let mut run = written.payload;
    run.zero();
    let read = near.run(Request::read_vectored(run, &slices).range(0..30_000));
    assert!(read.payload.slices(0..30_000).flatten().eq(&data));
    near.side.assert_quiet();
    assert_eq!(near.pair.send_room(&near.side.queue), 32);
    assert_eq!(
        near.refusal(Request::write_vectored(read.payload, &slices[..3])),
        Error::LocalLength
    );
}

#[test]
fn leases_are_read_into_and_written_from() {
    let (mut near, far) = connected_with::<Lease>(|builder| builder);
    let disk = SharedMemory::new("test", 16384).unwrap();
    let _region = near.side.domain.register(disk.region(), Access::LOCAL_WRITE).unwrap();
    let source = far.side.expose(&pattern(5000), Access::REMOTE_READ);
    let sink = far.side.expose(&[0; 5000], Access::REMOTE_WRITE);
    let lease = near.run(Request::read(disk.lender().lease(4096, 5000), source.remote())).payload;
    assert_eq!(near.run(Request::write(lease, sink.remote())).status, Ok(()));
    let mut stored = vec![0; 5000];
    disk.read(4096, &mut stored);
    assert!(stored == pattern(5000) && contents(&sink) == stored);
}

#[test]
fn uc_sends_and_writes_but_does_not_read() {
    let mut near = End::new(Transport::Uc);
    let mut far = End::new(Transport::Uc);
    join(&near.pair, &far.pair);
    let memory = far.side.expose(&[0; 9000], Access::REMOTE_WRITE | Access::REMOTE_READ);
    far.receive(0, 9000);
    let buffer = near.side.filled(&pattern(9000));
    let buffer = near.run(Request::write(buffer, memory.remote())).payload;
    let buffer = near.run(Request::send(buffer)).payload;
    assert!(*far.side.done().payload == pattern(9000) && contents(&memory) == pattern(9000));
    assert!(matches!(near.refusal(Request::read(buffer, memory.remote())), Error::Invalid(_)));
}

#[test]
fn a_send_waits_for_a_receive_or_runs_out_of_retries() {
    let (mut near, mut far) = connected();
    near.send(b"early", SendFlags::empty());
    near.side.assert_quiet();
    far.receive(0, 5);
    assert_eq!((near.side.done().len, &*far.side.done().payload), (5, &b"early"[..]));

    let mut near = End::new(Transport::Rc);
    let far = End::<Buffer>::new(Transport::Rc);
    join_with(&near.pair, &far.pair, |peer| peer.rnr_retry_count = 2);
    near.send(b"early", SendFlags::empty());
    assert_eq!(near.side.next().status, Err(Error::RnrRetriesExceeded));
}

/// How the sender and the receiver of a message too long for its buffer fare.
fn overlong() -> [Result<()>; 2] {
    let (mut near, mut far) = connected();
    far.receive(0, 4);
    let guard = far.side.buffer(4);
    near.send(b"too long", SendFlags::empty());
    let ends = [near.side.next().status, far.side.next().status];
    assert_eq!(*guard, [0; 4]);
    ends
}

#[test]
fn a_message_too_long_for_its_receive_fails_both_ends() {
    assert!(overlong().iter().all(Result::is_err));
}

#[test]
fn an_overlong_message_is_a_length_error() {
    assert_eq!(overlong(), [Err(Error::RemoteInvalidRequest), Err(Error::LocalLength)]);
}

#[test]
fn a_dead_peer_ends_in_a_timeout_with_every_buffer_back() {
    let mut near = End::new(Transport::Rc);
    let far = End::<Buffer>::new(Transport::Rc);
    join_with(&near.pair, &far.pair, |peer| {
        peer.ack_timeout = 12;
        peer.retry_count = 1;
    });
    drop(far.pair);
    near.receive(9, 8);
    for id in 0..3 {
        let buffer = near.side.buffer(8);
        near.pair.stage(&mut near.side.queue, Request::send(buffer).id(id)).unwrap();
    }
    let mut ends =
        [(); 4].map(|()| near.side.next()).map(|done| (done.id, done.status.unwrap_err()));
    ends.sort_by_key(|&(id, _)| id);
    let flushed = |id| (id, Error::Flushed);
    assert_eq!(ends, [(0, Error::RetriesExceeded), flushed(1), flushed(2), flushed(9)]);
    assert_eq!(near.pair.query().unwrap().state, State::Error);
}

//! PDUs byte by byte: negotiation, termination, digests, the success flag and the options.

use std::time::Duration;

use longbus_conformance::tcp::{Tcp, TcpLink, dword};
use longbus_conformance::{Data, Identity, Queue, Rig, Ticket, blocks, flush, noise};
use longbus_target::{Options, Target};
use longbus_wire::fabrics::Connect;
use longbus_wire::opcode::nvm;
use longbus_wire::tcp::{flag, kind};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Sgl, Status, identify};
use serde_json::{Value, json};

/// Fatal error statuses.
const INVALID_FIELD: u8 = 1;
const SEQUENCE: u8 = 2;
const HEADER_DIGEST: u8 = 3;
const OUT_OF_RANGE: u8 = 4;
const LIMIT_EXCEEDED: u8 = 5;
const UNSUPPORTED: u8 = 6;

fn link(rig: &mut Rig, queue: Queue) -> &mut TcpLink {
    rig.link(queue)
}

fn with_digests(digests: u8) -> Rig {
    Rig::new(Tcp { digests, ..Tcp::default() })
}

fn with_options(options: Value) -> Rig {
    Rig::new(Tcp { options, ..Tcp::default() })
}

fn patched(mut pdu: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    pdu[at..at + bytes.len()].copy_from_slice(bytes);
    pdu
}

/// Sends a command with an SGL of the caller's own.
fn raw(rig: &mut Rig, queue: Queue, mut command: Command, sgl: Sgl, data: &[u8]) -> Ticket {
    let ticket = rig.ticket(queue);
    (command.cid, command.sgl) = (ticket.cid.into(), sgl);
    link(rig, queue).capsule(command, data);
    ticket
}

/// Starts a write of 1 KiB, and returns the identifier and tag from its R2T.
fn asked(rig: &mut Rig, io: Queue) -> (Ticket, Vec<u8>) {
    link(rig, io).headers.clear();
    let write = raw(rig, io, blocks(nvm::WRITE, 0, 1024), Sgl::new(Sgl::TRANSPORT, 1024), &[]);
    rig.until(|rig| !link(rig, io).headers.is_empty());
    let r2t = &link(rig, io).headers[0];
    assert_eq!((r2t[0], dword(r2t, 12), dword(r2t, 16)), (kind::R2T, 0, 1024));
    (write, r2t[8..12].to_vec())
}

/// Sends `pdu`, and returns the status and information of the termination request that ends it all.
fn termination(rig: &mut Rig, queue: Queue, pdu: &[u8]) -> (u8, usize) {
    link(rig, queue).unsent.extend(pdu);
    rig.await_close(queue);
    let last = link(rig, queue).headers.pop().unwrap();
    assert_eq!((&last[..4], last[9]), (&[kind::C2H_TERM_REQ, 0, 24, 0][..], 0));
    assert!(last.len() >= 32 && pdu.starts_with(&last[24..]), "it quotes the header");
    rig.hang_up(queue);
    (last[8], dword(&last, 10))
}

#[test]
fn the_response_grants_the_digests_that_were_asked_for() {
    for digests in 0..4 {
        let mut rig = with_digests(digests);
        let io = rig.host().io;
        rig.write(io, 0, &noise(1, 40_960));
        assert!(rig.read(io, 0, 40_960) == noise(1, 40_960));
        let response = &link(&mut rig, io).headers[0];
        assert_eq!(response[..12], [kind::IC_RESP, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, digests]);
        assert!(dword(response, 12) >= 4096 && dword(response, 12).is_multiple_of(4));
    }
}

#[test]
fn data_is_padded_to_any_alignment() {
    for (hpda, digests) in (0..32).zip((0..4).cycle()) {
        let mut rig = Rig::new(Tcp { hpda, digests, ..Tcp::default() });
        let io = rig.host().io;
        rig.write(io, 0, &noise(1, 512));
        assert_eq!(rig.read(io, 0, 512), noise(1, 512));
    }
}

#[test]
fn a_bad_first_pdu_is_refused_with_its_cause() {
    let mut rig = with_digests(0);
    for (at, byte, expected) in [
        (0, kind::CAPSULE_CMD, (SEQUENCE, 0)),
        (0, b'G', (INVALID_FIELD, 0)),
        (2, 24, (INVALID_FIELD, 2)),
        (4, 132, (INVALID_FIELD, 4)),
        (8, 1, (UNSUPPORTED, 8)),
        (10, 32, (INVALID_FIELD, 10)),
    ] {
        let queue = rig.dial();
        let request = patched(std::mem::take(&mut link(&mut rig, queue).unsent), at, &[byte]);
        assert_eq!(termination(&mut rig, queue, &request), expected, "byte {at}");
    }
}

#[test]
fn bad_framing_ends_only_that_connection_with_its_cause() {
    type Case = (fn(&TcpLink, &[u8]) -> Vec<u8>, (u8, usize));
    fn capsule(link: &TcpLink, len: usize) -> Vec<u8> {
        link.pdu(kind::CAPSULE_CMD, 0, flush().as_bytes(), &vec![0; len])
    }
    fn data(link: &TcpLink, tags: &[u8]) -> Vec<u8> {
        link.h2c_data(tags, flag::LAST, 0, &[1; 1024])
    }
    let cases: [Case; 16] = [
        (|link, _| link.pdu(kind::IC_REQ, 0, &[0; 120], &[]), (SEQUENCE, 0)),
        (|link, _| link.pdu(kind::R2T, 0, &[0; 16], &[]), (INVALID_FIELD, 0)),
        (|link, _| patched(capsule(link, 0), 1, &[flag::HEADER_DIGEST]), (INVALID_FIELD, 1)),
        (|link, _| patched(capsule(link, 8), 1, &[flag::DATA_DIGEST]), (INVALID_FIELD, 1)),
        (|link, _| patched(capsule(link, 0), 2, &[24]), (INVALID_FIELD, 2)),
        (|link, _| patched(capsule(link, 8), 3, &[68]), (INVALID_FIELD, 3)),
        (|link, _| patched(capsule(link, 0), 4, &[8]), (INVALID_FIELD, 4)),
        (|link, _| capsule(link, 16_388), (LIMIT_EXCEEDED, 0)),
        (|link, _| patched(capsule(link, 8), 4, &[0xff; 4]), (LIMIT_EXCEEDED, 0)),
        (|link, tags| patched(data(link, tags), 8, &[0xee]), (INVALID_FIELD, 8)),
        (|link, tags| patched(data(link, tags), 10, &[0xee]), (INVALID_FIELD, 10)),
        (|link, tags| patched(data(link, tags), 16, &[4]), (INVALID_FIELD, 16)),
        (|link, tags| patched(data(link, tags), 12, &[0xff; 4]), (OUT_OF_RANGE, 0)),
        (|link, tags| link.h2c_data(tags, flag::LAST, 0, &[1; 1028]), (OUT_OF_RANGE, 0)),
        (|link, tags| link.h2c_data(tags, flag::LAST, 512, &[1; 512]), (SEQUENCE, 0)),
        (|link, tags| link.h2c_data(tags, flag::LAST, 0, &[1; 512]), (INVALID_FIELD, 1)),
    ];
    let mut rig = with_digests(0);
    let host = rig.host();
    for (qid, (make, expected)) in (2..).zip(cases) {
        let io = rig.io_queue(host.identity, qid);
        let (_, tags) = asked(&mut rig, io);
        let pdu = make(link(&mut rig, io), &tags);
        assert_eq!(termination(&mut rig, io, &pdu), expected, "case {}", qid - 2);
        assert_eq!(rig.read(host.io, 0, 1024), [0; 1024]);
    }
    let unasked = data(link(&mut rig, host.io), &[0; 4]);
    assert_eq!(termination(&mut rig, host.io, &unasked), (SEQUENCE, 0));
}

#[test]
fn a_wrong_header_digest_ends_the_connection() {
    let mut rig = with_digests(flag::HEADER_DIGEST);
    let io = rig.host().io;
    let pdu = link(&mut rig, io).pdu(kind::CAPSULE_CMD, 0, flush().as_bytes(), &[]);
    let pdu = patched(pdu, 72, &[1, 2, 3, 4]);
    assert_eq!(termination(&mut rig, io, &pdu), (HEADER_DIGEST, 0x0403_0201));
}

#[test]
fn a_wrong_data_digest_fails_only_its_command_and_stores_nothing() {
    let mut rig = with_digests(flag::DATA_DIGEST);
    let io = rig.host().io;
    rig.disk.set(|it| it.lend = true);
    let damage = |rig: &mut Rig| *link(rig, io).unsent.last_mut().unwrap() ^= 1;
    let mut writes =
        vec![rig.submit(io, blocks(nvm::WRITE, 0, 512), Data::InCapsule(vec![1; 512]))];
    damage(&mut rig);
    rig.until(|rig| rig.is_answered(writes[0]));
    for pieces in [1, 2] {
        let (write, tags) = asked(&mut rig, io);
        for offset in (0..1024).step_by(1024 / pieces) {
            let pdu = link(&mut rig, io).h2c_data(&tags, 0, offset, &vec![1; 1024 / pieces]);
            link(&mut rig, io).unsent.extend(pdu);
            if offset == 0 {
                damage(&mut rig);
            }
        }
        rig.until(|rig| rig.is_answered(write));
        writes.push(write);
    }
    for write in writes {
        let done = rig.wait(write).completion;
        assert_eq!(
            (done.status(), done.do_not_retry()),
            (Status::TRANSIENT_TRANSPORT_ERROR, false)
        );
    }
    assert_eq!(rig.read(io, 0, 1024), [0; 1024]);
}

#[test]
fn a_termination_from_the_host_gets_no_answer() {
    let mut rig = with_digests(0);
    let io = rig.host().io;
    let link = link(&mut rig, io);
    link.headers.clear();
    link.unsent = link.pdu(kind::H2C_TERM_REQ, 0, &[0; 16], &[]);
    rig.await_close(io);
    assert!(rig.link::<TcpLink>(io).headers.is_empty());
}

#[test]
fn a_host_that_ignores_a_termination_is_dropped() {
    let mut rig = with_digests(0);
    let queue = rig.dial();
    link(&mut rig, queue).unsent = vec![0xff; 8];
    rig.await_close(queue);
    rig.advance(Duration::from_secs(3));
    assert_eq!(rig.total(|group| group.queues), 0);
}

#[test]
fn every_pdu_can_come_one_byte_at_a_time() {
    let mut rig = Rig::new(Tcp { digests: 3, hpda: 15, ..Tcp::default() });
    let (mut identity, queue) = (Identity::default(), rig.dial());
    rig.controller(&mut identity);
    link(&mut rig, queue).bytes_per_send = 1;
    let data = Data::Out(identity.data.as_bytes().to_vec());
    rig.call(queue, identity.queue(1).connect.into(), data).ok();
    rig.submit(queue, blocks(nvm::WRITE, 512, 512), Data::InCapsule(noise(2, 512)));
    rig.write(queue, 0, &noise(1, 512));
    assert_eq!(rig.read(queue, 0, 1024), [noise(1, 512), noise(2, 512)].concat());
}

#[test]
fn an_sgl_must_describe_data_that_is_there() {
    let mut rig = with_digests(0);
    let io = rig.host().io;
    let (write, read) = (blocks(nvm::WRITE, 0, 512), blocks(nvm::READ, 0, 512));
    for (command, identifier, offset, carried, expected) in [
        (write, Sgl::IN_CAPSULE, 0, 0, Status::DATA_SGL_LENGTH_INVALID),
        (write, Sgl::IN_CAPSULE, 16, 512, Status::DATA_SGL_LENGTH_INVALID),
        (write, Sgl::IN_CAPSULE, u64::MAX, 512, Status::SGL_OFFSET_INVALID),
        (write, Sgl::TRANSPORT, 0, 512, Status::DATA_SGL_LENGTH_INVALID),
        // A bit bucket.
        (read, 0x10, 0, 0, Status::SGL_DESCRIPTOR_TYPE_INVALID),
        (write, 0x40, 0, 0, Status::SGL_DESCRIPTOR_TYPE_INVALID),
        (read, Sgl::IN_CAPSULE, 0, 512, Status::SGL_DESCRIPTOR_TYPE_INVALID),
        (write, Sgl::IN_CAPSULE, 16, 528, Status::SUCCESS),
    ] {
        let mut sgl = Sgl::new(identifier, 512);
        sgl.address.set(offset);
        let ticket = raw(&mut rig, io, command, sgl, &noise(1, carried));
        assert_eq!(rig.wait(ticket).status(), expected, "{sgl:?}");
    }
    assert_eq!(rig.read(io, 0, 512), noise(1, 528)[16..]);
}

#[test]
fn success_is_implied_only_without_flow_control_and_if_the_option_is_on() {
    for (option, cattr) in [true, false].into_iter().flat_map(|on| [(on, 0), (on, 4)]) {
        let (mut rig, mut identity) =
            (with_options(json!({ "success_flag": option })), Identity::default());
        identity.connect.cattr = cattr;
        let io = rig.host_as(identity).io;
        link(&mut rig, io).headers.clear();
        rig.read(io, 0, 512);
        rig.settle();
        let seen: Vec<_> = link(&mut rig, io).headers.iter().map(|it| (it[0], it[1])).collect();
        if option && cattr == Connect::DISABLE_FLOW_CONTROL {
            assert_eq!(seen, [(kind::C2H_DATA, flag::LAST | flag::SUCCESS)]);
        } else {
            assert_eq!(seen, [(kind::C2H_DATA, flag::LAST), (kind::CAPSULE_RESP, 0)]);
        }
    }
}

#[test]
fn responses_survive_short_sends_and_changes_to_lent_memory() {
    const LEN: usize = 32 << 10;
    for (digests, lend) in [(0, false), (0, true), (3, true)] {
        let listener = json!({ "socket_buffer_bytes": 65_536 });
        let fabric = Tcp { digests, listener, split: true, ..Tcp::default() };
        let mut rig = Rig::with(fabric, |it| it.pool_bytes = 32 << 20);
        let (io, other) = (rig.host().io, rig.host().io);
        rig.disk.set(|it| it.lend = lend);
        (0..30).for_each(|n| rig.write(io, n * LEN, &noise(n as u64, LEN)));
        rig.stall(io, true);
        let read = |n: usize| rig.submit(io, blocks(nvm::READ, n * LEN, LEN), Data::In(LEN));
        let reads: Vec<_> = (0..31).map(read).collect();
        rig.settle();
        assert!(rig.total(|group| group.requests) > 0, "the socket took everything");
        rig.write(other, 30 * LEN, &vec![1; LEN]);
        rig.stall(io, false);
        for (n, read) in (0..).zip(reads) {
            assert!(rig.wait(read).ok().data == noise(n, LEN) || n == 30, "read {n}");
        }
    }
}

#[test]
fn a_host_that_sends_without_reading_is_dropped() {
    let listener = json!({ "socket_buffer_bytes": 65_536 });
    let options = json!({ "queue_depth": 32 });
    let mut rig = Rig::new(Tcp { listener, options, ..Tcp::default() });
    let io = rig.host().io;
    rig.stall(io, true);
    rustix::net::sockopt::set_socket_recv_buffer_size(&link(&mut rig, io).socket, 65_536).unwrap();
    let batch = link(&mut rig, io).pdu(kind::CAPSULE_CMD, 0, &[0x7c; 64], &[]).repeat(30);
    rig.until(|rig| {
        if link(rig, io).unsent.is_empty() {
            link(rig, io).unsent.extend(&batch);
        }
        rig.total(|group| group.queues) == 1
    });
}

#[test]
fn the_options_set_what_is_offered_and_enforced() {
    let options = json!({ "queue_depth": 32, "io_queues": 2, "in_capsule_bytes": 65_536 });
    let mut rig = with_options(options);
    assert_eq!(rig.target.transports()[0].1["io_queues"], 2);
    assert_eq!(rig.target.default_transport_options("tcp").unwrap()["io_queues"], 128);
    let mut host = rig.host();
    let id: identify::Controller = rig.identify(host.admin, identify::cns::CONTROLLER, 0);
    assert_eq!((id.maxcmd.get(), id.ioccsz.get(), id.icdoff.get()), (32, 4100, 0));
    rig.call(host.io, blocks(nvm::WRITE, 0, 65_536), Data::InCapsule(noise(1, 65_536))).ok();
    assert!(rig.read(host.io, 0, 65_536) == noise(1, 65_536));
    assert!(!rig.connect(host.identity.queue(3)).1.status().is_success());
    host.identity.connect.sqsize.set(32);
    assert!(!rig.connect(host.identity.queue(2)).1.status().is_success());
}

#[test]
fn bad_options_are_refused_by_name() {
    let (target, _groups) = Target::manual(&Options::default(), 1.try_into().unwrap()).unwrap();
    target.register_transport(longbus_tcp::Tcp).unwrap();
    for (name, value) in
        [("queue_depth", 31), ("io_queues", 0), ("in_capsule_bytes", 8), ("mtu", 1)]
    {
        let error = target.create_transport("tcp", &json!({ name: value })).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
    target.create_transport("tcp", &Value::Null).unwrap();
    let at = "tcp://127.0.0.1:0".parse().unwrap();
    assert!(target.listen(&at, &json!({ "mtu": 1 })).unwrap_err().to_string().contains("mtu"));
    target.listen(&at, &json!({ "socket_buffer_bytes": 8192 })).unwrap();
    assert_eq!(target.listeners()[0].1["socket_buffer_bytes"], 8192);
}

/// Hosts that each ask for two large reads and read nothing, until they want more than the pool.
fn stalled_crowd(fabric: Tcp, data: &[u8]) -> (Rig, Queue, Vec<(usize, Ticket)>) {
    let listener = json!({ "socket_buffer_bytes": 8192 });
    let mut rig = Rig::with(Tcp { listener, ..fabric }, |it| {
        (it.max_transfer_bytes, it.pool_bytes) = (256 << 10, 4 << 20)
    });
    let (host, mut reads) = (rig.host(), Vec::new());
    data.chunks(LARGE).zip(0..).for_each(|(part, at)| rig.write(host.io, at * LARGE, part));
    for qid in 2..22 {
        let queue = rig.io_queue(host.identity, qid);
        rig.stall(queue, true);
        for at in (0..data.len()).step_by(LARGE) {
            reads.push((at, rig.submit(queue, blocks(nvm::READ, at, LARGE), Data::In(LARGE))));
        }
    }
    rig.settle();
    (rig, host.io, reads)
}

/// Twice what a host's socket holds.
const LARGE: usize = 256 << 10;

#[test]
fn hosts_that_stop_reading_give_up_their_buffers_and_get_their_data_later() {
    let data = noise(1, 2 * LARGE);
    for (digests, hpda, hands_over) in [(0, 0, false), (3, 7, false), (3, 0, true)] {
        let (mut rig, io, reads) = stalled_crowd(Tcp { digests, hpda, ..Tcp::default() }, &data);
        let read = rig.submit(io, blocks(nvm::READ, 0, LARGE), Data::In(LARGE));
        // Nobody is cut off so soon.
        rig.advance(Duration::from_secs(3));
        assert!(rig.wait(read).ok().data == data[..LARGE]);
        if hands_over {
            rig.hand_over();
        }
        reads.iter().for_each(|(_, read)| rig.stall(read.queue, false));
        for (at, read) in reads {
            assert!(rig.wait(read).ok().data == data[at..at + LARGE]);
        }
    }
}

#[test]
fn a_read_that_was_set_aside_can_fail_or_be_left_for_good() {
    let (mut rig, _, reads) = stalled_crowd(Tcp::default(), &noise(1, 2 * LARGE));
    rig.advance(Duration::from_secs(3));
    rig.control(|target| target.remove_namespace(longbus_conformance::NQN, 1)).unwrap();
    // No read may end with data of the disk that takes the old one's place.
    let other = longbus_conformance::Model::new(2 * LARGE);
    assert_eq!(
        rig.target.add_namespace(longbus_conformance::NQN, other, &Default::default()).unwrap(),
        1
    );
    // One host in four stays stalled.
    let returning: Vec<_> = reads.chunks(8).flat_map(|four| &four[2..]).copied().collect();
    returning.iter().for_each(|(_, read)| rig.stall(read.queue, false));
    let replies: Vec<_> = returning.iter().map(|&(_, read)| rig.wait(read)).collect();
    let mut failed = replies.iter().filter(|reply| reply.status() == Status::INVALID_NAMESPACE);
    assert!(failed.any(|reply| !reply.data.is_empty()), "none was withdrawn midway");
    rig.advance(Duration::from_secs(32));
    rig.until(|rig| rig.total(|group| group.requests) == 0);
    assert!((17..22).contains(&rig.total(|group| group.queues)));
}

#[test]
fn no_read_overtakes_those_that_were_set_aside() {
    let (mut rig, _, reads) = stalled_crowd(Tcp::default(), &noise(1, 2 * LARGE));
    rig.advance(Duration::from_secs(3));
    rig.disk.set(|it| it.lend = true);
    for two in reads.chunks(2) {
        rig.submit(two[0].1.queue, blocks(nvm::READ, 0, LARGE), Data::In(LARGE));
    }
    rig.settle();
    // The last hosts were never found stalled, since nobody lacked buffers by then.
    assert!((1..reads.len() / 2).contains(&rig.disk.leases()), "{}", rig.disk.leases());
}

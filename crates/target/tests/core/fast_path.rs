//! The fast path of plain reads and writes does just what the full path does.

use longbus_conformance::tcp::{Tcp, TcpLink};
use longbus_conformance::{DISK_BYTES, Data, NQN, Queue, Rig, blocks, fua, noise};
use longbus_wire::feature::{self, fid};
use longbus_wire::opcode::nvm;
use longbus_wire::tcp::flag;
use longbus_wire::{Command, Sgl, Status};

use crate::{on, rig};

const LARGE: usize = 64 << 10;

/// A read or write, of which about half are wrong in some way.
fn any_command(rng: &mut fastrand::Rng) -> (Command, Data) {
    let (len, opcode) = (512 * rng.usize(1..=8), [nvm::READ, nvm::WRITE][rng.usize(..2)]);
    let offset = if rng.u8(..8) == 0 { DISK_BYTES - 1024 } else { 512 * rng.usize(..8) };
    let command = blocks(opcode, offset, len);
    let command = [command, command, command, fua(command), on(2, command)][rng.usize(..5)];
    let len = [len, len, len, len, len + 512, len - 512][rng.usize(..6)];
    let data = match opcode {
        nvm::READ => Data::In(len),
        _ if rng.bool() => Data::Out(noise(rng.u64(..), len)),
        _ => Data::InCapsule(noise(rng.u64(..), len)),
    };
    (command, data)
}

#[test]
fn a_queue_s_first_command_and_its_later_ones_fare_alike() {
    for (lend, cache) in [(true, 1), (true, 0), (false, 1)] {
        let [full, fast] = [true, false].map(|is_fresh| {
            let (mut rig, mut rng) = (rig(), fastrand::Rng::with_seed(7));
            let host = rig.host();
            rig.disk.set(|it| it.lend = lend);
            rig.result(host.admin, feature::set(fid::VOLATILE_WRITE_CACHE, cache));
            let outcomes = (2..60).map(|qid| {
                let io = if is_fresh { rig.io_queue(host.identity, qid) } else { host.io };
                let (command, data) = any_command(&mut rng);
                let reply = rig.call(io, command, data);
                let all = rig.target.subsystem_status(NQN).unwrap().namespaces.remove(0).io;
                let counts = [all.read, all.write].map(|it| (it.commands(), it.bytes));
                let disk = (rig.disk.contents(0..8192), rig.disk.durable(0..8192));
                (reply.status(), counts, reply.data, disk)
            });
            let outcomes: Vec<_> = outcomes.collect();
            let fast: u64 = rig.statistics().iter().map(|group| group.fast_path_commands).sum();
            // It is for queues that have used their namespace, and commands that need no flush.
            assert!(if is_fresh { fast == 0 } else { fast > 5 }, "{fast} took the fast path");
            outcomes
        });
        assert!(full.iter().filter(|outcome| outcome.0 == Status::SUCCESS).count() > 20);
        assert_eq!(full.iter().zip(&fast).position(|(one, other)| one != other), None);
    }
}

/// Starts a large write, and returns the PDU that answers its R2T.
fn ask(rig: &mut Rig, io: Queue, bytes: &[u8]) -> Vec<u8> {
    let mut command = blocks(nvm::WRITE, 0, LARGE);
    (command.cid, command.sgl) = (rig.ticket(io).cid.into(), Sgl::new(Sgl::TRANSPORT, 64 << 10));
    rig.link::<TcpLink>(io).headers.clear();
    rig.link::<TcpLink>(io).capsule(command, &[]);
    rig.until(|rig| !rig.link::<TcpLink>(io).headers.is_empty());
    let link = rig.link::<TcpLink>(io);
    link.h2c_data(&link.headers[0][8..12], flag::LAST, 0, bytes)
}

#[test]
fn a_large_write_goes_straight_to_the_disk_only_if_it_is_whole_and_needs_no_check() {
    for digests in [0, flag::HEADER_DIGEST, flag::DATA_DIGEST] {
        let mut rig = Rig::new(Tcp { digests, ..Tcp::default() });
        let io = rig.host().io;
        rig.disk.set(|it| it.lend = true);
        // The socket's window has to grow before it takes a whole PDU.
        for seed in 0..16 {
            rig.call(io, fua(blocks(nvm::WRITE, 0, LARGE)), Data::Out(noise(seed, LARGE))).ok();
            assert!(rig.disk.durable(0..LARGE) == noise(seed, LARGE));
        }
        assert_eq!(rig.disk.commits() > 0, digests != flag::DATA_DIGEST);

        let pdu = ask(&mut rig, io, &noise(99, LARGE));
        rig.link::<TcpLink>(io).unsent.extend(&pdu[..pdu.len() - 8]);
        rig.settle();
        rig.hang_up(io);
        rig.settle();
        assert!(rig.disk.contents(0..LARGE) == noise(15, LARGE));
    }
}

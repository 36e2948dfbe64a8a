use std::sync::Arc;

use longbus_block::MemoryDisk;
use longbus_target::NamespaceOptions;
use longbus_wire::opcode::nvm;
use longbus_wire::reservation::{action, rtype};
use longbus_wire::{Command, Status};

use crate::{Data, Fabric, Host, Identity, NQN, Queue, Rig, Ticket};
use crate::{blocks, deallocate, reservation};

const BLOCK: usize = 4096;
/// With a queue full of these, most wait for their host whatever a transport can buffer.
const LEN: usize = 512 << 10;
const READS: usize = 31;
/// The namespace of [`with_memory_disk`].
const MEMORY: u32 = 2;

/// A rig that also has a memory disk, full of ones, and two hosts.
fn with_memory_disk(fabric: impl Fabric, groups: usize) -> (Rig, Host, Host) {
    let mut rig = Rig::with_groups(fabric, groups, |options| {
        options.max_transfer_bytes = LEN.try_into().unwrap();
        options.pool_bytes = 512 << 20;
    });
    let disk = Arc::new(MemoryDisk::new(LEN as u64, BLOCK.try_into().unwrap()).unwrap());
    rig.target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
    let slow = rig.host();
    let mut other = rig.host_as(Identity::numbered(2));
    // Queues go to the groups in turn, so this one is not with the first host's.
    other.io = rig.io_queue(other.identity, 2);
    fill(&mut rig, other.io, 1);
    (rig, slow, other)
}

fn whole(opcode: u8) -> Command {
    Command::blocks(opcode, MEMORY, 0, (LEN / BLOCK - 1).try_into().unwrap())
}

fn fill(rig: &mut Rig, queue: Queue, byte: u8) {
    rig.call(queue, whole(nvm::WRITE), Data::Out(vec![byte; LEN])).ok();
}

fn start_slow_reads(rig: &mut Rig, queue: Queue) -> Vec<Ticket> {
    rig.stall(queue, true);
    let reads = (0..READS).map(|_| rig.submit(queue, whole(nvm::READ), Data::In(LEN))).collect();
    rig.settle();
    reads
}

#[track_caller]
fn assert_whole_blocks(data: &[u8]) {
    assert_eq!(data.len(), LEN);
    let mixed = data.chunks(BLOCK).position(|block| block[1..] != block[..BLOCK - 1]);
    assert_eq!(mixed, None, "this block is mixed");
}

/// Lets a stalled host move for one step.
fn trickle(rig: &mut Rig, queue: Queue) {
    rig.stall(queue, false);
    rig.step();
    rig.stall(queue, true);
}

pub fn a_slow_read_gets_whole_blocks_and_holds_up_no_write<F: Fabric>(fabric: impl Fn() -> F) {
    for groups in [1, 2] {
        let (mut rig, slow, other) = with_memory_disk(fabric(), groups);
        let reads = start_slow_reads(&mut rig, slow.io);
        for byte in 2..8 {
            fill(&mut rig, other.io, byte);
            trickle(&mut rig, slow.io);
        }
        rig.result(other.io, whole(nvm::WRITE_ZEROES));
        rig.stall(slow.io, false);
        reads.into_iter().for_each(|read| assert_whole_blocks(&rig.wait(read).ok().data));
    }
}

pub fn a_slow_write_shows_no_part_of_a_block_and_holds_up_nobody<F: Fabric>(
    fabric: impl Fn() -> F,
) {
    for groups in [1, 2] {
        let (mut rig, slow, other) = with_memory_disk(fabric(), groups);
        rig.stall(slow.io, true);
        let write = rig.submit(slow.io, whole(nvm::WRITE), Data::Out(vec![99; LEN]));
        for byte in 2..8 {
            fill(&mut rig, other.io, byte);
            trickle(&mut rig, slow.io);
            assert_whole_blocks(&rig.call(other.io, whole(nvm::READ), Data::In(LEN)).ok().data);
        }
        rig.stall(slow.io, false);
        rig.wait(write).ok();
        assert_whole_blocks(&rig.call(other.io, whole(nvm::READ), Data::In(LEN)).ok().data);
    }
}

pub fn a_fenced_host_s_slow_read_shows_no_later_write<F: Fabric>(fabric: impl Fn() -> F) {
    for groups in [1, 2] {
        let (mut rig, slow, other) = with_memory_disk(fabric(), groups);
        let reads = start_slow_reads(&mut rig, slow.io);
        for (mut command, keys) in [
            reservation(nvm::RESERVATION_REGISTER, action::REGISTER, 0, &[0, 2]),
            reservation(
                nvm::RESERVATION_ACQUIRE,
                action::ACQUIRE,
                rtype::EXCLUSIVE_ACCESS,
                &[2, 0],
            ),
        ] {
            command.nsid.set(MEMORY);
            rig.call(other.io, command, keys).ok();
        }
        fill(&mut rig, other.io, 2);
        rig.stall(slow.io, false);
        let replies: Vec<_> = reads.into_iter().map(|read| rig.wait(read)).collect();
        assert_eq!(replies[0].status(), Status::SUCCESS);
        for reply in replies {
            assert!(!reply.data.contains(&2), "it saw what was written after the fence");
            let is_whole = reply.status().is_success() && reply.data == vec![1; LEN];
            assert!(is_whole || reply.status() == Status::RESERVATION_CONFLICT);
        }
    }
}

pub fn overlapping_operations_reach_the_disk_one_after_another<F: Fabric>(fabric: impl Fn() -> F) {
    let ones = || vec![1; 1024];
    let reads = || {
        [
            (blocks(nvm::READ, 0, 1024), Data::In(1024)),
            (blocks(nvm::COMPARE, 0, 1024), Data::Out(ones())),
            (blocks(nvm::VERIFY, 0, 1024), Data::None),
        ]
    };
    let changes = [
        (blocks(nvm::WRITE, 512, 1024), Data::Out(ones())),
        (blocks(nvm::WRITE, 512, 1024), Data::InCapsule(ones())),
        (blocks(nvm::WRITE_ZEROES, 512, 1024), Data::None),
        deallocate(&[(1, 2)]),
    ];
    let all: Vec<_> = reads().into_iter().chain(changes).enumerate().collect();
    for groups in [1, 2] {
        let mut rig = Rig::with_groups(fabric(), groups, |_| {});
        let host = rig.host();
        let beside = rig.io_queue(host.identity, 2);
        for (one, other) in all.iter().flat_map(|one| all.iter().map(move |other| (one, other))) {
            let ((one, first), (other, second)) = (one.clone(), other.clone());
            rig.disk.set(|it| it.stall = true);
            let first = rig.submit(host.io, first.0, first.1);
            rig.until(|rig| rig.disk.stalled() == 1);
            let second = rig.submit(beside, second.0, second.1);
            let neighbour = rig.start_write(beside, 1536, &[3; 512]);
            let at_once = if one.max(other) < reads().len() { 3 } else { 2 };
            rig.until(|rig| rig.disk.stalled() >= at_once);
            rig.settle();
            assert_eq!(rig.disk.stalled(), at_once, "commands {one} and {other}");
            rig.disk.resume();
            for ticket in [first, second, neighbour] {
                let status = rig.wait(ticket).status();
                assert!(matches!(status, Status::SUCCESS | Status::COMPARE_FAILURE));
            }
        }
    }
}

pub fn a_lent_read_waits_for_a_change_in_the_disk<F: Fabric>(fabric: impl Fn() -> F) {
    for groups in [1, 2] {
        let mut rig = Rig::with_groups(fabric(), groups, |_| {});
        let host = rig.host();
        let beside = rig.io_queue(host.identity, 2);
        rig.read(beside, 0, 512);
        rig.disk.set(|it| it.stall = true);
        let earlier = rig.start_write(host.io, 0, &[1; 512]);
        rig.until(|rig| rig.disk.stalled() == 1);
        rig.disk.set(|it| it.stall = false);
        rig.disk.set(|it| it.lend = true);
        let read = rig.submit(beside, blocks(nvm::READ, 0, 512), Data::In(512));
        rig.settle();
        let later = rig.submit(host.io, blocks(nvm::WRITE, 0, 512), Data::InCapsule(vec![2; 512]));
        rig.settle();
        assert!(!rig.is_answered(read) && !rig.is_answered(later));
        rig.disk.resume();
        assert_eq!(rig.wait(read).ok().data, [1; 512], "each has its turn");
        assert_eq!(rig.wait_pair([earlier, later]), [Status::SUCCESS; 2]);
        assert_eq!(rig.read(beside, 0, 512), [2; 512]);
    }
}

//! The IOPS and bandwidth limits of a namespace.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use longbus_block::NullDisk;
use longbus_conformance::{Data, NQN, Queue, Rig, Ticket, blocks};
use longbus_target::RateLimits;
use longbus_wire::opcode::nvm;

use super::{add_disk, on, rig};

const BYTES: usize = 4096;
const COMMANDS: usize = 24;

fn limits(iops: u64, both: u64, read: u64, write: u64) -> RateLimits {
    let mut limits = RateLimits::default();
    limits.iops = NonZero::new(iops);
    limits.bytes_per_second = NonZero::new(both);
    limits.read_bytes_per_second = NonZero::new(read);
    limits.write_bytes_per_second = NonZero::new(write);
    limits
}

fn submit(rig: &mut Rig, queue: Queue, opcode: u8) -> Ticket {
    let data = if opcode == nvm::READ { Data::In(BYTES) } else { Data::Out(vec![7; BYTES]) };
    rig.submit(queue, blocks(opcode, 0, BYTES), data)
}

/// The virtual time that two hosts, on two poll groups, take for [`COMMANDS`] between them.
fn time_for(limits: RateLimits, opcode: u8) -> Duration {
    let mut rig = rig();
    let queues = [rig.host().io, rig.host().io];
    rig.target.set_limits(NQN, 1, limits).unwrap();
    let start = rig.now();
    let tickets: Vec<_> = (0..COMMANDS).map(|n| submit(&mut rig, queues[n % 2], opcode)).collect();
    while !tickets.iter().all(|&ticket| rig.is_answered(ticket)) {
        assert!(rig.now() - start < Duration::from_secs(20), "they never finished");
        rig.settle();
    }
    tickets.into_iter().for_each(|ticket| drop(rig.wait(ticket).ok()));
    rig.now() - start
}

#[test]
fn each_limit_paces_its_own_commands_across_all_hosts() {
    let ten = 10 * BYTES as u64;
    for (limits, reads, writes) in [
        (limits(0, 0, 0, 0), false, false),
        (limits(10, 0, 0, 0), true, true),
        (limits(0, ten, 0, 0), true, true),
        (limits(0, 0, ten, 0), true, false),
        (limits(0, 0, 0, ten), false, true),
        (limits(1000, ten, 0, 0), true, true),
    ] {
        for (opcode, paced) in [(nvm::READ, reads), (nvm::WRITE, writes)] {
            // At ten a second, the last of 24 starts 2.3 s after the first.
            let expected = if paced { 2290..2600 } else { 0..300 };
            let ms = time_for(limits, opcode).as_millis();
            assert!(expected.contains(&ms), "{limits:?}, opcode {opcode}: {ms} ms");
        }
    }
}

#[test]
fn a_limit_holds_up_no_other_namespace_and_can_be_lifted() {
    let mut rig = rig();
    let other = add_disk(&rig, Arc::new(NullDisk::new(1 << 20, 512).unwrap()));
    let io = rig.host().io;
    rig.target.set_limits(NQN, 1, limits(0, 1, 0, 0)).unwrap();
    rig.read(io, 0, BYTES);
    let held = submit(&mut rig, io, nvm::READ);
    rig.call(io, on(other, blocks(nvm::READ, 0, BYTES)), Data::In(BYTES)).ok();
    rig.advance(Duration::from_secs(2));
    assert!(!rig.is_answered(held));
    rig.target.set_limits(NQN, 1, RateLimits::default()).unwrap();
    rig.wait(held).ok();
}

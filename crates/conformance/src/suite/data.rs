use longbus_block::{Error, OpKind};
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::log::{DiscoveryEntry, GetLogPage, lid};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status, feature, identify, text};

use crate::{DISK_BYTES, Data, Fabric, HOST_NQN, Identity, NQN, Rig};
use crate::{blocks, deallocate, flush, fua, noise};

pub fn every_size_comes_back_as_written<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let io = rig.host().io;
    for (seed, lend) in [(1, false), (2, true)] {
        rig.disk.set(|it| it.lend = lend);
        for len in [512, 4096, 4608, 32 << 10, (32 << 10) + 512, 128 << 10] {
            let (bytes, offset) = (noise(seed + len as u64, len), DISK_BYTES - len);
            rig.write(io, offset, &bytes);
            assert!(rig.disk.contents(offset..DISK_BYTES) == bytes, "{len} bytes written");
            assert!(rig.read(io, offset, len) == bytes, "{len} bytes read");
            rig.call(io, blocks(nvm::COMPARE, offset, len), Data::Out(bytes)).ok();
        }
        rig.call(io, blocks(nvm::WRITE, 512, 4096), Data::InCapsule(noise(seed, 4096))).ok();
        assert_eq!(rig.read(io, 0, 5120), [vec![0; 512], noise(seed, 4096), vec![0; 512]].concat());
    }
}

pub fn a_full_queue_completes_in_any_order<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::with(fabric(), |it| it.pool_bytes = 32 << 20);
    let io = rig.host().io;
    rig.disk.set(|it| it.stall = true);
    let bytes = noise(1, 31 * 8192);
    let writes: Vec<_> =
        bytes.chunks(8192).zip(0..).map(|(part, n)| rig.start_write(io, n * 8192, part)).collect();
    rig.until(|rig| rig.disk.stalled() == 31);
    rig.disk.resume();
    writes.into_iter().for_each(|write| drop(rig.wait(write).ok()));

    rig.disk.set(|it| it.stall = true);
    let read = |n: usize| rig.submit(io, blocks(nvm::READ, n * 8192, 8192), Data::In(8192));
    let reads: Vec<_> = (0..31).map(read).collect();
    rig.until(|rig| rig.disk.stalled() == 31);
    rig.disk.resume();
    assert!(reads.into_iter().flat_map(|read| rig.wait(read).ok().data).eq(bytes));
}

pub fn bad_commands_get_their_status<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let io = rig.host().io;
    let (read, write) = (blocks(nvm::READ, 0, 1024), blocks(nvm::WRITE, 0, 1024));
    let ones = |len| Data::Out(vec![1; len]);
    let on = |nsid| Command::blocks(nvm::READ, nsid, 0, 0);
    let mut fused = write;
    fused.flags |= 1;
    let (trim, ranges) = deallocate(&[(0, 1), (u64::MAX, 2)]);
    let (range, length) = (Status::LBA_OUT_OF_RANGE, Status::DATA_SGL_LENGTH_INVALID);
    let cases = [
        (Command::new(0x7c, 1), Data::None, Status::INVALID_OPCODE),
        (Command::new(0x7d, 1), ones(512), Status::INVALID_OPCODE),
        (on(0), Data::In(512), Status::INVALID_NAMESPACE),
        (on(2), Data::In(512), Status::INVALID_NAMESPACE),
        (on(u32::MAX), Data::In(512), Status::INVALID_NAMESPACE),
        (blocks(nvm::WRITE, DISK_BYTES - 512, 1024), ones(1024), range),
        (blocks(nvm::WRITE_ZEROES, DISK_BYTES, 512), Data::None, range),
        (Command::blocks(nvm::READ, 1, u64::MAX, 0), Data::In(512), range),
        (trim, ranges, range),
        (trim, ones(16), length),
        (read, Data::None, length),
        (read, Data::In(2048), length),
        (write, Data::None, length),
        (write, ones(512), length),
        (write, Data::InCapsule(vec![1; 512]), length),
        (fused, ones(1024), Status::INVALID_FIELD),
        (blocks(nvm::COMPARE, 0, 1024), ones(1024), Status::COMPARE_FAILURE),
    ];
    rig.write(io, 0, &[9; 1024]);
    for (command, data, expected) in cases {
        let reply = rig.call(io, command, data);
        let seen = (reply.status(), reply.completion.do_not_retry());
        assert_eq!(seen, (expected, true), "{command:?}");
    }
    let too_long = rig.call(io, blocks(nvm::READ, 0, 256 << 10), Data::In(256 << 10));
    assert!([Status::INVALID_FIELD, length].contains(&too_long.status()));
    assert_eq!(rig.read(io, 0, 1024), [9; 1024]);
}

pub fn a_command_that_moves_no_data_ignores_any_in_its_capsule<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let io = rig.host().io;
    rig.write(io, 0, &[9; 512]);
    for (opcode, after) in [(nvm::VERIFY, 9), (nvm::FLUSH, 9), (nvm::WRITE_ZEROES, 0)] {
        rig.call(io, blocks(opcode, 0, 512), Data::InCapsule(vec![1; 512])).ok();
        assert_eq!(rig.read(io, 0, 512), [after; 512]);
    }
}

pub fn a_failing_disk_gives_a_status_and_no_data<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::tight(fabric());
    let io = rig.host().io;
    let (read, write) = (blocks(nvm::READ, 0, 512), blocks(nvm::WRITE, 0, 512));
    let (ones, broken) = (|| Data::Out(vec![1; 512]), Error::Os(5));
    for (failure, command, data, expected) in [
        ((OpKind::Write, Error::NoSpace), write, ones(), Status::CAPACITY_EXCEEDED),
        ((OpKind::Write, broken), write, ones(), Status::WRITE_FAULT),
        ((OpKind::Read, broken), read, Data::In(512), Status::UNRECOVERED_READ_ERROR),
        ((OpKind::Flush, broken), fua(write), ones(), Status::WRITE_FAULT),
        ((OpKind::Flush, Error::SyncFailed), flush(), Data::None, Status::WRITE_FAULT),
    ] {
        rig.disk.set(|it| it.fail = Some(failure));
        let reply = rig.call(io, command, data);
        assert_eq!(reply.status(), expected, "{failure:?}");
        assert!(reply.data.iter().all(|&byte| byte == 0));
    }
}

pub fn a_full_backend_is_retried<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let io = rig.host().io;
    rig.disk.set(|it| it.full = true);
    let write = rig.start_write(io, 0, &noise(1, 40_960));
    rig.settle();
    assert!(!rig.is_answered(write));
    rig.disk.resume();
    rig.wait(write).ok();
    assert!(rig.read(io, 0, 40_960) == noise(1, 40_960));
}

pub fn no_host_reads_leftover_bytes<F: Fabric>(fabric: impl Fn() -> F) {
    const LEN: usize = 64 << 10;
    let mut rig = Rig::tight(fabric());
    let (owner, other) = (rig.host(), rig.host());
    for (queue, command) in [
        (other.admin, identify::command(identify::cns::CONTROLLER, 0)),
        (other.admin, identify::command(identify::cns::NAMESPACE, 9)),
        (other.admin, GetLogPage::new(lid::FIRMWARE, 0, LEN as u64).command(0)),
        (other.admin, feature::get(feature::fid::ARBITRATION)),
        (other.admin, Command::new(0xc2, 0)),
        (other.io, blocks(nvm::READ, LEN, LEN)),
    ] {
        // Compare passes through every buffer of this pool.
        rig.write(owner.io, 0, &vec![0xa5; LEN]);
        rig.call(owner.io, blocks(nvm::COMPARE, 0, LEN), Data::Out(vec![0xa5; LEN])).ok();
        assert!(!rig.call(queue, command, Data::In(LEN)).data.contains(&0xa5), "{command:?}");
    }
}

pub fn completions_carry_the_queue_head<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let mut identity = rig.host().identity;
    identity.connect.sqsize.set(3);
    let io = rig.io_queue(identity, 2);
    for head in [2, 3, 0, 1, 2] {
        let completion = rig.call(io, flush(), Data::None).ok().completion;
        assert_eq!((completion.sqid.get(), completion.sqhd.get()), (2, head));
    }
}

pub fn discovery_lists_the_listener<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    let [_header, own, served]: [DiscoveryEntry; 3] = rig.log(admin, lid::DISCOVERY, 0);
    for (entry, nqn) in [(own, DISCOVERY_NQN), (served, NQN)] {
        assert_eq!(text::read(&entry.subnqn), nqn);
        assert_eq!(text::read(&entry.traddr), rig.address.socket.ip().to_string());
        assert_eq!(text::read(&entry.trsvcid), rig.address.socket.port().to_string());
        assert_ne!(entry.trtype, 0);
    }
}

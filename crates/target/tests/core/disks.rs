//! What commands do to disks, and what disks can do to commands.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use longbus_block::{
    Backend, Channel, Error, FileDisk, FileOptions, Info, Io, Op, OpKind, Submitted,
};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, Identity, Model, NQN, Rig, blocks, deallocate, flush, fua, noise};
use longbus_wire::identify::{Namespace, cns};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use crate::{add_disk, keep_alive, on, rig};

#[test]
fn the_disk_gets_new_commands_before_a_long_row_of_completions_is_answered() {
    let mut rig = Rig::with_groups(Tcp::default(), 1, |it| it.pool_bytes = 256 << 20);
    let hosts = [(); 8].map(|()| rig.host().io);
    rig.disk.set(|it| it.stall = true);
    let mut tickets = Vec::new();
    for io in hosts.into_iter().cycle().take(128) {
        tickets.push(rig.submit(io, blocks(nvm::READ, 0, 4096), Data::In(4096)));
    }
    rig.until(|rig| rig.disk.stalled() == 128);
    (0..128).for_each(|_| rig.disk.release(0));
    rig.submit(hosts[0], blocks(nvm::READ, 0, 4096), Data::In(4096));
    rig.until(|rig| rig.disk.stalled() == 1);
    assert_eq!(rig.total(|group| group.requests), 1 + 64);
    rig.until(|rig| tickets.iter().all(|&ticket| rig.is_answered(ticket)));
}

#[test]
fn flush_and_force_unit_access_complete_only_once_the_data_is_durable() {
    let (ones, write) = (vec![1; 512], blocks(nvm::WRITE, 0, 512));
    for (command, data, expected) in [
        (flush(), Data::None, 9),
        (on(Command::ALL_NAMESPACES, flush()), Data::None, 9),
        (fua(write), Data::Out(ones.clone()), 1),
        (fua(write), Data::InCapsule(ones), 1),
        (fua(blocks(nvm::WRITE_ZEROES, 0, 512)), Data::None, 0),
        (fua(blocks(nvm::READ, 0, 512)), Data::In(512), 9),
        (fua(blocks(nvm::COMPARE, 0, 512)), Data::Out(vec![9; 512]), 9),
    ] {
        let mut rig = rig();
        let io = rig.host().io;
        rig.write(io, 0, &[5; 512]);
        rig.result(io, flush());
        rig.write(io, 0, &[9; 512]);
        rig.disk.set(|it| it.stall = true);
        let ticket = rig.submit(io, command, data.clone());
        while rig.disk.durable(0..512) == [5; 512] {
            rig.until(|rig| rig.disk.stalled() == 1);
            assert!(!rig.is_answered(ticket), "{command:?}");
            rig.disk.release(0);
        }
        rig.nudge_disk = true;
        rig.wait(ticket).ok();
        rig.disk.power_cut();
        assert_eq!(rig.disk.contents(0..512), [expected; 512], "{command:?}");

        rig.disk.set(|it| (it.stall, it.fail) = (false, Some((OpKind::Flush, Error::SyncFailed))));
        assert_eq!(rig.call(io, command, data).status(), Status::WRITE_FAULT, "{command:?}");
    }
}

#[test]
fn a_flush_of_all_namespaces_reaches_each() {
    let (mut rig, second) = (rig(), Model::new(512));
    let (io, nsid) = (rig.host().io, add_disk(&rig, second.clone()));
    rig.write(io, 0, &[1; 512]);
    rig.call(io, on(nsid, blocks(nvm::WRITE, 0, 512)), Data::Out(vec![2; 512])).ok();
    rig.result(io, on(Command::ALL_NAMESPACES, flush()));
    assert_eq!([rig.disk.durable(0..512), second.durable(0..512)], [[1; 512], [2; 512]]);
}

#[test]
fn zeroing_and_deallocating_change_only_their_ranges() {
    let mut rig = rig();
    let io = rig.host().io;
    rig.write(io, 0, &[1; 4096]);
    let mut freeing = blocks(nvm::WRITE_ZEROES, 1024, 512);
    freeing.cdw12 |= Command::DEAC;
    rig.result(io, freeing);
    rig.result(io, blocks(nvm::WRITE_ZEROES, 0, 512));
    let (trim, ranges) = deallocate(&[(7, 1), (3, 0), (4, 2)]);
    rig.call(io, trim, ranges).ok();
    let (mut hint, ranges) = deallocate(&[(1, 1)]);
    hint.cdw11.set(1);
    rig.call(io, hint, ranges).ok();
    let expected = [0, 1, 0, 1, 0, 0, 1, 0].map(|byte| [byte; 512]);
    assert_eq!(rig.read(io, 0, 4096), expected.as_flattened());
}

/// A model that, like a block device, takes any byte range and promises no zeros after a discard.
#[derive(Debug)]
pub struct Device(pub Arc<Model>);

impl Backend for Device {
    fn info(&self) -> Info {
        let mut info = self.0.info();
        info.byte_addressable = true;
        info.deallocate_reads_zeros = false;
        info.discard_granularity_bytes = 4096;
        info
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        self.0.clone().open(io)
    }
}

#[test]
fn only_a_hint_becomes_a_discard_and_only_where_no_zeros_are_promised() {
    let (mut rig, model) = (rig(), Model::new(4096));
    let (io, device) = (rig.host().io, add_disk(&rig, Arc::new(Device(model.clone()))));
    for disk in [&rig.disk, &model] {
        disk.set(|it| it.fail = Some((OpKind::Discard, Error::NoSpace)));
    }
    let mut zeroes = blocks(nvm::WRITE_ZEROES, 0, 512);
    zeroes.cdw12 |= Command::DEAC;
    for (nsid, (command, data), discards) in [
        (device, deallocate(&[(0, 1)]), true),
        (device, (zeroes, Data::None), false),
        (1, deallocate(&[(0, 1)]), false),
    ] {
        let status = rig.call(io, on(nsid, command), data).status();
        assert_eq!(status != Status::SUCCESS, discards, "{command:?}");
    }
}

#[test]
fn a_channel_that_splits_a_pending_operation_fails_its_command() {
    #[derive(Debug)]
    struct Splitting(Arc<Model>);
    struct Halves(Box<dyn Channel>);

    impl Backend for Splitting {
        fn info(&self) -> Info {
            self.0.info()
        }

        fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
            Ok(Box::new(Halves(self.0.clone().open(io)?)))
        }
    }

    impl Channel for Halves {
        fn submit(&mut self, io: &mut Io, mut op: Op) -> Submitted {
            if op.kind == OpKind::WriteZeroes {
                op.len_bytes /= 2;
                let middle = op.offset_bytes + op.len_bytes;
                let half = Op::new(op.tag, op.kind, middle, op.len_bytes, Default::default());
                self.0.submit(io, half);
            }
            self.0.submit(io, op)
        }
    }

    let mut rig = rig();
    let model = Model::new(4096);
    let io = rig.host().io;
    let nsid = add_disk(&rig, Arc::new(Splitting(model.clone())));
    model.set(|it| it.stall = true);
    let zeroing = rig.submit(io, on(nsid, blocks(nvm::WRITE_ZEROES, 0, 1024)), Data::None);
    rig.until(|_| model.stalled() == 2);
    model.resume();
    assert_eq!(rig.wait(zeroing).status(), Status::WRITE_FAULT);
    rig.call(io, on(nsid, blocks(nvm::READ, 0, 512)), Data::In(512)).ok();
}

#[test]
fn compare_finds_a_difference_in_any_buffer() {
    const LEN: usize = (64 << 10) + 512;
    let mut rig = rig();
    let io = rig.host().io;
    rig.write(io, 0, &noise(1, LEN));
    for at in [0, (32 << 10) - 1, 32 << 10, LEN - 1] {
        let mut bytes = noise(1, LEN);
        bytes[at] ^= 1;
        let reply = rig.call(io, blocks(nvm::COMPARE, 0, LEN), Data::Out(bytes));
        assert_eq!(reply.status(), Status::COMPARE_FAILURE, "byte {at}");
    }
}

/// A file of noise beside the build, since `/tmp` is often in memory and has no direct I/O.
fn serve_file(rig: &Rig, change: fn(&mut FileOptions)) -> (tempfile::NamedTempFile, u32) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&file, noise(1, 16_384)).unwrap();
    let mut options = FileOptions::default();
    change(&mut options);
    let nsid = add_disk(rig, Arc::new(FileDisk::open(&file, &options).unwrap()));
    (file, nsid)
}

#[test]
fn small_blocks_written_at_once_to_a_direct_file_leave_their_neighbours() {
    let mut rig = rig();
    let (host, (file, nsid)) = (rig.host(), serve_file(&rig, |_| {}));
    assert_eq!(rig.identify::<Namespace>(host.admin, cns::NAMESPACE, nsid).format().lbads, 9);
    let mut expected = noise(1, 16_384);
    let writes = [1, 3, 4, 7, 9].map(|block| {
        expected[block * 512..][..512].fill(7);
        rig.submit(host.io, on(nsid, blocks(nvm::WRITE, block * 512, 512)), Data::Out(vec![7; 512]))
    });
    writes.into_iter().for_each(|write| drop(rig.wait(write).ok()));
    assert!(fs::read(file).unwrap() == expected);
}

#[test]
fn a_read_only_namespace_says_so_and_refuses_every_change() {
    let mut rig = rig();
    let (host, (file, nsid)) = (rig.host(), serve_file(&rig, |it| it.read_only = true));
    assert_eq!(rig.identify::<Namespace>(host.admin, cns::NAMESPACE, nsid).nsattr, 1);
    for (command, data) in [
        (blocks(nvm::WRITE, 0, 512), Data::InCapsule(vec![1; 512])),
        (blocks(nvm::WRITE_ZEROES, 0, 512), Data::None),
        deallocate(&[(0, 1)]),
    ] {
        let status = rig.call(host.io, on(nsid, command), data).status();
        assert_eq!(status, Status::NAMESPACE_WRITE_PROTECTED);
    }
    rig.result(host.io, on(nsid, flush()));
    assert!(fs::read(file).unwrap() == noise(1, 16_384));
}

#[test]
fn a_stalled_disk_holds_up_nothing_else() {
    const LEN: usize = 128 << 10;
    // The stalled commands ask for many times the pool.
    let mut rig = Rig::with(Tcp::default(), |it| it.pool_bytes = 2 << 20);
    let mut identity = Identity::default();
    identity.connect.kato.set(5000);
    let (host, other) = (rig.host_as(identity), add_disk(&rig, Model::new(LEN)));
    rig.disk.set(|it| it.stall = true);
    let mut stuck = Vec::new();
    let queues: Vec<_> = (2..26).map(|qid| rig.io_queue(host.identity, qid)).collect();
    for &queue in queues.iter().cycle().take(48) {
        stuck.push(rig.submit(queue, blocks(nvm::READ, 0, LEN), Data::In(LEN)));
    }
    for &queue in &queues[..10] {
        rig.advance(Duration::from_secs(4));
        rig.result(host.admin, keep_alive());
        rig.identify::<Namespace>(host.admin, cns::NAMESPACE, 1);
        rig.call(queue, on(other, blocks(nvm::READ, 0, LEN)), Data::In(LEN)).ok();
        let spare = add_disk(&rig, Model::new(512));
        rig.control(move |target| target.remove_namespace(NQN, spare)).unwrap();
        assert_eq!(rig.control(|target| target.statistics(Duration::MAX)).unwrap().len(), 2);
    }
    rig.disk.resume();
    stuck.into_iter().for_each(|read| drop(rig.wait(read).ok()));
}

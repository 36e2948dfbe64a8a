//! Changing a namespace while hosts use it.

use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use longbus_block::{Backend, Channel, FileDisk, FileOptions, FileRecord, Info, Io, OpKind};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{DISK_BYTES, Data, Fabric, HOST_NQN, Identity, Model, NQN, Queue, Rig};
use longbus_conformance::{blocks, flush, halves};
use longbus_host::Controller;
use longbus_target::{AbsentDisk, Error, NamespaceOptions, NamespaceStatus, Options, Protection};
use longbus_target::{RateLimits, SubsystemOptions, Target};
use longbus_wire::feature::{self, fid, notice};
use longbus_wire::identify::{self, cns, nidt};
use longbus_wire::log::lid;
use longbus_wire::opcode::nvm;
use longbus_wire::protection::{Format, Guard, Type};
use longbus_wire::{Command, Status};
use rustix::thread::{CpuSet, sched_getaffinity};
use tempfile::NamedTempFile;

use super::OTHER;
use crate::{add_disk, await_event, on, rig, subsystem};

/// Starts to change namespace 1, which keeps its UUID.
pub fn start(
    rig: &Rig,
    disk: Arc<dyn Backend>,
    edit: impl FnOnce(&mut NamespaceOptions),
) -> JoinHandle<Result<(), Error>> {
    let mut options = NamespaceOptions::default();
    options.uuid = Some(status(rig).uuid);
    edit(&mut options);
    rig.start(move |target| target.change_namespace(NQN, 1, disk, &options))
}

pub fn change(rig: &mut Rig, disk: Arc<dyn Backend>, edit: impl FnOnce(&mut NamespaceOptions)) {
    rig.join(start(rig, disk, edit)).unwrap();
}

pub fn status(rig: &Rig) -> NamespaceStatus {
    rig.target.subsystem_status(NQN).unwrap().namespaces.remove(0)
}

pub fn protection() -> Option<Protection> {
    Some(Protection::new(Format::new(Type::One, Guard::Crc16), true))
}

pub fn open(file: &NamedTempFile, read_only: bool) -> Arc<dyn Backend> {
    let mut options = FileOptions::default();
    options.read_only = read_only;
    Arc::new(FileDisk::open(file, &options).unwrap())
}

pub fn empty_file() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(DISK_BYTES as u64).unwrap();
    file
}

/// Steps until a change that has been started holds commands back. The disk must be stalling.
fn await_holding(rig: &mut Rig, io: Queue) {
    rig.until(|rig| {
        let stalled = rig.disk.stalled();
        rig.submit(io, blocks(nvm::READ, 8192, 512), Data::In(512));
        rig.settle();
        let held = rig.disk.stalled() == stalled;
        if !held {
            rig.disk.release(stalled);
        }
        held
    });
}

#[test]
fn the_new_disk_gets_nothing_until_the_old_is_idle_and_flushed_and_that_is_let_go() {
    let mut rig = rig();
    let (first, second, new) = (rig.host(), rig.host(), Model::new(2 * DISK_BYTES));
    rig.disk.set(|it| it.stall = true);
    let early = rig.start_write(first.io, 0, &[1; 512]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let running = start(&rig, new.clone(), |_| {});
    await_holding(&mut rig, second.io);
    let late = rig.start_write(second.io, 0, &[2; 512]);
    rig.settle();
    rig.disk.release(0);
    rig.wait(early).ok();
    rig.until(|rig| rig.disk.stalled() == 1);
    rig.settle();
    assert!(!running.is_finished() && !rig.is_answered(late));
    assert_eq!(new.contents(0..512), [0; 512]);
    rig.disk.resume();
    rig.join(running).unwrap();
    assert_eq!(Arc::strong_count(&rig.disk), 1);
    rig.wait(late).ok();
    assert_eq!((rig.disk.durable(0..512), new.contents(0..512)), (vec![1; 512], vec![2; 512]));
    rig.write(first.io, DISK_BYTES, &[3; 512]);
    let io = status(&rig).io;
    assert_eq!((io.write.commands(), io.errors), (3, 0));
}

#[test]
fn a_fused_pair_that_has_begun_ends_on_the_old_disk() {
    let mut rig = rig();
    let (host, other, [compare, write]) = (rig.host(), rig.host(), halves(0, 512));
    let compare = rig.submit(host.io, compare, Data::InCapsule(vec![0; 512]));
    rig.disk.set(|it| it.stall = true);
    rig.settle();
    let running = start(&rig, Model::new(DISK_BYTES), |_| {});
    await_holding(&mut rig, other.io);
    rig.disk.resume();
    let write = rig.submit(host.io, write, Data::InCapsule(vec![1; 512]));
    assert_eq!(rig.wait_pair([compare, write]), [Status::SUCCESS; 2]);
    rig.join(running).unwrap();
    assert_eq!(rig.disk.durable(0..512), [1; 512]);
}

#[test]
fn rate_limits_stay_and_do_not_hold_a_change_up() {
    let (mut rig, mut limits) = (rig(), RateLimits::default());
    limits.bytes_per_second = NonZero::new(1);
    rig.target.set_limits(NQN, 1, limits).unwrap();
    let (host, new) = (rig.host(), Model::new(DISK_BYTES));
    rig.write(host.io, 0, &[1; 512]);
    let slow = rig.submit(host.io, blocks(nvm::WRITE, 0, 512), Data::InCapsule(vec![2; 512]));
    rig.settle();
    change(&mut rig, new.clone(), |_| {});
    rig.settle();
    assert!(!rig.is_answered(slow) && status(&rig).limits == limits);
    rig.target.set_limits(NQN, 1, RateLimits::default()).unwrap();
    rig.wait(slow).ok();
    assert_eq!(new.contents(0..512), [2; 512]);
}

#[test]
fn what_hosts_would_take_for_another_disk_is_refused() {
    let mut rig = rig();
    let host = rig.host();
    let like = |edit: fn(&mut Info)| {
        let mut info = rig.disk.info();
        edit(&mut info);
        Arc::new(AbsentDisk::new(info))
    };
    type Edit = fn(&mut NamespaceOptions);
    let cases: [(_, Edit, _); 8] = [
        (like(|it| it.size_bytes -= 512), |_| {}, "shrink"),
        (like(|it| it.block_bytes = 4096), |_| {}, "block size"),
        (like(|_| {}), |it| it.uuid = Some(uuid::Uuid::max()), "UUID"),
        (like(|_| {}), |it| it.nguid = Some([0; 16]), "NGUID"),
        (like(|_| {}), |it| it.eui64 = Some([1; 8]), "EUI-64"),
        (like(|_| {}), |it| it.nsid = Some(2), "number"),
        (like(|_| {}), |it| it.ana_group = Some(0), "ANA group"),
        (like(|_| {}), |it| it.protection = protection(), "protection"),
    ];
    for (disk, edit, cause) in cases {
        let error = rig.join(start(&rig, disk, edit)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        rig.write(host.io, 0, &[1; 512]);
    }
}

#[test]
fn a_change_whose_flush_fails_leaves_hosts_on_the_old_disk() {
    let mut rig = rig();
    let host = rig.host();
    rig.write(host.io, 0, &[1; 512]);
    rig.disk.set(|it| it.stall = true);
    let running = start(&rig, Model::new(DISK_BYTES), |_| {});
    rig.until(|rig| rig.disk.stalled() == 1);
    let held = rig.start_write(host.io, 0, &[2; 512]);
    rig.settle();
    rig.disk.set(|it| it.fail = Some((OpKind::Flush, longbus_block::Error::NoSpace)));
    rig.disk.resume();
    assert!(matches!(rig.join(running), Err(Error::Flush { .. })));
    rig.wait(held).ok();
    assert_eq!(rig.disk.contents(0..512), [2; 512]);
}

/// A disk whose sync has failed.
#[derive(Debug)]
struct Faulty(Arc<Model>);

impl Backend for Faulty {
    fn info(&self) -> Info {
        let mut info = self.0.info();
        info.fault = Some(longbus_block::Error::NoSpace);
        info
    }

    fn open(self: Arc<Self>, io: &mut Io) -> std::io::Result<Box<dyn Channel>> {
        self.0.clone().open(io)
    }
}

#[test]
fn a_fault_is_news_and_does_not_keep_its_disk_from_being_replaced() {
    let mut rig = rig();
    let (host, news, disk) = (rig.host(), rig.target.faults(), Model::new(DISK_BYTES));
    change(&mut rig, Arc::new(Faulty(disk.clone())), |_| {});
    disk.set(|it| it.fail = Some((OpKind::Flush, longbus_block::Error::NoSpace)));
    news.try_recv().unwrap_err();
    assert_eq!(rig.status(host.io, flush()), Status::CAPACITY_EXCEEDED);
    news.try_recv().unwrap();
    change(&mut rig, Model::new(DISK_BYTES), |_| {});
    rig.result(host.io, flush());
}

#[test]
fn hosts_are_told_of_what_changes_for_them() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.ana_reporting = true);
    let hosts = [rig.host(), rig.host_as(Identity::new(NQN, OTHER))];
    for host in hosts {
        rig.result(host.admin, feature::set(fid::ASYNC_EVENTS, notice::NAMESPACES_CHANGED));
        rig.result(host.io, flush());
    }
    let told = |rig: &mut Rig| {
        hosts.map(|host| rig.log::<u32>(host.admin, lid::CHANGED_NAMESPACES, 0) == 1)
    };
    let (disk, [host, other]) = (rig.disk.clone(), hosts);
    change(&mut rig, Model::new(DISK_BYTES), |_| {});
    assert_eq!(told(&mut rig), [false, false]);

    change(&mut rig, disk.clone(), |it| it.hosts = Some([HOST_NQN.to_owned()].into()));
    assert_eq!(told(&mut rig), [false, true]);
    assert_eq!(rig.status(other.io, flush()), Status::INVALID_NAMESPACE);

    let admin = rig.host().admin;
    rig.result(admin, feature::set(fid::ASYNC_EVENTS, notice::ANA_CHANGED));
    let event = await_event(&mut rig, admin);
    change(&mut rig, disk, |it| it.ana_group = Some(7));
    rig.wait(event).ok();
    assert_eq!(told(&mut rig), [true, true]);
    assert_eq!(rig.identify::<identify::Namespace>(admin, cns::NAMESPACE, 1).anagrpid.get(), 7);

    let file = empty_file();
    change(&mut rig, open(&file, true), |it| it.ana_group = Some(7));
    assert_eq!(told(&mut rig), [true, true]);
    let write = rig.start_write(host.io, 0, &[1; 512]);
    assert_eq!(rig.wait(write).status(), Status::NAMESPACE_WRITE_PROTECTED);
}

#[test]
fn a_change_makes_a_namespace_reachable_again() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.ana_reporting = true);
    let (host, disk) = (rig.host(), rig.disk.clone());
    rig.control(|target| target.set_reachable(NQN, 1, false)).unwrap();
    assert_eq!(rig.status(host.io, flush()), Status::PATH_INACCESSIBLE);
    change(&mut rig, disk, |_| {});
    rig.result(host.io, flush());
}

#[test]
fn options_are_checked_beforehand_without_a_write() {
    let (file, mut options) = (empty_file(), NamespaceOptions::default());
    options.protection = protection();
    options.check(&open(&file, false)).unwrap();
    assert!(std::fs::read(&file).unwrap() == [0; DISK_BYTES]);
    file.as_file().write_all_at(b"other data", 0).unwrap();
    options.check(&open(&file, false)).unwrap_err();
    options.protection = None;
    let disk = open(&file, false);
    options.check(&disk).unwrap();
    options.reservation_record = Some(Arc::new(FileRecord::new(file.path())));
    assert!(options.check(&disk).unwrap_err().to_string().contains("reservations"));
}

#[test]
fn a_number_that_comes_to_mean_another_disk_must_be_identified_before_it_is_used() {
    let mut rig = rig();
    let (first, second, other) = (rig.host(), rig.host(), Model::new(DISK_BYTES));
    let write = |rig: &mut Rig, io| {
        let ticket = rig.start_write(io, 0, &[1; 512]);
        rig.wait(ticket).status()
    };
    let swap = |rig: &mut Rig, disk: Arc<Model>| {
        rig.control(|target| target.remove_namespace(NQN, 1)).unwrap();
        // Having seen the number unused says nothing of what comes next.
        rig.identify::<identify::Namespace>(first.admin, cns::NAMESPACE, 1);
        assert_eq!(add_disk(rig, disk), 1);
    };
    let own = rig.disk.clone();
    swap(&mut rig, own.clone());
    assert_eq!([first, second].map(|it| write(&mut rig, it.io)), [Status::SUCCESS; 2]);
    for _ in 0..2 {
        swap(&mut rig, other.clone());
        assert_eq!(
            [first, second].map(|it| write(&mut rig, it.io)),
            [Status::INVALID_NAMESPACE; 2]
        );
    }
    rig.result(first.io, on(Command::ALL_NAMESPACES, flush()));
    assert_eq!(write(&mut rig, first.io), Status::INVALID_NAMESPACE);
    assert_eq!(other.contents(0..512), [0; 512]);
    rig.identify::<identify::Namespace>(first.admin, cns::NAMESPACE, 1);
    let statuses = [first, second, rig.host()].map(|it| write(&mut rig, it.io));
    assert_eq!(statuses, [Status::SUCCESS, Status::INVALID_NAMESPACE, Status::SUCCESS]);

    swap(&mut rig, own);
    rig.hand_over();
    let statuses = [first, second].map(|it| write(&mut rig, it.io));
    assert_eq!(statuses, [Status::INVALID_NAMESPACE, Status::SUCCESS]);
}

#[test]
fn namespaces_may_have_no_nguid() {
    let (mut rig, mut options) = (rig(), NamespaceOptions::default());
    options.nguid = Some([0; 16]);
    let host = rig.host();
    for _ in 0..2 {
        let nsid = rig.target.add_namespace(NQN, Model::new(512), &options).unwrap();
        let id: identify::Namespace = rig.identify(host.admin, cns::NAMESPACE, nsid);
        let list: [u8; 26] = rig.identify(host.admin, cns::DESCRIPTORS, nsid);
        assert_eq!(
            (id.nguid, [list[0], list[20], list[25]]),
            ([0; 16], [nidt::UUID, nidt::CSI, 0])
        );
        rig.result(host.io, on(nsid, flush()));
    }
}

/// The file is locked while it is open, so it opens again only if the target has let go of it.
#[test]
fn a_file_is_closed_and_opened_again_under_load_without_an_error() {
    let (mut options, mut any) = (Options::default(), SubsystemOptions::default());
    let allowed = sched_getaffinity(None).unwrap();
    options.cpus =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).cycle().take(2).collect();
    options.spin = Duration::ZERO;
    any.allow_any_host = true;
    let (target, file, plain) =
        (Target::start(&options).unwrap(), empty_file(), NamespaceOptions::default());
    target.add_subsystem(NQN, &any).unwrap();
    let disk = open(&file, false);
    let absent = Arc::new(AbsentDisk::new(disk.info()));
    let mut current = Arc::downgrade(&disk);
    target.add_namespace(NQN, disk, &plain).unwrap();
    let address = Tcp::default().listen(&target);
    target.add_listener(NQN, &address).unwrap();
    let mut host = Controller::connect(&address, NQN, &longbus_host::Options::new()).unwrap();
    let namespace = &host.namespace(1).unwrap();
    let (done, rounds) = (&AtomicBool::new(false), &AtomicU64::new(0));
    thread::scope(|scope| {
        let work = |index: u64| {
            let mut queue = host.io_queue(4).unwrap();
            scope.spawn(move || {
                for value in (0..=u8::MAX).cycle().take_while(|_| !done.load(SeqCst)) {
                    let written = vec![value; 512 << (2 * index)];
                    let mut read = vec![0; written.len()];
                    queue.write(namespace, index * 256, &written).unwrap();
                    queue.read(namespace, index * 256, &mut read).unwrap();
                    assert_eq!(read, written);
                    rounds.fetch_add(1, SeqCst);
                }
            })
        };
        let workers = [0, 1, 2, 3].map(work);
        let changes = scope.spawn(|| {
            for _ in 0..40 {
                target.change_namespace(NQN, 1, absent.clone(), &plain).unwrap();
                assert_eq!(current.strong_count(), 0);
                let disk = open(&file, false);
                current = Arc::downgrade(&disk);
                target.change_namespace(NQN, 1, disk, &plain).unwrap();
                let goal = rounds.load(SeqCst) + 4;
                while rounds.load(SeqCst) < goal && !done.load(SeqCst) {
                    thread::yield_now();
                }
            }
        });
        while !changes.is_finished() && !workers.iter().any(|worker| worker.is_finished()) {
            thread::sleep(Duration::from_millis(1));
        }
        done.store(true, SeqCst);
    });
    let io = target.subsystem_status(NQN).unwrap().namespaces.remove(0).io;
    assert_eq!((io.write.commands(), io.errors), (rounds.load(SeqCst), 0));
}

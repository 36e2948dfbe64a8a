//! A disk that other servers share, without any storage behind it.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use longbus_block::{
    Backend, Change, Channel, Event, Info, Inquiry, Io, Op, Record, Sharing, Submitted, Watcher,
};
use longbus_conformance::rdma::Rdma;
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, HOST_NQN, Identity, NQN, Rig, blocks, deallocate};
use longbus_target::{AbsentDisk, NamespaceOptions, SubsystemOptions};
use longbus_wire::Status;
use longbus_wire::opcode::nvm;
use uuid::Uuid;

/// The first identifier that the disk gives out.
const CLAIMED: u16 = 77;

/// It turns every operation away, as if it waited for the other servers.
#[derive(Clone, Default)]
struct Disk(Arc<Mutex<Vec<Watcher>>>);

impl Disk {
    /// The groups are not polled meanwhile, so they find this before any later command.
    fn abort(&self, host: &str, range: Range<u64>) {
        let host = Uuid::new_v5(&Uuid::NAMESPACE_OID, host.as_bytes()).as_u64_pair().0;
        let inquiry = Arc::new(Inquiry::new(vec![Change { host, range }], true));
        assert!(self.0.lock().unwrap().iter().all(|watcher| watcher(Event::Inquiry(&inquiry))));
        assert_eq!(inquiry.outcome(), None, "a group that has not answered may have a conflict");
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("shared")
    }
}

impl Backend for Disk {
    fn info(&self) -> Info {
        let mut info = Info::new("shared".into(), Uuid::max(), 1 << 20, 512);
        info.volatile_cache = false;
        info
    }

    fn open(self: Arc<Self>, _: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Self::clone(&self)))
    }

    fn sharing(&self) -> Option<Arc<dyn Sharing>> {
        Some(Arc::new(self.clone()))
    }
}

impl Channel for Disk {
    fn submit(&mut self, _: &mut Io, op: Op) -> Submitted {
        Submitted::Full(op)
    }
}

impl Record for Disk {
    fn load(&self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn update(&self, _: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Sharing for Disk {
    fn watch(&self, watcher: Watcher) {
        self.0.lock().unwrap().push(watcher);
    }

    fn take_ids(&self, _: RangeInclusive<u16>, count: usize) -> io::Result<BTreeSet<u16>> {
        Ok((CLAIMED..).take(count).collect())
    }

    fn keep_ids(&self, _: &BTreeSet<u16>) -> io::Result<BTreeSet<u16>> {
        Ok(BTreeSet::new())
    }

    fn leave(&self) {}
}

fn serve(rig: &mut Rig, shared: bool, disk: Arc<dyn Backend>) {
    let mut options = SubsystemOptions::default();
    options.allow_any_host = true;
    options.shared = shared;
    rig.control(|target| target.remove_subsystem(NQN)).unwrap();
    rig.target.add_subsystem(NQN, &options).unwrap();
    rig.target.add_listener(NQN, &rig.address).unwrap();
    rig.target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
}

fn stand_in() -> Arc<dyn Backend> {
    Arc::new(AbsentDisk::shared(Disk::default().info()))
}

fn open_image(rig: &mut Rig) {
    let options = NamespaceOptions::default();
    let disk = Arc::new(Disk::default());
    rig.control(move |target| target.change_namespace(NQN, 1, disk, &options)).unwrap();
}

#[test]
fn hosts_are_asked_to_retry_until_an_identifier_has_been_claimed() {
    let mut rig = Rig::new(Tcp::default());
    serve(&mut rig, true, stand_in());
    let (_, refusal) = rig.connect(Identity::default());
    assert_eq!(refusal.status(), Status::CONNECT_CONTROLLER_BUSY);
    assert!(!refusal.completion.do_not_retry());
    open_image(&mut rig);
    assert_eq!(rig.connect(Identity::default()).1.result(), u64::from(CLAIMED));
}

#[test]
fn a_write_that_waited_unseen_for_a_shared_disk_is_sent_back() {
    let mut rig = Rig::new(Tcp::default());
    serve(&mut rig, false, stand_in());
    let host = rig.host();
    let write = rig.start_write(host.io, 0, &[1; 512]);
    rig.advance(Duration::from_secs(1));
    assert!(!rig.is_answered(write));
    open_image(&mut rig);
    assert_eq!(rig.wait(write).status(), Status::INTERNAL_PATH_ERROR);
}

#[test]
fn an_inquiry_fails_just_the_conflicting_commands_though_they_are_still_unread() {
    for mut rig in [Rig::new(Tcp::default()), Rig::new(Rdma::default())] {
        let disk = Disk::default();
        serve(&mut rig, true, Arc::new(disk.clone()));
        let host = rig.host();
        rig.settle();
        disk.abort("nqn.2026-12.org.example:other", 0..1 << 20);
        disk.abort(HOST_NQN, 4096..8192);
        let write = |at| (blocks(nvm::WRITE, at, 512), Data::InCapsule(vec![1; 512]));
        let trim = |ranges| match deallocate(ranges) {
            (command, Data::Out(bytes)) => (command, Data::InCapsule(bytes)),
            as_it_is => as_it_is,
        };
        let mut submit = |(command, data)| rig.submit(host.io, command, data);
        let zeroes = (blocks(nvm::WRITE_ZEROES, 0, 4608), Data::None);
        let conflicting = [write(7680), zeroes, trim(&[(0, 1), (9, 1)])].map(&mut submit);
        let read = (blocks(nvm::READ, 4096, 512), Data::In(512));
        let others = [write(3584), write(8192), trim(&[(0, 8), (16, 1)]), read].map(&mut submit);
        for ticket in conflicting {
            assert_eq!(rig.wait(ticket).status(), Status::INTERNAL_PATH_ERROR);
        }
        rig.settle();
        assert!(others.iter().all(|&ticket| !rig.is_answered(ticket)));
    }
}

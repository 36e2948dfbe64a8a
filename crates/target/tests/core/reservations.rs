//! Reservations. Hosts 1, 2 and 3 have their numbers for keys. Host 4 is never registered.

mod kept;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use longbus_block::FileRecord;
use longbus_conformance::{Data, Host, Identity, Model, NQN, Rig};
use longbus_conformance::{blocks, deallocate, flush, fua, reservation};
use longbus_target::NamespaceOptions;
use longbus_wire::feature::{self, fid};
use longbus_wire::identify::{Namespace, cns};
use longbus_wire::log::lid;
use longbus_wire::opcode::nvm;
use longbus_wire::reservation::action::*;
use longbus_wire::reservation::{IGNORE_EXISTING_KEY, Notification, PERSIST, STOP_PERSISTING};
use longbus_wire::{Command, Status};
use uuid::Uuid;

use crate::{await_event, on, replace_namespace, rig};

const OK: Status = Status::SUCCESS;
const CONFLICT: Status = Status::RESERVATION_CONFLICT;
const INVALID: Status = Status::INVALID_FIELD;
const VERSION_1: &str = include_str!("reservations-v1.json");

type Change = (Command, Data);

fn register(action: u8, keys: [u64; 2]) -> Change {
    reservation(nvm::RESERVATION_REGISTER, action, 0, &keys)
}

fn acquire(action: u8, rtype: u8, keys: [u64; 2]) -> Change {
    reservation(nvm::RESERVATION_ACQUIRE, action, rtype, &keys)
}

fn release(action: u8, rtype: u8, key: u64) -> Change {
    reservation(nvm::RESERVATION_RELEASE, action, rtype, &[key])
}

fn with(flags: u32, (mut command, data): Change) -> Change {
    command.cdw10 |= flags;
    (command, data)
}

fn report_command(len: u32, extended: u32) -> Command {
    let mut command = Command::new(nvm::RESERVATION_REPORT, 1);
    (command.cdw10, command.cdw11) = ((len / 4 - 1).into(), extended.into());
    command
}

struct Cluster {
    rig: Rig,
    hosts: [Host; 4],
}

impl Cluster {
    fn new(mut rig: Rig) -> Self {
        Self { hosts: [1, 2, 3, 4].map(|number| rig.host_as(Identity::numbered(number))), rig }
    }

    /// Adds the disk again, perhaps under another UUID, and has every host take note.
    fn replace(&mut self, change: impl FnOnce(&mut NamespaceOptions)) {
        replace_namespace(&mut self.rig, change);
        for host in self.hosts {
            self.rig.identify::<Namespace>(host.admin, cns::NAMESPACE, 1);
        }
    }

    fn change(&mut self, host: usize, change: Change) -> Status {
        self.rig.reserve(self.hosts[host - 1].io, change)
    }

    /// Starts afresh, with three registrants and, unless `rtype` is zero, host 1 holding.
    fn hold(&mut self, rtype: u8) {
        assert_eq!(self.change(1, with(IGNORE_EXISTING_KEY, register(REPLACE, [0, 1]))), OK);
        assert_eq!(self.change(1, release(CLEAR, 0, 1)), OK);
        (1..=3).for_each(|n| assert_eq!(self.change(n, register(REGISTER, [0, n as u64])), OK));
        assert!(rtype == 0 || self.change(1, acquire(ACQUIRE, rtype, [1, 0])) == OK);
        self.notices();
    }

    fn report(&mut self) -> Vec<u8> {
        self.rig.call(self.hosts[3].io, report_command(512, 1), Data::In(512)).ok().data
    }

    /// The type, and each registrant's key with a star if it holds.
    fn state(&mut self) -> String {
        let report = self.report();
        let entries = report[64..].chunks(64).take(report[5].into());
        let keys = entries.map(|it| format!(" {}{}", it[8], if it[2] == 1 { "*" } else { "" }));
        format!("{}:{}", report[4], keys.collect::<String>())
    }

    /// The kind of each registrant's last notification, reading all that there are.
    fn notices(&mut self) -> [u8; 3] {
        [0, 1, 2].map(|host| {
            std::iter::repeat_with(|| self.notification(host).kind)
                .take_while(|&kind| kind != 0)
                .last()
                .unwrap_or(0)
        })
    }

    fn notification(&mut self, index: usize) -> Notification {
        self.rig.log(self.hosts[index].admin, lid::RESERVATION_NOTIFICATION, 0)
    }

    /// Whether a host may read and write, which every command of each class must agree on.
    fn access(&mut self, host: usize) -> &'static str {
        let (io, zeros) = (self.hosts[host - 1].io, || Data::InCapsule(vec![0; 512]));
        let mut may = |(command, data): Change| match self.rig.call(io, command, data).status() {
            OK => true,
            status => {
                assert_eq!(status, CONFLICT);
                false
            }
        };
        let one = |opcode| blocks(opcode, 0, 512);
        let reads = [(one(nvm::READ), Data::In(512)), (one(nvm::COMPARE), zeros())].map(&mut may);
        let (write, zero) = ((one(nvm::WRITE), zeros()), (one(nvm::WRITE_ZEROES), Data::None));
        let writes = [write, zero, (flush(), Data::None), deallocate(&[(0, 1)])].map(&mut may);
        let pair = self.rig.start_pair(io, 0, zeros(), zeros());
        match (reads, writes, self.rig.wait_pair(pair).contains(&CONFLICT)) {
            ([true, true], [true, true, true, true], false) => "rw",
            ([true, true], [false, false, false, false], true) => "r",
            ([false, false], [false, false, false, false], true) => "",
            mixed => panic!("{mixed:?}"),
        }
    }
}

#[test]
fn each_type_admits_whom_it_should() {
    let mut cluster = Cluster::new(rig());
    // The holder, a registrant and a stranger.
    for (rtype, expected) in [
        (1, ["rw", "r", "r"]),
        (2, ["rw", "", ""]),
        (3, ["rw", "rw", "r"]),
        (4, ["rw", "rw", ""]),
        (5, ["rw", "rw", "r"]),
        (6, ["rw", "rw", ""]),
        (0, ["rw", "rw", "rw"]),
    ] {
        cluster.hold(rtype);
        assert_eq!([1, 2, 4].map(|host| cluster.access(host)), expected, "type {rtype}");
    }
}

#[test]
fn each_action_has_its_effect_and_its_notifications() {
    let mut cluster = Cluster::new(rig());
    let ignoring = |change| with(IGNORE_EXISTING_KEY, change);
    // The type that host 1 holds, who acts, and how; then the state, the step of the generation,
    // and the notifications.
    let cases = [
        (0, 4, register(REGISTER, [0, 9]), "0: 1 2 3 9", 1, [0; 3]),
        (0, 2, register(REGISTER, [0, 2]), "0: 1 2 3", 1, [0; 3]),
        (1, 1, register(REPLACE, [1, 9]), "1: 9* 2 3", 1, [0; 3]),
        (1, 2, ignoring(register(REPLACE, [7, 9])), "1: 1* 9 3", 1, [0; 3]),
        (1, 2, ignoring(register(UNREGISTER, [7, 0])), "1: 1* 3", 1, [0; 3]),
        (2, 1, register(UNREGISTER, [1, 0]), "0: 2 3", 1, [0; 3]),
        (3, 1, register(UNREGISTER, [1, 0]), "0: 2 3", 1, [0, 2, 2]),
        (5, 1, register(UNREGISTER, [1, 0]), "5: 2* 3*", 1, [0; 3]),
        (0, 2, acquire(ACQUIRE, 4, [2, 0]), "4: 1 2* 3", 0, [0; 3]),
        (1, 1, acquire(ACQUIRE, 1, [1, 0]), "1: 1* 2 3", 0, [0; 3]),
        (6, 2, acquire(ACQUIRE, 6, [2, 0]), "6: 1* 2* 3*", 0, [0; 3]),
        (1, 1, release(RELEASE, 1, 1), "0: 1 2 3", 0, [0; 3]),
        (1, 2, release(RELEASE, 1, 2), "1: 1* 2 3", 0, [0; 3]),
        (4, 1, release(RELEASE, 4, 1), "0: 1 2 3", 0, [0, 2, 2]),
        (5, 3, release(RELEASE, 5, 3), "0: 1 2 3", 0, [2, 2, 0]),
        (2, 2, release(CLEAR, 0, 2), "0:", 1, [3, 0, 3]),
        (1, 2, acquire(PREEMPT, 1, [2, 1]), "1: 2* 3", 1, [1, 0, 0]),
        (1, 2, acquire(PREEMPT_AND_ABORT, 2, [2, 1]), "2: 2* 3", 1, [1, 0, 2]),
        (1, 1, acquire(PREEMPT, 3, [1, 1]), "3: 1* 2 3", 1, [0, 2, 2]),
        (1, 2, acquire(PREEMPT, 2, [2, 3]), "1: 1* 2", 1, [0, 0, 1]),
        (1, 2, acquire(PREEMPT, 2, [2, 2]), "1: 1* 3", 1, [0; 3]),
        (0, 2, acquire(PREEMPT, 2, [2, 3]), "0: 1 2", 1, [0, 0, 1]),
        (5, 2, acquire(PREEMPT, 1, [2, 1]), "5: 2* 3*", 1, [1, 0, 0]),
        (6, 2, acquire(PREEMPT, 1, [2, 0]), "1: 2*", 1, [1, 0, 1]),
    ];
    for (case, (rtype, host, change, state, step, notices)) in cases.into_iter().enumerate() {
        cluster.hold(rtype);
        let generation = cluster.report()[0];
        assert_eq!(cluster.change(host, change), OK, "case {case}");
        let seen = (cluster.state(), cluster.report()[0] - generation, cluster.notices());
        assert_eq!(seen, (state.to_owned(), step, notices), "case {case}");
    }
}

#[test]
fn a_refused_action_changes_nothing() {
    let mut cluster = Cluster::new(rig());
    cluster.hold(1);
    let (before, short) = (cluster.report(), reservation(nvm::RESERVATION_ACQUIRE, 0, 1, &[1]));
    let cases = [
        (2, register(REGISTER, [2, 9]), CONFLICT),
        (2, register(REPLACE, [7, 9]), CONFLICT),
        (2, register(UNREGISTER, [7, 0]), CONFLICT),
        (4, register(REPLACE, [0, 9]), CONFLICT),
        (4, with(IGNORE_EXISTING_KEY, register(UNREGISTER, [0, 0])), CONFLICT),
        (4, acquire(PREEMPT, 1, [0, 1]), CONFLICT),
        (4, release(CLEAR, 0, 0), CONFLICT),
        (2, acquire(ACQUIRE, 1, [2, 0]), CONFLICT),
        (1, acquire(ACQUIRE, 2, [1, 0]), CONFLICT),
        (2, acquire(PREEMPT, 1, [7, 1]), CONFLICT),
        (2, acquire(PREEMPT, 1, [2, 9]), CONFLICT),
        (1, release(RELEASE, 1, 7), CONFLICT),
        (2, acquire(PREEMPT, 1, [2, 0]), INVALID),
        (2, acquire(PREEMPT, 7, [2, 1]), INVALID),
        (1, acquire(ACQUIRE, 0, [1, 0]), INVALID),
        (1, release(RELEASE, 2, 1), INVALID),
        (1, register(3, [1, 1]), INVALID),
        (1, acquire(3, 1, [1, 1]), INVALID),
        (1, release(2, 1, 1), INVALID),
        (1, with(IGNORE_EXISTING_KEY, release(CLEAR, 0, 1)), INVALID),
        (1, with(1 << 30, register(REGISTER, [0, 1])), INVALID),
        (1, with(PERSIST, register(REGISTER, [0, 1])), INVALID),
        (1, short, Status::DATA_SGL_LENGTH_INVALID),
        (1, (report_command(64, 0), Data::In(64)), Status::HOST_ID_INCONSISTENT_FORMAT),
        (1, (report_command(64, 1), Data::In(128)), Status::DATA_SGL_LENGTH_INVALID),
    ];
    for (case, (host, change, expected)) in cases.into_iter().enumerate() {
        assert_eq!(cluster.change(host, change), expected, "case {case}");
    }
    let nameless = cluster.rig.host_as(Identity::numbered(0)).io;
    let status = cluster.rig.reserve(nameless, register(REGISTER, [0, 9]));
    assert_eq!(status, Status::COMMAND_SEQUENCE_ERROR);
    assert_eq!((cluster.report(), cluster.notices()), (before, [0; 3]));
}

#[test]
fn a_reservation_belongs_to_the_host_and_outlasts_its_controllers() {
    let mut cluster = Cluster::new(rig());
    cluster.hold(2);
    let entry = cluster.report()[64..96].to_vec();
    let id = cluster.hosts[0].identity.data.cntlid.to_bytes();
    assert_eq!(entry, [&id[..], &[1, 0, 0, 0, 0, 0], &1_u64.to_le_bytes(), &[1; 16]].concat());
    cluster.rig.hang_up(cluster.hosts[0].admin);
    cluster.rig.until(|rig| rig.total(|group| group.queues) == 6);
    assert_eq!((&cluster.report()[64..67], cluster.access(2)), (&[0xff, 0xff, 1][..], ""));
    cluster.hosts[0] = cluster.rig.host_as(Identity::numbered(1));
    assert_eq!(cluster.access(1), "rw");
}

#[test]
fn notifications_are_announced_counted_and_masked() {
    let mut cluster = Cluster::new(rig());
    cluster.hold(0);
    let cycle = |cluster: &mut Cluster| {
        assert_eq!(cluster.change(1, acquire(ACQUIRE, 3, [1, 0])), OK);
        assert_eq!(cluster.change(1, release(RELEASE, 3, 1)), OK);
    };
    let (mask, masked) = (fid::RESERVATION_NOTIFICATION_MASK, cluster.hosts[2].admin);
    cluster.rig.result(masked, on(u32::MAX, feature::set(mask, 1 << 2)));
    assert_eq!(cluster.rig.result(masked, on(1, feature::get(mask))), 1 << 2);
    assert_eq!(cluster.rig.status(masked, on(2, feature::set(mask, 0))), INVALID);
    let [event, quiet] = [1, 2].map(|it| await_event(&mut cluster.rig, cluster.hosts[it].admin));
    (0..257).for_each(|_| cycle(&mut cluster));
    assert_eq!(cluster.rig.wait(event).ok().result(), 0x80_00_06);
    assert_eq!((cluster.rig.is_answered(quiet), cluster.notification(2).kind), (false, 0));

    let all: Vec<_> = (0..256).map(|_| cluster.notification(1)).collect();
    let seen = [0, 253, 254, 255].map(|at| (all[at].count.get(), all[at].available));
    assert_eq!((seen, all[0].nsid.get()), ([(1, 254), (254, 1), (257, 0), (0, 0)], 1));
    assert_eq!(cluster.change(1, acquire(PREEMPT, 1, [1, 3])), OK);
    cluster.rig.wait(quiet).ok();
}

#[test]
fn a_write_that_landed_before_the_fence_succeeds_and_is_durable() {
    let mut cluster = Cluster::new(rig());
    cluster.hold(0);
    let Cluster { rig, hosts } = &mut cluster;
    rig.disk.set(|it| it.stall = true);
    let write = rig.submit(hosts[1].io, fua(blocks(nvm::WRITE, 0, 512)), Data::Out(vec![1; 512]));
    let pair = rig.start_pair(hosts[1].io, 512, Data::Out(vec![0; 512]), Data::Out(vec![1; 512]));
    rig.until(|rig| rig.disk.stalled() == 2);
    rig.disk.set(|it| it.stall = false);
    let (command, keys) = acquire(ACQUIRE, 1, [1, 0]);
    let fence = rig.submit(hosts[0].io, command, keys);
    rig.until(|rig| rig.status(hosts[1].io, blocks(nvm::WRITE_ZEROES, 4096, 512)) == CONFLICT);
    assert_eq!(cluster.state(), "0: 1 2 3", "it shows before it holds");
    let rig = &mut cluster.rig;
    rig.disk.resume();
    rig.wait(fence).ok();
    assert_eq!((rig.wait(write).status(), rig.wait_pair(pair)), (OK, [CONFLICT; 2]));
    assert_eq!((rig.disk.durable(0..512), rig.disk.contents(512..513)), (vec![1; 512], vec![0]));
}

fn kept_in(path: &Path, uuid: u128) -> impl FnOnce(&mut NamespaceOptions) {
    move |options| {
        options.reservation_record = Some(Arc::new(FileRecord::new(path)));
        options.uuid = Some(Uuid::from_u128(uuid));
    }
}

#[test]
fn they_persist_if_a_host_asks() {
    let (folder, mut cluster) = (tempfile::tempdir().unwrap(), Cluster::new(rig()));
    let (path, admin) = (folder.path().join("kept"), cluster.hosts[0].admin);
    let feature = fid::RESERVATION_PERSISTENCE;
    let (get, set) = (on(1, feature::get(feature)), |value| on(1, feature::set(feature, value)));
    let rescap = |rig: &mut Rig| rig.identify::<Namespace>(admin, cns::NAMESPACE, 1).rescap;
    assert_eq!((rescap(&mut cluster.rig), cluster.rig.status(admin, set(1))), (0xfe, INVALID));
    cluster.replace(kept_in(&path, 7));
    assert_eq!(rescap(&mut cluster.rig), 0xff);
    let asking = |flags| with(flags, register(REGISTER, [0, 1]));
    for (way, persist) in [(0, false), (1, true), (2, false), (3, true), (3, false)] {
        cluster.hold(1);
        match way {
            0 => {}
            1 => assert_eq!(cluster.change(1, asking(PERSIST)), OK),
            2 => assert_eq!(cluster.change(1, asking(STOP_PERSISTING)), OK),
            _ => assert_eq!(cluster.rig.status(admin, set(persist.into())), OK),
        }
        let stated = (cluster.rig.result(admin, get), cluster.report()[9]);
        assert_eq!(stated, (persist.into(), persist.into()));
        cluster.replace(kept_in(&path, 7));
        assert_eq!(cluster.state(), if persist { "1: 1* 2 3" } else { "0:" }, "way {way}");
    }
    drop(folder);
    assert_eq!(cluster.change(1, asking(PERSIST)), Status::INTERNAL_ERROR);
    assert_eq!(cluster.state(), "0:", "what was not stored is in force");
}

#[test]
fn version_1_of_the_file_is_written_and_read() {
    let (folder, mut cluster) = (tempfile::tempdir().unwrap(), Cluster::new(rig()));
    let path = folder.path().join("kept");
    cluster.replace(kept_in(&path, 7));
    cluster.change(1, with(PERSIST, register(REGISTER, [0, 1])));
    cluster.change(2, register(REGISTER, [0, 2]));
    cluster.change(1, acquire(ACQUIRE, 2, [1, 0]));
    assert_eq!(fs::read_to_string(&path).unwrap(), VERSION_1.trim_end());

    fs::write(&path, VERSION_1).unwrap();
    for (uuid, state, access) in [(8, "0:", "rw"), (7, "2: 1* 2", "")] {
        cluster.replace(kept_in(&path, uuid));
        assert_eq!((&*cluster.state(), cluster.access(2)), (state, access));
    }
    for unusable in [&VERSION_1.replace("\"version\": 1", "\"version\": 2"), &VERSION_1[..99]] {
        fs::write(&path, unusable).unwrap();
        let mut options = NamespaceOptions::default();
        kept_in(&path, 9)(&mut options);
        assert!(cluster.rig.target.add_namespace(NQN, Model::new(512), &options).is_err());
    }
}

#[test]
fn a_namespace_can_do_without() {
    let mut rig = rig();
    replace_namespace(&mut rig, |it| it.disable_reservations = true);
    let host = rig.host();
    assert_eq!(rig.identify::<Namespace>(host.admin, cns::NAMESPACE, 1).rescap, 0);
    assert_eq!(rig.reserve(host.io, register(REGISTER, [0, 1])), Status::INVALID_OPCODE);
    assert_eq!(rig.status(host.admin, on(1, feature::get(fid::RESERVATION_PERSISTENCE))), INVALID);
}

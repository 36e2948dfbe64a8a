//! Work that must not grow with the number of subsystems.

use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use longbus_conformance::{Data, HOST_NQN, Identity, Model, NQN, Rig};
use longbus_target::{NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::log::{DiscoveryEntry, GetLogPage, lid};
use longbus_wire::zerocopy::FromBytes;
use longbus_wire::{Status, text};

use crate::{add_disk, rig};

const TIMEOUT: Duration = Duration::from_secs(60);

fn name(number: usize) -> String {
    format!("nqn.2026-12.org.example:many-{number:04}")
}

fn add_subsystem(target: &Target, number: usize) {
    let mut open = SubsystemOptions::default();
    open.allow_any_host = true;
    target.add_subsystem(&name(number), &open).unwrap();
}

#[test]
fn a_long_discovery_log_reads_the_same_in_any_pieces_and_follows_changes() {
    const COUNT: usize = 200;
    const LOG_BYTES: usize = (COUNT + 4) * 1024;
    let mut rig = rig();
    for number in 0..COUNT {
        add_subsystem(&rig.target, number);
        rig.target.add_listener(&name(number), &rig.address).unwrap();
    }
    rig.target.add_referral(&"tcp://127.0.0.9:4420".parse().unwrap(), "nqn.referred").unwrap();
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    let piece = |rig: &mut Rig, offset: usize, len: usize| {
        let command = GetLogPage::new(lid::DISCOVERY, offset as u64, len as u64).command(0);
        rig.call(admin, command, Data::In(len))
    };
    let [log, odd] = [4096, 30_004].map(|len| {
        let pieces = (0..LOG_BYTES).step_by(len).map(|at| piece(&mut rig, at, len).ok().data);
        pieces.flatten().take(LOG_BYTES).collect::<Vec<_>>()
    });
    assert!(log == odd);
    let nqn =
        |bytes| text::read(&DiscoveryEntry::read_from_bytes(bytes).unwrap().subnqn).to_string();
    let expected = [DISCOVERY_NQN.into(), NQN.into()].into_iter().chain((0..COUNT).map(name));
    assert!(log[1024..].chunks(1024).map(nqn).eq(expected.chain(["nqn.referred".into()])));
    assert_eq!(piece(&mut rig, LOG_BYTES, 4).ok().data, [0; 4]);
    assert_eq!(piece(&mut rig, LOG_BYTES + 4, 4).status(), Status::INVALID_FIELD);

    let [generation, count] = rig.log::<[u64; 2]>(admin, lid::DISCOVERY, 0);
    rig.control(|target| target.remove_subsystem(&name(7))).unwrap();
    assert_eq!(rig.log::<[u64; 2]>(admin, lid::DISCOVERY, 0), [generation + 1, count - 1]);
}

#[test]
fn a_pause_carries_only_what_has_changed_since_it_was_saved_ahead() {
    let mut rig = rig();
    let idle = Model::new(512);
    let set_up = |target: &Target| {
        for number in 0..300 {
            add_subsystem(target, number);
            target
                .add_namespace(&name(number), idle.clone(), &NamespaceOptions::default())
                .unwrap();
        }
    };
    set_up(&rig.target);
    let quiet = Model::new(512);
    let mut flush = longbus_conformance::flush();
    flush.nsid.set(add_disk(&rig, quiet.clone()));
    let host = rig.host();
    rig.write(host.io, 0, &[1; 512]);
    rig.call(host.io, flush, Data::None).ok();
    let (early, ahead) = rig.target.save_ahead().unwrap();
    rig.write(host.io, 0, &[2; 1024]);
    // Without connections, the new target needs no port.
    rig.hang_up(host.io);
    rig.hang_up(host.admin);
    rig.until(|rig| rig.total(|group| group.queues) == 0);
    let late = rig.control(move |target| {
        target.pause(TIMEOUT).and_then(|()| target.save_since(&ahead, TIMEOUT)).unwrap()
    });
    rig.target.resume();
    assert!(early.bytes.len() > 30_000 && late.bytes.len() < 2000, "{}", late.bytes.len());

    let (new, mut groups) = Target::manual(&Options::default(), NonZero::<usize>::MIN).unwrap();
    set_up(&new);
    new.add_subsystem(NQN, &SubsystemOptions::default()).unwrap();
    for disk in [rig.disk.clone(), quiet] {
        new.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
    }
    thread::scope(|scope| {
        let restoring = scope.spawn(|| {
            new.pause(TIMEOUT).unwrap();
            [early, late].into_iter().for_each(|parcel| new.restore(parcel).unwrap());
        });
        while !restoring.is_finished() {
            groups[0].poll(Instant::now());
            thread::yield_now();
        }
    });
    let [old, new] = [&*rig.target, &new].map(|target| {
        let status = target.subsystem_status(NQN).unwrap();
        (Vec::from_iter(status.namespaces.into_iter().map(|one| one.io)), status.host_io)
    });
    assert_eq!((new.0[0].write.bytes, new.0[1].other.commands()), (1536, 1));
    assert_eq!(old, new);
}

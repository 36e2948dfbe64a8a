//! Stopping while a disk does not answer.

use std::sync::Arc;
use std::time::Duration;

use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, Model, Rig, blocks};
use longbus_target::Error;
use longbus_wire::opcode::nvm;

use crate::{add_disk, rig};

/// Adds a disk that has an unflushed write.
fn written_disk(rig: &mut Rig) -> Arc<Model> {
    let disk = Model::new(4096);
    let mut write = blocks(nvm::WRITE, 0, 512);
    write.nsid.set(add_disk(rig, disk.clone()));
    let host = rig.host();
    rig.call(host.io, write, Data::InCapsule(vec![7; 512])).ok();
    assert_eq!(disk.durable(0..512), [0; 512]);
    disk
}

#[test]
fn a_stuck_command_delays_no_other_disks_flush_and_is_flushed_once_it_ends() {
    let mut rig = rig();
    let healthy = written_disk(&mut rig);
    let host = rig.host();
    rig.disk.set(|it| it.stall = true);
    rig.start_write(host.io, 0, &[9; 512]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let stopping = rig.start(|target| target.shutdown());
    rig.until(|_| healthy.durable(0..512) == [7; 512]);
    assert!(!stopping.is_finished());
    // The early flush ends before the write, and so does not cover it.
    rig.disk.resume();
    rig.join(stopping).unwrap();
    assert_eq!(rig.disk.durable(0..512), [9; 512]);
}

#[test]
fn disks_are_flushed_side_by_side() {
    let mut rig = rig();
    let disks = [(); 20].map(|()| written_disk(&mut rig));
    disks.iter().for_each(|disk| disk.set(|it| it.stall = true));
    let stopping = rig.start(|target| target.shutdown());
    rig.until(|_| disks.iter().all(|disk| disk.stalled() == 1));
    disks.iter().for_each(|disk| disk.resume());
    rig.join(stopping).unwrap();
    assert!(disks.iter().all(|disk| disk.durable(0..512) == [7; 512]));
}

#[test]
fn what_never_ends_is_named_at_the_deadline() {
    for has_command in [false, true] {
        let timeout = Duration::from_millis(500);
        let mut rig = Rig::with(Tcp::default(), |it| it.shutdown_timeout = timeout);
        let host = rig.host();
        rig.disk.set(|it| it.stall = true);
        if has_command {
            rig.start_write(host.io, 0, &[9; 512]);
            rig.until(|rig| rig.disk.stalled() == 1);
        }
        let error = rig.control(|target| target.shutdown()).unwrap_err();
        let is_named =
            matches!(&error, Error::Unfinished { left, .. } if left.contains("\"model\""));
        assert!(is_named, "{error}");
    }
}

//! The threads that disks share. The counts are for the whole process, so there is one test here.

#[expect(dead_code, reason = "it has more than this test needs")]
#[path = "disks/rig.rs"]
mod rig;

use std::{fs, thread};

use longbus_block::{Channel, Op, OpKind, Submitted};
use longbus_memory::Buffers;
use rig::{Rig, create, open, worker_threads};
use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};
use tempfile::TempDir;

const FILES: usize = 400;

fn flush() -> Op {
    Op::new(0, OpKind::Flush, 0, 0, Buffers::new())
}

/// Writes to all the files at once, and then flushes them.
fn write_to_each(rig: &mut Rig, channels: &mut [Box<dyn Channel>], byte: u8) {
    for kind in [OpKind::Write, OpKind::Flush] {
        for channel in &mut *channels {
            let op = if kind == OpKind::Write { rig.op(kind, 0, &[byte; 4096]) } else { flush() };
            assert!(matches!(channel.submit(&mut rig.io, op), Submitted::Pending));
        }
        rig.wait_for(channels.len());
        assert!(rig.done.drain(..).all(|done| done.result.is_ok()));
    }
}

#[test]
fn threads_are_few_and_a_limit_on_tasks_loses_nothing() {
    let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths: Vec<_> = (0..FILES).map(|index| directory.path().join(index.to_string())).collect();
    let open_new = |(index, path): (usize, &std::path::PathBuf)| {
        create(path, 8192);
        open(path, ["", "cached"][index % 2]).unwrap()
    };
    let disks: Vec<_> = paths.iter().enumerate().map(open_new).collect();
    let usual = getrlimit(Resource::Nproc);
    let no_tasks = Rlimit { current: Some(0), ..usual };

    let job = thread::spawn(move || {
        // The limit does not bind root. This changes only this thread, and those that it starts.
        if rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
        }
        let mut rig = Rig::new(&disks[0]);
        let mut channels: Vec<_> =
            disks.iter().map(|disk| disk.clone().open(&mut rig.io).unwrap()).collect();

        setrlimit(Resource::Nproc, no_tasks).unwrap();
        assert!(rig.start(flush()).is_some(), "it is turned away, and does not fail");
        // A write to a hole cannot be done without waiting, which a ring finds out only later.
        let write = rig.op(OpKind::Write, 4096, &[9; 4096]);
        let mut refused = rig.start(write);
        rig.wait_for(0);
        assert_eq!(worker_threads(), 0);
        setrlimit(Resource::Nproc, usual).unwrap();
        while let Some(op) = refused {
            refused = rig.start(op);
        }
        rig.wait_for(1);
        assert_eq!(rig.done.pop().unwrap().result, Ok(()));
        while rig.start(flush()).is_some() {}
        rig.wait_for(1);
        rig.done.clear();

        setrlimit(Resource::Nproc, no_tasks).unwrap();
        write_to_each(&mut rig, &mut channels, 1);
        assert!(worker_threads() <= 3);

        setrlimit(Resource::Nproc, usual).unwrap();
        write_to_each(&mut rig, &mut channels, 2);
        assert!(worker_threads() <= 66, "{} threads", worker_threads());
    });
    job.join().unwrap();
    assert!(paths.iter().all(|path| fs::read(path).unwrap()[..4096] == [2; 4096]));
    assert_eq!(fs::read(&paths[0]).unwrap()[4096..], [9; 4096]);
}

//! What a stalled disk, a locked file or a great many files cost the others.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use longbus_block::{Backend, Channel, Op, OpKind, Submitted};
use longbus_memory::Buffers;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rig::{MIB, Rig, create, open, worker_threads};
use crate::root::{Mount, Undo, attach, run};
use crate::{IN_MEMORY, ON_DISK, image};

/// What one file system may hold, and the one that is kept spare.
const MOST_THREADS: usize = 65 + 1;

fn freeze(mount: &Mount) -> Undo {
    run("fsfreeze --freeze", &[&mount.0.1]);
    Undo("fsfreeze --unfreeze", mount.0.1.clone())
}

/// Opens new files, direct and cached in turn.
fn open_many(rig: &mut Rig, folder: &Path, count: usize) -> Vec<Box<dyn Channel>> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let open_one = |index: usize| {
        let path = folder.join(index.to_string());
        create(&path, MIB);
        open(&path, ["", "cached"][index % 2]).unwrap().open(&mut rig.io).unwrap()
    };
    (0..count).map(open_one).collect()
}

fn submit(rig: &mut Rig, channel: &mut Box<dyn Channel>, kind: OpKind, offset: u64) {
    let op = match kind {
        OpKind::Write => rig.op(kind, offset, &[1; 4096]),
        OpKind::Flush => Op::new(0, kind, 0, 0, Buffers::new()),
        _ => Op::new(0, kind, offset, 4096, Buffers::new()),
    };
    assert!(matches!(channel.submit(&mut rig.io, op), Submitted::Pending));
}

fn finish(rig: &mut Rig, count: usize) {
    rig.wait_for(count);
    for mut done in rig.done.drain(..) {
        assert_eq!(done.result, Ok(()));
        rig.cache.give(&mut done.op.data);
    }
}

fn check_is_served(rig: &mut Rig, disk: Arc<dyn Backend>) {
    rig.channel = disk.open(&mut rig.io).unwrap();
    rig.write(0, &[2; 8192]).and_then(|()| rig.flush()).unwrap();
    rig.order(OpKind::Deallocate, 0, 4096).unwrap();
    assert_eq!(rig.read(0, 8192).unwrap(), [[0; 4096], [2; 4096]].concat());
}

#[test]
#[ignore = "needs root"]
fn hundreds_of_frozen_files_take_few_threads_and_hold_up_no_other_disk() {
    for kind in ["ext4", "xfs"] {
        let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
        let device = attach(&backing, "--sector-size 512");
        let mount = Mount::format(kind, &device);
        let mut rig = Rig::new(&crate::memory(MIB, 512));
        let mut channels = open_many(&mut rig, mount.1.path(), 300);
        let threads_before = worker_threads();
        let frozen = freeze(&mount);
        for channel in &mut channels {
            (0..8).for_each(|page| submit(&mut rig, channel, OpKind::Write, page * 4096));
            submit(&mut rig, channel, OpKind::Deallocate, MIB / 2);
        }
        rig.wait_for(0);
        for options in ["cached", ""] {
            let (_directory, healthy) = image(ON_DISK, MIB);
            check_is_served(&mut rig, open(&healthy, options).unwrap());
        }
        assert!(rig.done.is_empty());
        // All that are shared, the first of each of two file systems, and the spare.
        assert!(worker_threads() <= threads_before.max(128 + 2 + 1), "{}", worker_threads());
        drop(frozen);
        finish(&mut rig, 300 * 9);
    }
}

#[test]
#[ignore = "needs root"]
fn ten_thousand_files_take_as_few_threads() {
    let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
    let device = attach(&backing, "--sector-size 512");
    let mount = Mount::format("xfs", &device);
    let mut rig = Rig::new(&crate::memory(MIB, 512));
    let mut channels = open_many(&mut rig, mount.1.path(), 10_000);
    let threads_before = worker_threads();
    for some in channels.chunks_mut(2500) {
        some.iter_mut().for_each(|channel| submit(&mut rig, channel, OpKind::Write, 0));
        finish(&mut rig, some.len());
    }
    channels.iter_mut().for_each(|channel| submit(&mut rig, channel, OpKind::Flush, 0));
    finish(&mut rig, channels.len());
    assert!(worker_threads() <= threads_before.max(MOST_THREADS), "{}", worker_threads());
}

/// The file system's device stalls, so that a hole punch sticks while it holds the file's locks. If
/// a call on this thread waited for one of them, the test would hang.
#[test]
#[ignore = "needs root"]
fn no_call_waits_for_a_file_in_which_a_hole_is_being_punched() {
    let (_directory, backing) = image(IN_MEMORY, 400 * MIB);
    let outer_device = attach(&backing, "--sector-size 512");
    let outer = Mount::format("ext4", &outer_device);
    for (kind, options) in [("ext4", "cached"), ("ext4", ""), ("xfs", "cached"), ("xfs", "")] {
        let device = attach(&outer.create(320 * MIB), "--sector-size 512");
        let mount = Mount::format(kind, &device);
        let path = mount.create(64 * MIB);
        let disk = open(&path, options).unwrap();
        let mut rig = Rig::new(&disk);
        rig.write(0, &[1; 8192]).and_then(|()| rig.flush()).unwrap();
        // A punch first waits for those pages of its range that are being written back.
        let other = File::options().write(true).open(&path).unwrap();
        other.write_all_at(&[1; 8192], 0).unwrap();
        let frozen = freeze(&outer);
        rustix::fs::fadvise(&other, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert!(rig.start(Op::new(0, OpKind::Deallocate, 0, MIB, Buffers::new())).is_none());
        rig.wait_for(0);
        while !is_any_thread_in(libc::SYS_fallocate) {
            thread::yield_now();
        }

        let kinds = [OpKind::Read, OpKind::Write, OpKind::Read, OpKind::Flush];
        for (kind, offset) in kinds.into_iter().zip([32 * MIB, 40 * MIB, 64 * MIB - 4096, 0]) {
            let op = rig.op(kind, offset, &vec![1; if kind == OpKind::Flush { 0 } else { 4096 }]);
            assert!(rig.start(op).is_none());
            rig.wait_for(0);
        }
        assert!(disk.info().fault.is_none() && is_any_thread_in(libc::SYS_fallocate));
        assert!(rig.done.iter().all(|done| done.op.kind != OpKind::Deallocate), "{kind}");
        drop(frozen);
        finish(&mut rig, 5);
    }
}

/// If a call on this thread waited for room in the device's queue, the test would hang.
#[test]
#[ignore = "needs root"]
fn no_call_waits_for_a_stalled_device_under_a_file_system() {
    let (_directory, backing) = image(IN_MEMORY, 400 * MIB);
    let outer_device = attach(&backing, "--sector-size 512");
    let outer = Mount::format("ext4", &outer_device);
    for kind in ["ext4", "xfs"] {
        let device = attach(&outer.create(320 * MIB), "--sector-size 512");
        let mount = Mount::format(kind, &device);
        let paths = ["one", "other"].map(|name| mount.1.path().join(name));
        let mut rigs = paths.each_ref().map(|path| {
            fs::write(path, vec![1; 32 << 20]).unwrap();
            let mut rig = Rig::new(&open(path, "").unwrap());
            rig.flush().unwrap();
            rig
        });
        let frozen = freeze(&outer);
        // A loop device takes its requests in turn, so this write holds up all that follow.
        let stuck = start_sync(&paths[0], &device.1);
        for index in 0..250 {
            for rig in &mut rigs {
                let read = rig.op(OpKind::Read, index * 131_072, &[0; 4096]);
                assert!(rig.start(read).is_none());
                rig.wait_for(0);
                assert!(rig.done.is_empty(), "{kind} has not stalled");
            }
        }
        drop(frozen);
        stuck.join().unwrap();
        rigs.iter_mut().for_each(|rig| finish(rig, 250));
    }
}

/// Syncs a write to the end of a file, and returns once that has reached the queue of `device`.
fn start_sync(path: &Path, device: &Path) -> thread::JoinHandle<()> {
    let file = File::options().write(true).open(path).unwrap();
    let writer = thread::spawn(move || {
        file.write_all_at(&[1; 4096], 32 * MIB - 4096).and_then(|()| file.sync_data()).unwrap();
    });
    let counts = Path::new("/sys/block").join(device.file_name().unwrap()).join("inflight");
    while fs::read_to_string(&counts).unwrap().trim_end().ends_with(" 0") {
        thread::yield_now();
    }
    writer
}

/// Whether a thread of this process sleeps in that system call.
fn is_any_thread_in(call: libc::c_long) -> bool {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.any(|task| {
        let now = fs::read_to_string(task.path().join("syscall")).unwrap_or_default();
        now.starts_with(&format!("{call} "))
    })
}

//! Copying a disk that is in use.

use std::ops::{ControlFlow, Range};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io, thread};

use longbus_block::{
    Backend, Channel, Error, Info, Io, Mirror, MirrorError, Op, OpKind, Submitted, erase, find_data,
};
use longbus_memory::Buffers;
use longbus_testing::eventually;

use crate::rig::{
    MIB, Rig, check_against_model, check_racing_neighbours, check_racing_records, open,
};
use crate::shuffled::Shuffled;
use crate::{ON_DISK, image, memory};

fn go_on(_: Range<u64>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

struct Pair {
    source: Arc<Shuffled>,
    destination: Arc<Shuffled>,
    mirror: Arc<Mirror>,
    disk: Arc<dyn Backend>,
}

impl Pair {
    fn new(size_bytes: u64, seed: u64) -> Self {
        let source = Shuffled::new(size_bytes, 2 * seed);
        let destination = Shuffled::new(size_bytes, 2 * seed + 1);
        let mirror = Mirror::new(source.clone(), destination.clone()).unwrap();
        let mirror = Arc::new(mirror.addressing_bytes().unwrap());
        Self { source, destination, disk: mirror.clone(), mirror }
    }

    fn is_equal(&self) -> bool {
        self.source.state.lock().unwrap().bytes == self.destination.state.lock().unwrap().bytes
    }

    fn flushes(&self) -> [usize; 2] {
        [&self.source, &self.destination].map(|side| side.state.lock().unwrap().flushes)
    }
}

#[test]
fn a_mirror_passes_the_tests_of_a_file_and_changes_both_sides_alike() {
    let checks: [fn(&Arc<dyn Backend>); 3] =
        [|disk| drop(check_against_model(disk)), check_racing_neighbours, check_racing_records];
    for (seed, check) in (0..).zip(checks) {
        let pair = Pair::new(MIB, seed);
        check(&pair.disk);
        assert!(pair.is_equal(), "seed {seed}");
    }
}

/// Overlapping changes from three threads, several at a time, until `done`.
fn scribble_during(disk: &Arc<dyn Backend>, seed: u64, work: impl FnOnce()) {
    let done = &AtomicBool::new(false);
    let blocks = disk.info().size_bytes / 512;
    thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed * 3 + thread);
                let mut rig = Rig::new(disk);
                while !done.load(Ordering::Relaxed) {
                    let change = |_| {
                        let count = random.u8(1..32);
                        let offset = random.u64(..=blocks - u64::from(count)) * 512;
                        let bytes = vec![random.u8(..); usize::from(count) * 512];
                        let len = bytes.len() as u64;
                        match random.u8(..5) {
                            0 => Op::new(0, OpKind::Deallocate, offset, len, Buffers::new()),
                            _ => rig.op(OpKind::Write, offset, &bytes),
                        }
                    };
                    let changes = (0..4).map(change).collect();
                    assert!(rig.run_all(changes).iter().all(Result::is_ok));
                }
            });
        }
        let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Ordering::Relaxed);
        worked.unwrap();
    });
}

#[test]
fn the_copier_never_undoes_a_change_that_races_with_it() {
    for seed in 0..12 {
        let pair = Pair::new(3 * MIB + 512, seed);
        pair.source.state.lock().unwrap().bytes.fill(0xa5);
        scribble_during(&pair.disk, seed, || {
            eventually(|| pair.destination.state.lock().unwrap().bytes.iter().any(|it| *it != 0));
            pair.mirror.copy(&mut go_on).unwrap();
        });
        assert!(pair.is_equal(), "seed {seed}");
    }
}

#[test]
fn a_write_into_a_hole_that_the_copier_passes_over_arrives() {
    let images = [image(ON_DISK, 16 * MIB), image(ON_DISK, 16 * MIB)];
    let source = open(&images[0].1, "cached").unwrap();
    for offset in [0, 5 * MIB, 16 * MIB - 4096] {
        Rig::new(&source).write(offset, &[1; 4096]).unwrap();
    }
    let mirror = Arc::new(Mirror::new(source, open(&images[1].1, "").unwrap()).unwrap());
    let mut rig = Rig::new(&(mirror.clone() as Arc<dyn Backend>));
    let mut write_around = |piece: Range<u64>| {
        rig.write(piece.start.saturating_sub(MIB), &[2; 512]).unwrap();
        ControlFlow::Continue(())
    };
    mirror.copy(&mut write_around).unwrap();
    assert!(fs::read(&images[0].1).unwrap() == fs::read(&images[1].1).unwrap());
}

#[test]
fn holes_are_not_read_and_zeros_are_not_written() {
    let images = [image(ON_DISK, 1 << 30), image(ON_DISK, 1 << 30)];
    let [source, destination] = images.each_ref().map(|it| open(&it.1, "").unwrap());
    let mut rig = Rig::new(&source);
    rig.write(700 * MIB, &vec![0; 4 << 20]).unwrap();
    rig.write(702 * MIB + 512, &[7; 512]).unwrap();
    let mut read_bytes = 0;
    let mut count = |piece: Range<u64>| {
        read_bytes += piece.end - piece.start;
        ControlFlow::Continue(())
    };
    Mirror::new(source, destination.clone()).unwrap().copy(&mut count).unwrap();
    assert!((4 * MIB..8 * MIB).contains(&read_bytes), "{read_bytes}");
    assert!(images[1].1.metadata().unwrap().blocks() * 512 < MIB);
    assert_eq!(find_data(&destination, &mut go_on), Ok(Some(702 * MIB + 512)));
    erase(&destination, &mut go_on).unwrap();
    assert_eq!(find_data(&destination, &mut go_on), Ok(None));
}

#[test]
fn each_stage_uses_the_sides_that_a_restart_could_choose() {
    let pair = Pair::new(MIB, 1);
    let mut rig = Rig::new(&pair.disk);
    rig.flush().unwrap();
    assert_eq!(pair.flushes(), [1, 0]);
    pair.mirror.copy(&mut go_on).unwrap();
    assert_eq!(pair.flushes(), [1, 2]);
    rig.flush().unwrap();
    pair.mirror.bind().unwrap();
    rig.flush().unwrap();
    assert_eq!(pair.flushes(), [3, 4]);

    pair.destination.state.lock().unwrap().fault = Some(Error::NoSpace);
    assert_eq!([rig.write(0, &[1; 512]), rig.flush()], [Err(Error::NoSpace); 2]);
    pair.destination.state.lock().unwrap().fault = None;
    pair.mirror.switch().unwrap();
    pair.mirror.abandon();
    pair.source.state.lock().unwrap().fault = Some(Error::Removed);
    rig.write(0, &[2; 512]).and(rig.flush()).unwrap();
    assert_eq!(rig.read(0, 512).unwrap(), [2; 512]);
}

#[test]
fn a_failure_before_it_is_bound_ends_only_the_mirroring() {
    let full = MirrorError::Destination(Error::NoSpace);
    for is_copied in [false, true] {
        let pair = Pair::new(MIB, 2);
        if is_copied {
            pair.mirror.copy(&mut go_on).unwrap();
        }
        pair.destination.state.lock().unwrap().fault = Some(Error::NoSpace);
        check_against_model(&pair.disk);
        assert_eq!(pair.mirror.failure(), Some(full));
        pair.destination.state.lock().unwrap().fault = None;
        assert_eq!([pair.mirror.copy(&mut go_on), pair.mirror.bind()], [Err(full); 2]);
    }

    let pair = Pair::new(MIB, 3);
    pair.source.state.lock().unwrap().fault = Some(Error::NoSpace);
    assert_eq!(Rig::new(&pair.disk).write(0, &[1; 512]), Err(Error::NoSpace));
    assert_eq!(pair.mirror.failure(), Some(MirrorError::Source(Error::NoSpace)));

    let pair = Pair::new(MIB, 4);
    assert_eq!(pair.mirror.copy(&mut |_| ControlFlow::Break(())), Err(MirrorError::Stopped));
    assert_eq!(pair.mirror.bind(), Err(MirrorError::Stopped));
}

/// It takes operations, and completes none.
#[derive(Debug, Default)]
struct Hung(Mutex<Vec<Op>>);

struct HungChannel(Arc<Hung>);

impl Backend for Hung {
    fn info(&self) -> Info {
        Info::new("hung".to_owned(), uuid::Uuid::max(), 64 * MIB, 512)
    }

    fn open(self: Arc<Self>, _io: &mut Io) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(HungChannel(self)))
    }
}

impl Channel for HungChannel {
    fn submit(&mut self, _io: &mut Io, op: Op) -> Submitted {
        self.0.0.lock().unwrap().push(op);
        Submitted::Pending
    }
}

#[test]
fn changes_go_on_once_a_destination_that_hangs_is_abandoned() {
    let hung = Arc::new(Hung::default());
    let mirror = Arc::new(Mirror::new(memory(64 * MIB, 512), hung.clone()).unwrap());
    let mut rig = Rig::new(&(mirror.clone() as Arc<dyn Backend>));
    let data = vec![1; 1 << 20];
    for offset in (0..12).chain([0]).map(|at| at * MIB) {
        let write = rig.op(OpKind::Write, offset, &data);
        assert!(rig.start(write).is_none());
    }
    rig.io.poll(&mut rig.done);
    assert!(rig.done.is_empty() && mirror.longest_wait() > Duration::ZERO);
    assert_eq!(hung.0.lock().unwrap().len(), 8);
    mirror.abandon();
    rig.wait_for(13);
    assert!(rig.done.drain(..).all(|done| done.result.is_ok()));
    assert!(rig.read(11 * MIB, data.len()).unwrap() == data);
}

#[test]
fn a_destination_that_cannot_hold_the_source_is_refused() {
    let (_folder, path) = image(ON_DISK, MIB);
    for (destination, cause) in [
        (memory(MIB - 512, 512), "too small"),
        (memory(MIB, 4096), "blocks of 4096"),
        (open(&path, "ro").unwrap(), "read-only"),
    ] {
        let error = Mirror::new(memory(MIB, 512), destination).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let mirror = Mirror::new(memory(MIB, 512), Arc::new(Hung::default())).unwrap();
    assert!(mirror.addressing_bytes().unwrap_err().to_string().contains("whole blocks"));
}

//! A process that uses a pool in a file is killed, or its file system is stopped dead.
//!
//! The process does numbered batches of changes, which follow from their numbers, and prints which
//! have completed and which were flushed.

use std::collections::BTreeMap;
use std::env;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use longbus_block::{Op, OpKind};
use longbus_memory::Buffers;
use longbus_volumes::{Pool, check};
use tempfile::TempDir;

use crate::rig::{self, MIB};
use crate::{contents, create, snapshot, thin};

const SECTORS: usize = 4096;
const POOL_BYTES: u64 = 24 * MIB;
const JOB: &str = "LONGBUS_CRASH_JOB";

/// The sectors that a batch changes, and to what. No two of its changes overlap.
fn batch(number: u64) -> impl Iterator<Item = (Range<usize>, u64)> {
    let mut random = Rng::with_seed(number);
    (0..SECTORS).step_by(512).map(move |region| {
        let unit = if random.bool() { 8 } else { 1 };
        let start = random.usize(..512) / unit * unit;
        let len = [unit, 3 * unit, 400][random.usize(..3)];
        (
            region + start..region + (start + len).min(512),
            if random.u8(..5) == 0 { 0 } else { number },
        )
    })
}

fn sector(value: u64, at: usize) -> Vec<u8> {
    (value * (at as u64 * 2 + 1)).to_le_bytes().repeat(64)
}

/// Runs batches until it is killed, or its disk fails.
fn work(job: &str) {
    let [first, options, path] = job.splitn(3, ':').collect::<Vec<_>>()[..] else {
        panic!("{job}")
    };
    let pool = Pool::open(rig::open(Path::new(path), options).unwrap()).unwrap();
    let volume = pool.find("a").unwrap().uuid;
    let mut rig = crate::rig(&pool, volume);
    for number in first.parse().unwrap().. {
        let op = |(sectors, value): (Range<usize>, u64)| {
            let offset = sectors.start as u64 * 512;
            match value {
                0 => Op::new(
                    0,
                    OpKind::Deallocate,
                    offset,
                    sectors.len() as u64 * 512,
                    Buffers::new(),
                ),
                _ => rig.op(
                    OpKind::Write,
                    offset,
                    &sectors.map(|at| sector(value, at)).collect::<Vec<_>>().concat(),
                ),
            }
        };
        let ops = batch(number).map(op).collect();
        assert!(rig.run_all(ops).iter().all(Result::is_ok));
        println!("\ncompleted {number}");
        if number % 7 == 0 {
            rig.flush().unwrap();
            println!("flushed {number}");
        } else if number % 5 == 0 {
            pool.list().iter().skip(1).rev().skip(1).for_each(|old| pool.delete(old.uuid).unwrap());
            snapshot(&pool, volume, &format!("a@{number:012}"));
            println!("flushed {number}");
        }
    }
}

struct Victim {
    /// The test that [works](work) when it is started again.
    test: &'static str,
    random: Rng,
    next: u64,
    volume: Vec<u8>,
}

impl Victim {
    fn new(test: &'static str, path: &Path) -> Self {
        rig::create(path, POOL_BYTES);
        let pool = create(crate::file(path));
        let volume = contents(&pool, thin(&pool, "a", SECTORS as u64 * 512));
        pool.close().unwrap();
        Self { test, random: Rng::with_seed(1), next: 1, volume }
    }

    /// Lets a process work for a while, calls `before_kill`, and returns its last batches of each kind.
    fn run(&mut self, path: &Path, before_kill: impl FnOnce()) -> BTreeMap<String, u64> {
        let options = if self.random.bool() { "cached" } else { "" };
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", self.test, "--include-ignored", "--nocapture"])
            .env(JOB, format!("{}:{options}:{}", self.next, path.display()))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut told = lines.filter_map(|line| {
            line.split_once(' ')
                .and_then(|(word, number)| Some((word.to_owned(), number.parse().ok()?)))
        });
        let mut last =
            BTreeMap::from(["completed", "flushed"].map(|word| (word.to_owned(), self.next - 1)));
        let wanted = self.next + self.random.u64(..12);
        while last["completed"] < wanted {
            last.extend([told.next().expect("the process works until it is killed")]);
        }
        thread::sleep(Duration::from_micros(self.random.u64(..3000)));
        before_kill();
        child.kill().and_then(|()| child.wait()).unwrap();
        last.extend(told);
        last
    }

    /// Checks that the batches up to `kept` are there, and nothing but those up to `begun`.
    /// Returns how many pieces the pool had to drop.
    fn verify(&mut self, path: &Path, kept: u64, begun: u64) -> u64 {
        let mut disk = None;
        // The kernel lets go of the file once the process's last write has ended.
        longbus_testing::eventually(|| {
            disk = rig::open(path, "").ok();
            disk.is_some()
        });
        let disk = disk.unwrap();
        let report = check(&disk).unwrap();
        assert_eq!(report.problems, [""; 0]);
        let pool = Pool::open(disk).unwrap();
        let found = contents(&pool, pool.find("a").unwrap().uuid);
        let mut is_right = vec![false; SECTORS];
        for number in self.next - 1..=begun {
            for (sectors, value) in batch(number).filter(|_| number >= self.next) {
                sectors.for_each(|at| {
                    self.volume[at * 512..][..512].copy_from_slice(&sector(value, at))
                });
            }
            if let Ok(taken) = pool.find(&format!("a@{number:012}")) {
                assert!(contents(&pool, taken.uuid) == self.volume, "snapshot {number}");
            }
            let pairs = found.chunks(512).zip(self.volume.chunks(512));
            is_right
                .iter_mut()
                .zip(pairs)
                .for_each(|(is_right, (one, other))| *is_right |= number >= kept && one == other);
        }
        assert_eq!(
            is_right.iter().position(|is_right| !is_right),
            None,
            "batches {kept} to {begun}"
        );
        pool.close().unwrap();
        self.volume = found;
        self.next = begun + 2;
        report.unfinished_writes
    }
}

fn rounds(default: u64) -> u64 {
    env::var("LONGBUS_CRASHES").map_or(default, |text| text.parse().unwrap())
}

#[test]
fn a_kill_loses_no_completed_write() {
    if let Ok(job) = env::var(JOB) {
        return work(&job);
    }
    let (_directory, path) = crate::image(0);
    let mut victim = Victim::new("crashes::a_kill_loses_no_completed_write", &path);
    for _ in 0..rounds(10) {
        let completed = victim.run(&path, || {})["completed"];
        assert_eq!(victim.verify(&path, completed, completed + 1), 0);
    }
}

fn run(line: &str, paths: &[&Path]) {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).args(paths).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
}

struct Mount(PathBuf);

impl Mount {
    fn new(image: &Path, folder: &Path) -> Self {
        run("mount -o loop", &[image, folder]);
        Self(folder.to_owned())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let unmount = || Command::new("umount").arg(&self.0).output().unwrap().status.success();
        longbus_testing::eventually(unmount);
    }
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_loses_no_flushed_write() {
    if let Ok(job) = env::var(JOB) {
        return work(&job);
    }
    for kind in ["ext4", "xfs"] {
        let [images, folder] = [(); 2].map(|()| TempDir::new_in("/dev/shm").unwrap());
        let image = images.path().join("image");
        let path = folder.path().join("pool.img");
        rig::create(&image, 320 * MIB);
        run(&format!("mkfs.{kind} -q"), &[&image]);
        let mut mount = Mount::new(&image, folder.path());
        let mut victim = Victim::new("crashes::a_power_cut_loses_no_flushed_write", &path);
        run("sync --file-system", &[&path]);
        let mut dropped = 0;
        for _ in 0..rounds(20) / 2 {
            let last = victim.run(&path, || run("xfs_io -x -c shutdown", &[folder.path()]));
            drop(mount);
            mount = Mount::new(&image, folder.path());
            dropped += victim.verify(&path, last["flushed"], last["completed"] + 1);
        }
        println!("on {kind}, {dropped} unflushed pieces were dropped");
    }
}

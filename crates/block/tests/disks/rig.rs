//! One I/O thread's view of a disk, and the checks that every kind of disk must pass.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use longbus_block::{
    Backend, Channel, Completion, Error, FileDisk, FileOptions, Io, Op, OpKind, OpenError,
    Submitted,
};
use longbus_memory::{Buffers, Cache, Pool};
use longbus_reactor::{Events, Reactor};

pub const MIB: u64 = 1 << 20;
/// Only a lost wake-up or a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn create(path: &Path, size_bytes: u64) {
    File::create(path).unwrap().set_len(size_bytes).unwrap();
}

/// Options as on the command line, such as `"ro,cached"`.
pub fn options(words: &str) -> FileOptions {
    let mut options = FileOptions::default();
    for word in words.split(',').filter(|word| !word.is_empty()) {
        match word {
            "ro" => options.read_only = true,
            "cached" => options.direct = false,
            "write_cache=off" => options.write_cache = false,
            "block=512" => options.block_bytes = 512,
            "block=4096" => options.block_bytes = 4096,
            _ => panic!("{word} is no option"),
        }
    }
    options
}

pub fn open_file(path: &Path, words: &str) -> FileDisk {
    FileDisk::open(path, &options(words)).unwrap()
}

pub fn open(path: &Path, words: &str) -> Result<Arc<dyn Backend>, OpenError> {
    Ok(Arc::new(FileDisk::open(path, &options(words))?))
}

/// How many threads this process has for disks: the shared workers, and any of io_uring's.
pub fn worker_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name == "disk\n" || name.starts_with("iou-wrk")).count()
}

pub struct Rig {
    pub channel: Box<dyn Channel>,
    pub io: Io,
    pub cache: Cache,
    pub done: Vec<Completion>,
    reactor: Reactor,
    events: Events,
}

impl Rig {
    pub fn new(disk: &Arc<dyn Backend>) -> Self {
        let reactor = Reactor::new().unwrap();
        let mut io = Io::new(reactor.waker().clone());
        let channel = Arc::clone(disk).open(&mut io).unwrap();
        let cache = Pool::new(4096, 4096).unwrap().cache(4096);
        Self { channel, io, cache, done: Vec::with_capacity(1024), reactor, events: Events::new() }
    }

    /// An operation whose buffers, if it needs any, hold `bytes`.
    pub fn op(&mut self, kind: OpKind, offset: u64, bytes: &[u8]) -> Op {
        let mut data = Buffers::new();
        assert!(self.cache.take(bytes.len(), &mut data));
        data.write_at(0, bytes);
        Op::new(offset, kind, offset, bytes.len() as u64, data)
    }

    /// Submits `op`, or gives it back if the channel is full.
    pub fn start(&mut self, op: Op) -> Option<Op> {
        match self.channel.submit(&mut self.io, op) {
            Submitted::Done(completion) => self.done.push(completion),
            Submitted::Pending => {}
            Submitted::Full(op) => return Some(op),
        }
        None
    }

    /// Sleeps until `count` operations have completed.
    pub fn wait_for(&mut self, count: usize) {
        self.io.poll(&mut self.done);
        while self.done.len() < count {
            let asleep = Instant::now();
            self.reactor.wait(&mut self.events, Some(TIMEOUT)).unwrap();
            assert!(asleep.elapsed() < TIMEOUT, "nothing woke the thread");
            self.io.poll(&mut self.done);
        }
    }

    /// Runs operations together, and returns their results in any order.
    pub fn run_all(&mut self, ops: Vec<Op>) -> Vec<Result<Vec<u8>, Error>> {
        let count = ops.len();
        for mut op in ops {
            while let Some(refused) = self.start(op) {
                op = refused;
                self.wait_for(self.done.len() + 1);
            }
        }
        self.wait_for(count);
        let finish = |mut completion: Completion| {
            let mut bytes = vec![0; completion.op.data.len()];
            completion.op.data.read_at(0, &mut bytes);
            self.cache.give(&mut completion.op.data);
            completion.result.map(|()| bytes)
        };
        self.done.drain(..).map(finish).collect()
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        let op = self.op(OpKind::Read, offset, &vec![0xee; len]);
        self.run_all(vec![op]).remove(0)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let op = self.op(OpKind::Write, offset, bytes);
        self.run_all(vec![op]).remove(0).map(drop)
    }

    /// Runs an operation that has no data.
    pub fn order(&mut self, kind: OpKind, offset: u64, len: u64) -> Result<(), Error> {
        self.run_all(vec![Op::new(0, kind, offset, len, Buffers::new())]).remove(0).map(drop)
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.order(OpKind::Flush, 0, 0)
    }
}

/// Does random operations on a disk of zeros, comparing each read with a copy, which it returns.
pub fn check_against_model(disk: &Arc<dyn Backend>) -> Vec<u8> {
    let info = disk.info();
    let mut rig = Rig::new(disk);
    let mut random = fastrand::Rng::with_seed(2);
    let mut model = vec![0; usize::try_from(info.size_bytes).unwrap()];
    let mut noise = vec![0; model.len() + 4096];
    random.fill(&mut noise);
    let block = info.block_bytes as usize;
    for step in 0..300 {
        let blocks = model.len() / block;
        let most = [2, 20, 20, blocks][random.usize(..4)];
        let count = random.usize(1..=most);
        let start = random.usize(..=blocks - count) * block;
        let offset = start as u64;
        let len = count * block;
        let range = &mut model[start..start + len];
        match random.u8(..12) {
            0..4 => assert!(rig.read(offset, len).unwrap() == range, "step {step} of {info:?}"),
            choice @ 4..9 => {
                range.copy_from_slice(&noise[random.usize(..4096)..][..len]);
                let now = (choice < 6).then(|| rig.channel.write_now(offset, range)).flatten();
                now.unwrap_or_else(|| rig.write(offset, range)).unwrap();
            }
            choice @ 9..11 => {
                let kind = if choice == 9 { OpKind::WriteZeroes } else { OpKind::Deallocate };
                rig.order(kind, offset, len as u64).unwrap();
                range.fill(0);
            }
            _ if step % 8 == 0 => rig.flush().unwrap(),
            _ => {}
        }
    }
    assert!(rig.read(0, model.len()).unwrap() == model, "the end of {info:?}");
    model
}

/// Four threads change the 512-byte blocks of the same pages at once, and none may undo another's.
pub fn check_racing_neighbours(disk: &Arc<dyn Backend>) {
    const PAGES: u64 = 16;
    let race = |job: &(dyn Fn(&mut Rig, u64, u64) -> Op + Sync)| {
        thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || {
                    let mut rig = Rig::new(disk);
                    let ops = (0..PAGES).map(|page| job(&mut rig, thread, page * 4096)).collect();
                    assert!(rig.run_all(ops).iter().all(Result::is_ok));
                });
            }
        });
        Rig::new(disk).read(0, 16 * 4096).unwrap()
    };
    for round in 1..=10 {
        // Each thread has its own quarter of every page.
        let read = race(&|rig, thread, page| match thread {
            3 => Op::new(0, OpKind::WriteZeroes, page + 3072, 1024, Buffers::new()),
            _ => rig.op(OpKind::Write, page + thread * 1024, &[round; 1024]),
        });
        assert!(
            read.chunks(4096)
                .all(|page| page[..3072] == [round; 3072] && page[3072..] == [0; 1024])
        );

        // One writes whole pages. Either may win the first block, but the rest are its alone.
        let read = race(&|rig, thread, page| match thread {
            2 => rig.op(OpKind::Write, page, &[100 + round; 4096]),
            _ => rig.op(OpKind::Write, page, &[200; 512]),
        });
        assert!(read.chunks(4096).all(|page| page[512..] == [100 + round; 3584]));
    }
}

/// Four threads rewrite every fourth record of 520 bytes, as blocks with protection information
/// lie, and read back theirs while the neighbours in the same sectors change.
pub fn check_racing_records(disk: &Arc<dyn Backend>) {
    const LEN: usize = 520;
    const RECORDS: u8 = 64;
    assert!(disk.info().byte_addressable);
    let offset = |record: u8| u64::from(record) * LEN as u64;
    Rig::new(disk).read(0, LEN).unwrap();
    thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                let mut rig = Rig::new(disk);
                let own = (thread..RECORDS).step_by(4);
                for round in 1..=20 {
                    let bytes = |record: u8| {
                        [if record.is_multiple_of(5) { 0 } else { round + record }; LEN]
                    };
                    let change = |record| match record % 5 {
                        0 => Op::new(0, OpKind::Deallocate, offset(record), 520, Buffers::new()),
                        _ => rig.op(OpKind::Write, offset(record), &bytes(record)),
                    };
                    let changes = own.clone().map(change).collect();
                    assert!(rig.run_all(changes).iter().all(Result::is_ok));
                    for record in own.clone() {
                        assert!(
                            rig.read(offset(record), LEN).unwrap() == bytes(record),
                            "{record}"
                        );
                    }
                }
            });
        }
    });
}

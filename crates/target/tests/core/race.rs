//! Hosts that race on real I/O threads, through the host library.
//!
//! A seed fixes what each host tries. How they interleave is up to the machine.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use longbus_block::{Backend, FileDisk, FileOptions, MemoryDisk};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Fabric, Model, NQN, simulation};
use longbus_host::{Controller, Data, Error, Namespace, Queue, Reserve};
use longbus_target::{NamespaceOptions, Options, Protection, SubsystemOptions, Target};
use longbus_wire::opcode::nvm;
use longbus_wire::protection::{Format, Guard, Type};
use longbus_wire::{Command, Status};
use rustix::thread::{CpuSet, sched_getaffinity};

const HOSTS: u8 = 3;
/// Two for each host.
const QUEUES: usize = 6;
const CALLS: u64 = 120;

/// Runs `work` on a thread for each queue of a target with four I/O threads.
fn race<T: Send>(
    disk: Arc<dyn Backend>,
    work: impl Fn(u8, &mut Queue, &Namespace) -> T + Sync,
) -> Vec<T> {
    race_on(disk, &NamespaceOptions::default(), work)
}

fn race_on<T: Send>(
    disk: Arc<dyn Backend>,
    namespace: &NamespaceOptions,
    work: impl Fn(u8, &mut Queue, &Namespace) -> T + Sync,
) -> Vec<T> {
    let (mut options, mut open) = (Options::default(), SubsystemOptions::default());
    let allowed = sched_getaffinity(None).unwrap();
    options.cpus =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).cycle().take(4).collect();
    (options.spin, open.allow_any_host) = (Duration::ZERO, true);
    let target = Target::start(&options).unwrap();
    target.add_subsystem(NQN, &open).unwrap();
    target.add_namespace(NQN, disk, namespace).unwrap();
    let address = Tcp::default().listen(&target);
    target.add_listener(NQN, &address).unwrap();
    let connect = |host| {
        let mut options = longbus_host::Options::new();
        options.host_id = Some([host + 1; 16]);
        options.max_in_capsule_bytes = u32::from(host) * 4096;
        (options.timeout, options.keep_alive_timeout) = (Duration::from_secs(60), Duration::ZERO);
        Controller::connect(&address, NQN, &options).unwrap()
    };
    let mut controllers: Vec<_> = (0..HOSTS).map(connect).collect();
    let namespace = controllers[0].namespace(1).unwrap();
    let queues = [0, 1, 2, 0, 1, 2].map(|host| controllers[host].io_queue(4).unwrap());
    let (work, namespace) = (&work, &namespace);
    thread::scope(|scope| {
        let start = |(index, mut queue)| scope.spawn(move || work(index, &mut queue, namespace));
        let threads: Vec<_> = (0..).zip(queues).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn block(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(64)
}

fn read(queue: &mut Queue, namespace: &Namespace, at: u64) -> Result<u64, Error> {
    let mut bytes = [0; 512];
    queue.read(namespace, at, &mut bytes)?;
    Ok(u64::from_le_bytes(*bytes.first_chunk().unwrap()))
}

/// What a call did.
#[derive(Clone, Copy, Debug)]
enum Did {
    Read(u8, u64),
    Write(u8, u64),
    /// The block, the expected and the new value, and whether it was written.
    Swap(u8, u64, u64, bool),
    /// Whether it was granted.
    Reserve(Reserve, bool),
    /// A read (false) or a change (true) that was fenced.
    Refused(bool),
}

#[derive(Clone, Copy, Debug)]
struct Call {
    host: u8,
    began: u64,
    ended: u64,
    did: Did,
}

/// One disk that takes one command at a time. A host's key is its number plus one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Disk {
    blocks: [u64; 2],
    registered: [bool; HOSTS as usize],
    /// The holder, and a type from 1 to 4.
    held: Option<(u8, u8)>,
}

impl Disk {
    fn admits(&self, host: u8, change: bool) -> bool {
        self.held.is_none_or(|(holder, rtype)| {
            host == holder
                || rtype > 2 && self.registered[usize::from(host)]
                || !change && rtype % 2 == 1
        })
    }

    /// The disk after a call, if it could have answered so.
    fn after(mut self, Call { host, did, .. }: Call) -> Option<Self> {
        let possible = match did {
            Did::Read(at, value) => {
                self.admits(host, false) && self.blocks[usize::from(at)] == value
            }
            Did::Write(at, value) => {
                self.blocks[usize::from(at)] = value;
                self.admits(host, true)
            }
            Did::Swap(at, expected, new, written) => {
                let block = &mut self.blocks[usize::from(at)];
                let equal = *block == expected;
                *block = if equal { new } else { *block };
                equal == written && self.admits(host, true)
            }
            Did::Reserve(change, granted) => self.reserve(host, change) == granted,
            Did::Refused(change) => !self.admits(host, change),
        };
        possible.then_some(self)
    }

    fn reserve(&mut self, host: u8, change: Reserve) -> bool {
        match change {
            Reserve::Register { .. } => self.registered[usize::from(host)] = true,
            _ if !self.registered[usize::from(host)] => return false,
            Reserve::Acquire { rtype, .. } => {
                return *self.held.get_or_insert((host, rtype)) == (host, rtype);
            }
            Reserve::Preempt { victim, rtype, .. } => {
                let victim = u8::try_from(victim - 1).unwrap();
                if self.held.is_some_and(|(holder, _)| holder == victim) {
                    self.held = Some((host, rtype));
                }
                return std::mem::take(&mut self.registered[usize::from(victim)]);
            }
            _ => (self.registered, self.held) = Default::default(),
        }
        true
    }
}

/// Whether the calls have an order that respects their times and that one disk could produce.
fn is_possible(history: &[Vec<Call>]) -> bool {
    let (mut seen, mut open) = (HashSet::new(), vec![([0; QUEUES], Disk::default())]);
    while let Some((done, disk)) = open.pop() {
        let next = || (0..QUEUES).filter_map(|at| Some((at, *history[at].get(done[at])?)));
        let Some(deadline) = next().map(|(_, call)| call.ended).min() else { return true };
        for (queue, call) in next().filter(|(_, call)| call.began < deadline) {
            let mut done = done;
            done[queue] += 1;
            open.extend(disk.after(call).map(|disk| (done, disk)).filter(|it| seen.insert(*it)));
        }
    }
    false
}

fn attempt(
    (queue, namespace): (&mut Queue, &Namespace),
    rng: &mut Rng,
    host: u8,
    known: &mut [u64; 2],
    new: u64,
) -> Did {
    let (at, key, rtype) = (rng.u8(..2), u64::from(host) + 1, [1, 2, 3, 3, 4, 4][rng.usize(..6)]);
    let (known, victim) = (&mut known[usize::from(at)], u64::from((host + rng.u8(1..3)) % 3) + 1);
    let mut reserve = |change| match queue.reserve(namespace, change) {
        Err(Error::Status(Status::RESERVATION_CONFLICT)) => Ok(Did::Reserve(change, false)),
        other => other.map(|()| Did::Reserve(change, true)),
    };
    let choice = rng.u8(..40);
    let did = match choice {
        0..5 => reserve(Reserve::Register { key, persist: None }),
        5..7 => reserve(Reserve::Acquire { key, rtype }),
        7..10 => reserve(Reserve::Preempt { key, victim, rtype, abort: rng.bool() }),
        10 => reserve(Reserve::Clear { key }),
        11..16 => queue.write(namespace, at.into(), &block(new)).map(|()| Did::Write(at, new)),
        16..28 => (queue.compare_and_write(namespace, at.into(), &block(*known), &block(new)))
            .map(|written| Did::Swap(at, *known, new, written)),
        _ => read(queue, namespace, at.into()).map(|value| Did::Read(at, value)),
    };
    if let Ok(Did::Read(_, value) | Did::Write(_, value) | Did::Swap(_, _, value, true)) = did {
        *known = value;
    }
    match did {
        Err(Error::Status(Status::RESERVATION_CONFLICT | Status::PREEMPTED_AND_ABORTED)) => {
            Did::Refused(choice < 28)
        }
        other => other.unwrap(),
    }
}

/// Races over a disk that often holds operations back, and finishes them in any order.
fn history(seed: u64) -> Vec<Vec<Call>> {
    let (disk, clock) = (Model::new(4096), AtomicU64::new(0));
    let mut history = thread::scope(|scope| {
        let hosts = scope.spawn(|| {
            race(disk.clone(), |index, queue, namespace| {
                let mut rng = Rng::with_seed(seed << 8 | u64::from(index));
                let (host, mut known) = (index % HOSTS, [0; 2]);
                let call = |_| {
                    let began = clock.fetch_add(1, SeqCst);
                    let did =
                        attempt((&mut *queue, namespace), &mut rng, host, &mut known, began + 1);
                    Call { host, began, ended: clock.fetch_add(1, SeqCst), did }
                };
                (0..CALLS).map(call).collect::<Vec<_>>()
            })
        });
        let mut rng = Rng::with_seed(seed);
        while !hosts.is_finished() {
            disk.set(|it| it.stall = rng.u8(..4) != 0);
            thread::sleep(Duration::from_micros(200));
            if disk.stalled() > 0 {
                disk.release(rng.usize(..disk.stalled()));
            }
        }
        hosts.join().unwrap()
    });
    // While a change drains, both the old and the new reservations refuse. That has no effect.
    let granted = |call: &&Call| matches!(call.did, Did::Reserve(_, true));
    let changes: Vec<Call> = history.iter().flatten().filter(granted).copied().collect();
    let during =
        |call: &Call| changes.iter().any(|it| it.began < call.ended && call.began < it.ended);
    for calls in &mut history {
        calls.retain(|call| !(matches!(call.did, Did::Refused(_)) && during(call)));
    }
    history
}

#[test]
fn pairs_writes_and_preemptions_act_as_on_a_single_disk() {
    let mut all = Vec::new();
    for seed in simulation::seeds() {
        let history = history(seed);
        assert!(is_possible(&history), "seed {seed}: {history:?}");
        all.extend(history.concat().into_iter().map(|call| call.did));
    }
    assert!(all.iter().any(|did| matches!(did, Did::Swap(.., true))));
    assert!(all.iter().any(|did| matches!(did, Did::Swap(.., false))));
    assert!(all.iter().any(|did| matches!(did, Did::Reserve(Reserve::Preempt { .. }, true))));
}

#[test]
fn the_model_finds_two_winners_and_a_write_after_the_fence() {
    let check = |calls: &[(u8, u64, u64, Did)]| {
        let mut history = vec![Vec::new(); QUEUES];
        for &(host, began, ended, did) in calls {
            history[usize::from(host)].push(Call { host, began, ended, did });
        }
        is_possible(&history)
    };
    for both in [false, true] {
        let swaps = [(0, 0, 2, Did::Swap(0, 0, 1, true)), (1, 1, 3, Did::Swap(0, 0, 2, both))];
        assert_eq!(check(&swaps), !both);
    }
    for first_read in [5, 0] {
        let fenced = [
            (0, 0, 20, Did::Write(0, 5)),
            (1, 1, 2, Did::Reserve(Reserve::Register { key: 2, persist: None }, true)),
            (1, 3, 4, Did::Reserve(Reserve::Acquire { key: 2, rtype: 1 }, true)),
            (1, 5, 6, Did::Read(0, first_read)),
        ];
        assert_eq!(check(&fenced), first_read == 5);
    }
}

#[test]
fn a_counter_on_a_memory_disk_loses_no_increment() {
    let wins = race(Arc::new(MemoryDisk::new(1 << 20, 512).unwrap()), |_, queue, namespace| {
        let mut increment = |_| {
            let old = read(queue, namespace, 0).unwrap();
            let won = queue.compare_and_write(namespace, 0, &block(old), &block(old + 1));
            won.unwrap().then_some(old)
        };
        (0..CALLS).filter_map(&mut increment).collect::<Vec<_>>()
    });
    let mut wins = wins.concat();
    wins.sort_unstable();
    assert!(wins.len() as u64 >= CALLS / 2 && wins.iter().copied().eq(0..wins.len() as u64));
}

/// Half of the queues rewrite a few blocks, each with one byte throughout, and the others read them.
fn assert_blocks_never_mix(disk: Arc<dyn Backend>, options: &NamespaceOptions, reads: usize) {
    const BLOCK: usize = 4096;
    let readers = AtomicU64::new(QUEUES as u64 / 2);
    let mixed = race_on(disk, options, |index, queue, namespace| {
        let mut rng = Rng::with_seed(index.into());
        let mut bytes = vec![0; 32 * BLOCK];
        while index % 2 == 0 && readers.load(SeqCst) > 0 {
            let len = [1, 1, 32][rng.usize(..3)] * BLOCK;
            match rng.u8(..8) {
                0 => drop(
                    queue
                        .execute(Command::blocks(nvm::WRITE_ZEROES, 1, 0, 31), Data::None)
                        .unwrap(),
                ),
                _ => queue.write(namespace, 0, &vec![rng.u8(1..); len]).unwrap(),
            }
        }
        if index % 2 == 0 {
            return 0;
        }
        // A protected block that is mixed fails its check.
        let is_mixed = |_: &usize| {
            queue.read(namespace, 0, &mut bytes).is_err()
                || bytes.chunks(BLOCK).any(|block| block[1..] != block[..BLOCK - 1])
        };
        let mixed = (0..reads).filter(is_mixed).count();
        readers.fetch_sub(1, SeqCst);
        mixed
    });
    assert_eq!(mixed, [0; QUEUES]);
}

#[test]
fn blocks_of_a_memory_disk_never_mix() {
    let disk = Arc::new(MemoryDisk::new(1 << 20, 4096).unwrap());
    assert_blocks_never_mix(disk, &NamespaceOptions::default(), 600);
}

#[test]
fn a_protected_block_never_parts_from_its_information() {
    let mut options = NamespaceOptions::default();
    options.protection = Some(Protection::new(Format::new(Type::One, Guard::Crc16), true));
    assert_blocks_never_mix(Arc::new(MemoryDisk::new(1 << 20, 4096).unwrap()), &options, 100);
}

#[test]
fn blocks_of_a_file_never_mix() {
    let on_storage = env!("CARGO_TARGET_TMPDIR");
    for (folder, direct) in [("/dev/shm", false), (on_storage, false), (on_storage, true)] {
        let file = tempfile::NamedTempFile::new_in(folder).unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        let mut options = FileOptions::default();
        options.block_bytes = 4096;
        options.direct = direct;
        let disk = Arc::new(FileDisk::open(file.path(), &options).unwrap());
        assert_blocks_never_mix(disk, &NamespaceOptions::default(), 300);
    }
}

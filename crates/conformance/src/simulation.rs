//! Hosts that read, write and send fused pairs while, at random, they stall, abort, reset and hang
//! up, and the disk stalls, fills and fails. The pool holds one transfer.
//!
//! Every block written names its write and its place. A read must return what the last successful
//! write left, or a later one whose end is unknown. What was flushed must survive a power cut.
//! Set `LONGBUS_SEEDS` to a range such as `7..8` or `0..5000` to run other seeds.

use std::ops::Range;
use std::time::Duration;

use longbus_block::{Error, OpKind};
use longbus_wire::Status;
use longbus_wire::fabrics::cc;
use longbus_wire::opcode::nvm;

use crate::{Behaviour, Data, Fabric, Host, Reply, Rig, Ticket, abort, blocks, flush, fua};

const HOSTS: usize = 3;
/// The disk is cut into cells of one transfer. Each has one host, and one command at a time.
const CELL_BLOCKS: usize = 128;
const CELLS: usize = 4 * HOSTS;
const ACTIONS: usize = 500;

/// The seeds to run.
pub fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LONGBUS_SEEDS") else { return 0..4 };
    let (first, end) = text.split_once("..").expect("LONGBUS_SEEDS is a range such as 7..8");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Runs one seed to its end.
pub fn run(fabric: impl Fabric, seed: u64) {
    println!("seed {seed}");
    let mut simulation = Simulation::new(Rig::tight(fabric), seed);
    (0..ACTIONS).for_each(|_| simulation.act());
    simulation.finish();
}

/// What the hosts know of one block, by the numbers of writes. Zero is the empty disk.
#[derive(Clone, Default)]
struct Block {
    written: u32,
    /// Later writes that may have landed.
    perhaps: Vec<u32>,
    durable: u32,
}

enum Job {
    Read,
    Write {
        number: u32,
        fua: bool,
    },
    /// What was written to each block when it was sent.
    Flush(Vec<u32>),
}

struct Pending {
    ticket: Ticket,
    /// The Compare before it, if it is a fused Write.
    compare: Option<Compare>,
    blocks: Range<usize>,
    job: Job,
}

struct Compare {
    ticket: Ticket,
    /// Whether it must find the blocks equal, if that is known.
    equal: Option<bool>,
}

impl Pending {
    fn is_answered(&self, rig: &Rig) -> bool {
        rig.is_answered(self.ticket) && self.compare.iter().all(|it| rig.is_answered(it.ticket))
    }
}

/// A simulation in progress, for tests that do something of their own between its actions.
pub struct Simulation {
    /// Its rig.
    pub rig: Rig,
    hosts: Vec<Host>,
    blocks: Vec<Block>,
    /// By cell.
    pending: Vec<Option<Pending>>,
    aborts: Vec<Ticket>,
    writes: u32,
    successes: usize,
}

impl Simulation {
    /// Connects the hosts.
    pub fn new(mut rig: Rig, seed: u64) -> Self {
        rig.rng.seed(seed);
        rig.nudge_disk = true;
        Self {
            hosts: (0..HOSTS).map(|_| rig.host()).collect(),
            rig,
            blocks: vec![Block::default(); CELLS * CELL_BLOCKS],
            pending: (0..CELLS).map(|_| None).collect(),
            aborts: Vec::new(),
            writes: 0,
            successes: 0,
        }
    }

    /// Does one thing at random, and checks the replies that have come.
    pub fn act(&mut self) {
        let rig = &mut self.rig;
        let cell = rig.rng.usize(..CELLS);
        let host = self.hosts[cell % HOSTS];
        match rig.rng.u32(..200) {
            0..80 => self.submit(cell),
            80..100 => self.submit_pair(cell),
            100..140 if rig.disk.stalled() > 0 => {
                rig.disk.release(rig.rng.usize(..rig.disk.stalled()));
            }
            140..160 => self.abort(cell),
            160..175 => self.change_disk(),
            175..185 => {
                let stalled = rig.rng.u8(..3) == 0;
                rig.stall(host.io, stalled);
            }
            185..192 => self.reconnect(cell % HOSTS),
            192 => rig.advance(Duration::from_secs(32)),
            _ => {}
        }
        (0..self.rig.rng.u8(..12)).for_each(|_| self.rig.step());
        self.collect();
        if let Some(lost) = self.hosts.iter().position(|host| self.rig.is_closed(host.io)) {
            self.reconnect(lost);
        }
    }

    /// Lets every command end, then reads the whole disk before and after a power cut.
    pub fn finish(mut self) {
        self.unblock();
        self.rig.disk.resume();
        self.rig.disk.set(|it| it.fail = None);
        for pending in self.pending.iter().flatten() {
            self.rig.until(|rig| pending.is_answered(rig) || rig.is_closed(pending.ticket.queue));
        }
        self.collect();
        assert!(self.successes > 0, "nothing was tested");
        let io = self.rig.host().io;
        self.rig.until(|rig| rig.total(|group| group.requests) == 0);
        for first in (0..self.blocks.len()).step_by(CELL_BLOCKS) {
            let bytes = self.rig.read(io, first * 512, CELL_BLOCKS * 512);
            self.check_read(first..first + CELL_BLOCKS, &bytes);
        }
        self.rig.disk.power_cut();
        self.check_durable(&self.rig.disk.contents(0..self.blocks.len() * 512));
    }

    fn submit(&mut self, cell: usize) {
        if self.pending[cell].is_some() {
            return;
        }
        let rng = &mut self.rig.rng;
        let count = [rng.usize(1..=8), rng.usize(1..=CELL_BLOCKS), CELL_BLOCKS][rng.usize(..3)];
        let first = cell * CELL_BLOCKS + rng.usize(..=CELL_BLOCKS - count);
        let (range, len) = (first..first + count, count * 512);
        let (job, command, data) = match rng.u8(..10) {
            0 => {
                let written = self.blocks.iter().map(|block| block.written).collect();
                (Job::Flush(written), flush(), Data::None)
            }
            1..5 => (Job::Read, blocks(nvm::READ, first * 512, len), Data::In(len)),
            choice => {
                self.writes += 1;
                let (number, write) = (self.writes, blocks(nvm::WRITE, first * 512, len));
                self.blocks[range.clone()].iter_mut().for_each(|it| it.perhaps.push(number));
                let bytes = range.clone().map(|at| stamp(number, at)).collect::<Vec<_>>().concat();
                let data = if count <= 8 && rng.bool() { Data::InCapsule } else { Data::Out };
                let command = if choice == 9 { fua(write) } else { write };
                (Job::Write { number, fua: choice == 9 }, command, data(bytes))
            }
        };
        let ticket = self.rig.submit(self.hosts[cell % HOSTS].io, command, data);
        self.pending[cell] = Some(Pending { ticket, compare: None, blocks: range, job });
    }

    fn submit_pair(&mut self, cell: usize) {
        if self.pending[cell].is_some() {
            return;
        }
        let rng = &mut self.rig.rng;
        let first = cell * CELL_BLOCKS + rng.usize(..8);
        let (range, right) = (first..first + rng.usize(1..=4), rng.u8(..4) != 0);
        self.writes += 1;
        let (number, known) = (self.writes, &self.blocks);
        let mut data = |number_at: &dyn Fn(usize) -> u32| {
            let bytes = range.clone().flat_map(|at| stamp(number_at(at), at)).collect();
            if rng.bool() { Data::InCapsule(bytes) } else { Data::Out(bytes) }
        };
        let expected = data(&|at| if right { known[at].written } else { number });
        let new = data(&|_| number);
        let certain = !right || known[range.clone()].iter().all(|it| it.perhaps.is_empty());
        self.blocks[range.clone()].iter_mut().for_each(|it| it.perhaps.push(number));
        let io = self.hosts[cell % HOSTS].io;
        let [compare, ticket] = self.rig.start_pair(io, first * 512, expected, new);
        let compare = Some(Compare { ticket: compare, equal: certain.then_some(right) });
        let job = Job::Write { number, fua: false };
        self.pending[cell] = Some(Pending { ticket, compare, blocks: range, job });
    }

    fn abort(&mut self, cell: usize) {
        self.aborts.retain(|&it| !self.rig.is_answered(it) && !self.rig.is_closed(it.queue));
        if let Some(victim) = self.pending[cell].as_ref().filter(|_| self.aborts.len() < 16) {
            let admin = self.hosts[cell % HOSTS].admin;
            let compare = victim.compare.as_ref().filter(|_| self.rig.rng.bool());
            let victim = compare.map_or(victim.ticket, |it| it.ticket);
            self.aborts.push(self.rig.submit(admin, abort(1, victim), Data::None));
        }
    }

    fn change_disk(&mut self) {
        let rng = &mut self.rig.rng;
        let kind = [OpKind::Read, OpKind::Write, OpKind::Flush].get(rng.usize(..20));
        let fail = kind.map(|&kind| (kind, Error::Os(5)));
        let new = Behaviour { stall: rng.bool(), full: rng.u8(..6) == 0, lend: rng.bool(), fail };
        self.rig.disk.set(|it| *it = new);
    }

    /// Ends what could keep the pool from a Connect for ever.
    fn unblock(&mut self) {
        self.hosts.iter().for_each(|host| self.rig.stall(host.io, false));
        self.rig.disk.set(|it| it.full = false);
    }

    /// Tears a host's I/O queue down in one of three ways, and makes another.
    fn reconnect(&mut self, index: usize) {
        let Host { admin, io, identity } = self.hosts[index];
        let way = self.rig.rng.u8(..3);
        match way {
            0 => self.rig.hang_up(admin),
            1 => self.rig.configure(admin, 0),
            _ => self.rig.hang_up(io),
        }
        self.rig.settle();
        self.unblock();
        self.rig.await_close(io);
        self.collect();
        self.rig.hang_up(io);
        self.pending.iter_mut().skip(index).step_by(HOSTS).for_each(|cell| *cell = None);
        if way == 0 {
            self.hosts[index] = self.rig.host();
            return;
        }
        if way == 1 {
            self.rig.await_reset(admin);
            self.rig.configure(admin, cc::ENABLE);
        } else {
            // The identifier is free only when the old queue has drained.
            self.rig.until(|rig| rig.disk.stalled() == 0);
        }
        self.hosts[index].io = self.rig.io_queue(identity, 1);
    }

    fn collect(&mut self) {
        for cell in 0..CELLS {
            if let Some(done) = self.pending[cell].take_if(|it| it.is_answered(&self.rig)) {
                let reply = self.rig.wait(done.ticket);
                if let Some(Compare { ticket, equal }) = done.compare {
                    check_pair(self.rig.wait(ticket).status(), reply.status(), equal);
                }
                self.check(done, &reply);
            }
        }
    }

    fn check(&mut self, Pending { blocks, job, .. }: Pending, reply: &Reply) {
        self.successes += usize::from(reply.status().is_success());
        match (job, reply.status()) {
            (Job::Read, Status::SUCCESS) => return self.check_read(blocks, &reply.data),
            (Job::Write { number, fua }, Status::SUCCESS) => {
                for block in &mut self.blocks[blocks] {
                    let durable = if fua { number } else { block.durable };
                    *block = Block { written: number, perhaps: Vec::new(), durable };
                }
                if !fua {
                    return;
                }
            }
            (Job::Flush(written), Status::SUCCESS) => {
                let pairs = self.blocks.iter_mut().zip(written);
                pairs.for_each(|(block, number)| block.durable = block.durable.max(number));
            }
            (Job::Write { number, .. }, Status::ABORT_REQUESTED | Status::FUSED_PARTNER_FAILED) => {
                let forget = |block: &mut Block| block.perhaps.retain(|&it| it != number);
                return self.blocks[blocks].iter_mut().for_each(forget);
            }
            (_, Status::ABORT_REQUESTED | Status::WRITE_FAULT | Status::UNRECOVERED_READ_ERROR) => {
                return;
            }
            (_, status) => panic!("a command ended with {status}"),
        }
        self.check_durable(&self.rig.disk.durable(0..self.blocks.len() * 512));
    }

    fn check_read(&self, blocks: Range<usize>, bytes: &[u8]) {
        assert_eq!(bytes.len(), blocks.len() * 512);
        for (at, bytes) in blocks.zip(bytes.chunks(512)) {
            let (Block { written, perhaps, .. }, number) = (&self.blocks[at], number_in(bytes));
            assert!(bytes == stamp(number, at), "block {at} is torn, or not its own");
            let expected = number == *written || perhaps.contains(&number);
            assert!(expected, "block {at} has write {number}, not {written} or {perhaps:?}");
        }
    }

    fn check_durable(&self, image: &[u8]) {
        for (at, (block, bytes)) in self.blocks.iter().zip(image.chunks(512)).enumerate() {
            assert!(number_in(bytes) >= block.durable, "block {at} lost write {}", block.durable);
        }
    }
}

fn check_pair(compare: Status, write: Status, equal: Option<bool>) {
    let possible = match compare {
        Status::SUCCESS => equal != Some(false) && write != Status::FUSED_PARTNER_FAILED,
        Status::COMPARE_FAILURE => equal != Some(true) && !write.is_success(),
        _ => !write.is_success(),
    };
    assert!(possible, "a pair ended with {compare} and {write}, where equal is {equal:?}");
}

/// The contents that write `number` gives block `at`.
fn stamp(number: u32, at: usize) -> Vec<u8> {
    let place = if number == 0 { 0 } else { at as u64 };
    (place << 32 | u64::from(number)).to_le_bytes().repeat(64)
}

fn number_in(block: &[u8]) -> u32 {
    u32::from_le_bytes([block[0], block[1], block[2], block[3]])
}

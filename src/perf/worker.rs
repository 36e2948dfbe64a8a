//! One thread's loop: take a connection's completions, replace them, and send once.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use longbus_host::{Data, Done, Payload, Queue};
use longbus_reactor::{Events, Interest, Reactor};
use longbus_wire::Command;
use longbus_wire::opcode::nvm;

use super::pattern::Pattern;
use super::plan::Plan;
use super::report::Tally;
use super::source::{Io, Phase, Source};

/// How often every connection is looked at, for timeouts, and progress is published.
const TICK: Duration = Duration::from_millis(50);
/// The most that a thread has in flight while filling, unless one I/O is larger.
const FILL_WINDOW_BYTES: u64 = 64 << 20;

/// What the workers and the thread that watches them share.
#[derive(Default)]
pub struct Progress {
    pub ios: AtomicU64,
    pub bytes: AtomicU64,
    pub stop: AtomicBool,
}

/// An I/O in flight. One above the target's limit goes as several commands, one after another.
#[derive(Clone)]
struct Job {
    io: Io,
    /// Where the current command starts.
    at: u64,
    started: Instant,
}

struct Connection {
    queue: Queue,
    /// Indexed by tag.
    jobs: Vec<Job>,
    idle: Vec<u16>,
    awaits_room: bool,
}

/// The data of commands, kept for reuse.
struct Store {
    buffers: Vec<Vec<u8>>,
    /// What unverified writes send: a whole command, and the end of an I/O that takes several.
    payloads: Vec<(u32, Payload)>,
}

pub struct Worker<'a> {
    plan: &'a Plan,
    connections: Vec<Connection>,
    reactor: Reactor,
    source: Source<'a>,
    store: Store,
    pub tally: Tally,
    now: Instant,
    /// Completions in this time count, and the phase ends with it. Empty in an untimed phase.
    measured: std::ops::Range<Instant>,
    /// How many more I/Os may start now, and how many have since the phase began.
    allowance: u64,
    issued: u64,
    in_flight: u64,
    max_in_flight: u64,
    exhausted: bool,
    /// I/Os and bytes that [`Progress`] does not have yet.
    unpublished: (u64, u64),
}

impl<'a> Worker<'a> {
    pub fn new(plan: &'a Plan, index: u16, queues: Vec<Queue>) -> Result<Self> {
        let reactor = Reactor::new()?;
        let now = Instant::now();
        let mut connections = Vec::new();
        for (token, queue) in (0..).zip(queues) {
            reactor.register(&queue, token, Interest::READ)?;
            let depth = u16::try_from(queue.depth())?;
            let jobs = vec![Job { io: Io::default(), at: 0, started: now }; depth.into()];
            connections.push(Connection {
                queue,
                jobs,
                idle: (0..depth).collect(),
                awaits_room: false,
            });
        }
        Ok(Self {
            plan,
            connections,
            reactor,
            source: Source::new(plan, index),
            store: Store { buffers: Vec::new(), payloads: Vec::new() },
            tally: Tally::new(),
            now,
            measured: now..now,
            allowance: 0,
            issued: 0,
            in_flight: 0,
            max_in_flight: 0,
            exhausted: false,
            unpublished: (0, 0),
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.connections[0].queue.flush(&self.plan.namespace)?)
    }

    /// Returns when every I/O of the phase has finished, or at once when told to stop.
    pub fn run(&mut self, phase: Phase, progress: &Progress) -> Result<()> {
        let started = self.begin(phase);
        let timed = phase == Phase::Timed;
        let share = self.connections.len() as f64 / f64::from(self.plan.connections);
        let gap = self.plan.rate.filter(|_| timed).map(|rate| 1.0 / (f64::from(rate) * share));
        let mut events = Events::new();
        let mut next_tick = started;
        let mut first = 0;
        loop {
            if (self.exhausted && self.in_flight == 0) || progress.stop.load(Relaxed) {
                return Ok(());
            }
            if self.now >= next_tick {
                next_tick = self.now + TICK;
                let (ios, bytes) = std::mem::take(&mut self.unpublished);
                progress.ios.fetch_add(ios, Relaxed);
                progress.bytes.fetch_add(bytes, Relaxed);
                (0..self.connections.len()).try_for_each(|index| self.serve(index))?;
                continue;
            }
            let mut wake = next_tick;
            if let Some(gap) = gap.filter(|_| !self.exhausted) {
                wake = wake.min(self.pace(started, gap, &mut first)?);
            }
            if timed && !self.exhausted {
                wake = wake.min(self.measured.end);
            }
            self.wait(&mut events, wake)?;
        }
    }

    fn begin(&mut self, phase: Phase) -> Instant {
        self.source.begin(phase);
        self.store.buffers.clear();
        self.now = Instant::now();
        let from = self.now + self.plan.warmup;
        self.measured = from..if phase == Phase::Timed { from + self.plan.time } else { from };
        let paced = phase == Phase::Timed && self.plan.rate.is_some();
        self.allowance = if paced { 0 } else { u64::MAX };
        self.max_in_flight = match phase {
            Phase::Fill => {
                FILL_WINDOW_BYTES / self.plan.io_bytes.clamp(128 << 10, FILL_WINDOW_BYTES)
            }
            _ => u64::MAX,
        };
        self.issued = 0;
        self.exhausted = false;
        self.unpublished = (0, 0);
        self.now
    }

    /// Starts the I/Os that are due, one every `gap` seconds, and returns when to look again.
    fn pace(&mut self, started: Instant, gap: f64, first: &mut usize) -> Result<Instant> {
        #[expect(clippy::cast_possible_truncation, reason = "only whole I/Os are due")]
        let due = ((self.now - started).as_secs_f64() / gap) as u64 + 1;
        self.allowance = due.saturating_sub(self.issued);
        for _ in 0..self.connections.len() {
            if self.allowance == 0 {
                break;
            }
            *first = (*first + 1) % self.connections.len();
            self.refill(*first)?;
        }
        // With every queue full, only a completion can make a difference.
        let behind = self.allowance > 0;
        Ok(if behind {
            self.now + TICK
        } else {
            started + Duration::from_secs_f64(due as f64 * gap)
        })
    }

    /// Serves the connections that become ready before `wake`, or returns earlier.
    fn wait(&mut self, events: &mut Events, wake: Instant) -> Result<()> {
        if self.plan.spin && self.connections.len() == 1 {
            return self.serve(0);
        }
        let longest = if self.plan.spin { Duration::ZERO } else { wake - self.now };
        if self.in_flight == 0 {
            // This is finer than the reactor's milliseconds.
            std::thread::sleep(longest);
        } else {
            self.reactor.wait(events, Some(longest))?;
            if events.iter().next().is_some() {
                return events.iter().try_for_each(|event| self.serve(event.token.try_into()?));
            }
        }
        self.read_clock();
        Ok(())
    }

    fn read_clock(&mut self) {
        self.now = Instant::now();
        self.exhausted |= !self.measured.is_empty() && self.now >= self.measured.end;
    }

    fn serve(&mut self, index: usize) -> Result<()> {
        self.connections[index].queue.poll().context("a connection failed")?;
        self.read_clock();
        while let Some(done) = self.connections[index].queue.pop() {
            self.complete(index, done)?;
        }
        self.refill(index)
    }

    #[inline]
    fn complete(&mut self, index: usize, done: Done) -> Result<()> {
        let connection = &mut self.connections[index];
        let tag = u16::try_from(done.tag)?;
        let job = &mut connection.jobs[usize::from(tag)];
        let block_bytes = self.plan.namespace.block_bytes;
        if !done.status().is_success() {
            ensure!(job.at < job.io.bytes.end, "flushing failed: {}", done.status());
            let verb = if job.io.write { "writing" } else { "reading" };
            bail!("{verb} block {} failed: {}", job.at / u64::from(block_bytes), done.status());
        }
        if let (Some(pattern), Data::In(bytes)) = (job.io.pattern, &done.data) {
            if let Some(at) = pattern.first_difference(job.at, bytes) {
                let block = at / u64::from(block_bytes);
                let seed = self.plan.seed;
                bail!(
                    "verification failed: wrong data in block {block}, at byte {at} (seed {seed})"
                );
            }
            self.tally.verified_bytes += bytes.len() as u64;
        }
        job.at += u64::from(done.moved_bytes);
        self.unpublished.1 += u64::from(done.moved_bytes);
        self.store.buffers.extend(done.data.into_vec());
        if job.at < job.io.bytes.end {
            return self.store.submit(self.plan, &mut connection.queue, job, tag);
        }
        if std::mem::take(&mut job.io.flush) {
            let flush = Command::new(nvm::FLUSH, self.plan.namespace.id);
            connection.queue.submit(flush, Data::None, tag.into())?;
            return Ok(());
        }
        if self.measured.contains(&self.now) {
            self.tally.record(job.io.write, self.now - job.started);
        }
        self.source.finished(&job.io);
        self.unpublished.0 += 1;
        self.in_flight -= 1;
        connection.idle.push(tag);
        Ok(())
    }

    fn refill(&mut self, index: usize) -> Result<()> {
        let connection = &mut self.connections[index];
        while !self.exhausted && self.allowance > 0 && self.in_flight < self.max_in_flight {
            let Some(&tag) = connection.idle.last() else { break };
            let Some(io) = self.source.next() else {
                self.exhausted = true;
                break;
            };
            connection.idle.pop();
            let job = &mut connection.jobs[usize::from(tag)];
            *job = Job { at: io.bytes.start, io, started: self.now };
            self.store.submit(self.plan, &mut connection.queue, job, tag)?;
            self.allowance -= 1;
            self.issued += 1;
            self.in_flight += 1;
        }
        connection.queue.send().context("a connection failed")?;
        if connection.awaits_room != connection.queue.has_unsent() {
            connection.awaits_room ^= true;
            let interest = if connection.awaits_room { Interest::BOTH } else { Interest::READ };
            self.reactor.modify(&connection.queue, index as u64, interest)?;
        }
        Ok(())
    }
}

impl Store {
    /// Queues the next command of a job.
    #[inline]
    fn submit(&mut self, plan: &Plan, queue: &mut Queue, job: &Job, tag: u16) -> Result<()> {
        let len =
            u32::try_from(job.io.bytes.end - job.at).unwrap_or(u32::MAX).min(plan.command_bytes);
        let data = match (job.io.write, job.io.pattern) {
            (false, None) => Data::Discard(len),
            (false, Some(_)) => Data::In(self.buffer(len)),
            (true, None) => Data::Shared(self.payload(plan, len)),
            (true, Some(pattern)) => {
                let mut buffer = self.buffer(len);
                pattern.fill(job.at, &mut buffer);
                Data::Out(buffer)
            }
        };
        let opcode = if job.io.write { nvm::WRITE } else { nvm::READ };
        let block = job.at >> plan.namespace.block_bytes.trailing_zeros();
        queue.submit(plan.namespace.command(opcode, block, len as usize)?, data, tag.into())?;
        Ok(())
    }

    fn buffer(&mut self, len: u32) -> Vec<u8> {
        let mut buffer = self.buffers.pop().unwrap_or_default();
        buffer.resize(len as usize, 0);
        buffer
    }

    #[inline]
    fn payload(&mut self, plan: &Plan, len: u32) -> Payload {
        if let Some((_, payload)) = self.payloads.iter().find(|(known, _)| *known == len) {
            return payload.clone();
        }
        let mut bytes = vec![0; len as usize];
        // No verified data has version zero.
        Pattern::new(plan.seed, 0).fill(0, &mut bytes);
        let payload = Payload::new(&bytes);
        self.payloads.push((len, payload.clone()));
        payload
    }
}

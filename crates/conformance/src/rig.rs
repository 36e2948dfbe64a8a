//! A target and its hosts, stepped on one thread.

mod handover;

use std::any::Any;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use longbus_target::{NamespaceOptions, Options, PollGroup, Statistics, SubsystemOptions, Target};
use longbus_wire::{Address, Command};

use crate::{Behaviour, Data, Fabric, Link, Model, Reply};

/// The rig's subsystem, which admits any host.
pub const NQN: &str = "nqn.2026-12.org.example:disk";
/// The name that hosts have by default.
pub const HOST_NQN: &str = "nqn.2026-12.org.example:host";
/// The size of namespace 1.
pub const DISK_BYTES: usize = 1 << 20;
/// The entries of each queue.
pub(crate) const DEPTH: u16 = 32;
/// After this many steps in which no link moves, none is expected to.
const QUIET_STEPS: u32 = 8;
/// In real time. Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(20);

/// One connection of a rig.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue(usize);

/// A command that was submitted.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// Where it was sent.
    pub queue: Queue,
    /// Its identifier.
    pub cid: u16,
}

struct End {
    link: Option<Box<dyn Link>>,
    replies: Vec<Reply>,
    outstanding: Vec<u16>,
    last_cid: u16,
    stalled: bool,
}

/// A target with two poll groups, one listener and the subsystem [`NQN`].
pub struct Rig {
    /// The target. Calls that wait for its groups go through [`control`](Self::control).
    pub target: Arc<Target>,
    /// Namespace 1.
    pub disk: Arc<Model>,
    /// Where [`dial`](Self::dial) connects: at first, the listener.
    pub address: Address,
    /// The source of links' seeds.
    pub rng: fastrand::Rng,
    /// A wait that is stuck releases one of the disk's stalled operations.
    pub nudge_disk: bool,
    options: Options,
    fabric: Box<dyn Fabric>,
    groups: Vec<PollGroup>,
    ends: Vec<End>,
    now: Instant,
    quiet_steps: u32,
    /// The size of a pool so small that no group caches any of it.
    uncached_buffers: Option<usize>,
}

impl Rig {
    /// Transfers of up to 128 KiB, and a pool of 8 MiB.
    pub fn new(fabric: impl Fabric) -> Self {
        Self::with(fabric, |_| {})
    }

    /// Transfers of up to 64 KiB, and a pool of one transfer.
    pub fn tight(fabric: impl Fabric) -> Self {
        Self::with(fabric, |it| (it.max_transfer_bytes, it.pool_bytes) = (64 << 10, 64 << 10))
    }

    /// As [`new`](Self::new), with other options.
    pub fn with(fabric: impl Fabric, change: impl FnOnce(&mut Options)) -> Self {
        Self::with_groups(fabric, 2, change)
    }

    /// As [`with`](Self::with), and with another number of poll groups.
    pub fn with_groups(
        mut fabric: impl Fabric,
        groups: usize,
        change: impl FnOnce(&mut Options),
    ) -> Self {
        let mut options = Options::default();
        (options.max_transfer_bytes, options.pool_bytes) = (128 << 10, 8 << 20);
        change(&mut options);
        let disk = Model::new(DISK_BYTES);
        let (target, groups) = serve(&options, &disk, groups);
        let address = fabric.listen(&target);
        target.add_listener(NQN, &address).unwrap();
        let tight = options.pool_bytes == options.max_transfer_bytes as usize;
        Self {
            target: Arc::new(target),
            disk,
            address,
            rng: fastrand::Rng::with_seed(0),
            nudge_disk: false,
            options,
            fabric: Box::new(fabric),
            uncached_buffers: tight.then(|| groups[0].statistics().buffers_available),
            groups,
            ends: Vec::new(),
            now: Instant::now(),
            quiet_steps: 0,
        }
    }

    /// Opens a connection, and sends no command.
    pub fn dial(&mut self) -> Queue {
        let link = Some(self.fabric.dial(&self.address, DEPTH, self.rng.u64(..)));
        let (replies, outstanding) = Default::default();
        self.ends.push(End { link, replies, outstanding, last_cid: 0, stalled: false });
        Queue(self.ends.len() - 1)
    }

    /// A queue's link, for what only its transport can do.
    pub fn link<L: Link>(&mut self, queue: Queue) -> &mut L {
        let link: &mut dyn Any = self.ends[queue.0].link.as_deref_mut().unwrap();
        link.downcast_mut().unwrap()
    }

    /// Drops a connection, with whatever it has not sent.
    pub fn hang_up(&mut self, queue: Queue) {
        self.ends[queue.0].link = None;
    }

    /// A stalled host sends commands, but takes nothing in and so supplies no data.
    pub fn stall(&mut self, queue: Queue, stalled: bool) {
        self.ends[queue.0].stalled = stalled;
    }

    /// Whether either side has ended a connection, as far as the host knows.
    pub fn is_closed(&self, queue: Queue) -> bool {
        self.ends[queue.0].link.as_ref().is_none_or(|link| link.is_closed())
    }

    /// Waits for the target to end a connection.
    #[track_caller]
    pub fn await_close(&mut self, queue: Queue) {
        self.stall(queue, false);
        self.until(|rig| rig.is_closed(queue));
    }

    /// Takes an identifier for a command that the test sends its own way.
    pub fn ticket(&mut self, queue: Queue) -> Ticket {
        let end = &mut self.ends[queue.0];
        end.last_cid = end.last_cid.wrapping_add(1);
        end.outstanding.push(end.last_cid);
        Ticket { queue, cid: end.last_cid }
    }

    /// Queues a command.
    pub fn submit(&mut self, queue: Queue, mut command: Command, data: Data) -> Ticket {
        let ticket = self.ticket(queue);
        command.cid.set(ticket.cid);
        self.ends[queue.0].link.as_mut().unwrap().submit(command, data);
        ticket
    }

    /// Whether a command's reply has come.
    pub fn is_answered(&self, ticket: Ticket) -> bool {
        !self.ends[ticket.queue.0].outstanding.contains(&ticket.cid)
    }

    /// Waits for a command's reply.
    #[track_caller]
    pub fn wait(&mut self, ticket: Ticket) -> Reply {
        self.until(|rig| rig.is_answered(ticket) || rig.is_closed(ticket.queue));
        let replies = &mut self.ends[ticket.queue.0].replies;
        let at = replies.iter().position(|reply| reply.completion.cid == ticket.cid);
        replies.swap_remove(at.expect("the connection ended without a reply"))
    }

    /// Sends a command and waits for its reply.
    #[track_caller]
    pub fn call(&mut self, queue: Queue, command: Command, data: Data) -> Reply {
        let ticket = self.submit(queue, command, data);
        self.wait(ticket)
    }

    /// Gives each link and each poll group one turn.
    pub fn step(&mut self) {
        let mut moved = false;
        for End { link, replies, outstanding, stalled, .. } in &mut self.ends {
            let Some(link) = link else { continue };
            let known = replies.len();
            moved |= !*stalled && link.receive(replies);
            moved |= link.send();
            for reply in &replies[known..] {
                let at = outstanding.iter().position(|&cid| reply.completion.cid == cid);
                outstanding.swap_remove(at.expect("a reply to no outstanding command"));
            }
        }
        for group in &mut self.groups {
            group.poll(self.now);
        }
        if self.fabric.wants_hand_over() {
            self.hand_over();
            moved = true;
        }
        self.quiet_steps = if moved { 0 } else { self.quiet_steps + 1 };
        match self.quiet_steps {
            0..3 => {}
            // Retries are due now. Beyond that, it is the kernel or another thread that is slow.
            3..20 => self.now += Duration::from_millis(5),
            _ => {
                thread::sleep(Duration::from_micros(500));
                self.now += Duration::from_micros(100);
            }
        }
    }

    /// Steps until `done`.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        self.quiet_steps = 0;
        while !done(self) {
            assert!(start.elapsed() < TIMEOUT, "stuck with {:?}", self.statistics());
            if self.nudge_disk && self.quiet_steps > QUIET_STEPS && self.disk.stalled() > 0 {
                self.disk.release(self.rng.usize(..self.disk.stalled()));
                self.quiet_steps = 0;
            }
            self.step();
        }
    }

    /// Steps until nothing moves: for checking that something does not happen.
    pub fn settle(&mut self) {
        self.until(|rig| rig.quiet_steps >= QUIET_STEPS);
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Lets virtual time pass.
    pub fn advance(&mut self, time: Duration) {
        self.settle();
        for _ in 0..time.as_millis() / 250 {
            self.now += Duration::from_millis(250);
            self.quiet_steps = 0;
            self.step();
        }
        self.settle();
    }

    /// Starts a control call on a thread of its own.
    pub fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Target) -> T + Send + 'static,
    ) -> thread::JoinHandle<T> {
        let target = self.target.clone();
        thread::spawn(move || call(&target))
    }

    /// Steps until a call that was [started](Self::start) has returned.
    #[track_caller]
    pub fn join<T>(&mut self, call: thread::JoinHandle<T>) -> T {
        self.until(|_| call.is_finished());
        call.join().unwrap()
    }

    /// Makes a control call that waits for the poll groups.
    #[track_caller]
    pub fn control<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&Target) -> T + Send + 'static,
    ) -> T {
        self.join(self.start(call))
    }

    /// What each poll group holds.
    pub fn statistics(&self) -> Vec<Statistics> {
        self.groups.iter().map(PollGroup::statistics).collect()
    }

    /// The sum of one figure over the poll groups.
    pub fn total(&self, figure: impl Fn(&Statistics) -> usize) -> usize {
        self.statistics().iter().map(figure).sum()
    }
}

/// A target that has the rig's subsystem and no listener.
fn serve(options: &Options, disk: &Arc<Model>, groups: usize) -> (Target, Vec<PollGroup>) {
    let (target, groups) = Target::manual(options, NonZero::new(groups).unwrap()).unwrap();
    let mut open = SubsystemOptions::default();
    open.allow_any_host = true;
    target.add_subsystem(NQN, &open).unwrap();
    target.add_namespace(NQN, disk.clone(), &NamespaceOptions::default()).unwrap();
    (target, groups)
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        self.ends.clear();
        self.disk.set(|it| *it = Behaviour::default());
        self.disk.resume();
        self.until(|rig| rig.total(|group| group.queues) == 0);
        for group in self.statistics() {
            assert_eq!((group.requests, group.buffers_held), (0, 0), "{group:?}");
            assert!(self.uncached_buffers.is_none_or(|all| all == group.buffers_available));
        }
        assert_eq!(self.disk.leases(), 0, "a lease never ended");
    }
}

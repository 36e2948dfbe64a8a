//! One I/O thread's loop.

mod accept;
mod admission;
mod clock;
mod core;
mod execute;
mod express;
mod fused;
mod handler;
mod hold;
mod inquiry;
mod message;
mod migrate;
mod nvm;
mod offload;
mod ordering;
mod pause;
mod queue;
mod request;
mod slots;
mod staged;
mod throttle;
mod view;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use longbus_reactor::{Event, Events, Reactor, Spin};
use serde_json::Value;
use slab::Slab;

use self::accept::Acceptor;
pub(crate) use self::clock::Clock;
pub(crate) use self::core::{Action, Core};
pub(crate) use self::fused::MAX_BLOCKS as MAX_FUSED_BLOCKS;
pub use self::handler::{Call, Handler, Handlers};
pub(crate) use self::message::Message;
pub(crate) use self::migrate::Arrival;
pub(crate) use self::nvm::COMMANDS as NVM_COMMANDS;
pub(crate) use self::offload::Offload;
pub(crate) use self::pause::Order;
use self::pause::Pause;
pub use self::queue::{Queue, QueueState};
pub(crate) use self::request::Outcome;
pub(crate) use self::slots::{Stage, Step};
pub(crate) use self::staged::{MAX_COPY_BLOCKS, MAX_COPY_RANGES};
use crate::model::{Barrier, Driver, Shared};
use crate::transport::{Cx, Group, Request};

/// How often requests are retried that wait for something which announces nothing.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// How long a stopping target waits for the commands in flight to be answered.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What a poll group is made from, on the thread that will run it.
pub(crate) struct Seed {
    pub shared: Arc<Shared>,
    pub index: usize,
    pub reactor: Reactor,
    pub inbox: mpsc::Receiver<Message>,
}

/// The queues of one thread, with their requests and their share of the pool.
pub struct PollGroup {
    // Declared first, so that transports let go of memory before the core does.
    members: Slab<Member>,
    core: Core,
    acceptor: Acceptor,
    /// Closed when the group has stopped, so that no sender waits for it.
    inbox: Option<mpsc::Receiver<Message>>,
    /// Lent out while its events are handled.
    events: Option<Events>,
    /// Who waits for the commands in flight to be answered, and since when.
    draining: Vec<(Duration, Barrier)>,
    /// Who waits for the group to stop.
    stopping: Vec<Barrier>,
    pause: Pause,
    /// It reads the time itself, and can do so again within a turn.
    real_time: bool,
}

/// One transport's part of the group.
struct Member {
    group: Box<dyn Group>,
    driver: Arc<Driver>,
}

/// What an event is for.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Wake,
    /// By port identifier.
    Listener(u32),
    /// By member, and the member's own token.
    Member(u32, u32),
}

impl Token {
    const LISTENERS: u32 = u32::MAX - 1;
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Wake => Reactor::WAKE_TOKEN,
            Token::Listener(port) => Self::from(Token::LISTENERS) << 32 | Self::from(port),
            Token::Member(member, own) => Self::from(member) << 32 | Self::from(own),
        }
    }
}

impl From<u64> for Token {
    #[expect(clippy::cast_possible_truncation, reason = "it takes the two halves apart")]
    fn from(token: u64) -> Self {
        match ((token >> 32) as u32, token as u32) {
            _ if token == Reactor::WAKE_TOKEN => Self::Wake,
            (Self::LISTENERS, port) => Self::Listener(port),
            (member, own) => Self::Member(member, own),
        }
    }
}

/// What a poll group holds at one moment, and has done so far.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Queues, those being torn down included.
    pub queues: usize,
    /// Requests in any state.
    pub requests: usize,
    /// Of those, how many wait for buffers.
    pub awaiting_buffers: usize,
    /// Buffers of the pool that requests hold.
    pub buffers_held: usize,
    /// Buffers that the group could take.
    pub buffers_available: usize,
    /// How many admin queues have ever connected.
    pub admin_connects: u64,
    /// How many I/O queues have.
    pub io_connects: u64,
    /// How many I/O commands were ever answered.
    pub io_commands: u64,
    /// Each transport's name and own counters.
    pub transports: Vec<(String, Value)>,
}

impl PollGroup {
    pub(crate) fn new(Seed { shared, index, reactor, inbox }: Seed) -> Self {
        Self {
            members: Slab::new(),
            core: Core::new(shared, index, reactor),
            acceptor: Acceptor::default(),
            inbox: Some(inbox),
            events: Some(Events::new()),
            draining: Vec::new(),
            stopping: Vec::new(),
            pause: Pause::default(),
            real_time: false,
        }
    }

    /// Does what can be done at `now` without waiting, and returns whether there was anything.
    ///
    /// Timeouts count at most one second of each step that `now` takes.
    pub fn poll(&mut self, now: Instant) -> bool {
        if self.core.paused {
            return self.paused_turn(now);
        }
        self.wait(Some(Duration::ZERO));
        self.turn(now)
    }

    /// What the group holds now.
    pub fn statistics(&self) -> Statistics {
        let own =
            |(_, member): (_, &Member)| (member.driver.name.clone(), member.group.statistics());
        Statistics { transports: self.members.iter().map(own).collect(), ..self.core.statistics() }
    }

    /// Runs until the target stops.
    pub(crate) fn run(mut self) {
        let mut spin = Spin::new(self.core.shared.options.spin);
        let mut now = Instant::now();
        self.real_time = true;
        while self.inbox.is_some() {
            if self.core.paused {
                self.core.reactor.wait_for_wake(self.paused_patience());
                now = Instant::now();
                self.paused_turn(now);
                continue;
            }
            self.core.spinning = spin.should_poll(now);
            let patience =
                if self.core.spinning { Some(Duration::ZERO) } else { self.patience(now) };
            self.wait(patience);
            now = Instant::now();
            if self.turn(now) {
                let found = std::mem::replace(&mut now, Instant::now());
                spin.worked(found, now);
            }
        }
    }

    /// How long the thread may sleep. With nothing to look after, that is for ever.
    fn patience(&mut self, now: Instant) -> Option<Duration> {
        let timed = !self.core.queues.is_empty() || self.acceptor.is_paused();
        let own = match self.core.needs_retry() {
            true => Some(RETRY_INTERVAL),
            false => timed.then(|| self.core.clock.until_tick(now)),
        };
        let mut shortest = own;
        self.each_member(|group, cx| {
            shortest = [shortest, group.prepare_sleep(cx)].into_iter().flatten().min();
        });
        let has_work = !self.core.actions.is_empty() || self.core.lock_released;
        if has_work { Some(Duration::ZERO) } else { shortest }
    }

    fn wait(&mut self, patience: Option<Duration>) {
        let events = self.events.get_or_insert_default();
        self.core.reactor.wait(events, patience).expect("the group's own epoll descriptor works");
    }

    fn turn(&mut self, now: Instant) -> bool {
        let events = self.events.take().unwrap_or_default();
        let mut worked = false;
        self.core.clock.set_instant(now);
        for event in events.iter() {
            (worked, self.core.spinning) = (true, false);
            self.handle(event);
            // Answering each connection at once keeps its data in the CPU's cache.
            self.deliver();
        }
        self.events = Some(events);
        self.each_member(|group, cx| worked |= group.poll(cx));
        if self.core.clock.advance(now) {
            self.core.tick();
            self.acceptor.resume(&self.core);
            self.each_member(|group, cx| group.tick(cx));
        }
        if !self.stopping.is_empty() {
            self.core.close_where(|_| true, None, None);
        }
        // The last round finds nothing, and so has passed every operation to the kernel.
        while self.deliver() | self.core.progress(now) {
            worked = true;
        }
        self.draining.retain(|&(since, _)| {
            !self.core.is_drained() && !self.core.clock.has_passed(since, DRAIN_TIMEOUT)
        });
        if self.core.queues.is_empty() && !self.stopping.is_empty() {
            self.members.clear();
            self.core.views.clear();
            (self.inbox, self.stopping) = (None, Vec::new());
        }
        worked
    }

    fn handle(&mut self, event: Event) {
        match event.token.into() {
            Token::Wake => self.read_mail(),
            Token::Listener(port) => self.acceptor.accept(&mut self.core, port),
            Token::Member(member, token) => {
                if let Some(Member { group, .. }) = self.members.get_mut(member as usize) {
                    group.ready(&mut Cx { core: &mut self.core, member }, token, event);
                }
            }
        }
    }

    /// Makes the calls that the core has queued for transports. Returns whether there were any.
    fn deliver(&mut self) -> bool {
        let any = !self.core.actions.is_empty() || !self.core.tallies.is_empty();
        if any {
            self.core.io.publish();
            if self.real_time {
                self.core.clock.set_instant(Instant::now());
            }
            self.core.count_tallies();
        }
        loop {
            while let Some((queue, action)) = self.core.actions.pop_front() {
                let Some(found) = self.core.find_queue(queue) else { continue };
                let (member, open) = (found.member, found.is_open());
                let group = &mut self.members[member as usize].group;
                let cx = &mut Cx { core: &mut self.core, member };
                match action {
                    Action::Remove => group.remove(cx, queue),
                    Action::Respond(id) if open => {
                        let completion = cx.core.completion(id);
                        group.respond(cx, Request { id, queue }, completion);
                    }
                    Action::Fetch(id) if open => group.fetch_data(cx, Request { id, queue }),
                    Action::Respond(id) | Action::Fetch(id) => cx.core.free(id),
                    Action::Abort(id) if open && cx.core.slots.is(id, Stage::Fetching) => {
                        group.abort(cx, id);
                    }
                    Action::Abort(_) => {}
                }
            }
            self.each_member(|group, cx| group.flush(cx));
            if self.core.actions.is_empty() {
                return any;
            }
        }
    }

    fn each_member(&mut self, mut call: impl FnMut(&mut dyn Group, &mut Cx<'_>)) {
        for (index, Member { group, .. }) in &mut self.members {
            call(group.as_mut(), &mut Cx { core: &mut self.core, member: small(index) });
        }
    }
}

/// An index into one of a group's tables, none of which can reach 2^32 entries.
#[inline]
fn small(index: usize) -> u32 {
    u32::try_from(index).expect("tables are bounded by the limits on connections and queues")
}

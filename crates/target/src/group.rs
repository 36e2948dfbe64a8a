//! One I/O thread's loop.

mod accept;
mod mail;
mod migrate;
mod order;
mod pause;
mod polling;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use longbus_reactor::{Event, Events, Reactor};
use slab::Slab;

use self::accept::Acceptor;
pub(crate) use self::order::{Endpoint, HandoverStep, Mail, Mailboxes, Order, SavedQueue};
use self::pause::Pause;
use self::polling::{Awaited, InFlight, Polling};
use crate::core::{Action, Core, RETRY_INTERVAL};
use crate::handles::{QueueId, Request, small};
use crate::model::{Barrier, Driver, Shared};
use crate::request::Stage;
use crate::statistics::Statistics;
use crate::transport::{Cx, Group, Token};

/// How long a stopping target waits for the commands in flight to be answered.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What a poll group is made from, on the thread that will run it.
pub(crate) struct Seed {
    pub shared: Arc<Shared>,
    pub index: usize,
    pub reactor: Reactor,
    pub inbox: mpsc::Receiver<Mail>,
    pub mailboxes: Mailboxes,
}

/// The queues of one thread, with their requests and their share of the pool.
pub struct PollGroup {
    // Declared first, so that transports let go of memory before the core does.
    members: Slab<Member>,
    core: Core,
    acceptor: Acceptor,
    /// Closed when the group has stopped, so that no sender waits for it.
    inbox: Option<mpsc::Receiver<Mail>>,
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

impl PollGroup {
    pub(crate) fn new(Seed { shared, index, reactor, inbox, mailboxes }: Seed) -> Self {
        Self {
            members: Slab::new(),
            core: Core::new(shared, index, reactor),
            acceptor: Acceptor::new(mailboxes),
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
        let mut polling = Polling::new(self.core.shared.options.spin);
        let mut now = Instant::now();
        self.real_time = true;
        while self.inbox.is_some() {
            if self.core.paused {
                self.core.reactor.wait_for_wake(self.pause.timeout());
                now = Instant::now();
                self.paused_turn(now);
                continue;
            }
            let awaited = polling.awaited(now);
            self.core.spinning = awaited == Some(Awaited::Host);
            let timeout =
                if awaited.is_some() { Some(Duration::ZERO) } else { self.sleep_timeout(now) };
            self.wait(timeout);
            now = Instant::now();
            if self.turn(now) {
                let found = std::mem::replace(&mut now, Instant::now());
                let operations = self.core.completions.outstanding;
                let in_kernel = self.core.views.io.has_transfers();
                polling.worked(found, now, InFlight { operations, in_kernel });
            }
        }
    }

    /// How long the thread may sleep. With nothing to look after, that is for ever.
    fn sleep_timeout(&mut self, now: Instant) -> Option<Duration> {
        let timed = !self.core.queues.is_empty() || self.acceptor.is_paused();
        let own = match self.core.needs_retry() {
            true => Some(RETRY_INTERVAL),
            false => timed.then(|| self.core.clock.until_tick(now)),
        };
        let mut shortest = own;
        self.each_member(|group, cx| {
            shortest = [shortest, group.prepare_sleep(cx)].into_iter().flatten().min();
        });
        self.core.locks.unlock_ahead(&mut self.core.views);
        let has_work = !self.core.actions.is_empty()
            || self.core.locks.any_granted()
            || !self.core.completions.is_empty();
        if has_work { Some(Duration::ZERO) } else { shortest }
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let events = self.events.get_or_insert_default();
        self.core.reactor.wait(events, timeout).expect("the group's own epoll descriptor works");
    }

    fn turn(&mut self, now: Instant) -> bool {
        let events = self.events.take().unwrap_or_default();
        let mut worked = false;
        self.core.clock.set_instant(now);
        self.core.completions.begin_turn();
        // epoll lists those that were still ready after the last round first. The others have had no turn.
        for event in events.iter().rev() {
            self.core.spinning = false;
            worked |= self.handle(event);
            // Answering each connection at once keeps its data in the CPU's cache.
            self.deliver();
            // The storage starts on its commands while the next connection is read.
            self.core.completions.poll(&mut self.core.views.io);
        }
        self.events = Some(events);
        self.each_member(|group, cx| worked |= group.poll(cx));
        if self.core.clock.advance(now) {
            self.core.tick();
            self.acceptor.resume(&self.core.reactor);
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
            self.inbox = None;
            self.stopping = Vec::new();
        }
        worked
    }

    /// Returns false for a wake-up without mail, which may be for a completion that was taken already.
    fn handle(&mut self, event: Event) -> bool {
        match event.token.into() {
            Token::Wake => return self.read_mail(),
            Token::Listener(port) => self.acceptor.accept(&mut self.core, port),
            Token::Member(member, token) => {
                if let Some(Member { group, .. }) = self.members.get_mut(member as usize) {
                    group.ready(&mut Cx { core: &mut self.core, member }, token, event);
                }
            }
        }
        true
    }

    /// Makes the calls that the core has queued for transports. Returns whether there were any.
    fn deliver(&mut self) -> bool {
        self.core.locks.unlock_ahead(&mut self.core.views);
        let any = !self.core.actions.is_empty() || self.core.accounting.has_tallies();
        if any {
            self.core.views.io.publish();
            if self.real_time {
                self.core.clock.set_instant(Instant::now());
            }
            let Core { accounting, queues, views, clock, .. } = &mut self.core;
            accounting.count_tallies(queues, views, clock);
        }
        loop {
            while let Some((queue, action)) = self.core.actions.pop_front() {
                let Some(found) = self.core.queues.find(queue) else { continue };
                let member = found.member;
                let open = found.is_open();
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
                    Action::Abort(id) if open && cx.core.requests.is(id, &Stage::Fetching) => {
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

    /// Calls the transport of a queue, unless that has closed or gone.
    fn if_open(&mut self, queue: QueueId, call: impl FnOnce(&mut dyn Group, &mut Cx<'_>)) {
        let open = self.core.queues.find(queue).filter(|queue| queue.is_open());
        if let Some(member) = open.map(|queue| queue.member) {
            let cx = &mut Cx { core: &mut self.core, member };
            call(self.members[member as usize].group.as_mut(), cx);
        }
    }

    fn each_member(&mut self, mut call: impl FnMut(&mut dyn Group, &mut Cx<'_>)) {
        for (index, Member { group, .. }) in &mut self.members {
            call(group.as_mut(), &mut Cx { core: &mut self.core, member: small(index) });
        }
    }
}

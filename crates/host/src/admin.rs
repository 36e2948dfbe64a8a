//! The admin queue, which callers share with keep-alives and event requests.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use longbus_wire::Command;
use longbus_wire::opcode::admin;

use crate::{Data, Done, Error, Queue, Result};

/// Tags of the three kinds of command.
const CALL: u64 = 0;
const KEEP_ALIVE: u64 = 1;
const EVENT: u64 = 2;

/// Something that a controller announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Its type: 0 for an error, 1 for health, 2 for a notice.
    pub kind: u8,
    /// Which one of that type.
    pub information: u8,
    /// The log page that says more. Reading it lets the controller announce this type again.
    pub log_page: u8,
}

#[derive(Debug)]
pub struct Admin {
    queue: Queue,
    /// How often to send Keep Alive, and when next.
    keep_alive: Option<(Duration, Instant)>,
    keep_alive_pending: bool,
    event_requested: bool,
    event: Option<Done>,
    answer: Option<Done>,
}

impl Admin {
    pub fn call(&mut self, command: Command, data: Data) -> Result<Done> {
        if command.opcode == admin::ASYNC_EVENT_REQUEST {
            return Err(Error::Argument("an event request would block: use `next_event`"));
        }
        self.queue.submit(command, data, CALL)?;
        loop {
            let progress = self.turn(Duration::MAX);
            if let Some(done) = self.answer.take() {
                return Ok(done);
            }
            progress?;
        }
    }

    pub fn next_event(&mut self, longest: Duration) -> Result<Option<Event>> {
        if !self.event_requested {
            self.queue.submit(Command::new(admin::ASYNC_EVENT_REQUEST, 0), Data::None, EVENT)?;
            self.event_requested = true;
        }
        let started = Instant::now();
        while self.event.is_none() {
            let progress = self.turn(longest.saturating_sub(started.elapsed()));
            if self.event.is_none() && progress.map(|()| started.elapsed() >= longest)? {
                break;
            }
        }
        let Some(done) = self.event.take() else { return Ok(None) };
        self.event_requested = false;
        let [kind, information, log_page, ..] = done.success()?.completion.result.to_bytes();
        Ok(Some(Event { kind: kind & 7, information, log_page }))
    }

    /// Sends Keep Alive if it is due, and sorts the answers that come within `longest`.
    pub fn turn(&mut self, mut longest: Duration) -> Result<()> {
        if let Some((period, due)) = &mut self.keep_alive {
            let now = Instant::now();
            if now >= *due {
                *due = now + *period;
                if !std::mem::replace(&mut self.keep_alive_pending, true) {
                    self.queue.submit(
                        Command::new(admin::KEEP_ALIVE, 0),
                        Data::None,
                        KEEP_ALIVE,
                    )?;
                }
            }
            longest = longest.min(*due - now);
        }
        let mut progress = self.queue.turn(longest);
        while let Some(done) = self.queue.pop() {
            match done.tag {
                CALL => self.answer = Some(done),
                EVENT => self.event = Some(done),
                _ => {
                    self.keep_alive_pending = false;
                    if let Err(error) = done.success() {
                        progress = Err(self.queue.fail(error));
                    }
                }
            }
        }
        progress
    }
}

/// The admin queue, and the thread that tends it between calls.
#[derive(Debug)]
pub struct SharedAdmin {
    admin: Arc<Mutex<Admin>>,
    /// Dropping the sender ends the thread.
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
}

impl SharedAdmin {
    pub fn new(queue: Queue) -> Self {
        let admin = Admin {
            queue,
            keep_alive: None,
            keep_alive_pending: false,
            event_requested: false,
            event: None,
            answer: None,
        };
        Self { admin: Arc::new(Mutex::new(admin)), keeper: None }
    }

    pub fn lock(&self) -> MutexGuard<'_, Admin> {
        lock(&self.admin)
    }

    pub fn start_keep_alive(&mut self, period: Duration) -> Result<()> {
        self.lock().keep_alive = Some((period, Instant::now() + period));
        let admin = Arc::clone(&self.admin);
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("keep-alive".into()).spawn(move || {
            // Every other turn only collects the answer. An error stays in the queue for callers.
            while stopped.recv_timeout(period / 2) == Err(RecvTimeoutError::Timeout)
                && lock(&admin).turn(Duration::ZERO).is_ok()
            {}
        })?;
        self.keeper = Some((stop, thread));
        Ok(())
    }

    pub fn stop_keep_alive(&mut self) {
        if let Some((stop, thread)) = self.keeper.take() {
            drop(stop);
            // If it panicked, it has said so.
            let _ = thread.join();
            self.lock().keep_alive = None;
        }
    }
}

impl Drop for SharedAdmin {
    fn drop(&mut self) {
        self.stop_keep_alive();
    }
}

fn lock(admin: &Mutex<Admin>) -> MutexGuard<'_, Admin> {
    admin.lock().expect("nothing panics while it holds the admin queue")
}

//! One move as its callers see it, and the thread that does its reading.

use std::ops::{ControlFlow, Range};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use longbus_api::calls::{Move, MoveDisk, MoveState};
use longbus_block::{Mirror, Pace};

use super::ends::Ends;
use crate::error::Error;
use crate::lock;

/// A move fails once it has held up a change for this long: half of what Linux gives a command.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// How long work that is to stop may take to close its disks. Work that hangs is left behind.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Job {
    state: Mutex<State>,
    changed: Condvar,
    max_bytes_per_second: Option<u64>,
    pub overwrite: bool,
}

struct State {
    report: Move,
    is_cancelled: bool,
    /// Its work is to end, after a cancellation or a failure.
    must_stop: bool,
}

impl Job {
    pub fn new(Ends { source, destination, .. }: &Ends, call: &MoveDisk) -> Self {
        let report = Move {
            name: source.definition.name.clone(),
            from: source.definition.storage.to_string(),
            to: destination.definition.storage.to_string(),
            state: if call.overwrite { MoveState::Erasing } else { MoveState::Checking },
            done_bytes: 0,
            total_bytes: destination.open.info().size_bytes,
            error: None,
            still_declared: false,
        };
        tracing::info!("moving disk {:?} from {:?} to {:?}", report.name, report.from, report.to);
        Self {
            state: Mutex::new(State { report, is_cancelled: false, must_stop: false }),
            changed: Condvar::new(),
            max_bytes_per_second: call.max_bytes_per_second,
            overwrite: call.overwrite,
        }
    }

    pub fn report(&self) -> Move {
        lock(&self.state).report.clone()
    }

    pub fn cancel(&self) {
        lock(&self.state).is_cancelled = true;
        self.stop();
    }

    fn stop(&self) {
        lock(&self.state).must_stop = true;
        self.changed.notify_all();
    }

    /// Goes on to the next state, unless it has been cancelled.
    pub fn enter(&self, next: MoveState, total_bytes: u64) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if state.is_cancelled {
            return Err(cancelled());
        }
        state.report.state = next;
        state.report.done_bytes = if next == MoveState::Switching { total_bytes } else { 0 };
        state.report.total_bytes = total_bytes;
        Ok(())
    }

    /// A move that is done says whether its source is still declared.
    pub fn end(&self, outcome: Result<bool, Error>) {
        let mut state = lock(&self.state);
        let State { report, is_cancelled, .. } = &mut *state;
        let Move { name, from, to, .. } = report.clone();
        match outcome {
            Ok(still_declared) => {
                tracing::info!("disk {name:?} has moved to {to:?}");
                report.state = MoveState::Done;
                report.still_declared = still_declared;
            }
            Err(_) if *is_cancelled => {
                tracing::info!("disk {name:?} stays on {from:?}: its move was cancelled");
                report.state = MoveState::Cancelled;
            }
            Err(error) => {
                tracing::error!("disk {name:?} stays on {from:?}: {error}");
                report.state = MoveState::Failed;
                report.error = Some(error.to_string());
            }
        }
        self.changed.notify_all();
    }

    pub fn await_end(&self, deadline: Instant) {
        self.wait(deadline, |state| state.report.state.is_over());
    }

    /// Says whether `is_reached` came true before the deadline.
    fn wait(&self, deadline: Instant, is_reached: impl Fn(&State) -> bool) -> bool {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), timeout, |it| !is_reached(it));
        is_reached(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Notes progress, and waits until what has been read since `due` fits the rate.
    fn pace(&self, read: Range<u64>, due: &mut Instant) -> ControlFlow<()> {
        lock(&self.state).report.done_bytes = read.end;
        if let Some(rate) = self.max_bytes_per_second {
            let share = Duration::from_secs_f64((read.end - read.start) as f64 / rate as f64);
            // Time that storage has wasted is not made up for.
            *due = (*due + share).max(Instant::now());
        }
        match self.wait(*due, |state| state.must_stop) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    /// Has another thread do `work`, so that storage that hangs keeps neither hosts nor a
    /// cancellation waiting.
    pub fn supervise(
        self: &Arc<Self>,
        mirror: &Mirror,
        work: impl FnOnce(Pace<'_>) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let (done, outcome) = mpsc::channel();
        let job = self.clone();
        let run = move || {
            let mut due = Instant::now();
            done.send(work(&mut |read| job.pace(read, &mut due)))
        };
        let spawned = thread::Builder::new().name("longbus-copy".into()).spawn(run);
        spawned.map_err(|error| Error::invalid(format!("cannot start a thread: {error}")))?;
        let error = loop {
            match outcome.recv_timeout(LOOK_INTERVAL) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => break Error::invalid("its thread failed"),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if lock(&self.state).is_cancelled {
                break cancelled();
            }
            if let Some(error) = mirror.failure() {
                break Error::invalid(error);
            }
            if mirror.longest_wait() > STALL_TIMEOUT {
                break Error::invalid(format!("its storage did not answer in {STALL_TIMEOUT:?}"));
            }
        };
        mirror.abandon();
        self.stop();
        // Its result adds nothing.
        let _ = outcome.recv_timeout(STOP_TIMEOUT);
        Err(error)
    }
}

fn cancelled() -> Error {
    Error::invalid("the move was cancelled")
}

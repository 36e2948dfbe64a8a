//! Stopping a target, whatever its disks do.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{iter, mem};

use super::flushes::Flushes;
use super::ports::Transports;
use crate::group::{HandoverStep, Order};
use crate::model::{Barrier, lock};
use crate::{Error, Target};

/// If a step takes longer than this, the disks are flushed without waiting for its end.
const GRACE: Duration = Duration::from_millis(100);
/// How often a wait for the poll groups looks at the flushes and the clock.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// The log first says what is awaited after this long, and then each time that has doubled.
const FIRST_REPORT: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(100);
const MOST_NAMED: usize = 10;

pub(super) fn run(target: &Target) -> Result<(), Error> {
    let threads = mem::take(&mut *lock(&target.threads));
    let mut shutdown = Shutdown {
        target,
        paused: target.shared.paused.load(Ordering::Relaxed),
        began: Instant::now(),
        next_report: FIRST_REPORT,
        flushes: Flushes::default(),
    };
    // No group closes a queue until all have drained: an admin queue takes its I/O queues along.
    if !shutdown.paused {
        shutdown.order_all(Order::Drain)?;
    }
    shutdown.order_all(Order::Stop)?;
    for thread in threads {
        // A panic has been printed already, and the disks still need their flush.
        let _ = thread.join();
    }
    *lock(&target.transports) = Transports::default();
    shutdown.flush();
    let config = mem::take(&mut *lock(&target.shared.config));
    for subsystem in config.subsystems.values() {
        drop(mem::take(&mut subsystem.state().namespaces));
    }
    while !shutdown.flushes.poll(LOOK_INTERVAL) {
        shutdown.check_time()?;
    }
    shutdown.flushes.result()
}

struct Shutdown<'a> {
    target: &'a Target,
    paused: bool,
    began: Instant,
    next_report: Duration,
    flushes: Flushes,
}

impl Shutdown<'_> {
    /// Gives every group an order, and waits until it has been carried out.
    fn order_all(&mut self, order: fn(Barrier) -> Order) -> Result<(), Error> {
        let (open, closed) = mpsc::channel::<()>();
        let barrier = Barrier::new(move || drop(open));
        self.target.order_all(|| order(barrier.clone()));
        drop(barrier);
        let mut flush_at = Some(Instant::now() + GRACE);
        while closed.recv_timeout(LOOK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if flush_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.flush();
            }
            self.flushes.poll(Duration::ZERO);
            if let Err(error) = self.check_time() {
                // Whatever can still stop, does.
                self.target.order_all(|| Order::Stop(Barrier::new(|| ())));
                return Err(error);
            }
        }
        Ok(())
    }

    /// Starts a flush of each disk that has a cache.
    fn flush(&mut self) {
        // The kernel reports a lost write to one flush only, which must be the other target's.
        if self.paused {
            return;
        }
        let subsystems = lock(&self.target.shared.config).subsystems.clone();
        let mut seen = HashSet::new();
        for subsystem in subsystems.values() {
            let namespaces = Vec::from_iter(subsystem.state().namespaces.values().cloned());
            for namespace in namespaces {
                if super::has_cache(&namespace.info)
                    && seen.insert(Arc::as_ptr(&namespace.backend).addr())
                {
                    self.flushes.start(&namespace.backend);
                }
            }
        }
    }

    fn check_time(&mut self) -> Result<(), Error> {
        let waited = self.began.elapsed();
        let timeout = self.target.shared.options.shutdown_timeout;
        if waited >= timeout {
            return Err(Error::Unfinished { left: self.awaited(), timeout });
        }
        if waited >= self.next_report {
            self.next_report = waited * 2;
            tracing::warn!(
                "stopping: after {} s, waiting for {}",
                waited.as_secs(),
                self.awaited()
            );
        }
        Ok(())
    }

    /// Names the disks that have a command or a flush under way.
    fn awaited(&self) -> String {
        let (reply, answers) = mpsc::channel();
        self.target.order_all(|| Order::Handover(HandoverStep::ListBusy(reply.clone())));
        drop(reply);
        let busy = iter::from_fn(|| answers.recv_timeout(ANSWER_TIMEOUT).ok());
        let flushing = self.flushes.unfinished().map(|disk| format!("{disk:?}"));
        let all: BTreeSet<_> = busy.chain(flushing).collect();
        let named = Vec::from_iter(all.iter().take(MOST_NAMED).map(String::as_str)).join(", ");
        match all.len() {
            0 => "hosts or I/O threads".to_owned(),
            1..=MOST_NAMED => named,
            count => format!("{named} and {} more", count - MOST_NAMED),
        }
    }
}

//! The threads that all disks share, and the rule by which they do.
//!
//! Disks stall together when they lie on one file system or device, so threads are shared out by
//! that *domain*. A domain's first thread is always granted. Further ones come out of
//! [`SHARED_THREADS`], and only while the domain holds no more than are left. A queue's threads
//! after its first are granted likewise, out of what its domain could still have.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// The threads that domains have beyond their first, all together.
const SHARED_THREADS: usize = 128;
/// The most threads there are, however many domains have work.
const MAX_THREADS: usize = 2048;
/// A thread ends after this long without work.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// After the kernel has refused a thread, it is not asked again for this long.
const SPAWN_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);

/// Storage that stalls as a whole: the number of a block device, or of a file system's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Domain(pub(crate) u64);

impl Domain {
    /// No device has this number.
    pub(crate) const MEMORY: Self = Self(0);
}

/// A queue of work.
pub(super) trait Job: Send + Sync {
    fn domain(&self) -> Domain;

    /// Does some of the work. Returns whether there is more for this thread.
    fn run_batch(self: Arc<Self>) -> bool;
}

/// Wakes a thread that has been given a job, when it is dropped.
#[derive(Debug)]
pub(crate) struct Wake(Thread);

impl Drop for Wake {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

/// No thread could be had, and none will come by itself.
pub(super) struct NoThread;

#[derive(Default)]
pub(super) struct Pool {
    state: Mutex<State>,
    /// How many jobs wait for a thread, for those that take no lock.
    waiting_jobs: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// The domains that hold a thread. Only those have jobs that wait.
    shares: HashMap<Domain, Share>,
    /// The domains that have jobs that wait.
    backlog: VecDeque<Domain>,
    /// The threads that domains hold.
    held: usize,
    /// The one that worked last is used first, so that those which are not needed end.
    idle: Vec<Idle>,
    spawn_after: Option<Instant>,
}

#[derive(Default)]
struct Share {
    held: usize,
    waiting: VecDeque<Arc<dyn Job>>,
}

type Mailbox = Arc<Mutex<Option<Arc<dyn Job>>>>;

struct Idle {
    thread: Thread,
    mailbox: Mailbox,
}

impl Pool {
    /// Gives a job that has no thread one, now or when its turn comes.
    pub(super) fn start(&'static self, job: Arc<dyn Job>) -> Result<Option<Wake>, NoThread> {
        let domain = job.domain();
        let mut state = lock(&self.state);
        let Some(idle) = self.grant(&mut state, domain, 0) else {
            state.shares.contains_key(&domain).then_some(()).ok_or(NoThread)?;
            self.enqueue(&mut state, job);
            return Ok(None);
        };
        // The oldest job of the domain goes first.
        let waiting = &mut state.share(domain).waiting;
        let job = match waiting.pop_front() {
            Some(oldest) => {
                waiting.push_back(job);
                oldest
            }
            None => job,
        };
        Ok(Some(idle.assign(job)))
    }

    /// Gives a job that has some `threads` one more, if that takes nothing that others need.
    pub(super) fn widen(&'static self, job: Arc<dyn Job>, threads: usize) -> Option<Wake> {
        let domain = job.domain();
        let mut state = lock(&self.state);
        if state.shares.get(&domain).is_some_and(|share| !share.waiting.is_empty()) {
            return None;
        }
        self.grant(&mut state, domain, threads).map(|idle| idle.assign(job))
    }

    /// Charges an idle thread to `domain`, for a job that has some `threads` already.
    fn grant(&'static self, state: &mut State, domain: Domain, threads: usize) -> Option<Idle> {
        // The kernel's limit on tasks may be lower than ours, so one is kept for another domain.
        let spare = usize::from(state.shares.contains_key(&domain));
        if !state.allows(domain, threads) {
            return None;
        }
        while state.idle.len() <= spare {
            self.spawn(state)?;
        }
        state.charge(domain);
        state.idle.pop()
    }

    fn spawn(&'static self, state: &mut State) -> Option<()> {
        let is_too_soon = state.spawn_after.is_some_and(|due| Instant::now() < due);
        if is_too_soon || state.held + state.idle.len() >= MAX_THREADS {
            return None;
        }
        let mailbox = Mailbox::default();
        let own = Arc::clone(&mailbox);
        match thread::Builder::new().name("disk".to_owned()).spawn(move || self.work(&own)) {
            Ok(handle) => {
                state.idle.push(Idle { thread: handle.thread().clone(), mailbox });
                Some(())
            }
            Err(error) => {
                if state.spawn_after.replace(Instant::now() + SPAWN_RETRY_INTERVAL).is_none() {
                    tracing::warn!("disks wait for threads ({error}); raise the limit on tasks");
                }
                None
            }
        }
    }

    fn enqueue(&self, state: &mut State, job: Arc<dyn Job>) {
        let domain = job.domain();
        if state.share(domain).waiting.is_empty() {
            state.backlog.push_back(domain);
        }
        state.share(domain).waiting.push_back(job);
        self.waiting_jobs.fetch_add(1, Ordering::Relaxed);
    }

    fn work(&self, mailbox: &Mailbox) {
        while let Some(first) = self.await_job(mailbox) {
            let mut next = Some(first);
            while let Some(job) = next {
                let has_more = Arc::clone(&job).run_batch();
                next = match has_more && self.waiting_jobs.load(Ordering::Relaxed) == 0 {
                    true => Some(job),
                    false => self.next_job(job, has_more, mailbox),
                };
            }
        }
    }

    /// Sleeps until this idle thread is given a job. `None` means that it is to end.
    fn await_job(&self, mailbox: &Mailbox) -> Option<Arc<dyn Job>> {
        let deadline = Instant::now() + IDLE_LIMIT;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Some(job) = lock(mailbox).take() {
                return Some(job);
            }
            thread::park_timeout(left);
        }
        // Jobs are assigned under this lock.
        let mut state = lock(&self.state);
        state.idle.retain(|idle| !Arc::ptr_eq(&idle.mailbox, mailbox));
        lock(mailbox).take()
    }

    /// Ends this thread's turn at `job`. Returns another, or counts the thread as idle.
    fn next_job(
        &self,
        job: Arc<dyn Job>,
        has_more: bool,
        mailbox: &Mailbox,
    ) -> Option<Arc<dyn Job>> {
        let own = job.domain();
        let mut state = lock(&self.state);
        if has_more {
            self.enqueue(&mut state, job);
        }
        state.held -= 1;
        let share = state.share(own);
        share.held -= 1;
        let is_last = share.held == 0;
        let has_waiting = !share.waiting.is_empty();
        if is_last && !has_waiting {
            state.shares.remove(&own);
        }
        // A domain that has work keeps its last thread.
        let may_go =
            |&it: &Domain| if is_last && has_waiting { it == own } else { state.allows(it, 0) };
        let Some(place) = state.backlog.iter().position(may_go) else {
            state.idle.push(Idle { thread: thread::current(), mailbox: Arc::clone(mailbox) });
            return None;
        };
        let domain = state.backlog.remove(place)?;
        state.charge(domain);
        self.waiting_jobs.fetch_sub(1, Ordering::Relaxed);
        let next = state.share(domain).waiting.pop_front();
        if !state.share(domain).waiting.is_empty() {
            state.backlog.push_back(domain);
        }
        next
    }
}

impl State {
    /// Whether `domain` may have another thread, for a job that has some `threads` already.
    fn allows(&self, domain: Domain, threads: usize) -> bool {
        let left = SHARED_THREADS.saturating_sub(self.held.saturating_sub(self.shares.len()));
        self.shares.get(&domain).is_none_or(|share| share.held + 2 * threads <= left)
    }

    fn charge(&mut self, domain: Domain) {
        self.share(domain).held += 1;
        self.held += 1;
    }

    fn share(&mut self, domain: Domain) -> &mut Share {
        self.shares.entry(domain).or_default()
    }
}

impl Idle {
    fn assign(self, job: Arc<dyn Job>) -> Wake {
        *lock(&self.mailbox) = Some(job);
        Wake(self.thread)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::{RwLock, mpsc};

    use super::*;

    /// It waits for `stall`, and then reports.
    struct Stalling {
        domain: Domain,
        stall: &'static RwLock<()>,
        done: mpsc::Sender<u64>,
    }

    impl Job for Stalling {
        fn domain(&self) -> Domain {
            self.domain
        }

        fn run_batch(self: Arc<Self>) -> bool {
            drop(self.stall.read());
            self.done.send(self.domain.0).unwrap();
            false
        }
    }

    fn leak<T: Default>() -> &'static T {
        Box::leak(Box::default())
    }

    #[test]
    fn stalled_domains_leave_a_thread_for_any_other() {
        let pool: &Pool = leak();
        let stall: &RwLock<()> = leak();
        let frozen = stall.write().unwrap();
        let (done, results) = mpsc::channel();
        let start = |domain, stall| {
            let job = Stalling { domain: Domain(domain), stall, done: done.clone() };
            assert!(pool.start(Arc::new(job)).is_ok());
        };
        (0..500).for_each(|_| start(1, stall));
        assert_eq!(lock(&pool.state).held, SHARED_THREADS / 2 + 1);
        (2..42).for_each(|domain| (0..100).for_each(|_| start(domain, stall)));
        assert_eq!(lock(&pool.state).held, SHARED_THREADS + 41);

        (0..50).for_each(|_| start(99, leak()));
        assert_eq!(results.iter().take(50).collect::<Vec<_>>(), [99; 50]);
        drop(frozen);
        assert_eq!(results.iter().take(4500).count(), 4500);
    }

    #[test]
    fn stalled_queues_leave_a_thread_for_others_of_their_domain() {
        let pool: &Pool = leak();
        let stall: &RwLock<()> = leak();
        let frozen = stall.write().unwrap();
        let (done, results) = mpsc::channel();
        let job = |stall| Arc::new(Stalling { domain: Domain(1), stall, done: done.clone() });
        let widths = [(); 8].map(|()| {
            assert!(pool.start(job(stall)).is_ok());
            1 + (1..16).take_while(|&threads| pool.widen(job(stall), threads).is_some()).count()
        });
        assert_eq!(widths, [16, 16, 16, 9, 4, 2, 1, 1]);
        drop(frozen);
        assert_eq!(results.iter().take(65).count(), 65);
    }
}

//! The thread that does the arithmetic of handshakes, so that no I/O waits for it.

use std::sync::{Mutex, mpsc};
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Mailbox, Message, lock};

/// The most steps that may wait. A connection has one at a time.
const BACKLOG: usize = 1024;

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts with the first job, and ends when this is dropped.
pub(crate) struct Offload {
    jobs: Mutex<Option<mpsc::SyncSender<Job>>>,
    /// The target's CPUs. The I/O thread that starts the thread may be pinned to one of them.
    cpus: Option<CpuSet>,
}

impl Default for Offload {
    fn default() -> Self {
        Self { jobs: Mutex::default(), cpus: sched_getaffinity(None).ok() }
    }
}

impl Offload {
    /// Runs `job` on the handshake thread, and sends what it returns to `mailbox`.
    pub fn run(
        &self,
        mailbox: &Mailbox,
        job: impl FnOnce() -> Message + Send + 'static,
    ) -> io::Result<()> {
        let send = mailbox.clone();
        let job = Box::new(move || send(job()));
        let mut started = lock(&self.jobs);
        let jobs = started.take().map_or_else(|| self.start(), Ok)?;
        let sent = started.insert(jobs).try_send(job);
        sent.map_err(|_| io::Error::other(format!("{BACKLOG} handshakes are waiting already")))
    }

    fn start(&self) -> io::Result<mpsc::SyncSender<Job>> {
        let (sender, jobs) = mpsc::sync_channel::<Job>(BACKLOG);
        let cpus = self.cpus;
        thread::Builder::new().name("longbus-auth".into()).spawn(move || {
            if let Some(Err(error)) = cpus.map(|cpus| sched_setaffinity(None, &cpus)) {
                tracing::warn!("handshakes share the CPU of an I/O thread: {error}");
            }
            jobs.into_iter().for_each(|job| job());
        })?;
        Ok(sender)
    }
}

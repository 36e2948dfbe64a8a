//! The thread that does the arithmetic of handshakes, so that no I/O waits for it.

use std::sync::{Mutex, mpsc};
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Core, Message};
use crate::model::lock;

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
    fn run(&self, job: Job) -> io::Result<()> {
        let mut started = lock(&self.jobs);
        let jobs = started.take().map_or_else(|| self.start(), Ok)?;
        let sent = started.insert(jobs).try_send(job);
        sent.map_err(|_| io::Error::other(format!("{BACKLOG} handshakes are waiting already")))
    }

    fn start(&self) -> io::Result<mpsc::SyncSender<Job>> {
        let ((sender, jobs), cpus) = (mpsc::sync_channel::<Job>(BACKLOG), self.cpus);
        thread::Builder::new().name("longbus-auth".into()).spawn(move || {
            if let Some(Err(error)) = cpus.map(|cpus| sched_setaffinity(None, &cpus)) {
                tracing::warn!("handshakes share the CPU of an I/O thread: {error}");
            }
            jobs.into_iter().for_each(|job| job());
        })?;
        Ok(sender)
    }
}

impl Core {
    /// Runs `job` on the handshake thread, and has this group obey what it returns.
    pub fn offload(&self, job: impl FnOnce() -> Message + Send + 'static) -> io::Result<()> {
        let mailbox = self.shared.groups[self.index].mailbox.clone();
        self.shared.offload.run(Box::new(move || {
            mailbox.send(job());
        }))
    }
}

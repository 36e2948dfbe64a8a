//! `longbus perf`: a load generator.

mod args;
mod own_target;
mod pattern;
mod plan;
mod report;
mod source;
mod worker;

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use longbus_host::{Controller, Options, Queue};
use longbus_wire::Address;

pub use self::args::Args;
use self::plan::Plan;
use self::report::Report;
use self::source::Phase;
use self::worker::{Progress, Worker};
use crate::{remote, size};

const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

pub fn run(args: &Args) -> Result<()> {
    args.check()?;
    let options = args.host.options();
    let Some(target) = &args.remote else {
        let (target, address) =
            own_target::start(&options.host_nqn).context("cannot start a target")?;
        let size = size::display(own_target::DISK_BYTES);
        eprintln!("Measuring a memory disk of {size} that this process serves on {address}.");
        measure(args, &options, &address, own_target::NQN)?;
        return Ok(target.shutdown()?);
    };
    ensure!(
        args.allow_writes || !args.writes(),
        "this would overwrite the data on {}; add --allow-writes if that is what you want",
        target.address
    );
    measure(args, &options, &target.address, &target.resolve(&options)?)
}

fn measure(args: &Args, options: &Options, address: &Address, nqn: &str) -> Result<()> {
    let connect = || remote::connect(address, nqn, options);
    let mut controllers = vec![connect()?];
    let plan = Plan::new(args, &controllers[0])?;
    let mut shares: Vec<Vec<Queue>> = (0..args.threads).map(|_| Vec::new()).collect();
    let mut queues_left = 0;
    for index in 0..usize::from(args.connections) {
        // A controller has only so many queues, but a host can have several controllers.
        if index > 0 && queues_left == 0 {
            controllers.push(connect()?);
        }
        let controller = controllers.last_mut().expect("there is at least the first");
        let queue = controller.io_queue(plan.depth);
        let queue = queue.with_context(|| format!("cannot make connection {}", index + 1))?;
        queues_left = controller.max_io_queues()? - queue.id();
        shares[index % usize::from(args.threads)].push(queue);
    }
    let workers = (0..).zip(shares).map(|(index, queues)| Worker::new(&plan, index, queues));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    if plan.fill {
        run_phase(&mut workers, &controllers, Phase::Fill)?;
    }
    run_phase(&mut workers, &controllers, Phase::Timed)?;
    if plan.verify && plan.read_percent < 100 {
        run_phase(&mut workers, &controllers, Phase::ReadBack)?;
    }
    if plan.fill || plan.read_percent < 100 {
        workers[0].flush().context("cannot flush what was written")?;
    }
    let report = Report::new(args, &plan, format!("{address}/{nqn}"), &workers)?;
    drop(workers);
    for controller in controllers {
        controller.shutdown().context("cannot shut the controller down")?;
    }
    remote::print(args.json, &report, Report::describe)
}

/// Runs each worker on a thread of its own, while this one shows progress.
fn run_phase(workers: &mut [Worker<'_>], controllers: &[Controller], phase: Phase) -> Result<()> {
    let progress = &Progress::default();
    let (sender, results) = mpsc::channel();
    thread::scope(|scope| {
        for worker in workers {
            let sender = sender.clone();
            let work = move || sender.send(worker.run(phase, progress));
            thread::Builder::new()
                .spawn_scoped(scope, work)
                .context("cannot start a thread")
                .inspect_err(|_| progress.stop.store(true, Relaxed))?;
        }
        drop(sender);
        let mut meter = Meter::new(phase);
        let outcome = loop {
            let health = match results.recv_timeout(PROGRESS_PERIOD) {
                Ok(result) => result,
                Err(RecvTimeoutError::Disconnected) => break Ok(()),
                Err(RecvTimeoutError::Timeout) => {
                    meter.show(progress);
                    let health = controllers.iter().try_for_each(Controller::check);
                    health.map_err(|error| anyhow!("the admin queue failed: {error}"))
                }
            };
            if health.is_err() {
                break health;
            }
        };
        progress.stop.store(true, Relaxed);
        outcome
    })
}

/// Live progress on standard error: one line that changes on a terminal, else a line each time.
struct Meter {
    phase: Phase,
    started: Instant,
    /// The time, I/Os and bytes when it was last shown.
    last: (Instant, u64, u64),
}

impl Meter {
    fn new(phase: Phase) -> Self {
        let started = Instant::now();
        Self { phase, started, last: (started, 0, 0) }
    }

    fn show(&mut self, progress: &Progress) {
        let now = (Instant::now(), progress.ios.load(Relaxed), progress.bytes.load(Relaxed));
        let micros = (now.0 - self.last.0).as_micros().max(1);
        let rate =
            |count| u64::try_from(u128::from(count) * 1_000_000 / micros).unwrap_or(u64::MAX);
        let done = size::display(now.2);
        let status = match self.phase {
            Phase::Fill => format!("filled {done}"),
            Phase::Timed => format!("{} IOPS", report::grouped(rate(now.1 - self.last.1))),
            Phase::ReadBack => format!("read back {done}"),
        };
        let speed = size::display(rate(now.2 - self.last.2));
        let seconds = (now.0 - self.started).as_secs();
        self.last = now;
        let (start, end) = if io::stderr().is_terminal() { (CLEAR_LINE, "") } else { ("", "\n") };
        // Progress that cannot be shown is no reason to stop.
        let _ = write!(io::stderr(), "{start}{seconds:4} s  {status}, {speed}/s{end}");
    }
}

const CLEAR_LINE: &str = "\r\x1b[K";

impl Drop for Meter {
    fn drop(&mut self) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}

//! The arguments, fitted to what the target can do.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use longbus_host::{Controller, Namespace};

use super::Args;
use crate::size::display;

/// Commands are no larger than this, even if the target takes more.
const MAX_COMMAND_BYTES: u32 = 32 << 20;
/// The most memory for the data of commands in flight.
const MAX_BUFFER_BYTES: u64 = 4 << 30;
/// The most places whose contents are tracked, at a byte each.
const MAX_VERIFIED_PLACES: u64 = 1 << 30;

#[derive(Debug)]
pub struct Plan {
    pub namespace: Namespace,
    pub io_bytes: u64,
    /// The most in one command.
    pub command_bytes: u32,
    /// How many I/Os fit side by side in the span.
    pub places: u64,
    pub depth: u16,
    pub threads: u16,
    pub connections: u16,
    pub random: bool,
    pub read_percent: u8,
    pub warmup: Duration,
    pub time: Duration,
    pub rate: Option<u32>,
    pub spin: bool,
    pub flush: bool,
    pub fill: bool,
    pub verify: bool,
    pub seed: u32,
}

impl Plan {
    pub fn new(args: &Args, controller: &Controller) -> Result<Self> {
        let namespace = namespace(args, controller)?;
        let io_bytes = args.block_size;
        let size_bytes = namespace.size_bytes();
        let span_bytes = args.span.unwrap_or(size_bytes);
        ensure!(
            io_bytes > 0 && io_bytes.is_multiple_of(namespace.block_bytes.into()),
            "--block-size must be a multiple of the namespace's {}-byte blocks",
            namespace.block_bytes
        );
        ensure!(
            span_bytes <= size_bytes,
            "--span is more than the namespace's {}",
            display(size_bytes)
        );
        let depth = args.depth.min(controller.max_depth());
        if depth < args.depth {
            eprintln!("The target limits the depth to {depth}.");
        }
        let plan = Self {
            io_bytes,
            command_bytes: namespace.max_transfer_bytes.min(MAX_COMMAND_BYTES),
            places: span_bytes / io_bytes,
            namespace,
            depth,
            threads: args.threads,
            connections: args.connections,
            random: args.is_random(),
            read_percent: args.read_percent(),
            warmup: args.warmup,
            time: args.time,
            rate: args.rate,
            spin: args.spin,
            flush: args.flush,
            // Unwritten memory is all one page, which would flatter our own target.
            fill: args.fill || args.remote.is_none(),
            verify: args.verify,
            seed: args.seed.unwrap_or_else(|| fastrand::u32(..)),
        };
        plan.check(span_bytes)?;
        Ok(plan)
    }

    fn check(&self, span_bytes: u64) -> Result<()> {
        let span = display(span_bytes);
        let io = display(self.io_bytes);
        let threads = u64::from(self.threads);
        ensure!(
            self.places >= threads,
            "{span} has no room for an I/O of {io} from each thread; lower --block-size"
        );
        if !self.verify {
            return Ok(());
        }
        // Two I/Os to one place could finish in either order, so each needs its own.
        let each_thread =
            u64::from(self.connections.div_ceil(self.threads)) * u64::from(self.depth);
        ensure!(
            self.places / threads >= each_thread,
            "{span} has no room for {} separate I/Os of {io} to verify; lower --depth",
            each_thread * threads
        );
        ensure!(
            self.places <= MAX_VERIFIED_PLACES,
            "{span} has too many blocks of {io} to verify; give a smaller --span"
        );
        ensure!(
            each_thread * threads * self.io_bytes.min(self.command_bytes.into())
                <= MAX_BUFFER_BYTES,
            "verifying would take over {} of buffers; lower --depth",
            display(MAX_BUFFER_BYTES)
        );
        Ok(())
    }
}

fn namespace(args: &Args, controller: &Controller) -> Result<Namespace> {
    let id = match args.namespace {
        Some(id) => id,
        None => {
            let ids = controller.namespace_ids().context("cannot list the namespaces")?;
            *ids.first().context("the subsystem has no namespace")?
        }
    };
    let namespace =
        controller.namespace(id).with_context(|| format!("cannot use namespace {id}"))?;
    ensure!(
        namespace.metadata_bytes == 0 || namespace.protection.is_some(),
        "namespace {id} has metadata other than protection information, which is not supported"
    );
    ensure!(
        namespace.block_bytes <= MAX_COMMAND_BYTES,
        "namespace {id} has blocks above {}, which are not supported",
        display(MAX_COMMAND_BYTES.into())
    );
    ensure!(!(namespace.read_only && args.writes()), "namespace {id} is read-only");
    Ok(namespace)
}

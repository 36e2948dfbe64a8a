//! What can be chosen when a target or subsystem is made.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Error, Handlers};

/// The highest namespace identifier of a subsystem.
pub const MAX_NAMESPACES: u32 = 4096;
/// The size of the pool's buffers. A transfer takes as many as it needs.
pub(crate) const BUFFER_BYTES: usize = 32 << 10;

/// Settings of a whole target.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The CPUs to run one I/O thread on each. When empty, there is one thread for each CPU that
    /// the process may use, up to eight, and none is pinned.
    pub cpus: Vec<usize>,
    /// The size of the pool of data buffers, 256 MiB by default and at least one transfer. Only
    /// what has been in use at once takes memory.
    pub pool_bytes: usize,
    /// The most data in one command: a power of two from 8 KiB to 2 MiB, 1 MiB by default.
    pub max_transfer_bytes: u32,
    /// The most connections; further ones are closed at once. 16,384 by default.
    pub max_connections: usize,
    /// How long a host may take to connect, or to send or take a command's data. 30 s by default.
    pub stall_timeout: Duration,
    /// The longest that a thread polls for more work before it sleeps. 20 µs by default.
    pub spin: Duration,
    /// How long [`shutdown`](crate::Target::shutdown) waits for disks. Five minutes by default,
    /// since a working disk may take minutes to write a large cache out.
    pub shutdown_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cpus: Vec::new(),
            pool_bytes: 256 << 20,
            max_transfer_bytes: 1 << 20,
            max_connections: 16_384,
            stall_timeout: Duration::from_secs(30),
            spin: Duration::from_micros(20),
            shutdown_timeout: Duration::from_secs(5 * 60),
        }
    }
}

impl Options {
    /// Refuses sizes that a target cannot start with.
    pub fn check(&self) -> Result<(), Error> {
        let transfer = self.max_transfer_bytes;
        if !transfer.is_power_of_two() || !(8 << 10..=2 << 20).contains(&transfer) {
            return Err(Error::Invalid(format!(
                "the transfer limit of {transfer} bytes is not a power of two from 8 KiB to 2 MiB"
            )));
        }
        if self.pool_bytes < transfer as usize {
            return Err(Error::Invalid(format!(
                "the pool of {} bytes is too small; it must hold one transfer of {transfer} bytes",
                self.pool_bytes
            )));
        }
        Ok(())
    }
}

/// What a listener must have in common with the one that a host asks, to be in that host's
/// discovery log. By default, nothing. Referrals are never left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiscoveryFilter {
    /// The transport.
    pub transport: bool,
    /// The IP address. A wildcard listener counts as having the one that the host reached.
    pub address: bool,
    /// The port number.
    pub service: bool,
}

/// Settings of a subsystem.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SubsystemOptions {
    /// Up to 20 ASCII characters. By default it is derived from the subsystem's name.
    pub serial: Option<String>,
    /// Up to 40 ASCII characters. "Longbus" by default.
    pub model: Option<String>,
    /// The firmware revision, up to 8 ASCII characters. This library's version by default.
    pub firmware: Option<String>,
    /// The vendor's 24-bit IEEE OUI. Zero by default.
    pub ieee_oui: Option<u32>,
    /// The PCI vendor identifier. Zero by default.
    pub vendor_id: Option<u16>,
    /// The PCI subsystem vendor identifier. Zero by default.
    pub subsystem_vendor_id: Option<u16>,
    /// The most I/O queues of a controller, if that is to be fewer than its transport allows.
    pub max_io_queues: Option<u16>,
    /// Admit every host, not only those that were added.
    pub allow_any_host: bool,
    /// The highest namespace identifier and ANA group, up to the default of [`MAX_NAMESPACES`].
    pub max_namespaces: Option<u32>,
    /// Tell hosts the [`AnaState`](crate::AnaState) of each path.
    pub ana_reporting: bool,
    /// Do not offer fused Compare and Write.
    pub disable_fused: bool,
    /// For admin commands that no namespace's handler takes.
    pub handlers: Handlers,
    /// The identifiers for its controllers, within the default of 1 to 65519. Targets that serve
    /// one subsystem together need ranges that do not overlap, unless they share a backend.
    pub controller_ids: Option<RangeInclusive<u16>>,
    /// It has or will have a [shared](longbus_block::Backend::sharing) backend. Until one is open and
    /// has given it controller identifiers, hosts are told that it is busy.
    pub shared: bool,
}

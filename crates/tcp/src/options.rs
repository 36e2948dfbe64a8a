//! The options of the transport and its listeners. The crate's documentation explains them.

use std::io;

use serde::{Deserialize, Serialize};

/// Admin and Fabrics commands may bring this much, whatever I/O commands may.
const ADMIN_IN_CAPSULE_BYTES: u32 = 8192;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub queue_depth: u16,
    pub io_queues: u16,
    pub in_capsule_bytes: u32,
    pub success_flag: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { queue_depth: 256, io_queues: 128, in_capsule_bytes: 16 << 10, success_flag: true }
    }
}

impl Options {
    pub fn checked(self) -> io::Result<Self> {
        let cause = if !(32..=4096).contains(&self.queue_depth) {
            "queue_depth must be from 32 to 4096"
        } else if !(1..=65534).contains(&self.io_queues) {
            "io_queues must be from 1 to 65534"
        } else if self.in_capsule_bytes > 65536 || !self.in_capsule_bytes.is_multiple_of(16) {
            "in_capsule_bytes must be a multiple of 16, up to 65536"
        } else {
            return Ok(self);
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, cause))
    }

    /// The most data in any capsule.
    #[inline]
    pub fn capsule_limit(&self) -> u32 {
        self.in_capsule_bytes.max(ADMIN_IN_CAPSULE_BYTES)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListenerOptions {
    pub socket_buffer_bytes: u32,
    pub tls: bool,
}

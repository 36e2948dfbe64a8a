//! The log of what peers can cause at will.

use std::{fmt, mem};

/// The most that one thread prints in one tick.
const PER_TICK: u32 = 10;

#[derive(Default)]
pub(crate) struct Warnings {
    /// In this tick, printed or not.
    count: u32,
}

impl Warnings {
    pub fn warn(&mut self, message: fmt::Arguments<'_>) {
        self.count = self.count.saturating_add(1);
        if self.count <= PER_TICK {
            tracing::warn!("{message}");
        }
    }

    pub fn tick(&mut self) {
        let hidden = mem::take(&mut self.count).saturating_sub(PER_TICK);
        if hidden > 0 {
            tracing::warn!("{hidden} more warnings were not shown");
        }
    }
}

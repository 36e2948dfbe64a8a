//! Limits on the rate of a namespace's I/O, across all threads.

use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::{Class, lock};

/// How much unused allowance can be saved up. It must cover the pause between retries.
const BURST: Duration = Duration::from_millis(20);

/// The most that all hosts together may ask of a namespace. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RateLimits {
    /// Reads, writes and compares a second.
    pub iops: Option<NonZero<u64>>,
    /// Bytes a second in both directions.
    pub bytes_per_second: Option<NonZero<u64>>,
    /// Bytes a second read or compared.
    pub read_bytes_per_second: Option<NonZero<u64>>,
    /// Bytes a second written.
    pub write_bytes_per_second: Option<NonZero<u64>>,
}

#[derive(Default)]
pub(crate) struct Throttle {
    /// Some limit is set. Only then does a command take the lock.
    on: AtomicBool,
    /// The limits, and for each the time until which its allowance is spent.
    state: Mutex<(RateLimits, [Option<Instant>; 4])>,
}

impl Throttle {
    pub fn limits(&self) -> RateLimits {
        lock(&self.state).0
    }

    pub fn set(&self, limits: RateLimits) {
        let mut state = lock(&self.state);
        *state = (limits, [None; 4]);
        self.on.store(limits != RateLimits::default(), Ordering::Relaxed);
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    /// Charges a command if it may run `now`. One larger than the allowance runs up a debt.
    pub fn admit(&self, now: Instant, class: Class, bytes: u32) -> bool {
        let (limits, spent_until) = &mut *lock(&self.state);
        let (read, write) = match class {
            Class::Read => (limits.read_bytes_per_second, None),
            Class::Write => (None, limits.write_bytes_per_second),
            Class::Other => return true,
        };
        let charges =
            [(limits.iops, 1), (limits.bytes_per_second, bytes), (read, bytes), (write, bytes)];
        let mut accounts = charges.iter().zip(&*spent_until);
        if accounts.any(|((rate, _), until)| rate.is_some() && *until > Some(now)) {
            return false;
        }
        for ((rate, amount), until) in charges.into_iter().zip(spent_until) {
            let Some(rate) = rate else { continue };
            let from = until.unwrap_or(now).max(now.checked_sub(BURST).unwrap_or(now));
            *until = Some(from + Duration::from_nanos(u64::from(amount) * 1_000_000_000 / rate));
        }
        true
    }
}

//! The buffers that wait for one host or one disk.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::handles::RequestId;

/// Other threads hear of a count in whole steps of this many buffers, so a light load shares nothing.
const STEP: usize = 16;

/// One queue's part of its controller's count, or one view's part of its namespace's.
#[derive(Default)]
pub(crate) struct Account {
    /// The sum of all parts, unless this is the only one.
    total: Option<Arc<AtomicUsize>>,
    own: usize,
    /// The requests that wait because it is over its share, oldest first, among some that no longer do.
    pub waiting: VecDeque<RequestId>,
    /// It is in the admission's list of accounts that have such requests.
    pub is_listed: bool,
    /// It is in the list of those that have given buffers back.
    pub is_due: bool,
}

impl Account {
    /// A part of `total`.
    pub fn part_of(total: &Arc<AtomicUsize>) -> Self {
        let mut account = Self::default();
        account.join(total);
        account
    }

    /// Makes it a part of `total`.
    pub fn join(&mut self, total: &Arc<AtomicUsize>) {
        total.fetch_add(published(self.own), Ordering::Relaxed);
        self.total = Some(total.clone());
    }

    /// Whether this part holds nothing, whatever the others do.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.own == 0
    }

    /// What all parts hold.
    #[inline]
    pub fn held(&self) -> usize {
        let with_others =
            |total: &Arc<AtomicUsize>| total.load(Ordering::Relaxed) + self.own % STEP;
        self.total.as_ref().map_or(self.own, with_others)
    }

    #[inline]
    pub fn add(&mut self, count: usize) {
        self.set(self.own + count);
    }

    #[inline]
    pub fn subtract(&mut self, count: usize) {
        self.set(self.own - count);
    }

    #[inline]
    fn set(&mut self, own: usize) {
        let change = published(own).wrapping_sub(published(self.own));
        self.own = own;
        if let Some(total) = self.total.as_ref().filter(|_| change != 0) {
            total.fetch_add(change, Ordering::Relaxed);
        }
    }
}

/// What the total includes for a part that holds `own`.
#[inline]
fn published(own: usize) -> usize {
    own - own % STEP
}

//! Requests that wait because their namespace is over a rate limit. They hold no buffers.

use std::mem;

use super::{Core, Stage};
use crate::transport::RequestId;

impl Core {
    /// Makes a new request wait if it must, and returns whether it does.
    #[inline]
    pub(super) fn throttle(&mut self, id: RequestId, in_capsule: &[u8]) -> bool {
        let slot = &mut self.slots[id];
        let Some(key) = slot.view.filter(|&key| self.views[key].namespace.throttle.is_on()) else {
            return false;
        };
        let view = &mut self.views[key];
        let first = view.throttled.is_empty();
        if first && view.namespace.throttle.admit(self.clock.instant(), slot.class(), slot.len) {
            return false;
        }
        slot.park(Stage::Throttled, in_capsule);
        view.throttled.push_back(id);
        self.views.throttling.extend(first.then_some(key));
        true
    }

    /// Goes on with the requests that the limits now allow.
    pub(super) fn release_throttled(&mut self) {
        let mut throttling = mem::take(&mut self.views.throttling);
        throttling.retain(|&key| {
            while let Some(&id) = self.views[key].throttled.front() {
                let (view, waiting) = (&mut self.views[key], self.slots.is(id, Stage::Throttled));
                let admit =
                    |(class, len)| view.namespace.throttle.admit(self.clock.instant(), class, len);
                if waiting && !admit((self.slots[id].class(), self.slots[id].len)) {
                    return true;
                }
                view.throttled.pop_front();
                if waiting {
                    self.unpark(id, Self::proceed);
                }
            }
            false
        });
        self.views.throttling = throttling;
    }
}

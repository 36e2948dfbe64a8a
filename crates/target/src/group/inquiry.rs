//! Finding the commands that could land over a host's writes through another server.

use std::ops::Range;
use std::sync::Arc;

use longbus_block::Inquiry;
use longbus_wire::Status;
use longbus_wire::opcode::nvm;

use super::nvm::range_count;
use super::slots::Slot;
use super::view::View;
use super::{Core, PollGroup, Stage, Step};
use crate::model::{Barrier, Namespace, Need};
use crate::transport::Cx;

impl PollGroup {
    /// Returns whether a command that has reached this machine conflicts with the inquiry's changes.
    pub(super) fn inquire(&mut self, namespace: &Arc<Namespace>, inquiry: &Inquiry) -> bool {
        // Its sockets cannot be read now.
        if self.core.paused {
            return true;
        }
        let hosts = inquiry.hosts();
        let queues = self.core.queues.iter().map(|(_, queue)| queue).filter(|queue| {
            let controller = queue.controller.as_ref();
            queue.qid != 0 && controller.is_some_and(|of| hosts.contains(&of.host_key))
        });
        for (id, member) in queues.map(|queue| (queue.id, queue.member)).collect::<Vec<_>>() {
            if self.core.find_queue(id).is_some_and(|queue| queue.is_open()) {
                let cx = &mut Cx { core: &mut self.core, member };
                self.members[member as usize].group.catch_up(cx, id);
            }
        }
        self.core.find_conflicts(namespace, inquiry)
    }
}

impl Core {
    fn find_conflicts(&mut self, namespace: &Arc<Namespace>, inquiry: &Inquiry) -> bool {
        let Some(key) = self.views.find(namespace) else { return false };
        let mut conflicts = self.users_of(key);
        conflicts.retain(|&id| {
            let slot = &self.slots[id];
            let controller = self.queue(slot.queue).controller.as_ref();
            controller.is_some_and(|of| {
                self.views[key].may_change(slot, |range| inquiry.overlaps(of.host_key, &range))
            })
        });
        // Only the host knows whether it still wants these. If it does, it sends them again.
        for &id in conflicts.iter().filter(|_| inquiry.abort) {
            self.stop(id, Status::INTERNAL_PATH_ERROR, &Barrier::new(|| ()));
        }
        !conflicts.is_empty()
    }
}

impl View {
    /// Whether a command may still change a range that is `wanted`.
    fn may_change(&self, slot: &Slot, wanted: impl Fn(Range<u64>) -> bool) -> bool {
        if slot.need != Need::Write || slot.stage == Stage::Responding || slot.step == Step::Flush {
            return false;
        }
        let wanted_at = |(offset, len)| wanted(offset..offset + len);
        let has_data = slot.stage != Stage::Fetching && slot.data.len() == slot.len as usize;
        match slot.command.opcode {
            _ if matches!(slot.step, Step::Handler { .. }) => wanted(0..u64::MAX),
            nvm::WRITE | nvm::WRITE_ZEROES => wanted(slot.byte_range()),
            nvm::DATASET_MANAGEMENT if has_data => (0..range_count(&slot.command))
                .any(|index| self.locate_range(&slot.data, index).is_ok_and(wanted_at)),
            nvm::COPY if slot.disk_bytes > 0 => {
                let start = self.locate(slot.command.slba(), 0);
                start.is_ok_and(|(offset, _)| wanted_at((offset, slot.disk_bytes)))
            }
            // Its ranges are not known yet.
            _ => wanted(0..u64::MAX),
        }
    }
}

//! Asynchronous event requests.

use longbus_wire::Status;

use super::Reply;
use crate::group::{Core, Stage};
use crate::transport::{QueueId, RequestId};

/// How many a controller holds at once.
pub(super) const MAX_EVENT_REQUESTS: u8 = 4;

impl Core {
    pub(super) fn await_event(&mut self, id: RequestId) -> Result<Reply, Status> {
        let queue = self.slots[id].queue;
        if self.requests_at(queue, Stage::AwaitingEvent).count() >= MAX_EVENT_REQUESTS.into() {
            return Err(Status::ASYNC_EVENT_LIMIT_EXCEEDED);
        }
        self.slots[id].stage = Stage::AwaitingEvent;
        self.report_events(queue);
        Ok(Reply::Later)
    }

    /// Completes an event request of an admin queue for each event that is due.
    pub(crate) fn report_events(&mut self, queue: QueueId) {
        let Some(controller) = self.find_queue(queue).and_then(|it| it.controller.clone()) else {
            return;
        };
        for id in self.requests_at(queue, Stage::AwaitingEvent).collect::<Vec<_>>() {
            let Some(event) = controller.state().events.take() else { return };
            self.slots[id].completion.result.set(event.into());
            self.complete(id, Ok(()));
        }
    }

    pub(super) fn requests_at(
        &self,
        queue: QueueId,
        stage: Stage,
    ) -> impl Iterator<Item = RequestId> {
        self.queue(queue).requests.iter().copied().filter(move |&id| self.slots.is(id, stage))
    }
}

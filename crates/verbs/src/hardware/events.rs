//! A device's context, and the thread that reads its asynchronous events.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags};

use super::ffi::{self, Plain, Verbs};
use super::removal::{Removal, release_removed_devices};
use super::{Handle, set_nonblocking};
use crate::event::{Doorbell, sleep_on};
use crate::provider::{Subject, Subscribers};
use crate::{Error, Event, Result};

pub(super) struct Context {
    pub(super) verbs: &'static Verbs,
    pub(super) raw: Handle<ffi::ibv_context>,
    pub(super) subscribers: Subscribers,
    gone: AtomicBool,
    removal: Removal,
    stop: Doorbell,
}

impl Context {
    pub(super) fn new(verbs: &'static Verbs, raw: Handle<ffi::ibv_context>) -> Result<Self> {
        let subscribers = Subscribers::default();
        let stop = Doorbell::new()?;
        // SAFETY: the descriptor is open for as long as the context.
        let device = unsafe { BorrowedFd::borrow_raw(raw.fields().cmd_fd) };
        let removal = Removal::watch(device).map_err(Error::system("watching for removal"))?;
        let context = Self { verbs, raw, subscribers, gone: false.into(), removal, stop };
        set_nonblocking(context.events())?;
        Ok(context)
    }

    /// Whether the device has failed or was removed. Another may come under its name.
    pub(super) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.raw.fields().async_fd) }
    }

    fn read_events(&self) {
        let events = self.events();
        let mut fds = [events, self.stop.as_fd(), self.removal.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        while sleep_on(&mut fds, None).is_ok() && fds[1].revents().is_empty() {
            let mut event = ffi::ibv_async_event::zeroed();
            // SAFETY: the context is live, and `event` has the C layout.
            while unsafe { (self.verbs.ibv_get_async_event)(self.raw.get(), &raw mut event) } == 0 {
                // SAFETY: the event has just been read, and is not yet acknowledged.
                if let Some((subject, event)) = unsafe { self.translate(&event) } {
                    self.subscribers.raise(subject, &event);
                }
                // SAFETY: as above.
                unsafe { (self.verbs.ibv_ack_async_event)(&raw mut event) };
            }
            if !fds[2].revents().is_empty() && self.removal.has_begun() {
                self.gone.store(true, Ordering::Relaxed);
                self.subscribers.raise(Subject::Device, &Event::DeviceRemoved);
                release_removed_devices();
            }
            if self.is_gone() || fds[0].revents().intersects(PollFlags::ERR | PollFlags::HUP) {
                return;
            }
        }
    }

    /// # Safety
    /// The event is not yet acknowledged, so that its object cannot be destroyed.
    unsafe fn translate(&self, event: &ffi::ibv_async_event) -> Option<(Subject, Event)> {
        // SAFETY: the union is all pointers and a number, and started as zeros.
        let cq = unsafe { event.element.cq };
        let qp = cq.cast::<ffi::ibv_qp>();
        let srq = cq.cast::<ffi::ibv_srq>();
        let port = |make: fn(u8) -> Event| {
            // SAFETY: as above.
            let number = u8::try_from(unsafe { event.element.port_num }).ok()?;
            Some((Subject::Port(number), make(number)))
        };
        let fatal = |cause| {
            // SAFETY: only queue pair events come here, and their queue pair is live.
            let number = unsafe { (*qp).qp_num };
            Some((Subject::QueuePair(number), Event::QueuePairFatal { number, cause }))
        };
        match event.event_type {
            ffi::IBV_EVENT_QP_FATAL => fatal(Error::LocalOperation),
            ffi::IBV_EVENT_QP_REQ_ERR => fatal(Error::RemoteInvalidRequest),
            ffi::IBV_EVENT_QP_ACCESS_ERR => fatal(Error::LocalAccess),
            ffi::IBV_EVENT_QP_LAST_WQE_REACHED => {
                // SAFETY: a queue pair's context is its `drained` flag, which outlives it.
                unsafe { &*(*qp).qp_context.cast::<AtomicBool>() }.store(true, Ordering::Release);
                None
            }
            ffi::IBV_EVENT_CQ_ERR => {
                // SAFETY: a completion queue's context is its `overrun` flag, which outlives it.
                unsafe { &*(*cq).cq_context.cast::<AtomicBool>() }.store(true, Ordering::Release);
                Some((Subject::Queue(cq.addr()), Event::Overrun))
            }
            ffi::IBV_EVENT_SRQ_LIMIT_REACHED => {
                // SAFETY: a shared queue's context is its `context` number, which outlives it.
                let context = unsafe { *(*srq).srq_context.cast::<u64>() };
                Some((Subject::Queue(srq.addr()), Event::SharedQueueLimit { context }))
            }
            ffi::IBV_EVENT_SRQ_ERR => Some((Subject::Queue(srq.addr()), Event::DeviceFatal)),
            ffi::IBV_EVENT_DEVICE_FATAL => {
                self.gone.store(true, Ordering::Relaxed);
                Some((Subject::Device, Event::DeviceFatal))
            }
            ffi::IBV_EVENT_PORT_ACTIVE => port(Event::PortUp),
            ffi::IBV_EVENT_PORT_ERR => port(Event::PortDown),
            ffi::IBV_EVENT_LID_CHANGE | ffi::IBV_EVENT_PKEY_CHANGE | ffi::IBV_EVENT_GID_CHANGE => {
                port(Event::PortChanged)
            }
            _ => None,
        }
    }
}

/// Sleeps until there is an event. It ends when this is dropped.
pub(super) struct EventThread(Arc<Context>, Option<JoinHandle<()>>);

impl EventThread {
    pub(super) fn start(context: Arc<Context>) -> Result<Self> {
        let own = context.clone();
        let thread = thread::Builder::new().name("verbs-events".into());
        let thread =
            thread.spawn(move || own.read_events()).map_err(Error::system("pthread_create"))?;
        Ok(Self(context, Some(thread)))
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        self.0.stop.ring();
        // A panic there has been printed already.
        let _ = self.1.take().map(JoinHandle::join);
    }
}

//! The descriptors that one thread polls for its layers.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use longbus_reactor::Waker;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

const EVENTS_PER_POLL: usize = 64;

/// An epoll set, which exists only while something is watched.
#[derive(Default)]
pub(super) struct Descriptors(Weak<Set>);

struct Set(Arc<OwnedFd>);

/// Keeps a descriptor in the set.
pub(super) struct Watch {
    set: Rc<Set>,
    descriptor: OwnedFd,
}

impl Descriptors {
    pub(super) fn watch(
        &mut self,
        waker: &Waker,
        descriptor: OwnedFd,
        route: u32,
    ) -> io::Result<Watch> {
        let set = match self.0.upgrade() {
            Some(set) => set,
            None => {
                let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
                waker.wake_while_readable(&epoll)?;
                Rc::new(Set(epoll))
            }
        };
        self.0 = Rc::downgrade(&set);
        epoll::add(&set.0, &descriptor, EventData::new_u64(route.into()), EventFlags::IN)?;
        Ok(Watch { set, descriptor })
    }

    /// Calls `ready` with the route of each descriptor that is readable.
    pub(super) fn poll(&mut self, mut ready: impl FnMut(u32)) {
        let Some(set) = self.0.upgrade() else { return };
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_POLL];
        // After an interruption they are still readable, and wake the thread again.
        if let Ok((events, _)) = epoll::wait(&set.0, &mut events, Some(&Timespec::default())) {
            let routes = events.iter().filter_map(|event| u32::try_from({ event.data }.u64()).ok());
            routes.for_each(&mut ready);
        }
    }
}

impl Watch {
    /// Makes a [`timer`] unreadable until it next expires.
    pub(super) fn read_timer(&self) {
        // It fails if the timer has not expired.
        let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Closing a copy would leave it in the set.
        let _ = epoll::delete(&self.set.0, &self.descriptor);
    }
}

/// A descriptor that becomes readable at each `interval`.
pub(super) fn timer(interval: Duration) -> io::Result<OwnedFd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
    let interval = Timespec::try_from(interval).map_err(io::Error::other)?;
    let times = Itimerspec { it_interval: interval, it_value: interval };
    time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &times)?;
    Ok(timer)
}

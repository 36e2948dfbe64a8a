//! Waiting for descriptors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Waker;

const EVENTS_PER_WAIT: usize = 256;
/// `epoll_wait` counts milliseconds in an `int`.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

/// What to be told about. Readiness is reported for as long as it lasts; errors always are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(EventFlags);

impl Interest {
    /// Data to read, or the peer's end.
    pub const READ: Self = Self(EventFlags::IN);
    /// Room to write.
    pub const WRITE: Self = Self(EventFlags::OUT);
    /// Either.
    pub const BOTH: Self = Self(EventFlags::IN.union(EventFlags::OUT));
}

/// A descriptor that is ready.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The token that it was registered with.
    pub token: u64,
    /// A read would return data, the end of the stream or an error.
    pub readable: bool,
    /// A write would make progress or fail.
    pub writable: bool,
}

/// The results of one wait.
pub struct Events(Vec<epoll::Event>);

impl Events {
    /// Room for one batch.
    pub fn new() -> Self {
        Self(Vec::with_capacity(EVENTS_PER_WAIT))
    }

    /// The events, a wake-up ([`Reactor::WAKE_TOKEN`]) included.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Event> {
        self.0.iter().map(|&epoll::Event { flags, data, .. }| {
            let broken = EventFlags::ERR | EventFlags::HUP;
            Event {
                token: data.u64(),
                readable: flags.intersects(EventFlags::IN | broken),
                writable: flags.intersects(EventFlags::OUT | broken),
            }
        })
    }
}

impl Default for Events {
    fn default() -> Self {
        Self::new()
    }
}

/// A set of descriptors to wait for. Closing a descriptor's last copy removes it.
#[derive(Debug)]
pub struct Reactor {
    epoll: Arc<OwnedFd>,
    waker: Waker,
}

impl Reactor {
    /// The token of the event that a [`Waker`] causes.
    pub const WAKE_TOKEN: u64 = u64::MAX;

    /// An empty set.
    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let waker = Waker::new(&epoll)?;
        // Each write to an eventfd is a new edge, so its counter never has to be read.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &waker, EventData::new_u64(Self::WAKE_TOKEN), flags)?;
        Ok(Self { epoll, waker })
    }

    /// Ends a wait from another thread.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Adds a descriptor.
    pub fn register(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), interest.0)?)
    }

    /// Changes a descriptor's token or interest.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token), interest.0)?)
    }

    /// Removes a descriptor.
    pub fn deregister(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, fd)?)
    }

    /// Replaces `events` with what is ready, waiting up to `timeout`, which is rounded up to a
    /// millisecond. It may return early with nothing.
    #[inline]
    pub fn wait(&self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|time| Timespec::try_from(time.min(LONGEST_WAIT)).ok());
        events.0.clear();
        match epoll::wait(&self.epoll, spare_capacity(&mut events.0), timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for a wake-up alone, up to `timeout`, whatever else is ready. It may return early.
    pub fn wait_for_wake(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
        let sources = self.waker.sources();
        let all = sources.iter().map(AsFd::as_fd).chain([self.waker.as_fd()]);
        let mut all: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An interruption is an early return, and a counter at zero has nothing to reset.
        let _ = poll(&mut all, timeout.as_ref());
        let _ = rustix::io::read(&self.waker, &mut [0; 8]);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn ready(reactor: &Reactor) -> Vec<(u64, bool, bool)> {
        let mut events = Events::new();
        reactor.wait(&mut events, Some(Duration::ZERO)).unwrap();
        events.iter().map(|event| (event.token, event.readable, event.writable)).collect()
    }

    #[test]
    fn readiness_follows_the_interest() {
        let reactor = Reactor::new().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        reactor.register(&near, 7, Interest::READ).unwrap();
        assert_eq!(ready(&reactor), []);
        far.write_all(b"x").unwrap();
        assert_eq!(ready(&reactor), [(7, true, false)]);
        reactor.modify(&near, 8, Interest::WRITE).unwrap();
        assert_eq!(ready(&reactor), [(8, false, true)]);
        reactor.deregister(&near).unwrap();
        assert_eq!(ready(&reactor), []);
    }

    #[test]
    fn a_source_wakes_both_kinds_of_wait_until_it_is_closed() {
        let reactor = Reactor::new().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        let source = Arc::new(OwnedFd::from(near));
        reactor.waker().wake_while_readable(&source).unwrap();
        assert_eq!(ready(&reactor), []);
        far.write_all(b"x").unwrap();
        assert_eq!(ready(&reactor), [(Reactor::WAKE_TOKEN, true, false)]);
        reactor.wait_for_wake(None);
        drop(source);
        assert_eq!(ready(&reactor), []);
    }

    #[test]
    fn each_wake_is_reported_once() {
        let reactor = Reactor::new().unwrap();
        for _ in 0..2 {
            reactor.waker().wake();
            assert_eq!(ready(&reactor), [(Reactor::WAKE_TOKEN, true, false)]);
            assert_eq!(ready(&reactor), []);
        }
    }
}

//! One descriptor for everything that a virtual interface waits for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{self, PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::port::Port;

const FIRST_DELAY: Duration = Duration::from_micros(20);
const LONGEST_DELAY: Duration = Duration::from_millis(20);

/// An epoll set of the receiving sockets and of a timer. The timer stands in for transmit
/// completions, for which the kernel wakes nobody.
pub(crate) struct Alarm {
    set: OwnedFd,
    timer: OwnedFd,
    /// Being watched costs each arriving frame a callback, so sockets join only when needed.
    watching: bool,
    /// What the timer was last set to; zero is off.
    delay: Duration,
    /// How many frames had finished then.
    progress: u64,
}

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&set, &timer, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Self { set, timer, watching: false, delay: Duration::ZERO, progress: 0 })
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        match epoll::add(&self.set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn watch(&mut self, port: &dyn Port) -> io::Result<()> {
        if !self.watching {
            port.receivers().into_iter().try_for_each(|socket| self.add(socket))?;
            self.watching = true;
        }
        Ok(())
    }

    /// Rings soon if frames are being sent: ever later while `progress` stands still.
    pub(crate) fn expect_completions(&mut self, sending: bool, progress: u64) -> io::Result<()> {
        let delay = match (sending, progress == self.progress) {
            (false, _) if self.delay.is_zero() => return Ok(()),
            (false, _) => Duration::ZERO,
            (true, true) => (self.delay * 2).clamp(FIRST_DELAY, LONGEST_DELAY),
            (true, false) => FIRST_DELAY,
        };
        self.delay = delay;
        self.progress = progress;
        // Setting a timer also makes it unreadable again.
        let once = Itimerspec { it_interval: Timespec::default(), it_value: timespec(delay) };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }

    /// Returns false if the time ran out or a signal came.
    pub(crate) fn wait(&self, timeout: Duration) -> io::Result<bool> {
        match event::poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&timespec(timeout))) {
            Ok(ready) => Ok(ready > 0),
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

fn timespec(duration: Duration) -> Timespec {
    duration.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

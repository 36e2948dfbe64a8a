//! Noticing that a device is being removed.
//!
//! The kernel takes an adapter away from its users, and tells them. For a driver in software it
//! sends no event, and waits until they have all closed the device. All that shows is that the
//! character device has gone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::ptr;

use rustix::fs::{fstat, major, minor};
use rustix::io::{self, Errno};
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use super::ffi;

/// The multicast group of the kernel's own announcements.
const KERNEL_GROUP: u32 = 1;

/// Its descriptor becomes readable when any device of the machine comes or goes.
pub(super) struct Removal {
    announcements: OwnedFd,
    /// `None` if sysfs did not show the device to begin with.
    entry: Option<PathBuf>,
}

impl Removal {
    pub(super) fn watch(device: BorrowedFd<'_>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let announcements =
            socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
        bind(&announcements, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        let number = fstat(device)?.st_rdev;
        let entry = PathBuf::from(format!("/sys/dev/char/{}:{}", major(number), minor(number)));
        Ok(Self { announcements, entry: entry.exists().then_some(entry) })
    }

    /// Takes the announcements. What they say is not needed, so it is harmless to have lost some.
    pub(super) fn has_begun(&self) -> bool {
        while matches!(io::read(&self.announcements, &mut [0]), Ok(_) | Err(Errno::NOBUFS)) {}
        self.entry.as_ref().is_some_and(|entry| matches!(entry.try_exists(), Ok(false)))
    }
}

impl AsFd for Removal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.announcements.as_fd()
    }
}

/// librdmacm opens each device for itself. This makes it close those that have gone, once they
/// have no ids left. It does so only while the machine has another.
pub(super) fn release_removed_devices() {
    let Ok(manager) = ffi::manager() else { return };
    // SAFETY: the place for the length may be null.
    let list = unsafe { (manager.rdma_get_devices)(ptr::null_mut()) };
    if !list.is_null() {
        // SAFETY: the list was just made, and is not used again.
        unsafe { (manager.rdma_free_devices)(list) };
    }
}

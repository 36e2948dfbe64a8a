//! The provider on libibverbs and librdmacm, which are loaded on first use.
//!
//! Both libraries allow any call from any thread. Each `unsafe` call here rests on two facts: a
//! [`Handle`] is live until it is dropped, and the safe layer drops objects before their parents.

mod device;
mod domain;
mod events;
mod ffi;
mod id;
#[cfg(test)]
mod layout_test;
mod path;
mod queue;
mod removal;

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::provider::{self, Id as _};
use crate::{Error, GidKind, LinkLayer, PortState, Result, Transport};

pub(crate) use device::devices;

/// The device and port that have `address`. For a wildcard, the first active port.
pub(crate) fn owner(address: IpAddr) -> Result<Option<(Arc<dyn provider::Device>, u8)>> {
    let mut infiniband = false;
    for device in devices()? {
        for number in 1..=device.attributes().ports {
            let port = device.port(number)?;
            let mut gids = port.gids.iter().filter(|entry| entry.kind == GidKind::RoceV2);
            if gids.any(|entry| entry.gid.to_ip() == address)
                || address.is_unspecified() && port.state == PortState::Active
            {
                return Ok(Some((device, number)));
            }
            infiniband |= port.link_layer == LinkLayer::InfiniBand;
        }
    }
    // InfiniBand's GIDs are not IP addresses: only the kernel knows which port has one.
    let probe = infiniband.then(|| id::Id::bind(SocketAddr::new(address, 0), Transport::Rc).ok());
    Ok(probe.flatten().and_then(|id| Some((id.device().ok()?, id.port()))))
}

/// An object of one of the libraries, and the call that destroys it.
struct Handle<T, R = c_int> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> R,
}

// SAFETY: the libraries lock their objects themselves.
unsafe impl<T, R> Send for Handle<T, R> {}
// SAFETY: as above.
unsafe impl<T, R> Sync for Handle<T, R> {}

impl<T, R> Handle<T, R> {
    /// Takes what `call` has just returned; null means that it failed and set `errno`.
    fn new(
        call: &'static str,
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> R,
    ) -> Result<Self> {
        Ok(Self { pointer: NonNull::new(pointer).ok_or_else(|| last_error(call))?, destroy })
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    /// The address, as the provider traits pass it.
    fn address(&self) -> usize {
        self.get().expose_provenance()
    }

    /// A copy of the public fields.
    fn fields(&self) -> T
    where
        T: Copy,
    {
        // SAFETY: the object is live, and starts with a `T`. Callers do not race with the calls
        // that change those fields.
        unsafe { self.pointer.read() }
    }
}

impl<T, R> Drop for Handle<T, R> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its one owner. If the call fails, it leaks.
        unsafe { (self.destroy)(self.get()) };
    }
}

fn last_error(call: &'static str) -> Error {
    Error::system(call)(io::Error::last_os_error())
}

/// Calls return an error number, or -1 with `errno` set.
#[inline]
fn check(call: &'static str, result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(last_error(call)),
        errno => Err(Error::System { call, errno: errno.saturating_abs() }),
    }
}

/// A size that the safe layer has checked against the device's limits.
#[inline]
fn narrow(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(Error::system("ioctl"))
}

//! AF_XDP sockets.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::xdp::{
    self, SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XdpDesc, XdpMmapOffsets,
    XdpRingOffset, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::ring::{Consumer, Producer, Ring};
use crate::error::During;
use crate::interface::{Interface, set_option};
use crate::{Error, Memory};

/// Since Linux 6.17: how many frames one system call may send in the copying modes.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

/// How a socket gets its memory.
pub(super) enum Binding<'a> {
    /// It registered the memory itself.
    First { zero_copy: bool, scatters: bool },
    /// From a bound socket, whose mode it takes too.
    Beside(&'a Socket),
}

pub(super) struct Socket {
    fd: OwnedFd,
    layouts: XdpMmapOffsets,
}

impl Socket {
    pub(super) fn new() -> Result<Self, Error> {
        let fd = net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .privileged("opening an AF_XDP socket", "CAP_NET_RAW")?;
        let layouts = sockopt::xdp_mmap_offsets(&fd).during("asking for the rings' layout")?;
        Ok(Self { fd, layouts })
    }

    /// Pins `memory`. The kernel touches only the buffers that the rings then name.
    pub(super) fn register(&self, memory: &Memory) -> Result<(), Error> {
        let registration = XdpUmemReg {
            addr: memory.as_raw().as_ptr().expose_provenance() as u64,
            len: memory.as_raw().len() as u64,
            chunk_size: memory.buffer_bytes().try_into().expect("a buffer is at most a page"),
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        let action = "pinning memory";
        match sockopt::set_xdp_umem_reg(&self.fd, registration) {
            Err(Errno::NOBUFS) => {
                Err(Error::Capability { action, needs: "CAP_IPC_LOCK or a higher `ulimit -l`" })
            }
            other => other.during(action),
        }
    }

    pub(super) fn fill_ring(&self, entries: usize) -> Result<Producer<u64>, Error> {
        let option = libc::XDP_UMEM_FILL_RING;
        let position = xdp::XDP_UMEM_PGOFF_FILL_RING;
        self.ring(option, position, self.layouts.fr, entries).map(Producer::new)
    }

    pub(super) fn completion_ring(&self, entries: usize) -> Result<Consumer<u64>, Error> {
        let option = libc::XDP_UMEM_COMPLETION_RING;
        let position = xdp::XDP_UMEM_PGOFF_COMPLETION_RING;
        self.ring(option, position, self.layouts.cr, entries).map(Consumer::new)
    }

    pub(super) fn receive_ring(&self, entries: usize) -> Result<Consumer<XdpDesc>, Error> {
        self.ring(libc::XDP_RX_RING, xdp::XDP_PGOFF_RX_RING, self.layouts.rx, entries)
            .map(Consumer::new)
    }

    pub(super) fn transmit_ring(&self, entries: usize) -> Result<Producer<XdpDesc>, Error> {
        let ring =
            self.ring(libc::XDP_TX_RING, xdp::XDP_PGOFF_TX_RING, self.layouts.tx, entries)?;
        // Where this is refused, sending takes a system call for every 32 frames.
        let _ = set_option(self, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, &ring_entries(entries));
        Ok(Producer::new(ring))
    }

    pub(super) fn bind(
        &self,
        interface: &Interface,
        queue: u32,
        how: Binding<'_>,
    ) -> Result<(), Error> {
        let address = |flags| SocketAddrXdp::new(flags, interface.index, queue);
        let (result, action) = match how {
            Binding::First { zero_copy, scatters } => {
                let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
                flags.set(SocketAddrXdpFlags::XDP_ZEROCOPY, zero_copy);
                flags.set(SocketAddrXdpFlags::XDP_COPY, !zero_copy);
                flags.set(SocketAddrXdpFlags::XDP_USE_SG, scatters);
                let action =
                    if zero_copy { "binding AF_XDP for zero-copy" } else { "binding AF_XDP" };
                (net::bind(self, &address(flags)), action)
            }
            Binding::Beside(other) => {
                let addr = address(SocketAddrXdpFlags::XDP_SHARED_UMEM);
                let shared = SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: other.as_fd() };
                (net::bind(self, &shared), "binding AF_XDP to registered memory")
            }
        };
        match result {
            Err(Errno::BUSY) => Err(Error::InUse(format!("queue {queue} of {:?}", interface.name))),
            other => other.during(action),
        }
    }

    /// Makes the kernel look at the transmit ring.
    #[inline]
    pub(super) fn wake_sender(&self) -> Result<(), Errno> {
        net::send(self, &[], SendFlags::DONTWAIT).map(drop)
    }

    /// Makes a zero-copy driver look at the fill ring.
    pub(super) fn wake_receiver(&self) {
        let _ = net::recv(self, &mut [0u8; 0], RecvFlags::DONTWAIT);
    }

    pub(super) fn dropped(&self) -> u64 {
        let statistics = sockopt::xdp_statistics(self);
        statistics.map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }

    /// Makes and maps a ring of at least `entries`.
    fn ring<T>(
        &self,
        option: i32,
        position: u64,
        layout: XdpRingOffset,
        entries: usize,
    ) -> Result<Ring<T>, Error> {
        let entries = ring_entries(entries);
        set_option(self, libc::SOL_XDP, option, &entries)
            .and_then(|()| Ring::map(self.as_fd(), position, layout, entries))
            .during("making a ring")
    }
}

fn ring_entries(at_least: usize) -> u32 {
    at_least.next_power_of_two().try_into().expect("ring sizes are limited")
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

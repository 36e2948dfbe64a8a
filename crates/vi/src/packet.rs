//! A virtual interface on AF_PACKET, for where XDP cannot serve.

use std::io::{self, IoSlice};
use std::mem;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags, sockopt};

use crate::domain::Registration;
use crate::error::During;
use crate::headers::{TAG_BYTES, TYPES_VLAN};
use crate::interface::{self, option_len, set_option};
use crate::memory::PREFIX_BYTES;
use crate::port::Port;
use crate::receive::ReceiveRing;
use crate::transmit::{MAX_FRAME_BUFFERS, TransmitRing};
use crate::{Domain, Error, Event, SendError};

/// Holds the largest frame that receive offload builds by default.
const SCRATCH_BYTES: usize = (1 << 16) + 64;
/// Frames for others that one poll passes over, at most.
const SKIP_LIMIT: usize = 256;
/// What the kernel may charge the socket for a frame of one buffer.
const CHARGE_BYTES: usize = 8192;

pub(crate) struct PacketPort {
    socket: OwnedFd,
    domain: Domain,
    slot: u32,
    /// Where a frame waits while the filters are consulted. Empty without a receive ring.
    scratch: Vec<u8>,
    /// A frame in `scratch` for which the last poll had too few buffers left.
    held: Option<Range<usize>>,
    dropped: u64,
}

/// The one control message that the socket is set to give.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

impl PacketPort {
    pub(crate) fn open(registration: &Registration, receive: usize) -> Result<Self, Error> {
        let socket = interface::packet_socket()?;
        for option in
            [libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING, libc::PACKET_QDISC_BYPASS]
        {
            set_option(&socket, libc::SOL_PACKET, option, &1).during("setting up AF_PACKET")?;
        }
        // Only CAP_NET_ADMIN may pass `net.core.rmem_max`.
        let bytes = receive.max(64) * CHARGE_BYTES / 2;
        sockopt::set_socket_recv_buffer_size_force(&socket, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, bytes))
            .during("sizing the socket's buffer")?;
        bind(&socket, registration.domain.interface_index(), receive > 0)
            .during("binding AF_PACKET")?;
        let scratch = vec![0; if receive > 0 { SCRATCH_BYTES } else { 0 }];
        let domain = registration.domain.clone();
        Ok(Self { socket, domain, slot: registration.slot, scratch, held: None, dropped: 0 })
    }

    /// Reads a frame into `scratch`, with the VLAN tag that the kernel took out put back.
    fn read(&mut self) -> Option<Range<usize>> {
        let room = &mut self.scratch[TAG_BYTES..];
        let mut piece = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
        // SAFETY: both are plain C structures, for which all zeros is valid.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { mem::zeroed() };
        message.msg_iov = &raw mut piece;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>() as _;
        // SAFETY: the message points only at `room` and `control`, with their lengths.
        let len = unsafe { libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, 0) };
        let end = TAG_BYTES + usize::try_from(len).ok()?;
        let libc::tpacket_auxdata { tp_status, tp_vlan_tpid, tp_vlan_tci, .. } = control.data;
        if tp_status & libc::TP_STATUS_VLAN_VALID == 0 {
            return Some(TAG_BYTES..end);
        }
        let kind = if tp_vlan_tpid == 0 { TYPES_VLAN[0] } else { tp_vlan_tpid };
        self.scratch.copy_within(TAG_BYTES..TAG_BYTES + 12, 0);
        self.scratch[12..16]
            .copy_from_slice([kind, tp_vlan_tci].map(u16::to_be_bytes).as_flattened());
        Some(0..end)
    }

    fn next_frame(&mut self) -> Option<Range<usize>> {
        for _ in 0..SKIP_LIMIT {
            let frame = self.held.take().or_else(|| self.read())?;
            if self.domain.classify(&self.scratch[frame.clone()]) == Some(self.slot) {
                return Some(frame);
            }
        }
        None
    }
}

fn bind(socket: &OwnedFd, index: u32, receiving: bool) -> io::Result<()> {
    // SAFETY: a plain C structure, for which all zeros is valid.
    let mut address: libc::sockaddr_ll = unsafe { mem::zeroed() };
    address.sll_family = net::AddressFamily::PACKET.as_raw();
    address.sll_ifindex = index.cast_signed();
    if receiving {
        address.sll_protocol = u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be();
    }
    let len = option_len::<libc::sockaddr_ll>();
    // SAFETY: the kernel reads `len` bytes, which is the size of `address`.
    match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Port for PacketPort {
    /// Buffers stay in the ring until a frame is copied into them.
    fn post(&mut self, _: &mut ReceiveRing, _: usize) {}

    fn receive(&mut self, ring: &mut ReceiveRing, events: &mut Vec<Event>, frames: usize) {
        let room = self.domain.memory().buffer_bytes() - PREFIX_BYTES;
        let before = events.len();
        for _ in 0..frames {
            let Some(frame) = self.next_frame() else { return };
            let pieces = self.scratch[frame.clone()].chunks(room);
            let count = pieces.len();
            if count > ring.pushed && events.len() > before {
                self.held = Some(frame);
                return;
            }
            for (piece, buffer) in pieces.zip(ring.buffers.range_mut(..ring.pushed)) {
                buffer.set_range(PREFIX_BYTES..PREFIX_BYTES + piece.len());
                buffer.copy_from_slice(piece);
            }
            ring.deliver(count, events);
        }
    }

    fn send(&mut self, ring: &mut TransmitRing) {
        while ring.submitted < ring.pushed {
            let frame = ring.frame_at(ring.submitted);
            let mut pieces = [IoSlice::new(&[]); MAX_FRAME_BUFFERS];
            for (piece, entry) in pieces.iter_mut().zip(ring.entries.range(frame.clone())) {
                *piece = IoSlice::new(&entry.buffer);
            }
            let pieces = &pieces[..frame.len()];
            let control = &mut SendAncillaryBuffer::default();
            match net::sendmsg(&self.socket, pieces, control, SendFlags::empty()) {
                Ok(_) => {}
                Err(Errno::AGAIN | Errno::INTR | Errno::NETDOWN) => return,
                Err(Errno::NXIO | Errno::NODEV) => ring.fail(frame.clone(), SendError::Gone),
                Err(_) => ring.fail(frame.clone(), SendError::Dropped),
            }
            ring.submitted = frame.end;
        }
    }

    fn reap(&mut self, ring: &mut TransmitRing) {
        ring.finished = ring.submitted;
    }

    fn dropped(&mut self) -> u64 {
        let mut statistics = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let socket = self.socket.as_raw_fd();
        let mut len = option_len::<libc::tpacket_stats>();
        let value = (&raw mut statistics).cast();
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `statistics`.
        unsafe {
            libc::getsockopt(socket, libc::SOL_PACKET, libc::PACKET_STATISTICS, value, &raw mut len)
        };
        // Reading resets the kernel's count.
        self.dropped += u64::from(statistics.tp_drops);
        self.dropped
    }

    fn holds_frame(&self) -> bool {
        self.held.is_some()
    }

    fn receivers(&self) -> Vec<BorrowedFd<'_>> {
        if self.scratch.is_empty() { Vec::new() } else { vec![self.socket.as_fd()] }
    }
}

//! Facts about a network interface, and the addresses that its card lets in.
//!
//! Everything is asked through a socket, because sysfs may show another network namespace.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{io, mem};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::error::During;
use crate::headers::{ETHERNET_BYTES, TAG_BYTES};
use crate::{Error, Filter, Mac};

const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// Sets an option that rustix does not know.
pub(crate) fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    let len = option_len::<T>();
    // SAFETY: the kernel reads at most `len` bytes, which is the size of `value`.
    match unsafe { libc::setsockopt(socket, level, name, (&raw const *value).cast(), len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn option_len<T>() -> libc::socklen_t {
    size_of::<T>().try_into().expect("socket structures are small")
}

/// An AF_PACKET socket, which receives nothing until it is bound.
pub(crate) fn packet_socket() -> Result<OwnedFd, Error> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)
        .privileged("opening a raw socket", "CAP_NET_RAW")
}

/// An Ethernet interface that is up, as it was when it was looked at.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mac: Mac,
    pub(crate) mtu: usize,
    pub(crate) receive_queues: u32,
    pub(crate) transmit_queues: u32,
}

impl Interface {
    pub(crate) fn find(name: &str) -> Result<Self, Error> {
        let probe =
            net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
                .during("opening a socket")?;
        let index = net::netdevice::name_to_index(&probe, name)
            .map_err(|_| Error::NoInterface(name.into()))?;
        let ask = |request| ask(&probe, name, request, None).during("examining the interface");
        let flags = ask(libc::SIOCGIFFLAGS)?;
        let address = ask(libc::SIOCGIFHWADDR)?;
        let mtu = ask(libc::SIOCGIFMTU)?;
        if !matches!(u16::from_ne_bytes([address[0], address[1]]), libc::ARPHRD_ETHER) {
            return Err(Error::Invalid(format!("interface {name:?} is not Ethernet")));
        }
        if i32::from(u16::from_ne_bytes([flags[0], flags[1]])) & libc::IFF_UP == 0 {
            return Err(Error::Down(name.into()));
        }
        // A driver that does not report its channels leaves these zero, and has one queue.
        let mut channels = [ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        let _ = self::ask(&probe, name, libc::SIOCETHTOOL, Some(&mut channels));
        let [.., receive, transmit, _other, combined] = channels;
        Ok(Self {
            name: name.into(),
            index,
            mac: Mac(std::array::from_fn(|at| address[2 + at])),
            mtu: u32::from_ne_bytes(std::array::from_fn(|at| mtu[at])) as usize,
            receive_queues: (receive + combined).max(1),
            transmit_queues: (transmit + combined).max(1),
        })
    }

    /// The longest frame, with a VLAN tag.
    pub(crate) fn frame_bytes(&self) -> usize {
        ETHERNET_BYTES + TAG_BYTES + self.mtu
    }

    /// Makes the card let in what `filter` matches, or stops that. The kernel counts these
    /// requests for each socket, and undoes them when it is closed.
    pub(crate) fn admit(&self, socket: &OwnedFd, filter: &Filter, admit: bool) -> io::Result<()> {
        let (kind, address) = match (filter, filter.station()) {
            (Filter::AllUnicast, _) => (libc::PACKET_MR_PROMISC, None),
            (Filter::AllMulticast, _) => (libc::PACKET_MR_ALLMULTI, None),
            (_, Some(mac)) if mac.is_multicast() => (libc::PACKET_MR_MULTICAST, Some(mac)),
            (_, Some(mac)) if mac != self.mac => (libc::PACKET_MR_UNICAST, Some(mac)),
            _ => return Ok(()),
        };
        let [a, b, c, d, e, f] = address.unwrap_or_default().0;
        let request = libc::packet_mreq {
            mr_ifindex: self.index.cast_signed(),
            mr_type: kind.try_into().map_err(io::Error::other)?,
            mr_alen: address.map_or(0, |_| 6),
            mr_address: [a, b, c, d, e, f, 0, 0],
        };
        let option = if admit { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
        set_option(socket, libc::SOL_PACKET, option, &request)
    }
}

/// Makes a request that only reads, and returns the start of the answer's union.
fn ask(
    socket: &OwnedFd,
    name: &str,
    request: libc::c_ulong,
    channels: Option<&mut [u32; 9]>,
) -> io::Result<[u8; 8]> {
    // SAFETY: all zeros is an empty name and a null pointer.
    let mut message: libc::ifreq = unsafe { mem::zeroed() };
    for (to, from) in message.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    if let Some(channels) = channels {
        message.ifr_ifru.ifru_data = channels.as_mut_ptr().cast();
    }
    // SAFETY: these requests write only to `message`, and to the `ethtool_channels` it points at.
    if unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw mut message) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the union is longer than eight bytes, and was zeroed.
    Ok(unsafe { (&raw const message.ifr_ifru).cast::<[u8; 8]>().read() })
}

//! The network interface behind an address, which is the engine's port.

use std::ffi::CStr;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem, ptr};

use longbus_roce::packet::ICRC_BYTES;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::{Error, Mtu, Result};

/// UDP, and the longest transport headers that come with a payload: BTH, RETH and immediate data.
const OVERHEAD_BYTES: usize = 8 + 32 + ICRC_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub up: bool,
    pub mtu: Mtu,
}

/// The largest path MTU whose packets fit an IP MTU.
pub fn path_mtu(address: IpAddr, ip_mtu: usize) -> Option<Mtu> {
    let ip_header = if address.is_ipv4() { 20 } else { 40 };
    Mtu::at_most(ip_mtu.checked_sub(ip_header + OVERHEAD_BYTES)?)
}

impl Interface {
    /// The interface that has `address`. A wildcard stands for all, and is limited by none.
    pub fn of(address: IpAddr) -> Result<Self> {
        if address.is_unspecified() {
            return Ok(Self { index: 0, up: true, mtu: Mtu::B4096 });
        }
        with_entries(|entries| {
            let entry = entries.iter().find(|entry| owns(entry, address));
            entry.map_or(Err(Error::Address), |entry| Self::read(entry, address))
        })
    }

    fn read(entry: &libc::ifaddrs, address: IpAddr) -> Result<Self> {
        let socket = netlink_socket(0)?;
        // SAFETY: `ifreq` is plain C data, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        for (to, &from) in request.ifr_name.iter_mut().zip(name_of(entry).to_bytes()) {
            *to = libc::c_char::from_ne_bytes([from]);
        }
        let mut ask = |what| {
            // SAFETY: both requests read the name from an `ifreq`, and write an integer into it.
            if unsafe { libc::ioctl(socket.as_raw_fd(), what, &raw mut request) } != 0 {
                return Err(Error::system("ioctl")(io::Error::last_os_error()));
            }
            // SAFETY: the union was zeroed, and all its integers start at its first byte.
            Ok(unsafe { request.ifr_ifru.ifru_mtu }.cast_unsigned())
        };
        let mtu = path_mtu(address, ask(libc::SIOCGIFMTU)? as usize);
        Ok(Self {
            index: ask(libc::SIOCGIFINDEX)?,
            up: mtu.is_some() && entry.ifa_flags & libc::IFF_RUNNING.cast_unsigned() != 0,
            mtu: mtu.unwrap_or(Mtu::B256),
        })
    }
}

/// Calls `work` with the entries of `getifaddrs`.
fn with_entries<T>(work: impl FnOnce(&[&libc::ifaddrs]) -> Result<T>) -> Result<T> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a place for the result.
    if unsafe { libc::getifaddrs(&raw mut list) } != 0 {
        return Err(Error::system("getifaddrs")(io::Error::last_os_error()));
    }
    // SAFETY: every link of the list is null or valid until it is freed below.
    let follow = |link: *mut libc::ifaddrs| unsafe { link.as_ref() };
    let entries = std::iter::successors(follow(list), |entry| follow(entry.ifa_next));
    let result = work(&entries.collect::<Vec<_>>());
    // SAFETY: `getifaddrs` made the list, and nothing borrows from it any more.
    unsafe { libc::freeifaddrs(list) };
    result
}

/// An interface's name, and how many addresses it has besides link-local IPv6 ones.
pub fn name_and_addresses(index: u32) -> Result<(String, usize)> {
    let name = rustix::net::netdevice::index_to_name(netlink_socket(0)?, index)
        .map_err(Error::system("ioctl"))?;
    let count = with_entries(|entries| {
        // An IPv4 address may be listed under a label, such as `eth0:1`.
        let label = |entry| name_of(entry).to_bytes().split(|&byte| byte == b':').next();
        let own = entries.iter().filter(|entry| label(entry) == Some(name.as_bytes()));
        let scoped = |address| matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
        Ok(own.filter_map(|entry| address_of(entry)).filter(|&address| !scoped(address)).count())
    })?;
    Ok((name, count))
}

fn name_of(entry: &libc::ifaddrs) -> &CStr {
    // SAFETY: each entry of `getifaddrs` has a terminated name.
    unsafe { CStr::from_ptr(entry.ifa_name) }
}

fn owns(entry: &libc::ifaddrs, address: IpAddr) -> bool {
    // The loopback interface has all of 127.0.0.0/8.
    address_of(entry)
        .is_some_and(|found| found == address || found.is_loopback() && address.is_loopback())
}

fn address_of(entry: &libc::ifaddrs) -> Option<IpAddr> {
    // SAFETY: an entry's address is null, or a socket address of the family that it states.
    let name = unsafe { entry.ifa_addr.as_ref() }?;
    Some(match name.sa_family.into() {
        libc::AF_INET => {
            // SAFETY: as above.
            let name = unsafe { entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned() };
            IpAddr::from(name.sin_addr.s_addr.to_ne_bytes())
        }
        libc::AF_INET6 => {
            // SAFETY: as above.
            let name = unsafe { entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned() };
            IpAddr::from(name.sin6_addr.s6_addr)
        }
        _ => return None,
    })
}

/// A socket that becomes readable when any interface or address changes.
pub fn watch_socket() -> Result<OwnedFd> {
    netlink_socket(libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
}

/// A routing socket that hears of the changes in `groups`.
pub fn netlink_socket(groups: i32) -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)
        .map_err(Error::system("netlink socket"))?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups.cast_unsigned()))
        .map_err(Error::system("netlink bind"))?;
    Ok(socket)
}

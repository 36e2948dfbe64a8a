//! The few commands of `bpf(2)` that an XDP program needs.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const F_XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;

/// # Safety
/// `attributes` must be the start of `union bpf_attr` for `command`, without padding, and every
/// address in it must be valid for what the kernel reads there.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: the caller vouches for the attributes; these commands write nothing back.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw const *attributes, size_of::<T>()) };
    RawFd::try_from(result).ok().filter(|&fd| fd >= 0).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// As for [`bpf`]; the command must be one that returns a descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: passed on from the caller.
    let fd = unsafe { bpf(command, attributes) }?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn address<T: ?Sized>(value: &T) -> u64 {
    (&raw const *value).expose_provenance() as u64
}

#[derive(Clone, Copy)]
pub(super) enum MapKind {
    Hash = 1,
    Array = 2,
    Sockets = 17,
}

/// A map from keys of `KEY` bytes to 32-bit values.
pub(super) struct Map<const KEY: usize>(OwnedFd);

impl<const KEY: usize> Map<KEY> {
    pub(super) fn new(kind: MapKind, entries: usize) -> io::Result<Self> {
        let word = |value: usize| u32::try_from(value).map_err(io::Error::other);
        // SAFETY: the fields are the type, the key and value sizes and the number of entries.
        unsafe { create(MAP_CREATE, &[kind as u32, word(KEY)?, 4, word(entries)?]) }.map(Self)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Sets the value of `key`, or deletes it.
    pub(super) fn set(&self, key: &[u8; KEY], value: Option<u32>) -> io::Result<()> {
        #[repr(C)]
        struct Element([u32; 2], [u64; 3]);
        let command = if value.is_some() { MAP_UPDATE_ELEM } else { MAP_DELETE_ELEM };
        let addresses = [address(key), value.as_ref().map_or(0, address), 0];
        let element = Element([self.descriptor().cast_unsigned(), 0], addresses);
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { bpf(command, &element) }.map(drop)
    }
}

/// `struct bpf_insn`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Instruction {
    pub(super) code: u8,
    pub(super) registers: u8,
    pub(super) offset: i16,
    pub(super) immediate: i32,
}

/// Loads an XDP program. With `fragments` it may be given frames of several buffers.
pub(super) fn load(code: &[Instruction], fragments: bool) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        code: u64,
        license: u64,
        log_and_version: [u32; 5],
        flags: u32,
        name: [u8; 16],
    }
    let attributes = Load {
        kind: PROG_TYPE_XDP,
        count: code.len().try_into().map_err(io::Error::other)?,
        code: address(code),
        license: address(c"MIT OR Apache-2.0"),
        log_and_version: [0; 5],
        flags: if fragments { F_XDP_HAS_FRAGS } else { 0 },
        name: *b"longbus_vi\0\0\0\0\0\0",
    };
    // SAFETY: `code` holds `count` instructions, and the licence ends in a zero.
    unsafe { create(PROG_LOAD, &attributes) }
}

/// Attaches a program for as long as the returned descriptor stays open.
pub(super) fn attach(program: &OwnedFd, interface: u32, native: bool) -> io::Result<OwnedFd> {
    let flags = if native { XDP_FLAGS_DRV_MODE } else { XDP_FLAGS_SKB_MODE };
    let attributes = [program.as_raw_fd().cast_unsigned(), interface, ATTACH_XDP, flags];
    // SAFETY: the fields are the program, the interface, the kind of attachment and its flags.
    unsafe { create(LINK_CREATE, &attributes) }
}

//! One `sendmsg` over slices and leases.

use std::io;
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use crate::Lease;

/// The most pieces that Linux takes in one call (`UIO_MAXIOV`).
const MAX_PIECES: usize = 1024;

/// A list of up to 1,024 pieces of memory to send, kept on the stack.
pub struct Gather<'a> {
    pieces: [MaybeUninit<libc::iovec>; MAX_PIECES],
    count: usize,
    bytes: usize,
    borrowed: PhantomData<&'a [u8]>,
}

impl Default for Gather<'_> {
    #[inline]
    fn default() -> Self {
        let pieces = [const { MaybeUninit::uninit() }; MAX_PIECES];
        Self { pieces, count: 0, bytes: 0, borrowed: PhantomData }
    }
}

impl<'a> Gather<'a> {
    /// Adds `bytes`, or returns false if the list is full.
    #[inline]
    pub fn push(&mut self, bytes: &'a [u8]) -> bool {
        self.push_raw(bytes.as_ptr(), bytes.len())
    }

    /// Adds `range` of `lease`, or returns false if the list is full. Panics if the range passes
    /// the end of the lease.
    #[inline]
    pub fn push_lease(&mut self, lease: &'a Lease, range: Range<usize>) -> bool {
        let start = lease.region().at(lease.locate(range.start, range.len()), range.len());
        self.push_raw(start.as_ptr(), range.len())
    }

    /// The total length of the pieces.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sends as much as the socket takes, without raising SIGPIPE, and returns how much that was.
    pub fn send(&self, socket: impl AsFd) -> io::Result<usize> {
        // SAFETY: all zeros is a message with no address, data or control part.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        message.msg_iov = self.pieces.as_ptr().cast_mut().cast();
        message.msg_iovlen = self.count as _;
        let socket = socket.as_fd().as_raw_fd();
        // SAFETY: the first `count` pieces were written by `push_raw`, and point into memory that
        // is borrowed for `'a`. The kernel only reads them.
        let sent = unsafe { libc::sendmsg(socket, &raw const message, libc::MSG_NOSIGNAL) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    #[inline]
    fn push_raw(&mut self, start: *const u8, len: usize) -> bool {
        let Some(piece) = self.pieces.get_mut(self.count) else {
            return false;
        };
        piece.write(libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len });
        self.count += usize::from(len > 0);
        self.bytes += len;
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::SharedMemory;

    #[test]
    fn slices_and_leases_arrive_in_order_until_the_list_is_full() {
        let memory = SharedMemory::new("test", 4096).unwrap();
        memory.write(100, b"a lease");
        let lease = memory.lender().lease(100, 7);
        let mut gather = Gather::default();
        assert!(gather.push(b"then ") && gather.push(b"") && gather.push_lease(&lease, 2..7));
        assert_eq!((0..2000).filter(|_| gather.push(b".")).count(), 1022);

        let (near, mut far) = UnixStream::pair().unwrap();
        assert_eq!(gather.send(&near).unwrap(), gather.bytes());
        let mut read = [0; 11];
        far.read_exact(&mut read).unwrap();
        assert_eq!(&read, b"then lease.");
    }
}

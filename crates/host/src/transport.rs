//! What a queue needs from a fabric.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use longbus_wire::fabrics::{Connect, ConnectData};
use longbus_wire::{Address, Command, text};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::slots::Slots;
use crate::{Error, Options, Result, rdma, tcp};

/// One connection. Its descriptor becomes readable when `receive` has work. No call blocks.
pub trait Transport: AsFd + Send {
    /// Describes the data of the command's slot in its SGL, and queues it.
    fn submit(&mut self, slots: &mut Slots, command: Command, in_capsule: bool);
    /// Sends as much of what is queued as the fabric takes.
    fn send(&mut self, slots: &mut Slots) -> Result<()>;
    /// Handles a bounded amount of what has arrived.
    fn receive(&mut self, slots: &mut Slots) -> Result<()>;
    /// Whether `send` has work once the descriptor is writable.
    fn has_unsent(&self) -> bool;
    /// Disconnects, telling the target why if the fabric has a way.
    fn close(&mut self, cause: &Error);
}

/// Opens a connection for the queue that `connect` will make.
pub fn open(
    address: &Address,
    connect: &Connect,
    data: &ConnectData,
    options: &Options,
) -> Result<Box<dyn Transport>> {
    let (depth, nqn) = (connect.sqsize.get(), &text::read(&data.subnqn));
    match address.transport.as_str() {
        "tcp" => Ok(Box::new(tcp::Connection::open(address.socket, nqn, depth, options)?)),
        _ if options.tls_key.is_some() => Err(Error::Argument("only TCP has TLS")),
        "rdma" => Ok(Box::new(rdma::Connection::open(address.socket, connect, data, options)?)),
        other => Err(Error::Unsupported(format!("the transport {other:?}"))),
    }
}

/// Sleeps until `fd` is readable, or writable if that is wanted. It may return early.
pub fn sleep(fd: BorrowedFd<'_>, or_writable: bool, longest: Duration) -> Result<()> {
    let flags = if or_writable { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
    let timeout = Timespec::try_from(longest).ok();
    match rustix::event::poll(&mut [PollFd::new(&fd, flags)], timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

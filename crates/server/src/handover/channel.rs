//! Messages with descriptors, between the two processes.
//!
//! A frame is a header of four little-endian 64-bit numbers: the version, and the sizes of the
//! three parts that follow. Those are a JSON message, a parcel's bytes, and its descriptors, which
//! travel in batches, each on one byte.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use longbus_target::handover::Parcel;
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::Message;

const VERSION: u64 = 1;
/// The kernel's `SCM_MAX_FD`.
const BATCH: usize = 253;
const SPACE: usize = rustix::cmsg_space!(ScmRights(BATCH));
/// Sixteen times the largest configuration file.
const MAX_MESSAGE_BYTES: u64 = 256 << 20;

pub struct Channel {
    socket: UnixStream,
    /// No call waits past it.
    pub deadline: Option<Instant>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, deadline: None }
    }

    /// A message that is not long is sent whole or not at all.
    pub fn send(&mut self, message: &Message, parcel: &Parcel) -> io::Result<()> {
        let descriptors: Vec<_> = parcel.descriptors.iter().map(AsFd::as_fd).collect();
        self.send_parts(message, &parcel.bytes, &descriptors)
    }

    pub fn send_parts(
        &mut self,
        message: &Message,
        bytes: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        let header = [VERSION, json.len() as u64, bytes.len() as u64, descriptors.len() as u64];
        self.write_all(&[header.map(u64::to_le_bytes).as_flattened(), &json].concat())?;
        self.write_all(bytes)?;
        for batch in descriptors.chunks(BATCH) {
            let mut space = [MaybeUninit::uninit(); SPACE];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            rights.push(SendAncillaryMessage::ScmRights(batch));
            self.socket.set_write_timeout(self.time_left())?;
            let byte = [IoSlice::new(&[0])];
            retry_on_intr(|| sendmsg(&self.socket, &byte, &mut rights, SendFlags::NOSIGNAL))?;
        }
        Ok(())
    }

    pub fn say(&mut self, message: &Message) -> io::Result<()> {
        self.send(message, &Parcel::default())
    }

    pub fn receive(&mut self) -> io::Result<(Message, Parcel)> {
        let mut header = [[0; 8]; 4];
        self.read_exact(header.as_flattened_mut())?;
        let [version, json_bytes, parcel_bytes, count] = header.map(u64::from_le_bytes);
        if version != VERSION {
            return Err(io::Error::other(format!(
                "the hand-over has format version {version}, and this release reads only {VERSION}"
            )));
        }
        if json_bytes > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("a message of the hand-over is over 256 MiB"));
        }
        let message = serde_json::from_slice(&self.read_part(json_bytes)?).map_err(|error| {
            io::Error::other(format!("a message of the hand-over is unreadable: {error}"))
        })?;
        let mut parcel = Parcel::new(self.read_part(parcel_bytes)?, Vec::new());
        while (parcel.descriptors.len() as u64) < count {
            self.receive_batch(&mut parcel.descriptors)?;
        }
        Ok((message, parcel))
    }

    /// Makes the other side's sends fail from now on. What it has sent can still be received.
    pub fn stop_listening(&self) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Read)
    }

    /// Memory grows only as the bytes come.
    fn read_part(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(64 << 20).try_into().unwrap_or_default());
        let got = self.take(len).read_to_end(&mut bytes)?;
        if got as u64 == len { Ok(bytes) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn receive_batch(&mut self, descriptors: &mut Vec<OwnedFd>) -> io::Result<()> {
        let (mut space, mut byte) = ([MaybeUninit::uninit(); SPACE], [0]);
        let (mut rights, room) =
            (RecvAncillaryBuffer::new(&mut space), &mut [IoSliceMut::new(&mut byte)]);
        self.socket.set_read_timeout(self.time_left())?;
        let got =
            retry_on_intr(|| recvmsg(&self.socket, room, &mut rights, RecvFlags::CMSG_CLOEXEC))?;
        if got.bytes == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("descriptors ran out; raise the limit on open files"));
        }
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(batch) = message {
                descriptors.extend(batch);
            }
        }
        Ok(())
    }

    /// Past the deadline a call can still do what needs no waiting.
    fn time_left(&self) -> Option<Duration> {
        let left = |end: Instant| end.saturating_duration_since(Instant::now());
        self.deadline.map(|end| left(end).max(Duration::from_micros(1)))
    }
}

impl Read for Channel {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(self.time_left())?;
        self.socket.read(room)
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(self.time_left())?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn pair() -> (Channel, Channel) {
        let (one, other) = UnixStream::pair().unwrap();
        (Channel::new(one), Channel::new(other))
    }

    #[test]
    fn descriptors_arrive_in_order_across_batches() {
        let (mut old, mut new) = pair();
        let files = [tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap()];
        files[1].set_len(1).unwrap();
        let copy = |at: usize| files[usize::from(at.is_multiple_of(3))].try_clone().unwrap().into();
        let parcel = Parcel::new(vec![7; 1 << 20], (0..BATCH + 2).map(copy).collect());
        let sender = thread::spawn(move || old.send(&Message::Released, &parcel).unwrap());
        let (_, parcel) = new.receive().unwrap();
        sender.join().unwrap();
        let is_marked = |one: &OwnedFd| rustix::fs::fstat(one).unwrap().st_size == 1;
        let marks = parcel.descriptors.iter().map(is_marked);
        assert!(marks.eq((0..BATCH + 2).map(|at| at.is_multiple_of(3))));
        assert_eq!(parcel.bytes, [7; 1 << 20]);
    }

    #[test]
    fn a_confirmation_is_either_received_or_known_to_have_failed() {
        for _ in 0..300 {
            let (mut old, mut new) = pair();
            let sender = thread::spawn(move || (new.say(&Message::Confirmed).is_ok(), new));
            (0..fastrand::u32(..4)).for_each(|_| thread::yield_now());
            old.stop_listening().unwrap();
            assert_eq!(old.receive().is_ok(), sender.join().unwrap().0);
        }
    }
}

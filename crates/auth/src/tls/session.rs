//! The records of an established connection.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use openssl::ssl::{self, ErrorCode, SslStream};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

/// The most plaintext in one record.
const RECORD_BYTES: usize = 16 << 10;
/// How much ciphertext one system call moves. It stays in the CPU's second-level cache.
const BATCH_BYTES: usize = 256 << 10;

thread_local! {
    /// A thread's sessions share these, so an idle one has only OpenSSL's own buffers.
    static INCOMING: RefCell<Vec<u8>> = RefCell::new(vec![0; BATCH_BYTES]);
    static OUTGOING: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(BATCH_BYTES + 2 * RECORD_BYTES));
    static RECORD: RefCell<Box<[u8]>> = RefCell::new(vec![0; RECORD_BYTES].into());
}

/// What OpenSSL reads from and writes to in place of the socket.
#[derive(Default)]
pub(super) struct Pipe {
    pub input: Vec<u8>,
    pub unread: Range<usize>,
    /// How much more OpenSSL last asked for.
    pub wanted: usize,
    pub output: Vec<u8>,
}

impl Pipe {
    pub fn replaying(input: Vec<u8>) -> Self {
        Self { unread: 0..input.len(), input, ..Self::default() }
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wanted = buffer.len();
        match (&self.input[self.unread.clone()]).read(buffer)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            len => {
                self.unread.start += len;
                Ok(len)
            }
        }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What one [`Session::receive`] came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// How much plaintext there is. It is zero if no record was completed.
    pub len: usize,
    /// The socket may hold more.
    pub more: bool,
    /// The other side has closed the connection after that plaintext.
    pub closed: bool,
}

/// An established connection over a non-blocking socket, which the caller keeps.
///
/// It never holds back a complete record, so waiting for the socket to be readable is enough.
pub struct Session {
    stream: SslStream<Pipe>,
    /// Ciphertext that the socket did not take: at most one batch.
    backlog: Vec<u8>,
    backlog_sent: usize,
}

impl Session {
    pub(super) fn new(mut stream: SslStream<Pipe>) -> Self {
        *stream.get_mut() = Pipe::default();
        Self { stream, backlog: Vec::new(), backlog_sent: 0 }
    }

    /// Reads the socket once, and decrypts into `plaintext`. Panics if that is under 32 KiB.
    pub fn receive(&mut self, socket: impl AsFd, plaintext: &mut [u8]) -> io::Result<Received> {
        assert!(plaintext.len() >= 2 * RECORD_BYTES, "the buffer is too short for two records");
        // The first byte may complete a record of which OpenSSL holds the rest.
        let room = plaintext.len() - RECORD_BYTES - 1;
        let wanted = room.min(BATCH_BYTES);
        INCOMING.with_borrow_mut(|incoming| {
            let read = match net::recv(socket, &mut incoming[..wanted], RecvFlags::empty()) {
                Ok((0, _)) => return Ok(Received { len: 0, more: false, closed: true }),
                Ok((read, _)) => read,
                Err(Errno::AGAIN | Errno::INTR) => 0,
                Err(errno) => return Err(errno.into()),
            };
            let pipe = self.stream.get_mut();
            pipe.input = mem::take(incoming);
            pipe.unread = 0..read;
            let decrypted = self.decrypt(plaintext);
            let pipe = self.stream.get_mut();
            *incoming = mem::take(&mut pipe.input);
            pipe.unread = 0..0;
            decrypted.map(|(len, closed)| Received { len, more: read == wanted, closed })
        })
    }

    /// Returns how much plaintext the pipe's input gave, and whether it was the last.
    fn decrypt(&mut self, plaintext: &mut [u8]) -> io::Result<(usize, bool)> {
        let mut len = 0;
        while !self.stream.get_ref().unread.is_empty() {
            match self.stream.ssl_read(&mut plaintext[len..]) {
                Ok(read) => len += read,
                Err(error) if error.code() == ErrorCode::WANT_READ => {}
                Err(error) if error.code() == ErrorCode::ZERO_RETURN => return Ok((len, true)),
                Err(error) => return Err(failed(&error)),
            }
        }
        Ok((len, false))
    }

    /// Sends what `fill` gives, until it gives nothing or the socket is full. Each call of `fill`
    /// writes the next bytes to the start of one record, and returns how many.
    ///
    /// Returns how many system calls that took.
    pub fn send(
        &mut self,
        socket: impl AsFd,
        mut fill: impl FnMut(&mut [u8]) -> usize,
    ) -> io::Result<u64> {
        let mut calls = 0;
        if self.has_unsent() {
            calls += 1;
            self.backlog_sent += send(socket.as_fd(), &self.backlog[self.backlog_sent..])?;
            if self.backlog_sent < self.backlog.len() {
                return Ok(calls);
            }
            self.backlog_sent = 0;
            self.backlog.clear();
        }
        OUTGOING.with_borrow_mut(|ciphertext| {
            loop {
                ciphertext.clear();
                // Reading may have produced a record.
                ciphertext.append(&mut self.stream.get_mut().output);
                mem::swap(ciphertext, &mut self.stream.get_mut().output);
                let encrypted = RECORD.with_borrow_mut(|record| self.encrypt(record, &mut fill));
                *ciphertext = mem::take(&mut self.stream.get_mut().output);
                encrypted?;
                if !ciphertext.is_empty() {
                    calls += 1;
                    self.backlog
                        .extend_from_slice(&ciphertext[send(socket.as_fd(), ciphertext)?..]);
                }
                if self.has_unsent() {
                    return Ok(calls);
                }
                if ciphertext.len() < BATCH_BYTES {
                    self.backlog.shrink_to_fit();
                    return Ok(calls);
                }
            }
        })
    }

    fn encrypt(
        &mut self,
        record: &mut [u8],
        fill: &mut impl FnMut(&mut [u8]) -> usize,
    ) -> io::Result<()> {
        while self.stream.get_ref().output.len() < BATCH_BYTES {
            match fill(record) {
                0 => break,
                // The pipe takes everything, so no write is partial.
                len => self.stream.ssl_write(&record[..len]).map_err(|error| failed(&error))?,
            };
        }
        Ok(())
    }

    /// Whether ciphertext waits for the socket to be writable, and for [`send`](Self::send).
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.backlog.is_empty()
    }
}

/// Returns how much the socket took.
pub(super) fn send(socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    match net::send(socket, bytes, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        sent => Ok(sent?),
    }
}

/// OpenSSL's first reason, without its source positions.
pub(super) fn failed(error: &ssl::Error) -> io::Error {
    let reason = error.ssl_error().and_then(|stack| stack.errors().first()?.reason());
    io::Error::new(
        ErrorKind::InvalidData,
        format!("TLS failed: {}", reason.unwrap_or("no reason given")),
    )
}

//! Both sides of the handshake.

#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};

use openssl::ssl::{ErrorCode, Ssl, SslStream};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::identity::{Psk, names};
use super::session::{Pipe, failed, send};
use super::{Identity, Key, Session, library};

/// The most that the other side may send in a handshake. A real one is under 4 KiB.
const LONGEST_HANDSHAKE_BYTES: usize = 16 << 10;
/// The most secrets that are tried against one ClientHello.
const MOST_CANDIDATES: usize = 64;
/// The first byte of a ClientHello's record.
const HANDSHAKE_RECORD: u8 = 22;

/// How far a handshake has come.
pub enum Progress<Handshake, Outcome> {
    /// Advance it again once the socket is readable.
    Waiting(Handshake),
    /// It has succeeded.
    Done(Outcome),
}

/// Whom a handshake proved the client to be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// The host that its identity names.
    pub host_nqn: String,
    /// The subsystem that its identity names.
    pub subsystem_nqn: String,
    /// The key that it has.
    pub key: Key,
}

/// One run of OpenSSL's state machine.
struct Attempt(SslStream<Pipe>);

impl Attempt {
    fn new(ssl: Ssl, received: Vec<u8>) -> io::Result<Self> {
        Ok(Self(SslStream::new(ssl, Pipe::replaying(received))?))
    }

    /// Works through what has been received. Returns whether the handshake is complete.
    fn step(&mut self) -> io::Result<bool> {
        match self.0.do_handshake() {
            Ok(()) if self.0.ssl().session_reused() => Ok(true),
            Ok(()) => Err(refusal("TLS failed: the pre-shared key was not used".into())),
            Err(error) if error.code() == ErrorCode::WANT_READ => Ok(false),
            Err(error) => Err(failed(&error)),
        }
    }

    /// Reads no more than OpenSSL asked for, so that what follows the handshake stays in the
    /// socket. Returns whether anything came.
    fn read(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        let pipe = self.0.get_mut();
        if pipe.input.len() + pipe.wanted > LONGEST_HANDSHAKE_BYTES {
            return Err(refusal("its TLS handshake is longer than 16 KiB".into()));
        }
        let mut bytes = vec![0; pipe.wanted];
        match net::recv(socket, &mut bytes[..], RecvFlags::empty()) {
            Ok((0, _)) => {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "it hung up in the TLS handshake",
                ));
            }
            Ok((len, _)) => pipe.input.extend_from_slice(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(errno) => return Err(errno.into()),
        }
        pipe.unread.end = pipe.input.len();
        Ok(true)
    }

    /// Sends a flight or an alert. A new socket always has room for those.
    fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let flight = mem::take(&mut self.0.get_mut().output);
        if !flight.is_empty() && send(socket, &flight)? < flight.len() {
            return Err(refusal("it does not read its TLS handshake".into()));
        }
        Ok(())
    }

    /// Goes on until it is complete, which it returns, or until the socket is empty.
    fn run(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        loop {
            let (stepped, flushed) = (self.step(), self.flush(socket));
            let done = stepped?;
            flushed?;
            if done || !self.read(socket)? {
                return Ok(done);
            }
        }
    }
}

/// The server's side of a handshake.
///
/// One identity can stand for several secrets, and OpenSSL takes just one. So a first run only
/// notes the identities, and the ClientHello is then replayed against each secret until its binder
/// fits. Nothing is sent before that.
#[derive(Default)]
pub struct Acceptor {
    attempt: Option<Attempt>,
    /// Known once a binder has fitted.
    peer: Option<Peer>,
}

impl Acceptor {
    /// Does what can be done without waiting. `keys` is given a host's and a subsystem's name,
    /// which are the client's text, and returns the keys that they may use.
    ///
    /// An error says why the client was refused.
    pub fn advance(
        self,
        socket: impl AsFd,
        keys: impl Fn(&str, &str) -> Vec<Key>,
    ) -> io::Result<Progress<Self, (Session, Peer)>> {
        let socket = socket.as_fd();
        let mut attempt =
            self.attempt.map_or_else(|| Attempt::new(library::server(None)?, Vec::new()), Ok)?;
        let mut peer = self.peer;
        while peer.is_none() {
            if attempt.0.get_ref().input.first().is_some_and(|&first| first != HANDSHAKE_RECORD) {
                return Err(refusal("this address needs TLS, and it does not use it".into()));
            }
            let stepped = attempt.step();
            if stepped.is_err() || !library::offered(attempt.0.ssl()).is_empty() {
                let chosen = choose(&mut attempt, &keys, stepped.err());
                // The alert is a courtesy: the reason for the refusal matters more.
                peer = Some(chosen.inspect_err(|_| drop(attempt.flush(socket)))?);
            } else if !attempt.read(socket)? {
                return Ok(Progress::Waiting(Self { attempt: Some(attempt), peer }));
            }
        }
        Ok(match (attempt.run(socket)?, peer) {
            (true, Some(peer)) => Progress::Done((Session::new(attempt.0), peer)),
            (_, peer) => Progress::Waiting(Self { attempt: Some(attempt), peer }),
        })
    }
}

/// Replaces the first run with one whose secret the client has.
fn choose(
    first: &mut Attempt,
    keys: impl Fn(&str, &str) -> Vec<Key>,
    error: Option<io::Error>,
) -> io::Result<Peer> {
    let offered = library::offered(first.0.ssl()).to_vec();
    let mut reason = match (offered.first(), error) {
        (Some(identity), _) => {
            format!("its TLS identity {:?} is not NVMe's, or is for concatenation", short(identity))
        }
        (None, Some(error)) => format!("it offers no TLS 1.3 pre-shared key ({error})"),
        (None, None) => "it offers no TLS 1.3 pre-shared key".into(),
    };
    let mut tries = 0..MOST_CANDIDATES;
    for identity in &offered {
        let Some((host, subsystem)) = names(identity) else { continue };
        let (known, who) =
            (keys(host, subsystem), format!("host {:?} for {:?}", short(host), short(subsystem)));
        reason = match known.len() {
            0 => format!("there is no TLS key of {who}"),
            _ => format!("the TLS key of {who} is wrong"),
        };
        let ways = known.iter().flat_map(|key| Identity::ALL.iter().map(move |&way| (key, way)));
        for ((key, way), _) in ways.zip(&mut tries) {
            let psk =
                key.derive(way, host, subsystem)?.filter(|psk: &Psk| psk.identity == *identity);
            if psk.is_none() {
                continue;
            }
            let mut attempt = Attempt::new(library::server(psk)?, first.0.get_ref().input.clone())?;
            if attempt.step().is_ok() {
                *first = attempt;
                return Ok(Peer {
                    host_nqn: host.into(),
                    subsystem_nqn: subsystem.into(),
                    key: key.clone(),
                });
            }
        }
    }
    Err(refusal(reason))
}

/// As much of a peer's text as a name can have.
fn short(text: &str) -> &str {
    &text[..text.floor_char_boundary(256)]
}

fn refusal(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// The client's side of a handshake.
pub struct Connector(Attempt);

impl Connector {
    /// Prepares to prove that the host has `key` for the subsystem. Nothing is sent yet.
    pub fn new(
        key: &Key,
        identity: Identity,
        host_nqn: &str,
        subsystem_nqn: &str,
    ) -> io::Result<Self> {
        let too_long = || {
            io::Error::new(
                ErrorKind::InvalidInput,
                "the names are too long for this TLS identity version",
            )
        };
        let psk = key.derive(identity, host_nqn, subsystem_nqn)?.ok_or_else(too_long)?;
        Attempt::new(library::client(psk)?, Vec::new()).map(Self)
    }

    /// Does what can be done without waiting.
    pub fn advance(mut self, socket: impl AsFd) -> io::Result<Progress<Self, Session>> {
        Ok(match self.0.run(socket.as_fd())? {
            true => Progress::Done(Session::new(self.0.0)),
            false => Progress::Waiting(self),
        })
    }
}

//! The listening socket.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use longbus_target::transport::{self, Connection};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde_json::{Value, json};

use crate::handshake::Accepted;
use crate::options::ListenerOptions;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

pub(crate) struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    options: ListenerOptions,
}

impl Listener {
    pub fn bind(at: SocketAddr, options: ListenerOptions) -> io::Result<Self> {
        let family = if at.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if at.is_ipv6() {
            // So that 0.0.0.0 and [::] can both be listened on, and each means what it says.
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        // Accepted sockets inherit these. Keep-alive probes find a dead host that has no timer.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        if options.socket_buffer_bytes > 0 {
            let bytes = options.socket_buffer_bytes.min(i32::MAX.unsigned_abs()) as usize;
            sockopt::set_socket_send_buffer_size(&socket, bytes)?;
            sockopt::set_socket_recv_buffer_size(&socket, bytes)?;
        }
        net::bind(&socket, &at)?;
        net::listen(&socket, BACKLOG)?;
        Self::new(socket.into(), options)
    }

    pub fn new(socket: TcpListener, options: ListenerOptions) -> io::Result<Self> {
        Ok(Self { address: socket.local_addr()?, socket, options })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl transport::Listener for Listener {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn options(&self) -> Value {
        json!(self.options)
    }

    fn is_secure(&self) -> bool {
        self.options.tls
    }

    fn can_move(&self) -> bool {
        true
    }

    fn accept(&mut self) -> io::Result<Option<Connection>> {
        let stream = match net::accept_with(&self.socket, FLAGS) {
            Ok(socket) => TcpStream::from(socket),
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        // A host that has reset the connection already has no address.
        let addresses = stream.peer_addr().ok().zip(stream.local_addr().ok());
        let accepted = Accepted { socket: stream, tls: self.options.tls };
        Ok(addresses.map(|(peer, local)| Connection::new(peer, local, accepted)))
    }
}

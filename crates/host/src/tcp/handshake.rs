//! ICReq and ICResp.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Instant;

use longbus_wire::tcp::{CommonHeader, Fatal, Framing, Initialize, Terminate, flag, kind};
use longbus_wire::zerocopy::IntoBytes;
use rustix::net::RecvFlags;

use crate::{Error, Options, Result, transport};

/// Returns a non-blocking socket, its framing, and the most data that an H2CData PDU may carry.
pub fn connect(address: SocketAddr, options: &Options) -> Result<(TcpStream, Framing, u32)> {
    let deadline = Instant::now() + options.timeout;
    let mut socket = match TcpStream::connect_timeout(&address, options.timeout) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(Error::Timeout(options.timeout)),
        other => other.map_err(Error::from),
    }?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;

    let mut request = Initialize::default();
    request.pda = options.data_alignment_bytes / 4 - 1;
    request.dgst = (u8::from(options.header_digest) * flag::HEADER_DIGEST)
        | (u8::from(options.data_digest) * flag::DATA_DIGEST);
    let mut pdu = Vec::new();
    Framing::default().put(&mut pdu, kind::IC_REQ, 0, &request, 0);
    // A new socket always has room for this.
    socket.write_all(&pdu)?;

    let reply = read_reply(|mut buffer| {
        while !buffer.is_empty() {
            let left = deadline.checked_duration_since(Instant::now());
            transport::sleep(socket.as_fd(), false, left.ok_or(Error::Timeout(options.timeout))?)?;
            let read = super::recv(&socket, buffer, RecvFlags::empty())?;
            buffer = &mut buffer[read..];
        }
        Ok(())
    })?;
    let framing = Framing::negotiate(&reply)?;
    if framing.digests() & !request.dgst != 0 {
        return Err(Fatal::InvalidField(11).into());
    }
    if framing.digests() != request.dgst {
        return Err(Error::Reply("declined to use digests"));
    }
    let max_h2c_bytes = reply.limit.get();
    if max_h2c_bytes < 4096 {
        return Err(Fatal::InvalidField(12).into());
    }
    Ok((socket, framing, max_h2c_bytes & !3))
}

fn read_reply(mut read_exact: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Initialize> {
    let mut common = CommonHeader::default();
    read_exact(common.as_mut_bytes())?;
    match (common.pdu_type, common.hlen, common.plen.get()) {
        (kind::IC_RESP, 128, 128) => {
            let mut reply = Initialize::default();
            read_exact(reply.as_mut_bytes())?;
            Ok(reply)
        }
        (kind::C2H_TERM_REQ, 24, _) => {
            let mut reason = Terminate::default();
            read_exact(reason.as_mut_bytes())?;
            Err(Error::Terminated(reason.into()))
        }
        _ => Err(Error::Reply("does not speak NVMe/TCP")),
    }
}

//! IP addresses and numbers, in the forms that other targets take and ours does not.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;

use rustix::net::netdevice::name_to_index;

use super::Report;
use crate::error::Error;

/// Who reads the address.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Four decimal numbers, which may start with zeros.
    Linux,
    /// What `getaddrinfo` takes: up to four numbers as C writes them.
    Spdk,
}

/// A number as C writes it: hexadecimal after `0x`, and octal after any other leading zero.
pub fn c_number(text: &str) -> Option<i64> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (digits, radix) = match digits.strip_prefix("0x") {
        Some(rest) => (rest, 16),
        None => (&*digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    let unsigned = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let number = i64::from_str_radix(digits, radix).ok().filter(|_| unsigned)?;
    Some(if text.starts_with('-') { -number } else { number })
}

/// Reads `traddr`, and checks it against `adrfam`. `what` is the object that has them.
pub fn socket(
    what: &str,
    traddr: &str,
    port: u16,
    adrfam: Option<&str>,
    dialect: Dialect,
    report: &mut Report,
) -> Result<SocketAddr, Error> {
    let family = adrfam.map(|name| name.trim().to_ascii_lowercase()).unwrap_or_default();
    let bare = traddr.trim().trim_matches(['[', ']']);
    let bare = match dialect == Dialect::Spdk && bare.eq_ignore_ascii_case("localhost") {
        true if family == "ipv6" => "::1",
        true => "127.0.0.1",
        false => bare,
    };
    let (ip, zone) = bare.split_once('%').unwrap_or((bare, "0"));
    let socket = match (ipv4(bare, dialect), ip.parse::<Ipv6Addr>()) {
        (Some(ip), _) => SocketAddr::from((ip, port)),
        (_, Ok(ip)) => SocketAddrV6::new(ip, port, 0, scope(what, zone, report)?).into(),
        _ => {
            return Err(Error::invalid(format!(
                "traddr {traddr:?} is not an IP address; write it like 192.0.2.1 or 2001:db8::1"
            )));
        }
    };
    let actual = if socket.is_ipv4() { "ipv4" } else { "ipv6" };
    if !family.is_empty() && family != actual {
        return Err(Error::invalid(format!("adrfam {family:?} does not suit {ip}; use {actual}")));
    }
    Ok(socket)
}

fn ipv4(text: &str, dialect: Dialect) -> Option<Ipv4Addr> {
    let number = |part: &str| match dialect {
        Dialect::Linux => part.parse().ok(),
        Dialect::Spdk => u32::try_from(c_number(part)?).ok(),
    };
    let parts: Vec<u32> = text.split('.').map(number).collect::<Option<_>>()?;
    let (last, first) = parts.split_last()?;
    if first.len() > 3 || (dialect == Dialect::Linux && first.len() < 3) {
        return None;
    }
    // The last number fills the bytes that are left.
    let mut bytes = last.to_be_bytes();
    for (byte, part) in bytes.iter_mut().zip(first) {
        *byte = u8::try_from(*part).ok().filter(|_| *byte == 0)?;
    }
    Some(bytes.into())
}

fn scope(what: &str, zone: &str, report: &mut Report) -> Result<u32, Error> {
    if let Ok(index) = zone.parse() {
        return Ok(index);
    }
    let index = UnixDatagram::unbound().and_then(|socket| Ok(name_to_index(socket, zone)?));
    let index = index.map_err(|error| {
        Error::invalid(format!("interface {zone:?}: {error}; import on the machine that has it"))
    })?;
    report.skip(what, format!("the name {zone:?} is written as that interface's index, {index}"));
    Ok(index)
}

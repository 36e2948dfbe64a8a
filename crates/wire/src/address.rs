//! Where a port is.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

/// A transport's name and an IP endpoint, written `tcp://192.0.2.1:4420` or `tcp://[::1]:4420`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Address {
    /// The transport's name, in lower case.
    pub transport: String,
    /// The IP address and port.
    pub socket: SocketAddr,
}

impl Address {
    /// The port that IANA assigned to NVMe over Fabrics, used when the text has none.
    pub const DEFAULT_PORT: u16 = 4420;

    /// An address on `transport`, whose letter case does not matter.
    pub fn new(transport: &str, socket: SocketAddr) -> Self {
        Self { transport: transport.to_ascii_lowercase(), socket }
    }
}

/// Text that is not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {cause}; write it like tcp://192.0.2.1:4420 or tcp://[::1]:4420")]
pub struct AddressError {
    text: String,
    cause: &'static str,
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let error = |cause| AddressError { text: text.to_owned(), cause };
        let (transport, rest) = text
            .split_once("://")
            .filter(|(name, _)| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric()))
            .ok_or_else(|| error("does not start with a transport"))?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let socket = rest
            .parse()
            .or_else(|_| format!("{rest}:{}", Self::DEFAULT_PORT).parse())
            .map_err(|_| match rest.parse::<IpAddr>() {
                Ok(_) => error("needs brackets around its IPv6 address"),
                Err(_) => error("has no valid IP address and port"),
            })?;
        Ok(Self::new(transport, socket))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.transport, self.socket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_type_them() {
        for (text, expected) in [
            ("tcp://127.0.0.1:4421", "tcp://127.0.0.1:4421"),
            ("TCP://10.0.0.1/", "tcp://10.0.0.1:4420"),
            ("rdma://[::1]", "rdma://[::1]:4420"),
            ("tcp://[fe80::1%2]:8009", "tcp://[fe80::1%2]:8009"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
        for (text, cause) in [
            ("127.0.0.1:4420", "transport"),
            ("tcp://::1", "brackets"),
            ("tcp://127.0.0.1:70000", "no valid IP address"),
        ] {
            assert!(text.parse::<Address>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

//! Whether the process behind a Ceph client of this machine has ended.
//!
//! Each gateway binds an abstract socket named after its client's address, and never uses it. The
//! kernel frees the name only when the process has gone, not while it is frozen or cut off.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

pub struct Presence {
    /// As `IP:PORT/NONCE`.
    pub address: String,
    _socket: UnixDatagram,
}

impl Presence {
    pub fn new(address: String) -> io::Result<Self> {
        let name = SocketAddr::from_abstract_name(format!("longbus-rbd {address}"))?;
        Ok(Self { _socket: UnixDatagram::bind_addr(&name)?, address })
    }

    /// False for a client of another machine, of which nothing is known.
    pub fn has_outlived(&self, address: &str) -> bool {
        ip(address) == ip(&self.address) && Self::new(address.to_owned()).is_ok()
    }
}

fn ip(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(ip, _)| ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_of_this_machine_is_known_to_have_ended() {
        let address = |ip: &str| format!("{ip}:0/{}", uuid::Uuid::new_v4());
        let [ours, other] = [0, 1].map(|_| Presence::new(address("[2001:db8::1]")).unwrap());
        let others_address = other.address.clone();
        assert!(!ours.has_outlived(&others_address));
        drop(other);
        assert!(ours.has_outlived(&others_address));
        assert!(!ours.has_outlived(&address("[2001:db8::2]")));
    }
}

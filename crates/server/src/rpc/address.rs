//! Addresses as SPDK writes them.

use std::net::SocketAddr;

use longbus_api::calls;
use longbus_wire::Address;
use serde_json::{Value, json};

use crate::error::Error;
use crate::params::socket_address;

pub fn read(
    calls::Address { trtype, traddr, trsvcid, adrfam }: &calls::Address,
) -> Result<Address, Error> {
    let socket = socket_address(traddr, trsvcid.as_deref().unwrap_or("4420"))?;
    match adrfam.as_ref().filter(|given| !given.eq_ignore_ascii_case(family(socket))) {
        Some(given) => Err(Error::invalid(format!(
            "adrfam {given:?} does not suit {traddr}; use {}",
            family(socket)
        ))),
        None => Ok(Address::new(trtype, socket)),
    }
}

fn family(socket: SocketAddr) -> &'static str {
    if socket.is_ipv4() { "IPv4" } else { "IPv6" }
}

pub fn address_json(address: &Address) -> Value {
    let text = address.socket.to_string();
    let (ip, port) = text.rsplit_once(':').unwrap_or_default();
    json!({
        "trtype": address.transport.to_ascii_uppercase(),
        "adrfam": family(address.socket),
        "traddr": ip.trim_matches(['[', ']']),
        "trsvcid": port,
    })
}

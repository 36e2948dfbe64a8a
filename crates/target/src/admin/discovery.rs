//! The discovery log, as one host sees it from one address.

use std::net::{IpAddr, SocketAddr};

use longbus_wire::fabrics::{ANY_CONTROLLER, DISCOVERY_NQN};
use longbus_wire::log::{DiscoveryEntry, DiscoveryHeader, subtype, trtype};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Address, text};

use crate::group::Queue;
use crate::model::{Controller, Port, Shared, lock};

pub(super) fn page(shared: &Shared, controller: &Controller, queue: &Queue) -> Vec<u8> {
    let reached = queue.local_address().ip();
    let mut entries = Vec::from_iter(entry(&queue.port, reached, DISCOVERY_NQN));
    let config = lock(&shared.config);
    for subsystem in config.subsystems.values() {
        let state = subsystem.state();
        if state.admits(&controller.host_nqn) {
            let ports = state.listeners.keys().filter_map(|address| config.ports.get(address));
            entries.extend(ports.filter_map(|port| entry(port, reached, &subsystem.nqn)));
        }
    }
    entries.extend(config.referrals.iter().map(|(address, nqn)| referral(address, nqn)));
    let mut header = DiscoveryHeader::default();
    header.genctr.set(config.generation);
    header.numrec.set(entries.len() as u64);
    [header.as_bytes(), entries.as_bytes()].concat()
}

/// The address to give a host that has `reached` us, if we know one that is of use to it.
fn usable(listening: IpAddr, reached: IpAddr) -> Option<IpAddr> {
    if listening.is_unspecified() {
        (listening.is_ipv4() == reached.is_ipv4()).then_some(reached)
    } else {
        // From another machine, a loopback address leads to that machine itself.
        (!listening.is_loopback() || reached.is_loopback()).then_some(listening)
    }
}

fn entry(port: &Port, reached: IpAddr, nqn: &str) -> Option<DiscoveryEntry> {
    const SECURE_CHANNEL_REQUIRED: u8 = 1;
    const FLOW_CONTROL_OPTIONAL: u8 = 1 << 2;
    let at = port.address.socket;
    let mut entry = pointer(SocketAddr::new(usable(at.ip(), reached)?, at.port()), nqn);
    if nqn == DISCOVERY_NQN {
        entry.subtype = subtype::CURRENT_DISCOVERY;
    }
    entry.treq = FLOW_CONTROL_OPTIONAL | if port.secure { SECURE_CHANNEL_REQUIRED } else { 0 };
    entry.portid.set(port.id);
    entry.asqsz.set(port.driver.limits.queue_depth);
    port.driver.transport.discovery_entry(at, &mut entry);
    Some(entry)
}

fn referral(address: &Address, nqn: &str) -> DiscoveryEntry {
    let mut entry = pointer(address.socket, nqn);
    entry.set_transport(trtype::of(&address.transport).unwrap_or_default());
    entry
}

/// An entry that says only where a subsystem is.
fn pointer(at: SocketAddr, nqn: &str) -> DiscoveryEntry {
    const SMALLEST_ADMIN_QUEUE: u16 = 32;
    let mut entry = DiscoveryEntry::default();
    entry.adrfam = if at.is_ipv4() { 1 } else { 2 };
    entry.subtype = if nqn == DISCOVERY_NQN { subtype::REFERRAL } else { subtype::NVM };
    entry.cntlid.set(ANY_CONTROLLER);
    entry.asqsz.set(SMALLEST_ADMIN_QUEUE);
    entry.trsvcid = text::spaced(&at.port().to_string());
    entry.subnqn = text::zeroed(nqn);
    entry.traddr = text::spaced(&at.ip().to_string());
    entry
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_given_only_addresses_that_lead_here() {
        for (listening, reached, expected) in [
            ("0.0.0.0", "192.0.2.1", Some("192.0.2.1")),
            ("::", "2001:db8::1", Some("2001:db8::1")),
            ("::", "192.0.2.1", None),
            ("192.0.2.9", "127.0.0.1", Some("192.0.2.9")),
            ("127.0.0.1", "192.0.2.1", None),
            ("::1", "127.0.0.1", Some("::1")),
        ] {
            let ip = |text: &str| text.parse().unwrap();
            assert_eq!(usable(ip(listening), ip(reached)), expected.map(ip), "{listening}");
        }
    }
}

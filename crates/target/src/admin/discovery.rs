//! The discovery log, as one host sees it from one address.

use std::net::{IpAddr, SocketAddr};

use longbus_wire::fabrics::{ANY_CONTROLLER, DISCOVERY_NQN};
use longbus_wire::log::{DiscoveryEntry, DiscoveryHeader, subtype, trtype};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Address, text};

use crate::DiscoveryFilter;
use crate::model::{Controller, Port, Shared, lock};
use crate::queue::Queue;

pub(super) fn page(shared: &Shared, controller: &Controller, queue: &Queue) -> Vec<u8> {
    let reached = queue.local_address().ip();
    let asked = &queue.port;
    let mut entries = Vec::from_iter(entry(asked, reached, DISCOVERY_NQN));
    let config = lock(&shared.config);
    let filter = shared.discovery.state().discovery_filter;
    for subsystem in config.subsystems.values() {
        let state = subsystem.state();
        let ports = (state.listeners.keys())
            .filter_map(|address| config.ports.get(address))
            .filter(|port| state.refusal(&controller.host_nqn, port).is_none())
            // What a TLS key guards is not told to a peer that has only claimed a name.
            .filter(|port| asked.secure || !port.secure)
            .filter(|port| filter.passes(&port.address, &asked.address, reached));
        entries.extend(ports.filter_map(|port| entry(port, reached, &subsystem.nqn)));
    }
    entries.extend(config.referrals.iter().map(|(address, nqn)| referral(address, nqn)));
    let mut header = DiscoveryHeader::default();
    header.genctr.set(config.generation);
    header.numrec.set(entries.len() as u64);
    [header.as_bytes(), entries.as_bytes()].concat()
}

impl DiscoveryFilter {
    /// Whether to show a `listener` to a host that `reached` an address of the one that it `asked`.
    fn passes(self, listener: &Address, asked: &Address, reached: IpAddr) -> bool {
        (!self.transport || listener.transport == asked.transport)
            && (!self.address || usable(listener.socket.ip(), reached) == Some(reached))
            && (!self.service || listener.socket.port() == asked.socket.port())
    }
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
    const PERSISTENT_CONNECTIONS: u16 = 1 << 1;
    let at = port.address.socket;
    let mut entry = pointer(SocketAddr::new(usable(at.ip(), reached)?, at.port()), nqn);
    if nqn == DISCOVERY_NQN {
        entry.subtype = subtype::CURRENT_DISCOVERY;
        entry.eflags.set(PERSISTENT_CONNECTIONS);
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

    #[test]
    fn each_part_of_a_filter_compares_its_own_part_of_an_address() {
        let asked = "tcp://0.0.0.0:4420".parse().unwrap();
        let reached = "192.0.2.1".parse().unwrap();
        let none = DiscoveryFilter::default();
        let filters = [
            DiscoveryFilter { transport: true, ..none },
            DiscoveryFilter { address: true, ..none },
            DiscoveryFilter { service: true, ..none },
        ];
        for (listener, expected) in [
            ("tcp://0.0.0.0:4420", [true, true, true]),
            ("rdma://192.0.2.1:4420", [false, true, true]),
            ("tcp://192.0.2.2:4420", [true, false, true]),
            ("tcp://[::]:4420", [true, false, true]),
            ("tcp://0.0.0.0:4421", [true, true, false]),
        ] {
            let address = listener.parse().unwrap();
            assert!(none.passes(&address, &asked, reached));
            assert_eq!(
                filters.map(|it| it.passes(&address, &asked, reached)),
                expected,
                "{listener}"
            );
        }
    }
}

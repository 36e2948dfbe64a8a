//! Announces each open port as a discovery controller, by multicast DNS.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use mdns_sd::{IfKind, ServiceDaemon, ServiceInfo};
use uuid::Uuid;

use crate::error::Error;

/// How long stopping waits for the goodbye packets to be sent.
const GOODBYE: Duration = Duration::from_secs(1);

pub struct Announcer {
    daemon: ServiceDaemon,
    /// The full name of each address's service.
    services: BTreeMap<Address, String>,
}

impl Announcer {
    pub fn start() -> Result<Self, Error> {
        let failed = |error| Error::invalid(format!("cannot start mDNS: {error}"));
        let daemon = ServiceDaemon::new().map_err(failed)?;
        // Only the interfaces that are listened on hear from us.
        daemon.disable_interface(IfKind::All).map_err(failed)?;
        Ok(Self { daemon, services: BTreeMap::new() })
    }

    /// Announces exactly `addresses`.
    pub fn announce(&mut self, addresses: BTreeSet<Address>) {
        for (address, name) in self.services.extract_if(.., |at, _| !addresses.contains(at)) {
            if let Err(error) = self.daemon.unregister(&name) {
                tracing::warn!("cannot withdraw {address} from mDNS: {error}");
            }
        }
        for address in addresses {
            if !self.services.contains_key(&address) {
                match self.register(&address) {
                    Ok(name) => drop(self.services.insert(address, name)),
                    Err(error) => tracing::warn!("cannot announce {address} by mDNS: {error}"),
                }
            }
        }
    }

    fn register(&self, address: &Address) -> mdns_sd::Result<String> {
        let (kind, protocol) = match address.transport.as_str() {
            "tcp" => ("_nvme-disc._tcp.local.", "tcp"),
            _ => ("_nvme-disc._udp.local.", "roce"),
        };
        // A host name for each port, so that it resolves only to addresses that lead there.
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hash = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{machine} {address}").as_bytes());
        let name = format!("longbus-{:08x}", hash.as_fields().0);
        let (host, ip, port) =
            (format!("{name}.local."), address.socket.ip(), address.socket.port());
        let text = [("p", protocol), ("nqn", DISCOVERY_NQN)];
        let (mut service, interfaces) = if ip.is_unspecified() {
            let service = ServiceInfo::new(kind, &name, &host, (), port, &text[..])?;
            (service.enable_addr_auto(), if ip.is_ipv4() { IfKind::IPv4 } else { IfKind::IPv6 })
        } else {
            (ServiceInfo::new(kind, &name, &host, ip, port, &text[..])?, IfKind::Addr(ip))
        };
        service.set_interfaces(vec![interfaces.clone()]);
        self.daemon.enable_interface(interfaces)?;
        let full_name = service.get_fullname().to_owned();
        self.daemon.register(service).map(|()| full_name)
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.announce(BTreeSet::new());
        if let Ok(stopped) = self.daemon.shutdown() {
            let _ = stopped.recv_timeout(GOODBYE);
        }
    }
}

//! Looking hosts' keys up.

use std::sync::Arc;

use longbus_auth::tls;
use longbus_wire::fabrics::DISCOVERY_NQN;

use super::{Shared, lock};

/// Finds keys for a transport's handshakes, from any thread.
#[derive(Clone)]
pub struct Keyring(pub(crate) Arc<Shared>);

impl Keyring {
    /// The TLS keys that let a host reach a subsystem now. Any of its keys opens discovery.
    pub fn tls_keys(&self, host_nqn: &str, subsystem_nqn: &str) -> Vec<tls::Key> {
        let subsystems: Vec<_> = match (subsystem_nqn, &lock(&self.0.config).subsystems) {
            (DISCOVERY_NQN, all) => all.values().cloned().collect(),
            (nqn, all) => all.get(nqn).cloned().into_iter().collect(),
        };
        let mut keys = Vec::new();
        for subsystem in subsystems {
            let key = subsystem.state().keys.get(host_nqn).and_then(|keys| keys.tls.clone());
            keys.extend(key.filter(|key| !keys.contains(key)));
        }
        keys
    }
}

//! A transport as the model sees it.

use std::net::SocketAddr;
use std::sync::Arc;

use longbus_block::Info;
use longbus_wire::identify;
use longbus_wire::log::DiscoveryEntry;

use super::Transport;
use crate::model::Hooks;

impl Hooks for Arc<dyn Transport> {
    fn identify(&self, controller: &mut identify::Controller) {
        Transport::identify(&**self, controller);
    }

    fn discovery_entry(&self, at: SocketAddr, entry: &mut DiscoveryEntry) {
        Transport::discovery_entry(&**self, at, entry);
    }

    fn check_listener(&self, nqn: &str, at: SocketAddr) -> Result<(), String> {
        Transport::check_listener(&**self, nqn, at)
    }

    fn listener_removed(&self, nqn: &str, at: SocketAddr) {
        Transport::listener_removed(&**self, nqn, at);
    }

    fn check_namespace(&self, nqn: &str, nsid: u32, disk: &Info) -> Result<(), String> {
        Transport::check_namespace(&**self, nqn, nsid, disk)
    }

    fn namespace_removed(&self, nqn: &str, nsid: u32) {
        Transport::namespace_removed(&**self, nqn, nsid);
    }
}

//! How a command finds the server.

use std::path::PathBuf;

use anyhow::Result;
use longbus_api::Client;
use longbus_api::calls::GetSnapshot;
use longbus_api::snapshot::Snapshot;

#[derive(Debug, clap::Args)]
pub struct Control {
    /// The server's control socket [default: $XDG_RUNTIME_DIR/longbus.sock if that exists, else
    /// /run/longbus/longbus.sock]
    #[arg(long, global = true, value_name = "SOCKET")]
    control: Option<PathBuf>,
}

impl Control {
    pub fn client(&self) -> Client {
        Client::new(self.control.clone())
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(self.client().call(&GetSnapshot {})?)
    }
}

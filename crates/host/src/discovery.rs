//! Log pages, and the discovery log among them.

use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::log::{DiscoveryEntry, DiscoveryHeader, GetLogPage, lid};
use longbus_wire::zerocopy::IntoBytes;

use crate::{Controller, Error, Options, Result};

const MAX_ENTRIES: u64 = 65_536;
const ATTEMPTS: usize = 10;
const ENTRY_BYTES: usize = size_of::<DiscoveryEntry>();
/// Modest, since some discovery controllers state no limit and have one.
const ENTRIES_PER_COMMAND: usize = 4;

/// One consistent reading of a discovery log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiscoveryLog {
    /// It changes whenever the log does.
    pub generation: u64,
    /// The ways to reach each subsystem. Their text is the target's: escape it before showing it.
    pub entries: Vec<DiscoveryEntry>,
}

/// Connects to the discovery controller at `address`, reads its log and disconnects.
pub fn discover(address: &Address, options: &Options) -> Result<DiscoveryLog> {
    let controller = Controller::connect(address, DISCOVERY_NQN, options)?;
    let log = controller.discovery_log()?;
    // The log is good even if the controller, which holds no data, cannot say goodbye.
    let _ = controller.shutdown();
    Ok(log)
}

impl Controller {
    /// Reads the discovery log, starting again up to ten times if it changes meanwhile. More than
    /// 65,536 entries is an error.
    pub fn discovery_log(&self) -> Result<DiscoveryLog> {
        for _ in 0..ATTEMPTS {
            let before = self.discovery_header()?;
            let entries = self.discovery_entries(before.numrec.get());
            // A log that shrank may have refused an offset, so this comes before that error.
            let after = self.discovery_header()?;
            if (after.genctr, after.numrec) == (before.genctr, before.numrec) {
                return Ok(DiscoveryLog { generation: before.genctr.get(), entries: entries? });
            }
        }
        Err(Error::Reply("keeps changing its discovery log"))
    }

    fn discovery_header(&self) -> Result<DiscoveryHeader> {
        let request = GetLogPage::new(lid::DISCOVERY, 0, size_of::<DiscoveryHeader>() as u64);
        let header: DiscoveryHeader = self.fetch(request.command(0))?;
        if header.recfmt != 0 {
            return Err(Error::Unsupported(format!("discovery log format {}", header.recfmt)));
        }
        if header.numrec.get() > MAX_ENTRIES {
            return Err(Error::Reply("lists more than 65,536 discovery entries"));
        }
        Ok(header)
    }

    fn discovery_entries(&self, count: u64) -> Result<Vec<DiscoveryEntry>> {
        let mut entries = Vec::new();
        for first in (0..count).step_by(ENTRIES_PER_COMMAND) {
            let known = entries.len();
            entries.extend(
                (first..count).take(ENTRIES_PER_COMMAND).map(|_| DiscoveryEntry::default()),
            );
            let part = entries[known..].as_mut_bytes();
            let offset = size_of::<DiscoveryHeader>() + known * ENTRY_BYTES;
            let request = GetLogPage::new(lid::DISCOVERY, offset as u64, part.len() as u64);
            self.fetch_into(request.command(0), part)?;
        }
        Ok(entries)
    }
}

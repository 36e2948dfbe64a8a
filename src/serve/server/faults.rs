//! Disks that have lost data, and fail until their operator accepts that.

use std::collections::BTreeMap;

use super::{Current, Server, record};
use crate::config::{Error, Key, Storage};

impl Server {
    /// All that hosts cannot use, and why: what did not start, and what has failed since.
    pub fn offline(&self) -> BTreeMap<Key, Error> {
        let current = self.current();
        let mut offline = current.offline.clone();
        for name in current.model.disks().map(|disk| &disk.name) {
            let Some(fault) = self.effects.disk_info(name).and_then(|info| info.fault) else {
                continue;
            };
            let quoted = shlex::try_quote(name).unwrap_or_default();
            let error = Error::invalid(format!(
                "{fault}; repair or accept that, then run: longbus reopen {quoted}"
            ));
            if let Some(one) = current.model.namespace_of(name) {
                offline.insert(Key::Namespace(one.subsystem.clone(), one.nsid), error.clone());
            }
            offline.insert(Key::Disk(name.clone()), error);
        }
        offline
    }

    /// Closes a disk and opens it as it now is. Its namespace returns with the same identifiers.
    pub fn reopen(&self, name: &str) -> Result<(), Error> {
        let mut change = self.reserve(|Current { model, .. }| {
            if matches!(model.disk(name)?.storage, Storage::Memory(_) | Storage::Null(_)) {
                return Err(Error::invalid(format!("disk {name:?} has no storage to open again")));
            }
            Ok(model.steps_to(model, [Key::Disk(name.to_owned())]))
        })?;
        self.restart(&mut change.steps)
    }

    /// Carries out steps that start objects again, and says why the first that failed did.
    pub(super) fn restart(&self, steps: &mut [super::Step]) -> Result<(), Error> {
        self.carry_out(steps);
        self.save(record(&*steps))?;
        let current = self.current();
        steps.iter().find_map(|step| current.offline.get(&step.key).cloned()).map_or(Ok(()), Err)
    }
}

//! The namespaces that hosts see, each on its disk or on a stand-in for one that is not there yet.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use longbus_block::{Backend, FileRecord, Info, Record};
use longbus_target::{AbsentDisk, NamespaceOptions, Protection, RateLimits, Retained, Target};
use uuid::Uuid;

use super::passthrough;
use crate::disk::{Disk, Limits};
use crate::error::Error;
use crate::lock;
use crate::model::{Key, Namespace};

pub struct Namespaces {
    target: Arc<Target>,
    /// Each is without its backend, so that the disk can be closed.
    presented: Mutex<BTreeMap<Key, Presented>>,
}

struct Presented {
    options: NamespaceOptions,
    block_bytes: u32,
    size_bytes: u64,
    is_absent: bool,
}

/// A namespace as the target is to serve it.
pub struct Presentation {
    backend: Arc<dyn Backend>,
    options: NamespaceOptions,
    limits: Limits,
    is_absent: bool,
}

impl Presentation {
    /// `folder` is for reservations that must outlast the process. It is `None` for a disk that does
    /// not do that itself, and holds `None` where they have nowhere to go.
    pub fn new(
        namespace: &Namespace,
        disk: &Disk,
        backend: Arc<dyn Backend>,
        folder: Option<Option<&Path>>,
    ) -> Result<Self, Error> {
        let mut presentation = Self::absent(namespace, disk, 0, folder)?;
        if let Some((allowed, device)) = disk.passthrough.as_ref().zip(disk.storage.device()) {
            if backend.info().page_cache {
                return Err(Error::invalid(format!(
                    "{device:?} has no direct I/O, which passthrough needs; name an NVMe device"
                )));
            }
            presentation.options.handlers =
                passthrough::handlers(device, disk.storage.is_read_only(), allowed)?;
        }
        presentation.options.check(&backend)?;
        Ok(Self { backend, is_absent: false, ..presentation })
    }

    /// On a stand-in for a disk of `size_bytes`, whose commands wait.
    pub fn absent(
        namespace: &Namespace,
        disk: &Disk,
        size_bytes: u64,
        folder: Option<Option<&Path>>,
    ) -> Result<Self, Error> {
        let uuid = namespace.uuid.or(disk.uuid).unwrap_or_default();
        let mut options = NamespaceOptions::default();
        options.nsid = Some(namespace.nsid);
        options.uuid = Some(uuid);
        options.nguid = Some(namespace.nguid.map_or(uuid.into_bytes(), |id| id.0));
        options.eui64 = namespace.eui64.map(|id| id.0);
        options.ana_group = namespace.ana_group;
        options.hosts.clone_from(&namespace.hosts);
        options.disable_reservations = namespace.disable_reservations;
        let in_file = |path| Arc::new(FileRecord::new(path)) as Arc<dyn Record>;
        options.reservation_record = match (&namespace.reservation_file, folder) {
            (Some(path), _) => Some(in_file(path.clone())),
            (None, Some(folder)) => {
                folder.map(|it| in_file(reservation_file(it, uuid, &namespace.subsystem)))
            }
            (None, None) => Some(Arc::new(MemoryRecord::default())),
        };
        if let Some(protection) = disk.protection {
            options.protection =
                Some(Protection::new(protection.format()?, namespace.hide_protection));
        }
        let mut info = Info::new(disk.storage.to_string(), uuid, size_bytes, disk.block_size());
        info.read_only = disk.storage.is_read_only();
        Ok(Self { backend: stand_in(disk, info), options, limits: disk.limits, is_absent: true })
    }

    pub fn uuid(&self) -> Option<Uuid> {
        self.options.uuid
    }
}

/// Two subsystems may each have a namespace with one UUID.
fn reservation_file(folder: &Path, uuid: Uuid, nqn: &str) -> PathBuf {
    folder.join(format!("reservations-{}.json", Uuid::new_v5(&uuid, nqn.as_bytes())))
}

/// Copies a disk's persistent reservations for the subsystem that it moves to.
pub fn carry_reservations(folder: &Path, uuid: Uuid, from: &str, to: &str) -> Result<(), Error> {
    let [from, to] = [from, to].map(|nqn| FileRecord::new(reservation_file(folder, uuid, nqn)));
    let copy = |stored: Vec<u8>| to.update(&mut |old| (old != stored).then(|| stored.clone()));
    let failed = |error| Error::invalid(format!("cannot move its reservations: {error}"));
    from.load().and_then(copy).map_err(failed)
}

fn stand_in(disk: &Disk, info: Info) -> Arc<dyn Backend> {
    Arc::new(if disk.storage.is_shared() {
        AbsentDisk::shared(info)
    } else {
        AbsentDisk::new(info)
    })
}

/// For a disk that ends with the process: its reservations last as long as it does.
#[derive(Debug, Default)]
struct MemoryRecord(Mutex<Vec<u8>>);

impl Record for MemoryRecord {
    fn load(&self) -> io::Result<Vec<u8>> {
        Ok(lock(&self.0).clone())
    }

    fn update(&self, change: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
        let mut contents = lock(&self.0);
        if let Some(new) = change(&contents) {
            *contents = new;
        }
        Ok(())
    }
}

impl Namespaces {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, presented: Mutex::default() }
    }

    /// Whether hosts see it, on its disk or not.
    pub fn is_presented(&self, key: &Key) -> bool {
        lock(&self.presented).contains_key(key)
    }

    /// The UUID that hosts see under `key`.
    pub fn uuid(&self, key: &Key) -> Option<Uuid> {
        lock(&self.presented).get(key)?.options.uuid
    }

    /// Whether its hosts wait for its disk.
    pub fn is_absent(&self, key: &Key) -> bool {
        lock(&self.presented).get(key).is_some_and(|it| it.is_absent)
    }

    /// Whether hosts would take `new` for the namespace that they see under `key`.
    pub fn can_become(&self, key: &Key, new: &Presentation) -> bool {
        let identity = |it: &NamespaceOptions| (it.uuid, it.nguid, it.eui64, it.protection);
        let info = new.backend.info();
        lock(&self.presented).get(key).is_some_and(|old| {
            identity(&old.options) == identity(&new.options)
                && old.block_bytes == info.block_bytes
                && old.size_bytes <= info.size_bytes
        })
    }

    /// Shows a namespace to hosts, in place of what they see under its number.
    pub fn present(
        &self,
        namespace: &Namespace,
        presentation: Presentation,
        retained: Option<Retained>,
    ) -> Result<(), Error> {
        let Presentation { backend, mut options, limits, is_absent } = presentation;
        let (key, nqn, nsid) = (namespace.key(), &namespace.subsystem, namespace.nsid);
        let Info { block_bytes, size_bytes, .. } = backend.info();
        if self.is_presented(&key) {
            self.target.change_namespace(nqn, nsid, backend, &options)?;
        } else {
            options.retained = retained;
            self.target.add_namespace(nqn, backend, &options)?;
            options.retained = None;
        }
        // They have the device open.
        options.handlers = Default::default();
        lock(&self.presented)
            .insert(key, Presented { options, block_bytes, size_bytes, is_absent });
        self.set_limits(namespace, limits)
    }

    /// Takes a namespace's disk from under it, so that the disk can be closed. Its hosts wait.
    pub fn park(&self, namespace: &Namespace, disk: &Disk, info: Info) -> Result<(), Error> {
        let key = namespace.key();
        let options = lock(&self.presented).get(&key).map(|it| it.options.clone());
        let Some(mut options) = options else { return Ok(()) };
        options.hosts.clone_from(&namespace.hosts);
        let absent = stand_in(disk, info);
        self.target.change_namespace(&namespace.subsystem, namespace.nsid, absent, &options)?;
        lock(&self.presented).entry(key).and_modify(|it| it.is_absent = true);
        Ok(())
    }

    /// Its reservations and counters, with its UUID.
    pub fn retain(&self, namespace: &Namespace) -> Option<(Uuid, Retained)> {
        let uuid = self.uuid(&namespace.key())?;
        Some((uuid, self.target.retain_namespace(&namespace.subsystem, namespace.nsid).ok()?))
    }

    pub fn withdraw(&self, namespace: &Namespace) -> Result<(), Error> {
        if lock(&self.presented).remove(&namespace.key()).is_some() {
            self.target.remove_namespace(&namespace.subsystem, namespace.nsid)?;
        }
        Ok(())
    }

    pub fn set_hosts(&self, namespace: &Namespace) -> Result<(), Error> {
        if let Some(hosts) =
            namespace.hosts.as_ref().filter(|_| self.is_presented(&namespace.key()))
        {
            self.target.set_namespace_hosts(&namespace.subsystem, namespace.nsid, hosts)?;
        }
        Ok(())
    }

    pub fn set_limits(&self, namespace: &Namespace, limits: Limits) -> Result<(), Error> {
        let mut rates = RateLimits::default();
        rates.iops = NonZero::new(limits.commands);
        rates.bytes_per_second = NonZero::new(limits.bytes);
        rates.read_bytes_per_second = NonZero::new(limits.read_bytes);
        rates.write_bytes_per_second = NonZero::new(limits.write_bytes);
        Ok(self.target.set_limits(&namespace.subsystem, namespace.nsid, rates)?)
    }

    /// Tells hosts of the size that its disk now has.
    pub fn resize(&self, namespace: &Namespace) -> Result<(), Error> {
        let size_bytes = self.target.resize_namespace(&namespace.subsystem, namespace.nsid)?;
        lock(&self.presented).entry(namespace.key()).and_modify(|it| it.size_bytes = size_bytes);
        Ok(())
    }
}

//! Disks that have lost data, and fail until their operator accepts that.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use super::{Current, Record, Server, Store, lock, record};
use crate::config::{Command, Disk, Error, ErrorKind, Key, Object, Storage};
use crate::serve::state::Extent;

/// Between two looks for disks that have shrunk, while commands keep failing.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

fn with_remedy(fault: impl Display, disk: &str) -> String {
    let quoted = shlex::try_quote(disk).unwrap_or_default();
    format!("{fault}; repair or accept that, then run: longbus reopen {quoted}")
}

impl Server {
    /// All that hosts cannot use, and why: what did not start, and what has failed since.
    pub fn offline(&self) -> BTreeMap<Key, Error> {
        let current = self.current();
        let mut offline = current.offline.clone();
        for name in current.model.disks().map(|disk| &disk.name) {
            let Some(fault) = self.effects.disk_info(name).and_then(|info| info.fault) else {
                continue;
            };
            let error = Error::invalid(with_remedy(fault, name));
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
        if let Some(known) = self.store.as_ref().map(lock).as_mut().and_then(|it| it.extent(name)) {
            (known.size_bytes, known.shrunk) = (0, false);
        }
        self.restart(&mut change.steps)
    }

    /// Refuses a disk, opened or not, whose file the state folder knows to have lost its end.
    pub(super) fn check_extent(&self, disk: &Disk) -> Result<(), Error> {
        let (Some(store), Storage::File { path, .. }) = (&self.store, &disk.storage) else {
            return Ok(());
        };
        // A file may be too small to open. One that is open is judged even if its path has gone.
        let on_disk = || path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        let size_bytes =
            self.effects.extent(&disk.name).map(|open| open.size_bytes).or_else(on_disk);
        let mut store = lock(store);
        let Some(known) = store.extent(&disk.name).filter(|known| known.path == *path) else {
            return Ok(());
        };
        known.shrunk |= size_bytes.is_some_and(|now| now < known.size_bytes);
        if !known.shrunk {
            return Ok(());
        }
        let fault = format!(
            "{path:?} has shrunk from {} bytes, so part of the disk is lost",
            known.size_bytes
        );
        Err(Error::new(ErrorKind::Shrunk, with_remedy(fault, &disk.name)))
    }

    /// What to save of the files among `objects`. One that is not open keeps what was known of it.
    pub(super) fn extents<'a>(
        &self,
        store: &Store,
        objects: impl IntoIterator<Item = &'a Object>,
    ) -> BTreeMap<String, Extent> {
        let extent = |object: &Object| {
            let Object::Disk(Disk { name, .. }) = object else { return None };
            let known = || store.saved().extents.get(name).cloned();
            Some((name.clone(), self.effects.extent(name).or_else(known)?))
        };
        objects.into_iter().filter_map(extent).collect()
    }

    /// What the state folder does not yet know of an open disk.
    fn unsaved_extent(&self, name: &str) -> Option<Extent> {
        let (store, now) = (self.store.as_ref()?, self.effects.extent(name)?);
        (lock(store).saved().extents.get(name) != Some(&now)).then_some(now)
    }

    /// Saves a change of a file's size. The caller has reserved its disk.
    pub(super) fn save_extent(&self, name: &str) -> Result<(), Error> {
        let (Some(store), Some(now)) = (&self.store, self.unsaved_extent(name)) else {
            return Ok(());
        };
        let record = Record { extents: [(name.to_owned(), now)].into(), ..Record::default() };
        let saved = lock(store).append(record);
        saved.map_err(|error| Error::new(ErrorKind::Unsaved, format!("{error:#}")))
    }

    /// Has the state folder note each file that a command finds shrunk, in case it grows again.
    pub fn record_shrinkage(self: &Arc<Self>) -> io::Result<()> {
        if self.store.is_none() {
            return Ok(());
        }
        let (server, news) = (self.clone(), self.effects.target.shrinkage());
        let look = move || {
            let names = server.effects.backends().into_iter().map(|(name, _)| name);
            for name in names.filter(|name| server.unsaved_extent(name).is_some()) {
                let reserved = server.reserve(|Current { model, .. }| {
                    model.steps(Command::Change(Object::Disk(model.disk(&name)?.clone())))
                });
                if let Err(error) = reserved.and_then(|_change| server.save_extent(&name)) {
                    tracing::error!(
                        "a restart may not know that disk {name:?} has shrunk: {error}"
                    );
                }
            }
            thread::sleep(LOOK_INTERVAL);
        };
        // The first look is for what was found before anybody listened.
        let watch = move || std::iter::once(()).chain(news).for_each(|()| look());
        thread::Builder::new().name("longbus-shrunk".into()).spawn(watch).map(drop)
    }

    /// Carries out steps that start objects again, and says why the first that failed did.
    pub(super) fn restart(&self, steps: &mut [super::Step]) -> Result<(), Error> {
        self.carry_out(steps);
        self.save(record(&*steps))?;
        let current = self.current();
        steps.iter().find_map(|step| current.offline.get(&step.key).cloned()).map_or(Ok(()), Err)
    }
}

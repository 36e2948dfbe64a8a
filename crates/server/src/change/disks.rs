//! The disks of a change: those that it opens, and those that it closes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use longbus_block::Backend;
use uuid::Uuid;

use super::opening::{Opening, loss, observe, sync_growth, watch_syncs};
use super::pools::PoolPlan;
use super::{Circumstances, Parts};
use crate::disk::{Disk, Open};
use crate::effects::{OpenDisk, OpenPool, Presentation, carry_reservations};
use crate::error::{Error, ErrorKind};
use crate::model::{Key, Namespace, Object, Step};
use crate::parallel;
use crate::pool::{Definition, Intent, local};
use crate::state::{History, Record};
use crate::value::quoted;

/// Opening a disk is mostly waiting for its storage.
const OPENING_THREADS: usize = 8;
/// Fewer disks are not worth a thread.
const DISKS_PER_THREAD: usize = 16;

pub struct DiskPlan<'a> {
    parts: &'a Parts,
    circumstances: Circumstances,
    /// The open disks that it stops, by their UUID.
    outgoing: BTreeMap<Option<Uuid>, Vec<Outgoing>>,
    /// Those of them that had to be closed for their storage to be opened again.
    parked: Vec<(Disk, Option<Namespace>)>,
    /// What opening each gave, by name, until its step's turn has come.
    opened: BTreeMap<String, Opened>,
    /// The pools that were on those.
    parked_pools: Vec<Definition>,
    /// The disks that it starts, by name. One that could not be opened has only its definition.
    incoming: BTreeMap<String, OpenDisk>,
    failed: BTreeMap<String, Disk>,
    /// The UUID that a disk had, if it has been given another.
    renewed: BTreeMap<String, Uuid>,
    histories: BTreeMap<String, History>,
    /// The disks that had no UUID before it.
    unknown: BTreeSet<String>,
    pub pools: PoolPlan<'a>,
}

struct Outgoing {
    disk: OpenDisk,
    namespace: Option<Namespace>,
}

/// A disk and its history, both brought up to date.
struct Opened {
    disk: Disk,
    history: Option<History>,
    open: Result<Arc<dyn Open>, Error>,
}

impl<'a> DiskPlan<'a> {
    pub fn new(parts: &'a Parts, steps: &[Step], circumstances: Circumstances) -> Self {
        let stopped = || steps.iter().filter(|step| !step.in_place).flat_map(|step| &step.old);
        let mut namespaces = BTreeMap::new();
        for object in stopped() {
            if let Object::Namespace(namespace) = object {
                namespaces.insert(&namespace.disk, namespace);
            }
        }
        let mut outgoing = BTreeMap::<_, Vec<_>>::new();
        for object in stopped() {
            if let Object::Disk(Disk { name, uuid, .. }) = object
                && let Ok(disk) = parts.effects.disks.get(name)
            {
                let namespace = namespaces.get(name).copied().cloned();
                outgoing.entry(*uuid).or_default().push(Outgoing { disk, namespace });
            }
        }
        let mut plan = Self {
            parts,
            circumstances,
            outgoing,
            parked: Vec::new(),
            opened: BTreeMap::new(),
            parked_pools: Vec::new(),
            incoming: BTreeMap::new(),
            failed: BTreeMap::new(),
            renewed: BTreeMap::new(),
            histories: BTreeMap::new(),
            unknown: BTreeSet::new(),
            pools: PoolPlan::new(&parts.effects.pools, steps),
        };
        if plan.outgoing.is_empty() {
            plan.opened = plan.open_side_by_side(steps);
        }
        plan
    }

    /// Opens the disks whose order cannot matter, if they are many.
    fn open_side_by_side(&self, steps: &[Step]) -> BTreeMap<String, Opened> {
        let mut by_location = BTreeMap::<_, Vec<_>>::new();
        for object in steps.iter().filter(|step| !step.in_place).flat_map(|step| &step.new) {
            if let Object::Disk(disk) = object
                && disk.storage.volume().is_none()
                && let Some(location) = disk.storage.location()
            {
                by_location.entry(location).or_default().push(disk);
            }
        }
        let disks = by_location.into_values().filter_map(|all| (all.len() == 1).then(|| all[0]));
        let is_inherited = |disk: &Disk| self.circumstances.inherited.contains_key(&disk.name);
        let disks = Vec::from_iter(disks.filter(|it| !it.storage.is_shared() && !is_inherited(it)));
        let threads = OPENING_THREADS.min(disks.len() / DISKS_PER_THREAD);
        if threads < 2 {
            return BTreeMap::new();
        }
        let all = parallel::map(&disks, threads, |&disk| {
            let mut disk = disk.clone();
            let mut history = self.history(&disk);
            let open = self.opening(&mut disk, &mut history).open();
            (disk.name.clone(), Opened { disk, history, open })
        });
        // Two paths may lead to one file, and then chance must not decide which of them gets it.
        let is_contested = all.iter().any(|(_, one)| one.open.as_ref().is_err_and(is_busy));
        all.into_iter().filter(|_| !is_contested).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.incoming.contains_key(name)
    }

    /// Opens a disk, or finds it open, and fills in what that tells of it.
    pub fn open(&mut self, disk: &mut Disk) -> Result<(), Error> {
        let (uuid, mut history) = (disk.uuid, self.history(disk));
        self.unknown.extend(uuid.is_none().then(|| disk.name.clone()));
        let open = match self.circumstances.inherited.remove(&disk.name) {
            Some(open) => {
                disk.identity = open.identity();
                watch_syncs(disk, &*open, &self.parts.state);
                Ok(open)
            }
            None => match self.reuse(disk) {
                Some(outgoing) => Ok(outgoing.disk.open),
                None => self.open_anew(disk, &mut history),
            },
        };
        if let Ok(open) = &open {
            history = Some(observe(disk, &**open, history));
            self.renewed
                .extend(uuid.filter(|it| disk.uuid != Some(*it)).map(|it| (disk.name.clone(), it)));
        }
        self.histories.extend(disk.storage.location().zip(history));
        let open =
            open.inspect_err(|_| drop(self.failed.insert(disk.name.clone(), disk.clone())))?;
        self.incoming.insert(disk.name.clone(), OpenDisk { open, definition: disk.clone() });
        Ok(())
    }

    /// The same for a pool.
    pub fn open_pool(&mut self, pool: &mut Definition) -> Result<(), Error> {
        let disk = pool.store.disk().map(|name| self.get(name)).transpose()?;
        self.pools.open(pool, disk, &self.circumstances)
    }

    /// The disk that will have this name.
    fn get(&self, name: &str) -> Result<OpenDisk, Error> {
        self.incoming.get(name).cloned().map_or_else(|| self.parts.effects.disks.get(name), Ok)
    }

    fn history(&self, disk: &Disk) -> Option<History> {
        let (state, location) = (&self.parts.state, disk.storage.location()?);
        let planned = self.histories.get(&location).cloned();
        let respelled = || state.history(self.circumstances.respelled.get(&location)?);
        planned.or_else(respelled).or_else(|| state.history(&location))
    }

    /// A disk that is only renamed or moved stays open.
    fn reuse(&mut self, disk: &Disk) -> Option<Outgoing> {
        if disk.storage.volume().is_some_and(|it| !self.pools.stays_open(&it.pool)) {
            return None;
        }
        let alike = self
            .outgoing
            .get_mut(&disk.uuid)
            .filter(|_| self.circumstances.acceptance.is_none())?;
        let fits = |old: &Disk| old.opens_like(disk) && old.storage == disk.storage;
        let at = alike.iter().position(|old| fits(&old.disk.definition))?;
        Some(alike.remove(at))
    }

    fn open_anew(
        &mut self,
        disk: &mut Disk,
        history: &mut Option<History>,
    ) -> Result<Arc<dyn Open>, Error> {
        if let Some(opened) = self.opened.remove(&disk.name) {
            *disk = opened.disk;
            *history = opened.history;
            return opened.open;
        }
        let mut opening = self.opening(disk, history);
        let error = match opening.open() {
            Err(error) if is_busy(&error) => error,
            opened => return opened,
        };
        if !self.park_holders(opening.disk)? {
            return Err(error);
        }
        // Their last flush may have failed.
        *opening.history = self.history(opening.disk);
        opening.open()
    }

    fn opening<'b>(&self, disk: &'b mut Disk, history: &'b mut Option<History>) -> Opening<'b>
    where
        'a: 'b,
    {
        let acceptance = self.circumstances.acceptance;
        let namespace = self.parts.current.lock().model.namespace_of(&disk.name).map(|it| it.uuid);
        let uuid_given =
            disk.uuid_given || namespace.flatten().is_some_and(|it| disk.uuid != Some(it));
        let location = disk.storage.location().filter(|_| self.circumstances.is_call);
        let name = location.unwrap_or_else(|| disk.name.clone());
        let pool = disk.storage.volume().and_then(|it| self.pools.get(&it.pool));
        Opening { disk, history, uuid_given, acceptance, name, state: &self.parts.state, pool }
    }

    /// Closes the outgoing disks that have `disk`'s storage locked, and says whether there were any.
    fn park_holders(&mut self, disk: &Disk) -> Result<bool, Error> {
        let location = disk.storage.canonical_location();
        // One whose file has lost its name has the only copy of its data.
        let holds = |old: &mut Outgoing| {
            old.disk.definition.storage.canonical_location() == location
                && old.disk.open.alarm().is_none()
        };
        let holders: Vec<_> =
            self.outgoing.values_mut().flat_map(|it| it.extract_if(.., holds)).collect();
        let any = !holders.is_empty();
        holders.into_iter().try_for_each(|holder| self.park(holder))?;
        Ok(any)
    }

    fn park(&mut self, Outgoing { disk, namespace }: Outgoing) -> Result<(), Error> {
        let info = disk.open.info();
        if let Some(fault) = info.fault.filter(|_| self.circumstances.acceptance.is_none()) {
            return Err(loss(fault, &disk.definition.name));
        }
        if let Some(namespace) = &namespace {
            self.parts.effects.namespaces.park(namespace, &disk.definition, info)?;
        }
        if let Some(pool) = self.pools.take_outgoing_on(&disk.backend()) {
            self.park_pool(pool)?;
        }
        self.parts.effects.disks.remove(&disk.definition.name);
        self.parts.note_loss(&disk);
        self.parked.push((disk.definition, namespace));
        Ok(())
    }

    fn park_pool(&mut self, pool: OpenPool) -> Result<(), Error> {
        let name = &pool.definition.name;
        let is_in_it = |old: &mut Outgoing| {
            old.disk.definition.storage.volume().is_some_and(|it| it.pool == *name)
        };
        let volumes: Vec<_> =
            self.outgoing.values_mut().flat_map(|it| it.extract_if(.., is_in_it)).collect();
        volumes.into_iter().try_for_each(|volume| self.park(volume))?;
        self.parts.effects.pools.remove(name);
        self.parked_pools.push(pool.definition.clone());
        pool.close();
        Ok(())
    }

    /// Refuses to let hosts write over a pool. They may write any bytes, so a disk is judged only
    /// until one has had the chance.
    fn refuse_pool(&self, OpenDisk { open, definition }: &OpenDisk) -> Result<(), Error> {
        let Disk { name, storage, protection, .. } = definition;
        let is_first = (self.circumstances.is_call || self.unknown.contains(name))
            && self.history(definition).is_some_and(|it| it.numbers.is_empty());
        if !is_first || storage.is_raw() || protection.is_some() {
            return Ok(());
        }
        let Ok(Some(pool)) = local::name_on(&(open.clone() as _)) else { return Ok(()) };
        let path = storage.to_string();
        Err(Error::invalid(format!(
            "{path:?} holds the pool {pool:?}; serve its volumes after `longbus pool open {} {}`, \
             or its bytes as they are with the option raw",
            quoted(&pool),
            quoted(&path)
        )))
    }

    /// A namespace on its disk. One that took its disk's UUID follows that if it is renewed.
    pub fn present(&mut self, namespace: &mut Namespace) -> Result<Presentation, Error> {
        let name = &namespace.disk;
        let disk = self.get(name)?;
        self.refuse_pool(&disk)?;
        if namespace.uuid.is_some() && namespace.uuid.as_ref() == self.renewed.get(name) {
            namespace.uuid = disk.definition.uuid;
        }
        let folder = self.reservation_folder(namespace, &disk.definition).flatten();
        let storage = &disk.definition.storage;
        if let Some(history) = storage.location().and_then(|at| self.histories.get_mut(&at)) {
            // Only a disk that is read-only is in several subsystems. Any other has moved.
            let has_left =
                |nqn: &String, _: &mut u32| *nqn != namespace.subsystem && !storage.is_read_only();
            for (former, _) in history.numbers.extract_if(.., has_left) {
                let uuid = namespace.uuid.or(disk.definition.uuid).unwrap_or_default();
                folder.map_or(Ok(()), |it| {
                    carry_reservations(it, uuid, &former, &namespace.subsystem)
                })?;
            }
            history.numbers.insert(namespace.subsystem.clone(), namespace.nsid);
        }
        self.presentation(namespace, &disk)
    }

    fn presentation(&self, namespace: &Namespace, disk: &OpenDisk) -> Result<Presentation, Error> {
        let folder = self.reservation_folder(namespace, &disk.definition);
        Presentation::new(namespace, &disk.definition, disk.backend(), folder)
    }

    /// A namespace whose hosts wait, if its disk may yet come and they may have known it.
    pub fn stand_in(&self, namespace: &Namespace, error: &Error) -> Option<Presentation> {
        let disk = self.failed.get(&namespace.disk)?;
        let history = self.histories.get(&disk.storage.location()?)?;
        let is_awaited = error.may_pass() && history.fault.is_none()
            || self.parts.effects.namespaces.is_absent(&namespace.key());
        if !is_awaited || history.size_bytes == 0 || namespace.uuid.or(disk.uuid).is_none() {
            return None;
        }
        let folder = self.reservation_folder(namespace, disk);
        Presentation::absent(namespace, disk, history.size_bytes, folder).ok()
    }

    /// `None` for a namespace that no later process will serve.
    fn reservation_folder(&self, namespace: &Namespace, disk: &Disk) -> Option<Option<&'a Path>> {
        let state = &self.parts.state;
        let returns = disk.storage.location().is_some()
            || disk.uuid_given
            || namespace.uuid.is_some_and(|uuid| disk.uuid != Some(uuid))
            || (state.keeps_model() && !disk.storage.is_volatile());
        returns.then(|| state.path())
    }

    /// The histories that change. That of a disk which goes is forgotten, unless it is worth keeping.
    pub fn histories(&self, steps: &[Step]) -> BTreeMap<String, Option<History>> {
        let state = &self.parts.state;
        let mut histories = BTreeMap::new();
        for step in steps.iter().filter(|step| !step.in_place) {
            if let Some(Object::Disk(old)) = &step.old {
                histories.extend(self.parts.forgotten(old).map(|location| (location, None)));
            }
        }
        for (location, history) in &self.histories {
            histories.remove(location);
            if state.history(location).as_ref() != Some(history) {
                histories.insert(location.clone(), Some(history.clone()));
            }
        }
        histories
    }

    pub fn take(&mut self, name: &str) -> Result<OpenDisk, Error> {
        self.incoming.remove(name).ok_or_else(|| Error::not_found(format!("open disk {name:?}")))
    }

    /// Ends a change that has been applied.
    pub fn close_outgoing(&mut self) {
        self.parked.clear();
        self.parked_pools.clear();
        for Outgoing { disk, .. } in std::mem::take(&mut self.outgoing).into_values().flatten() {
            if self.circumstances.acceptance.is_none() {
                self.parts.note_loss(&disk);
            }
        }
        self.pools.close_outgoing();
    }

    fn unpark(&self, mut disk: Disk, namespace: Option<&Namespace>) -> Result<(), Error> {
        let mut history = disk.storage.location().and_then(|at| self.parts.state.history(&at));
        let mut opening = Opening {
            name: disk.name.clone(),
            pool: disk.storage.volume().and_then(|it| self.parts.effects.pools.get(&it.pool)),
            disk: &mut disk,
            history: &mut history,
            uuid_given: false,
            acceptance: None,
            state: &self.parts.state,
        };
        let disk = OpenDisk { open: opening.open()?, definition: disk };
        let effects = &self.parts.effects;
        if let Some(namespace) = namespace.filter(|it| effects.namespaces.is_presented(&it.key())) {
            effects.namespaces.present(namespace, self.presentation(namespace, &disk)?, None)?;
        }
        effects.disks.insert(disk);
        Ok(())
    }

    fn unpark_all(&self, disks: Vec<(Disk, Option<Namespace>)>) {
        for (disk, namespace) in disks {
            let key = Key::Disk(disk.name.clone());
            if let Err(error) = self.unpark(disk, namespace.as_ref()) {
                tracing::error!("{key} is offline: {error}");
                let keys = namespace.iter().map(Namespace::key).chain([key]);
                self.parts.current.lock().offline.extend(keys.map(|key| (key, error.clone())));
            }
        }
    }

    fn unpark_pool(&self, definition: Definition) -> Result<(), Error> {
        let effects = &self.parts.effects;
        let disk = definition.store.disk().map(|name| effects.disks.get(name)).transpose()?;
        let disk = disk.map(|it| it.backend());
        let open = definition.store.open(&definition.name, disk.clone(), &Intent::Open)?;
        effects.pools.insert(OpenPool { open, definition, disk });
        Ok(())
    }
}

fn is_busy(error: &Error) -> bool {
    error.kind == ErrorKind::System(io::ErrorKind::ResourceBusy)
}

impl Drop for DiskPlan<'_> {
    fn drop(&mut self) {
        self.opened.clear();
        self.incoming.clear();
        self.pools.close_incoming();
        let parked = std::mem::take(&mut self.parked).into_iter();
        let (volumes, others) = parked.partition(|(disk, _)| disk.storage.volume().is_some());
        self.unpark_all(others);
        for pool in std::mem::take(&mut self.parked_pools) {
            let key = Key::Pool(pool.name.clone());
            if let Err(error) = self.unpark_pool(pool) {
                tracing::error!("{key} is offline: {error}");
                self.parts.current.lock().offline.insert(key, error);
            }
        }
        self.unpark_all(volumes);
    }
}

impl Parts {
    /// A namespace on `backend`, which is `disk` or stands for it.
    pub fn presentation(
        &self,
        namespace: &Namespace,
        disk: &Disk,
        backend: Arc<dyn Backend>,
    ) -> Result<Presentation, Error> {
        let plan = DiskPlan::new(self, &[], Circumstances::default());
        Presentation::new(namespace, disk, backend, plan.reservation_folder(namespace, disk))
    }

    /// The location of a disk that has left the model, if its history can go too.
    pub fn forgotten(&self, old: &Disk) -> Option<String> {
        let location = old.storage.location()?;
        let is_same = |other: &Disk| other.storage.is_same(&old.storage);
        let is_kept = self.state.history(&location).is_none_or(|it| it.is_worth_keeping())
            || (old.storage.is_read_only() && self.current.lock().model.disks().any(is_same));
        (!is_kept).then_some(location)
    }

    /// Saves what an open disk says of itself, if that is news.
    pub fn note(&self, OpenDisk { open, definition }: &OpenDisk) -> Result<(), Error> {
        let Some(location) = definition.storage.location() else { return Ok(()) };
        let earlier = self.state.history(&location);
        if open.info().fault.is_none() {
            sync_growth(&**open, earlier.as_ref())?;
        }
        let history = Some(observe(definition, &**open, earlier.clone()));
        if history == earlier {
            return Ok(());
        }
        self.state.append(Record { histories: [(location, history)].into(), ..Record::default() })
    }

    /// Saves that a disk has lost data, if it has.
    pub fn note_loss(&self, disk: &OpenDisk) {
        if disk.open.info().fault.is_some()
            && let Err(error) = self.note(disk)
        {
            let name = &disk.definition.name;
            tracing::error!("a restart may not know that disk {name:?} has lost data: {error}");
        }
    }
}

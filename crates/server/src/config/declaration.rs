//! What the flags and the file declare, and the numbers of the namespaces that state none.
//!
//! Hosts address a disk by its number alone. So a disk keeps the number that it is known by,
//! wherever its table now stands, and only a disk that is not known takes a free one.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::disk::Disk;
use crate::error::Error;
use crate::model::{Key, Model, Namespace, Object, Respelled};

/// A model whose namespaces are numbered as if nothing were known.
#[derive(Clone, Default)]
pub struct Declaration {
    pub model: Model,
    /// By the key of each namespace in `model`.
    pub unstated: BTreeMap<Key, Unstated>,
}

/// What an export leaves to the server.
#[derive(Clone, Copy, Default)]
pub struct Unstated {
    pub nsid: bool,
    pub block_size: bool,
    /// Makes its disk's name from the subsystem and the number.
    pub name: Option<fn(&str, u32) -> String>,
}

/// Gives the number and the block size that a disk had in a subsystem that no longer knows it.
type Remembered<'a> = dyn Fn(&str, &Disk) -> Option<(u32, Option<u32>)> + 'a;

/// What a server knows when it reads its declaration.
pub struct Known<'a> {
    /// The last declaration.
    pub before: &'a Model,
    /// What is served, or was when the state was saved.
    pub served: &'a Model,
    /// Memory disks hold data.
    pub is_running: bool,
    pub remembered: &'a Remembered<'a>,
    /// Storage that has turned up at another location, as devices do after a boot.
    pub moved: &'a Respelled,
}

/// A declaration with every number and name in place.
#[derive(Default)]
pub struct Settled {
    pub model: Model,
    pub respelled: Respelled,
    /// Namespaces that were left out, since the number that they state is another disk's.
    pub clashes: BTreeMap<Key, Error>,
}

type Export<'a> = (&'a Namespace, &'a Disk);

/// The exports of one subsystem, each with the known one that it has been matched with.
struct Matching<'a> {
    declared: Vec<(Export<'a>, Unstated, Option<Export<'a>>)>,
    /// Those that nothing has been matched with, and whether they were declared.
    known: BTreeMap<u32, (Export<'a>, bool)>,
    moved: &'a Respelled,
}

impl Declaration {
    /// This may wait for storage, to tell whether two paths name one file.
    pub fn settle(&self, known: &Known<'_>) -> Result<Settled, Error> {
        let mut settled = Settled { model: self.model.clone(), ..Settled::default() };
        for (namespace, disk) in self.model.exports() {
            settled.model.set(&namespace.key(), None);
            settled.model.set(&Key::Disk(disk.name.clone()), None);
        }
        let elsewhere = Elsewhere::new(self, known);
        for subsystem in self.model.subsystems() {
            let mut matching = Matching::new(self, &subsystem.nqn, known);
            matching.pair_all(known.is_running)?;
            matching.number(&subsystem.nqn, known, &elsewhere, &mut settled)?;
        }
        Ok(settled)
    }
}

impl<'a> Matching<'a> {
    fn new(declaration: &'a Declaration, nqn: &str, known: &Known<'a>) -> Self {
        let exports = |model: &'a Model| {
            model.namespaces(nqn).filter_map(|one| Some((one, model.disk(&one.disk).ok()?)))
        };
        let unstated = |one: &Namespace| declaration.unstated.get(&one.key()).copied();
        let declared = exports(&declaration.model)
            .map(|export| (export, unstated(export.0).unwrap_or_default(), None));
        // One that a call has removed or replaced stays declared, under its number.
        let served = exports(known.served).map(|export| (export.0.nsid, (export, false)));
        let before = exports(known.before).map(|export| (export.0.nsid, (export, true)));
        Self {
            declared: declared.collect(),
            known: served.chain(before).collect(),
            moved: known.moved,
        }
    }

    /// Matches by the strongest likeness first.
    fn pair_all(&mut self, is_running: bool) -> Result<(), Error> {
        let storage =
            |disk: &Disk| disk.storage.location().unwrap_or_else(|| disk.storage.to_string());
        let settings = |(namespace, disk): Export<'_>| {
            let namespace = Namespace { nsid: 0, disk: String::new(), ..namespace.clone() };
            json!([storage(disk), namespace, disk.limits, disk.protection]).to_string()
        };
        let numbered =
            |(namespace, disk): Export<'_>| format!("{} {}", namespace.nsid, storage(disk));
        self.pair(|it| !it.nsid, true, |export| Some(numbered(export)));
        let named = |(_, disk): Export<'_>| format!("{:?} {}", disk.name, storage(disk));
        self.pair(|it| it.name.is_none(), true, |export| Some(named(export)));
        let unsure = [
            self.pair(|it| it.nsid, false, |export| Some(settings(export))),
            self.pair(|it| it.nsid, false, |(_, disk)| Some(storage(disk))),
        ];
        if let Some(disk) = unsure.into_iter().flatten().next().filter(|_| is_running) {
            return Err(Error::invalid(format!(
                "one of several {} disks was deleted, and nothing says which; give each that stays \
                 the nsid that `longbus status` shows",
                disk.storage
            )));
        }
        self.pair(|_| true, false, |(_, disk)| disk.storage.canonical_location());
        Ok(())
    }

    /// Pairs the exports that `wanted` picks with known ones of the same `likeness`, in order.
    /// Returns a disk whose contents could be any of several.
    ///
    /// Memory that a call made is taken only `by_name`: a new table of its size is a new disk.
    fn pair(
        &mut self,
        wanted: fn(&Unstated) -> bool,
        by_name: bool,
        likeness: impl Fn(Export<'_>) -> Option<String>,
    ) -> Option<&'a Disk> {
        let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (export, unstated, found) in
            self.declared.iter_mut().filter(|(_, it, found)| wanted(it) && found.is_none())
        {
            // It is to be like the disk that it was.
            let was = export.1.storage.location().and_then(|at| self.moved.get(&at));
            let was = was.and_then(|at| {
                self.known.values().find(|it| it.0.1.storage.location().as_ref() == Some(at))
            });
            let disk = was.map(|it| Disk { storage: it.0.1.storage.clone(), ..export.1.clone() });
            let is_stated = self.known.get(&export.0.nsid).map(|it| it.0.1) == was.map(|it| it.0.1);
            let disk = disk.filter(|_| unstated.nsid || is_stated);
            if !self.known.is_empty()
                && let Some(alike) = likeness((export.0, disk.as_ref().unwrap_or(export.1)))
            {
                groups.entry(alike).or_default().0.push(found);
            }
        }
        if groups.is_empty() {
            return None;
        }
        for &(export, was_declared) in self.known.values() {
            if (by_name || was_declared || export.1.storage.location().is_some())
                && let Some(group) = likeness(export).and_then(|alike| groups.get_mut(&alike))
            {
                group.1.push(export);
            }
        }
        let mut unsure = None;
        for (declared, known) in groups.into_values() {
            if known.len() > declared.len() && known[0].1.storage.is_volatile() {
                unsure = Some(known[0].1);
            }
            for (found, export) in declared.into_iter().zip(known) {
                self.known.remove(&export.0.nsid);
                *found = Some(export);
            }
        }
        unsure
    }

    fn number(
        &self,
        nqn: &str,
        known: &Known<'_>,
        elsewhere: &Elsewhere<'_>,
        settled: &mut Settled,
    ) -> Result<(), Error> {
        let kept = self.declared.iter().filter(|(_, unstated, _)| unstated.nsid);
        let kept: BTreeMap<_, _> = kept.filter_map(|it| it.2).map(|it| (it.0.nsid, it.1)).collect();
        let stated = self.declared.iter().filter(|(_, unstated, _)| !unstated.nsid);
        let mut taken: BTreeSet<_> = stated.map(|(export, ..)| export.0.nsid).collect();
        taken.extend(kept.keys().chain(self.known.keys()));
        let recall = |&((_, disk), _, found): &(Export<'_>, Unstated, Option<Export<'_>>)| {
            let moved = elsewhere.find(disk).and_then(|(was, nsid)| {
                Some((nsid.filter(|_| elsewhere.is_new(nqn))?, was.block_bytes))
            });
            found.is_none().then(|| moved.or_else(|| (known.remembered)(nqn, disk))).flatten()
        };
        let recalled: Vec<_> = self.declared.iter().map(recall).collect();
        let preferred = self.declared.iter().zip(&recalled).map(|((_, unstated, _), recalled)| {
            recalled.map(|it| it.0).filter(|nsid| unstated.nsid && taken.insert(*nsid))
        });
        let preferred: Vec<_> = preferred.collect();
        let most = settled.model.subsystem(nqn)?.max_namespaces.unwrap_or(u32::MAX);
        // A number that another disk has just given up is the last resort.
        let given_up = self.known.iter().filter(|(_, it)| it.1).map(|(nsid, _)| *nsid);
        let mut free = (1..=most).filter(|nsid| !taken.contains(nsid)).chain(given_up);

        let wishes = preferred.into_iter().zip(recalled);
        for (&((namespace, disk), unstated, found), (preferred, recalled)) in
            self.declared.iter().zip(wishes)
        {
            if let Some(holder) = kept.get(&namespace.nsid).filter(|_| !unstated.nsid) {
                let error = Error::invalid(format!(
                    "{} has that nsid, and keeps it; give {} another",
                    holder.storage, disk.storage
                ));
                settled.clashes.insert(namespace.key(), error);
                continue;
            }
            let nsid = match found {
                _ if !unstated.nsid => namespace.nsid,
                Some((known, _)) => known.nsid,
                None => preferred.or_else(|| free.next()).unwrap_or(most.saturating_add(1)),
            };
            let mut disk = disk.clone();
            let earlier = found.map(|it| it.1).or_else(|| elsewhere.find(&disk).map(|it| it.0));
            if unstated.block_size {
                let earlier = earlier.map_or(recalled.and_then(|it| it.1), |it| it.block_bytes);
                disk.block_bytes = earlier.or(disk.block_bytes);
            }
            if let Some(default) = unstated.name {
                let own = found.filter(|it| it.0.nsid == nsid).map(|it| it.1);
                let own = own.or_else(|| elsewhere.unserved(&disk));
                let own = own.map(|it| &it.name).filter(|name| !elsewhere.stated.contains(*name));
                disk.name = own.cloned().unwrap_or_else(|| default(nqn, nsid));
            }
            let locations =
                disk.storage.location().zip(found.and_then(|it| it.1.storage.location()));
            settled.respelled.extend(locations.filter(|(now, earlier)| now != earlier));
            let namespace = Namespace { nsid, disk: disk.name.clone(), ..namespace.clone() };
            // One that has moved may be in a pool that a call has made.
            let pool = disk.storage.volume().map(|it| it.pool.as_str());
            match pool.is_some_and(|name| settled.model.pool(name).is_err()) {
                true => settled.model.set(&Key::Disk(disk.name.clone()), Some(Object::Disk(disk))),
                false => settled.model.add(Object::Disk(disk))?,
            }
            settled.model.add(Object::Namespace(namespace))?;
        }
        Ok(())
    }
}

/// What is known of disks outside the subsystem that now declares them.
struct Elsewhere<'a> {
    served: &'a Model,
    before: &'a Model,
    by_location: BTreeMap<String, &'a Disk>,
    /// The names that the declaration gives to disks.
    stated: BTreeSet<&'a String>,
}

impl<'a> Elsewhere<'a> {
    fn new(declaration: &'a Declaration, known: &Known<'a>) -> Self {
        let located = known.served.disks().filter_map(|it| Some((it.storage.location()?, it)));
        let is_named = |one: &Namespace| {
            declaration.unstated.get(&one.key()).is_none_or(|it| it.name.is_none())
        };
        let named = declaration.model.exports().filter(|(namespace, _)| is_named(namespace));
        Self {
            served: known.served,
            before: known.before,
            by_location: located.collect(),
            stated: named.map(|(_, disk)| &disk.name).collect(),
        }
    }

    fn is_new(&self, nqn: &str) -> bool {
        self.served.subsystem(nqn).is_err()
    }

    /// The disk that is served from the same location, and its number.
    fn find(&self, disk: &Disk) -> Option<(&'a Disk, Option<u32>)> {
        let found = *self.by_location.get(&disk.storage.location()?)?;
        Some((found, self.served.namespace_of(&found.name).map(|one| one.nsid)))
    }

    /// Such a disk, if a call made it and no namespace serves it.
    fn unserved(&self, disk: &Disk) -> Option<&'a Disk> {
        let (found, nsid) = self.find(disk)?;
        (nsid.is_none() && self.before.disk(&found.name).is_err()).then_some(found)
    }
}

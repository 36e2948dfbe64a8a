//! A consistent set of objects, and the commands that change it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use longbus_target::MAX_NAMESPACES;
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Disk, Error, ErrorKind, Host, Key, Listener, Namespace, Object, Referral};
use super::{Step, Subsystem, Transport};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Add(Object),
    /// Replaces the object that has the same key.
    Change(Object),
    /// Removes an object, and all that needs it.
    Remove(Key),
}

/// It serialises as the list of its objects. Clones share their memory until one is changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    objects: Arc<BTreeMap<Key, Object>>,
    /// For each key, the objects that need it.
    users: Arc<BTreeMap<Key, BTreeSet<Key>>>,
    /// Who has each thing that only one may have.
    holders: Arc<BTreeMap<String, Key>>,
}

/// Iterates over the objects of one kind among `$objects`.
macro_rules! only {
    ($kind:ident, $objects:expr) => {
        $objects.filter_map(|object| match object {
            Object::$kind(one) => Some(one),
            _ => None,
        })
    };
}

impl Model {
    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.get(key)
    }

    /// In the order in which they start.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    /// The objects that need `key`.
    pub fn users(&self, key: &Key) -> impl Iterator<Item = &Object> + use<'_> {
        self.users.get(key).into_iter().flatten().filter_map(|user| self.get(user))
    }

    pub fn transports(&self) -> impl Iterator<Item = &Transport> {
        only!(Transport, self.objects())
    }

    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        only!(Disk, self.objects())
    }

    pub fn subsystems(&self) -> impl Iterator<Item = &Subsystem> {
        only!(Subsystem, self.objects())
    }

    pub fn referrals(&self) -> impl Iterator<Item = &Referral> {
        only!(Referral, self.objects())
    }

    pub fn disk(&self, name: &str) -> Result<&Disk, Error> {
        let key = Key::Disk(name.to_owned());
        only!(Disk, self.get(&key).into_iter()).next().ok_or_else(|| Error::not_found(key))
    }

    /// A disk by its name or else, as SPDK allows, by its UUID.
    pub fn disk_or_alias(&self, name: &str) -> Result<&Disk, Error> {
        let by_uuid = || name.parse().ok().and_then(|id| self.disks().find(|d| d.uuid == Some(id)));
        self.disk(name).or_else(|error| by_uuid().ok_or(error))
    }

    pub fn subsystem(&self, nqn: &str) -> Result<&Subsystem, Error> {
        let key = Key::Subsystem(nqn.to_owned());
        only!(Subsystem, self.get(&key).into_iter()).next().ok_or_else(|| missing(&key))
    }

    pub fn hosts(&self, nqn: &str) -> impl Iterator<Item = &Host> + use<'_> {
        only!(Host, self.users(&Key::Subsystem(nqn.to_owned())))
    }

    pub fn namespaces(&self, nqn: &str) -> impl Iterator<Item = &Namespace> + use<'_> {
        only!(Namespace, self.users(&Key::Subsystem(nqn.to_owned())))
    }

    pub fn listeners(&self, nqn: &str) -> Vec<&Listener> {
        match nqn {
            DISCOVERY_NQN => {
                only!(Listener, self.objects()).filter(|l| l.subsystem == nqn).collect()
            }
            _ => only!(Listener, self.users(&Key::Subsystem(nqn.to_owned()))).collect(),
        }
    }

    pub fn listeners_on<'a>(&'a self, at: &'a Address) -> impl Iterator<Item = &'a Listener> {
        let onward = self.objects.range(Key::Listener(at.clone(), String::new())..);
        only!(Listener, onward.map(|(_, object)| object)).take_while(move |one| one.address == *at)
    }

    /// The namespace that serves a disk.
    pub fn namespace_of(&self, disk: &str) -> Option<&Namespace> {
        only!(Namespace, self.users(&Key::Disk(disk.to_owned()))).next()
    }

    /// Checks a command and carries it out.
    pub fn apply(&mut self, command: Command) -> Result<(), Error> {
        let steps = self.steps(command)?;
        self.advance(&steps);
        Ok(())
    }

    pub fn add(&mut self, object: Object) -> Result<(), Error> {
        self.apply(Command::Add(object))
    }

    /// Adds a listener, and its transport with default settings if there is none yet.
    pub fn listen(&mut self, listener: Listener) -> Result<(), Error> {
        let name = listener.address.transport.clone();
        if self.get(&Key::Transport(name.clone())).is_none() {
            self.add(Object::Transport(Transport { name, ..Transport::default() }))?;
        }
        self.add(Object::Listener(listener))
    }

    /// Checks a command, and says what it would do, in the order of keys.
    pub fn steps(&self, command: Command) -> Result<Vec<Step>, Error> {
        match command {
            Command::Add(object) => {
                let key = object.key();
                if self.objects.contains_key(&key) {
                    return Err(Error::new(ErrorKind::Exists, format!("{key} already exists")));
                }
                self.check(&object)?;
                Ok(vec![Step::new(key, None, Some(object))])
            }
            Command::Change(object) => {
                let key = object.key();
                let old = self.get(&key).ok_or_else(|| missing(&key))?;
                self.check(&object)?;
                if *old != object && !old.can_become(&object) {
                    return Err(Error::invalid(format!(
                        "{key} cannot be changed so while it runs; remove it and add it again"
                    )));
                }
                let step = Step::new(key, Some(old.clone()), Some(object));
                Ok(vec![Step { in_place: true, ..step }])
            }
            Command::Remove(key) => {
                self.get(&key).ok_or_else(|| missing(&key))?;
                let removal = |key: Key| Step::new(key.clone(), self.get(&key).cloned(), None);
                Ok(self.with_users([key]).into_iter().map(removal).collect())
            }
        }
    }

    /// `keys`, and all that needs them, however indirectly.
    pub(super) fn with_users(&self, keys: impl IntoIterator<Item = Key>) -> BTreeSet<Key> {
        let (mut found, mut unseen) = (BTreeSet::new(), Vec::from_iter(keys));
        while let Some(key) = unseen.pop() {
            if found.insert(key.clone()) {
                unseen.extend(self.users.get(&key).into_iter().flatten().cloned());
            }
        }
        found
    }

    pub(super) fn check(&self, object: &Object) -> Result<(), Error> {
        object.check()?;
        if let Some(need) = object.needs().iter().find(|need| self.get(need).is_none()) {
            return Err(missing(need));
        }
        if let Object::Listener(listener) = object {
            self.check_tls(listener)?;
        }
        if let Object::Namespace(Namespace { subsystem, nsid, .. }) = object {
            let most = self.subsystem(subsystem)?.max_namespaces.unwrap_or(MAX_NAMESPACES);
            if !(1..=most).contains(nsid) {
                return Err(Error::invalid(format!(
                    "namespace identifier {nsid} is not from 1 to {most}, the max_namespaces of \
                     {subsystem:?}"
                )));
            }
        }
        if let Object::Namespace(Namespace { disk, reservation_file: Some(_), .. }) = object
            && self.disk(disk)?.storage.rbd().is_some()
        {
            return Err(Error::invalid(
                "the reservations of an rbd: disk are kept in Ceph; leave their file out",
            ));
        }
        if let Object::Namespace(Namespace { disk, disable_reservations: true, .. }) = object
            && self.disk(disk)?.storage.rbd().is_some()
        {
            return Err(Error::invalid(
                "an rbd: disk must obey the reservations made through other gateways; leave them on",
            ));
        }
        self.check_ana(object)?;
        let key = object.key();
        for thing in object.exclusive() {
            if let Some(holder) = self.holders.get(&thing).filter(|holder| **holder != key) {
                return Err(Error::invalid(format!(
                    "{thing} is already used by {holder}; give each namespace its own"
                )));
            }
        }
        Ok(())
    }

    /// Carries out steps that were checked.
    pub fn advance(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.set(&step.key, step.new.clone()));
    }

    pub fn revert(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.set(&step.key, step.old.clone()));
    }

    /// Puts an object in or takes it out, with no check and no effect on others.
    pub fn set(&mut self, key: &Key, object: Option<Object>) {
        let objects = Arc::make_mut(&mut self.objects);
        let (users, holders) = (Arc::make_mut(&mut self.users), Arc::make_mut(&mut self.holders));
        if let Some(old) = objects.remove(key) {
            for need in old.needs() {
                if users.get_mut(&need).is_some_and(|all| all.remove(key) && all.is_empty()) {
                    users.remove(&need);
                }
            }
            for thing in old.exclusive() {
                if holders.get(&thing) == Some(key) {
                    holders.remove(&thing);
                }
            }
        }
        let Some(object) = object else { return };
        for need in object.needs() {
            users.entry(need).or_default().insert(key.clone());
        }
        holders.extend(object.exclusive().into_iter().map(|thing| (thing, key.clone())));
        objects.insert(key.clone(), object);
    }
}

fn missing(key: &Key) -> Error {
    match key {
        Key::Subsystem(nqn) if nqn == DISCOVERY_NQN => Error::invalid(
            "the discovery subsystem is built in and admits every host; it takes only listeners",
        ),
        Key::Transport(_) => Error::not_found(format!("{key}; call nvmf_create_transport first")),
        _ => Error::not_found(key),
    }
}

impl Serialize for Model {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.objects())
    }
}

impl<'de> Deserialize<'de> for Model {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut model = Self::default();
        for object in Vec::<Object>::deserialize(from)? {
            model.set(&object.key(), Some(object));
        }
        Ok(model)
    }
}

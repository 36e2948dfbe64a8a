//! The state of a namespace's reservations, how commands change it, and how it is stored.

use std::collections::BTreeMap;
use std::io;

use longbus_wire::opcode::nvm;
use longbus_wire::reservation::{self as wire, Keys, action, notification, rtype};
use longbus_wire::{Command, Status};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The version of the stored form, which is [`Reservations`] as JSON.
const VERSION: u32 = 1;
/// The most hosts that can be registered with one namespace.
const MAX_REGISTRANTS: usize = 1024;

const CONFLICT: Status = Status::RESERVATION_CONFLICT;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Reservations {
    version: u32,
    namespace: Uuid,
    /// Counts every change, to tell which of two states is the later.
    sequence: u64,
    /// What hosts see as the generation.
    pub generation: u32,
    pub persist: bool,
    /// The key of each host.
    pub registrants: BTreeMap<Uuid, u64>,
    held: Option<Held>,
    /// Who made the last change and how, from which every server derives its notifications.
    last: Option<(Uuid, Kind)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Held {
    rtype: u8,
    /// It does not matter for the types that all registrants hold.
    holder: Uuid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Register,
    Unregister,
    Replace,
    Acquire,
    Preempt,
    PreemptAndAbort,
    Release,
    Clear,
    SetPersistence,
}

/// What a host asks for.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    kind: Kind,
    /// `None` if it is to be ignored.
    current_key: Option<u64>,
    other_key: u64,
    rtype: u8,
    persist: Option<bool>,
}

impl Change {
    pub fn parse(command: &Command, keys: Keys) -> Result<Self, Status> {
        let flags = command.cdw10.get();
        let [low, rtype, ..] = command.cdw10.to_bytes();
        let kind = match (command.opcode, low & 7) {
            (nvm::RESERVATION_REGISTER, action::REGISTER) => Kind::Register,
            (nvm::RESERVATION_REGISTER, action::UNREGISTER) => Kind::Unregister,
            (nvm::RESERVATION_REGISTER, action::REPLACE) => Kind::Replace,
            (nvm::RESERVATION_ACQUIRE, action::ACQUIRE) => Kind::Acquire,
            (nvm::RESERVATION_ACQUIRE, action::PREEMPT) => Kind::Preempt,
            (nvm::RESERVATION_ACQUIRE, action::PREEMPT_AND_ABORT) => Kind::PreemptAndAbort,
            (nvm::RESERVATION_RELEASE, action::RELEASE) => Kind::Release,
            (nvm::RESERVATION_RELEASE, action::CLEAR) => Kind::Clear,
            _ => return Err(Status::INVALID_FIELD),
        };
        let registering = command.opcode == nvm::RESERVATION_REGISTER;
        let ignore_key = flags & wire::IGNORE_EXISTING_KEY != 0;
        let persist = match flags & wire::PERSIST {
            _ if !registering => None,
            0 => None,
            wire::STOP_PERSISTING => Some(false),
            wire::PERSIST => Some(true),
            _ => return Err(Status::INVALID_FIELD),
        };
        if ignore_key && !registering {
            return Err(Status::INVALID_FIELD);
        }
        let current_key = (!ignore_key).then_some(keys.current.get());
        Ok(Self { kind, current_key, other_key: keys.other.get(), rtype, persist })
    }

    pub fn asks_to_persist(&self) -> bool {
        self.persist == Some(true)
    }

    pub fn persistence(persist: bool) -> Self {
        let kind = Kind::SetPersistence;
        Self { kind, current_key: None, other_key: 0, rtype: 0, persist: Some(persist) }
    }
}

impl Held {
    fn new(rtype: u8, holder: Uuid) -> Result<Self, Status> {
        let known =
            (rtype::WRITE_EXCLUSIVE..=rtype::EXCLUSIVE_ACCESS_ALL_REGISTRANTS).contains(&rtype);
        known.then_some(Self { rtype, holder }).ok_or(Status::INVALID_FIELD)
    }

    fn admits_registrants(self) -> bool {
        self.rtype >= rtype::WRITE_EXCLUSIVE_REGISTRANTS_ONLY
    }

    fn is_held_by_all(self) -> bool {
        self.rtype >= rtype::WRITE_EXCLUSIVE_ALL_REGISTRANTS
    }

    fn excludes_readers(self) -> bool {
        self.rtype.is_multiple_of(2)
    }
}

impl Reservations {
    pub fn new(namespace: Uuid) -> Self {
        Self {
            version: VERSION,
            namespace,
            sequence: Default::default(),
            generation: Default::default(),
            persist: Default::default(),
            registrants: Default::default(),
            held: Default::default(),
            last: Default::default(),
        }
    }

    /// Stands in for a state that cannot be read, until one comes that can.
    pub fn excluding_everybody(namespace: Uuid) -> Self {
        let held = Held { rtype: rtype::EXCLUSIVE_ACCESS_REGISTRANTS_ONLY, holder: Uuid::nil() };
        Self { version: 0, held: Some(held), ..Self::new(namespace) }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("its keys are text, so it always has a JSON form")
    }

    /// Nothing, and the reservations of another namespace, both mean that there are none.
    pub fn decode(stored: &[u8], namespace: Uuid) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if stored.is_empty() {
            return Ok(Self::new(namespace));
        }
        let Versioned { version } = serde_json::from_slice(stored)?;
        if version != VERSION {
            return Err(io::Error::other(format!(
                "they have format {version}, of a later release"
            )));
        }
        let state: Self = serde_json::from_slice(stored)?;
        Ok(if state.namespace == namespace { state } else { Self::new(namespace) })
    }

    /// Whether no host has ever changed it.
    pub fn is_untouched(&self) -> bool {
        self.sequence == 0
    }

    /// The same, for a record that is about `namespace` and perhaps cannot make it persist.
    pub fn moved_to(self, namespace: Uuid, can_persist: bool) -> Self {
        Self { namespace, persist: self.persist && can_persist, ..self }
    }

    pub fn supersedes(&self, old: &Self) -> bool {
        self.sequence > old.sequence || self.version != old.version
    }

    /// Becomes `other` if that is later. A state that could not be read stays so.
    pub fn catch_up(&mut self, other: Self) {
        if other.sequence > self.sequence && other.version == self.version {
            *self = other;
        }
    }

    /// Zero if there is no reservation.
    pub fn rtype(&self) -> u8 {
        self.held.map_or(0, |held| held.rtype)
    }

    pub fn is_holder(&self, host: Uuid) -> bool {
        let holds = |held: Held| held.holder == host || held.is_held_by_all();
        self.registrants.contains_key(&host) && self.held.is_some_and(holds)
    }

    pub fn may_write(&self, host: Uuid) -> bool {
        let registered = self.registrants.contains_key(&host);
        self.held
            .is_none_or(|held| registered && (held.holder == host || held.admits_registrants()))
    }

    pub fn may_read(&self, host: Uuid) -> bool {
        self.may_write(host) || !self.held.is_some_and(Held::excludes_readers)
    }

    /// The state after `host` has made `change`.
    pub fn after(&self, host: Uuid, change: Change) -> Result<Self, Status> {
        // Hosts without an identifier could not be told apart.
        if host.is_nil() {
            return Err(Status::COMMAND_SEQUENCE_ERROR);
        }
        let key = self.registrants.get(&host).copied();
        let allowed = match (change.kind, change.current_key) {
            (Kind::Register, _) => key.is_none_or(|key| key == change.other_key),
            (Kind::Replace | Kind::SetPersistence, None) => true,
            (_, None) => key.is_some(),
            (_, given) => key == given,
        };
        if !allowed {
            return Err(CONFLICT);
        }
        let mut new = Self { last: Some((host, change.kind)), ..self.clone() };
        new.sequence = new.sequence.checked_add(1).ok_or(Status::INTERNAL_ERROR)?;
        new.persist = change.persist.unwrap_or(new.persist);
        new.apply(host, change)?;
        if !matches!(change.kind, Kind::Acquire | Kind::Release | Kind::SetPersistence) {
            new.generation = new.generation.wrapping_add(1);
        }
        Ok(new)
    }

    fn apply(&mut self, host: Uuid, change: Change) -> Result<(), Status> {
        match change.kind {
            Kind::Register | Kind::Replace => {
                self.registrants.insert(host, change.other_key);
                if self.registrants.len() > MAX_REGISTRANTS {
                    return Err(Status::CAPACITY_EXCEEDED);
                }
            }
            Kind::Unregister => self.unregister(|other, _| other == host),
            Kind::Acquire => {
                self.held.get_or_insert(Held::new(change.rtype, host)?);
                if !self.is_holder(host) || self.rtype() != change.rtype {
                    return Err(CONFLICT);
                }
            }
            Kind::Preempt | Kind::PreemptAndAbort => self.preempt(host, change)?,
            Kind::Release if !self.is_holder(host) => {}
            Kind::Release if self.rtype() != change.rtype => return Err(Status::INVALID_FIELD),
            Kind::Release => self.held = None,
            Kind::Clear => (self.registrants, self.held) = Default::default(),
            Kind::SetPersistence => {}
        }
        Ok(())
    }

    fn preempt(&mut self, host: Uuid, change: Change) -> Result<(), Status> {
        let victim = change.other_key;
        let everybody = victim == 0 && self.held.is_some_and(Held::is_held_by_all);
        let holder = self.held.filter(|held| !held.is_held_by_all());
        if everybody
            || holder.is_some_and(|held| self.registrants.get(&held.holder) == Some(&victim))
        {
            self.held = Some(Held::new(change.rtype, host)?);
            self.unregister(|other, key| other != host && (everybody || key == victim));
        } else if victim == 0 && holder.is_some() {
            return Err(Status::INVALID_FIELD);
        } else if self.registrants.values().all(|&key| key != victim) {
            return Err(CONFLICT);
        } else {
            self.unregister(|_, key| key == victim);
        }
        Ok(())
    }

    /// Removes the hosts `chosen` by identifier and key, and a reservation that only they held.
    fn unregister(&mut self, chosen: impl Fn(Uuid, u64) -> bool) {
        self.registrants.retain(|&host, key| !chosen(host, *key));
        if !self.registrants.keys().any(|&host| self.is_holder(host)) {
            self.held = None;
        }
    }

    /// Which hosts are told what of the step from `old` to this state.
    pub fn notices(&self, old: &Self) -> Vec<(Uuid, u8)> {
        let Some((actor, kind)) = self.last else { return Vec::new() };
        let released = old.held.is_some_and(|was| match self.held {
            Some(now) => now.rtype != was.rtype,
            None => was.admits_registrants(),
        });
        let notice = |host: Uuid| match (kind, self.registrants.contains_key(&host)) {
            (Kind::Clear, _) => Some(notification::RESERVATION_PREEMPTED),
            (_, false) => Some(notification::REGISTRATION_PREEMPTED),
            (_, true) => released.then_some(notification::RESERVATION_RELEASED),
        };
        let others = old.registrants.keys().copied().filter(|&host| host != actor);
        others.filter_map(|host| Some((host, notice(host)?))).collect()
    }

    /// Of the hosts that get `notices`, those whose commands are to be aborted.
    pub fn aborted(&self, notices: &[(Uuid, u8)]) -> Vec<Uuid> {
        let aborts = matches!(self.last, Some((_, Kind::PreemptAndAbort)));
        let removed = notices
            .iter()
            .filter(|(_, kind)| aborts && *kind == notification::REGISTRATION_PREEMPTED);
        removed.map(|&(host, _)| host).collect()
    }
}

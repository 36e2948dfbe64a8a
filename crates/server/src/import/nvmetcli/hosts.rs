//! Hosts and their keys.

use std::collections::{BTreeMap, BTreeSet};

use longbus_auth::Key as Secret;
use serde_json::Value;

use super::table::Table;
use crate::error::Error;
use crate::import::Report;
use crate::import::keys::KeyFolder;
use crate::model::keys::{Dhchap, KeyFile, KeyFiles};
use crate::model::{Host, Model, Object};

pub struct Hosts<'a> {
    /// A host whose entry cannot be read may have a key, so it is never admitted.
    entries: BTreeMap<String, Result<Entry, Error>>,
    folder: Option<&'a KeyFolder>,
    /// Those that a subsystem lists.
    listed: BTreeSet<String>,
}

#[derive(Default, PartialEq)]
struct Entry {
    key: Option<Secret>,
    controller_key: Option<Secret>,
    hash: String,
    group: String,
    /// It was saved by a release of nvmetcli that leaves keys out.
    is_bare: bool,
}

impl<'a> Hosts<'a> {
    pub fn read(
        saved: Vec<Value>,
        folder: Option<&'a KeyFolder>,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let mut entries = BTreeMap::new();
        for saved in saved {
            let is_bare = saved.as_object().is_some_and(|members| members.len() == 1);
            let mut table = Table::new(saved).map_err(|error| error.at("a host"))?;
            let nqn = table.required("nqn").map_err(|error| error.at("a host"))?;
            let mut entry = Entry::read(table).map(|entry| Entry { is_bare, ..entry });
            if let Ok(entry @ Entry { key: None, controller_key: Some(_), .. }) = &mut entry {
                entry.controller_key = None;
                report.skip(format!("host {nqn:?}"), "dhchap.ctrl_key does nothing without a key");
            }
            if entries
                .get(&nqn)
                .is_some_and(|old: &Result<_, _>| old.as_ref().ok() != entry.as_ref().ok())
            {
                entry = Err(Error::invalid("hosts has it twice; delete one"));
            }
            entries.insert(nqn, entry);
        }
        Ok(Self { entries, folder, listed: BTreeSet::new() })
    }

    /// Adds a host to a subsystem, with its keys or not at all.
    pub fn add(
        &mut self,
        model: &mut Model,
        subsystem: &str,
        nqn: &str,
        tls: Option<KeyFile>,
    ) -> Result<(), Error> {
        self.listed.insert(nqn.to_owned());
        let mut keys = KeyFiles { tls, ..KeyFiles::default() };
        if let Some(entry) = self.entries.get(nqn) {
            let entry = entry.as_ref().map_err(Error::clone)?;
            let store = |extension, key: &Option<Secret>| match (key, self.folder) {
                (None, _) => Ok(None),
                (Some(key), Some(folder)) => folder.store(nqn, extension, key).map(Some),
                (Some(_), None) => Err(Error::invalid(
                    "it has a DH-HMAC-CHAP key; add --keys-dir DIR to have that written to a file",
                )),
            };
            keys.dhchap = store("key", &entry.key)?;
            keys.dhchap_controller = store("ctrl-key", &entry.controller_key)?;
        }
        model.add(Object::Host(Host { subsystem: subsystem.to_owned(), nqn: nqn.to_owned(), keys }))
    }

    /// Linux has TLS keys in its keyring, and only in a derived form, so the user provides them.
    pub fn tls_key(&self, nqn: &str) -> Result<KeyFile, Error> {
        let Some(folder) = self.folder else {
            return Err(Error::invalid("Linux does not save it; add --keys-dir DIR to provide it"));
        };
        let file = folder.file(nqn, "psk");
        if !file.path.exists() {
            return Err(Error::invalid(format!(
                "Linux does not save it; put it in {:?}, with mode 600, and import again",
                file.path
            )));
        }
        file.read(Secret::into_tls).map(|_| file)
    }

    /// Sets the hashes and groups, and names the hosts that are not as they were.
    pub fn finish(self, model: &mut Model, report: &mut Report) {
        for (nqn, entry) in &self.entries {
            let why = match entry {
                Err(error) if !self.listed.contains(nqn) => {
                    &format!("no subsystem lists it; {error}")
                }
                _ if !self.listed.contains(nqn) => "no subsystem lists it",
                Ok(Entry { is_bare: true, .. }) => {
                    "the file does not say whether it has a key; to be sure, import \
                     /sys/kernel/config/nvmet"
                }
                _ => continue,
            };
            report.skip(format!("host {nqn:?}"), why);
        }
        let keyed: BTreeSet<_> = model.hosts_with_keys().map(|host| &host.nqn).collect();
        let entries = keyed.into_iter().filter_map(|nqn| self.entries.get(nqn)?.as_ref().ok());
        let entries: Vec<_> = entries.filter(|entry| entry.key.is_some()).collect();
        let mut policy = Dhchap::default();
        let hashes = entries.iter().map(|entry| &entry.hash).collect();
        prefer("dhchap.hash", &mut policy.hashes, &hashes, report);
        let groups = entries.iter().map(|entry| &entry.group).collect();
        prefer("dhchap.dhgroup", &mut policy.groups, &groups, report);
        report.note("dhchap", model.add(Object::Dhchap(policy)));
    }
}

/// Linux prefers a host's own choice, and takes another if the host does not offer that.
fn prefer(key: &str, order: &mut [String], chosen: &BTreeSet<&String>, report: &mut Report) {
    order.sort_by_key(|name| !chosen.contains(name));
    if chosen.len() > 1 {
        report.skip(key, format!("hosts differ in it, and all are offered {} first", order[0]));
    }
}

impl Entry {
    fn read(mut table: Table) -> Result<Self, Error> {
        let known = Dhchap::default();
        let mut choice = |key, known: &[String], usual: &str| {
            let text = table.text(key)?.map(|text| text.to_ascii_lowercase());
            let name = text.as_deref().filter(|name| *name != "none").unwrap_or(usual);
            let name = name.trim_start_matches("hmac(").trim_end_matches(')');
            let unknown = || Error::invalid(format!("{key} is not one of {}", known.join(", ")));
            known.iter().find(|it| *it == name).cloned().ok_or_else(unknown)
        };
        let entry = Self {
            hash: choice("dhchap.hash", &known.hashes, "sha256")?,
            group: choice("dhchap.dhgroup", &known.groups, "null")?,
            key: secret(&mut table, "dhchap.key")?,
            controller_key: secret(&mut table, "dhchap.ctrl_key")?,
            is_bare: false,
        };
        match &*table.unread() {
            [] => Ok(entry),
            keys => Err(Error::invalid(format!(
                "unknown keys ({}) may be what protects it; delete them if they are not",
                keys.join(", ")
            ))),
        }
    }
}

/// Linux also takes a key whose hash has one digit, or whose last colon is missing.
fn secret(table: &mut Table, key: &str) -> Result<Option<Secret>, Error> {
    let Some(text) = table.text(key)? else { return Ok(None) };
    let text = match text.trim_end_matches(':').split(':').collect::<Vec<_>>()[..] {
        [prefix, hash, encoded] => format!("{prefix}:{hash:0>2}:{encoded}:"),
        _ => text,
    };
    let secret = text.parse().and_then(Secret::into_dhchap).map(Secret::Dhchap);
    secret.map(Some).map_err(|error| Error::invalid(error).at(key))
}

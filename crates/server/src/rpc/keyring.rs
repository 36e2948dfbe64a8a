//! Methods and parameters about keys. They name keys, and never carry one.

use serde_json::{Value, json};

use super::Method::{Call, Change};
use super::{Method, Params};
use crate::current::Current;
use crate::error::Error;
use crate::model::keys::{Dhchap, KeyFile, KeyFiles, refuse_secret};
use crate::model::{Command, Host, Key, Model, Object};
use crate::params::compact;
use crate::server::Server;

pub const METHODS: &[(&str, Method)] = &[
    ("keyring_file_add_key", Change(add_key)),
    ("keyring_file_remove_key", Change(remove_key)),
    ("keyring_get_keys", Call(get_keys)),
    ("nvmf_subsystem_set_keys", Change(set_keys)),
];

fn add_key(_: &Current, params: &mut Params) -> Result<Command, Error> {
    let file = KeyFile { name: params.required("name")?, path: params.required("path")? };
    refuse_secret(&file.name).map(|()| Command::Add(Object::KeyFile(file)))
}

fn users<'a>(model: &'a Model, name: &'a str) -> impl Iterator<Item = &'a Host> {
    model.hosts_with_keys().filter(move |host| host.keys.iter().any(|file| file.name == name))
}

fn remove_key(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let name: String = params.required("name")?;
    refuse_secret(&name)?;
    if let Some(Host { subsystem, nqn, .. }) = users(&current.model, &name).next() {
        return Err(Error::invalid(format!(
            "host {nqn:?} in {subsystem:?} has key {name:?}; remove the host, or give it another"
        )));
    }
    Ok(Command::Remove(Key::Keyring(name)))
}

fn get_keys(server: &Server, _: &mut Params) -> Result<Value, Error> {
    let model = &server.current().model;
    let keys = model.key_files().into_iter().map(|(name, path)| {
        json!({
            "name": name,
            "module": "keyring_file",
            "removed": false,
            "probed": false,
            "refcnt": 1 + users(model, name).count(),
            "path": path.to_string_lossy(),
        })
    });
    Ok(keys.collect())
}

/// The keys that a call names for a host.
pub fn key_files(model: &Model, params: &mut Params) -> Result<KeyFiles, Error> {
    let mut named = |parameter| {
        let Some(name) = params.optional::<String>(parameter)? else { return Ok(None) };
        refuse_secret(&name).map_err(|error| error.at(parameter))?;
        match model.key_files().get(&*name) {
            Some(&path) => Ok(Some(KeyFile { path: path.into(), name })),
            // A mistyped key is not a name either, so it is not repeated.
            None => Err(Error::invalid(format!(
                "{parameter} names no key; call keyring_file_add_key first"
            ))),
        }
    };
    Ok(KeyFiles {
        dhchap: named("dhchap_key")?,
        dhchap_controller: named("dhchap_ctrlr_key")?,
        tls: named("psk")?,
    })
}

fn set_keys(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let key = Key::Host(params.required("nqn")?, params.required("host")?);
    let Some(Object::Host(old)) = current.model.get(&key) else {
        return Err(Error::not_found(key));
    };
    let mut keys = key_files(&current.model, params)?;
    keys.tls = keys.tls.or_else(|| old.keys.tls.clone());
    Ok(Command::Change(Object::Host(Host { keys, ..old.clone() })))
}

/// The hashes and groups of `nvmf_set_config`. SPDK's lists have no order.
pub fn policy(model: &Model, params: &mut Params) -> Result<Object, Error> {
    let (old, all) = (model.get(&Key::Dhchap), Dhchap::default());
    let kept = if let Some(Object::Dhchap(old)) = old { old } else { &all };
    let mut list = |parameter, kept: &Vec<String>, order: &[String]| {
        let Some(mut names) = params.optional::<Vec<String>>(parameter)? else {
            return Ok(kept.clone());
        };
        names.sort_by_key(|name| order.iter().position(|known| known == name));
        Ok::<_, Error>(names)
    };
    Ok(Object::Dhchap(Dhchap {
        hashes: list("dhchap_digests", &kept.hashes, &all.hashes)?,
        groups: list("dhchap_dhgroups", &kept.groups, &all.groups)?,
    }))
}

/// `object`, with the names of a host's keys added.
pub fn with_key_names(mut object: Value, keys: &KeyFiles) -> Value {
    let KeyFiles { dhchap, dhchap_controller, tls } = keys;
    for (parameter, file) in
        [("dhchap_key", dhchap), ("dhchap_ctrlr_key", dhchap_controller), ("psk", tls)]
    {
        object[parameter] = json!(file.as_ref().map(|file| &file.name));
    }
    compact(object)
}

/// The calls that would make the keyring again.
pub fn calls(model: &Model) -> Value {
    let calls = model.key_files().into_iter().map(|(name, path)| {
        let params = json!({ "name": name, "path": path.to_string_lossy() });
        json!({ "method": "keyring_file_add_key", "params": params })
    });
    calls.collect()
}

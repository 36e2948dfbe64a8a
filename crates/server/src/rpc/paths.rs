//! Methods that change how a host reaches a namespace: ANA states, and who sees it.

use longbus_wire::Address;
use serde_json::{Value, json};

use super::Method::{Call, Change};
use super::{Method, Params};
use crate::current::Current;
use crate::error::Error;
use crate::model::ana::{Ana, State};
use crate::model::{Command, Key, Listener, Model, Object};
use crate::params::address_json;
use crate::server::Server;

pub const SET_ANA_STATE: &str = "nvmf_subsystem_listener_set_ana_state";

pub const METHODS: &[(&str, Method)] = &[
    (SET_ANA_STATE, Call(set_ana_state)),
    ("nvmf_ns_add_host", Change(|current, params| show(current, params, true))),
    ("nvmf_ns_remove_host", Change(|current, params| show(current, params, false))),
];

/// The parameters of [`SET_ANA_STATE`].
pub struct AnaChange {
    nqn: String,
    address: Address,
    /// Without one, it is for all.
    group: Option<u32>,
    state: State,
}

impl AnaChange {
    pub fn read(params: &mut Params) -> Result<Self, Error> {
        let change = Self {
            nqn: params.required("nqn")?,
            address: params.address("listen_address")?,
            group: params.optional("anagrpid")?.filter(|group| *group != 0),
            state: params.required("ana_state")?,
        };
        params.finish().map(|_| change)
    }

    pub fn command(&self, model: &Model) -> Result<Command, Error> {
        model.expect_ana(&self.nqn)?;
        let key = Key::Listener(self.address.clone(), self.nqn.clone());
        let Some(Object::Listener(mut listener)) = model.get(&key).cloned() else {
            return Err(Error::not_found(key));
        };
        match self.group {
            Some(group) => drop(listener.ana.groups.insert(group, self.state)),
            None => listener.ana = Ana { state: self.state, ..Ana::default() },
        }
        Ok(Command::Change(Object::Listener(listener)))
    }
}

/// A listener that asked for port 0 is named by the port that it got.
fn set_ana_state(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let mut change = AnaChange::read(params)?;
    change.address = server.effects().ports.asked(&change.address);
    server.execute(|current| change.command(&current.model))?;
    Ok(true.into())
}

fn show(current: &Current, params: &mut Params, visible: bool) -> Result<Command, Error> {
    let key = Key::Namespace(params.required("nqn")?, params.required("nsid")?);
    let host: String = params.required("host")?;
    let Some(Object::Namespace(mut namespace)) = current.model.get(&key).cloned() else {
        return Err(Error::not_found(key));
    };
    match &mut namespace.hosts {
        Some(hosts) if visible => hosts.insert(host),
        Some(hosts) => hosts.remove(&host),
        None => {
            return Err(Error::invalid(format!(
                "every host sees {key}; add it again with no_auto_visible"
            )));
        }
    };
    Ok(Command::Change(Object::Namespace(namespace)))
}

/// The calls that follow the one which makes `object`.
pub fn calls(object: &Object) -> Vec<(String, Value)> {
    match object {
        Object::Namespace(one) => {
            let params = |host| json!({ "nqn": one.subsystem, "nsid": one.nsid, "host": host });
            let hosts = one.hosts.iter().flatten();
            hosts.map(|host| ("nvmf_ns_add_host".to_owned(), params(host))).collect()
        }
        Object::Listener(Listener { subsystem, address, ana, .. }) => {
            let params = |group, state| {
                json!({
                    "nqn": subsystem,
                    "listen_address": address_json(address),
                    "ana_state": state,
                    "anagrpid": group,
                })
            };
            let groups = ana.groups.iter();
            groups.map(|(group, state)| (SET_ANA_STATE.to_owned(), params(group, state))).collect()
        }
        _ => Vec::new(),
    }
}

/// A listener's state for each group up to the highest in use, if its subsystem reports them.
pub fn ana_states_json(model: &Model, listener: &Listener) -> Option<Value> {
    let Listener { subsystem, ana, .. } = listener;
    model.expect_ana(subsystem).ok()?;
    let used = model.namespaces(subsystem).map(|one| one.ana_group.unwrap_or(one.nsid));
    let highest = used.chain(ana.groups.keys().copied()).max().unwrap_or(1);
    Some((1..=highest).map(|id| json!({ "ana_group": id, "ana_state": ana.of(id) })).collect())
}

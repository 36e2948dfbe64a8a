//! Methods that SPDK does not have.

use std::path::PathBuf;
use std::time::Duration;

use longbus_api::calls::Reopened;
use serde_json::{Value, json};

use super::Method::Call;
use super::{Method, Params};
use crate::change::opening::Acceptance;
use crate::error::Error;
use crate::model::Key;
use crate::server::Server;
use crate::{handover, snapshot};

pub const METHODS: &[(&str, Method)] = &[
    ("longbus_get_status", Call(get_status)),
    ("longbus_get_config", Call(get_config)),
    ("longbus_get_snapshot", Call(get_snapshot)),
    ("longbus_reopen_disk", Call(reopen_disk)),
    ("longbus_upgrade", Call(upgrade)),
];

fn get_status(server: &Server, _: &mut Params) -> Result<Value, Error> {
    let entry = |object: String, key: Key, reason: String| json!({ "object": object, "key": key, "reason": reason });
    let offline =
        server.offline().into_iter().map(|(key, it)| entry(key.to_string(), key, it.to_string()));
    let current = server.current();
    let clashes = current
        .clashes
        .iter()
        .map(|(key, it)| entry(format!("the declared {key}"), key.clone(), it.to_string()));
    let offline = offline.chain(clashes);
    let alarms = current.alarms.iter().map(|(name, alarm)| {
        let key = Key::Disk(name.clone());
        entry(key.to_string(), key, alarm.clone())
    });
    Ok(json!({
        "pid": std::process::id(),
        "version": env!("CARGO_PKG_VERSION"),
        "offline": offline.collect::<Vec<_>>(),
        "alarms": alarms.collect::<Vec<_>>(),
    }))
}

fn get_snapshot(server: &Server, _: &mut Params) -> Result<Value, Error> {
    Ok(json!(snapshot::of(server)))
}

/// What is served, as the text of a configuration file.
fn get_config(server: &Server, _: &mut Params) -> Result<Value, Error> {
    let model = server.current().model.clone();
    crate::config::to_toml(&model).map(Value::String)
}

fn reopen_disk(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let name: String = params.required("name")?;
    let acceptance =
        if params.flag("restored")? { Acceptance::Restored } else { Acceptance::AsNew };
    params.finish()?;
    server.reopen(&name, acceptance)?;
    let disk = server.effects().disks.get(&name)?;
    Ok(json!(Reopened {
        name,
        size_bytes: disk.open.info().size_bytes,
        uuid: disk.definition.uuid
    }))
}

/// If it succeeds, this process ends once it has answered.
fn upgrade(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let binary: PathBuf = params.required("binary")?;
    let timeout = Duration::from_millis(params.optional("timeout_ms")?.unwrap_or(60_000));
    params.finish()?;
    let report = handover::upgrade(server, &binary, timeout).map_err(|error| {
        tracing::error!("not upgraded: {error:#}");
        Error::invalid(format!("not upgraded: {error:#}"))
    })?;
    Ok(json!(report))
}

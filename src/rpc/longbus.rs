//! Methods that SPDK does not have.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::Method::Call;
use super::{Method, Params};
use crate::config::Error;
use crate::monitor::Snapshot;
use crate::serve::{Server, handover};

pub const METHODS: &[(&str, Method)] = &[
    ("longbus_get_status", Call(get_status)),
    ("longbus_get_config", Call(get_config)),
    ("longbus_get_snapshot", Call(get_snapshot)),
    ("longbus_reopen_disk", Call(reopen_disk)),
    ("longbus_upgrade", Call(upgrade)),
];

fn get_status(server: &Server, _: &mut Params) -> Result<Value, Error> {
    let offline = server.offline().into_iter().map(
        |(key, error)| json!({ "object": key.to_string(), "key": key, "reason": error.to_string() }),
    );
    Ok(json!({
        "pid": std::process::id(),
        "version": env!("CARGO_PKG_VERSION"),
        "offline": offline.collect::<Vec<_>>(),
    }))
}

fn get_snapshot(server: &Server, _: &mut Params) -> Result<Value, Error> {
    Ok(json!(Snapshot::of(server)))
}

/// What is served, as the text of a configuration file.
fn get_config(server: &Server, _: &mut Params) -> Result<Value, Error> {
    let model = server.current().model.clone();
    crate::config::file::to_toml(&model).map(Value::String)
}

fn reopen_disk(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let name: String = params.required("name")?;
    params.finish()?;
    server.reopen(&name)?;
    let size_bytes = server.effects.disk_info(&name).map(|info| info.size_bytes);
    Ok(json!({ "name": name, "size_bytes": size_bytes }))
}

/// If it succeeds, this process ends once it has answered.
fn upgrade(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let binary: PathBuf = params.required("binary")?;
    let patience = Duration::from_millis(params.optional("timeout_ms")?.unwrap_or(60_000));
    params.finish()?;
    let report = handover::old::upgrade(server, &binary, patience).map_err(|error| {
        tracing::error!("not upgraded: {error:#}");
        Error::invalid(format!("not upgraded: {error:#}"))
    })?;
    Ok(json!(report))
}

//! SPDK's JSON-RPC, and our additions to it. docs/rpc.md lists the methods and parameters.
//!
//! A method that changes something is a pure function from its parameters to a [`Command`], so the
//! importer runs the same ones on a model with no target behind it.

mod bdev;
mod bdev_views;
mod framework;
mod keyring;
mod longbus;
mod nvmf;
mod nvmf_views;
pub mod paths;
pub mod socket;
mod tuning;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use rustix::io::Errno;
use serde_json::{Value, json};

use crate::current::Current;
use crate::disk::Module;
use crate::error::{Error, ErrorKind};
use crate::model::{Command, Key};
pub use crate::params::Params;
use crate::server::Server;
use crate::value::Settings;

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;

/// Each handler takes all the parameters that it knows, and any that are left are refused.
#[derive(Clone, Copy)]
pub enum Method {
    /// Makes a command. The result is a new disk's name, a new namespace's identifier, or `true`.
    Change(fn(&Current, &mut Params) -> Result<Command, Error>),
    /// Asks the running target. If it has an effect, it calls [`Params::finish`] first.
    Call(fn(&Server, &mut Params) -> Result<Value, Error>),
    /// The same two, for a method that each kind of disk has under its own name.
    ChangeDisk(&'static Module, fn(&Module, &Current, &mut Params) -> Result<Command, Error>),
    CallDisk(&'static Module, fn(&Module, &Server, &mut Params) -> Result<Value, Error>),
    /// Tunes a part of SPDK that has no counterpart here.
    Tuning(fn(&mut Params) -> Result<(), Error>),
}

impl Method {
    /// The command of a method that makes one.
    pub fn command(self, current: &Current, params: &mut Params) -> Option<Result<Command, Error>> {
        match self {
            Self::Change(make) => Some(make(current, params)),
            Self::ChangeDisk(module, make) => Some(make(module, current, params)),
            _ => None,
        }
    }
}

static METHODS: LazyLock<BTreeMap<String, Method>> = LazyLock::new(|| {
    let tables = [
        bdev::METHODS,
        bdev_views::METHODS,
        framework::METHODS,
        keyring::METHODS,
        longbus::METHODS,
        nvmf::METHODS,
        nvmf_views::METHODS,
        paths::METHODS,
        tuning::METHODS,
    ];
    let fixed = tables.into_iter().flatten().map(|&(name, method)| (name.to_owned(), method));
    fixed.chain(bdev::methods_of_kinds()).collect()
});

pub fn method(name: &str) -> Option<Method> {
    METHODS.get(name).copied()
}

/// Answers a request or a batch. Notifications get no answer.
pub fn answer(server: &Server, request: Value) -> Option<Value> {
    match request {
        Value::Array(batch) if !batch.is_empty() => {
            let replies: Vec<_> = batch.into_iter().filter_map(|one| single(server, one)).collect();
            (!replies.is_empty()).then(|| replies.into())
        }
        request => single(server, request),
    }
}

fn single(server: &Server, mut request: Value) -> Option<Value> {
    let id = request.get("id").cloned();
    let invalid =
        |id, cause| Some(failure(id, INVALID_REQUEST, format!("Invalid request: {cause}")));
    let params = request.get_mut("params").map(Value::take).unwrap_or_default();
    if matches!(id, Some(Value::Bool(_) | Value::Array(_) | Value::Object(_))) {
        return invalid(None, "\"id\" must be a number or a string");
    }
    let Some(name) = request["method"].as_str() else {
        return invalid(id, "it must be an object with a \"method\" string");
    };
    if request.get("jsonrpc").is_some_and(|version| version != "2.0") {
        return invalid(id, "\"jsonrpc\" must be \"2.0\"");
    }
    let outcome = match (method(name), params) {
        (None, _) => Err((
            METHOD_NOT_FOUND,
            format!("Method not found: {name:?} is not supported; rpc_get_methods lists what is"),
        )),
        (Some(method), Value::Null) => call(server, name, method, Settings::new()),
        (Some(method), Value::Object(params)) => call(server, name, method, params),
        _ => Err((INVALID_PARAMS, "\"params\" must be an object".to_owned())),
    };
    id.map(|id| match outcome {
        Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
        Err((code, message)) => failure(Some(id), code, message),
    })
}

fn failure(id: Option<Value>, code: i32, message: String) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

fn call(
    server: &Server,
    name: &str,
    method: Method,
    values: Settings,
) -> Result<Value, (i32, String)> {
    let ignored = RefCell::new(Vec::new());
    let params = || Params::new(values.clone());
    let finish = |mut params: Params| params.finish().map(|names| drop(ignored.replace(names)));
    let result = match method {
        Method::Change(_) | Method::ChangeDisk(..) => {
            let key = server.execute(|current| {
                let mut params = params();
                let command = method.command(current, &mut params).expect("it makes one")?;
                finish(params).map(|()| command)
            });
            key.map(|key| match key {
                Key::Disk(disk) if name.ends_with("_create") => json!(disk),
                Key::Namespace(_, nsid) if name.ends_with("_add_ns") => json!(nsid),
                _ => json!(true),
            })
        }
        Method::Call(ask) => {
            let mut params = params();
            ask(server, &mut params).and_then(|result| finish(params).map(|()| result))
        }
        Method::CallDisk(module, ask) => ask(module, server, &mut params()),
        Method::Tuning(check) => check(&mut params()).map(|()| {
            tracing::info!("{name} has no effect here, and was ignored");
            json!(true)
        }),
    };
    let ignored = ignored.take();
    if result.is_ok() && !ignored.is_empty() {
        tracing::info!("{name}: ignored, having no effect here: {}", ignored.join(", "));
    }
    result.map_err(|error| (code(name, error.kind), error.to_string()))
}

/// The code that SPDK gives for this kind of failure of this method.
fn code(method: &str, kind: ErrorKind) -> i32 {
    let errno = |errno: Errno| -errno.raw_os_error();
    let is_bdev = method.starts_with("bdev_");
    match (method, kind) {
        (_, ErrorKind::Unsaved) => INTERNAL_ERROR,
        (_, ErrorKind::Malformed) if is_bdev => INTERNAL_ERROR,
        (_, ErrorKind::Malformed) => INVALID_PARAMS,
        (_, ErrorKind::Exists) if is_bdev => errno(Errno::EXIST),
        (_, ErrorKind::NotFound) if is_bdev => errno(Errno::NODEV),
        (_, ErrorKind::System(cause)) if is_bdev => errno(match cause {
            io::ErrorKind::NotFound => Errno::NOENT,
            io::ErrorKind::PermissionDenied => Errno::ACCESS,
            io::ErrorKind::ResourceBusy => Errno::BUSY,
            io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
            io::ErrorKind::OutOfMemory => Errno::NOMEM,
            io::ErrorKind::InvalidInput => Errno::INVAL,
            _ => Errno::IO,
        }),
        _ if is_bdev => errno(Errno::INVAL),
        ("nvmf_get_subsystems" | "nvmf_get_transports", ErrorKind::NotFound) => errno(Errno::NODEV),
        ("nvmf_create_subsystem" | "nvmf_create_transport", _)
        | ("nvmf_discovery_add_referral" | "nvmf_discovery_remove_referral", _)
        | ("nvmf_subsystem_add_host", ErrorKind::Exists | ErrorKind::Invalid) => INTERNAL_ERROR,
        _ => INVALID_PARAMS,
    }
}

//! The calls in the file, with SPDK's defaults filled in and its other spellings replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::Path;

use longbus_target::MAX_NAMESPACES;
use longbus_wire::Address;
use serde_json::{Value, json};

use crate::error::Error;
use crate::import::Report;
use crate::import::address::{self, Dialect};

/// Names from before SPDK 19.10.
const RENAMED: [(&str, &str); 8] = [
    ("construct_aio_bdev", "bdev_aio_create"),
    ("construct_malloc_bdev", "bdev_malloc_create"),
    ("construct_null_bdev", "bdev_null_create"),
    ("construct_rbd_bdev", "bdev_rbd_create"),
    ("nvmf_subsystem_create", "nvmf_create_subsystem"),
    ("set_bdev_qos_limit", "bdev_set_qos_limit"),
    ("set_nvmf_target_config", "nvmf_set_config"),
    ("set_nvmf_target_max_subsystems", "nvmf_set_max_subsystems"),
];

/// The members of `admin_cmd_passthru`.
const ADMIN_COMMANDS: [&str; 9] = [
    "fw_update",
    "get_log_page",
    "get_set_features",
    "identify_ctrlr",
    "identify_uuid_list",
    "nvme_mi",
    "sanitize",
    "security_send_recv",
    "vendor_specific",
];

const USUAL_NAMESPACES: u64 = 32;

pub struct Call {
    pub method: String,
    /// An object.
    pub params: Value,
}

impl Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.method)?;
        let mut names =
            ["host", "name", "nqn"].into_iter().filter_map(|key| self.params[key].as_str());
        names.try_for_each(|name| write!(f, " of {name:?}"))
    }
}

/// Returns the calls in the order in which to run them.
pub fn read(saved: &Value, report: &mut Report) -> Vec<Call> {
    report.unknown("the top level", &others(saved, &["subsystems"]));
    let mut calls = Vec::new();
    for section in as_list(&saved["subsystems"]) {
        let what = format!("section {}", section["subsystem"]);
        if !section.is_object() {
            report.lose("a section", "it is not a JSON object; save the file again");
        }
        report.unknown(&what, &others(section, &["subsystem", "config"]));
        for entry in as_list(&section["config"]).iter().flat_map(as_list) {
            let call = Call::read(entry, report);
            calls.extend(report.note(format!("an entry of {what}"), call));
        }
    }
    calls.sort_by_key(|call| call.method.contains("nvmf"));
    calls.retain_mut(|call| {
        let completed = call.complete(report);
        report.note(&*call, completed).is_some()
    });
    mark_tls(&mut calls);
    count_namespaces(&mut calls);
    [key_files(&calls), calls].into_iter().flatten().collect()
}

fn as_list(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(all) => all,
        one => std::slice::from_ref(one),
    }
}

fn others(object: &Value, known: &[&str]) -> Vec<String> {
    let keys = object.as_object().into_iter().flat_map(|members| members.keys());
    keys.filter(|key| !known.contains(&key.as_str())).cloned().collect()
}

impl Call {
    fn read(entry: &Value, report: &mut Report) -> Result<Self, Error> {
        let name = entry["method"].as_str().ok_or_else(|| Error::invalid("it has no method"))?;
        let method = RENAMED.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new);
        let mut params = match &entry["params"] {
            Value::Null => json!({}),
            params @ Value::Object(_) => params.clone(),
            _ => return Err(Error::invalid(format!("the params of {name} are not an object"))),
        };
        report.unknown(method, &others(entry, &["method", "params", "jsonrpc", "id"]));
        let mut empty = Vec::new();
        simplify(&mut params, &mut empty);
        if !empty.is_empty() {
            report.skip(method, format!("keys that are null ({})", empty.join(", ")));
        }
        Ok(Self { method: method.to_owned(), params })
    }

    fn complete(&mut self, report: &mut Report) -> Result<(), Error> {
        let what = self.to_string();
        let params = &mut self.params;
        for key in ["listen_address", "address"] {
            if let Some(address) = params.get_mut(key).filter(|it| it.is_object()) {
                respell(&what, address, report)?;
            }
        }
        match &*self.method {
            "nvmf_create_transport" => {
                or_default(params, "max_queue_depth", 128);
                or_default(params, "in_capsule_data_size", 4096);
                if params["max_qpairs_per_ctrlr"].is_null() {
                    or_default(params, "max_io_qpairs_per_ctrlr", 127);
                }
                if params["max_queue_depth"].as_u64().is_some_and(|depth| depth < 32) {
                    params["max_queue_depth"] = json!(32);
                    report.skip(what, "max_queue_depth becomes 32");
                }
            }
            "nvmf_create_subsystem" => {
                or_default(params, "serial_number", "00000000000000000000");
                or_default(params, "model_number", "SPDK bdev Controller");
                if params["max_namespaces"].as_u64() > Some(MAX_NAMESPACES.into()) {
                    params["max_namespaces"] = json!(MAX_NAMESPACES);
                    report.skip(what, format!("max_namespaces becomes {MAX_NAMESPACES}"));
                }
            }
            "nvmf_set_config" => {
                let unknown = others(&params["admin_cmd_passthru"], &ADMIN_COMMANDS);
                report.unknown("admin_cmd_passthru of nvmf_set_config", &unknown);
            }
            "bdev_aio_create" | "bdev_uring_create"
                if params["filename"]
                    .as_str()
                    .is_some_and(|path| Path::new(path).is_relative()) =>
            {
                report.skip(what, "filename is relative, and is taken from the current folder");
            }
            // A saved block size counts metadata that is interleaved.
            "bdev_malloc_create" | "bdev_null_create" => {
                let sizes = params["block_size"].as_u64().zip(params["md_size"].as_u64());
                if let Some(data @ (512 | 4096)) = sizes.and_then(|(all, md)| all.checked_sub(md)) {
                    params["block_size"] = json!(data);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn or_default(params: &mut Value, key: &str, value: impl Into<Value>) {
    if params[key].is_null() {
        params[key] = value.into();
    }
}

/// Makes integers of numbers such as `4.096e3`, as SPDK does, and lists the keys that are null.
fn simplify(value: &mut Value, empty: &mut Vec<String>) {
    match value {
        Value::Number(number) if number.is_f64() => {
            let whole = number.as_f64().and_then(|real| real.to_string().parse::<u64>().ok());
            *value = whole.map_or(value.clone(), Value::from);
        }
        Value::Object(members) => {
            for (key, member) in members {
                empty.extend(member.is_null().then(|| key.clone()));
                simplify(member, empty);
            }
        }
        _ => {}
    }
}

/// Writes an IP address and its port in their usual form.
fn respell(what: &str, address: &mut Value, report: &mut Report) -> Result<(), Error> {
    let transport = address["trtype"].as_str().unwrap_or_default().trim().to_ascii_lowercase();
    if !matches!(&*transport, "tcp" | "rdma") {
        let cause = format!("trtype {transport:?} is not supported; use tcp or rdma");
        return Err(Error::invalid(cause));
    }
    let service = match &address["trsvcid"] {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    let port = match service.parse() {
        Ok(port) => port,
        Err(_) if service.is_empty() => {
            let usual = Address::DEFAULT_PORT;
            report.skip(what, format!("trsvcid is empty, and is taken as {usual}"));
            usual
        }
        Err(_) => {
            return Err(Error::invalid(format!("trsvcid {service:?} is not a port's number")));
        }
    };
    let ip = address["traddr"].as_str().unwrap_or_default();
    let family = address["adrfam"].as_str().filter(|name| *name != "unknown");
    let socket = address::socket(what, ip, port, family, Dialect::Spdk, report)?;
    let text = socket.to_string();
    address["trtype"] = json!(transport);
    address["adrfam"] = json!(if socket.is_ipv4() { "IPv4" } else { "IPv6" });
    address["traddr"] = json!(text.rsplit_once(':').unwrap_or_default().0);
    address["trsvcid"] = json!(port.to_string());
    Ok(())
}

/// A port has TLS if its sockets are of the kind `ssl`, whichever listener or default chose that.
fn mark_tls(calls: &mut [Call]) {
    let chosen = calls.iter().rfind(|call| call.method == "sock_set_default_impl");
    let usual = chosen.map(|call| call.params["impl_name"].clone()).unwrap_or_default();
    let listeners = calls.iter_mut().filter(|call| call.method == "nvmf_subsystem_add_listener");
    let mut listeners: Vec<_> = listeners.map(|call| &mut call.params).collect();
    let has_tls = |params: &Value| {
        let kind = if params["sock_impl"].is_null() { &usual } else { &params["sock_impl"] };
        params["secure_channel"] == true
            || (kind == "ssl" && params["listen_address"]["trtype"] == "tcp")
    };
    let port = |params: &Value| {
        ["trtype", "traddr", "trsvcid"].map(|key| params["listen_address"][key].to_string())
    };
    let secure: BTreeSet<_> =
        listeners.iter().filter(|it| has_tls(it)).map(|it| port(it)).collect();
    for params in listeners.iter_mut().filter(|params| secure.contains(&port(params))) {
        params["secure_channel"] = json!(true);
    }
    // The listeners now say what the default did, which as a call would be refused.
    for call in calls.iter_mut().filter(|call| call.method == "sock_set_default_impl") {
        call.params["impl_name"] = json!("posix");
    }
}

/// A subsystem has room for 32 namespaces by default. Older releases made more as they needed it.
fn count_namespaces(calls: &mut [Call]) {
    let mut needed = BTreeMap::<String, (u64, u64)>::new();
    for Call { method, params } in calls.iter() {
        let (count, highest) = needed.entry(params["nqn"].to_string()).or_default();
        *count += u64::from(method == "nvmf_subsystem_add_ns");
        let ids =
            [&params["namespace"]["nsid"], &params["namespace"]["anagrpid"], &params["anagrpid"]];
        *highest = ids.into_iter().filter_map(Value::as_u64).fold(*highest, u64::max);
    }
    for Call { params, .. } in calls.iter_mut().filter(|it| it.method == "nvmf_create_subsystem") {
        if params["max_namespaces"].is_null() || params["max_namespaces"] == 0 {
            let (count, highest) = needed[&params["nqn"].to_string()];
            let most = count.max(highest).clamp(USUAL_NAMESPACES, MAX_NAMESPACES.into());
            params["max_namespaces"] = json!(most);
        }
    }
}

/// Before it had a keyring, SPDK named a host's TLS key by its path.
fn key_files(calls: &[Call]) -> Vec<Call> {
    let added = calls.iter().filter(|call| call.method == "keyring_file_add_key");
    let added: BTreeSet<_> = added.filter_map(|call| call.params["name"].as_str()).collect();
    let hosts = calls.iter().filter(|call| call.method == "nvmf_subsystem_add_host");
    let paths = hosts.filter_map(|call| call.params["psk"].as_str());
    let paths: BTreeSet<_> =
        paths.filter(|it| it.starts_with('/') && !added.contains(it)).collect();
    let add = |path| Call {
        method: "keyring_file_add_key".to_owned(),
        params: json!({ "name": path, "path": path }),
    };
    paths.into_iter().map(add).collect()
}

//! SPDK's `save_config`: its calls are run on a model with no target behind it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Report, list};
use crate::current::Current;
use crate::error::Error;
use crate::model::{Command, Model, Object};
use crate::rpc::paths::{AnaChange, SET_ANA_STATE};
use crate::rpc::{self, Method, Params};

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

pub fn read(sections: &[Value], report: &mut Report) -> Model {
    let entries = sections.iter().flat_map(|section| list(&section["config"]));
    let calls = entries.flat_map(|entry| match entry {
        Value::Array(batch) => batch.as_slice(),
        call => std::slice::from_ref(call),
    });
    let mut calls: Vec<_> = calls.map(|call| (name(call), &call["params"])).collect();
    calls.sort_by_key(|(name, _)| name.contains("nvmf"));
    let exported = calls.iter().filter_map(|(_, params)| params["namespace"]["bdev_name"].as_str());
    let exported: BTreeSet<_> = exported.collect();
    // The disks of an NVMe controller are named after it: Nvme0n1 and so on.
    let is_exported = |name: &str| {
        let mut longer = exported.range(name..).map_while(|disk| disk.strip_prefix(name));
        longer.any(|rest| rest.is_empty() || rest.starts_with('n'))
    };
    let mut current = Current::default();
    for (name, params) in calls {
        match run(&mut current, name, params) {
            Ok(None) => {}
            Ok(Some(ignored)) => report.skipped.push(format!("{name}: {ignored}")),
            Err(error) if name.contains("nvmf") => report.note(name, Err(error)),
            Err(error)
                if name.contains("bdev") && params["name"].as_str().is_some_and(is_exported) =>
            {
                report.note(format!("{name} of {}", params["name"]), Err(error));
            }
            Err(error) => report.skipped.push(format!("{name}: {error}")),
        }
    }
    let model = current.model;
    for disk in model.disks().filter(|disk| model.namespace_of(&disk.name).is_none()) {
        report.skipped.push(format!("disk {:?}: no namespace serves it", disk.name));
    }
    model
}

fn name(call: &Value) -> &str {
    let name = call["method"].as_str().unwrap_or("an entry without a method");
    RENAMED.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new)
}

/// Returns what it ignored, if anything.
fn run(current: &mut Current, name: &str, params: &Value) -> Result<Option<String>, Error> {
    let mut values = params.as_object().cloned().unwrap_or_default();
    if name == "nvmf_create_subsystem" {
        // Hosts know the subsystem by SPDK's defaults.
        values.entry("serial_number").or_insert(json!("00000000000000000000"));
        values.entry("model_number").or_insert(json!("SPDK bdev Controller"));
    }
    let mut params = Params::new(values);
    match rpc::method(name) {
        Some(method @ (Method::Change(_) | Method::ChangeDisk(..))) => {
            let command = method.command(current, &mut params).expect("it makes one")?;
            let ignored = params.finish()?;
            match command {
                Command::Add(Object::Listener(listener)) => current.model.listen(listener)?,
                command => current.model.apply(command)?,
            }
            Ok((!ignored.is_empty()).then(|| format!("tuning ({})", ignored.join(", "))))
        }
        Some(Method::Tuning(check)) => check(&mut params).map(|()| Some("tuning".to_owned())),
        _ if name == SET_ANA_STATE => {
            let command = AnaChange::read(&mut params)?.command(&current.model)?;
            current.model.apply(command).map(|()| None)
        }
        _ => Err(Error::invalid("Longbus has no counterpart")),
    }
}

//! nvmetcli's file, a picture of Linux's configfs tree. It writes numbers as strings or not.

use std::fmt::Display;
use std::str::FromStr;

use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde_json::Value;
use uuid::Uuid;

use super::{Report, list};
use crate::config::default_disk_name;
use crate::disk::{Disk, Storage};
use crate::error::Error;
use crate::model::ana::{Ana, State};
use crate::model::{Host, Listener, Model, Namespace, Object, Referral, Subsystem};
use crate::params::socket_address;
use crate::value::Hex;

/// Attributes of a namespace that other tools write under their configfs names.
const FLAGS: [&str; 2] = ["buffered_io", "resv_enable"];

pub fn read(saved: &Value, report: &mut Report) -> Model {
    let mut model = Model::default();
    for subsystem in list(&saved["subsystems"]) {
        let nqn = text(&subsystem["nqn"]).unwrap_or_default();
        // Linux always reports ANA. Here that is turned on only where it says something.
        let ana_reporting = list(&saved["ports"]).iter().any(|port| {
            list(&port["subsystems"]).contains(&subsystem["nqn"])
                && ana(port).is_ok_and(|ana| ana.groups.values().any(|it| *it != State::Optimized))
        });
        let added = add_subsystem(&mut model, &nqn, subsystem, ana_reporting, report);
        report.note(format!("subsystem {nqn:?}"), added);
        for host in list(&subsystem["allowed_hosts"]) {
            let added = add_host(&mut model, &nqn, host, &saved["hosts"]);
            report.note(format!("host {host} of {nqn:?}"), added);
        }
        for namespace in list(&subsystem["namespaces"]) {
            let what = format!("namespace {} of {nqn:?}", namespace["nsid"]);
            if text(&namespace["enable"]).is_some() && !is_on(&namespace["enable"]) {
                report.skipped.push(format!("{what}: it is disabled"));
            } else {
                let read = ["nsid", "enable", "device", "ana", "ana_grpid", "resv"];
                skip_others(&what, namespace, &[&read[..], &FLAGS].concat(), report);
                let read = ["path", "uuid", "nguid", "buffered_io"];
                skip_others(&what, &namespace["device"], &read, report);
                report.note(what, add_namespace(&mut model, &nqn, namespace));
            }
        }
    }
    for port in list(&saved["ports"]) {
        let what = format!("port {}", port["portid"]);
        if text(&port["addr"]["trtype"]).is_none_or(|name| name == "loop") {
            report.skipped.push(format!("{what}: it is not on a network"));
            continue;
        }
        skip_others(&what, &port["param"], &["pi_enable"], report);
        report.note(what, add_port(&mut model, port));
    }
    model
}

fn text(value: &Value) -> Option<String> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    (!value.is_null() && !text.is_empty()).then_some(text)
}

fn is_on(value: &Value) -> bool {
    text(value).is_some_and(|text| !matches!(&*text.to_lowercase(), "0" | "false" | "n"))
}

fn parsed<T: FromStr<Err: Display>>(table: &Value, key: &str) -> Result<Option<T>, Error> {
    let value = text(&table[key]).map(|text| text.parse()).transpose();
    value.map_err(|error| Error::invalid(error).at(key))
}

/// Refuses a key that has any value but the `usual` ones.
fn only(table: &Value, key: &str, usual: &[&str]) -> Result<(), Error> {
    match text(&table[key]).filter(|value| !usual.contains(&&*value.to_lowercase())) {
        Some(value) => Err(Error::invalid(format!("{key} = {value:?} is not supported"))),
        None => Ok(()),
    }
}

fn skip_others(what: &str, table: &Value, read: &[&str], report: &mut Report) {
    let keys = table.as_object().into_iter().flat_map(|table| table.keys());
    let others: Vec<_> = keys.map(String::as_str).filter(|key| !read.contains(key)).collect();
    if !others.is_empty() {
        report.skipped.push(format!("{what}: tuning ({})", others.join(", ")));
    }
}

fn add_subsystem(
    model: &mut Model,
    nqn: &str,
    saved: &Value,
    ana_reporting: bool,
    report: &mut Report,
) -> Result<(), Error> {
    let attr = &saved["attr"];
    let read = ["allow_any_host", "serial", "model", "cntlid_min", "cntlid_max", "pi_enable"];
    skip_others(&format!("subsystem {nqn:?}"), attr, &read, report);
    model.add(Object::Subsystem(Subsystem {
        nqn: nqn.to_owned(),
        serial: text(&attr["serial"]),
        model: text(&attr["model"]).or_else(|| Some("Linux".to_owned())),
        allow_any_host: is_on(&attr["allow_any_host"]),
        ana_reporting,
        min_cntlid: parsed(attr, "cntlid_min")?.filter(|id| *id != 1),
        max_cntlid: parsed(attr, "cntlid_max")?.filter(|id| *id != 0xffef),
        ..Subsystem::default()
    }))?;
    if list(&saved["passthru"]).iter().chain([&saved["passthru"]]).any(|it| is_on(&it["enable"])) {
        return Err(Error::invalid("passthru is not supported"));
    }
    only(attr, "pi_enable", &["0"])
}

fn add_host(model: &mut Model, subsystem: &str, name: &Value, hosts: &Value) -> Result<(), Error> {
    let has_key = |table: &Value| text(&table["dhchap_key"]).is_some();
    let keyed = |host: &Value| {
        has_key(host) || host.as_object().is_some_and(|host| host.values().any(has_key))
    };
    if list(hosts).iter().any(|host| host["nqn"] == *name && keyed(host)) {
        return Err(Error::invalid("its dhchap_key is not imported; add the host with a key file"));
    }
    let mut host = Host::default();
    (host.subsystem, host.nqn) = (subsystem.to_owned(), text(name).unwrap_or_default());
    model.add(Object::Host(host))
}

fn add_namespace(model: &mut Model, subsystem: &str, saved: &Value) -> Result<(), Error> {
    let (device, nsid) = (&saved["device"], parsed(saved, "nsid")?.unwrap_or_default());
    let path = text(&device["path"]).ok_or_else(|| Error::invalid("it has no device path"))?;
    // Linux serves a regular file in blocks of its file system's size, up to 4096.
    let block_bytes =
        if path.starts_with("/dev/") && !path.starts_with("/dev/shm/") { 512 } else { 4096 };
    let name = default_disk_name(subsystem, nsid);
    let group = parsed(&saved["ana"], "grpid")?.or(parsed(saved, "ana_grpid")?).unwrap_or(1);
    let reservations = [&saved["resv"]["enable"], &saved["resv_enable"]];
    let namespace = Namespace {
        disable_reservations: reservations.iter().any(|it| text(it).is_some() && !is_on(it)),
        hide_protection: false,
        subsystem: subsystem.to_owned(),
        nsid,
        disk: name.clone(),
        uuid: parsed(device, "uuid")?.filter(|uuid: &Uuid| !uuid.is_nil()),
        nguid: parsed(device, "nguid")?.and_then(Hex::nonzero),
        ana_group: model.expect_ana(subsystem).is_ok().then_some(group),
        ..Namespace::default()
    };
    // Linux keeps no cache of its own unless told to, and a disk that machines share needs that.
    let direct = !is_on(&saved["buffered_io"]) && !is_on(&device["buffered_io"]);
    let storage = Storage::File(crate::disk::file::File {
        cached: !direct,
        ..crate::disk::file::File::new(path)
    });
    model.add(Object::Disk(Disk { block_bytes: Some(block_bytes), ..Disk::new(name, storage) }))?;
    model.add(Object::Namespace(namespace))
}

fn address(addr: &Value) -> Result<Address, Error> {
    only(addr, "trtype", &["tcp", "rdma"])?;
    only(addr, "treq", &["not specified", "not required"])?;
    only(addr, "tsas", &["none", "connected", "reserved"])?;
    let field = |key: &str| text(&addr[key]).unwrap_or_default();
    Ok(Address::new(&field("trtype"), socket_address(&field("traddr"), &field("trsvcid"))?))
}

/// On Linux, a group that a port does not list is inaccessible there, but for the first.
fn ana(port: &Value) -> Result<Ana, Error> {
    let mut ana = Ana { state: State::Inaccessible, groups: [(1, State::Optimized)].into() };
    for group in list(&port["ana_groups"]) {
        let state =
            serde_json::from_value(group["ana"]["state"].clone()).map_err(Error::invalid)?;
        ana.groups.insert(parsed(group, "grpid")?.unwrap_or(1), state);
    }
    Ok(ana)
}

fn add_port(model: &mut Model, port: &Value) -> Result<(), Error> {
    let at = address(&port["addr"])?;
    only(&port["param"], "pi_enable", &["0"])?;
    let states = ana(port).map_err(|error| error.at("ANA"))?;
    for nqn in list(&port["subsystems"]).iter().filter_map(text) {
        let ana = model.expect_ana(&nqn).map(|()| states.clone()).unwrap_or_default();
        model.listen(Listener { ana, ..Listener::new(&nqn, at.clone()) })?;
    }
    for saved in list(&port["referrals"]).iter().filter(|one| is_on(&one["enable"])) {
        let (address, nqn) = (address(&saved["addr"])?, DISCOVERY_NQN.to_owned());
        let referral = Object::Referral(Referral { address, nqn });
        if model.get(&referral.key()).is_none() {
            model.add(referral)?;
        }
    }
    Ok(())
}

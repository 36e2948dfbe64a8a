//! Methods that change transports, subsystems and discovery.

use std::path::{self, PathBuf};

use longbus_wire::fabrics::DISCOVERY_NQN;
use serde_json::Value;
use uuid::Uuid;

use super::Method::{Call, Change};
use super::{Method, Params, keyring};
use crate::current::Current;
use crate::error::Error;
use crate::model::{
    Command, Host, Key, Listener, Namespace, Object, Referral, Subsystem, Transport,
};
use crate::server::Server;
use crate::value::Hex;
use crate::value::Settings;

pub const METHODS: &[(&str, Method)] = &[
    ("nvmf_create_transport", Change(create_transport)),
    ("nvmf_create_subsystem", Change(create_subsystem)),
    (
        "nvmf_delete_subsystem",
        Change(|_, p| Ok(Command::Remove(Key::Subsystem(p.required("nqn")?)))),
    ),
    ("nvmf_subsystem_allow_any_host", Change(allow_any_host)),
    ("nvmf_subsystem_add_ns", Change(add_namespace)),
    ("nvmf_subsystem_remove_ns", Change(remove_namespace)),
    ("nvmf_subsystem_add_listener", Change(add_listener)),
    ("nvmf_subsystem_remove_listener", Call(remove_listener)),
    ("nvmf_subsystem_add_host", Change(add_host)),
    ("nvmf_subsystem_remove_host", Change(remove_host)),
    ("nvmf_discovery_add_referral", Change(|_, p| referral(p).map(Command::Add))),
    ("nvmf_discovery_remove_referral", Change(|_, p| Ok(Command::Remove(referral(p)?.key())))),
    ("nvmf_publish_mdns_prr", Change(|_, _| Ok(Command::Add(Object::Mdns)))),
    ("nvmf_stop_mdns_prr", Change(|_, _| Ok(Command::Remove(Key::Mdns)))),
];

/// Each transport parameter that has an effect: its transport, SPDK's name for it, and ours.
pub const TRANSPORT_SETTINGS: &[(&str, &str, &str)] = &[
    ("rdma", "max_queue_depth", "queue_depth"),
    ("rdma", "max_io_qpairs_per_ctrlr", "io_queues"),
    ("rdma", "in_capsule_data_size", "in_capsule_bytes"),
    ("rdma", "max_srq_depth", "shared_receives"),
    ("rdma", "provider", "provider"),
    ("tcp", "max_queue_depth", "queue_depth"),
    ("tcp", "max_io_qpairs_per_ctrlr", "io_queues"),
    ("tcp", "in_capsule_data_size", "in_capsule_bytes"),
    ("tcp", "c2h_success", "success_flag"),
];

/// Those of the above that the transport does not have are tuning too.
const TRANSPORT_TUNING: &[&str] = &[
    "abort_timeout_sec",
    "acceptor_backlog",
    "acceptor_poll_rate",
    "ack_timeout",
    "buf_cache_size",
    "c2h_success",
    "control_msg_num",
    "data_wr_pool_size",
    "disable_adaptive_irq",
    "disable_command_passthru",
    "disable_mappable_bar0",
    "disable_shadow_doorbells",
    "io_unit_size",
    "iobuf_large_cache_size",
    "iobuf_small_cache_size",
    "kas",
    "max_aq_depth",
    "max_io_size",
    "max_srq_depth",
    "min_kato",
    "no_srq",
    "no_wr_batching",
    "num_cqe",
    "num_shared_buffers",
    "sock_priority",
    "zcopy",
];

fn create_transport(_: &Current, params: &mut Params) -> Result<Command, Error> {
    let name = params.required::<String>("trtype")?.to_ascii_lowercase();
    let mut settings = Settings::new();
    // Older releases counted the admin queue too.
    if let Some(all) = params.optional::<u32>("max_qpairs_per_ctrlr")? {
        settings.insert("io_queues".into(), all.saturating_sub(1).into());
    }
    for (_, theirs, ours) in TRANSPORT_SETTINGS.iter().filter(|(transport, ..)| *transport == name)
    {
        settings.extend(params.optional(theirs)?.map(|value| ((*ours).to_owned(), value)));
    }
    params.unsupported(&["masked_oncs", "masked_fuses"])?;
    params.tuning(TRANSPORT_TUNING);
    let hide_protection = params.flag("dif_insert_or_strip")?;
    Ok(Command::Add(Object::Transport(Transport { name, settings, hide_protection })))
}

fn create_subsystem(_: &Current, params: &mut Params) -> Result<Command, Error> {
    params.unsupported(&["passthrough", "enable_nssr"])?;
    params.tuning(&["dmrsl", "wzsl", "max_discard_size_kib", "max_write_zeroes_size_kib"]);
    Ok(Command::Add(Object::Subsystem(Subsystem {
        nqn: params.required("nqn")?,
        serial: params.optional("serial_number")?,
        model: params.optional("model_number")?,
        allow_any_host: params.flag("allow_any_host")?,
        max_namespaces: params.optional("max_namespaces")?.filter(|most| *most != 0),
        ana_reporting: params.flag("ana_reporting")?,
        disable_fused: params.flag("disable_fused")?,
        min_cntlid: params.optional("min_cntlid")?,
        max_cntlid: params.optional("max_cntlid")?,
        firmware: params.optional("firmware")?,
        ieee_oui: params.optional("ieee_oui")?,
        vendor_id: params.optional("vendor_id")?,
        subsystem_vendor_id: params.optional("subsystem_vendor_id")?,
        max_io_queues: params.optional("max_io_queues")?,
    })))
}

fn allow_any_host(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let old = current.model.subsystem(&params.required::<String>("nqn")?)?.clone();
    let allow_any_host = params.required("allow_any_host")?;
    Ok(Command::Change(Object::Subsystem(Subsystem { allow_any_host, ..old })))
}

fn add_namespace(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let subsystem: String = params.required("nqn")?;
    params.object("namespace", |params| {
        let disk = current.model.disk_or_alias(&params.required::<String>("bdev_name")?)?;
        let is_free = |nsid: &u32| current.is_free(&Key::Namespace(subsystem.clone(), *nsid));
        let nsid = params.optional("nsid")?.filter(|nsid| *nsid != 0);
        let uuid = params.optional("uuid")?.filter(|uuid: &Uuid| !uuid.is_nil());
        // SPDK takes zeros for "not given".
        let nguid =
            match params.optional::<String>("nguid")?.map(|text| (text.parse::<Hex<16>>(), text)) {
                Some((Ok(id), text)) => {
                    id.nonzero().or(text.eq_ignore_ascii_case("none").then_some(id))
                }
                Some((Err(cause), _)) => return Err(Error::invalid(cause).at("nguid")),
                None => None,
            };
        let file = params.optional::<PathBuf>("ptpl_file")?.map(path::absolute).transpose();
        Ok(Command::Add(Object::Namespace(Namespace {
            nsid: nsid.or_else(|| (1..).find(is_free)).unwrap_or_default(),
            subsystem: subsystem.clone(),
            disk: disk.name.clone(),
            uuid: uuid.or(disk.uuid),
            nguid,
            eui64: params.optional("eui64")?.and_then(Hex::nonzero),
            hide_protection: params.flag("hide_metadata")?
                || current.model.transports().any(|it| it.hide_protection),
            ana_group: params.optional("anagrpid")?.filter(|group| *group != 0),
            hosts: params.flag("no_auto_visible")?.then(Default::default),
            disable_reservations: params.flag("disable_reservations")?,
            reservation_file: file.map_err(|error| Error::invalid(error).at("ptpl_file"))?,
        })))
    })
}

fn remove_namespace(_: &Current, params: &mut Params) -> Result<Command, Error> {
    Ok(Command::Remove(Key::Namespace(params.required("nqn")?, params.required("nsid")?)))
}

fn add_listener(_: &Current, params: &mut Params) -> Result<Command, Error> {
    let nqn: String = params.required("nqn")?;
    let tls = match params.optional::<String>("sock_impl")?.as_deref() {
        Some("ssl") => params.flag("secure_channel").map(|_| true)?,
        None | Some("posix" | "uring") => params.flag("secure_channel")?,
        Some(other) => {
            return Err(Error::invalid(format!(
                "sock_impl {other:?} is not supported; leave it out"
            )));
        }
    };
    params.tuning(&["numa_id"]);
    let mut listener = Listener::new(&nqn, params.address("listen_address")?);
    listener.settings.extend(tls.then(|| ("tls".to_owned(), true.into())));
    listener.ana.state = params.optional("ana_state")?.unwrap_or_default();
    Ok(Command::Add(Object::Listener(listener)))
}

/// A listener that asked for port 0 is named by the port that it got.
fn remove_listener(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let (nqn, address): (String, _) = (params.required("nqn")?, params.address("listen_address")?);
    params.finish()?;
    let asked = server.effects().ports.asked(&address);
    server.execute(|_| Ok(Command::Remove(Key::Listener(asked.clone(), nqn.clone()))))?;
    Ok(true.into())
}

fn add_host(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let keys = keyring::key_files(&current.model, params)?;
    let host = Host { subsystem: params.required("nqn")?, nqn: params.required("host")?, keys };
    Ok(Command::Add(Object::Host(host)))
}

fn remove_host(_: &Current, params: &mut Params) -> Result<Command, Error> {
    params.tuning(&["timeout_ms"]);
    Ok(Command::Remove(Key::Host(params.required("nqn")?, params.required("host")?)))
}

fn referral(params: &mut Params) -> Result<Object, Error> {
    params.unsupported(&["secure_channel"])?;
    let nqn = params.optional("subnqn")?.unwrap_or_else(|| DISCOVERY_NQN.to_owned());
    Ok(Object::Referral(Referral { address: params.address("address")?, nqn }))
}

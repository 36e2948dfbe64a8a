//! Methods that make, change and delete disks.

use std::path::{self, PathBuf};

use serde_json::{Value, json};
use uuid::Uuid;

use super::Method::{Call, Change};
use super::{Method, Params};
use crate::config::{Command, Disk, Error, Key, Object, Protection, Storage};
use crate::serve::{Current, Server};

pub const MIB: u64 = 1 << 20;

pub const METHODS: &[(&str, Method)] = &[
    ("bdev_malloc_create", Change(create_malloc)),
    ("bdev_malloc_delete", Change(|current, params| delete(current, params, "malloc"))),
    ("bdev_null_create", Change(create_null)),
    ("bdev_null_delete", Change(|current, params| delete(current, params, "null"))),
    ("bdev_null_resize", Change(resize_null)),
    ("bdev_aio_create", Change(|_, params| create_file(params, false))),
    ("bdev_aio_delete", Change(|current, params| delete(current, params, "aio"))),
    ("bdev_aio_rescan", Call(|server, params| rescan(server, params, "aio"))),
    ("bdev_uring_create", Change(|_, params| create_file(params, true))),
    ("bdev_uring_delete", Change(|current, params| delete(current, params, "uring"))),
    ("bdev_uring_rescan", Call(|server, params| rescan(server, params, "uring"))),
    ("bdev_set_qos_limit", Change(set_limits)),
];

/// The word for a kind of disk in the names of methods.
pub fn module(storage: &Storage) -> &'static str {
    match storage {
        Storage::Memory(_) => "malloc",
        Storage::Null(_) => "null",
        Storage::Rbd(_) => "rbd",
        Storage::File { uring: false, .. } => "aio",
        Storage::File { uring: true, .. } => "uring",
    }
}

fn create_malloc(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let mut names = (0..).map(|number| format!("Malloc{number}"));
    let name = params.optional("name")?;
    let name = name.or_else(|| names.find(|name| current.is_free(&Key::Disk(name.clone()))));
    create_sized(params, name.unwrap_or_default(), Storage::Memory)
}

fn create_null(_: &Current, params: &mut Params) -> Result<Command, Error> {
    let name = params.required("name")?;
    create_sized(params, name, Storage::Null)
}

fn create_sized(
    params: &mut Params,
    name: String,
    storage: fn(u64) -> Storage,
) -> Result<Command, Error> {
    let block_bytes: u32 = params.required("block_size")?;
    let size_bytes = product(params.required("num_blocks")?, block_bytes.into())?;
    params.tuning(&[
        "numa_id",
        "optimal_io_boundary",
        "optimal_write_size",
        "physical_block_size",
        "preferred_unmap_alignment",
        "preferred_unmap_granularity",
        "preferred_write_alignment",
        "preferred_write_granularity",
    ]);
    create(params, Disk { block_bytes, ..Disk::new(name, storage(size_bytes)) })
}

fn create_file(params: &mut Params, uring: bool) -> Result<Command, Error> {
    let path = path::absolute(params.required::<PathBuf>("filename")?);
    let path = path.map_err(|error| Error::invalid(error).at("filename"))?;
    let (read_only, direct) = (params.flag("readonly")?, params.flag("direct")?);
    let block_bytes = params.optional("block_size")?.filter(|bytes| *bytes != 0).unwrap_or(512);
    params.tuning(&["fallocate", "nowait"]);
    let storage = Storage::File { path, read_only, direct, uring };
    let name = params.required("name")?;
    create(params, Disk { block_bytes, ..Disk::new(name, storage) })
}

pub fn create(params: &mut Params, disk: Disk) -> Result<Command, Error> {
    let uuid = params.optional("uuid")?.filter(|uuid: &Uuid| !uuid.is_nil());
    let (protection, passthrough) = (protection(params)?, params.optional("passthrough")?);
    Ok(Command::Add(Object::Disk(Disk { uuid, protection, passthrough, ..disk })))
}

fn protection(params: &mut Params) -> Result<Option<Protection>, Error> {
    let kind = params.optional("dif_type")?.filter(|kind| *kind != 0);
    let Some(kind) = kind else {
        params.tuning(&["md_interleave"]);
        return params
            .unsupported(&["md_size", "dif_is_head_of_md", "dif_pi_format"])
            .map(|()| None);
    };
    // The information is all of the metadata, so it is at the head as much as at the tail.
    params.flag("dif_is_head_of_md")?;
    params.only("md_interleave", |interleaved| interleaved == true)?;
    match (
        params.optional::<u32>("dif_pi_format")?.unwrap_or(0),
        params.required::<u32>("md_size")?,
    ) {
        (0, 8) => Ok(Some(Protection { kind, guard_bits: 16 })),
        (2, 16) => Ok(Some(Protection { kind, guard_bits: 64 })),
        (format, size) => Err(Error::invalid(format!(
            "dif_pi_format {format} with md_size {size} is not supported; use 0 with 8, or 2 with 16"
        ))),
    }
}

/// Adds a disk's protection information and passthrough to its parameters or description.
pub fn describe_integrity(disk: &Disk, object: &mut Value) {
    if let Some(protection) = disk.protection {
        object["md_size"] = json!(protection.bytes());
        object["md_interleave"] = json!(true);
        object["dif_type"] = json!(protection.kind);
        object["dif_is_head_of_md"] = json!(false);
        object["dif_pi_format"] = json!(if protection.guard_bits == 64 { 2 } else { 0 });
    }
    if let Some(allowed) = &disk.passthrough {
        object["passthrough"] = json!(allowed);
    }
}

pub fn product(count: u64, unit: u64) -> Result<u64, Error> {
    let large = || Error::invalid(format!("{count} times {unit} bytes is too large"));
    count.checked_mul(unit).ok_or_else(large)
}

/// The disk that the call names, which must be of the method's kind.
pub fn named(current: &Current, params: &mut Params, kind: &str) -> Result<Disk, Error> {
    let disk = current.model.disk(&params.required::<String>("name")?)?;
    match module(&disk.storage) {
        actual if actual == kind => Ok(disk.clone()),
        actual => Err(Error::not_found(format!(
            "{kind} disk {:?}; use the bdev_{actual}_ method for it",
            disk.name
        ))),
    }
}

pub fn delete(current: &Current, params: &mut Params, kind: &str) -> Result<Command, Error> {
    Ok(Command::Remove(Key::Disk(named(current, params, kind)?.name)))
}

fn resize_null(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let old = named(current, params, "null")?;
    let storage = Storage::Null(product(params.required("new_size")?, MIB)?);
    let new = Disk { storage, ..old.clone() };
    if !old.is_same_disk(&new) {
        return Err(Error::invalid(format!(
            "{:?} is {}, and can only grow",
            old.name, old.storage
        )));
    }
    Ok(Command::Change(Object::Disk(new)))
}

fn rescan(server: &Server, params: &mut Params, kind: &str) -> Result<Value, Error> {
    let disk = named(&server.current(), params, kind)?;
    params.finish()?;
    server.rescan(&disk.name).map(|()| json!(true))
}

fn set_limits(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let mut disk = current.model.disk(&params.required::<String>("name")?)?.clone();
    let limits = &mut disk.limits;
    for (name, limit, unit) in [
        ("rw_ios_per_sec", &mut limits.commands, 1),
        ("rw_mbytes_per_sec", &mut limits.bytes, MIB),
        ("r_mbytes_per_sec", &mut limits.read_bytes, MIB),
        ("w_mbytes_per_sec", &mut limits.write_bytes, MIB),
    ] {
        if let Some(amount) = params.optional(name)? {
            *limit = product(amount, unit)?;
        }
    }
    Ok(Command::Change(Object::Disk(disk)))
}

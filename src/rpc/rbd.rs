//! Methods for disks in Ceph.

use std::path;

use serde_json::{Value, json};

use super::Method::{Call, Change};
use super::bdev::{MIB, create, delete, named, product};
use super::{Method, Params};
use crate::config::{CephSettings, Command, Disk, Error, Key, Rbd, Storage};
use crate::serve::{Current, Server};

pub const METHODS: &[(&str, Method)] = &[
    ("bdev_rbd_create", Change(create_rbd)),
    ("bdev_rbd_delete", Change(|current, params| delete(current, params, "rbd"))),
    ("bdev_rbd_resize", Call(resize)),
];

fn create_rbd(current: &Current, params: &mut Params) -> Result<Command, Error> {
    let mut names = (0..).map(|number| format!("Ceph{number}"));
    let name = params.optional("name")?;
    let name = name.or_else(|| names.find(|name| current.is_free(&Key::Disk(name.clone()))));
    let pool: String = params.required("pool_name")?;
    let mut rbd = Rbd::named(&format!("{pool}/{}", params.required::<String>("rbd_name")?))?;
    // A value of the wrong type would be quoted in the error, and this one may hold a key.
    let config: Option<Value> = params.optional("config")?;
    let mut settings: CephSettings = serde_json::from_value(config.unwrap_or(json!({})))
        .map_err(|_| Error::invalid("config must be an object whose values are strings"))?;
    settings.extend(params.optional("user_id")?.map(|user| ("user".to_owned(), user)));
    rbd.configure(settings, |path| path::absolute(path).map_err(Error::invalid))?;
    rbd.read_only = params.flag("read_only")?;
    params.unsupported(&["cluster_name"])?;
    let block_bytes = params.required("block_size")?;
    create(params, Disk { block_bytes, ..Disk::new(name.unwrap_or_default(), Storage::Rbd(rbd)) })
}

fn resize(server: &Server, params: &mut Params) -> Result<Value, Error> {
    let disk = named(&server.current(), params, "rbd")?;
    let size_bytes = product(params.required("new_size")?, MIB)?;
    params.finish()?;
    server.effects.grow(&disk.name, size_bytes).map(|()| json!(true))
}

/// Adds the parameters that say where the image is.
pub fn describe(Rbd { image, read_only, ceph }: &Rbd, object: &mut Value) {
    let (whole, mut config) = (image.to_string(), ceph.clone());
    object["pool_name"] = json!(image.pool);
    object["rbd_name"] = json!(whole.split_once('/').unwrap_or_default().1);
    if let Some(user) = config.remove("user") {
        object["user_id"] = json!(user);
    }
    if !config.is_empty() {
        object["config"] = json!(config);
    }
    if *read_only {
        object["read_only"] = json!(true);
    }
}

//! What the command line declares.

use std::path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use longbus_wire::fabrics::DISCOVERY_NQN;
use uuid::Uuid;

use super::{Args, effects};
use crate::config::file::DEFAULT_LISTEN;
use crate::config::{CephSettings, Error, Settings, Transport};
use crate::config::{Disk, Host, Listener, Model, Namespace, Object, Storage, Subsystem};
use crate::size;

const DEFAULT_EXPORT: &str = "mem:1G";

/// The objects of the flags, in the order in which they can be added to a model.
pub struct Flags {
    /// The subsystem of the exports, if there is one.
    pub nqn: Option<String>,
    pub objects: Vec<Object>,
}

impl Flags {
    /// `saved` lends its identifiers, so that a default name outlasts a restart.
    pub fn read(args: &Args, saved: &Model) -> Result<Self> {
        let mut exports: Vec<_> = args.exports.iter().map(String::as_str).collect();
        if exports.is_empty() && args.config.is_none() && args.state_dir.is_none() {
            exports.push(DEFAULT_EXPORT);
        }
        let disk = |(number, text)| {
            export(format!("export{number}"), text).with_context(|| format!("export {text:?}"))
        };
        let mut disks = (1..).zip(exports).map(disk).collect::<Result<Vec<_>>>()?;
        let nqn = match (&args.nqn, disks.first_mut()) {
            (None, Some(first)) => Some(default_nqn(first, saved)?),
            (nqn, _) => nqn.clone(),
        };
        let mut listen: Vec<_> = args.listen.iter().map(String::as_str).collect();
        let mut objects = Vec::from_iter(args.mdns.then_some(Object::Mdns));
        if let Some(provider) = &args.rdma_provider {
            let settings = Settings::from_iter([("provider".into(), provider.as_str().into())]);
            objects.push(Object::Transport(Transport {
                name: "rdma".into(),
                settings,
                hide_protection: false,
            }));
        }
        if let Some(nqn) = &nqn {
            objects.extend(subsystem(nqn, &args.allow_host, disks));
            listen.extend(listen.is_empty().then_some(DEFAULT_LISTEN));
        } else {
            ensure!(
                args.allow_host.is_empty(),
                "--allow-host needs an EXPORT or --nqn to apply to"
            );
        }
        for url in listen {
            let listener = Listener::new(nqn.as_deref().unwrap_or(DISCOVERY_NQN), url.parse()?);
            objects.push(Object::Listener(listener));
        }
        Ok(Self { nqn, objects })
    }

    pub fn add_to(&self, mut model: Model) -> Result<Model> {
        for object in self.objects.iter().cloned() {
            match object {
                Object::Listener(listener) => model.listen(listener)?,
                Object::Mdns if model.get(&object.key()).is_some() => {}
                object => model.add(object)?,
            }
        }
        Ok(model)
    }
}

fn subsystem(nqn: &str, hosts: &[String], disks: Vec<Disk>) -> Vec<Object> {
    let (nqn, allow_any_host) = (|| nqn.to_owned(), hosts.is_empty());
    let ana_reporting = disks.iter().any(|disk| disk.storage.rbd().is_some());
    let subsystem = Subsystem { nqn: nqn(), allow_any_host, ana_reporting, ..Subsystem::default() };
    let mut objects = vec![Object::Subsystem(subsystem)];
    objects.extend(
        hosts.iter().map(|host| {
            Object::Host(Host { subsystem: nqn(), nqn: host.clone(), ..Host::default() })
        }),
    );
    for (nsid, disk) in (1..).zip(disks) {
        let (name, uuid) = (disk.name.clone(), disk.uuid);
        let namespace =
            Namespace { subsystem: nqn(), nsid, disk: name, uuid, ..Default::default() };
        objects.extend([Object::Disk(disk), Object::Namespace(namespace)]);
    }
    objects
}

/// A name that lasts as long as the disk's UUID, and that no other server has.
fn default_nqn(disk: &mut Disk, saved: &Model) -> Result<String> {
    let earlier = saved.disk(&disk.name).ok().filter(|old| old.is_same_disk(disk));
    let uuid = match disk.uuid.or(earlier.and_then(|old| old.uuid)) {
        Some(uuid) => uuid,
        None => effects::open(disk)?.info().uuid,
    };
    disk.uuid = Some(uuid);
    Ok(format!("nqn.2014-08.org.nvmexpress:uuid:{}", Uuid::new_v5(&uuid, b"subsystem")))
}

fn export(name: String, text: &str) -> Result<Disk> {
    let mut parts = text.split(',');
    let mut disk = Disk::new(name, parts.next().unwrap_or_default().parse()?);
    let (mut read_only, mut direct, mut ceph) = (false, false, CephSettings::new());
    for given in parts.map(str::trim) {
        let option = given.to_ascii_lowercase();
        match option.split_once('=') {
            None if option == "ro" => read_only = true,
            None if option == "direct" => direct = true,
            Some(("block", value)) => {
                disk.block_bytes = match size::parse(value) {
                    Ok(512) => 512,
                    Ok(4096) => 4096,
                    _ => bail!("{value:?} is not a block size; use 512 or 4096"),
                };
            }
            Some(("uuid", value)) => {
                let bad = |_| anyhow!("{value:?} is not a UUID; `uuidgen` makes one");
                disk.uuid = Some(value.parse().map_err(bad)?);
            }
            Some((name @ ("user" | "keyring" | "conf"), _)) => {
                ceph.insert(name.to_owned(), given[name.len() + 1..].to_owned());
            }
            _ => bail!(
                "{option:?} is not an option; use uuid=U, block=512|4096, ro or direct, or for Ceph \
                 user=NAME, keyring=FILE or conf=FILE"
            ),
        }
    }
    disk.storage = disk.storage.with_access(read_only, direct)?;
    disk.storage =
        disk.storage.with_ceph(ceph, |path| path::absolute(path).map_err(Error::invalid))?;
    if let Storage::File { path, .. } = &mut disk.storage {
        *path = path::absolute(&path)?;
    }
    Ok(disk)
}

//! The TOML file. `tables` is its layout, and `write` turns a model back into it.

mod tables;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{self, Path, PathBuf};

use longbus_target::Options;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde_json::Value;
use toml::Spanned;

pub use self::tables::TargetTable;
use self::tables::{File, HostTable, Listen, NamespaceTable, SubsystemTable};
pub use self::write::to_toml;
use super::ana::Ana;
use super::keys::{KeyFile, KeyFiles};
use super::value::{Short, Size, read_text};
use super::{Disk, Error, Host, Limits, Listener, Model, Namespace, Object};
use super::{Settings, Storage, Subsystem, Transport};
use crate::size;

pub const DEFAULT_LISTEN: &str = "tcp://127.0.0.1:4420";

#[derive(Default)]
pub struct Loaded {
    pub model: Model,
    pub target: TargetTable,
    pub warnings: Vec<String>,
    /// It has not even a comment, as after a save that failed or is under way.
    pub is_blank: bool,
    /// Each file or device, with the place that names it.
    pub files: BTreeMap<PathBuf, String>,
    /// The keys of each host, with its place.
    keys: Vec<(KeyFiles, String)>,
}

/// Reads and checks a file, and its keys. An error starts with the file's name and the line.
pub fn load(path: &Path) -> Result<Loaded, Error> {
    let loaded = parse(&read_text(path)?, path)?;
    for (keys, place) in &loaded.keys {
        keys.read().map_err(|error| error.at(place))?;
    }
    Ok(loaded)
}

pub fn parse(text: &str, path: &Path) -> Result<Loaded, Error> {
    let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
    let mut reader =
        Reader { path, line_ends, loaded: Loaded::default(), written: BTreeSet::new() };
    let file = toml::from_str(text).map_err(|error: toml::de::Error| {
        let cause: String = error.message().chars().take(1000).collect();
        let cause = cause.replace(char::is_control, " ");
        let remedy = match cause.contains("expected") || cause.contains(';') {
            true => "",
            false => "; correct that line (docs/configuration.md has every key)",
        };
        Error::invalid(format!("{cause}{remedy}")).at(reader.place(&error.span().unwrap_or(0..0)))
    })?;
    reader.file(file)?;
    let is_blank = text.trim().is_empty();
    reader.loaded.warnings.extend(is_blank.then(|| format!("{} is empty", path.display())));
    Ok(Loaded { is_blank, ..reader.loaded })
}

struct Reader<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
    loaded: Loaded,
    /// Files that are served for writing.
    written: BTreeSet<PathBuf>,
}

impl Reader<'_> {
    fn place(&self, span: &Range<usize>) -> String {
        let line = self.line_ends.partition_point(|end| *end < span.start) + 1;
        format!("{}:{line}", self.path.display())
    }

    /// A relative path starts at the file's folder.
    fn beside(&self, path: &Path) -> Result<PathBuf, Error> {
        path::absolute(self.path.parent().unwrap_or(self.path).join(path)).map_err(Error::invalid)
    }

    /// Reads one value, and blames its line for any error.
    fn within<T>(
        &mut self,
        value: Spanned<T>,
        read: impl FnOnce(&mut Self, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let span = value.span();
        read(self, value.into_inner()).map_err(|error| error.at(self.place(&span)))
    }

    fn add(&mut self, object: Object) -> Result<(), Error> {
        self.loaded.model.add(object)
    }

    fn file(&mut self, file: File) -> Result<(), Error> {
        if let Some(target) = file.target {
            self.within(target, |this, target| {
                Options::check(&target.options()?)?;
                this.loaded.target = target;
                Ok(())
            })?;
        }
        if let Some(dhchap) = file.dhchap {
            self.within(dhchap, |this, mut dhchap| {
                let names = dhchap.hashes.iter_mut().chain(&mut dhchap.groups);
                names.for_each(|name| name.make_ascii_lowercase());
                this.add(Object::Dhchap(dhchap))
            })?;
        }
        for (name, settings) in file.transport {
            self.within(settings, |this, settings| {
                let (name, settings) = (name.to_ascii_lowercase(), normalised(settings)?);
                this.add(Object::Transport(Transport { name, settings, hide_protection: false }))
            })?;
        }
        self.listeners(DISCOVERY_NQN, file.discovery.listen)?;
        if file.discovery.mdns {
            self.add(Object::Mdns)?;
        }
        for referral in file.referral {
            self.within(referral, |this, referral| this.add(Object::Referral(referral)))?;
        }
        let default = DEFAULT_LISTEN.parse().map_err(Error::invalid)?;
        let listen = file.listen.unwrap_or_else(|| vec![Spanned::new(0..0, Short(default))]);
        file.subsystem.into_iter().try_for_each(|table| self.subsystem(table, &listen))
    }

    fn listeners(&mut self, nqn: &str, list: Vec<Spanned<Short<Listen>>>) -> Result<(), Error> {
        list.into_iter().try_for_each(|listen| {
            self.within(
                listen,
                |this, Short(Listen { address, ana_state, ana_groups, settings })| {
                    let (settings, ana) =
                        (normalised(settings)?, Ana { state: ana_state, groups: ana_groups });
                    this.loaded.model.listen(Listener {
                        settings,
                        ana,
                        ..Listener::new(nqn, address)
                    })
                },
            )
        })
    }

    fn subsystem(
        &mut self,
        table: SubsystemTable,
        default_listen: &[Spanned<Short<Listen>>],
    ) -> Result<(), Error> {
        let (place, nqn) = (self.place(&table.nqn.span()), table.nqn.into_inner());
        let in_ceph =
            table.namespace.iter().any(|it| it.get_ref().disk.get_ref().0.rbd().is_some());
        let mut subsystem = Subsystem {
            nqn: nqn.clone(),
            allow_any_host: table.allow_any_host,
            ana_reporting: table.ana_reporting.unwrap_or(in_ceph),
            disable_fused: table.fused == Some(false),
            ..Subsystem::default()
        };
        // Each is checked as it is set, so that its own line is blamed.
        let mut set = |span, change: &mut dyn FnMut(&mut Subsystem)| {
            change(&mut subsystem);
            subsystem.options().check().map_err(|error| Error::from(error).at(self.place(&span)))
        };
        if let Some(serial) = table.serial {
            set(serial.span(), &mut |one| one.serial = Some(serial.get_ref().clone()))?;
        }
        if let Some(model) = table.model {
            set(model.span(), &mut |one| one.model = Some(model.get_ref().clone()))?;
        }
        if let Some(most) = table.max_namespaces {
            set(most.span(), &mut |one| one.max_namespaces = Some(*most.get_ref()))?;
        }
        if let Some(id) = table.min_cntlid {
            set(id.span(), &mut |one| one.min_cntlid = Some(*id.get_ref()))?;
        }
        if let Some(id) = table.max_cntlid {
            set(id.span(), &mut |one| one.max_cntlid = Some(*id.get_ref()))?;
        }
        self.add(Object::Subsystem(subsystem)).map_err(|error| error.at(&place))?;
        if !table.allow_any_host && table.hosts.is_empty() {
            self.loaded.warnings.push(format!(
                "{place}: no host may connect to {nqn:?}; set hosts, or allow_any_host = true"
            ));
        }
        for host in table.hosts {
            let place = self.place(&host.span());
            self.within(host, |this, Short(host)| this.host(&nqn, host, place))?;
        }
        let given: BTreeSet<_> = table.namespace.iter().filter_map(|n| n.get_ref().nsid).collect();
        let mut free = (1..).filter(|nsid| !given.contains(nsid));
        for namespace in table.namespace {
            let nsid = namespace.get_ref().nsid.or_else(|| free.next()).unwrap_or_default();
            self.within(namespace, |this, table| this.namespace(&nqn, nsid, table))?;
        }
        self.listeners(&nqn, table.listen.unwrap_or_else(|| default_listen.to_vec()))
    }

    fn host(&mut self, subsystem: &str, table: HostTable, place: String) -> Result<(), Error> {
        let file = |path: Option<PathBuf>| {
            path.map(|path| self.beside(&path).map(KeyFile::unnamed)).transpose()
        };
        let keys = KeyFiles {
            dhchap: file(table.dhchap_key)?,
            dhchap_controller: file(table.dhchap_controller_key)?,
            tls: file(table.tls_key)?,
        };
        if keys.dhchap.is_some() && self.loaded.model.subsystem(subsystem)?.allow_any_host {
            let warning = "hosts that are not listed need no key, since allow_any_host is true";
            self.loaded.warnings.push(format!("{place}: {warning}"));
        }
        self.loaded.keys.push((keys.clone(), place));
        self.add(Object::Host(Host { subsystem: subsystem.to_owned(), nqn: table.nqn, keys }))
    }

    fn namespace(&mut self, nqn: &str, nsid: u32, table: NamespaceTable) -> Result<(), Error> {
        let place = self.place(&table.disk.span());
        let storage = table.disk.into_inner().0.with_access(table.read_only, table.direct)?;
        let mut storage = storage.with_ceph(table.ceph, |path| self.beside(path))?;
        if let Storage::File { path, read_only, .. } = &mut storage {
            *path = self.beside(path)?;
            let repeated = self.loaded.files.insert(path.clone(), place);
            if !*read_only {
                self.written.insert(path.clone());
            }
            if let Some(first) = repeated.filter(|_| self.written.contains(path)) {
                return Err(Error::invalid(format!(
                    "{path:?} is already served at {first}; serve it once, or make both read_only"
                )));
            }
        }
        let name = table.name.unwrap_or_else(|| default_disk_name(nqn, nsid));
        let namespace = Object::Namespace(Namespace {
            subsystem: nqn.to_owned(),
            nsid,
            disk: name.clone(),
            uuid: table.uuid,
            nguid: table.nguid,
            eui64: table.eui64,
            hide_protection: table.hide_protection,
            ana_group: table.ana_group,
            hosts: table.hosts,
            disable_reservations: table.reservations == Some(false),
            reservation_file: table.reservation_file.map(|path| self.beside(&path)).transpose()?,
        });
        if self.loaded.model.get(&namespace.key()).is_some() {
            return Err(Error::invalid(format!("nsid {nsid} is given twice; choose another")));
        }
        let bytes = |size: Option<Size>| size.map_or(0, |size| size.0);
        let limits = Limits {
            commands: table.max_iops.unwrap_or(0),
            bytes: bytes(table.max_bandwidth),
            read_bytes: bytes(table.max_read_bandwidth),
            write_bytes: bytes(table.max_write_bandwidth),
        };
        let block_bytes = table.block_size.map_or(512, |size| size.0);
        if table.hide_protection && table.protection.is_none() {
            return Err(Error::invalid(
                "hide_protection needs protection; add that, or leave it out",
            ));
        }
        let (protection, passthrough) = (table.protection, table.passthrough);
        self.add(Object::Disk(Disk {
            block_bytes,
            limits,
            protection,
            passthrough,
            ..Disk::new(name, storage)
        }))?;
        self.add(namespace)
    }
}

pub fn default_disk_name(nqn: &str, nsid: u32) -> String {
    format!("{nqn}/{nsid}")
}

/// Lets a transport's settings in bytes be written like any other size, and its provider in any case.
fn normalised(mut settings: Settings) -> Result<Settings, Error> {
    for (_, value) in settings.iter_mut().filter(|(name, _)| name.ends_with("_bytes")) {
        if let Value::String(text) = value {
            *value = size::parse(text).map_err(Error::invalid)?.into();
        }
    }
    if let Some(serde_json::Value::String(name)) = settings.get_mut("provider") {
        name.make_ascii_lowercase();
    }
    Ok(settings)
}

//! The things that a target is made of.
//!
//! Their serialised form is the state file's, so a new field needs a default.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use longbus_target::{SubsystemOptions, Target};
use longbus_wire::Address;
use longbus_wire::fabrics::DISCOVERY_NQN;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::ana::Ana;
use super::keys::{Dhchap, KeyFile, KeyFiles};
use super::value::{Hex, is_default, text};
use super::{CephSettings, Error, Passthrough, Protection, Rbd, transports};
use crate::size;

/// Options that a transport reads for itself.
pub type Settings = serde_json::Map<String, serde_json::Value>;

/// Names an object. Objects start in this order and stop in the reverse, so that a host which
/// reaches a listener finds everything behind it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Transport(String),
    Dhchap,
    Keyring(String),
    Disk(String),
    Subsystem(String),
    /// The subsystem, then the host.
    Host(String, String),
    Namespace(String, u32),
    Referral(#[serde(with = "text")] Address, String),
    Listener(#[serde(with = "text")] Address, String),
    Mdns,
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(name) => write!(f, "transport {name:?}"),
            Self::Dhchap => f.write_str("DH-HMAC-CHAP policy"),
            Self::Keyring(name) => write!(f, "key {name:?}"),
            Self::Disk(name) => write!(f, "disk {name:?}"),
            Self::Subsystem(nqn) => write!(f, "subsystem {nqn:?}"),
            Self::Host(nqn, host) => write!(f, "host {host:?} in {nqn:?}"),
            Self::Namespace(nqn, nsid) => write!(f, "namespace {nsid} in {nqn:?}"),
            Self::Referral(address, nqn) => write!(f, "referral to {nqn:?} at {address}"),
            Self::Listener(address, nqn) => write!(f, "listener on {address} for {nqn:?}"),
            Self::Mdns => f.write_str("mDNS announcement"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Transport(Transport),
    Dhchap(Dhchap),
    KeyFile(KeyFile),
    Disk(Disk),
    Subsystem(Subsystem),
    Host(Host),
    Namespace(Namespace),
    Referral(Referral),
    Listener(Listener),
    Mdns,
}

impl Object {
    pub fn key(&self) -> Key {
        match self {
            Self::Transport(one) => Key::Transport(one.name.clone()),
            Self::Dhchap(_) => Key::Dhchap,
            Self::KeyFile(one) => Key::Keyring(one.name.clone()),
            Self::Disk(one) => Key::Disk(one.name.clone()),
            Self::Subsystem(one) => Key::Subsystem(one.nqn.clone()),
            Self::Host(one) => Key::Host(one.subsystem.clone(), one.nqn.clone()),
            Self::Namespace(one) => Key::Namespace(one.subsystem.clone(), one.nsid),
            Self::Referral(one) => Key::Referral(one.address.clone(), one.nqn.clone()),
            Self::Listener(one) => Key::Listener(one.address.clone(), one.subsystem.clone()),
            Self::Mdns => Key::Mdns,
        }
    }

    /// What must exist first. Removing any of it removes this too.
    pub fn needs(&self) -> Vec<Key> {
        let subsystem = |nqn: &String| Key::Subsystem(nqn.clone());
        match self {
            Self::Host(one) => vec![subsystem(&one.subsystem)],
            Self::Namespace(one) => vec![subsystem(&one.subsystem), Key::Disk(one.disk.clone())],
            Self::Listener(one) => {
                let mut needs = vec![Key::Transport(one.address.transport.clone())];
                needs.extend((one.subsystem != DISCOVERY_NQN).then(|| subsystem(&one.subsystem)));
                needs
            }
            _ => Vec::new(),
        }
    }

    /// What no other object may have too, in words.
    pub(super) fn exclusive(&self) -> Vec<String> {
        let Self::Namespace(one) = self else { return Vec::new() };
        let nguid = one.nguid.or(one.uuid.map(|uuid| Hex(uuid.into_bytes())));
        let identifiers = [
            one.uuid.map(|uuid| format!("UUID {uuid}")),
            nguid.map(|nguid| format!("NGUID {nguid}")),
            one.eui64.map(|eui64| format!("EUI-64 {eui64}")),
        ];
        let within =
            identifiers.into_iter().flatten().map(|id| format!("{id} in {:?}", one.subsystem));
        let file = one.reservation_file.as_ref().map(|path| format!("reservation file {path:?}"));
        within.chain([format!("disk {:?}", one.disk)]).chain(file).collect()
    }

    /// Whether it can become `new` while it runs. Otherwise it restarts, with all that needs it.
    pub(super) fn can_become(&self, new: &Self) -> bool {
        match (self, new) {
            (Self::Disk(old), Self::Disk(new)) => old.is_same_disk(new) && old.uuid == new.uuid,
            (Self::Dhchap(_), Self::Dhchap(_)) | (Self::Host(_), Self::Host(_)) => true,
            (Self::Namespace(old), Self::Namespace(new)) => {
                old.hosts.is_some() == new.hosts.is_some()
                    && *new == Namespace { hosts: new.hosts.clone(), ..old.clone() }
            }
            (Self::Listener(old), Self::Listener(new)) => old.settings == new.settings,
            (Self::Subsystem(old), Self::Subsystem(new)) => {
                *new == Subsystem { allow_any_host: new.allow_any_host, ..old.clone() }
            }
            _ => false,
        }
    }

    /// Refuses what could not start, whatever else there is.
    pub(super) fn check(&self) -> Result<(), Error> {
        match self {
            Self::Transport(one) => transports::check(one),
            Self::Dhchap(one) => one.policy().map(drop),
            Self::KeyFile(one) => one.check(),
            Self::Disk(one) => one.check(),
            Self::Subsystem(one) if one.nqn == DISCOVERY_NQN => {
                Err(Error::invalid("the discovery subsystem is built in; choose another name"))
            }
            Self::Subsystem(one) => {
                Ok(Target::check_name("subsystem", &one.nqn).and(one.options().check())?)
            }
            Self::Host(one) => {
                one.keys.check().and_then(|()| Ok(Target::check_name("host", &one.nqn)?))
            }
            Self::Namespace(one) => one.check(),
            Self::Referral(one) => one.check(),
            Self::Listener(_) | Self::Mdns => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Transport {
    /// In lower case.
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
    /// Namespaces that RPC adds from now on hide their protection information.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hide_protection: bool,
}

/// What SPDK calls a bdev.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Disk {
    pub name: String,
    pub storage: Storage,
    pub block_bytes: u32,
    /// Filled in when the disk is first opened.
    pub uuid: Option<Uuid>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protection: Option<Protection>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub passthrough: Option<Passthrough>,
}

impl Disk {
    pub fn new(name: String, storage: Storage) -> Self {
        let (uuid, limits, protection, passthrough) = Default::default();
        Self { name, storage, block_bytes: 512, uuid, limits, protection, passthrough }
    }

    /// The size of storage on which hosts find `size_bytes`.
    pub fn room_for(&self, size_bytes: u64) -> u64 {
        self.protection.map_or(size_bytes, |it| it.room_for(size_bytes, self.block_bytes))
    }

    /// How many blocks hosts find on storage of `size_bytes`.
    pub fn blocks_in(&self, size_bytes: u64) -> u64 {
        let plain = size_bytes / u64::from(self.block_bytes);
        self.protection.map_or(plain, |it| it.blocks_in(size_bytes, self.block_bytes))
    }

    /// Whether `new` describes this disk, perhaps grown.
    pub fn is_same_disk(&self, new: &Self) -> bool {
        (self.block_bytes, self.protection, &self.passthrough)
            == (new.block_bytes, new.protection, &new.passthrough)
            && match (&self.storage, &new.storage) {
                (Storage::Null(old), Storage::Null(new)) => old <= new,
                (old, new) => old == new,
            }
    }

    fn check(&self) -> Result<(), Error> {
        let Self { name, block_bytes, .. } = self;
        self.protection.map(Protection::format).transpose()?;
        let direct = matches!(self.storage, Storage::File { direct: true, .. });
        let cause = match self.storage {
            _ if name.is_empty() || name.len() > 255 || name.contains(char::is_control) => {
                format!("the disk name {name:?} is not 1 to 255 bytes without control characters")
            }
            _ if !matches!(block_bytes, 512 | 4096) => {
                format!("{block_bytes} is not a supported block size; use 512 or 4096")
            }
            _ if self.uuid.is_some_and(|uuid| uuid.is_nil()) => {
                "a UUID must not be zero; leave it out to have one made".to_owned()
            }
            _ if direct && self.protection.is_some() => {
                "protection needs the page cache; leave direct out".to_owned()
            }
            _ if !direct && self.passthrough.is_some() => {
                "passthrough goes around the page cache; name an NVMe device and set direct"
                    .to_owned()
            }
            Storage::Rbd(_) if self.protection.is_some() => {
                "protection is not supported on rbd: disks; leave it out".to_owned()
            }
            Storage::Rbd(ref rbd) => {
                return rbd.options(*block_bytes).check().map_err(Error::invalid);
            }
            Storage::Memory(0) | Storage::Null(0) => {
                format!("the disk's size is zero; make it at least {block_bytes} bytes")
            }
            Storage::Memory(bytes) | Storage::Null(bytes)
                if !bytes.is_multiple_of((*block_bytes).into()) =>
            {
                let whole = u128::from(bytes).next_multiple_of((*block_bytes).into());
                format!(
                    "{bytes} bytes is not a whole number of {block_bytes}-byte blocks; \
                     make it {whole} bytes"
                )
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(cause))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Storage {
    /// Its size in bytes.
    Memory(u64),
    Null(u64),
    File {
        path: PathBuf,
        read_only: bool,
        direct: bool,
        /// It was made by `bdev_uring_create`, and is listed so. Both kinds work alike.
        uring: bool,
    },
    Rbd(Rbd),
}

impl Storage {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::File { path: path.into(), read_only: false, direct: false, uring: false }
    }

    /// Sets the options of a file, and refuses them for other storage.
    pub fn with_access(mut self, read_only: bool, direct: bool) -> Result<Self, Error> {
        match &mut self {
            Self::File { read_only: r, direct: d, .. } => (*r, *d) = (read_only, direct),
            Self::Rbd(_) if direct => {
                return Err(Error::invalid("rbd: disks are never cached; leave direct out"));
            }
            Self::Rbd(rbd) => rbd.read_only = read_only,
            _ if read_only || direct => {
                return Err(Error::invalid(
                    "ro and direct are for files and block devices; leave them out",
                ));
            }
            _ => {}
        }
        Ok(self)
    }

    /// Sets how an image's cluster is reached, and refuses that for other storage.
    pub fn with_ceph(
        mut self,
        settings: CephSettings,
        absolute: impl Fn(&Path) -> Result<PathBuf, Error>,
    ) -> Result<Self, Error> {
        match &mut self {
            Self::Rbd(rbd) => rbd.configure(settings, absolute)?,
            _ if settings.is_empty() => {}
            _ => return Err(Error::invalid("Ceph's settings are for rbd: disks; leave them out")),
        }
        Ok(self)
    }

    pub fn rbd(&self) -> Option<&Rbd> {
        if let Self::Rbd(rbd) = self { Some(rbd) } else { None }
    }
}

impl FromStr for Storage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let size = |text: &str| size::parse(text.trim()).map_err(Error::invalid);
        let (kind, rest) = text.split_once(':').unwrap_or_default();
        match kind.to_ascii_lowercase().as_str() {
            "mem" => size(rest).map(Self::Memory),
            "null" => size(rest).map(Self::Null),
            "rbd" => Rbd::named(rest).map(Self::Rbd),
            _ if text.is_empty() => {
                Err(Error::invalid("name a file, mem:SIZE, null:SIZE or rbd:POOL/IMAGE"))
            }
            _ => Ok(Self::file(text)),
        }
    }
}

impl Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = |bytes: u64| {
            let short = size::display(bytes).replace(' ', "");
            if size::parse(&short) == Ok(bytes) { short } else { bytes.to_string() }
        };
        match self {
            Self::Memory(bytes) => write!(f, "mem:{}", exact(*bytes)),
            Self::Null(bytes) => write!(f, "null:{}", exact(*bytes)),
            Self::File { path, .. } => path.display().fmt(f),
            Self::Rbd(rbd) => write!(f, "rbd:{}", rbd.image),
        }
    }
}

/// The most that the namespace of a disk may do in a second. Zero is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub commands: u64,
    pub bytes: u64,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Subsystem {
    pub nqn: String,
    /// By default it is derived from the name.
    pub serial: Option<String>,
    pub model: Option<String>,
    pub allow_any_host: bool,
    /// The highest namespace identifier.
    pub max_namespaces: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub ana_reporting: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub disable_fused: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub min_cntlid: Option<u16>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_cntlid: Option<u16>,
}

impl Subsystem {
    pub fn controller_ids(&self) -> std::ops::RangeInclusive<u16> {
        self.min_cntlid.unwrap_or(1)..=self.max_cntlid.unwrap_or(0xffef)
    }

    pub fn options(&self) -> SubsystemOptions {
        let mut options = SubsystemOptions::default();
        options.serial.clone_from(&self.serial);
        options.model.clone_from(&self.model);
        options.allow_any_host = self.allow_any_host;
        options.max_namespaces = self.max_namespaces;
        (options.ana_reporting, options.disable_fused) = (self.ana_reporting, self.disable_fused);
        options.controller_ids = Some(self.controller_ids());
        options
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub subsystem: String,
    pub nqn: String,
    #[serde(skip_serializing_if = "is_default")]
    pub keys: KeyFiles,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Namespace {
    pub subsystem: String,
    pub nsid: u32,
    pub disk: String,
    /// By default, the disk's.
    pub uuid: Option<Uuid>,
    /// By default, the bytes of the UUID.
    pub nguid: Option<Hex<16>>,
    pub eui64: Option<Hex<8>>,
    /// Insert and strip, if its disk has protection information.
    #[serde(skip_serializing_if = "is_default")]
    pub hide_protection: bool,
    /// By default, its `nsid`.
    #[serde(skip_serializing_if = "is_default")]
    pub ana_group: Option<u32>,
    /// The only hosts that see it, if not all do.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Option<BTreeSet<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub disable_reservations: bool,
    /// By default, one in the state folder if there is that.
    #[serde(skip_serializing_if = "is_default")]
    pub reservation_file: Option<PathBuf>,
}

impl Namespace {
    fn check(&self) -> Result<(), Error> {
        if self.uuid.is_some_and(|uuid| uuid.is_nil())
            || self.nguid.is_some_and(|id| id.nonzero().is_none())
            || self.eui64.is_some_and(|id| id.nonzero().is_none())
        {
            return Err(Error::invalid("a UUID, NGUID or EUI-64 must not be zero; leave it out"));
        }
        if self.disable_reservations && self.reservation_file.is_some() {
            return Err(Error::invalid("reservations are off; leave their file out"));
        }
        self.hosts.iter().flatten().try_for_each(|host| Target::check_name("host", host))?;
        Ok(())
    }
}

/// A subsystem's presence on an address. The port is open while any listener names it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    /// It may be the discovery subsystem, which is on every open port anyway.
    pub subsystem: String,
    #[serde(with = "text")]
    pub address: Address,
    /// The port's, so listeners that share one must agree or give none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ana: Ana,
}

impl Listener {
    pub fn new(subsystem: &str, address: Address) -> Self {
        Self {
            subsystem: subsystem.to_owned(),
            address,
            settings: Settings::new(),
            ana: Ana::default(),
        }
    }
}

/// An entry of the discovery log that points to another target.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Referral {
    #[serde(with = "text")]
    pub address: Address,
    #[serde(default = "discovery_nqn")]
    pub nqn: String,
}

impl Referral {
    fn check(&self) -> Result<(), Error> {
        let Self { address, nqn } = self;
        if !matches!(address.transport.as_str(), "tcp" | "rdma") {
            return Err(Error::invalid(format!("cannot refer to {address}; use tcp or rdma")));
        }
        if address.socket.ip().is_unspecified() || address.socket.port() == 0 {
            return Err(Error::invalid(format!(
                "no host could connect to {address}; give the referral a real address and port"
            )));
        }
        Ok(Target::check_name("subsystem", nqn)?)
    }
}

fn discovery_nqn() -> String {
    DISCOVERY_NQN.to_owned()
}

//! What a kind of disk implements.

use std::fmt::{Debug, Display};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use longbus_block::Backend;
use serde_json::{Value, json};

use super::volume::Volume;
use super::{Disk, Storage};
use crate::error::Error;
use crate::params::Params;
use crate::value::Settings;

/// Gives the key and value that an option on the command line, `NAME` or `NAME=VALUE`, stands for.
type ReadFlag = fn(&str, Option<&str>) -> Option<(&'static str, Value)>;

/// Reads the storage and the block size from the parameters of a disk's creation.
type Create = fn(&mut Params) -> Result<(Storage, Option<u32>), Error>;

/// What is known of a kind before there is a disk of it.
pub struct Class {
    /// What stands before the colon in a disk's text. One kind has none, and takes all other text.
    pub prefix: Option<&'static str>,
    /// How users write such a disk, for messages.
    pub spelling: &'static str,
    /// Reads what follows the colon.
    pub parse: fn(&str) -> Result<Storage, Error>,
    /// Its own keys in a namespace's TOML table.
    pub options: &'static [&'static str],
    /// Its own options on the command line, for messages.
    pub flags: &'static [&'static str],
    pub flag: ReadFlag,
    pub modules: &'static [&'static Module],
}

/// A kind as SPDK's JSON-RPC knows it. It has `bdev_NAME_create` and `bdev_NAME_delete`.
pub struct Module {
    pub name: &'static str,
    pub product_name: &'static str,
    /// A disk that is given no name gets this and a number. Without it, a name is required.
    pub name_prefix: Option<&'static str>,
    pub create: Create,
    /// It has `bdev_NAME_rescan`, and a reload rescans it.
    pub rescans: bool,
    /// It has `bdev_NAME_resize`.
    pub resizes: bool,
}

/// A disk's own settings. It displays as the text that [`Class::parse`] reads.
pub trait Kind: Debug + Display {
    /// Sets one of [`Class::options`]. Relative paths start at `folder`.
    fn set(&mut self, _option: &str, _value: Value, _folder: &Path) -> Result<(), Error> {
        Ok(())
    }

    /// The options that differ from their defaults.
    fn options(&self) -> Settings {
        Settings::new()
    }

    /// Makes the paths that [`Class::parse`] read start at `folder`.
    fn anchor(&mut self, _folder: &Path) -> Result<(), Error> {
        Ok(())
    }

    /// Refuses settings that could not be opened.
    fn check(&self, disk: &Disk) -> Result<(), Error>;

    /// Names storage that outlasts the process. Storage that is made when it is opened has none.
    fn location(&self) -> Option<String> {
        None
    }

    /// The volume that it is. Such a disk is opened by its pool, and not by [`open`](Self::open).
    fn volume(&self) -> Option<&Volume> {
        None
    }

    /// Its contents end with the process.
    fn is_volatile(&self) -> bool {
        false
    }

    /// Other servers may serve it too, and it keeps its reservations itself.
    fn is_shared(&self) -> bool {
        false
    }

    fn is_read_only(&self) -> bool {
        false
    }

    /// It is to be served whatever its first bytes look like.
    fn is_raw(&self) -> bool {
        false
    }

    /// The device that passthrough commands would go to.
    fn device(&self) -> Option<&Path> {
        None
    }

    /// Whether a disk that is open can take on `other`'s size.
    fn can_grow_to(&self, _other: &Storage) -> bool {
        false
    }

    /// The size that its settings state, if they state one.
    fn stated_bytes(&self) -> Option<u64> {
        None
    }

    /// Its settings with another stated size, if it can be resized that way.
    fn resized(&self, _size_bytes: u64) -> Option<Storage> {
        None
    }

    fn module(&self) -> &'static Module;

    /// The parameters that [`Module::create`] would make it from, but for the block size.
    fn params(&self, block_bytes: u32) -> Value;

    /// Adds what is particular to it to its entry of `bdev_get_bdevs`.
    fn describe(&self, bdev: &mut Value) {
        bdev["driver_specific"] = json!({});
    }

    /// The same for every spelling of one [`location`](Self::location). This may wait.
    fn canonical_location(&self) -> Option<String> {
        self.location()
    }

    /// Looks for the storage without opening it, and gives its size if that shows. This may wait.
    fn probe(&self) -> io::Result<Option<u64>> {
        Ok(None)
    }

    /// Whether storage that was not there is now worth trying to open. This may wait.
    fn is_ready(&self) -> bool {
        true
    }

    /// The block size that the storage itself has, if it has one. This may wait.
    fn sector_bytes(&self) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    /// Makes storage that is not there yet, and gives the file that it has made. This may wait.
    fn make(&self, _size_bytes: u64) -> Result<PathBuf, Error> {
        Err(Error::invalid("only a file is given a size"))
    }

    /// Makes the storage larger. This may wait.
    fn extend(&self, _size_bytes: u64) -> Result<(), Error> {
        Err(Error::invalid("only a file is given a size"))
    }

    /// Opens the storage. This may wait.
    fn open(&self, disk: &Disk) -> Result<Arc<dyn Open>, Error>;

    /// Takes it over from another process. Only a disk that has descriptors is passed on.
    fn inherit(&self, disk: &Disk, _passed: Inheritance) -> Result<Arc<dyn Open>, Error> {
        Err(Error::invalid(format!("disk {:?} cannot be passed on by descriptors", disk.name)))
    }
}

/// What an upgrade passes on of an open disk.
pub struct Inheritance {
    /// Copies of its [`Backend::descriptors`].
    pub descriptors: Vec<OwnedFd>,
    pub size_bytes: u64,
}

/// A disk that is open.
pub trait Open: Backend {
    /// What tells this storage from other storage that is put at its location. It is stored.
    fn identity(&self) -> Option<Value> {
        None
    }

    /// How it differs from the storage that had the identity `earlier`, if it does.
    fn differs_from(&self, earlier: &Value) -> Option<String> {
        (self.identity().as_ref() != Some(earlier)).then(|| "it was made anew".to_owned())
    }

    /// Refuses contents that are not a disk's plain bytes. This may wait.
    fn check_contents(&self) -> Result<(), Error> {
        Ok(())
    }

    /// A danger to its data that hosts cannot see, with what to do first. This does not wait.
    fn alarm(&self) -> Option<String> {
        None
    }

    /// Whether storage that is [shared](Kind::is_shared) is open elsewhere too.
    fn has_other_servers(&self) -> bool {
        false
    }

    /// Makes its present size durable. This may wait.
    fn sync_size(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Has `hook` run before any host hears that a sync has failed. The hook may wait.
    fn on_sync_failure(&self, _hook: Box<dyn Fn() + Send + Sync>) {}

    /// Takes on a loss of data that the process before this one had found.
    fn inherit_fault(&self, _fault: longbus_block::Error) {}
}

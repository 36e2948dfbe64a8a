//! A disk that drops what is written, and reads as zeros.

use std::fmt::{self, Display};
use std::sync::Arc;

use longbus_block::NullDisk;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Class, Disk, Kind, Module, Open, Storage, sized};
use crate::error::Error;

pub const CLASS: Class = Class {
    prefix: Some("null"),
    spelling: "null:SIZE",
    parse: |text| sized::parse(text).map(|bytes| Storage::Null(Null(bytes))),
    options: &[],
    flags: &[],
    flag: |_, _| None,
    modules: &[&NULL],
};

const NULL: Module = Module {
    name: "null",
    product_name: "Null disk",
    name_prefix: None,
    create: |params| sized::create(params).map(|(bytes, block)| (Storage::Null(Null(bytes)), block)),
    rescans: false,
    resizes: true,
};

/// Its size in bytes.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Null(pub u64);

impl Display for Null {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        sized::display(self.0, f)
    }
}

impl Kind for Null {
    fn check(&self, disk: &Disk) -> Result<(), Error> {
        sized::check(self.0, disk.block_size())
    }

    fn can_grow_to(&self, other: &Storage) -> bool {
        matches!(other, Storage::Null(other) if self.0 <= other.0)
    }

    fn stated_bytes(&self) -> Option<u64> {
        Some(self.0)
    }

    fn resized(&self, size_bytes: u64) -> Option<Storage> {
        Some(Storage::Null(Self(size_bytes)))
    }

    fn module(&self) -> &'static Module {
        &NULL
    }

    fn params(&self, block_bytes: u32) -> Value {
        sized::params(self.0, block_bytes)
    }

    /// They all hold the same, so one of another size is the same disk, resized.
    fn canonical_location(&self) -> Option<String> {
        Some("null:".to_owned())
    }

    fn open(&self, disk: &Disk) -> Result<Arc<dyn Open>, Error> {
        Ok(Arc::new(NullDisk::new(disk.room_for(self.0), disk.block_size())?))
    }
}

impl Open for NullDisk {}

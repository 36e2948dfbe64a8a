//! A disk in the server's memory.

use std::fmt::{self, Display};
use std::sync::Arc;

use longbus_block::MemoryDisk;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Class, Disk, Inheritance, Kind, Module, Open, Storage, sized};
use crate::error::Error;

pub const CLASS: Class = Class {
    prefix: Some("mem"),
    spelling: "mem:SIZE",
    parse: |text| sized::parse(text).map(|bytes| Storage::Memory(Memory(bytes))),
    options: &[],
    flags: &[],
    flag: |_, _| None,
    modules: &[&MALLOC],
};

const MALLOC: Module = Module {
    name: "malloc",
    product_name: "Malloc disk",
    name_prefix: Some("Malloc"),
    create: |params| {
        sized::create(params).map(|(bytes, block)| (Storage::Memory(Memory(bytes)), block))
    },
    rescans: false,
    resizes: false,
};

/// Its size in bytes.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Memory(pub u64);

impl Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        sized::display(self.0, f)
    }
}

impl Kind for Memory {
    fn check(&self, disk: &Disk) -> Result<(), Error> {
        sized::check(self.0, disk.block_size())
    }

    fn is_volatile(&self) -> bool {
        true
    }

    fn module(&self) -> &'static Module {
        &MALLOC
    }

    fn params(&self, block_bytes: u32) -> Value {
        sized::params(self.0, block_bytes)
    }

    fn describe(&self, bdev: &mut Value) {
        bdev["driver_specific"] = json!({});
        bdev["numa_id"] = json!(-1);
    }

    fn open(&self, disk: &Disk) -> Result<Arc<dyn Open>, Error> {
        Ok(Arc::new(MemoryDisk::new(disk.room_for(self.0), disk.block_size())?))
    }

    fn inherit(&self, disk: &Disk, passed: Inheritance) -> Result<Arc<dyn Open>, Error> {
        Ok(Arc::new(MemoryDisk::inherit(passed.descriptors, disk.block_size())?))
    }
}

impl Open for MemoryDisk {}

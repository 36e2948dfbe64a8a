//! A disk that is a volume or a snapshot in one of the server's pools.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Class, Disk, Kind, Module, Open, Storage};
use crate::error::Error;

pub const CLASS: Class = Class {
    prefix: Some("volume"),
    spelling: "volume:POOL/NAME",
    parse,
    options: &[],
    flags: &[],
    flag: |_, _| None,
    modules: &[&VOLUME],
};

const VOLUME: Module = Module {
    name: "volume",
    product_name: "Logical Volume",
    name_prefix: None,
    create: |params| {
        Ok((parse(&params.required::<String>("volume")?)?, params.optional("block_size")?))
    },
    rescans: false,
    resizes: false,
};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub pool: String,
    /// Its name in the pool, or its UUID.
    pub name: String,
}

fn parse(text: &str) -> Result<Storage, Error> {
    match text.split_once('/') {
        Some((pool, name)) if !pool.is_empty() && !name.is_empty() => {
            Ok(Storage::Volume(Volume { pool: pool.to_owned(), name: name.to_owned() }))
        }
        _ => Err(Error::invalid(format!("{text:?} is not a volume; write it as POOL/NAME"))),
    }
}

impl Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.pool, self.name)
    }
}

impl Kind for Volume {
    fn check(&self, disk: &Disk) -> Result<(), Error> {
        if disk.protection.is_some() {
            return Err(Error::invalid("protection is not supported on volumes; leave it out"));
        }
        Ok(())
    }

    fn volume(&self) -> Option<&Self> {
        Some(self)
    }

    fn location(&self) -> Option<String> {
        Some(format!("volume:{self}"))
    }

    /// Nothing but hosts and copies has written to it.
    fn is_raw(&self) -> bool {
        true
    }

    fn module(&self) -> &'static Module {
        &VOLUME
    }

    fn params(&self, _block_bytes: u32) -> Value {
        json!({ "volume": self.to_string() })
    }

    fn open(&self, _disk: &Disk) -> Result<Arc<dyn Open>, Error> {
        Err(Error::invalid(format!(
            "volume:{self} cannot name its subsystem before its pool is open; give --nqn"
        )))
    }
}

impl Open for longbus_volumes::Volume {
    fn identity(&self) -> Option<Value> {
        Some(json!(self.uuid()))
    }
}

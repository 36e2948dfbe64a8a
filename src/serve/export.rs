//! The EXPORT arguments.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use longbus_block::{Backend, FileDisk, FileOptions, MemoryDisk, NullDisk};
use uuid::Uuid;

use crate::size;

#[derive(Debug)]
pub struct Export {
    storage: Storage,
    options: FileOptions,
    pub uuid: Option<Uuid>,
}

#[derive(Debug, PartialEq)]
enum Storage {
    File(PathBuf),
    Memory(u64),
    Null(u64),
}

impl FromStr for Export {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).with_context(|| format!("export {text:?}"))
    }
}

impl Export {
    fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split(',');
        let name = parts.next().unwrap_or_default();
        let size = |text| size::parse(text).map_err(Error::msg);
        let storage = match name.split_once(':') {
            Some((kind, rest)) if kind.eq_ignore_ascii_case("mem") => Storage::Memory(size(rest)?),
            Some((kind, rest)) if kind.eq_ignore_ascii_case("null") => Storage::Null(size(rest)?),
            _ => Storage::File(name.into()),
        };
        let mut export = Self { storage, options: FileOptions::default(), uuid: None };
        for option in parts {
            export.set(&option.trim().to_ascii_lowercase())?;
        }
        let FileOptions { read_only, direct, .. } = export.options;
        ensure!(
            matches!(export.storage, Storage::File(_)) || !(read_only || direct),
            "ro and direct are for files and block devices; leave them out"
        );
        Ok(export)
    }

    fn set(&mut self, option: &str) -> Result<()> {
        match option.split_once('=') {
            None if option == "ro" => self.options.read_only = true,
            None if option == "direct" => self.options.direct = true,
            Some(("block", value)) => {
                self.options.block_bytes = match size::parse(value) {
                    Ok(512) => 512,
                    Ok(4096) => 4096,
                    _ => bail!("{value:?} is not a block size; use 512 or 4096"),
                };
            }
            Some(("uuid", value)) => {
                let bad = |_| anyhow!("{value:?} is not a UUID; `uuidgen` makes one");
                self.uuid = Some(value.parse().map_err(bad)?);
            }
            _ => bail!("{option:?} is not an option; use uuid=U, block=512|4096, ro or direct"),
        }
        Ok(())
    }

    pub fn open(&self) -> Result<Arc<dyn Backend>> {
        let block_bytes = self.options.block_bytes;
        Ok(match &self.storage {
            Storage::File(path) => Arc::new(FileDisk::open(path, &self.options)?),
            Storage::Memory(size) => Arc::new(MemoryDisk::new(*size, block_bytes)?),
            Storage::Null(size) => Arc::new(NullDisk::new(*size, block_bytes)?),
        })
    }
}

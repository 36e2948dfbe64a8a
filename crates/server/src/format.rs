//! Emptying a disk, and labelling it for protection information.

use std::path::Path;
use std::sync::Arc;

use longbus_block::Backend;

use crate::disk::{Disk, Protection, Storage, file};
use crate::error::Error;
use crate::state::{History, Record, State};
use crate::value::absolute;

/// Erases a file or device, and labels it for protection of a type from 1 to 3 with a guard of 16
/// or 64 bits. Returns how many blocks hosts will find on it. No server may have it open.
pub fn format(path: &Path, kind: u8, guard_bits: u8, block_bytes: u32) -> Result<u64, Error> {
    let protection = Protection { kind, guard_bits };
    let disk = Disk {
        block_bytes: Some(block_bytes),
        protection: Some(protection),
        ..Disk::new("format".to_owned(), Storage::File(file::File::new(path)))
    };
    disk.check()?;
    let backend: Arc<dyn Backend> = disk.storage.open(&disk)?;
    longbus_target::Protection::new(protection.format()?, false).format_disk(&backend)?;
    // Its first bytes are no longer a host's.
    let state = State::new(None);
    if let Some(history) = state.history_by_uuid(backend.info().uuid) {
        let location = absolute(Path::new(""), path)?.display().to_string();
        let history = History { served_plain: false, ..history };
        state.append(Record {
            histories: [(location, Some(history))].into(),
            ..Record::default()
        })?;
    }
    Ok(disk.blocks_in(backend.info().size_bytes))
}

//! `longbus volume copy`: between volumes, and raw files on this machine.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use longbus_api::calls::{CreateVolume, DeleteVolume, GetPools, GetVolume, GetVolumes};
use longbus_api::calls::{ReadVolume, WriteVolume};
use longbus_api::pools::{Data, MOST_DATA_BYTES, Volume};
use longbus_block::{FileDisk, FileOptions};
use rustix::io::Errno;
use serde_json::json;

use super::Session;
use crate::monitor::status::printable;
use crate::progress::Progress;
use crate::size;

/// Every range starts on a multiple of this, which is one of any volume's blocks.
const ALIGNMENT_BYTES: u64 = 4096;
/// Zeros are left out in pieces of this size.
const HOLE_BYTES: usize = 64 << 10;

/// Copy a volume, a snapshot or a raw file to a volume or a raw file
///
/// POOL/NAME is a volume if the server has that pool. Anything else is a file on this machine;
/// write ./DIR/FILE to be sure. A volume that is missing is made. Zeros take no space in the copy.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A snapshot, a volume that is not exported, a file or a device
    from: String,
    /// A volume that is not exported, or a file
    to: String,
    /// Replace a file that exists, or a volume that holds data
    #[arg(long)]
    overwrite: bool,
    /// Copy to a file from the pool on this file or device, with no server running
    #[arg(long, value_name = "STORAGE")]
    pool: Option<PathBuf>,
}

enum Source {
    File(File),
    Volume(Volume),
}

pub(super) fn run(session: &Session, args: &Args) -> Result<()> {
    let Args { from, to, overwrite, pool } = args;
    let progress = Progress::new("copying", 0);
    let size_bytes = match pool {
        Some(storage) => to_file(to.as_ref(), *overwrite, |file| {
            let mut show = |done, total| {
                progress.set_total(total);
                progress.set(done);
            };
            Ok(longbus_server::copy_volume(storage, from, file, &mut show)?)
        })?,
        None => through_server(session, args, &progress)?,
    };
    drop(progress);
    let [shown_from, shown_to] = [from, to].map(|name| printable(name));
    let text = format!("copied {shown_from} to {shown_to}: {}", size::display(size_bytes));
    session.report(&json!({ "from": from, "to": to, "size_bytes": size_bytes }), |_| text)
}

/// Returns the source's size.
fn through_server(session: &Session, args: &Args, progress: &Progress) -> Result<u64> {
    let Args { from, to, overwrite, .. } = args;
    let pools = session.call(&GetPools {}).context("without a server, give --pool")?;
    let pool_of = |path: &str| {
        let (pool, name) = path.split_once('/')?;
        pools.iter().find(|it| it.name == pool && !name.contains('/')).map(|it| it.name.clone())
    };
    let mut source = match (pool_of(from), pool_of(to)) {
        (None, None) => bail!("neither {from:?} nor {to:?} is in a pool of the server"),
        (None, _) => {
            Source::File(File::open(from).with_context(|| format!("cannot open {from:?}"))?)
        }
        _ => Source::Volume(session.call(&GetVolume { name: from.clone() })?),
    };
    if let Source::Volume(volume) = &source {
        ensure!(
            volume.read_only || volume.exports.is_empty(),
            "{from:?} is exported, so hosts may change it meanwhile; copy a snapshot of it"
        );
    }
    let size_bytes = source.size_bytes()?;
    let Some(pool) = pool_of(to) else {
        return to_file(to.as_ref(), *overwrite, |file| {
            file.set_len(size_bytes)?;
            source.pour(session, progress, |at, bytes| Ok(file.write_all_at(bytes, at)?))
        });
    };
    let all = session.call(&GetVolumes { pool: Some(pool) })?;
    if let Some(old) = all.iter().find(|it| it.path() == *to) {
        let is_source = matches!(&source, Source::Volume(it) if it.uuid == old.uuid);
        ensure!(!is_source, "{to:?} cannot be copied to itself");
        ensure!(old.size_bytes >= size_bytes, "{to:?} is smaller than {from:?}; resize it first");
        let may_lose = *overwrite || session.extents(to, None)?.is_empty();
        ensure!(may_lose, "{to:?} holds data; give --overwrite to lose that");
        let name = old.uuid.to_string();
        session.call(&WriteVolume {
            name,
            zero_bytes: old.size_bytes,
            ..WriteVolume::default()
        })?;
        return to_volume(session, &source, old, progress).map(|()| size_bytes);
    }
    let block_bytes = if let Source::Volume(it) = &source { it.block_bytes } else { 512 };
    let new = session.call(&CreateVolume {
        name: to.clone(),
        size_bytes: size_bytes.next_multiple_of(block_bytes.into()),
        block_bytes: Some(block_bytes),
        reserved: false,
    })?;
    let undo = |_: &_| drop(session.call(&DeleteVolume { name: new.uuid.to_string() }));
    to_volume(session, &source, &new, progress).inspect_err(undo).map(|()| size_bytes)
}

/// `volume` reads as zeros.
fn to_volume(
    session: &Session,
    source: &Source,
    volume: &Volume,
    progress: &Progress,
) -> Result<()> {
    let call = WriteVolume { name: volume.uuid.to_string(), ..WriteVolume::default() };
    source.pour(session, progress, |offset_bytes, bytes| {
        let mut data = bytes.to_vec();
        data.resize(bytes.len().next_multiple_of(usize::try_from(volume.block_bytes)?), 0);
        session.call(&WriteVolume { offset_bytes, data: Data(data), ..call.clone() }).map(drop)
    })?;
    session.call(&WriteVolume { flush: true, ..call }).map(drop)
}

/// Has `fill` write an empty file, which gets the name `path` only once it is whole and durable.
/// Returns its size.
fn to_file(path: &Path, overwrite: bool, fill: impl FnOnce(&File) -> Result<()>) -> Result<u64> {
    if let Ok(old) = path.symlink_metadata() {
        ensure!(old.is_file(), "{path:?} is not a regular file");
        ensure!(overwrite, "{path:?} exists; give --overwrite to replace it");
        // Opening it as a disk finds the lock of a server, or of a virtual machine.
        let opened = FileDisk::open(path, &FileOptions::default());
        let is_locked = opened.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy);
        ensure!(!is_locked, "{path:?} is in use; copy to another file");
    }
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial);
    let file = file.with_context(|| format!("cannot write {path:?}"))?;
    let written = fill(&file).and_then(|()| {
        file.sync_all()?;
        fs::rename(&partial, path)?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()?;
        Ok(file.metadata()?.len())
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

impl Source {
    fn size_bytes(&mut self) -> Result<u64> {
        match self {
            Self::File(file) => {
                ensure!(!file.metadata()?.is_dir(), "a folder cannot be copied");
                Ok(file.seek(SeekFrom::End(0))?)
            }
            Self::Volume(volume) => Ok(volume.size_bytes),
        }
    }

    /// The ranges that may hold more than zeros.
    fn ranges(&self, session: &Session) -> Result<Vec<Range<u64>>> {
        match self {
            Self::File(file) => file_ranges(file),
            Self::Volume(volume) => {
                let extents = session.extents(&volume.uuid.to_string(), None)?.into_iter();
                Ok(extents.map(|it| it.offset_bytes..it.offset_bytes + it.len_bytes).collect())
            }
        }
    }

    fn read(&self, session: &Session, offset_bytes: u64, len_bytes: u64) -> Result<Vec<u8>> {
        match self {
            Self::File(file) => {
                let mut bytes = vec![0; len_bytes.try_into()?];
                file.read_exact_at(&mut bytes, offset_bytes)?;
                Ok(bytes)
            }
            Self::Volume(volume) => {
                let name = volume.uuid.to_string();
                Ok(session.call(&ReadVolume { name, offset_bytes, len_bytes })?.0)
            }
        }
    }

    /// Gives `write` each run that is not zeros, with its offset.
    fn pour(
        &self,
        session: &Session,
        progress: &Progress,
        mut write: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (chunks, mut done_bytes) = (chunks(self.ranges(session)?), 0);
        progress.set_total(chunks.iter().map(|it| it.end - it.start).sum());
        for Range { start, end } in chunks {
            let bytes = self.read(session, start, end - start)?;
            let has_data = |piece: &[u8]| piece != &[0; HOLE_BYTES][..piece.len()];
            let (pieces, mut at) = (Vec::from_iter(bytes.chunks(HOLE_BYTES).map(has_data)), 0);
            for run in pieces.chunk_by(|one, next| one == next) {
                let run_end = bytes.len().min(at + run.len() * HOLE_BYTES);
                if run[0] {
                    write(start + at as u64, &bytes[at..run_end])?;
                }
                at = run_end;
            }
            done_bytes += end - start;
            progress.set(done_bytes);
        }
        Ok(())
    }
}

/// Covers `ranges` with ranges that one call can carry. Those that are close share one.
fn chunks(ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let mut chunks = Vec::<Range<u64>>::new();
    for Range { start, end } in ranges {
        let mut at = start / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
        while at < end {
            let is_near = |last: &&mut Range<u64>| {
                at < last.end + HOLE_BYTES as u64 && at < last.start + MOST_DATA_BYTES
            };
            at = match chunks.last_mut().filter(is_near) {
                Some(last) => {
                    last.end = end.min(last.start + MOST_DATA_BYTES);
                    last.end
                }
                None => {
                    chunks.push(at..end.min(at + MOST_DATA_BYTES));
                    end.min(at + MOST_DATA_BYTES)
                }
            };
        }
    }
    chunks
}

fn file_ranges(file: &File) -> Result<Vec<Range<u64>>> {
    use rustix::fs::{SeekFrom, seek};

    let (size_bytes, mut ranges) = (seek(file, SeekFrom::End(0))?, Vec::<Range<u64>>::new());
    loop {
        let at = ranges.last().map_or(0, |last| last.end);
        match seek(file, SeekFrom::Data(at)) {
            _ if at >= size_bytes => return Ok(ranges),
            Err(Errno::NXIO) => return Ok(ranges),
            // A device has no holes.
            Err(Errno::INVAL) => ranges.push(at..size_bytes),
            start => ranges.push(start?..seek(file, SeekFrom::Hole(start?))?),
        }
    }
}

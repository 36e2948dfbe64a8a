//! The label of a protected disk, and how a disk comes by one.

use std::ops::Range;
use std::sync::Arc;
use std::{io, iter};

use super::{LABEL_BYTES, ProtectedDisk, ProtectedLayout};
use crate::{Backend, BlockingChannel, Error, Info, OpKind};

/// Every label starts with this. The version of the layout follows.
const PREFIX: &str = "Longbus protected disk, ";
/// What follows instead while a disk is being formatted. No settings match it.
const UNFINISHED: &str = "formatting unfinished";
/// The most that is read to find out whether a disk is empty. Holes do not count.
const MAX_SCAN_BYTES: u64 = 1 << 30;
/// How much is read at once.
const PIECE_BYTES: usize = 1 << 20;
const FORMAT_REMEDY: &str = "erase and label it with `longbus format DISK`";

/// Why a disk cannot be given protection information.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LabelError {
    /// The disk, or what it holds, does not suit. This gives the cause and a remedy.
    #[error("{0}")]
    Refused(String),
    /// The disk could not be used.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Error> for LabelError {
    fn from(error: Error) -> Self {
        Self::Io(io::Error::other(error))
    }
}

/// What a disk that can be served with protection holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Found {
    Label,
    Zeros,
}

/// These wait for the disk, and no change to it may be in flight meanwhile.
impl ProtectedDisk {
    /// Checks the label of `below`, or writes one if the disk is all zeros.
    pub fn new(below: Arc<dyn Backend>, layout: ProtectedLayout) -> Result<Self, LabelError> {
        let info = below.info();
        if inspect(&below, layout, &info)? == Found::Zeros {
            write_label(&mut BlockingChannel::open(&below)?, &label_for(layout, &info))?;
        }
        Ok(Self { below, layout, block_bytes: info.block_bytes })
    }

    /// Refuses what [`new`](Self::new) would, and writes nothing.
    pub fn check(below: &Arc<dyn Backend>, layout: ProtectedLayout) -> Result<(), LabelError> {
        inspect(below, layout, &below.info()).map(drop)
    }

    /// The line that a disk is labelled with, if it has one. A host can write the same bytes to a
    /// plain disk.
    pub fn label_of(disk: &Arc<dyn Backend>) -> Result<Option<String>, LabelError> {
        if disk.info().size_bytes < LABEL_BYTES.into() {
            return Ok(None);
        }
        Ok(line_of(&BlockingChannel::open_briefly(disk)?.read(0, LABEL_BYTES as usize)?))
    }

    /// Erases a disk, and labels it. If this is interrupted, the disk is either as it was, or has
    /// a label that no settings match.
    pub fn format(disk: &Arc<dyn Backend>, layout: ProtectedLayout) -> Result<(), LabelError> {
        let info = disk.info();
        check_storage(layout, &info)?;
        let mut channel = BlockingChannel::open(disk)?;
        write_label(&mut channel, &padded(UNFINISHED))?;
        let start = u64::from(LABEL_BYTES);
        if !info.deallocate_reads_zeros && info.discard_granularity_bytes > 0 {
            // Zeros would fill a thin volume, so they are written only where a discard leaves none.
            channel.run(OpKind::Discard, start, info.size_bytes - start)?;
            for (offset, len) in extents(&**disk, start).flat_map(pieces) {
                if !is_zero(&channel.read(offset, len)?) {
                    channel.run(OpKind::WriteZeroes, offset, len as u64)?;
                }
            }
        } else {
            for extent in extents(&**disk, start) {
                channel.run(OpKind::WriteZeroes, extent.start, extent.end - extent.start)?;
            }
        }
        channel.flush()?;
        Ok(write_label(&mut channel, &label_for(layout, &info))?)
    }
}

fn inspect(
    disk: &Arc<dyn Backend>,
    layout: ProtectedLayout,
    info: &Info,
) -> Result<Found, LabelError> {
    check_storage(layout, info)?;
    let mut channel = BlockingChannel::open(disk)?;
    // With one byte more, this is the first operation on part of a block, which must not race with
    // any change: see `Info::byte_addressable`.
    let found = channel.read(0, LABEL_BYTES as usize + 1)?;
    let found = &found[..LABEL_BYTES as usize];
    if found == label_for(layout, info) {
        return Ok(Found::Label);
    }
    let unformatted = |cause| Err(LabelError::Refused(format!("{cause}; {FORMAT_REMEDY}")));
    match line_of(found) {
        Some(line) if line.ends_with(UNFINISHED) => return unformatted("formatting was cut short"),
        Some(line) => {
            let cause = format!("it is labelled {line:?}; give it those settings");
            return Err(LabelError::Refused(cause));
        }
        None if !is_zero(found) => return unformatted("it holds other data"),
        None if info.read_only => return unformatted("it is read-only, with no label"),
        None => {}
    }
    let mut stored_bytes = 0;
    for extent in extents(&**disk, 0) {
        stored_bytes += extent.end - extent.start;
        if stored_bytes > MAX_SCAN_BYTES {
            return unformatted("it has no label, and over 1 GiB that may hold data");
        }
        for (offset, len) in pieces(extent) {
            if !is_zero(&channel.read(offset, len)?) {
                return unformatted("it holds other data");
            }
        }
    }
    Ok(Found::Zeros)
}

fn check_storage(layout: ProtectedLayout, info: &Info) -> Result<(), LabelError> {
    let cause = if !matches!((layout.protection_type, layout.guard_bits), (1..=3, 16 | 64)) {
        "there is no such kind; use type 1, 2 or 3, and a guard of 16 or 64 bits"
    } else if !info.byte_addressable {
        "its storage takes only whole blocks; use a file, device or memory"
    } else if info.size_bytes < u64::from(LABEL_BYTES) + 2 * u64::from(info.block_bytes) {
        "it is too small; make it larger"
    } else {
        return Ok(());
    };
    Err(LabelError::Refused(cause.to_owned()))
}

fn label_for(layout: ProtectedLayout, Info { block_bytes, .. }: &Info) -> Vec<u8> {
    let ProtectedLayout { protection_type: kind, guard_bits } = layout;
    padded(&format!("format 1: blocks of {block_bytes}, type {kind}, {guard_bits}-bit guard"))
}

fn padded(text: &str) -> Vec<u8> {
    let mut label = format!("{PREFIX}{text}\n").into_bytes();
    label.resize(LABEL_BYTES as usize, 0);
    label
}

fn line_of(label: &[u8]) -> Option<String> {
    let line = label.iter().take_while(|byte| matches!(byte, b' '..=b'~')).take(100);
    label.starts_with(PREFIX.as_bytes()).then(|| line.copied().map(char::from).collect())
}

/// The line lies within one sector, so a power cut leaves all of it or none.
fn write_label(channel: &mut BlockingChannel, label: &[u8]) -> Result<(), Error> {
    channel.write(0, label)?;
    channel.flush()
}

/// The ranges from `start` on that are not holes.
fn extents(disk: &dyn Backend, start: u64) -> impl Iterator<Item = Range<u64>> {
    iter::successors(disk.next_data(start), |last| disk.next_data(last.end))
}

/// The offset and length of each read that a range takes.
fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let len_at = move |at| usize::try_from(end - at).unwrap_or(usize::MAX).min(PIECE_BYTES);
    (start..end).step_by(PIECE_BYTES).map(move |at| (at, len_at(at)))
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

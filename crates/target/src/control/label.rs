//! The label of a protected disk, and how a disk comes by one.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use longbus_block::{Backend, Info, OpKind};
use longbus_wire::protection::Guard;

use super::blocking::Blocking;
use crate::Error;
use crate::model::protection::{LABEL_BYTES, Protection, is_zero};

/// Every label starts with this. The version of the layout follows.
const PREFIX: &str = "Longbus protected disk, ";
/// What follows instead while a disk is being formatted. No settings match it.
const UNFINISHED: &str = "formatting unfinished";
/// The most that is read to find out whether a disk is empty. Holes do not count.
const MAX_SCAN_BYTES: u64 = 1 << 30;
/// How much is read at once.
const PIECE_BYTES: u32 = 1 << 20;
const FORMAT_REMEDY: &str = "erase and label it with `longbus format DISK`";

/// What a disk that can be served with protection holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Label,
    Zeros,
}

impl Protection {
    /// The line that a disk is labelled with, if it has one. A host can write the same bytes to a
    /// plain disk. This waits for the disk.
    pub fn label_of(backend: &Arc<dyn Backend>) -> Result<Option<String>, Error> {
        if backend.info().size_bytes < LABEL_BYTES.into() {
            return Ok(None);
        }
        Blocking::open(backend)?.read(0..LABEL_BYTES.into(), line_of)
    }

    /// Erases a disk that is not being served, and labels it. If this is interrupted, the disk is
    /// either as it was, or has a label that no settings match. This waits for the disk.
    pub fn format_disk(self, backend: &Arc<dyn Backend>) -> Result<(), Error> {
        let info = backend.info();
        check_storage(&info)?;
        let mut disk = Blocking::open(backend)?;
        write_label(&mut disk, &padded(UNFINISHED))?;
        let start = u64::from(LABEL_BYTES);
        if !info.deallocate_reads_zeros && info.discard_granularity_bytes > 0 {
            // Zeros would fill a thin volume, so they are written only where a discard leaves none.
            disk.change(OpKind::Discard, start..info.size_bytes)?;
            for piece in extents(&**backend, start).flat_map(pieces) {
                if !disk.read(piece.clone(), is_zero)? {
                    disk.change(OpKind::WriteZeroes, piece)?;
                }
            }
        } else {
            for extent in extents(&**backend, start) {
                disk.change(OpKind::WriteZeroes, extent)?;
            }
        }
        disk.run(OpKind::Flush, &[])?;
        write_label(&mut disk, &self.label_for(&info))
    }

    /// Checks a disk's label, or writes one if the disk is all zeros.
    pub(crate) fn label(self, backend: &Arc<dyn Backend>, info: &Info) -> Result<(), Error> {
        if self.check(backend, info)? == Found::Zeros {
            write_label(&mut Blocking::open(backend)?, &self.label_for(info))?;
        }
        Ok(())
    }

    /// Refuses what [`label`](Self::label) would, and writes nothing.
    pub(crate) fn check(self, backend: &Arc<dyn Backend>, info: &Info) -> Result<Found, Error> {
        check_storage(info)?;
        let wanted = self.label_for(info);
        let mut disk = Blocking::open(backend)?;
        // With one byte more, this is the first operation on part of a block, which must not race
        // with any change: see `Info::byte_addressable`.
        let found = disk.read(0..u64::from(LABEL_BYTES) + 1, |it| it[..wanted.len()].to_vec())?;
        if found == wanted {
            return Ok(Found::Label);
        }
        let holds_data = || refusal(info, &format!("it holds other data; {FORMAT_REMEDY}"));
        match line_of(&found) {
            Some(line) if line.ends_with(UNFINISHED) => {
                return Err(refusal(info, &format!("formatting was cut short; {FORMAT_REMEDY}")));
            }
            Some(line) => {
                let cause = format!("it is labelled {line:?}; give it those settings");
                return Err(refusal(info, &cause));
            }
            None if !is_zero(&found) => return Err(holds_data()),
            None if info.read_only => {
                return Err(refusal(
                    info,
                    &format!("it is read-only, with no label; {FORMAT_REMEDY}"),
                ));
            }
            None => {}
        }
        let mut stored_bytes = 0;
        for extent in extents(&**backend, 0) {
            stored_bytes += extent.end - extent.start;
            if stored_bytes > MAX_SCAN_BYTES {
                let cause = "it has no label, and over 1 GiB that may hold data";
                return Err(refusal(info, &format!("{cause}; {FORMAT_REMEDY}")));
            }
            for piece in pieces(extent) {
                if !disk.read(piece, is_zero)? {
                    return Err(holds_data());
                }
            }
        }
        Ok(Found::Zeros)
    }

    fn label_for(self, Info { block_bytes, .. }: &Info) -> Vec<u8> {
        let bits = if self.format.guard == Guard::Crc16 { 16 } else { 64 };
        let kind = self.format.kind as u8;
        padded(&format!("format 1: blocks of {block_bytes}, type {kind}, {bits}-bit guard"))
    }
}

fn check_storage(info: &Info) -> Result<(), Error> {
    if !info.byte_addressable {
        Err(refusal(info, "its storage takes only whole blocks; use a file, device or memory"))
    } else if info.size_bytes < u64::from(LABEL_BYTES + 2 * info.block_bytes) {
        Err(refusal(info, "it is too small; make it larger"))
    } else {
        Ok(())
    }
}

fn refusal(Info { description, .. }: &Info, cause: &str) -> Error {
    Error::Invalid(format!("{description} cannot have protection information: {cause}"))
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
fn write_label(disk: &mut Blocking, label: &[u8]) -> Result<(), Error> {
    disk.run(OpKind::Write, label)?;
    disk.run(OpKind::Flush, &[]).map(drop)
}

/// The ranges from `start` on that are not holes.
fn extents(backend: &dyn Backend, start: u64) -> impl Iterator<Item = Range<u64>> {
    iter::successors(backend.next_data(start), |last| backend.next_data(last.end))
}

fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end)
        .step_by(PIECE_BYTES as usize)
        .map(move |at| at..end.min(at + u64::from(PIECE_BYTES)))
}

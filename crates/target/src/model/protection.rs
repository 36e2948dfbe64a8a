//! How a namespace with protection information lies on its disk.
//!
//! The first 4,096 bytes are a label: one line of text, then zeros. After it, each block is followed
//! by its protection information with every bit inverted. Space that was never written, or was
//! deallocated, thus reads as information of all ones, which is what NVMe asks for.

use longbus_block::{Backend, Info, OpKind};
use longbus_wire::protection::{Format, Guard, Tags};
use longbus_wire::{Command, Status};

use std::sync::Arc;

use crate::Error;
use crate::control::Blocking;

pub(crate) const LABEL_BYTES: u32 = 4096;
/// The label starts with this, whose number is the version of the layout.
const LABEL: &str = "Longbus protected disk, format 1";

/// Protection information for a namespace. It takes room on the disk, so there are fewer blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protection {
    /// Its kind.
    pub format: Format,
    /// Insert and strip: hosts see plain blocks, and the target makes and checks the information.
    pub hidden: bool,
}

impl Protection {
    /// Protection information that hosts see, or that is `hidden` from them.
    pub fn new(format: Format, hidden: bool) -> Self {
        Self { format, hidden }
    }

    /// The tags that apply to a range at `slba`, of which the host said `asked`.
    #[inline]
    pub(crate) fn tags(self, asked: Tags, slba: u64) -> Tags {
        match self.hidden {
            true => Tags::new(Tags::ACTION | Tags::CHECK_GUARD | Tags::CHECK_REFERENCE, slba),
            false => asked,
        }
    }

    /// The tags that apply to a block command.
    #[inline]
    pub(crate) fn tags_of(self, command: &Command) -> Tags {
        self.tags(Tags::of(command), command.slba())
    }

    /// Checks a block that was read from the disk, and leaves its information as hosts see it.
    #[inline]
    pub(crate) fn load(
        self,
        tags: Tags,
        index: u32,
        data: &[u8],
        information: &mut [u8],
    ) -> Result<(), Status> {
        // Nobody can have stored information of all ones here, so the block was never written.
        if self.hidden && is_zero(information) && !is_zero(data) {
            return Err(Status::GUARD_CHECK_ERROR);
        }
        invert(information);
        self.format.check(tags, index, data, information)
    }

    /// Checks a disk's label, or writes one if the disk starts with zeros.
    pub(crate) fn label(self, backend: &Arc<dyn Backend>, info: &Info) -> Result<(), Error> {
        let Info { description, block_bytes, .. } = info;
        let refuse = |cause: &str| {
            Err(Error::Invalid(format!(
                "{description} cannot have protection information: {cause}"
            )))
        };
        if !info.byte_addressable {
            return refuse("its storage takes only whole sectors; serve it without direct I/O");
        }
        if info.size_bytes < u64::from(LABEL_BYTES + 2 * block_bytes) {
            return refuse("it is too small; make it larger");
        }
        let bits = if self.format.guard == Guard::Crc16 { 16 } else { 64 };
        let kind = self.format.kind as u8;
        let mut wanted =
            format!("{LABEL}: blocks of {block_bytes}, type {kind}, {bits}-bit guard\n")
                .into_bytes();
        wanted.resize(LABEL_BYTES as usize, 0);
        let mut disk = Blocking::open(backend)?;
        let found = disk.run(OpKind::Read, &vec![0; wanted.len()])?;
        if is_zero(&found) && !info.read_only {
            disk.run(OpKind::Write, &wanted)?;
            return disk.run(OpKind::Flush, &[]).map(drop);
        }
        match found.split(|&byte| byte == b'\n').next().map(String::from_utf8_lossy) {
            _ if found == wanted => Ok(()),
            Some(line) if line.starts_with("Longbus") => refuse(&format!(
                "it is labelled {:?}; give it those settings",
                line.chars().take(100).collect::<String>()
            )),
            _ => refuse("it holds other data; start with an empty, writable disk"),
        }
    }
}

/// Turns protection information into its stored form, or back.
#[inline]
pub(crate) fn invert(information: &mut [u8]) {
    information.iter_mut().for_each(|byte| *byte = !*byte);
}

#[inline]
fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

//! How a namespace with protection information lies on its disk.
//!
//! The first 4,096 bytes are a label: one line of text, then zeros. After it, each block is followed
//! by its protection information with every bit inverted. Space that was never written, or was
//! deallocated, thus reads as information of all ones, which is what NVMe asks for.

use longbus_wire::protection::{Format, Tags};
use longbus_wire::{Command, Status};

pub(crate) const LABEL_BYTES: u32 = 4096;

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
}

/// Turns protection information into its stored form, or back.
#[inline]
pub(crate) fn invert(information: &mut [u8]) {
    information.iter_mut().for_each(|byte| *byte = !*byte);
}

#[inline]
pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

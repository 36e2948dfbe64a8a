//! A namespace's protection information, and the checks that NVMe asks for.

use longbus_block::ProtectedLayout;
use longbus_wire::protection::{Format, Guard, Tags};
use longbus_wire::{Command, Status};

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

    /// What its disk must be labelled with.
    pub(crate) fn layout(self) -> ProtectedLayout {
        let guard_bits = if self.format.guard == Guard::Crc16 { 16 } else { 64 };
        ProtectedLayout::new(self.format.kind as u8, guard_bits)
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

    /// Checks a block that was read from the disk.
    #[inline]
    pub(crate) fn verify(
        self,
        tags: Tags,
        index: u32,
        data: &[u8],
        information: &[u8],
    ) -> Result<(), Status> {
        // Nobody can have stored information of all ones here, so the block was never written.
        if self.hidden && is_all(u8::MAX, information) && !is_all(0, data) {
            return Err(Status::GUARD_CHECK_ERROR);
        }
        self.format.check(tags, index, data, information)
    }
}

#[inline]
fn is_all(value: u8, bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | (byte ^ value)) == 0
}

//! A disk's protection information, and the commands that pass through to it.

use longbus_block::ProtectedLayout;
use longbus_wire::protection::{Format, Guard, Type};
use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Protection {
    #[serde(rename = "type")]
    pub kind: u8,
    #[serde(default = "short_guard")]
    pub guard_bits: u8,
}

fn short_guard() -> u8 {
    16
}

impl Protection {
    pub fn format(self) -> Result<Format, Error> {
        let kind = match self.kind {
            1 => Type::One,
            2 => Type::Two,
            3 => Type::Three,
            other => {
                return Err(Error::invalid(format!(
                    "there is no protection type {other}; use 1, 2 or 3"
                )));
            }
        };
        match self.guard_bits {
            16 => Ok(Format::new(kind, Guard::Crc16)),
            64 => Ok(Format::new(kind, Guard::Crc64)),
            other => {
                Err(Error::invalid(format!("a {other}-bit guard is not supported; use 16 or 64")))
            }
        }
    }

    /// The metadata of a block.
    pub fn bytes(self) -> u8 {
        self.layout().metadata_bytes()
    }

    /// The size of a disk on which hosts find `size_bytes`.
    pub fn room_for(self, size_bytes: u64, block_bytes: u32) -> u64 {
        self.layout().room_for(size_bytes, block_bytes)
    }

    /// How many blocks a disk of `size_bytes` has.
    pub fn blocks_in(self, size_bytes: u64, block_bytes: u32) -> u64 {
        self.layout().blocks_in(size_bytes, block_bytes)
    }

    fn layout(self) -> ProtectedLayout {
        ProtectedLayout::new(self.kind, self.guard_bits)
    }
}

/// The opcodes that a local NVMe namespace receives as they are.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passthrough {
    pub io: Vec<u8>,
    pub admin: Vec<u8>,
}

//! A disk's protection information, and the commands that pass through to it.

use longbus_wire::protection::{Format, Guard, Type};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The room that the target keeps for its label at the start of a protected disk.
const LABEL_BYTES: u64 = 4096;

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
        if self.guard_bits == 64 { 16 } else { 8 }
    }

    /// The size of a disk on which hosts find `size_bytes`.
    pub fn room_for(self, size_bytes: u64, block_bytes: u32) -> u64 {
        let block_bytes = u64::from(block_bytes);
        let metadata =
            (size_bytes / block_bytes * u64::from(self.bytes())).next_multiple_of(block_bytes);
        size_bytes.saturating_add(metadata + LABEL_BYTES)
    }

    /// How many blocks a disk of `size_bytes` has.
    pub fn blocks_in(self, size_bytes: u64, block_bytes: u32) -> u64 {
        size_bytes.saturating_sub(LABEL_BYTES) / (u64::from(block_bytes) + u64::from(self.bytes()))
    }
}

/// The opcodes that a local NVMe namespace receives as they are.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passthrough {
    pub io: Vec<u8>,
    pub admin: Vec<u8>,
}

//! Finding a controller's namespaces.

use longbus_wire::Command;
use longbus_wire::identify::{self, cns, nidt};
use longbus_wire::opcode::nvm;
use longbus_wire::protection::{Format, Guard, Tags, Type};
use longbus_wire::zerocopy::little_endian::U32;

use crate::{Controller, Error, Result};

const MAX_NAMESPACES: usize = 65_536;
const IDS_PER_PAGE: usize = identify::BYTES / 4;

/// An active namespace, as one controller described it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Namespace {
    /// Its NSID.
    pub id: u32,
    /// Its size in blocks. In bytes, that fits a `u64`.
    pub block_count: u64,
    /// The size of a block: a power of two, at least 512.
    pub block_bytes: u32,
    /// Metadata with each block. Block commands are refused unless that is all `protection`.
    pub metadata_bytes: u16,
    /// Its protection information, which block commands have the controller make and check.
    pub protection: Option<Format>,
    /// The most that one Read or Write moves: a whole number of blocks.
    pub max_transfer_bytes: u32,
    /// Whether it is write protected.
    pub read_only: bool,
    /// Its UUID, if it has one.
    pub uuid: Option<[u8; 16]>,
    /// Its NGUID, if it has one.
    pub nguid: Option<[u8; 16]>,
    /// Its EUI-64, if it has one.
    pub eui64: Option<[u8; 8]>,
}

impl Namespace {
    /// Its size in bytes.
    pub fn size_bytes(&self) -> u64 {
        self.block_count * u64::from(self.block_bytes)
    }

    /// A Read, Write, Compare or Write Zeroes of `len_bytes` from block `first` on.
    #[inline]
    pub fn command(&self, opcode: u8, first: u64, len_bytes: usize) -> Result<Command> {
        if self.metadata_bytes != 0 && self.protection.is_none() {
            return Err(Error::Unsupported("a namespace with metadata".into()));
        }
        let shift = self.block_bytes.trailing_zeros();
        let blocks = len_bytes >> shift;
        match u16::try_from(blocks.wrapping_sub(1)) {
            Ok(nlb) if blocks << shift == len_bytes => {
                let mut command = Command::blocks(opcode, self.id, first, nlb);
                if let Some(format) = self.protection {
                    let checks = match (opcode, format.kind) {
                        (nvm::WRITE_ZEROES, _) => 0,
                        (_, Type::Three) => Tags::CHECK_GUARD,
                        _ => Tags::CHECK_GUARD | Tags::CHECK_REFERENCE,
                    };
                    Tags::new(Tags::ACTION | checks, first).apply(&mut command);
                }
                Ok(command)
            }
            _ => Err(Error::Argument("a command covers 1 to 65,536 whole blocks")),
        }
    }
}

impl Controller {
    /// The identifiers of the active namespaces, in order. More than 65,536 is an error.
    pub fn namespace_ids(&self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        loop {
            let (known, after) = (ids.len(), ids.last().copied().unwrap_or(0));
            let page: [U32; IDS_PER_PAGE] =
                self.fetch(identify::command(cns::ACTIVE_NAMESPACES, after))?;
            ids.extend(page.iter().map(|id| id.get()).take_while(|&id| id != 0));
            if !ids.is_sorted_by(|a, b| a < b) {
                return Err(Error::Reply("lists its namespaces out of order"));
            }
            if ids.len() > MAX_NAMESPACES {
                return Err(Error::Reply("lists more than 65,536 namespaces"));
            }
            // The two highest identifiers cannot be asked about.
            if ids.len() < known + IDS_PER_PAGE || ids.last() >= Some(&(u32::MAX - 1)) {
                return Ok(ids);
            }
        }
    }

    /// A namespace's protection information, if that is all of its metadata.
    fn protection(&self, id: u32, data: &identify::Namespace) -> Result<Option<Format>> {
        let kind = match data.dps & 7 {
            1 => Type::One,
            2 => Type::Two,
            3 => Type::Three,
            _ => return Ok(None),
        };
        let guard = match data.format().ms.get() {
            8 => Guard::Crc16,
            16 => {
                let more: identify::NvmNamespace =
                    self.fetch(identify::command(cns::COMMAND_SET_NAMESPACE, id))?;
                if more.elbaf[data.format_index()] != 2 << 7 {
                    return Ok(None);
                }
                Guard::Crc64
            }
            _ => return Ok(None),
        };
        Ok(Some(Format::new(kind, guard)))
    }

    /// Describes an active namespace of the NVM command set.
    pub fn namespace(&self, id: u32) -> Result<Namespace> {
        let data: identify::Namespace = self.fetch(identify::command(cns::NAMESPACE, id))?;
        let (format, block_count) = (data.format(), data.nsze.get());
        if block_count == 0 && format.lbads == 0 {
            return Err(Error::Reply("has no active namespace with that ID"));
        }
        if !(9..=30).contains(&format.lbads) || block_count > u64::MAX >> format.lbads {
            return Err(Error::Reply("reports an impossible block size or capacity"));
        }
        let block_bytes = 1_u32 << format.lbads;
        if block_bytes > self.max_transfer_bytes() {
            return Err(Error::Reply("has blocks larger than its largest transfer"));
        }
        let descriptors = match self.fetch(identify::command(cns::DESCRIPTORS, id)) {
            // Controllers older than NVMe 1.3 have no such list.
            Err(Error::Status(_)) => [0; identify::BYTES],
            other => other?,
        };
        Ok(Namespace {
            id,
            block_count,
            block_bytes,
            metadata_bytes: format.ms.get(),
            protection: self.protection(id, &data)?,
            max_transfer_bytes: self.max_transfer_bytes().min(block_bytes.saturating_mul(1 << 16)),
            read_only: data.nsattr & 1 != 0,
            uuid: descriptor(&descriptors, nidt::UUID),
            nguid: assigned(data.nguid).or_else(|| descriptor(&descriptors, nidt::NGUID)),
            eui64: assigned(data.eui64).or_else(|| descriptor(&descriptors, nidt::EUI64)),
        })
    }
}

fn assigned<const N: usize>(identifier: [u8; N]) -> Option<[u8; N]> {
    (identifier != [0; N]).then_some(identifier)
}

fn descriptor<const N: usize>(mut list: &[u8], wanted: u8) -> Option<[u8; N]> {
    while let [kind @ 1..=u8::MAX, len, _, _, rest @ ..] = list {
        let value;
        (value, list) = rest.split_at_checked(usize::from(*len))?;
        if *kind == wanted {
            return assigned(value.try_into().ok()?);
        }
    }
    None
}

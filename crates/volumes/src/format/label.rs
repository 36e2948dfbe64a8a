//! The label, which names the pool and says which part of the journal counts.

use twox_hash::XxHash3_64;
use uuid::Uuid;

use super::block::Position;
use super::{Fields, put_name};
use crate::catalog::check_name;
use crate::geometry::{Geometry, PIECE};

/// The first copy is always written first, so it is never the older.
pub(crate) const OFFSETS: [u64; 2] = [0, 64 << 10];
/// What stands in the place of each copy once a pool has been erased.
pub(crate) const ERASED: &[u8; 16] = b"Longbus, erased\n";
const MAGIC: &[u8; 16] = b"Longbus pool\n\0\0\0";
const VERSION: u32 = 1;
/// With its checksum, a label fills one sector, which a drive writes whole.
const SUMMED: usize = 504;
const DISCARD: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) uuid: Uuid,
    pub(crate) name: String,
    pub(crate) geometry: Geometry,
    /// The size of the pool, with its header.
    pub(crate) places: u32,
    /// Data goes before this place only when there is no other room.
    pub(crate) first_data_place: u32,
    pub(crate) discard: bool,
    /// The first block of the journal.
    pub(crate) start: Position,
    /// The blocks before this one are durable, and so is the data that they map.
    pub(crate) settled: u64,
}

/// Why some bytes are not a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unusable {
    Absent,
    Damaged,
    Version(u32),
}

impl Label {
    /// One piece.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.extend(VERSION.to_le_bytes());
        out.extend(self.geometry.cluster_bytes().to_le_bytes());
        out.extend(self.uuid.as_bytes());
        out.extend(self.places.to_le_bytes());
        out.extend(self.first_data_place.to_le_bytes());
        out.extend(if self.discard { DISCARD } else { 0 }.to_le_bytes());
        self.start.encode(&mut out);
        out.extend(self.settled.to_le_bytes());
        put_name(&mut out, &self.name);
        out.resize(SUMMED, 0);
        out.extend(XxHash3_64::oneshot(&out).to_le_bytes());
        out.resize(PIECE, 0);
        out
    }

    pub(crate) fn decode(piece: &[u8]) -> Result<Self, Unusable> {
        let mut fields = Fields(piece[..SUMMED].strip_prefix(MAGIC).ok_or(Unusable::Absent)?);
        if piece[SUMMED..SUMMED + 8] != XxHash3_64::oneshot(&piece[..SUMMED]).to_le_bytes() {
            return Err(Unusable::Damaged);
        }
        match fields.u32() {
            Some(version) if version != VERSION => Err(Unusable::Version(version)),
            _ => Self::decode_fields(&mut fields).ok_or(Unusable::Damaged),
        }
    }

    fn decode_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let label = Self {
            geometry: Geometry::new(fields.u32()?)?,
            uuid: fields.uuid()?,
            places: fields.u32()?,
            first_data_place: fields.u32()?,
            discard: fields.u32().filter(|flags| flags & !DISCARD == 0)? == DISCARD,
            start: Position::decode(fields)?,
            settled: fields.u64()?,
            name: fields.name()?,
        };
        let is_sound = (label.geometry.first_place()..label.places).contains(&label.start.place)
            && label.start.sequence <= label.settled
            && check_name(&label.name).is_ok();
        is_sound.then_some(label)
    }
}

//! Asymmetric namespace access: how good a path a controller is to each namespace.

use longbus_wire::log::{self, GetLogPage, lid};
use longbus_wire::zerocopy::FromBytes;
use longbus_wire::zerocopy::little_endian::U32;

use crate::{Controller, Error, Result};

/// Room for 65,536 namespaces, each in a group of its own.
const MAX_LOG_BYTES: usize = 16 + 36 * 65_536;
/// How often a log that changes between its pieces is read.
const ATTEMPTS: usize = 10;

/// How well a controller reaches a group of namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnaState {
    /// This is a path to use.
    Optimized,
    /// It works, but an optimised one is better.
    NonOptimized,
    /// Commands fail for now.
    Inaccessible,
    /// Commands fail for good.
    PersistentLoss,
    /// It is between two states.
    Changing,
}

/// Namespaces that share their [`AnaState`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AnaGroup {
    /// The group's identifier.
    pub id: u32,
    /// Its state through this controller.
    pub state: AnaState,
    /// The identifiers of its namespaces.
    pub namespaces: Vec<u32>,
}

impl Controller {
    /// Reads the ANA log, up to the size that 65,536 namespaces can take.
    pub fn ana_groups(&self) -> Result<Vec<AnaGroup>> {
        let id = self.identity();
        let most = 16 + 32 * u64::from(id.nanagrpid.get()) + 4 * u64::from(id.mnan.get());
        let mut page = vec![0; usize::try_from(most).unwrap_or(usize::MAX).min(MAX_LOG_BYTES)];
        let step = self.max_transfer_bytes() as usize;
        let read = |offset: usize, len| GetLogPage::new(lid::ANA, offset as u64, len).command(0);
        for _ in 0..ATTEMPTS {
            for (index, piece) in page.chunks_mut(step).enumerate() {
                self.fetch_into(read(index * step, piece.len() as u64), piece)?;
            }
            // The header counts changes.
            if page.len() <= step || page[..16] == self.fetch::<[u8; 16]>(read(0, 16))? {
                return parse(&page).ok_or(Error::Reply("has a malformed ANA log"));
            }
        }
        Err(Error::Reply("keeps changing its ANA log"))
    }
}

fn parse(page: &[u8]) -> Option<Vec<AnaGroup>> {
    let (header, mut rest) = log::AnaHeader::read_from_prefix(page).ok()?;
    let next = |_| {
        let (group, after) = log::AnaGroup::read_from_prefix(rest).ok()?;
        let count = group.nnsids.get() as usize;
        let (ids, after) = <[U32]>::ref_from_prefix_with_elems(after, count).ok()?;
        rest = after;
        let state = match group.state & 0xf {
            1 => AnaState::Optimized,
            2 => AnaState::NonOptimized,
            3 => AnaState::Inaccessible,
            4 => AnaState::PersistentLoss,
            0xf => AnaState::Changing,
            _ => return None,
        };
        let namespaces = ids.iter().map(|id| id.get()).collect();
        Some(AnaGroup { id: group.grpid.get(), state, namespaces })
    };
    (0..header.ngrps.get()).map(next).collect()
}

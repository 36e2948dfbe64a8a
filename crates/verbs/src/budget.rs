//! Turning a budget in bytes into the size of a queue.

use crate::provider::Costs;
use crate::{Capacity, Device, Error, Result};

/// How large a queue should be. The default is the provider's budget.
///
/// Under a budget, `pieces` and `inline_bytes` are hints and all the rest goes to depth. If that
/// falls short of the `depth` hint, inline data is given up first, and then pieces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    limit: Limit,
    depth: usize,
    pieces: Option<usize>,
    inline_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Limit {
    #[default]
    Default,
    Bytes(usize),
    Exact,
}

/// Enough for a header and its data.
const DEFAULT_PIECES: usize = 2;

impl Size {
    /// As many requests as fit in `bytes` of the provider's queue memory.
    pub fn budget(bytes: usize) -> Self {
        Self { limit: Limit::Bytes(bytes), ..Self::default() }
    }

    /// Exactly `depth` requests, with exactly the pieces and inline data asked for, or an error.
    pub fn exact(depth: usize) -> Self {
        Self { limit: Limit::Exact, depth, ..Self::default() }
    }

    /// Asks for at least this many requests.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Asks for this many scatter-gather entries in each request. The default is 2.
    pub fn pieces(self, pieces: usize) -> Self {
        Self { pieces: Some(pieces.max(1)), ..self }
    }

    /// Asks for this much inline data in each send. The default is none.
    pub fn inline_bytes(self, inline_bytes: usize) -> Self {
        Self { inline_bytes, ..self }
    }

    fn split(self, rules: Rules) -> Result<Capacity> {
        let pieces = self.pieces.unwrap_or(DEFAULT_PIECES.min(rules.most.pieces));
        let asked = Capacity { depth: self.depth, pieces, inline_bytes: self.inline_bytes };
        let mut size = Capacity {
            depth: asked.depth.clamp(1, rules.most.depth.max(1)),
            pieces: pieces.min(rules.most.pieces),
            inline_bytes: asked.inline_bytes.min(rules.most.inline_bytes),
        };
        let budget = match self.limit {
            Limit::Exact if size == asked => return Ok(size),
            Limit::Exact => return Err(Error::Invalid("the device has no queue of that size")),
            Limit::Default => rules.default_bytes,
            Limit::Bytes(bytes) => bytes,
        };
        // Pieces and inline data share an entry's room.
        let room = (budget / size.depth).saturating_sub(rules.entry_bytes).max(rules.piece_bytes);
        size.inline_bytes = size.inline_bytes.min(room);
        size.pieces = size.pieces.min(room / rules.piece_bytes);
        let entry = rules.entry_bytes + size.inline_bytes.max(size.pieces * rules.piece_bytes);
        size.depth = (budget / entry).min(rules.most.depth);
        if size.depth == 0 {
            return Err(Error::Invalid("the budget is too small for one request"));
        }
        Ok(size)
    }
}

/// The queues that a [`Size`] can describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueKind {
    /// A queue pair's send queue.
    Send,
    /// A queue pair's receive queue.
    Receive,
    /// A shared receive queue.
    SharedReceive,
}

#[derive(Clone, Copy)]
struct Rules {
    default_bytes: usize,
    entry_bytes: usize,
    piece_bytes: usize,
    most: Capacity,
}

impl Device {
    /// The budget that suits this provider, in bytes. More mostly costs cache misses.
    pub fn default_budget(&self, kind: QueueKind) -> usize {
        self.rules(kind).default_bytes
    }

    /// What a queue of `size` would be granted.
    pub fn capacity(&self, kind: QueueKind, size: Size) -> Result<Capacity> {
        size.split(self.rules(kind))
    }

    fn rules(&self, kind: QueueKind) -> Rules {
        let costs @ Costs { piece_bytes, .. } = self.raw.costs();
        let limits = self.attributes();
        let (default_bytes, entry_bytes, inline_bytes) = match kind {
            QueueKind::Send => {
                (costs.send_budget_bytes, costs.send_entry_bytes, costs.max_inline_bytes)
            }
            _ => (costs.receive_budget_bytes, costs.receive_entry_bytes, 0),
        };
        let shared = kind == QueueKind::SharedReceive;
        let depth = if shared { limits.max_shared_depth } else { limits.max_depth };
        let most = Capacity { depth, pieces: limits.max_pieces, inline_bytes };
        Rules { default_bytes, entry_bytes, piece_bytes, most }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_split_by_the_hints() {
        let most = Capacity { depth: 1000, pieces: 8, inline_bytes: 256 };
        let rules = Rules { default_bytes: 6400, entry_bytes: 32, piece_bytes: 16, most };
        let cases = [
            ("default", Size::default(), Some((100, 2, 0))),
            ("one piece", Size::budget(4800).pieces(1), Some((100, 1, 0))),
            (
                "inline shares room",
                Size::budget(9600).pieces(4).inline_bytes(64),
                Some((100, 4, 64)),
            ),
            (
                "hints are capped",
                Size::budget(2880).pieces(99).inline_bytes(999),
                Some((10, 8, 256)),
            ),
            (
                "depth wins",
                Size::budget(6400).pieces(8).inline_bytes(256).depth(100),
                Some((100, 2, 32)),
            ),
            ("depth out of reach", Size::budget(480).depth(100), Some((10, 1, 0))),
            ("huge", Size::budget(usize::MAX), Some((1000, 2, 0))),
            ("tiny", Size::budget(47), None),
            ("exact", Size::exact(7).pieces(3).inline_bytes(9), Some((7, 3, 9))),
            ("exact, too deep", Size::exact(1001), None),
            ("exact, empty", Size::exact(0), None),
            ("exact, too wide", Size::exact(1).pieces(9), None),
        ];
        for (case, size, expected) in cases {
            let got = size.split(rules).ok().map(|got| (got.depth, got.pieces, got.inline_bytes));
            assert_eq!(got, expected, "{case}");
        }
    }
}

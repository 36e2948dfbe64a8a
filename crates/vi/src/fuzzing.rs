//! The fuzzers' way to the private parsers. Only they and the tests build it.

use crate::admission::Admission;
use crate::{Discard, Filter, Mac, UdpHeaders};

/// Does all that is done with a frame that station 02:00:00:00:00:01 receives in pieces.
pub fn judge(frame: &[u8], piece_bytes: usize) -> Result<(), Discard> {
    assert!(Filter::matching(frame).count() <= 8);
    let _ = UdpHeaders::parse(frame);
    Admission::new(Mac([2, 0, 0, 0, 0, 1]), true).check(frame.chunks(piece_bytes))
}

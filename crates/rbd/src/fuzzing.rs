//! The fuzzers' way to the private parsers. Only they and the tests build it.

use crate::ledger::Ledger;

/// Reads a ledger and, if it is one, takes identifiers from it and writes it back.
pub fn use_ledger(stored: &[u8]) -> bool {
    let Ok(mut ledger) = Ledger::decode(stored) else { return false };
    let me = ledger.members.keys().next().copied().unwrap_or_default();
    let taken = ledger.take_ids(me, 1..=64, 8);
    assert!(ledger.keep_ids(me, &taken).is_empty(), "an identifier was given twice");
    assert_eq!(Ledger::decode(&ledger.encode().unwrap()).unwrap(), ledger);
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Member;

    #[test]
    fn a_ledger_with_any_byte_changed_is_refused_or_usable() {
        let mut ledger = Ledger::new();
        ledger.members.insert(11, Member::new("192.0.2.1:0/5".into(), &[1, 2, 65535].into()));
        let stored = ledger.encode().unwrap().trim_ascii_end().to_vec();
        let with =
            |at: usize, byte| use_ledger(&[&stored[..at], &[byte], &stored[at + 1..]].concat());
        let changes = (0..stored.len()).flat_map(|at| b"09-\n".map(|byte| with(at, byte)));
        assert!(changes.filter(|&usable| usable).count() > 50);
    }
}

//! The object in which the gateways of an image keep what they share.
//!
//! It is one line of JSON, and then the bytes of the record. Its attribute `stamp` is the revision,
//! least significant byte first, and then the bytes of the birth.
//!
//! A field with a default is unknown to the first release, which drops it when it stores a ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::client::Stamp;

const VERSION: u32 = 1;
/// How long the identifiers of a member that was shut out are kept from others: 30 days.
const EVICTED_SECONDS: u64 = 2_592_000;
/// The least size of a stored ledger.
const ROOM_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Ledger {
    version: u32,
    /// Tells it from one that was made after it had been deleted.
    pub birth: Uuid,
    /// Counts every change.
    pub revision: u64,
    /// The revision at which the record last changed.
    pub record_revision: u64,
    /// Counts the members that were put on the blocklist.
    pub evictions: u64,
    /// Identifiers are taken from here up, so that one is reused as late as can be.
    next_id: u16,
    /// Every client that may write to the image.
    pub members: BTreeMap<u64, Member>,
    /// Members that were shut out, and may still have hosts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub evicted: BTreeMap<u64, Evicted>,
    #[serde(skip)]
    pub record: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Member {
    /// What the blocklist would know it by.
    pub address: String,
    /// Its controller identifiers, as runs from the first to the last.
    ids: Vec<(u16, u16)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answers_inquiries: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Evicted {
    pub member: Member,
    /// When it is forgotten, in seconds since 1970.
    until: u64,
}

impl Member {
    pub fn new(address: String, ids: &BTreeSet<u16>) -> Self {
        let mut runs: Vec<(u16, u16)> = Vec::new();
        for &id in ids {
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == id => *last = id,
                _ => runs.push((id, id)),
            }
        }
        Self { address, ids: runs, answers_inquiries: true }
    }

    pub fn ids(&self) -> impl Iterator<Item = u16> {
        self.ids.iter().flat_map(|&(first, last)| first..=last)
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self { version: VERSION, birth: Uuid::new_v4(), ..Self::default() }
    }

    /// `None` until it has been stored.
    pub fn stamp(&self) -> Option<Stamp> {
        (self.revision > 0).then(|| self.stamp_at(self.revision))
    }

    pub fn stamp_at(&self, revision: u64) -> Stamp {
        let mut stamp = [0; _];
        stamp[..8].copy_from_slice(&revision.to_le_bytes());
        stamp[8..].copy_from_slice(self.birth.as_bytes());
        stamp
    }

    /// The line is padded with spaces, since a full pool lets an object change but not grow.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        let rest = 1 + self.record.len();
        line.resize((line.len() + rest).next_multiple_of(ROOM_BYTES) - rest, b' ');
        Ok([&line, &b"\n"[..], &self.record].concat())
    }

    pub fn decode(stored: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut parts = stored.splitn(2, |&byte| byte == b'\n');
        let line = parts.next().unwrap_or_default();
        let record = parts.next().unwrap_or_default();
        match serde_json::from_slice(line)? {
            Versioned { version: VERSION } => {}
            Versioned { version } => {
                return Err(io::Error::other(format!(
                    "it has format {version}, of a later release"
                )));
            }
        }
        Ok(Self { record: record.to_vec(), ..serde_json::from_slice(line)? })
    }

    /// Takes a member out, and keeps its identifiers from the others.
    pub fn evict(&mut self, client: u64, now_seconds: u64) {
        if let Some(member) = self.members.remove(&client) {
            self.evictions += 1;
            self.evicted.insert(client, Evicted { member, until: now_seconds + EVICTED_SECONDS });
        }
    }

    /// Frees the identifiers of the evicted whose time is up, or whose address `has_ended`.
    pub fn forget_evicted(&mut self, now_seconds: u64, has_ended: impl Fn(&str) -> bool) {
        self.evicted.retain(|_, one| now_seconds < one.until && !has_ended(&one.member.address));
    }

    /// Every client that may have issued identifiers.
    fn holders(&self) -> impl Iterator<Item = (&u64, &Member)> {
        self.members.iter().chain(self.evicted.iter().map(|(client, one)| (client, &one.member)))
    }

    /// Gives member `me` up to `count` identifiers that no member has, and returns them.
    pub fn take_ids(
        &mut self,
        me: u64,
        within: RangeInclusive<u16>,
        count: usize,
    ) -> BTreeSet<u16> {
        let used: BTreeSet<_> = self.holders().flat_map(|(_, member)| member.ids()).collect();
        let (above, below): (Vec<_>, Vec<_>) = within.partition(|&id| id >= self.next_id);
        let free = above.into_iter().chain(below).filter(|id| !used.contains(id));
        let taken: Vec<_> = free.take(count).collect();
        self.next_id = taken.last().map_or(self.next_id, |last| last.wrapping_add(1));
        let own = self.members.get(&me).into_iter().flat_map(Member::ids);
        self.keep_ids(me, &own.chain(taken.iter().copied()).collect());
        taken.into_iter().collect()
    }

    /// Gives member `me` just these identifiers. Returns those that another member has too.
    pub fn keep_ids(&mut self, me: u64, ids: &BTreeSet<u16>) -> BTreeSet<u16> {
        self.members.entry(me).and_modify(|own| *own = Member::new(own.address.clone(), ids));
        let others = self.holders().filter(|(client, _)| **client != me);
        others.flat_map(|(_, member)| member.ids()).filter(|id| ids.contains(id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_FORMAT: &str = concat!(
        r#"{"version":1,"birth":"00000000-0000-0000-0000-000000000007","revision":9,"#,
        r#""record_revision":4,"evictions":1,"next_id":6,"members":{"#,
        r#""11":{"address":"192.0.2.1:0/5","ids":[[1,2],[5,5]]},"#,
        r#""12":{"address":"192.0.2.2:0/6","ids":[]}}}"#,
        "\nany\nbytes"
    );

    #[test]
    fn the_first_format_is_read_and_written_and_others_are_refused() {
        let ledger = Ledger::decode(FIRST_FORMAT.as_bytes()).unwrap();
        assert_eq!((ledger.revision, &ledger.record[..]), (9, &b"any\nbytes"[..]));
        let stored = String::from_utf8(ledger.encode().unwrap()).unwrap();
        assert_eq!((stored.len(), stored.replace(' ', "")), (ROOM_BYTES, FIRST_FORMAT.into()));
        assert_eq!(ledger.stamp(), Some(*b"\x09\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x07"));
        let later = Ledger::decode(br#"{"version":2}"#).unwrap_err();
        assert!(later.to_string().contains("later release"));
        assert!(
            Ledger::decode(&FIRST_FORMAT.as_bytes()[..40]).is_err() && Ledger::decode(b"").is_err()
        );
    }

    #[test]
    fn the_identifiers_of_an_evicted_member_are_kept_until_it_has_ended_or_for_30_days() {
        let mut ledger = Ledger::decode(FIRST_FORMAT.as_bytes()).unwrap();
        ledger.evict(11, 100);
        let mut ledger = Ledger::decode(&ledger.encode().unwrap()).unwrap();
        ledger.forget_evicted(99 + EVICTED_SECONDS, |_| false);
        assert_eq!(ledger.take_ids(12, 1..=5, 5), [3, 4].into());
        assert_eq!(ledger.clone().keep_ids(12, &[2, 3].into()), [2].into());
        for (seconds, has_ended) in [(100 + EVICTED_SECONDS, false), (100, true)] {
            let mut ledger = ledger.clone();
            ledger.forget_evicted(seconds, |_| has_ended);
            assert_eq!(ledger.take_ids(12, 1..=5, 5), [1, 2, 5].into());
        }
    }

    #[test]
    fn identifiers_go_round_and_none_is_given_twice() {
        let mut ledger = Ledger::decode(FIRST_FORMAT.as_bytes()).unwrap();
        assert_eq!(ledger.take_ids(12, 1..=7, 3), [6, 7, 3].into());
        assert_eq!(ledger.take_ids(11, 1..=7, 3), [4].into());
        assert_eq!(ledger.take_ids(12, 1..=7, 3), [].into());
        assert_eq!(ledger.keep_ids(12, &[2, 3].into()), [2].into());
        ledger.members.remove(&11);
        assert_eq!(ledger.take_ids(12, 1..=7, 9), [1, 4, 5, 6, 7].into());
    }
}

//! The messages as they travel. Each starts with its type, its identifier and its transaction.

use super::{Challenge, Failure, Group, Policy};
use crate::Hash;

pub type Kind = [u8; 2];

pub const NEGOTIATE: Kind = [0, 0x00];
pub const CHALLENGE: Kind = [1, 0x01];
pub const REPLY: Kind = [1, 0x02];
pub const SUCCESS1: Kind = [1, 0x03];
pub const SUCCESS2: Kind = [1, 0x04];
/// From the host.
pub const FAILURE2: Kind = [0, 0xf0];
/// From the controller.
pub const FAILURE1: Kind = [0, 0xf1];

const DHCHAP: u8 = 1;
const DESCRIPTOR_BYTES: usize = 64;
/// The room for each of a descriptor's two lists.
const LIST_BYTES: usize = 30;

/// What is left of a message. Anything after its last field is padding.
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Returns the message's kind and transaction, and its body.
    pub fn open(message: &'a [u8]) -> Result<(Kind, u16, Self), Failure> {
        let mut reader = Self(message);
        let [kind, id, _, _, low, high] = reader.array()?;
        Ok(([kind, id], u16::from_le_bytes([low, high]), reader))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Failure> {
        self.take(N)?.try_into().map_err(|_| Failure::Payload)
    }

    fn take(&mut self, len: impl Into<usize>) -> Result<&'a [u8], Failure> {
        self.0.split_off(..len.into()).ok_or(Failure::Payload)
    }

    /// The two fields that Challenge and Reply share: a public value's length, and a sequence.
    fn lengths(&mut self) -> Result<(u16, u32), Failure> {
        Ok((u16::from_le_bytes(self.array()?), u32::from_le_bytes(self.array()?)))
    }

    /// Chooses from what a Negotiate message offers.
    pub fn negotiate(mut self, policy: &Policy) -> Result<(Hash, Group), Failure> {
        let [concatenation, count] = self.array()?;
        if concatenation != 0 {
            return Err(Failure::Concatenation);
        }
        let mut all = self.take(usize::from(count) * DESCRIPTOR_BYTES)?.chunks(DESCRIPTOR_BYTES);
        let mut offer = Self(all.find(|one| one[0] == DHCHAP).ok_or(Failure::Protocol)?);
        let [_, _, hashes, groups] = offer.array()?;
        let hashes = Self(offer.take(LIST_BYTES)?).take(hashes)?;
        let groups = Self(offer.take(LIST_BYTES)?).take(groups)?;
        let hash = policy.hashes.iter().find(|&&hash| hashes.contains(&(hash as u8)));
        let group = policy.groups.iter().find(|&&group| groups.contains(&(group as u8)));
        Ok((*hash.ok_or(Failure::Hash)?, *group.ok_or(Failure::Group)?))
    }

    /// Returns the controller's choices, its challenge and its public value.
    pub fn challenge(
        mut self,
        policy: &Policy,
    ) -> Result<(Hash, Group, Challenge, &'a [u8]), Failure> {
        let [len, _, hash_id, group_id] = self.array()?;
        let hash = policy.hashes.iter().find(|&&hash| (hash as u8, hash.len()) == (hash_id, len));
        let group = policy.groups.iter().find(|&&group| group as u8 == group_id);
        let (hash, group) = (*hash.ok_or(Failure::Hash)?, *group.ok_or(Failure::Group)?);
        let (public_len, sequence) = self.lengths()?;
        let challenge = Challenge { sequence, value: self.take(len)?.into() };
        Ok((hash, group, challenge, self.take(public_len)?))
    }

    pub fn reply(mut self, hash: Hash) -> Result<Reply<'a>, Failure> {
        let [len, _, challenges, _] = self.array()?;
        let (public_len, sequence) = self.lengths()?;
        // Linux sends a sequence number even without a challenge.
        if len != hash.len() || challenges > 1 || (challenges == 1 && sequence == 0) {
            return Err(Failure::Payload);
        }
        let (response, value) = (self.take(len)?, self.take(len)?.into());
        let challenge = (challenges == 1).then_some(Challenge { sequence, value });
        Ok(Reply { response, challenge, public: self.take(public_len)? })
    }

    /// Returns the controller's response, which is empty if it gives none.
    pub fn success1(mut self) -> Result<&'a [u8], Failure> {
        let [len, _, responds, ..] = self.array::<10>()?;
        self.take(if responds == 0 { 0 } else { len })
    }

    pub fn failure(mut self) -> Failure {
        self.array().map_or(Failure::Refused, |[_, code]| Failure::from_explanation(code))
    }
}

pub struct Reply<'a> {
    pub response: &'a [u8],
    pub challenge: Option<Challenge>,
    pub public: &'a [u8],
}

fn message(kind: Kind, transaction: u16, body: &[&[u8]]) -> Vec<u8> {
    [&kind[..], &[0; 2], &transaction.to_le_bytes(), &body.concat()].concat()
}

pub fn negotiate(transaction: u16, policy: &Policy) -> Vec<u8> {
    fn list<T: PartialEq>(all: &[T], first_id: u8, chosen: &[T]) -> (u8, [u8; LIST_BYTES]) {
        let (mut count, mut ids) = (0, [0; LIST_BYTES]);
        for (id, _) in (first_id..).zip(all).filter(|(_, one)| chosen.contains(one)) {
            ids[usize::from(count)] = id;
            count += 1;
        }
        (count, ids)
    }
    let (hashes, groups) =
        (list(Hash::ALL, 1, &policy.hashes), list(Group::ALL, 0, &policy.groups));
    let start = [0, 1, DHCHAP, 0, hashes.0, groups.0];
    message(NEGOTIATE, transaction, &[&start, &hashes.1, &groups.1])
}

pub fn challenge(
    transaction: u16,
    hash: Hash,
    group: Group,
    own: &Challenge,
    public: &[u8],
) -> Vec<u8> {
    let start = [hash.len(), 0, hash as u8, group as u8];
    let (len, sequence) = (group.len().to_le_bytes(), own.sequence.to_le_bytes());
    message(CHALLENGE, transaction, &[&start, &len, &sequence, &own.value, public])
}

pub fn reply(transaction: u16, hash: Hash, group: Group, reply: &Reply<'_>) -> Vec<u8> {
    let start = [hash.len(), 0, reply.challenge.is_some().into(), 0];
    let none = Challenge { sequence: 0, value: vec![0; hash.len().into()] };
    let own = reply.challenge.as_ref().unwrap_or(&none);
    let (len, sequence) = (group.len().to_le_bytes(), own.sequence.to_le_bytes());
    message(
        REPLY,
        transaction,
        &[&start, &len, &sequence, reply.response, &own.value, reply.public],
    )
}

pub fn success1(transaction: u16, hash: Hash, response: &[u8]) -> Vec<u8> {
    let start = [hash.len(), 0, (!response.is_empty()).into()];
    message(SUCCESS1, transaction, &[&start, &[0; 7], response])
}

pub fn success2(transaction: u16) -> Vec<u8> {
    message(SUCCESS2, transaction, &[&[0; 10]])
}

pub fn failure(kind: Kind, transaction: u16, failure: Failure) -> Vec<u8> {
    const AUTHENTICATION_FAILURE: u8 = 1;
    message(kind, transaction, &[&[AUTHENTICATION_FAILURE, failure.explanation()]])
}

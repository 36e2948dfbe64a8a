//! DH-HMAC-CHAP messages into both sides, and keys as text.
//!
//! The first message chooses the settings. Each later one changes the next message of a real
//! exchange, or replaces it. A host with the wrong key must never be let in.

use longbus_auth::dhchap::{self, Credentials, Group, Initiator, Policy, Responder};
use longbus_auth::{Hash, Key};

use crate::input::{front, pack, unpack};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

const KEYS: [&str; 2] = [
    "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:",
    "DHHC-1:00:ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj/jBqb2:",
];
const BOTH_WAYS: u8 = 1;
const WRONG_KEY: u8 = 2;
/// A value that is seldom hit, since a group costs milliseconds.
const WITH_GROUP: u8 = 0xd4;
/// A message is combined with the real one by exclusive or, unless it starts with this.
const REPLACE: u8 = 1;

fn key(text: &str) -> dhchap::Key {
    text.parse::<Key>().unwrap().into_dhchap().unwrap()
}

fn run(input: &[u8]) {
    if let Ok(key) = String::from_utf8_lossy(input).parse::<Key>() {
        assert!(*key.reveal().parse::<Key>().unwrap().reveal() == *key.reveal());
    }
    exchange(input, |_| {});
}

/// Returns whether the controller let the host in. `see` is shown each real message.
fn exchange(input: &[u8], mut see: impl FnMut(&[u8])) -> bool {
    let mut changes = unpack(input).into_iter();
    let ([flags], _) = front(&changes.next().unwrap_or_default());
    let mut policy = Policy::default();
    policy.hashes = vec![Hash::Sha256, Hash::Sha512];
    policy.groups = vec![if flags & !3 == WITH_GROUP { Group::Ffdhe2048 } else { Group::Null }];
    let credentials = |host_key| {
        let controller_key = (flags & BOTH_WAYS != 0).then(|| key(KEYS[1]));
        Credentials::new("nqn.host", "nqn.disk", key(host_key), controller_key)
    };
    let (known, claimed) = (credentials(KEYS[0]), KEYS[usize::from(flags & WRONG_KEY != 0)]);
    let (mut host, first) = Initiator::start(credentials(claimed), policy.clone(), 7);
    let (mut controller, mut next) = (Responder::default(), Some(first));
    let mut meddle = |mut message: Vec<u8>| {
        see(&message);
        let change = changes.next().unwrap_or_default();
        if let [REPLACE, replacement @ ..] = &change[..] {
            return replacement.to_vec();
        }
        message.iter_mut().zip(change.iter().skip(1)).for_each(|(byte, flip)| *byte ^= flip);
        message
    };
    for _ in 0..4 {
        let Some(message) = next else { break };
        controller.handle_message(&known, &policy, &meddle(message));
        next = controller.poll_message().and_then(|answer| host.handle_message(&meddle(answer)));
    }
    let admitted = controller.outcome() == Some(Ok(()));
    assert!(!admitted || flags & WRONG_KEY == 0, "a wrong key was accepted");
    admitted
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![KEYS[0].into(), KEYS[1].replace("DHHC-1:00", "NVMeTLSkey-1:01").into()];
    for flags in [0, BOTH_WAYS, WRONG_KEY, WITH_GROUP | BOTH_WAYS] {
        let mut real = Vec::new();
        let admitted = exchange(&pack([[flags]]), |message| real.push(message.to_vec()));
        assert_eq!(admitted, flags != WRONG_KEY);
        for (at, message) in real.iter().enumerate() {
            let mut seed = vec![vec![0; 20]; 1 + real.len()];
            (seed[0], seed[1 + at]) = (vec![flags], [&[REPLACE], &message[..]].concat());
            seeds.push(pack(seed));
        }
    }
    seeds
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_mutation_harms_either_side() {
        super::HARNESS.run_seeded(500);
    }
}

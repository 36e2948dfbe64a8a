//! TLS.

use longbus_auth::Hash;
use longbus_auth::tls::{Identity, Key};
use longbus_host::Controller;
use longbus_wire::text;

use crate::security::dhchap;
use crate::security::rig::{NQN, Rig, round_trip};

pub fn key() -> Option<Key> {
    Some(Key::generate(Hash::Sha256).unwrap())
}

#[test]
fn one_key_serves_every_identity_version_and_a_wrong_one_is_logged() {
    let rig = Rig::new("tls");
    for hash in [Hash::Sha256, Hash::Sha384] {
        let mut options = rig.set_keys(|keys| keys.tls = Key::generate(hash).ok());
        for &identity in Identity::ALL {
            options.tls_identity = identity;
            let (_controller, mut queue) = rig.connect(&options).unwrap();
            round_trip(&mut queue, 8);
        }
    }
    let mut options = rig.set_keys(|keys| keys.tls = key());
    options.tls_key = key();
    assert!(rig.refusal(&options).contains("no TLS connection"));
    rig.expect_log("is wrong");
    rig.set_keys(|_| {});
    rig.refusal(&options);
    rig.expect_log("there is no TLS key");
}

#[test]
fn transfers_of_any_size_cross_full_sockets_with_digests_and_authentication_too() {
    let rig = Rig::new("tls-sizes");
    let mut options = rig.set_keys(|keys| (keys.tls, keys.dhchap) = (key(), dhchap::key()));
    for digests in [false, true] {
        options.header_digest = digests;
        options.data_digest = digests;
        let (_controller, mut queue) = rig.connect(&options).unwrap();
        for blocks in [1, 31, 32, 33, 257, 1024] {
            round_trip(&mut queue, blocks);
        }
    }
}

#[test]
fn each_listener_speaks_only_its_own_way_and_discovery_says_which() {
    let rig = Rig::new("tls-discovery");
    let mut options = rig.set_keys(|keys| {
        keys.tls = key();
        keys.dhchap = dhchap::key();
    });
    let log = longbus_host::discover(&rig.secure, &options).unwrap();
    let entries = log.entries.iter().filter(|entry| text::read(&entry.subnqn) == NQN);
    let secure_port = rig.secure.socket.port().to_string();
    let mut found: Vec<_> = entries
        .map(|it| (text::read(&it.trsvcid) == secure_port, it.treq & 3, it.tsas[0]))
        .collect();
    found.sort_unstable();
    assert_eq!(found, [(false, 0, 0), (true, 1, 2)]);

    assert!(Controller::connect(&rig.plain, NQN, &options).is_err());
    options.tls_key = None;
    assert!(Controller::connect(&rig.secure, NQN, &options).is_err());
}

#[test]
fn keys_rotate_under_load() {
    Rig::new("tls-rotate").rotate_under_load(|keys| keys.tls = key());
}

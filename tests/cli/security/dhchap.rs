//! DH-HMAC-CHAP.

use longbus_auth::Hash;
use longbus_auth::dhchap::{Group, Key, Policy};
use longbus_host::Options;
use longbus_target::HostKeys;

use crate::security::rig::{NQN, Rig, round_trip};

pub fn key() -> Option<Key> {
    Some(Key::generate(Hash::Sha384).unwrap())
}

fn both(keys: &mut HostKeys) {
    keys.dhchap = key();
    keys.dhchap_controller = key();
}

#[test]
fn a_host_with_its_key_is_served_one_way_and_both_ways() {
    let rig = Rig::new("chap");
    let mut options = rig.set_keys(both);
    let (_controller, mut queue) = rig.connect(&options).unwrap();
    round_trip(&mut queue, 8);
    options.dhchap_controller_key = None;
    options.max_in_capsule_bytes = 0;
    let (_controller, mut queue) = rig.connect(&options).unwrap();
    round_trip(&mut queue, 8);
}

#[test]
fn a_wrong_or_missing_key_is_refused_and_the_log_says_why() {
    let rig = Rig::new("chap-wrong");
    let right = rig.set_keys(both);
    let refusal = |change: fn(&mut Options)| {
        let mut options = right.clone();
        change(&mut options);
        rig.refusal(&options)
    };
    assert!(refusal(|it| it.dhchap_key = key()).contains("refused the key"));
    rig.expect_log("the host's key is wrong");
    assert!(refusal(|it| it.dhchap_controller_key = key()).contains("controller's key is wrong"));
    rig.expect_log("the other side refused the key");
    let none = refusal(|it| (it.dhchap_key, it.dhchap_controller_key) = (None, None));
    assert!(none.contains("authentication required"));

    rig.target.allow_any_host(NQN, true).unwrap();
    assert!(refusal(|it| it.dhchap_key = key()).contains("refused the key"));
    rig.target.remove_host(NQN, &rig.host).unwrap();
    assert!(rig.refusal(&right).contains("cannot prove its own key"));
}

#[test]
fn the_policy_limits_hashes_and_groups() {
    let rig = Rig::new("chap-policy");
    let mut options = rig.set_keys(both);
    let mut policy = Policy::default();
    policy.hashes = vec![Hash::Sha512];
    policy.groups = vec![Group::Ffdhe2048];
    rig.target.set_dhchap_policy(policy.clone()).unwrap();
    rig.connect(&options).unwrap();
    options.dhchap_policy.groups = vec![Group::Null];
    assert!(rig.refusal(&options).contains("no Diffie-Hellman group"));
    options.dhchap_policy.hashes = vec![Hash::Sha256];
    assert!(rig.refusal(&options).contains("no hash function"));
    policy.groups.clear();
    assert!(rig.target.set_dhchap_policy(policy).is_err());
}

#[test]
fn keys_that_cannot_work_are_refused_when_set() {
    let (rig, mut keys) = (Rig::new("chap-unusable"), HostKeys::default());
    keys.dhchap_controller = key();
    assert!(rig.target.set_host_keys(NQN, &rig.host, keys.clone()).is_err());
    keys.dhchap.clone_from(&keys.dhchap_controller);
    assert!(rig.target.set_host_keys(NQN, &rig.host, keys).is_err());
}

#[test]
fn keys_rotate_under_load() {
    Rig::new("chap-rotate").rotate_under_load(both);
}

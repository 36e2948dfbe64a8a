//! A key that is set is needed: on every listener, in discovery, and from the moment it is set.

use longbus_host::{Controller, Data, Options, Queue};
use longbus_target::HostKeys;
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::opcode::nvm;
use longbus_wire::{Address, Command, text};
use serde_json::{Value, json};

use crate::security::rig::{NQN, Rig, round_trip};
use crate::security::{dhchap, tls};

fn both(keys: &mut HostKeys) {
    keys.tls = tls::key();
    keys.dhchap = dhchap::key();
}

fn without_tls(options: &Options) -> Options {
    let mut options = options.clone();
    options.tls_key = None;
    options
}

/// The listeners that discovery at `address` shows for the subsystem: true for one with TLS.
fn discovered(address: &Address, options: &Options) -> Vec<bool> {
    let log = longbus_host::discover(address, options).unwrap();
    let entries = log.entries.iter().filter(|entry| text::read(&entry.subnqn) == NQN);
    let mut secure: Vec<_> = entries.map(|entry| entry.treq & 3 == 1).collect();
    secure.sort_unstable();
    secure
}

fn expect_closed((controller, mut queue): (Controller, Queue)) {
    let read = Command::blocks(nvm::READ, 1, 0, 0);
    let sent = queue.submit(read, Data::In(vec![0; 512]), 0);
    assert!(sent.is_err() || queue.wait().is_err(), "the I/O queue still works");
    assert!(controller.namespace(1).is_err(), "the admin queue still works");
}

#[test]
fn a_host_with_only_a_tls_key_is_not_admitted_by_name() {
    let rig = Rig::new("by-name");
    rig.target.register_transport(longbus_rdma::Rdma).unwrap();
    rig.target.create_transport("rdma", &json!({ "provider": "engine" })).unwrap();
    let rdma = format!("rdma://127.64.{}.{}:4420", fastrand::u8(..), fastrand::u8(1..255));
    let rdma = rig.target.listen(&rdma.parse().unwrap(), &Value::Null).unwrap();
    rig.target.add_listener(NQN, &rdma).unwrap();
    let name = rig.set_keys(|_| {});
    Controller::connect(&rdma, NQN, &name).unwrap();

    let keyed = rig.set_keys(|keys| keys.tls = tls::key());
    for any_host in [false, true] {
        rig.target.allow_any_host(NQN, any_host).unwrap();
        for address in [&rig.plain, &rdma] {
            let refusal = Controller::connect(address, NQN, &name).unwrap_err().to_string();
            assert!(refusal.contains("host not allowed"), "{address}: {refusal}");
        }
        round_trip(&mut rig.connect(&keyed).unwrap().1, 8);
    }
    rig.expect_log("its only key is for TLS");
}

#[test]
fn a_host_with_both_keys_proves_each_that_its_listener_can_take() {
    let rig = Rig::new("both-keys");
    let mut options = rig.set_keys(both);
    rig.connect(&options).unwrap();
    rig.connect(&without_tls(&options)).unwrap();
    options.dhchap_key = None;
    for options in [without_tls(&options), options] {
        assert!(rig.refusal(&options).contains("authentication required"));
    }
}

#[test]
fn a_host_that_is_asked_for_its_key_and_leaves_is_logged() {
    let rig = Rig::new("keyless");
    let mut options = rig.set_keys(|keys| keys.dhchap = dhchap::key());
    options.dhchap_key = None;
    rig.refusal(&options);
    rig.expect_log("without proving its DH-HMAC-CHAP key");
}

#[test]
fn a_new_kind_of_key_closes_the_connections_that_never_proved_one() {
    let rig = Rig::new("added");
    rig.target.allow_any_host(NQN, true).unwrap();
    let (_bystander, mut unaffected) = rig.connect(&Options::new()).unwrap();
    let kinds: [fn(&mut HostKeys); 2] =
        [|keys| keys.tls = tls::key(), |keys| keys.dhchap = dhchap::key()];
    for give in kinds {
        let by_name = rig.connect(&rig.set_keys(|_| {})).unwrap();
        rig.set_keys(give);
        expect_closed(by_name);
    }
    let by_tls = rig.connect(&rig.set_keys(|keys| keys.tls = tls::key())).unwrap();
    rig.set_keys(both);
    expect_closed(by_tls);
    round_trip(&mut unaffected, 8);
}

#[test]
fn a_plain_connection_lasts_only_while_its_host_has_a_key_to_prove_there() {
    let rig = Rig::new("plain-proof");
    let mut plain = rig.connect(&rig.set_keys(|keys| keys.dhchap = dhchap::key())).unwrap();
    rig.set_keys(both);
    round_trip(&mut plain.1, 8);
    rig.set_keys(|keys| keys.tls = tls::key());
    expect_closed(plain);
}

#[test]
fn taking_a_tls_key_away_closes_what_it_opened_even_if_any_host_is_allowed() {
    let rig = Rig::new("revoked");
    rig.target.allow_any_host(NQN, true).unwrap();
    let ways: [fn(&Rig); 3] = [
        |rig| drop(rig.set_keys(|_| {})),
        |rig| rig.target.bar_host(NQN, &rig.host).unwrap(),
        |rig| rig.target.remove_host(NQN, &rig.host).unwrap(),
    ];
    for take_away in ways {
        let options = rig.set_keys(|keys| keys.tls = tls::key());
        let connection = rig.connect(&options).unwrap();
        let discovery = Controller::connect(&rig.secure, DISCOVERY_NQN, &options).unwrap();
        take_away(&rig);
        expect_closed(connection);
        assert!(discovery.discovery_log().is_err());
    }
}

#[test]
fn a_barred_name_is_refused_even_if_any_host_is_allowed() {
    let rig = Rig::new("barred");
    rig.target.allow_any_host(NQN, true).unwrap();
    let name = rig.set_keys(|_| {});
    let connection = rig.connect(&name).unwrap();
    rig.target.bar_host(NQN, &rig.host).unwrap();
    expect_closed(connection);
    assert!(rig.refusal(&name).contains("host not allowed"));
    rig.expect_log("its keys cannot be used");
    assert!(discovered(&rig.plain, &name).is_empty());
    rig.connect(&rig.set_keys(|keys| keys.dhchap = dhchap::key())).unwrap();

    rig.target.bar_host(NQN, &rig.host).unwrap();
    rig.target.remove_host(NQN, &rig.host).unwrap();
    rig.connect(&name).unwrap();
}

#[test]
fn discovery_shows_usable_listeners_and_those_with_tls_only_over_tls() {
    let rig = Rig::new("shown");
    for any_host in [false, true] {
        rig.target.allow_any_host(NQN, any_host).unwrap();
        assert_eq!(discovered(&rig.plain, &rig.set_keys(|_| {})), [false]);

        let options = rig.set_keys(|keys| keys.tls = tls::key());
        assert!(discovered(&rig.plain, &without_tls(&options)).is_empty());
        assert_eq!(discovered(&rig.secure, &options), [true]);

        let options = rig.set_keys(both);
        assert_eq!(discovered(&rig.plain, &without_tls(&options)), [false]);
        assert_eq!(discovered(&rig.secure, &options), [false, true]);
    }
}

//! The keys and TLS ports of Linux's target.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::Folder;
use longbus_auth::{Hash, Key, dhchap, tls};
use longbus_host::{Controller, Options};
use serde_json::{Value, json};

use super::linux::saved;
use super::{HOST, Outcome, import, import_in, with};
use crate::harness::{NQN, Server};

const FLAG: &str = "--keys-dir keys";

fn key() -> String {
    Key::Dhchap(dhchap::Key::generate(Hash::Sha256).unwrap()).reveal().clone()
}

fn keyed(key: &str) -> Value {
    with(&saved(), "/hosts/0/dhchap/key", key)
}

#[track_caller]
fn assert_secret(outcome: &Outcome, key: &str) {
    assert!(
        !format!("{outcome:?}").to_lowercase().contains(&key[12..40].to_lowercase()),
        "{outcome:?}"
    );
}

#[track_caller]
fn assert_left_out(outcome: &Outcome, cause: &str) {
    outcome.assert_lost(cause);
    let subsystem = outcome.subsystem();
    assert!(subsystem["hosts"].is_null() && subsystem["allow_any_host"] == false, "{outcome:?}");
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn a_keyed_host_is_left_out_unless_its_key_has_somewhere_to_go() {
    let key = key();
    for host in [
        json!({ "nqn": HOST, "dhchap": { "key": key } }),
        json!({ "nqn": HOST, "dhchap_key": key }),
        json!({ "nqn": HOST, "dhchap": { "key": "" }, "dhchap_key": key }),
        json!({ "nqn": HOST, "auth": { "secret": key } }),
        json!({ "nqn": HOST, "dhchap": key }),
        json!({ "nqn": HOST, "dhchap": { "key": [key] } }),
        json!([{ "nqn": HOST, "dhchap_key": key }, { "nqn": HOST }]),
    ] {
        for allow_any_host in [0, 1] {
            let saved = with(&saved(), "/subsystems/0/attr/allow_any_host", allow_any_host);
            let outcome = import(&with(&saved, "/hosts", host.clone()));
            assert_left_out(&outcome, HOST);
            assert_secret(&outcome, &key);
        }
    }
    import(&with(&saved(), "/hosts", json!([{ "nqn": HOST }])))
        .assert_skipped("whether it has a key");
}

#[test]
fn an_imported_host_connects_only_with_its_key() {
    let folder = Folder::new();
    let (host_key, controller_key) = (key(), key());
    let dhchap = json!({
        "key": host_key, "ctrl_key": controller_key, "hash": "hmac(sha512)", "dhgroup": "ffdhe2048",
    });
    let saved = with(&saved(), "/hosts/0/dhchap", dhchap);
    let saved =
        with(&with(&saved, "/ports/0/addr/trsvcid", 0), "/subsystems/0/namespaces", json!([]));
    let outcome = import_in(&folder, &saved, FLAG);
    assert!(outcome.succeeded, "{outcome:?}");
    assert_eq!(outcome.toml["dhchap"]["hashes"], json!(["sha512", "sha384", "sha256"]));
    assert_eq!(outcome.toml["dhchap"]["groups"][0], "ffdhe2048");
    assert_eq!(mode(&folder.join("keys")), 0o700);
    for (extension, key) in [("key", &host_key), ("ctrl-key", &controller_key)] {
        let path = folder.join(format!("keys/{HOST}.{extension}"));
        assert_eq!((mode(&path), &fs::read_to_string(&path).unwrap()), (0o600, key));
        assert_secret(&outcome, key);
    }

    fs::write(folder.join("file"), outcome.text).unwrap();
    let server = Server::start(&folder, "--config file");
    let listeners = server.call("nvmf_subsystem_get_listeners", json!({ "nqn": NQN }));
    let url = format!("tcp://127.0.0.1:{}", listeners[0]["address"]["trsvcid"].as_str().unwrap());
    let mut options = Options::new();
    options.host_nqn = HOST.to_owned();
    assert!(Controller::connect(&url.parse().unwrap(), NQN, &options).is_err());
    let secret = |text: &str| text.parse::<Key>().unwrap().into_dhchap().ok();
    options.dhchap_key = secret(&host_key);
    options.dhchap_controller_key = secret(&controller_key);
    Controller::connect(&url.parse().unwrap(), NQN, &options).unwrap();
}

#[test]
fn a_key_file_is_never_replaced() {
    let folder = Folder::new();
    let (first, second) = (key(), key());
    let short = first.trim_end_matches(':').replace(":01:", ":1:");
    for same in [&first, &first, &short] {
        assert!(import_in(&folder, &keyed(same), FLAG).succeeded);
    }
    let outcome = import_in(&folder, &keyed(&second), FLAG);
    assert_left_out(&outcome, "holds another key");
    assert_secret(&outcome, &first);
    assert_secret(&outcome, &second);
    assert_eq!(fs::read_to_string(folder.join(format!("keys/{HOST}.key"))).unwrap(), first);
}

#[test]
fn a_hosts_name_cannot_lead_out_of_the_folder() {
    let folder = Folder::new();
    let saved = keyed(&key()).to_string().replace(HOST, "../a b");
    assert!(import_in(&folder, &saved, FLAG).succeeded);
    assert!(folder.join("keys/..%2Fa%20b.key").is_file());
}

#[test]
fn a_damaged_or_misplaced_key_is_not_repeated() {
    let folder = Folder::new();
    let key = key();
    let outcome = import_in(&folder, &keyed(&key[..50]), FLAG);
    assert_left_out(&outcome, "dhchap.key");
    assert_secret(&outcome, &key);
    for pointer in
        ["/hosts/0/nqn", "/hosts/0/dhchap/hash", "/subsystems/0/nqn", "/ports/0/addr/treq"]
    {
        assert_secret(&import(&with(&saved(), pointer, &*key)), &key);
    }
    assert_secret(&import(&with(&saved(), "/subsystems/0/allowed_hosts", json!([key]))), &key);
}

#[test]
fn a_tls_port_stays_one_and_takes_the_keys_that_the_user_provides() {
    let folder = Folder::new();
    let saved =
        with(&with(&saved(), "/ports/0/addr/tsas", "tls1.3"), "/ports/0/addr/treq", "required");
    let path = folder.join(format!("keys/{HOST}.psk"));
    let import = |saved: &Value, flags| {
        let outcome = import_in(&folder, saved, flags);
        assert_eq!(outcome.subsystem()["listen"][0]["tls"], true, "{outcome:?}");
        outcome
    };
    import(&saved, "").assert_lost("--keys-dir");
    import(&saved, FLAG).assert_lost(".psk");

    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(&path, &*Key::Tls(tls::Key::generate(Hash::Sha256).unwrap()).reveal()).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    let outcome = import(&saved, FLAG);
    assert!(outcome.succeeded, "{outcome:?}");
    let imported = outcome.subsystem()["hosts"][0]["tls_key"].as_str().unwrap();
    assert_eq!(fs::canonicalize(imported).unwrap(), path.canonicalize().unwrap());

    import(&with(&saved, "/ports/0/addr/treq", "not required"), FLAG).assert_lost("without TLS");
    let open = with(&saved, "/subsystems/0/attr/allow_any_host", 1);
    import(&with(&open, "/subsystems/0/allowed_hosts", json!([])), FLAG).assert_lost("tls_key");
}

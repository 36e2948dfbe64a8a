//! Keys through the command line, the TOML file, JSON-RPC and saved state.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Folder, Server, longbus, run};
use crate::security::rig::NQN;

const HOST: &str = "nqn.2026-12.org.example:alice";

/// A folder of keys, with at most one server running in it.
struct Site {
    server: Option<Server>,
    folder: Folder,
}

impl Site {
    fn new() -> Self {
        let site = Self { folder: Folder::new(), server: None };
        for key in ["-o a", "-o b", "-o c --hash sha512", "tls -o psk", "tls -o psk2 --hash sha384"]
        {
            site.run(&format!("key generate {key}")).unwrap();
        }
        site
    }

    fn run(&self, line: &str) -> Result<String, String> {
        run(&self.folder, line)
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.folder.join(name)
    }

    /// Ends the last server, whose log is added to the file `log`, and starts another.
    fn serve(&mut self, line: &str) {
        let earlier = fs::read_to_string(self.path("log")).unwrap_or_default();
        let log = self.server.take().map(|server| server.log()).unwrap_or_default();
        fs::write(self.path("log"), earlier + &log).unwrap();
        self.server = Some(Server::start(&self.folder, line));
    }

    fn call(&self, method: &str, params: Value) -> Result<Value, String> {
        let reply = self.server.as_ref().unwrap().try_call(method, params);
        reply.get("result").cloned().ok_or_else(|| reply["error"].to_string())
    }

    fn identify(&self, flags: &str) -> Result<String, String> {
        let listeners = self.call("nvmf_subsystem_get_listeners", json!({ "nqn": NQN })).unwrap();
        let port = listeners[0]["address"]["trsvcid"].as_str().unwrap();
        self.run(&format!("identify tcp://127.0.0.1:{port}/{NQN} --host-nqn {HOST} {flags}"))
    }

    fn write_config(&self, keys: &str) {
        let text = format!(
            "dhchap = {{ hashes = ['sha512'], groups = ['ffdhe2048'] }}\n[[subsystem]]\nnqn = '{NQN}'\n\
             listen = [{{ address = 'tcp://127.0.0.1:0', tls = true }}]\n\
             hosts = [{{ nqn = '{HOST}', {keys} }}]"
        );
        fs::write(self.path("toml"), text).unwrap();
    }
}

#[test]
fn the_connect_line_brings_the_keys_without_showing_them() {
    let site = Site::new();
    site.write_config("tls_key = 'psk', dhchap_key = 'a', dhchap_controller_key = 'b'");
    let mut server = Server::spawn(&site.folder, "--config toml");
    let read = |name| fs::read_to_string(site.path(name)).unwrap().trim().to_owned();
    let mut log = String::new();
    while !log.contains("nvme connect") {
        let line = server.line();
        assert!(!line.is_empty());
        log += &line;
    }
    log += &server.log();
    assert!(!log.contains("DHHC-1") && !log.contains("NVMeTLSkey"), "{log}");
    let line = log.lines().find(|line| line.contains("nvme connect")).unwrap();
    let shown = |line: &str| {
        String::from_utf8(Command::new("sh").args(["-c", line]).output().unwrap().stdout).unwrap()
    };
    assert!(!shown(&line.replace("sudo", "echo")).contains("DHHC-1"), "sudo would log the key");
    let shown = shown(&line.replace("sudo", "").replace("modprobe", ":").replace("nvme ", "echo "));
    let [psk, a, b] = ["psk", "a", "b"].map(read);
    for expected in [
        format!("check-tls-key --hostnqn {HOST} --subsysnqn {NQN} --keydata {psk} "),
        format!("-n {NQN} --tls --dhchap-secret {a} --dhchap-ctrl-secret {b} --hostnqn {HOST}\n"),
    ] {
        assert!(shown.contains(&expected), "{shown}");
    }
}

#[test]
fn generate_prints_a_key_or_makes_a_new_private_file() {
    let site = Site::new();
    assert!(site.run("key generate --hash sha384").unwrap().starts_with("DHHC-1:02:"));
    assert!(
        site.run("key generate tls --json").unwrap().starts_with(r#"{"key":"NVMeTLSkey-1:01:"#)
    );
    assert_eq!(site.path("a").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(site.run("key generate -o a").unwrap_err().contains("exists"));
    assert!(site.run("key generate tls --hash sha512").is_err());
}

#[test]
fn the_file_names_keys_and_a_reload_reads_them_again() {
    let mut site = Site::new();
    let secret = fs::read_to_string(site.path("a")).unwrap();
    for (keys, expected) in [
        ("dhchap_key = 'psk'", "it is a TLS key"),
        ("tls_key = 'missing'", "No such file"),
        ("dhchap_controller_key = 'a'", "needs a dhchap_key"),
        (&format!("dhchap_key = '{secret}'"), "in place of its file"),
    ] {
        site.write_config(keys);
        let error = site.run("config check toml").unwrap_err();
        assert!(
            error.contains("toml:5") && error.contains(expected) && !error.contains(&secret),
            "{error}"
        );
    }
    site.write_config("dhchap_key = 'a', dhchap_controller_key = 'b', tls_key = 'psk'");
    site.serve("--config toml");
    site.identify("--tls-key psk --tls-identity 0 --dhchap-key a --dhchap-controller-key b")
        .unwrap();
    assert!(site.identify("--tls-key psk").unwrap_err().contains("--dhchap-key"));
    assert!(site.identify("--tls-key psk --dhchap-key a --dhchap-controller-key c").is_err());

    fs::copy(site.path("psk"), site.path("old")).unwrap();
    fs::copy(site.path("psk2"), site.path("psk")).unwrap();
    site.server.as_ref().unwrap().reload("reloaded");
    site.identify("--tls-key psk2 --dhchap-key a").unwrap();
    assert!(site.identify("--tls-key old --dhchap-key a").is_err());
}

#[test]
fn keys_that_are_set_by_rpc_rotate_and_survive_a_kill() {
    let mut site = Site::new();
    site.serve("--state-dir state");
    let add = |name, file| {
        site.call("keyring_file_add_key", json!({ "name": name, "path": site.path(file) }))
    };
    assert!(add("log", "log").unwrap_err().contains("cannot use key file"));
    for name in ["a", "b", "c", "psk"] {
        add(name, name).unwrap();
    }
    let address = json!({ "trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": "0" });
    let host =
        |key: &str| json!({ "nqn": NQN, "host": HOST, "dhchap_key": key, "dhchap_ctrlr_key": "b" });
    let mut first = host("a");
    first["psk"] = json!("psk");
    for (method, params) in [
        ("nvmf_create_transport", json!({ "trtype": "TCP" })),
        ("nvmf_create_subsystem", json!({ "nqn": NQN })),
        ("nvmf_create_subsystem", json!({ "nqn": HOST })),
        ("nvmf_subsystem_add_host", first),
        (
            "nvmf_subsystem_add_listener",
            json!({ "nqn": NQN, "listen_address": address, "secure_channel": true }),
        ),
    ] {
        site.call(method, params).unwrap();
    }
    let plain =
        site.call("nvmf_subsystem_add_listener", json!({ "nqn": HOST, "listen_address": address }));
    assert!(plain.unwrap_err().contains("disagree about TLS"));
    site.identify("--tls-key psk --dhchap-key a --dhchap-controller-key b").unwrap();
    assert!(site.identify("--dhchap-key a").is_err());

    let secret = fs::read_to_string(site.path("a")).unwrap();
    for unusable in [&secret, "psk", "unknown"] {
        assert!(
            !site.call("nvmf_subsystem_set_keys", host(unusable)).unwrap_err().contains(&secret)
        );
    }
    assert!(site.call("keyring_file_remove_key", json!({ "name": "a" })).is_err());
    site.call("nvmf_subsystem_set_keys", host("c")).unwrap();
    site.call("keyring_file_remove_key", json!({ "name": "a" })).unwrap();
    site.call("nvmf_subsystem_set_keys", json!({ "nqn": NQN, "host": HOST, "psk": "psk" }))
        .unwrap();
    for _ in 0..2 {
        assert!(
            site.identify("--tls-key psk --dhchap-key a").unwrap_err().contains("refused the key")
        );
        site.identify("--tls-key psk --dhchap-key c").unwrap();
        site.serve("--state-dir state");
    }
    let keys = site.call("keyring_get_keys", json!({})).unwrap();
    assert_eq!(
        (keys.as_array().unwrap().len(), &keys[0]["name"], &keys[0]["refcnt"]),
        (3, &json!("b"), &json!(2))
    );
    let saved = site.call("framework_get_config", json!({ "name": "nvmf" })).unwrap().to_string();
    assert!(saved.contains(r#""dhchap_key":"c""#) && saved.contains(r#""secure_channel":true"#));
    let state = fs::read_dir(site.path("state")).unwrap().map(|entry| entry.unwrap().path());
    for path in state.chain([site.path("log")]) {
        let text = fs::read_to_string(path).unwrap();
        assert!(!text.contains("DHHC-1:") && !text.contains("NVMeTLSkey-1:"));
    }
}

#[test]
fn set_config_limits_hashes_and_groups() {
    use longbus_auth::dhchap::Group;

    let mut site = Site::new();
    site.write_config("dhchap_key = 'a', tls_key = 'psk'");
    site.serve("--config toml");
    let listeners = site.call("nvmf_subsystem_get_listeners", json!({ "nqn": NQN })).unwrap();
    let url = format!("tcp://127.0.0.1:{}", listeners[0]["address"]["trsvcid"].as_str().unwrap());
    let (mut options, read) =
        (longbus_host::Options::new(), |name| longbus_auth::Key::read(&site.path(name)).unwrap());
    options.host_nqn = HOST.into();
    options.dhchap_key = read("a").into_dhchap().ok();
    options.tls_key = read("psk").into_tls().ok();
    options.dhchap_policy.hashes = vec![longbus_auth::Hash::Sha256];
    options.dhchap_policy.groups = vec![Group::Null];
    let connect = || longbus_host::Controller::connect(&url.parse().unwrap(), NQN, &options);
    assert!(connect().unwrap_err().to_string().contains("no hash"));
    site.call("nvmf_set_config", json!({ "dhchap_digests": ["sha256"] })).unwrap();
    assert!(connect().unwrap_err().to_string().contains("no Diffie-Hellman group"));
    site.call("nvmf_set_config", json!({ "dhchap_dhgroups": ["null"] })).unwrap();
    connect().unwrap();
    assert!(site.call("nvmf_set_config", json!({ "dhchap_digests": ["md5"] })).is_err());
}

#[test]
fn a_saved_host_whose_key_is_gone_is_not_admitted_as_any_host() {
    let mut site = Site::new();
    site.serve("--state-dir state");
    let address = json!({ "trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": "0" });
    for (method, params) in [
        ("keyring_file_add_key", json!({ "name": "a", "path": site.path("a") })),
        ("nvmf_create_transport", json!({ "trtype": "TCP" })),
        ("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true })),
        ("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": HOST, "dhchap_key": "a" })),
        ("nvmf_subsystem_add_listener", json!({ "nqn": NQN, "listen_address": address })),
    ] {
        site.call(method, params).unwrap();
    }
    fs::rename(site.path("a"), site.path("away")).unwrap();
    site.serve("--state-dir state");
    assert!(site.identify("").unwrap_err().contains("not allowed"));

    fs::rename(site.path("away"), site.path("a")).unwrap();
    site.serve("--state-dir state");
    site.identify("--dhchap-key a").unwrap();

    fs::remove_file(site.path("a")).unwrap();
    site.serve("--state-dir state");
    site.call("nvmf_subsystem_remove_host", json!({ "nqn": NQN, "host": HOST })).unwrap();
    site.identify("").unwrap();
}

#[test]
fn a_check_warns_of_a_host_that_can_reach_no_listener() {
    let site = Site::new();
    for (keys, tls, warned) in [
        ("tls_key = 'psk'", false, true),
        ("tls_key = 'psk'", true, false),
        ("dhchap_key = 'a'", false, false),
        ("dhchap_key = 'a'", true, true),
        ("tls_key = 'psk', dhchap_key = 'a'", false, false),
        ("tls_key = 'psk', dhchap_key = 'a'", true, false),
    ] {
        site.write_config(keys);
        let text = fs::read_to_string(site.path("toml")).unwrap();
        fs::write(site.path("toml"), text.replace("tls = true", &format!("tls = {tls}"))).unwrap();
        let output = longbus(&site.folder, "config check toml").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        assert_eq!(said.contains("can reach no listener"), warned, "{keys}, tls = {tls}: {said}");
    }
}

//! What the tests do as a host of a server.

use std::fs;
use std::path::Path;
use std::time::Duration;

use longbus_host::wire::Address;
use longbus_host::wire::feature::notice;
use longbus_host::wire::log::{GetLogPage, lid};
use longbus_host::{Controller, Options, Result};
use serde_json::{Value, json};

use crate::harness::{NQN, Server};

/// Longer than any step takes on a loaded machine, and shorter than the server's default timeouts.
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub fn serve_file(folder: &Path, text: &str) -> Server {
    fs::write(folder.join("file"), text).unwrap();
    Server::start(folder, "--config file --state-dir state")
}

pub fn resize(path: &Path, bytes: u64) {
    let file = fs::File::options().create(true).append(true).open(path).unwrap();
    file.set_len(bytes).unwrap();
}

/// Where a subsystem is offered.
pub fn addresses(server: &Server, nqn: &str) -> Vec<Address> {
    let listeners = server.call("nvmf_subsystem_get_listeners", json!({ "nqn": nqn }));
    let parse = |listener: &Value| {
        let field = |name: &str| listener["address"][name].as_str().unwrap().to_owned();
        format!("tcp://{}:{}", field("traddr"), field("trsvcid")).parse().unwrap()
    };
    listeners.as_array().unwrap().iter().map(parse).collect()
}

pub fn spdk_address(ip: &str, port: u16) -> Value {
    json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": ip, "trsvcid": port.to_string() })
}

pub fn connect_as(host: &str, address: &Address) -> Result<Controller> {
    let mut options = Options::new();
    options.host_nqn = host.to_owned();
    Controller::connect(address, NQN, &options)
}

/// Connects, and asks to hear of changes to namespaces.
pub fn follower(server: &Server) -> Controller {
    let controller = server.connect();
    controller.enable_events(notice::NAMESPACES_CHANGED).unwrap();
    controller
}

/// Waits for the event, and returns the namespaces that its log page names.
pub fn changed_namespaces(controller: &Controller) -> Vec<u32> {
    let event = controller.next_event(TIMEOUT).unwrap().expect("no event came");
    assert_eq!((event.kind, event.log_page), (2, lid::CHANGED_NAMESPACES));
    let request = GetLogPage::new(lid::CHANGED_NAMESPACES, 0, 4096).command(u32::MAX);
    let list: [[u8; 4]; 1024] = controller.fetch(request).unwrap();
    list.into_iter().map(u32::from_le_bytes).take_while(|nsid| *nsid != 0).collect()
}

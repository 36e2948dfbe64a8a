//! Our host against a running target.

use std::thread;
use std::time::Duration;

use longbus_conformance::rdma::{free_address, listen};
use longbus_conformance::{DISK_BYTES, Model, NQN, noise};
use longbus_host::{Controller, Data, Error, Options};
use longbus_target::{NamespaceOptions, SubsystemOptions, Target};
use longbus_wire::Address;
use longbus_wire::log::trtype;
use longbus_wire::opcode::nvm;
use serde_json::{Value, json};

fn serve(change: impl FnOnce(&mut longbus_target::Options)) -> (Target, Address) {
    let (mut options, mut open) = (longbus_target::Options::default(), SubsystemOptions::default());
    change(&mut options);
    let target = Target::start(&options).unwrap();
    open.allow_any_host = true;
    target.add_subsystem(NQN, &open).unwrap();
    target.add_namespace(NQN, Model::new(DISK_BYTES), &NamespaceOptions::default()).unwrap();
    let address = listen(&target, &Value::Null);
    target.add_listener(NQN, &address).unwrap();
    (target, address)
}

#[test]
fn one_subsystem_is_served_over_both_transports() {
    let (target, rdma) = serve(|_| {});
    target.register_transport(longbus_tcp::Tcp).unwrap();
    target.create_transport("tcp", &Value::Null).unwrap();
    let tcp = target.listen(&Address::new("tcp", free_address().socket), &Value::Null).unwrap();
    target.add_listener(NQN, &tcp).unwrap();
    for (seed, writer, reader) in [(1, &rdma, &tcp), (2, &tcp, &rdma)] {
        let log = longbus_host::discover(writer, &Options::new()).unwrap();
        let served = log.entries.iter().filter(|entry| entry.subnqn.starts_with(NQN.as_bytes()));
        let mut kinds: Vec<_> = served.map(|entry| (entry.trtype, entry.tsas[2])).collect();
        kinds.sort_unstable();
        assert_eq!(kinds, [(trtype::RDMA, 1), (trtype::TCP, 0)]);

        let mut ends = [writer, reader].map(|address| {
            let mut controller = Controller::connect(address, NQN, &Options::new()).unwrap();
            (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap(), controller)
        });
        for len in [512, 4096, 16384, 16896, DISK_BYTES] {
            let (bytes, mut read) = (noise(seed + len as u64, len), vec![0; len]);
            let [(namespace, writing, _), (_, reading, _)] = &mut ends;
            writing.write(namespace, 0, &bytes).unwrap();
            reading.read(namespace, 0, &mut read).unwrap();
            assert!(read == bytes, "{len} bytes over {writer}");
        }
    }
}

#[test]
fn a_host_that_does_not_poll_still_acknowledges() {
    let (_target, address) = serve(|it| it.stall_timeout = Duration::from_secs(2));
    let mut controller = Controller::connect(&address, NQN, &Options::new()).unwrap();
    let (namespace, mut queue) =
        (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let command = namespace.command(nvm::WRITE, 0, 65536).unwrap();
    (0..20).for_each(|_| queue.flush(&namespace).unwrap());
    queue.submit(command, Data::Out(vec![1; 65536]), 0).unwrap();
    queue.send().unwrap();
    thread::sleep(Duration::from_secs(3));
    queue.wait().unwrap().unwrap().success().unwrap();
    queue.flush(&namespace).unwrap();
}

#[test]
fn an_admin_command_does_not_wait_for_the_next_timeout_check() {
    let ((_target, address), mut options) = (serve(|_| {}), Options::new());
    // Nothing else would end a wait for three hours.
    (options.timeout, options.send_keep_alive) = (Duration::from_secs(86_400), false);
    let (sender, connected) = std::sync::mpsc::channel();
    thread::spawn(move || sender.send(Controller::connect(&address, NQN, &options).map(drop)));
    connected.recv_timeout(Duration::from_secs(30)).unwrap().unwrap();
}

#[test]
fn the_host_says_why_it_has_no_connection() {
    let (target, address) = serve(|it| it.max_connections = 1);
    let mut options = Options::new();
    let controller = Controller::connect(&address, NQN, &options).unwrap();
    let error = Controller::connect(&address, NQN, &options).unwrap_err();
    assert_eq!(error.to_string(), "the target rejected the connection: no resources");
    options.data_digest = true;
    assert!(matches!(Controller::connect(&address, NQN, &options), Err(Error::Argument(_))));

    target.stop_listening(&address).unwrap();
    assert!(matches!(controller.next_event(Duration::from_secs(20)), Err(Error::Closed)));
}

#[test]
fn a_listener_picks_and_reports_its_provider() {
    let (target, _) = serve(|_| {});
    assert_eq!(target.listeners()[0].1, json!({ "provider": "engine" }));
    // No adapter has an address on loopback.
    assert!(target.listen(&free_address(), &json!({ "provider": "hardware" })).is_err());
    target.destroy_transport("rdma").unwrap();
    target.create_transport("rdma", &json!({ "provider": "hardware" })).unwrap();
    assert!(target.listen(&free_address(), &Value::Null).is_err());
    target.listen(&free_address(), &json!({ "provider": "engine" })).unwrap();
}

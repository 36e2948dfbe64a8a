//! Where it listens, whom it admits, and what it says of that.

use longbus_host::{Controller, Options, discover};

use crate::harness::Folder;

const FRIEND: &str = "nqn.2026-12.org.example:friend";

#[test]
fn the_banner_has_a_connect_line_that_works() {
    let folder = Folder::new();
    let mut server = folder.spawn("disk.img --nqn 'nqn.2026-12.org.example:my disk;'");
    let mut said = String::new();
    while !said.contains("nvme connect") {
        let line = server.line();
        assert!(!line.is_empty(), "{said}{}", server.log());
        said += &line;
    }
    assert!(said.contains("disk.img, 1 MiB"), "{said}");
    let words = shlex::split(said.lines().last().unwrap()).unwrap();
    let after = |flag| &words[words.iter().position(|word| word == flag).unwrap() + 1];
    assert_eq!(after("-n"), "nqn.2026-12.org.example:my disk;");
    let address = format!("{}://{}:{}", after("-t"), after("-a"), after("-s")).parse().unwrap();
    Controller::connect(&address, after("-n"), &Options::new()).unwrap();
}

#[test]
fn it_listens_on_several_addresses_of_both_families() {
    let folder = Folder::new();
    let server = folder.serve("--listen tcp://127.0.0.1:0 --listen tcp://[::1]:0");
    assert!(server.address(1).socket.is_ipv6());
    for address in [server.address(0), server.address(1)] {
        Controller::connect(&address, server.nqn(), &Options::new()).unwrap().namespace(1).unwrap();
        assert_eq!(discover(&address, &Options::new()).unwrap().entries.len(), 3);
    }
}

#[test]
fn only_allowed_hosts_connect() {
    let folder = Folder::new();
    let (server, mut options) = (folder.serve(&format!("--allow-host {FRIEND}")), Options::new());
    assert!(Controller::connect(&server.address(0), server.nqn(), &options).is_err());
    assert!(server.log().contains("allow-list"), "{}", server.log());
    options.host_nqn = FRIEND.to_owned();
    Controller::connect(&server.address(0), server.nqn(), &options).unwrap();
}

#[test]
fn it_warns_when_any_host_beyond_this_machine_is_admitted() {
    let folder = Folder::new();
    for (line, expected) in [
        ("--listen tcp://0.0.0.0:0", true),
        ("--listen tcp://[::]:0", true),
        (&format!("--listen tcp://0.0.0.0:0 --allow-host {FRIEND}"), false),
        ("--listen tcp://[::1]:0", false),
    ] {
        let log = folder.serve(&format!("null:1M {line}")).log();
        assert_eq!(log.contains("any host"), expected, "{line}: {log}");
        assert!(!log.contains('\x1b'), "colours in a file");
    }
}

#[test]
fn a_name_that_is_not_an_nqn_works_with_a_warning() {
    let folder = Folder::new();
    let server = folder.serve("--nqn plain");
    server.connect();
    assert!(server.log().contains("not in `nqn.` form"));
}

//! Each mistake gets one line, with its cause and remedy.

use std::net::TcpListener;

use crate::harness::Folder;

#[track_caller]
fn fails(folder: &Folder, line: &str, expected: &[&str]) {
    let mut server = folder.spawn(line);
    assert_eq!((server.line(), server.exit().code()), (String::new(), Some(1)), "{line}");
    let log = server.log();
    assert_eq!(log.lines().count(), 1, "{line}: {log}");
    assert!(expected.iter().all(|part| log.contains(part)), "{line}: {log}");
}

#[test]
fn bad_arguments() {
    let folder = Folder::new();
    std::fs::write(folder.join("empty.img"), []).unwrap();
    for (line, expected) in [
        ("missing.img", &["missing.img", "; "][..]),
        ("empty.img", &["empty.img", "; "]),
        (".", &["; "]),
        ("mem:lots", &["lots", "; "]),
        ("mem:0", &["; "]),
        ("null:100", &["100", "; "]),
        ("mem:1M,block=1024", &["use 512 or 4096"]),
        ("mem:1M,uuid=7", &["not a UUID"]),
        ("mem:1M,fast", &["fast", "not an option"]),
        ("disk.img disk.img", &["disk.img", "; "]),
        ("--listen 127.0.0.1", &["write it like tcp://"]),
        ("--listen pigeon://127.0.0.1:0", &["pigeon", "tcp"]),
        ("--cpus one", &["write it like 0,2-3"]),
        ("--cpus 1023", &["CPU 1023", "choose from"]),
        ("--nqn ''", &["is empty"]),
    ] {
        fails(&folder, line, expected);
    }
}

#[test]
fn a_busy_port() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", taken.local_addr().unwrap());
    fails(&Folder::new(), &format!("--listen {url}"), &[&url, "in use", "choose another port"]);
}

#[test]
fn a_second_server_of_one_file() {
    let (folder, elsewhere) = (Folder::new(), Folder::new());
    let first = folder.serve("disk.img");
    fails(&elsewhere, &format!("'{}'", folder.join("disk.img").display()), &["disk.img", "; "]);
    first.connect().namespace(1).unwrap();
}

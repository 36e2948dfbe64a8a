//! What is served, and under which names.

use std::fs;

use longbus_wire::identify::{self, cns};
use rustix::fs::OFlags;
use serde_json::json;

use crate::harness::{Folder, Server, field};

fn describe(server: &Server, nsid: u32) -> identify::Namespace {
    server.connect().fetch(identify::command(cns::NAMESPACE, nsid)).unwrap()
}

#[test]
fn with_no_export_it_serves_a_gibibyte_of_memory() {
    let folder = Folder::new();
    let server = folder.serve("");
    assert_eq!(server.connect().namespace_ids().unwrap(), [1]);
    assert_eq!(
        (describe(&server, 1).nsze.get(), describe(&server, 1).format().lbads),
        (1 << 21, 9)
    );
}

#[test]
fn each_export_is_a_namespace_of_its_kind() {
    let folder = Folder::new();
    let server = folder.serve("disk.img mem:2M,block=4096 null:1T");
    let mut controller = server.connect();
    let mut queue = controller.io_queue(8).unwrap();
    for (nsid, size, lbads, kept) in [(1, 1 << 20, 9, 7), (2, 2 << 20, 12, 7), (3, 1 << 40, 9, 0)] {
        let (namespace, mut read) = (controller.namespace(nsid).unwrap(), vec![1; 65_536]);
        assert_eq!((namespace.size_bytes(), describe(&server, nsid).format().lbads), (size, lbads));
        assert_eq!(server.banner["namespaces"][nsid as usize - 1]["size_bytes"], json!(size));
        queue.write(&namespace, 0, &vec![7; 65_536]).unwrap();
        queue.read(&namespace, 0, &mut read).unwrap();
        assert!(read == vec![kept; 65_536], "namespace {nsid}");
    }
    assert_eq!(fs::read(folder.join("disk.img")).unwrap()[65_535..65_537], [7, 0]);
}

#[test]
fn ro_refuses_writes() {
    let folder = Folder::new();
    let server = folder.serve("disk.img,ro");
    let mut controller = server.connect();
    let namespace = controller.namespace(1).unwrap();
    assert!(controller.io_queue(8).unwrap().write(&namespace, 0, &[1; 512]).is_err());
    assert_eq!(describe(&server, 1).nsattr, 1);
}

#[test]
fn direct_bypasses_the_page_cache() {
    let folder = Folder::new();
    for (export, expected) in
        [("disk.img", true), ("disk.img,direct", true), ("disk.img,cached", false)]
    {
        let open = folder.serve(export).proc_each("fdinfo", None);
        let mut flags = open.iter().map(|it| u32::from_str_radix(field(it, "flags"), 8).unwrap());
        assert_eq!(flags.any(|flags| flags & OFlags::DIRECT.bits() != 0), expected, "{export}");
    }
}

#[test]
fn a_file_keeps_its_identifiers_across_restarts_and_memory_does_not() {
    let (folder, elsewhere) = (Folder::new(), Folder::new());
    let names = |folder: &Folder, export| {
        let server = folder.serve(export);
        (server.nqn().to_owned(), server.connect().identity().sn, describe(&server, 1).nguid)
    };
    let first = names(&folder, "disk.img");
    assert_eq!(names(&folder, "./disk.img"), first);
    let (other, memory) = (names(&elsewhere, "disk.img"), names(&folder, "mem:1M"));
    for (a, b) in [(first, other), (memory, names(&folder, "mem:1M"))] {
        assert!(a.0 != b.0 && a.1 != b.1 && a.2 != b.2, "{a:?} and {b:?}");
    }
    let given = names(&folder, "mem:1M,uuid=11111111-1111-1111-1111-111111111111");
    assert_eq!(given.2, [0x11; 16]);
}

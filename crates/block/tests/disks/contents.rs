//! Images that QEMU makes or uses, and where a disk holds data.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use longbus_block::{Backend, FileDisk};

use crate::rig::{MIB, Rig, open, open_file, options};
use crate::root::run;
use crate::{ON_DISK, image, memory, on_each_file};

/// A `qemu-io` that has an image open, until its input ends.
struct Qemu(Child);

impl Qemu {
    /// `None` if it is refused the image.
    fn open(path: &Path, flags: &str) -> Option<Self> {
        let mut command = Command::new("qemu-io");
        command.args([flags, "raw"]).arg(path).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut qemu = Self(command.spawn().expect("qemu-io, from qemu-utils"));
        let _ = qemu.0.stdin.as_mut().unwrap().write_all(b"length\n");
        let mut answer = String::new();
        BufReader::new(qemu.0.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        answer.contains("1 MiB").then_some(qemu)
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "needs QEMU's tools"]
fn an_image_is_shared_with_qemu_only_while_both_read() {
    let (_directory, path) = image(ON_DISK, MIB);
    let writes = "-f";
    let reads = "-rf";
    let qemu = Qemu::open(&path, writes).unwrap();
    let refusal = open(&path, "ro").unwrap_err().to_string();
    assert!(refusal.contains("QEMU has it open for writing") && refusal.contains("; stop that"));
    assert!(open(&path, "").is_err());
    drop(qemu);

    let qemu = Qemu::open(&path, reads).unwrap();
    assert!(open(&path, "").is_err());
    let reader = open(&path, "ro").unwrap();
    drop(qemu);
    assert!(Qemu::open(&path, writes).is_none() && Qemu::open(&path, reads).is_some());
    drop(reader);

    let _writer = open(&path, "").unwrap();
    assert!(Qemu::open(&path, writes).is_none() && Qemu::open(&path, reads).is_none());
}

#[test]
#[ignore = "needs QEMU's tools"]
fn each_format_that_qemu_makes_is_recognised() {
    for (format, expected) in [
        ("raw", None),
        ("qcow", Some("qcow")),
        ("qcow2", Some("qcow2")),
        ("qed", Some("QED")),
        ("vmdk", Some("VMDK")),
        ("vmdk -o subformat=monolithicFlat", Some("VMDK")),
        ("vdi", Some("VDI")),
        ("vpc", Some("VHD")),
        ("vpc -o subformat=fixed", Some("VHD")),
        ("vhdx", Some("VHDX")),
    ] {
        let (_directory, path) = image(ON_DISK, 0);
        run(&format!("qemu-img create -o size=4M -f {format}"), &[&path]);
        if let Err(refusal) = FileDisk::open(&path, &options("")) {
            let wanted = format!("it is a {} image, not a raw disk; convert it", expected.unwrap());
            assert!(refusal.to_string().contains(&wanted), "{refusal}");
            run("truncate --size %512", &[&path]);
        }
        assert_eq!(open_file(&path, "").image_format().unwrap(), expected, "{format}");
    }
}

#[test]
fn a_disk_knows_its_holes() {
    let check = |disk: Arc<dyn Backend>| {
        assert_eq!(disk.next_data(0), None);
        let mut rig = Rig::new(&disk);
        rig.write(32 * MIB, &[1; 512]).and_then(|()| rig.flush()).unwrap();
        let data = disk.next_data(0).unwrap();
        assert!(data.contains(&(32 * MIB)) && data.end - data.start <= 2 * MIB, "{data:?}");
        assert_eq!(disk.next_data(data.end), None);
    };
    check(memory(64 * MIB, 512));
    on_each_file(64 * MIB, |path, options| check(open(path, options).unwrap()));
}

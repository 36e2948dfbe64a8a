//! What a block device tells of itself, and discards.

use std::fs;
use std::os::unix::fs::MetadataExt;

use longbus_block::{OpKind, sector_bytes};

use crate::rig::{MIB, Rig, open};
use crate::root::{Mount, attach};
use crate::{IN_MEMORY, image};

#[test]
fn a_file_has_no_sector_size() {
    let (_directory, path) = image(IN_MEMORY, MIB);
    assert_eq!(sector_bytes(&path).unwrap(), None);
    assert!(sector_bytes(path.with_extension("no")).unwrap_err().to_string().contains("no such"));
}

#[test]
#[ignore = "needs root"]
fn a_device_tells_its_sector_size_even_while_it_is_served() {
    for sector in [512, 4096] {
        let (_directory, backing) = image(IN_MEMORY, MIB);
        let device = attach(&backing, &format!("--sector-size {sector}"));
        let info = open(&device.1, "").unwrap().info();
        let _served = open(&device.1, "").unwrap();
        assert_eq!(sector_bytes(&device.1).unwrap(), Some(sector));
        assert_eq!((info.physical_block_bytes, info.minimum_io_bytes), (sector, sector));
        assert_eq!((info.optimal_io_bytes, info.discard_granularity_bytes), (0, 4096));
    }
}

#[test]
#[ignore = "needs root"]
fn a_discard_frees_whole_sectors_and_leaves_the_edges() {
    for options in ["", "cached"] {
        let (_directory, backing) = image(IN_MEMORY, MIB);
        let device = attach(&backing, "--sector-size 4096");
        let disk = open(&device.1, options).unwrap();
        let mut rig = Rig::new(&disk);
        assert!(!disk.info().deallocate_reads_zeros);
        rig.write(0, &vec![1; 1 << 20]).and_then(|()| rig.flush()).unwrap();
        rig.order(OpKind::Discard, 512, MIB - 1024).and_then(|()| rig.flush()).unwrap();
        assert_eq!(backing.metadata().unwrap().blocks() * 512, 8192);
        let edges = [0, MIB - 4096].map(|offset| rig.read(offset, 4096).unwrap());
        assert_eq!(edges, [[1; 4096]; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_device_that_cannot_discard_gets_zeros_only_when_they_are_asked_for() {
    let mount = Mount::new("-t ramfs", "none".as_ref());
    let backing = mount.create(MIB);
    fs::write(&backing, vec![1; 1 << 20]).unwrap();
    let device = attach(&backing, "--sector-size 512");
    let mut rig = Rig::new(&open(&device.1, "").unwrap());
    for (kind, byte) in [(OpKind::Discard, 1), (OpKind::Deallocate, 0)] {
        rig.order(kind, 0, MIB).and_then(|()| rig.flush()).unwrap();
        assert!(fs::read(&backing).unwrap() == vec![byte; 1 << 20], "{kind:?}");
    }
}

//! Telling a disk from another at its path, and noticing that it has lost its name.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use longbus_block::{Backend, Identity};

use crate::rig::{MIB, Rig, create, open_file};
use crate::root::{Mount, attach, run};
use crate::{IN_MEMORY, ON_DISK, image, on_each_file};

/// As it comes back from being stored.
fn identity(path: &Path) -> Identity {
    serde_json::from_str(&serde_json::to_string(&open_file(path, "ro").identity()).unwrap())
        .unwrap()
}

#[test]
fn a_file_is_itself_wherever_it_moves_and_no_other_is() {
    for parent in [IN_MEMORY, ON_DISK] {
        let (_directory, path) = image(parent, MIB);
        let earlier = identity(&path);
        let moved = path.with_extension("moved");
        fs::rename(&path, &moved).unwrap();
        fs::write(&moved, [1; 4096]).unwrap();
        assert_eq!(identity(&moved).differs_from(&earlier), None);
        fs::copy(&moved, &path).unwrap();
        assert!(identity(&path).differs_from(&earlier).unwrap().starts_with("its "));

        // Here the inode may be used again.
        let earlier = identity(&path);
        fs::remove_file(&path).unwrap();
        create(&path, 4096);
        assert!(identity(&path).differs_from(&earlier).is_some());
    }
}

#[test]
fn a_file_that_has_lost_its_last_name_says_so_and_can_be_rescued() {
    for replaced in [false, true] {
        on_each_file(MIB, |path, options| {
            let disk = Arc::new(open_file(path, options));
            let other = path.with_extension("other");
            Rig::new(&(disk.clone() as Arc<dyn Backend>)).write(0, &[7; 4096]).unwrap();
            fs::hard_link(path, &other).unwrap();
            fs::remove_file(path).unwrap();
            assert!(!disk.is_unlinked());
            create(path, MIB);
            if replaced { fs::rename(path, other) } else { fs::remove_file(other) }.unwrap();
            assert!(disk.is_unlinked());
            run("cp", &[&disk.rescue_path(), path]);
            assert_eq!(fs::read(path).unwrap()[..4096], [7; 4096]);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_file_is_itself_after_its_file_system_comes_back_on_another_device() {
    let (_directory, backing) = image(IN_MEMORY, 16 * MIB);
    let devices = [(); 2].map(|()| attach(&backing, "--sector-size 512"));
    let earlier = identity(&Mount::format("ext4", &devices[0]).create(MIB));
    let mount = Mount::new("-t ext4", &devices[1].1);
    assert_eq!(identity(&mount.1.path().join("disk.img")), earlier);
}

#[test]
#[ignore = "needs root"]
fn a_loop_device_is_the_file_behind_it() {
    let (_directory, backing) = image(ON_DISK, MIB);
    let first = attach(&backing, "--sector-size 512");
    let disk = open_file(&first.1, "");
    let earlier = disk.identity();
    let compare = |options| identity(&attach(&backing, options).1).differs_from(&earlier);
    assert_eq!(compare("--read-only"), None);
    assert_eq!(compare("--offset 4096").unwrap(), "its loop offset is 4096, and was 0");
    assert_eq!(
        identity(&backing).differs_from(&earlier).unwrap(),
        "it is a file, and was a block device"
    );

    run("truncate --size 2M", &[&backing]);
    run("losetup --set-capacity", &[&first.1]);
    disk.rescan(None).unwrap();
    assert_eq!(disk.identity(), identity(&attach(&backing, "--read-only").1));
    assert_eq!(disk.identity().differs_from(&earlier), None);

    fs::remove_file(&backing).unwrap();
    create(&backing, MIB);
    assert!(compare("--read-only").unwrap().starts_with("its inode number"));
    assert!(!disk.is_unlinked(), "a device has no name to lose");
}

#[test]
#[ignore = "needs root"]
fn a_device_with_no_name_is_known_by_its_size() {
    // The file behind it is gone by the time that it is opened.
    let nameless = |size_bytes| {
        let device = attach(&image(IN_MEMORY, size_bytes).1, "--read-only");
        identity(&device.1)
    };
    let earlier = nameless(MIB);
    assert_eq!(nameless(MIB).differs_from(&earlier), None);
    let cause = nameless(2 * MIB).differs_from(&earlier).unwrap();
    assert_eq!(cause, "its size in bytes is 2097152, and was 1048576");
}

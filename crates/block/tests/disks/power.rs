//! What a power cut, or the loss of a drive, leaves.

use std::fs;
use std::sync::{Arc, mpsc};

use longbus_block::{Backend, Error, OpKind};

use crate::rig::{MIB, Rig, open, open_file};
use crate::root::{Mount, attach, run};
use crate::{IN_MEMORY, image};

/// Stops the file system dead, with neither its log nor its cache written.
fn cut_power(mount: &Mount) {
    run("xfs_io -x -c shutdown", &[&mount.0.1]);
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_takes_what_was_not_flushed_and_nothing_that_was() {
    for (kind, mount_options) in [("ext4", "-t ext4 -o commit=600"), ("xfs", "-t xfs")] {
        let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
        let device = attach(&backing, "--sector-size 4096");
        drop(Mount::format(kind, &device));
        for options in ["", "cached"] {
            let mount = Mount::new(mount_options, &device.1);
            let path = mount.create(MIB);
            run("sync --file-system", &[&mount.0.1]);
            let disk = Arc::new(open_file(&path, options));
            let mut rig = Rig::new(&(disk.clone() as Arc<dyn Backend>));
            let mut expected = vec![0; 2 << 20];
            fastrand::Rng::with_seed(1).fill(&mut expected[..256 << 10]);
            rig.write(0, &expected[..256 << 10]).and_then(|()| rig.flush()).unwrap();

            // The flush comes from another channel, and covers a change of each kind.
            rig.write(512, &[7; 512]).unwrap();
            rig.write(512 << 10, &[8; 8192]).unwrap();
            rig.order(OpKind::WriteZeroes, 8192, 8192).unwrap();
            rig.order(OpKind::Deallocate, 65_536, 65_536).unwrap();
            Rig::new(&(disk.clone() as Arc<dyn Backend>)).flush().unwrap();
            expected[512..1024].fill(7);
            expected[512 << 10..][..8192].fill(8);
            expected[8192..16_384].fill(0);
            expected[65_536..131_072].fill(0);

            run("truncate --size 2M", &[&path]);
            disk.rescan(None).and_then(|()| disk.sync_size()).unwrap();
            rig.write(768 << 10, &[9; 8192]).unwrap();
            assert_eq!(rig.read(768 << 10, 8192).unwrap(), [9; 8192]);
            cut_power(&mount);
            assert!(rig.flush().is_err(), "it would promise what is lost");
            drop((rig, disk, mount));

            let mount = Mount::new(mount_options, &device.1);
            let found = fs::read(mount.1.path().join("disk.img")).unwrap();
            assert_eq!(found.len(), expected.len(), "{kind}, {options:?}");
            assert_eq!(found[768 << 10..][..8192], [0; 8192], "the cut was none: {kind}");
            assert!(found == expected, "{kind}, {options:?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_synced_size_of_a_read_only_file_outlasts_a_power_cut() {
    for (kind, mount_options) in [("ext4", "-t ext4 -o commit=600"), ("xfs", "-t xfs")] {
        let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
        let device = attach(&backing, "--sector-size 4096");
        drop(Mount::format(kind, &device));
        let mount = Mount::new(mount_options, &device.1);
        let path = mount.create(MIB);
        run("sync --file-system", &[&mount.0.1]);
        let disk = open_file(&path, "ro");
        run("truncate --size 2M", &[&path]);
        disk.rescan(None).and_then(|()| disk.sync_size()).unwrap();
        // The cut takes this back.
        run("truncate --size 3M", &[&path]);
        cut_power(&mount);
        drop((disk, mount));

        let mount = Mount::new(mount_options, &device.1);
        let found = fs::metadata(mount.1.path().join("disk.img")).unwrap();
        assert_eq!(found.len(), 2 * MIB, "{kind}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_size_is_durable_on_a_file_system_that_has_no_sync() {
    let (_directory, file) = image(IN_MEMORY, MIB);
    let packed = file.with_extension("squashfs");
    run("mksquashfs", &[&file, &packed]);
    let mount = Mount::new("-t squashfs -o loop", &packed);
    let path = mount.1.path().join(file.file_name().unwrap());
    assert!(fs::File::open(&path).unwrap().sync_data().is_err());
    let disk = open_file(&path, "ro");
    disk.sync_size().unwrap();
    assert_eq!(disk.info().fault, None);
}

#[test]
#[ignore = "needs root"]
fn a_failed_sync_is_reported_on_a_worker_before_it_is_returned() {
    for options in ["", "cached", "write_cache=off", "cached,write_cache=off"] {
        let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
        let device = attach(&backing, "--sector-size 512");
        let mount = Mount::format("xfs", &device);
        let disk = Arc::new(open_file(&mount.create(MIB), options));
        let (sender, reports) = mpsc::channel();
        let name = || std::thread::current().name().map(str::to_owned);
        disk.on_sync_failure(Box::new(move || sender.send(name()).unwrap()));
        let mut rig = Rig::new(&(disk.clone() as Arc<dyn Backend>));
        rig.write(0, &[1; 4096]).unwrap();
        cut_power(&mount);
        let write = rig.write(0, &[2; 4096]);
        if disk.info().volatile_cache || disk.info().fault.is_none() {
            assert!(write.is_err() && reports.try_recv().is_err() && rig.flush().is_err());
        }
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [Some("disk".to_owned())], "{options}");
        assert_eq!(rig.flush(), Err(Error::SyncFailed));
        assert!(disk.sync_size().is_err() && reports.try_recv().is_err());
    }
}

/// The kernel leaves a drive that is pulled with a size of zero, as this does to a loop device.
#[test]
#[ignore = "needs root"]
fn a_drive_that_has_gone_is_told_from_one_that_has_shrunk() {
    type Use = fn(&mut Rig) -> Result<(), Error>;
    let first_uses: [Use; 4] = [
        |rig| rig.read(MIB / 2, 4096).map(drop),
        |rig| rig.write(MIB / 2, &[1; 4096]),
        |rig| rig.order(OpKind::WriteZeroes, MIB / 2, 4096),
        |rig| rig.flush(),
    ];
    for (size, fault, word) in [(0, Error::Removed, "removed"), (4096, Error::Shrunk, "shrunk")] {
        for (first_use, options) in first_uses.iter().flat_map(|it| [(it, ""), (it, "cached")]) {
            let (_directory, backing) = image(IN_MEMORY, MIB);
            let device = attach(&backing, "--sector-size 512");
            let disk = open(&device.1, options).unwrap();
            run(&format!("truncate --size {size}"), &[&backing]);
            run("losetup --set-capacity", &[&device.1]);
            let mut rig = Rig::new(&disk);
            assert_eq!(first_use(&mut rig), Err(fault), "{options:?}");
            assert_eq!((rig.read(0, 512), disk.info().fault), (Err(fault), Some(fault)));
            assert!(disk.rescan(None).unwrap_err().to_string().contains(word));
        }
    }
}

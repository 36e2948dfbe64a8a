//! Block devices, and file systems that are full, failing or stalled.
//!
//! These tests make loop devices and mounts of their own. tests/root/disks.test runs them.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use longbus_block::{Error, OpKind};
use tempfile::TempDir;

use crate::rig::{
    MIB, Rig, check_against_model, check_racing_neighbours, check_racing_records, create, open,
};
use crate::{IN_MEMORY, ON_DISK, image, memory};

pub fn run(words: &str, paths: &[&Path]) -> String {
    let mut words = words.split(' ').map(OsStr::new).chain(paths.iter().map(|path| path.as_ref()));
    let mut command = Command::new(words.next().unwrap());
    let output = command.args(words).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Runs a command on a path when dropped.
pub struct Undo(pub &'static str, pub PathBuf);

impl Drop for Undo {
    fn drop(&mut self) {
        run(self.0, &[&self.1]);
    }
}

pub fn attach(backing: &Path, options: &str) -> Undo {
    Undo("losetup --detach", run(&format!("losetup --find --show {options}"), &[backing]).into())
}

/// A mount on a new directory.
pub struct Mount(pub Undo, pub TempDir);

impl Mount {
    pub fn new(options: &str, source: &Path) -> Self {
        let directory = TempDir::new().unwrap();
        run(&format!("mount {options}"), &[source, directory.path()]);
        Self(Undo("umount --lazy", directory.path().to_owned()), directory)
    }

    pub fn tmpfs(mebibytes: u32) -> Self {
        Self::new(&format!("-t tmpfs -o size={mebibytes}m"), Path::new("none"))
    }

    /// A new file system on `device`.
    pub fn format(kind: &str, device: &Undo) -> Self {
        run(&format!("mkfs.{kind} -q"), &[&device.1]);
        Self::new(&format!("-t {kind}"), &device.1)
    }

    pub fn create(&self, size_bytes: u64) -> PathBuf {
        let path = self.1.path().join("disk.img");
        create(&path, size_bytes);
        path
    }
}

#[test]
#[ignore = "needs root"]
fn a_device_with_any_sector_size_serves_any_block_size() {
    for sector in [512, 4096] {
        for options in ["cached", "", "block=4096"] {
            let (_directory, backing) = image(IN_MEMORY, 2 * MIB);
            let device = attach(&backing, &format!("--sector-size {sector}"));
            let disk = open(&device.1, options).unwrap();
            let info = disk.info();
            assert_eq!(info.block_bytes, if options.ends_with("4096") { 4096 } else { 512 });
            assert!(info.size_bytes == 2 * MIB && info.physical_block_bytes >= sector);

            let mut rig = Rig::new(&disk);
            rig.write(0, &[1; 8192]).and_then(|()| rig.flush()).unwrap();
            rig.order(OpKind::Deallocate, 0, 2 * MIB).unwrap();
            assert_eq!(backing.metadata().unwrap().blocks(), 0);

            let model = check_against_model(&disk);
            assert!(rig.channel.write_now(0, &model[..4096]).is_none());
            rig.flush().unwrap();
            assert!(fs::read(&backing).unwrap() == model, "{sector}-byte sectors, {options}");
            if info.block_bytes == 512 {
                check_racing_neighbours(&disk);
            }
            check_racing_records(&disk);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_direct_file_over_4096_byte_sectors_serves_512_byte_blocks() {
    for kind in ["ext4", "xfs"] {
        let (_directory, backing) = image(IN_MEMORY, 320 * MIB);
        let device = attach(&backing, "--sector-size 4096");
        let mount = Mount::format(kind, &device);
        let ragged = open(&mount.create(MIB + 512), "").unwrap();
        assert!(ragged.info().page_cache);
        check_against_model(&ragged);
        drop(ragged);

        let path = mount.create(2 * MIB);
        let disk = open(&path, "").unwrap();
        assert!(!disk.info().page_cache);
        assert_eq!((disk.info().block_bytes, disk.info().minimum_io_bytes), (512, 4096));
        assert!(check_against_model(&disk) == fs::read(&path).unwrap());
        check_racing_neighbours(&disk);
        check_racing_records(&disk);

        // It grows to end within a sector, under load.
        thread::scope(|scope| {
            scope.spawn(|| check_racing_neighbours(&disk));
            run("truncate --size +512", &[&path]);
            disk.rescan(None).unwrap();
        });
        assert_eq!((disk.info().size_bytes, disk.info().page_cache), (2 * MIB + 512, true));
        let mut rig = Rig::new(&disk);
        rig.write(2 * MIB - 512, &[9; 1024]).unwrap();
        assert_eq!(rig.read(2 * MIB, 512).unwrap(), [9; 512]);
        assert_eq!(fs::read(&path).unwrap()[(2 << 20) - 512..], [9; 1024]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_file_system_without_holes_is_zeroed_by_writing_but_not_for_a_hint() {
    let mount = Mount::new("-t ramfs", Path::new("none"));
    let disk = open(&mount.create(MIB), "").unwrap();
    let mut rig = Rig::new(&disk);
    assert!(!disk.info().deallocate_reads_zeros);
    rig.order(OpKind::Discard, 0, MIB).unwrap();
    assert_eq!(mount.1.path().join("disk.img").metadata().unwrap().blocks(), 0);
    check_against_model(&disk);
}

#[test]
#[ignore = "needs root"]
fn a_device_that_is_mounted_or_served_is_refused() {
    let (_directory, backing) = image(IN_MEMORY, 16 * MIB);
    let device = attach(&backing, "--sector-size 512");
    let refusal = |options| open(&device.1, options).unwrap_err();
    let mount = Mount::format("ext4", &device);
    assert!(["", "ro"].iter().all(|options| refusal(options).to_string().contains("is mounted")));
    drop(mount);

    let writer = open(&device.1, "").unwrap();
    assert_eq!([refusal("").kind(), refusal("ro").kind()], [ErrorKind::ResourceBusy; 2]);
    drop(writer);
    let [first, _second] = [(); 2].map(|()| open(&device.1, "ro").unwrap());
    assert_eq!(refusal("").kind(), ErrorKind::ResourceBusy);
    // This is what mounting does.
    let claim = || fs::File::options().read(true).custom_flags(libc::O_EXCL).open(&device.1);
    assert!(claim().is_err());
    drop(first);
    let started = Instant::now();
    while claim().is_ok() {
        assert!(started.elapsed() < Duration::from_secs(60), "the second reader took no claim");
        thread::sleep(Duration::from_millis(50));
    }

    let protected = attach(&backing, "--read-only");
    assert_eq!(open(&protected.1, "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert!(open(&protected.1, "ro").is_ok());
}

#[test]
#[ignore = "needs root"]
fn a_device_is_known_by_what_it_holds_and_not_by_its_number() {
    let (_one, first) = image(IN_MEMORY, MIB);
    let (_other, second) = image(IN_MEMORY, MIB);
    let devices = [&first, &first, &second].map(|backing| attach(backing, "--read-only"));
    let [a, b, c] = devices.each_ref().map(|device| open(&device.1, "ro").unwrap().info().uuid);
    assert!(a == b && a != c);
}

#[test]
#[ignore = "needs root"]
fn a_full_file_system_gives_no_space_until_some_is_freed() {
    let (_directory, backing) = image(IN_MEMORY, 8 * MIB);
    let device = attach(&backing, "--sector-size 512");
    let tmpfs = Mount::tmpfs(4);
    let ext4 = Mount::format("ext4", &device);
    for (mount, options) in [(&tmpfs, ""), (&ext4, "cached"), (&ext4, "")] {
        let mut rig = Rig::new(&open(&mount.create(64 * MIB), options).unwrap());
        // The size is odd so that the write which fills the disk is first a short one.
        let piece = vec![1; 300 << 10];
        let offsets = (0..60 * MIB).step_by(piece.len());
        let failure = offsets.clone().find_map(|at| Some((at, rig.write(at, &piece).err()?)));
        let (full_at, error) = failure.unwrap();
        assert_eq!(error, Error::NoSpace);
        for at in offsets.take_while(|&at| at < full_at) {
            assert!(rig.read(at, piece.len()).unwrap() == piece, "an acknowledged write");
        }
        rig.order(OpKind::Deallocate, 0, 64 * MIB).and_then(|()| rig.flush()).unwrap();
        assert_eq!(rig.write(full_at, &piece), Ok(()));
    }
}

#[test]
#[ignore = "needs root"]
fn after_a_failed_sync_no_flush_succeeds() {
    let mount = Mount::tmpfs(1);
    let device = attach(&mount.create(8 * MIB), "--sector-size 512");
    let mut direct = Rig::new(&open(&device.1, "").unwrap());
    assert!(direct.write(0, &vec![1; 4 << 20]).is_err());
    drop(direct);

    for options in ["write_cache=off", "write_cache=off,cached"] {
        let mount = Mount::tmpfs(1);
        let device = attach(&mount.create(8 * MIB), "--sector-size 512");
        let disk = open(&device.1, options).unwrap();
        let mut rig = Rig::new(&disk);
        let error = rig.write(0, &vec![1; 4 << 20]).unwrap_err();
        run("mount -o remount,size=16m", &[&mount.0.1]);
        // A direct write that finds no room has lost nothing else.
        let is_final = error != Error::NoSpace || disk.info().page_cache;
        let expected = is_final.then_some(Error::SyncFailed);
        assert_eq!((rig.write(0, &[3; 4096]).err(), disk.info().fault), (expected, expected));
    }

    let disk = open(&device.1, "cached").unwrap();
    Rig::new(&disk).write(4 * MIB, &vec![2; 1 << 20]).unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert!(Rig::new(&disk).flush().is_err()));
        }
    });
    run("mount -o remount,size=16m", &[&mount.0.1]);
    let mut rig = Rig::new(&disk);
    rig.write(0, &[3; 4096]).unwrap();
    assert_eq!(rig.flush(), Err(Error::SyncFailed));
}

#[test]
#[ignore = "needs root"]
fn a_stalled_disk_holds_up_no_other() {
    let (_directory, backing) = image(IN_MEMORY, 32 * MIB);
    let device = attach(&backing, "--sector-size 512");
    let mount = Mount::format("ext4", &device);
    let path = mount.create(4 * MIB);
    // A loop device stalls for as long as the file system under it is frozen.
    let above = attach(&path, "--sector-size 512");
    for (stalled, options) in [(&path, "cached"), (&path, ""), (&above.1, "")] {
        let mut rig = Rig::new(&open(stalled, options).unwrap());
        run("fsfreeze --freeze", &[&mount.0.1]);
        let thaw = Undo("fsfreeze --unfreeze", mount.0.1.clone());
        let refused = (0..300).position(|page| {
            let op = rig.op(OpKind::Write, page * 4096, &[1; 4096]);
            rig.start(op).is_some()
        });
        assert_eq!(refused, Some(256));
        rig.wait_for(0);

        for options in ["cached", ""] {
            let (_directory, other) = image(ON_DISK, MIB);
            let other = open(&other, options).unwrap().open(&mut rig.io).unwrap();
            let own = std::mem::replace(&mut rig.channel, other);
            rig.write(0, &[2; 8192]).and_then(|()| rig.flush()).unwrap();
            rig.order(OpKind::Deallocate, 0, 4096).unwrap();
            assert_eq!(rig.read(0, 8192).unwrap(), [[0; 4096], [2; 4096]].concat());
            rig.channel = own;
        }
        assert!(rig.done.is_empty());
        drop(thaw);
        rig.wait_for(256);
        assert!(rig.done.iter().all(|completion| completion.result.is_ok()));
    }
}

#[test]
#[ignore = "needs huge pages to be free, and the process to itself"]
fn a_well_filled_memory_disk_is_on_huge_pages() {
    let huge_kibibytes = || {
        let usage = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let line = usage.lines().find_map(|line| line.strip_prefix("ShmemPmdMapped:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let mut rig = Rig::new(&memory(16 * MIB, 512));
    for page in (0..2048).filter(|page| page % 8 != 0) {
        rig.write(page * 4096, &[1; 4096]).unwrap();
    }
    assert_eq!(huge_kibibytes(), 8192);
    assert_eq!(rig.read(0, 8192).unwrap(), [[0; 4096], [1; 4096]].concat());
}

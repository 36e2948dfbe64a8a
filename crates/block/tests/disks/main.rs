//! Every kind of disk. Only the tests that are marked so need privileges.

mod contents;
mod devices;
mod direct;
mod layers;
mod mirror;
mod names;
mod power;
mod protected;
mod rig;
mod root;
mod shuffled;
mod stalls;
#[path = "../../examples/stripe.rs"]
mod stripe;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use longbus_block::{Access, Backend, Error, LeaseEnd, MemoryDisk, NullDisk, OpKind, Submitted};
use rig::{MIB, Rig, check_against_model, check_racing_neighbours, create, open};
use tempfile::TempDir;

/// The build directory is on a real disk more often than /tmp is.
const ON_DISK: &str = env!("CARGO_TARGET_TMPDIR");
const IN_MEMORY: &str = "/dev/shm";

fn image(parent: &str, size_bytes: u64) -> (TempDir, PathBuf) {
    let directory = TempDir::new_in(parent).unwrap();
    let path = directory.path().join("disk.img");
    create(&path, size_bytes);
    (directory, path)
}

/// Runs `check` on a new file for each way that files are reached.
fn on_each_file(size_bytes: u64, check: impl Fn(&Path, &str)) {
    for (parent, options) in [(IN_MEMORY, ""), (ON_DISK, "cached"), (ON_DISK, "")] {
        println!("in {parent}, with options {options:?}");
        check(&image(parent, size_bytes).1, options);
    }
}

fn memory(size_bytes: u64, block_bytes: u32) -> Arc<dyn Backend> {
    Arc::new(MemoryDisk::new(size_bytes, block_bytes).unwrap())
}

#[test]
fn a_memory_disk_matches_a_model() {
    check_against_model(&memory(5 * MIB + 512, 512));
    check_against_model(&memory(MIB, 4096));
    check_racing_neighbours(&memory(MIB, 512));
}

#[test]
fn a_file_matches_a_model_and_holds_the_bytes_as_they_are() {
    for (size_bytes, block) in [(5 * MIB, "block=512"), (MIB, "block=4096")] {
        on_each_file(size_bytes, |path, options| {
            let model = check_against_model(&open(path, &format!("{options},{block}")).unwrap());
            assert!(fs::read(path).unwrap() == model);
        });
    }
}

#[test]
fn racing_writers_leave_their_neighbours_intact() {
    on_each_file(MIB, |path, options| check_racing_neighbours(&open(path, options).unwrap()));
}

#[test]
fn a_memory_disk_lends_what_was_written() {
    let mut rig = Rig::new(&memory(MIB, 512));
    assert!(rig.channel.lend(Access::Read, 0, 4096).is_none(), "sending a hole would fill it");
    for (offset, end) in [(512, LeaseEnd::Commit), (8192, LeaseEnd::Abandon)] {
        let lease = rig.channel.lend(Access::Write, offset, 4096).unwrap();
        lease.write_at(0, &[7; 4096]);
        rig.channel.end_lease(lease, end).unwrap();
        assert_eq!(rig.read(offset, 4096).unwrap(), [7; 4096]);
    }
    let foreign = Rig::new(&memory(64 * MIB, 512)).channel.lend(Access::Write, 32 * MIB, 512);
    assert_eq!(rig.channel.end_lease(foreign.unwrap(), LeaseEnd::Commit), Err(Error::INVALID));
    let mut lent = [1; 1024];
    rig.channel.lend(Access::Read, 0, 1024).unwrap().read_at(0, &mut lent);
    assert_eq!(lent[..], [[0; 512], [7; 512]].concat());
}

#[test]
fn a_null_disk_reads_as_zeros() {
    let disk: Arc<dyn Backend> = Arc::new(NullDisk::new(1 << 50, 4096).unwrap());
    let mut rig = Rig::new(&disk);
    rig.write(1 << 49, &[7; 8192]).unwrap();
    assert_eq!(rig.channel.write_now(1 << 49, &[7; 4096]), Some(Ok(())));
    assert_eq!(rig.read(1 << 49, 8192).unwrap(), [0; 8192]);
    assert!(rig.channel.lend(Access::Write, 0, 4096).is_none());
    let mut lent = [1; 4096];
    rig.channel.lend(Access::Read, 1 << 49, 4096).unwrap().read_at(0, &mut lent);
    assert_eq!(lent, [0; 4096]);
}

#[test]
fn null_disks_lend_the_same_memory() {
    let disks = [512, 4096].map(|block| Arc::new(NullDisk::new(MIB, block).unwrap()) as _);
    let lend = |disk| Rig::new(disk).channel.lend(Access::Read, 0, 4096).unwrap();
    let [first, second] = disks.each_ref().map(lend);
    assert_eq!(first.region().as_ptr(), second.region().as_ptr());
}

#[test]
fn only_files_have_a_volatile_cache_and_a_lasting_identifier() {
    let first = memory(MIB, 512).info();
    let second = memory(MIB, 512).info();
    assert!(!first.volatile_cache && first.uuid != second.uuid);
    assert!(!NullDisk::new(MIB, 512).unwrap().info().volatile_cache);

    on_each_file(MIB, |path, options| {
        let disk = open(path, options).unwrap();
        let info = disk.info();
        assert!(info.volatile_cache && !info.uuid.is_nil());
        Rig::new(&disk).write(0, &[1; 4096]).unwrap();
        drop(disk);

        let uuid = |path: &Path| open(path, "ro").unwrap().info().uuid;
        let link = path.with_extension("link");
        let copy = path.with_extension("copy");
        symlink(path, &link).unwrap();
        fs::copy(path, &copy).unwrap();
        File::options().write(true).open(path).unwrap().set_len(2 * MIB).unwrap();
        assert_eq!([uuid(path), uuid(&link)], [info.uuid; 2]);
        assert_ne!(uuid(&copy), info.uuid);
        fs::remove_file(path).unwrap();
        create(path, MIB);
        assert_ne!(uuid(path), info.uuid, "a new file of the same name");
    });
}

#[test]
fn a_file_has_one_writer_or_many_readers() {
    let (_directory, path) = image(ON_DISK, MIB);
    let refusal = |options| open(&path, options).unwrap_err().kind();
    let writer = open(&path, "").unwrap();
    let channel = Rig::new(&writer);
    drop(writer);
    assert_eq!([refusal(""), refusal("ro")], [ErrorKind::ResourceBusy; 2]);
    drop(channel);
    let _readers = [open(&path, "ro").unwrap(), open(&path, "ro").unwrap()];
    assert_eq!(refusal(""), ErrorKind::ResourceBusy);
}

#[test]
fn a_read_only_file_refuses_every_change() {
    on_each_file(MIB, |path, options| {
        fs::write(path, [5; 8192]).unwrap();
        let disk = open(path, &format!("{options},ro")).unwrap();
        let mut rig = Rig::new(&disk);
        assert!(disk.info().read_only);
        assert_eq!(rig.write(0, &[1; 512]), Err(Error::ReadOnly));
        assert_ne!(rig.channel.write_now(0, &[1; 512]), Some(Ok(())));
        assert_eq!(rig.order(OpKind::WriteZeroes, 0, 4096), Err(Error::ReadOnly));
        assert_eq!(rig.order(OpKind::Deallocate, 0, 4096), Err(Error::ReadOnly));
        assert_eq!(rig.order(OpKind::Discard, 0, 4096), Err(Error::ReadOnly));
        assert_eq!((rig.flush(), rig.read(0, 8192)), (Ok(()), Ok(vec![5; 8192])));
    });
}

#[test]
fn deallocating_frees_space() {
    on_each_file(8 * MIB, |path, options| {
        let used = || path.metadata().unwrap().blocks() * 512;
        let mut rig = Rig::new(&open(path, options).unwrap());
        let mut noise = vec![0; 8 << 20];
        fastrand::Rng::with_seed(3).fill(&mut noise);
        rig.write(0, &noise).and_then(|()| rig.flush()).unwrap();
        assert!(used() >= 8 * MIB);
        rig.order(OpKind::Deallocate, 0, 6 * MIB).and_then(|()| rig.flush()).unwrap();
        assert!(used() < 3 * MIB);
        rig.order(OpKind::Discard, 6 * MIB, 2 * MIB).and_then(|()| rig.flush()).unwrap();
        assert!(used() < MIB);
        assert_eq!(path.metadata().unwrap().len(), 8 * MIB);
    });
}

#[test]
fn what_a_shrunken_file_lost_never_reads_as_zeros() {
    type Use = fn(&mut Rig) -> Result<(), Error>;
    let first_uses: [Use; 4] = [
        |rig| rig.flush(),
        |rig| rig.read(4096, 8192).map(drop),
        |rig| rig.write(MIB - 512, &[1; 512]),
        |rig| {
            // Longer than a tick of the kernel's clock.
            std::thread::sleep(std::time::Duration::from_millis(25));
            rig.write(MIB / 2, &[1; 512])
        },
    ];
    for first_use in first_uses {
        on_each_file(MIB, |path, options| {
            let disk = open(path, options).unwrap();
            let mut rig = Rig::new(&disk);
            let resize =
                |len| File::options().write(true).open(path).unwrap().set_len(len).unwrap();
            rig.write(0, &[9; 16384]).unwrap();
            resize(8192);
            assert_eq!(first_use(&mut rig), Err(Error::Shrunk));
            assert_eq!(path.metadata().unwrap().len(), 8192);
            resize(MIB);
            let later = [rig.read(0, 512).map(drop), rig.write(0, &[1; 512]), rig.flush()];
            assert_eq!((later, disk.info().fault), ([Err(Error::Shrunk); 3], Some(Error::Shrunk)));
            assert!(disk.rescan(None).is_err());
        });
    }
}

#[test]
fn a_range_past_the_end_is_refused() {
    let (_directory, path) = image(ON_DISK, MIB);
    for disk in [memory(MIB, 512), open(&path, "").unwrap(), layers::shuffled_stripe(MIB, 1)] {
        let mut rig = Rig::new(&disk);
        assert_eq!(rig.write(MIB - 512, &[1; 1024]), Err(Error::Os(libc::EINVAL)));
        assert_eq!(rig.read(u64::MAX - 511, 1024), Err(Error::Os(libc::EINVAL)));
    }
    assert_eq!(path.metadata().unwrap().len(), MIB);
}

#[test]
fn an_operation_whose_length_is_not_that_of_its_buffers_is_refused() {
    let check = |disk: Arc<dyn Backend>| {
        let mut rig = Rig::new(&disk);
        for kind in [OpKind::Read, OpKind::Write, OpKind::CompareAndWrite] {
            for (len_bytes, data_bytes) in [(512, 8192), (1024, 512), (512, 0)] {
                let mut op = rig.op(kind, MIB - 1024, &vec![1; data_bytes]);
                op.len_bytes = len_bytes;
                assert_eq!(rig.run_all(vec![op]), [Err(Error::INVALID)], "{kind:?} on {disk:?}");
            }
        }
        assert_eq!(rig.read(MIB - 1024, 1024).unwrap(), [0; 1024]);
    };
    check(memory(MIB, 512));
    check(Arc::new(NullDisk::new(MIB, 512).unwrap()));
    check(layers::shuffled_stripe(MIB, 1));
    on_each_file(MIB, |path, options| {
        check(open(path, options).unwrap());
        assert_eq!(path.metadata().unwrap().len(), MIB);
    });
}

#[test]
fn only_calls_that_cannot_wait_run_inline() {
    const TMPFS: i64 = 0x0102_1994;
    on_each_file(MIB, |path, options| {
        let in_memory = rustix::fs::statfs(path).unwrap().f_type == TMPFS;
        let mut rig = Rig::new(&open(path, options).unwrap());
        assert_eq!(rig.channel.write_now(0, &[1; 4096]).is_some(), in_memory);
        for (kind, len) in [(OpKind::Write, 4096), (OpKind::Flush, 0), (OpKind::Deallocate, 4096)] {
            let op = rig.op(kind, 0, &vec![1; len]);
            let submitted = rig.channel.submit(&mut rig.io, op);
            assert_eq!(matches!(submitted, Submitted::Done(_)), in_memory, "{kind:?}");
        }
        rig.wait_for(if in_memory { 0 } else { 3 });
    });
}

#[test]
fn more_operations_than_a_channel_holds_all_complete() {
    on_each_file(4 * MIB, |path, options| {
        let mut rig = Rig::new(&open(path, options).unwrap());
        let page = |index: u64| index.to_le_bytes().repeat(512);
        let writes = (0..1024).map(|at| rig.op(OpKind::Write, at * 4096, &page(at))).collect();
        assert!(rig.run_all(writes).iter().all(Result::is_ok));
        let flushes = (0..1024).map(|_| rig.op(OpKind::Flush, 0, &[])).collect();
        assert_eq!(rig.run_all(flushes), vec![Ok(vec![]); 1024]);
        assert!(fs::read(path).unwrap() == (0..1024).flat_map(page).collect::<Vec<_>>());
    });
}

#[test]
fn a_refusal_is_one_line_with_object_cause_and_remedy() {
    let (directory, path) = image(ON_DISK, 0);
    let sized = |size_bytes, options| {
        create(&path, size_bytes);
        open(&path, options).unwrap_err()
    };
    let cases = [
        (sized(0, ""), "disk.img: its size is zero; make it at least 512 bytes"),
        (
            sized(1000, ""),
            "1000 bytes is not a whole number of 512-byte blocks; make it 1024 bytes",
        ),
        (sized(512, "block=4096"), "of 4096-byte blocks; make it 4096 bytes"),
        (
            open(&path.with_file_name("a\nb"), "").unwrap_err(),
            "a\\nb: there is no such file; check",
        ),
        (
            open(directory.path(), "").unwrap_err(),
            "neither a regular file nor a block device; name",
        ),
        (open(Path::new("/dev/null"), "").unwrap_err(), "cannot serve /dev/null: it is neither"),
        (MemoryDisk::new(MIB, 1024).unwrap_err(), "1024-byte blocks are not supported; use 512"),
        (MemoryDisk::new(1 << 62, 512).unwrap_err(), "; make it smaller"),
        (MemoryDisk::new(1 << 63, 512).unwrap_err(), "; make it smaller"),
        (
            NullDisk::new(u64::MAX, 512).unwrap_err(),
            "a null disk: 18446744073709551615 bytes is not",
        ),
    ];
    for (error, expected) in cases {
        let text = error.to_string();
        assert!(text.contains(expected) && !text.contains('\n'), "{text}");
    }
}

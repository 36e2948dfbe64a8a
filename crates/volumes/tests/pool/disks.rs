//! Volumes as disks.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use longbus_block::{Error, MemoryDisk, OpKind};
use longbus_volumes::{Pool, PoolOptions, VolumeOptions, copy_to_file};

use crate::rig::{MIB, Rig, check_against_model, check_racing_neighbours, open};
use crate::{
    CLUSTER, bytes, contents, create, disk, file, image, memory, reopen, rig, snapshot, thin,
};

#[test]
fn a_volume_matches_a_model_on_every_kind_of_disk() {
    let (_directory, direct) = image(16 * MIB);
    let (_directory, cached) = image(16 * MIB);
    let large_blocks = Arc::new(MemoryDisk::new(16 * MIB, 4096).unwrap());
    let disks = [memory(16 * MIB), large_blocks, file(&direct), open(&cached, "cached").unwrap()];
    for (below, cluster_kib) in disks.into_iter().zip([16, 32, 128, 64]) {
        let mut options = PoolOptions::default();
        options.cluster_bytes = cluster_kib << 10;
        let mut pool = Pool::create(below, "tank", &options).unwrap();
        for (size_bytes, block_bytes) in [(MIB + 512, 512), (MIB, 4096)] {
            let mut options = VolumeOptions::new(size_bytes);
            options.block_bytes = block_bytes;
            let volume = pool.create_volume(&block_bytes.to_string(), &options).unwrap().uuid;
            let info = disk(&pool, volume).info();
            assert_eq!(
                (info.block_bytes, info.discard_granularity_bytes),
                (block_bytes, cluster_kib << 10)
            );
            let model = check_against_model(&disk(&pool, volume));
            pool = reopen(pool);
            assert!(contents(&pool, volume) == model);
        }
    }
}

#[test]
fn a_volume_matches_a_model_while_its_snapshots_come_and_go() {
    let pool = create(memory(64 * MIB));
    let volume = thin(&pool, "a", 2 * MIB);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let checks = scope.spawn(|| {
            let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                check_against_model(&disk(&pool, volume));
                check_racing_neighbours(&disk(&pool, volume));
            }));
            is_over.store(true, Ordering::Relaxed);
            checked.is_ok()
        });
        let mut kept = Vec::new();
        for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            let taken = snapshot(&pool, volume, &format!("a@{number}"));
            kept.push((taken, contents(&pool, taken)));
            if kept.len() > 3 {
                let (oldest, expected) = kept.remove(number % 3);
                assert!(contents(&pool, oldest) == expected);
                pool.delete(oldest).unwrap();
            }
        }
        assert!(checks.join().unwrap());
    });
    reopen(pool);
}

#[test]
fn racing_writers_leave_their_neighbours_intact() {
    let (_directory, path) = image(16 * MIB);
    let pool = create(file(&path));
    let volume = thin(&pool, "a", MIB);
    for name in ["new", "shared"] {
        check_racing_neighbours(&disk(&pool, volume));
        snapshot(&pool, volume, name);
    }
}

#[test]
fn more_operations_than_a_channel_holds_all_complete() {
    let (_directory, path) = image(16 * MIB);
    let pool = create(file(&path));
    let volume = thin(&pool, "a", 4 * MIB);
    let mut rig = rig(&pool, volume);
    let page = |index: u64| index.to_le_bytes().repeat(512);
    let writes = (0..1024).map(|at| rig.op(OpKind::Write, at * 4096, &page(at))).collect();
    assert!(rig.run_all(writes).iter().all(Result::is_ok));
    let flushes = (0..1024).map(|_| rig.op(OpKind::Flush, 0, &[])).collect();
    assert_eq!(rig.run_all(flushes), vec![Ok(vec![]); 1024]);
    assert!(contents(&pool, volume) == (0..1024).flat_map(page).collect::<Vec<_>>());
}

#[test]
fn what_does_not_fit_a_volume_is_refused() {
    let pool = create(memory(16 * MIB));
    let mut options = VolumeOptions::new(MIB);
    options.block_bytes = 4096;
    let mut rig = rig(&pool, pool.create_volume("a", &options).unwrap().uuid);
    for (offset, len) in [(MIB - 4096, 8192), (512, 4096), (0, 512), (u64::MAX - 4095, 8192)] {
        assert_eq!(rig.write(offset, &bytes(1, len)), Err(Error::INVALID));
        assert_eq!(rig.read(offset, len.try_into().unwrap()), Err(Error::INVALID));
        assert_eq!(rig.order(OpKind::Deallocate, offset, len), Err(Error::INVALID));
    }
    assert_eq!([rig.write(MIB, &[]), rig.order(OpKind::WriteZeroes, MIB, 0)], [Ok(()); 2]);
    assert_eq!(rig.order(OpKind::CompareAndWrite, 0, 0), Err(Error::NotAtomic));
    assert_eq!(pool.info().used_bytes, 0);
}

#[test]
fn snapshots_and_read_only_volumes_and_pools_refuse_every_change() {
    let (_directory, path) = image(16 * MIB);
    let pool = create(file(&path));
    let volume = thin(&pool, "a", MIB);
    rig(&pool, volume).write(0, &[5; 8192]).unwrap();
    let refuses = |pool: &Pool, uuid| {
        let mut rig = rig(pool, uuid);
        assert!(disk(pool, uuid).info().read_only);
        assert_eq!(rig.write(0, &[1; 512]), Err(Error::ReadOnly));
        for kind in [OpKind::WriteZeroes, OpKind::Deallocate, OpKind::Discard] {
            assert_eq!(rig.order(kind, 0, 4096), Err(Error::ReadOnly));
        }
        assert_eq!((rig.flush(), rig.read(0, 8192)), (Ok(()), Ok(vec![5; 8192])));
    };
    refuses(&pool, snapshot(&pool, volume, "a@1"));
    pool.set_read_only(volume, true).unwrap();
    let pool = reopen(pool);
    refuses(&pool, volume);
    pool.set_read_only(volume, false).unwrap();
    rig(&pool, volume).write(8192, &[6; 512]).unwrap();
    pool.close().unwrap();
    drop(pool);

    let before = fs::read(&path).unwrap();
    for is_disk_read_only in [true, false] {
        let pool = match is_disk_read_only {
            true => Pool::open(open(&path, "ro").unwrap()).unwrap(),
            false => Pool::open_read_only(file(&path)).unwrap(),
        };
        refuses(&pool, volume);
        assert_eq!(pool.delete(volume).unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
        assert_eq!(pool.erase().unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
        pool.close().unwrap();
    }
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn an_open_volume_grows() {
    let pool = create(memory(16 * MIB));
    let volume = thin(&pool, "a", 1536);
    let disk = disk(&pool, volume);
    let mut rig = Rig::new(&disk);
    rig.write(0, &[1; 1536]).unwrap();
    pool.resize(volume, MIB).unwrap();
    disk.rescan(None).and_then(|()| disk.rescan(Some(2 * MIB))).unwrap();
    assert_eq!(disk.info().size_bytes, 2 * MIB);
    rig.write(2 * MIB - 512, &[2; 512]).unwrap();
    assert!(
        contents(&pool, volume)
            == [bytes(1, 1536), bytes(0, 2 * MIB - 2048), bytes(2, 512)].concat()
    );
    assert_eq!(disk.rescan(Some(MIB)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_copy_is_a_raw_file_with_holes() {
    let (directory, _) = image(0);
    let pool = create(memory(32 * MIB));
    let size_bytes = (3 << 30) + 512;
    let volume = thin(&pool, "a", size_bytes);
    let mut rig = rig(&pool, volume);
    let written = [
        (CLUSTER - 512, bytes(1, 5 * MIB)),
        (8 * MIB, bytes(0, 4 * MIB)),
        (3 << 30, bytes(2, 512)),
    ];
    written.iter().for_each(|(offset, bytes)| rig.write(*offset, bytes).unwrap());
    let from = disk(&pool, volume);
    assert_eq!(from.next_data(0), Some(CLUSTER - 4096..CLUSTER + 5 * MIB));
    assert_eq!(
        (from.next_data(12 * MIB), from.next_data(size_bytes)),
        (Some(3 << 30..size_bytes), None)
    );

    let path = directory.path().join("copy");
    let to = File::create(&path).unwrap();
    let mut told = Vec::new();
    let mut progress = |done, total| {
        told.push((done, total));
        true
    };
    copy_to_file(&from, &to, &mut progress).unwrap();
    assert!(told.is_sorted() && told.len() > 3 && told.last() == Some(&(size_bytes, size_bytes)));
    let metadata = to.metadata().unwrap();
    assert!(metadata.len() == size_bytes && metadata.blocks() * 512 < 6 * MIB);
    let mut copy = Rig::new(&open(&path, "ro").unwrap());
    assert!(
        copy.read(0, 13 << 20) == rig.read(0, 13 << 20)
            && copy.read(3 << 30, 512) == Ok(vec![2; 512])
    );

    let refusal = |to: &File| copy_to_file(&from, to, &mut |_, _| false).unwrap_err().kind();
    assert_eq!(refusal(&to), ErrorKind::InvalidInput);
    assert_eq!(
        refusal(&File::create(directory.path().join("stopped")).unwrap()),
        ErrorKind::Interrupted
    );
}

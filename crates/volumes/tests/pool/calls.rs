//! Making pools, volumes, snapshots and clones.

use std::fmt::Debug;
use std::sync::Arc;

use longbus_block::OpKind;
use longbus_volumes::{Error, Pool, PoolOptions, VolumeOptions};
use uuid::Uuid;

use crate::rig::{MIB, Rig};
use crate::{CLUSTER, bytes, contents, create, disk, memory, reopen, rig, snapshot, thin};

#[track_caller]
fn refused(result: Result<impl Debug, Error>, expected: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.contains(expected) && !text.contains('\n'), "{text}");
}

#[test]
fn a_pool_describes_itself_on_another_disk() {
    let mut options = PoolOptions::default();
    options.uuid = Some(Uuid::from_u128(1));
    let pool = Pool::create(memory(8 * MIB), "tank", &options).unwrap();
    let mut options = VolumeOptions::new(MIB);
    options.uuid = Some(Uuid::from_u128(2));
    options.reserved = true;
    let volume = pool.create_volume("a", &options).unwrap().uuid;
    rig(&pool, volume).write(512, &[7; 512]).unwrap();
    let taken = snapshot(&pool, volume, "a@1");
    let clone = pool.clone_snapshot(taken, "b").unwrap().uuid;
    pool.rename_volume(clone, "é").and_then(|_| pool.rename("vault")).unwrap();
    let (info, list) = (pool.info(), pool.list());
    let facts: Vec<_> = list
        .iter()
        .map(|it| (&*it.name, it.origin, it.snapshot, it.reserved, it.used_bytes))
        .collect();
    let expected = [
        ("a", None, false, true, 0),
        ("a@1", Some(volume), true, false, CLUSTER),
        ("é", Some(taken), false, false, 0),
    ];
    assert_eq!(facts, expected);
    assert_eq!(
        (volume, info.volumes, info.snapshots, info.promised_bytes),
        (Uuid::from_u128(2), 2, 1, 2 * MIB)
    );
    assert!(list[0].created.elapsed().unwrap().as_secs() < 3600);
    pool.close().unwrap();

    let other = memory(8 * MIB);
    assert_eq!(Pool::probe(&other).unwrap(), None);
    Rig::new(&other).write(0, &Rig::new(pool.disk()).read(0, 8 << 20).unwrap()).unwrap();
    assert_eq!(Pool::probe(&other).unwrap(), Some((Uuid::from_u128(1), "vault".to_owned())));
    let moved = Pool::open(other).unwrap();
    moved.reclaim().unwrap();
    assert_eq!((moved.info(), moved.list()), (info, list));
    let described = disk(&moved, clone).info();
    assert_eq!((described.uuid, &*described.description), (clone, "vault/é"));
    assert_eq!(contents(&moved, clone)[512..1024], [7; 512]);
}

#[test]
fn a_disk_that_holds_data_is_refused_unless_it_is_to_be_overwritten() {
    let mut overwrite = PoolOptions::default();
    overwrite.overwrite = true;
    for offset in [0, 3 * MIB, 31 * MIB + 4096, 64 * MIB - 512] {
        let below = memory(64 * MIB);
        Rig::new(&below).write(offset, &[1; 512]).unwrap();
        refused(Pool::create(Arc::clone(&below), "a", &PoolOptions::default()), "holds data");
        refused(Pool::open(Arc::clone(&below)), "holds no pool");
        assert_eq!(Rig::new(&below).read(offset, 512).unwrap(), [1; 512]);
        Pool::create(below, "a", &overwrite).unwrap();
    }
    let pool = create(memory(8 * MIB));
    thin(&pool, "old", MIB);
    pool.close().unwrap();
    refused(Pool::create(Arc::clone(pool.disk()), "a", &PoolOptions::default()), "holds data");
    assert_eq!(reopen(Pool::create(Arc::clone(pool.disk()), "a", &overwrite).unwrap()).list(), []);
}

#[test]
fn an_erased_pool_is_gone_and_its_disk_can_have_another() {
    let mut options = PoolOptions::default();
    options.discard = false;
    let pool = Pool::create(memory(8 * MIB), "tank", &options).unwrap();
    let mut open = rig(&pool, thin(&pool, "a", MIB));
    open.write(0, &bytes(1, MIB)).unwrap();
    refused(pool.erase(), "\"a\" is in use");
    drop(open);
    pool.erase().unwrap();
    refused(Pool::open(Arc::clone(pool.disk())), "holds no pool");
    let pool = create(Arc::clone(pool.disk()));
    let volume = thin(&pool, "a", MIB);
    rig(&pool, volume).write(0, &[2; 512]).unwrap();
    assert!(contents(&pool, volume) == [bytes(2, 512), bytes(0, MIB - 512)].concat());
}

#[test]
fn each_refusal_names_its_cause_and_changes_nothing() {
    let mut options = PoolOptions::default();
    refused(Pool::create(memory(MIB), "a", &options), "needs a disk of 2228224 to");
    refused(Pool::create(memory(8 * MIB), "a/b", &options), "slash");
    options.cluster_bytes = 4 << 20;
    refused(Pool::create(memory(8 * MIB), "a", &options), "16, 32, 64 or 128 KiB");

    let pool = create(memory(8 * MIB));
    let [a, b] = ["a", "b"].map(|name| thin(&pool, name, MIB));
    let taken = snapshot(&pool, a, "a@1");
    let before = pool.list();
    let volume = |name: &str, edit: fn(&mut VolumeOptions)| {
        let mut options = VolumeOptions::new(MIB);
        edit(&mut options);
        pool.create_volume(name, &options)
    };
    refused(volume("a@1", |_| {}), "already has");
    refused(volume("", |_| {}), "from 1 to 255 bytes");
    refused(volume(&"x".repeat(256), |_| {}), "not 256");
    refused(volume("x\ny", |_| {}), "control character");
    refused(volume("c", |it| it.size_bytes = 0), "not 0");
    refused(volume("c", |it| it.size_bytes = u64::MAX), "562949953290240 bytes");
    refused(volume("c", |it| it.size_bytes = 1000), "make it 1024");
    refused(volume("c", |it| it.block_bytes = 0), "use 512 or 4096");
    refused(volume("c", |it| it.uuid = Some(Uuid::nil())), "all zeros");
    let mut same = VolumeOptions::new(MIB);
    same.uuid = Some(a);
    refused(pool.create_volume("c", &same), &a.to_string());
    refused(pool.snapshot(&[]), "from 1 to 1024");
    refused(pool.snapshot(&[(a, "x"), (a, "y")]), "twice");
    refused(pool.snapshot(&[(a, "x"), (b, "x")]), "twice");
    refused(pool.snapshot(&[(a, "x"), (b, "a")]), "already has");
    refused(pool.snapshot(&[(taken, "x")]), "is a snapshot");
    refused(pool.clone_snapshot(a, "x"), "is a volume");
    refused(pool.rollback(b, taken), "no snapshot of \"b\"");
    refused(pool.resize(a, 512), "cannot shrink");
    refused(pool.resize(taken, 2 * MIB), "is a snapshot");
    refused(pool.set_read_only(taken, false), "is a snapshot");
    refused(pool.rename_volume(a, "b"), "already has");
    refused(pool.delete(Uuid::max()), "has no volume");
    refused(pool.find("x"), "has no volume or snapshot \"x\"");
    {
        let _open = [rig(&pool, a), rig(&pool, taken)];
        assert!(pool.volume(a).unwrap().open);
        refused(pool.delete(a), "in use");
        refused(pool.delete(taken), "in use");
        refused(pool.rollback(a, taken), "in use");
        refused(pool.set_read_only(a, true), "in use");
        refused(pool.close(), "in use");
    }
    assert_eq!(pool.list(), before);
    pool.close().unwrap();
    refused(pool.delete(a), "closed");
    refused(pool.open_volume(a), "closed");
}

#[test]
fn the_largest_volume_can_be_written_to_its_end() {
    let pool = create(memory(8 * MIB));
    let size_bytes = u64::from(u32::MAX) * CLUSTER;
    let volume = thin(&pool, &"x".repeat(255), size_bytes);
    rig(&pool, volume).write(size_bytes - 512, &[1; 512]).unwrap();
    let taken = snapshot(&pool, volume, "last");
    rig(&pool, volume).order(OpKind::Deallocate, 0, size_bytes).unwrap();
    let pool = reopen(pool);
    assert_eq!(rig(&pool, taken).read(size_bytes - 512, 512).unwrap(), [1; 512]);
    assert_eq!(pool.changes(taken, volume, 0, 9).unwrap()[0].range, size_bytes - 4096..size_bytes);
    assert_eq!(disk(&pool, volume).next_data(0), None);
}

#[test]
fn a_rollback_keeps_the_volume_and_its_later_snapshots() {
    let pool = create(memory(16 * MIB));
    let volume = thin(&pool, "a", MIB);
    rig(&pool, volume).write(0, &bytes(1, MIB)).unwrap();
    let first = snapshot(&pool, volume, "a@1");
    pool.resize(volume, 2 * MIB).unwrap();
    rig(&pool, volume).write(0, &bytes(2, 2 * MIB)).unwrap();
    let second = snapshot(&pool, volume, "a@2");
    assert_eq!(pool.rollback(volume, first).unwrap().uuid, volume);
    assert!(contents(&pool, volume) == bytes(1, MIB));
    pool.resize(volume, 2 * MIB).unwrap();
    assert!(contents(&pool, volume) == [bytes(1, MIB), bytes(0, MIB)].concat());
    pool.rollback(volume, second).unwrap();
    assert!(contents(&reopen(pool), volume) == bytes(2, 2 * MIB));
}

#[test]
fn changes_and_allocated_ranges_are_listed_a_few_at_a_time() {
    let pool = create(memory(16 * MIB));
    let volume = thin(&pool, "a", 1 << 40);
    let mut rig = rig(&pool, volume);
    rig.write(0, &bytes(1, MIB)).unwrap();
    let first = snapshot(&pool, volume, "a@1");
    rig.write(CLUSTER - 512, &[2; 1024]).unwrap();
    rig.order(OpKind::Deallocate, CLUSTER + 4096, CLUSTER).unwrap();
    rig.order(OpKind::Deallocate, 2 * MIB, MIB).unwrap();
    rig.write(1 << 39, &[3; 512]).unwrap();
    let second = snapshot(&pool, volume, "a@2");
    let list = |offset, limit| -> Vec<_> {
        let changes = pool.changes(first, second, offset, limit).unwrap();
        changes.into_iter().map(|change| (change.range, change.zeroed)).collect()
    };
    let far = 1 << 39..(1 << 39) + 4096;
    let expected = [
        (CLUSTER - 4096..CLUSTER + 4096, false),
        (CLUSTER + 4096..2 * CLUSTER + 4096, true),
        (far.clone(), false),
    ];
    for limit in 0..5 {
        assert_eq!(list(0, limit), expected[..limit.min(3)]);
    }
    assert_eq!((list(CLUSTER + 4096, 9), list(u64::MAX, 9)), (expected[1..].to_vec(), vec![]));
    assert_eq!(
        pool.allocated(second, 512, 9).unwrap(),
        [512..CLUSTER + 4096, 2 * CLUSTER + 4096..MIB, far]
    );
    assert_eq!(pool.changes(second, volume, 0, 9).unwrap(), []);
}

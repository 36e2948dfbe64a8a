//! Passing a pool on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use longbus_block::{Backend, Channel, Info, Io, Op, OpKind, Submitted};
use longbus_volumes::{Error, Pool};

use crate::rig::{MIB, Rig};
use crate::{CLUSTER, bytes, contents, create, memory, reopen, rig, thin};

/// One process's way to a disk, with counts of its reads and of its other operations.
#[derive(Debug)]
struct Counted(Arc<dyn Backend>, [AtomicU64; 2]);

struct CountedChannel(Arc<Counted>, Box<dyn Channel>);

impl Counted {
    fn new(disk: &Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self(Arc::clone(disk), Default::default()))
    }

    fn take(&self) -> [u64; 2] {
        self.1.each_ref().map(|count| count.swap(0, Ordering::Relaxed))
    }
}

impl Backend for Counted {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        let channel = Arc::clone(&self.0).open(io)?;
        Ok(Box::new(CountedChannel(self, channel)))
    }
}

impl Channel for CountedChannel {
    fn submit(&mut self, io: &mut Io, op: Op) -> Submitted {
        self.0.1[usize::from(op.kind != OpKind::Read)].fetch_add(1, Ordering::Relaxed);
        self.1.submit(io, op)
    }
}

#[test]
fn the_pause_reads_only_the_tail_and_writes_nothing() {
    let shared = memory(1 << 30);
    let [old_disk, new_disk] = [(); 2].map(|()| Counted::new(&shared));
    let old = create(old_disk.clone());
    let volume = thin(&old, "a", 4 * MIB);
    let mut old_rig = rig(&old, volume);
    (0..512).for_each(|piece| old_rig.write(piece * 4096, &[1; 4096]).unwrap());
    old.prepare_handover().unwrap();
    let new = Pool::follow(new_disk.clone()).unwrap();
    let mut new_rig = rig(&new, volume);
    let [reads, others] = new_disk.take();
    assert!(reads >= 16 && others == 0);

    old_rig.write(2 * MIB, &bytes(2, 2 * MIB)).unwrap();
    old_rig.order(OpKind::Deallocate, 0, CLUSTER).unwrap();
    longbus_testing::eventually(|| new.info().used_bytes == 4 * MIB - CLUSTER);
    old_rig
        .write(CLUSTER, &[1; 4096])
        .and_then(|()| old_rig.order(OpKind::Deallocate, 4 * MIB - 4096, 4096))
        .unwrap();
    old_disk.take();
    let handover = old.freeze().unwrap();
    assert!(matches!(old.delete(volume), Err(Error::Closed)));
    // Only a pool that has read the start of its journal before the pause can do without it.
    let mut raw = Rig::new(&shared);
    let first_block = raw.read(CLUSTER, 4096).unwrap();
    raw.write(CLUSTER, &[0; 4096]).unwrap();
    new.catch_up(&handover).unwrap();
    raw.write(CLUSTER, &first_block).unwrap();
    assert_eq!(new_disk.take()[1], 0);
    assert_eq!(new_rig.read(4 * MIB - 8192, 8192).unwrap(), [[2; 4096], [0; 4096]].concat());
    drop((old_rig, old));
    longbus_testing::eventually(|| Arc::strong_count(&old_disk) == 1);
    assert_eq!(old_disk.take(), [0, 0]);

    let early = new_rig.op(OpKind::Write, 3 * MIB, &bytes(3, MIB));
    assert!(new_rig.start(early).is_none() && new_rig.done.is_empty());
    assert_eq!(new_disk.take()[1], 0);
    new.thaw();
    new_rig.wait_for(1);
    assert_eq!(new_rig.done[0].result, Ok(()));
    drop(new_rig);
    let expected =
        [bytes(0, CLUSTER), bytes(1, 2 * MIB - CLUSTER), bytes(2, MIB), bytes(3, MIB)].concat();
    assert!(contents(&reopen(new), volume) == expected);
}

#[test]
fn a_hand_over_can_be_called_off() {
    let old = create(memory(8 * MIB));
    let volume = thin(&old, "a", MIB);
    old.prepare_handover().unwrap();
    let new = Pool::follow(Arc::clone(old.disk())).unwrap();
    assert!(new.catch_up(&create(memory(8 * MIB)).freeze().unwrap()).is_err());
    let new = Pool::follow(Arc::clone(old.disk())).unwrap();
    new.catch_up(&old.freeze().unwrap()).unwrap();
    drop(new);
    old.thaw();
    Rig::new(&crate::disk(&old, volume)).write(0, &bytes(1, MIB)).unwrap();
    assert!(contents(&reopen(old), volume) == bytes(1, MIB));
}

#[test]
fn a_pool_that_is_dropped_lets_go_of_its_disk_and_keeps_its_writes() {
    let disk = memory(8 * MIB);
    let pool = create(Arc::clone(&disk));
    let volume = thin(&pool, "a", MIB);
    let mut rig = rig(&pool, volume);
    drop(pool);
    rig.write(0, &bytes(1, MIB)).unwrap();
    drop(rig);
    longbus_testing::eventually(|| Arc::strong_count(&disk) == 1);
    assert!(contents(&Pool::open(disk).unwrap(), volume) == bytes(1, MIB));
}

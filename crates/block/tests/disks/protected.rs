//! Blocks with protection information, and how they lie on the disk below.

use std::sync::Arc;

use longbus_block::{Backend, Error, NullDisk, OpKind, ProtectedDisk, ProtectedLayout};

use crate::rig::{MIB, Rig};
use crate::shuffled::Shuffled;

fn protect(below: Arc<dyn Backend>, guard_bits: u8) -> Arc<dyn Backend> {
    Arc::new(ProtectedDisk::new(below, ProtectedLayout::new(1, guard_bits)).unwrap())
}

#[test]
fn format_1_is_a_label_and_then_each_block_with_its_metadata_inverted() {
    for (guard_bits, stride) in [(16, 520), (64, 528)] {
        let below = Shuffled::new(MIB, guard_bits.into());
        let disk = protect(below.clone(), guard_bits);
        let info = disk.info();
        assert_eq!(info.metadata_bytes as usize, stride - 512);
        assert_eq!(info.size_bytes, (MIB - 4096) / stride as u64 * stride as u64);

        // So many that the metadata of some lies across two of the rig's buffers.
        let mut blocks = vec![0; 600 * stride];
        fastrand::Rng::with_seed(1).fill(&mut blocks);
        let mut rig = Rig::new(&disk);
        let write = rig.op(OpKind::Write, stride as u64, &blocks);
        assert!(rig.run_all(vec![write]) == [Ok(blocks.clone())], "its buffers are as they were");
        assert!(rig.read(stride as u64, blocks.len()).unwrap() == blocks);

        let line = format!("format 1: blocks of 512, type 1, {guard_bits}-bit guard");
        let mut expected = format!("Longbus protected disk, {line}\n").into_bytes();
        expected.resize(4096 + stride, 0);
        for block in blocks.chunks(stride) {
            expected.extend(&block[..512]);
            expected.extend(block[512..].iter().map(|byte| !byte));
        }
        expected.resize(1 << 20, 0);
        assert!(below.state.lock().unwrap().bytes == expected);
    }
}

#[test]
fn zeroed_blocks_have_metadata_of_all_ones_and_a_discard_changes_nothing() {
    let disk = protect(Shuffled::new(MIB, 1), 16);
    let mut rig = Rig::new(&disk);
    let zeroed = [&[0; 512][..], &[0xff; 8]].concat();
    assert_eq!(rig.read(0, 520).unwrap(), zeroed);
    rig.write(0, &[7; 3 * 520]).unwrap();
    rig.order(OpKind::WriteZeroes, 0, 520).unwrap();
    rig.order(OpKind::Discard, 520, 520).unwrap();
    rig.order(OpKind::Deallocate, 1040, 520).unwrap();
    assert_eq!(rig.read(0, 3 * 520).unwrap(), [&zeroed[..], &[7; 520], &zeroed].concat());
    for (offset, len) in [(0, 512), (512, 520), (disk.info().size_bytes, 520)] {
        assert_eq!(rig.write(offset, &vec![1; len]), Err(Error::INVALID));
    }
}

#[test]
fn a_protected_disk_grows_with_the_one_below() {
    let disk = protect(Arc::new(NullDisk::new(MIB, 512).unwrap()), 16);
    disk.rescan(Some(4096 * 520)).unwrap();
    assert_eq!(disk.info().size_bytes, 4096 * 520);
    assert_eq!(disk.below()[0].info().size_bytes, 4096 + 4096 * 520);
    let refusal = ProtectedDisk::check(&disk.below()[0], ProtectedLayout::new(4, 16)).unwrap_err();
    assert!(refusal.to_string().contains("use type 1, 2 or 3"));
}

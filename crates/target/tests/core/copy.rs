//! Copy and Verify.

use longbus_block::{Error, OpKind};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{DISK_BYTES, Data, Rig, blocks, fua, noise};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status};

use crate::rig;

/// Copies ranges, each a first block and a count, to `sdlba`.
pub fn copy(nsid: u32, sdlba: u64, sources: &[(u64, u16)]) -> (Command, Data) {
    let descriptor = |&(slba, count): &(u64, u16)| {
        [&[0; 8], &slba.to_le_bytes()[..], &(count - 1).to_le_bytes(), &[0; 14]].concat()
    };
    let ranges = u16::try_from(sources.len() - 1).unwrap();
    (
        Command::blocks(nvm::COPY, nsid, sdlba, ranges),
        Data::Out(sources.iter().flat_map(descriptor).collect()),
    )
}

#[test]
fn copy_joins_its_ranges_and_honours_force_unit_access() {
    let mut rig = Rig::tight(Tcp::default());
    let (host, data) = (rig.host(), noise(1, 64 << 10));
    rig.write(host.io, 0, &data);
    // Long enough to give up its turn on the way.
    let mut sources = vec![(30, 98), (0, 1)];
    sources.extend([(3, 2); 40]);
    let (command, ranges) = copy(1, 200, &sources);
    rig.call(host.io, fua(command), ranges).ok();
    let parts = sources.iter().map(|&(slba, count)| {
        &data[usize::try_from(slba).unwrap() * 512..][..usize::from(count) * 512]
    });
    let expected = parts.collect::<Vec<_>>().concat();
    assert_eq!(rig.disk.durable(200 * 512..200 * 512 + expected.len()), expected);
}

#[test]
fn one_bad_range_refuses_a_whole_copy() {
    let mut rig = rig();
    let (host, end) = (rig.host(), DISK_BYTES as u64 / 512);
    rig.write(host.io, 0, &noise(2, 512));
    for (sdlba, sources, status) in [
        (8, vec![(0, 1), (end, 1)], Status::LBA_OUT_OF_RANGE),
        (end - 1, vec![(0, 2)], Status::LBA_OUT_OF_RANGE),
        (8, vec![(0, 1), (9, 1)], Status::OVERLAPPING_RANGE),
        (8, vec![(0, 1); 129], Status::COMMAND_SIZE_LIMIT_EXCEEDED),
        (8, vec![(0, 600); 128], Status::COMMAND_SIZE_LIMIT_EXCEEDED),
    ] {
        let (command, ranges) = copy(1, sdlba, &sources);
        assert_eq!(rig.call(host.io, command, ranges).status(), status, "{sdlba} {:?}", sources[0]);
    }
    let (mut command, ranges) = copy(1, 8, &[(0, 1)]);
    command.cdw12 |= 2 << 8;
    assert_eq!(rig.call(host.io, command, ranges).status(), Status::INVALID_FIELD);
    assert_eq!(rig.disk.contents(4096..4608), [0; 512]);
}

#[test]
fn verify_reads_the_disk_and_moves_nothing() {
    let mut rig = rig();
    let host = rig.host();
    assert_eq!(rig.status(host.io, fua(blocks(nvm::VERIFY, 0, DISK_BYTES))), Status::SUCCESS);
    assert_eq!(rig.status(host.io, blocks(nvm::VERIFY, 512, DISK_BYTES)), Status::LBA_OUT_OF_RANGE);
    rig.disk.set(|it| it.fail = Some((OpKind::Read, Error::Os(5))));
    assert_eq!(rig.status(host.io, blocks(nvm::VERIFY, 0, 512)), Status::UNRECOVERED_READ_ERROR);
}

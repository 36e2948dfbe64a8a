//! NVMe/TCP streams into a live controller.
//!
//! The first message chooses the digests. Each later one starts with a byte that picks a connection,
//! and says whether the rest is sent as it is or wrapped in a sound PDU. The target must then still
//! serve another host, and give back every request, buffer and lease.

use std::io::{ErrorKind, Read};
use std::time::Duration;

use longbus_conformance::tcp::{Tcp, TcpLink, dword};
use longbus_conformance::{Identity, Queue, Rig};
use longbus_wire::fabrics::{self, DISCOVERY_NQN, cc, property};
use longbus_wire::log::GetLogPage;
use longbus_wire::opcode::{admin, fctype, nvm};
use longbus_wire::tcp::{flag, kind};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Sgl, feature, identify};

use crate::input::{front, low_byte, pack, unpack};
use crate::session::{ADMIN, IO, Kept, OWN_CONTROLLER, Session, with_pieces};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

/// The connections besides a controller's two: one that has yet to Connect, and one before its ICReq.
pub(crate) const INITIALISED: u8 = 2;
const NEW: u8 = 3;
const RAW: u8 = 0 << 2;
pub(crate) const CAPSULE: u8 = 1 << 2;
/// Answers the latest R2T, with flags, an offset and data.
const DATA: u8 = 2 << 2;
pub(crate) const WAIT: u8 = 3 << 2;
/// Lets the next message go in the same segment.
pub(crate) const HOLD: u8 = 1 << 4;

fn run(input: &[u8]) {
    replies(input);
}

thread_local! {
    /// One for each choice of digests.
    static SESSIONS: [Kept<()>; 4] = Default::default();
}

/// Returns what the target sent on each connection.
fn replies(input: &[u8]) -> [Vec<u8>; 4] {
    let mut messages = unpack(input);
    let digests = front::<1>(&messages[0]).0[0] & 3;
    let fabric = || Tcp { digests, ..Tcp::default() };
    let mut session = SESSIONS.with(|all| Session::take(&all[usize::from(digests)], input, fabric));
    let mut received = [const { Vec::new() }; 4];
    let mut used = [false; 4];
    for message in &mut messages[1..] {
        let Some((&mut how, bytes)) = message.split_first_mut() else { continue };
        let which = how & 3;
        match how & WAIT {
            WAIT => {
                let quarters = u32::from(front::<1>(bytes).0[0] % 8);
                session.rig.advance(Duration::from_millis(250) * quarters);
                continue;
            }
            CAPSULE => {
                session.note(which, bytes);
                session.aim(bytes.get_mut(size_of::<Command>()..).unwrap_or_default(), prepare);
            }
            // The target may be left in the middle of a PDU.
            RAW => session.spoil(which),
            _ => {}
        }
        let queue = session.open(which, prepare);
        used[usize::from(which)] = true;
        let link: &mut TcpLink = session.rig.link(queue);
        let pdu = wrap(link, how & WAIT, bytes, &received[usize::from(which)]);
        link.unsent.extend(pdu);
        if how & HOLD == 0 {
            session.step(1);
            receive(&mut session, which, &mut received[usize::from(which)]);
        }
    }
    session.step(2);
    for which in (0..4).filter(|&which| used[usize::from(which)]) {
        receive(&mut session, which, &mut received[usize::from(which)]);
        if !is_sound(&received[usize::from(which)]) {
            session.spoil(which);
        }
    }
    SESSIONS.with(|all| session.finish(&all[usize::from(digests)]));
    received
}

fn prepare(rig: &mut Rig, queue: Queue, which: u8) {
    reset_on_close(rig, queue);
    // The rig's own parser would object to answers that it did not ask for.
    rig.stall(queue, true);
    if which == NEW {
        rig.link::<TcpLink>(queue).unsent.clear();
    }
    if which >= INITIALISED {
        // It is accepted in the first turn, and adopted by the second.
        let mut steps = 0..2;
        rig.until(|_| steps.next().is_none());
    }
}

fn receive(session: &mut Session<()>, which: u8, received: &mut Vec<u8>) {
    let queue = session.open(which, prepare);
    let read = session.rig.link::<TcpLink>(queue).socket.read_to_end(received);
    if !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        session.spoil(which);
    }
}

/// Whether the target has sent whole PDUs, none of which ends the connection.
fn is_sound(mut received: &[u8]) -> bool {
    while received.len() >= 8 && received[0] != kind::C2H_TERM_REQ {
        let Some(rest) = received.get(dword(received, 4).max(8)..) else { return false };
        received = rest;
    }
    received.is_empty()
}

/// A reset leaves no port waiting.
pub(crate) fn reset_on_close(rig: &mut Rig, queue: Queue) {
    let socket = &rig.link::<TcpLink>(queue).socket;
    rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO)).unwrap();
}

fn wrap(link: &TcpLink, form: u8, bytes: &[u8], received: &[u8]) -> Vec<u8> {
    match form {
        CAPSULE => {
            let (command, data) = front::<64>(bytes);
            link.pdu(kind::CAPSULE_CMD, 0, &command, data)
        }
        DATA => {
            let is_r2t = |pdu: &&[u8]| matches!(pdu, [kind::R2T, 0 | 1, 24, 0, ..]);
            let tags = received.windows(24).rfind(is_r2t).map_or(&[0; 4][..], |r2t| &r2t[8..12]);
            let ([flags, low, high], data) = front(bytes);
            link.h2c_data(tags, flags, u16::from_le_bytes([low, high]).into(), data)
        }
        _ => bytes.to_vec(),
    }
}

/// A command whose data comes along, or else one that moves `len` bytes.
pub(crate) fn capsule(queue: u8, mut command: Command, data: &[u8], len: u32) -> Vec<u8> {
    command.cid.set(command.opcode.into());
    command.flags |= 0x40;
    command.sgl = match data {
        [] => Sgl::new(Sgl::TRANSPORT, len),
        _ => Sgl::new(Sgl::IN_CAPSULE, data.len().try_into().unwrap()),
    };
    [&[queue | CAPSULE], command.as_bytes(), data].concat()
}

pub(crate) fn admin_seed() -> Vec<Vec<u8>> {
    let call = |command, len| capsule(ADMIN, command, &[], len);
    let configure = |bits: u32| call(fabrics::property_set(property::CC, bits.into()), 0);
    let mut seed = Vec::from([0, 1, 2, 3].map(|cns| call(identify::command(cns, 1), 4096)));
    seed.extend([1, 2, 5, 12].map(|lid| call(GetLogPage::new(lid, 0, 512).command(!0), 512)));
    seed.extend([call(feature::get(7), 0), call(feature::set(15, 1000), 0)]);
    let bare = [admin::ASYNC_EVENT_REQUEST, admin::ABORT, admin::KEEP_ALIVE];
    seed.extend(bare.map(|opcode| call(Command::new(opcode, 0), 0)));
    seed.push(call(fabrics::authentication(fctype::AUTHENTICATION_RECEIVE, 4096), 4096));
    seed.extend([configure(0), configure(cc::ENABLE | cc::ENTRY_SIZES), vec![WAIT, 7]]);
    seed
}

pub(crate) fn io_seed(nsid: u32, block_bytes: u16) -> Vec<Vec<u8>> {
    let (block, len) = (vec![0; block_bytes.into()], u32::from(block_bytes));
    let blocks = |opcode, nlb| Command::blocks(opcode, nsid, 8, nlb);
    let with = |opcode, cdw10: u32, cdw11: u32| {
        let mut command = Command::new(opcode, nsid);
        (command.cdw10, command.cdw11) = (cdw10.into(), cdw11.into());
        command
    };
    let fused = |opcode, flags| {
        let mut command = blocks(opcode, 0);
        command.flags = flags;
        capsule(IO, command, &block, 0)
    };
    let data =
        |flags, offset: u16| [&[IO | DATA, flags][..], &offset.to_le_bytes(), &block].concat();
    let keys = |current: u8, new: u8| [[current; 8], [new; 8]].concat();
    vec![
        capsule(IO, blocks(nvm::WRITE, 0), &block, 0),
        capsule(IO, blocks(nvm::WRITE, 1), &[], 2 * len),
        data(0, 0),
        data(flag::LAST, block_bytes),
        capsule(IO, blocks(nvm::READ, 1), &[], 2 * len),
        fused(nvm::COMPARE, 1),
        fused(nvm::WRITE, 2),
        capsule(IO, blocks(nvm::WRITE_ZEROES, 3), &[], 0),
        capsule(IO, blocks(nvm::VERIFY, 3), &[], 0),
        capsule(IO, blocks(nvm::COPY, 0), &[0; 32], 0),
        capsule(IO, with(nvm::DATASET_MANAGEMENT, 0, 4), &front::<16>(&[0, 0, 0, 0, 9]).0, 0),
        capsule(IO, with(nvm::RESERVATION_REGISTER, 0, 0), &keys(0, 7), 0),
        capsule(IO, with(nvm::RESERVATION_ACQUIRE, 0x100, 0), &keys(7, 0), 0),
        capsule(IO, with(nvm::RESERVATION_REPORT, 127, 1), &[], 512),
        capsule(IO, with(nvm::RESERVATION_RELEASE, 0x100, 0), &[7; 8], 0),
        capsule(IO, Command::new(nvm::FLUSH, nsid), &[], 0),
    ]
}

fn connect_seed() -> Vec<Vec<u8>> {
    let connect =
        |queue, Identity { connect, data }| capsule(queue, connect.into(), data.as_bytes(), 0);
    let mut second = Identity::default().queue(2);
    second.data.cntlid.set(OWN_CONTROLLER);
    let enable = fabrics::property_set(property::CC, (cc::ENABLE | cc::ENTRY_SIZES).into());
    let log = capsule(NEW, GetLogPage::new(0x70, 0, 2048).command(0), &[], 2048);
    vec![
        connect(INITIALISED, second),
        [&[NEW | RAW][..], &front::<128>(&[kind::IC_REQ, 0, 128, 0, 128]).0].concat(),
        connect(NEW, Identity::new(DISCOVERY_NQN, "nqn.2026-12.org.example:seeker")),
        capsule(NEW, enable, &[], 0),
        [&[NEW | RAW, kind::CAPSULE_CMD, 0, 72, 0, 72, 0, 0, 0], &log[1..]].concat(),
        [&[INITIALISED | RAW][..], &front::<24>(&[2, 0, 24, 0, 24]).0].concat(),
    ]
}

fn seeds() -> Vec<Vec<u8>> {
    let all = [connect_seed(), admin_seed(), io_seed(1, 512), io_seed(2, 512), io_seed(3, 520)];
    let with_digests = |(at, seed)| [vec![vec![low_byte(at)]], seed].concat();
    let all = all.into_iter().enumerate().map(with_digests).collect();
    with_pieces(all).into_iter().map(pack).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_reach_the_data_and_their_mutations_harm_nothing() {
        let (seeds, least) =
            (seeds(), [(NEW, 2048), (ADMIN, 16_384), (IO, 1536), (IO, 1536), (IO, 1552)]);
        for (at, (queue, bytes)) in least.into_iter().enumerate() {
            // A loaded kernel may deliver late, which the harness does not wait for.
            let reached = || replies(&seeds[at])[usize::from(queue)].len() > bytes;
            assert!((0..10).any(|_| reached()), "seed {at}");
        }
        HARNESS.run_seeded(3000);
    }

    #[test]
    fn the_history_holds_the_inputs_of_the_latest_target_in_order() {
        // The second has other digests, and so another target.
        [&[4][..], &[1], &[8]].into_iter().for_each(run);
        let folder = tempfile::tempdir().unwrap();
        crate::save_history(folder.path()).unwrap();
        let saved =
            ["0000", "0001", "0002"].map(|name| std::fs::read(folder.path().join(name)).ok());
        assert_eq!(saved, [Some(vec![4]), Some(vec![8]), None]);
    }
}

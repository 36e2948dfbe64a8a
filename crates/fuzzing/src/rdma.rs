//! NVMe/RDMA private data and capsules into a live controller, on the engine.
//!
//! The first message is what the third connection offers: its two read depths, then its private data.
//! Each later one starts with a byte that picks a connection, and says what the rest is. The target
//! must then still serve another host, and give back every request, buffer and lease.
//!
//! A connection costs as much as ten commands, and most changes to an input would end one. So only
//! one input in [`ROUGH_ONE_IN`] is *rough*, and runs as it is. The others are [tamed](tame) to suit
//! the connections that are there. An input's own bytes decide which it is.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use longbus_conformance::rdma::{CAPSULE_BYTES, Rdma, RdmaLink, engine};
use longbus_conformance::{Fabric, Identity, Link, Queue, Rig};
use longbus_target::Target;
use longbus_verbs::{Access, Buffer, ExposedMemory, Parameters, RemoteSlice};
use longbus_wire::opcode::{FABRICS, admin, nvm};
use longbus_wire::rdma::Keyed;
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Address, Command, Sgl};
use serde_json::json;

use crate::input::{front, pack, unpack};
use crate::session::{ADMIN, IO, Kept, OWN_CONTROLLER, Session, with_pieces};
use crate::target::{CAPSULE, HOLD, INITIALISED, WAIT, admin_seed, capsule, io_seed};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

/// Goes into the host's memory. In a `CAPSULE`, addresses and keys count from that memory's.
const FILL: u8 = 2 << 2;
const MEMORY_BYTES: usize = 256 << 10;
const IN_CAPSULE_BYTES: usize = 4096;
const ROUGH_ONE_IN: u64 = 16;
/// The most that the connection manager carries for a host.
const PRIVATE_BYTES: usize = 56;

/// The most turns that a command is given before the next message. A write takes four.
const MOST_STEPS: u32 = 6;

thread_local! {
    static SESSION: Kept<ExposedMemory> = Kept::default();
    /// What the next connection offers, if that is not to be sound.
    static OFFER: Cell<Option<Parameters>> = const { Cell::new(None) };
}

struct Offering(Rdma);

impl Fabric for Offering {
    fn listen(&mut self, target: &Target) -> Address {
        let address = self.0.listen(target);
        self.0.engine = Some(engine(address.socket.ip()).unwrap());
        address
    }

    fn dial(&mut self, address: &Address, depth: u16, seed: u64) -> Box<dyn Link> {
        let Some(offer) = OFFER.take() else { return self.0.dial(address, depth, seed) };
        Box::new(RdmaLink::new(self.0.clone(), address.socket, &offer, seed).unwrap())
    }
}

fn run(input: &[u8]) {
    successes(input);
}

fn is_rough(input: &[u8]) -> bool {
    let mut hasher = DefaultHasher::new();
    hasher.write(input);
    hasher.finish().is_multiple_of(ROUGH_ONE_IN)
}

/// Makes a message one that needs no new connection, and is unlikely to end one.
fn tame(message: &mut Vec<u8>) {
    let [how, rest @ ..] = &mut message[..] else { return };
    let lasts = matches!(rest, [FABRICS | admin::SET_FEATURES | admin::ASYNC_EVENT_REQUEST, ..]);
    let which = if *how & 3 == ADMIN && !lasts { ADMIN } else { IO };
    let form = if *how & WAIT == FILL { FILL } else { CAPSULE };
    *how = which | form | *how & HOLD;
    if form == FILL {
        return;
    }
    let len = rest.len().clamp(size_of::<Command>(), size_of::<Command>() + IN_CAPSULE_BYTES);
    message.resize(1 + len, 0);
    for keyed in descriptors(&mut message[1..]) {
        // The longest transfer is half of the memory.
        keyed.address.set(keyed.address.get() % (MEMORY_BYTES as u64 / 2));
        keyed.key.set(0);
        keyed.identifier = Keyed::ADDRESS;
    }
}

/// Returns how many commands succeeded.
fn successes(input: &[u8]) -> usize {
    let mut messages = unpack(input);
    let (first, messages) = messages.split_first_mut().expect("there is always one");
    let options = || json!({ "in_capsule_bytes": IN_CAPSULE_BYTES, "shared_receives": 64 });
    let fabric = || Offering(Rdma { options: options(), ..Rdma::default() });
    let mut session = SESSION.with(|kept| Session::take(kept, input, fabric));
    if !is_rough(input) {
        messages.iter_mut().for_each(tame);
    } else if messages.is_empty() {
        open(&mut session, INITIALISED, first);
    }
    for message in messages {
        let Some((&mut how, bytes)) = message.split_first_mut() else { continue };
        let len = bytes.len().min(CAPSULE_BYTES);
        let bytes = &mut bytes[..len];
        if how & WAIT == WAIT {
            let quarters = u32::from(front::<1>(bytes).0[0] % 8);
            session.rig.advance(Duration::from_millis(250) * quarters);
            continue;
        }
        let which = (how & 3) % 3;
        session.aim(bytes, prepare);
        let queue = open(&mut session, which, first);
        let (_, memory) = session.end(which).expect("it has been opened");
        match how & WAIT {
            FILL => {
                memory.write_at(0, bytes);
                continue;
            }
            CAPSULE => aim(bytes, memory.remote()),
            _ => {}
        }
        session.note(which, bytes);
        session.rig.link::<RdmaLink>(queue).unsent.push_back(bytes.to_vec());
        if how & HOLD == 0 {
            await_response(&mut session, queue);
        }
    }
    session.step(1);
    let mut successes = 0;
    for which in [ADMIN, IO, INITIALISED] {
        let Some(&(queue, _)) = session.end(which) else { continue };
        let link: &mut RdmaLink = session.rig.link(queue);
        let responses = link.responses.replace(Vec::new()).unwrap_or_default();
        successes += responses.iter().filter(|response| response[14..] == [0, 0]).count();
        if link.is_closed() {
            session.spoil(which);
        }
    }
    SESSION.with(|kept| session.finish(kept));
    successes
}

fn open(session: &mut Session<ExposedMemory>, which: u8, offered: &[u8]) -> Queue {
    if which == INITIALISED && session.end(which).is_none() {
        let ([takes, makes], private) = front(offered);
        let mut offer = Parameters::default();
        offer.responder_resources = takes.min(128);
        offer.initiator_depth = makes.min(128);
        offer.private_data = private[..private.len().min(PRIVATE_BYTES)].into();
        OFFER.set(Some(offer));
    }
    session.open(which, prepare)
}

/// Lets a link take any response, and gives it memory that the target may read and write.
fn prepare(rig: &mut Rig, queue: Queue, _which: u8) -> ExposedMemory {
    rig.until(|rig| rig.link::<RdmaLink>(queue).outcome.is_some());
    let link: &mut RdmaLink = rig.link(queue);
    link.responses = Some(Vec::new());
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    link.domain.expose(Buffer::new(MEMORY_BYTES).unwrap(), rights).unwrap()
}

fn await_response(session: &mut Session<ExposedMemory>, queue: Queue) {
    let count = |rig: &mut Rig| rig.link::<RdmaLink>(queue).responses.as_ref().map(Vec::len);
    let before = count(&mut session.rig);
    let mut steps = 0..MOST_STEPS;
    session.rig.until(|rig| count(rig) > before || rig.is_closed(queue) || steps.next().is_none());
}

/// Makes a capsule's keyed descriptors relative to `memory`.
fn aim(capsule: &mut [u8], memory: RemoteSlice) {
    for keyed in descriptors(capsule) {
        keyed.address.set(keyed.address.get().wrapping_add(memory.address));
        keyed.key ^= memory.key;
    }
}

/// A capsule's keyed descriptors.
fn descriptors(capsule: &mut [u8]) -> impl Iterator<Item = &mut Keyed> {
    let all = match Command::mut_from_prefix(capsule) {
        Ok((command, data)) if command.sgl.identifier == Keyed::LIST => data,
        Ok((command, _)) => command.sgl.as_mut_bytes(),
        Err(_) => &mut [],
    };
    let all = all.chunks_exact_mut(16).flat_map(Keyed::mut_from_bytes);
    all.filter(|keyed| matches!(keyed.identifier, Keyed::ADDRESS | Keyed::INVALIDATE))
}

/// Turns an NVMe/TCP seed's capsule into ours, whose data may be a list of three parts.
fn translate(mut message: Vec<u8>, as_list: bool) -> Option<Vec<u8>> {
    let (how, rest) = message.split_first_mut()?;
    let (command, _) = Command::mut_from_prefix(rest).ok().filter(|_| *how & WAIT == CAPSULE)?;
    let len = command.sgl.length.get();
    if command.sgl.identifier == Sgl::TRANSPORT && as_list {
        let part = |from: u32, to: u32| Keyed::new(from.into(), to - from, 0).unwrap();
        command.sgl = Sgl::new(Keyed::LIST, 48);
        message.extend([part(len / 2, len), part(0, 0), part(0, len / 2)].as_bytes());
    } else if command.sgl.identifier == Sgl::TRANSPORT {
        command.sgl = Keyed::new(0, len, 0)?.into();
    }
    Some(message)
}

fn offered_seed() -> Vec<Vec<u8>> {
    let mut second = Identity::default().queue(2);
    second.data.cntlid.set(OWN_CONTROLLER);
    let large = |opcode| capsule(INITIALISED, Command::blocks(opcode, 1, 0, 63), &[], 32 << 10);
    vec![
        [&[INITIALISED | FILL], second.data.as_bytes()].concat(),
        capsule(INITIALISED, second.connect.into(), &[], 1024),
        large(nvm::WRITE),
        large(nvm::READ),
        vec![ADMIN | WAIT, 7],
        // Too short for a command.
        vec![IO; 64],
    ]
}

fn seeds() -> Vec<Vec<u8>> {
    let offer = [&[64, 0][..], [0u16, 2, 32, 31, 2].map(u16::to_le_bytes).as_flattened()].concat();
    let all = [offered_seed(), admin_seed(), io_seed(1, 512), io_seed(2, 512), io_seed(3, 520)];
    let seed = |(at, messages): (usize, Vec<Vec<u8>>)| {
        // Only the first seed has messages of ours that are not capsules.
        let ours = |one: Vec<u8>| translate(one.clone(), at % 2 == 1).or((at == 0).then_some(one));
        [offer.clone()].into_iter().chain(messages.into_iter().filter_map(ours)).collect()
    };
    let all = with_pieces(all.into_iter().enumerate().map(seed).collect());
    all.into_iter().chain([vec![offer.clone()]]).map(|seed| pack_as(true, seed)).collect()
}

/// Packs an input so that it is rough or not, by a number in its offer's reserved bytes.
fn pack_as(rough: bool, mut messages: Vec<Vec<u8>>) -> Vec<u8> {
    let offer = messages[0].clone();
    let mut inputs = (0..=u16::MAX).map(|number| {
        messages[0] = [&offer[..], &number.to_le_bytes()].concat();
        pack(&messages)
    });
    inputs.find(|input| is_rough(input) == rough).expect("both kinds are common")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_reach_the_data_and_their_mutations_harm_nothing() {
        for (at, (seed, least)) in seeds().iter().zip([3, 12, 10, 10, 10]).enumerate() {
            // A loaded kernel may deliver late, which the harness does not wait for.
            assert!((0..10).any(|_| successes(seed) >= least), "seed {at}: {}", successes(seed));
        }
        HARNESS.run_seeded(3000);
    }

    #[test]
    fn a_wrong_key_reaches_the_target_only_in_a_rough_input() {
        let mut read = Command::blocks(nvm::READ, 1, 0, 0);
        read.flags = 0x40;
        read.sgl = Keyed::new(0, 512, 0x5555).unwrap().into();
        let messages = vec![vec![], [&[IO | CAPSULE], read.as_bytes()].concat()];
        assert_eq!(successes(&pack_as(true, messages.clone())), 0);
        assert!((0..10).any(|_| successes(&pack_as(false, messages.clone())) > 0));
    }
}

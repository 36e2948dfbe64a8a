//! NVMe/RDMA private data and capsules into a live controller, on the engine.
//!
//! The first message is what one connection offers: its two read depths, then its private data. Each
//! later one starts with a byte that picks a connection, and says what the rest is. The target must
//! then still serve another host, and give back every request, buffer and lease.

use std::time::Duration;

use longbus_conformance::rdma::{CAPSULE_BYTES, Rdma, RdmaLink};
use longbus_conformance::{Fabric, Identity, Link, Queue, Rig};
use longbus_target::Target;
use longbus_verbs::{Access, Buffer, ExposedMemory, Parameters, RemoteSlice};
use longbus_wire::opcode::nvm;
use longbus_wire::rdma::Keyed;
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Address, Command, Sgl, identify};
use serde_json::json;

use crate::input::{front, pack, unpack};
use crate::target::{ADMIN, CAPSULE, HOLD, INITIALISED, IO, WAIT};
use crate::target::{add_memory_disks, admin_seed, capsule, io_seed};
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

/// Goes into the host's memory. In a `CAPSULE`, addresses and keys count from that memory's.
const FILL: u8 = 2 << 2;
const MEMORY_BYTES: usize = 256 << 10;
/// The most that the connection manager carries for a host.
const PRIVATE_BYTES: usize = 56;

/// The first connection makes the input's offer, and the others a sound one.
struct Offering(Rdma, Option<Parameters>);

impl Fabric for Offering {
    fn listen(&mut self, target: &Target) -> Address {
        self.0.listen(target)
    }

    fn dial(&mut self, address: &Address, depth: u16, seed: u64) -> Box<dyn Link> {
        let Some(offer) = self.1.take() else { return self.0.dial(address, depth, seed) };
        Box::new(RdmaLink::new(self.0.clone(), address.socket, &offer, seed).unwrap())
    }
}

fn run(input: &[u8]) {
    successes(input);
}

/// Returns how many commands succeeded.
fn successes(input: &[u8]) -> usize {
    let messages = unpack(input);
    let (([takes, makes], private), mut offer) = (front(&messages[0]), Parameters::default());
    (offer.responder_resources, offer.initiator_depth) = (takes.min(128), makes.min(128));
    offer.private_data = private[..private.len().min(PRIVATE_BYTES)].into();
    let options = json!({ "in_capsule_bytes": 4096, "shared_receives": 64 });
    let mut rig = Rig::new(Offering(Rdma { options, ..Rdma::default() }, Some(offer)));
    add_memory_disks(&rig);
    let offered = rig.dial();
    let (bystander, host) = (rig.controller(&mut Identity::numbered(1)), rig.host());
    rig.until(|rig| rig.link::<RdmaLink>(offered).outcome.is_some());
    let ends = [host.admin, host.io, offered].map(|queue| (queue, open_up(&mut rig, queue)));

    for message in &messages[1..] {
        let ([how], bytes) = front(message);
        let (queue, memory) = &ends[usize::from(how & 3) % ends.len()];
        let mut bytes = bytes[..bytes.len().min(CAPSULE_BYTES)].to_vec();
        match how & WAIT {
            WAIT => {
                rig.advance(Duration::from_millis(250) * u32::from(front::<1>(&bytes).0[0] % 8))
            }
            FILL => memory.write_at(0, &bytes),
            form => {
                if form == CAPSULE {
                    aim(&mut bytes, memory.remote());
                }
                rig.link::<RdmaLink>(*queue).unsent.push_back(bytes);
            }
        }
        if how & HOLD == 0 {
            rig.settle();
        }
    }
    rig.settle();
    let _: identify::Controller = rig.identify(bystander, identify::cns::CONTROLLER, 0);
    let responses = ends.iter().flat_map(|end| rig.link::<RdmaLink>(end.0).responses.take());
    responses.flatten().filter(|response| response[14..] == [0, 0]).count()
}

/// Lets a link take any response, and gives it memory that the target may read and write.
fn open_up(rig: &mut Rig, queue: Queue) -> ExposedMemory {
    let link: &mut RdmaLink = rig.link(queue);
    link.responses = Some(Vec::new());
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    link.domain.expose(Buffer::new(MEMORY_BYTES).unwrap(), rights).unwrap()
}

/// Makes a capsule's keyed descriptors relative to `memory`.
fn aim(capsule: &mut [u8], memory: RemoteSlice) {
    let Ok((command, data)) = Command::mut_from_prefix(capsule) else { return };
    let all = if command.sgl.identifier == Keyed::LIST { data } else { command.sgl.as_mut_bytes() };
    for keyed in all.chunks_exact_mut(16).flat_map(Keyed::mut_from_bytes) {
        if matches!(keyed.identifier, Keyed::ADDRESS | Keyed::INVALIDATE) {
            keyed.address.set(keyed.address.get().wrapping_add(memory.address));
            keyed.key ^= memory.key;
        }
    }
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
    second.data.cntlid.set(2);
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
        pack([offer.clone()].into_iter().chain(messages.into_iter().filter_map(ours)))
    };
    all.into_iter().enumerate().map(seed).collect()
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
        HARNESS.run_seeded(20);
    }
}

//! Changed parcels into a target that takes over.
//!
//! A parcel names the target's own disk and sockets, so an input is a series of edits to a real
//! one: two bytes of position, and a new byte or a larger number. The target that goes on must
//! survive what its hosts send next, and give back every request and buffer.

use std::time::Duration;

use longbus_conformance::tcp::{Tcp, TcpLink};
use longbus_conformance::{Data, NQN, Queue, Rig, blocks, reservation};
use longbus_wire::Command;
use longbus_wire::opcode::{admin, nvm};

use crate::target::reset_on_close;
use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

fn run(input: &[u8]) {
    is_taken_over(input);
}

fn is_taken_over(edits: &[u8]) -> bool {
    let mut rig = Rig::new(Tcp { digests: 3, ..Tcp::default() });
    let queues = keep_busy(&mut rig);
    let taken = rig.hand_over_with(|_| {}, |parcel| edit(&mut parcel.bytes, edits)).is_ok();
    for queue in queues {
        // The rig's own parser would object to answers that it did not ask for.
        rig.stall(queue, true);
        rig.submit(queue, blocks(nvm::READ, 0, 512), Data::In(512));
        rig.link::<TcpLink>(queue).bytes_per_send = usize::MAX;
        reset_on_close(&mut rig, queue);
    }
    rig.advance(Duration::from_secs(1));
    rig.target.subsystem_status(NQN).unwrap();
    taken
}

/// Leaves a reservation, an event request, and a fused pair in the middle of its data.
fn keep_busy(rig: &mut Rig) -> [Queue; 2] {
    let host = rig.host();
    rig.reserve(host.io, reservation(nvm::RESERVATION_REGISTER, 0, 0, &[0, 1]));
    rig.reserve(host.io, reservation(nvm::RESERVATION_ACQUIRE, 0, 1, &[1, 0]));
    rig.status(host.admin, Command::new(0x7e, 0));
    rig.submit(host.admin, Command::new(admin::ASYNC_EVENT_REQUEST, 0), Data::None);
    rig.start_pair(host.io, 0, Data::InCapsule(vec![0; 512]), Data::Out(vec![5; 512]));
    rig.step();
    rig.link::<TcpLink>(host.io).bytes_per_send = 0;
    rig.until(|rig| !rig.link::<TcpLink>(host.io).unsent.is_empty());
    for most in [100, 0] {
        rig.link::<TcpLink>(host.io).bytes_per_send = most;
        rig.step();
    }
    [host.admin, host.io]
}

fn edit(parcel: &mut Vec<u8>, edits: &[u8]) {
    // In CBOR, a number below 24 is one byte. Most of the rest is names, which only fail to parse.
    let is_number = |&at: &usize| parcel[at] < 24 && parcel[at - 1].is_ascii_lowercase();
    let numbers: Vec<_> = (1..parcel.len()).filter(is_number).collect();
    let mut longer = Vec::new();
    for &[low, high, value] in edits.as_chunks().0 {
        let place = usize::from(u16::from_le_bytes([low, high & 0x7f]));
        let at = if high < 0x80 { numbers[place % numbers.len()] } else { place % parcel.len() };
        parcel[at] = value;
        longer.extend((24..28).contains(&value).then(|| (at, 1 << (value - 24))));
    }
    longer.sort_unstable();
    for (at, len) in longer.into_iter().rev() {
        parcel.splice(at + 1..at + 1, vec![0xff; len]);
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let one = |place: u8| vec![place, 0, [0, 1, 23, 25, 26, 27][usize::from(place) % 6]];
    (0..36).map(one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_parcel_is_refused_or_harms_nothing() {
        assert!(is_taken_over(&[]) && !is_taken_over(&[0, 0x80, 2]));
        HARNESS.run_seeded(100);
    }
}

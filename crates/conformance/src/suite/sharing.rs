use std::time::Duration;

use longbus_wire::Status;
use longbus_wire::opcode::nvm;
use longbus_wire::reservation::{action, rtype};

use super::teardown::{LEN, State, hold};
use crate::{Data, Fabric, Host, Identity, Rig, Ticket, abort, blocks, halves, reservation};

const BOTH: [Status; 2] = [Status::SUCCESS; 2];
const UNEQUAL: [Status; 2] = [Status::COMPARE_FAILURE, Status::FUSED_PARTNER_FAILED];

fn start_swap(rig: &mut Rig, host: Host, old: u8, new: u8) -> [Ticket; 2] {
    rig.start_pair(host.io, 0, Data::Out(vec![old; 512]), Data::Out(vec![new; 512]))
}

pub fn a_pair_writes_only_what_compared_equal<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::tight(fabric());
    let io = rig.host().io;
    for (old, len) in (0..8).flat_map(|ways| [(ways, 512), (ways, 2048)]) {
        let way = |bit: u8| if old & bit == 0 { Data::Out } else { Data::InCapsule };
        rig.disk.set(|it| it.lend = old & 4 != 0);
        rig.write(io, 512, &vec![old; len]);
        let mut almost = vec![old; len];
        almost[len - 1] ^= 1;
        for (expected, statuses, after) in [(almost, UNEQUAL, old), (vec![old; len], BOTH, 99)] {
            let pair = rig.start_pair(io, 512, way(1)(expected), way(2)(vec![99; len]));
            assert_eq!(rig.wait_pair(pair), statuses);
            assert_eq!(rig.read(io, 512, len), vec![after; len]);
        }
    }
}

pub fn a_half_without_its_partner_fails<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let (io, [compare, write]) = (rig.host().io, halves(0, 512));
    let block = |byte| Data::Out(vec![byte; 512]);
    assert_eq!(rig.call(io, write, block(1)).status(), Status::FUSED_PARTNER_MISSING);

    let interrupted = rig.submit(io, compare, block(0));
    rig.read(io, 0, 512);
    assert_eq!(rig.wait(interrupted).status(), Status::FUSED_PARTNER_MISSING);
    assert_eq!(rig.call(io, write, block(1)).status(), Status::FUSED_PARTNER_MISSING);

    let (replaced, lonely) = (rig.submit(io, compare, block(0)), rig.submit(io, compare, block(0)));
    assert_eq!(rig.wait(replaced).status(), Status::FUSED_PARTNER_MISSING);
    rig.advance(Duration::from_secs(28));
    assert!(!rig.is_answered(lonely));
    rig.advance(Duration::from_secs(4));
    assert_eq!(rig.wait(lonely).status(), Status::FUSED_PARTNER_MISSING);
    assert_eq!(rig.read(io, 0, 512), [0; 512]);
}

pub fn a_pair_waits_for_earlier_writes_and_holds_up_later_ones<F: Fabric>(fabric: impl Fn() -> F) {
    for (lend, data) in
        [(false, Data::Out as fn(_) -> _), (true, Data::Out), (true, Data::InCapsule)]
    {
        let mut rig = Rig::new(fabric());
        let (host, other) = (rig.host(), rig.host());
        // Queues go to the groups in turn, so this one is not with the first host's.
        let beside = rig.io_queue(other.identity, 2);
        rig.disk.set(|it| it.stall = true);
        let earlier = rig.start_write(beside, 0, &[1; 512]);
        rig.until(|rig| rig.disk.stalled() == 1);
        rig.disk.set(|it| (it.stall, it.lend) = (false, lend));
        let pair = start_swap(&mut rig, host, 1, 2);
        rig.settle();
        let later = [other.io, beside]
            .map(|queue| rig.submit(queue, blocks(nvm::WRITE, 0, 512), data(vec![3; 512])));
        rig.write(beside, 512, &[4; 512]);
        rig.settle();
        assert!(!pair.iter().chain(&later).any(|&ticket| rig.is_answered(ticket)));
        rig.disk.resume();
        assert_eq!((rig.wait_pair(pair), rig.wait_pair(later)), (BOTH, BOTH));
        rig.wait(earlier).ok();
        assert_eq!(rig.read(host.io, 0, 512), [3; 512]);
    }
}

/// Where a pair can be kept waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Pair {
    Fetching,
    Quiescing,
    Blocked,
    Comparing,
    Writing,
}

/// A host whose pair would put twos at the start of the disk, and is held in `state`.
fn pair_held_in(fabric: impl Fabric, state: Pair) -> (Rig, Host, [Ticket; 2]) {
    let mut rig = Rig::new(fabric);
    let (host, other) = (rig.host(), rig.host());
    rig.stall(host.io, state == Pair::Fetching);
    rig.disk.set(|it| (it.stall, it.full) = (true, state == Pair::Blocked));
    if state == Pair::Quiescing {
        rig.start_write(other.io, 0, &[0; 512]);
        rig.until(|rig| rig.disk.stalled() == 1);
    }
    let pair = start_swap(&mut rig, host, 0, 2);
    rig.until(|rig| match state {
        Pair::Comparing | Pair::Writing => rig.disk.stalled() == 1,
        _ => rig.total(|group| group.requests) == 2 + usize::from(state == Pair::Quiescing),
    });
    if state == Pair::Writing {
        rig.disk.release(0);
        rig.until(|rig| rig.disk.stalled() == 1);
    }
    rig.settle();
    (rig, host, pair)
}

pub fn a_pair_in_any_state_can_be_torn_down<F: Fabric>(fabric: impl Fn() -> F) {
    use Pair::*;
    for state in [Fetching, Quiescing, Blocked, Comparing, Writing] {
        for way in 0..4 {
            let (mut rig, host, pair) = pair_held_in(fabric(), state);
            match way {
                0 | 1 => drop(rig.submit(host.admin, abort(1, pair[way]), Data::None)),
                2 => rig.configure(host.admin, 0),
                _ => rig.hang_up(host.io),
            }
            rig.settle();
            rig.stall(host.io, false);
            rig.disk.resume();
            let written = if way < 2 {
                let mut expected = if state == Fetching { [UNEQUAL[1]; 2] } else { BOTH };
                if state == Fetching {
                    expected[way] = Status::ABORT_REQUESTED;
                }
                assert_eq!(rig.wait_pair(pair), expected, "{state:?}, way {way}");
                state != Fetching
            } else {
                rig.await_close(host.io);
                state == Writing
            };
            // The range is free again.
            let next = rig.host();
            let pair = start_swap(&mut rig, next, if written { 2 } else { 0 }, 3);
            assert_eq!(rig.wait_pair(pair), BOTH, "{state:?}, way {way}");
        }
    }
}

pub fn nothing_of_a_fenced_host_lands_after_the_preempt<F: Fabric>(fabric: impl Fn() -> F) {
    let ways = [
        (action::PREEMPT, Status::RESERVATION_CONFLICT),
        (action::PREEMPT_AND_ABORT, Status::PREEMPTED_AND_ABORTED),
    ];
    let states = [State::Fetching, State::FetchingIntoLease, State::Blocked, State::Executing];
    for (state, (how, refusal)) in states.into_iter().flat_map(|it| ways.map(|way| (it, way))) {
        let mut rig = Rig::new(fabric());
        let (old, new) = (rig.host(), rig.host_as(Identity::numbered(2)));
        let acquire = |action, keys: &[u64]| {
            reservation(nvm::RESERVATION_ACQUIRE, action, rtype::WRITE_EXCLUSIVE, keys)
        };
        for (host, key) in [(old, 1), (new, 2)] {
            let register = reservation(nvm::RESERVATION_REGISTER, action::REGISTER, 0, &[0, key]);
            assert_eq!(rig.reserve(host.io, register), Status::SUCCESS);
        }
        assert_eq!(rig.reserve(old.io, acquire(action::ACQUIRE, &[1, 0])), Status::SUCCESS);
        let write = hold(&mut rig, old, state);
        let (command, keys) = acquire(how, &[2, 1]);
        let preempt = rig.submit(new.io, command, keys);
        let in_the_disk = rig.disk.stalled() + rig.disk.leases() > 0;
        if in_the_disk {
            // The fence is up once the old holder is refused. The new one must still wait.
            let second = rig.io_queue(old.identity, 2);
            let zero = blocks(nvm::WRITE_ZEROES, LEN, 512);
            rig.disk.set(|it| it.stall = false);
            rig.until(|rig| !rig.status(second, zero).is_success());
            assert_eq!(rig.status(new.io, zero), Status::RESERVATION_CONFLICT);
            assert!(!rig.is_answered(preempt), "{state:?}");
            rig.stall(old.io, false);
            rig.disk.resume();
        }
        rig.wait(preempt).ok();
        let at_the_fence = rig.disk.contents(0..LEN);
        rig.stall(old.io, false);
        rig.disk.resume();
        let expected = if in_the_disk { Status::SUCCESS } else { refusal };
        assert_eq!(rig.wait(write).status(), expected, "{state:?}");
        assert!(at_the_fence == vec![u8::from(in_the_disk); LEN], "{state:?}");
        assert!(rig.read(new.io, 0, LEN) == at_the_fence, "{state:?}");
    }
}

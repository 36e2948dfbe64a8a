use std::time::Duration;

use longbus_wire::fabrics::{cc, csts};
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::{Command, Status};

use crate::{Data, Fabric, Host, Identity, Rig, Ticket, abort, blocks, noise};

/// The whole of a tight rig's transfer.
pub(super) const LEN: usize = 64 << 10;

/// Where a request can be kept waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    AwaitingBuffers,
    Fetching,
    FetchingIntoLease,
    Blocked,
    Executing,
    Responding,
    RespondingFromLease,
}

use State::*;

const STATES: [State; 7] = [
    AwaitingBuffers,
    Fetching,
    FetchingIntoLease,
    Blocked,
    Executing,
    Responding,
    RespondingFromLease,
];

/// A tight rig, and a host with a request on the disk's first bytes that is held in `state`.
fn held_in(fabric: impl Fabric, state: State) -> (Rig, Host, Ticket) {
    let mut rig = Rig::tight(fabric);
    let host = rig.host();
    let ticket = hold(&mut rig, host, state);
    (rig, host, ticket)
}

/// Sends a request on the disk's first bytes, and holds it in `state`.
pub(super) fn hold(rig: &mut Rig, host: Host, state: State) -> Ticket {
    rig.disk.set(|it| {
        it.stall = matches!(state, AwaitingBuffers | Executing);
        it.full = state == Blocked;
        it.lend = matches!(state, FetchingIntoLease | RespondingFromLease);
    });
    rig.stall(host.io, !matches!(state, AwaitingBuffers | Blocked | Executing));
    if state == AwaitingBuffers {
        rig.submit(host.io, blocks(nvm::READ, LEN, LEN), Data::In(LEN));
    }
    let ticket = if matches!(state, Responding | RespondingFromLease) {
        // Enough to fill what the transport can buffer, or much of it.
        let read = |_| rig.submit(host.io, blocks(nvm::READ, 0, LEN), Data::In(LEN));
        (0..31).map(read).collect::<Vec<_>>()[0]
    } else {
        rig.start_write(host.io, 0, &vec![1; LEN])
    };
    rig.until(|rig| match state {
        AwaitingBuffers => rig.total(|group| group.awaiting_buffers) == 1,
        Executing => rig.disk.stalled() == 1,
        Responding | RespondingFromLease => true,
        _ => rig.total(|group| group.requests) == 1,
    });
    rig.settle();
    ticket
}

fn works(rig: &mut Rig, host: Host) {
    rig.write(host.io, 0, &noise(1, LEN));
    assert!(rig.read(host.io, 0, LEN) == noise(1, LEN));
}

pub fn a_disconnect_in_any_state_frees_everything<F: Fabric>(fabric: impl Fn() -> F) {
    for (state, whole) in STATES.into_iter().flat_map(|state| [(state, false), (state, true)]) {
        let (mut rig, mut host, _) = held_in(fabric(), state);
        rig.hang_up(if whole { host.admin } else { host.io });
        rig.settle();
        rig.disk.resume();
        rig.await_close(host.io);
        rig.until(|rig| rig.total(|group| group.queues) == usize::from(!whole));
        assert_eq!(rig.total(|group| group.requests) + rig.disk.leases(), 0, "{state:?}");
        match whole {
            true => host = rig.host(),
            false => host.io = rig.io_queue(host.identity, 1),
        }
        works(&mut rig, host);
    }
}

pub fn a_reset_in_any_state_frees_everything<F: Fabric>(fabric: impl Fn() -> F) {
    for state in STATES {
        let (mut rig, mut host, _) = held_in(fabric(), state);
        rig.submit(host.admin, Command::new(admin::ASYNC_EVENT_REQUEST, 0), Data::None);
        rig.configure(host.admin, 0);
        rig.settle();
        if state == Executing {
            assert_eq!(rig.csts(host.admin), csts::READY, "a write may still land");
        }
        rig.disk.resume();
        rig.await_close(host.io);
        rig.await_reset(host.admin);
        rig.until(|rig| rig.total(|group| group.requests) == 0);
        if matches!(state, AwaitingBuffers | Fetching | Blocked) {
            assert_eq!(rig.disk.contents(0..512), [0; 512], "{state:?}");
        }
        rig.configure(host.admin, cc::ENABLE);
        host.io = rig.io_queue(host.identity, 1);
        works(&mut rig, host);
    }
}

pub fn abort_ends_what_has_not_reached_the_disk<F: Fabric>(fabric: impl Fn() -> F) {
    for state in STATES {
        let (mut rig, host, victim) = held_in(fabric(), state);
        let request = rig.submit(host.admin, abort(1, victim), Data::None);
        rig.settle();
        // A transport may need the data that it asked for before it can give the victim back.
        rig.stall(host.io, false);
        let aborted = rig.wait(request).ok().result() & 1 == 0;
        rig.disk.resume();
        let status = rig.wait(victim).status();
        if state != FetchingIntoLease {
            assert_eq!(aborted, matches!(state, AwaitingBuffers | Fetching | Blocked), "{state:?}");
        }
        assert_eq!(status, if aborted { Status::ABORT_REQUESTED } else { Status::SUCCESS });
        assert!(!aborted || rig.disk.contents(0..LEN) == vec![0; LEN], "{state:?}");
        works(&mut rig, host);
    }
}

pub fn a_late_write_never_lands_over_a_newer_one<F: Fabric>(fabric: impl Fn() -> F) {
    for (lend, in_capsule) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = Rig::new(fabric());
        let old = rig.host();
        rig.disk.set(|it| it.stall = true);
        rig.start_write(old.io, 0, &[1; 512]);
        rig.until(|rig| rig.disk.stalled() == 1);
        rig.hang_up(old.admin);
        rig.await_close(old.io);

        rig.disk.set(|it| (it.stall, it.lend) = (false, lend));
        let (new, data) = (rig.host(), if in_capsule { Data::InCapsule } else { Data::Out });
        let write = rig.submit(new.io, blocks(nvm::WRITE, 0, 512), data(vec![2; 512]));
        rig.settle();
        rig.disk.resume();
        rig.wait(write).ok();
        assert_eq!(rig.read(new.io, 0, 512), [2; 512]);
    }
}

pub fn a_stalled_host_starves_nobody<F: Fabric>(fabric: impl Fn() -> F) {
    // Each stalled queue asks for twice the pool.
    let mut rig = Rig::with(fabric(), |it| it.pool_bytes = 2 << 20);
    let (writer, reader) = (rig.host(), rig.host());
    rig.stall(writer.io, true);
    rig.stall(reader.io, true);
    for _ in 0..31 {
        rig.start_write(writer.io, 0, &vec![1; 2 * LEN]);
        rig.submit(reader.io, blocks(nvm::READ, 0, 2 * LEN), Data::In(2 * LEN));
    }
    rig.settle();
    let other = rig.host();
    works(&mut rig, other);
    assert!(rig.total(|group| group.awaiting_buffers) > 0 && rig.total(|it| it.queues) == 6);
}

pub fn a_stalled_transfer_gives_up_the_last_buffers<F: Fabric>(fabric: impl Fn() -> F) {
    let (mut rig, _, _) = held_in(fabric(), Fetching);
    let other = rig.host();
    let write = rig.start_write(other.io, 0, &vec![2; LEN]);
    // A transport sets the stalled one aside, or else the core closes its queue.
    rig.advance(Duration::from_secs(8));
    assert!(rig.is_answered(write));
    rig.wait(write).ok();
}

pub fn a_silent_host_loses_all_its_queues<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::new(fabric());
    let mut identity = Identity::default();
    identity.connect.kato.set(5000);
    let (host, without_timer) = (rig.host_as(identity), rig.host());
    let second = rig.io_queue(host.identity, 2);
    for _ in 0..3 {
        rig.advance(Duration::from_millis(4500));
        rig.result(host.admin, Command::new(admin::KEEP_ALIVE, 0));
    }
    rig.advance(Duration::from_secs(7));
    [host.admin, host.io, second].into_iter().for_each(|queue| rig.await_close(queue));
    works(&mut rig, without_timer);
}

pub fn a_connection_that_never_connects_is_closed<F: Fabric>(fabric: impl Fn() -> F) {
    let mut rig = Rig::with(fabric(), |it| it.stall_timeout = Duration::from_secs(3));
    let queue = rig.dial();
    rig.until(|rig| rig.total(|group| group.queues) == 1);
    rig.advance(Duration::from_secs(2));
    assert!(!rig.is_closed(queue));
    rig.advance(Duration::from_secs(3));
    rig.await_close(queue);
}

pub fn destroying_the_transport_closes_its_queues<F: Fabric>(fabric: impl Fn() -> F) {
    let (mut rig, host, _) = held_in(fabric(), Executing);
    let name = rig.address.transport.clone();
    let call = rig.start(move |target| target.destroy_transport(&name));
    rig.await_close(host.io);
    rig.await_close(host.admin);
    assert!(!call.is_finished(), "a write is still in flight");
    rig.disk.resume();
    rig.join(call).unwrap();
    assert_eq!(rig.total(|group| group.queues + group.transports.len()), 0);
    assert!(rig.target.listeners().is_empty() && rig.target.transports().is_empty());
}

pub fn shutdown_answers_what_is_in_flight_and_flushes<F: Fabric>(fabric: impl Fn() -> F) {
    let (mut rig, host, write) = held_in(fabric(), Executing);
    let call = rig.start(|target| target.shutdown());
    // Long enough for the call to have reached both groups, one of which has only the admin queue.
    let start = std::time::Instant::now();
    rig.until(|_| start.elapsed() > Duration::from_millis(100));
    assert!(!call.is_finished());
    rig.disk.resume();
    rig.wait(write).ok();
    rig.join(call).unwrap();
    rig.await_close(host.io);
    assert!(rig.disk.durable(0..LEN) == vec![1; LEN]);
}

//! One party's trouble does not reach the others.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{
    DISK_BYTES, Data, Host, Identity, Model, NQN, Queue, Rig, Ticket, blocks, noise, simulation,
};
use longbus_target::{NamespaceOptions, Target};
use longbus_wire::Status;
use longbus_wire::opcode::nvm;
use serde_json::json;

use crate::{add_disk, keep_alive, on};

const LARGE: usize = 128 << 10;

fn with_pool(fabric: Tcp, pool_bytes: usize) -> Rig {
    Rig::with(fabric, |options| options.pool_bytes = pool_bytes)
}

fn queues(rig: &mut Rig, host: Host, count: u16) -> Vec<Queue> {
    (2..2 + count).map(|qid| rig.io_queue(host.identity, qid)).collect()
}

fn stalled_disk() -> Arc<Model> {
    let disk = Model::new(DISK_BYTES);
    disk.set(|it| it.stall = true);
    disk
}

/// Has `host` write, read and keep its controller alive, and a new one connect.
#[track_caller]
fn use_healthy_disk(rig: &mut Rig, host: Host, seed: u64) {
    let data = noise(seed, 2 * LARGE);
    let writes = [0, LARGE].map(|at| rig.start_write(host.io, at, &data[at..at + LARGE]));
    writes.into_iter().for_each(|write| drop(rig.wait(write).ok()));
    assert!([0, LARGE].map(|at| rig.read(host.io, at, LARGE)).concat() == data);
    rig.result(host.admin, keep_alive());
    let new = rig.host_as(Identity::numbered(200));
    rig.hang_up(new.admin);
}

/// Adds disks that stall, and sends each `count` writes on a queue of its own.
fn stall_disks(
    rig: &mut Rig,
    host: Host,
    disks: u16,
    (count, len): (usize, usize),
) -> (Vec<Arc<Model>>, Vec<Ticket>) {
    let mut stalled = Vec::new();
    let mut tickets = Vec::new();
    for queue in queues(rig, host, disks) {
        let disk = stalled_disk();
        let nsid = add_disk(rig, disk.clone());
        stalled.push(disk);
        for at in 0..count {
            let command = on(nsid, blocks(nvm::WRITE, at * len % DISK_BYTES, len));
            tickets.push(rig.submit(queue, command, Data::Out(vec![1; len])));
        }
        rig.settle();
    }
    (stalled, tickets)
}

#[test]
fn stalled_disks_leave_buffers_for_a_healthy_one_and_for_connect() {
    // In the last two, one write to each disk is more than the pool holds.
    for (pool_bytes, disks, writes) in [
        (16 << 20, 24, (31, 4096)),
        (4 << 20, 3, (31, LARGE)),
        (4 << 20, 40, (2, LARGE)),
        (2 << 20, 80, (2, 4096)),
    ] {
        let mut rig = with_pool(Tcp::default(), pool_bytes);
        let host = rig.host();
        let (stalled, tickets) = stall_disks(&mut rig, host, disks, writes);
        assert!(rig.total(|group| group.awaiting_buffers) > 20);
        use_healthy_disk(&mut rig, host, 1);
        stalled.iter().for_each(|disk| disk.resume());
        tickets.into_iter().for_each(|ticket| drop(rig.wait(ticket).ok()));
        assert!(stalled.iter().all(|disk| disk.contents(0..writes.1) == vec![1; writes.1]));
    }
}

#[test]
fn a_light_host_does_not_wait_behind_all_that_a_busy_one_has_for_their_disk() {
    let mut rig = Rig::with_groups(Tcp::default(), 1, |_| {});
    let [busy, light] = [1, 2].map(|number| rig.host_as(Identity::numbered(number)));
    rig.disk.set(|it| it.stall = true);
    for _ in 0..31 {
        rig.submit(busy.io, blocks(nvm::READ, 0, LARGE), Data::In(LARGE));
    }
    rig.settle();
    assert!(rig.total(|group| group.awaiting_buffers) > 0);
    rig.disk.set(|it| it.stall = false);
    rig.read(light.io, LARGE, 4096);
}

fn start_silent_writes(rig: &mut Rig, queue: Queue, count: usize) -> Vec<Ticket> {
    rig.stall(queue, true);
    (0..count).map(|_| rig.start_write(queue, 4 * LARGE, &vec![7; LARGE])).collect()
}

#[test]
fn a_host_that_sends_no_data_on_many_queues_has_one_share() {
    let mut rig = with_pool(Tcp::default(), 32 << 20);
    let silent = rig.host_as(Identity::numbered(1));
    for queue in queues(&mut rig, silent, 48) {
        start_silent_writes(&mut rig, queue, 8);
        rig.settle();
    }
    // A quarter of the 1,024 buffers, and one transfer of four for each queue.
    let held = rig.total(|group| group.buffers_held);
    assert!((48 * 4..256 + 48 * 4).contains(&held), "{held}");
    let other = rig.host();
    use_healthy_disk(&mut rig, other, 1);
    // Nor can the queues that have its share starve the one that works.
    use_healthy_disk(&mut rig, silent, 2);
    assert_eq!(rig.total(|group| group.buffers_held), held, "some had to be set aside");
}

#[test]
fn a_crowd_that_sends_no_data_gives_up_its_buffers_and_can_write_later() {
    for hands_over in [false, true] {
        let mut rig = with_pool(Tcp::default(), 4 << 20);
        let crowd: Vec<_> =
            (1..=70).map(|number| rig.host_as(Identity::numbered(number))).collect();
        let writes: Vec<_> =
            crowd.iter().flat_map(|host| start_silent_writes(&mut rig, host.io, 2)).collect();
        rig.advance(Duration::from_secs(3));
        let other = rig.host();
        use_healthy_disk(&mut rig, other, 1);
        if hands_over {
            rig.hand_over();
        }
        // Nobody was cut off to make room.
        for write in writes {
            rig.stall(write.queue, false);
            rig.wait(write).ok();
        }
        assert!(rig.disk.contents(4 * LARGE..5 * LARGE) == vec![7; LARGE]);
    }
}

#[test]
fn late_data_that_finds_no_room_is_dropped_and_its_write_can_be_retried() {
    for (digests, split) in [(0, false), (3, true)] {
        let mut rig = with_pool(Tcp { digests, split, ..Tcp::default() }, 1 << 20);
        let crowd: Vec<_> = (1..=7).map(|number| rig.host_as(Identity::numbered(number))).collect();
        let mut writes = Vec::new();
        for (at, host) in crowd.iter().enumerate() {
            rig.stall(host.io, true);
            writes.push(rig.start_write(host.io, at * LARGE, &vec![7; LARGE]));
        }
        rig.settle();
        let host = rig.host();
        let wide = rig.submit(host.io, blocks(nvm::READ, 0, LARGE), Data::In(LARGE));
        rig.advance(Duration::from_secs(1));
        rig.wait(wide).ok();
        let (stalled, _) = stall_disks(&mut rig, host, 8, (1, LARGE));

        // Up to two on each thread go beside the pool, and stay there.
        rig.disk.set(|it| it.stall = true);
        crowd.iter().for_each(|host| rig.stall(host.io, false));
        rig.until(|rig| {
            rig.disk.stalled() + writes.iter().filter(|&&it| rig.is_answered(it)).count() == 7
        });
        let stored = rig.disk.stalled();
        assert!((1..=4).contains(&stored), "{stored}");
        rig.disk.resume();
        stalled.iter().for_each(|disk| disk.resume());
        for (at, write) in writes.into_iter().enumerate() {
            let range = at * LARGE..(at + 1) * LARGE;
            let status = rig.wait(write).status();
            if !status.is_success() {
                assert_eq!(status, Status::TRANSIENT_TRANSPORT_ERROR);
                assert!(rig.disk.contents(range.clone()) == vec![0; LARGE]);
                rig.write(write.queue, range.start, &vec![7; LARGE]);
            }
            assert!(rig.disk.contents(range) == vec![7; LARGE]);
        }
    }
}

#[test]
fn a_round_of_turns_moves_a_bounded_amount_however_much_hosts_send() {
    let mut rig = Rig::with_groups(Tcp::default(), 1, |options| options.pool_bytes = 256 << 20);
    let host = rig.host();
    rig.disk.set(|it| it.lend = true);
    let received =
        |rig: &Rig| rig.statistics()[0].transports[0].1["received_bytes"].as_u64().unwrap();
    let mut writes = Vec::new();
    for queue in queues(&mut rig, host, 8) {
        writes.extend((0..16).map(|_| rig.start_write(queue, 0, &vec![1; LARGE])));
    }
    let mut before = received(&rig);
    let mut most = 0;
    rig.until(|rig| {
        most = most.max(received(rig) - before);
        before = received(rig);
        writes.iter().all(|&write| rig.is_answered(write))
    });
    assert!(most < 2 << 20, "{most} bytes in one round");
}

/// Hosts stall and come back, disks do, namespaces change and the target is replaced, at random.
fn mix_troubles(seed: u64) {
    const DISKS: u32 = 20;
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let listener = json!({ "socket_buffer_bytes": 8192 });
    let mut rig = Rig::with(Tcp { listener, ..Tcp::default() }, |options| {
        options.pool_bytes = 2 << 20;
        options.stall_timeout = Duration::from_secs(3600);
    });
    let disks: Vec<_> = (0..DISKS).map(|_| Model::new(DISK_BYTES)).collect();
    let add_disks = |target: &Target| {
        for disk in &disks {
            target.add_namespace(NQN, disk.clone(), &NamespaceOptions::default()).unwrap();
        }
    };
    add_disks(&rig.target);
    let healthy = rig.host();
    // With three connections each, their queues alternate between the poll groups.
    let connect = |number| {
        let host = rig.host_as(Identity::numbered(number));
        rig.io_queue(host.identity, 2)
    };
    let others: Vec<_> = (1..=20).map(connect).collect();
    let mut tickets: Vec<Ticket> = Vec::new();
    for round in 0..16 {
        for _ in 0..12 {
            let queue = others[rng.usize(..others.len())];
            // A host comes back for long enough to finish any PDU that it begins.
            rig.stall(queue, rng.u8(..4) != 0);
            let open = tickets.iter().filter(|it| it.queue == queue && !rig.is_answered(**it));
            if open.count() < 24 {
                let nsid = if rng.u8(..4) == 0 { 1 } else { rng.u32(2..=DISKS + 1) };
                let (opcode, data) = match rng.bool() {
                    true => (nvm::READ, Data::In(LARGE)),
                    false => (nvm::WRITE, Data::Out(vec![3; LARGE])),
                };
                let at = LARGE * rng.usize(2..8);
                tickets.push(rig.submit(queue, on(nsid, blocks(opcode, at, LARGE)), data));
            }
            rig.settle();
        }
        let some = disks.iter().filter(|_| rng.bool()).collect::<Vec<_>>();
        match rng.u8(..10) {
            0 => some.iter().for_each(|disk| disk.resume()),
            1 => {
                let same = rig.disk.clone();
                let change =
                    rig.start(|target| target.change_namespace(NQN, 1, same, &Default::default()));
                // It waits a second for silent hosts.
                (0..4).for_each(|_| rig.advance(Duration::from_secs(1)));
                rig.join(change).unwrap();
            }
            2 => {
                // An upgrade waits for every disk.
                disks.iter().for_each(|disk| disk.resume());
                rig.hand_over_with(add_disks, |_| {}).unwrap();
            }
            _ => some.iter().for_each(|disk| disk.set(|it| it.stall = true)),
        }
        rig.advance(Duration::from_secs(2));
        use_healthy_disk(&mut rig, healthy, seed + round);
    }
    disks.iter().for_each(|disk| disk.resume());
    others.iter().for_each(|&queue| rig.stall(queue, false));
    rig.until(|rig| tickets.iter().all(|it| rig.is_answered(*it) || rig.is_closed(it.queue)));
}

#[test]
fn a_healthy_host_on_a_healthy_disk_always_makes_progress() {
    simulation::seeds().for_each(mix_troubles);
}

//! Claiming interfaces, and sharing them and their memory.

use std::thread;
use std::time::{Duration, Instant};

use longbus_vi::{Domain, DomainOptions, Error, Event, Mac, Memory, Mode};

use crate::lab::*;

fn open_with(name: &str, mode: Mode, memory: &Memory) -> Domain {
    let mut options = options(mode);
    options.memory = Some(memory.clone());
    Domain::open(name, &options).unwrap()
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_queue_reopens_at_once_a_hundred_times_and_loses_no_buffer() {
    let lab = Lab::new("");
    let memory = Memory::new(16, 2048).unwrap();
    let mut injector = lab.injector();
    for round in 0..100 {
        let mut vi = catch_all(&open_with("near", Mode::Native, &memory), 8);
        send(&mut injector, &numbered(round));
        send(&mut injector, &numbered(0));
        assert_eq!(receive(&mut vi).0, numbered(round));
        drop(vi);
        assert_eq!(memory.available(), 16);
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_queue_or_hook_that_is_in_use_is_a_clear_error_in_bounded_time() {
    let _lab = Lab::new("numrxqueues 2 numtxqueues 2");
    let mut options = DomainOptions::default();
    options.queues = Some(0..1);
    let _holder = Domain::open("near", &options).unwrap();
    for (queues, what) in [(0..2, "queue 0 of"), (1..2, "the XDP hook of")] {
        options.queues = Some(queues);
        let start = Instant::now();
        let error = Domain::open("near", &options).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{what} \"near\" is in use")), "{error}");
        assert!(start.elapsed() < Duration::from_secs(8));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn what_cannot_be_had_is_refused_by_name() {
    let _lab = Lab::new("");
    let refusal = |name, options| Domain::open(name, &options).unwrap_err().to_string();
    let mut beyond = DomainOptions::default();
    beyond.queues = Some(0..2);
    assert!(refusal("absent", DomainOptions::default()).contains("no interface \"absent\""));
    assert!(refusal("lo", DomainOptions::default()).contains("not Ethernet"));
    assert!(refusal("near", beyond).contains("has queues 0..1"));
    assert!(refusal("near", options(Mode::ZeroCopy)).contains("zero-copy"));

    let domain = open_with("near", Mode::Generic, &Memory::new(16, 4096).unwrap());
    let mut elsewhere = rings(0, 1);
    elsewhere.transmit_queue = Some(1);
    for options in [rings(0, 0), rings(8193, 1), elsewhere] {
        assert!(matches!(domain.vi(&options), Err(Error::Invalid(_))), "{options:?}");
    }
    let _first = domain.vi(&rings(8192, 0)).unwrap();
    assert!(matches!(domain.vi(&rings(8, 0)), Err(Error::OutOfBuffers(16392))));

    let domain = open("near", Mode::Packet);
    let all: Vec<_> = (0..64).map(|_| domain.vi(&rings(0, 1)).unwrap()).collect();
    assert!(matches!(domain.vi(&rings(0, 1)), Err(Error::Invalid(_))));
    drop(all);
    run("ip link set near down");
    assert!(matches!(Domain::open("near", &DomainOptions::default()), Err(Error::Down(_))));
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn one_posted_buffer_receives_on_whichever_queue_the_frame_arrives() {
    let lab = Lab::new("numrxqueues 4 numtxqueues 4");
    let mut senders = lab.far(|| {
        let domain = open("far", Mode::Generic);
        [0, 1, 2, 3].map(|queue| {
            let mut options = rings(0, 1);
            options.transmit_queue = Some(queue);
            domain.vi(&options).unwrap()
        })
    });
    let mut kernel = catch_all(&open("near", Mode::Packet), 8);
    for (queues, claimed) in [(None, 0..4), (Some(1..3), 1..3)] {
        let mut options = DomainOptions::default();
        options.queues = queues;
        let domain = Domain::open("near", &options).unwrap();
        assert_eq!((domain.mode(), domain.queues()), (Mode::Native, claimed.clone()));
        let mut ours = catch_all(&domain, 1);
        for (number, queue) in (0..4).cycle().take(12).enumerate() {
            send(&mut senders[queue as usize], &numbered(number));
            let receiver = if claimed.contains(&queue) { &mut ours } else { &mut kernel };
            assert_eq!(receive(receiver).0, numbered(number));
        }
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn the_default_memory_fills_the_rings_that_it_is_for_on_any_number_of_queues() {
    for (queues, vis, mtu) in
        [(1, None, 1500), (8, None, 1774), (1, Some(9), 1775), (3, Some(1), 9000)]
    {
        let _lab = Lab::new(&format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}"));
        let mut options = DomainOptions::default();
        options.vis = vis;
        let domain = Domain::open("near", &options).unwrap();
        let vis = vis.unwrap_or(4);
        assert_eq!(domain.transmit_queues(), 0..queues);
        assert_eq!(domain.memory().buffer_bytes(), if mtu <= 1774 { 2048 } else { 4096 });
        let _all: Vec<_> = (0..vis).map(|_| vi(&domain, 512, 512)).collect();
        assert!(domain.memory().available() >= vis * 512);
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_callers_memory_forwards_a_frame_between_two_cards_in_place() {
    let lab = Lab::new("");
    lab.add_pair("near2", "far2", "");
    let own = longbus_memory::Buffer::new(32 * 2048).unwrap();
    let start = own.as_ptr().addr();
    let memory = Memory::register(own, 2048).unwrap();
    let mut inbound = catch_all(&open_with("near", Mode::Native, &memory), 8);
    let mut outbound = vi(&open_with("near2", Mode::Generic, &memory), 0, 8);
    let mut injector = lab.injector();
    let mut beyond = lab.far(|| catch_all(&open("far2", Mode::Packet), 8));
    for number in 0..100 {
        send(&mut injector, &numbered(number));
        let Some(Event::Received { buffer, .. }) = next_events(&mut inbound).pop() else {
            panic!()
        };
        let offset = buffer.as_ptr().addr() - start - inbound.receive_prefix_len();
        assert_eq!(offset as u64, buffer.device_address());
        outbound.transmit(buffer).unwrap();
        let Some(Event::Sent(bundle)) = next_events(&mut outbound).pop() else { panic!() };
        outbound.unbundle(bundle).for_each(|buffer| inbound.receive_post(buffer).unwrap());
        assert_eq!(receive(&mut beyond).0, numbered(number));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn virtual_interfaces_on_one_queue_work_from_their_own_threads() {
    let lab = Lab::new("");
    let memory = Memory::new(128, 4096).unwrap();
    let near = open_with("near", Mode::Native, &memory);
    let far = lab.far(|| open("far", Mode::Native));
    thread::scope(|scope| {
        for port in 1..=3 {
            let to = format!("192.0.2.1:{port}");
            let mut receiver = vi(&near, 8, 0);
            let mut sender = lab.far(|| vi(&far, 0, 8));
            receiver.add_filter(format!("udp:{to}").parse().unwrap()).unwrap();
            scope.spawn(move || {
                for number in 0..port * 1000_usize {
                    let frame = udp(NEAR, None, &to, &number.to_be_bytes());
                    send(&mut sender, &frame);
                    assert_eq!(receive(&mut receiver), (frame, None));
                }
            });
        }
    });
    drop(near);
    assert_eq!(memory.available(), 128);
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn receivers_that_come_and_go_leave_the_domain_its_memory() {
    let lab = Lab::new("");
    let memory = Memory::new(48, 4096).unwrap();
    let domain = open_with("near", Mode::Native, &memory);
    let mut injector = lab.injector();
    let mut steady = vi(&domain, 8, 0);
    steady.add_filter("udp:192.0.2.1:9".parse().unwrap()).unwrap();
    for round in 0..10 {
        let passing = catch_all(&domain, 8);
        for number in 0..round * 2 {
            send(&mut injector, &udp(NEAR, None, "192.0.2.1:10", b"never read"));
            send(&mut injector, &numbered(number));
            assert_eq!(receive(&mut steady).0, numbered(number));
        }
        drop(passing);
        (0..8).for_each(|number| send(&mut injector, &numbered(number)));
        (0..8).for_each(|number| assert_eq!(receive(&mut steady).0, numbered(number)));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn domains_share_a_card_through_a_macvlan_each() {
    let lab = Lab::new("");
    let mut injector = lab.injector();
    let mut stations = [5, 6].map(|number| {
        let mac = Mac([2, 0, 0, 0, 0, number]);
        run(&format!("ip link add link near name mv{number} address {mac} up type macvlan"));
        let domain = Domain::open(&format!("mv{number}"), &DomainOptions::default()).unwrap();
        assert_eq!((domain.mode(), domain.mac()), (Mode::Generic, mac));
        let mut vi = vi(&domain, 8, 0);
        vi.add_filter("udp:0.0.0.0:9".parse().unwrap()).unwrap();
        (vi, udp(mac, None, "192.0.2.1:9", &[number]))
    });
    stations.iter().for_each(|(_, frame)| send(&mut injector, frame));
    for (vi, frame) in &mut stations {
        assert_eq!(receive(vi), (frame.clone(), None));
        assert_silent(vi);
    }
}

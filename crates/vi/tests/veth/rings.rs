//! Buffers on their way through the rings.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use longbus_testing::Counting;
use longbus_vi::{Event, Memory, Mode, Refusal, SendError};

use crate::lab::*;

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn rings_of_odd_sizes_match_a_model_over_many_laps() {
    let multi_queue = "numrxqueues 3 numtxqueues 3";
    for (mode, settings) in MODES.into_iter().flat_map(|mode| [(mode, ""), (mode, multi_queue)]) {
        let lab = Lab::new(settings);
        let mut random = fastrand::Rng::with_seed(17);
        let mut sender = lab.far(|| vi(&open("far", mode), 0, 11));
        let domain = open("near", mode);
        let mut receiver = domain.vi(&rings(13, 0)).unwrap();
        receiver.add_filter("unicast".parse().unwrap()).unwrap();
        let mut posted = VecDeque::new();
        let mut sent = 0;
        // More frames than the shared fill and completion rings have entries.
        while sent < if mode == Mode::Native { 40_000 } else { 2000 } {
            for _ in 0..random.usize(..=receiver.receive_space()) {
                let mut buffer = domain.memory().alloc().unwrap();
                buffer.set_id(random.u64(..));
                posted.push_back((buffer.id(), buffer.device_address()));
                receiver.receive_init(buffer).unwrap();
            }
            receiver.receive_push();
            let burst = sent..sent + random.usize(..=posted.len().min(11));
            for number in burst.clone() {
                let mut buffer = buffer(&sender, &numbered(number));
                buffer.set_id(number as u64);
                sender.transmit_init(buffer).unwrap();
            }
            assert_eq!(
                (sender.transmit_fill_level(), sender.transmit_space()),
                (burst.len(), 11 - burst.len())
            );
            sender.transmit_push();
            assert!(
                finish_sending(&mut sender).into_iter().eq(burst.clone().map(|n| (n as u64, None)))
            );
            for number in burst.clone() {
                let events = next_events(&mut receiver);
                let [Event::Received { buffer, more: false, .. }] = &events[..] else {
                    panic!("{events:?}")
                };
                let (id, address) = posted.pop_front().unwrap();
                assert_eq!((buffer.id(), &buffer[..]), (id, &numbered(number)[..]));
                assert_eq!(buffer.range().start, receiver.receive_prefix_len());
                assert!(buffer.device_address() == address || settings == multi_queue);
            }
            let level = posted.len();
            assert_eq!(
                (receiver.receive_fill_level(), receiver.receive_space()),
                (level, 13 - level)
            );
            sent = burst.end;
        }
        assert_eq!((receiver.counters().dropped, sender.counters().sent), (0, sent as u64));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_thousand_frames_queued_at_once_all_leave_by_polling_alone() {
    for mode in MODES {
        let lab = Lab::new("");
        let mut receiver = catch_all(&open("near", Mode::Generic), 1000);
        let mut sender = lab.far(|| vi(&open("far", mode), 0, 1000));
        let free = sender.domain().memory().available();
        for number in 0..1000 {
            sender.transmit_init(buffer(&sender, &numbered(number))).unwrap();
        }
        assert_silent(&mut receiver);
        sender.transmit_push();
        let mut events = Vec::new();
        eventually(|| {
            sender.poll(&mut events, 0);
            for event in events.drain(..) {
                let Event::Sent(bundle) = event else { panic!("{event:?}") };
                drop(sender.unbundle(bundle));
            }
            sender.domain().memory().available() == free
        });
        (0..1000).for_each(|number| assert_eq!(receive(&mut receiver), (numbered(number), None)));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_refused_buffer_comes_back_with_the_reason() {
    let lab = Lab::new("");
    let mut receiver = lab.far(|| catch_all(&open("far", Mode::Packet), 8));
    let domain = open("near", Mode::Native);
    let mut options = rings(1, 9);
    options.tcp_udp_only = true;
    let mut strict = filled(&domain, &options);
    let mut arp = numbered(0);
    arp[13] = 0x06;
    let mut icmp = numbered(0);
    icmp[23] = 1;
    let longest = udp(FAR, Some(1), "192.0.2.2:9", &[0; 1472]);
    for (frame, reason) in [
        (&arp[..], Refusal::NotTcpOrUdp),
        (&icmp, Refusal::NotTcpOrUdp),
        (&arp[..13], Refusal::TooShort),
        (&udp(FAR, None, "192.0.2.2:9", &[0; 1473]), Refusal::TooLong),
    ] {
        let refused = strict.transmit(buffer(&strict, frame)).unwrap_err();
        assert_eq!((refused.reason, &refused.buffer[..]), (reason, frame));
    }
    let foreign = || Memory::new(1, 4096).unwrap().alloc().unwrap();
    assert_eq!(strict.transmit(foreign()).unwrap_err().reason, Refusal::ForeignMemory);
    assert_eq!(strict.receive_post(foreign()).unwrap_err().reason, Refusal::ForeignMemory);
    assert_eq!(strict.receive_post(buffer(&strict, &[])).unwrap_err().reason, Refusal::Full);

    let mut pieces: Vec<_> = longest.chunks(190).map(|piece| buffer(&strict, piece)).collect();
    pieces.push(buffer(&strict, &[]));
    assert_eq!(strict.transmitv(&mut pieces), Err(Refusal::TooManyBuffers));
    pieces.pop();
    assert_eq!(pieces.len(), strict.max_frame_buffers());
    strict.transmitv(&mut pieces).unwrap();
    assert!(receive(&mut receiver).0 == longest);
    strict.transmit(buffer(&strict, &numbered(1))).unwrap();
    assert_eq!(strict.transmit(buffer(&strict, &numbered(2))).unwrap_err().reason, Refusal::Full);
    assert_eq!(receive(&mut receiver).0, numbered(1));

    send(&mut vi(&domain, 0, 1), &arp);
    assert_eq!(receive(&mut receiver).0, arp);
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn push_on_empty_sends_only_the_first_frame_of_a_burst_unasked() {
    let lab = Lab::new("");
    let mut receiver = lab.far(|| catch_all(&open("far", Mode::Generic), 8));
    let mut options = rings(0, 8);
    options.push_on_empty = true;
    let mut sender = open("near", Mode::Native).vi(&options).unwrap();
    for number in 0..2 {
        sender.transmit_init(buffer(&sender, &numbered(number))).unwrap();
    }
    assert_eq!(receive(&mut receiver).0, numbered(0));
    assert_silent(&mut receiver);
    sender.transmit_push();
    assert_eq!(receive(&mut receiver).0, numbered(1));
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn send_errors_name_exactly_the_frames_that_were_lost() {
    for mode in MODES {
        let lab = Lab::new("mtu 9000");
        lab.far(|| run("ip link set far mtu 1500"));
        let mut sender = vi(&open("near", mode), 0, 64);
        let mut expected = Vec::new();
        for id in 0..20 {
            let len = if id % 3 == 1 { 5000 } else { 100 };
            let frame = udp(FAR, None, "192.0.2.2:9", &vec![0; len]);
            let mut pieces: Vec<_> =
                frame.chunks(4096).map(|piece| buffer(&sender, piece)).collect();
            for piece in &mut pieces {
                piece.set_id(id);
                expected.push((id, (len > 1500).then_some(SendError::Dropped)));
            }
            sender.transmitv_init(&mut pieces).unwrap();
        }
        sender.transmit_push();
        assert_eq!(finish_sending(&mut sender), expected);
        assert_eq!((sender.counters().sent, sender.counters().send_failed), (13, 7));

        run("ip link delete near");
        assert!(sender.domain().check().is_err());
        sender.transmit(buffer(&sender, &numbered(0))).unwrap();
        assert_eq!(finish_sending(&mut sender), [(0, Some(SendError::Gone))]);
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_sleeper_is_woken_for_late_completions_and_otherwise_sleeps() {
    for mode in MODES {
        let _lab = Lab::new("");
        let mut vi = vi(&open("near", mode), 1, 1);
        run("ip link set near down");
        vi.transmit(buffer(&vi, &numbered(0))).unwrap();
        let start = Instant::now();
        let mut wakeups = 0;
        while start.elapsed() < Duration::from_millis(200) {
            assert!(vi.wait(TIMEOUT).unwrap());
            assert_silent(&mut vi);
            wakeups += 1;
        }
        assert!(wakeups < 30, "{wakeups} wake-ups");
        run("ip link set near up");
        assert_eq!(finish_sending(&mut vi).len(), 1);
        assert!(!vi.wait(Duration::from_millis(50)).unwrap());
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn the_backlog_is_what_only_polling_will_send() {
    for mode in MODES {
        let _lab = Lab::new("");
        let mut sender = vi(&open("near", mode), 0, 8);
        run("ip link set near down");
        (0..3).for_each(|number| sender.transmit(buffer(&sender, &numbered(number))).unwrap());
        sender.transmit_init(buffer(&sender, &numbered(3))).unwrap();
        assert_eq!(sender.transmit_backlog(), 3);
        run("ip link set near up");
        sender.transmit_push();
        finish_sending(&mut sender);
        assert_eq!(sender.transmit_backlog(), 0);
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_watched_descriptor_ends_a_wait() {
    let _lab = Lab::new("");
    let mut sleeper = vi(&open("near", Mode::Native), 8, 0);
    let (ours, theirs) = std::io::pipe().unwrap();
    sleeper.watch(&ours).unwrap();
    assert!(!sleeper.wait(Duration::from_millis(10)).unwrap());
    drop(theirs);
    assert!(sleeper.wait(TIMEOUT).unwrap());
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn no_frame_costs_an_allocation() {
    for mode in MODES {
        let lab = Lab::new("numrxqueues 2 numtxqueues 2");
        let mut receiver = catch_all(&open("near", mode), 64);
        let mut sender = lab.far(|| vi(&open("far", mode), 0, 64));
        let frame = numbered(0);
        let mut events = Vec::with_capacity(64);
        receiver.prime().unwrap();
        let before = ALLOCATOR.in_this_thread();
        assert!(before > 0);
        for round in 1..=100 {
            (0..32).for_each(|_| sender.transmit_init(buffer(&sender, &frame)).unwrap());
            sender.transmit_push();
            while receiver.counters().received < round * 32 {
                assert!(receiver.wait(TIMEOUT).unwrap());
                sender.poll(&mut events, 32);
                receiver.poll(&mut events, 32);
                for event in events.drain(..) {
                    match event {
                        Event::Received { buffer, .. } => receiver.receive_post(buffer).unwrap(),
                        Event::Sent(bundle) => drop(sender.unbundle(bundle)),
                        other => panic!("{other:?}"),
                    }
                }
            }
        }
        assert_eq!(ALLOCATOR.in_this_thread(), before);
    }
}

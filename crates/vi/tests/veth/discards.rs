//! Frames that fail a check, and frames that are lost.

use longbus_vi::Discard::{BadChecksum, OtherStation, Truncated, UnsubscribedMulticast};
use longbus_vi::{Event, Mac, Mode};

use crate::lab::*;

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn each_discard_comes_with_its_reason_and_its_buffer() {
    let other = Mac([2, 0, 0, 0, 0, 3]);
    let group = Mac([1, 0, 0x5e, 1, 1, 1]);
    let v4 = |mac| udp(mac, Some(5), "192.0.2.1:9", &[0x11; 20]);
    let v6 = udp(NEAR, Some(5), "[2001:db8::1]:9", b"payload");
    let edit = |mut frame: Vec<u8>, at: usize, bytes: &[u8]| {
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        frame
    };
    let mut jumbo = udp(NEAR, Some(5), "192.0.2.1:9", &[7; 8000]);
    jumbo[8000] ^= 1;
    // (frame, a further filter, verdict)
    let cases = [
        (v4(NEAR), None, None),
        (v4(Mac::BROADCAST), None, None),
        (edit(v4(NEAR), 18 + 8, &[63]), None, Some(BadChecksum)),
        (edit(v4(NEAR), 50, &[0]), None, Some(BadChecksum)),
        (edit(v6.clone(), 70, &[0]), None, Some(BadChecksum)),
        (
            edit(udp(NEAR, Some(5), "[2001:db8::1]:9", &[1; 12]), 18 + 6, &[6]),
            None,
            Some(BadChecksum),
        ),
        (jumbo, None, Some(BadChecksum)),
        // UDP may go without a checksum on IPv4 only.
        (edit(v4(NEAR), 18 + 20 + 6, &[0, 0]), None, None),
        (edit(v6.clone(), 18 + 40 + 6, &[0, 0]), None, Some(BadChecksum)),
        (v4(other), None, Some(OtherStation)),
        (v4(other), Some("mac:02:00:00:00:00:03"), None),
        (v4(other), Some("unicast"), None),
        (v4(other), Some("udp:192.0.2.1:9"), Some(OtherStation)),
        (v4(group), Some("mac:01:00:5e:01:01:01"), None),
        (v4(group), Some("udp:239.1.1.1:9"), None),
        (v4(group), Some("multicast"), None),
        (v4(group), None, Some(UnsubscribedMulticast)),
        (v4(NEAR)[..60].to_vec(), None, Some(Truncated)),
        (v6[..70].to_vec(), None, Some(Truncated)),
        (edit(v4(NEAR), 18 + 20 + 4, &[0, 99]), None, Some(Truncated)),
    ];
    for (mode, checks) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let lab = Lab::new("mtu 9000");
        let mut options = rings(8, 0);
        options.check_checksums = checks;
        let mut vi = filled(&open("near", mode), &options);
        let mut injector = lab.injector();
        vi.add_filter("vlan:5".parse().unwrap()).unwrap();
        let mut discards = 0;
        for (case, (frame, filter, verdict)) in cases.iter().enumerate() {
            let verdict = verdict.filter(|&reason| checks || reason != BadChecksum);
            let cookie = filter.map(|filter| vi.add_filter(filter.parse().unwrap()).unwrap());
            send(&mut injector, frame);
            assert!(receive(&mut vi) == (frame.clone(), verdict), "case {case}");
            cookie.into_iter().for_each(|cookie| vi.remove_filter(cookie).unwrap());
            discards += u64::from(verdict.is_some());
        }
        let counters = vi.counters();
        assert_eq!((counters.received, counters.discarded), (20 - discards, discards));
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn frames_that_find_no_buffer_are_counted_and_spare_the_other_receiver() {
    for (mode, company) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let lab = Lab::new("");
        let domain = open("near", mode);
        let mut injector = lab.injector();
        let mut flooded = catch_all(&domain, 4);
        let other = company.then(|| vi(&domain, 1, 0));
        (0..50).for_each(|number| send(&mut injector, &numbered(number)));

        let mut events = Vec::new();
        eventually(|| {
            flooded.poll(&mut events, 64);
            flooded.counters().dropped == 46
        });
        assert_eq!((events.len(), flooded.counters().received), (4, 4));

        if let Some(mut other) = other {
            (0..50).for_each(|number| send(&mut injector, &numbered(number)));
            other.add_filter("udp:192.0.2.1:10".parse().unwrap()).unwrap();
            let frame = udp(NEAR, None, "192.0.2.1:10", b"still served");
            send(&mut injector, &frame);
            assert_eq!(receive(&mut other).0, frame);
        }
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_jumbo_frame_with_too_few_buffers_posted_is_truncated() {
    for mode in [Mode::Native, Mode::Packet] {
        let lab = Lab::new("mtu 9000 numrxqueues 2 numtxqueues 2");
        let domain = open("near", mode);
        let mut injector = lab.injector();
        let mut vi = domain.vi(&rings(8, 0)).unwrap();
        vi.add_filter("unicast".parse().unwrap()).unwrap();
        vi.receive_post(domain.memory().alloc().unwrap()).unwrap();
        let frame = udp(NEAR, None, "192.0.2.1:9", &[7; 8000]);
        send(&mut injector, &frame);
        let events = next_events(&mut vi);
        let [Event::Discarded { buffer, more: false, reason: Truncated, .. }] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(buffer[..] == frame[..vi.receive_buffer_len()]);
    }
}

//! Which virtual interface gets a frame.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;

use longbus_vi::{Error, Filter, Mac, Mode, UdpHeaders};

use crate::lab::*;

const GROUP: Mac = Mac([1, 0, 0x5e, 0, 0, 9]);

/// Turns a UDP frame on a VLAN into one of another protocol. Filters ignore checksums.
fn with_protocol(mut frame: Vec<u8>, protocol: u8) -> Vec<u8> {
    let at = if frame[16] == 0x08 { 18 + 9 } else { 18 + 6 };
    frame[at] = protocol;
    frame
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn of_every_pair_of_matching_filters_the_more_specific_wins() {
    let cases = [
        ("udp", 17, "192.0.2.1:9", "192.0.2.2:7", "0.0.0.0:9", NEAR, "unicast"),
        ("tcp", 6, "192.0.2.1:9", "192.0.2.2:7", "0.0.0.0:9", GROUP, "multicast"),
        ("udp", 17, "[2001:db8::1]:9", "[2001:db8::2]:7", "[::]:9", GROUP, "multicast"),
        ("tcp", 6, "[2001:db8::1]:9", "[2001:db8::2]:7", "[::]:9", NEAR, "unicast"),
    ];
    for mode in MODES {
        let lab = Lab::new("");
        let domain = open("near", mode);
        let mut injector = lab.injector();
        let mut vis = [(); 2].map(|()| vi(&domain, 8, 0));
        let mut sent = 0;
        for (name, protocol, local, remote, port, mac, all) in cases {
            let ranked = [
                format!("{name}:{local},from={remote}"),
                format!("{name}:{local}"),
                format!("{name}:{port}"),
                format!("mac:{mac},vlan=300"),
                format!("mac:{mac}"),
                "vlan:300".into(),
                all.into(),
            ];
            let ranked = ranked.map(|text| text.parse::<Filter>().unwrap());
            for (better, worse) in (0..7).flat_map(|a| (a + 1..7).map(move |b| (a, b))) {
                // Neither the order of adding nor the owner may matter.
                vis.swap(0, sent / 2 % 2);
                let order = if sent % 3 == 0 { [0, 1] } else { [1, 0] };
                let mut cookies = order.map(|at| vis[at].add_filter(ranked[[better, worse][at]]));
                cookies.swap(0, order[0]);
                for (winner, cookie) in cookies.into_iter().enumerate() {
                    sent += 1;
                    let frame =
                        with_protocol(udp(mac, Some(300), local, &sent.to_be_bytes()), protocol);
                    send(&mut injector, &frame);
                    assert_eq!(receive(&mut vis[winner]).0, frame, "{better} over {worse}");
                    assert_silent(&mut vis[1 - winner]);
                    vis[winner].remove_filter(cookie.unwrap()).unwrap();
                }
            }
        }
        assert_eq!(sent, 4 * 21 * 2);
    }
}

/// A RoCEv2 base transport header for queue pair 0x010203, with a reserved byte that is set.
const FOR_66051: [u8; 12] = [4, 0, 0xff, 0xff, 0x80, 1, 2, 3, 0, 0, 0, 0];

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_queue_pairs_filter_yields_to_a_flow_and_beats_all_others() {
    for mode in MODES {
        let lab = Lab::new("");
        let domain = open("near", mode);
        let mut injector = lab.injector();
        let mut vis = [(); 2].map(|()| vi(&domain, 8, 0));
        for (address, local, remote, any) in [
            ("192.0.2.1", "192.0.2.1:4791", "192.0.2.2:7", "0.0.0.0:4791"),
            ("2001:db8::1", "[2001:db8::1]:4791", "[2001:db8::2]:7", "[::]:4791"),
        ] {
            let frame = udp(NEAR, Some(300), local, &FOR_66051);
            vis[0].add_filter(format!("roce:{address},qp=66051").parse().unwrap()).unwrap();
            for (rival, winner) in [
                (format!("udp:{local},from={remote}"), 1),
                (format!("udp:{local}"), 0),
                (format!("udp:{any}"), 0),
                (format!("mac:{NEAR},vlan=300"), 0),
                (format!("mac:{NEAR}"), 0),
                ("vlan:300".into(), 0),
                ("unicast".into(), 0),
            ] {
                let cookie = vis[1].add_filter(rival.parse().unwrap()).unwrap();
                send(&mut injector, &frame);
                assert_eq!(receive(&mut vis[winner]).0, frame, "{rival}");
                assert_silent(&mut vis[1 - winner]);
                vis[1].remove_filter(cookie).unwrap();
            }
        }
    }
}

/// A filter, a frame, and whether the one matches the other.
fn near_misses() -> Vec<(&'static str, Vec<u8>, bool)> {
    let other = Mac([2, 0, 0, 0, 0, 3]);
    let v4 = |mac, vlan| udp(mac, vlan, "192.0.2.1:9", b"payload");
    let to = |address| udp(NEAR, None, address, b"payload");
    let edit = |mut frame: Vec<u8>, at: usize, bytes: &[u8]| {
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        frame
    };
    let with_options = |words: u8| {
        let mut frame = edit(v4(NEAR, None), 14, &[0x45 + words]);
        frame.splice(34..34, vec![1; 4 * usize::from(words)]);
        frame
    };
    let roce = |address| udp(NEAR, None, address, &FOR_66051);
    let mut cases = vec![
        ("roce:192.0.2.1,qp=66051", roce("192.0.2.1:4791")[..50].to_vec(), true),
        ("roce:192.0.2.1,qp=66051", roce("192.0.2.1:4791")[..49].to_vec(), false),
        ("roce:192.0.2.1,qp=66050", roce("192.0.2.1:4791"), false),
        ("roce:192.0.2.1,qp=66051", roce("192.0.2.1:4792"), false),
        ("roce:192.0.2.1,qp=66051", roce("192.0.2.3:4791"), false),
        ("roce:192.0.2.1,qp=66051", edit(roce("192.0.2.1:4791"), 23, &[6]), false),
        ("udp:192.0.2.1:9,from=192.0.2.2:8", v4(NEAR, None), false),
        ("udp:192.0.2.1:9,from=192.0.2.3:7", v4(NEAR, None), false),
        ("udp:[2001:db8::1]:9,from=[2001:db8::3]:7", to("[2001:db8::1]:9"), false),
        ("udp:192.0.2.1:9", to("192.0.2.1:10"), false),
        ("udp:192.0.2.1:9", to("192.0.2.3:9"), false),
        ("udp:192.0.2.1:9", to("[c000:201::]:9"), false),
        ("udp:[2001:db8::1]:9", to("[2001:db8::3]:9"), false),
        ("udp:0.0.0.0:9", to("[2001:db8::1]:9"), false),
        ("tcp:192.0.2.1:9", v4(NEAR, None), false),
        // A first fragment, a later one, a header length below the minimum, no room for the ports.
        ("udp:192.0.2.1:9", edit(v4(NEAR, None), 20, &[0x20, 0]), false),
        ("udp:192.0.2.1:9", edit(v4(NEAR, None), 20, &[0, 1]), false),
        ("udp:192.0.2.1:9", edit(v4(NEAR, None), 14, &[0x44]), false),
        ("udp:192.0.2.1:9", v4(NEAR, None)[..37].to_vec(), false),
        ("mac:02:00:00:00:00:01,vlan=5", v4(NEAR, Some(6)), false),
        ("mac:02:00:00:00:00:01,vlan=0", v4(NEAR, None), false),
        ("mac:02:00:00:00:00:01,vlan=5", v4(other, Some(5)), false),
        ("mac:02:00:00:00:00:01", v4(other, None), false),
        ("mac:02:00:00:00:00:01", v4(NEAR, None)[..14].to_vec(), true),
        ("vlan:0", v4(NEAR, None), false),
        ("vlan:0", v4(NEAR, Some(0)), true),
        ("vlan:5", v4(NEAR, Some(0x105)), false),
        // 802.1ad, with priority bits.
        ("vlan:5", edit(v4(NEAR, Some(5)), 12, &[0x88, 0xa8, 0xe0]), true),
        ("unicast", v4(GROUP, None), false),
        ("multicast", v4(NEAR, None), false),
        ("multicast", v4(Mac::BROADCAST, None), true),
    ];
    cases.extend((0..=10).map(|words| ("udp:192.0.2.1:9", with_options(words), true)));
    cases
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn a_frame_that_misses_a_filter_by_one_field_goes_to_the_kernel() {
    for mode in MODES {
        let lab = Lab::new("");
        let mut ours = vi(&open("near", mode), 8, 0);
        let mut injector = lab.injector();
        let mut kernel = catch_all(&open("near", Mode::Packet), 8);
        for (filter, frame, matches) in near_misses() {
            println!("{filter} against {frame:02x?}");
            let cookie = ours.add_filter(filter.parse().unwrap()).unwrap();
            send(&mut injector, &frame);
            if matches {
                assert_eq!(receive(&mut ours).0, frame);
            }
            if !matches || mode == Mode::Packet {
                assert_eq!(receive(&mut kernel).0, frame);
            }
            assert_silent(&mut ours);
            assert_silent(&mut kernel);
            ours.remove_filter(cookie).unwrap();
        }
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn duplicates_strange_cookies_and_too_many_filters_are_errors() {
    let _lab = Lab::new("");
    let domain = open("near", Mode::Native);
    let [mut first, mut second] = [(); 2].map(|()| vi(&domain, 1, 0));
    let filter = Filter::Vlan(1);
    let cookie = first.add_filter(filter).unwrap();
    assert!(matches!(first.add_filter(filter), Err(Error::DuplicateFilter(_))));
    assert!(matches!(second.add_filter(filter), Err(Error::DuplicateFilter(_))));
    assert!(matches!(second.remove_filter(cookie), Err(Error::UnknownCookie)));
    first.remove_filter(cookie).unwrap();
    assert!(matches!(first.remove_filter(cookie), Err(Error::UnknownCookie)));
    assert!(matches!(first.add_filter(Filter::Vlan(4096)), Err(Error::Invalid(_))));
    assert!(matches!(vi(&domain, 0, 1).add_filter(filter), Err(Error::Invalid(_))));

    for id in 0..4096 {
        first.add_filter(Filter::Vlan(id)).unwrap();
    }
    assert!(matches!(second.add_filter(Filter::AllUnicast), Err(Error::Invalid(_))));
    drop(first);
    second.add_filter(filter).unwrap();
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn filters_open_the_cards_own_address_filter_while_they_last() {
    let _lab = Lab::new("");
    let mut vi = vi(&open("near", Mode::Native), 1, 0);
    for (filter, command, sign) in [
        ("unicast", "ip -d link show near", "promiscuity 1"),
        ("multicast", "ip -d link show near", "allmulti 1"),
        ("udp:239.129.2.3:9", "ip maddress show dev near", "01:00:5e:01:02:03"),
        ("udp:[ff05::1:3]:9", "ip maddress show dev near", "33:33:00:01:00:03"),
        ("mac:02:00:00:00:00:77", "bridge fdb show dev near", "02:00:00:00:00:77"),
    ] {
        let cookie = vi.add_filter(filter.parse().unwrap()).unwrap();
        assert!(run(command).contains(sign), "{filter}");
        vi.remove_filter(cookie).unwrap();
        assert!(!run(command).contains(sign), "{filter}");
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn the_kernels_tcp_is_undisturbed_while_filters_come_and_go() {
    for mode in MODES {
        let lab = Lab::new("");
        lab.add_addresses();
        let mut vi = vi(&open("near", mode), 1024, 0);
        let listener = TcpListener::bind("192.0.2.1:9").unwrap();
        let mut client = lab.far(|| TcpStream::connect("192.0.2.1:9")).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        let datagrams = lab.far(|| UdpSocket::bind("192.0.2.2:7")).unwrap();
        let socket = UdpSocket::bind("192.0.2.1:9").unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();

        let stream: Vec<u8> = (0..=250).cycle().take(50 * 20_000).collect();
        thread::scope(|scope| {
            scope.spawn(|| client.write_all(&stream).unwrap());
            for (round, expected) in (0u8..).zip(stream.chunks(20_000)) {
                let cookie = vi.add_filter("udp:192.0.2.1:9".parse().unwrap()).unwrap();
                let mut read = [0; 20_000];
                server.read_exact(&mut read).unwrap();
                assert!(read == expected);
                datagrams.send_to(&[round, 1], "192.0.2.1:9").unwrap();
                assert!(receive(&mut vi).0.ends_with(&[round, 1]));
                vi.remove_filter(cookie).unwrap();

                datagrams.send_to(&[round, 2], "192.0.2.1:9").unwrap();
                for copy in if mode == Mode::Packet { 1..=2 } else { 2..=2 } {
                    assert_eq!(socket.recv(&mut read).unwrap(), 2);
                    assert_eq!(read[..2], [round, copy]);
                }
                while vi.wait(Default::default()).unwrap() {
                    assert_silent(&mut vi);
                }
            }
        });
    }
}

#[test]
#[ignore = "needs root: tests/root/frames.test"]
fn the_kernel_and_we_accept_each_others_checksums() {
    for (mode, offload) in MODES.into_iter().zip(["on", "off", "off"]) {
        let lab = Lab::new("mtu 9000");
        lab.add_addresses();
        // With offload on, the far kernel neither finishes checksums nor, on veth, checks them.
        lab.far(|| run(&format!("ethtool -K far tx {offload} rx {offload}")));
        let domain = open("near", mode);
        let mut receiver = vi(&domain, 8, 0);
        let mut sender = vi(&domain, 0, 8);
        for (near, far) in [("192.0.2.1:9", "192.0.2.2:7"), ("[2001:db8::1]:9", "[2001:db8::2]:7")]
        {
            let socket = lab.far(|| UdpSocket::bind(far)).unwrap();
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            receiver.add_filter(format!("udp:{near}").parse().unwrap()).unwrap();
            for len in [0, 1, 1001, 4096 + 16, 8951] {
                let payload: Vec<u8> = (1..=251).cycle().take(len).collect();
                socket.send_to(&payload, near).unwrap();
                let (mut frame, verdict) = receive(&mut receiver);
                let (headers, range) = UdpHeaders::parse(&frame).unwrap();
                assert_eq!((&frame[range], verdict), (&payload[..], None));

                headers.reply(NEAR).write(&mut frame);
                send(&mut sender, &frame);
                let mut echo = [0; 9000];
                let (len, from) = socket.recv_from(&mut echo).unwrap();
                assert_eq!((&echo[..len], from), (&payload[..], near.parse().unwrap()));
            }
        }
        receiver.add_filter("tcp:192.0.2.1:9".parse().unwrap()).unwrap();
        let wait = std::time::Duration::from_millis(1);
        let _ = lab.far(|| TcpStream::connect_timeout(&"192.0.2.1:9".parse().unwrap(), wait));
        let (syn, verdict) = receive(&mut receiver);
        assert_eq!((syn[23], verdict), (6, None));
    }
}

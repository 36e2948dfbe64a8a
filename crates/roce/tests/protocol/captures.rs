//! What Linux put on the wire must decode, and encode to the same bytes.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use longbus_roce::cm::{self, Kind, Message};
use longbus_roce::packet::{Body, Header, MAX_HEADER_BYTES, Tag, UDP_PORT};
use longbus_roce::{Atomic, Envelope, Route, icrc};

/// The RoCEv2 packets of a capture, with their true envelopes.
fn packets(name: &str) -> Vec<(Envelope, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/protocol/captures");
    let file = std::fs::read(folder.join(name).with_extension("pcap")).unwrap();
    let mut rest = &file[24..];
    let mut packets = Vec::new();
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let frame;
        (frame, rest) = after.split_at(u32::from_le_bytes(record.as_chunks().0[2]) as usize);
        let word = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
        let address = |at: usize| IpAddr::from(*frame[at..].first_chunk::<4>().unwrap());
        if frame[23] == 17 && word(36) == UDP_PORT {
            let mut envelope = Route::new(address(26), address(30)).envelope(word(18));
            envelope.source_port = word(34);
            let packet = frame[42..34 + usize::from(word(38))].to_vec();
            packets.push((envelope, packet));
        }
    }
    packets
}

fn with(mut envelope: Envelope, change: impl FnOnce(&mut Envelope)) -> Envelope {
    change(&mut envelope);
    envelope
}

fn all_packets() -> Vec<(Envelope, Vec<u8>)> {
    ["rping", "rc-atomics", "rc-pingpong", "uc-pingpong", "ud-pingpong", "nvme-rdma-discover"]
        .map(packets)
        .concat()
}

#[test]
fn every_packet_has_the_right_icrc_and_yields_its_identification() {
    let packets = all_packets();
    assert!(packets.len() > 200);
    for (envelope, packet) in packets {
        let (covered, &trailer) = packet.split_last_chunk().unwrap();
        assert_eq!(icrc::compute(&envelope, covered), u32::from_le_bytes(trailer));
        let unknown = with(envelope, |it| it.identification = 0);
        let wrong = with(envelope, |it| {
            it.identification = !it.identification;
            it.exact = true;
        });
        assert_eq!(icrc::verify(&wrong, &packet), None);
        assert_eq!(icrc::verify(&unknown, &packet), Some(envelope.identification));
    }
}

#[test]
fn every_packet_encodes_to_its_own_bytes() {
    for (_, packet) in all_packets() {
        let (header, payload) = Header::parse(&packet).unwrap();
        let mut bytes = [0; MAX_HEADER_BYTES];
        let len = header.write(payload.len(), &mut bytes);
        assert_eq!(bytes[..len], packet[..len], "{header:?}");
        assert_eq!((len + payload.len()).next_multiple_of(4) + 4, packet.len());
    }
}

#[test]
fn a_changed_bit_fails_the_icrc_unless_switches_may_change_it() {
    let (envelope, packet) = packets("rc-atomics").remove(0);
    let over_ipv6 = Route::new(Ipv6Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()).envelope(0);
    let covered = &packet[..packet.len() - 4];
    let resealed = [covered, &icrc::compute(&over_ipv6, covered).to_le_bytes()].concat();
    for (envelope, packet) in [(envelope, &packet), (over_ipv6, &resealed)] {
        for bit in 0..packet.len() * 8 {
            let mut changed = packet.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(icrc::verify(&envelope, &changed).is_some(), bit / 8 == 4, "bit {bit}");
        }
        assert_eq!(icrc::verify(&with(envelope, |it| it.source_port = 1), packet), None);
        assert!(icrc::verify(&with(envelope, |it| it.traffic_class = 3), packet).is_some());
    }
}

#[test]
fn fields_decode_to_what_the_tools_announced() {
    let atomics = packets("rc-atomics");
    let (header, _) = Header::parse(&atomics[0].1).unwrap();
    let operation = Atomic::FetchAdd(1);
    assert_eq!((header.destination, header.psn, header.ack_request), (0x1c, 0xb1_e1b5, true));
    assert_eq!(header.body, Body::Atomic { address: 0x564b_ae16_2000, key: 0xb6a, operation });

    let datagrams = packets("ud-pingpong");
    let (header, payload) = Header::parse(&datagrams[0].1).unwrap();
    assert_eq!(header.body, Body::Datagram { qkey: 0x1111_1111, source_qp: 0x1a, immediate: None });
    assert_eq!(payload, [0x7b; 512]);

    let invalidates = |(_, packet): &(Envelope, Vec<u8>)| {
        matches!(Header::parse(packet).unwrap().0.body, Body::Send { tag: Tag::Invalidate(_), .. })
    };
    assert!(packets("nvme-rdma-discover").iter().any(invalidates));
}

#[test]
fn the_connection_managers_messages_decode_and_match_the_data_that_follows() {
    let packets = packets("nvme-rdma-discover");
    let mads = packets.iter().filter_map(|(envelope, packet)| cm::datagram(envelope, packet));
    let messages: Vec<_> = mads.map(|mad| Message::parse(mad).unwrap()).collect();
    let kinds: Vec<_> = messages.iter().map(|message| message.kind).collect();
    let [
        Kind::Request { ends: Some(ends), terms: host, path },
        Kind::Reply(target),
        Kind::Ready,
        Kind::Disconnect { queue_pair },
        ..,
        Kind::Disconnected,
    ] = kinds[..]
    else {
        panic!("{kinds:?}");
    };
    assert_eq!((ends.to, path.mtu), ("192.0.2.3:4420".parse().unwrap(), 1024));
    assert_eq!((messages[1].receiver, queue_pair), (messages[0].sender, target.queue_pair));
    // NVMe's private data: format 0, queue 0, 32 entries to receive and 31 to send.
    assert_eq!(messages[0].private[..8], [0, 0, 0, 0, 32, 0, 31, 0]);

    for (sender, receiver) in [(ends.from, target), (ends.to, host)] {
        let sent = packets.iter().filter(|(envelope, _)| envelope.source == sender.ip());
        let mut headers = sent.map(|(_, packet)| Header::parse(packet).unwrap().0);
        let first = headers.find(|header| matches!(header.body, Body::Send { .. } | Body::Read(_)));
        assert_eq!(
            first.map(|it| (it.destination, it.psn)),
            Some((receiver.queue_pair, receiver.psn))
        );
    }
    for message in messages {
        assert_eq!(Message::parse(&message.encode().unwrap()), Some(message));
    }
}

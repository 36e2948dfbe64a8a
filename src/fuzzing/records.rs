//! The small parsers, as one fuzz target. An input's first byte chooses among them.

use std::io::Write;
use std::os::unix::net::UnixStream;

use longbus_fuzzing::{Harness, mutate_bytes, mutate_json, reservations, tls};
use longbus_vi::{Filter, Mac, UdpHeaders};

use crate::frames::pcap;
use crate::monitor::http;
use crate::serve::handover::count_frames;

/// One of the small parsers' inputs.
pub const RECORDS: Harness = Harness { run, seeds, mutate };

const PARTS: &[Harness] = &[
    Harness { run: frame, seeds: frame_seeds, mutate: mutate_bytes },
    Harness { run: filter, seeds: filter_seeds, mutate: mutate_bytes },
    Harness { run: capture, seeds: capture_seeds, mutate: mutate_bytes },
    Harness { run: request, seeds: request_seeds, mutate: mutate_bytes },
    Harness { run: hand_over, seeds: hand_over_seeds, mutate: mutate_json },
    tls::HARNESS,
    reservations::HARNESS,
    // What only the fuzzers can reach has its seeded form in its own crate.
    #[cfg(fuzzing)]
    Harness {
        run: |stored| _ = longbus_rbd::fuzzing::use_ledger(stored),
        seeds: || vec![include_bytes!("ledger.json").to_vec()],
        mutate: mutate_json,
    },
];

fn part(input: &[u8]) -> Option<(&Harness, &[u8])> {
    input.split_first().map(|(&first, rest)| (&PARTS[usize::from(first) % PARTS.len()], rest))
}

fn run(input: &[u8]) {
    part(input).inspect(|(part, rest)| (part.run)(rest));
}

fn seeds() -> Vec<Vec<u8>> {
    let marked = |(part, first): (&Harness, u8)| {
        (part.seeds)().into_iter().map(move |seed| [vec![first], seed].concat())
    };
    PARTS.iter().zip(0..).flat_map(marked).collect()
}

fn mutate(random: &mut fastrand::Rng, input: &mut Vec<u8>, donor: &[u8]) {
    let Some((part, rest)) = part(input) else { return };
    let mut rest = rest.to_vec();
    let donor = if donor.first() == input.first() { &donor[1..] } else { &input[1..] };
    (part.mutate)(random, &mut rest, donor);
    input.splice(1.., rest);
}

fn frame(frame: &[u8]) {
    if let Some((headers, _)) = UdpHeaders::parse(frame) {
        // As `longbus frames ping` answers.
        let reply = headers.reply(Mac::BROADCAST);
        reply.write(&mut vec![0; reply.bytes()]);
    }
    #[cfg(fuzzing)]
    for piece_bytes in [64, 2048] {
        let _ = longbus_vi::fuzzing::judge(frame, piece_bytes);
    }
}

fn frame_seeds() -> Vec<Vec<u8>> {
    let seed = |(address, vlan): (&str, _)| {
        let end = (Mac::BROADCAST, address.parse().unwrap());
        let headers = UdpHeaders::new(end, end).unwrap().with_vlan(vlan).unwrap();
        let mut frame = vec![1; headers.bytes() + 40];
        headers.write(&mut frame);
        frame
    };
    [("192.0.2.1:4791", None), ("[2001:db8::1]:9", Some(5))].map(seed).into()
}

fn filter(text: &[u8]) {
    if let Ok(filter) = String::from_utf8_lossy(text).parse::<Filter>() {
        assert_eq!(filter.to_string().parse::<Filter>().unwrap(), filter);
    }
}

fn filter_seeds() -> Vec<Vec<u8>> {
    let flow = "udp:192.0.2.1:9,from=192.0.2.2:7";
    [flow, "roce:2001:db8::1,qp=17", "mac:02:00:00:00:00:01,vlan=5"].map(Vec::from).into()
}

fn capture(file: &[u8]) {
    let Ok(mut reader) = pcap::Reader::new(file) else { return };
    while reader.read(&mut Vec::new()).unwrap_or(false) {}
}

fn capture_seeds() -> Vec<Vec<u8>> {
    let words = [0xa1b2_3c4d, 0, 0, 0, 65535, 1, 0, 0, 4, 4, 7];
    [u32::to_le_bytes, u32::to_be_bytes].map(|order| words.map(order).concat()).into()
}

fn request(bytes: &[u8]) {
    http::respond(bytes, &String::new);
}

fn request_seeds() -> Vec<Vec<u8>> {
    vec!["GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n".into()]
}

/// The input is tried as frames, and as the message of a sound one.
fn hand_over(input: &[u8]) {
    frames_in(input);
    frames_in(&framed(input));
}

fn framed(message: &[u8]) -> Vec<u8> {
    [[1, message.len() as u64, 2, 0].map(u64::to_le_bytes).as_flattened(), message, &[7; 2]]
        .concat()
}

fn frames_in(bytes: &[u8]) -> usize {
    let (mut old, new) = UnixStream::pair().unwrap();
    old.set_nonblocking(true).unwrap();
    // What does not fit is a frame that was cut short.
    let _ = old.write_all(bytes);
    drop(old);
    count_frames(new)
}

fn hand_over_seeds() -> Vec<Vec<u8>> {
    let messages = include_str!("../serve/handover/messages-v1.jsonl").lines().map(Vec::from);
    messages.chain([framed(b"\"released\"").repeat(2)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_record_harms_its_parser() {
        let whole = |seed: &Vec<u8>| frames_in(seed) + frames_in(&framed(seed));
        assert_eq!(hand_over_seeds().iter().map(whole).sum::<usize>(), 9);
        RECORDS.run_seeded(100);
        // The last two are slow, and have tests of their own.
        PARTS[..5].iter().for_each(|part| part.run_seeded(500));
    }
}

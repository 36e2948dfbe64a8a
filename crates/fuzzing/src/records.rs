//! The small parsers, as one fuzz target. An input's first byte chooses among them.

use longbus_vi::{Filter, Mac, UdpHeaders};

use crate::{Harness, mutate_bytes, reservations, tls};

/// One of the small parsers' inputs.
pub const HARNESS: Harness = Harness { run, seeds, mutate };

const PARTS: &[Harness] = &[
    Harness { run: frame, seeds: frame_seeds, mutate: mutate_bytes },
    Harness { run: filter, seeds: filter_seeds, mutate: mutate_bytes },
    tls::HARNESS,
    reservations::HARNESS,
    // What only the fuzzers can reach has its seeded form in its own crate.
    #[cfg(fuzzing)]
    Harness {
        run: |stored| _ = longbus_rbd::fuzzing::use_ledger(stored),
        seeds: || vec![include_bytes!("ledger.json").to_vec()],
        mutate: crate::mutate_json,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_record_harms_its_parser() {
        HARNESS.run_seeded(100);
        // The last two are slow, and have tests of their own.
        PARTS[..2].iter().for_each(|part| part.run_seeded(500));
    }
}

//! How a fuzzer's bytes become a series of messages.
//!
//! A marker parts the messages, so that inserting or removing bytes disturbs only one. A zero is
//! followed by the number of further zeros: most of a protocol's bytes are reserved, and mutations
//! should land on the others.

const MARKER: [u8; 4] = [0xf5, 0xa9, 0xc3, 0x7e];
/// More messages only make a run slow.
const MAX_MESSAGES: usize = 96;

pub fn pack<M: AsRef<[u8]>>(messages: impl IntoIterator<Item = M>) -> Vec<u8> {
    let shrink = |message: M| {
        let mut packed = Vec::new();
        for run in message.as_ref().chunk_by(|a, b| (*a, *b) == (0, 0)) {
            match run {
                [0, ..] => {
                    packed.extend(run.chunks(256).flat_map(|run| [0, low_byte(run.len() - 1)]))
                }
                _ => packed.extend(run),
            }
        }
        packed
    };
    messages.into_iter().map(shrink).collect::<Vec<_>>().join(&MARKER[..])
}

pub fn unpack(mut input: &[u8]) -> Vec<Vec<u8>> {
    let mut messages = vec![Vec::new()];
    while let Some(message) = messages.last_mut() {
        match input {
            [] => break,
            _ if input.starts_with(&MARKER) => {
                messages.push(Vec::new());
                input = &input[MARKER.len()..];
            }
            [0, more, rest @ ..] => {
                message.resize(message.len() + 1 + usize::from(*more), 0);
                input = rest;
            }
            [byte, rest @ ..] => {
                message.push(*byte);
                input = rest;
            }
        }
    }
    messages.truncate(MAX_MESSAGES);
    messages
}

/// The first `N` bytes, padded with zeros, and the rest.
pub fn front<const N: usize>(bytes: &[u8]) -> ([u8; N], &[u8]) {
    let (head, rest) = bytes.split_at(N.min(bytes.len()));
    (std::array::from_fn(|at| head.get(at).copied().unwrap_or(0)), rest)
}

pub fn low_byte(value: usize) -> u8 {
    value.to_le_bytes()[0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_as_they_were_packed() {
        let messages = [vec![0; 1000], vec![], vec![1, 0, 2, 0, 0], vec![0; 256]];
        assert_eq!(unpack(&pack(&messages)), messages);
    }
}

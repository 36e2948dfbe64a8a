//! Small random changes to an input.

use fastrand::Rng;
use serde_json::{Value, json};

/// Changes, removes or borrows a few bytes.
pub fn mutate_bytes(random: &mut Rng, input: &mut Vec<u8>, donor: &[u8]) {
    let span = |random: &mut Rng, len: usize| {
        let start = random.usize(..=len);
        start..len.min(start + random.usize(..=1 << (start % 7)))
    };
    let part = span(random, input.len());
    match (random.u8(..8), input.get_mut(part.start)) {
        (0..3, Some(byte)) => *byte ^= 1 << random.u8(..8),
        (3, Some(byte)) => *byte = random.u8(..),
        (4 | 5, _) => input[part].iter_mut().take(8).for_each(|byte| *byte = 0xff),
        (6, _) => drop(input.drain(part)),
        _ => drop(input.splice(part, donor[span(random, donor.len())].iter().copied())),
    }
}

/// In a series of JSON documents, replaces one value by an awkward one or by one of the donor's, or
/// moves a document. Anything else has its bytes changed.
pub fn mutate_json(random: &mut Rng, input: &mut Vec<u8>, donor: &[u8]) {
    let documents = |text| {
        let all: Result<Vec<Value>, _> =
            serde_json::Deserializer::from_slice(text).into_iter().collect();
        all.ok().filter(|all| !all.is_empty())
    };
    let (Some(mut ours), Some(mut theirs)) = (documents(&input[..]), documents(donor)) else {
        return mutate_bytes(random, input, donor);
    };
    let (at, from) = (random.usize(..ours.len()), random.usize(..theirs.len()));
    if random.u8(..8) == 0 {
        ours.insert(at, theirs.swap_remove(from));
    } else {
        let borrowed = descend(random, &mut theirs[from]).take();
        let place = descend(random, &mut ours[at]);
        *place = if random.bool() { borrowed } else { awkward(random, place) };
    }
    *input = ours.iter().flat_map(|document| format!("{document}\n").into_bytes()).collect();
}

/// A random value inside `value`, most often a leaf.
fn descend<'a>(random: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let len = value.as_array().map(Vec::len).or(value.as_object().map(|all| all.len()));
    let Some(len @ 1..) = len.filter(|_| random.u8(..16) > 0) else { return value };
    let at = random.usize(..len);
    let child = match value {
        Value::Object(members) => members.values_mut().nth(at).expect("it was counted"),
        list => &mut list[at],
    };
    descend(random, child)
}

fn awkward(random: &mut Rng, old: &Value) -> Value {
    let number = (1u128 << random.u32(..=64)) - u128::from(random.bool());
    let number = u64::try_from(number).unwrap_or(0);
    let mut text: Vec<char> = old.as_str().unwrap_or_default().chars().collect();
    let odd = ['\0', '\n', '"', '\'', ',', '=', ':', '/', ' ', 'é', '€', '𝄞'];
    let (at, odd) = (random.usize(..=text.len()), odd[random.usize(..odd.len())]);
    match random.u8(..10) {
        0..3 => json!(number),
        3 => json!(number.to_string()),
        4 | 5 => {
            // In place of as many bytes, to get past a check of the length.
            text.splice(at..text.len().min(at + odd.len_utf8()), [odd]);
            json!(String::from_iter(text))
        }
        6 => json!(String::from_iter(&text[..at])),
        7 => json!(String::from(odd).repeat(random.usize(..300))),
        8 => json!([old, old]),
        _ => json!([null, true, false, -1, 0.5, {}, []])[random.usize(..7)].take(),
    }
}

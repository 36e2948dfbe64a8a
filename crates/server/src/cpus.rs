//! Lists of CPUs, as `taskset -c` takes them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

/// Reads a list such as `0,2-3`.
pub fn parse(text: &str) -> Result<Vec<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (first.trim().parse::<u16>().ok()?, last.trim().parse().ok()?);
        (first <= last).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let ranges =
        ranges.with_context(|| format!("{text:?} is not a list of CPUs; write it like 0,2-3"))?;
    Ok(ranges.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().map(usize::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_name_each_cpu_once() {
        assert_eq!(parse("3, 0,2-4").unwrap(), [0, 2, 3, 4]);
        for text in ["", "1-0", "a", "1,,2", "0-99999999"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

//! Sizes as people write them. Every multiple is binary: `1k`, `1KB` and `1KiB` are 1,024 bytes.

/// Reads a size such as `4096`, `4k`, `1.5G` or `1 GiB`, in any letter case.
pub fn parse(text: &str) -> Result<u64, String> {
    parse_size::Config::new().with_binary().parse_size(text).map_err(|error| {
        let cause = match error {
            parse_size::Error::PosOverflow => "is too large",
            _ => "is not a size",
        };
        format!("{text:?} {cause}; write it like 4096, 4k or 1G")
    })
}

/// Writes a size in the largest unit that it reaches, to at most two decimals.
pub fn display(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    // Rounded down, so that a disk never looks larger than it is.
    let hundredths = (u128::from(bytes) * 100) >> (power * 10);
    let number = format!("{}.{:02}", hundredths / 100, hundredths % 100);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_a_binary_multiple() {
        for text in ["1073741824", "1g", "1G", "1GB", "1GiB", "1 GiB", "1gib", "1024m", "1048576K"]
        {
            assert_eq!(parse(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(parse("1.5k"), Ok(1536));
    }

    #[test]
    fn bad_sizes_are_refused_with_an_example() {
        for text in ["", "G", "-1", "1X", "1 G iB", "one"] {
            assert!(parse(text).unwrap_err().contains("is not a size; write it like"), "{text}");
        }
        assert!(parse("16E").unwrap_err().contains("too large"));
    }

    #[test]
    fn sizes_show_in_their_largest_unit() {
        let shown = [0, 100, 1023, 4096, 1536, 10 << 30, (1 << 20) - 1, u64::MAX].map(display);
        let expected =
            ["0 B", "100 B", "1023 B", "4 KiB", "1.5 KiB", "10 GiB", "1023.99 KiB", "15.99 EiB"];
        assert_eq!(shown, expected);
    }
}

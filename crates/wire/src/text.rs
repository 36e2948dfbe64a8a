//! Text in fields of fixed width.

use std::borrow::Cow;

/// `text` followed by spaces, as ASCII fields are. What does not fit is cut off.
pub fn spaced<const N: usize>(text: &str) -> [u8; N] {
    padded(text, b' ')
}

/// `text` followed by zeros, as names are. What does not fit is cut off.
pub fn zeroed<const N: usize>(text: &str) -> [u8; N] {
    padded(text, 0)
}

/// The text of either kind of field. It comes from a peer: escape it before showing it.
pub fn read(field: &[u8]) -> Cow<'_, str> {
    let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text.trim_ascii_end())
}

fn padded<const N: usize>(text: &str, padding: u8) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(padding))
}

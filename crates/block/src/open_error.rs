//! Why a disk cannot be served.

use std::fmt::Display;
use std::io::ErrorKind;

/// Why a disk could not be opened. It displays as one line: the object, the cause and a remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot serve {object}: {cause}; {remedy}")]
pub struct OpenError {
    kind: ErrorKind,
    object: String,
    cause: String,
    remedy: String,
}

impl OpenError {
    pub(crate) fn new(
        kind: ErrorKind,
        object: impl Display,
        cause: impl Display,
        remedy: impl Display,
    ) -> Self {
        // A file's name may hold line breaks and terminal commands.
        let object = object.to_string().escape_debug().to_string();
        Self { kind, object, cause: cause.to_string(), remedy: remedy.to_string() }
    }

    /// The class of the cause. A bad size is `InvalidInput`, and a disk in use is `ResourceBusy`.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Refuses a capacity or block size that no disk can have.
pub(crate) fn check_geometry(
    object: impl Display,
    size_bytes: u64,
    block_bytes: u32,
) -> Result<(), OpenError> {
    let block = u64::from(block_bytes);
    let (cause, remedy) = if !matches!(block_bytes, 512 | 4096) {
        (format!("{block}-byte blocks are not supported"), "use 512 or 4096".to_owned())
    } else if size_bytes == 0 {
        ("its size is zero".to_owned(), format!("make it at least {block} bytes"))
    } else if !size_bytes.is_multiple_of(block) {
        let whole = u128::from(size_bytes).next_multiple_of(block.into());
        let cause = format!("{size_bytes} bytes is not a whole number of {block}-byte blocks");
        (cause, format!("make it {whole} bytes"))
    } else {
        return Ok(());
    };
    Err(OpenError::new(ErrorKind::InvalidInput, object, cause, remedy))
}

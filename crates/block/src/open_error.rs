//! Why a disk cannot be served.

use std::fmt::Display;
use std::io::ErrorKind;

use crate::Info;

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
    /// For backends of other crates.
    pub fn new(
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

/// Refuses a new size that is smaller, or that no disk can have.
pub(crate) fn check_growth(info: &Info, size_bytes: u64) -> Result<(), OpenError> {
    if size_bytes < info.size_bytes {
        let cause = format!("it has shrunk from {} to {size_bytes} bytes", info.size_bytes);
        let remedy = "reopen it to serve what is left";
        return Err(OpenError::new(ErrorKind::InvalidInput, &info.description, cause, remedy));
    }
    check_geometry(&info.description, size_bytes, info.block_bytes)
}

/// Refuses to be told any size but the present one.
pub(crate) fn keep_size(info: &Info, size_bytes: Option<u64>) -> Result<(), OpenError> {
    if size_bytes.is_some_and(|size| size != info.size_bytes) {
        let cause = "its size cannot be set";
        let remedy = "grow its storage, or replace it";
        return Err(OpenError::new(ErrorKind::Unsupported, &info.description, cause, remedy));
    }
    Ok(())
}

//! Why a change was refused.

use std::fmt::{self, Display};
use std::io;

/// A refusal, whose text names the object, the cause and a remedy.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A parameter is missing, unknown or of the wrong type.
    Malformed,
    Invalid,
    Exists,
    NotFound,
    /// The system refused a disk or a port.
    System(io::ErrorKind),
    /// A file has shrunk, and its operator has not accepted that.
    Shrunk,
    /// The change could not be made durable.
    Unsaved,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn not_found(object: impl Display) -> Self {
        Self::new(ErrorKind::NotFound, format!("there is no {object}"))
    }

    /// Says where the cause is, such as a file and line.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {self}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<longbus_target::Error> for Error {
    fn from(error: longbus_target::Error) -> Self {
        use longbus_target::Error as Core;
        let kind = match &error {
            Core::Exists(_) => ErrorKind::Exists,
            Core::NotFound(_) => ErrorKind::NotFound,
            Core::Listen { cause, .. } | Core::System { cause, .. } => {
                ErrorKind::System(cause.kind())
            }
            _ => ErrorKind::Invalid,
        };
        Self::new(kind, error)
    }
}

impl From<longbus_block::OpenError> for Error {
    fn from(error: longbus_block::OpenError) -> Self {
        Self::new(ErrorKind::System(error.kind()), error)
    }
}

//! Why a call on a pool failed.

use std::io::{self, ErrorKind};

/// Why a call on a pool failed. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The disk, which this describes, has no pool's label.
    #[error("{0:?} holds no pool")]
    NotAPool(String),
    /// A new pool would destroy what is on the disk, which this describes.
    #[error("{0:?} holds data; choose an empty disk, or have it overwritten")]
    HoldsData(String),
    /// The pool is of a format that this release does not know.
    #[error("the pool has format {0}; open it with a later release")]
    Version(u32),
    /// The pool's metadata is not what was written.
    #[error("the pool is damaged: {0}")]
    Damaged(String),
    /// No volume or snapshot has this name or identifier.
    #[error("the pool has no volume or snapshot {0:?}")]
    NotFound(String),
    /// This name or identifier is taken.
    #[error("the pool already has a volume or snapshot {0:?}")]
    Exists(String),
    /// The volume or snapshot of this name is open.
    #[error("{0:?} is in use; stop serving it first")]
    InUse(String),
    /// The request makes no sense, or passes a limit.
    #[error("{0}")]
    Invalid(String),
    /// The pool has too little free space for what this names.
    #[error("the pool has no room for {0}; delete something, or grow the pool")]
    NoSpace(String),
    /// The pool was opened for reading.
    #[error("the pool is read-only")]
    ReadOnly,
    /// The pool has been closed, or is frozen for a hand-over.
    #[error("the pool is closed, or is being handed over")]
    Closed,
    /// The disk failed an operation.
    #[error("the disk failed: {0}")]
    Disk(#[from] longbus_block::Error),
    /// The operating system refused something other than the disk's I/O.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// The class of the cause.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotAPool(_) | Self::Damaged(_) => ErrorKind::InvalidData,
            Self::HoldsData(_) | Self::Exists(_) => ErrorKind::AlreadyExists,
            Self::Version(_) => ErrorKind::Unsupported,
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::InUse(_) | Self::Closed => ErrorKind::ResourceBusy,
            Self::Invalid(_) => ErrorKind::InvalidInput,
            Self::NoSpace(_) | Self::Disk(longbus_block::Error::NoSpace) => ErrorKind::StorageFull,
            Self::ReadOnly => ErrorKind::ReadOnlyFilesystem,
            Self::Disk(_) => ErrorKind::Other,
            Self::Io(error) => error.kind(),
        }
    }

    pub(crate) fn damaged(cause: impl Into<String>) -> Self {
        Self::Damaged(cause.into())
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        Self::Invalid(cause.into())
    }
}

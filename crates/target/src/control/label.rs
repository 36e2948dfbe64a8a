//! Giving a disk the label that protection information needs.

use std::sync::Arc;

use longbus_block::{Backend, LabelError, ProtectedDisk};

use crate::{Error, Protection};

impl Protection {
    /// The line that a disk is labelled with, if it has one. A host can write the same bytes to a
    /// plain disk. This waits for the disk.
    pub fn label_of(backend: &Arc<dyn Backend>) -> Result<Option<String>, Error> {
        ProtectedDisk::label_of(backend).map_err(|error| explain(backend, error))
    }

    /// Erases a disk that is not being served, and labels it. If this is interrupted, the disk is
    /// either as it was, or has a label that no settings match. This waits for the disk.
    pub fn format_disk(self, backend: &Arc<dyn Backend>) -> Result<(), Error> {
        ProtectedDisk::format(backend, self.layout()).map_err(|error| explain(backend, error))
    }

    /// Puts the layer that stores the information on `backend`.
    pub(super) fn protect(self, backend: &Arc<dyn Backend>) -> Result<Arc<dyn Backend>, Error> {
        let disk = ProtectedDisk::new(backend.clone(), self.layout());
        Ok(Arc::new(disk.map_err(|error| explain(backend, error))?))
    }

    /// Refuses what [`protect`](Self::protect) would, and writes nothing.
    pub(super) fn check(self, backend: &Arc<dyn Backend>) -> Result<(), Error> {
        ProtectedDisk::check(backend, self.layout()).map_err(|error| explain(backend, error))
    }
}

fn explain(backend: &Arc<dyn Backend>, error: LabelError) -> Error {
    let disk = backend.info().description;
    match error {
        LabelError::Io(cause) => Error::system(&format!("use {disk}"))(cause),
        _ => Error::Invalid(format!("{disk} cannot have protection information: {error}")),
    }
}

//! A few bytes that are kept with a disk, such as its reservations.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// Far more than the reservations of every host that a namespace can have.
const MAX_RECORD_BYTES: u64 = 1 << 20;

/// A small durable value. Its methods may wait, so they are never called on an I/O thread.
pub trait Record: Debug + Send + Sync {
    /// The contents, empty if there have been none.
    fn load(&self) -> io::Result<Vec<u8>>;

    /// Atomically and durably replaces the contents by what `change` makes of them, unless that is
    /// `None`. `change` may be called again. One caller in this process updates at a time.
    fn update(&self, change: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>) -> io::Result<()>;
}

/// A record in a file of its own, which is replaced by renaming.
#[derive(Debug)]
pub struct FileRecord {
    path: PathBuf,
}

impl FileRecord {
    /// The file need not exist, but its folder must be writable.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let mut contents = Vec::new();
        match File::open(&self.path) {
            Ok(file) => file.take(MAX_RECORD_BYTES + 1).read_to_end(&mut contents)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return File::open(self.folder()).map(|_| contents);
            }
            Err(error) => return Err(error),
        };
        match contents.len() as u64 {
            0..=MAX_RECORD_BYTES => Ok(contents),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is larger than 1 MiB")),
        }
    }

    fn write(&self, contents: &[u8]) -> io::Result<()> {
        let draft = self.path.with_added_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        File::open(self.folder())?.sync_all()
    }

    fn folder(&self) -> &Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }

    fn named(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{:?}: {error}", self.path))
    }
}

impl Record for FileRecord {
    fn load(&self) -> io::Result<Vec<u8>> {
        self.read().map_err(|error| self.named(error))
    }

    fn update(&self, change: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
        let new = change(&self.load()?);
        new.map_or(Ok(()), |contents| self.write(&contents)).map_err(|error| self.named(error))
    }
}

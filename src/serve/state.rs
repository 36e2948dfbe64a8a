//! The state folder: a model that survives a kill or a power cut at any moment.
//!
//! `state.jsonl` is a header line and then one [`Record`] a line. The header states how many bytes
//! count and their checksum, so a cut-off append is told from a truncated file. A record is synced
//! before the header is rewritten, and the header lies within one sector.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use crc_fast::{CrcAlgorithm, Digest};
use serde::{Deserialize, Serialize};

use crate::config::{Key, Model, Object};

const VERSION: u32 = 1;
const NAME: &str = "state.jsonl";
const HEADER_BYTES: usize = 128;
/// The file is written afresh once it is twice its last fresh size, and this much more.
const SLACK_BYTES: u64 = 64 << 10;

/// All that a target needs to start as it was.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Saved {
    /// What is served, with the identifiers that were generated.
    pub model: Model,
    /// What the flags and the file said when they were last read.
    pub declared: Model,
    /// By the name of the disk.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub extents: BTreeMap<String, Extent>,
}

/// How much of a file has been served.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    pub path: PathBuf,
    pub size_bytes: u64,
    /// It was seen to be smaller, and nobody has accepted that.
    pub shrunk: bool,
}

/// One change, which is kept whole or not at all.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Record {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<Key>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub put: Vec<Object>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declared: Option<Model>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub extents: BTreeMap<String, Extent>,
}

impl Saved {
    fn replay(&mut self, record: Record) {
        for key in &record.remove {
            self.model.set(key, None);
            if let Key::Disk(name) = key {
                self.extents.remove(name);
            }
        }
        self.extents.extend(record.extents);
        record.put.into_iter().for_each(|object| self.model.set(&object.key(), Some(object)));
        if let Some(declared) = record.declared {
            self.declared = declared;
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Header {
    version: u32,
    #[serde(default)]
    bytes: u64,
    #[serde(default)]
    crc32c: u64,
}

/// The records that count.
#[derive(Clone)]
struct Body {
    bytes: u64,
    digest: Digest,
}

impl Body {
    fn new(records: &[u8]) -> Self {
        Self { bytes: 0, digest: Digest::new(CrcAlgorithm::Crc32Iscsi) }.and(records)
    }

    fn and(&self, records: &[u8]) -> Self {
        let mut body = self.clone();
        body.digest.update(records);
        body.bytes += records.len() as u64;
        body
    }

    fn header(&self) -> io::Result<String> {
        let header = Header { version: VERSION, bytes: self.bytes, crc32c: self.digest.finalize() };
        Ok(format!("{:1$}\n", serde_json::to_string(&header)?, HEADER_BYTES - 1))
    }
}

pub struct Store {
    /// The folder, which is locked for as long as any copy of this descriptor is open.
    folder: File,
    path: PathBuf,
    saved: Saved,
    /// `None` until this process has written the file afresh, and after a write has failed.
    open: Option<(File, Body)>,
    rewrite_at_bytes: u64,
}

impl Store {
    /// Makes the folder if need be, locks it and reads it. Nothing in it is written yet.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = || format!("cannot use the state folder {}", path.display());
        let path = &std::path::absolute(path).with_context(failed)?;
        let made = path.ancestors().take_while(|folder| !folder.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(failed)?;
        for parent in path.ancestors().skip(1).take(made) {
            File::open(parent).and_then(|parent| parent.sync_all()).with_context(failed)?;
        }
        let folder = File::open(path).with_context(failed)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("{}: it is in use by another longbus; stop that one first", failed())
            }
            locked => locked.with_context(failed)?,
        }
        Self::inherit(folder, path)
    }

    /// Reads a folder that `folder` holds the lock of.
    pub fn inherit(folder: File, path: &Path) -> Result<Self> {
        let path = path.join(NAME);
        let saved = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Saved::default(),
            read => read.map_err(Into::into).and_then(|bytes| parse(&bytes)).map_err(|error| {
                anyhow!(
                    "cannot use the state file {}: {error:#}. It was left as it is; restore a \
                     copy, or move it away to start with nothing",
                    path.display()
                )
            })?,
        };
        Ok(Self { folder, path, saved, open: None, rewrite_at_bytes: 0 })
    }

    pub fn folder(&self) -> &File {
        &self.folder
    }

    pub fn saved(&self) -> &Saved {
        &self.saved
    }

    /// What is known of a disk's file. A change is durable once the disk has been saved again.
    pub fn extent(&mut self, disk: &str) -> Option<&mut Extent> {
        self.saved.extents.get_mut(disk)
    }

    /// Returns once the record is durable.
    pub fn append(&mut self, record: Record) -> Result<()> {
        let Some((file, body)) = self.open.take().filter(|(_, b)| b.bytes < self.rewrite_at_bytes)
        else {
            let mut saved = self.saved.clone();
            saved.replay(record);
            return self.replace(saved);
        };
        let write = || -> io::Result<Body> {
            let line = line(&record)?;
            file.write_all_at(&line, HEADER_BYTES as u64 + body.bytes)?;
            file.sync_data()?;
            let body = body.and(&line);
            file.write_all_at(body.header()?.as_bytes(), 0)?;
            file.sync_data()?;
            Ok(body)
        };
        let body = write().with_context(|| self.unsaved())?;
        self.open = Some((file, body));
        self.saved.replay(record);
        Ok(())
    }

    /// Writes the file afresh, and returns once it is durable.
    pub fn replace(&mut self, saved: Saved) -> Result<()> {
        self.open = None;
        let write = || -> io::Result<(File, Body)> {
            let put = saved.model.objects().cloned().collect();
            let declared = Some(saved.declared.clone());
            let extents = saved.extents.clone();
            let line = line(&Record { put, declared, extents, ..Record::default() })?;
            let (body, new) = (Body::new(&line), self.path.with_extension("new"));
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
            file.write_all(&[body.header()?.as_bytes(), &line].concat())?;
            file.sync_all()?;
            fs::rename(&new, &self.path)?;
            self.folder.sync_all()?;
            Ok((file, body))
        };
        let (file, body) = write().with_context(|| self.unsaved())?;
        self.rewrite_at_bytes = body.bytes * 2 + SLACK_BYTES;
        (self.open, self.saved) = (Some((file, body)), saved);
        Ok(())
    }

    fn unsaved(&self) -> String {
        format!("cannot write the state file {}", self.path.display())
    }
}

fn line(record: &Record) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    Ok(line)
}

pub fn parse(bytes: &[u8]) -> Result<Saved> {
    let (header, rest) = bytes.split_at_checked(HEADER_BYTES).unwrap_or((bytes, &[]));
    let header: Header = serde_json::from_slice(header).context("its header is damaged")?;
    ensure!(
        header.version == VERSION,
        "it has format version {}, and this longbus reads only version {VERSION}",
        header.version
    );
    let split = usize::try_from(header.bytes).ok().and_then(|len| rest.split_at_checked(len));
    let (records, tail) = split.context("it is damaged: its end is missing")?;
    ensure!(
        !records.is_empty() && Body::new(records).digest.finalize() == header.crc32c,
        "it is damaged: its checksum is wrong"
    );
    // A power cut can leave zeros where an append was under way.
    ensure!(
        matches!(tail, [] | [0, ..] | [b'{'] | [b'{', b'"' | 0, ..]),
        "it is damaged: something else follows its last record"
    );
    let mut saved = Saved::default();
    for record in serde_json::Deserializer::from_slice(records).into_iter() {
        saved.replay(record.context("it holds settings that this longbus does not know")?);
    }
    Ok(saved)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Subsystem;

    fn creation(number: usize) -> Record {
        let nqn = format!("nqn.2026-12.org.example:{number}");
        let put = vec![Object::Subsystem(Subsystem { nqn, ..Subsystem::default() })];
        Record { put, ..Record::default() }
    }

    /// The file before and after a third change.
    fn around_an_append() -> (Vec<u8>, Vec<u8>) {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path()).unwrap();
        (0..2).for_each(|number| store.append(creation(number)).unwrap());
        let before = fs::read(&store.path).unwrap();
        store.append(creation(2)).unwrap();
        (before, fs::read(&store.path).unwrap())
    }

    #[test]
    fn an_append_cut_off_at_any_byte_leaves_the_earlier_changes() {
        let (before, after) = around_an_append();
        for end in before.len()..=after.len() {
            let file = [&before, &after[before.len()..end]].concat();
            assert_eq!(parse(&file).unwrap().model.subsystems().count(), 2, "cut at {end}");
        }
        assert_eq!(parse(&after).unwrap().model.subsystems().count(), 3);
    }

    #[test]
    fn every_truncation_and_every_changed_byte_is_noticed() {
        let (_, file) = around_an_append();
        for at in 0..file.len() {
            assert!(parse(&file[..at]).is_err(), "cut at {at}");
            let mut changed = file.clone();
            changed[at] ^= 1;
            assert!(parse(&changed).is_err(), "changed at {at}");
        }
    }

    #[test]
    fn version_1_stays_readable() {
        let records = include_str!("state-v1.jsonl").as_bytes();
        let saved = parse(&[Body::new(records).header().unwrap().as_bytes(), records].concat());
        let model = saved.unwrap().model;
        assert_eq!(model.objects().count(), 9);
        model.edited(&Model::default(), &Model::default()).unwrap();
    }
}

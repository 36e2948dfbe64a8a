//! The format of `state.jsonl`: a header line, and then one [`Record`] a line.
//!
//! The header states how many bytes count and their checksum, so a cut-off append is told from a
//! truncated file. A record is synced before the header is rewritten, and the header lies within
//! one sector.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result, ensure};
use crc_fast::{CrcAlgorithm, Digest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::history::{Fault, History};
use crate::model::{Key, Model, Object, Step};

const VERSION: u32 = 2;
pub const HEADER_BYTES: usize = 128;

/// All that a target needs to start as it was.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Saved {
    /// What is served, with the identifiers that were generated.
    pub model: Model,
    /// What the flags and the file said when they were last read.
    pub declared: Model,
    /// By location.
    #[serde(skip)]
    pub histories: BTreeMap<String, History>,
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
    /// `None` forgets one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub histories: BTreeMap<String, Option<History>>,
}

impl Record {
    pub fn of(steps: &[Step]) -> Self {
        let mut record = Self::default();
        for step in steps {
            match &step.new {
                Some(object) => record.put.push(object.clone()),
                None => record.remove.push(step.key.clone()),
            }
        }
        record
    }
}

impl Saved {
    pub fn replay(&mut self, record: Record) {
        record.remove.iter().for_each(|key| self.model.set(key, None));
        record.put.into_iter().for_each(|object| self.model.set(&object.key(), Some(object)));
        if let Some(declared) = record.declared {
            self.declared = declared;
        }
        for (location, history) in record.histories {
            match history {
                Some(history) => self.histories.insert(location, history),
                None => self.histories.remove(&location),
            };
        }
    }

    /// The one record that makes all of this.
    pub fn record(&self) -> Record {
        let histories = self.histories.iter().map(|(at, it)| (at.clone(), Some(it.clone())));
        Record {
            remove: Vec::new(),
            put: self.model.objects().cloned().collect(),
            declared: Some(self.declared.clone()),
            histories: histories.collect(),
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
pub struct Body {
    pub bytes: u64,
    digest: Digest,
}

impl Body {
    pub fn new(records: &[u8]) -> Self {
        Self { bytes: 0, digest: Digest::new(CrcAlgorithm::Crc32Iscsi) }.and(records)
    }

    pub fn and(&self, records: &[u8]) -> Self {
        let mut body = self.clone();
        body.digest.update(records);
        body.bytes += records.len() as u64;
        body
    }

    pub fn header(&self) -> io::Result<String> {
        let header = Header { version: VERSION, bytes: self.bytes, crc32c: self.digest.finalize() };
        Ok(format!("{:1$}\n", serde_json::to_string(&header)?, HEADER_BYTES - 1))
    }
}

pub fn line(record: &Record) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    Ok(line)
}

pub fn parse(bytes: &[u8]) -> Result<Saved> {
    let (header, rest) = bytes.split_at_checked(HEADER_BYTES).unwrap_or((bytes, &[]));
    let header: Header = serde_json::from_slice(header).context("its header is damaged")?;
    ensure!(
        (1..=VERSION).contains(&header.version),
        "it has format version {}, and this longbus reads only versions up to {VERSION}",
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
    match header.version {
        1 => migrate(records, &mut saved),
        _ => each(records, |record| saved.replay(record)),
    }
    .context("it holds settings that this longbus does not know")?;
    Ok(saved)
}

fn each<T: DeserializeOwned>(records: &[u8], mut visit: impl FnMut(T)) -> serde_json::Result<()> {
    let mut records = serde_json::Deserializer::from_slice(records).into_iter();
    records.try_for_each(|record| record.map(&mut visit))
}

/// Version 1 had no histories. It knew each file's size, by the name of its disk.
fn migrate(records: &[u8], saved: &mut Saved) -> serde_json::Result<()> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Old {
        remove: Vec<Key>,
        put: Vec<Object>,
        declared: Option<Model>,
        extents: BTreeMap<String, Extent>,
    }
    #[derive(Deserialize)]
    struct Extent {
        path: String,
        size_bytes: u64,
        shrunk: bool,
    }
    let mut known = BTreeMap::new();
    each(records, |Old { remove, put, declared, extents }| {
        for key in &remove {
            if let Key::Disk(name) = key {
                known.remove(name);
            }
        }
        known.extend(extents);
        saved.replay(Record { remove, put, declared, ..Record::default() });
    })?;
    for (name, Extent { path, size_bytes, shrunk }) in known {
        let disk = saved.model.disk(&name).ok();
        let Some(disk) = disk.filter(|it| it.storage.location().as_ref() == Some(&path)) else {
            continue;
        };
        let namespace = saved.model.namespace_of(&name);
        let history = History {
            size_bytes,
            block_bytes: disk.block_bytes,
            fault: shrunk.then_some(Fault::Shrunk),
            served_plain: disk.protection.is_none(),
            numbers: namespace.map(|it| (it.subsystem.clone(), it.nsid)).into_iter().collect(),
            ..History::default()
        };
        saved.histories.insert(path, history);
    }
    Ok(())
}

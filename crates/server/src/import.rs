//! Another target's configuration as TOML. docs/reference/import.md says what becomes of each setting.

mod address;
mod keys;
mod nvmetcli;
mod spdk;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::BufReader;
use std::path::Path;

use json_comments::StripComments;
use longbus_target::Options;
use serde_json::Value;

use self::keys::{KeyFolder, without_secrets};
use crate::config;
use crate::disk::file::File;
use crate::disk::{Disk, Storage};
use crate::error::{Error, shortened};
use crate::limits;
use crate::model::keys::refuse_secret;
use crate::model::{Key, Model, Object};
use crate::value::read_text;

/// What did not reach the model as it was. No line holds a key or a control character.
#[derive(Debug, Default)]
pub struct Report {
    /// What hosts can do without.
    pub skipped: Vec<String>,
    /// Exports, or parts of them.
    pub lost: Vec<String>,
}

impl Report {
    fn skip(&mut self, what: impl Display, why: impl Display) {
        self.skipped.push(line(what, why));
    }

    fn lose(&mut self, what: impl Display, why: impl Display) {
        self.lost.push(line(what, why));
    }

    /// Counts `what` as lost if it failed.
    fn note<T>(&mut self, what: impl Display, outcome: Result<T, Error>) -> Option<T> {
        outcome.map_err(|error| self.lose(what, error)).ok()
    }

    fn unknown(&mut self, what: impl Display, keys: &[String]) {
        if !keys.is_empty() {
            self.skip(what, format!("unknown keys ({})", keys.join(", ")));
        }
    }
}

fn clean(error: Error) -> Error {
    Error::invalid(without_secrets(&error.to_string()))
}

fn line(what: impl Display, why: impl Display) -> String {
    shortened(without_secrets(&format!("{what}: {why}"))).replace(char::is_control, " ")
}

/// What a reader makes of a file.
#[derive(Default)]
struct Imported {
    model: Model,
    /// The most data that hosts were told a command may have.
    max_transfer_bytes: u64,
}

/// Reads a file that nvmetcli or SPDK saved, or the folder of Linux's target in configfs.
pub fn read(path: &Path) -> Result<Value, Error> {
    if path.is_dir() {
        return nvmetcli::configfs::read(path);
    }
    let text = read_text(path)?;
    // SPDK allows comments.
    serde_json::from_reader(BufReader::new(limits::FILE.json(StripComments::new(text.as_bytes()))))
        .map_err(|error| {
            let name = path.display();
            Error::invalid(format!("{name} is not JSON that nvmetcli or SPDK saved: {error}"))
        })
}

/// Returns the TOML, and what it lacks. Hosts whose keys are in `saved` are left out.
pub fn convert(saved: &Value) -> Result<(String, Report), Error> {
    convert_using(saved, None)
}

/// Like [`convert`], but writes the keys in `saved` to files in `folder`, which it makes if need be.
pub fn convert_with_keys(saved: &Value, folder: &Path) -> Result<(String, Report), Error> {
    convert_using(saved, Some(&KeyFolder::new(folder)?))
}

fn convert_using(saved: &Value, keys: Option<&KeyFolder>) -> Result<(String, Report), Error> {
    let mut report = Report::default();
    let has = |all: &[Value], key| all.iter().any(|one| one.get(key).is_some());
    let Imported { mut model, max_transfer_bytes } = match saved["subsystems"].as_array() {
        Some(all) if has(all, "subsystem") => spdk::read(saved, &mut report),
        Some(all) if has(all, "nqn") || all.is_empty() => {
            nvmetcli::read(saved, keys, &mut report).map_err(clean)?
        }
        _ => {
            let cause = "it has no list of \"subsystems\" as nvmetcli and SPDK save it";
            return Err(Error::invalid(cause));
        }
    };
    take_over_files(&mut model, &mut report);
    keys::check_listeners(&model, &mut report);
    let mut toml = config::to_toml(&model)?;
    toml.extend(target_table(max_transfer_bytes, &mut report));
    refuse_secret(&toml)
        .map_err(|_| Error::invalid("it has a key in place of a name or a path; correct that"))?;
    report.note("the result", config::parse(&toml, Path::new("TOML")));
    Ok((toml, report))
}

/// Serves each file as the raw bytes that hosts have known, and for writing only once.
fn take_over_files(model: &mut Model, report: &mut Report) {
    let mut served = BTreeSet::new();
    let mut written = BTreeSet::new();
    for mut disk in model.disks().cloned().collect::<Vec<Disk>>() {
        let Some(namespace) = model.namespace_of(&disk.name) else { continue };
        let namespace = namespace.key();
        let Storage::File(File { path, read_only, raw, .. }) = &mut disk.storage else { continue };
        if !served.insert(path.clone()) && (!*read_only || written.contains(path)) {
            let why = format!("another namespace serves {path:?}; give its hosts that one");
            report.lose(&namespace, why);
            model.set(&namespace, None);
            continue;
        }
        written.extend((!*read_only).then(|| path.clone()));
        *raw = true;
        model.set(&Key::Disk(disk.name.clone()), Some(Object::Disk(disk)));
    }
}

/// A host that reconnects sends its unfinished commands again at the size that they had, so the
/// limit must not shrink.
fn target_table(wanted_bytes: u64, report: &mut Report) -> Option<String> {
    let mut options = Options::default();
    let usual = options.max_transfer_bytes;
    let mut bytes = usual;
    while u64::from(bytes) < wanted_bytes {
        options.max_transfer_bytes = bytes.saturating_mul(2);
        if options.check().is_err() {
            let why = format!("commands may have at most {} KiB here", bytes >> 10);
            report.skip("the old limit on a command's size", why);
            break;
        }
        bytes = options.max_transfer_bytes;
    }
    (bytes != usual).then(|| format!("\n[target]\nmax_transfer = \"{}M\"\n", bytes >> 20))
}

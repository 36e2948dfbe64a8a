//! The running target's own tree, which has what nvmetcli does not save.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Error;
use crate::value::read_text;

/// Each folder that holds a list, and the key under which nvmetcli saves its members' names.
const LISTS: [(&str, &str); 7] = [
    ("allowed_hosts", "nqn"),
    ("ana_groups", "grpid"),
    ("hosts", "nqn"),
    ("namespaces", "nsid"),
    ("ports", "portid"),
    ("referrals", "name"),
    ("subsystems", "nqn"),
];

/// The tree has objects within objects within its root, and no more.
const DEPTH: u8 = 3;

/// Returns the tree in the layout of nvmetcli's file, with each attribute under its file's name.
pub fn read(root: &Path) -> Result<Value, Error> {
    if !["hosts", "ports", "subsystems"].iter().all(|name| root.join(name).is_dir()) {
        return Err(Error::invalid(format!(
            "{} is a folder, but not that of Linux's target; name a saved file or \
             /sys/kernel/config/nvmet",
            root.display()
        )));
    }
    object(root, DEPTH).map(Value::Object)
}

fn object(folder: &Path, depth: u8) -> Result<Map<String, Value>, Error> {
    let mut members = Map::new();
    for (name, metadata) in entries(folder)? {
        let path = folder.join(&name);
        let value = match LISTS.iter().find(|(list, _)| *list == name) {
            // An attribute that cannot be read is an action, and holds no setting.
            _ if metadata.is_file() && metadata.permissions().mode() & 0o444 == 0 => continue,
            _ if metadata.is_file() => read_text(&path)?.trim().into(),
            _ if !metadata.is_dir() || depth == 0 => Value::Null,
            Some((_, key)) => list(&path, key, depth - 1)?,
            None => object(&path, depth - 1)?.into(),
        };
        members.insert(name, value);
    }
    Ok(members)
}

/// A link stands for the object that it is named after.
fn list(folder: &Path, key: &str, depth: u8) -> Result<Value, Error> {
    let member = |(name, metadata): (String, fs::Metadata)| {
        if !metadata.is_dir() {
            return Ok(Value::String(name));
        }
        let mut members = object(&folder.join(&name), depth)?;
        members.insert(key.to_owned(), name.into());
        Ok(Value::Object(members))
    };
    entries(folder)?.into_iter().map(member).collect()
}

fn entries(folder: &Path) -> Result<Vec<(String, fs::Metadata)>, Error> {
    let entry = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?))
    };
    let all = fs::read_dir(folder).and_then(|all| all.map(entry).collect::<io::Result<Vec<_>>>());
    let mut all = all.map_err(|error| Error::invalid(error).at(folder.display()))?;
    all.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(all)
}

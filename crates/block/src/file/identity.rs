//! What tells a file or device from another that is put at its path.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::num::NonZero;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{self, AtFlags, FileType, Statx, StatxFlags};
use serde::{Deserialize, Serialize};

use super::device::{self, Sysfs};
use super::file_system::FileSystem;
use super::uuids::generation;

// These names are stored, and are what people read.
const KIND: &str = "kind";
const INODE: &str = "inode number";
const GENERATION: &str = "inode generation";
const BIRTH: &str = "birth time";
const WWID: &str = "WWID";
const DM_UUID: &str = "device-mapper UUID";
const MD_UUID: &str = "MD UUID";
const START: &str = "first sector";
const OFFSET: &str = "loop offset";
const SERIAL: &str = "serial number";
const SIZE: &str = "size in bytes";

/// Each of these names the storage alone.
const NAMES: [&str; 6] = [WWID, DM_UUID, MD_UUID, INODE, GENERATION, BIRTH];
/// These say which part of it is served.
const PLACES: [&str; 2] = [START, OFFSET];
/// A device does not lose these. A file's facts come and go with the mount and the kernel.
const NEVER_LOST: [&str; 4] = [WWID, DM_UUID, MD_UUID, SERIAL];

/// Each fact about a device, and its attribute in sysfs. The first that has a value counts.
const ATTRIBUTES: [(&str, &str); 12] = [
    (WWID, "wwid"),
    (WWID, "device/wwid"),
    (DM_UUID, "dm/uuid"),
    (MD_UUID, "md/uuid"),
    (OFFSET, "loop/offset"),
    (SERIAL, "serial"),
    (SERIAL, "device/serial"),
    (SERIAL, "device/vpd_pg80"),
    ("card identifier", "device/cid"),
    ("model", "device/model"),
    ("device-mapper name", "dm/name"),
    ("sector size", "queue/logical_block_size"),
];

/// Facts about a file or device that last over reboots, and depend on neither its path nor the
/// machine. It is stored as a map of strings. Compare with [`differs_from`](Self::differs_from),
/// since one disk does not always show the same set of facts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Identity(BTreeMap<String, String>);

impl Identity {
    /// Why this is not the disk that `earlier` was taken from, such as "its WWID is B, and was A".
    pub fn differs_from(&self, earlier: &Self) -> Option<String> {
        let change = |fact: &str| {
            let now = self.0.get(fact);
            let was = earlier.0.get(fact)?;
            let was = was.escape_debug();
            match now {
                Some(now) if now == &earlier.0[fact] => None,
                Some(now) if fact == KIND => Some(format!("it is a {now}, and was a {was}")),
                Some(now) => Some(format!("its {fact} is {}, and was {was}", now.escape_debug())),
                None => {
                    NEVER_LOST.contains(&fact).then(|| format!("it has no {fact}, and had {was}"))
                }
            }
        };
        let decisive = [KIND].into_iter().chain(NAMES).chain(PLACES).find_map(change);
        // A disk that is known by name may grow, or be reached through another controller.
        let is_named =
            NAMES.iter().any(|&it| self.0.contains_key(it) && earlier.0.contains_key(it));
        decisive.or_else(|| earlier.0.keys().filter(|_| !is_named).find_map(|fact| change(fact)))
    }

    pub(super) fn of(file: &File, status: &Statx, size_bytes: u64) -> Self {
        let mut identity = Self(BTreeMap::new());
        if is_device(status) {
            identity.add_device(file, status);
            identity.add(SIZE, size_bytes);
        } else {
            identity.add(KIND, "file");
            identity.add_file(file, status);
        }
        identity
    }

    pub(super) fn resize(&mut self, size_bytes: u64) {
        self.0.entry(SIZE.to_owned()).and_modify(|size| *size = size_bytes.to_string());
    }

    fn add(&mut self, fact: &str, value: impl ToString) {
        self.0.entry(fact.to_owned()).or_insert_with(|| value.to_string());
    }

    fn add_file(&mut self, file: &File, status: &Statx) {
        let file_system = FileSystem::of(file);
        if file_system.keeps_inode_numbers() {
            self.add(INODE, status.stx_ino);
            if let Some(number) = NonZero::new(generation(file)) {
                self.add(GENERATION, number);
            }
        }
        let born = status.stx_btime;
        if status.stx_mask & StatxFlags::BTIME.bits() == 0 || born.tv_sec == 0 {
            return;
        }
        if file_system.keeps_local_time() {
            // Time zones differ by quarters of an hour.
            self.add(BIRTH, born.tv_sec % 900);
        } else {
            self.add(BIRTH, format_args!("{}.{:09}", born.tv_sec, born.tv_nsec));
        }
    }

    fn add_device(&mut self, file: &File, status: &Statx) {
        let sysfs = Sysfs::of(status);
        self.add(KIND, if sysfs.partition_start.is_some() { "partition" } else { "block device" });
        let facts = ATTRIBUTES.iter().map(|(fact, attribute)| (*fact, sysfs.get(attribute)));
        for (fact, value) in facts.chain([(START, sysfs.partition_start.clone())]) {
            let printable = value.into_iter().flatten().filter(|byte| matches!(byte, b' '..=b'~'));
            let text = printable.map(char::from).collect::<String>();
            // An MD array with no superblock has a UUID of zeros.
            let is_nil = fact == MD_UUID && text.trim_matches(['0', '-']).is_empty();
            if !text.trim().is_empty() && !is_nil {
                self.add(fact, text.trim());
            }
        }
        match backing_of(file, &sysfs) {
            Some((file, status)) if is_device(&status) => self.add_device(&file, &status),
            Some((file, status)) => self.add_file(&file, &status),
            None => {}
        }
    }
}

/// What lies behind a loop device, if this process can reach it.
fn backing_of(device: &File, sysfs: &Sysfs) -> Option<(File, Statx)> {
    let path = OsString::from_vec(sysfs.get("loop/backing_file")?);
    let open = |flags| File::options().read(true).custom_flags(flags).open(&path);
    let file = open(libc::O_NONBLOCK).or_else(|_| open(libc::O_PATH)).ok()?;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    let status = fs::statx(&file, "", AtFlags::EMPTY_PATH, wanted).ok()?;
    // In another mount namespace, the path may lead elsewhere.
    (device::loop_inode(device)? == status.stx_ino).then_some((file, status))
}

fn is_device(status: &Statx) -> bool {
    FileType::from_raw_mode(status.stx_mode.into()).is_block_device()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_identities_are_compared_by_the_best_facts_that_both_have() {
        let stored = |facts: &str| {
            let text = format!(r#"{{"kind": "block device", {facts}}}"#);
            serde_json::from_str::<Identity>(&text).unwrap()
        };
        let named = r#""WWID": "a", "serial number": "1", "size in bytes": "512""#;
        let nameless = r#""serial number": "1", "size in bytes": "512""#;
        for (earlier, now, expected) in [
            (named, r#""WWID": "a", "serial number": "2", "size in bytes": "1024""#, None),
            (named, r#""WWID": "b""#, Some("its WWID is b, and was a")),
            (named, nameless, Some("it has no WWID, and had a")),
            (nameless, named, None),
            (nameless, r#""serial number": "2""#, Some("its serial number is 2, and was 1")),
            (nameless, r#""size in bytes": "512""#, Some("it has no serial number, and had 1")),
            (
                nameless,
                r#""serial number": "1", "size in bytes": "1024""#,
                Some("its size in bytes is 1024, and was 512"),
            ),
            (r#""inode number": "7", "birth time": "1.0""#, r#""inode number": "7""#, None),
            (
                r#""MD UUID": "a", "first sector": "8""#,
                r#""MD UUID": "a", "first sector": "16""#,
                Some("its first sector is 16, and was 8"),
            ),
        ] {
            assert_eq!(stored(now).differs_from(&stored(earlier)).as_deref(), expected, "{now}");
        }
    }
}

//! A disk that is an image in Ceph.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use longbus_rbd::{ImageName, Options};
use serde::{Deserialize, Serialize};

use super::Error;
use super::value::{is_default, text};

/// Ceph's settings by name, with `user` and `conf` among them.
pub type CephSettings = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Rbd {
    #[serde(with = "text")]
    pub image: ImageName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ceph: CephSettings,
}

impl Rbd {
    pub fn named(text: &str) -> Result<Self, Error> {
        let image = text.parse().map_err(Error::invalid)?;
        Ok(Self { image, read_only: false, ceph: CephSettings::new() })
    }

    pub fn options(&self, block_bytes: u32) -> Options {
        let mut options = Options::default();
        (options.block_bytes, options.read_only) = (block_bytes, self.read_only);
        options.ceph.clone_from(&self.ceph);
        options
    }

    /// Takes `settings`, with the paths of the files that they name as `absolute` makes them.
    pub fn configure(
        &mut self,
        settings: CephSettings,
        absolute: impl Fn(&Path) -> Result<PathBuf, Error>,
    ) -> Result<(), Error> {
        for (name, mut value) in settings {
            // Ceph expands a variable such as $run_dir itself.
            if matches!(name.as_str(), "conf" | "keyring" | "keyfile") && !value.starts_with('$') {
                value = absolute(value.as_ref())?.to_string_lossy().into_owned();
            }
            self.ceph.insert(name, value);
        }
        Ok(())
    }
}

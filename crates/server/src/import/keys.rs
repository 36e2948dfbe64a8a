//! Keys that go from a saved file to files of their own, and never to a message.

use std::fmt::Write as _;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use longbus_auth::Key as Secret;

use super::Report;
use crate::error::Error;
use crate::model::keys::KeyFile;
use crate::model::{Key, Model};

/// The folder that `--keys-dir` names.
pub struct KeyFolder(PathBuf);

impl KeyFolder {
    pub fn new(path: &Path) -> Result<Self, Error> {
        path::absolute(path).map(Self).map_err(|error| Error::invalid(error).at("--keys-dir"))
    }

    /// The file for one kind of a host's keys. No two names share one, and none leaves the folder.
    pub fn file(&self, host: &str, extension: &str) -> KeyFile {
        let mut name = String::new();
        for byte in host.bytes() {
            match byte.is_ascii_alphanumeric() || b".:-_".contains(&byte) {
                true => name.push(byte.into()),
                false => drop(write!(name, "%{byte:02X}")),
            }
        }
        KeyFile::unnamed(self.0.join(format!("{name}.{extension}")))
    }

    /// Writes a new file, or finds that it has this key already.
    pub fn store(&self, host: &str, extension: &str, key: &Secret) -> Result<KeyFile, Error> {
        let file = self.file(host, extension);
        let path = &file.path;
        let failed = |error| Error::invalid(format!("cannot create {path:?}: {error}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
            Ok(new) => self.fill(new, key).map_err(|error| {
                let _ = fs::remove_file(path);
                failed(error)
            })?,
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failed(error));
            }
            Err(_) if file.read(Ok)? == *key => {}
            Err(_) => {
                return Err(Error::invalid(format!(
                    "{path:?} holds another key; move it away, or choose another --keys-dir"
                )));
            }
        }
        Ok(file)
    }

    fn fill(&self, mut file: File, key: &Secret) -> io::Result<()> {
        file.write_all(key.reveal().as_bytes())?;
        file.sync_all()?;
        File::open(&self.0)?.sync_all()
    }
}

/// Names the hosts that other targets admit on a plain listener, and Longbus does not.
pub fn check_listeners(model: &Model, report: &mut Report) {
    for host in model.hosts_with_keys().filter(|it| it.keys.dhchap.is_none()) {
        let listeners = model.listeners(&host.subsystem);
        let who = Key::Host(host.subsystem.clone(), host.nqn.clone());
        for plain in listeners.iter().filter(|listener| !listener.uses_tls()) {
            let what = format!("{who} on {}", plain.address);
            let why = "a host that has only a TLS key is refused without TLS; connect it over \
                       TLS, or give it a dhchap_key";
            report.lose(what, why);
        }
    }
}

/// `text`, with the secret part of each key cut out.
pub fn without_secrets(text: &str) -> String {
    let in_key = |letter: char| letter.is_ascii_alphanumeric() || "+/=:".contains(letter);
    let mut text = text.to_owned();
    // A value may have been put in lower case before it was refused.
    for prefix in ["DHHC-1:", "dhhc-1:", "NVMeTLSkey-1:", "nvmetlskey-1:"] {
        let mut parts = text.split(prefix);
        let start = parts.next().unwrap_or_default().to_owned();
        text = parts.fold(start, |clean, part| clean + "(a key)" + part.trim_start_matches(in_key));
    }
    text
}

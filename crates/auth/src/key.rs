//! Keys as text: `PREFIX:HASH:BASE64:`, where the Base64 holds the secret and its CRC-32.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use openssl::base64;
use openssl::error::ErrorStack;
use rustix::fs::{Mode, OFlags};
use zeroize::Zeroizing;

use crate::hash::Secret;
use crate::{Hash, dhchap, tls};

const DHCHAP_PREFIX: &str = "DHHC-1";
const TLS_PREFIX: &str = "NVMeTLSkey-1";
/// Several times the longest key.
const LONGEST_FILE_BYTES: u16 = 1024;
/// Any access by others, and any but reading by the group.
const LOOSE_MODE: u32 = 0o037;

/// Why a key cannot be used. Its text never quotes the key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The text is not a key, or not of the kind that is needed.
    #[error("{0}")]
    Format(&'static str),
    /// Other users have access to its file, which has this mode.
    #[error("other users have access to it (mode {0:03o}); use `chmod 600`")]
    Exposed(u32),
    /// Its file cannot be read, or OpenSSL failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A key of either kind, told apart by its prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Key {
    /// `DHHC-1:…`
    Dhchap(dhchap::Key),
    /// `NVMeTLSkey-1:…`
    Tls(tls::Key),
}

impl Key {
    /// Reads a regular file that holds one key. Only its owner may write it, and only its owner
    /// and group may read it.
    pub fn read(path: &Path) -> Result<Self, KeyError> {
        // Opening a pipe must not wait for its writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > LONGEST_FILE_BYTES.into() {
            return Err(KeyError::Format("it is not a regular file of at most 1 KiB"));
        }
        if metadata.mode() & LOOSE_MODE != 0 {
            return Err(KeyError::Exposed(metadata.mode() & 0o777));
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(2 * usize::from(LONGEST_FILE_BYTES)));
        file.take(LONGEST_FILE_BYTES.into()).read_to_end(&mut bytes)?;
        str::from_utf8(&bytes).unwrap_or_default().parse()
    }

    /// The key, if it is for DH-HMAC-CHAP.
    pub fn into_dhchap(self) -> Result<dhchap::Key, KeyError> {
        let Self::Dhchap(key) = self else {
            return Err(KeyError::Format("it is a TLS key, and a DHHC-1 key is needed"));
        };
        Ok(key)
    }

    /// The key, if it is for TLS.
    pub fn into_tls(self) -> Result<tls::Key, KeyError> {
        let Self::Tls(key) = self else {
            return Err(KeyError::Format("it is a DHHC-1 key, and an NVMeTLSkey-1 key is needed"));
        };
        Ok(key)
    }

    /// The text that every NVMe tool reads. It is the secret itself.
    pub fn reveal(&self) -> impl std::ops::Deref<Target = String> + use<> {
        let (prefix, Material { transform, bytes }) = match self {
            Self::Dhchap(key) => (DHCHAP_PREFIX, &key.0),
            Self::Tls(key) => (TLS_PREFIX, &key.0),
        };
        let checked = Zeroizing::new([bytes, &checksum(bytes)[..]].concat());
        let encoded = Zeroizing::new(base64::encode_block(&checked));
        let id = format!(":{:02}:", transform.map_or(0, |hash| hash as u8));
        Zeroizing::new([prefix, &id, &encoded, ":"].concat())
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let fields: Vec<_> = text.trim().splitn(5, ':').collect();
        match fields[..] {
            [DHCHAP_PREFIX, id, encoded, ""] => {
                Ok(Self::Dhchap(dhchap::Key(Material::decode(id, encoded)?)))
            }
            [TLS_PREFIX, id, encoded, ""] => {
                tls::Key::new(Material::decode(id, encoded)?).map(Self::Tls)
            }
            _ => Err(KeyError::Format(
                "it is not a key like DHHC-1:01:…: or NVMeTLSkey-1:01:…:, with the last colon",
            )),
        }
    }
}

/// What both kinds of key consist of.
#[derive(Clone, Eq)]
pub(crate) struct Material {
    /// Mixes a name into the bytes before they are used.
    pub transform: Option<Hash>,
    pub bytes: Secret,
}

impl Material {
    pub fn generate(hash: Hash) -> Result<Self, KeyError> {
        let bytes = hash.random().map_err(|error: ErrorStack| io::Error::other(error))?;
        Ok(Self { transform: Some(hash), bytes: bytes.into() })
    }

    fn decode(id: &str, encoded: &str) -> Result<Self, KeyError> {
        let transform = match id.as_bytes() {
            b"00" => None,
            &[b'0', digit @ b'1'..=b'3'] => Hash::from_id(digit - b'0'),
            _ => return Err(KeyError::Format("its hash field is not 00, 01, 02 or 03")),
        };
        // These are the lengths of 32, 48 and 64 bytes with a checksum.
        let decoded = [48, 72, 92].contains(&encoded.len()).then(|| base64::decode_block(encoded));
        let decoded = Zeroizing::new(decoded.and_then(Result::ok).unwrap_or_default());
        match decoded.split_last_chunk().filter(|(bytes, _)| [32, 48, 64].contains(&bytes.len())) {
            Some((bytes, sum)) if *sum == checksum(bytes) => {
                Ok(Self { transform, bytes: bytes.to_vec().into() })
            }
            Some(_) => Err(KeyError::Format("its checksum is wrong; copy it again")),
            None => Err(KeyError::Format("it is not Base64 of 32, 48 or 64 bytes and a checksum")),
        }
    }
}

impl PartialEq for Material {
    fn eq(&self, other: &Self) -> bool {
        (self.transform, self.bytes.len()) == (other.transform, other.bytes.len())
            && openssl::memcmp::eq(&self.bytes, &other.bytes)
    }
}

impl fmt::Debug for Material {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("secret")
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iso_hdlc(bytes).to_le_bytes()
}

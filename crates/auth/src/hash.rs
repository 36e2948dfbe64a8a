//! The hash functions of both protocols.

use std::fmt;
use std::str::FromStr;

use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use zeroize::Zeroizing;

/// Bytes that are wiped when dropped.
pub(crate) type Secret = Zeroizing<Vec<u8>>;

/// A hash function. Its text is `sha256`, `sha384` or `sha512`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hash {
    /// SHA-256.
    Sha256 = 1,
    /// SHA-384.
    Sha384 = 2,
    /// SHA-512, which TLS does not use.
    Sha512 = 3,
}

impl Hash {
    /// All of them, shortest first.
    pub const ALL: &[Self] = &[Self::Sha256, Self::Sha384, Self::Sha512];

    pub(crate) fn from_id(id: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&hash| hash as u8 == id)
    }

    pub(crate) fn len(self) -> u8 {
        16 + 16 * self as u8
    }

    pub(crate) fn digest(self) -> MessageDigest {
        match self {
            Self::Sha256 => MessageDigest::sha256(),
            Self::Sha384 => MessageDigest::sha384(),
            Self::Sha512 => MessageDigest::sha512(),
        }
    }

    /// The HMAC of `parts`, one after another.
    pub(crate) fn hmac(self, key: &[u8], parts: &[&[u8]]) -> Result<Secret, ErrorStack> {
        let key = PKey::hmac(key)?;
        let mut signer = Signer::new(self.digest(), &key)?;
        parts.iter().try_for_each(|part| signer.update(part))?;
        signer.sign_to_vec().map(Zeroizing::new)
    }

    /// As many random bytes as a digest has.
    pub(crate) fn random(self) -> Result<Vec<u8>, ErrorStack> {
        let mut bytes = vec![0; self.len().into()];
        openssl::rand::rand_bytes(&mut bytes).map(|()| bytes)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha{}", u32::from(self.len()) * 8)
    }
}

impl FromStr for Hash {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        by_name(Self::ALL, name)
    }
}

/// The one of `all` whose text is `name`.
pub(crate) fn by_name<T: Copy + ToString>(all: &[T], name: &str) -> Result<T, String> {
    let names: Vec<_> = all.iter().map(T::to_string).collect();
    let found = names.iter().position(|known| known == name);
    found.map(|at| all[at]).ok_or_else(|| format!("{name:?} is not one of {}", names.join(", ")))
}

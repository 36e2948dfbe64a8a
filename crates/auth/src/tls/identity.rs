//! From a configured key to the identity and the secret of a handshake.

use std::fmt;
use std::str::FromStr;

use openssl::base64;
use openssl::error::ErrorStack;
use openssl::md::Md;
use openssl::pkey::Id;
use openssl::pkey_ctx::PkeyCtx;

use crate::hash::{Secret, by_name};
use crate::key::Material;
use crate::{Hash, KeyError};

/// A configured pre-shared key. Parse one through [`crate::Key`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(pub(crate) Material);

/// How a host names its key and derives the secret. Its text is `0`, `1`, `0-legacy` or `1-legacy`.
///
/// The legacy ways are those of nvme-cli 2.13, whose HKDF labels have a little-endian length and
/// no prefixes, unlike those of RFC 8446.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Identity {
    /// `NVMe0R01 HOST SUBSYSTEM`: all that SPDK 26.05 knows.
    V0,
    /// `NVMe1R01 HOST SUBSYSTEM DIGEST`.
    #[default]
    V1,
    /// Version 0 with the legacy labels.
    V0Legacy,
    /// Version 1 with the legacy labels.
    V1Legacy,
}

/// What a handshake needs.
#[derive(Clone)]
pub(super) struct Psk {
    pub identity: String,
    pub secret: Secret,
    pub hash: Hash,
}

impl Key {
    /// A random key. SHA-256 selects AES-128-GCM, and SHA-384 selects AES-256-GCM.
    pub fn generate(hash: Hash) -> Result<Self, KeyError> {
        Self::new(Material::generate(hash)?)
    }

    pub(crate) fn new(material: Material) -> Result<Self, KeyError> {
        match (material.transform, material.bytes.len()) {
            (None | Some(Hash::Sha256), 32) | (None | Some(Hash::Sha384), 48) => Ok(Self(material)),
            _ => Err(KeyError::Format("a TLS key has 32 bytes with sha256, or 48 with sha384")),
        }
    }

    /// Returns `None` if the names are too long for this kind of identity.
    pub(super) fn derive(
        &self,
        way: Identity,
        host: &str,
        subsystem: &str,
    ) -> Result<Option<Psk>, ErrorStack> {
        let hash = if self.0.bytes.len() == 32 { Hash::Sha256 } else { Hash::Sha384 };
        let retained = match self.0.transform {
            Some(_) => way.expand(hash, &self.0.bytes, "HostNQN", host)?,
            None => Some(self.0.bytes.clone()),
        };
        let Some(retained) = retained else { return Ok(None) };
        let (id, names) = (hash as u8, format!("{host} {subsystem}"));
        let (identity, context) = if matches!(way, Identity::V0 | Identity::V0Legacy) {
            (format!("NVMe0R{id:02} {names}"), format!("NVMe0R{id:02} {names}"))
        } else {
            let digest = hash.hmac(&retained, &[names.as_bytes(), b" NVMe-over-Fabrics"])?;
            let digest = base64::encode_block(&digest);
            (format!("NVMe1R{id:02} {names} {digest}"), format!("{id:02} {digest}"))
        };
        let secret = way.expand(hash, &retained, "nvme-tls-psk", &context)?;
        Ok(secret.map(|secret| Psk { identity, secret, hash }))
    }
}

impl Identity {
    /// All of them.
    pub const ALL: &[Self] = &[Self::V0, Self::V1, Self::V0Legacy, Self::V1Legacy];

    /// HKDF-Extract with no salt, then HKDF-Expand-Label. `None` if the context is too long.
    fn expand(
        self,
        hash: Hash,
        key: &[u8],
        label: &str,
        context: &str,
    ) -> Result<Option<Secret>, ErrorStack> {
        let (label, context) = (&[b"tls13 ", label.as_bytes()].concat()[..], context.as_bytes());
        let info = match (self, u8::try_from(label.len()), u8::try_from(context.len())) {
            (Self::V0Legacy | Self::V1Legacy, ..) => [&[hash.len(), 0], label, context].concat(),
            (_, Ok(label_len), Ok(len)) => {
                [&[0, hash.len(), label_len], label, &[len], context].concat()
            }
            _ => return Ok(None),
        };
        let mut hkdf = PkeyCtx::new_id(Id::HKDF)?;
        hkdf.derive_init()?;
        hkdf.set_hkdf_md(if hash == Hash::Sha256 { Md::sha256() } else { Md::sha384() })?;
        hkdf.set_hkdf_key(key)?;
        hkdf.add_hkdf_info(&info)?;
        let mut secret = Secret::new(vec![0; hash.len().into()]);
        hkdf.derive(Some(&mut secret))?;
        Ok(Some(secret))
    }
}

/// The host and the subsystem that an identity of a retained key names.
pub(super) fn names(identity: &str) -> Option<(&str, &str)> {
    match identity.splitn(5, ' ').collect::<Vec<_>>()[..] {
        ["NVMe0R01" | "NVMe0R02", host, subsystem]
        | ["NVMe1R01" | "NVMe1R02", host, subsystem, _] => Some((host, subsystem)),
        _ => None,
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["0", "1", "0-legacy", "1-legacy"][*self as usize])
    }
}

impl FromStr for Identity {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        by_name(Self::ALL, name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys and identities are test vectors of libnvme.
    #[test]
    fn version_1_identities_are_those_of_libnvme() {
        for (key, expected) in [
            (
                "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:",
                "NVMe1R01 nqn.psk-test-host nqn.psk-test-subsys \
                 iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU=",
            ),
            (
                "NVMeTLSkey-1:02:\
                 VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:",
                "NVMe1R02 nqn.psk-test-host nqn.psk-test-subsys \
                 QhW2+Rp6RzHlNtCslyRxMnwJ11tKKhz8JCAQpQ+XUD8f9td1VeH5h53yz2wKJG1a",
            ),
        ] {
            let key = key.parse::<crate::Key>().unwrap().into_tls().unwrap();
            let (host, subsystem) = names(expected).unwrap();
            assert_eq!(
                key.derive(Identity::V1, host, subsystem).unwrap().unwrap().identity,
                expected
            );
        }
    }
}

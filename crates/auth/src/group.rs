//! Diffie-Hellman in the groups of RFC 7919.

use std::ffi::c_int;
use std::fmt;
use std::str::FromStr;

use foreign_types::ForeignType;
use openssl::bn::BigNum;
use openssl::dh::Dh;
use openssl::error::ErrorStack;
use openssl::pkey::Params;
use openssl_sys::{BIGNUM, DH};

use crate::hash::{Secret, by_name};

/// OpenSSL's number for ffdhe2048. The larger groups follow it.
const NID_FFDHE2048: c_int = 1126;

unsafe extern "C" {
    safe fn DH_new_by_nid(nid: c_int) -> *mut DH;
    fn DH_compute_key_padded(shared: *mut u8, public: *const BIGNUM, own: *mut DH) -> c_int;
}

/// A Diffie-Hellman group. Its text is `null` or like `ffdhe2048`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are those of RFC 7919")]
pub enum Group {
    /// No Diffie-Hellman. An eavesdropper can then test guesses at the key.
    Null = 0,
    Ffdhe2048 = 1,
    Ffdhe3072 = 2,
    Ffdhe4096 = 3,
    Ffdhe6144 = 4,
    Ffdhe8192 = 5,
}

/// One side's values for one exchange. Both are empty in the null group.
#[derive(Clone, Default)]
pub(crate) struct Ephemeral {
    pub public: Vec<u8>,
    pub private: Secret,
}

impl Group {
    /// All of them, smallest first.
    pub const ALL: &[Self] = &[
        Self::Null,
        Self::Ffdhe2048,
        Self::Ffdhe3072,
        Self::Ffdhe4096,
        Self::Ffdhe6144,
        Self::Ffdhe8192,
    ];

    /// The length of a public value and of the shared secret, leading zeros included.
    pub(crate) fn len(self) -> u16 {
        [0, 256, 384, 512, 768, 1024][self as usize]
    }

    fn parameters(self) -> Result<Dh<Params>, ErrorStack> {
        let raw = DH_new_by_nid(NID_FFDHE2048 + self as c_int - 1);
        if raw.is_null() {
            return Err(ErrorStack::get());
        }
        // SAFETY: OpenSSL has just made it, with parameters and no key, and nothing else owns it.
        Ok(unsafe { Dh::from_ptr(raw) })
    }

    pub(crate) fn generate(self) -> Result<Ephemeral, ErrorStack> {
        if self == Self::Null {
            return Ok(Ephemeral::default());
        }
        let pair = self.parameters()?.generate_key()?;
        let public = pair.public_key().to_vec_padded(self.len().into())?;
        Ok(Ephemeral { public, private: pair.private_key().to_vec().into() })
    }

    /// Whether `public` can be the other side's value. In these groups only 0, 1 and p − 1 would
    /// force the secret.
    pub(crate) fn admits(self, public: &[u8]) -> Result<bool, ErrorStack> {
        if self == Self::Null || public.len() != self.len().into() {
            return Ok(public.len() == self.len().into());
        }
        let (value, mut last) =
            (BigNum::from_slice(public)?, self.parameters()?.prime_p().to_owned()?);
        last.sub_word(1)?;
        Ok(value.num_bits() > 1 && value < last)
    }

    /// The shared secret, or `None` in the null group.
    pub(crate) fn agree(
        self,
        own: &Ephemeral,
        public: &[u8],
    ) -> Result<Option<Secret>, ErrorStack> {
        if self == Self::Null {
            return Ok(None);
        }
        let mut private = BigNum::new_secure()?;
        private.copy_from_slice(&own.private)?;
        let pair = self.parameters()?.set_key(BigNum::from_slice(&own.public)?, private)?;
        let (public, mut shared) =
            (BigNum::from_slice(public)?, Secret::new(vec![0; self.len().into()]));
        // SAFETY: it writes as many bytes as the prime has, which is `len`, and keeps no pointer.
        let len =
            unsafe { DH_compute_key_padded(shared.as_mut_ptr(), public.as_ptr(), pair.as_ptr()) };
        if len == self.len().into() { Ok(Some(shared)) } else { Err(ErrorStack::get()) }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.len() {
            0 => f.write_str("null"),
            bytes => write!(f, "ffdhe{}", bytes * 8),
        }
    }
}

impl FromStr for Group {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        by_name(Self::ALL, name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_has_its_size_and_refuses_values_that_force_the_secret() {
        for &group in &Group::ALL[1..] {
            let parameters = group.parameters().unwrap();
            let prime = parameters.prime_p().to_vec();
            assert_eq!(prime.len(), group.len().into());
            let ending = |start: &[u8], last: u8| [&start[..start.len() - 1], &[last]].concat();
            let zeros = vec![0; prime.len()];
            for bad in [ending(&zeros, 0), ending(&zeros, 1), ending(&prime, 0xfe), vec![2]] {
                assert!(!group.admits(&bad).unwrap(), "{group}");
            }
            assert!(group.admits(&ending(&zeros, 2)).unwrap());
        }
    }

    /// One exchange in 256 has such a secret.
    #[test]
    fn a_short_secret_keeps_its_leading_zeros() {
        let own = Ephemeral { public: vec![8], private: vec![3].into() };
        let secret = Group::Ffdhe2048.agree(&own, &[4]).unwrap().unwrap();
        assert_eq!(*secret, [&[0; 255][..], &[64]].concat());
    }
}

//! Which image to open, and how to reach its cluster.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

/// Ceph's settings that safety rests on, with the values that they are given.
pub(crate) const FIXED: [(&str, &str); 8] = [
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    ("rbd_read_from_replica_policy", "default"),
    // A write that has timed out may still land.
    ("rados_osd_op_timeout", "0"),
    ("rbd_blocklist_on_break_lock", "true"),
    // With any other value, librbd 16.2 fails to break an exclusive lock.
    ("rbd_blocklist_expire_seconds", "0"),
    // Submitting must never wait. The gate bounds what is in flight.
    ("objecter_inflight_ops", "0"),
    ("objecter_inflight_op_bytes", "0"),
];

/// A name or setting that cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// An image or snapshot, written `POOL/[NAMESPACE/]IMAGE[@SNAPSHOT]` as for the `rbd` command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageName {
    /// The pool.
    pub pool: String,
    /// The RADOS namespace in it, if any.
    pub namespace: Option<String>,
    /// The image.
    pub image: String,
    /// A snapshot of it, which is read-only.
    pub snapshot: Option<String>,
}

impl FromStr for ImageName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bad = || Invalid(format!("{text:?} is not POOL/[NAMESPACE/]IMAGE[@SNAPSHOT]"));
        let part = |part: &str| {
            let fits = (1..=255).contains(&part.len())
                && !part.contains(|c: char| c.is_control() || c == '/' || c == '@');
            fits.then(|| part.to_owned()).ok_or_else(bad)
        };
        let (path, snapshot) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (pool, rest) = path.split_once('/').ok_or_else(bad)?;
        let (namespace, image) = rest.split_once('/').map_or((None, rest), |(a, b)| (Some(a), b));
        Ok(Self {
            pool: part(pool)?,
            namespace: namespace.map(part).transpose()?,
            image: part(image)?,
            snapshot: snapshot.map(part).transpose()?,
        })
    }
}

impl Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/", self.pool)?;
        self.namespace.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
        f.write_str(&self.image)?;
        self.snapshot.iter().try_for_each(|snapshot| write!(f, "@{snapshot}"))
    }
}

/// How an image is opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// 512, the default, or 4096.
    pub block_bytes: u32,
    /// Refuse every change. A snapshot always does.
    pub read_only: bool,
    /// Ceph's settings, such as `keyring` and `mon_host`, over those of its file and environment.
    /// There are two more: `user`, without its `client.`, and `conf`, which names the file.
    pub ceph: BTreeMap<String, String>,
}

impl Default for Options {
    fn default() -> Self {
        Self { block_bytes: 512, read_only: false, ceph: BTreeMap::new() }
    }
}

impl Options {
    /// Refuses settings that are secret or unsafe. It does not need Ceph's libraries.
    pub fn check(&self) -> Result<(), Invalid> {
        for (given, value) in &self.ceph {
            // Ceph takes all these spellings.
            let name = given.split([' ', '\t', '-', '_']).filter(|word| !word.is_empty());
            let name = name.collect::<Vec<_>>().join("_");
            let fixed = FIXED.iter().find(|(fixed, to)| *fixed == name && to != value);
            let cause = match fixed {
                Some((_, to)) => format!("is always {to} for a gateway; leave it out"),
                None if name == "key" => "is a secret; give keyring or keyfile instead".to_owned(),
                None if [given, value].iter().any(|text| text.contains(char::is_control)) => {
                    "has a control character".to_owned()
                }
                None => continue,
            };
            return Err(Invalid(format!("Ceph's setting {given:?} {cause}")));
        }
        Ok(())
    }

    /// The user that was given, or else the one in `arguments`, which librados would ignore.
    pub(crate) fn user<'a>(&'a self, arguments: &'a str) -> Option<&'a str> {
        let mut words = arguments.split([' ', '\t', '=']).filter(|word| !word.is_empty());
        words.find(|word| matches!(*word, "--id" | "--user" | "--name" | "-i" | "-n"));
        let user = self.ceph.get("user").map(String::as_str).or(words.next())?;
        Some(user.strip_prefix("client.").unwrap_or(user))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Options {
        Options { ceph: [(name.into(), value.into())].into(), ..Options::default() }
    }

    #[test]
    fn names_are_those_of_the_rbd_command() {
        for good in ["p/i", "p/n/i", "p/i@s", "p/n/i.1@s 2"] {
            assert_eq!(good.parse::<ImageName>().unwrap().to_string(), good);
        }
        let name: ImageName = "p/n/i@s".parse().unwrap();
        assert_eq!((name.namespace.unwrap(), name.image), ("n".into(), "i".into()));
        for bad in ["", "i", "/i", "p/", "p//i", "p/n/m/i", "p/i@", "p/i@s@t", "p@s/i", "p/i\0"] {
            assert!(bad.parse::<ImageName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn caches_and_secrets_are_refused_in_every_spelling() {
        for name in ["rbd_cache", "rbd cache", " rbd  cache", "rbd-cache", "key", " key"] {
            let error = with(name, "hunter2").check().unwrap_err().to_string();
            assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
        }
        assert!(with("rbd_cache", "false").check().and(with("keyring", "a").check()).is_ok());
    }

    #[test]
    fn the_user_comes_from_the_options_or_else_the_arguments() {
        let none = Options::default();
        let given = with("user", "a");
        assert_eq!([none.user(""), none.user("--keyring k")], [None, None]);
        assert_eq!([none.user("-k k --id b"), none.user("--name=client.b")], [Some("b"); 2]);
        assert_eq!(given.user("--id b"), Some("a"));
    }
}

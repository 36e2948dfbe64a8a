//! Who makes a call.

use std::fmt::{self, Display};

/// What a caller may do. Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    /// Ask.
    Read,
    /// Change what is served.
    Admin,
    /// Choose a program for the server to run. Whoever can open the control socket has this.
    Owner,
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Admin => "admin",
            Self::Owner => "owner",
        })
    }
}

/// Who makes a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// For the log, such as a user and a process.
    pub name: String,
    /// What it may do.
    pub role: Role,
}

impl Caller {
    /// A caller that the log knows by `name`.
    pub fn new(name: impl Into<String>, role: Role) -> Self {
        Self { name: name.into(), role }
    }
}

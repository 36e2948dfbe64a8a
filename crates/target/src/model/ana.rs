//! Asymmetric namespace access: how good a path each listener is to each group of namespaces.

use std::collections::BTreeMap;

use longbus_wire::Status;

/// How well a listener reaches a group of namespaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnaState {
    /// Hosts should use this path.
    #[default]
    Optimized = 1,
    /// It works, but hosts should prefer an optimised one.
    NonOptimized = 2,
    /// Commands fail, and hosts try another path.
    Inaccessible = 3,
}

impl AnaState {
    /// What I/O commands get on such a path, if they cannot run.
    pub(crate) fn refusal(self) -> Option<Status> {
        (self == Self::Inaccessible).then_some(Status::PATH_INACCESSIBLE)
    }
}

/// The states of every group on one listener.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AnaStates {
    /// That of each group not named in `groups`.
    pub default: AnaState,
    /// By group identifier.
    pub groups: BTreeMap<u32, AnaState>,
}

impl AnaStates {
    /// The state of one group.
    pub(crate) fn of(&self, group: u32) -> AnaState {
        self.groups.get(&group).copied().unwrap_or(self.default)
    }
}

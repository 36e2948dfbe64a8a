//! How good a path a listener is to each ANA group.

use std::collections::BTreeMap;

use longbus_target::{AnaState, AnaStates, MAX_NAMESPACES};
use serde::{Deserialize, Serialize};

use super::value::is_default;
use super::{Error, Listener, Model, Object};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", try_from = "String")]
pub enum State {
    #[default]
    Optimized,
    NonOptimized,
    Inaccessible,
}

impl TryFrom<String> for State {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match &*name.to_ascii_lowercase() {
            "optimized" => Ok(Self::Optimized),
            "non_optimized" | "non-optimized" => Ok(Self::NonOptimized),
            "inaccessible" => Ok(Self::Inaccessible),
            _ => Err(format!("{name:?} is not one of optimized, non_optimized, inaccessible")),
        }
    }
}

impl From<State> for AnaState {
    fn from(state: State) -> Self {
        match state {
            State::Optimized => Self::Optimized,
            State::NonOptimized => Self::NonOptimized,
            State::Inaccessible => Self::Inaccessible,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ana {
    /// That of each group not named in `groups`.
    pub state: State,
    #[serde(skip_serializing_if = "is_default")]
    pub groups: BTreeMap<u32, State>,
}

impl Ana {
    pub fn of(&self, group: u32) -> State {
        self.groups.get(&group).copied().unwrap_or(self.state)
    }

    pub fn states(&self) -> AnaStates {
        let mut states = AnaStates::default();
        states.default = self.state.into();
        states.groups = self.groups.iter().map(|(&id, &state)| (id, state.into())).collect();
        states
    }
}

impl Model {
    /// Refuses states that would not be reported, and groups that cannot exist.
    pub(super) fn check_ana(&self, object: &Object) -> Result<(), Error> {
        let (nqn, groups): (_, Vec<u32>) = match object {
            Object::Listener(Listener { subsystem, ana, .. }) if !is_default(ana) => {
                self.expect_ana(subsystem)?;
                (subsystem, ana.groups.keys().copied().collect())
            }
            Object::Namespace(one) => (&one.subsystem, one.ana_group.into_iter().collect()),
            _ => return Ok(()),
        };
        let most = self.subsystem(nqn)?.max_namespaces.unwrap_or(MAX_NAMESPACES);
        match groups.iter().find(|group| !(1..=most).contains(group)) {
            Some(group) => Err(Error::invalid(format!(
                "ANA group {group} is not from 1 to {most}, the max_namespaces of {nqn:?}"
            ))),
            None => Ok(()),
        }
    }

    pub fn expect_ana(&self, nqn: &str) -> Result<(), Error> {
        match self.subsystem(nqn)?.ana_reporting {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{nqn:?} does not report ANA states; create it with ana_reporting"
            ))),
        }
    }
}

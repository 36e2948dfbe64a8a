//! How good a path a listener is to each ANA group.

use std::collections::BTreeMap;

use longbus_target::{AnaState, AnaStates};
use serde::{Deserialize, Serialize};

use crate::value::is_default;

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

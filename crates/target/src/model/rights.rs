//! What a controller may do with the namespaces of its subsystem.

use std::sync::Arc;

use longbus_wire::Status;

use super::subsystem::State;
use super::{AnaState, Controller, Gate, Namespace};

/// What a command needs to be allowed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Need {
    /// Only that the namespace is there.
    #[default]
    Presence,
    /// That the path to it works, whoever has reserved it.
    Path,
    Read,
    Write,
}

/// For each [`Need`], the status of a command that is not allowed.
#[derive(Clone, Copy)]
pub(crate) struct Rights([Result<(), Status>; 4]);

impl Rights {
    /// Enough only for a flush of all namespaces.
    pub const PRESENCE: Self = {
        const NO: Result<(), Status> = Err(Status::INVALID_NAMESPACE);
        Self([Ok(()), NO, NO, NO])
    };

    #[inline]
    pub fn check(&self, need: Need) -> Result<(), Status> {
        self.0[need as usize]
    }
}

impl Controller {
    /// A namespace, if the host sees it.
    pub(crate) fn namespace(&self, nsid: u32) -> Option<Arc<Namespace>> {
        self.subsystem.namespace(nsid).filter(|found| found.is_visible_to(&self.host_nqn))
    }

    /// The first `most` namespaces that the host sees above `nsid`.
    pub(crate) fn namespaces_above(&self, nsid: u32, most: usize) -> Vec<Arc<Namespace>> {
        let state = self.subsystem.state();
        let above = state.namespaces.range(nsid.saturating_add(1)..).map(|(_, one)| one);
        above.filter(|one| one.is_visible_to(&self.host_nqn)).take(most).cloned().collect()
    }

    /// Whether the host sees a namespace whose commands are not held.
    pub(crate) fn has_other_work(&self) -> bool {
        let state = self.subsystem.state();
        let mut all = state.namespaces.values();
        all.any(|one| one.gate() == Gate::Open && one.is_visible_to(&self.host_nqn))
    }

    /// The state of a group on this controller's listener, as hosts are told it. They should turn
    /// to another server for a disk that is absent, but must not lose the rest of its group.
    pub(crate) fn ana_state(&self, group: u32) -> AnaState {
        let enforced = self.enforced_ana_state(group);
        let state = self.subsystem.state();
        if enforced == AnaState::Inaccessible || unreachable(&state, group).next().is_none() {
            return enforced;
        }
        match state.namespaces.values().any(|one| one.ana_group == group && !one.is_absent()) {
            true => AnaState::NonOptimized,
            false => AnaState::Inaccessible,
        }
    }

    /// The state that commands are judged by. Those for a disk that is absent wait instead.
    fn enforced_ana_state(&self, group: u32) -> AnaState {
        let state = self.subsystem.state();
        let is_absent = |nsid| state.namespaces.get(&nsid).is_some_and(|one| one.is_absent());
        if !unreachable(&state, group).all(is_absent) {
            return AnaState::Inaccessible;
        }
        state.listeners.get(&self.port.address).map(|states| states.of(group)).unwrap_or_default()
    }

    /// Fails if this controller's listener does not reach the namespace.
    pub(crate) fn path_to(&self, namespace: &Namespace) -> Result<(), Status> {
        let reports = self.subsystem.ana_reporting;
        let state = reports.then(|| self.enforced_ana_state(namespace.ana_group));
        state.and_then(AnaState::refusal).map_or(Ok(()), Err)
    }

    /// Whether the host may mean an earlier namespace by this one's number.
    pub(crate) fn may_mistake(&self, namespace: &Namespace) -> bool {
        self.state().known_as.get(&namespace.nsid).is_some_and(|&uuid| uuid != namespace.uuid)
    }

    /// Notes that the host has been told what a number means now.
    pub(crate) fn has_identified(&self, namespace: &Namespace) {
        // The entry stays, as this namespace may have been removed meanwhile.
        self.state().known_as.entry(namespace.nsid).and_modify(|uuid| *uuid = namespace.uuid);
    }

    pub(crate) fn rights(&self, namespace: &Arc<Namespace>) -> Rights {
        let now = self.namespace(namespace.nsid);
        if !now.is_some_and(|now| Arc::ptr_eq(&now.lineage, &namespace.lineage)) {
            return Rights([Err(Status::INVALID_NAMESPACE); 4]);
        }
        let path = self.path_to(namespace);
        let policy = namespace.policy();
        let both = || policy.coming.iter().chain([&policy.reservations]);
        let unless_reserved =
            |may: bool| path.and(may.then_some(()).ok_or(Status::RESERVATION_CONFLICT));
        let read = both().all(|reservations| reservations.may_read(self.host()));
        let write = both().all(|reservations| reservations.may_write(self.host()));
        Rights([Ok(()), path, unless_reserved(read), unless_reserved(write)])
    }
}

/// The namespaces of a group whose storage is absent or cannot be reached.
fn unreachable(state: &State, group: u32) -> impl Iterator<Item = u32> {
    state.unreachable.range((group, 0)..=(group, u32::MAX)).map(|&(_, nsid)| nsid)
}

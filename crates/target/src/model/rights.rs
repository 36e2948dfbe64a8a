//! What a controller may do with the namespaces of its subsystem.

use std::sync::Arc;

use longbus_wire::Status;

use super::{AnaState, Controller, Namespace};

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

    /// The state of a group on this controller's listener.
    pub(crate) fn ana_state(&self, group: u32) -> AnaState {
        let state = self.subsystem.state();
        if state.unreachable.iter().any(|&(of, _)| of == group) {
            return AnaState::Inaccessible;
        }
        state.listeners.get(&self.port.address).map(|states| states.of(group)).unwrap_or_default()
    }

    /// Fails if this controller's listener does not reach the namespace.
    pub(crate) fn path_to(&self, namespace: &Namespace) -> Result<(), Status> {
        let state = self.subsystem.ana_reporting.then(|| self.ana_state(namespace.ana_group));
        state.and_then(AnaState::refusal).map_or(Ok(()), Err)
    }

    pub(crate) fn rights(&self, namespace: &Arc<Namespace>) -> Rights {
        if !self.namespace(namespace.nsid).is_some_and(|now| Arc::ptr_eq(&now, namespace)) {
            return Rights([Err(Status::INVALID_NAMESPACE); 4]);
        }
        let (path, policy) = (self.path_to(namespace), namespace.policy());
        let both = || policy.coming.iter().chain([&policy.reservations]);
        let unless_reserved =
            |may: bool| path.and(may.then_some(()).ok_or(Status::RESERVATION_CONFLICT));
        let read = both().all(|reservations| reservations.may_read(self.host()));
        let write = both().all(|reservations| reservations.may_write(self.host()));
        Rights([Ok(()), path, unless_reserved(read), unless_reserved(write)])
    }
}

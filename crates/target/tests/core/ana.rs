//! Paths and their states, ranges of controller identifiers, and hidden namespaces.

use longbus_conformance::{Data, HOST_NQN, Host, Identity, Model, NQN, Queue, Rig, blocks, flush};
use longbus_target::{AnaState, AnaStates, NamespaceOptions};
use longbus_wire::feature::{self, fid, notice};
use longbus_wire::identify::{Controller, Namespace, cns};
use longbus_wire::log::{GetLogPage, lid};
use longbus_wire::opcode::nvm;
use longbus_wire::{Address, Command, Status};
use serde_json::Value;

use crate::{await_event, on, replace_namespace, rig, subsystem};

const ANA_EVENT: u64 = 0x0c_03_02;

/// Namespace 1 is in group 1, and namespaces 2 and 3 are in group 7.
fn reporting() -> Rig {
    let (mut rig, mut options) = (rig(), NamespaceOptions::default());
    subsystem(&mut rig, |it| (it.ana_reporting, it.max_namespaces) = (true, Some(8)));
    options.ana_group = Some(7);
    for _ in 0..2 {
        rig.target.add_namespace(NQN, Model::new(512), &options).unwrap();
    }
    rig
}

fn states(default: AnaState, groups: &[(u32, AnaState)]) -> AnaStates {
    let mut states = AnaStates::default();
    (states.default, states.groups) = (default, groups.iter().copied().collect());
    states
}

fn set(rig: &mut Rig, at: &Address, new: AnaStates) -> Result<(), longbus_target::Error> {
    let at = at.clone();
    rig.control(move |target| target.set_ana_states(NQN, &at, &new))
}

/// The log's change count, and the state of its two groups.
fn logged(rig: &mut Rig, admin: Queue) -> (u32, [u32; 2]) {
    let words: [u32; 23] = rig.log(admin, lid::ANA, 0);
    (words[0], [words[8], words[17]])
}

fn listening(rig: &mut Rig, notices: u32, identity: Identity) -> Host {
    let host = rig.host_as(identity);
    rig.result(host.admin, feature::set(fid::ASYNC_EVENTS, notices));
    host
}

#[test]
fn identify_and_the_log_describe_the_groups() {
    let mut rig = reporting();
    let admin = rig.host().admin;
    let id: Controller = rig.identify(admin, cns::CONTROLLER, 0);
    assert_eq!((id.cmic, id.anacap, id.oaes.get() >> 11 & 1), (0b1011, 0x07, 1));
    assert_eq!([id.anagrpmax, id.nanagrpid, id.mnan].map(|it| it.get()), [8; 3]);
    assert_eq!(rig.identify::<Namespace>(admin, cns::NAMESPACE, 3).anagrpid.get(), 7);

    let words: [u32; 23] = rig.log(admin, lid::ANA, 0);
    let group = |id, count| [id, count, words[0], 0, 1, 0, 0, 0];
    let expected = [&[words[0], 0, 2, 0][..], &group(1, 1), &[1], &group(7, 2), &[2, 3]];
    assert_eq!(words[..], expected.concat());
    let mut groups_only = GetLogPage::new(lid::ANA, 16, 64).command(0);
    groups_only.cdw10 |= 1 << 8;
    let bytes = rig.call(admin, groups_only, Data::In(64)).ok().data;
    assert_eq!([bytes[0], bytes[4], bytes[32], bytes[36]], [1, 0, 7, 0]);
    let end = GetLogPage::new(lid::ANA, 16 + 8 * 36 - 4, 4).command(0);
    assert_eq!(rig.call(admin, end, Data::In(4)).ok().data, [0; 4]);
}

#[test]
fn without_reporting_there_are_no_states() {
    let mut rig = rig();
    let (admin, at) = (rig.host().admin, rig.address.clone());
    assert_eq!(rig.identify::<Controller>(admin, cns::CONTROLLER, 0).cmic, 0b11);
    assert_eq!(rig.identify::<Namespace>(admin, cns::NAMESPACE, 1).anagrpid.get(), 0);
    let enable = feature::set(fid::ASYNC_EVENTS, notice::ANA_CHANGED);
    assert_eq!(rig.status(admin, enable), Status::INVALID_FIELD);
    assert!(set(&mut rig, &at, states(AnaState::Inaccessible, &[])).is_err());
}

#[test]
fn a_state_holds_for_its_listener_and_group_and_is_announced() {
    let mut rig = reporting();
    let (first, far) =
        (rig.address.clone(), listening(&mut rig, notice::ANA_CHANGED, Identity::default()));
    rig.address = rig.target.listen(&"tcp://127.0.0.1:0".parse().unwrap(), &Value::Null).unwrap();
    let (second, standby) = (rig.address.clone(), states(AnaState::NonOptimized, &[]));
    rig.target.add_listener_with(NQN, &second, &standby).unwrap();
    let near = listening(&mut rig, notice::ANA_CHANGED, Identity::default());
    let (before, initial) = logged(&mut rig, near.admin);
    assert_eq!(initial, [2, 2]);
    rig.result(near.io, on(2, flush()));

    let (event, quiet) = (await_event(&mut rig, near.admin), await_event(&mut rig, far.admin));
    set(&mut rig, &second, states(AnaState::Optimized, &[(7, AnaState::Inaccessible)])).unwrap();
    assert_eq!(rig.wait(event).ok().result(), ANA_EVENT);
    assert_eq!(logged(&mut rig, near.admin), (before + 1, [1, 3]));
    assert_eq!((logged(&mut rig, far.admin).1, rig.is_answered(quiet)), ([1, 1], false));
    let refused = rig.call(near.io, on(2, blocks(nvm::READ, 0, 512)), Data::In(512));
    assert_eq!(refused.completion.status_field(), 0x302 << 1, "a retry must be allowed");
    let report = Command::new(nvm::RESERVATION_REPORT, 2);
    assert_eq!(rig.call(near.io, report, Data::In(4)).status(), Status::PATH_INACCESSIBLE);
    let persistence = on(2, feature::get(fid::RESERVATION_PERSISTENCE));
    assert_eq!(rig.status(near.admin, persistence), Status::PATH_INACCESSIBLE);
    assert_eq!(rig.identify::<Namespace>(near.admin, cns::NAMESPACE, 2).nuse.get(), 0);
    rig.result(near.io, flush());
    rig.result(far.io, on(2, flush()));

    set(&mut rig, &second, standby).unwrap();
    rig.result(near.io, on(2, flush()));
    assert!(
        set(&mut rig, &first, states(AnaState::Optimized, &[(9, AnaState::Optimized)])).is_err()
    );
}

#[test]
fn a_path_is_inaccessible_only_once_its_writes_have_landed() {
    let mut rig = reporting();
    let (host, at) = (rig.host(), rig.address.clone());
    rig.disk.set(|it| it.stall = true);
    let write = rig.start_write(host.io, 0, &[1; 512]);
    rig.until(|rig| rig.disk.stalled() == 1);
    let down = states(AnaState::Inaccessible, &[]);
    let call = rig.start(move |target| target.set_ana_states(NQN, &at, &down));
    rig.until(|rig| rig.status(host.io, on(2, flush())) == Status::PATH_INACCESSIBLE);
    rig.settle();
    assert!(!call.is_finished());
    rig.disk.resume();
    rig.join(call).unwrap();
    rig.wait(write).ok();
}

#[test]
fn storage_that_cannot_be_reached_takes_its_group_down() {
    let mut rig = reporting();
    let host = listening(&mut rig, notice::ANA_CHANGED, Identity::default());
    for (reachable, state, status) in
        [(false, 3, Status::PATH_INACCESSIBLE), (true, 1, Status::SUCCESS)]
    {
        let event = await_event(&mut rig, host.admin);
        rig.control(move |target| target.set_reachable(NQN, 3, reachable)).unwrap();
        assert_eq!(rig.wait(event).ok().result(), ANA_EVENT);
        assert_eq!(logged(&mut rig, host.admin).1, [1, state]);
        assert_eq!(rig.status(host.io, on(2, flush())), status);
    }
}

#[test]
fn controllers_take_their_identifiers_from_the_range() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.controller_ids = Some(100..=101));
    let hosts = [rig.host(), rig.host()];
    assert_eq!(hosts.map(|host| host.identity.data.cntlid.get()), [100, 101]);
    assert_eq!(rig.connect(Identity::default()).1.status(), Status::CONNECT_CONTROLLER_BUSY);
    rig.hang_up(hosts[0].admin);
    rig.until(|rig| rig.target.subsystem_status(NQN).unwrap().controllers.len() == 1);
    assert_eq!(rig.host().identity.data.cntlid.get(), 100);
}

#[test]
fn servers_of_a_multipath_subsystem_do_not_all_start_at_one_identifier() {
    let first = || reporting().host().identity.data.cntlid.get();
    assert!([first(), first(), first()] != [first(); 3]);
}

#[test]
fn a_hidden_namespace_exists_only_for_its_hosts() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.ana_reporting = true);
    replace_namespace(&mut rig, |it| it.hosts = Some([format!("{HOST_NQN}1")].into()));
    let [first, second] =
        [1, 2].map(|it| listening(&mut rig, notice::NAMESPACES_CHANGED, Identity::numbered(it)));
    let sees = |rig: &mut Rig, host: Host, expected: bool| {
        let seen = [
            rig.identify::<[u32; 1]>(host.admin, cns::ACTIVE_NAMESPACES, 0) == [1],
            rig.identify::<Namespace>(host.admin, cns::NAMESPACE, 1) != Namespace::default(),
            rig.log::<[u32; 4]>(host.admin, lid::ANA, 0)[2] == 1,
            rig.status(host.io, flush()) != Status::INVALID_NAMESPACE,
        ];
        assert_eq!(seen, [expected; 4]);
    };
    sees(&mut rig, second, false);
    let quiet = await_event(&mut rig, first.admin);
    for visible in [true, false] {
        let event = await_event(&mut rig, second.admin);
        let hosts = (1..=1 + u8::from(visible)).map(|it| format!("{HOST_NQN}{it}")).collect();
        rig.control(move |target| target.set_namespace_hosts(NQN, 1, &hosts)).unwrap();
        rig.wait(event).ok();
        assert_eq!(rig.log::<[u32; 2]>(second.admin, lid::CHANGED_NAMESPACES, 0), [1, 0]);
        sees(&mut rig, second, visible);
    }
    sees(&mut rig, first, true);
    assert!(!rig.is_answered(quiet));
}

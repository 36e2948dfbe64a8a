//! Identify, and the effect of what it states.

use std::sync::Arc;

use longbus_block::{Backend, MemoryDisk};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, HOST_NQN, Identity, Model, NQN, Rig, blocks};
use longbus_target::{NamespaceOptions, SubsystemOptions};
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::identify::{self, Controller, IndependentNamespace, Namespace, cns, nidt};
use longbus_wire::opcode::nvm;
use longbus_wire::{Status, text};
use uuid::Uuid;

use crate::{add_disk, rig};

fn descriptor(list: &[u8], kind: u8) -> &[u8] {
    let (own, rest) = list[4..].split_at(list[1].into());
    if list[0] == kind { own } else { descriptor(rest, kind) }
}

#[test]
fn a_namespace_has_identifiers_that_agree_whether_or_not_they_were_given() {
    let mut rig = rig();
    let mut given = NamespaceOptions::default();
    (given.nsid, given.uuid, given.nguid) = (Some(7), Some(Uuid::from_u128(1)), Some([2; 16]));
    rig.target.add_namespace(NQN, Model::new(512), &given).unwrap();
    let (admin, own) = (rig.host().admin, rig.disk.info().uuid.into_bytes());
    assert_ne!(own, [0; 16]);
    for (nsid, uuid, nguid) in [(1, own, own), (7, 1_u128.to_be_bytes(), [2; 16])] {
        let list: [u8; 4096] = rig.identify(admin, cns::DESCRIPTORS, nsid);
        assert_eq!(descriptor(&list, nidt::UUID), uuid);
        assert_eq!(descriptor(&list, nidt::NGUID), nguid);
        assert_eq!(rig.identify::<Namespace>(admin, cns::NAMESPACE, nsid).nguid, nguid);
    }
    for (above, expected) in [(0, [1, 7, 0]), (1, [7, 0, 0]), (7, [0; 3])] {
        assert_eq!(rig.identify::<[u32; 3]>(admin, cns::ACTIVE_NAMESPACES, above), expected);
    }
}

#[test]
fn a_namespace_states_its_size_blocks_and_cache() {
    let mut rig = rig();
    add_disk(&rig, Arc::new(MemoryDisk::new(1 << 30, 4096).unwrap()));
    let admin = rig.host().admin;
    for (nsid, blocks, lbads, cached) in [(1, 2048, 9, true), (2, 1 << 18, 12, false)] {
        let id: Namespace = rig.identify(admin, cns::NAMESPACE, nsid);
        assert_eq!((id.nsze.get(), id.format().lbads, id.nsattr), (blocks, lbads, 0));
        let id: IndependentNamespace = rig.identify(admin, cns::INDEPENDENT_NAMESPACE, nsid);
        assert_eq!((id.nsfeat & 1 << 5 == 0, id.nstat), (cached, 1));
    }
    assert_eq!(rig.identify::<Controller>(admin, cns::CONTROLLER, 0).vwc, 0b111);
    assert_eq!(rig.identify::<Namespace>(admin, cns::NAMESPACE, 3), Namespace::default());
}

#[test]
fn bad_requests_are_refused() {
    let mut rig = rig();
    let admin = rig.host().admin;
    let beyond = rig.identify::<Controller>(admin, cns::CONTROLLER, 0).nn.get() + 1;
    for (structure, nsid, len, expected) in [
        (cns::NAMESPACE, 0, 4096, Status::INVALID_NAMESPACE),
        (cns::NAMESPACE, beyond, 4096, Status::INVALID_NAMESPACE),
        (cns::ACTIVE_NAMESPACES, u32::MAX, 4096, Status::INVALID_NAMESPACE),
        (0x7e, 0, 4096, Status::INVALID_FIELD),
        (cns::CONTROLLER, 0, 512, Status::DATA_SGL_LENGTH_INVALID),
    ] {
        let reply = rig.call(admin, identify::command(structure, nsid), Data::In(len));
        assert_eq!(reply.status(), expected, "structure {structure} of {nsid}");
    }
}

#[test]
fn a_controller_names_its_subsystem() {
    let (mut rig, mut options) = (rig(), SubsystemOptions::default());
    (options.serial, options.model) = (Some("S1".into()), Some("M1".into()));
    options.allow_any_host = true;
    let named = "nqn.2026-12.org.example:named";
    rig.target.add_subsystem(named, &options).unwrap();
    rig.target.add_listener(named, &rig.address).unwrap();
    let [plain, own, discovery] = [NQN, named, DISCOVERY_NQN].map(|nqn| {
        let mut identity = Identity::new(nqn, HOST_NQN);
        let admin = rig.controller(&mut identity);
        let id: Controller = rig.identify(admin, cns::CONTROLLER, 0);
        assert_eq!((&*text::read(&id.subnqn), id.cntlid), (nqn, identity.data.cntlid));
        id
    });
    assert_eq!([text::read(&own.sn), text::read(&own.mn)], ["S1", "M1"]);
    assert!(text::read(&plain.sn).len() == 20 && plain.sn != discovery.sn);
    assert_eq!((plain.cntrltype, discovery.cntrltype, plain.oncs.get()), (1, 2, 0x1bd));
}

#[test]
fn the_stated_transfer_limit_is_the_real_one() {
    for limit in [8 << 10, 512 << 10] {
        let mut rig = Rig::with(Tcp::default(), |it| it.max_transfer_bytes = limit);
        let host = rig.host();
        let most = 4096_usize << rig.identify::<Controller>(host.admin, cns::CONTROLLER, 0).mdts;
        assert_eq!(rig.read(host.io, 0, most).len(), limit as usize);
        let over = blocks(nvm::READ, 0, most + 512);
        assert_eq!(rig.call(host.io, over, Data::In(most + 512)).status(), Status::INVALID_FIELD);
    }
}

//! Identify, and the effect of what it states.

use std::io;
use std::sync::Arc;

use longbus_block::{Backend, Channel, Info, Io, MemoryDisk, NullDisk};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Data, HOST_NQN, Identity, Model, NQN, Rig, blocks, deallocate, noise};
use longbus_target::{NamespaceOptions, SubsystemOptions};
use longbus_wire::fabrics::DISCOVERY_NQN;
use longbus_wire::identify::{self, Controller, IndependentNamespace, Namespace, cns, nidt};
use longbus_wire::log::{Firmware, lid};
use longbus_wire::opcode::nvm;
use longbus_wire::{Command, Status, text};
use uuid::Uuid;

use crate::{add_disk, on, rig, subsystem};

/// A disk that describes itself as it is told to.
#[derive(Debug)]
struct Described(Arc<Model>, Info);

impl Backend for Described {
    fn info(&self) -> Info {
        self.1.clone()
    }

    fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
        self.0.clone().open(io)
    }
}

/// The 16-bit fields at these offsets of Identify Namespace, for a disk of 512-byte blocks.
fn fields<const N: usize>(offsets: [usize; N], change: impl FnOnce(&mut Info)) -> [u16; N] {
    let mut rig = rig();
    let disk = Model::new(1 << 20);
    let mut info = disk.info();
    change(&mut info);
    let nsid = add_disk(&rig, Arc::new(Described(disk, info)));
    let admin = rig.host().admin;
    let id: [u8; 4096] = rig.identify(admin, cns::NAMESPACE, nsid);
    assert_eq!(id[24], 0b1_0010, "NSFEAT says that atomic units and preferred sizes are valid");
    offsets.map(|at| u16::from_le_bytes([id[at], id[at + 1]]))
}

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
    for limit in [8 << 10, 512 << 10, 2 << 20] {
        let mut rig = Rig::with(Tcp::default(), |it| it.max_transfer_bytes = limit);
        rig.control(|target| target.remove_namespace(NQN, 1)).unwrap();
        add_disk(&rig, Model::new(8 << 20));
        let host = rig.host();
        let most = 4096_usize << rig.identify::<Controller>(host.admin, cns::CONTROLLER, 0).mdts;
        let bytes = noise(1, most);
        rig.write(host.io, 0, &bytes);
        assert!(most == limit as usize && rig.read(host.io, 0, most) == bytes);
        let over = blocks(nvm::READ, 0, most + 512);
        assert_eq!(rig.call(host.io, over, Data::In(most + 512)).status(), Status::INVALID_FIELD);
    }
}

#[test]
fn a_controller_gives_the_vendor_and_firmware_that_it_was_told_to() {
    let mut rig = rig();
    subsystem(&mut rig, |it| {
        it.firmware = Some("6.12.1".into());
        it.ieee_oui = Some(0x5c_d2e4);
        it.vendor_id = Some(0x1234);
        it.subsystem_vendor_id = Some(0x5678);
    });
    let admin = rig.host().admin;
    let id: [u8; 76] = rig.identify(admin, cns::CONTROLLER, 0);
    assert_eq!(id[..4], [0x34, 0x12, 0x78, 0x56]);
    assert_eq!(id[64..72], *b"6.12.1  ");
    assert_eq!(id[73..], [0xe4, 0xd2, 0x5c]);
    assert_eq!(rig.log::<Firmware>(admin, lid::FIRMWARE, 0).frs1, *b"6.12.1  ");
}

#[test]
fn settings_that_identify_cannot_hold_are_refused() {
    let refusal = |change: fn(&mut SubsystemOptions)| {
        let mut options = SubsystemOptions::default();
        change(&mut options);
        options.check().unwrap_err().to_string()
    };
    assert!(refusal(|it| it.firmware = Some("123456789".into())).contains("up to 8"));
    assert!(refusal(|it| it.ieee_oui = Some(1 << 24)).contains("24 bits"));
    assert!(refusal(|it| it.max_io_queues = Some(0)).contains("at least 1"));
}

#[test]
fn a_discovery_controller_does_not_invite_hosts_to_register() {
    const DISCOVERY_INFORMATION_MANAGEMENT: u8 = 0x21;
    let mut rig = rig();
    let admin = rig.controller(&mut Identity::new(DISCOVERY_NQN, HOST_NQN));
    let register = Command::new(DISCOVERY_INFORMATION_MANAGEMENT, 0);
    assert_eq!(rig.status(admin, register), Status::INVALID_OPCODE);
    assert_eq!(rig.identify::<[u8; 4096]>(admin, cns::CONTROLLER, 0)[1806], 0);
}

#[test]
fn the_number_of_namespaces_is_stated_without_ana_too() {
    let mut rig = rig();
    subsystem(&mut rig, |it| it.max_namespaces = Some(32));
    let admin = rig.host().admin;
    let id: Controller = rig.identify(admin, cns::CONTROLLER, 0);
    assert_eq!((id.cmic & 8, id.nn.get(), id.mnan.get()), (0, 32, 32));
}

#[test]
fn the_largest_ana_log_fits_in_one_transfer() {
    let mut rig = Rig::with(Tcp::default(), |it| it.max_transfer_bytes = 8 << 10);
    subsystem(&mut rig, |it| it.ana_reporting = true);
    let admin = rig.host().admin;
    let id: Controller = rig.identify(admin, cns::CONTROLLER, 0);
    assert!(16 + 32 * id.nanagrpid.get() + 4 * id.mnan.get() <= 8 << 10);
    assert_eq!([id.nn, id.anagrpmax, id.mnan].map(|it| it.get()), [4096, 4096, 227]);
    let add = || rig.target.add_namespace(NQN, Model::new(512), &NamespaceOptions::default());
    assert!((2..=227).all(|_| add().is_ok()));
    assert!(add().unwrap_err().to_string().contains("ANA log"));
}

#[test]
fn a_namespace_passes_on_the_sizes_that_its_storage_prefers() {
    // NPWG, NPWA, NPDG, NPDA and NOWS.
    let offsets = [64, 66, 68, 70, 72];
    assert_eq!(fields(offsets, |_| {}), [0; 5]);
    assert_eq!(fields(offsets, |it| it.physical_block_bytes = 4096), [7, 7, 0, 0, 0]);
    let striped = |it: &mut Info| {
        it.minimum_io_bytes = 16 << 10;
        it.optimal_io_bytes = 1 << 20;
        it.discard_granularity_bytes = 64 << 10;
    };
    assert_eq!(fields(offsets, striped), [31, 31, 127, 127, 2047]);
    assert_eq!(fields([68], |it| it.discard_granularity_bytes = 1 << 30), [u16::MAX]);
}

#[test]
fn a_namespace_promises_only_the_atomicity_that_it_has() {
    // NAWUN, NAWUPF, NACWU, NABSN, NABO and NABSPF.
    let units = |physical_bytes, change: fn(&mut Info)| {
        fields([34, 36, 38, 40, 42, 44], |it| {
            it.physical_block_bytes = physical_bytes;
            change(it);
        })
    };
    assert_eq!(units(512, |it| it.minimum_io_bytes = 4096), [0, 0, 3, 0, 0, 0]);
    assert_eq!(units(4096, |_| {}), [7, 7, 3, 7, 0, 7]);
    assert_eq!(units(16_384, |_| {}), [7, 7, 3, 7, 0, 7]);
    assert_eq!(units(4096, |it| it.atomic_blocks = true), [0, 0, 3, 0, 0, 0]);
    let striped = units(4096, |it| it.compare_and_write_boundary_bytes = Some(64 << 10));
    assert_eq!(striped, [0, 0, 3, 127, 0, 127]);

    for (disable_fused, fuses, nacwu) in [(false, 1, 3), (true, 0, 0)] {
        let mut rig = rig();
        subsystem(&mut rig, |it| it.disable_fused = disable_fused);
        let admin = rig.host().admin;
        let id: Controller = rig.identify(admin, cns::CONTROLLER, 0);
        assert_eq!([id.fuses, id.awun, id.awupf, id.acwu].map(|it| it.get()), [fuses, 0, 0, 0]);
        assert_eq!(rig.identify::<Namespace>(admin, cns::NAMESPACE, 1).nacwu, nacwu);
    }
}

#[test]
fn zeros_after_deallocation_are_promised_only_where_the_storage_gives_them() {
    for (reads_zeros, dlfeat) in [(true, 0b1001), (false, 0b1000)] {
        assert_eq!(fields([32], |it| it.deallocate_reads_zeros = reads_zeros), [dlfeat << 8]);
    }
}

#[test]
fn no_size_limit_is_stated_for_commands_without_data_and_there_is_none() {
    let mut rig = rig();
    let nsid = add_disk(&rig, Arc::new(NullDisk::new(1 << 42, 512).unwrap()));
    let host = rig.host();
    assert_eq!(rig.identify::<[u8; 16]>(host.admin, cns::COMMAND_SET_CONTROLLER, 0), [0; 16]);
    for opcode in [nvm::WRITE_ZEROES, nvm::VERIFY] {
        rig.result(host.io, Command::blocks(opcode, nsid, 0, u16::MAX));
    }
    let (command, ranges) = deallocate(&[(0, u32::MAX); 256]);
    rig.call(host.io, on(nsid, command), ranges).ok();
}

//! Our layouts against captures of Linux 6.12 talking to Linux over NVMe/TCP.

use std::collections::BTreeMap;

use longbus_wire::fabrics::{self, Connect, ConnectData};
use longbus_wire::log::{self, DiscoveryEntry, DiscoveryHeader, GetLogPage};
use longbus_wire::opcode::{admin, fctype, nvm};
use longbus_wire::tcp::{self, CommonHeader, Framing, Initialize, kind};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Command, Direction, identify, text};

const WRITE: &[u8] = include_bytes!("captures/nvme-tcp-digest-write.pcap");
const DISCOVER: &[u8] = include_bytes!("captures/nvme-tcp-discover.pcap");

struct Pdu {
    kind: u8,
    specific: Vec<u8>,
    data: Vec<u8>,
}

/// The bytes of each TCP flow in a capture of IPv4 on Ethernet, by its ports.
fn flows(pcap: &[u8]) -> BTreeMap<&[u8], Vec<u8>> {
    let mut flows: BTreeMap<_, Vec<u8>> = BTreeMap::new();
    let mut rest = &pcap[24..];
    while let Ok(([_, _, len, _], after)) = <[u32; 4]>::read_from_prefix(rest) {
        let (frame, after) = after.split_at(len as usize);
        let segment = &frame[34..14 + usize::from(u16::from_be_bytes([frame[16], frame[17]]))];
        let payload = &segment[usize::from(segment[12] >> 4) * 4..];
        flows.entry(&segment[..4]).or_default().extend(payload);
        rest = after;
    }
    flows
}

/// Decodes every PDU, checking its digests and that we would have encoded it alike.
fn pdus(pcap: &[u8]) -> Vec<Pdu> {
    let mut pdus = Vec::new();
    for flow in flows(pcap).values() {
        let (mut framing, mut rest) = (Framing::default(), &flow[..]);
        while let Ok((common, _)) = CommonHeader::read_from_prefix(rest) {
            let header = &rest[..framing.header_bytes(&common).unwrap()];
            let shape = framing.shape(&common, header).unwrap();
            let specific = &header[8..common.hlen.into()];
            let (data, after) = rest[shape.data_offset..].split_at(shape.data_bytes as usize);
            let (trailer, after) = after.split_at(shape.trailer_bytes);
            assert!(trailer.is_empty() || trailer == tcp::digest_pieces(data.chunks(1000)));

            let (kind, flags, mut ours) = (common.pdu_type, common.flags & !3, Vec::new());
            if let Ok(initialize) = Initialize::read_from_bytes(specific) {
                framing.put(&mut ours, kind, flags, &initialize, 0);
                framing = Framing::negotiate(&initialize).unwrap();
            } else if let Ok(command) = Command::read_from_bytes(specific) {
                framing.put(&mut ours, kind, flags, &command, shape.data_bytes);
            } else {
                let specific = <[u8; 16]>::read_from_bytes(specific).unwrap();
                framing.put(&mut ours, kind, flags, &specific, shape.data_bytes);
            }
            assert_eq!(ours, rest[..shape.data_offset]);
            pdus.push(Pdu { kind, specific: specific.to_vec(), data: data.to_vec() });
            rest = after;
        }
    }
    pdus
}

fn commands(pdus: &[Pdu]) -> impl Iterator<Item = (Command, &[u8])> {
    let capsules = pdus.iter().filter(|pdu| pdu.kind == kind::CAPSULE_CMD);
    capsules.map(|pdu| (Command::read_from_bytes(&pdu.specific).unwrap(), &pdu.data[..]))
}

fn replies(pdus: &[Pdu], len: usize) -> impl Iterator<Item = &[u8]> {
    let replies =
        pdus.iter().filter(move |pdu| pdu.kind == kind::C2H_DATA && pdu.data.len() == len);
    replies.map(|pdu| &pdu.data[..])
}

#[test]
fn connect_and_writes_decode() {
    let pdus = pdus(WRITE);
    let (connect, data) = commands(&pdus)
        .find(|(command, _)| command.fctype() == Some(fctype::CONNECT) && command.cdw10 == 0)
        .unwrap();
    let mut ours = Connect::new(0, 31, 5000);
    ours.cid = connect.cid;
    ours.sgl = connect.sgl;
    assert_eq!(Command::from(ours), connect);
    assert_eq!(connect.direction(1024), Direction::HostToController);
    let data = ConnectData::read_from_bytes(data).unwrap();
    assert_eq!(text::read(&data.subnqn), "nqn.2026-01.org.example:disk");
    assert_eq!(data.cntlid, fabrics::ANY_CONTROLLER);

    let mut writes: Vec<_> = commands(&pdus)
        .filter(|(command, _)| command.opcode == nvm::WRITE)
        .map(|(command, data)| (command.slba(), command.block_count(), data.len()))
        .collect();
    writes.sort_unstable();
    assert_eq!(writes, [(2048, 8, 4096), (4096, 256, 0)]);
}

#[test]
fn identify_data_decodes() {
    let pdus = pdus(WRITE);
    let controller = replies(&pdus, 4096)
        .map(|data| identify::Controller::read_from_bytes(data).unwrap())
        .find(|controller| text::read(&controller.subnqn) == "nqn.2026-01.org.example:disk")
        .unwrap();
    assert_eq!(text::read(&controller.mn), "Linux");
    assert_eq!((controller.sqes, controller.cqes, controller.cntrltype), (0x66, 0x44, 1));
    assert_eq!((controller.ioccsz.get(), controller.iorcsz.get()), ((64 + 16384) / 16, 1));

    let namespace = replies(&pdus, 4096)
        .map(|data| identify::Namespace::read_from_bytes(data).unwrap())
        .find(|namespace| namespace.nsze == (64 << 20) / 512)
        .unwrap();
    assert_eq!((namespace.format().lbads, namespace.nmic), (9, 1));
}

#[test]
fn the_discovery_log_decodes() {
    let pdus = pdus(DISCOVER);
    let (asked, _) = commands(&pdus).find(|(one, _)| one.opcode == admin::GET_LOG_PAGE).unwrap();
    let fields = GetLogPage::parse(&asked);
    assert_eq!((fields.lid, fields.len_bytes, fields.retain_event), (0x70, 1024, true));
    assert_eq!(fields.command(0).as_bytes()[40..], asked.as_bytes()[40..]);

    let page = replies(&pdus, 3072).next().unwrap();
    let (header, entries) = DiscoveryHeader::read_from_prefix(page).unwrap();
    let entries = <[DiscoveryEntry]>::ref_from_bytes(entries).unwrap();
    assert_eq!(header.numrec, 2);
    assert_eq!(text::read(&entries[0].subnqn), fabrics::DISCOVERY_NQN);
    assert_eq!((entries[1].trtype, entries[1].subtype), (log::trtype::TCP, log::subtype::NVM));
    assert_eq!(text::read(&entries[1].traddr), "192.0.2.3");
    assert_eq!(text::read(&entries[1].trsvcid), "4420");
}

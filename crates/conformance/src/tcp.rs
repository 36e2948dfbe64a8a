//! An NVMe/TCP host that frames by the specification's offsets, not with the target's code.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use longbus_target::Target;
use longbus_wire::tcp::{digest, flag, kind};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Address, Command, Completion, Sgl};
use serde_json::Value;

use crate::{Data, Fabric, Link, Reply};

/// NVMe/TCP on loopback.
#[derive(Clone, Debug, Default)]
pub struct Tcp {
    /// The digests to ask for, as in ICReq.
    pub digests: u8,
    /// The alignment to ask for, as in ICReq. The host pads its own data likewise.
    pub hpda: u8,
    /// Cut the stream, and the data of each R2T, at random.
    pub split: bool,
    /// The transport's options.
    pub options: Value,
    /// The listener's options.
    pub listener: Value,
}

impl Tcp {
    fn listen_at(&self, target: &Target, address: &Address) -> Address {
        target.register_transport(longbus_tcp::Tcp).unwrap();
        target.create_transport("tcp", &self.options).unwrap();
        target.listen(address, &self.listener).unwrap()
    }
}

impl Fabric for Tcp {
    fn listen(&mut self, target: &Target) -> Address {
        self.listen_at(target, &"tcp://127.0.0.1:0".parse().unwrap())
    }

    fn listen_again(&mut self, target: &Target, address: &Address) {
        self.listen_at(target, address);
    }

    fn dial(&mut self, address: &Address, _depth: u16, seed: u64) -> Box<dyn Link> {
        let socket = TcpStream::connect(address.socket).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        let mut unsent = vec![kind::IC_REQ, 0, 128, 0, 128, 0, 0, 0, 0, 0, self.hpda, self.digests];
        unsent.resize(128, 0);
        Box::new(TcpLink {
            unsent,
            headers: Vec::new(),
            bytes_per_send: usize::MAX,
            socket,
            fabric: self.clone(),
            rng: fastrand::Rng::with_seed(seed),
            received: Vec::new(),
            room: vec![0; 64 << 10],
            data: HashMap::new(),
            closed: false,
        })
    }
}

/// One connection.
pub struct TcpLink {
    /// What waits to be sent, which a test may change. At first it is ICReq.
    pub unsent: Vec<u8>,
    /// Up to 152 bytes of each PDU that has come.
    pub headers: Vec<Vec<u8>>,
    /// The most to send in one step.
    pub bytes_per_send: usize,
    /// The host's socket, for its options.
    pub socket: TcpStream,
    fabric: Tcp,
    rng: fastrand::Rng,
    received: Vec<u8>,
    room: Vec<u8>,
    /// By command identifier: what to send when asked, and what has come.
    data: HashMap<u16, (Vec<u8>, Vec<u8>)>,
    closed: bool,
}

/// The little-endian dword at `offset`.
pub fn dword(bytes: &[u8], offset: usize) -> usize {
    u32::from_le_bytes(bytes[offset..offset + 4].try_into().unwrap()) as usize
}

fn le32(value: usize) -> [u8; 4] {
    u32::try_from(value).unwrap().to_le_bytes()
}

impl TcpLink {
    /// A whole PDU, with the digests and padding of this connection.
    pub fn pdu(&self, pdu_type: u8, flags: u8, specific: &[u8], data: &[u8]) -> Vec<u8> {
        let mut digests = self.fabric.digests;
        let hlen = 8 + specific.len();
        let mut end = hlen + usize::from(digests & flag::HEADER_DIGEST) * 4;
        let mut pdo = 0;
        if data.is_empty() {
            digests &= !flag::DATA_DIGEST;
        } else {
            end = end.next_multiple_of(self.alignment());
            pdo = le32(end)[0];
        }
        let plen = le32(end + data.len() + usize::from(digests & flag::DATA_DIGEST) * 2);
        let mut pdu = [&[pdu_type, flags | digests, le32(hlen)[0], pdo], &plen, specific].concat();
        if digests & flag::HEADER_DIGEST != 0 {
            pdu.extend(digest(&pdu));
        }
        pdu.resize(end, 0);
        pdu.extend_from_slice(data);
        if digests & flag::DATA_DIGEST != 0 {
            pdu.extend(digest(data));
        }
        pdu
    }

    /// An H2CData PDU. `tags` are the command identifier and transfer tag, as in the R2T.
    pub fn h2c_data(&self, tags: &[u8], flags: u8, offset: usize, data: &[u8]) -> Vec<u8> {
        let specific = [tags, &le32(offset), &le32(data.len()), &[0; 4]].concat();
        self.pdu(kind::H2C_DATA, flags, &specific, data)
    }

    /// Queues a command whose SGL is the caller's own. An R2T for it is left unanswered.
    pub fn capsule(&mut self, command: Command, data: &[u8]) {
        self.unsent.extend(self.pdu(kind::CAPSULE_CMD, 0, command.as_bytes(), data));
    }

    fn alignment(&self) -> usize {
        (usize::from(self.fabric.hpda) + 1) * 4
    }

    /// How much of `len` to move at once.
    fn portion(&mut self, len: usize) -> usize {
        let scale = 1 << self.rng.u32(..18);
        if self.fabric.split { self.rng.usize(1..=scale).min(len) } else { len }
    }

    /// Checks a PDU's digests and padding, and returns its data.
    fn unwrap<'a>(&self, pdu: &'a [u8]) -> &'a [u8] {
        let (hlen, pdo, digests) = (usize::from(pdu[2]), usize::from(pdu[3]), self.fabric.digests);
        let end = hlen + usize::from(digests & flag::HEADER_DIGEST) * 4;
        assert!(end == hlen || pdu[hlen..end] == digest(&pdu[..hlen]), "wrong header digest");
        if pdu[0] != kind::C2H_DATA {
            assert_eq!((pdu[1], hlen, pdo, pdu.len()), (digests & flag::HEADER_DIGEST, 24, 0, end));
            return &[];
        }
        assert_eq!((pdu[1] & 3, pdo), (digests, end.next_multiple_of(self.alignment())));
        assert!(pdu[end..pdo].iter().all(|&byte| byte == 0), "padding is not zero");
        let (data, trailer) = pdu[pdo..].split_at(dword(pdu, 16));
        assert_eq!(trailer, &digest(data)[..usize::from(digests & flag::DATA_DIGEST) * 2]);
        data
    }

    fn handle(&mut self, pdu: &[u8], replies: &mut Vec<Reply>) {
        self.headers.push(pdu[..pdu.len().min(152)].to_vec());
        if matches!(pdu[0], kind::IC_RESP | kind::C2H_TERM_REQ) {
            return;
        }
        let (data, cccid) = (self.unwrap(pdu), u16::from_le_bytes([pdu[8], pdu[9]]));
        let mut completion = Completion::default();
        match pdu[0] {
            kind::R2T => return self.supply(cccid, pdu),
            kind::C2H_DATA => {
                let (_, came) = self.data.entry(cccid).or_default();
                assert_eq!(dword(pdu, 12), came.len(), "data is out of order");
                came.extend_from_slice(data);
                if pdu[1] & flag::SUCCESS == 0 {
                    return;
                }
                completion.cid.set(cccid);
            }
            kind::CAPSULE_RESP => completion = Completion::read_from_bytes(&pdu[8..24]).unwrap(),
            other => panic!("a target sent a PDU of type {other}"),
        }
        let (_, data) = self.data.remove(&completion.cid.get()).unwrap_or_default();
        replies.push(Reply { completion, data });
    }

    fn supply(&mut self, cid: u16, r2t: &[u8]) {
        let (mut offset, end) = (dword(r2t, 12), dword(r2t, 12) + dword(r2t, 16));
        while offset < end && self.data.contains_key(&cid) {
            let stop = end.min(offset + self.portion(end - offset).next_multiple_of(4));
            let flags = if stop == end { flag::LAST } else { 0 };
            let pdu = self.h2c_data(&r2t[8..12], flags, offset, &self.data[&cid].0[offset..stop]);
            self.unsent.extend(pdu);
            offset = stop;
        }
    }
}

impl Link for TcpLink {
    fn submit(&mut self, mut command: Command, data: Data) {
        command.sgl = Sgl::new(Sgl::TRANSPORT, data.sgl_bytes());
        match data {
            Data::InCapsule(bytes) => {
                command.sgl.identifier = Sgl::IN_CAPSULE;
                return self.capsule(command, &bytes);
            }
            Data::Out(bytes) => drop(self.data.insert(command.cid.get(), (bytes, Vec::new()))),
            Data::None | Data::In(_) => {}
        }
        self.capsule(command, &[]);
    }

    fn send(&mut self) -> bool {
        if self.unsent.is_empty() {
            return false;
        }
        let len = self.portion(self.unsent.len()).min(self.bytes_per_send);
        // If the target has gone, the next read says so.
        let sent = self.socket.write(&self.unsent[..len]).unwrap_or(0);
        self.unsent.drain(..sent);
        sent > 0
    }

    fn receive(&mut self, replies: &mut Vec<Reply>) -> bool {
        let len = self.portion(self.room.len());
        match self.socket.read(&mut self.room[..len]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Ok(0) | Err(_) => return !std::mem::replace(&mut self.closed, true),
            Ok(got) => self.received.extend_from_slice(&self.room[..got]),
        }
        while self.received.len() >= 8 && self.received.len() >= dword(&self.received, 4) {
            let rest = self.received.split_off(dword(&self.received, 4));
            let pdu = std::mem::replace(&mut self.received, rest);
            self.handle(&pdu, replies);
        }
        true
    }

    fn is_closed(&self) -> bool {
        self.closed
    }
}

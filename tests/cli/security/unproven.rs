//! What a peer can do that has proved nothing, or something else than it claims.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use longbus_auth::dhchap::{Credentials, Initiator, Policy};
use longbus_auth::tls::{Connector, Identity, Key, Progress, Session};
use longbus_target::HostKeys;
use longbus_wire::fabrics::{self, ANY_CONTROLLER, Connect, ConnectData, property};
use longbus_wire::opcode::{admin, fctype, nvm};
use longbus_wire::tcp::{CommonHeader, Framing, Initialize, kind};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Address, Command, Completion, Sgl, Status, text};

use crate::security::rig::{NQN, Rig};
use crate::security::{dhchap, tls};

const HOST_ID: [u8; 16] = [6; 16];

/// One connection that sends whatever it is told to.
struct Raw {
    socket: TcpStream,
    tls: Option<Session>,
    received: VecDeque<u8>,
    keep_alive_ms: u32,
}

impl Raw {
    fn open(address: &Address, tls: Option<(&Key, &str)>) -> Self {
        let socket = TcpStream::connect(address.socket).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        let tls = tls.map(|(key, host)| {
            match Connector::new(key, Identity::V1, host, NQN).unwrap().advance(&socket).unwrap() {
                Progress::Done(session) => session,
                Progress::Waiting(_) => panic!("the handshake timed out"),
            }
        });
        let (mut raw, mut pdu) =
            (Self { socket, tls, received: VecDeque::new(), keep_alive_ms: 0 }, Vec::new());
        Framing::default().put(&mut pdu, kind::IC_REQ, 0, &Initialize::default(), 0);
        raw.send(&pdu);
        raw.take(128);
        raw
    }

    fn send(&mut self, mut bytes: &[u8]) {
        match &mut self.tls {
            Some(tls) => {
                tls.send(&self.socket, |record| bytes.read(record).unwrap()).unwrap();
            }
            None => self.socket.write_all(bytes).unwrap(),
        }
    }

    fn take(&mut self, len: usize) -> Vec<u8> {
        let mut buffer = vec![0; 64 << 10];
        while self.received.len() < len {
            let read = match &mut self.tls {
                Some(tls) => tls.receive(&self.socket, &mut buffer).unwrap().len,
                None => self.socket.read(&mut buffer).unwrap(),
            };
            assert!(read > 0, "the connection ended");
            self.received.extend(&buffer[..read]);
        }
        self.received.drain(..len).collect()
    }

    /// Runs a command that brings `data`, or else moves `len` bytes. An R2T fails the test.
    fn run(&mut self, mut command: Command, data: &[u8], len: u32) -> (Completion, Vec<u8>) {
        let (mut pdu, inside) = (Vec::new(), u32::try_from(data.len()).unwrap());
        let place = if data.is_empty() { Sgl::TRANSPORT } else { Sgl::IN_CAPSULE };
        command.sgl = Sgl::new(place, len.max(inside));
        Framing::default().put(&mut pdu, kind::CAPSULE_CMD, 0, &command, inside);
        self.send(&[&pdu, data].concat());
        let mut returned = Vec::new();
        loop {
            let common = CommonHeader::read_from_bytes(&self.take(8)).unwrap();
            let rest = self.take(common.plen.get() as usize - 8);
            match common.pdu_type {
                kind::C2H_DATA => returned = rest[16..].to_vec(),
                kind::CAPSULE_RESP => {
                    return (Completion::read_from_bytes(&rest).unwrap(), returned);
                }
                other => panic!("PDU type {other}"),
            }
        }
    }

    fn status(&mut self, command: Command, len: u32) -> Status {
        self.run(command, &[], len).0.status()
    }

    fn connect(&mut self, host: &str, nqn: &str, qid: u16, cntlid: u16) -> Status {
        let mut data = ConnectData::default();
        data.hostnqn = text::zeroed(host);
        data.subnqn = text::zeroed(nqn);
        data.hostid = HOST_ID;
        data.cntlid = cntlid.into();
        self.run(Connect::new(qid, 31, self.keep_alive_ms).into(), data.as_bytes(), 0).0.status()
    }

    fn authenticate(&mut self, credentials: Credentials) -> bool {
        let (mut initiator, negotiate) = Initiator::start(credentials, Policy::default(), 1);
        let mut next = Some(negotiate);
        while let Some(message) = next {
            let len = message.len().try_into().unwrap();
            self.run(fabrics::authentication(fctype::AUTHENTICATION_SEND, len), &message, 0);
            let receive = fabrics::authentication(fctype::AUTHENTICATION_RECEIVE, 4096);
            next = initiator.handle_message(&self.run(receive, &[], 4096).1);
        }
        initiator.outcome() == Some(Ok(()))
    }

    fn expect_end(mut self) {
        assert_eq!(self.socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn before_authentication_nothing_else_runs_or_takes_memory() {
    let rig = Rig::new("early");
    let mut options = rig.set_keys(|keys| keys.dhchap = dhchap::key());
    options.host_id = Some(HOST_ID);
    let (controller, _queue) = rig.connect(&options).unwrap();
    let (mut first, mut second) = (Raw::open(&rig.plain, None), Raw::open(&rig.plain, None));
    assert_eq!(first.connect(&rig.host, NQN, 0, ANY_CONTROLLER), Status::SUCCESS);
    assert_eq!(second.connect(&rig.host, NQN, 2, controller.id()), Status::SUCCESS);
    for raw in [&mut first, &mut second] {
        for (command, len) in [
            (fabrics::property_get(property::CAP), 0),
            (fabrics::property_set(property::CC, 1), 0),
            (Command::new(admin::KEEP_ALIVE, 0), 0),
            (Command::new(admin::IDENTIFY, 0), 4096),
            (Command::blocks(nvm::READ, 1, 0, 0), 512),
            (Command::blocks(nvm::WRITE, 1, 0, 1023), 512 << 10),
        ] {
            assert_eq!(raw.status(command, len), Status::AUTHENTICATION_REQUIRED);
        }
        let long = fabrics::authentication(fctype::AUTHENTICATION_SEND, 512 << 10);
        assert_eq!(raw.status(long, 512 << 10), Status::DATA_SGL_LENGTH_INVALID);
        let early = fabrics::authentication(fctype::AUTHENTICATION_RECEIVE, 4096);
        assert_eq!(raw.status(early, 4096), Status::COMMAND_SEQUENCE_ERROR);
    }
}

#[test]
fn a_queue_may_authenticate_again_and_ends_if_that_fails() {
    let rig = Rig::new("again");
    let mut raw = Raw::open(&rig.plain, None);
    let credentials = |key: Option<_>| Credentials::new(&rig.host, NQN, key.unwrap(), None);
    let rotate = || credentials(rig.set_keys(|keys| keys.dhchap = dhchap::key()).dhchap_key);
    let first = rotate();
    raw.connect(&rig.host, NQN, 0, ANY_CONTROLLER);
    assert!(raw.authenticate(first.clone()) && raw.authenticate(rotate()));
    assert_eq!(raw.status(fabrics::property_get(property::CAP), 0), Status::SUCCESS);
    assert!(!raw.authenticate(first));
    assert_eq!(
        raw.status(fabrics::property_get(property::CAP), 0),
        Status::AUTHENTICATION_REQUIRED
    );
    raw.expect_end();
}

#[test]
fn handshakes_time_out() {
    let rig = Rig::with_timeout("slow", Duration::from_secs(2));
    rig.set_keys(|keys| keys.dhchap = dhchap::key());
    let mut half = TcpStream::connect(rig.secure.socket).unwrap();
    half.write_all(&[22, 3, 1, 2, 0, 1]).unwrap();
    half.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let mut raw = Raw::open(&rig.plain, None);
    // This timer would end it sooner and for another reason, if it ran.
    raw.keep_alive_ms = 1;
    raw.connect(&rig.host, NQN, 0, ANY_CONTROLLER);
    raw.expect_end();
    rig.expect_log("did not authenticate in time");
    assert_eq!(half.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_tls_identity_binds_its_connect() {
    let (rig, other) = (Rig::new("bound"), "nqn.2026-12.org.example:other");
    rig.target.allow_any_host(NQN, true).unwrap();
    rig.target.add_subsystem(other, &Default::default()).unwrap();
    rig.target.add_listener(other, &rig.secure).unwrap();
    rig.target.add_host(other, &rig.host).unwrap();
    let mut options = rig.set_keys(|keys| keys.tls = tls::key());
    options.host_id = Some(HOST_ID);
    let mut raw = Raw::open(&rig.secure, Some((options.tls_key.as_ref().unwrap(), &rig.host)));
    for (host, nqn) in [(other, NQN), (&rig.host, other), (&rig.host, fabrics::DISCOVERY_NQN)] {
        assert_eq!(raw.connect(host, nqn, 0, ANY_CONTROLLER), Status::CONNECT_INVALID_HOST);
    }

    let (controller, _queue) = rig.connect(&options).unwrap();
    let joined = Raw::open(&rig.plain, None).connect(&rig.host, NQN, 2, controller.id());
    assert_eq!(joined, Status::CONNECT_INVALID_HOST);

    rig.set_keys(|keys| keys.tls = tls::key());
    assert_eq!(raw.connect(&rig.host, NQN, 0, ANY_CONTROLLER), Status::CONNECT_INVALID_HOST);
    rig.expect_log("its TLS key has been replaced");
}

#[test]
fn one_hosts_key_does_not_connect_another_host_that_has_the_same() {
    let rig = Rig::new("twin");
    let twin = "nqn.2026-12.org.example:other-twin";
    let mut keys = HostKeys::default();
    keys.tls = rig.set_keys(|keys| keys.tls = tls::key()).tls_key;
    rig.target.set_host_keys(NQN, twin, keys.clone()).unwrap();
    rig.target.add_host(NQN, twin).unwrap();
    let mut raw = Raw::open(&rig.secure, Some((keys.tls.as_ref().unwrap(), &rig.host)));
    assert_eq!(raw.connect(twin, NQN, 0, ANY_CONTROLLER), Status::CONNECT_INVALID_HOST);
    assert_eq!(raw.connect(&rig.host, NQN, 0, ANY_CONTROLLER), Status::SUCCESS);
}

#[test]
fn a_host_without_a_name_gets_in_only_where_any_host_does() {
    let mut rig = Rig::new("nameless");
    let connect = || Raw::open(&rig.plain, None).connect("", NQN, 0, ANY_CONTROLLER);
    assert_eq!(connect(), Status::CONNECT_INVALID_HOST);
    rig.target.allow_any_host(NQN, true).unwrap();
    assert_eq!(connect(), Status::SUCCESS);
    rig.host = r#"host """#.into();
    rig.expect_log("its name is empty");
}

#[test]
fn no_plain_queue_joins_a_tls_controller() {
    let rig = Rig::new("joining");
    let mut options = rig.set_keys(|keys| {
        keys.tls = tls::key();
        keys.dhchap = dhchap::key();
    });
    options.host_id = Some(HOST_ID);
    let (controller, _queue) = rig.connect(&options).unwrap();
    let joined = Raw::open(&rig.plain, None).connect(&rig.host, NQN, 2, controller.id());
    assert_eq!(joined, Status::CONNECT_INVALID_PARAMETERS);
}

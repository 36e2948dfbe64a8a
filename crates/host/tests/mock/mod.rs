//! A target on loopback that uses every freedom the protocol gives, records what hosts ask of it,
//! and misbehaves on request.

#![expect(missing_docs, reason = "public only so that each test can use a part of it")]

mod commands;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use longbus_wire::fabrics::{Connect, ConnectData};
use longbus_wire::log::DiscoveryEntry;
use longbus_wire::tcp::{
    self, CommonHeader, Fatal, Framing, Initialize, Terminate, Transfer, flag, kind,
};
use longbus_wire::zerocopy::{FromBytes, Immutable, IntoBytes};
use longbus_wire::{Address, Command, Completion, Direction, Sgl, Status, identify, text};

pub const NQN: &str = "nqn.2026-01.com.example:mock";
pub const DISK_BYTES: usize = 4 << 20;

/// Sees each command, and may change the bytes of each PDU sent for it.
pub type Tamper = Box<dyn FnMut(&Seen, &mut Vec<u8>) + Send>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    pub qid: u16,
    pub command: Command,
}

pub struct State {
    // How to behave.
    pub identity: identify::Controller,
    pub namespace: identify::Namespace,
    pub namespace_ids: Vec<u32>,
    pub entries: Vec<DiscoveryEntry>,
    pub mqes: u16,
    pub io_queues: u16,
    pub digests: u8,
    pub cpda: u8,
    pub max_h2c_bytes: u32,
    pub r2t_bytes: u32,
    pub c2h_bytes: usize,
    /// The most bytes in one write to the socket.
    pub write_bytes: usize,
    pub drop_writes: bool,
    /// How many more readings of the discovery entries change the generation.
    pub log_changes: u32,
    pub event: Option<u32>,
    pub tamper: Tamper,
    // What has happened.
    pub disk: Vec<u8>,
    pub generation: u64,
    pub cc: u32,
    pub requests: Vec<Initialize>,
    pub connects: Vec<(Connect, ConnectData)>,
    pub seen: Vec<Seen>,
    pub termination: Option<Fatal>,
}

impl State {
    fn new() -> Self {
        let mut identity = identify::Controller::default();
        identity.mn = text::spaced("Mock");
        identity.sn = text::spaced("M1");
        identity.subnqn = text::zeroed(NQN);
        identity.ver = 0x0001_0400.into();
        identity.mdts = 5;
        identity.ioccsz = (4 + 4096 / 16).into();
        identity.cntrltype = 1;
        let mut namespace = identify::Namespace::default();
        namespace.nsze = (DISK_BYTES as u64 / 512).into();
        namespace.lbaf[0].lbads = 9;
        Self {
            identity,
            namespace,
            namespace_ids: vec![1],
            entries: Vec::new(),
            mqes: 127,
            io_queues: 8,
            digests: 3,
            cpda: 0,
            max_h2c_bytes: 1 << 20,
            r2t_bytes: u32::MAX,
            c2h_bytes: usize::MAX,
            write_bytes: usize::MAX,
            drop_writes: false,
            log_changes: 0,
            event: None,
            tamper: Box::new(|_, _| {}),
            disk: vec![0; DISK_BYTES],
            generation: 1,
            cc: 0,
            requests: Vec::new(),
            connects: Vec::new(),
            seen: Vec::new(),
            termination: None,
        }
    }

    /// The commands with this opcode that came on I/O queues.
    pub fn io(&self, opcode: u8) -> Vec<Command> {
        let matching = self.seen.iter().filter(|s| s.qid > 0 && s.command.opcode == opcode);
        matching.map(|seen| seen.command).collect()
    }
}

pub struct Mock {
    pub address: Address,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// Serves until the test process ends.
    pub fn start(configure: impl FnOnce(&mut State)) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Address::new("tcp", listener.local_addr().unwrap());
        let mock = Self { address, state: Arc::new(Mutex::new(State::new())) };
        configure(&mut mock.state());
        let state = Arc::clone(&mock.state);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                thread::spawn(move || Link::new(socket, state).serve());
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

/// A command that is waiting for its data.
struct Fetch {
    command: Command,
    data: Vec<u8>,
    asked_bytes: u32,
}

struct Link {
    socket: TcpStream,
    state: Arc<Mutex<State>>,
    framing: Framing,
    connect: Connect,
    fetches: Vec<Fetch>,
}

impl Link {
    fn new(socket: TcpStream, state: Arc<Mutex<State>>) -> Self {
        let (framing, connect, fetches) = Default::default();
        Self { socket, state, framing, connect, fetches }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(mut self) -> io::Result<()> {
        self.socket.set_nodelay(true)?;
        loop {
            let (common, header, data) = self.receive()?;
            match common.pdu_type {
                kind::IC_REQ => self.initialize(parse(&header))?,
                kind::CAPSULE_CMD => self.accept(parse(&header), data)?,
                kind::H2C_DATA => self.gather(common, parse(&header), &data)?,
                _ => self.state().termination = Some(parse::<Terminate>(&header).into()),
            }
        }
    }

    fn receive(&mut self) -> io::Result<(CommonHeader, Vec<u8>, Vec<u8>)> {
        let mut common = CommonHeader::default();
        self.socket.read_exact(common.as_mut_bytes())?;
        let mut pdu = common.as_bytes().to_vec();
        pdu.resize(common.plen.get() as usize, 0);
        self.socket.read_exact(&mut pdu[8..])?;
        let header = &pdu[..self.framing.header_bytes(&common).unwrap()];
        let shape = self.framing.shape(&common, header).unwrap();
        let (data, trailer) = pdu[shape.data_offset..].split_at(shape.data_bytes as usize);
        assert!(trailer.is_empty() || trailer == tcp::digest(data));
        assert!(common.pdo.is_multiple_of((self.state().cpda + 1) * 4));
        Ok((common, header[8..].to_vec(), data.to_vec()))
    }

    fn send<H: IntoBytes + Immutable>(
        &self,
        command: Command,
        (pdu_type, flags): (u8, u8),
        header: &H,
        data: &[u8],
    ) -> io::Result<()> {
        let mut pdu = Vec::new();
        self.framing.put(&mut pdu, pdu_type, flags, header, data.len().try_into().unwrap());
        pdu.extend(data);
        if !data.is_empty() && self.framing.data_digest() {
            pdu.extend(tcp::digest(data));
        }
        (self.state().tamper)(&Seen { qid: self.connect.qid.get(), command }, &mut pdu);
        let write_bytes = self.state().write_bytes;
        pdu.chunks(write_bytes).try_for_each(|part| (&self.socket).write_all(part))
    }

    fn initialize(&mut self, mut request: Initialize) -> io::Result<()> {
        let mut reply = Initialize::default();
        let mut state = self.state();
        state.requests.push(request);
        request.dgst &= state.digests;
        reply.pda = state.cpda;
        reply.dgst = request.dgst;
        reply.limit = state.max_h2c_bytes.into();
        drop(state);
        self.framing = Framing::negotiate(&request).unwrap();
        self.send(Command::default(), (kind::IC_RESP, 0), &reply, &[])
    }

    fn accept(&mut self, command: Command, data: Vec<u8>) -> io::Result<()> {
        let qid = self.connect.qid.get();
        self.state().seen.push(Seen { qid, command });
        let outgoing = command.direction(command.sgl.length.get()) == Direction::HostToController;
        if outgoing && command.sgl.identifier == Sgl::TRANSPORT {
            return self.ask(Fetch { command, data, asked_bytes: 0 });
        }
        assert!(qid == 0 || data.len() + 64 <= self.state().identity.ioccsz.get() as usize * 16);
        self.execute(command, &data)
    }

    fn ask(&mut self, mut fetch: Fetch) -> io::Result<()> {
        let (command, cid) = (fetch.command, fetch.command.cid.get());
        let len = self.state().r2t_bytes.min(command.sgl.length.get() - fetch.asked_bytes);
        if len == 0 {
            return self.execute(command, &fetch.data);
        }
        let r2t = Transfer::new(cid, !cid, fetch.asked_bytes, len);
        fetch.asked_bytes += len;
        self.fetches.push(fetch);
        self.send(command, (kind::R2T, 0), &r2t, &[])
    }

    fn gather(&mut self, common: CommonHeader, header: Transfer, data: &[u8]) -> io::Result<()> {
        assert!(header.length.get() <= self.state().max_h2c_bytes);
        assert_eq!(
            (header.ttag.get(), header.length.get() as usize),
            (!header.cccid.get(), data.len())
        );
        let index = self.fetches.iter().position(|f| f.command.cid == header.cccid).unwrap();
        let fetch = &mut self.fetches[index];
        assert_eq!(header.offset.get() as usize, fetch.data.len());
        fetch.data.extend(data);
        let last = fetch.data.len() == fetch.asked_bytes as usize;
        assert_eq!(common.flags & flag::LAST != 0, last);
        if !last {
            return Ok(());
        }
        let fetch = self.fetches.swap_remove(index);
        self.ask(fetch)
    }

    fn execute(&mut self, command: Command, data: &[u8]) -> io::Result<()> {
        if command.fctype() == Some(longbus_wire::opcode::fctype::CONNECT) {
            self.connect = command.into();
        }
        let seen = Seen { qid: self.connect.qid.get(), command };
        let Some(outcome) = self.state().execute(seen, data) else { return Ok(()) };
        let no_heads = self.connect.cattr & Connect::DISABLE_FLOW_CONTROL != 0;
        let mut response = Completion::default();
        response.set_status(outcome.as_ref().err().copied().unwrap_or(Status::SUCCESS));
        let (result, reply) = outcome.unwrap_or_default();
        response.cid = command.cid;
        response.result = result.into();
        response.sqhd = if no_heads { 0xffff } else { 0 }.into();

        let (mut offset, c2h_bytes) = (0, self.state().c2h_bytes);
        for part in reply.chunks(c2h_bytes) {
            let len = part.len().try_into().unwrap();
            let header = Transfer::new(command.cid.get(), 0, offset, len);
            offset += len;
            let last_flags = if no_heads { flag::LAST | flag::SUCCESS } else { flag::LAST };
            let flags = if offset as usize == reply.len() { last_flags } else { 0 };
            self.send(command, (kind::C2H_DATA, flags), &header, part)?;
        }
        if no_heads && !reply.is_empty() {
            return Ok(());
        }
        self.send(command, (kind::CAPSULE_RESP, 0), &response, &[])
    }
}

fn parse<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).unwrap().0
}

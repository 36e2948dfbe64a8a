//! What hosts commonly send.

use longbus_wire::fabrics::{self, ANY_CONTROLLER, Connect, ConnectData, cc, csts, property};
use longbus_wire::log::GetLogPage;
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::zerocopy::{FromBytes, IntoBytes};
use longbus_wire::{Command, DsmRange, Status, identify, text};

use crate::rig::DEPTH;
use crate::{Data, HOST_NQN, NQN, Queue, Reply, Rig, Ticket};

/// The contents of a Connect command.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// The command.
    pub connect: Connect,
    /// Its data.
    pub data: ConnectData,
}

impl Identity {
    /// Asks for a new controller without a keep-alive timer.
    pub fn new(subsystem: &str, host: &str) -> Self {
        let mut data = ConnectData::default();
        (data.hostid, data.cntlid) = ([0x48; 16], ANY_CONTROLLER.into());
        (data.subnqn, data.hostnqn) = (text::zeroed(subsystem), text::zeroed(host));
        Self { connect: Connect::new(0, DEPTH - 1, 0), data }
    }

    /// The host that has this number, in its name and in each byte of its identifier.
    pub fn numbered(number: u8) -> Self {
        let mut identity = Self::new(NQN, &format!("{HOST_NQN}{number}"));
        identity.data.hostid = [number; 16];
        identity
    }

    /// The same for another queue.
    pub fn queue(mut self, qid: u16) -> Self {
        self.connect.qid.set(qid);
        self
    }
}

impl Default for Identity {
    fn default() -> Self {
        Self::new(NQN, HOST_NQN)
    }
}

/// An enabled controller with one I/O queue.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The admin queue.
    pub admin: Queue,
    /// Queue 1.
    pub io: Queue,
    /// What further queues connect with.
    pub identity: Identity,
}

impl Rig {
    /// Opens a connection and sends Connect.
    #[track_caller]
    pub fn connect(&mut self, identity: Identity) -> (Queue, Reply) {
        let queue = self.dial();
        let data = Data::InCapsule(identity.data.as_bytes().to_vec());
        (queue, self.call(queue, identity.connect.into(), data))
    }

    /// Makes and enables a controller, whose identifier goes into `identity`.
    #[track_caller]
    pub fn controller(&mut self, identity: &mut Identity) -> Queue {
        let (admin, reply) = self.connect(*identity);
        identity.data.cntlid.set(reply.ok().result().try_into().unwrap());
        self.configure(admin, cc::ENABLE);
        admin
    }

    /// Connects an I/O queue.
    #[track_caller]
    pub fn io_queue(&mut self, identity: Identity, qid: u16) -> Queue {
        let (queue, reply) = self.connect(identity.queue(qid));
        reply.ok();
        queue
    }

    /// Connects a host with the default identity.
    #[track_caller]
    pub fn host(&mut self) -> Host {
        self.host_as(Identity::default())
    }

    /// Connects a host.
    #[track_caller]
    pub fn host_as(&mut self, mut identity: Identity) -> Host {
        let admin = self.controller(&mut identity);
        Host { admin, io: self.io_queue(identity, 1), identity }
    }

    /// The status of a command without data.
    #[track_caller]
    pub fn status(&mut self, queue: Queue, command: Command) -> Status {
        self.call(queue, command, Data::None).status()
    }

    /// The result of a command without data, which must succeed.
    #[track_caller]
    pub fn result(&mut self, queue: Queue, command: Command) -> u64 {
        self.call(queue, command, Data::None).ok().result()
    }

    /// Sets CC.
    #[track_caller]
    pub fn configure(&mut self, admin: Queue, bits: u32) {
        self.result(admin, fabrics::property_set(property::CC, (bits | cc::ENTRY_SIZES).into()));
    }

    /// Reads CSTS.
    #[track_caller]
    pub fn csts(&mut self, admin: Queue) -> u32 {
        self.result(admin, fabrics::property_get(property::CSTS)).try_into().unwrap()
    }

    /// Waits for a reset to end, after CC.EN was cleared.
    #[track_caller]
    pub fn await_reset(&mut self, admin: Queue) {
        let done = (0..1000).any(|_| {
            self.until(|rig| !rig.nudge_disk || rig.disk.stalled() == 0);
            self.settle();
            self.csts(admin) & csts::READY == 0
        });
        assert!(done, "the reset never ended");
    }

    /// One of Identify's structures.
    #[track_caller]
    pub fn identify<T: FromBytes>(&mut self, admin: Queue, cns: u8, nsid: u32) -> T {
        let reply = self.call(admin, identify::command(cns, nsid), Data::In(identify::BYTES));
        T::read_from_prefix(&reply.ok().data).unwrap().0
    }

    /// The start of a log page.
    #[track_caller]
    pub fn log<T: FromBytes>(&mut self, admin: Queue, lid: u8, nsid: u32) -> T {
        let command = GetLogPage::new(lid, 0, size_of::<T>() as u64).command(nsid);
        T::read_from_bytes(&self.call(admin, command, Data::In(size_of::<T>())).ok().data).unwrap()
    }

    /// Reads from namespace 1.
    #[track_caller]
    pub fn read(&mut self, queue: Queue, offset: usize, len: usize) -> Vec<u8> {
        self.call(queue, blocks(nvm::READ, offset, len), Data::In(len)).ok().data
    }

    /// Writes to namespace 1.
    #[track_caller]
    pub fn write(&mut self, queue: Queue, offset: usize, bytes: &[u8]) {
        let ticket = self.start_write(queue, offset, bytes);
        self.wait(ticket).ok();
    }

    /// Queues a write to namespace 1, whose data the target must fetch.
    pub fn start_write(&mut self, queue: Queue, offset: usize, bytes: &[u8]) -> Ticket {
        self.submit(queue, blocks(nvm::WRITE, offset, bytes.len()), Data::Out(bytes.to_vec()))
    }

    /// Queues a fused Compare and Write on namespace 1.
    pub fn start_pair(
        &mut self,
        queue: Queue,
        offset: usize,
        expected: Data,
        new: Data,
    ) -> [Ticket; 2] {
        let [compare, write] = halves(offset, new.sgl_bytes() as usize);
        [self.submit(queue, compare, expected), self.submit(queue, write, new)]
    }

    /// Waits for both halves of a pair.
    #[track_caller]
    pub fn wait_pair(&mut self, pair: [Ticket; 2]) -> [Status; 2] {
        pair.map(|half| self.wait(half).status())
    }

    /// The status of a [`reservation`] command.
    #[track_caller]
    pub fn reserve(&mut self, queue: Queue, (command, data): (Command, Data)) -> Status {
        self.call(queue, command, data).status()
    }
}

/// A fused Compare and Write of a range of namespace 1, given in bytes.
pub fn halves(offset: usize, len: usize) -> [Command; 2] {
    let mut pair = [nvm::COMPARE, nvm::WRITE].map(|opcode| blocks(opcode, offset, len));
    pair[0].flags |= Command::FLAG_FUSED_FIRST;
    pair[1].flags |= Command::FLAG_FUSED_SECOND;
    pair
}

/// Reservation Register, Acquire or Release on namespace 1, with its one or two keys.
pub fn reservation(opcode: u8, action: u8, rtype: u8, keys: &[u64]) -> (Command, Data) {
    let mut command = Command::new(opcode, 1);
    command.cdw10.set(u32::from_le_bytes([action, rtype, 0, 0]));
    (command, Data::Out(keys.iter().flat_map(|key| key.to_le_bytes()).collect()))
}

/// A command on a range of namespace 1, given in bytes.
pub fn blocks(opcode: u8, offset: usize, len: usize) -> Command {
    Command::blocks(opcode, 1, offset as u64 / 512, (len / 512 - 1).try_into().unwrap())
}

/// The same command with force unit access.
pub fn fua(mut command: Command) -> Command {
    command.cdw12 |= Command::FUA;
    command
}

/// Flushes namespace 1.
pub fn flush() -> Command {
    Command::new(nvm::FLUSH, 1)
}

/// Deallocates ranges of namespace 1, each a first block and a count.
pub fn deallocate(ranges: &[(u64, u32)]) -> (Command, Data) {
    let mut command = Command::new(nvm::DATASET_MANAGEMENT, 1);
    command.cdw10.set((ranges.len() - 1).try_into().unwrap());
    command.cdw11.set(Command::DSM_DEALLOCATE);
    let mut list = vec![DsmRange::default(); ranges.len()];
    for (range, &(slba, nlb)) in list.iter_mut().zip(ranges) {
        (range.slba, range.nlb) = (slba.into(), nlb.into());
    }
    (command, Data::Out(list.as_bytes().to_vec()))
}

/// Aborts a command of queue `qid`.
pub fn abort(qid: u16, victim: Ticket) -> Command {
    let mut command = Command::new(admin::ABORT, 0);
    command.cdw10.set(u32::from(victim.cid) << 16 | u32::from(qid));
    command
}

/// Bytes that differ with `seed`.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

//! Hands over at every byte offset of a mixed workload, in each direction.
//!
//! It is a unit test because no socket can be made to take exactly one byte more from the target.

use std::any::Any;
use std::cell::Cell;
use std::io::{self, Write};

use longbus_conformance::tcp::{Tcp, TcpLink};
use longbus_conformance::{
    DISK_BYTES, Data, Fabric, Link, NQN, Reply, Rig, blocks, deallocate, flush, fua, noise,
    reservation,
};
use longbus_target::Target;
use longbus_target::transport::Cx;
use longbus_wire::log::{GetLogPage, lid};
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::{Address, Command, Status};
use serde_json::Value;

use super::Connection;

/// More than most PDUs, so that one hand-over seldom meets what the last has left.
const PERIOD: usize = 601;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sender {
    Host,
    Target,
}

thread_local! {
    /// Who may send only so many more bytes before the next hand-over.
    static RATION: Cell<Option<(Sender, usize)>> = const { Cell::new(None) };
    static HAND_OVERS: Cell<usize> = const { Cell::new(0) };
}

/// Runs `send` with what is left of the ration, if that is `sender`'s, and charges what it sent.
fn ration(sender: Sender, send: impl FnOnce(usize) -> usize) -> Option<()> {
    let (_, left) = RATION.get().filter(|&(whose, _)| whose == sender)?;
    RATION.set(Some((sender, left - send(left))));
    Some(())
}

impl Connection {
    pub(super) fn send_ration(&mut self, cx: &mut Cx<'_>) -> Option<io::Result<bool>> {
        ration(Sender::Target, |most| {
            let mut bytes = vec![0; most];
            self.outbox.lock(cx, most);
            let len = self.outbox.copy(cx, &mut bytes);
            let sent = self.socket.write(&bytes[..len]).unwrap_or(0);
            self.outbox.unlock(cx, sent);
            sent
        })?;
        Some(Ok(self.outbox.is_empty()))
    }
}

/// This build of the transport, with a hand-over after each `period` bytes.
struct Rationed {
    period: usize,
}

impl Rationed {
    fn listen_at(target: &Target, address: &Address) -> Address {
        target.register_transport(crate::Tcp).unwrap();
        target.create_transport("tcp", &Value::Null).unwrap();
        target.listen(address, &Value::Null).unwrap()
    }
}

impl Fabric for Rationed {
    fn listen(&mut self, target: &Target) -> Address {
        Self::listen_at(target, &"tcp://127.0.0.1:0".parse().unwrap())
    }

    fn listen_again(&mut self, target: &Target, address: &Address) {
        Self::listen_at(target, address);
        // The rig is handing over, and nothing more is sent until it has.
        HAND_OVERS.set(HAND_OVERS.get() + 1);
    }

    fn wants_hand_over(&mut self) -> bool {
        let Some((sender, 0)) = RATION.get() else { return false };
        let handed_over = HAND_OVERS.get() % 2 == 1;
        if handed_over {
            HAND_OVERS.set(HAND_OVERS.get() + 1);
            RATION.set(Some((sender, self.period)));
        }
        !handed_over
    }

    fn dial(&mut self, address: &Address, depth: u16, seed: u64) -> Box<dyn Link> {
        let link: Box<dyn Any> =
            Tcp { digests: 3, hpda: 3, ..Tcp::default() }.dial(address, depth, seed);
        Box::new(RationedLink(link.downcast().unwrap()))
    }
}

struct RationedLink(Box<TcpLink>);

impl Link for RationedLink {
    fn submit(&mut self, command: Command, data: Data) {
        self.0.submit(command, data);
    }

    fn send(&mut self) -> bool {
        let link = &mut self.0;
        let before = RATION.get();
        let limited = ration(Sender::Host, |most| {
            let queued = link.unsent.len();
            link.bytes_per_send = most;
            link.send();
            queued - link.unsent.len()
        });
        limited.map_or_else(|| link.send(), |()| RATION.get() != before)
    }

    fn receive(&mut self, replies: &mut Vec<Reply>) -> bool {
        self.0.receive(replies)
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// Each reply, the disk, and the counts of reads, writes and errors.
type Seen = (Vec<(Status, u64, Vec<u8>)>, Vec<u8>, [u64; 3]);

fn workload(ration: Option<(Sender, usize)>, period: usize) -> Seen {
    RATION.set(ration);
    let mut rig = Rig::new(Rationed { period });
    let host = rig.host();
    let event = rig.submit(host.admin, Command::new(admin::ASYNC_EVENT_REQUEST, 0), Data::None);
    let block = |seed| noise(seed, 512);
    let (register, key) = reservation(nvm::RESERVATION_REGISTER, 0, 0, &[0, 7]);
    let writes = vec![
        (blocks(nvm::WRITE, 0, 512), Data::InCapsule(block(1))),
        (fua(blocks(nvm::WRITE, 512, 1024)), Data::Out(noise(2, 1024))),
        (register, key),
        (blocks(nvm::READ, DISK_BYTES, 512), Data::In(512)),
    ];
    let mut tickets: Vec<_> =
        writes.into_iter().map(|it| rig.submit(host.io, it.0, it.1)).collect();
    let mut replies: Vec<_> = tickets.drain(..).map(|ticket| rig.wait(ticket)).collect();

    tickets.extend(rig.start_pair(host.io, 0, Data::InCapsule(block(1)), Data::Out(block(3))));
    tickets.extend(rig.start_pair(host.io, 4096, Data::Out(block(4)), Data::InCapsule(block(5))));
    let (trim, ranges) = deallocate(&[(2, 1)]);
    tickets.push(rig.submit(host.io, trim, ranges));
    replies.extend(tickets.drain(..).map(|ticket| rig.wait(ticket)));

    let mut report = Command::new(nvm::RESERVATION_REPORT, 1);
    report.cdw10 = 31.into();
    report.cdw11 = 1.into();
    let read = |offset| (blocks(nvm::READ, offset, 512), Data::In(512));
    for (command, data) in [read(0), (report, Data::In(128)), read(512), (flush(), Data::None)] {
        tickets.push(rig.submit(host.io, command, data));
    }
    replies.extend(tickets.drain(..).map(|ticket| rig.wait(ticket)));
    let errors = GetLogPage::new(lid::ERROR, 0, 64).command(0);
    replies.push(rig.call(host.admin, errors, Data::In(64)));
    assert!(!rig.is_answered(event));

    RATION.set(None);
    let io = rig.target.subsystem_status(NQN).unwrap().namespaces.remove(0).io;
    let replies = replies.into_iter().map(|reply| (reply.status(), reply.result(), reply.data));
    let counts = [io.read.commands(), io.write.commands(), io.errors];
    (replies.collect(), rig.disk.durable(0..8192), counts)
}

fn at_every_offset(sender: Sender, least_bytes: usize) {
    let expected = workload(None, 0);
    assert_eq!(expected.1[..1024], [noise(3, 512), noise(2, 1024)[..512].to_vec()].concat());
    assert_eq!(expected.0.iter().filter(|reply| !reply.0.is_success()).count(), 3);
    for first in 1..=PERIOD {
        assert_eq!(workload(Some((sender, first)), PERIOD), expected, "from offset {first}");
    }
    assert!(HAND_OVERS.get() / 2 >= least_bytes, "only {} offsets", HAND_OVERS.get() / 2);
    assert_eq!(workload(Some((sender, 1)), 13), expected, "one hand-over on another");
}

#[test]
fn a_hand_over_after_any_byte_of_the_host_changes_nothing() {
    at_every_offset(Sender::Host, 7000);
}

#[test]
fn a_hand_over_after_any_byte_of_the_target_changes_nothing() {
    at_every_offset(Sender::Target, 2000);
}
